"""From any other format than TFRecord to any format.

For TFRecord, the source's columns are encoded as they are read. For another table they keep their
own dtypes, so doubles stay doubles. A table's columns must fit all its records before the first is
written, so the batches wait in scratch files, the *spool*, until the last has been seen.

A format gives a key as an array in one batch, as a `Ragged` in the next, with nulls or not at all.
It is spooled as *rows*: a `Ragged` with a flat list for each record, or for each step. A key that
has a feature, from the user's schema or the source's metadata, is spooled in a payload instead and
decoded on the way out, since a feature says how TFRecord stores a value.
"""

from __future__ import annotations

import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from .. import tables
from ..codec.decode.columns import LENGTH_SUFFIX
from ..codec.decode.decoder import columns_of, concatenate_values
from ..codec.encode.columns import WithNulls
from ..codec.encode.values import exact_cast, to_flat
from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES, frame
from ..codec.wire.spans import Spans, pack, to_bytes
from ..errors import error_about, naming, renumbering
from ..inference.schemas import offer_first_images
from ..inference.statistics import Detail, KeyStats, Statistics, ValueStats
from ..progress import Progress
from ..reading.options import Settings
from ..reading.reader import decoded_blocks
from ..records.blocks import Block
from ..records.finding import record_ranges
from ..records.frame_reader import Framing
from ..schema.dtypes import Array, array_dtype, object_array
from ..schema.features import BlobFeature, Feature, FixedLenFeature, ImageFeature, RaggedFeature
from ..schema.ragged import Ragged, lengths_of, row_holding, splits_of, unchecked_ragged
from ..schema.schema import Schema
from ..storage.files import LocalFile
from ..tables import ColumnBatch, Metadata, Presence
from ..tables.sources import StoredSource
from . import tasks
from .detect import is_record_slice, local_copy
from .formats import IMAGES, TFRECORD, ColumnSelection, Format, OutputSpec, naming_file
from .formats.tfrecord import Frames, TableEncoder
from .from_records import convert_records
from .tasks import Converted, Workers

# Further columns of the spool: each record's payload, and its number among all the sources'.
_PAYLOAD, _NUMBER = "\0payload", "\0number"
# Records are put in another order in memory, this many bytes of the spool at a time.
_GATHERED_BYTES, _BATCHES_GATHERED = 64 << 20, 16
_INTEGERS = str.maketrans("bu", "ii")


def convert_table(
    format: Format, stored: StoredSource, spec: OutputSpec, workers: Workers
) -> Converted:
    """Write the target's files in the scratch folder."""
    if stored.settings.origin:
        raise ValueError(f"origin=True is for TFRecord sources, and this is {format.name}")
    stored = stored._replace(data=[local_copy(file, workers.scratch.path) for file in stored.files])
    source, path = _Source(format, stored), os.path.join(workers.scratch.path, "spool")
    if spec.format in (TFRECORD, IMAGES):
        return _encode_table(source, spec, workers, path)
    table = _Table(source, spec, path)
    # Only decoding is worth dividing, as the caller has to write all the rest itself.
    parts = workers.parts(table.spool.size) if table.decoder or spec.can_concatenate else 1
    bounds = tasks.cut(spec, table.spool.splits[-1], table.frame_sizes, parts)
    ranges = [range(start, end) for start, end in pairwise(bounds)]
    with (workers if len(ranges) > 1 else workers.alone()).sharing(table) as workers:
        return workers.write(_Table.read, ranges, replace(spec, metadata=table.metadata))


