"""Which records each loop over a `Loader` gets."""

import gzip
import io
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import wire
from support.contract import Run, batches
from support.record_files import SCHEMA, flat, ids, write_numbered

import tfrecord_lite as tfr


def loader_of(source, **options):
    return tfr.Loader(source, SCHEMA, **{"batch_size": 4, "shuffle": True, **options})


@pytest.fixture
def paths(tmp_path):
    return write_numbered(tmp_path, [30])


@pytest.fixture
def epochs(paths):
    twin = loader_of(paths)
    return [batches(twin) for _ in range(4)]


@pytest.mark.parametrize("seed", range(8 * int(os.environ.get("TFRECORD_EXAMPLES", "15"))))
def test_random_runs_keep_the_promises(tmp_path, seed):
    run = Run(tmp_path, seed, tfr.Loader)
    run.check_breaks_and_resumes()
    run.check_nothing_repeats_early()


def test_it_gives_numpy_and_never_imports_torch(paths):
    program = (
        "import sys, tfrecord_lite as tfr\n"
        "batch = next(iter(tfr.Loader(sys.argv[1], batch_size=2, transform=dict, threads=2)))\n"
        "print(repr(batch), 'torch' in sys.modules)"
    )
    root = Path(tfr.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", program, *paths], cwd=root, text=True)
    assert output == "{'id': array([0, 1])} False\n"


def test_its_epochs_are_those_of_read(paths, epochs):
    assert flat(flat(epochs)) == ids(tfr.read(paths, SCHEMA, shuffle=True, seed=0, epochs=4))


def test_a_loop_that_is_left_keeps_its_place_until_the_next(paths, epochs):
    loader = loader_of(paths)
    batches(loader, 2)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 8)
    assert batches(loader, 3) == epochs[1][:3]
    loader.set_epoch(1)
    assert batches(loader, 3) == epochs[1][:3]
    loader.load_state_dict(loader.state_dict())
    assert batches(loader) == epochs[1][3:]


def test_only_one_look_in_a_row_is_free(paths, epochs):
    loader = loader_of(paths)
    iter(loader)
    assert flat(batches(loader, 1) for _ in range(4)) == [epochs[n][0] for n in (0, 0, 1, 2)]
    assert batches(loader) == epochs[3]


def test_a_look_inside_a_loop_leaves_the_state_alone(paths):
    loader = loader_of(paths)
    for step, _ in enumerate(loader, 1):
        next(iter(loader))
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (0, 4 * step)
    assert loader.state_dict()["epoch"] == 1


def test_on_several_ranks_no_look_counts_and_ten_are_an_error(paths):
    loader, unshuffled = (loader_of(paths, rank=0, world_size=2, shuffle=s) for s in (True, False))
    for epoch in range(2):
        loader.set_epoch(epoch)
        assert len({tuple(*batches(loader, 1)) for _ in range(9)}) == 1
        with pytest.raises(ValueError, match="set_epoch"):
            iter(loader)
    assert flat(batches(unshuffled, 1) for _ in range(20)) == [[0, 1, 2, 3]] * 20


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 50}, {"shuffle": False}])
def test_the_last_two_steps_share_what_is_left(tmp_path, options):
    paths = write_numbered(tmp_path, [131])
    options = {"batch_size": 16, "world_size": 8, **options}
    shares = [batches(loader_of(paths, rank=rank, **options)) for rank in range(8)]
    assert [list(map(len, share)) for share in shares] == [[9, 9], [9, 8]] + [[8, 8]] * 6
    assert sorted(flat(flat(shares))) == list(range(131))
    resumed = loader_of(paths, rank=0, **options)
    resumed.set_epoch(0, skip_batches=1)
    assert resumed.state_dict()["position"] == 66 and batches(resumed) == shares[0][1:]


@pytest.mark.parametrize(("count", "batch_size"), [(7, 1), (2, 4)])
def test_an_unshuffled_loader_refuses_to_leave_records_out(tmp_path, count, batch_size):
    paths, options = write_numbered(tmp_path, [count]), {"rank": 0, "world_size": 3}
    with pytest.raises(ValueError, match=r"equal_steps=False.*drop_last=True"):
        batches(loader_of(paths, batch_size=batch_size, shuffle=False, **options))
    assert len(batches(loader_of(paths, batch_size=batch_size, **options))) == count // 3


@pytest.mark.parametrize("options", [{}, {"max_cache_bytes": 0}])
def test_short_epochs_go_on_and_a_limit_repeats(tmp_path, options):
    paths, options = write_numbered(tmp_path, [6, 4], "gzip"), {"shuffle": False, **options}
    short, limited = (
        loader_of(paths, steps_per_epoch=1, **options),
        loader_of(paths, limit=4, **options),
    )
    assert flat(flat(batches(short) for _ in range(5))) == [*range(10)] * 2
    assert batches(limited) == batches(limited) == [[0, 1, 2, 3]]


def test_length_groups_of_a_mixture_stay_whole_in_later_epochs(tmp_path):
    sources = write_numbered(tmp_path, [13, 10])
    loader = loader_of(sources, weights=[1, 1], group_by_length="id")
    for batch in flat(batches(loader) for _ in range(5)):
        assert len({number < 13 for number in batch}) == 1


