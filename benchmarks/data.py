"""Making the workloads' files, with TensorFlow's writer. Those that exist are kept.

python data.py FOLDER [WORKLOAD[.gz] ...]
"""

import gzip
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from shapes import EVERY_WORKLOAD, SHARDS
from workloads import write


def paths(folder: Path, name: str, suffix: str = "") -> list[str]:
    path = folder / f"{name}.tfrecord{suffix}"
    return sorted(map(str, path.iterdir())) if path.is_dir() else [str(path)]


def make(folder: Path, name: str, is_gzip: bool) -> None:
    path, partial = folder / f"{name}.tfrecord", folder / f"{name}.partial"
    workload = EVERY_WORKLOAD[name]
    if not path.exists():
        print(f"making {path}", flush=True)
        if name in SHARDS:
            partial.mkdir(exist_ok=True)
            part = replace(workload, records=workload.records // SHARDS[name])
            for number in range(SHARDS[name]):
                write(partial / f"part-{number:04}", part, seed=number)
        else:
            write(partial, workload)
        partial.rename(path)
    if is_gzip and not (packed := folder / f"{path.name}.gz").exists():
        with path.open("rb") as plain, gzip.open(partial, "wb", compresslevel=6) as output:
            shutil.copyfileobj(plain, output)
        partial.rename(packed)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or EVERY_WORKLOAD:
        make(folder, name.removesuffix(".gz"), name.endswith(".gz"))
