"""Reading shards from the stand-in for an object store, each measurement in a fresh process."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scale import measure
from shapes import EVERY_WORKLOAD
from store import Store, download, serving

import tfrecord_lite as tfr

SHARDS, MANY_SHARDS, SHARD_BYTES = 32, 1024, 12_000_000
# Records of 100 KB, and of 5 KB.
NAMES = ("blobs", "embeddings")
# Imports are not timed.
SETUP = """
import aiohttp, fsspec.implementations.http, shapes
{imports}
workload = shapes.EVERY_WORKLOAD[{name!r}]
schema, size = peers.lite_schema(workload), workload.batch_size
urls = [{root!r} + f"part-{{number:04}}" for number in range({shards})]
start = time.perf_counter()
{code}
"""
READER = "tfr.read_batches(urls, schema, batch_size=size, {})"
LOADER = "TFRecordLoader(urls, schema, batch_size=size, shuffle=True, num_workers=2, {})"


@contextmanager
def served_shards(folder: Path, name: str, shards: int) -> Iterator[tuple[Store, Path, int]]:
    """The store, its folder and the records of a shard. All shards are links to one file."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        first, size, records = Path(scratch, "part-0000"), 0, 0
        with tfr.Writer(first) as writer:
            for payload in tfr.read_records(folder / f"{name}.tfrecord", epochs=None):
                writer.write_record(payload)
                size, records = size + len(payload) + 16, records + 1
                if size >= SHARD_BYTES:
                    break
        for number in range(1, shards):
            os.link(first, Path(scratch, f"part-{number:04}"))
        with serving(scratch) as store:
            yield store, Path(scratch), records


def run(python: str, store: Store, name: str, shards: int, code: str) -> tuple[float, float, dict]:
    """The seconds, the peak MiB of the main process, and the store's traffic."""
    imports = "from tfrecord_lite.torch import TFRecordLoader" if "Loader" in code else ""
    store.traffic()
    program = SETUP.format(imports=imports, name=name, root=store.root, shards=shards, code=code)
    return *measure(python, program), store.traffic()


def throughput(python: str, folder: Path, rounds: int) -> dict[str, float]:
    results = {}
    print(f"\n{SHARDS} remote shards of 12 MB, as a share of a plain download on 16 connections")
    for name in NAMES:
        with served_shards(folder, name, SHARDS) as (store, shards, records):
            steps = SHARDS * records // EVERY_WORKLOAD[name].batch_size
            ways = {
                "in order (aim: 0.8)": READER.format(""),
                "shuffled (aim: 0.65)": READER.format("shuffle=True"),
                "shuffle_buffer (aim: 0.65)": READER.format("shuffle=True, shuffle_buffer=600"),
                "loader (aim: 0.6)": LOADER.format(""),
                "steps_per_epoch (aim: 0.6)": LOADER.format(f"steps_per_epoch={steps}"),
            }
            for way, batches in ways.items():
                shares = []
                for _ in range(rounds):
                    start = time.perf_counter()
                    download([store.url(path.name) for path in shards.iterdir()])
                    plain = time.perf_counter() - start
                    code = f"for _ in {batches}: pass"
                    seconds, peak, traffic = run(python, store, name, SHARDS, code)
                    shares.append(plain / seconds)
                results[f"{name}, {way}"] = statistics.median(shares)
                print(
                    f"  {name:12} {way:27} {statistics.median(shares):.2f}  {min(shares):.2f} to "
                    f"{max(shares):.2f}; {_describe(traffic)}, peak {peak:.0f} MiB",
                    flush=True,
                )
    return results


def first_batch(python: str, folder: Path, rounds: int) -> None:
    print(f"\nthe first loader batch from {MANY_SHARDS:,} remote shards (aim: 5 s, under 500 MB)")
    with served_shards(folder, "blobs", MANY_SHARDS) as (store, shards, _):
        for way, option in ("steps_per_epoch", "steps_per_epoch=1000"), ("indexes", ""):
            if way == "indexes":
                _index(shards)
            code = f"next(iter({LOADER.format(option)}))"
            runs = [run(python, store, "blobs", MANY_SHARDS, code) for _ in range(rounds)]
            seconds = statistics.median(seconds for seconds, _, _ in runs)
            print(f"  {way:16} {seconds:.1f} s; {_describe(runs[-1][2])}", flush=True)


def opening(python: str, folder: Path, rounds: int) -> None:
    print(f"\na Dataset of {SHARDS} indexed remote shards (aim: 4 requests a shard)")
    for name in NAMES:
        with served_shards(folder, name, SHARDS) as (store, shards, _):
            index_bytes = _index(shards)
            for way, source in ("URLs", "urls"), ("folder", repr(store.root)):
                code = f"tfr.Dataset({source}, schema)"
                seconds, _, traffic = run(python, store, name, SHARDS, code)
                requests, size = traffic["requests"] / SHARDS, traffic["bytes"] / SHARDS
                print(
                    f"  {name:12} {way:7} {seconds:.2f} s; a shard takes {requests:.2f} requests "
                    f"and {size:,.0f} bytes, with an index of {index_bytes:,}",
                    flush=True,
                )


def _index(shards: Path) -> int:
    """Give every shard its index, and return the size of one."""
    first, *others = sorted(shards.iterdir())
    (index,) = tfr.build_index(first)
    for shard in others:
        os.link(index, f"{shard}.idx")
    return os.path.getsize(index)


def _describe(traffic: dict) -> str:
    return f"{traffic['requests']:,} requests, {traffic['bytes'] / 1e6:,.0f} MB"
