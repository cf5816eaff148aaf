"""Statistics of what the records hold under each key, and the schema that they imply.

Schema inference, conversion and the `inspect` command all get theirs from `statistics_of`.
`Statistics` can be merged and pickled, so blocks, threads and processes can each compute a part.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from ..codec.arrays.signatures import CONTROL_BYTES, file_format, image_format
from ..codec.decode.schemaless import (
    STEPS_SUFFIX,
    DecodedMap,
    SchemalessBlock,
    SchemalessDecoder,
    steps_name,
)
from ..codec.wire.spans import Bytes, Offsets, Spans, each_bytes, join
from ..errors import (
    WITH_KEYS,
    CorruptRecordError,
    Hint,
    Message,
    SchemaError,
    TFRecordError,
    did_you_mean,
    error_about,
    listing,
    quoted,
)
from ..limits import check_expansion
from ..records.blocks import Event
from ..records.decoding import ORIGIN_PATH, ORIGIN_RECORD, ORIGIN_STEP, decode_events
from ..records.frame_reader import Framing, OnDamage
from ..schema.dtypes import KIND_NAMES, Kind
from ..schema.features import Feature, FixedLenFeature, RaggedFeature
from ..schema.ragged import splits_of
from ..schema.schema import Schema

# A stored key, and whether it is that of a feature list.
Key = tuple[str, bool]

# The starting value of a minimum, which any real length replaces.
_NO_LENGTH = 1 << 62
_IS_CONTROL = bytes(bool(CONTROL_BYTES.match(bytes([byte]))) for byte in range(256))
# A serialized TensorProto starts with its dtype, followed by its shape.
_TENSOR_START = re.compile(rb"\x08[\x01-\x17]\x12")
_FEWER_KEYS = Message(
    "Name the keys that you need",
    WITH_KEYS,
    Hint(", or use read, which gives each record as it is stored.", "."),
)


class Detail(Flag):
    """Which fields of `ValueStats` to compute. They need the values themselves to be read."""

    NONE = 0
    IMAGE_SHAPES = auto()
    TEXT = auto()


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
class ValueStats:
    """Statistics of the bytes values under one key.

    Attributes:
        image_sizes: For each Pillow mode, its images' `(height, width)`, or None if they differ.
        has_non_images: Whether some bytes value is not an encoded image.
        is_utf8: Whether all bytes values are valid UTF-8.
        text_margin: How many more of them are free of control characters than not.
    """

    image_sizes: dict[str, tuple[int, int] | None] = field(default_factory=dict)
    has_non_images: bool = False
    is_utf8: bool = True
    text_margin: int = 0

    @property
    def holds_text(self) -> bool:
        """Small numbers are valid UTF-8 too, and scraped text has stray control characters."""
        return self.is_utf8 and self.text_margin >= 0

    def merge(self, other: ValueStats) -> None:
        for mode, size in other.image_sizes.items():
            self._add_image(mode, size)
        self.has_non_images |= other.has_non_images
        self.is_utf8 &= other.is_utf8
        self.text_margin += other.text_margin

    def add_text(self, buffer: Bytes, values: Spans) -> None:
        """The values are not empty."""
        try:
            # Images fail at their first value, which saves copying the others.
            join(buffer, values[:1]).tobytes().decode()
            (joined := join(buffer, values).tobytes()).decode()
        except UnicodeDecodeError:
            self.is_utf8 = False
            return
        # Each value is valid by itself too, unless one starts in the middle of a character.
        self.is_utf8 &= not np.count_nonzero(buffer[values.starts] >> 6 == 0b10)
        is_control = np.frombuffer(joined.translate(_IS_CONTROL), bool)
        has_control = np.logical_or.reduceat(is_control, splits_of(values.lengths)[:-1])
        self.text_margin += len(values) - 2 * int(np.count_nonzero(has_control))

    def add_images(self, values: Iterable[bytes]) -> None:
        """Read the header of every value, stopping at the first that is not an image."""
        for value in values:
            if (self.image_sizes or image_format(value)) and (image := _opened(value)):
                self._add_image(image.mode, (image.height, image.width))
            elif not image_format(value):  # A corrupt image is reported when it is decoded.
                self.has_non_images = True
                return

    def _add_image(self, mode: str, size: tuple[int, int] | None) -> None:
        self.image_sizes[mode] = size if self.image_sizes.get(mode, size) == size else None


@dataclass
class Statistics:
    """Statistics by key, over some records. `values` is empty unless a `Detail` was requested."""

    records: int = 0
    payload_bytes: int = 0
    keys: dict[Key, KeyStats] = field(default_factory=dict)
    values: dict[Key, ValueStats] = field(default_factory=dict)

    def group(self, has_steps: bool) -> dict[str, KeyStats]:
        """The features, or else the feature lists. They are sorted, as stored order is random."""
        return {
            key: self.keys[key, steps] for key, steps in sorted(self.keys) if steps == has_steps
        }

    def merge(self, other: Statistics) -> None:
        """Add the statistics of some other records to these."""
        self.records += other.records
        self.payload_bytes += other.payload_bytes
        for key, stats in other.keys.items():
            self.keys[key] = self.keys[key].merged(stats) if key in self.keys else stats
        for key, values in other.values.items():
            self.values.setdefault(key, ValueStats()).merge(values)

    def mixed_keys(self) -> list[str]:
        return [key for (key, _), stats in self.keys.items() if stats.is_mixed]

    def image_keys(self) -> list[Key]:
        """The keys whose bytes values are all encoded images. Needs `Detail.IMAGE_SHAPES`."""
        found = self.values.items()
        return sorted(key for key, each in found if each.image_sizes and not each.has_non_images)

    def missing(self, names: Collection[str] | None) -> list[str]:
        """Those of the names that no record has."""
        return [
            name
            for name in names or ()
            if self.keys.keys().isdisjoint(
                [(name, False), (name, True), (name.removesuffix(STEPS_SUFFIX), True)]
            )
        ]

    def no_such_key(self, name: str, where: str = "") -> SchemaError:
        keys = sorted({key for key, _ in self.keys})
        advice = did_you_mean(name, keys)
        if name in (ORIGIN_PATH, ORIGIN_RECORD, ORIGIN_STEP):
            advice = " Leave it out of the keys: origin=True adds it."
        return SchemaError(
            f"no record has a feature {quoted(name)}{where}. The first ones have "
            f"{listing(keys) or 'none'}.{advice}",
            key=name,
        )

    def mixed_kinds_error(self, other: Statistics) -> SchemaError | None:
        """The error to raise if merging `other` would give a key values of two kinds."""
        for key, stats in other.keys.items():
            both = stats.merged(self.keys.get(key, KeyStats()))
            if both.is_mixed:
                names = listing(KIND_NAMES[kind] for kind in both.found_kinds())
                problem = f"has held both {names} values by now, and a column has one dtype. "
                return error_about(key[0], problem + _FEWER_KEYS)
        return None

    def schema(self, requested: Collection[str] | None = None) -> Schema:
        """The schema that fits these records."""
        context, lists = self.group(False), self.group(True)
        names = {key: steps_name(key, context, lists, requested or ()) for key in lists}
        return Schema(
            {key: self._feature(key, False, key) for key in context},
            {name: self._feature(key, True, name) for key, name in names.items()},
        )

    def _feature(self, key: str, has_steps: bool, name: str) -> Feature:
        stats = self.keys[key, has_steps]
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
        present = self.payload_bytes * records // max(1, self.records)
        what = f"{len(self.keys):,} columns of {records:,} records"
        check_expansion(8 * len(self.keys) * records, present, what, _FEWER_KEYS)


def collect_statistics(
    events: Iterable[Event],
    framing: Framing,
    names: Collection[str] | None = None,
    *,
    detail: Detail = Detail.NONE,
    allow_mixed: bool = False,
    into: Statistics | None = None,
    on_damage: OnDamage | None = None,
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
    decoder, finish = SchemalessDecoder(names), partial(statistics_of, detail=detail)
    results = decode_events(events, decoder, framing, finish=finish, threads=threads)
    with closing(results):
        for result in results:
            if isinstance(result, CorruptRecordError):
                if on_damage:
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


def statistics_of(stored: SchemalessBlock, detail: Detail = Detail.NONE) -> Statistics:
    """The statistics of one block."""
    block = Statistics(stored.size)
    for entries in stored.context, stored.feature_lists:
        if entries.keys:
            block.keys |= _key_stats(entries)
    for key, _, values in values_by_key(stored, [Kind.BYTES] if detail else []):
        block.values[key] = stats = ValueStats()
        if Detail.IMAGE_SHAPES in detail:
            stats.add_images(each_bytes(stored.buffer, values))
        if Detail.TEXT in detail:
            stats.add_text(stored.buffer, values[values.lengths > 0])
    return block


def values_by_key(
    stored: SchemalessBlock, kinds: Iterable[Kind]
) -> Iterator[tuple[Key, Kind, Any]]:
    """All the values of each key and kind in a block: an array of numbers, or `Spans` of bytes."""
    for kind, entries in product(kinds, [stored.context, stored.feature_lists]):
        lists, size = entries.lists, len(entries.keys)
        has_steps = entries.step_counts is not None
        if kind not in lists.values:
            continue
        # NumPy's stable sort takes linear time for integers of up to 16 bits.
        list_keys = _key_ids(entries)[1].astype(np.min_scalar_type(size))
        is_of_kind = lists.kinds == kind
        value_keys = list_keys[is_of_kind].repeat(lists.counts[is_of_kind])
        order = value_keys.argsort(kind="stable")
        splits = splits_of(np.bincount(value_keys, minlength=size)).tolist()
        for key, (start, end) in zip(entries.keys, pairwise(splits), strict=False):
            if start < end:
                yield (key, has_steps), kind, lists.values[kind][order[start:end]]


def _key_ids(entries: DecodedMap) -> tuple[Offsets, Offsets]:
    """The key of each entry, and of each list.

    Where a record repeats a key, protobuf keeps only the last entry. The others get a spare id, one
    past the last key.
    """
    ids, spare = entries.key_ids, len(entries.keys)
    cells = entries.records * spare + ids
    # Keys are rarely repeated, and a plain sort shows that several times faster than `np.unique`.
    if not np.diff(np.sort(cells)).all():
        last = len(cells) - 1 - np.unique(cells[::-1], return_index=True)[1]
        ids = np.full(len(cells), spare)
        ids[last] = entries.key_ids[last]
    return ids, ids if entries.step_counts is None else ids.repeat(entries.step_counts)


def _range_by_key(key_ids: Offsets, counts: Offsets, size: int) -> tuple[list[int], list[int]]:
    """The smallest and the largest of the counts of each of `size` keys."""
    smallest, largest = np.full(size, _NO_LENGTH), np.zeros(size, np.int64)
    np.minimum.at(smallest, key_ids, counts)
    np.maximum.at(largest, key_ids, counts)
    return smallest.tolist(), largest.tolist()


def _key_stats(entries: DecodedMap) -> dict[Key, KeyStats]:
    entry_keys, list_keys = _key_ids(entries)
    kinds, lengths, size = entries.lists.kinds, entries.lists.counts, len(entries.keys) + 1
    fewest_steps = most_steps = [0] * size
    if entries.step_counts is not None:
        fewest_steps, most_steps = _range_by_key(entry_keys, entries.step_counts, size)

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
    keys = [(key, entries.step_counts is not None) for key in entries.keys]
    return dict(zip(keys, map(KeyStats, *fields), strict=False))


class Content(NamedTuple):
    """What a bytes value appears to hold.

    For example ("JPEG", "640 x 480"), ("tensor", "float32 [2, 3]"), ("text", "") or ("raw", "").
    """

    format: str
    shape: str = ""

    def __str__(self) -> str:
        return " ".join(self).strip()


def content_of(value: bytes) -> Content:
    """Guess what a bytes value holds, from its signature or else from its characters."""
    if name := image_format(value):
        image = _opened(value)
        return Content(name, f"{image.width} x {image.height}" if image else "(broken)")
    if _TENSOR_START.match(value):
        from ..codec.arrays.tensors import parse_tensor

        with suppress(TFRecordError):
            tensor = parse_tensor(value)
            dtype = "string" if tensor.dtype == object else tensor.dtype
            return Content("tensor", f"{dtype} {list(tensor.shape)}")
    if name := file_format(value):
        return Content(name)
    try:
        value.decode()
    except UnicodeDecodeError:
        return Content("raw")
    return Content("raw" if CONTROL_BYTES.search(value) else "text")


def _opened(value: bytes) -> Any:
    """A Pillow image whose header has been read, or None."""
    from ..codec.arrays.images import open_image  # This loads Pillow.

    with suppress(TFRecordError):
        return open_image(value)
