"""A pickle of builtins and NumPy alone. All the data is held in memory until it is written."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

from ...codec.decode.decoder import columns_of, concatenate_values
from ...schema.ragged import Ragged
from ...tables import ColumnBatch, Presence, holds_strings
from . import OutputSpec

_PROTOCOL = 5


def write(path: str, batches: Iterable[Any], spec: OutputSpec) -> None:
    """Write a dict of columns, or with `spec.as_records` a list of dicts."""
    if not spec.as_records:
        content: object = _without_ragged(_joined(list(batches)))
    else:
        lists = map(_to_records, batches) if spec.metadata else batches
        content = [_without_ragged(record) for records in lists for record in records]
    with open(path, "xb") as file:
        pickle.dump(content, file, _PROTOCOL)


def _joined(batches: list[ColumnBatch]) -> dict[str, Any]:
    """Each column is taken out of the batches as it is joined, so only one is held twice."""
    joined: dict[str, Any] = {}
    for column in columns_of(batches[0].metadata.schema):
        values = concatenate_values([batch.columns.pop(column.name) for batch in batches])
        joined |= column.to_batch(values)
    return joined


def _to_records(batch: ColumnBatch) -> list[dict[str, Any]]:
    """As `read` gives them: with no declared feature, strings are lists and keys may be absent."""
    records: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for column in columns_of(batch.metadata.schema):
        name, values = column.name, batch.columns[column.name]
        codes = batch.presence[name].tolist() if name in batch.presence else [0] * len(batch)
        is_listed = name in batch.metadata.columns and isinstance(values, Ragged)
        rows = values.to_list() if is_listed and holds_strings(column.feature) else None
        for record, row, code in zip(
            records, rows or column.to_records(values), codes, strict=True
        ):
            if code != Presence.ABSENT:
                record[name] = [] if code == Presence.NULL else row
    return records


def _without_ragged(values: Any) -> Any:
    """Lists take the place of `Ragged`s, so that the pickle loads without this package."""
    if isinstance(values, dict):
        return {name: _without_ragged(column) for name, column in values.items()}
    return list(map(_without_ragged, values)) if isinstance(values, Ragged) else values
