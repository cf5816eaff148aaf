"""Run the comparisons side by side and print their ratios. Linux only, for pinning to cores.

`make bench` sets up the environments and runs all of this. To run some suites again:

    .venv-bench/lite/bin/python benchmarks/run.py read shapes
    .venv-bench/lite/bin/python benchmarks/run.py read threads --only tokens tabular
    .venv-bench/lite/bin/python benchmarks/run.py read --baseline ../another-checkout

With `--baseline`, the package in that folder takes its turn too, and our gain over it is given.
The ratios are saved in results.json beside the workloads, where they replace those of earlier runs.
The chart is drawn from that file, and `run.py charted` runs just the suites that it shows.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import chart
import remote
import scale
from suites import SUITES, Job, Suite
from worker import Place, Worker

HERE = Path(__file__).resolve().parent
SCALE_SUITES = {
    "start": scale.start_up,
    "stream": scale.streaming,
    "convert": scale.converting,
    "workers": scale.with_workers,
    "remote": remote.throughput,
    "remote_start": remote.first_batch,
    "remote_dataset": remote.opening,
    "arrow_memory": scale.arrow_memory,
}
# The workloads that those suites need. They can also do with more.
SCALE_DATA = [*SUITES["read"].workloads, "tabular.gz", "blobs"]


class Bench(ExitStack):
    """Runs suites. Workers are kept from one suite to the next, since TensorFlow starts slowly."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self._options, self._workers = options, {}

    def python(self, environment: str) -> str:
        return str(self._options.environments / environment / "bin" / "python")

    def make_data(self, names: list[str]) -> None:
        command = [self.python("tensorflow"), HERE / "data.py", self._options.data, *names]
        subprocess.run(command, check=True)

    def _worker(self, place: Place, checkout: Path) -> Worker:
        if (place, checkout) not in self._workers:
            worker = Worker(self.python(place.environment), self._options.data, place, checkout)
            self._workers[place, checkout] = self.enter_context(closing(worker))
        return self._workers[place, checkout]

    def run_alone(self, suite) -> dict[str, float]:
        """Run a suite that starts processes of its own: for the baseline first, and then for us."""
        self.make_data(SCALE_DATA)
        for checkout in filter(None, [self._options.baseline, HERE.parent]):
            print(f"\nthe package in {checkout}:", end="")
            with mock.patch.dict(os.environ, PYTHONPATH=str(checkout)):
                results = suite(self.python("lite"), self._options.data, self._options.rounds)
        return results or {}

    def compare(self, suite: Suite) -> dict[str, float]:
        """The median ratio for each workload."""
        self.make_data([name + suite.suffix for name in suite.workloads])
        sides = {"ours": (suite.ours, self._worker(suite.ours.place, HERE.parent))}
        if not self._options.no_peers:
            sides["theirs"] = suite.theirs, self._worker(suite.theirs.place, HERE.parent)
        if self._options.baseline:
            sides["baseline"] = suite.ours, self._worker(suite.ours.place, self._options.baseline)
        others = list(sides)[1:]
        print(f"\n{suite.title} (aim: {suite.aim})")
        print(f"  {'':14} {'ours, us':>9}", *(f"{o + ', us':>13}  ratio {'':14}" for o in others))
        rows = {name: self._compare_on(name, suite, sides) for name in suite.workloads}
        for other in others:
            ratios = [row[other] for row in rows.values()]
            mean = statistics.geometric_mean(ratios)
            print(f"  against {other}: geometric mean {mean:.2f}, worst {min(ratios):.2f}")
        return {name: row["theirs"] for name, row in rows.items() if "theirs" in row}

    def _compare_on(
        self, name: str, suite: Suite, sides: dict[str, tuple[Job, Worker]]
    ) -> dict[str, float]:
        def ask(side: str, wants_digest: bool = False):
            job, worker = sides[side]
            request = {"name": name, "suffix": suite.suffix, "wants_digest": wants_digest}
            return worker.ask(job=job.function, options=job.options, seconds=job.seconds, **request)

        if suite.compares_values and len({ask(side, True) for side in sides}) > 1:
            sys.exit(f"the readers disagree on the values of {name}")
        scale.warm(self._options.data / f"{name}.tfrecord{suite.suffix}")
        # The sides take turns, and turns at going first, because a machine's speed drifts.
        times = {side: [] for side in sides}
        for number in range(self._options.rounds):
            for side in list(sides)[:: (-1) ** number]:
                times[side].append(ask(side))
        ours, ratios = times.pop("ours"), {}
        line = f"  {name:14} {statistics.median(ours):9.2f}"
        for side, theirs in times.items():
            each = [their / our for our, their in zip(ours, theirs, strict=True)]
            ratios[side], spread = statistics.median(each), f"({min(each):.2f} to {max(each):.2f})"
            line += f" {statistics.median(theirs):13.2f} {ratios[side]:6.2f} {spread:14}"
        print(line, flush=True)
        return ratios


def parse_options() -> argparse.Namespace:
    names = [*SUITES, *SCALE_SUITES]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, environments = parser.add_argument, HERE.parent / ".venv-bench"
    add("suites", nargs="*", help=f"charted, or some of: {' '.join(names)}")
    add("--only", nargs="+", metavar="WORKLOAD", help="compare on these alone")
    add("--baseline", type=Path, metavar="FOLDER", help="another checkout, to compare with")
    add("--no-peers", action="store_true", help="compare with the baseline alone")
    add("--environments", type=Path, default=environments)
    add("--data", type=Path, help="where the workloads are kept; by default, with the environments")
    add("--rounds", type=int, default=5)
    add("--chart", type=Path, help="where to draw the saved results, as SVG")
    options = parser.parse_args()
    options.data = (options.data or options.environments / "data").resolve()
    options.baseline = options.baseline and options.baseline.resolve()
    if options.baseline and not (options.baseline / "tfrecord_lite").is_dir():
        parser.error(f"{options.baseline} has no folder tfrecord_lite")
    chosen = options.suites or list(SUITES if options.only else names)
    if "charted" in chosen:
        chosen.remove("charted")
        chosen += [row.suite for rows in chart.SECTIONS.values() for row in rows]
    if unknown := set(chosen) - set(names):
        parser.error(f"no such suite: {', '.join(unknown)}")
    compared = {name for suite in chosen if suite in SUITES for name in SUITES[suite].workloads}
    if unknown := set(options.only or ()) - compared:
        parser.error(f"these suites have no workload {', '.join(unknown)}")
    options.suites = list(dict.fromkeys(chosen))
    return options


def main() -> None:
    options = parse_options()
    saved = options.data / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    with Bench(options) as bench:
        for name in options.suites:
            start = time.perf_counter()
            if name in SCALE_SUITES:
                results[name] = bench.run_alone(SCALE_SUITES[name])
            elif not options.only:
                results[name] = bench.compare(SUITES[name]) or results.get(name, {})
            elif some := tuple(each for each in SUITES[name].workloads if each in options.only):
                ratios = bench.compare(replace(SUITES[name], workloads=some))
                if results.get(name):  # Or else the chart would show a few as the whole suite.
                    results[name] |= ratios
            else:
                continue
            saved.write_text(json.dumps(results, indent=2))
            print(f"  {name} took {time.perf_counter() - start:.0f} s", flush=True)
    if options.chart:
        options.chart.write_text(chart.draw(results))


if __name__ == "__main__":
    main()
