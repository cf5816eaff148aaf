"""Users' rows and batches, with or without a schema, as payloads and frames."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import SchemaError, did_you_mean, quoted
from ..schema.features import Feature, FixedLenSequenceFeature
from ..schema.ragged import Ragged, Sparse
from ..schema.schema import Schema, to_schema
from .batch_lowering import WithNulls, lower_column, unpadded
from .columns import LENGTH_SUFFIX
from .encoder import encode_frames, encode_record
from .flat import Flat, FlatColumn, named, to_flat
from .lowering import is_listed, is_required, lower
from .spans import Bytes, Offsets
from .tables import to_columns

Row = Mapping[str, Any]


def encode_example(row: Row, schema: Schema | Mapping[str, Feature] | None = None) -> bytes:
    """One dict as a serialized Example. Values that the schema does not name are typed by themselves."""
    return Encoder(schema).record(row, None)


def encode_sequence_example(
    context: Row | None, sequences: Row | None, schema: Schema | Mapping[str, Feature] | None = None
) -> bytes:
    """A dict of features and a dict of lists of steps, as a serialized SequenceExample."""
    return Encoder(schema).record(
        {} if context is None else context, {} if sequences is None else sequences
    )


class Encoder:
    """Under a schema with sequences, those may be given among the other values, as readers give them."""

    def __init__(self, schema: Schema | Mapping[str, Feature] | None) -> None:
        self._schema = Schema() if schema is None else to_schema(schema)
        self._groups = self._schema.features, self._schema.sequences
        self._required = [
            [name for name, feature in group.items() if is_required(feature, has_steps)]
            for has_steps, group in zip((False, True), self._groups, strict=True)
        ]

    def record(self, row: Row, sequences: Row | None) -> bytes:
        for given in (row,) if sequences is None else (row, sequences):
            if type(given) is not dict and not isinstance(given, Mapping):
                raise SchemaError(
                    f"a record is a dict of values by key, not a {type(given).__name__}."
                )
        if self._schema.sequences:
            row, sequences = self._separate(row, sequences)
        context: dict[str, Flat] = {}
        declared = self._schema.features
        for name, value in row.items():
            if type(name) is not str:
                _require_text(name)
            if value is None:
                continue
            try:
                if name in declared:
                    for key, flat in lower(name, declared[name], value).items():
                        _add_flat(context, key, flat)
                elif name in context:
                    _add_flat(context, name, to_flat(value))
                else:
                    context[name] = to_flat(value)
            except SchemaError as error:
                raise named(error, name) from None
        for name in self._required[False]:
            if row.get(name) is None:
                raise _missing(name, row, None)
        if sequences is None:
            return encode_record(context, None)
        try:
            lists = self._lower(
                {name: [steps] for name, steps in sequences.items() if steps is not None}, True, 1
            )
        except SchemaError as error:
            error.record = None
            raise
        return encode_record(context, lists)

    def batch(self, table: Any, sequences: Any) -> Iterator[tuple[Bytes, Offsets]]:
        """Framed records in pieces. Every value is checked before this returns."""
        columns, steps = to_columns(table), None if sequences is None else to_columns(sequences)
        count = _row_count([*columns.items(), *(steps or {}).items()])
        if count is None:
            count = len(table) if hasattr(table, "columns") else 0
        columns, steps = self._separate(columns, steps)
        for name, feature in self._schema.features.items():
            _unpad(name, feature, columns, columns)
        for name in list(steps or ()):
            _unpad(name, self._schema.sequences.get(name), steps or {}, columns)
        context = self._lower(columns, False, count)
        return encode_frames(
            context, None if steps is None else self._lower(steps, True, count), count
        )

    def _separate(
        self, values: Row, sequences: Row | None
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Move to the sequences what the schema, or else its two ragged dimensions, puts there."""
        features, lists = self._groups
        moved = {
            name: value
            for name, value in values.items()
            if name not in features
            and name not in (sequences or ())
            and (name in lists or _has_steps(value))
        }
        kept = {name: value for name, value in values.items() if name not in moved}
        return kept, None if sequences is None and not (moved or lists) else {
            **moved,
            **(sequences or {}),
        }

    def _lower(self, columns: Row, has_steps: bool, count: int) -> dict[str, FlatColumn]:
        lowered: dict[str, FlatColumn] = {}
        for name, column in columns.items():
            _require_text(name)
            try:
                found = lower_column(name, self._groups[has_steps].get(name), column, has_steps)
                for key, flat in found.items():
                    if lowered.setdefault(key, flat) is not flat and not _same_column(
                        lowered[key], flat
                    ):
                        raise _disagreement(key)
            except SchemaError as error:
                raise named(error, name) from None
        for name in self._required[has_steps] if count else ():
            rows = lowered[name].rows if name in lowered else np.empty(0, np.int64)
            if rows is not None and len(rows) < count:
                raise _missing(name, columns, int(np.setdiff1d(np.arange(count), rows)[0]))
        return lowered


