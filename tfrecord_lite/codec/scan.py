"""The first stage of decoding: find the key and the value of every map entry of every record."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..schema.splits import splits_of
from .fields import Irregular, read_bodies, refuse
from .repeats import split_items
from .spans import Bytes, Offsets, Spans, to_bytes
from .wire import CONTEXT_TAG, FEATURE_LISTS_TAG, KEY_TAG, VALUE_TAG


@dataclass(slots=True)
class Entries:
    """The entries of one map, record after record. `counts` has the number in each record."""

    keys: Spans
    values: Spans
    counts: Offsets

    def keys_of(self, buffer: Bytes, record: int) -> list[str]:
        """The keys of one record, for a message."""
        splits = splits_of(self.counts)
        keys = to_bytes(buffer, self.keys[splits[record] : splits[record + 1]])
        return sorted({key.decode(errors="replace") for key in keys})


def scan(buffer: Bytes, payloads: Spans) -> tuple[Entries, Entries]:
    """The entries of the features and of the feature lists."""
    context, rest = _optional_field(buffer, payloads, CONTEXT_TAG)
    feature_lists = rest
    if np.count_nonzero(rest.lengths):
        feature_lists, rest = _optional_field(buffer, rest, FEATURE_LISTS_TAG)
        if np.count_nonzero(rest.lengths):
            raise Irregular(payloads.starts[rest.lengths != 0])
    return _read_entries(buffer, context), _read_entries(buffer, feature_lists)


def _optional_field(buffer: Bytes, parents: Spans, tag: int) -> tuple[Spans, Spans]:
    """The body of each parent's first field if it has this tag, and what follows.

    What follows has a negative length where the field overruns its parent.
    """
    present = (buffer.take(parents.starts, mode="clip") == tag) & (parents.lengths > 0)
    bodies = read_bodies(buffer, parents.starts, present)
    rest_starts = np.where(present, bodies.ends, parents.starts)
    return bodies, Spans(rest_starts, parents.ends - rest_starts)


def _read_entries(buffer: Bytes, maps: Spans) -> Entries:
    """Each entry reads `0A length key 12 length value`, and nothing more."""
    if not np.count_nonzero(maps.lengths):
        return Entries(maps[:0], maps[:0], maps.lengths)
    entries, counts = split_items(buffer, maps)
    keys = read_bodies(buffer, entries.starts)
    key_ends = keys.ends
    values = read_bodies(buffer, key_ends)
    is_irregular = values.ends != entries.ends
    is_irregular |= buffer.take(entries.starts) != KEY_TAG
    is_irregular |= buffer.take(key_ends, mode="clip") != VALUE_TAG
    refuse(is_irregular, entries)
    return Entries(keys, values, counts)
