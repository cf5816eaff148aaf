"""The Trainer of transformers on two ranks: each use is exact, or is refused with its remedy."""

import pytest
from integrations.two_ranks import PACKINGS, RECORDS, STEPS, UNEVEN, expected, launch
from pytorch.loaders import ABOUT_THE_MACHINE
from support.record_files import flat

pytestmark = ABOUT_THE_MACHINE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def results(folder):
    return launch("trainer_program", folder)


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_documented_way_resumes(folder, results, packing):
    by_hand = expected(folder, packing, 3)
    assert results[packing] == [[rank[step:] for step in (0, 2, 7, 10)] for rank in by_hand]


def test_resuming_with_gradient_accumulation(folder, results):
    # An epoch is three updates, so the fourth ends two batches into the second epoch.
    by_hand = expected(folder, "plain", 3)
    assert results["accumulated"] == [[rank, rank[STEPS + 2 :]] for rank in by_hand]


@pytest.mark.parametrize(
    ("scenario", "remedy"),
    [
        ("early", "get_train_dataloader"),
        ("dispatched", "get_train_dataloader"),
        ("sharded", "get_train_dataloader"),
        ("skipped", "get_resumed_dataloader"),
        ("evaluated dataset", "tfrecord_lite.Dataset"),
        ("evaluated loader", "tfrecord_lite.Dataset"),
    ],
)
def test_what_would_lose_records_stops_before_the_first_step(results, scenario, remedy):
    for rank in results[scenario]:
        assert remedy in rank["error"]
        assert rank["seen"] == []


@pytest.mark.parametrize(("source", "records"), [*UNEVEN.items(), ("undivided", UNEVEN["odd"])])
def test_evaluate_and_predict_count_every_record_once(results, source, records):
    assert results[f"evaluated {source}"] == [[list(range(records))] * 2] * 2


def test_trainer_may_divide_an_undivided_dataset(results):
    first, second = results["undivided"]
    epochs = [flat(first[at : at + STEPS] + second[at : at + STEPS]) for at in (0, 5, 10)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(RECORDS))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