def _has_steps(column: Any) -> bool:
    column = column.values if isinstance(column, WithNulls) else column
    return isinstance(column, Ragged) and isinstance(column.values, Ragged)


def _unpad(name: str, feature: Feature | None, own: dict[str, Any], others: dict[str, Any]) -> None:
    """Replace a padded column and its "k:length" by the true steps."""
    if name in own and (feature is None or isinstance(feature, FixedLenSequenceFeature)):
        holder = own if name + LENGTH_SUFFIX in own else others
        if name + LENGTH_SUFFIX in holder:
            lengths = holder.pop(name + LENGTH_SUFFIX)
            try:
                own[name] = (
                    own[name] if isinstance(own[name], Ragged) else unpadded(own[name], lengths)
                )
            except SchemaError as error:
                raise named(error, name) from None


def _row_count(columns: list[tuple[str, Any]]) -> int | None:
    counts: dict[int, str] = {}
    for name, column in columns:
        _require_text(name)
        if not (is_listed(column) or isinstance(column, Sparse | WithNulls)):
            raise SchemaError(
                f"{quoted(name)} is a {type(column).__name__}, not a column with one value for each record.",
                key=name,
            )
        counts.setdefault(len(column), name)
        if len(counts) > 1:
            (first, first_name), (second, second_name) = counts.items()
            raise SchemaError(
                f"{quoted(second_name)} has {second:,} rows, but {quoted(first_name)} has {first:,}.",
                key=second_name,
            )
    return next(iter(counts), None)


def _require_text(name: object) -> None:
    if not isinstance(name, str):
        raise SchemaError(f"a key is a str, not {name!r}.", key=str(name))


def _add_flat(context: dict[str, Flat], key: str, flat: Flat) -> None:
    other = context.setdefault(key, flat)
    if other is not flat and not _same_values(other[1], flat[1]):
        raise _disagreement(key)


def _same_values(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return first == second
    arrays = np.asarray(first), np.asarray(second)
    return all(array.dtype.kind in "if" for array in arrays) and np.array_equal(
        *arrays, equal_nan=True
    )


def _same_column(first: FlatColumn, second: FlatColumn) -> bool:
    return all(
        np.array_equal(getattr(first, name), getattr(second, name))
        for name in ("counts", "rows", "step_counts")
    ) and _same_values(first.values, second.values)


def _disagreement(key: str) -> SchemaError:
    return SchemaError(
        f"{quoted(key)} would be written twice with different values: by itself, or as the shape, "
        "partition or values of another feature.",
        key=key,
    )


def _missing(name: str, given: Row, row: int | None) -> SchemaError:
    return SchemaError(
        f"{quoted(name)} is missing, and the schema could not read the record without it."
        f"{did_you_mean(name, given)} If it may be absent, give it a default_value or allow_missing.",
        key=name,
        record=row,
    )