class Counting(io.RawIOBase):
    """A compressed file that counts the bytes that are read of it."""

    def __init__(self, first, count):
        self.file, self.bytes_read = io.BytesIO(gzip.compress(wire.numbered(count, first))), 0
        self.seekable, self.seek, self.tell = self.file.seekable, self.file.seek, self.file.tell

    def readinto(self, target):
        self.bytes_read += (count := self.file.readinto(target))
        return count


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_endless_stream_does_not_read_again_what_it_has_counted(monkeypatch, shuffle):
    monkeypatch.setattr("tfrecord_lite.order.epochs._BUNDLE_BYTES", 1)
    files, copies = ([Counting(10 * number, 10) for number in range(80)] for _ in range(2))
    options = {"steps_per_epoch": 5, "shuffle": shuffle, "max_cache_bytes": 0}
    loader, twin = loader_of(files, **options), loader_of(copies, **options)
    epochs = [batches(twin) for _ in range(81)]
    assert sorted(flat(flat(epochs[:40]))) == sorted(flat(flat(epochs[40:80]))) == [*range(800)]

    def files_read(epoch):
        before = [file.bytes_read for file in files]
        loader.set_epoch(epoch)
        assert batches(loader) == epochs[epoch]
        return sum(file.bytes_read > old for file, old in zip(files, before, strict=True))

    assert files_read(80) == 80
    assert max(files_read(39), files_read(75)) <= 16
    loader.set_epoch(10**12)
    assert len(batches(loader)) == 5


def test_a_stream_of_empty_files_takes_the_others(tmp_path):
    paths = write_numbered(tmp_path, [8] + [0] * 7, "gzip")
    options = {"steps_per_epoch": 2, "shuffle": False, "max_cache_bytes": 0}
    assert flat(batches(loader_of(paths, rank=1, world_size=2, **options))) == [*range(8)]
    with pytest.raises(ValueError, match="no record to fill"):
        batches(loader_of(paths[1:], **options))


@pytest.mark.parametrize("call", [loader_of, tfr.load])
def test_a_shuffle_of_few_files_above_the_cap_is_refused(tmp_path, call):
    paths, options = write_numbered(tmp_path, [2] * 16, "gzip"), {"max_cache_bytes": 100}
    with pytest.raises(ValueError, match=r"max_cache_bytes.*shuffle_buffer"):
        call(paths[1:], shuffle=True, **options)
    assert len(call(paths, shuffle=True, **options))
    assert len(call(paths[1:], shuffle_buffer=9, **options))


def test_a_large_source_has_a_computed_order_with_the_same_promises(paths, epochs, monkeypatch):
    state = loader_of(paths).state_dict() | {"version": 1, "position": 8}
    monkeypatch.setattr("tfrecord_lite.order.epochs.MAX_SHUFFLED_RECORDS", 29)
    loader = loader_of(paths)
    first, second = flat(batches(loader)), flat(batches(loader))
    assert sorted(first) == sorted(second) == list(range(30))
    assert flat(epochs[0]) != first != second
    loader.load_state_dict(state)
    batches(loader, 2)
    loader.load_state_dict(loader.state_dict())
    assert [batches(loader), flat(batches(loader))] == [epochs[0][4:], second]


def test_the_refusal_of_other_data_names_the_line_that_goes_on(tmp_path):
    old, more = write_numbered(tmp_path, [20, 10])
    saved, loader = loader_of(old), loader_of([old, more])
    saved.set_epoch(2)
    batches(saved, 2)
    with pytest.raises(ValueError, match="files=") as caught:
        loader.load_state_dict(saved.state_dict())
    exec(re.search(r"loader\.set_epoch\(\d+\)", str(caught.value))[0])
    assert loader.state_dict()["epoch"] == 3
    assert sorted(flat(batches(loader))) == list(range(30))


def test_a_state_moves_between_streams_and_copies_where_it_can(tmp_path):
    paths = write_numbered(tmp_path, [2] * 16, "gzip")
    streamed, copied = loader_of(paths, max_cache_bytes=0), loader_of(paths)
    rest = iter(streamed)
    next(rest)
    copied.load_state_dict(streamed.state_dict())
    assert batches(copied) == batches(rest)
    streamed.load_state_dict(copied.state_dict())
    batches(copied, 2)
    with pytest.raises(ValueError, match="Raise max_cache_bytes"):
        streamed.load_state_dict(copied.state_dict())


@pytest.mark.parametrize("change", [{"lanes": [2]}, {"stretch": [5]}, {"stretch": [5, "6"]}])
def test_a_misshapen_state_is_refused(paths, change):
    loader = loader_of(paths, shuffle_buffer=5, steps_per_epoch=3)
    with pytest.raises(ValueError, match="state"):
        loader.load_state_dict(loader.state_dict() | {"position": 4, **change})


def draw(record):
    return {"id": np.random.randint(2**40, dtype=np.int64)}


def test_ranks_and_epochs_draw_their_own_numbers_and_a_resumed_run_the_same(paths):
    first, second = (loader_of(paths, rank=rank, world_size=2, transform=draw) for rank in (0, 1))
    draws = [batches(first), batches(first), batches(second)]
    assert len(set(flat(flat(draws)))) == 45
    first.set_epoch(1, skip_batches=2)
    assert batches(pickle.loads(pickle.dumps(first))) == draws[1][2:]
