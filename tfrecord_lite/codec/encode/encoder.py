"""`Encoder`, which turns rows and batches into records, with or without a schema.

It decides which values are context features and which are feature lists, and checks what involves
more than one key. The rules for each single feature are in `features`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...errors import (
    SchemaError,
    did_you_mean,
    error_about,
    naming,
    numbering,
    plural,
    quoted,
    renumbering,
)
from ...schema.dtypes import Kind
from ...schema.features import Feature, FixedLenSequenceFeature
from ...schema.ragged import Ragged, StepList
from ...schema.schema import Schema, to_schema
from ..decode.columns import LENGTH_SUFFIX
from ..decode.schemaless import STEPS_SUFFIX
from ..wire.spans import Bytes, Offsets
from .columns import (
    as_row,
    holds_objects,
    is_stream,
    present_values,
    rows_of,
    stream_pieces,
    to_columns,
    unpadded,
)
from .features import BlobRules, FlatColumns, Rules, rules_for
from .floats import FloatRule
from .serialize import Shortcuts, encode_frames, key_field, list_entry, record_parts, steps_entry
from .values import is_listed, is_null, keeps_doubles, to_flat, to_floats

Row = Mapping[str, Any]

# Keys may come from the data, such as words, so the cache of their shortcuts needs a limit.
_MAX_CACHED_KEYS = 1 << 14
_INT64 = np.dtype(np.int64)
_FLOAT = Kind.FLOAT  # An enum's attributes are slow to look up.


def encode_example(row: Row, schema: Schema | Mapping[str, Feature] | None = None) -> bytes:
    """Serialize one dict as an Example.

    Args:
        row: The values by key. Ints and bools are stored as int64, floats as float32, and text and
            bytes as bytes. Lists and arrays are flattened. A value of None leaves its key out.
        schema: The features to check and store the values as. Other keys are written too.

    Returns:
        The serialized message, with its keys sorted. It is a SequenceExample if the schema has
        feature lists, or if the row was read from a record that had some.

    Raises:
        SchemaError: If a value cannot be stored, or would not read back under the schema. One
            record cannot tell an id or a time from a measurement, so floats always round here,
            and only an int among them that float32 would change is refused.

    Example:
        >>> data = tfr.encode_example({"label": 3, "name": "cat"})
        >>> tfr.proto.Example.FromString(data).features.feature["label"].int64_list.value[0]
        3
    """
    return b"".join(_lone_encoder(schema).encode_row(row, None))


def encode_sequence_example(
    context: Row | None, sequences: Row | None, schema: Schema | Mapping[str, Feature] | None = None
) -> bytes:
    """Serialize a context and feature lists as a SequenceExample.

    Args:
        context: The values that the record has once, as for `encode_example`.
        sequences: The feature lists by key. Each is a list or an array with one item per step.
        schema: The features to check and store the values as. Other keys are written too.

    Returns:
        The serialized message, with its keys sorted.

    Raises:
        SchemaError: If a value cannot be stored, or would not read back under the schema.

    Example:
        >>> data = tfr.encode_sequence_example({"label": 3}, {"tokens": [[1, 2], [3]]})
        >>> lists = tfr.proto.SequenceExample.FromString(data).feature_lists.feature_list
        >>> [list(step.int64_list.value) for step in lists["tokens"].feature]
        [[1, 2], [3]]
    """
    row, lists = {} if context is None else context, {} if sequences is None else sequences
    return b"".join(_lone_encoder(schema).encode_row(row, lists))


class Encoder:
    """Encodes rows and batches under one schema.

    A feature list may be given among the other values, which is how readers return it. An encoder
    remembers each key's floats (see `floats`), so one must see all the records of a target.
    """

    def __init__(
        self, schema: Schema | Mapping[str, Feature] | None, is_lone_record: bool = False
    ) -> None:
        self._schema = Schema() if schema is None else to_schema(schema)
        self._context = _Group(self._schema.features, False, is_lone_record)
        self._feature_lists = _Group(self._schema.sequences, True, is_lone_record)
        # The features whose shapes are stored in the context, as `RawFeature(["height", 3], ...)`.
        rules = *self._context.declared.values(), *self._feature_lists.declared.values()
        self._shaped = [it for it in rules if isinstance(it, BlobRules) and it.codec.shape_keys]
        self._shape_keys = sorted({key for each in self._shaped for key in each.codec.shape_keys})
        self._shortcuts: dict[str, Shortcuts] = {}

    def encode_row(self, row: Row, sequences: Row | None) -> list[bytes]:
        """One record, as parts to join. With any feature lists, it is a SequenceExample."""
        row = as_row(row)
        sequences = None if sequences is None else as_row(sequences)
        if self._schema.sequences:
            row, sequences = self._separate(row, sequences, self._schema.sequences)
        if self._shaped:
            row = {**row, **self._sizes_of_row(row, sequences or {})}
        try:
            entries, list_names = self._context_entries(row, sequences or ())
            if list_names:
                _, sequences = self._separate(row, sequences, list_names)
            if sequences is None:
                return record_parts(entries, None)
            # The feature lists are flattened as a batch of one.
            columns = {name: [steps] for name, steps in sequences.items() if not is_null(steps)}
            lists = self._feature_lists.flatten(columns, 1, is_row=True)
        except SchemaError as error:
            error.record = None
            raise
        return record_parts(entries, {key: steps_entry(key, each) for key, each in lists.items()})

    def finish(self) -> None:
        """Raise the error of any key whose rows were too few to be judged yet."""
        self._context.floats.finish()
        self._feature_lists.floats.finish()

    def _context_entries(
        self, row: Row, sequences: Collection[str]
    ) -> tuple[dict[str, bytes], list[str]]:
        """The entries by key, and the names of the values that turn out to be feature lists."""
        entries: dict[str, bytes] = {}
        list_names = []
        shortcuts = self._shortcuts
        for name, value in row.items():
            if (by_type := shortcuts.get(name)) is None:
                by_type = self._find_shortcuts(name)
            is_list_of_one = type(value) is list and len(value) == 1
            item = value[0] if is_list_of_one and type(value[0]) is not np.ndarray else value
            shortcut = by_type.get(type(item))
            entry = shortcut(item) if shortcut else None
            if entry is not None:
                if entries.setdefault(name, entry) != entry:
                    raise _conflict(name)
            elif _is_steps(value) and not self._is_context(name, sequences):
                list_names.append(name)
            else:
                if name.endswith(LENGTH_SUFFIX):
                    self._refuse_padding(name, row, is_listed)
                self._add_entries(entries, name, value)
        if (required := self._context.required) and not entries.keys() >= required:
            raise _missing(self._context.rules(min(required - entries.keys())), row)
        return entries, list_names

    def _find_shortcuts(self, name: str) -> Shortcuts:
        rules, floats = self._context.rules(name), self._context.floats
        shortcuts = plain = {} if name.endswith(LENGTH_SUFFIX) else rules.shortcuts

        def watched_entry(value: float) -> bytes | None:
            if name in floats.passed:
                self._shortcuts[name] = plain
            floats.check_row(name, value)
            return plain[float](value)

        is_watched = float in plain and floats.is_on and name not in floats.passed
        if is_watched and keeps_doubles(getattr(rules.feature, "dtype", None)):
            shortcuts = plain | {float: watched_entry, np.float64: watched_entry}
        if len(self._shortcuts) < _MAX_CACHED_KEYS:
            self._shortcuts[name] = shortcuts
        return shortcuts

    def _add_entries(self, entries: dict[str, bytes], name: str, value: Any) -> None:
        rules = self._context.rules(name)
        if type(value) is not np.ndarray and is_null(value, rules.nan_is_null):
            return
        try:
            for key, (kind, values) in rules.flatten_value(value).items():
                if kind == _FLOAT and values.itemsize > 4:
                    values = to_floats(doubles := values)
                    self._context.floats.check_row(name, doubles, len(doubles) == 1)
                entry = list_entry(key, kind, values)
                if entries.setdefault(key, entry) != entry:
                    raise _conflict(key)
        except SchemaError:
            with naming(name):
                raise

    def encode_batch(self, table: Any, sequences: Any) -> Iterator[tuple[Bytes, Offsets]]:
        """Buffers of frames, each with its frame bounds.

        All errors are raised before the first, except in a stream, which is encoded as it is read.
        """
        if sequences is None and is_stream(table):
            return self._encode_stream(table)
        columns, steps = to_columns(table), None if sequences is None else to_columns(sequences)
        has_length = hasattr(table, "columns") or isinstance(table, list | tuple)
        all_columns = [*columns.items(), *(steps or {}).items()]
        count = _row_count(all_columns) if all_columns else len(table) if has_length else 0
        nested = [name for name, column in columns.items() if _holds_steps(column)]
        columns, steps = self._separate(columns, steps, {*self._schema.sequences, *nested})
        for name, feature in self._schema.features.items():
            _unpad(name, feature, columns, columns)
        for name in list(steps or ()):
            _unpad(name, self._schema.sequences.get(name), steps or {}, columns)
        if self._shaped:
            columns |= self._sizes_of_batch(columns, steps or {}, count)
        for name in columns:
            if name.endswith(LENGTH_SUFFIX):
                self._refuse_padding(name, columns, _is_padded)
        context = self._context.flatten(columns, count)
        feature_lists = None if steps is None else self._feature_lists.flatten(steps, count)
        return encode_frames(context, feature_lists, count)

    def _encode_stream(self, stream: Any) -> Iterator[tuple[Bytes, Offsets]]:
        first_row = 0
        with renumbering(lambda row: first_row + row):
            for piece in stream_pieces(stream):
                yield from self.encode_batch(piece, None)
                first_row += len(piece)

    def flatten_column(self, name: str, column: Any) -> FlatColumns:
        """One column by itself, for a caller that passes it on to `encode_frames`.

        Nothing that involves other keys is checked, so a name such as "k:length" means nothing.
        """
        is_list = name in self._schema.sequences if name in self._schema else _holds_steps(column)
        return (self._feature_lists if is_list else self._context).flatten_column(name, column)

    def _refuse_padding(self, name: str, values: Row, is_padded: Callable[[Any], bool]) -> None:
        """Raise if this "k:length" may mark the padding of a "k" that the schema does not name."""
        key = name.removesuffix(LENGTH_SUFFIX)
        is_declared = name in self._schema or key in self._schema
        if key in values and not is_declared and is_padded(values[key]):
            raise error_about(
                key,
                f"has {quoted(name)} beside it, so it seems to be padded steps. Give the Writer "
                "the schema that it was read with, and call write_batch, which removes the "
                f"padding. To store both keys as they are, name {quoted(name)} in the schema.",
            )

    def _is_context(self, name: str, sequences: Collection[str]) -> bool:
        """Whether a value that is given in the context must stay there, whatever its type."""
        return name in self._schema.features or name in sequences

    def _separate(
        self, values: Row, sequences: Row | None, list_names: Collection[str]
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Move `list_names` from the values to the sequences, unless they are context features."""
        context, lists = dict(values), dict(sequences or {})
        for name in values:
            if name in list_names and not self._is_context(name, lists):
                lists[name] = context.pop(name)
        for name in values.keys() - context.keys() - self._schema.sequences.keys():
            # Readers call a feature list "k:steps" where a feature is called "k" too.
            key = name.removesuffix(STEPS_SUFFIX)
            if key in context and key not in lists:
                lists[key] = lists.pop(name)
        has_lists = lists or sequences is not None or self._schema.sequences
        return context, lists if has_lists else None

    def _sizes_of_row(self, row: Row, sequences: Row) -> dict[str, list[int]]:
        """The values of the shape keys. Given ones are checked, and the rest come from arrays."""
        sizes = {}
        for name in self._shape_keys:
            if row.get(name) is not None:
                with naming(name):
                    sizes[name] = to_flat(row[name], _INT64)[1].tolist()
        for rules in self._shaped:
            with naming(rules.name):
                for array in rules.arrays((sequences if rules.has_steps else row).get(rules.name)):
                    rules.codec.collect_sizes(array, sizes)
        return sizes

    def _sizes_of_batch(self, columns: Row, sequences: Row, count: int) -> dict[str, Any]:
        """A column for each shape key."""
        names = {*self._shape_keys, *(rules.name for rules in self._shaped)}
        rows, steps = (rows_of(group, names, count) for group in (columns, sequences))
        found = list(numbering(map(self._sizes_of_row, rows, steps)))
        return {key: [sizes.get(key) for sizes in found] for key in self._shape_keys}


