"""How long a later epoch of a large source takes to give its first batch, beside one full shuffle.

    python benchmarks/epoch_start.py [--records 30000000] [--rounds 3]

The aim is a tenth of the shuffle. Each epoch's workers are new, so their start is included.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tfrecord_lite as tfr
from tfrecord_lite.torch import TFRecordLoader

PART = 1_000_000


def write(path, records):
    """Every million has the same ids, which no reader can tell."""
    with tfr.Writer(path) as writer:
        writer.write_batch({"id": np.arange(PART)})
    part = path.read_bytes()
    with path.open("ab") as file:
        for _ in range(records // PART - 1):
            file.write(part)


def shuffle_seconds(records):
    start = time.perf_counter()
    np.random.RandomState(0).shuffle(np.arange(records, dtype=np.uint32))
    return time.perf_counter() - start


def first_batch_seconds(loader, epoch):
    start = time.perf_counter()
    loader.set_epoch(epoch)
    next(batches := iter(loader))
    seconds = time.perf_counter() - start
    batches.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=30_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "ids.tfrecord"), options.records)
        dataset = tfr.Dataset(path)
        rounds = range(1, options.rounds + 1)
        shuffle = statistics.median(shuffle_seconds(len(dataset)) for _ in rounds)
        print(f"one full shuffle of {len(dataset):,} numbers: {shuffle:.2f} s")
        make = partial(TFRecordLoader, dataset, batch_size=256, shuffle=True)
        for name, loader in {
            "no workers": make(),
            "two workers": make(num_workers=2),
            "rank 3 of 8, short epochs": make(rank=3, world_size=8, steps_per_epoch=1000),
        }.items():
            seconds = statistics.median(first_batch_seconds(loader, epoch) for epoch in rounds)
            print(f"  {name:26} {seconds:.3f} s, {seconds / shuffle:.2f} of that", flush=True)


if __name__ == "__main__":
    main()
