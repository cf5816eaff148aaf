"""From the schema of episodes to the keys that have steps, and to the decoder of single steps."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ...errors import SchemaError, did_you_mean, listing, quoted
from ...schema import features
from ...schema.dtypes import Array, Kind
from ...schema.schema import Schema
from ..decode.columns import (
    BlobColumn,
    Column,
    FixedLenColumn,
    PaddedColumn,
    Values,
    VarLenColumn,
    in_rows_of,
)
from ..decode.decoder import Decoder
from ..decode.table import FeatureTable, KeyRequest

PAD_SUFFIX = ":is_pad"
# The steps that a key gives, relative to the current one.
Window: TypeAlias = tuple[int, ...]

_THIS_STEP = (0,)
_MAX_OFFSET = 1 << 31


class StoredKey(NamedTuple):
    """A key of the records, and how its value divides into steps.

    Attributes:
        storage: "repeated" has no steps. "feature_list" has a Feature for each. "list" is one list
            for the episode, and "raw" one string that holds an array.
        partitions: What divides the list's values, or the array's bytes. The outermost is first.
        declared_steps: The number of steps, if the schema gives it.
    """

    request: KeyRequest
    storage: Literal["repeated", "feature_list", "list", "raw"]
    partitions: tuple[features.Partition, ...] = ()
    declared_steps: int | None = None


@dataclass
class StepColumn(Column[features.Feature]):
    """One step's value, or a window of them, from a column that gives a row of steps."""

    steps: Column[Any]
    window: Window | None

    def requests(self) -> list[KeyRequest]:
        return self.steps.requests()

    def decode(self, table: FeatureTable) -> Values:
        rows: Any = self.steps.decode(table)
        if self.window is None:
            return rows.values  # type: ignore[no-any-return]
        return in_rows_of(rows.values, len(self.window), np.int64)

    def declared_bytes(self) -> int:
        return (self._fixed_bytes() or self.steps.declared_bytes()) * len(self.window or _THIS_STEP)

    def may_expand(self) -> bool:
        return self.steps.may_expand() and not self._fixed_bytes()

    def _fixed_bytes(self) -> int | None:
        """The size of a step, if it is one blob whose size the schema gives."""
        steps = self.steps
        if not isinstance(steps, BlobColumn) or (steps.has_steps and steps.feature.sequence):
            return None
        return steps.codec.fixed_bytes()

    def decoded_bytes(self, table: FeatureTable) -> Array:
        return self.steps.decoded_bytes(table)

    def to_batch(self, values: Any) -> dict[str, Any]:
        return self.steps.to_batch(values) if self._is_sparse() else super().to_batch(values)

    def to_records(self, values: Any) -> Iterable[Any]:
        return self.steps.to_records(values) if self._is_sparse() else super().to_records(values)

    def _is_sparse(self) -> bool:
        return self.has_steps and isinstance(self.steps, VarLenColumn)


class StepDecoder(Decoder):
    """Decodes the short episodes that `assembling` makes.

    Attributes:
        episodes: The decoder of whole episodes.
        windows: The user's `offsets`, by column.
        stored: Each key to read, with its window. Those that have no steps come first.
    """

    def __init__(self, episodes: Decoder, offsets: Any, prefix: str) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f"prefix is the start of the keys that have steps, not {prefix!r}")
        self.episodes, self.prefix = episodes, prefix
        stepped = [column.name for column in episodes.columns if _has_steps(column, prefix)]
        if not stepped:
            raise _no_steps_error(episodes, prefix)
        self.windows = _to_windows(offsets, stepped)
        columns, stored = [], []
        for column in episodes.columns:
            window = self.windows.get(column.name)
            if column.name in stepped:
                steps, keys = _divide(column)
                column = StepColumn(column.name, steps.feature, steps.has_steps, steps, window)
            else:
                keys = list(_repeated(column.requests()))
            columns.append(column)
            stored += [(key, window or _THIS_STEP) for key in keys]
            if window:
                flags = features.FixedLenFeature([len(window)], bool)
                columns.append(FixedLenColumn(column.name + PAD_SUFFIX, flags, False))
        self.stored = _distinct(stored)
        super().__init__(columns, is_inferred=episodes.is_inferred)
        self.require_distinct_names()

    @property
    def schema(self) -> Schema:
        """The features that store one step, with its windows, as a record of its own."""
        groups: list[dict[str, features.Feature]] = [{}, {}]
        for column in self.columns:
            feature, has_steps = column.feature, column.has_steps
            if isinstance(column, StepColumn):
                feature, has_steps = _in_window(_one_step(column.steps), column.window)
            groups[has_steps][column.name] = feature
        return Schema(*groups)


def _one_step(column: Column[Any]) -> features.Feature:
    """The feature of one item, in a column that gives a row of steps."""
    feature = column.feature
    if isinstance(feature, features.FixedLenSequenceFeature):
        return features.FixedLenFeature(feature.shape, feature.dtype)
    if column.has_steps:
        return feature
    if isinstance(feature, features.BlobFeature):
        return replace(feature, sequence=False)  # type: ignore[call-arg]
    partitions = getattr(feature, "partitions", ())
    if all(isinstance(each, features.UniformRowLength) for each in partitions):
        return features.FixedLenFeature([each.length for each in partitions], feature.dtype)
    if feature.element and len(partitions) == 1:
        return replace(feature.element, sequence=True)
    return replace(feature, partitions=partitions[1:])