class _Group:
    """The rules for one of a record's two maps: its context, or its feature lists."""

    def __init__(
        self, features: Mapping[str, Feature], has_steps: bool, is_lone_record: bool
    ) -> None:
        self._has_steps = has_steps
        self.floats = FloatRule(has_steps, is_on=not is_lone_record)
        self.declared = {name: rules_for(name, each, has_steps) for name, each in features.items()}
        self.required = {name for name, rules in self.declared.items() if rules.missing_advice}

    def rules(self, name: str) -> Rules:
        return self.declared.get(name) or rules_for(name, None, self._has_steps)

    def flatten_column(self, name: str, column: Any, is_row: bool = False) -> FlatColumns:
        with naming(name):
            flattened = self.rules(name).flatten_column(column)
            for flat in flattened.values():
                if flat.kind == _FLOAT and flat.values.itemsize > 4:
                    rounded = to_floats(flat.values, record_of=flat.record_of)
                    self.floats.check_column(name, flat, is_row)
                    flat.values = rounded
        return flattened

    def flatten(self, columns: Row, count: int, is_row: bool = False) -> FlatColumns:
        """Flatten the columns of `count` records, and check that the schema can read them."""
        flattened: FlatColumns = {}
        for name, column in columns.items():
            for key, flat in self.flatten_column(name, column, is_row).items():
                if flat.rows is not None and not len(flat.rows):
                    continue  # No record has it, so another feature is free to store the key.
                if key in flattened and not flattened[key].holds_the_same_as(flat):
                    raise _conflict(key)
                flattened[key] = flat
        for name in sorted(self.required):
            rows = flattened[name].rows if name in flattened else np.empty(0, np.int64)
            if rows is not None and len(rows) < count:
                row = int(np.setdiff1d(np.arange(count), rows)[0])
                raise _missing(self.rules(name), columns, row)
        return flattened


