"""Shards, indexes, compression, file objects, and output that appears whole or not at all."""

import errno
import gc
import gzip
import io
import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.wire import numbered, unframed

import tfrecord_lite as tfr

ROOT = str(Path(__file__).parents[2])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write(target, count, batch_size=None, **options):
    with tfr.Writer(target, **options) as writer:
        for start in range(0, count, batch_size or 1):
            if batch_size:
                writer.write_batch({"id": np.arange(start, min(count, start + batch_size))})
            else:
                writer.write({"id": start})
    return writer.paths


def start_python(code, folder):
    command = [sys.executable, "-c", "import tfrecord_lite as tfr\n" + code]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": ROOT}, **pipes)


@pytest.mark.parametrize(
    ("name", "compression", "inflate"),
    [
        ("a.gz", "auto", gzip.decompress),
        ("a.zlib", "auto", zlib.decompress),
        ("a", "GZIP", gzip.decompress),
        ("a.gz", None, bytes),
    ],
)
def test_compression(tmp_path, name, compression, inflate):
    write(tmp_path / name, 6000, compression=compression)
    data = (tmp_path / name).read_bytes()
    assert inflate(data) == numbered(6000)
    write(tmp_path / name, 6000, 999, compression=compression)
    assert contents(tmp_path) == {name: data}


@pytest.mark.parametrize("batch_size", [None, 2, 7])
def test_shards_take_records_in_turn(tmp_path, batch_size):
    paths = write(tmp_path / "new" / "a.tfrecord.gz", 10, batch_size, shards=3)
    assert paths == [str(tmp_path / "new" / f"a.tfrecord-0000{n}-of-00003.gz") for n in range(3)]
    found = [unframed(gzip.decompress(Path(path).read_bytes())) for path in paths]
    assert found == [unframed(numbered(10))[n::3] for n in range(3)]


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize(("most", "counts"), [(1, [1] * 7), (3 * len(numbered(1)), [3, 3, 1])])
def test_shards_fill_up_and_have_indexes(tmp_path, batch_size, most, counts):
    paths = write(tmp_path / "a", 7, batch_size, max_shard_bytes=most, index=True)
    assert b"".join(Path(path).read_bytes() for path in paths) == numbered(7)
    assert len(contents(tmp_path)) == 2 * len(counts)
    size = len(numbered(1))
    for path, count in zip(paths, counts, strict=True):
        lines = Path(path + ".idx").read_text().splitlines()
        assert lines == [f"{n * size} {size}" for n in range(count)]


def test_closing_replaces_earlier_shards_and_indexes_and_nothing_else(tmp_path):
    others = {"a2", "a.txt", "ab-00000-of-00001", "a-00000-of-00001.gz"}
    for name in others:
        (tmp_path / name).touch()
    write(tmp_path / "a", 5, index=True)
    write(tmp_path / "a", 5, shards=3, index=True)
    write(tmp_path / "a", 1, shards=2)
    assert contents(tmp_path).keys() - others == {"a-00000-of-00002", "a-00001-of-00002"}
    write(tmp_path / "a", 0)
    assert contents(tmp_path) == dict.fromkeys([*others, "a"], b"")


def test_file_objects_stay_open_and_may_take_little_at_a_time(tmp_path):
    class Trickle(io.BytesIO):
        def write(self, data):
            return super().write(data[:5])

    assert write(file := Trickle(), 9) == []
    assert file.getvalue() == numbered(9)
    for opener in open, gzip.open:
        with opener(tmp_path / "a.gz", "wb") as file:
            write(file, 3)
        assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == numbered(3)


def test_a_url():
    files = pytest.importorskip("fsspec").filesystem("memory")
    write("memory://written/a", 4, shards=2, index=True)
    assert write("memory://written/a", 4) == ["memory://written/a"]
    assert files.cat("/written", recursive=True, on_error="omit") == {"/written/a": numbered(4)}


def test_urls_of_one_base_name_have_private_partial_files_of_their_own(tmp_path, monkeypatch):
    files = pytest.importorskip("fsspec").filesystem("memory")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with tfr.Writer("memory://first/a") as first, tfr.Writer("memory://second/a") as second:
        first.write({"id": 0})
        second.write({"id": 1})
        modes = [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()]
        assert modes == [0o666 if os.name == "nt" else 0o600] * 2
    assert (files.cat("/first/a"), files.cat("/second/a")) == (numbered(1), numbered(1, 1))
    assert contents(tmp_path) == {}


def test_bad_arguments_make_no_file(tmp_path):
    for target, options, error in [
        (tmp_path / "a", {"shards": 0}, ValueError),
        (tmp_path / "a", {"shards": 2, "max_shard_bytes": 9}, ValueError),
        (tmp_path / "a", {"compression": "zstd"}, ValueError),
        (io.BytesIO(), {"index": True}, ValueError),
        (io.StringIO(), {}, TypeError),
        (tmp_path, {}, IsADirectoryError),
    ]:
        with pytest.raises(error):
            tfr.Writer(target, **options)
    assert contents(tmp_path) == {}


