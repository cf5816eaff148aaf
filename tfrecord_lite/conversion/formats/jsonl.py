"""JSON Lines: one object per record. Reading takes two passes, the first to find each key's type.

Floats are written in their shortest form, and bytes as text or as `{"base64": ...}`.

The lines have no room for metadata. Where their values do not tell how to store them back, the
metadata goes in a hidden file beside them (the sidecar), tied to their content by a checksum.
"""

from __future__ import annotations

import base64
import io
import json
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ...errors import WITH_SCHEMA, SchemaError, TFRecordError, error_about, quoted
from ...limits import MAX_DIMENSIONS
from ...schema.dtypes import Array, object_array
from ...schema.features import BlobFeature
from ...schema.ragged import Ragged, splits_of, unchecked_ragged
from ...storage.files import LocalFile
from ...tables import ColumnBatch, Metadata, Presence
from ...writing.targets import metadata_name
from . import Batches, ColumnSelection, OutputSpec, in_groups, naming_file, open_content

_FINGERPRINT_BYTES = 1 << 16
_BATCH_CHARACTERS = 2 << 20
# JSON leaves these raw, but terminals act on some and line readers split at others.
_TROUBLESOME = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def to_plain(values: Any) -> Any:
    """Arrays and `Ragged`s as nested lists. Bytes are left for `dumps`."""
    if isinstance(values, Ragged):
        items = to_plain(values.values)
        return [items[start:end] for start, end in pairwise(values.row_splits.tolist())]
    if isinstance(values, np.ndarray | np.generic):
        return (_shortest(np.asarray(values)) if values.dtype == np.float32 else values).tolist()
    return values


def _shortest(values: Array) -> Array:
    """The doubles that print as 0.1, not 0.10000000149011612, and still round back exactly."""
    with np.errstate(invalid="ignore"):
        short = values.astype(str).astype(np.float64)
        return np.where(short.astype(np.float32) == values, short, values)


def _encode_other(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | Ragged):
        return to_plain(value)
    if isinstance(value, complex):
        return [value.real, value.imag]
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_encode_other)


def dumps(value: Any) -> str:
    """One line of JSON."""
    return _TROUBLESOME.sub(lambda match: f"\\u{ord(match[0]):04x}", _ENCODER.encode(value))


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    lines = ("".join(f"{dumps(record)}\n" for record in _to_records(batch)) for batch in batches)
    spec.write_bytes(path, map(str.encode, lines))


def _to_records(batch: ColumnBatch) -> list[dict[str, object]]:
    records: list[dict[str, object]] = [{} for _ in range(len(batch))]
    for name, values in batch.columns.items():
        is_scalar = batch.metadata.column(name).is_scalar
        presence = batch.presence[name].tolist() if name in batch.presence else [0] * len(batch)
        for record, value, code in zip(records, to_plain(values), presence, strict=True):
            if not code:  # Presence.LIST, without an enum look-up for each value
                record[name] = value[0] if is_scalar else value
            elif code == Presence.NULL:
                record[name] = None
    return records


def _needs_sidecar(metadata: Metadata) -> bool:
    """Whether the JSON values alone would be read back as different records."""
    return any(
        name not in metadata.columns  # A declared feature may cast, nest and reshape.
        or Presence.NULL in (column := metadata.columns[name]).blanks
        or column.has_null_steps
        or not column.has_values
        or isinstance(feature := metadata.schema[name], BlobFeature)
        or getattr(feature, "value_key", None) is not None
        or len(getattr(feature, "shape", ())) > 1
        for name in metadata.schema
    )


def write_sidecar(path: str, metadata: Metadata) -> str | None:
    """Write the metadata for a finished file, if it needs any. Returns the path written."""
    if not _needs_sidecar(metadata):
        return None
    with open(f"{path}.metadata", "w", encoding="ascii") as file:
        file.write(metadata.to_json(fingerprint=_fingerprint(path)))
    return file.name


def _read_sidecar(file: LocalFile) -> Metadata:
    """The metadata beside a file, if there is any and it was written for this content."""
    sidecar = file.beside(metadata_name(os.path.basename(file.path)))
    metadata, document = Metadata.from_json(sidecar.read() if sidecar else None, file.name)
    return metadata if document.get("fingerprint") == _fingerprint(file.path) else Metadata()


def _fingerprint(path: str) -> list[int]:
    with open(path, "rb") as file:
        return [os.path.getsize(path), zlib.crc32(file.read(_FINGERPRINT_BYTES))]


@dataclass
class _KeyType:
    """The Python types of a key's innermost values, and how deep its lists nest, or else 1.

    `longest_int` is the integer that needs the most bits of a float, with that number first.
    """

    leaves: frozenset[type] = frozenset()
    depth: int = 1
    longest_int: tuple[int, int] = (0, 0)
    dtype: Any = None


