"""From any other format than TFRecord to any format.

For TFRecord, the source's columns are encoded as they are read. For another table they keep their
own dtypes, so doubles stay doubles. A table's columns must fit all its records before the first is
written, so the batches wait in scratch files, the *spool*, until the last has been seen.

A feature says how TFRecord stores a value. The keys that have one, from the user's schema or from
the source's metadata, are therefore spooled as a payload, which is decoded on the way out.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..codec.decode.columns import LENGTH_SUFFIX
from ..codec.decode.decoder import columns_of
from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES, frame
from ..codec.wire.spans import Spans, pack, to_bytes
from ..errors import SchemaError, TFRecordError, quoted
from ..inference.schemas import Names, offer_first_images
from ..order.shuffling import Purpose, generator, permutation
from ..progress import Progress
from ..reading.options import Settings
from ..records.blocks import Block
from ..records.decoding import decode_events
from ..records.frame_reader import Framing
from ..records.splits import record_ranges
from ..schema.dtypes import Array
from ..schema.features import BlobFeature, FixedLenFeature, ImageFeature, RaggedFeature
from ..schema.ragged import Ragged, lengths_of, row_holding
from ..schema.schema import Schema
from ..storage.files import File, LocalFile
from ..tables import ColumnBatch, Metadata, TableDecoder, declared_metadata, may_be_text
from ..tables.sources import StoredSource
from .columns import ColumnFitter, concatenate, leaves, narrowed, take, with_constants
from .detect import is_record_slice
from .formats import IMAGES, TFRECORD, ColumnSelection, Format, OutputSpec, naming_file
from .formats.tfrecord import Frames, TableEncoder
from .from_records import convert_records
from .tasks import (
    Converted,
    TaskResult,
    Workers,
    consume_spool,
    read_spool,
    shard_bounds,
    task_bounds,
    write_spool,
)

# Further columns of the spool: each record's payload, and its number among all the sources'.
_PAYLOAD, _NUMBER = "\0payload", "\0number"
# Records are put in another order in memory, this many bytes of the spool at a time.
_GATHERED_BYTES, _BATCHES_GATHERED = 64 << 20, 16


@dataclass
class TableSource:
    """Local files or folders of one format. Once they are read, `splits` divides their records."""

    format: Format
    files: Sequence[File]
    schema: Schema | None
    names: Names
    settings: Settings
    splits: list[int] = field(default_factory=lambda: [0])

    @property
    def is_rearranged(self) -> bool:
        """Whether the records to write are other than the first ones in order."""
        is_reordered = self.settings.shuffle or self.settings.shard or self.settings.epochs != 1
        return bool(is_reordered) or is_record_slice(self.settings.split)

    def read(
        self, selection: ColumnSelection, use: Callable[[ColumnBatch], Iterable[Any]]
    ) -> Generator[Any]:
        """What `use` makes of each batch. Its errors get their file and record."""
        partitions = {key for file in self.files for key in file.partitions}
        selection = replace(selection, optional=selection.optional | partitions)
        # A schema or a list of keys gets the keys of `key=value` folders only by naming them.
        named = selection.names if selection.schema is None else selection.schema
        limit = None if self.is_rearranged else self.settings.limit
        each_source = zip(self.files, self.format.read(self.files, selection), strict=True)
        with Progress(self.settings.progress, "read") as progress:
            for file, batches in each_source:
                added = {k: v for k, v in file.partitions.items() if named is None or k in named}
                self.splits.append(first := self.splits[-1])
                with naming_file(file.name), closing(batches):
                    for batch in batches:
                        if limit is not None:
                            batch = take(batch, slice(limit - self.splits[-1]))
                        try:
                            yield from use(with_constants(batch, added))
                        except TFRecordError as error:
                            if error.record is not None:
                                error.record += self.splits[-1] - first
                            raise
                        progress.add(len(batch))
                        self.splits[-1] += len(batch)
                        if self.splits[-1] == limit:
                            return

    def numbers(self) -> Array:
        """The numbers of the records to write, in order. Call it after `read`."""
        settings, numbers = self.settings, np.arange(self.splits[-1])
        if settings.split and is_record_slice(settings.split):
            ranges = record_ranges(settings.split, len(numbers))
            numbers = np.concatenate([numbers[each.start : each.stop] for each in ranges])
        epochs, (first, step) = [numbers[:0]], settings.shard or (0, 1)
        for epoch in range(settings.epochs or 0):
            order = numbers
            if (seed := settings.shuffle_seed) is not None:
                order = numbers[permutation(len(numbers), generator(seed, Purpose.RECORDS, epoch))]
            epochs.append(order[: settings.limit][first::step])
        return np.concatenate(epochs)


def convert_table(source: TableSource, spec: OutputSpec, workers: Workers) -> Converted:
    """Write the target's files in the scratch folder."""
    if source.settings.origin:
        raise ValueError(f"origin=True is for TFRecord sources, and this is {source.format.name}")
    if spec.format in (TFRECORD, IMAGES):
        return _encode_table(source, spec, workers)
    table = _Table(source, spec, os.path.join(workers.scratch.path, "spool"))
    if source.is_rearranged:
        table.rearrange(source.numbers())
    spec, records = replace(spec, metadata=table.metadata), table.spool.splits[-1]
    if spec.is_sharded:
        bounds = shard_bounds(spec, records, table.frame_sizes)
    else:  # Only decoding is worth dividing, as the caller has to write all the rest itself.
        is_divided = workers.is_parallel and (table.decoder or spec.can_concatenate)
        bounds = task_bounds(records, table.spool.size if is_divided else 0)
    ranges = [range(start, end) for start, end in pairwise(bounds)]
    workers = workers if len(ranges) > 1 else workers.alone()
    with workers.sharing(table):
        return workers.write(_read_file, ranges, spec, joins=not spec.is_sharded)


