"""A pickle of builtins and NumPy alone. All the data is held in memory until it is written."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

from ...codec.decode.decoder import columns_of, concatenate_values
from ...schema.ragged import Ragged
from ...schema.schema import Schema
from ...tables.tabular import ColumnBatch
from .interface import OutputSpec

_PROTOCOL = 5


def write(path: str, batches: Iterable[Any], spec: OutputSpec) -> None:
    """Write a dict of columns, or with `spec.as_records` a list of dicts."""
    content: object
    if spec.as_records:
        content = [_without_ragged(record) for batch in batches for record in batch]
    else:
        assert spec.metadata is not None
        content = _without_ragged(_joined(list(batches), spec.metadata.schema))
    with open(path, "xb") as file:
        pickle.dump(content, file, _PROTOCOL)


def _joined(batches: list[ColumnBatch], schema: Schema) -> dict[str, Any]:
    """Each column is taken out of the batches as it is joined, so only one is held twice."""
    joined: dict[str, Any] = {}
    for column in columns_of(schema):
        values = concatenate_values([batch.columns.pop(column.name) for batch in batches])
        joined |= column.to_batch(values)
    return joined


def _without_ragged(columns: dict[str, Any]) -> dict[str, Any]:
    """Lists take the place of `Ragged`s, so that the pickle loads without this package."""
    return {name: _plain(values) for name, values in columns.items()}


def _plain(values: Any) -> Any:
    return list(map(_plain, values)) if isinstance(values, Ragged) else values
