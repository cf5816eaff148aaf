"""Block decoders: their base class, the one that applies a schema, and the one for raw payloads.

A *block* is a buffer and the spans of some records' payloads in it. `Decoder.decode` turns one into
`Decoded` columns, which can be sliced and concatenated before they become batches or records.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from typing import Any, Generic, TypeVar

import numpy as np

from ...errors import SchemaError, TFRecordError, quoted
from ...schema import features
from ...schema.dtypes import Array, object_array
from ...schema.ragged import Ragged
from ...schema.schema import Schema
from ..wire.spans import Bytes, Spans, pack, to_bytes
from . import columns
from .columns import LENGTH_SUFFIX, BlobColumn, Column, PaddedColumn, Values, copy_values, ragged
from .protobuf_fallback import decode_with_fallback, parse_as
from .protobuf_fallback import is_message_class as is_message_class
from .single import RecordDecoder
from .table import FeatureTable, KeyRequest, RequestedKeys

_Output = TypeVar("_Output", covariant=True)

# The column class that decodes each feature type. A new feature type needs a line here.
COLUMN_TYPES: dict[type, type[Column[Any]]] = {
    features.FixedLenFeature: columns.FixedLenColumn,
    features.FixedLenSequenceFeature: columns.PaddedColumn,
    features.VarLenFeature: columns.VarLenColumn,
    features.RaggedFeature: columns.RaggedColumn,
    features.SparseFeature: columns.SparseColumn,
    features.BlobFeature: columns.BlobColumn,
}
# A block's columns stay near this size, and its table of keys by records near this many cells.
BLOCK_OUTPUT_BYTES = 16 << 20
_BLOCK_CELLS = 1 << 18
# What a string counts for, which is more than it takes. Python returns the memory of a large
# block's `bytes` to the system, and faulting it in again makes lists of words a tenth slower.
_OBJECT_BYTES = 192


class BlockDecoder(Generic[_Output]):
    """Turns the payloads of a block into anything: columns, statistics, pictures."""

    # The most records that one call of `decode` should be given.
    block_records: int
    # The stored bytes that suit one call, if not the usual amount.
    block_bytes: int | None = None

    def decode(self, buffer: Bytes, payloads: Spans) -> _Output:
        """Decode the payloads. An error's `record` counts from the first of them."""
        raise NotImplementedError

    def expanded_bytes(self, buffer: Bytes, payloads: Spans) -> Array | None:
        """For each record, the decoded size of what only the data can size, such as images.

        It reads headers and decodes nothing. `block_records` covers what a schema declares, and
        if that is all, this gives None.
        """
        return None

    def wants(self, key: str) -> bool:
        """Whether a partition folder's key should be added to the records that this decodes."""
        return False