def _encode_table(source: TableSource, spec: OutputSpec, workers: Workers) -> Converted:
    """Write the source as one TFRecord file, which is the target or else a step towards it."""
    encoder, path = TableEncoder(source.schema), os.path.join(workers.scratch.path, "encoded")

    def encode(batch: ColumnBatch) -> Iterable[Frames]:
        if spec.format == IMAGES:  # It leaves floats out, so it is not refused for their sake.
            batch = narrowed(batch, batch.columns.keys() - set(source.schema or ()))
        return encoder.frames(batch) if len(batch) else ()

    names = [*source.names, spec.label] if source.names and spec.label else source.names
    is_target = spec.format == TFRECORD and not (source.is_rearranged or spec.is_sharded)
    with closing(source.read(ColumnSelection(names, source.schema), encode)) as frames:
        TFRECORD.write(path, frames, spec if is_target else OutputSpec(TFRECORD))
    if is_target:
        return Converted([path], source.splits[-1], spec)
    # The reader of TFRecord then chooses among the records, and they are cut into shards.
    split = source.settings.split if is_record_slice(source.settings.split) else None
    settings = replace(source.settings, compression="", split=split)
    for file in (files := settings.files(path)):
        file.name = source.files[0].name  # Errors should name the user's file.
    stored = StoredSource(files, source.schema if spec.format == IMAGES else None)
    return convert_records(stored, spec, settings, workers)


def _read_file(table: _Table, numbers: range, result: TaskResult) -> Generator[Iterable[Any]]:
    yield (batch for rows in table.spool.read(numbers) for batch in table.finished(rows))


@dataclass
class _Spool:
    """Files that hold one batch each, and the numbers of the records that they start at."""

    prefix: str
    splits: list[int] = field(default_factory=lambda: [0])
    size: int = 0

    def append(self, batch: ColumnBatch) -> None:
        if len(batch):
            write_spool([batch], path := f"{self.prefix}-{self.splits[-1]}")
            self.splits.append(self.splits[-1] + len(batch))
            self.size += os.path.getsize(path)

    def read(self, numbers: range) -> Iterator[ColumnBatch]:
        first = int(row_holding(np.array(self.splits), numbers.start))
        for start in self.splits[first:-1]:
            if start >= numbers.stop:
                break
            (batch,) = read_spool(f"{self.prefix}-{start}")
            yield take(batch, slice(max(0, numbers.start - start), numbers.stop - start))


