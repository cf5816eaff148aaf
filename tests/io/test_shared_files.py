"""Threads and forked processes that share a source each keep their own place in it."""

import gzip
import io
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

import tfrecord_lite as tfr
from tfrecord_lite.storage.parallel import ordered_map, waiting

SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}
RECORDS = 3000


@pytest.fixture
def path(tmp_path):
    with tfr.Writer(path := tmp_path / "a") as writer:
        writer.write_batch({"id": np.arange(RECORDS), "padding": [bytes(8000)] * RECORDS})
    return path


class Hesitant(io.BytesIO):
    """Lets another thread run between a seek and the read that follows it."""

    def seek(self, *arguments):
        position = super().seek(*arguments)
        time.sleep(0.0001)
        return position


@pytest.mark.parametrize("kind", ["memory", "open file"])
def test_threads_on_one_file_object_get_their_own_records(path, kind):
    numbers = np.random.default_rng(0).integers(RECORDS, size=(200, 2)).tolist()
    with Hesitant(path.read_bytes()) if kind == "memory" else open(path, "rb") as file:
        dataset = tfr.Dataset(file, SCHEMA)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda pair: dataset[pair]["id"].tolist(), numbers)) == numbers


def test_a_slice_of_an_open_file_is_read(path):
    with open(path, "rb") as file:
        assert tfr.load(file, SCHEMA, split="[5:8]")["id"].tolist() == [5, 6, 7]


FORKING = """
import gzip, io, os, sys
import tfrecord_lite as tfr

path, schema = sys.argv[1], {"id": tfr.FixedLenFeature([], "int64")}
batches = tfr.read_batches(eval(sys.argv[2]), schema, batch_size=10, threads=int(sys.argv[3]))
ids = next(batches)["id"].tolist()
if child := os.fork():
    os.waitpid(child, 0)
try:
    ids += [number for batch in batches for number in batch["id"].tolist()]
    print(ids == list(range(3000)), flush=True)
except ValueError as error:
    print("Give a path" in str(error) and "refused", flush=True)
if not child:
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("source", "threads", "in_child"),
    [
        ("path", 1, "True"),
        ("path", 2, "True"),
        ("path + '.gz'", 1, "True"),
        ("open(path, 'rb')", 1, "True"),
        ("io.BytesIO(open(path, 'rb').read())", 1, "True"),
        ("gzip.open(path + '.gz')", 1, "refused"),
    ],
)
def test_a_parent_reads_on_after_its_child_has(path, source, threads, in_child):
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), 0))
    command = [sys.executable, "-c", FORKING, path, source, str(threads)]
    done = subprocess.run(command, check=True, timeout=120, stdout=subprocess.PIPE, text=True)
    assert done.stdout.split() == [in_child, "True"]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_map_keeps_the_order_and_raises_the_first_error_in_its_place(threads):
    def invert(number):
        time.sleep(0.002 * (number % 3))
        return 1 / (6 - number) if number < 7 else {}[number]

    results = []
    with pytest.raises(ZeroDivisionError):
        results.extend(ordered_map(invert, count(), threads))
    assert results == [1 / (6 - number) for number in range(6)]


def test_a_closed_map_waits_for_computing_but_not_for_a_server():
    all_begun, answer, ended = threading.Barrier(3), threading.Event(), []

    def work(kind):
        all_begun.wait(20)
        if kind == "computes":
            time.sleep(0.1)
        elif kind == "waits":
            with waiting():
                answer.wait(20)
        ended.append(kind)

    results = ordered_map(work, ["first", "computes", "waits"], 3)
    next(results)
    results.close()
    assert sorted(ended) == ["computes", "first"]
    answer.set()
