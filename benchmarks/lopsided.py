"""Time and peak memory for valid but lopsided files, at one and ten times the size.

    python benchmarks/lopsided.py [--scale 1.0] [CASE ...]

Each file is read in a fresh process, through `read` and in batches of named keys. Costs that are
in proportion to the data give ratios of about 10 or less. The largest case needs 5 GB of temporary
disk space and 9 GB of memory; `--scale 0.1` makes it a tenth of the size.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tfrecord_lite as tfr

SMALL_RECORDS = 2000
BATCH_SIZE = 256
# No record may reach 2 GiB, so at ten times the size there are several.
MOST_RECORD_BYTES = 2 * 10**9


def many_keys(writer, size):
    writer.write({"x": 1} | {f"key{number}": number for number in range(size)})


def many_strings(writer, size):
    small = [tfr.encode_example({"x": [b"a", b"bc"]})] * (SMALL_RECORDS // 2)
    large = tfr.encode_example({"x": [b"%d" % (number % 1000) for number in range(size)]})
    for payload in (*small, large, *small):
        writer.write_record(payload)


def many_steps(writer, size):
    small = [tfr.encode_sequence_example({}, {"x": [[1], [2]]})] * (SMALL_RECORDS // 2)
    large = tfr.encode_sequence_example({}, {"x": [[number % 1000] for number in range(size)]})
    for payload in (*small, large, *small):
        writer.write_record(payload)


def empty_records(writer, size):
    writer.write({"x": 1})  # A name that never appears would be an error.
    for _ in range(size):
        writer.write_record(b"")


def own_keys(writer, size):
    for number in range(size):
        writer.write({"x": number, f"key{number}": number})


def large_record(writer, size):
    count = -(-size // MOST_RECORD_BYTES)
    for _ in range(count):
        writer.write({"x": bytes(size // count)})


CASES = {
    "keys": (many_keys, 100_000),
    "strings": (many_strings, 1_000_000),
    "steps": (many_steps, 1_000_000),
    "empty": (empty_records, 1_000_000),
    "own-keys": (own_keys, 20_000),
    "large": (large_record, 500_000_000),
}
WAYS = {
    "read": tfr.read,
    "batches": lambda path: tfr.read_batches(path, ["x"], batch_size=BATCH_SIZE, sample=None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}: choose from {', '.join(CASES)}")
    if arguments.child:
        job, *operands = arguments.child
        print(json.dumps({"write": write, "measure": measure}[job](*operands)))
        return
    print("| Case | Way | File MB | CPU seconds | Ratio | Peak MB | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for case in arguments.cases or CASES:
        size = int(CASES[case][1] * arguments.scale)
        small, large = costs(case, size), costs(case, 10 * size)
        for way in WAYS:
            file_sizes, seconds, peaks = zip(small[way], large[way], strict=True)
            cells = [case, way, pair(file_sizes, 1), pair(seconds, 2), ratio(seconds)]
            print("|", " | ".join([*cells, pair(peaks, 0), ratio(peaks)]), "|", flush=True)


def pair(values, digits):
    return ", ".join(f"{value:.{digits}f}" for value in values)


def ratio(values):
    return f"{values[1] / values[0]:.1f}" if values[0] else "-"


def costs(case, size):
    """By way of reading: the megabytes of the file, the seconds, and the peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lopsided.tfrecord")
        # A child inherits its parent's peak memory, so the parent stays small.
        in_child("write", case, size, path)
        return {way: [path.stat().st_size / 1e6, *in_child("measure", way, path)] for way in WAYS}


def in_child(*operands):
    command = [sys.executable, __file__, "--child", *map(str, operands)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def write(case, size, path):
    with tfr.Writer(path) as writer:
        CASES[case][0](writer, int(size))


def measure(way, path):
    """The seconds and the peak megabytes that reading adds to those of the imports."""
    peak, start = peak_megabytes(), time.process_time()
    for item in WAYS[way](path):
        del item
    return time.process_time() - start, peak_megabytes() - peak


def peak_megabytes():
    import resource  # Windows has none.

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


if __name__ == "__main__":
    main()
