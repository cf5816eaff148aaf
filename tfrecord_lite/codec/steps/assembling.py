"""Joining cells into short episodes: records that hold just the steps of each key's window."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...schema.dtypes import Array, Kind
from ...schema.splits import splits_of
from ..encode.batch import (
    Fragment,
    concatenated,
    constant,
    field,
    only_in,
    repeated,
    spans_of,
    strings,
)
from ..wire import fields
from ..wire.spans import Bytes, Spans, new_buffer
from .layout import StoredKey

_LIST_TAGS = {
    Kind.BYTES: fields.BYTES_LIST_TAG,
    Kind.FLOAT: fields.FLOAT_LIST_TAG,
    Kind.INT: fields.INT64_LIST_TAG,
}


def assemble(
    buffer: Bytes, cells: Sequence[tuple[StoredKey, Spans]], flags: Mapping[str, Array], count: int
) -> tuple[Bytes, Spans]:
    """The payloads of `count` records, in a new buffer.

    Args:
        buffer: Holds the cells.
        cells: For each key, spans of the shape `[count, steps in its window]`.
        flags: More keys to add, as bool arrays with `count` rows.
        count: The number of records.
    """
    maps: tuple[list[Fragment], list[Fragment]] = [], []
    for key, spans in cells:
        if key.storage == "repeated":
            rows = (spans.lengths[:, 0] >= 0).nonzero()[0]
            entry = _entry(key.request.key, spans_of(buffer, spans[rows, 0]))
            maps[0].append(only_in(rows, entry, count))
        else:
            maps[key.request.has_steps].append(_entry(key.request.key, _steps(buffer, key, spans)))
    for name, values in flags.items():
        maps[0].append(_entry(name, _numbers(Kind.INT, strings(values.view(np.uint8)))))
    tags = fields.CONTEXT_TAG, fields.FEATURE_LISTS_TAG
    payload = concatenated(
        [field(tag, concatenated(each)) for tag, each in zip(tags, maps, strict=True) if each]
    )
    lengths = payload.each_length(count)
    splits = splits_of(lengths)
    target = new_buffer(int(splits[-1]))
    payload.write(target, splits[:-1])
    return target, Spans(splits[:-1], lengths)


def _steps(buffer: Bytes, key: StoredKey, spans: Spans) -> Fragment:
    """The Feature or FeatureList that holds each row of cells."""
    count, width = spans.starts.shape
    items = spans_of(buffer, Spans(spans.starts.ravel(), spans.lengths.ravel()))
    if key.storage == "raw":
        items = field(fields.ITEM_TAG, items)
    body = repeated(items, np.full(count, width))
    if key.storage == "feature_list":
        return body
    if key.request.kind == Kind.BYTES:
        return field(fields.BYTES_LIST_TAG, body)
    return _numbers(key.request.kind, body)


def _numbers(kind: Kind, run: Fragment) -> Fragment:
    return field(_LIST_TAGS[kind], field(fields.ITEM_TAG, run))


def _entry(key: str, value: Fragment) -> Fragment:
    name = field(fields.KEY_TAG, constant(key.encode(errors="surrogatepass")))
    return field(fields.ITEM_TAG, concatenated([name, field(fields.VALUE_TAG, value)]))
