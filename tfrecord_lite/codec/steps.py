"""Reading one step of an episode without the rest of its record.

A *cell* is the bytes that one key holds for one step, or for a key that has no steps, its whole
value. `StepDecoder` says from the schema how each key divides into steps. `CellLocator` finds the
cells of whole episodes, once. `assemble` joins the cells that a step needs into a short episode,
which is a valid record, so that the ordinary columns decode it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from crc32c import crc32c

from ..errors import SchemaError, did_you_mean, error_about, listing, plural, quoted, renumbering
from ..schema import features
from ..schema.dtypes import Array, Kind
from ..schema.ragged import row_ids, splits_of
from ..schema.schema import Schema
from .decode.columns import (
    BlobColumn,
    Column,
    FixedLenColumn,
    PaddedColumn,
    Values,
    VarLenColumn,
    divide,
    divide_evenly,
    in_rows_of,
)
from .decode.decoder import BlockDecoder, Decoder
from .decode.lists import first_true, read_kinds
from .decode.protobuf_fallback import records_holding
from .decode.table import FeatureTable, KeyRequest, present
from .encode.serialize import (
    Fragment,
    concatenated,
    entry,
    field,
    only_in,
    repeated,
    spans_of,
    strings,
)
from .wire.fields import (
    CONTEXT_TAG,
    FEATURE_LISTS_TAG,
    ITEM_TAG,
    LIST_TAGS,
    NonCanonicalError,
    read_sole_field,
    split_items,
)
from .wire.spans import Bytes, Offsets, Spans, join

PAD_SUFFIX = ":is_pad"
# The steps that a key gives, relative to the current one.
Window: TypeAlias = tuple[int, ...]

_THIS_STEP = (0,)
_MAX_OFFSET = 1 << 31
# `start` counts from the start of the payload. An absent key has the length -1.
CELL = np.dtype([("start", "<i4"), ("length", "<i4"), ("crc", "<u4")])

_MAX_EPISODE_BYTES = 2**31 - 1


class StoredKey(NamedTuple):
    """A key of the records, and how its value divides into steps.

    Attributes:
        storage: "repeated" has no steps. "feature_list" has a Feature for each. "list" is one list
            for the episode, and "raw" one string that holds an array.
        partitions: What divides the list's values, or the array's bytes. The outermost is first.
        declared_steps: The number of steps, if the schema gives it.
    """

    request: KeyRequest
    storage: Literal["repeated", "feature_list", "list", "raw"]
    partitions: tuple[features.Partition, ...] = ()
    declared_steps: int | None = None


@dataclass
class StepColumn(Column[features.Feature]):
    """One step's value, or a window of them, from a column that gives a row of steps."""

    steps: Column[Any]
    window: Window | None

    def requests(self) -> list[KeyRequest]:
        return self.steps.requests()

    def decode(self, table: FeatureTable) -> Values:
        rows: Any = self.steps.decode(table)
        if self.window is None:
            return rows.values  # type: ignore[no-any-return]
        return in_rows_of(rows.values, len(self.window), np.int64)

    def declared_bytes(self) -> int:
        return (self._fixed_bytes() or self.steps.declared_bytes()) * len(self.window or _THIS_STEP)

    def expanding_blobs(self) -> BlobColumn | None:
        return None if self._fixed_bytes() else self.steps.expanding_blobs()

    def _fixed_bytes(self) -> int | None:
        """The size of a step, if it is one blob whose size the schema gives."""
        steps = self.steps
        if not isinstance(steps, BlobColumn) or (steps.has_steps and steps.feature.sequence):
            return None
        return steps.codec.fixed_bytes()

    def to_batch(self, values: Any) -> dict[str, Any]:
        return self.steps.to_batch(values) if self._is_sparse() else super().to_batch(values)

    def to_records(self, values: Any) -> Iterable[Any]:
        return self.steps.to_records(values) if self._is_sparse() else super().to_records(values)

    def _is_sparse(self) -> bool:
        return self.has_steps and isinstance(self.steps, VarLenColumn)


