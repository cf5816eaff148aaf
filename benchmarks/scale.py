"""What needs a fresh process each time: starting up, peak memory, and ten times the data."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from peers import lite_schema
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
SMALL_BYTES = 200_000_000
MEASURED = """
import json, time
import peers, worker, workloads, tfrecord_lite as tfr
start = time.perf_counter()
{}
print(json.dumps([time.perf_counter() - start, worker.peak_mib()]))
"""


def warm(path: Path) -> None:
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb") as stream:
            while stream.read(1 << 24):
                pass


def measure(python: str, code: str) -> tuple[float, float]:
    """The seconds that the code takes, and its process's peak memory in MiB."""
    done = subprocess.run(
        [python, "-c", MEASURED.format(code)], cwd=HERE, check=True, stdout=subprocess.PIPE
    )
    return tuple(json.loads(done.stdout))


def repeated(source: Path, target: Path, times: int) -> Path:
    content = source.read_bytes()
    with target.open("wb") as output:
        for _ in range(times):
            output.write(content)
    return target


def start_up(python: str, folder: Path, rounds: int) -> None:
    def seconds(code: str) -> float:
        start = time.perf_counter()
        subprocess.run([python, "-c", code], cwd=HERE, check=True)
        return time.perf_counter() - start

    def over_numpy(code: str) -> str:
        each = [seconds(code) / seconds("import numpy") for _ in range(2 * rounds)]
        return f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})"

    # As pip does when it installs, and has done for NumPy.
    package = Path(os.environ["PYTHONPATH"], "tfrecord_lite")
    subprocess.run([python, "-m", "compileall", "-q", package], check=True)
    print("\nfrom the start of a process to the first batch, over `import numpy` (aim: at most 2)")
    for name, workload in WORKLOADS.items():
        path, size = str(folder / f"{name}.tfrecord"), workload.batch_size
        warm(Path(path))
        imports = "FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, RawFeature, Schema"
        declared, inferred = (
            over_numpy(
                f"from tfrecord_lite import {imports}, read_batches\n"
                f"next(read_batches({path!r}, {schema!r}, batch_size={size}))"
            )
            for schema in (lite_schema(workload), None)
        )
        print(f"  {name:12} with a schema {declared}, with none {inferred}", flush=True)


def streaming(python: str, folder: Path, rounds: int) -> None:
    print(
        "\nread_batches over about 200 MB and ten times that (aim: 10 times the time, under 150 "
        "MiB)"
    )
    for name in WORKLOADS:
        source, results = folder / f"{name}.tfrecord", []
        copies = max(1, round(SMALL_BYTES / source.stat().st_size))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for times in copies, 10 * copies:
                path = str(repeated(source, Path(scratch, "repeated"), times))
                batches = f"peers.lite([{path!r}], workloads.WORKLOADS[{name!r}])"
                code = f"peers.cores = lambda: 1\nfor _ in {batches}: pass"
                os.sync()  # Or the time would include that of writing the file to disk.
                warm(Path(path))
                runs = [measure(python, code) for _ in range(min(rounds, 3))]
                results.append(tuple(map(statistics.median, zip(*runs, strict=True))))
        (short, low), (long, high) = results
        print(
            f"  {name:12} {long / short:4.1f} times the time; peak {low:.0f} MiB, then {high:.0f}",
            flush=True,
        )


def arrow_memory(python: str, folder: Path, rounds: int) -> None:
    print("\nread_arrow over 2 GB, with the default batch size (aim: under 300 MiB)")
    for name in WORKLOADS:
        source = folder / f"{name}.tfrecord"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            copies = -(-10 * SMALL_BYTES // source.stat().st_size)
            path = str(repeated(source, Path(scratch, "repeated"), copies))
            declared, inferred = (
                measure(python, f"for _ in tfr.read_arrow({path!r}, {schema}): pass")[1]
                for schema in (f"peers.lite_schema(workloads.WORKLOADS[{name!r}])", None)
            )
        print(f"  {name:12} with a schema {declared:.0f} MiB, with none {inferred:.0f}", flush=True)


def convert(python: str, source: Path, target: Path, options: str = "") -> tuple[float, float]:
    try:
        return measure(python, f"tfr.convert({str(source)!r}, {str(target)!r}, {options})")
    finally:
        shutil.rmtree(target.parent, ignore_errors=True)


def converting(python: str, folder: Path, rounds: int) -> None:
    print("\nconverting 2 GB with no schema (aim: under 400 MiB)")
    for name in "embeddings", "photos":
        source = folder / f"{name}.tfrecord"
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            copies = round(10 * SMALL_BYTES / source.stat().st_size)
            large = repeated(source, Path(scratch, "large"), copies)
            for suffix in "npz", "npy", "parquet", "tfrecord":
                seconds, peak = convert(python, large, Path(scratch, "out", f"data.{suffix}"))
                print(f"  {name:12} {suffix:9} {seconds:5.1f} s, peak {peak:.0f} MiB", flush=True)


def with_workers(python: str, folder: Path, rounds: int) -> None:
    print("\nconvert with workers=2 against one, on two gzip shards of tabular (aim: 1.5)")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (shards := Path(scratch, "shards")).mkdir()
        for number in range(2):
            (shards / f"part-{number}.gz").symlink_to(folder / "tabular.tfrecord.gz")
        for suffix in "npz", "parquet", "tfrecord.gz":
            job = python, shards, Path(scratch, "out", f"data.{suffix}")
            each = [convert(*job)[0] / convert(*job, "workers=2")[0] for _ in range(rounds)]
            spread = f"{min(each):.2f} to {max(each):.2f}"
            print(f"  {suffix:12} {statistics.median(each):.2f}  {spread}", flush=True)
