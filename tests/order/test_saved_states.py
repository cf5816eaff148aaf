import pytest
from order.feeds import batches_of, make_feed
from order.saved_states import CASES, paths_of

from tfrecord_lite.data import loader_state, streams


@pytest.mark.parametrize("name", CASES)
def test_states_of_version_1_give_the_batches_that_they_gave(name):
    case = CASES[name]
    arguments = dict(case["arguments"])
    workers = arguments.pop("num_workers")
    feed = make_feed(paths_of(case), ranks=arguments.pop("world_size"), **arguments)
    epoch, position = loader_state.restore(case["state"], loader_state.describe(feed, workers))
    assert batches_of(feed, workers, epoch, position) == case["rest"]
    assert batches_of(feed, workers, epoch + 1) == case["next_epoch"]


def test_the_bounds_that_the_saved_files_are_too_small_to_reach():
    assert (streams.WINDOW_RECORDS, streams.WINDOW_BYTES) == (100_000, 64 * 2**20)
    assert streams._OPEN_FILES == 16