class StepDecoder(Decoder):
    """Decodes the short episodes that `assemble` makes.

    Attributes:
        episodes: The decoder of whole episodes.
        windows: The user's `offsets`, by column.
        stored: Each key to read, with its window. Those that have no steps come first.
    """

    def __init__(self, episodes: Decoder, offsets: Any, prefix: str) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f"prefix is the start of the keys that have steps, not {prefix!r}")
        self.episodes = episodes
        folder = prefix.rstrip("/") + "/"
        stepped = [
            column.name
            for column in episodes.columns
            if column.has_steps or folder == "/" or f"{column.name}/".startswith(folder)
        ]
        if not stepped:
            names = listing(column.name for column in episodes.columns) or "no key"
            raise SchemaError(
                f"the schema has no feature list, and no key under {quoted(folder)}. It has "
                f"{names}. Give the prefix of the keys that have steps."
            )
        self.windows = _to_windows(offsets, stepped)
        columns, stored = [], []
        for column in episodes.columns:
            window = self.windows.get(column.name)
            keys: list[StoredKey] = []
            if column.name in stepped:
                steps, keys = _divide(column)
                column = StepColumn(column.name, steps.feature, steps.has_steps, steps, window)
            columns.append(column)
            stored += [(key, window or _THIS_STEP) for key in keys]
            for request in column.requests()[len(keys) :]:
                once = StoredKey(KeyRequest(request.key, Kind.NONE), "repeated")
                stored.append((once, _THIS_STEP))
            if window:
                flags = features.FixedLenFeature([len(window)], bool)
                columns.append(FixedLenColumn(column.name + PAD_SUFFIX, flags, False))
        self.stored = _distinct(stored)
        super().__init__(columns, is_inferred=episodes.is_inferred)
        self.require_distinct_names()

    @property
    def schema(self) -> Schema:
        """The features that store one step, with its windows, as a record of its own."""
        groups: list[dict[str, features.Feature]] = [{}, {}]
        for column in self.columns:
            feature, has_steps = column.feature, column.has_steps
            if isinstance(column, StepColumn):
                feature, has_steps = _in_window(_one_step(column.steps), column.window)
            groups[has_steps][column.name] = feature
        return Schema(*groups)


def _one_step(column: Column[Any]) -> features.Feature:
    """The feature of one item, in a column that gives a row of steps."""
    feature = column.feature
    if isinstance(feature, features.FixedLenSequenceFeature):
        return features.FixedLenFeature(feature.shape, feature.dtype)
    if column.has_steps:
        return feature
    if isinstance(feature, features.BlobFeature):
        return feature._replace(sequence=False)
    partitions = getattr(feature, "partitions", ())
    if all(isinstance(each, features.UniformRowLength) for each in partitions):
        return features.FixedLenFeature([each.length for each in partitions], feature.dtype)
    if feature.element and len(partitions) == 1:
        return feature.element._replace(sequence=True)
    return feature._replace(partitions=partitions[1:])


def _in_window(feature: features.Feature, window: Window | None) -> tuple[features.Feature, bool]:
    """The feature of a window of such steps, and whether that is a feature list."""
    if window and isinstance(feature, features.FixedLenFeature):
        return features.FixedLenFeature([len(window), *feature.shape], feature.dtype), False
    if window and isinstance(feature, features.BlobFeature) and not feature.sequence:
        return feature._replace(sequence=True), False
    return feature, bool(window)


def _to_windows(offsets: Any, stepped: list[str]) -> dict[str, Window]:
    if not isinstance(offsets, Mapping | None):
        raise TypeError(f"offsets is a dict from keys to lists of ints, not {offsets!r}")
    windows = {}
    for key, given in (offsets or {}).items():
        if key not in stepped:
            raise SchemaError(
                f"offsets names {quoted(str(key))}, but the keys that have steps are "
                f"{listing(stepped)}.{did_you_mean(str(key), stepped)}",
                key=str(key),
            )
        try:
            windows[key] = window = tuple(map(operator.index, given))
        except TypeError:
            raise TypeError(f"the offsets of {key!r} are a list of ints, not {given!r}") from None
        if not window or max(map(abs, window)) >= _MAX_OFFSET:
            raise ValueError(f"the offsets of {key!r} must name at least one step, within 2**31")
    return windows


