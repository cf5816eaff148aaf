"""The summary of a dataset that `inspect --json` prints. Users rely on its keys.

It is made from a `Sample`, so that a dataset of any size takes a moment, and from what a TensorFlow
Datasets folder around the files declares.
"""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ..codec.wire.frames import FRAMING_BYTES
from ..conversion.formats.jsonl import to_plain
from ..errors import SchemaError, listing, message_of, warn
from ..inference.schemas import holds_examples
from ..inference.statistics import Key, Statistics, collect_statistics
from ..inference.values import Content, Detail, Moments, ValueStats, content_of
from ..progress import Progress
from ..proto import Example
from ..reading.options import ErrorHandler, Settings
from ..records.blocks import Block, BlockCursor, BlockSizer, Event
from ..records.compression import compression_of, compression_ratio
from ..records.stream import stream
from ..schema.dtypes import KIND_NAMES, Kind
from ..schema.schema import Schema
from ..storage.files import File
from ..tfds.description import FEATURES_NAME, Leaf
from ..tfds.folder import TfdsFolder, find_tfds_folder
from ..tfds.schemas import schema_from_tfds
from .head import parse_fields

# By default, a dataset that takes no more than this on disk is read to its end.
_SMALL_BYTES = 16 << 20
_SAMPLE_RECORDS = 1000
# The default sample ends after this many uncompressed bytes, even in a small dataset.
_SAMPLE_BYTES = 64 << 20
_SAMPLE_FILES = 8
_UNLIMITED = 1 << 62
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