def read(files: Sequence[LocalFile], selection: ColumnSelection) -> Iterator[Batches]:
    """Each key gets one type, which fits all the lines of all the files."""
    types: dict[str, _KeyType] = defaultdict(_KeyType)
    for file in dict.fromkeys(files):
        with naming_file(file.name):
            for record, (line, _, row) in enumerate(_rows(file)):
                for key, value in row.items():
                    try:
                        _widen(types[key], value if selection.wants(key) else None)
                    except ValueError as error:
                        problem = f"on line {line}, {quoted(key)} {error}"
                        raise SchemaError(problem, record=record, key=key) from None
    with naming_file(files[0].name):
        types = {key: types[key] for key in (selection.among(types) if types else [])}
        for key, known in types.items():
            known.dtype = _dtype_of(key, known, selection)
    return (_read_file(file, types) for file in files)


def _dtype_of(key: str, known: _KeyType, selection: ColumnSelection) -> Any:
    if known.leaves & {str, dict}:
        return object
    if float not in known.leaves:
        return bool if known.leaves == {bool} else np.int64
    (bits, number), feature = known.longest_int, selection.feature(key)
    dtype = np.dtype(getattr(feature, "dtype", None) or np.float64)
    exact_bits = 53 if selection.keeps_doubles or isinstance(feature, BlobFeature) else 24
    if dtype == np.float64 and bits > exact_bits:
        raise error_about(
            key,
            f"mixes floats with the integer {number}, which as a float would change. "
            f"If all are whole, put {quoted(key)}: tfr.RaggedFeature('int64') in the schema, and "
            "otherwise tfr.RawFeature([], 'float64', sequence=True), which is exact up to 2**53. "
            "To let them round, give it the dtype 'float32' there." + WITH_SCHEMA,
        )
    return np.int64 if dtype.kind in "iu" else np.float64


def _read_file(file: LocalFile, types: dict[str, _KeyType]) -> Batches:
    metadata = _read_sidecar(file)
    # `{"a": []}` on one line and `{"a": [{"b": 1}]}` on another give the keys `a` and `a/b`. Such
    # an `a` never has values, and is dropped.
    in_order = sorted(types, key=lambda key: key.split("/"))
    parents = {key for key, after in pairwise(in_order) if after.startswith(f"{key}/")}
    keys = [
        key for key in types if key not in parents or types[key].leaves or key in metadata.schema
    ]
    # However short a line is, it gets a cell in every column.
    for group in in_groups(_rows(file), lambda row: max(row[1], 2 * len(keys)), _BATCH_CHARACTERS):
        batch, rows = ColumnBatch(len(group), {}, metadata), [row for _, _, row in group]
        for key in keys:
            batch.columns[key], batch.presence[key] = _to_column(rows, key, types[key], metadata)
        yield batch


def _rows(file: LocalFile) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each record's line number, length and flattened object."""
    with open_content(file) as content:
        encoding, line, record = json.detect_encoding(content.read(4)), 0, 0
    # Bad bytes are kept as surrogates, so that the line that has them can be named.
    with io.TextIOWrapper(open_content(file), encoding, "surrogateescape") as lines:
        try:
            for line, text in enumerate(lines, 1):
                # Files that were joined have a byte-order mark in the middle too.
                if text := text.lstrip("\ufeff").strip():
                    yield line, len(text), _parse(text)
                    record += 1
        except (ValueError, RecursionError) as error:
            raise TFRecordError(f"line {max(1, line)} {_reason(error)}", record=record) from None


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        reason = f"{error.msg} at column {error.colno}"
        return f"is not JSON ({reason}). JSON Lines has one whole object on each line."
    if isinstance(error, UnicodeError):
        return "is not UTF-8 text. Save the file as UTF-8."
    is_deep = isinstance(error, RecursionError)
    return f"is nested past the limit of {MAX_DIMENSIONS} levels." if is_deep else str(error)


def _parse(text: str) -> dict[str, Any]:
    if not text.isascii():
        text.encode()  # Raises for the surrogates that stand for bytes that were not valid text.
    pairs = _DECODER.decode(text)
    if not isinstance(pairs, dict):
        raise ValueError(
            "is not a JSON object. JSON Lines has one object on each line, and no [ ] around them."
        )
    return _flatten({}, "", pairs)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        raise ValueError(f"has the key {quoted(next(k for k in counts if counts[k] > 1))} twice.")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, strict=False)