def _divide(column: Column[Any]) -> tuple[Column[Any], list[StoredKey]]:
    """A column that gives a row with any number of steps, and its keys that have steps.

    Those come first among the column's requests. Any others hold the shape of a blob.
    """
    feature, (request, *others) = column.feature, column.requests()
    if column.has_steps:
        return column, [StoredKey(r, "feature_list") for r in column.requests() if r.has_steps]
    if isinstance(feature, features.FixedLenFeature):
        count, *shape = feature.shape or (1,)
        any_count = features.FixedLenSequenceFeature(shape, feature.dtype)
        stored = StoredKey(request, "list", _rows_of(shape), count)
        return PaddedColumn(column.name, any_count, False), [stored]
    if isinstance(feature, features.FixedLenSequenceFeature):
        return column, [StoredKey(request, "list", _rows_of(feature.shape))]
    if isinstance(feature, features.RaggedFeature):
        return column, list(_ragged_keys(column))
    if isinstance(column, VarLenColumn) or getattr(feature, "sequence", False):
        return column, [StoredKey(request, "list")]
    if isinstance(feature, features.RawFeature) and _has_even_steps(feature):
        sizes: Any = feature.shape
        each = features.RawFeature(sizes[1:], feature.dtype, sequence=True)
        rows = _rows_of([*sizes[1:], feature.dtype.itemsize])
        stored = StoredKey(request, "raw", rows, None if others or sizes[0] == -1 else sizes[0])
        return replace(column, feature=each), [stored]
    raise error_about(
        column.name,
        f"is a {feature!r}, which cannot be read one step at a time. If it has one value for each "
        "step, pass sequence=True. Otherwise leave it out of the schema.",
    )


def _rows_of(shape: Iterable[int]) -> tuple[features.Partition, ...]:
    return (features.UniformRowLength(math.prod(shape)),)


def _ragged_keys(column: Column[Any]) -> Iterator[StoredKey]:
    """The values, and each list of row lengths, which the partitions before it divide in turn."""
    partitions = column.feature.partitions
    yield StoredKey(column.requests()[0], "list", partitions)
    for depth, partition in enumerate(partitions):
        if isinstance(partition, features.RowLengths):
            yield StoredKey(KeyRequest(partition.key, Kind.INT), "list", partitions[:depth])
        elif isinstance(partition, features.KeyedPartition):
            raise error_about(
                column.name,
                f"is divided by {type(partition).__name__}, which counts from the start of the "
                "episode. Steps can be read under RowLengths.",
            )


def _has_even_steps(feature: features.RawFeature) -> bool:
    """Whether it is a plain array whose first axis is the steps, and whose others are known."""
    if feature.compression or isinstance(feature.shape, str) or not feature.shape:
        return False
    return all(isinstance(size, int) and size > 0 for size in feature.shape[1:])


def _distinct(stored: list[tuple[StoredKey, Window]]) -> list[tuple[StoredKey, Window]]:
    """Each key once, since a short episode can hold it only once."""
    by_key: dict[tuple[str, bool], tuple[StoredKey, Window]] = {}
    for pair in sorted(stored, key=lambda pair: pair[0].storage != "repeated"):
        request = pair[0].request
        if by_key.setdefault((request.key, request.has_steps), pair) != pair:
            problem = "is read twice, with other steps or offsets each time. Keep one of the two."
            raise error_about(request.key, problem)
    return list(by_key.values())


class EpisodeCells(NamedTuple):
    """The number of steps of each episode, and the cells of one episode after another.

    Within an episode, each repeated key has one cell, and then each other key has one per step.
    """

    steps: Offsets
    cells: Array


def cells_per_episode(keys: Sequence[StoredKey], steps: Offsets) -> Offsets:
    once = sum(key.storage == "repeated" for key in keys)
    return once + (len(keys) - once) * steps


