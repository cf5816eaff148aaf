"""Decoding with no schema: every entry of every record, with the kind that it was written in.

The cost is proportional to the number of entries. There is no table of keys by records, which
would be huge for a file whose records each have different keys.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress, islice, repeat
from typing import Any

import numpy as np

from ...errors import SchemaError, quoted
from ...schema.dtypes import KIND_NAMES, Array, Kind, object_array
from ...schema.ragged import StepList, row_ids, splits_of
from ..wire.fields import Entries, raise_if_noncanonical, scan, split_items
from ..wire.spans import Bytes, Offsets, Spans, each_bytes, to_bytes
from .decoder import BlockDecoder, Decoded
from .lists import decode_lists, read_kinds
from .protobuf_fallback import decode_with_fallback

STEPS_SUFFIX = ":steps"


@dataclass(slots=True)
class MixedLists:
    """Lists of mixed kinds. `values[kind]` holds those of one kind end to end."""

    kinds: Bytes
    counts: Offsets
    values: dict[Kind, Any]

    def each(self, buffer: Bytes) -> Iterator[Any]:
        """Each list as an array of its own, a list of bytes, or `[]` if it has no kind.

        They are made lazily, so each can reuse freed memory that is still in the CPU cache.
        """
        # `iter(list, None)` yields a new empty list forever, for the Features with no kind.
        by_kind: list[Iterator[Any]] = [iter(list, None)] * len(Kind)
        for kind, values in self.values.items():
            counts = self.counts[self.kinds == kind]
            if kind == Kind.BYTES:
                by_kind[kind] = map(
                    list, map(islice, repeat(each_bytes(buffer, values)), counts.tolist())
                )
            else:
                splits = splits_of(counts).tolist()
                by_kind[kind] = map(
                    np.ndarray.copy, map(values.__getitem__, map(slice, splits, splits[1:]))
                )
        return map(next, map(by_kind.__getitem__, self.kinds.tolist()))


@dataclass(slots=True)
class DecodedMap:
    """The entries of one map: `keys[key_ids[i]]` in record `records[i]`, in file order.

    `lists` has one row per entry, or for feature lists `step_counts[i]` rows per entry.
    """

    keys: list[str]
    key_ids: Offsets
    records: Offsets
    lists: MixedLists
    step_counts: Offsets | None


@dataclass(slots=True)
class SchemalessBlock:
    """The decoded features and feature lists of `size` records."""

    buffer: Bytes
    size: int
    context: DecodedMap
    feature_lists: DecodedMap
    origin: dict[str, Array] | None = None

    def __len__(self) -> int:
        return self.size


class SchemalessDecoder(BlockDecoder[SchemalessBlock]):
    """Decodes all keys, or only `names`."""

    block_records = 2048

    def __init__(self, names: Collection[str] | None = None, wants_lists: bool = True) -> None:
        self._names = None if names is None else frozenset(names)
        self._wants_lists = wants_lists

    def decode(self, buffer: Bytes, payloads: Spans) -> SchemalessBlock:
        return decode_with_fallback(
            self._decode_canonical,
            buffer,
            payloads,
            wants_lists=self._wants_lists,
            reject_other_messages=True,
        )

    def _decode_canonical(self, buffer: Bytes, payloads: Spans) -> SchemalessBlock:
        context, feature_lists = scan(buffer, payloads)
        if not self._wants_lists:
            feature_lists = Entries(payloads[:0], payloads[:0], np.zeros(len(payloads), np.int64))
        return SchemalessBlock(
            buffer,
            len(payloads),
            self._read_map(buffer, context, has_steps=False),
            self._read_map(buffer, feature_lists, has_steps=True),
        )

    def _read_map(self, buffer: Bytes, entries: Entries, has_steps: bool) -> DecodedMap:
        keys, key_ids = _number_keys(buffer, entries.keys)
        records, features = row_ids(entries.counts), entries.values
        if self._names is not None:
            suffix = STEPS_SUFFIX if has_steps else ""
            names = self._names
            is_wanted = np.array([key in names or key + suffix in names for key in keys], bool)
            kept = is_wanted[key_ids].nonzero()[0]
            keys, key_ids = list(compress(keys, is_wanted)), (is_wanted.cumsum() - 1)[key_ids[kept]]
            records, features = records[kept], features[kept]
        step_counts = None
        if has_steps:
            features, step_counts = split_items(buffer, features) if keys else (features, records)
        return DecodedMap(keys, key_ids, records, _read_lists(buffer, features), step_counts)

    def wants(self, key: str) -> bool:
        return self._names is None or key in self._names

    def to_records(self, block: SchemalessBlock | Decoded) -> Iterator[dict[str, Any]]:
        if isinstance(block, Decoded):  # From the path for large records.
            return iter(block.columns[0])
        context = _to_dicts(block, block.context)
        if not block.feature_lists.keys:
            return context
        return map(self._merge, context, _to_dicts(block, block.feature_lists))

    def _merge(self, context: dict[str, Any], feature_lists: dict[str, Any]) -> dict[str, Any]:
        if not self._names and context.keys().isdisjoint(feature_lists):
            return context | feature_lists
        return context | {
            steps_name(key, context, feature_lists, self._names or ()): steps
            for key, steps in feature_lists.items()
        }


def _number_keys(buffer: Bytes, keys: Spans) -> tuple[list[str], Offsets]:
    """The distinct keys, and which of them each entry has."""
    encoded = to_bytes(buffer, keys).tolist()
    numbers = {key: number for number, key in enumerate(dict.fromkeys(encoded))}
    key_ids = np.fromiter(map(numbers.__getitem__, encoded), np.int64, len(encoded))
    try:
        return list(map(bytes.decode, numbers)), key_ids
    except UnicodeDecodeError as error:
        raise_if_noncanonical(key_ids == numbers[error.object], keys)
        raise


def _read_lists(buffer: Bytes, features: Spans) -> MixedLists:
    counts, values = np.zeros(len(features), np.int64), {}
    if not len(features):
        return MixedLists(np.empty(0, np.uint8), counts, {})
    kinds, bodies = read_kinds(buffer, features)
    for kind in KIND_NAMES:
        if len(rows := (kinds == kind).nonzero()[0]):
            values[kind], counts[rows] = decode_lists(buffer, kind, bodies[rows])
    return MixedLists(kinds, counts, values)


def _to_dicts(block: SchemalessBlock, entries: DecodedMap) -> Iterator[dict[str, Any]]:
    values = entries.lists.each(block.buffer)
    if entries.step_counts is not None:
        values = map(StepList, map(islice, repeat(values), entries.step_counts.tolist()))
    pairs = zip(object_array(entries.keys).take(entries.key_ids).tolist(), values, strict=True)
    counts = np.bincount(entries.records, minlength=block.size).tolist()
    return (dict(islice(pairs, count)) for count in counts)


def steps_name(
    key: str, context: Collection[str], feature_lists: Collection[str], asked: Collection[str] = ()
) -> str:
    """The name of a feature list in a dict that also holds the features.

    That is its key `k`, or `k:steps` if a feature has the same key or the user `asked` for that.
    """
    name = key + STEPS_SUFFIX
    is_taken = name in context or name in feature_lists
    if key not in context and (is_taken or name not in asked):
        return key
    if is_taken:
        raise SchemaError(
            f"{quoted(key)} is both a feature and a feature list, and {quoted(name)} is taken too. "
            "Give a Schema that names the columns.",
            key=key,
        )
    return name
