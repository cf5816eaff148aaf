"""From the bodies of `Feature` messages to the values of their lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..schema.dtypes import Kind
from ..schema.splits import splits_of
from .fields import read_sole_field, refuse
from .repeats import split_items
from .spans import Bytes, Offsets, Spans, join
from .varints import decode_runs
from .wire import BYTES_LIST_TAG, FLOAT_LIST_TAG, INT64_LIST_TAG, ITEM_TAG

_NOT_A_LIST = 255
_KIND_BY_TAG = np.full(256, _NOT_A_LIST, np.uint8)
_KIND_BY_TAG[[0, BYTES_LIST_TAG, FLOAT_LIST_TAG, INT64_LIST_TAG]] = (
    Kind.NONE,
    Kind.BYTES,
    Kind.FLOAT,
    Kind.INT,
)


@dataclass(slots=True)
class Lists:
    """One list per row. `values` holds them end to end: an array, or `Spans` for bytes."""

    kinds: Bytes
    counts: Offsets
    values: Any

    @property
    def splits(self) -> Offsets:
        return splits_of(self.counts)


def read_kinds(buffer: Bytes, features: Spans) -> tuple[Bytes, Spans]:
    """The kind of each Feature, and the body of its list."""
    tags, bodies = read_sole_field(buffer, features)
    kinds = _KIND_BY_TAG.take(tags)
    refuse(kinds == _NOT_A_LIST, features)
    return kinds, bodies


def decode_lists(buffer: Bytes, kind: Kind, bodies: Spans) -> tuple[Any, Offsets]:
    """The values of lists that are all of one kind or empty, and the number in each."""
    if kind == Kind.BYTES:
        return split_items(buffer, bodies)
    tags, runs = read_sole_field(buffer, bodies)
    refuse((tags != ITEM_TAG) & (tags != 0), bodies)
    if kind == Kind.INT:
        return decode_runs(buffer, runs)
    refuse(runs.lengths & 3 != 0, runs)
    filled = runs if np.count_nonzero(tags) == len(tags) else runs[runs.lengths.nonzero()[0]]
    return join(buffer, filled).view("<f4").astype(np.float32, copy=False), runs.lengths >> 2