def test_flush_and_close(tmp_path):
    writer = tfr.Writer(tmp_path / "a")
    writer.write({"id": 0})
    writer.flush()
    assert contents(tmp_path) == {".a.partial": numbered(1)}
    writer.close()
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write({"id": 1})
    assert contents(tmp_path) == {"a": numbered(1)}


def test_threads_may_share_a_writer(tmp_path):
    with tfr.Writer(tmp_path / "a") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(writer.write, [bytes([n]) * 200_000 for n in range(40)]))
    assert sorted(each[0] for each in unframed((tmp_path / "a").read_bytes())) == list(range(40))


def test_an_exception_keeps_both_the_old_file_and_the_new_records(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    warns = pytest.warns(UserWarning, match=r"unchanged.*\.a\.partial")
    with warns as caught, pytest.raises(KeyError), tfr.Writer(tmp_path / "a") as writer:
        writer.write({"id": 0})
        raise KeyError
    assert caught[0].filename == __file__
    assert contents(tmp_path) == {"a": b"old", ".a.partial": numbered(1)}


def test_a_writer_that_nobody_closes(tmp_path):
    with start_python("writer = tfr.Writer('a'); writer.write({'id': 0})", tmp_path) as process:
        assert b".a.partial" in process.communicate()[1]
    assert contents(tmp_path) == {".a.partial": numbered(1)}


def test_a_forgotten_writer_cannot_harm_its_successor(tmp_path):
    forgotten = tfr.Writer(tmp_path / "a")
    forgotten.write(b"stale")
    with tfr.Writer(tmp_path / "a") as writer:
        del forgotten
        gc.collect()
        writer.write({"id": 0})
    assert contents(tmp_path) == {"a": numbered(1)}


def test_records_that_never_reach_a_file_object_are_warned_of():
    with io.BytesIO() as file:
        writer = tfr.Writer(file)
        writer.write(b"late")
    with pytest.warns(UserWarning, match="not reached"):
        del writer
        gc.collect()


def test_a_file_is_opened_once(tmp_path):
    code = """
import sys
sys.addaudithook(lambda event, args: event == "open" and args[1] and print(args[0]))
with tfr.Writer("a", shards=2, index=True) as writer:
    for _ in range(8):
        writer.write(bytes(200_000))
        writer.flush()
"""
    with start_python(code, tmp_path) as process:
        opened = [line for line in process.communicate()[0].splitlines() if b".partial" in line]
    assert len(opened) == len(set(opened)) == 4


def test_more_shards_than_a_process_may_have_open(tmp_path):
    pytest.importorskip("resource")
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with tfr.Writer("a", shards=100, index=True) as first, tfr.Writer("b", shards=100) as second:
    for writer in first, second, first:
        writer.write_batch({"id": list(range(100))})
        writer.flush()
"""
    with start_python(code, tmp_path) as process:
        assert process.communicate()[1] == b""
    assert tfr.load(tmp_path / "a@100")["id"].tolist() == sorted(2 * list(range(100)))
    assert tfr.count_records(tmp_path / "b@100") == 100


def test_a_writer_whose_file_was_taken_over_publishes_nothing(tmp_path):
    first = tfr.Writer(tmp_path / "a")
    first.write(b"first")
    with tfr.Writer(tmp_path / "a") as second:
        with pytest.raises(OSError, match="another writer"):
            first.close()
        second.write({"id": 0})
    assert contents(tmp_path) == {"a": numbered(1)}


def test_a_killed_writer(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    code = "w = tfr.Writer('a'); w.write(bytes(10**6)); print(flush=True); input()"
    with start_python(code, tmp_path) as process:
        process.stdout.readline()
        process.kill()
    assert contents(tmp_path).keys() == {"a", ".a.partial"}
    assert (tmp_path / "a").read_bytes() == b"old"
    write(tmp_path / "a", 2)
    assert contents(tmp_path) == {"a": numbered(2)}


FULL_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
writer = tfr.Writer("a")
for step in (lambda: writer.write(bytes({size}))), writer.close:
    try:
        step()
    except OSError as error:
        print(error)
"""


@pytest.mark.parametrize("size", [2000, 10**6], ids=["on close", "on write"])
def test_a_full_disk_publishes_nothing_even_if_the_error_is_caught(tmp_path, size):
    pytest.importorskip("resource")
    (tmp_path / "a").write_bytes(b"old")
    with start_python(FULL_DISK.format(size=size), tmp_path) as process:
        errors, warned = process.communicate()
    assert f"[Errno {errno.EFBIG}]".encode() in errors
    assert b".a.partial" in errors
    assert b".a.partial" in warned
    assert (tmp_path / "a").read_bytes() == b"old"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        write(tmp_path / "pipe", 3)
    assert received.result() == numbered(3)
    assert (tmp_path / "pipe").is_fifo()


def test_an_http_target_is_refused_at_once_and_without_its_query(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrecord_lite.storage.stores.filesystem", None)  # Nothing may connect.
    write(source := tmp_path / "a", 1)
    for start in tfr.Writer, lambda url: tfr.convert(source, url), lambda u: tfr.repair(source, u):
        with pytest.raises(OSError, match="HTTP is for reading only") as caught:
            start("https://files.invalid/b.tfrecord?signature=secret")
        assert "secret" not in str(caught.value)
