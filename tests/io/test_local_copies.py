"""Local copies: made once for all who want them, within the cap, and never left behind."""

import errno
import gc
import gzip
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
import zlib
from pathlib import Path

import pytest
from support import wire
from support.http_server import serving, wait_for_downloads
from support.record_files import SCHEMA, ids, write_numbered

import tfrecord_lite as tfr
from tfrecord_lite.records.cache import WorkFolder

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
# Prints the number of records, waits for a line, and then prints the sum of their ids.
JOB = """
import sys, tfrecord_lite as tfr
schema, cache_dir = {"id": tfr.FixedLenFeature([], "int64")}, sys.argv[1] or None
dataset = tfr.Dataset(sys.argv[2:], schema, cache_dir=cache_dir)
print(len(dataset), flush=True)
sys.stdin.readline()
print(dataset[:]["id"].sum())
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    return tmp_path / "temporary"


@pytest.fixture
def server():
    pytest.importorskip("aiohttp")
    pytest.importorskip("fsspec")
    with serving() as running:
        yield running


@pytest.fixture
def start():
    """Starts a job in a process of its own."""
    jobs = []

    def start_job(sources, cache_dir="", program=JOB):
        command = [sys.executable, "-c", program, str(cache_dir), *map(str, sources)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        jobs.append(subprocess.Popen(command, text=True, **pipes))
        return jobs[-1]

    yield start_job
    for job in jobs:
        with job:
            job.kill()


def finish(job):
    output = job.communicate("\n", timeout=120)[0]
    assert job.returncode == 0
    return int(output.split()[-1])


def serve(server, files=16, records=1000, pack=bytes):
    server.files = {f"/{n}": pack(wire.numbered(records, n * records)) for n in range(files)}
    return [server.url + path for path in server.files]


def stored_bytes(server):
    return sum(map(len, server.files.values()))


def copies(folder):
    return sorted(folder.rglob("*.tfrecord"))


def shuffled(source, **options):
    return tfr.load(source, SCHEMA, shuffle=True, seed=3, **options)["id"].tolist()


@pytest.mark.parametrize("packing", ["gzip", "zlib"])
def test_copies_are_shuffled_as_plain_files_are(tmp_path, temporary, packing):
    plain = write_numbered(tmp_path / "plain", [50, 0, 70])
    packed = write_numbered(tmp_path / "packed", [50, 0, 70], packing)
    assert shuffled(packed) == shuffled([packed[0], *plain[1:]]) == shuffled(plain)
    gc.collect()
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_the_cap_counts_inflated_bytes_exactly(tmp_path, is_kept, pack):
    parts, paths = [wire.numbered(4000), wire.numbered(3000, 4000)], [tmp_path / n for n in "ab"]
    for part, path in zip(parts, paths, strict=True):
        path.write_bytes(pack(part))
    size, cache_dir = sum(map(len, parts)), tmp_path / "cache" if is_kept else None
    for _ in range(2):  # The second time, the cache holds the copies.
        with pytest.raises(ValueError, match=r"max_cache_bytes.*shuffle_buffer"):
            shuffled(paths, max_cache_bytes=size - 1, cache_dir=cache_dir)
        assert sorted(shuffled(paths, max_cache_bytes=size, cache_dir=cache_dir)) == [*range(7000)]


def test_remote_files_above_the_cap_are_streamed_and_downloaded_once(server, tmp_path):
    urls = serve(server)
    assert len(shuffled(urls, max_cache_bytes=100_000, cache_dir=tmp_path / "cache")) == 16_000
    assert server.sent < 1.1 * stored_bytes(server) and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("shuffle", [False, True])
def test_short_epochs_above_the_cap_go_on_near_where_they_stopped(server, monkeypatch, shuffle):
    monkeypatch.setattr("tfrecord_lite.order.epochs._BUNDLE_BYTES", 1)
    urls, options = serve(server, files=48, records=10), {"max_cache_bytes": 0, "shuffle": shuffle}
    loader = tfr.Loader(urls, SCHEMA, batch_size=10, steps_per_epoch=24, **options)
    first = [number for batch in loader for number in batch["id"]]
    wait_for_downloads()
    server.settle()
    server.traffic()
    assert sorted(first + [number for batch in loader for number in batch["id"]]) == [*range(480)]
    assert server.sent < (0.7 if shuffle else 0.55) * stored_bytes(server)


def test_gzip_trailers_show_that_files_are_above_the_cap(tmp_path):
    paths = write_numbered(tmp_path / "data", [2000] * 16, "gzip")
    cap = 2 * sum(map(os.path.getsize, paths))
    assert len(shuffled(paths, max_cache_bytes=cap, cache_dir=tmp_path / "cache")) == 32_000
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("share", "is_copied"), [(0.6, False), (2, True)])
def test_a_sample_of_trailers_settles_a_clear_case(server, share, is_copied):
    urls = serve(server, files=300, records=400, pack=gzip.compress)
    cap = int(share * sum(len(gzip.decompress(data)) for data in server.files.values()))
    trailers = []
    server.on_request = lambda method, path, first: trailers.append(path) if first else None
    loader = tfr.Loader(urls, SCHEMA, batch_size=4, max_cache_bytes=cap)
    assert (loader.state_dict()["records"] is not None) == is_copied
    assert 0 < len(trailers) < 150
    assert is_copied or server.requests.count("GET") < 150


def test_many_unlike_gzip_files_that_just_fit_are_copied(tmp_path):
    parts = [wire.numbered(400, 400 * n) for n in range(200)]
    for n, part in enumerate(parts):
        (tmp_path / f"{n}.gz").write_bytes(gzip.compress(part, 9 if n % 10 else 0))
    options = {"batch_size": 4, "max_cache_bytes": sum(map(len, parts))}
    assert tfr.Loader(tmp_path / "*.gz", SCHEMA, **options).state_dict()["records"] == 80_000


@posix_only
def test_a_cache_dir_may_be_deleted_while_it_is_filled(server, tmp_path):
    urls, cache, deleted = serve(server), tmp_path / "cache", threading.Event()

    def delete(method, path, first):
        if (method, path) == ("GET", "/8") and not deleted.is_set():
            deleted.set()
            shutil.rmtree(cache, ignore_errors=True)

    server.on_request = delete
    assert sorted(shuffled(urls, cache_dir=cache)) == [*range(16_000)] and deleted.is_set()


@pytest.mark.parametrize("cache_dir", ["memory://cache", ""])
def test_a_cache_dir_is_a_local_folder(tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="cache_dir"):
        shuffled(write_numbered(tmp_path / "data", [5], "gzip"), cache_dir=cache_dir)


def test_the_last_bytes_of_a_cut_file_are_not_taken_for_its_size(tmp_path):
    data = gzip.compress(wire.numbered(5000))
    (tmp_path / "a").write_bytes(data[: len(data) // 2] + b"\xff" * 4)
    with pytest.raises(tfr.CorruptRecordError):
        shuffled(tmp_path / "a", max_cache_bytes=10**6)


def test_finding_out_leaves_no_copy_and_is_not_repeated(server, tmp_path):
    urls, cache = serve(server, pack=zlib.compress), tmp_path / "cache"
    options = {"max_cache_bytes": 2 * stored_bytes(server), "cache_dir": cache}
    first = shuffled(urls, **options)
    assert [path.stat().st_size for path in cache.iterdir()] == [0]
    server.traffic()
    assert shuffled(urls, **options) == first
    assert server.sent < 1.1 * stored_bytes(server)


@pytest.mark.parametrize(("cap", "is_copied"), [(10**6, True), (1000, False)])
def test_a_dataset_copies_plain_remote_files_into_a_cache_dir_that_they_fit(
    server, tmp_path, temporary, cap, is_copied
):
    urls = serve(server, 2)
    without_cache_dir = tfr.Dataset(urls, SCHEMA)
    dataset = tfr.Dataset(urls, SCHEMA, cache_dir=tmp_path / "cache", max_cache_bytes=cap)
    assert dataset[1500]["id"] == without_cache_dir[1500]["id"] == 1500
    assert len(copies(tmp_path / "cache")) == 2 * is_copied and os.listdir(temporary) == []


@pytest.mark.parametrize("is_kept", [False, True])
def test_jobs_that_race_download_each_byte_once(server, start, tmp_path, temporary, is_kept):
    urls, cache = serve(server, pack=gzip.compress), tmp_path / "cache"
    server.on_request = lambda method, path, first: time.sleep(0.05)
    jobs = [start(urls, cache if is_kept else "") for _ in range(3)]
    assert [job.stdout.readline() for job in jobs] == ["16000\n"] * 3
    assert len(copies(tmp_path)) == 16
    # Each ends while the later ones still need the copies.
    assert [finish(job) for job in jobs] == [sum(range(16_000))] * 3
    assert server.sent < 1.1 * stored_bytes(server)
    assert os.listdir(temporary) == []
    assert not is_kept or sorted(cache.iterdir()) == copies(cache)


@pytest.mark.parametrize("is_kept", [False, True])
def test_jobs_that_come_and_go_share_a_cold_cache(start, tmp_path, temporary, is_kept):
    program = """