@dataclass(slots=True)
class Decoded:
    """The columns of some records, in the order of the schema, and any that `origin=True` adds."""

    size: int
    columns: list[Values]
    origin: dict[str, Array] | None = None

    def __len__(self) -> int:
        return self.size

    def records_per_block(self) -> int:
        """How many records like these decode to the target size of a block."""
        size = sum(map(_bytes_of_values, self.columns))
        return max(1, BLOCK_OUTPUT_BYTES * self.size // max(1, size))

    def __getitem__(self, rows: Any) -> Decoded:
        size = len(range(self.size)[rows] if isinstance(rows, slice) else rows)
        origin = self.origin and {key: values[rows] for key, values in self.origin.items()}
        return Decoded(size, [column[rows] for column in self.columns], origin)


def _bytes_of_values(column: Values) -> int:
    if isinstance(column, Ragged):
        return _bytes_of_values(column.values)
    return column.size * _OBJECT_BYTES if column.dtype == object else column.nbytes


def concatenate(parts: Sequence[Decoded]) -> Decoded:
    if len(parts) == 1:
        return parts[0]
    by_column = zip(*(part.columns for part in parts), strict=True)
    joined = Decoded(sum(map(len, parts)), [concatenate_values(values) for values in by_column])
    if origins := [part.origin for part in parts if part.origin]:
        joined.origin = {key: np.concatenate([each[key] for each in origins]) for key in origins[0]}
    return joined


def concatenate_values(parts: Sequence[Any]) -> Values:
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    values = concatenate_values([part.values for part in parts])
    lengths = np.concatenate([part.lengths for part in parts])
    return ragged(values, lengths, parts[0].row_splits.dtype)


def columns_of(schema: Schema) -> list[Column[Any]]:
    """A column for each feature of the schema, and then one for each feature list."""
    return [
        _column_type(feature)(name, feature, has_steps)
        for has_steps, group in ((False, schema.features), (True, schema.sequences))
        for name, feature in group.items()
    ]


def _column_type(feature: features.Feature) -> type[Column[Any]]:
    return next(column for cls, column in COLUMN_TYPES.items() if isinstance(feature, cls))


class Decoder(BlockDecoder[Decoded]):
    """Decodes blocks of payloads under one schema. Holds no state, so threads may share it.

    Args:
        columns: What to decode, usually `columns_of(schema)`.
        is_inferred: The user did not declare the schema, so an empty list may be of any kind.
        is_complete: The schema should cover every key, so any other key is an error.
        is_strict: What TensorFlow reads as empty is an error: another type of message, and a
            feature list that is asked for as a feature, or the reverse.
    """

    def __init__(
        self,
        columns: list[Column[Any]],
        *,
        is_inferred: bool = False,
        is_complete: bool = False,
        is_strict: bool = True,
    ) -> None:
        self.columns, self.is_inferred, self.is_complete = columns, is_inferred, is_complete
        requests = [request for column in columns for request in column.requests()]
        self._requested = RequestedKeys(requests, is_inferred, is_complete)
        if not is_strict:  # TensorFlow has no blobs, so there is no behaviour to match for those.
            self._requested.in_one_map &= {c.name for c in columns if isinstance(c, BlobColumn)}
        wants_lists = is_complete or any(column.has_steps for column in columns)
        self._with_fallback = partial(
            decode_with_fallback, wants_lists=wants_lists, reject_other_messages=is_strict
        )
        by_bytes = BLOCK_OUTPUT_BYTES // (sum(column.declared_bytes() for column in columns) + 1)
        self.block_records = max(1, min(by_bytes, max(256, _BLOCK_CELLS // (len(requests) + 1))))
        self._expanding = [blobs for column in columns if (blobs := column.expanding_blobs())]
        # A column that reads the same key as an earlier one would share its memory.
        first: dict[KeyRequest, Column[Any]] = {}
        self._needs_copy = [first.setdefault(c.requests()[0], c) is not c for c in columns]

    @cached_property
    def _record_decoder(self) -> RecordDecoder:
        return RecordDecoder(self.columns, self._requested)

    def __getstate__(self) -> dict[str, Any]:
        # The record decoder holds closures, which do not pickle. It is made again when needed.
        return {name: value for name, value in vars(self).items() if name != "_record_decoder"}

    def decode(self, buffer: Bytes, payloads: Spans) -> Decoded:
        return self._with_fallback(self._decode_canonical, buffer, payloads)

    def decode_record(self, data: bytes, start: int, end: int) -> Any:
        """The record in the payload `data[start:end]`, by the short path for a single one.

        Returns None if the record is unusual or has an error. Give it to `decode` then.
        """
        return self._record_decoder.decode(data, start, end) if self.columns else None

    def expanded_bytes(self, buffer: Bytes, payloads: Spans) -> Array | None:
        def measure(buffer: Bytes, payloads: Spans) -> Array:
            table = self.table(buffer, payloads)
            return np.sum([column.decoded_bytes(table) for column in self._expanding], axis=0)

        return self._with_fallback(measure, buffer, payloads) if self._expanding else None

    def table(self, buffer: Bytes, payloads: Spans) -> FeatureTable:
        """Scan canonical payloads for the keys that the columns read."""
        return FeatureTable(self._requested, buffer, payloads)

    @property
    def schema(self) -> Schema | None:
        """The schema that the columns were made from."""
        return Schema(
            {column.name: column.feature for column in self.columns if not column.has_steps},
            {column.name: column.feature for column in self.columns if column.has_steps},
        )

    def wants(self, key: str) -> bool:
        return key in self._requested.rows[False]

    def only(self, names: Collection[str]) -> Decoder:
        """A decoder of some of these columns."""
        kept = [column for column in self.columns if column.name in names]
        subset = Decoder(kept, is_inferred=self.is_inferred)
        subset._requested.in_one_map &= self._requested.in_one_map
        return subset

    def is_like(self, other: Decoder) -> bool:
        """Whether the two give the same results and the same errors for all records."""
        return (
            type(self) is type(other)
            and self.columns == other.columns
            and (self.is_inferred, self.is_complete) == (other.is_inferred, other.is_complete)
        )

    def empty(self) -> Decoded:
        """Columns of the right types with no records."""
        return self.decode(*pack([]))

    def _decode_canonical(self, buffer: Bytes, payloads: Spans) -> Decoded:
        table = self.table(buffer, payloads)
        values = []
        for column, needs_copy in zip(self.columns, self._needs_copy, strict=True):
            values.append(copy_values(column.decode(table)) if needs_copy else column.decode(table))
        return Decoded(len(payloads), values)

    def to_batch(self, decoded: Decoded) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for column, values in zip(self.columns, decoded.columns, strict=True):
            batch |= column.to_batch(values)
        return batch

    def to_records(self, decoded: Decoded) -> Iterator[dict[str, Any]]:
        if not self.columns:
            return ({} for _ in range(len(decoded)))
        names = [column.name for column in self.columns]
        pairs = zip(self.columns, decoded.columns, strict=True)
        rows = zip(*(column.to_records(values) for column, values in pairs), strict=True)
        return map(dict, map(zip, repeat(names), rows))

    def require_distinct_names(self) -> None:
        """Refuse a schema whose columns would overwrite each other in one flat dict."""
        names = [column.name for column in self.columns]
        names += [c.name + LENGTH_SUFFIX for c in self.columns if isinstance(c, PaddedColumn)]
        for name, count in Counter(names).items():
            if count > 1:
                raise SchemaError(
                    f"two columns would be named {quoted(name)}. Read one of them under another "
                    "name, with RaggedFeature(dtype, value_key=...).",
                    key=name,
                )


class PayloadDecoder(Decoder):
    """Leaves each payload as `bytes`, or parses it with the user's own protobuf class."""

    # A call has little fixed cost, so blocks can be small enough to stay in the CPU's cache.
    block_bytes = 2 << 20

    def __init__(self, message_class: Any = None) -> None:
        super().__init__([])
        self.message_class = message_class

    @property
    def schema(self) -> None:
        """Payloads have no keys."""

    def decode(self, buffer: Bytes, payloads: Spans) -> Decoded:
        records = to_bytes(buffer, payloads)
        if self.message_class:
            records = object_array(parse_as(self.message_class, records))
        return Decoded(len(payloads), [records])

    def decode_record(self, data: bytes, start: int, end: int) -> Any:
        if not self.message_class:
            return data[start:end]
        try:
            return parse_as(self.message_class, [data[start:end]])[0]
        except TFRecordError:
            return None

    def is_like(self, other: Decoder) -> bool:
        return isinstance(other, PayloadDecoder) and other.message_class is self.message_class

    def to_batch(self, decoded: Decoded) -> Any:
        return decoded.columns[0]

    def to_records(self, decoded: Decoded) -> Iterator[Any]:
        return iter(decoded.columns[0])
