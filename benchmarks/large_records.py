"""What decoding large records as they are read gains over decoding them in blocks.

    python benchmarks/large_records.py [--rounds 7]

Each side has one core and a warm cache. The costs in `records/large.py` should keep every
ratio near 1 or above: where that path would lose, the reader is to give it up.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import tfrecord_lite as tfr

FILE_BYTES = 200_000_000
SIZES = [50_000, 100_000, 300_000, 2_000_000]
INT = tfr.FixedLenFeature([], "int64")


def write(path, size, small_keys):
    random = np.random.default_rng(0)
    with tfr.Writer(path) as writer:
        for _ in range(FILE_BYTES // size):
            numbers = {key: int(random.integers(1000)) for key in small_keys}
            writer.write({"value": random.bytes(size), **numbers})


def readers(path, size, small_keys):
    def batches(feature, **options):
        schema = {"value": feature} | dict.fromkeys(small_keys, INT)
        return partial(tfr.read_batches, path, schema, batch_size=32, **options)

    return {
        "raw": batches(tfr.RawFeature([size], "uint8")),
        "shuffled": batches(tfr.RawFeature([size], "uint8"), shuffle=True),
        "bytes": batches(tfr.FixedLenFeature([], bytes)),
        "no schema": partial(tfr.read, path),
        "payloads": partial(tfr.read_records, path),
    }


def seconds(read):
    start = time.perf_counter()
    deque(read(), maxlen=1)
    return time.perf_counter() - start


def gain(read):
    with mock.patch.dict(vars(os)):
        # As on Windows, where all records are decoded in blocks.
        del os.preadv
        vars(os).pop("RWF_NOWAIT", None)
        in_blocks = seconds(read)
    return in_blocks / seconds(read)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=7)
    rounds = range(parser.parse_args().rounds)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "records")
        for count in 1, 12:
            small_keys = [f"key_{number}" for number in range(count)]
            for size in SIZES:
                write(path, size, small_keys)
                ratios = (
                    f"{name} {statistics.median(gain(read) for _ in rounds):.2f}"
                    for name, read in readers(path, size, small_keys).items()
                )
                print(f"{size:9,} bytes and {count:2} ints:", ", ".join(ratios), flush=True)


if __name__ == "__main__":
    main()