import sys, tfrecord_lite as tfr
schema, cache_dir = {"id": tfr.FixedLenFeature([], "int64")}, sys.argv[1] or None
print(flush=True)
sys.stdin.readline()
datasets = (tfr.Dataset(sys.argv[n:], schema, cache_dir=cache_dir) for n in range(13, 1, -1))
print(sum(len(dataset.steps(prefix="")[:]["id"]) for dataset in datasets))
"""
    paths, cache = write_numbered(tmp_path / "data", [10] * 12, "gzip"), tmp_path / "cache"
    jobs = [start(paths, cache if is_kept else "", program) for _ in range(3)]
    assert [job.stdout.readline() for job in jobs] == ["\n"] * 3
    for job in jobs:
        print(file=job.stdin, flush=True)
    assert [(job.stdout.read(), job.wait()) for job in jobs] == [("780\n", 0)] * 3
    assert os.listdir(temporary) == []
    assert not is_kept or len(os.listdir(cache)) == 2 * 12


def test_many_files_are_downloaded_at_once(server, tmp_path):
    urls, together = serve(server), threading.Barrier(8, timeout=60)

    def wait_for_others(method, path, first):
        if method == "GET" and path in server.files:
            together.wait()

    server.on_request = wait_for_others
    assert len(tfr.Dataset(urls, SCHEMA, cache_dir=tmp_path / "cache")) == 16_000
    assert not together.broken


def test_a_job_that_is_killed_halfway_leaves_its_finished_copies_and_nothing_else(
    server, start, tmp_path
):
    urls, cache, resumed = serve(server), tmp_path / "cache", threading.Event()

    def stall(method, path, first):
        if (method, path) == ("GET", "/8"):
            resumed.wait(120)

    server.on_request = stall
    killed = start(urls, cache)
    while len(copies(cache)) < 8:
        assert killed.poll() is None
        time.sleep(0.02)
    waiting = start(urls, cache)
    killed.kill()
    killed.wait()
    resumed.set()
    assert finish(waiting) == sum(range(16_000))
    assert sorted(cache.iterdir()) == copies(cache) and len(copies(cache)) == 16
    assert server.sent < 1.6 * stored_bytes(server)


def test_the_next_run_removes_the_copies_of_dead_jobs_alone(start, tmp_path, temporary):
    paths = write_numbered(tmp_path / "data", [10, 10, 10], "gzip")
    dead, alive = start(paths[:1]), start(paths[1:2])
    assert dead.stdout.readline() == alive.stdout.readline() == "10\n"
    dead.kill()
    dead.wait()
    (not_ours := temporary / "tfrecord_lite-notes").mkdir()
    assert finish(start(paths[2:])) == sum(range(20, 30))
    assert [path.read_bytes() for path in copies(temporary)] == [wire.numbered(10, 10)]
    assert finish(alive) == sum(range(10, 20))
    assert list(temporary.iterdir()) == [not_ours]


@posix_only
@pytest.mark.parametrize(
    "ending",
    [
        "fork.Process(target=lambda: kept.append(open_it())).start()",
        "kept.append(open_it()); fork.Process(target=signal.pause, daemon=True).start()",
        "one = open_it(); fork.Process(target=signal.pause, daemon=True).start(); del one",
    ],
)
def test_nothing_stays_after_forked_processes(start, tmp_path, temporary, ending):
    program = f"""