class _Source:
    """Files or folders of one format. Once they are read, `splits` divides their records."""

    def __init__(self, format: Format, stored: StoredSource) -> None:
        self.format, self.stored, self.splits = format, stored, [0]
        settings = stored.settings
        self.slice = settings.split if is_record_slice(settings.split) else None
        # Whether the records to write are other than the first ones in order.
        self.is_rearranged = bool(self.slice) or not settings.is_in_order

    def read(
        self, selection: ColumnSelection, use: Callable[[ColumnBatch], Iterable[Any]]
    ) -> Generator[Any]:
        """What `use` makes of each batch. Its errors get their file and record."""
        files, settings = self.stored.files, self.stored.settings
        partitions = {key for file in files for key in file.partitions}
        selection = replace(selection, optional=selection.optional | partitions)
        # A schema or a list of keys gets the keys of `key=value` folders only by naming them.
        named = selection.names if selection.schema is None else selection.schema
        limit = None if self.is_rearranged else settings.limit
        with Progress(settings.progress, "read") as progress:
            for file, batches in zip(files, self.format.read(files, selection), strict=True):
                added = {k: v for k, v in file.partitions.items() if named is None or k in named}
                self.splits.append(self.splits[-1])
                with naming_file(file.name), closing(batches):
                    for batch in batches:
                        if limit is not None:
                            batch = _take(batch, slice(limit - self.splits[-1]))
                        with renumbering(lambda row: row + self.splits[-1] - self.splits[-2]):
                            yield from use(_with_constants(batch, added))
                        progress.add(len(batch))
                        self.splits[-1] += len(batch)
                        if self.splits[-1] == limit:
                            return

    def numbers(self) -> Array:
        """The numbers of the records to write, in order. Call it after `read`."""
        numbers = np.arange(self.splits[-1])
        if self.slice:
            ranges = record_ranges(self.slice, len(numbers))
            numbers = np.concatenate([numbers[each.start : each.stop] for each in ranges])
        return numbers[tasks.numbers_to_write(len(numbers), self.stored.settings)]


def _encode_table(source: _Source, spec: OutputSpec, workers: Workers, path: str) -> Converted:
    """Write the source as one TFRecord file, which is the target or else a step towards it."""
    schema, names = source.stored.schema, source.stored.names
    encoder = TableEncoder(schema)

    def encode(batch: ColumnBatch) -> Iterable[Frames]:
        if spec.format == IMAGES:  # It leaves floats out, so it is not refused for their sake.
            batch = _narrowed(batch, batch.columns.keys() - set(schema or ()))
        return encoder.frames(batch) if len(batch) else ()

    names = [*names, spec.label] if names and spec.label else names
    is_target = spec.format == TFRECORD and not (source.is_rearranged or spec.is_sharded)
    with closing(source.read(ColumnSelection(names, schema), encode)) as frames:
        TFRECORD.write(path, frames, spec if is_target else OutputSpec(TFRECORD))
    if is_target:
        return Converted([path], source.splits[-1], spec)
    # The reader of TFRecord then chooses among the records, and they are cut into shards.
    settings = replace(source.stored.settings, compression="", split=source.slice)
    for file in (files := settings.files(path)):
        file.name = source.stored.files[0].name  # Errors should name the user's file.
    encoded = StoredSource(files, settings, schema if spec.format == IMAGES else None)
    return convert_records(encoded, spec, workers)


