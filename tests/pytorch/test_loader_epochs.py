"""Exact epochs and resuming, with real worker processes."""

import json
import pickle
from itertools import islice

import pytest
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordDataset, TFRecordLoader, id_batches, torch
from support.record_files import SCHEMA, flat, ids, write_numbered

pytestmark = ABOUT_THE_MACHINE
DataLoader = torch.utils.data.DataLoader
MANY = [3, 0, 5, 1, 0, 7, 2, 2, 4, 1, 6, 3, 0]
STREAMED = {"max_cache_bytes": 0}
packings = pytest.mark.parametrize("packing", ["plain", "gzip"])


def shuffled(paths, **options):
    return TFRecordLoader(paths, SCHEMA, **{"batch_size": 4, "shuffle": True, **options})


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("counts", "packing"),
    [([23], "plain"), ([23], "zlib"), (MANY, "plain"), (MANY, "gzip"), ([1, 0, 1], "gzip")],
)
def test_each_record_comes_once(tmp_path, counts, packing, workers):
    paths = write_numbered(tmp_path, counts, packing)
    for ranks in (1, 2, 3):
        given = []
        for rank in range(ranks):
            loader = shuffled(
                paths, num_workers=workers, rank=rank, world_size=ranks, equal_steps=False
            )
            batches = id_batches(loader)
            assert len(batches) == len(loader)
            given += flat(batches)
        assert sorted(given) == list(range(sum(counts)))


@packings
@pytest.mark.parametrize("count", [0, 2])
def test_fewer_records_than_ranks_make_no_step(tmp_path, packing, count):
    paths = write_numbered(tmp_path, [count], packing)
    loader = shuffled(paths, num_workers=2, rank=0, world_size=3)
    assert (len(loader), list(loader)) == (0, [])


@packings
@pytest.mark.parametrize("transform", [None, dict])
def test_workers_do_not_change_the_order_of_one_stream(tmp_path, packing, transform):
    paths = write_numbered(tmp_path, [20_000 if transform is None else 700], packing)
    loader = TFRecordLoader(paths, batch_size=64, num_workers=2, transform=transform)
    given = flat(id_batches(loader))
    assert given == list(range(20_000 if transform is None else 700))


@packings
@pytest.mark.parametrize("persistent", [False, True])
def test_each_epoch_has_a_new_order_which_the_seed_fixes(tmp_path, packing, persistent):
    paths = write_numbered(tmp_path, [30], packing)
    loader, twin = shuffled(paths, num_workers=2, persistent_workers=persistent), shuffled(paths)
    epochs = [id_batches(loader) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2] != epochs[0]
    assert [id_batches(twin) for _ in range(3)] == epochs
    assert id_batches(shuffled(paths, seed=1)) not in epochs
    loader.set_epoch(1)
    assert id_batches(loader) == epochs[1]
    loader.dataset.set_epoch(0)
    assert id_batches(loader) == epochs[0]


def test_spawned_persistent_workers(tmp_path):
    paths = write_numbered(tmp_path, [30], "gzip", {5: "payload"})
    errors, twin = [], shuffled(paths, on_error=lambda error: None)
    loader = shuffled(
        paths,
        num_workers=2,
        persistent_workers=True,
        multiprocessing_context="spawn",
        on_error=lambda error: errors.append(error.record),
    )
    epochs = [id_batches(twin), id_batches(twin)]
    assert [id_batches(loader), id_batches(loader)] == epochs
    assert errors == [5, 5]
    loader.load_state_dict({**loader.state_dict(), "epoch": 0, "position": 12})
    assert id_batches(loader) == epochs[0][3:]


def test_a_pass_that_is_left_early_moves_persistent_workers_on(tmp_path):
    paths = write_numbered(tmp_path, [30])
    loader, twin = shuffled(paths, num_workers=1, persistent_workers=True), shuffled(paths)
    epochs = [id_batches(twin) for _ in range(3)]
    assert id_batches(islice(loader, 3)) == epochs[0][:3]
    assert id_batches(islice(loader, len(loader))) == epochs[1]
    assert id_batches(islice(loader, len(loader))) == epochs[2]
    loader.set_epoch(2)
    assert id_batches(loader) == epochs[2]


def test_a_look_at_the_first_batch_does_not_disturb_a_pass(tmp_path):
    loader = shuffled(write_numbered(tmp_path, [30]))
    for step, _ in enumerate(loader, 1):
        assert loader.state_dict()["position"] == 4 * step
        if step == 3:
            next(iter(loader))
    assert loader.state_dict()["epoch"] == 1


