"""Accelerate on two ranks: each use is exact, or is refused with its remedy."""

import pytest
from integrations.two_ranks import PACKINGS, RECORDS, UNEVEN, expected, launch
from pytorch.loaders import ABOUT_THE_MACHINE
from support.record_files import flat

pytestmark = ABOUT_THE_MACHINE
dispatching = pytest.mark.parametrize("dispatch", [None, True, False])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("accelerate")


@pytest.fixture(scope="module")
def results(folder):
    return launch("accelerate_program", folder)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("step", [7, 10])
def test_the_documented_way_resumes(folder, results, packing, step):
    assert results[f"documented {packing} {step}"] == expected(folder, packing, 3)


@dispatching
def test_a_prepared_loader_is_exact_and_reshuffles(folder, results, dispatch):
    assert results[f"loader {dispatch}"] == expected(folder, "plain", 2)


@dispatching
@pytest.mark.parametrize("dataset", ["early", "plain", "workers", "ranked", "wrapped"])
def test_dividing_twice_is_refused_on_every_rank(results, dataset, dispatch):
    for rank in results[f"{dataset} {dispatch}"]:
        assert "rank=0, world_size=1" in rank["error"]


@dispatching
def test_accelerate_may_divide_an_undivided_dataset(results, dispatch):
    assert sorted(flat(flat(results[f"undivided {dispatch}"]))) == list(range(RECORDS))


@pytest.mark.parametrize(("source", "records"), UNEVEN.items())
def test_gather_for_metrics_gives_every_record_once(results, source, records):
    assert results[f"gathered {source}"] == [list(range(records))] * 2


@pytest.mark.parametrize("scenario", ["sized early", "sized early, unprepared"])
def test_a_schedule_that_would_end_halfway_stops_before_the_first_step(results, scenario):
    for rank in results[scenario]:
        assert "step_scheduler_with_optimizer=False" in rank["error"]
        assert rank["rates"] == []


@pytest.mark.parametrize("scenario", ["stepped by hand", "sized late"])
def test_a_schedule_lasts_the_whole_epoch(results, scenario):
    assert results[scenario] == [pytest.approx([1, 0.8, 0.6, 0.4, 0.2])] * 2


@pytest.mark.parametrize(
    ("scenario", "remedy"), [("skipped", "skip_batches=n"), ("rebuilt", "Use the loader as it is")]
)
def test_rebuilding_a_loader_is_refused(results, scenario, remedy):
    for rank in results[scenario]:
        assert remedy in rank["error"]