def checksums(buffer: Bytes, spans: Spans) -> Array:
    """The CRC32C of each span. There is no array operation for it, but `map` runs no Python."""
    slices = map(slice, spans.starts.tolist(), spans.ends.tolist())
    return np.fromiter(map(crc32c, map(buffer.data.__getitem__, slices)), np.uint32, len(spans))


class CellLocator(BlockDecoder[EpisodeCells]):
    block_records = 1024

    def __init__(self, decoder: StepDecoder) -> None:
        self._episodes, self.keys = decoder.episodes, [key for key, _ in decoder.stored]

    def decode(self, buffer: Bytes, payloads: Spans) -> EpisodeCells:
        if (row := first_true(payloads.lengths > _MAX_EPISODE_BYTES)) is not None:
            raise SchemaError("an episode of 2 GiB or more cannot be read by steps.", record=row)
        try:
            return self._locate(self._episodes.table(buffer, payloads), payloads)
        except NonCanonicalError as noncanonical:
            error = SchemaError(
                "the record is not encoded as protobuf itself would, so a step's values have no "
                "place of their own. Copy the file, by giving the rows of read() to a Writer.",
                record=records_holding(payloads, noncanonical.positions).argmax(),
            )
        except SchemaError as misfit:
            error = misfit
        if (record := error.record) is not None:
            # If the record does not even fit the schema of episodes, that is the error to give.
            with renumbering(lambda _: record):
                self._episodes.decode(buffer, payloads[record : record + 1])
        raise error

    def _locate(self, table: FeatureTable, payloads: Spans) -> EpisodeCells:
        once = [key for key in self.keys if key.storage == "repeated"]
        stepped = {key.request: _find_steps(table, key) for key in self.keys[len(once) :]}
        steps = _agreed_steps([(key.key, counts) for key, (_, counts) in stepped.items()])
        found = [table.cells(key.request) for key in once] + [own for own, _ in stepped.values()]
        owners = [np.arange(table.size)] * len(once) + [row_ids(steps)] * len(stepped)
        order = np.concatenate(owners).argsort(kind="stable")  # Episode after episode.
        starts = np.concatenate([own.starts for own in found])
        spans = Spans(starts, np.concatenate([own.lengths for own in found]))[order]
        cells = np.empty(len(spans), CELL)
        cells["start"] = spans.starts - payloads.starts.repeat(cells_per_episode(self.keys, steps))
        cells["length"], cells["crc"] = spans.lengths, checksums(table.buffer, present(spans))
        return EpisodeCells(steps, cells)


def _agreed_steps(counts_by_key: list[tuple[str, Offsets]]) -> Offsets:
    counts = np.array([counts for _, counts in counts_by_key])
    if (row := first_true((counts != counts[0]).any(axis=0))) is None:
        return counts_by_key[0][1]
    keys_by_count: dict[int, list[str]] = {}
    for key, own in counts_by_key:
        keys_by_count.setdefault(int(own[row]), []).append(key)
    groups = sorted(keys_by_count.items(), key=lambda group: -len(group[1]))
    found = "; ".join(
        f"{plural(count, 'step')} in {', '.join(map(quoted, keys))}" for count, keys in groups
    )
    advice = "Give each key the shape of one step, or leave it out of the schema."
    problem = f"the keys of this episode disagree on its length: {found}. {advice}"
    raise SchemaError(problem, record=row, key=groups[-1][1][0])


def _find_steps(table: FeatureTable, key: StoredKey) -> tuple[Spans, Offsets]:
    """The cell of each step of a block, and the number of steps in each record."""
    name = key.request.key
    regions, value_bytes, counts = _find_values(table, key)
    # Each level has the one length of its rows, or their splits, in rows of the level before.
    levels = [value_bytes]
    for partition in reversed(key.partitions):
        if isinstance(partition, features.UniformRowLength):
            counts = divide_evenly(counts, partition.length, name)
            levels.append(partition.length)
        elif isinstance(partition, features.KeyedPartition):
            stored = table.lists(KeyRequest(partition.key, Kind.INT))
            lengths, counts = divide(partition, stored, counts)
            levels.append(splits_of(lengths))
    declared = key.declared_steps
    if declared is not None and (row := first_true(counts != declared)) is not None:
        found = plural(int(counts[row]), "step")
        raise error_about(name, f"has {found}, but the schema gives it {declared}.", row)
    bounds = np.arange(counts.sum() + 1)
    for level in reversed(levels):
        bounds = bounds * level if isinstance(level, int) else level[bounds]
    return Spans(bounds[:-1] + _shifts(regions, counts), np.diff(bounds)), counts