class Sample:
    """Some records of a dataset. Its attributes describe them once `events` has been consumed.

    Args:
        files: The files of the dataset.
        settings: How to read them.
        records: How many records to read; None to choose by the dataset's size, or 0 for all.
    """

    def __init__(self, files: Sequence[File], settings: Settings, records: int | None) -> None:
        self.files, self.settings, self._requested = files, settings, records
        sizes = [file.size for file in files]
        self.size = None if None in sizes else sum(filter(None, sizes))
        self.records_seen = self.files_seen = self._whole_files = 0
        self.compressions: set[str] = set()
        self._stored_bytes = 0.0  # For compressed files, this is an estimate.

    @property
    def is_complete(self) -> bool:
        """Whether the sample is the whole dataset."""
        return self._whole_files == len(self.files)

    def estimate_total(self) -> tuple[int | None, bool]:
        """The number of records in the dataset, or None if unknown, and whether it is exact."""
        if self.is_complete:
            return self.records_seen, True
        if all(file.known_count is not None for file in self.files):
            return sum(file.known_count or 0 for file in self.files), True
        if not self._stored_bytes or self.size is None:
            return None, False
        estimate = self.records_seen / self._stored_bytes * self.size
        return max(self.records_seen, int(float(f"{estimate:.3g}"))), False

    def events(self) -> Generator[Event]:
        """Fetch the records. Where they are limited in number, the files share the limit evenly."""
        numbers, max_records, bytes_left = self._plan()
        with Progress(self.settings.progress) as progress:
            for position, number in enumerate(numbers):
                file = self.files[number]
                shares = 1 if max_records == _UNLIMITED else len(numbers) - position
                file_records = (max_records - self.records_seen) // shares
                compression = compression_of(file, self.settings.compression)
                ratio, count, size = compression_ratio(file, compression), 0, 0
                sizer = BlockSizer(target_bytes=1 << 20)
                with closing(stream([file], self.settings.framing, sizer)) as events:
                    cursor = BlockCursor(events)
                    for event in cursor.take(file_records, bytes_left // shares):
                        if isinstance(event, Block):
                            count += len(event)
                            size += event.payload_bytes + FRAMING_BYTES * len(event)
                            progress.add(len(event))
                        yield event
                    self._whole_files += not list(cursor.take(1))
                self.compressions.add(compression or "none")
                self._stored_bytes += size / ratio
                self.files_seen += 1
                self.records_seen += count
                bytes_left -= size
                if bytes_left <= 0:
                    break

    def _plan(self) -> tuple[range, int, int]:
        """The numbers of the files to read, and the most records and bytes to read in all."""
        numbers = range(len(self.files))
        if self._requested == 0:
            return numbers, _UNLIMITED, _UNLIMITED
        if self._requested is None and self.size is not None and self.size <= _SMALL_BYTES:
            return numbers, _UNLIMITED, _SAMPLE_BYTES
        records = self._requested or _SAMPLE_RECORDS
        evenly_spaced = numbers[:: -(-len(numbers) // min(_SAMPLE_FILES, records))]
        return evenly_spaced, records, _UNLIMITED if self._requested else _SAMPLE_BYTES


def summarize(sample: Sample) -> tuple[dict[str, Any], Schema | None]:
    """What the sample holds, as JSON values, and a schema if the records are Examples."""
    framing, detail = sample.settings.framing, Detail.SUMMARY
    statistics, schema, payload_bytes, message = Statistics(), None, None, None
    with ErrorHandler(sample.settings.on_error) as report:
        if holds_examples(sample.files, framing):
            statistics = collect_statistics(
                sample.events(), framing, detail=detail, allow_mixed=True, on_damage=report
            )
            schema = _suggested_schema(statistics)
            payload = "SequenceExample" if statistics.feature_lists else "Example"
        else:
            payload = "other"
            payload_bytes, message = _describe_payloads(report.without_errors(sample.events()))
    total, is_exact = sample.estimate_total()
    summary = {
        "files": [file.name for file in sample.files],
        "bytes": sample.size,
        "compression": ", ".join(sorted(sample.compressions)),
        "records": total,
        "records_exact": is_exact,
        "sampled": not sample.is_complete,
        "records_seen": sample.records_seen,
        "files_seen": sample.files_seen,
        "payload": payload if statistics.records or schema is None else None,
        "payload_bytes": payload_bytes,
        "message": message,
        "features": {
            key: _describe_key(statistics, (key, False)) for key in sorted(statistics.context)
        },
        "sequences": {
            key: _describe_key(statistics, (key, True)) for key in sorted(statistics.feature_lists)
        },
        "schema": None if schema is None else json.loads(schema.to_json()),
    }
    return _with_tfds(summary, sample), schema


def _describe_payloads(blocks: Iterable[Block]) -> tuple[list[int], dict[str, str] | None]:
    """The range of their sizes, and the type of the first."""
    sizes: list[int] = []
    message = None
    for block in filter(len, blocks):
        message = message if sizes else _recognize(block[:1].records()[0])
        sizes += block.payloads.lengths.tolist()
        sizes = [min(sizes), max(sizes)]
    return sizes, message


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


def _suggested_schema(statistics: Statistics) -> Schema:
    """The inferred schema, without the keys of mixed kinds, which no feature can read."""
    schema, mixed = statistics.schema(), statistics.mixed_keys()
    for name in mixed:
        schema.features.pop(name, None)
        schema.sequences.pop(name, None)
    return schema


def _describe_key(statistics: Statistics, key: Key) -> dict[str, Any]:
    name, has_steps = key
    stats, values = statistics.group(has_steps)[name], statistics.values.get(key, ValueStats())
    numbers = [to_plain(n) for kind in (Kind.INT, Kind.FLOAT) for n in values.ranges.get(kind, [])]
    extremes = [min(numbers), max(numbers)] if numbers else []
    return {
        "type": " or ".join(KIND_NAMES[kind] for kind in stats.found_kinds()) or "no kind",
        "length": [min(stats.shortest, stats.longest), stats.longest],
        "steps": [stats.fewest_steps, stats.most_steps] if has_steps else None,
        "absent": statistics.records - stats.records,
        "null": stats.nulls,
        "range": [n if np.isfinite(n) else str(n) for n in extremes] or None,  # JSON has no inf.
        "nan": values.nans,
        "infinite": values.infinities,
        **_describe_moments(values.moments),
        "counts": None if stats.is_mixed else _describe_counts(values.counts),
        "value_bytes": list(map(int, values.ranges.get(Kind.BYTES, []))) or None,
        "looks_like": _describe_contents(values.contents) or None,
    }


def _describe_moments(moments: Moments | None) -> dict[str, Any]:
    described = dict[str, Any].fromkeys(["mean", "std", "mean_by_position", "std_by_position"])
    if moments is None:
        return described
    for name in "mean", "std":
        numbers = [*getattr(moments.pooled(), name), *getattr(moments, name)]
        # JSON has no NaN.
        described[name], *by_position = (None if math.isnan(n) else float(n) for n in numbers)
        described[f"{name}_by_position"] = by_position if len(by_position) > 1 else None
    return described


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


def _with_tfds(summary: dict[str, Any], sample: Sample) -> dict[str, Any]:
    """The summary with the splits, the declared shapes, the class names and the folder's schema."""
    folder = find_tfds_folder(sample.files, sample.settings.storage_options)
    schema = _folder_schema(folder, summary["features"], sample.settings.storage_options)
    for name, key in summary["features"].items():
        leaf = folder.leaves.get(name) if schema else None
        key["declared"] = _declared(leaf, key) if leaf and leaf.kind != "unknown" else None
        key["class_names"] = folder.class_names.get(name)
    return summary | {
        "schema": schema or summary["schema"],
        "splits": folder.splits or None,
        "tfds_folder": folder.path if schema else None,
    }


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