@packings
def test_data_sorted_by_class_mixes_from_the_first_step(tmp_path, packing):
    paths = write_numbered(tmp_path, [200] * 10, packing)
    first = next(iter(shuffled(paths, batch_size=64, num_workers=2)))
    assert len(set((first["id"] // 200).tolist())) >= 5


@packings
@pytest.mark.parametrize("workers", [0, 3])
def test_resuming_from_every_step(tmp_path, packing, workers):
    paths = write_numbered(tmp_path, MANY, packing)
    options = {"num_workers": workers, "rank": 1, "world_size": 2}
    loader = shuffled(paths, **options)
    states, first = [loader.state_dict()], []
    for batch in loader:
        first.append(batch["id"].tolist())
        states.append(loader.state_dict())
    between, second = loader.state_dict(), id_batches(loader)
    resumed = shuffled(paths, persistent_workers=workers > 0, **options)
    for step, state in enumerate(states):
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        resumed.set_epoch(0)
        assert (id_batches(resumed), id_batches(resumed)) == (first[step:], second)
    resumed.load_state_dict(between)
    assert id_batches(resumed) == second


def test_files_that_seek_resume_on_other_numbers_and_in_another_folder(tmp_path):
    paths, given, states = write_numbered(tmp_path / "old", MANY), [], []
    for rank in range(2):
        loader = shuffled(paths, rank=rank, world_size=2, num_workers=2)
        given += flat(id_batches(islice(loader, 2)))
        states.append(loader.state_dict())
    assert states[0] == states[1]
    for rank in range(3):
        loader = shuffled(write_numbered(tmp_path / "new", MANY), rank=rank, world_size=3)
        loader.load_state_dict(states[0])
        given += flat(id_batches(loader))
    assert sorted(given) == list(range(34))


@pytest.mark.parametrize(
    ("options", "both"),
    [
        ({"seed": 7}, "seed=0.*seed=7"),
        ({"shuffle": False}, "shuffle=True.*shuffle=False"),
        ({"limit": 5}, "limit=None.*limit=5"),
        ({"num_workers": 2}, "num_workers=1.*num_workers=2"),
        ({"rank": 0, "world_size": 3}, "world_size=1.*world_size=3"),
        ({"batch_size": 5}, "batch_size=4.*batch_size=5"),
    ],
)
def test_a_state_of_another_order_is_refused(tmp_path, options, both):
    paths = write_numbered(tmp_path, [2] * 16, "gzip")
    loader = shuffled(paths, **STREAMED)
    next(iter(loader))
    with pytest.raises(ValueError, match=both):
        shuffled(paths, **STREAMED, **options).load_state_dict(loader.state_dict())


def test_streamed_files_take_other_numbers_between_epochs(tmp_path):
    paths = write_numbered(tmp_path, [2] * 16, "gzip")
    loader, other = shuffled(paths, **STREAMED), shuffled(paths, rank=0, world_size=2, **STREAMED)
    list(loader)
    other.load_state_dict(loader.state_dict())
    assert other.state_dict()["epoch"] == 1


def test_a_state_of_other_files_is_refused(tmp_path):
    state = shuffled(write_numbered(tmp_path, [100])).state_dict()
    for loader in (
        shuffled(write_numbered(tmp_path / "more", [100, 1])),
        shuffled(write_numbered(tmp_path / "same size", [100], damage={99: "payload"})),
    ):
        with pytest.raises(ValueError, match="files=") as caught:
            loader.load_state_dict(state)
        assert state["files"] in str(caught.value)
        assert loader.state_dict()["files"] in str(caught.value)


def test_what_is_no_state_is_refused(tmp_path):
    loader = shuffled(write_numbered(tmp_path, [3]))
    own = loader.state_dict()
    for state in (None, {}, {**own, "version": 3}, {**own, "position": -1}, {**own, "epoch": "1"}):
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(state)


@packings
@pytest.mark.parametrize("workers", [0, 3])
def test_a_dataset_in_a_dataloader(tmp_path, packing, workers):
    paths, records, batches = write_numbered(tmp_path, MANY, packing), [], []
    for rank in range(2):
        options = {"shuffle": True, "rank": rank, "world_size": 2}
        dataset = TFRecordDataset(paths, **options)
        records += flat(id_batches(DataLoader(dataset, batch_size=5, num_workers=workers)))
        assert len(dataset) == 17
        dataset = TFRecordDataset(paths, batch_size=5, **options)
        batches += id_batches(DataLoader(dataset, batch_size=None, num_workers=workers))
        assert len(dataset) == 4
    assert sorted(records) == sorted(flat(batches)) == list(range(34))
    assert list(map(len, batches)) == [5, 5, 5, 2] * 2


@pytest.mark.parametrize("method", [None, "spawn"])
def test_set_epoch_of_a_dataset_reaches_persistent_workers(tmp_path, method):
    dataset = TFRecordDataset(write_numbered(tmp_path, [30]), shuffle=True)
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(
        dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context=method
    )
    first, second = ids(loader), ids(loader)
    dataset.set_epoch(0)
    assert ids(loader) == first != second == ids(dataset)


@pytest.mark.parametrize("kind", [TFRecordLoader, TFRecordDataset])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"shard": (0, 2)}, ValueError),
        ({"epochs": 2}, ValueError),
        ({"seed": None}, ValueError),
        ({"in_order": False}, ValueError),
        ({"world_size": 2}, ValueError),
        ({"rank": 2, "world_size": 2}, ValueError),
        ({"batch_size": 0}, ValueError),
        ({"num_workers": -1}, ValueError),
        ({"batch_transform": "flip"}, TypeError),
        ({"shufle": True}, TypeError),
    ],
)
def test_refusals_name_the_argument(tmp_path, kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        kind(write_numbered(tmp_path, [3]), **{"batch_size": 2, **options})


def test_workers_cannot_share_an_open_file(tmp_path):
    with open(write_numbered(tmp_path, [3])[0], "rb") as file:
        with pytest.raises(ValueError, match="give its path"):
            shuffled(file, num_workers=1)
        file.seek(0)
        assert sorted(flat(id_batches(shuffled(file)))) == [0, 1, 2]
