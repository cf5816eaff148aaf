"""A dataset's `summary` as the text that `inspect` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from ..errors import listing, plural, printable, quoted
from ..schema.schema import Schema

_MAX_COLUMN_WIDTH, _COUNTS_WIDTH = 48, 72
# More values than this are summarized in a line. The JSON has them all.
_MAX_SHOWN_COUNTS = 20
# More distinct floats than this are probably measurements, and not classes.
_MAX_FLOAT_CLASSES = 10
_MAX_SHOWN_CLASS_NAMES = 10


def summary_lines(summary: dict[str, Any], schema: Schema | None) -> Iterator[str]:
    """The totals, a table of the keys, and Python code for the schema."""
    first, *others = summary["files"]
    yield f"files        {printable(first)}" + (f" and {len(others):,} more" if others else "")
    yield f"size         {_format_size(summary['bytes'])}"
    yield f"compression  {summary['compression']}"
    if summary["records"] is None:
        yield f"records      at least {summary['records_seen']:,}"
    elif summary["records_exact"]:
        yield f"records      {summary['records']:,}"
    else:
        yield f"records      about {summary['records']:,} (estimated)"
    if splits := summary["splits"]:
        sizes = (f"{printable(name)} {count:,}" for name, count in splits.items())
        yield f"splits       {', '.join(sizes)}"
    if summary["sampled"]:
        records = plural(summary["records_seen"], "record")
        files = plural(summary["files_seen"], "file")
        yield f"sample       {records} of {files}; --all looks at every one"
    if schema is None:
        yield from _other_payload_lines(summary)
        return
    yield f"payload      {summary['payload'] or 'none'}"
    groups = summary["features"], summary["sequences"]
    if keys := [(printable(name[:200]), key) for group in groups for name, key in group.items()]:
        scope = " in the sample" if summary["sampled"] else ""
        rows = [_key_row(name, key, summary["records_seen"]) for name, key in keys]
        yield from _table(("key", "type", "shape", "absent", f"values{scope}"), rows)
        counts = [row for name, key in keys for row in _count_rows(name, key)]
        yield from _table(("key", f"counts{scope}"), counts)
        classes = [
            (name, f"{len(names):,}: {listing(names, _MAX_SHOWN_CLASS_NAMES)}")
            for name, key in keys
            if (names := key.get("class_names"))
        ]
        yield from _table(("key", "classes"), classes)
        yield ""
        yield from _schema_lines(schema, summary["tfds_folder"])


def _schema_lines(schema: Schema, tfds_folder: str | None) -> Iterator[str]:
    if tfds_folder is not None:
        yield "from tfrecord_lite import schema_from_tfds"
        yield f"schema = schema_from_tfds({tfds_folder!r})"
        return
    features = [*schema.features.values(), *schema.sequences.values()]
    names = sorted({"Schema", *(type(feature).__name__ for feature in features)})
    yield f"from tfrecord_lite import {', '.join(names)}"
    yield f"schema = {schema!r}"


def _other_payload_lines(summary: dict[str, Any]) -> Iterator[str]:
    message, sizes = summary["message"], _format_range_of(summary["payload_bytes"] or [0], "byte")
    name = f"{message['description']} ({message['class_name']})" if message else "not Example"
    yield f"payload      other: {name}, {sizes} each. `head` shows them."


def _key_row(name: str, key: dict[str, Any], records: int) -> tuple[str, ...]:
    values = [
        key["looks_like"],
        key["value_bytes"] and _format_range_of(key["value_bytes"], "byte"),
        key["range"] and _format_range(key["range"]),
        key["std"] and f"mean {key['mean']:.6g}, std {key['std']:.6g}",
        key["nan"] and f"{key['nan']:,} NaN",
        key["infinite"] and f"{key['infinite']:,} infinite",
        key["null"] and f"{key['null']:,} null",
    ]
    absent = _format_count(key["absent"], records) if key["absent"] else "-"
    type_name, shape = _type_and_shape(key)
    return name, type_name, f"[{', '.join(shape)}]", absent, ", ".join(filter(None, values))


def _type_and_shape(key: dict[str, Any]) -> tuple[str, list[str]]:
    """As a TFDS folder declares them, or else as they are stored."""
    if declared := key.get("declared"):
        names = {"text": "text", "image": f"{declared['dtype']} image"}
        shape = [
            _format_range(size) if isinstance(size, list) else "?" if size is None else str(size)
            for size in declared["shape"]
        ]
        return printable(names.get(declared["kind"], declared["dtype"])), shape
    steps = [_format_range_of(key["steps"], "step")] if key["steps"] else []
    return key["type"], steps + ([] if key["length"] == [1, 1] else [_format_range(key["length"])])


def _count_rows(name: str, key: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """How often each value occurs, most common first. Nothing if no value occurs twice."""
    counts = Counter(key["counts"])
    if (total := counts.total()) == len(counts):
        return
    if key["type"] == "float32" and len(counts) > _MAX_FLOAT_CLASSES:
        return
    if len(counts) <= _MAX_SHOWN_COUNTS:
        lines = _join_in_lines(
            f"{_format_value(value, key)}: {_format_count(count, total)}"
            for value, count in counts.most_common()
        )
    else:
        each = _format_range_of([min(counts.values()), max(counts.values())], "time")
        lines = [f"{len(counts)} distinct values, {each} each; --json lists them"]
    yield from zip_longest([name], lines, fillvalue="")


def _format_value(value: str, key: dict[str, Any]) -> str:
    if key["type"] == "bytes":
        return quoted(value, 50)
    names = key.get("class_names") or []
    is_named = value.isdecimal() and int(value) < len(names)
    return f"{value} {quoted(names[int(value)], 50)}" if is_named else value


def _format_count(count: int, total: int) -> str:
    """With its percentage, which is never rounded to nothing or to everything."""
    share = ">99%" if 0 < 100 * (total - count) < total else f"{count / total:.0%}"
    return f"{count:,} ({'<1%' if 0 < 100 * count < total else share})"


def _join_in_lines(items: Iterable[str]) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _COUNTS_WIDTH:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return lines


def _format_range(ends: list[Any]) -> str:
    return " to ".join(
        dict.fromkeys(f"{end:.6g}" if isinstance(end, float) else str(end) for end in ends)
    )


def _format_range_of(ends: list[int], noun: str) -> str:
    return f"{_format_range(ends)} {noun}" + ("" if set(ends) == {1} else "s")


def _table(header: tuple[str, ...], body: Sequence[tuple[str, ...]]) -> Iterator[str]:
    """An empty line and then aligned columns, or nothing if there is no body."""
    if not body:
        return
    yield ""
    rows = [header, *body]
    widths = [min(_MAX_COLUMN_WIDTH, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _format_size(size: int | None) -> str:
    if size is None or size < 1024:
        return "unknown" if size is None else plural(size, "byte")
    power = min((size.bit_length() - 1) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB"