import multiprocessing, signal, sys, tfrecord_lite as tfr
fork, kept, open_it = multiprocessing.get_context("fork"), [], lambda: tfr.Dataset(sys.argv[2])
{ending}
print(0)
"""
    assert finish(start(write_numbered(tmp_path / "data", [5], "gzip"), "", program)) == 0
    assert os.listdir(temporary) == []


def test_a_work_folder_has_one_turn_at_a_time_while_others_come_and_go(temporary):
    inside, overlaps = [], []

    def visit():
        for _ in range(20):
            folder = WorkFolder(str(temporary), "0" * 32)
            with folder.turn():
                inside.append(path := Path(folder.path, "file"))
                path.write_bytes(b"x")
                overlaps.append((len(inside), path.read_bytes()))
                inside.pop()
            folder.release()

    threads = [threading.Thread(target=visit) for _ in range(4)]
    for method in threading.Thread.start, threading.Thread.join:
        list(map(method, threads))
    assert overlaps == [(1, b"x")] * 80 and os.listdir(temporary) == []


@posix_only
def test_a_name_that_something_else_has_taken_is_not_used(tmp_path, temporary):
    paths = write_numbered(tmp_path / "data", [5], "gzip")
    dataset = tfr.Dataset(paths)
    (name,) = temporary.iterdir()
    del dataset
    gc.collect()
    name.symlink_to(tmp_path / "data")
    assert ids(tfr.Dataset(paths)) == list(range(5))
    assert os.listdir(tmp_path / "data") == ["part-0000.tfrecord"]


def test_a_file_system_without_locks_will_do(tmp_path, temporary, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("tfrecord_lite.records.cache._try_lock", unsupported)
    paths = write_numbered(tmp_path / "data", [5], "gzip")
    datasets = [tfr.Dataset(paths, cache_dir=each) for each in (None, None, tmp_path / "cache")]
    while datasets:
        assert ids(datasets.pop()) == list(range(5))
    gc.collect()
    assert os.listdir(temporary) == [] and len(os.listdir(tmp_path / "cache")) == 1


@pytest.mark.parametrize("records_left", [0, 3])
def test_a_copy_that_is_cut_between_records_is_made_anew(tmp_path, records_left):
    paths = write_numbered(tmp_path / "data", [5], "gzip")
    tfr.Dataset(paths, cache_dir=tmp_path / "cache")
    os.truncate(*copies(tmp_path / "cache"), len(wire.numbered(records_left)))
    assert ids(tfr.Dataset(paths, cache_dir=tmp_path / "cache")) == list(range(5))


def test_damage_in_a_kept_copy_names_the_copy(tmp_path):
    paths = write_numbered(tmp_path / "data", [5], "gzip")
    tfr.Dataset(paths, cache_dir=tmp_path / "cache")
    (copy,) = copies(tmp_path / "cache")
    copy.write_bytes(copy.read_bytes()[:-4] + bytes(4))
    with pytest.raises(tfr.CorruptRecordError, match=f"part-0000.*{copy.name}"):
        tfr.Dataset(paths, SCHEMA, cache_dir=tmp_path / "cache")[4]


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640])
def test_what_is_kept_of_a_private_file_is_private(tmp_path, mode):
    (path,) = write_numbered(tmp_path / "data", [5], "gzip")
    os.chmod(path, mode)
    tfr.Dataset(path, SCHEMA, cache_dir=tmp_path / "cache").steps(prefix="")
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (tmp_path / "cache").iterdir()]
    assert len(modes) == 2 and not any(each & ~(mode | 0o600) for each in modes)


@posix_only
def test_the_copy_of_a_member_of_an_archive_is_private(tmp_path):
    pytest.importorskip("fsspec")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a", wire.numbered(5))
    assert len(shuffled(f"zip://a::{tmp_path}/all.zip", cache_dir=tmp_path / "cache")) == 5
    assert [stat.S_IMODE(each.stat().st_mode) for each in copies(tmp_path)] == [0o600]


@pytest.mark.parametrize("is_kept", [False, True])
def test_ranks_with_workers_download_each_byte_once(server, start, tmp_path, temporary, is_kept):
    pytest.importorskip("torch")
    program = """
