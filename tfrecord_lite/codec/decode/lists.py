"""From `Feature` messages to the values of their lists, and from those to a schema's dtype.

`read_kinds` and `decode_lists` handle every canonical Feature. The `decode_if_*` functions are fast
paths for Features that hold one *run*: packed numbers, or a single string. They make records of
many scalars, or of equal steps, a tenth faster.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ...errors import error_about, renumbering
from ...schema.dtypes import Array, DType, Kind, object_array, out_of_range
from ...schema.ragged import row_holding, splits_of
from ..wire.fields import (
    ITEM_TAG,
    LIST_TAGS,
    raise_if_noncanonical,
    read_sole_field,
    split_evenly,
    split_items,
)
from ..wire.spans import LOW_BYTES, Bytes, Offsets, Spans, join, read_rows, to_bytes
from ..wire.varints import decode_runs

# For a run below this size, each length in its header takes at most two bytes.
_SIMPLE_RUN_BYTES = 16_000
_SIZE_SHIFT = np.uint64(56)
# The header size that `_simple_headers` gives for a length that no simple Feature has.
_NO_SUCH_LENGTH = 7
_NOT_A_LIST = 255
_KIND_BY_TAG = np.full(256, _NOT_A_LIST, np.uint8)
_KIND_BY_TAG[[0, *LIST_TAGS.values()]] = [Kind.NONE, *LIST_TAGS]


@dataclass(slots=True)
class Lists:
    """One list per row. `values` holds them end to end: an array, or `Spans` for bytes."""

    kinds: Bytes
    counts: Offsets
    values: Any


def read_kinds(buffer: Bytes, features: Spans) -> tuple[Bytes, Spans]:
    """The kind of each Feature, and the body of its list."""
    tags, bodies = read_sole_field(buffer, features)
    kinds = _KIND_BY_TAG.take(tags)
    raise_if_noncanonical(kinds == _NOT_A_LIST, features)
    return kinds, bodies


def decode_lists(
    buffer: Bytes, kind: Kind, bodies: Spans, int_dtype: str = "int64"
) -> tuple[Any, Offsets]:
    """The values of lists that are all of one kind or empty, and the number in each."""
    if kind == Kind.BYTES:
        return split_items(buffer, bodies)
    tags, runs = read_sole_field(buffer, bodies)
    raise_if_noncanonical((tags != ITEM_TAG) & (tags != 0), bodies)
    return _decode_numbers(buffer, kind, runs, int_dtype)


def decode_if_simple(
    buffer: Bytes, kind: Kind, features: Spans, key_count: int = 1, int_dtype: str = "int64"
) -> Lists | None:
    """Decode the lists if all are *simple*: empty, or one run of this kind below about 16 KB.

    The header before the run, `kind length 0A length`, then follows from the Feature's length, so
    one comparison replaces parsing two levels. `features` holds `key_count` keys, key after key.
    """
    headers = _simple_headers(kind)
    if not len(features) or (longest := int(features.lengths.max())) >= len(headers):
        return None
    expected = headers.take(features.lengths, mode="clip")
    header_sizes = (expected >> _SIZE_SHIFT).view(np.int64)
    if header_sizes.max() == _NO_SUCH_LENGTH:
        return None
    # Reading record after record is much faster than jumping through the block for each key.
    starts_by_record = features.starts.reshape(key_count, -1).T.ravel()
    by_record = read_rows(buffer, starts_by_record, 16).data.cast("B")
    shape, strides = (key_count, len(features) // key_count), (16, 16 * key_count)

    def words_at(offset: int) -> Array:
        return np.ndarray(shape, "<u8", by_record, offset, strides).ravel()

    if np.count_nonzero((words_at(0) ^ expected) & LOW_BYTES.take(header_sizes)):
        return None
    runs = Spans(features.starts + header_sizes, np.maximum(features.lengths - header_sizes, 0))
    kinds = (header_sizes > 0).view(np.uint8) * np.uint8(kind)
    if kind == Kind.BYTES:
        has_value = header_sizes > 2
        values: Any = runs if np.count_nonzero(has_value) == len(runs) else runs[has_value]
        return Lists(kinds, has_value.astype(np.int64), values)
    # A short run lies in the 16 bytes that were just read, so reuse them.
    words = words_at(4).view("<u4").reshape(-1, 2) if longest <= 12 else None
    values, counts = _decode_numbers(buffer, kind, runs, int_dtype, words)
    return Lists(kinds, counts, values)


def decode_if_uniform(
    buffer: Bytes, kind: Kind, bodies: Spans, int_dtype: str = "int64"
) -> tuple[Lists, Offsets] | None:
    """The steps of FeatureLists and their number in each, if all are runs of one size."""
    if not (found := split_evenly(buffer, bodies, LIST_TAGS[kind], ITEM_TAG)):
        return None
    runs, step_counts = found
    kinds = np.full(len(runs), kind, np.uint8)
    if kind == Kind.BYTES:
        return Lists(kinds, np.ones(len(runs), np.int64), runs), step_counts
    values, counts = _decode_numbers(buffer, kind, runs, int_dtype)
    return Lists(kinds, counts, values), step_counts


def _decode_numbers(
    buffer: Bytes, kind: Kind, runs: Spans, int_dtype: str, words: Array | None = None
) -> tuple[Array, Offsets]:
    if kind == Kind.INT:
        return decode_runs(buffer, runs, np.dtype(int_dtype), words)
    raise_if_noncanonical(runs.lengths & 3 != 0, runs)
    counts = runs.lengths >> 2
    filled: Any = slice(None) if np.count_nonzero(counts) == len(counts) else counts.nonzero()[0]
    if words is not None and counts.max() == 1:
        values = np.ascontiguousarray(words[:, 0][filled])
    else:
        values = join(buffer, runs[filled])
    return values.view("<f4").astype(np.float32, copy=False), counts


@cache
def _simple_headers(kind: Kind) -> Array:
    """A table by Feature length: the header in the low bytes, and its size in the top byte."""
    tag, run = LIST_TAGS[kind], np.arange(_SIMPLE_RUN_BYTES)
    run_header, run_size = _field_headers(ITEM_TAG, run)
    list_header, list_size = _field_headers(tag, run + run_size)
    headers = np.full(_SIMPLE_RUN_BYTES + 6, _NO_SUCH_LENGTH << 56)
    sizes = list_size + run_size
    headers[run + sizes] = sizes << 56 | run_header << 8 * list_size | list_header
    headers[[0, 2]] = 0, 2 << 56 | tag
    return headers.astype(np.uint64)


def _field_headers(tag: int, lengths: Offsets) -> tuple[Offsets, Offsets]:
    """`tag length` as a little-endian number, and its size, for lengths below 2**14."""
    is_long = lengths > 127
    return tag | (lengths & 127 | is_long << 7) << 8 | lengths >> 7 << 16, 2 + is_long


def first_true(mask: Array) -> int | None:
    """The first row that a mask flags, or None."""
    return int(mask.argmax()) if np.count_nonzero(mask) else None


def rows_holding(counts: Offsets) -> AbstractContextManager[None]:
    """Turn an error's `record` from the number of a value or step into that of its row."""
    return renumbering(lambda number: int(row_holding(splits_of(counts), number)))


