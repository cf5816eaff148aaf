"""`convert` of a Dataset whose transform halves JPEGs: two workers against one, and its memory.

python benchmarks/rewriting.py [IMAGES]

Each figure comes from a fresh process. The peak is that of the largest process, caller or worker.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import tfrecord_lite as tfr

SCHEMA = {"image": tfr.ImageFeature(format="jpeg"), "label": tfr.FixedLenFeature([], "int64")}


def halve(record: dict) -> dict:
    return record | {"image": np.asarray(Image.fromarray(record["image"]).reduce(2))}


def make(path: Path, count: int) -> Path:
    coarse = np.random.default_rng(0).integers(256, size=(20, 24, 32, 3), dtype=np.uint8)
    rows = [{"image": Image.fromarray(each).resize((500, 375)), "label": 0} for each in coarse]
    payloads = [tfr.encode_example(row, SCHEMA) for row in rows]
    with tfr.Writer(path) as writer:
        for number in range(count):
            writer.write_record(payloads[number % len(payloads)])
    return path


def rewrite(source: str, workers: int) -> None:
    start = time.perf_counter()
    dataset = tfr.Dataset(source, SCHEMA, transform=halve)
    tfr.convert(dataset, f"{source}-halved.tfrecord", workers=workers, overwrite=True)
    seconds = time.perf_counter() - start
    owners = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    print(json.dumps([seconds, max(resource.getrusage(each).ru_maxrss for each in owners) / 1024]))


def measure(source: Path, workers: int) -> list[float]:
    command = [sys.executable, __file__, "--rewrite", str(source), str(workers)]
    return json.loads(subprocess.check_output(command))


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = make(Path(folder, "small"), count), make(Path(folder, "large"), 10 * count)
        runs = [(measure(small, 1), measure(small, 2)) for _ in range(3)]
        gains = sorted(one[0] / two[0] for one, two in runs)
        print(f"{count:,} images of 500 x 375, at {count / runs[0][0][0]:.0f} a second on one core")
        print(f"  two workers: {statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f})")
        for workers, (_, peak) in enumerate(runs[0], 1):
            later = measure(large, workers)[1]
            print(f"  peak with {workers}: {peak:.0f} MiB, and {later:.0f} for ten times as many")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rewrite"]:
        rewrite(sys.argv[2], int(sys.argv[3]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 2000)
