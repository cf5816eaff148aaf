"""What trainers and containers ask of a loader, as far as it can be tried without them."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from pytorch.launching import ROOT
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordDataset, TFRecordLoader, id_batches, torch
from support.record_files import SCHEMA, flat, write_numbered

pytestmark = ABOUT_THE_MACHINE
DataLoader = torch.utils.data.DataLoader
packings = pytest.mark.parametrize("packing", ["plain", "gzip"])


def shuffled(paths, **options):
    return TFRecordLoader(paths, SCHEMA, **{"batch_size": 4, "shuffle": True, **options})


@pytest.fixture
def become_rank_1_of_2(monkeypatch):
    def become():
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)

    return become


@packings
def test_a_loader_made_before_the_process_group_follows_it(tmp_path, packing, become_rank_1_of_2):
    paths = write_numbered(tmp_path, [30], packing)
    early, alone = shuffled(paths, num_workers=1, persistent_workers=True), shuffled(paths, rank=0)
    twin = shuffled(paths, rank=1, world_size=2)
    # A look at the loader must not fix its rank.
    assert (len(early), len(next(iter(early))["id"]), early.state_dict()["position"]) == (8, 4, 4)
    become_rank_1_of_2()
    assert (len(early), id_batches(early)) == (4, id_batches(twin))
    assert early.state_dict() == twin.state_dict()
    assert len(flat(id_batches(alone))) == 30


def test_spawned_workers_get_a_rank_that_came_late(tmp_path, become_rank_1_of_2):
    dataset = TFRecordDataset(write_numbered(tmp_path, [6]), batch_size=3)
    become_rank_1_of_2()
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    assert id_batches(loader) == [[3, 4, 5]]


def test_a_streamed_position_of_one_rank_is_refused_on_two(tmp_path, become_rank_1_of_2):
    loader = shuffled(write_numbered(tmp_path, [30], "gzip"), shuffle_buffer=8)
    loader.load_state_dict({**loader.state_dict(), "position": 4})
    become_rank_1_of_2()
    with pytest.raises(ValueError, match=r"world_size=1.*world_size=2"):
        iter(loader)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_of_one_parent_do_not_share_an_epoch(tmp_path, method):
    loader = shuffled(write_numbered(tmp_path, [30]))
    rank = torch.multiprocessing.get_context(method).Process(target=loader.set_epoch, args=[5])
    rank.start()
    rank.join()
    assert (rank.exitcode, loader.state_dict()["epoch"]) == (0, 0)


def test_the_sampler_sets_the_epoch_before_or_after_iter(tmp_path):
    paths = write_numbered(tmp_path, [30])
    loader, twin = shuffled(paths), shuffled(paths)
    epochs = [id_batches(twin) for _ in range(4)]
    loader.sampler.set_epoch(1)
    assert id_batches(loader) == epochs[1]
    batches = iter(loader)
    loader.sampler.set_epoch(0)
    assert id_batches(batches) + id_batches(loader) == epochs[0] + epochs[1]
    batches = iter(loader)
    loader.set_epoch(3)
    assert id_batches(batches) + id_batches(loader) == epochs[2] + epochs[3]


@packings
@pytest.mark.parametrize("skipped", [0, 3, 4, 9])
def test_skip_batches(tmp_path, packing, skipped):
    paths, options = write_numbered(tmp_path, [30], packing), {"rank": 1, "world_size": 2}
    loader, twin = shuffled(paths, **options), shuffled(paths, **options)
    epochs = [id_batches(twin) for _ in range(3)]
    loader.set_epoch(1, skip_batches=skipped)
    loader.set_epoch(1)
    assert [id_batches(loader), id_batches(loader)] == [epochs[1][skipped:], epochs[2]]
    with pytest.raises(ValueError, match="skip_batches"):
        loader.set_epoch(1, skip_batches=-1)


@packings
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_dataloader_counts_the_short_batch_of_each_worker(tmp_path, packing, drop_last):
    dataset = TFRecordDataset(write_numbered(tmp_path, [30], packing))
    loader = DataLoader(dataset, batch_size=6, num_workers=2, drop_last=drop_last)
    assert len(loader) == len(id_batches(loader)) == (4 if drop_last else 6)
    assert len(dataset) == 30


@pytest.mark.parametrize("name", ["sampler", "batch_sampler"])
def test_a_sampler_is_refused_in_a_line(tmp_path, name):
    with pytest.raises(ValueError, match=rf"^{name} is refused.{{,150}}$"):
        shuffled(write_numbered(tmp_path, [3]), **{name: [[number] for number in range(20_000)]})


def test_a_loader_of_a_generator_of_paths_pickles(tmp_path):
    loader = shuffled(Path(path) for path in write_numbered(tmp_path, [9, 9]))
    assert id_batches(pickle.loads(pickle.dumps(loader))) == id_batches(loader)


def output_of(program, folder):
    command = [sys.executable, "-B", "-c", program, *write_numbered(folder, [30])]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


WITHOUT_SHARED_MEMORY = """
import resource, sys
from tfrecord_lite.torch import TFRecordLoader

# Shared memory is a file, so this limit makes every request for some fail.
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
loader = TFRecordLoader(sys.argv[1], batch_size=4)
loader.set_epoch(2)
print(len(list(loader)), len(list(loader.dataset)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's limit on file sizes")
def test_no_workers_need_no_shared_memory(tmp_path):
    assert output_of(WITHOUT_SHARED_MEMORY, tmp_path) == "8 8\n"


WITH_FULL_SHARED_MEMORY = """
import os, sys
from torch.utils.data import DataLoader
from tfrecord_lite.torch import TFRecordDataset

os.statvfs = lambda path: os.statvfs_result([0] * 10)
dataset = TFRecordDataset(sys.argv[1], shuffle=True)
loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, collate_fn=str)
first = list(loader)
dataset.set_epoch(5)
later = list(loader)
dataset.set_epoch(5)
print(first != later == list(map(str, dataset)))
maps = open("/proc/self/maps").read().splitlines()
print([line for line in maps if "/dev/shm/" in line and "/dev/shm/sem." not in line])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_epoch_reaches_workers_when_dev_shm_reports_no_room(tmp_path):
    assert output_of(WITH_FULL_SHARED_MEMORY, tmp_path) == "True\n[]\n"


def test_torch_still_has_the_private_names_that_we_use():
    """`tfrecord_lite.torch.transport` passes over an iterator that lacks this method."""
    iterator = iter(torch.utils.data.DataLoader([0], num_workers=1))
    assert callable(iterator._shutdown_workers)
    assert torch.Tensor in torch.utils.data._utils.collate.default_collate_fn_map