def cast(buffer: Bytes, lists: Lists, dtype: DType, key: str) -> Array:
    """The values of the lists in this dtype. Raises `SchemaError` for one that does not fit."""
    if dtype is bytes:
        return to_bytes(buffer, lists.values)
    if dtype is not str and lists.values.dtype == dtype:
        return lists.values
    with rows_holding(lists.counts):
        if dtype is str:
            return _to_text(to_bytes(buffer, lists.values).tolist(), key)
        return to_numbers(lists.values, np.dtype(dtype), key)


def to_numbers(values: Array, dtype: np.dtype, key: str) -> Array:
    """Cast stored numbers. Floats are rounded, but one that would become infinite is an error."""
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = values.astype(dtype)
    index = None
    if dtype.kind != "f":
        index = out_of_range(values, dtype)
    elif dtype.itemsize < values.itemsize:
        index = first_true(np.isinf(numbers) & np.isfinite(values))
    if index is not None:
        problem = f"holds {values[index]}, which does not fit {dtype}. Read it as {values.dtype}."
        raise error_about(key, problem, index)
    return numbers


def _to_text(values: list[bytes], key: str) -> Array:
    try:
        return object_array(list(map(bytes.decode, values)))
    except UnicodeDecodeError as error:
        problem = (
            f"holds bytes that are not UTF-8 text ({error.reason} at byte {error.start}). Give it "
            "the dtype 'string' to read them as bytes, as schema_from_tfds does with "
            "decode_text=False."
        )
        raise error_about(key, problem, values.index(error.object)) from None
