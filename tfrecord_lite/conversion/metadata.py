"""`Metadata` as versioned JSON. Converted files carry it, so that they convert back exactly."""

from __future__ import annotations

import json
from dataclasses import astuple
from typing import Any

from ..errors import TFRecordError, quoted
from ..schema.schema import Schema
from ..tables.tabular import DEFAULT_COLUMN, ColumnMetadata, Metadata, Presence

_VERSION = 1
# The stored name of each field of `ColumnMetadata`, in order.
_COLUMN_FIELDS = {
    "blanks": "when_empty",
    "is_scalar": "is_scalar",
    "has_null_steps": "has_null_steps",
    "has_values": "has_values",
}


def dump_metadata(metadata: Metadata, **extras: Any) -> str:
    """The JSON document. `extras` are a format's own entries."""
    columns = {
        name: dict(zip(_COLUMN_FIELDS, astuple(column), strict=True))
        for name, column in metadata.columns.items()
        if column != DEFAULT_COLUMN
    }
    schema = json.loads(metadata.schema.to_json())
    return json.dumps({"version": _VERSION, "schema": schema, "columns": columns, **extras})


def load_metadata(text: str | bytes, path: str) -> tuple[Metadata, dict[str, Any]]:
    """The metadata, and the whole document for a format's own entries."""
    try:
        document = json.loads(text)
        if document["version"] != _VERSION:
            raise ValueError(f"it has version {document['version']!r}, so upgrade tfrecord_lite")
        columns = {name: _load_column(name, entry) for name, entry in document["columns"].items()}
        if type(records := document.get("records", 0)) is not int or records < 0:
            raise ValueError("its number of records is not a count")
        if not all(isinstance(name, str) for name in document.get("files", {}).values()):
            raise ValueError("the name of an array is not text")
        return Metadata(Schema.from_json(json.dumps(document["schema"])), columns), document
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise TFRecordError(f"its metadata cannot be read: {error}.", path=path) from error


def _load_column(name: str, entry: dict[str, Any]) -> ColumnMetadata:
    if unknown := entry.keys() - _COLUMN_FIELDS:
        raise ValueError(f"{quoted(name)} has the unknown entry {quoted(min(unknown))}")
    column = ColumnMetadata(**{_COLUMN_FIELDS[key]: value for key, value in entry.items()})
    codes = column.when_empty
    if type(codes) is not list or not all(type(c) is int and c in set(Presence) for c in codes):
        raise ValueError(f"{quoted(name)} has an unknown kind of blank")
    return column
