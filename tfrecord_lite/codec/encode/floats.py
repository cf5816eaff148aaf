"""Rounding doubles to float32, the only floats that a record holds, unless that would ruin them.

Measurements may round. Ids and times may not, and no single float tells which it is, so the rule is
about a key's column. It is refused if

- all its values are whole numbers, and float32 would change one; or
- of its values beyond 2**24, a tenth are closer to the next than float32 can tell apart.

A column may come in pieces. A batch is judged at once, with what came before it. Rows are judged
together, at the hundredth or when the writer closes. Once 100 records have passed, the key is never
refused, except in batches that go on holding only whole numbers: ascending ids start small.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from ...errors import SchemaError, quoted
from ...schema.dtypes import Array
from .columns import FlatColumn
from .values import EXACT_IN_FLOAT32, named, to_floats

_JUDGED_RECORDS = 100
# Any column has close neighbours once it is long enough, so only this many values are compared.
_JUDGED_VALUES = 100_000
# Every larger double is whole, and none of them is an id or a time.
_INT64_LIMIT = 2.0**63
# Keys may come from the data, such as words. Past this many, a key is watched only from its first
# large value on, so that memory stays bounded.
_MAX_KEYS = 1 << 16
_NO_VALUES = np.empty(0)


@dataclass(slots=True)
class _Seen:
    """What a key has held so far. `large` has its values beyond 2**24."""

    records: int = 0
    is_whole: bool = True
    is_scalar: bool = True
    was_refused: bool = False
    large: Array = field(default_factory=lambda: _NO_VALUES)

    def add(self, doubles: Array, rounded: Array) -> None:
        # Most columns show a fraction at once, which saves a pass over the rest.
        self.is_whole = self.is_whole and _are_whole(doubles[:16]) and _are_whole(doubles[16:])
        if not self.is_whole:
            doubles, rounded = doubles[:_JUDGED_VALUES], rounded[:_JUDGED_VALUES]
        if np.abs(rounded).max(initial=0) < EXACT_IN_FLOAT32:
            return
        sizes = np.abs(doubles)
        self.is_whole &= not np.any((sizes >= _INT64_LIMIT) & (sizes < math.inf))
        is_large = (sizes > EXACT_IN_FLOAT32) & (sizes < _INT64_LIMIT)
        large = np.concatenate([self.large, doubles[is_large]], dtype=np.float64)
        if len(large) > _JUDGED_VALUES and self.is_whole:
            large = large[large != large.astype(np.float32)]
        self.large = large[:_JUDGED_VALUES]

    def ruined_value(self) -> float | None:
        """A value that shows why the column is refused, or None if it may round."""
        if not len(self.large):
            return None
        changed = self.large[self.large != self.large.astype(np.float32)]
        if not len(changed):
            return None
        if not self.is_whole:
            ordered = np.unique(np.abs(self.large))
            is_close = np.diff(ordered) < np.spacing(ordered[:-1].astype(np.float32))
            if not is_close.any() or is_close.mean() < 0.1:
                return None
        return float(changed[0])


class FloatRule:
    """Applies the rule to the context features of one writer, or to its feature lists."""

    def __init__(self, has_steps: bool) -> None:
        self._has_steps = has_steps
        self._watched: dict[str, _Seen] = {}
        self.passed: set[str] = set()

    def watch_scalar(self, key: str, value: float) -> None:
        """`round_list` for a row's lone float, which is serialized elsewhere."""
        if key in self.passed or EXACT_IN_FLOAT32 < abs(value) < math.inf:
            self.round_list(key, np.array([value]))
            return
        if (seen := self._watched.get(key)) is None:
            self._keep(key, seen := _Seen())
        if seen.is_whole and not value.is_integer() and math.isfinite(value):
            seen.is_whole = False
        self._count_row(key, seen)

    def round_list(self, key: str, doubles: Array) -> Array:
        """The float32 of one row's values."""
        rounded = to_floats(doubles)
        if key not in self.passed:
            seen = self._watched.get(key) or _Seen()
            seen.add(doubles, rounded)
            seen.is_scalar &= len(doubles) == 1
            self._keep(key, seen)
            self._count_row(key, seen)
        return rounded

    def round_column(self, key: str, column: FlatColumn, is_row: bool) -> Array:
        """The float32 of a batch's column, or of the feature list of one row."""
        doubles = column.values
        try:
            rounded = to_floats(doubles)
        except SchemaError as error:
            largest = np.where(np.isfinite(doubles), np.abs(doubles), 0).argmax()
            raise named(error, key, column.record_of(int(largest))) from None
        if key not in self.passed:
            # A batch that is refused is not written, so it must leave no trace.
            seen = replace(self._watched.get(key) or _Seen())
            seen.add(doubles, rounded)
            if len(seen.large):
                seen.is_scalar &= column.rows is None and not np.count_nonzero(column.counts != 1)
            if is_row:
                self._keep(key, seen)
                self._count_row(key, seen)
            else:
                self._count_batch(key, seen, column)
        return rounded

    def finish(self) -> None:
        """Judge the keys that had too few rows, unless their error was already raised."""
        for key, seen in self._watched.items():
            if not seen.was_refused and (value := seen.ruined_value()) is not None:
                raise self._error(key, seen, value)

    def _keep(self, key: str, seen: _Seen) -> None:
        if len(seen.large) or key in self._watched or len(self._watched) < _MAX_KEYS:
            self._watched[key] = seen

    def _count_row(self, key: str, seen: _Seen) -> None:
        seen.records += 1
        if seen.records < _JUDGED_RECORDS:
            return
        if (value := seen.ruined_value()) is not None:
            seen.was_refused = True
            raise self._error(key, seen, value)
        self._let_pass(key)

    def _count_batch(self, key: str, seen: _Seen, column: FlatColumn) -> None:
        if (value := seen.ruined_value()) is not None:
            places = np.flatnonzero(column.values == value)
            raise self._error(key, seen, value, column.record_of(places[0]) if len(places) else 0)
        seen.records += len(column.counts if column.step_counts is None else column.step_counts)
        if seen.records < _JUDGED_RECORDS or seen.is_whole:
            self._keep(key, seen)
        else:
            self._let_pass(key)

    def _let_pass(self, key: str) -> None:
        self.passed.add(key)
        self._watched.pop(key, None)

    def _error(self, key: str, seen: _Seen, value: float, record: int | None = None) -> SchemaError:
        problem = "whole numbers" if seen.is_whole else "large numbers that lie close together"
        # From 2**53 on, a double may itself be a rounded integer, so int64 does not take it.
        if seen.is_whole and np.abs(seen.large).max() < 2**53:
            entry = "RaggedFeature('int64')"
        else:
            entry = f"RawFeature([], 'float64'{'' if seen.is_scalar else ', sequence=True'})"
        place = "the schema's sequences" if self._has_steps else "the schema"
        shown = int(value) if seen.is_whole else value
        return SchemaError(
            f"{quoted(key)} holds {problem}, and floats are stored as float32, where {shown} would "
            f"become {int(np.float32(value))}. To keep them, put {quoted(key)}: tfr.{entry} in "
            f"{place}. To let them round, give the key the dtype 'float32' there.",
            key=key,
            record=record,
        )


def _are_whole(doubles: Array) -> bool:
    """A NaN does not count against that, since it often marks a gap among integers."""
    is_fraction = doubles != np.trunc(doubles)
    return not np.count_nonzero(is_fraction) or bool(np.isnan(doubles[is_fraction]).all())