def _flatten(row: dict[str, Any], prefix: str, members: dict[str, Any]) -> dict[str, Any]:
    """Nested objects become `a/b` keys, and a list of objects a list for each of their keys."""
    for name, value in members.items():
        key = prefix + name
        if type(value) is list and value and all(_is_object(item) for item in value):
            value = _transposed(value)
        if _is_object(value):
            _flatten(row, f"{key}/", value)
        elif key in row:
            raise ValueError(f"has the key {quoted(key)} twice.")
        else:
            row[key] = value
    return row


def _transposed(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """A list of objects as an object of lists.

    A list gets one null, which is refused later, however many objects lack its key. With a null for
    each, n objects with different keys would take n * n items.
    """
    lists: dict[str, list[Any]] = {}
    for members in objects:
        for name, value in members.items():
            lists.setdefault(name, []).append(value)
    return {name: items + [None] * (len(items) < len(objects)) for name, items in lists.items()}


def _is_object(value: Any) -> bool:
    """Whether it is an object with keys of its own, and not the form that bytes are written in."""
    return type(value) is dict and not (len(value) == 1 and type(value.get("base64")) is str)


def _widen(known: _KeyType, value: Any) -> None:
    """Make the type fit this value too, or raise a ValueError that says why it cannot."""
    if value is None:
        return
    items, depth = value if type(value) is list else [value], 1
    while list in (leaves := set(map(type, items))):
        if len(leaves) > 1:
            raise ValueError("mixes lists with other values.")
        items, depth = list(chain.from_iterable(items)), depth + 1
    if type(None) in leaves:
        raise ValueError("has null inside a list, which cannot hold one.")
    if depth > MAX_DIMENSIONS:
        raise ValueError(f"is nested past the limit of {MAX_DIMENSIONS} levels.")
    if dict in leaves:
        if any(map(_is_object, items)):
            raise ValueError("has objects inside nested lists. Flatten them first.")
        try:
            list(map(_to_bytes, (item for item in items if type(item) is dict)))
        except ValueError as error:
            raise ValueError(f"is not valid base64 ({error}).") from None
    if len({leaf in (str, dict) for leaf in leaves | known.leaves}) > 1:
        raise ValueError("has held both text and numbers by now. Quote all of its values or none.")
    for item in items if int in leaves else ():
        if type(item) is int and not -(2**24) <= item <= 2**24:
            if not -(2**63) <= item < 2**63:
                raise ValueError("holds an integer that does not fit int64. Write it as a string.")
            if known.longest_int[0] <= 53:
                bits = (item // (item & -item)).bit_length()  # Without its trailing zeros.
                known.longest_int = max(known.longest_int, (bits, item))
    # Lists with no value in them may stop short of the values' depth, but not go past it.
    if (items and depth < known.depth) or (known.leaves and depth > known.depth):
        raise ValueError("is nested more or less deeply than on earlier lines.")
    known.leaves, known.depth = known.leaves | leaves, max(known.depth, depth)


def _to_bytes(item: Any) -> Any:
    return base64.b64decode(item["base64"], validate=True) if type(item) is dict else item


def _to_column(
    rows: list[dict[str, Any]], key: str, known: _KeyType, metadata: Metadata
) -> tuple[Ragged, Array]:
    """A key's values, and each record's `Presence`."""
    # A feature list that never has a step looks like a plain list, so only the metadata tells.
    is_stepless = not known.leaves and key in metadata.schema.sequences and key in metadata.columns
    # An empty list that no value ever gives a type has no kind.
    has_kind = known.leaves or key in metadata.schema or known.depth > 1
    given, absent = Presence.LIST if has_kind else Presence.NULL, Presence.ABSENT
    null = Presence.NULL if Presence.NULL in metadata.column(key).blanks else absent
    lists: list[list[Any]] = []
    presence, is_integer = [], known.dtype is np.int64
    for row in rows:
        value = row.get(key)
        if value is None or (is_integer and value != value):  # Among integers, NaN marks a gap.
            lists.append([])
            presence.append(null if key in row else absent)
        else:
            lists.append(value if type(value) is list else [value])
            presence.append(given)
    depth = max(2, known.depth) if is_stepless else known.depth
    return _to_values(lists, known, depth), np.array(presence, np.uint8)


def _to_values(items: list[Any], known: _KeyType, depth: int) -> Any:
    if depth:
        inner = _to_values(list(chain.from_iterable(items)), known, depth - 1)
        return unchecked_ragged(inner, splits_of(np.fromiter(map(len, items), np.int64)))
    if known.dtype is object:
        return object_array(list(map(_to_bytes, items)) if dict in known.leaves else items)
    # Floats that a schema calls integers stay floats unless all are whole. The encoder refuses 1.5.
    if known.dtype is np.int64 and float in known.leaves:
        floats = (item for item in items if type(item) is float)
        if not all(item % 1 == 0 and abs(item) < 2**53 for item in floats):
            return np.array(items, np.float64)
    return np.array(items, known.dtype)