def _find_values(table: FeatureTable, key: StoredKey) -> tuple[Spans, Offsets | int, Offsets]:
    """The region that the key's values fill in each record, their sizes, and their numbers.

    The sizes are one for all, or else the values' splits in the regions laid end to end. A raw
    array's values are its bytes.
    """
    buffer, regions = table.buffer, present(table.cells(key.request))
    if key.storage == "feature_list":
        items, counts = split_items(buffer, regions)
        return regions, np.append(0, items.ends - _shifts(regions, counts)), counts
    lists = table.lists(key.request)
    values, counts = lists.values, lists.counts
    if key.storage == "raw":
        if (row := first_true(counts != 1)) is not None:
            raise error_about(key.request.key, "does not hold one array.", row)
        return values, 1, values.lengths
    regions = read_kinds(buffer, regions)[1]
    if key.request.kind == Kind.BYTES:
        return regions, np.append(0, values.ends - _shifts(regions, counts)), counts
    runs = read_sole_field(buffer, regions)[1]
    if key.request.kind == Kind.FLOAT:
        return runs, 4, counts
    ends = (join(buffer, runs) < 128).nonzero()[0] + 1  # Such a byte ends a varint.
    return runs, np.append(0, ends), counts


def _shifts(regions: Spans, counts: Offsets) -> Offsets:
    """From the regions laid end to end to the buffer, for each of a region's `counts` items."""
    return (regions.starts - splits_of(regions.lengths)[:-1]).repeat(counts)


def assemble(
    buffer: Bytes, cells: Sequence[tuple[StoredKey, Spans]], flags: Mapping[str, Array], count: int
) -> tuple[Bytes, Spans]:
    """The payloads of `count` records, in a new buffer.

    Args:
        buffer: Holds the cells.
        cells: For each key, spans of the shape `[count, steps in its window]`.
        flags: More keys to add, as bool arrays with `count` rows.
        count: The number of records.
    """
    maps: tuple[list[Fragment], list[Fragment]] = [], []
    for key, spans in cells:
        if key.storage == "repeated":
            rows = (spans.lengths[:, 0] >= 0).nonzero()[0]
            stored = entry(key.request.key, spans_of(buffer, spans[rows, 0]))
            maps[0].append(only_in(rows, stored, count))
        else:
            maps[key.request.has_steps].append(
                entry(key.request.key, _step_values(buffer, key, spans))
            )
    for name, values in flags.items():
        maps[0].append(entry(name, _numbers(Kind.INT, strings(values.view(np.uint8)))))
    tags = CONTEXT_TAG, FEATURE_LISTS_TAG
    payload = concatenated(
        [field(tag, concatenated(each)) for tag, each in zip(tags, maps, strict=True) if each]
    )
    return payload.pack(count)


def _step_values(buffer: Bytes, key: StoredKey, spans: Spans) -> Fragment:
    """The Feature or FeatureList that holds each row of cells."""
    count, width = spans.starts.shape
    items = spans_of(buffer, Spans(spans.starts.ravel(), spans.lengths.ravel()))
    if key.storage == "raw":
        items = field(ITEM_TAG, items)
    body = repeated(items, np.full(count, width))
    if key.storage == "feature_list":
        return body
    if key.request.kind == Kind.BYTES:
        return field(LIST_TAGS[Kind.BYTES], body)
    return _numbers(key.request.kind, body)


def _numbers(kind: Kind, run: Fragment) -> Fragment:
    return field(LIST_TAGS[kind], field(ITEM_TAG, run))
