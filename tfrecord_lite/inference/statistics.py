"""Statistics of what the records hold under each key, and the schema that they imply.

Schema inference, conversion and the `inspect` command all get theirs from `collect_statistics`.
`Statistics` can be merged and pickled, so blocks, threads and processes can each compute a part.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ..codec.decode.schemaless import (
    STEPS_SUFFIX,
    DecodedMap,
    SchemalessBlock,
    SchemalessDecoder,
    steps_name,
)
from ..codec.wire.spans import Offsets
from ..errors import (
    WITH_KEYS,
    CorruptRecordError,
    Hint,
    Message,
    SchemaError,
    did_you_mean,
    listing,
    quoted,
)
from ..limits import check_expansion
from ..records.blocks import Event
from ..records.decoding import ORIGIN_PATH, ORIGIN_RECORD, ORIGIN_STEP, decode_events
from ..records.frame_reader import Framing
from ..schema.dtypes import KIND_NAMES, Kind
from ..schema.features import Feature, FixedLenFeature, RaggedFeature
from ..schema.ragged import row_ids
from ..schema.schema import Schema
from .values import Detail, ValueStats, values_by_key

# A stored key, and whether it is that of a feature list.
Key = tuple[str, bool]

# The starting value of a minimum, which any real length replaces.
_NO_LENGTH = 1 << 62


class KeyStats(NamedTuple):
    """Counts and lengths for one key. It has one list per record, or per step of a feature list.

    Attributes:
        records: The number of records that have the key.
        nulls: The number of lists that have no kind.
        empties: The number of lists that have a kind but no values.
        kinds: The kinds of all its lists, as bits: `1 << kind`.
        kinds_with_values: The same for the lists that are not empty.
    """

    records: int = 0
    nulls: int = 0
    empties: int = 0
    kinds: int = 0
    kinds_with_values: int = 0
    shortest: int = _NO_LENGTH
    longest: int = 0
    fewest_steps: int = _NO_LENGTH
    most_steps: int = 0

    def merged(self, other: KeyStats) -> KeyStats:
        return KeyStats(
            self.records + other.records,
            self.nulls + other.nulls,
            self.empties + other.empties,
            self.kinds | other.kinds,
            self.kinds_with_values | other.kinds_with_values,
            min(self.shortest, other.shortest),
            max(self.longest, other.longest),
            min(self.fewest_steps, other.fewest_steps),
            max(self.most_steps, other.most_steps),
        )

    def found_kinds(self) -> list[Kind]:
        """The kinds of its values or, if it never has any, those of its empty lists."""
        return [kind for kind in KIND_NAMES if (self.kinds_with_values or self.kinds) >> kind & 1]

    @property
    def is_mixed(self) -> bool:
        """Whether it holds values of more than one kind, so that no column can read it."""
        return self.kinds_with_values.bit_count() > 1


@dataclass
class Statistics:
    """Statistics by key, over some records. `values` is empty unless a `Detail` was requested."""

    records: int = 0
    payload_bytes: int = 0
    context: dict[str, KeyStats] = field(default_factory=dict)
    feature_lists: dict[str, KeyStats] = field(default_factory=dict)
    values: dict[Key, ValueStats] = field(default_factory=dict)

    def group(self, has_steps: bool) -> dict[str, KeyStats]:
        return self.feature_lists if has_steps else self.context

    def merge(self, other: Statistics) -> None:
        """Add the statistics of some other records to these."""
        self.records += other.records
        self.payload_bytes += other.payload_bytes
        for own, new in self._paired_groups(other):
            own |= {key: own[key].merged(new[key]) if key in own else new[key] for key in new}
        for key, values in other.values.items():
            self.values.setdefault(key, ValueStats()).merge(values)

    def add_absent_keys(self, other: Statistics) -> None:
        """Add the keys that only `other` has, as keys that none of these records has."""
        for own, new in self._paired_groups(other):
            for key in new.keys() - own.keys():
                own[key] = KeyStats(kinds=new[key].kinds_with_values or new[key].kinds)

    def _paired_groups(self, other: Statistics) -> Iterable[tuple[dict[str, KeyStats], ...]]:
        return (self.context, other.context), (self.feature_lists, other.feature_lists)

    def mixed_keys(self) -> list[str]:
        pairs = [*self.context.items(), *self.feature_lists.items()]
        return [key for key, stats in pairs if stats.is_mixed]

    def image_keys(self) -> list[Key]:
        """The keys whose bytes values are all encoded images. Needs `Detail.IMAGE_SHAPES`."""
        return sorted(key for key, values in self.values.items() if values.holds_only_images)

    def missing(self, names: Collection[str] | None) -> list[str]:
        """Those of the names that no record has."""
        return [
            name
            for name in names or ()
            if name not in self.context
            and name not in self.feature_lists
            and name.removesuffix(STEPS_SUFFIX) not in self.feature_lists
        ]

    def no_such_key(self, name: str) -> SchemaError:
        keys = sorted({*self.context, *self.feature_lists})
        advice = did_you_mean(name, keys)
        if name in (ORIGIN_PATH, ORIGIN_RECORD, ORIGIN_STEP):
            advice = " Leave it out of the keys: origin=True adds it."
        return SchemaError(
            f"no record has a feature {quoted(name)}. The first ones have "
            f"{listing(keys) or 'none'}.{advice}",
            key=name,
        )

    def mixed_kinds_error(self, other: Statistics) -> SchemaError | None:
        """The error to raise if merging `other` would give a key values of two kinds."""
        for own, new in self._paired_groups(other):
            for key, stats in new.items():
                earlier = own[key].kinds_with_values if key in own else 0
                if (kinds := earlier | stats.kinds_with_values).bit_count() > 1:
                    names = [KIND_NAMES[kind] for kind in KeyStats(kinds=kinds).found_kinds()]
                    message = Message(
                        f"{quoted(key)} has held both {listing(names)} values by now, and a column "
                        "has one dtype. Leave it out by naming the other keys",
                        WITH_KEYS,
                        Hint(", or use read, which gives each record as stored.", "."),
                    )
                    return SchemaError(message, key=key)
        return None

    def schema(self, requested: Collection[str] | None = None) -> Schema:
        """The schema that fits these records. Keys are sorted, as their stored order is random."""
        names = {
            key: steps_name(key, self.context, self.feature_lists, requested or ())
            for key in sorted(self.feature_lists)
        }
        return Schema(
            {key: self._feature(key, False, key) for key in sorted(self.context)},
            {name: self._feature(key, True, name) for key, name in names.items()},
        )

    def _feature(self, key: str, has_steps: bool, name: str) -> Feature:
        stats = self.group(has_steps)[key]
        kind = next(iter(stats.found_kinds()), Kind.FLOAT)
        dtype = "string" if kind == Kind.BYTES else KIND_NAMES[kind]
        if has_steps or stats.records < self.records or not 0 < stats.shortest == stats.longest:
            return RaggedFeature(
                dtype,
                value_key=None if name == key else key,
                ignore_empty_kind=stats.kinds.bit_count() > 1 and not stats.is_mixed,
            )
        return FixedLenFeature([] if stats.longest == 1 else [stats.longest], dtype)

    def check_column_size(self, records: int) -> None:
        """Refuse a column for every key if those would be far larger than the records themselves.

        That happens when there are very many keys and each record has only a few of them.
        """
        keys = len(self.context) + len(self.feature_lists)
        check_expansion(
            8 * keys * records,
            self.payload_bytes * records // max(1, self.records),
            f"{keys:,} columns of {records:,} records",
            Message(
                "Name the keys that you need",
                WITH_KEYS,
                Hint(", or use read, which gives each record its own keys.", "."),
            ),
        )


def collect_statistics(
    events: Iterable[Event],
    framing: Framing,
    names: Collection[str] | None = None,
    *,
    detail: Detail = Detail.NONE,
    allow_mixed: bool = False,
    into: Statistics | None = None,
    on_damage: Callable[[CorruptRecordError], object] = lambda error: None,
    threads: int = 1,
) -> Statistics:
    """The statistics of the fetched records.

    Args:
        events: The blocks to decode.
        framing: Damaged records are skipped if it `recovers`.
        names: The keys to cover, or None for all.
        detail: Which statistics of the values to compute as well.
        allow_mixed: If false, the first record that gives a key a second kind raises `SchemaError`.
        into: Statistics to add to. After an error, they cover the records before it.
        on_damage: Hears of each skipped record. A look before the real pass leaves that to it.
        threads: How many blocks to measure at once.
    """
    total = Statistics() if into is None else into
    decoder, finish = SchemalessDecoder(names), partial(statistics_of, detail=detail, total=total)
    results = decode_events(events, decoder, framing, finish=finish, threads=threads)
    with closing(results):
        for result in results:
            if isinstance(result, CorruptRecordError):
                on_damage(result)
                continue
            block, statistics = result
            if not allow_mixed and (error := total.mixed_kinds_error(statistics)):
                if middle := len(block) // 2:  # Halve the block until the record is alone.
                    for half in block[:middle], block[middle:]:
                        collect_statistics([half], framing, names, into=total)
                raise block.locate(error, 0)
            statistics.payload_bytes = block.payload_bytes
            total.merge(statistics)
    return total


def statistics_of(
    stored: SchemalessBlock, detail: Detail = Detail.NONE, total: Statistics | None = None
) -> Statistics:
    """The statistics of one block. The running `total` tells what a key no longer needs."""
    block, earlier_values = Statistics(stored.size), total.values if total else {}
    kinds = KIND_NAMES if Detail.SUMMARY in detail else [Kind.BYTES]
    for has_steps, entries in (False, stored.context), (True, stored.feature_lists):
        if not entries.keys:
            continue
        kept = _last_entries(entries)
        rows, row_keys = _lists_of(entries, kept)
        block.group(has_steps).update(_key_stats(entries, kept, rows, row_keys))
        for name, kind, values in values_by_key(entries, rows, row_keys, kinds) if detail else ():
            key, lists = (name, has_steps), block.group(has_steps)[name]
            stats = block.values.setdefault(key, ValueStats())
            earlier = earlier_values.get(key, stats)
            if earlier.counts is None:
                stats.counts = None
            if kind == Kind.BYTES:
                stats.measure_bytes(stored.buffer, values, detail, earlier.contents.total())
            else:
                list_size = lists.longest if lists.shortest == lists.longest else 1
                stats.measure_numbers(kind, values, list_size)
    return block


def _last_entries(entries: DecodedMap) -> Offsets:
    """The entries that protobuf keeps: where a record repeats a key, only the last."""
    cells = entries.records * len(entries.keys) + entries.key_ids
    # Keys are rarely repeated, and a plain sort shows that several times faster than `np.unique`.
    if np.diff(np.sort(cells)).all():
        return np.arange(len(cells))
    return np.sort(len(cells) - 1 - np.unique(cells[::-1], return_index=True)[1])


def _range_by_key(key_ids: Offsets, counts: Offsets, size: int) -> tuple[list[int], list[int]]:
    """The smallest and the largest of the counts of each of `size` keys."""
    smallest, largest = np.full(size, _NO_LENGTH), np.zeros(size, np.int64)
    np.minimum.at(smallest, key_ids, counts)
    np.maximum.at(largest, key_ids, counts)
    return smallest.tolist(), largest.tolist()


def _lists_of(entries: DecodedMap, kept: Offsets) -> tuple[Offsets, Offsets]:
    """The rows of `entries.lists` that belong to the kept entries, and the key id of each."""
    if entries.step_counts is None:
        return kept, entries.key_ids[kept]
    step_entries = row_ids(entries.step_counts)
    rows = np.isin(step_entries, kept).nonzero()[0]
    return rows, entries.key_ids[step_entries[rows]]


def _key_stats(
    entries: DecodedMap, kept: Offsets, rows: Offsets, list_keys: Offsets
) -> dict[str, KeyStats]:
    entry_keys, size = entries.key_ids[kept], len(entries.keys)
    fewest_steps = most_steps = [0] * size
    if entries.step_counts is not None:
        fewest_steps, most_steps = _range_by_key(entry_keys, entries.step_counts[kept], size)
    kinds, lengths = entries.lists.kinds[rows], entries.lists.counts[rows]

    # `counts[key, has_values, kind]` is a number of lists.
    cells = list_keys * 8 + (lengths > 0) * 4 + kinds
    counts = np.bincount(cells, minlength=8 * size).reshape(size, 2, 4)
    kind_bits = (counts > 0) @ np.array([0, 1 << Kind.BYTES, 1 << Kind.FLOAT, 1 << Kind.INT])
    nulls = counts[:, 0, Kind.NONE]
    fields = (  # In the order of the fields of KeyStats.
        np.bincount(entry_keys, minlength=size).tolist(),
        nulls.tolist(),
        (counts[:, 0].sum(axis=1) - nulls).tolist(),
        (kind_bits[:, 0] | kind_bits[:, 1]).tolist(),
        kind_bits[:, 1].tolist(),
        *_range_by_key(list_keys, lengths, size),
        fewest_steps,
        most_steps,
    )
    return dict(zip(entries.keys, map(KeyStats, *fields), strict=True))