class _Table:
    """Reads a source into a spool, and then gives its records as the target's batches."""

    def __init__(self, source: TableSource, spec: OutputSpec, path: str) -> None:
        self._source, self._declared, self.spool = source, source.schema, _Spool(path)
        # One for the keys with no feature, and one to see whether the others hold text.
        self._fitter, self._text = ColumnFitter(spec.detail), ColumnFitter(spec.detail)
        self._featured = Metadata() if self._declared is None else declared_metadata(self._declared)
        encoder = TableEncoder(self._declared)
        with closing(source.read(self._selection(), lambda b: [self._split(b, encoder)])) as rows:
            for batch in rows:
                self.spool.append(batch)
        fitted = self._fitter.metadata(spec.images, is_dense=not spec.as_records)
        self._images = [k for k in fitted.schema if isinstance(fitted.feature(k), ImageFeature)]
        spec.require_images(bool(self._images) or not source.splits[-1])
        plain = fitted.only(set(fitted.schema) - set(self._doubles().values()))
        if both := set(plain.schema) & set(self._featured.schema):
            problem = "has a feature in the metadata of only some files. Convert them one by one."
            raise SchemaError(f"{quoted(min(both))} {problem}", key=min(both))
        text = self._text.metadata(None, False).text
        self.metadata = plain | replace(self._featured, text=text)
        decoded = fitted.only(self._images) | self._featured
        self.decoder = TableDecoder(decoded) if len(decoded.schema) else None
        if self.decoder:  # The same images must tell every task whether a key holds masks.
            with open(path, "xb") as file:
                for batch in map(self._fitter.completed, self.spool.read(range(16))):
                    file.writelines(map(frame, self._to_decode(batch)))
            offer_first_images(self.decoder, [LocalFile(path, os.path.getsize(path))], Framing())

    def _selection(self) -> ColumnSelection:
        if self._declared is None:
            return ColumnSelection(self._source.names, keeps_doubles=True)
        names = {name + suffix for name in self._declared for suffix in ("", LENGTH_SUFFIX)}
        names |= {each.key for column in columns_of(self._declared) for each in column.requests()}
        return ColumnSelection(sorted(names), self._declared, frozenset(names), keeps_doubles=True)

    def _doubles(self) -> dict[str, str]:
        """The features of dtype float64, each with the column that keeps what a payload cannot."""
        return {
            column.name: getattr(column.feature, "value_key", None) or column.name
            for column in columns_of(self._featured.schema)
            if not isinstance(column.feature, BlobFeature)
            and getattr(column.feature, "dtype", None) == np.float64
        }

    def _split(self, batch: ColumnBatch, encoder: TableEncoder) -> ColumnBatch:
        """Note a batch's columns, and give them as they are spooled."""
        featured = set(batch.columns)
        if self._declared is None:
            featured = {name for name in featured if _needs_feature(batch, name)}
            if new := featured - set(self._featured.schema):
                self._featured |= batch.metadata.only(new)
        doubles = featured & set(self._doubles().values())
        rows = self._fitter.add(batch.only(doubles | (batch.columns.keys() - featured)))
        self._text.add(batch.only(may_be_text(self._featured)))
        rows.columns[_PAYLOAD] = _payloads(encoder, narrowed(batch.only(featured), doubles))
        rows.columns[_NUMBER] = np.arange(len(batch)) + self._source.splits[-1]
        return rows

    def rearrange(self, numbers: Array) -> None:
        """Spool these records in this order: deal them out to piles, and then sort each pile."""
        old, self.spool = self.spool, _Spool(f"{self.spool.prefix}-ordered")
        pile_records = max(1, _GATHERED_BYTES * old.splits[-1] // max(1, old.size))
        places = numbers.argsort(kind="stable")
        bounds = numbers[places].searchsorted(old.splits)
        for first, (start, end) in zip(old.splits, pairwise(bounds), strict=False):
            if start < end:
                batch = self._fitter.completed(*read_spool(f"{old.prefix}-{first}"))
                own = np.sort(places[start:end])
                for some in np.split(own, np.flatnonzero(np.diff(own // pile_records)) + 1):
                    pile = f"{old.prefix}-pile-{some[0] // pile_records}"
                    write_spool([(some, take(batch, numbers[some] - first))], pile)
            os.remove(f"{old.prefix}-{first}")
        for number in range(-(-len(numbers) // pile_records)):
            dealt, batches = zip(*consume_spool(f"{old.prefix}-pile-{number}"), strict=True)
            joined, order = concatenate(batches), np.concatenate(dealt).argsort()
            for some in np.array_split(order, 1 + _BATCHES_GATHERED * len(order) // pile_records):
                self.spool.append(take(joined, some))

    def frame_sizes(self) -> Array:
        """What each record would take as TFRecord, which is how `max_shard_bytes` is measured."""
        sizes = []
        for rows in self.spool.read(range(self.spool.splits[-1])):
            plain = rows.only(rows.columns.keys() - {_PAYLOAD, _NUMBER})
            others = _payloads(TableEncoder(), narrowed(plain, plain.columns))
            payloads = rows.columns[_PAYLOAD] + others
            sizes.append(np.fromiter(map(len, payloads), np.int64) + FRAMING_BYTES)
        return np.concatenate(sizes)

    def finished(self, rows: ColumnBatch) -> Iterator[ColumnBatch]:
        """Spooled rows as batches under the `metadata`."""
        rows, start = self._fitter.completed(rows), 0
        if self.decoder is None:
            yield self._joined(rows, ColumnBatch(len(rows), {}))
            return
        splits = np.array(self._source.splits)
        files = row_holding(splits, rows.columns[_NUMBER])
        numbers = rows.columns[_NUMBER] - splits[files]
        block = Block(*pack(self._to_decode(rows)), self._source.files, files, numbers, 0 * numbers)
        for result in decode_events([block], self.decoder, Framing(), finish=self.decoder.to_table):
            assert isinstance(result, tuple)
            start += len(decoded := result[1])
            yield self._joined(take(rows, slice(start - len(decoded), start)), decoded)

    def _to_decode(self, rows: ColumnBatch) -> list[bytes]:
        """Two payloads end to end are one that has the keys of both."""
        images = _payloads(TableEncoder(), rows.only(self._images))
        return (rows.columns[_PAYLOAD] + images).tolist()

    def _joined(self, rows: ColumnBatch, decoded: ColumnBatch) -> ColumnBatch:
        for name, key in self._doubles().items():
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


def _needs_feature(batch: ColumnBatch, name: str) -> bool:
    """Whether the source's metadata says more of a column than its values do."""
    feature, column = batch.metadata.feature(name), batch.metadata.column(name)
    if isinstance(feature, FixedLenFeature):  # Nested lists would be taken for steps.
        return len(feature.shape) > 1 and isinstance(batch.columns[name], Ragged)
    if isinstance(feature, RaggedFeature) and column.has_values and not column.has_null_steps:
        return bool(feature.partitions) or feature.value_key is not None
    return feature is not None


def _payloads(encoder: TableEncoder, batch: ColumnBatch) -> Array:
    if not (batch.columns and len(batch)):
        return np.full(len(batch), b"", object)
    return np.concatenate([
        to_bytes(data, Spans(bounds[:-1] + HEADER_BYTES, lengths_of(bounds) - FRAMING_BYTES))
        for data, bounds in encoder.frames(batch)
    ])  # fmt: skip


def _restore(name: str, decoded: Any, exact: Ragged) -> None:
    """Put the doubles in place of their rounded copies. A row that has none keeps its default."""
    rounded, values = leaves(decoded), leaves(exact)
    places = slice(None) if isinstance(decoded, Ragged) else exact.lengths > 0
    if rounded[places].size != values.size:
        problem = "is padded, so its doubles cannot be kept. Leave out the schema."
        raise SchemaError(f"{quoted(name)} {problem}", key=name)
    rounded[places] = values.reshape(rounded[places].shape)