@dataclass
class _Spool:
    """Files that hold one batch each, and the numbers of the records that they start at."""

    prefix: str
    splits: list[int] = field(default_factory=lambda: [0])
    size: int = 0

    def append(self, batch: ColumnBatch) -> None:
        if len(batch):
            tasks.write_spool([batch], path := f"{self.prefix}-{self.splits[-1]}")
            self.splits.append(self.splits[-1] + len(batch))
            self.size += os.path.getsize(path)

    def read(self, numbers: range) -> Iterator[ColumnBatch]:
        first = bisect_right(self.splits, numbers.start) - 1
        for start in takewhile(lambda start: start < numbers.stop, self.splits[first:-1]):
            (batch,) = tasks.read_spool(f"{self.prefix}-{start}", removes=False)
            yield _take(batch, slice(max(0, numbers.start - start), numbers.stop - start))

    def rearranged(self, numbers: Array, complete: Callable[[ColumnBatch], ColumnBatch]) -> _Spool:
        """Move these records to a new spool: divide them into piles, and then sort each pile."""
        pile_records = max(1, _GATHERED_BYTES * self.splits[-1] // max(1, self.size))
        places = numbers.argsort(kind="stable")
        by_batch = np.split(places, numbers[places].searchsorted(self.splits[1:-1]))
        for first, own in zip(self.splits[:-1], map(np.sort, by_batch), strict=False):
            batch = complete(*tasks.read_spool(f"{self.prefix}-{first}"))
            starts = np.flatnonzero(np.diff(own // pile_records, prepend=-1))
            for some in np.split(own, starts)[1:]:
                dealt = some, _take(batch, numbers[some] - first)
                tasks.write_spool([dealt], f"{self.prefix}-pile-{some[0] // pile_records}")
        ordered = _Spool(f"{self.prefix}-ordered")
        for pile in range(math.ceil(len(numbers) / pile_records)):
            held, batches = zip(*tasks.read_spool(f"{self.prefix}-pile-{pile}"), strict=True)
            joined, order = _concatenate(batches), np.concatenate(held).argsort()
            for some in np.array_split(order, 1 + _BATCHES_GATHERED * len(order) // pile_records):
                ordered.append(_take(joined, some))
        return ordered


@dataclass
class _ColumnType:
    """What `Statistics` do not tell of a column, since a record has no dtypes and no shapes.

    Attributes:
        dtype: Of the values. Until the key `has_values`, it and the `depth` may be replaced.
        shapes: Of a record's array in each batch, or () where the batch has lists.
        null_steps: For each batch that has empty steps, whether those have no kind.
        value_key: The key in the records, if the source's metadata says that it is not the name.
    """

    dtype: np.dtype[Any] = field(default_factory=partial(np.dtype, object))
    depth: int = 0
    has_values: bool = False
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    null_steps: set[bool] = field(default_factory=set)
    value_key: str | None = None

    def __str__(self) -> str:
        name = "text" if self.dtype.hasobject else str(self.dtype)
        return name + " in nested lists" * (self.depth - 1)

    def widen(self, name: str, rows: Ragged, batch: ColumnBatch) -> None:
        """Make it fit the `rows` of one more batch."""
        self.value_key = self.value_key or getattr(batch.metadata.feature(name), "value_key", None)
        if len(batch):
            self.shapes.add(getattr(batch.columns[name], "shape", ())[1:])
        if isinstance(rows.values, Ragged) and not rows.values.lengths.all():
            self.null_steps.add(batch.metadata.column(name).has_null_steps)
        new = _ColumnType(rows.dtype, _depth(rows), len(_leaves(rows)) > 0)
        if self.has_values and new.has_values:
            dtype = np.result_type(self.dtype, new.dtype)
            kinds = {each.kind.translate(_INTEGERS) for each in (dtype, self.dtype, new.dtype)}
            if len(kinds) > 1 or new.depth != self.depth:
                problem = f"holds {new} after {self}, and a column has one type."
                advice = "Give it a feature in a schema, or convert these files one by one."
                raise error_about(name, f"{problem} {advice}")
            self.dtype = dtype
        elif not self.has_values and (new.has_values or new.depth > self.depth):
            self.dtype, self.depth, self.has_values = new.dtype, new.depth, new.has_values

    def feature(self, inferred: Any, may_be_array: bool) -> Feature:
        """The feature that was inferred as for records, with this dtype and shape."""
        dtype = "string" if self.dtype.hasobject else self.dtype
        if self.value_key:
            return RaggedFeature(dtype, value_key=self.value_key)
        if isinstance(inferred, FixedLenFeature) and may_be_array:
            shape = min(self.shapes) if len(self.shapes) == 1 else ()
            return FixedLenFeature(shape or inferred.shape, dtype)
        return inferred if isinstance(inferred, ImageFeature) else RaggedFeature(dtype)

    def cast(self, rows: Ragged) -> Ragged:
        values: Any = _leaves(rows).astype(self.dtype, copy=False)
        for _ in range(_depth(rows), self.depth):  # They have no values.
            values = unchecked_ragged(values, np.zeros(1, np.int64))
        return _with_leaves(rows, values)


class _Table:
    """Reads a source into a spool, and then gives its records as the target's batches."""

    def __init__(self, source: _Source, spec: OutputSpec, path: str) -> None:
        self._files, self._splits, self._spec = source.stored.files, source.splits, spec
        self._declared, self.spool = source.stored.schema, _Spool(path)
        self._featured = tables.declared_metadata(self._declared or Schema())
        self._statistics, self._types = Statistics(), defaultdict[str, _ColumnType](_ColumnType)
        self._features: dict[str, Feature | None] = {}
        encoder = TableEncoder(None if self._declared is None else _lossless(self._declared))
        to_spool = partial(self._to_spool, encoder)
        with closing(source.read(_selection(source.stored), to_spool)) as batches:
            for batch in batches:
                self.spool.append(batch)
        plain = self._inferred()
        self._images = [k for k in plain.schema if isinstance(plain.feature(k), ImageFeature)]
        spec.require_images(bool(self._images) or not source.splits[-1])
        text = (name for (name, _), values in self._statistics.values.items() if values.holds_text)
        self.metadata = plain | self._featured
        self.metadata.text = frozenset(text if Detail.TEXT in spec.detail else ())
        decoded = plain.only(self._images) | self._featured
        self.decoder = tables.TableDecoder(decoded) if len(decoded.schema) else None
        if self.decoder:  # The same images must tell every task whether a key holds masks.
            with open(path, "xb") as file:
                for batch in map(self._completed, self.spool.read(range(16))):
                    file.writelines(map(frame, self._to_decode(batch)))
            offer_first_images(self.decoder, [LocalFile(path, os.path.getsize(path))], Framing())
        if source.is_rearranged:
            self.spool = self.spool.rearranged(source.numbers(), self._completed)

    def _doubles(self) -> set[tuple[str, str]]:
        """The features of dtype float64, paired with each column that may hold their values."""
        return {
            (column.name, key)
            for column in columns_of(self._featured.schema)
            for key in (column.name, column.requests()[0].key)
            if not isinstance(column.feature, BlobFeature)
            and getattr(column.feature, "dtype", None) == np.float64
        }

    def _to_spool(self, encoder: TableEncoder, batch: ColumnBatch) -> Iterator[ColumnBatch]:
        """Note a batch's columns, and give them as they are spooled."""
        featured = self._featured_keys(batch) if self._declared is None else set(batch.columns)
        doubles = featured & {key for _, key in self._doubles()}
        spooled, found = ColumnBatch(len(batch), {}), Statistics(len(batch))
        for name in batch.columns:
            if name in featured and name not in doubles:
                continue
            rows, presence = _to_rows(batch, name)
            spooled.columns[name], spooled.presence[name] = rows, presence
            self._types[name].widen(name, rows, batch)
            if name not in featured:
                found.keys[name, False] = stats = _key_stats(rows, presence)
                found.payload_bytes += 8 * stats.records
                self._measure(name, rows)
        # A file's metadata has the blanks of its decoded images, but not those of other files.
        for name in featured.intersection(self._featured.columns):
            found.keys[name, False] = _key_stats(*_to_rows(batch, name))
        self._statistics.merge(found)
        if Detail.TEXT in self._spec.detail:
            for name in featured.intersection(tables.may_be_text(self._featured)):
                self._measure(name, _to_rows(batch, name)[0])
        stored = _narrowed(batch.only(featured), doubles)
        stored.metadata = replace(batch.metadata, schema=_lossless(self._featured.schema))
        spooled.columns[_PAYLOAD] = _payloads(encoder, stored)
        spooled.columns[_NUMBER] = np.arange(len(batch)) + self._splits[-1]
        yield spooled

    def _featured_keys(self, batch: ColumnBatch) -> set[str]:
        """The keys that need their features from the source's metadata, which are noted."""
        for name in batch.columns:
            feature = batch.metadata.feature(name) if _needs_feature(batch, name) else None
            self._features[name] = _common_feature(name, self._features.get(name, feature), feature)
        featured = {name: own for name in batch.columns if (own := self._features[name])}
        described = batch.metadata.only(featured)
        for group in described.schema.features, described.schema.sequences:
            group.update({name: featured[name] for name in group})
        self._featured |= described
        return set(featured)

    def _measure(self, name: str, rows: Ragged) -> None:
        if self._spec.detail and rows.dtype == object:
            stats = self._statistics.values.setdefault((name, False), ValueStats())
            if Detail.IMAGE_SHAPES in self._spec.detail:
                stats.add_images(_leaves(rows))
            if Detail.TEXT in self._spec.detail:
                stats.add_text(*pack(list(filter(None, _leaves(rows).tolist()))))

    def _inferred(self) -> Metadata:
        """The columns that have no feature, in the source's order. Also settles images' blanks."""
        self._statistics.check_column_size(self._statistics.records)
        inferred = tables.inferred_metadata(self._statistics, images=self._spec.images)
        groups: list[dict[str, Feature]] = [{}, {}]
        for name, _ in self._statistics.keys:
            column = inferred.columns[name]
            if stored := self._featured.columns.get(name):
                self._featured.columns[name] = replace(stored, blanks=column.blanks)
                continue
            own, may_be_array = self._types[name], not self._spec.as_records
            groups[own.depth > 1][name] = own.feature(inferred.schema[name], may_be_array)
            inferred.columns[name] = replace(column, has_null_steps=own.null_steps == {True})
        return Metadata(Schema(*groups), inferred.columns)

    def _completed(self, batch: ColumnBatch) -> ColumnBatch:
        """The spooled batch with every column, in its final type, so that it joins with others."""
        for name, own in self._types.items():
            if name not in batch.columns:
                batch.columns[name], batch.presence[name] = _to_rows(batch, name)
            batch.columns[name] = own.cast(batch.columns[name])
        return batch

    def frame_sizes(self) -> Array:
        """What each record would take as TFRecord, which is how `max_shard_bytes` is measured."""
        sizes = []
        for rows in self.spool.read(range(self.spool.splits[-1])):
            plain = rows.only(self._types.keys() - {key for _, key in self._doubles()})
            others = _payloads(TableEncoder(), _narrowed(plain, plain.columns))
            sizes.append(np.fromiter(map(len, rows.columns[_PAYLOAD] + others), np.int64))
        return np.concatenate(sizes) + FRAMING_BYTES

    def read(self, numbers: range, _: object) -> Generator[Iterable[ColumnBatch]]:
        """The task of one file: the spooled records as batches under the `metadata`."""
        yield (batch for rows in self.spool.read(numbers) for batch in self._finished(rows))

    def _finished(self, rows: ColumnBatch) -> Iterator[ColumnBatch]:
        rows, splits = self._completed(rows), np.array(self._splits)
        if self.decoder is None:
            yield self._joined(rows, ColumnBatch(len(rows), {}))
            return
        files = row_holding(splits, rows.columns[_NUMBER])
        numbers = rows.columns[_NUMBER] - splits[files]
        block = Block(*pack(self._to_decode(rows)), self._files, files, numbers, 0 * numbers)
        to_table = self.decoder.to_table
        for decoded in decoded_blocks([block], self.decoder, Settings(), finish=to_table):
            yield self._joined(_take(rows, slice(len(decoded))), decoded)
            rows = _take(rows, slice(len(decoded), None))

    def _to_decode(self, rows: ColumnBatch) -> list[bytes]:
        """Two payloads end to end are one that has the keys of both."""
        images = _payloads(TableEncoder(), rows.only(self._images))
        return (rows.columns[_PAYLOAD] + images).tolist()

    def _joined(self, rows: ColumnBatch, decoded: ColumnBatch) -> ColumnBatch:
        for name, key in self._doubles():
            if key in rows.columns:
                _restore(name, decoded.columns[name], rows.columns[key])
        batch = ColumnBatch(len(rows), {}, self.metadata)
        for name in self.metadata.schema:
            owner = decoded if name in decoded.columns else rows
            values, feature = owner.columns[name], self.metadata.feature(name)
            if owner is rows and isinstance(feature, FixedLenFeature):
                values = values.values.reshape(len(rows), *feature.shape)
            batch.columns[name] = values
            if name in owner.presence and self.metadata.column(name).blanks:
                batch.presence[name] = owner.presence[name]
        return batch


def _selection(source: StoredSource) -> ColumnSelection:
    if source.schema is None:
        return ColumnSelection(source.names, keeps_doubles=True)
    names = {name + suffix for name in source.schema for suffix in ("", LENGTH_SUFFIX)}
    names |= {each.key for column in columns_of(source.schema) for each in column.requests()}
    return ColumnSelection(sorted(names), source.schema, frozenset(names), keeps_doubles=True)


def _key_stats(rows: Ragged, presence: Array) -> KeyStats:
    lengths = rows.lengths[presence != Presence.ABSENT]
    nulls = int(np.count_nonzero(presence == Presence.NULL))
    stats = KeyStats(len(lengths), nulls, int(np.count_nonzero(lengths == 0)) - nulls)
    if _depth(rows) > 1:  # Counted as uneven lists, which make neither a scalar nor an array.
        return stats._replace(shortest=0, longest=2 * len(_leaves(rows)))
    shortest = int(lengths.min(initial=stats.shortest))
    return stats._replace(shortest=shortest, longest=int(lengths.max(initial=0)))


def _needs_feature(batch: ColumnBatch, name: str) -> bool:
    """Whether the source's metadata says more of a column than its values do."""
    feature = batch.metadata.feature(name)
    if isinstance(feature, FixedLenFeature):  # Nested lists would be taken for steps.
        return len(feature.shape) > 1 and isinstance(batch.columns[name], Ragged)
    return bool(feature.partitions if isinstance(feature, RaggedFeature) else feature)


def _common_feature(name: str, earlier: Feature | None, later: Feature | None) -> Feature | None:
    """The feature that fits the values of both files. Images keep their own sizes and modes."""
    if earlier == later:
        return earlier
    if isinstance(earlier, ImageFeature) and isinstance(later, ImageFeature):
        mode = earlier.mode if earlier.mode == later.mode else None
        common = earlier._replace(mode=mode, size=None, crop=None)
        if common == later._replace(mode=mode, size=None, crop=None):
            return common
    problem = "has another feature in this file's metadata than in an earlier one's."
    raise error_about(name, f"{problem} Give a schema, or convert them one by one.")


def _lossless(schema: Schema) -> Schema:
    """The schema with PNG in place of JPEG, so that a payload gives the same pixels back."""

    def with_png(feature: Any) -> Any:
        if isinstance(feature, ImageFeature):
            return feature._replace(format="png", quality=ImageFeature().quality)
        element = getattr(feature, "element", None)
        return feature._replace(element=with_png(element)) if element else feature

    groups = schema.features, schema.sequences
    return Schema(*({name: with_png(group[name]) for name in group} for group in groups))


def _payloads(encoder: TableEncoder, batch: ColumnBatch) -> Array:
    if not (batch.columns and len(batch)):
        return np.full(len(batch), b"", object)
    pieces = []
    for data, bounds in encoder.frames(batch):
        payloads = Spans(bounds[:-1] + HEADER_BYTES, lengths_of(bounds) - FRAMING_BYTES)
        pieces.append(to_bytes(data, payloads))
    return np.concatenate(pieces)


def _restore(name: str, decoded: Any, exact: Ragged) -> None:
    """Put the doubles in place of their rounded copies. A row that has none keeps its default."""
    rounded, values = _leaves(decoded), _leaves(exact)
    places = slice(None) if isinstance(decoded, Ragged) else exact.lengths > 0
    if rounded[places].size != values.size:
        raise error_about(name, "is padded, so its doubles cannot be kept. Leave out the schema.")
    rounded[places] = values.reshape(rounded[places].shape)


def _take(batch: ColumnBatch, rows: slice | Array) -> ColumnBatch:
    """Some of the records. Of a column with nulls, only the first ones can be taken."""

    def part(column: Any) -> Any:
        if isinstance(column, WithNulls):
            is_present = column.is_present[rows]
            return WithNulls(column.values[: np.count_nonzero(is_present)], is_present)
        return column[rows]

    size = len(range(len(batch))[rows] if isinstance(rows, slice) else rows)
    columns = {name: part(column) for name, column in batch.columns.items()}
    presence = {name: codes[rows] for name, codes in batch.presence.items()}
    return ColumnBatch(size, columns, batch.metadata, presence)


def _concatenate(batches: Sequence[ColumnBatch]) -> ColumnBatch:
    first = batches[0]
    columns = {key: concatenate_values([b.columns[key] for b in batches]) for key in first.columns}
    presence = {key: np.concatenate([b.presence[key] for b in batches]) for key in first.presence}
    return ColumnBatch(sum(map(len, batches)), columns, first.metadata, presence)


def _leaves(column: Any) -> Array:
    return _leaves(column.values) if isinstance(column, Ragged | WithNulls) else column


def _with_leaves(column: Any, values: Array) -> Any:
    if isinstance(column, WithNulls):
        return WithNulls(_with_leaves(column.values, values), column.is_present)
    if isinstance(column, Ragged):
        return unchecked_ragged(_with_leaves(column.values, values), column.row_splits)
    return values


def _narrowed(batch: ColumnBatch, names: Collection[str]) -> ColumnBatch:
    """The batch with these columns' doubles as float32, for an encoding that does not keep them."""
    columns = dict(batch.columns)
    for name in names:
        if (values := _leaves(columns[name])).dtype.kind == "f":
            with np.errstate(all="ignore"):
                columns[name] = _with_leaves(columns[name], values.astype(np.float32))
    return replace(batch, columns=columns)


def _with_constants(batch: ColumnBatch, constants: Mapping[str, bytes]) -> ColumnBatch:
    """The batch with these values in the records that lack their keys."""
    batch = replace(batch, columns=dict(batch.columns), presence=dict(batch.presence))
    for name, value in constants.items():
        rows, presence = _to_rows(batch, name)
        is_absent, own = presence == Presence.ABSENT, rows.values
        if is_absent.all():
            batch.columns[name] = object_array([value] * len(batch))
        elif is_absent.any() and isinstance(own, np.ndarray) and own.dtype == object:
            values = np.insert(own, rows.row_splits[:-1][is_absent], object_array([value]))
            batch.columns[name] = unchecked_ragged(values, splits_of(rows.lengths + is_absent))
        else:
            continue
        batch.presence[name] = presence * ~is_absent
    return batch


def _to_rows(batch: ColumnBatch, name: str) -> tuple[Ragged, Array]:
    """A column as rows, and each record's `Presence`. The batch may lack the column."""
    column, presence = batch.columns.get(name), batch.presence.get(name)
    if column is None:
        column = WithNulls(np.empty(0, object), np.zeros(len(batch), bool))
    with naming(name):
        rows = _flat_rows(column.values if isinstance(column, WithNulls) else column)
    if not batch.metadata.column(name).has_values and not len(_leaves(rows)):
        # JSON does not tell the type of an empty list.
        dtype = array_dtype(getattr(batch.metadata.feature(name), "dtype", None) or rows.dtype)
        rows = _with_leaves(rows, np.empty(0, dtype))
    if isinstance(column, WithNulls):
        is_null = Presence.NULL in batch.metadata.column(name).blanks
        presence = ~column.is_present * np.uint8(Presence.NULL if is_null else Presence.ABSENT)
        rows = unchecked_ragged(rows.values, rows.row_splits[splits_of(column.is_present)])
    return rows, np.zeros(len(batch), np.uint8) if presence is None else presence.astype(np.uint8)


def _flat_rows(values: Any) -> Ragged:
    if isinstance(values, Ragged):
        inner = _flat_rows(values.values)
        if isinstance(values.values, Ragged):
            return unchecked_ragged(inner, values.row_splits.astype(np.int64))
        return unchecked_ragged(inner.values, inner.row_splits[values.row_splits])
    flat = values.reshape(-1)
    if flat.dtype == object and len(flat) and isinstance(flat[0], np.ndarray):
        sizes = np.array([item.size for item in flat])
        flat, splits = np.concatenate(list(flat), axis=None), splits_of(sizes)
    else:
        splits = np.arange(len(values) + 1) * math.prod(values.shape[1:])
    if flat.dtype.kind not in "biuf":  # Text becomes bytes, and dates and the like are refused.
        items = to_flat(flat)[1]
        return unchecked_ragged(object_array(items) if isinstance(items, list) else items, splits)
    dtype = np.dtype(np.float64) if flat.itemsize > 8 else flat.dtype.newbyteorder("=")
    return unchecked_ragged(exact_cast(flat, dtype), splits)


def _depth(rows: Any) -> int:
    return 1 + _depth(rows.values) if isinstance(rows, Ragged) else 0
