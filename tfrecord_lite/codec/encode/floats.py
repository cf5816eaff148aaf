"""Whether doubles may round to float32, the only floats that a record holds.

Measurements may. Ids and times may not, and no single float tells which it is, so the rule is about
a key's column. It is refused if

- all its values are whole numbers, and float32 would change one; or
- of its values beyond 2**24, a tenth are closer to the next than float32 can tell apart.

A column may come in pieces. A batch is judged at once, with what came before it. Rows are judged
together, at the hundredth or when the writer closes. Once 100 records have passed, the key is never
refused, except in batches that go on holding only whole numbers: ascending ids start small.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import WITH_SCHEMA, SchemaError, quoted
from ...schema.dtypes import Array
from .values import EXACT_IN_FLOAT32, FlatColumn

_JUDGED_RECORDS = 100
# Any column has close neighbours once it is long enough, so only this many values are compared.
_JUDGED_VALUES = 100_000
# Every larger double is whole, and none of them is an id or a time.
_INT64_LIMIT = 2.0**63
# Keys may come from the data, such as words. Past this many, a key is watched only from its first
# large value on, so that memory stays bounded.
_MAX_KEYS = 1 << 14


class FloatRule:
    """Applies the rule to the context features of one writer, or to its feature lists.

    It is off for a lone record, which is no column.
    """

    def __init__(self, has_steps: bool, is_on: bool) -> None:
        self.is_on = is_on
        self._place = "the schema's sequences" if has_steps else "the schema"
        # An item for each record so far: a float, or `_telling_values`.
        self._seen: dict[str, list[Any]] = {}
        self._has_lists: set[str] = set()
        self.passed: set[str] = set()

    def check_row(self, key: str, doubles: float | Array, is_scalar: bool = True) -> None:
        if key in self.passed or not self.is_on:
            return
        if not is_scalar:
            self._has_lists.add(key)
        if isinstance(doubles, np.ndarray):
            doubles = _telling_values(doubles)
        if key in self._seen or len(self._seen) < _MAX_KEYS or np.any(_is_large(doubles)):
            (seen := self._seen.setdefault(key, [])).append(doubles)
            if len(seen) >= _JUDGED_RECORDS:
                del seen[_JUDGED_RECORDS:]  # A refused key's later rows get the same error.
                self._judge(key, seen)
                self.passed.add(key)

    def check_column(self, key: str, column: FlatColumn, is_row: bool) -> None:
        """For a batch, or for the feature list of one row."""
        if key in self.passed:
            return
        if is_row:
            self.check_row(key, column.values, not np.count_nonzero(column.counts != 1))
            return
        seen = [*self._seen.get(key, ()), _telling_values(column.values)]
        is_whole = self._judge(key, seen, column)
        records = len(column.counts if column.step_counts is None else column.step_counts)
        seen += [0.0] * (min(records, _JUDGED_RECORDS) - 1)
        self._seen[key] = seen if len(seen) < _JUDGED_RECORDS else [0.0] * _JUDGED_RECORDS
        if len(seen) >= _JUDGED_RECORDS and not is_whole:
            self.passed.add(key)

    def finish(self) -> None:
        """Judge the keys that have had too few rows, or whose refusal the caller passed over."""
        for key, seen in self._seen.items():
            if key not in self.passed:
                self._judge(key, seen)

    def _judge(self, key: str, seen: list[Any], batch: FlatColumn | None = None) -> bool:
        """Raise if the values are ruined, and otherwise return whether they are all whole."""
        values = _telling_values(np.concatenate(seen, axis=None, dtype=np.float64))
        large = values[_is_large(values)]
        is_whole, changed = _are_whole(values), large[large != large.astype(np.float32)]
        if not len(changed) or not (is_whole or _are_crowded(large)):
            return is_whole
        value, is_scalar, record = changed[0], key not in self._has_lists, None
        if batch is not None:
            is_scalar = batch.rows is None and bool(np.all(batch.counts == 1))
            record = batch.record_of(int(np.argmax(batch.values == value)))
        entry = f"RawFeature([], 'float64'{'' if is_scalar else ', sequence=True'})"
        # From 2**53 on, a double may itself be a rounded integer, so int64 does not take it.
        if is_whole and np.abs(large).max() < 2**53:
            entry = "RaggedFeature('int64')"
        raise SchemaError(
            f"{quoted(key)} holds {'whole numbers' if is_whole else 'large numbers close together'}"
            f", and floats are stored as float32, where {int(value) if is_whole else value} would "
            f"become {int(np.float32(value))}. To keep them, put {quoted(key)}: tfr.{entry} in "
            f"{self._place}. To let them round, give the key the dtype 'float32' there."
            + WITH_SCHEMA,
            key=key,
            record=record,
        )


def _telling_values(doubles: Array) -> Array:
    """Those that the verdict depends on: the large ones, and a fraction if any is not whole."""
    # Most columns show a fraction at once, which saves a pass over the rest.
    is_whole = _are_whole(doubles[:16]) and _are_whole(doubles[16:])
    doubles = doubles if is_whole else doubles[:_JUDGED_VALUES]
    if np.abs(doubles).max(initial=0) <= EXACT_IN_FLOAT32:
        return np.array([0.0 if is_whole else 0.5])
    is_whole &= not np.any(np.isfinite(doubles) & (np.abs(doubles) >= _INT64_LIMIT))
    return np.append(doubles[_is_large(doubles)], 0.0 if is_whole else 0.5)


def _is_large(doubles: Any) -> Any:
    return (abs(doubles) > EXACT_IN_FLOAT32) & (abs(doubles) < _INT64_LIMIT)


def _are_whole(doubles: Array) -> bool:
    """A NaN does not count against that, since it often marks a gap among integers."""
    is_fraction = doubles != np.trunc(doubles)
    return not np.count_nonzero(is_fraction) or bool(np.isnan(doubles[is_fraction]).all())


def _are_crowded(large: Array) -> bool:
    ordered = np.unique(np.abs(large))
    is_close = np.diff(ordered) < np.spacing(ordered[:-1].astype(np.float32))
    return bool(is_close.any() and is_close.mean() >= 0.1)
