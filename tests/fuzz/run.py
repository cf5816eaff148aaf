"""Fuzz the parsers with atheris, one target after another.

    python tests/fuzz/run.py [--seconds 600] [TARGET ...]

Inputs that reach new code are kept in build/fuzz/TARGET for the next run. An input that fails is
written to tests/fuzz/findings/TARGET, where pytest picks it up as a test.
"""

import argparse
import importlib
import random
import subprocess
import sys
import warnings
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGETS = ["examples", "foreign", "frames", "tensors", "text"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target is named {min(unknown)}: choose from {', '.join(TARGETS)}")
    if arguments.in_this_process:
        return fuzz(*arguments.targets, arguments.seconds)
    # libFuzzer ends the process that it runs in.
    command = [sys.executable, __file__, "--in-this-process", f"--seconds={arguments.seconds}"]
    failed = [name for name in arguments.targets or TARGETS if subprocess.call([*command, name])]
    return f"failed: {', '.join(failed)}" if failed else 0


def fuzz(name, seconds):
    import atheris

    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    with atheris.instrument_imports(include=["tfrecord_lite"]):
        target = importlib.import_module(f"fuzz_{name}")
        seeds = target.seeds()
        for seed in seeds:  # This also imports what the package loads on first use.
            target.check(seed)
    warnings.simplefilter("error")
    corpus, findings = ROOT / "build" / "fuzz" / name, HERE / "findings" / name
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "max_len": 1024,
        "timeout": 60,
        # Of two inputs that are as promising, the quicker one is mutated more.
        "entropic_scale_per_exec_time": 1,
        # Under atheris the process grows with every execution, so only one allocation is bounded.
        "rss_limit_mb": 0,
        "malloc_limit_mb": 2048,
        "report_slow_units": 60,
        "artifact_prefix": f"{findings}/",
        "print_final_stats": 1,
    }
    options = [f"-{flag}={value}" for flag, value in flags.items()]

    def mutate(data, most_bytes, seed):
        if seed % 2 and hasattr(target, "mutated"):
            return target.mutated(data, random.Random(seed))[:most_bytes]
        return atheris.Mutate(data, most_bytes)

    # With a mutator of our own, libFuzzer would start at the full length.
    options.append("-len_control=100")
    atheris.Setup([sys.argv[0], str(corpus), *options], target.check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