_SCHEMALESS = Encoder(None, is_lone_record=True)


def _lone_encoder(schema: Schema | Mapping[str, Feature] | None) -> Encoder:
    return _SCHEMALESS if schema is None else Encoder(schema, is_lone_record=True)


def _is_steps(value: Any) -> bool:
    """Whether this is a record's feature list as a reader gives it, or as pandas does of Arrow."""
    if type(value) is np.ndarray:
        return value.dtype.hasobject and value.ndim == 1 and type(_first(value)) is np.ndarray
    return isinstance(value, StepList | Ragged)


def _holds_steps(column: Any) -> bool:
    """Whether this is a column of feature lists: from a batch, or gathered from rows."""
    values = present_values(column)
    if not holds_objects(values):
        return isinstance(values, Ragged) and isinstance(values.values, Ragged)
    # An empty array does not show whether it would have held steps.
    return _is_steps(_first(row for row in values if type(row) is not np.ndarray or row.size))


def _is_padded(column: Any) -> bool:
    values = present_values(column)
    return is_listed(_first(values)) if holds_objects(values) else getattr(values, "ndim", 0) > 1


def _first(values: Iterable[Any]) -> Any:
    return next((value for value in values if not is_null(value)), None)


def _unpad(name: str, feature: Feature | None, own: dict[str, Any], others: dict[str, Any]) -> None:
    """Replace a padded column and its "k:length" by the steps without the padding."""
    holder = own if name + LENGTH_SUFFIX in own else others
    may_be_padded = feature is None or isinstance(feature, FixedLenSequenceFeature)
    if not (may_be_padded and name in own and name + LENGTH_SUFFIX in holder):
        return
    lengths = holder.pop(name + LENGTH_SUFFIX)
    if not isinstance(own[name], Ragged):
        with naming(name):
            own[name] = unpadded(own[name], lengths)


def _row_count(columns: list[tuple[str, Any]]) -> int:
    first_name, first = columns[0]
    for name, column in columns:
        key_field(name)  # Raises unless it is text.
        if len(column) != len(first):
            rows = plural(len(column), "row")
            raise error_about(name, f"has {rows}, but {quoted(first_name)} has {len(first):,}.")
    return len(first)


def _conflict(key: str) -> SchemaError:
    ways = "by itself, or as the partition, indices or values of another feature"
    return error_about(key, f"would be written twice with different values: {ways}.")


def _missing(rules: Rules, given: Row, row: int | None = None) -> SchemaError:
    advice = f"{did_you_mean(rules.name, given)} If it may be absent, {rules.missing_advice}."
    problem = "is missing, and the schema could not read the record without it."
    return error_about(rules.name, problem + advice, row)