import sys
from tfrecord_lite.torch import TFRecordLoader
_, cache_dir, rank, *urls = sys.argv
options = {"rank": int(rank), "world_size": 2, "num_workers": 1, "persistent_workers": True}
loader = TFRecordLoader(urls, batch_size=500, shuffle=True, cache_dir=cache_dir or None, **options)
print(flush=True)
sys.stdin.readline()
print(sum(int(batch["id"].sum()) for _ in range(2) for batch in loader))
"""
    urls = serve(server)
    ranks = [
        start([rank, *urls], tmp_path / "cache" if is_kept else "", program) for rank in (0, 1)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 2
    assert sum(map(finish, ranks)) == 2 * sum(range(16_000))
    assert server.sent < 1.05 * stored_bytes(server)
    assert not list(temporary.glob("tfrecord_lite*"))


def test_urls_that_differ_in_their_query_have_their_own_copies(server, tmp_path):
    server.version_header = "Last-Modified"
    (url,) = serve(server, 1, pack=gzip.compress)
    for query in "?id=train&signature=secret", "?id=test&signature=secret":
        tfr.Dataset(url + query, SCHEMA, cache_dir=tmp_path / "cache")
    names = os.listdir(tmp_path / "cache")
    assert len(names) == 2 and not any("secret" in name for name in names)


def test_a_copy_of_a_source_with_no_version_is_not_used_again(server, tmp_path):
    server.version_header, (url,) = None, serve(server, 1, 10)
    first = tfr.Dataset(url, SCHEMA, cache_dir=tmp_path / "cache")
    server.files["/0"] = wire.numbered(10, 50)
    second = tfr.Dataset(url, SCHEMA, cache_dir=tmp_path / "cache")
    assert (first[0]["id"], second[0]["id"]) == (0, 50)
    del first, second
    gc.collect()
    assert os.listdir(tmp_path / "cache") == []


def test_a_lost_copy_of_a_source_with_no_version_is_not_replaced_by_other_data(server, tmp_path):
    server.version_header, (url,) = None, serve(server, 1, 10)
    dataset = tfr.Dataset(url, bytes, cache_dir=tmp_path / "cache")
    server.files["/0"] = wire.numbered(10, 50)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(tfr.CorruptRecordError, match="has changed"):
        dataset[0]


@posix_only
def test_a_full_disk_is_an_error_that_names_the_options(start, tmp_path, temporary):
    program = """
import resource, sys, tfrecord_lite as tfr
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    tfr.Dataset(sys.argv[2])
except OSError as error:
    print(int("cache_dir" in str(error) and "max_cache_bytes" in str(error)))
"""
    assert finish(start(write_numbered(tmp_path / "data", [5000], "gzip"), "", program)) == 1
    assert os.listdir(temporary) == []


def test_copying_shows_progress(tmp_path, capsys):
    shuffled(write_numbered(tmp_path / "data", [5, 6], "gzip"), progress=True)
    assert "copied 11 records" in capsys.readouterr().err


@pytest.mark.parametrize(("source", "cache"), [("", ""), ("*", ""), ("**", "cache")])
def test_a_cache_among_the_data_is_not_read_as_data(tmp_path, source, cache):
    write_numbered(folder := tmp_path / "data", [5, 7], "gzip")
    for _ in range(2):
        found = shuffled(folder / source, split="[:100%]", cache_dir=folder / cache)
        assert sorted(found) == [*range(12)]
    assert len(list((folder / cache).glob("*cache*.tfrecord"))) == 2
