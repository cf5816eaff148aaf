"""What `inspect` says of a dataset: a summary in JSON values, and that summary as text.

It is made from a sample, so that a dataset of any size takes a moment, and from what a TensorFlow
Datasets folder around the files declares. Users rely on the keys of the JSON.
"""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..codec.decode.decoder import Decoded, PayloadDecoder
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.wire.spans import Bytes, Spans, to_bytes
from ..conversion.formats.jsonl import to_plain
from ..errors import SchemaError, listing, message_of, plural, printable, quoted, warn
from ..inference.schemas import ALL_RECORDS, holds_examples, open_cursor
from ..inference.statistics import (
    Content,
    Key,
    KeyStats,
    Statistics,
    content_of,
    statistics_of,
    values_by_key,
)
from ..proto import Example
from ..reading.options import Settings
from ..reading.reader import decoded_blocks
from ..records.blocks import Block, Event
from ..records.compression import compression_of, compression_ratio
from ..schema.dtypes import KIND_NAMES, Array, Kind
from ..schema.schema import Schema
from ..storage.files import File
from ..tfds.description import FEATURES_NAME, Leaf, TfdsFolder, find_tfds_folder
from ..tfds.schemas import schema_from_tfds
from .head import parse_fields

# By default, a dataset that takes no more than this on disk is read to its end.
_SMALL_BYTES = 16 << 20
_SAMPLE_RECORDS = 1000
# The default sample ends after this many uncompressed bytes, even in a small dataset.
_SAMPLE_BYTES = 64 << 20
_SAMPLE_FILES = 8
# Identifying a value can mean parsing it, so only this many are identified for each key.
_CONTENT_SAMPLES = 64
# Counting ends at more distinct values than this, or at a longer one, which bounds its memory.
_MAX_DISTINCT, _MAX_COUNTED_BYTES = 128, 200
# Longer lists are rarely vectors whose positions each have a meaning, so they get one mean.
_MAX_POSITIONS = 64
# The messages that people often keep in TFRecord files, and where their classes are.
_EVENT = {
    "description": "TensorBoard events",
    "module": "tensorboard.compat.proto.event_pb2",
    "class_name": "Event",
}
_RANKING_LIST = {
    "description": "ranking lists",
    "module": "tensorflow_serving.apis.input_pb2",
    "class_name": "ExampleListWithContext",
}

_MAX_COLUMN_WIDTH, _COUNTS_WIDTH = 48, 72
# More values than this are summarized in a line. The JSON has them all.
_MAX_SHOWN_COUNTS = 20
# More distinct floats than this are probably measurements, and not classes.
_MAX_FLOAT_CLASSES = 10
_MAX_SHOWN_CLASS_NAMES = 10


def summarize(files: Sequence[File], settings: Settings, records: int | None) -> dict[str, Any]:
    """The summary of so many `records`: 0 for all, or None to choose by the dataset's size."""
    totals: dict[str, Any] = {}
    events = _sample(files, settings, records, totals)
    if holds_examples(files, settings.framing):
        contents = _describe_examples(decoded_blocks(events, SchemalessDecoder(), settings))
    else:
        contents = _describe_payloads(decoded_blocks(events, PayloadDecoder(), settings))
    summary: dict[str, Any] = totals | dict.fromkeys(["payload", "payload_bytes", "message"])
    summary |= {"features": {}, "sequences": {}, "schema": None} | contents
    # A TFDS folder adds the splits, the declared shapes, the class names and its own schema.
    folder = find_tfds_folder(files, settings.storage_options)
    schema = _folder_schema(folder, summary["features"], settings.storage_options)
    for name, key in summary["features"].items():
        leaf = folder.leaves.get(name) if schema else None
        key["declared"] = _declared(leaf, key) if leaf and leaf.kind != "unknown" else None
        key["class_names"] = folder.class_names.get(name)
    return summary | {
        "schema": schema or summary["schema"],
        "splits": folder.splits or None,
        "tfds_folder": folder.path if schema else None,
    }