def _in_window(feature: features.Feature, window: Window | None) -> tuple[features.Feature, bool]:
    """The feature of a window of such steps, and whether that is a feature list."""
    if window and isinstance(feature, features.FixedLenFeature):
        return features.FixedLenFeature([len(window), *feature.shape], feature.dtype), False
    if window and isinstance(feature, features.BlobFeature) and not feature.sequence:
        return replace(feature, sequence=True), False  # type: ignore[call-arg]
    return feature, bool(window)


def _has_steps(column: Column[Any], prefix: str) -> bool:
    folder = prefix.rstrip("/")
    return column.has_steps or not folder or f"{column.name}/".startswith(f"{folder}/")


def _no_steps_error(episodes: Decoder, prefix: str) -> SchemaError:
    names = [column.name for column in episodes.columns]
    return SchemaError(
        f"the schema has no feature list, and no key under {quoted(prefix.rstrip('/') + '/')}. "
        f"It has {listing(names) or 'no key'}. Give the prefix of the keys that have steps."
    )


def _to_windows(offsets: Any, stepped: list[str]) -> dict[str, Window]:
    if not isinstance(offsets, Mapping | None):
        raise TypeError(f"offsets is a dict from keys to lists of ints, not {offsets!r}")
    windows = {}
    for key, given in (offsets or {}).items():
        if key not in stepped:
            raise SchemaError(
                f"offsets names {quoted(str(key))}, but the keys that have steps are "
                f"{listing(stepped)}.{did_you_mean(str(key), stepped)}",
                key=str(key),
            )
        try:
            windows[key] = window = tuple(map(operator.index, given))
        except TypeError:
            raise TypeError(f"the offsets of {key!r} are a list of ints, not {given!r}") from None
        if not window or max(map(abs, window)) >= _MAX_OFFSET:
            raise ValueError(f"the offsets of {key!r} must name at least one step, within 2**31")
    return windows


def _divide(column: Column[Any]) -> tuple[Column[Any], list[StoredKey]]:
    """A column that gives a row with any number of steps, and the keys that it reads."""
    feature, (request, *others) = column.feature, column.requests()
    if column.has_steps:
        lists = [StoredKey(each, "feature_list") for each in column.requests() if each.has_steps]
        return column, [*lists, *_repeated(each for each in others if not each.has_steps)]
    if isinstance(feature, features.FixedLenFeature):
        count, *shape = feature.shape or (1,)
        any_count = features.FixedLenSequenceFeature(shape, feature.dtype)
        stored = StoredKey(request, "list", _rows_of(shape), count)
        return PaddedColumn(column.name, any_count, False), [stored]
    if isinstance(feature, features.FixedLenSequenceFeature):
        return column, [StoredKey(request, "list", _rows_of(feature.shape))]
    if isinstance(feature, features.RaggedFeature):
        return column, list(_ragged_keys(column, feature.partitions))
    if isinstance(column, VarLenColumn) or getattr(feature, "sequence", False):
        return column, [StoredKey(request, "list"), *_repeated(others)]
    if isinstance(feature, features.RawFeature) and _has_even_steps(feature):
        sizes: Any = feature.shape
        each = features.RawFeature(sizes[1:], feature.dtype, sequence=True)
        rows = _rows_of([*sizes[1:], feature.dtype.itemsize])
        stored = StoredKey(request, "raw", rows, None if others or sizes[0] == -1 else sizes[0])
        return replace(column, feature=each), [stored]
    raise SchemaError(
        f"{quoted(column.name)} is a {feature!r}, which cannot be read one step at a time. If it "
        "has one value for each step, pass sequence=True. Otherwise leave it out of the schema.",
        key=column.name,
    )


def _rows_of(shape: Iterable[int]) -> tuple[features.Partition, ...]:
    return (features.UniformRowLength(math.prod(shape)),)


def _repeated(requests: Iterable[KeyRequest]) -> Iterator[StoredKey]:
    return (StoredKey(KeyRequest(request.key, Kind.NONE), "repeated") for request in requests)


def _ragged_keys(
    column: Column[Any], partitions: tuple[features.Partition, ...]
) -> Iterator[StoredKey]:
    """The values, and each list of row lengths, which the partitions before it divide in turn."""
    yield StoredKey(column.requests()[0], "list", partitions)
    for depth, partition in enumerate(partitions):
        if isinstance(partition, features.RowLengths):
            yield StoredKey(KeyRequest(partition.key, Kind.INT), "list", partitions[:depth])
        elif isinstance(partition, features.KeyedPartition):
            raise SchemaError(
                f"{quoted(column.name)} is divided by {type(partition).__name__}, which counts "
                "from the start of the episode. Steps can be read under RowLengths.",
                key=column.name,
            )


def _has_even_steps(feature: features.RawFeature) -> bool:
    """Whether it is a plain array whose first axis is the steps, and whose others are known."""
    if feature.compression or isinstance(feature.shape, str) or not feature.shape:
        return False
    return all(isinstance(size, int) and size > 0 for size in feature.shape[1:])


def _distinct(stored: list[tuple[StoredKey, Window]]) -> list[tuple[StoredKey, Window]]:
    """Each key once, since a short episode can hold it only once."""
    by_key: dict[tuple[str, bool], tuple[StoredKey, Window]] = {}
    for key, window in sorted(stored, key=lambda pair: pair[0].storage != "repeated"):
        pair = key, _THIS_STEP if key.storage == "repeated" else window
        if by_key.setdefault((key.request.key, key.request.has_steps), pair) != pair:
            raise SchemaError(
                f"the schema reads {quoted(key.request.key)} twice, with other steps or offsets "
                "each time. Keep one of the two.",
                key=key.request.key,
            )
    return list(by_key.values())
