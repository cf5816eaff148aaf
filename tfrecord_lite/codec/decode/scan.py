"""The first stage of decoding: find the key and the value of every map entry of every record.

A record has two maps: its features (the context of a SequenceExample) and its feature lists.
Nothing is copied or decoded here. The results are spans of the buffer, and `KeyIndex` tells which
of the wanted keys each entry has.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...schema.dtypes import Array
from ...schema.ragged import splits_of
from ..wire.fields import (
    CONTEXT_TAG,
    FEATURE_LISTS_TAG,
    KEY_TAG,
    VALUE_TAG,
    NonCanonicalError,
    find_items,
    raise_if_noncanonical,
    read_bodies,
    read_items,
)
from ..wire.spans import LOW_BYTES, PADDING, Bytes, Offsets, Spans, pack, read_rows, to_bytes

# The arrays for this many entries, and the bytes that they point to, fit the L2 cache.
_SLICE_ENTRIES = 1 << 15
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_MAX_SLOT_BITS = 20


@dataclass(slots=True)
class Entries:
    """The entries of one map, record after record. `counts` has the number in each record."""

    keys: Spans
    values: Spans
    counts: Offsets


def key_names(buffer: Bytes, keys: Spans) -> list[str]:
    """The distinct keys in order, for an error message."""
    return sorted({key.decode(errors="replace") for key in to_bytes(buffer, keys)})


def scan(buffer: Bytes, payloads: Spans) -> tuple[Entries, Entries]:
    """The entries of the features and of the feature lists."""
    context, feature_lists = (
        _read_entries(buffer, *find_items(buffer, maps)) for maps in find_maps(buffer, payloads)
    )
    return context, feature_lists


def find_maps(buffer: Bytes, payloads: Spans) -> tuple[Spans, Spans]:
    """The body of each record's features, and of its feature lists."""
    context, rest = _optional_field(buffer, payloads, CONTEXT_TAG)
    feature_lists = rest
    if np.count_nonzero(rest.lengths):
        feature_lists, rest = _optional_field(buffer, rest, FEATURE_LISTS_TAG)
        if np.count_nonzero(rest.lengths):
            raise NonCanonicalError(payloads.starts[rest.lengths != 0])
    return context, feature_lists


def scan_in_slices(buffer: Bytes, maps: Spans) -> Iterator[tuple[int, Entries]]:
    """Yield the entries of a few records at a time, each with its first record's number."""
    positions, counts = find_items(buffer, maps)
    if len(positions):
        splits, step = splits_of(counts), -(-len(maps) // (len(positions) // _SLICE_ENTRIES + 1))
        for first in range(0, len(maps), step):
            own = positions[splits[first] : splits[min(first + step, len(maps))]]
            yield first, _read_entries(buffer, own, counts[first : first + step])


def have_same_layout(buffer: Bytes, payloads: Spans, first: tuple[Entries, Entries]) -> bool:
    """Whether payloads of one length are all identical outside their values.

    `first` is the scan of the first payload. If so, the keys and values of the others lie at the
    same offsets, and they need no scan.
    """
    origin = int(payloads.starts[0])
    value_starts = np.concatenate([*(each.values.starts for each in first), payloads.ends[:1]])
    gap_starts = np.concatenate([[origin], *(each.values.ends for each in first)])
    gaps = Spans(gap_starts, value_starts - gap_starts)

    def agree(starts: Offsets) -> bool:
        return all(
            read_rows(buffer, starts + (start - origin), end - start).tobytes()
            == buffer[start:end].tobytes() * len(starts)
            for start, end in gaps.bounds()
        )

    # Try a few records first, which cheaply rejects most blocks whose key order varies.
    return agree(payloads.starts[1:8]) and agree(payloads.starts)


def _optional_field(buffer: Bytes, parents: Spans, tag: int) -> tuple[Spans, Spans]:
    """The body of each parent's first field if it has this tag, and what follows.

    What follows has a negative length where the field overruns its parent.
    """
    present = (buffer.take(parents.starts, mode="clip") == tag) & (parents.lengths > 0)
    bodies = read_bodies(buffer, parents.starts, present)
    rest_starts = np.where(present, bodies.ends, parents.starts)
    return bodies, Spans(rest_starts, parents.ends - rest_starts)


def _read_entries(buffer: Bytes, positions: Offsets, counts: Offsets) -> Entries:
    """Split each entry, which must be exactly `0A length key 12 length value`."""
    if not len(positions):
        return Entries(Spans(positions, positions), Spans(positions, positions), counts)
    entries = read_items(buffer, positions)
    keys = read_bodies(buffer, entries.starts)
    key_ends = keys.ends
    values = read_bodies(buffer, key_ends)
    is_noncanonical = values.ends != entries.ends
    is_noncanonical |= buffer.take(entries.starts) != KEY_TAG
    is_noncanonical |= buffer.take(key_ends, mode="clip") != VALUE_TAG
    raise_if_noncanonical(is_noncanonical, entries)
    return Entries(keys, values, counts)


class KeyIndex:
    """A hash table of keys, probed for all entries at once.

    A key is hashed by its 8-byte words and then compared in full. A slot holds one key, so the few
    entries that land on a slot which several keys share are looked up in a dict.
    """

    def __init__(self, keys: list[bytes]) -> None:
        self._numbers = {key: number for number, key in enumerate(keys)}
        buffer, spans = pack(keys)
        self._word_count = -(-int(spans.lengths.max(initial=0)) // 8)
        self._slot_bits = min(max(10, len(keys).bit_length() + 6), _MAX_SLOT_BITS)
        # Empty slots point at one extra key. Its length is -1, so it never matches.
        self._lengths = np.append(spans.lengths, -1)
        words = self._words(buffer, spans)
        self._key_words = [np.append(word, np.uint64(0)) for word in words]
        slots = self._slots(words, spans.lengths)
        self._key_in_slot = np.full(1 << self._slot_bits, len(keys))
        self._key_in_slot[slots] = np.arange(len(keys))
        self._is_shared = np.bincount(slots, minlength=1 << self._slot_bits) > 1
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
        words: list[Array] = []
        for skip in range(0, 8 * self._word_count, PADDING):
            width = min(PADDING, 8 * self._word_count - skip)
            starts = np.minimum(keys.starts + skip, len(buffer) - width) if skip else keys.starts
            for word in read_rows(buffer, starts, width).view("<u8").T:
                lengths = keys.lengths - 8 * len(words) if words else keys.lengths
                words.append(word & LOW_BYTES.take(lengths, mode="clip"))
        return words

    def _slots(self, words: list[Array], lengths: Offsets) -> Offsets:
        hashes = lengths.view(np.uint64) * _MULTIPLIER
        for index, word in enumerate(words):
            if index:
                # Multiplication only moves differences to higher bits, so fold the high half in.
                hashes ^= hashes >> np.uint64(32)
            hashes += word
            hashes *= _MULTIPLIER
        hashes >>= np.uint64(64 - self._slot_bits)
        return hashes.view(np.int64)


def _endings(buffer: Bytes, keys: Spans) -> Offsets:
    """The last two bytes of each key as a number, or 0 if it has fewer."""
    positions = keys.ends - 2
    endings = buffer.take(positions, mode="clip").astype(np.uint16) * np.uint16(256)
    endings += buffer[1:].take(positions, mode="clip")
    return (endings * (keys.lengths > 1)).astype(np.int64)