def _sample(
    files: Sequence[File], settings: Settings, records: int | None, totals: dict[str, Any]
) -> Iterator[Event]:
    """Fetch the sample, and then fill in the `totals`. Its files share a limit evenly."""
    sizes = [file.size for file in files]
    size = None if None in sizes else sum(filter(None, sizes))
    bytes_left = _SAMPLE_BYTES if records is None else ALL_RECORDS
    if records is None and (size is None or size > _SMALL_BYTES):
        records = _SAMPLE_RECORDS
    evenly_spaced = files[:: math.ceil(len(files) / min(_SAMPLE_FILES, records)) if records else 1]
    compressions, seen, whole_files = [], 0, 0
    stored_bytes = 0.0  # For compressed files, this is an estimate.
    for position, file in enumerate(evenly_spaced):
        shares = len(evenly_spaced) - position if records else 1
        count = (records - seen) // shares if records else ALL_RECORDS
        compressions.append(compression_of(file, settings.compression))
        ratio = compression_ratio(file, compressions[-1])
        with open_cursor([file], settings.framing, count, consumes=True) as cursor:
            for event in cursor.take(count, bytes_left // shares):
                if isinstance(event, Block):
                    seen += len(event)
                    bytes_left -= int(event.frame_sizes.sum())
                    stored_bytes += event.frame_sizes.sum() / ratio
                yield event
            whole_files += not list(cursor.take(1))
        if bytes_left <= 0:
            break
    is_sampled, total = whole_files < len(files), None
    is_exact = not is_sampled or all(file.known_count is not None for file in files)
    if is_exact:
        total = sum(file.known_count or 0 for file in files) if is_sampled else seen
    elif stored_bytes and size is not None:
        total = max(seen, int(float(f"{seen / stored_bytes * size:.3g}")))
    totals |= {
        "files": [file.name for file in files],
        "bytes": size,
        "compression": ", ".join(sorted({name or "none" for name in compressions})),
        "records": total,
        "records_exact": is_exact,
        "sampled": is_sampled,
        "records_seen": seen,
        "files_seen": len(compressions),
    }


def _describe_payloads(blocks: Iterable[Decoded]) -> dict[str, Any]:
    """Of records that are not Examples: the range of their sizes, and the type of the first."""
    sizes: list[int] = []
    message = None
    for block in blocks:
        (payloads,) = block.columns
        message = message if sizes else _recognize(payloads[0])
        sizes = _extremes([*sizes, *map(len, payloads)])
    return {"payload": "other", "payload_bytes": sizes, "message": message}


def _recognize(payload: bytes) -> dict[str, str] | None:
    """The type of the first record of a file, if it is a well-known one."""
    fields = [(each.field_number, each.data) for each in parse_fields(payload)]
    values = [(number, data) for number, data in fields if isinstance(data, bytes)]
    # Writers begin each event file with this `file_version`.
    if any(number == 3 and data.startswith(b"brain.Event:") for number, data in values):
        return _EVENT
    # The examples are field 1, and the context is field 2.
    if len(values) < len(fields) or any(number > 2 for number, _ in values):
        return None
    try:
        maps = [Example.FromString(data).features.feature for _, data in values]
    except (DecodeError, RecursionError, ValueError):
        return None
    has_kinds = any(feature.WhichOneof("kind") for each in maps for feature in each.values())
    return _RANKING_LIST if has_kinds else None


def _describe_examples(blocks: Iterable[Any]) -> dict[str, Any]:
    """Of decoded Examples: the statistics of each key, and a schema."""
    total, values = Statistics(), defaultdict[Key, _Values](_Values)
    for stored in blocks:
        total.merge(statistics := statistics_of(stored))
        for key, kind, found in values_by_key(stored, KIND_NAMES):
            if kind == Kind.BYTES:
                values[key].add_bytes(stored.buffer, found)
            else:
                values[key].add_numbers(found, statistics.keys[key])
    schema = total.schema()
    for name in total.mixed_keys():  # No feature can read them.
        schema.features.pop(name, None)
        schema.sequences.pop(name, None)
    described: dict[str, Any] = {"features": {}, "sequences": {}}
    for (name, has_steps), stats in sorted(total.keys.items()):
        described["sequences" if has_steps else "features"][name] = {
            "type": " or ".join(KIND_NAMES[kind] for kind in stats.found_kinds()) or "no kind",
            "length": [min(stats.shortest, stats.longest), stats.longest],
            "steps": [stats.fewest_steps, stats.most_steps] if has_steps else None,
            "absent": total.records - stats.records,
            "null": stats.nulls,
            **values[name, has_steps].describe(stats.is_mixed),
        }
    if total.records:
        described["payload"] = "SequenceExample" if described["sequences"] else "Example"
    return described | {"schema": json.loads(schema.to_json())}


@dataclass
class _Values:
    """The statistics of one key's values, which are added block by block.

    Attributes:
        range: The smallest and the largest number. It leaves out NaN, and so does `counts`.
        sizes: The same for the lengths of bytes values.
        counts: How often each value occurs, or None if there are too many to count.
        contents: What a sample of the bytes values appear to hold.
        moments: Those of the finite numbers at each position of the lists, as `_pooled` gives them.
        origin: What their means are measured from. A float64 cannot tell neighbouring int64s apart
            above 2**53, as with times in nanoseconds, but it can tell their distances from this.
    """

    range: list[Any] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    nans: int = 0
    infinities: int = 0
    counts: Counter[Any] | None = field(default_factory=Counter)
    contents: Counter[Content] = field(default_factory=Counter)
    moments: Any = None
    origin: int = 0

    def add_bytes(self, buffer: Bytes, values: Spans) -> None:
        self.sizes = _extremes([*self.sizes, int(values.lengths.min()), int(values.lengths.max())])
        if self.counts is not None and self.sizes[1] <= _MAX_COUNTED_BYTES:
            self.counts.update(to_bytes(buffer, values).tolist())
        if self.sizes[1] > _MAX_COUNTED_BYTES or len(self.counts or ()) > _MAX_DISTINCT:
            self.counts = None
        if (count := _CONTENT_SAMPLES - self.contents.total()) > 0:
            filled = values[values.lengths > 0]
            evenly_spaced = filled[:: len(filled) // count + 1]
            self.contents.update(map(content_of, to_bytes(buffer, evenly_spaced)))

    def add_numbers(self, numbers: Array, lists: KeyStats) -> None:
        size = lists.longest
        are_vectors = lists.shortest == size <= _MAX_POSITIONS and len(numbers) % size == 0
        self._add_moments(numbers.reshape(-1, size if are_vectors else 1))
        if not np.isfinite(numbers).all():
            self.nans += int(np.isnan(numbers).sum())
            self.infinities += int(np.isinf(numbers).sum())
            numbers = numbers[~np.isnan(numbers)]
        if len(numbers):
            self.range = _extremes([*self.range, to_plain(numbers.min()), to_plain(numbers.max())])
        if self.counts is not None:
            distinct, counts = np.unique(numbers, return_counts=True)
            self.counts.update(
                dict(zip(distinct[: _MAX_DISTINCT + 1].tolist(), counts.tolist(), strict=False))
            )
            if len(self.counts) > _MAX_DISTINCT:
                self.counts = None

    def _add_moments(self, rows: Array) -> None:
        # With the origin at the point of their range that is nearest zero, nothing overflows.
        origin = min(max(0, int(rows.min())), int(rows.max())) if rows.dtype.kind == "i" else 0
        is_finite = np.isfinite(rows)
        added = _pooled(is_finite, np.where(is_finite, rows - origin, 0).astype(np.float64), 0.0)
        if self.moments is None:
            self.moments, self.origin = added, origin
            return
        added[1] += float(origin - self.origin)
        parts = [self.moments, added]
        if self.moments.shape != added.shape:  # The lists vary in length, so they get one mean.
            parts = [_pooled(*part)[:, None] for part in parts]
        self.moments = _pooled(*np.stack(parts, axis=1))

    def describe(self, is_mixed: bool) -> dict[str, Any]:
        moments = np.zeros((3, 1)) if self.moments is None else self.moments
        means, stds = zip(*map(self._mean_and_std, moments.T), strict=True)
        mean, std = self._mean_and_std(_pooled(*moments))
        return {
            # JSON has no infinity.
            "range": [end if math.isfinite(end) else str(end) for end in self.range] or None,
            "nan": self.nans,
            "infinite": self.infinities,
            "mean": mean,
            "std": std,
            "mean_by_position": means if len(means) > 1 else None,
            "std_by_position": stds if len(stds) > 1 else None,
            "counts": None if is_mixed else _describe_counts(self.counts),
            "value_bytes": self.sizes or None,
            "looks_like": _describe_contents(self.contents) or None,
        }

    def _mean_and_std(self, moments: Array) -> tuple[float | None, float | None]:
        count, mean, squares = moments.tolist()
        return (self.origin + mean, math.sqrt(squares / count)) if count else (None, None)


def _pooled(counts: Array, means: Array, squares: Any) -> Array:
    """The moments of some groups of numbers together, from each group's along the first axis.

    They are the count, the mean, and the sum of squared distances from the mean. Sums of plain
    squares would cancel to noise where the mean is far larger than the spread.
    """
    total = counts.sum(axis=0)
    mean = (counts * means).sum(axis=0) / np.maximum(total, 1)
    return np.array([total, mean, (squares + counts * (means - mean) ** 2).sum(axis=0)])


def _extremes(numbers: list[Any]) -> list[Any]:
    return [min(numbers), max(numbers)]


def _describe_counts(counts: Counter[Any] | None) -> dict[str, int] | None:
    """The counts of numbers or of text, in the order of the values, which JSON needs as text."""
    described = {}
    for value, count in sorted((counts or {}).items()):
        if not isinstance(value, bytes):
            described[str(np.float32(value) if isinstance(value, float) else value)] = count
        elif content_of(value).format == "text":
            described[value.decode()] = count
        else:
            return None
    return described or None


def _describe_contents(contents: Counter[Content]) -> str:
    """Each format that occurs, with its most common shape."""
    by_format: dict[str, list[Content]] = defaultdict(list)
    for content, _ in contents.most_common():
        by_format[content.format].append(content)
    if "raw" in by_format:  # Some raw bytes are valid text by chance.
        by_format.pop("text", None)
    return ", ".join(
        f"{first} and other sizes" if others else str(first)
        for first, *others in by_format.values()
    )


def _folder_schema(folder: TfdsFolder, keys: Mapping[str, Any], storage_options: Any) -> Any:
    """Its JSON, if `features.json` describes these records, and not others in the same folder."""
    if not (folder.leaves and keys):
        return None
    known = {key: leaf for key, leaf in folder.leaves.items() if leaf.kind != "unknown"}
    if missing := [key for key in known if key not in keys and not known[key].is_optional]:
        warn(f"{FEATURES_NAME} is not used: it describes {listing(missing)}, which no record has.")
        return None
    try:
        return json.loads(schema_from_tfds(folder.path, storage_options=storage_options).to_json())
    except SchemaError as error:
        warn(message_of(error))
        return None


def _declared(leaf: Leaf, key: Mapping[str, Any]) -> dict[str, Any]:
    """A size that varies is its range, if the stored lengths tell that, and otherwise None."""
    shape: list[Any] = [*leaf.lengths, *leaf.shape]
    # The stored list has one value for each element, or for each whole image or encoded tensor.
    is_plain = leaf.kind != "image" and leaf.encoding == "none"
    listed = shape if is_plain else leaf.lengths
    if listed.count(-1) == 1 and (row := math.prod(size for size in listed if size != -1)):
        shape[listed.index(-1)] = [length // row for length in key["length"]]
    return {
        "kind": leaf.kind,
        "dtype": "string" if leaf.kind == "text" else leaf.dtype,
        "shape": [None if size == -1 else size for size in shape],
    }


def summary_lines(summary: dict[str, Any]) -> Iterator[str]:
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
    if summary["payload"] == "other":
        message = summary["message"]
        each = _format_range_of(summary["payload_bytes"] or [0], "byte")
        name = f"{message['description']} ({message['class_name']})" if message else "not Example"
        yield f"payload      other: {name}, {each} each. `head` shows them."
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
        yield from _schema_lines(summary)


def _schema_lines(summary: dict[str, Any]) -> Iterator[str]:
    if tfds_folder := summary["tfds_folder"]:
        yield "from tfrecord_lite import schema_from_tfds"
        yield f"schema = schema_from_tfds({tfds_folder!r})"
        return
    schema = Schema.from_json(json.dumps(summary["schema"]))
    features = [*schema.features.values(), *schema.sequences.values()]
    names = sorted({"Schema", *(type(feature).__name__ for feature in features)})
    yield f"from tfrecord_lite import {', '.join(names)}"
    yield f"schema = {schema!r}"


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
        each = _format_range_of(_extremes([*counts.values()]), "time")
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
