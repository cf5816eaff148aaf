"""The README's chart: our speed over a peer's, with a dot for each workload.

`run.py --chart` draws it too. To draw it from the ratios that earlier runs saved:

    python benchmarks/chart.py .venv-bench/data/results.json docs/speed.svg
"""

import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

# The ratios of each suite, by workload.
Results = dict[str, dict[str, float]]


class Row(NamedTuple):
    """A line of the chart. It shows every workload of its suite whose name has `part` in it."""

    work: str
    peer: str
    suite: str
    part: str = ""


SECTIONS = {
    "Batches from a local file": [
        Row("Six workloads", "tf.data", "read"),
        Row("Five common shapes of data", "tf.data", "five_shapes"),
        Row("Seven other shapes of data", "tf.data", "shapes"),
        Row("Six workloads, two cores", "parallel tf.data", "threads"),
        Row("Six workloads, gzip with isal", "tf.data", "isal"),
        Row("Six workloads", "tfx-bsl *", "tfx"),
        Row("Six workloads", "tfrecord *", "tfrecord"),
        Row("Shuffled, cold disk, two cores", "parallel tf.data", "cold"),
    ],
    "Shuffled, for PyTorch": [
        Row("TFRecordLoader", "tfrecord *", "loader0"),
        Row("DataLoader over a Dataset", "tfrecord *", "stock0"),
    ],
    "One record at a time": [
        Row("parse_single_example", "tfrecord *", "single"),
        Row("dataset[i]", "tfrecord *, in order", "getitem"),
    ],
    "Small and large JPEGs to 224 x 224": [
        Row("Pillow, the default", "antialiased tf.data", "jpeg_antialiased"),
        Row("Pillow, the default", "tf.data", "jpeg_pillow"),
        Row("Pillow with draft=True", "tf.data", "jpeg_draft"),
        Row("OpenCV", "tf.data", "jpeg_opencv"),
        Row("OpenCV, random crop and flip", "tf.data", "augment"),
    ],
    "A simulated object store, two cores": [
        Row("read_batches, in order", "a plain download", "remote", "in order"),
        Row("read_batches, shuffled", "a plain download", "remote", "shuffle"),
        Row("Loader, counts unknown", "a plain download", "remote", "loader"),
        Row("Loader with steps_per_epoch", "a plain download", "remote", "steps_per_epoch"),
    ],
}
TITLE = "Speed of tfrecord_lite as a multiple of the peer's, with a dot for each workload"
FOOTNOTE = "One core unless stated. * Checks no checksum. The plain download uses 16 connections."
AHEAD, BEHIND, GRID, FAINT = "#1f6feb", "#d1570d", "#d8dee4", "#57606a"
WIDTH, LINE, TOP = 820, 20, 62
WORK_X, PEER_X, AXIS_LEFT, AXIS_RIGHT, FIGURES_X = 32, 235, 375, 715, 800


def draw(results: Results) -> str:
    """The SVG. A missing result is an error, so that no row can drop out of the chart unseen."""
    ratios = {row: _ratios(results, row) for rows in SECTIONS.values() for row in rows}
    if missing := sorted({row.suite for row, values in ratios.items() if not values}):
        sys.exit(f"the chart needs the results of these suites: {' '.join(missing)}")
    powers = [math.log2(ratio) for values in ratios.values() for ratio in values]
    low, high = min(-1, math.floor(min(powers))), max(1, math.ceil(max(powers)))

    def x_of(ratio: float) -> int:
        return round(AXIS_LEFT + (math.log2(ratio) - low) / (high - low) * (AXIS_RIGHT - AXIS_LEFT))

    bottom = TOP + LINE * (len(SECTIONS) + len(ratios))
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + 52}" rx="8" fill="#fff"/>',
        _text(20, 26, TITLE, 'font-size="14" font-weight="bold"'),
        _text(PEER_X, TOP - 8, "against", f'fill="{FAINT}"'),
        _text(x_of(1) - 6, TOP - 8, "slower", f'text-anchor="end" fill="{BEHIND}"'),
        _text(x_of(1) + 6, TOP - 8, "faster", f'fill="{AHEAD}"'),
        _text(20, bottom + 40, FOOTNOTE, f'font-size="11" fill="{FAINT}"'),
    ]
    for power in range(low, high + 1):
        x, label = x_of(2**power), f"{2**power}" if power >= 0 else f"1/{2**-power}"
        parts.append(f'<path d="M{x} {TOP}V{bottom + 4}" stroke="{GRID if power else FAINT}"/>')
        parts.append(_text(x, bottom + 18, label, 'text-anchor="middle" font-size="11"'))
    y = TOP - 4
    for heading, rows in SECTIONS.items():
        y += LINE
        parts.append(_text(20, y, heading, 'font-weight="bold"'))
        for row in rows:
            y += LINE
            values = ratios[row]
            figures = " to ".join(dict.fromkeys(map(_figure, (min(values), max(values)))))
            parts += [
                _text(WORK_X, y, row.work),
                _text(PEER_X, y, row.peer, f'fill="{FAINT}"'),
                _text(FIGURES_X, y, figures, 'text-anchor="end"'),
                *(_dot(x_of(ratio), y - 4, AHEAD if ratio >= 1 else BEHIND) for ratio in values),
            ]
    style = 'font-family="sans-serif" font-size="12" fill="#24292f"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 52}" {style}>'
    return "\n".join([head, *parts, "</svg>\n"])


def _ratios(results: Results, row: Row) -> list[float]:
    return [ratio for name, ratio in results.get(row.suite, {}).items() if row.part in name]


def _figure(ratio: float) -> str:
    """Two decimals below 1, so that 0.96 does not read as a tie."""
    return f"{ratio:.{2 if ratio < 1 else 1 if ratio < 10 else 0}f}"


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{words}</text>'


def _dot(x: int, y: int, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4.5" fill="{colour}" fill-opacity="0.75"/>'


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text(draw(json.loads(source.read_text())))
