"""Lightning on two ranks, compared with a loop written by hand."""

import pytest
from integrations.two_ranks import PACKINGS, RECORDS, STEPS, expected, launch
from pytorch.loaders import ABOUT_THE_MACHINE
from support.record_files import flat

pytestmark = ABOUT_THE_MACHINE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def results(folder):
    return launch("lightning_program", folder)


@pytest.fixture(scope="module")
def by_hand(folder, results):
    return expected(folder, "plain", 3)


@pytest.mark.parametrize("packing", PACKINGS)
def test_the_documented_way_resumes_in_mid_epoch(folder, results, packing):
    assert results[f"documented {packing}"] == expected(folder, packing, 3)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_loader_made_before_the_process_group(folder, results, packing):
    assert results[f"early {packing}"] == expected(folder, packing, 3)


def test_reloaded_loaders_reshuffle(results, by_hand):
    assert results["reloaded"] == by_hand


def test_limited_epochs_reshuffle(results, by_hand):
    starts = range(0, 3 * STEPS, STEPS)
    assert results["limited"] == [flat(rank[at : at + 2] for at in starts) for rank in by_hand]


@pytest.mark.parametrize(
    ("scenario", "steps"),
    [
        ("each epoch", [5, 10, 15]),
        ("each step", range(1, 16)),
        ("each validation", [2, 4, 7, 9, 12, 14]),
    ],
)
def test_resuming_from_every_checkpoint(results, by_hand, scenario, steps):
    assert results[scenario] == [{str(step): rank[step:] for step in steps} for rank in by_hand]


def test_a_run_of_max_steps_resumes_from_an_epochs_end_with_whole_epochs(folder, results):
    # Lightning spends one epoch number on finishing the epoch that was saved.
    assert results["each epoch by steps"] == [
        {"5": rank[10:], "10": rank[15:], "15": []} for rank in expected(folder, "plain", 4)
    ]


def test_a_cycled_loader_resumes(results):
    for whole, rest in results["cycled"]:
        assert (len(whole), rest) == (STEPS, whole[3:])


@pytest.mark.parametrize("made", ["given", "hook"])
def test_overfitting_repeats_the_same_batches(results, made):
    batches = [list(range(start, start + 6)) for start in range(0, 24, 6)]
    assert results[f"overfit {made}"] == [batches[0::2] * 3, batches[1::2] * 3]


@pytest.mark.parametrize("made", ["given", "hook"])
def test_predict_leaves_out_no_record(results, made):
    assert sorted(flat(flat(results[f"predict {made}"]))) == list(range(RECORDS + 1))


@pytest.mark.parametrize("method", ["validate", "test"])
@pytest.mark.parametrize("size_and_shuffle", ["6 False", "1 False", "1 True"])
def test_evaluation_counts_every_record_once(results, method, size_and_shuffle):
    seen, means = zip(*results[f"{method} {size_and_shuffle}"], strict=True)
    assert sorted(flat(flat(seen))) == list(range(RECORDS + 1))
    assert means == pytest.approx([RECORDS / 2] * 2)


def test_the_short_batches_of_all_workers_are_trained_on(results):
    assert sorted(flat(flat(results["own dataloader"]))) == list(range(RECORDS))


def test_fabric_keeps_a_restored_epoch(results, by_hand):
    assert results["fabric"] == [rank[STEPS + 2 :] for rank in by_hand]
