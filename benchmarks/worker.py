"""A process that runs jobs on request, so that peers in other environments can take turns.

python worker.py FOLDER CORES [MODULE_TO_HIDE]
"""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    """Where a job runs: a peer's environment, on so many cores, perhaps without a module."""

    environment: str
    cores: int = 1
    hidden: str = ""


class Worker:
    def __init__(self, python: str, folder: Path, place: Place, checkout: Path) -> None:
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
        self._process = subprocess.Popen(
            [python, __file__, str(folder), str(place.cores), place.hidden],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | quiet | {"PYTHONPATH": str(checkout)},
        )

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "the worker died"}')
        if "error" in answer:
            raise RuntimeError(f"{request}: {answer['error']}")
        return answer["result"]

    def close(self) -> None:
        self._process.communicate()


def peak_mib() -> float:
    """This process's own. The figure from `getrusage` would include its parent's at the fork."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def serve(
    folder: Path,
    job: str,
    name: str,
    suffix: str,
    options: dict,
    seconds: float,
    wants_digest: bool,
) -> str | float:
    """The digest of the job's values, or else its microseconds for each record."""
    import agreement
    import peers
    from data import paths
    from shapes import as_read

    workload, function = as_read(name), getattr(peers, job)
    batches = function(paths(folder, name, suffix), workload, **options)
    if wants_digest:
        return agreement.digest(batches, workload)
    records = workload.records // 5 if function in peers.WRITERS else workload.records
    start = time.perf_counter()
    for count, _ in enumerate(batches, 1):
        if seconds and time.perf_counter() - start > seconds:
            records = min(records, count * workload.batch_size)
            break
    return (time.perf_counter() - start) / records * 1e6


if __name__ == "__main__":
    folder, cores, hidden = sys.argv[1:]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    warnings.simplefilter("ignore")
    if hidden:
        sys.modules[hidden] = None
    for line in sys.stdin:
        try:
            answer = {"result": serve(Path(folder), **json.loads(line))}
        except Exception as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), flush=True)
