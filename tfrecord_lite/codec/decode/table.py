"""The first stage of decoding under a schema: the lists of the wanted keys, by key and record.

Columns say which keys they read with `KeyRequest`s. A `FeatureTable` scans one block into a table
with a row for each of those keys and a column for each record. A *cell* is the span of that key's
value in that record. Cells are decoded when a column asks for them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...errors import SchemaError, did_you_mean, error_about, listing, quoted
from ...schema.dtypes import KIND_NAMES, Array, Kind
from ...schema.ragged import row_ids, splits_of
from ..wire.fields import (
    Entries,
    find_items,
    find_maps,
    raise_if_noncanonical,
    scan,
    split_entries,
    split_items,
)
from ..wire.spans import LOW_BYTES, Bytes, Offsets, Spans, all_start_with, pack, to_bytes, windows
from .lists import (
    Lists,
    decode_if_simple,
    decode_if_uniform,
    decode_lists,
    first_true,
    read_kinds,
    rows_holding,
)

ABSENT_LENGTH = -1
_ONE = np.ones(1, np.int64)
# Lists that a schema declares to be longer than this are worth a decoding call of their own.
_SHORT_LIST = 32
# Above this many entries per wanted entry, filter them with `KeyIndex.candidates` first.
_MOSTLY_UNWANTED = 3
# From this many records of one length, `_have_same_layout` costs little compared with a scan.
_MIN_RECORDS_FOR_LAYOUT_CHECK = 512
# The arrays for this many entries, and the bytes that they point to, fit the L2 cache.
_SLICE_ENTRIES = 1 << 15
_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
_MAX_SLOT_BITS, _MULTIPLIERS_TO_TRY = 20, 8


class KeyRequest(NamedTuple):
    """A key that a column reads: its kind, its length if declared, and whether it has steps.

    With `ignore_empty_kind`, an empty list of any kind is accepted as one of this kind. Ints are
    decoded straight into `int_dtype` if they all fit it, and otherwise into int64.
    """

    key: str
    kind: Kind
    size: int | None = None
    has_steps: bool = False
    ignore_empty_kind: bool = False
    int_dtype: str = "int64"


def present(cells: Spans) -> Spans:
    """The cells, with the absent ones empty."""
    return Spans(cells.starts, np.maximum(cells.lengths, 0))


def encode_key(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


class RequestedKeys:
    """The requests of all columns, prepared once for a schema. See `Decoder` for the flags.

    Attributes:
        rows: The table row of each wanted key, for the features and then for the feature lists.
        in_one_map: The keys for which it is an error that a record has them only in the other map.
        groups: The requests that are decoded together with each one.
    """

    def __init__(
        self, requests: Iterable[KeyRequest], is_inferred: bool, is_complete: bool
    ) -> None:
        self.is_inferred, self.is_complete = is_inferred, is_complete
        self.rows: tuple[dict[str, int], dict[str, int]] = {}, {}
        groups: dict[object, list[KeyRequest]] = {}
        for request in dict.fromkeys(requests):
            rows, size = self.rows[request.has_steps], request.size or 0
            rows.setdefault(request.key, len(rows))
            # Short lists of one kind share the overhead of the NumPy calls.
            label = request if size > _SHORT_LIST else request._replace(key="", size=size == 1)
            groups.setdefault(label, []).append(request)
        self.groups = {request: group for group in groups.values() for request in group}
        self.indexes = [KeyIndex(list(map(encode_key, rows))) for rows in self.rows]
        self.in_one_map = set() if is_inferred else self.rows[0].keys() ^ self.rows[1].keys()


class FeatureTable:
    """One scanned block. Errors count records from the start of the block."""

    def __init__(self, requested: RequestedKeys, buffer: Bytes, payloads: Spans) -> None:
        self.buffer, self.size = buffer, len(payloads)
        self._requested, self._payloads = requested, payloads
        self._decoded: dict[KeyRequest, Lists] = {}
        # The cells of the features, and those of the feature lists.
        self._cells = self._from_shared_layout() or [
            self._arrange(_scan_in_slices(buffer, maps), self.size, has_steps)
            for has_steps, maps in enumerate(find_maps(buffer, payloads))
        ]
        if requested.in_one_map:
            self._require_right_map(has_steps=False)
            self._require_right_map(has_steps=True)

    def _from_shared_layout(self) -> list[Spans] | None:
        """The cells from a scan of one record, if the others are laid out alike. Gains a fifth."""
        buffer, payloads = self.buffer, self._payloads
        if self.size < _MIN_RECORDS_FOR_LAYOUT_CHECK or not payloads.shared_length():
            return None
        if not _have_same_layout(buffer, payloads, first := scan(buffer, payloads[:1])):
            return None
        shifts = payloads.starts - payloads.starts[0]
        maps = (self._arrange([(0, each)], 1, has_steps) for has_steps, each in enumerate(first))
        return [Spans(one.starts + shifts, one.lengths.repeat(self.size, axis=1)) for one in maps]

    def _require_right_map(self, has_steps: bool) -> None:
        """Raise for a feature list that is asked for as a feature, or the reverse."""
        if not np.count_nonzero(is_absent := self._cells[has_steps].lengths[:-1] == ABSENT_LENGTH):
            return
        maps = find_maps(self.buffer, self._payloads)[not has_steps]
        if np.count_nonzero(maps.lengths):
            others = self._arrange(_scan_in_slices(self.buffer, maps), self.size, has_steps)
            is_misplaced = is_absent & (others.lengths[:-1] != ABSENT_LENGTH)
            for key, row in self._requested.rows[has_steps].items():
                if key in self._requested.in_one_map and is_misplaced[row].any():
                    request = KeyRequest(key, Kind.NONE, has_steps=has_steps)
                    raise self.missing(request, int(is_misplaced[row].argmax()), "")

    def lists(self, request: KeyRequest) -> Lists:
        """One list per record."""
        if request not in self._decoded:
            self._decode_group(self._requested.groups[request])
        return self._decoded[request]

    def steps(self, request: KeyRequest) -> tuple[Lists, Offsets]:
        """One list per step, and the number of steps in each record. A feature counts as one."""
        if not request.has_steps:
            return self.lists(request), _ONE.repeat(self.size)
        bodies = present(self.cells(request))
        if uniform := decode_if_uniform(self.buffer, request.kind, bodies, request.int_dtype):
            return uniform
        features, counts = split_items(self.buffer, bodies)
        with rows_holding(counts):
            return self._decode([request], features), counts

    def is_absent(self, request: KeyRequest) -> Array:
        return self.cells(request).lengths == ABSENT_LENGTH

    def cells(self, request: KeyRequest) -> Spans:
        """The Feature or FeatureList of each record, undecoded."""
        return self._cells[request.has_steps][self._requested.rows[request.has_steps][request.key]]

    def missing(self, request: KeyRequest, record: int, advice: str) -> SchemaError:
        """The error for a key that a record must have and does not."""
        key, nouns = quoted(request.key), ("feature", "feature list")
        entries = scan(self.buffer, self._payloads[record : record + 1])
        own = self._names(entries[request.has_steps].keys)
        other = self._names(entries[not request.has_steps].keys)
        if request.key in own:
            problem = f"the feature {key} has no kind, which stands for null."
        else:
            problem = f"no {nouns[request.has_steps]} {key}. It has {listing(own) or 'none'}."
            problem += did_you_mean(request.key, own)
        if request.key in other and request.key not in own:
            group = "features" if request.has_steps else "sequences"
            advice = (
                f"{key} is a {nouns[not request.has_steps]} here: put it among the {group} of a "
                "Schema(features, sequences)."
            )
        return SchemaError(f"{problem} {advice}".strip(), record=record, key=request.key)

    def _names(self, keys: Spans) -> list[str]:
        """The distinct keys in order, for an error message."""
        return sorted({key.decode(errors="replace") for key in to_bytes(self.buffer, keys)})

    def _arrange(self, slices: Iterable[tuple[int, Entries]], size: int, has_steps: int) -> Spans:
        """The value of each wanted key in each record, as `Spans` of shape `[keys, records]`."""
        key_count, index = len(self._requested.rows[has_steps]), self._requested.indexes[has_steps]
        is_complete = self._requested.is_complete
        # Rows that lie a multiple of 4 KiB apart evict each other from the CPU cache, and blocks of
        # whole batches often have such a size. Setting bit 3 pads those rows by one cache line.
        stride = size | 8 if size > 64 else size
        # One more row takes the entries whose keys are not wanted.
        shape = (key_count + 1, stride)
        cells = Spans(np.zeros(shape, np.int64), np.full(shape, ABSENT_LENGTH))
        for first, (keys, values, counts) in slices:
            if not len(keys) or not (key_count or is_complete):
                continue
            records = row_ids(counts)
            records += first
            if len(keys) > _MOSTLY_UNWANTED * key_count * len(counts) and not is_complete:
                chosen = index.candidates(self.buffer, keys)
                keys, values, records = keys[chosen], values[chosen], records[chosen]
            cell_ids = index.lookup(self.buffer, keys)
            if is_complete and cell_ids.max() == key_count:
                entry = int(cell_ids.argmax())
                (key,) = self._names(keys[entry : entry + 1])
                raise SchemaError(f"the key {quoted(key)} is new.", record=records[entry], key=key)
            cell_ids *= stride
            cell_ids += records
            # If a record repeats a key, the last assignment wins. Protobuf also keeps the last.
            cells.starts.reshape(-1)[cell_ids] = values.starts
            cells.lengths.reshape(-1)[cell_ids] = values.lengths
        return cells[:, :size]

    def _decode_group(self, group: list[KeyRequest]) -> None:
        rows = [self._requested.rows[False][request.key] for request in group]
        cells = self._cells[False][rows if len(rows) > 1 else rows[0]]
        lists = self._decode(group, Spans(cells.starts.ravel(), cells.lengths.ravel()))
        kinds, counts = (each.reshape(len(rows), self.size) for each in (lists.kinds, lists.counts))
        kinds += (cells.lengths == ABSENT_LENGTH).view(np.uint8) * np.uint8(Kind.ABSENT)
        splits = splits_of(counts.sum(axis=1)).tolist()
        for row, request in enumerate(group):
            own_values = lists.values[splits[row] : splits[row + 1]]
            self._decoded[request] = Lists(kinds[row], counts[row], own_values)

    def _decode(self, group: list[KeyRequest], features: Spans) -> Lists:
        """Decode the Features of some requests of one kind, which each have equally many."""
        kind, int_dtype = group[0].kind, group[0].int_dtype
        if simple := decode_if_simple(self.buffer, kind, features, len(group), int_dtype):
            return simple
        kinds, bodies = read_kinds(self.buffer, features)
        is_other = (kinds != np.uint8(kind)) & (kinds != 0)
        # Under an inferred schema, an empty list of another kind is accepted. The user declared no
        # kind, and no value is lost.
        if ignores_empty := self._requested.is_inferred or group[0].ignore_empty_kind:
            is_other &= bodies.lengths > 0
        if (place := first_true(is_other)) is None:
            values, counts = decode_lists(self.buffer, kind, bodies, int_dtype)
            return Lists(kinds, counts, values)
        found, body = Kind(kinds[place]), bodies[place : place + 1]
        if ignores_empty:  # Protobuf rewrites an empty packed run as an empty body.
            raise_if_noncanonical(decode_lists(self.buffer, found, body)[1] == 0, body)
        member, row = divmod(place, len(features) // len(group))
        dtype = repr(KIND_NAMES[found])
        if found == Kind.BYTES:
            dtype = "'string', or a RawFeature if the bytes hold an array"
        problem = f"holds {KIND_NAMES[found]} values, not {KIND_NAMES[kind]}."
        raise error_about(group[member].key, f"{problem} Give it the dtype {dtype}.", row)


def _scan_in_slices(buffer: Bytes, maps: Spans) -> Iterator[tuple[int, Entries]]:
    """Yield the entries of a few records at a time, each with its first record's number."""
    positions, counts = find_items(buffer, maps)
    if len(positions):
        splits, step = splits_of(counts), -(-len(maps) // (len(positions) // _SLICE_ENTRIES + 1))
        for first in range(0, len(maps), step):
            own = positions[splits[first] : splits[min(first + step, len(maps))]]
            yield first, split_entries(buffer, own, counts[first : first + step])


def _have_same_layout(buffer: Bytes, payloads: Spans, first: list[Entries]) -> bool:
    """Whether payloads of one length are all identical outside their values.

    `first` is the scan of the first payload. If so, the keys and values of the others lie at the
    same offsets, and they need no scan.
    """
    origin = int(payloads.starts[0])
    value_starts = np.concatenate([*(each.values.starts for each in first), payloads.ends[:1]])
    gap_starts = np.concatenate([[origin], *(each.values.ends for each in first)])
    gaps = Spans(gap_starts, value_starts - gap_starts)
    # Try a few records first, which cheaply rejects most blocks whose key order varies.
    return all(
        all_start_with(buffer, starts + (start - origin), buffer[start:end].tobytes())
        for starts in (payloads.starts[1:8], payloads.starts)
        for start, end in gaps.bounds()
    )


class KeyIndex:
    """A hash table of keys, probed for all entries at once.

    A key is hashed by its 8-byte words and then compared in full. Among hundreds of keys, a few
    share a slot whatever the multiplier. Entries that land on such a slot are looked up in a dict.
    """

    def __init__(self, keys: list[bytes]) -> None:
        self._numbers = {key: number for number, key in enumerate(keys)}
        buffer, spans = pack(keys)
        self._longest = int(spans.lengths.max(initial=0))
        self._slot_bits = min(max(10, len(keys).bit_length() + 6), _MAX_SLOT_BITS)
        # Empty slots point at one extra key. Its length is -1, so it never matches.
        self._lengths = np.append(spans.lengths, -1)
        words = self._words(buffer, spans)
        self._key_words = [np.append(word, np.uint64(0)) for word in words]
        for attempt in range(_MULTIPLIERS_TO_TRY):
            self._multiplier = np.uint64(pow(_MULTIPLIER, 2 * attempt + 1, 1 << 64))
            slots = self._slots(words, spans.lengths)
            self._is_shared = np.bincount(slots, minlength=1 << self._slot_bits) > 1
            if not self._is_shared.any():
                break
        self._key_in_slot = np.full(1 << self._slot_bits, len(keys))
        self._key_in_slot[slots] = np.arange(len(keys))
        self._has_ending = np.zeros(1 << 16, bool)
        self._has_ending[_endings(buffer, spans)] = True

    def __reduce__(self) -> tuple[type[KeyIndex], tuple[list[bytes]]]:
        return KeyIndex, (list(self._numbers),)  # The tables would take 140 KB.

    def candidates(self, buffer: Bytes, keys: Spans) -> Offsets:
        """The indices of keys whose last two bytes are a wanted key's. Cheaper than `lookup`."""
        return self._has_ending.take(_endings(buffer, keys)).nonzero()[0]

    def lookup(self, buffer: Bytes, keys: Spans) -> Offsets:
        """Each key's index in the list of wanted keys, or that list's length if it is not there."""
        words = self._words(buffer, keys)
        slots, unwanted = self._slots(words, keys.lengths), len(self._numbers)
        numbers = self._key_in_slot.take(slots)
        differs = self._lengths.take(numbers) != keys.lengths
        for word, key_word in zip(words, self._key_words, strict=True):
            differs |= key_word.take(numbers) != word
        if np.count_nonzero(differs):
            numbers = np.where(differs, unwanted, numbers)
            again = (differs & self._is_shared.take(slots)).nonzero()[0]
            numbers[again] = [self._numbers.get(k, unwanted) for k in to_bytes(buffer, keys[again])]
        return numbers

    def _words(self, buffer: Bytes, keys: Spans) -> list[Array]:
        """The keys' first words, with the bytes past each key's end cleared."""
        every_word, words = windows(buffer, "<u8"), []
        for skip in range(0, self._longest, 8):
            starts = np.minimum(keys.starts + skip, len(every_word) - 1) if skip else keys.starts
            words.append(every_word[starts] & LOW_BYTES.take(keys.lengths - skip, mode="clip"))
        return words

    def _slots(self, words: list[Array], lengths: Offsets) -> Offsets:
        hashes = lengths.view(np.uint64) * self._multiplier
        for index, word in enumerate(words):
            if index:
                # Multiplication only moves differences to higher bits, so fold the high half in.
                hashes ^= hashes >> np.uint64(32)
            hashes += word
            hashes *= self._multiplier
        hashes >>= np.uint64(64 - self._slot_bits)
        return hashes.view(np.int64)


def _endings(buffer: Bytes, keys: Spans) -> Offsets:
    """The last two bytes of each key as a number, or 0 if it has fewer."""
    positions = keys.ends - 2
    endings = buffer.take(positions, mode="clip").astype(np.uint16) * np.uint16(256)
    endings += buffer[1:].take(positions, mode="clip")
    return (endings * (keys.lengths > 1)).astype(np.int64)
