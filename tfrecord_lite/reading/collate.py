"""From decoded columns to the user's records and batches, by way of any transforms.

A transform works on single records, which are then stacked again. So are the records of a *mixture*
of parts that differ in their schemas or transforms. How a key is stacked, its *layout*, must not
depend on which records happen to share a batch. So the transforms are first tried on a *sample* of
a few records, and those *trials* settle every layout.
"""

from __future__ import annotations

import hashlib
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, repeat
from typing import Any, TypeAlias

import numpy as np

from ..codec.decode.columns import LENGTH_SUFFIX, Column, PaddedColumn, ragged
from ..codec.decode.decoder import Decoded, Decoder, PayloadDecoder, concatenate, concatenate_values
from ..errors import SchemaError, TFRecordError, did_you_mean, error_about, listing, quoted
from ..inference.schemas import decoder_for, open_cursor
from ..records.blocks import merge
from ..records.decoding import ORIGIN_PATH, ORIGIN_RECORD, MixedDecoder, decode_valid
from ..records.frame_reader import Framing
from ..records.numbered import Records
from ..schema.dtypes import Array, object_array
from ..schema.features import BlobFeature
from ..schema.ragged import Ragged, Sparse, row_ids
from .options import Settings
from .sources import OpenSource, Part, Transform, apply_transform

Layout: TypeAlias = Callable[[list[Any]], Any]
# A record as it was decoded, and what the transforms made of it.
Trial: TypeAlias = tuple[Any, Any]

# A sample is chosen among the first records: at least 3, and then up to either of these limits.
_FEWEST_CANDIDATES, _CANDIDATES, _CANDIDATE_BYTES = 3, 1000, 16 << 20
# Of records by number, the smallest and the largest of this many come first.
_SIZES_TO_COMPARE = 1 << 16
# It has the extremes of up to this many lists, and this many other records.
_MOST_LISTS, _OTHERS = 12, 6
# Of parts that agree, this many are sampled.
_SAMPLED_PARTS = 8
_MIXTURE_REMEDY = (
    "Give them one schema, or make each a Dataset whose transform gives the same columns."
)
_NUMBERS = np.number, np.bool_
# Trials borrow the global random generators, so threads must take turns.
_TRIAL_LOCK = threading.RLock()


class Record(dict[str, Any]):
    """A record that knows which collator stacks it, so that a DataLoader needs no `collate_fn`."""

    __slots__ = ("collator",)
    collator: Collator

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass
class ColumnLayout:
    """The layout of a column of the schema. Its values for no records show their type."""

    column: Column[Any]
    empty: Any

    def __call__(self, items: list[Any]) -> Any:
        if isinstance(self.empty, Ragged) and not isinstance(items[0], Sparse):
            return _joined(items, self.empty.row_splits.dtype)
        is_flat = isinstance(self.empty, np.ndarray) and self.empty.ndim == 1
        return object_array(items) if is_flat and self.empty.dtype == object else _stack(items)


class Collator:
    """Turns the columns that its `decoder` gives into the user's records and batches.

    Args:
        parts: Whose records these are. Those that agree are decoded as one.
        transform: Maps each record, after the part's own.
        batch_transform: Maps each batch.
        ragged: Keys whose length varies after the transforms, whatever the sample shows.
        stack: With False, a batch is a list of records.
        framing: How to take the sample, if files stand in for a part's records.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        ragged: Iterable[str] | None = None,
        stack: bool = True,
        *,
        framing: Framing = Framing(),  # noqa: B008
    ) -> None:
        require_callable("transform", transform)
        require_callable("batch_transform", batch_transform)
        if any(part.origin and isinstance(part.decoder, PayloadDecoder) for part in parts):
            raise ValueError("origin=True adds keys, and payloads have none: read them as features")
        self._is_mixture = not all(map(parts[0].is_like, parts[1:]))
        self.decoder, self._parts = parts[0].decoder, parts[:_SAMPLED_PARTS]
        if self._is_mixture:
            part_of_file = row_ids(np.array([len(part.records.files) for part in parts]))
            self.decoder = MixedDecoder([part.decoder for part in parts], part_of_file)
            self._parts = parts
        self._transform, self._batch_transform = transform, batch_transform
        self._stacks, self._framing = stack, framing
        # A further transform may rename what a Dataset's own has made.
        inherited = [key for part in parts for key in part.ragged if transform is None]
        self._ragged = to_keys(ragged) + inherited
        # Whether each record goes through `transformed`.
        self._by_record = self._is_mixture or (parts[0].transform, transform) != (None, None)
        # Whether a batch is just the decoded columns, which no code of the user's has seen.
        self.keeps_columns = stack and not self._by_record and batch_transform is None
        if self._is_mixture:
            self._require_same_columns()

    def records(self, decoded: Decoded) -> Iterator[Any]:
        records = _to_records(self.decoder, decoded)
        if self._is_mixture:
            return map(self.transformed, records, np.asarray(decoded.columns[1]).tolist())
        return map(self.transformed, records) if self._by_record else records

    def batch(self, decoded: Decoded) -> Any:
        batch: Any
        if not self._stacks:
            batch = list(map(_scalars_as_arrays, self.records(decoded)))
        elif self._by_record:
            batch = self(self.records(decoded))
        else:
            batch = self.decoder.to_batch(decoded)
            batch = batch | decoded.origin if decoded.origin else batch
        if self._batch_transform is None:
            return batch
        return apply_transform(self._batch_transform, batch, "batch_transform", "batch")

    def step(self, step: tuple[Decoded, tuple[int, ...] | None]) -> tuple[int, Any]:
        """The size and the batch of a loader's records, from those and the seed for `seeded`."""
        decoded, seed = step
        with nullcontext() if seed is None or self.keeps_columns else seeded(seed):
            return len(decoded), self.batch(decoded) if len(decoded) else None

    def __call__(self, records: Iterable[Any]) -> Any:
        """Stack records that `records` or `transformed` gave."""
        layouts, decoder = self._layouts, self._parts[0].decoder
        records = list(records)
        return _stacked(records, "", layouts) if records else decoder.to_batch(decoder.empty())

    def marked(self, record: Any) -> Any:
        """A plain dict as a `Record`, and anything else as it is."""
        if type(record) in (dict, Record):
            record = Record(record)
            record.collator = self
        return record

    def transformed(self, record: Any, part: int = 0) -> Any:
        """A record of this part, after all the transforms. It is `marked` if it may be stacked."""
        for transform in self._parts[part].transform, self._transform:
            if transform is not None:
                record = apply_transform(transform, record)
        return self.marked(record) if self._stacks else record

    @cached_property
    def samples(self) -> list[Decoded | None]:
        """One for each part. They are tried only in the processes that make batches."""
        is_tried = self._is_mixture or (self._by_record and self._stacks)
        return [_sample_of(part, self._framing) for part in self._parts if is_tried]

    def _trials(self, part: int) -> list[Trial]:
        """The same in every process and run. An error is left for the real pass to raise."""
        sample, trials = self.samples[part], []
        with _TRIAL_LOCK, seeded(()):
            for record in _to_records(self._parts[part].decoder, sample) if sample else ():
                with suppress(Exception):
                    before = dict(record) if isinstance(record, dict) else {}
                    trials.append((before, self.transformed(record, part)))
        return trials

    @cached_property
    def _layouts(self) -> dict[str, Layout]:
        """The layout of each value, by its name in `_leaves`. Others are stacked as they come."""
        columns: dict[str, ColumnLayout] = {}
        for part in self._parts:  # A key that varies in length in any part does so in a mixture.
            uneven = {k: each for k, each in columns.items() if isinstance(each.empty, Ragged)}
            columns |= _column_layouts(part.decoder) | uneven
        if not self._by_record:
            return dict(columns)
        tried: dict[str, list[Trial]] = {}
        for before, after in chain.from_iterable(map(self._trials, range(len(self.samples)))):
            for name, value in _leaves(after):
                tried.setdefault(name, []).append((before.get(name), value))
        for key in self._ragged:
            if tried and key not in tried:
                raise ValueError(
                    f"ragged names {quoted(key)}, but the transform gives {listing(list(tried))}."
                    f"{did_you_mean(key, list(tried))}"
                )
        return {
            name: _layout(name, pairs, columns.get(name), name in self._ragged)
            for name, pairs in tried.items()
        }

    def _require_same_columns(self) -> None:
        """Compare a record of each part."""
        found = [
            (part.place, _describe(part.decoder, *trials[0]))
            for number, part in enumerate(self._parts)
            if (trials := self._trials(number))
        ]
        for place, columns in found[1:]:
            first, expected = found[0]
            if odd := sorted(columns.keys() ^ expected.keys()):
                problem = f"only one of the sources {first} and {place} has {listing(odd)}."
                raise SchemaError(f"{problem} {_MIXTURE_REMEDY}", key=odd[0])
            for key, (kind, shape) in columns.items():
                expected_kind, expected_shape = expected[key]
                is_other_size = None not in shape + expected_shape and shape != expected_shape
                if (kind, len(shape)) != (expected_kind, len(expected_shape)) or is_other_size:
                    raise error_about(
                        key,
                        f"is {expected_kind} of shape {expected_shape} in source {first}, but "
                        f"{kind} of shape {shape} in source {place}. {_MIXTURE_REMEDY}",
                    )


def collator_for(
    source: OpenSource,
    settings: Settings,
    schema: Any,
    sample: int | None,
    *args: Any,
    **options: Any,
) -> Collator:
    """The collator for a call's `schema` and `sample`. The other arguments are its own."""
    parts = [part.with_schema(schema)._replace(origin=settings.origin) for part in source.parts]
    if not parts:
        decoder = decoder_for(source.data, schema, settings.framing, sample)
        parts = [source.as_part(decoder, settings.origin)]
    collator = Collator(parts, *args, **options, framing=settings.framing)
    _ = collator.samples  # Before a pipe is used up, and not once in each worker.
    return collator


def _describe(decoder: Decoder, before: Any, after: Any) -> dict[str, tuple[str, list[int | None]]]:
    """The type and shape of each value of a trial. A size is None unless the schema fixes it."""
    described, columns = {}, _column_layouts(decoder)
    for name, value in _leaves(after):
        column = columns[name].empty if name in columns and before.get(name) is value else None
        kind, shape = type(value).__name__, list[int | None]()
        if isinstance(value, Ragged | Sparse):
            kind, shape = f"{kind} {value.values.dtype}", [None]
        elif isinstance(value, int | float):
            kind = str(np.asarray(value).dtype)
        elif hasattr(value, "dtype"):
            is_fixed = isinstance(column, np.ndarray) and column.ndim == value.ndim + 1
            kind = str(value.dtype).removeprefix("torch.")
            shape = list(value.shape) if is_fixed else [None] * value.ndim
        described[name] = kind, shape
    return described


def _column_layouts(decoder: Decoder) -> dict[str, ColumnLayout]:
    pairs = zip(decoder.columns, decoder.empty().columns, strict=False)
    return {column.name: ColumnLayout(column, values) for column, values in pairs}


def require_callable(name: str, function: object) -> None:
    if not (function is None or callable(function)):
        raise TypeError(f"{name} must be callable, not {function!r}")


def to_keys(ragged: Iterable[str] | None) -> list[str]:
    """The `ragged` argument as a list."""
    if isinstance(ragged, str) or not isinstance(ragged, Iterable | None):
        raise TypeError(f"ragged is a list of keys, not {ragged!r}")
    return list(map(str, ragged or ()))


def _to_records(decoder: Decoder, decoded: Any) -> Iterator[Any]:
    """The records of a decoded block, with the keys of its `origin` if it has one."""
    records = decoder.to_records(decoded)
    if not decoded.origin:
        return records
    origins = map(zip, repeat(list(decoded.origin)), zip(*decoded.origin.values(), strict=True))
    return (record | dict(origin) for record, origin in zip(records, origins, strict=True))


def empty(decoder: Decoder, origin: bool = False) -> Decoded:
    """Columns of the right types with no records."""
    columns = {ORIGIN_PATH: np.empty(0, object), ORIGIN_RECORD: np.empty(0, np.int64)}
    return replace(decoder.empty(), origin=columns if origin else None)


@contextmanager
def seeded(seed: tuple[int, ...]) -> Iterator[None]:
    """Seed `random`, `numpy.random` and torch from these numbers, and restore them afterwards."""
    # Each gets its own words. All three are Mersenne Twisters, and could draw the same numbers.
    words = np.frombuffer(hashlib.sha256(repr(list(map(int, seed))).encode()).digest(), "<u4")
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    states = random.getstate(), np.random.get_state(False), generator and generator.get_state()
    random.seed(int(words[0]) << 32 | int(words[1]))
    np.random.seed(words[2:4])
    if generator:
        generator.manual_seed(int(words[4]))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if generator:
            generator.set_state(states[2])


def _sample_of(part: Part, framing: Framing) -> Decoded | None:
    """A few of the first records: the shortest and longest of each list, and some others.

    Only the lists are decoded to choose them. Errors are left for the real pass to raise.
    """
    source, decoder = part.records, part.decoder
    if isinstance(source, Records) and len(source):  # Their sizes are known without reading.
        spread = np.arange(0, len(source), len(source) // _SIZES_TO_COMPARE + 1)
        sizes, first = source.size_of(spread), np.arange(min(len(source), _CANDIDATES))
        source = source.select(np.append(spread[[sizes.argmin(), sizes.argmax()]], first))
    names = [
        name
        for name, own in _column_layouts(decoder).items()
        if isinstance(own.empty, Ragged)
        and not isinstance(getattr(own.column.feature, "element", own.column.feature), BlobFeature)
    ]
    lists = decoder.only(names[:_MOST_LISTS]) if names else PayloadDecoder()
    valid, sample = list[Any](), list[Decoded]()
    with suppress(TFRecordError), open_cursor(source, replace(framing, recovers=True)) as cursor:
        taken = [*cursor.take(_FEWEST_CANDIDATES), *cursor.take(_CANDIDATES, _CANDIDATE_BYTES)]
        valid.extend(decode_valid(taken, lists))
    if not valid:
        return None
    blocks, decoded = zip(*valid, strict=True)
    block, columns = merge(blocks), concatenate(decoded).columns
    lengths = [block.payloads.lengths, *(c.lengths for c in columns if isinstance(c, Ragged))]
    extremes = [row for each in lengths for row in (each.argmin(), each.argmax())]
    rows = np.unique([*extremes, *np.linspace(0, len(block) - 1, _OTHERS, dtype=int)])
    with suppress(TFRecordError):
        sample.extend(each for _, each in decode_valid([block[rows]], decoder, part.origin))
    return concatenate(sample) if sample else None


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values that are stacked, with names such as `target/boxes`, or `0` in a tuple."""
    if isinstance(value, Mapping) or (isinstance(value, tuple) and not name):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, _inner_name(name, key))
    else:
        yield name, value


def _inner_name(name: str, key: object) -> str:
    return f"{name}/{key}" if name else str(key)


def _layout(name: str, trials: list[Trial], own: ColumnLayout | None, is_ragged: bool) -> Layout:
    """How to stack a key, from its values before and after the transforms and its `own` column."""
    before, after = map(list, zip(*trials, strict=True))
    unchanged = [old is new for old, new in trials]
    if not all(map(_is_array_like, after)):
        if any(map(_is_array_like, after)):  # Such as arrays and None.
            return object_array
        return own if own and all(unchanged) else _stack
    arrays = list(map(_to_array, after))
    like = next((array for array in arrays if array.size), arrays[0])
    if numbers := {each.dtype for each in arrays if each.size and each.dtype.kind in "biufc"}:
        like = like.astype(np.result_type(like, *numbers))
    elif not like.size and isinstance(after[0], list):  # `[]` must not make later ints floats.
        like = like.astype(np.int64)
    column = own.empty if own else None
    # Arrays of open shape, such as images, whose column holds them as objects.
    is_flat = isinstance(column, np.ndarray) and column.ndim == 1
    is_list = is_flat and isinstance(before[0], np.ndarray)
    if own and isinstance(own.column, PaddedColumn) and _are_steps(after, own.empty):
        return own
    if len({array.shape for array in arrays}) == 1 and not (is_ragged and like.ndim):
        # Values that come out as they went in, if only at times, keep the type of their column.
        was_uneven = len({getattr(value, "shape", None) for value in before}) > 1
        if not (is_list or isinstance(column, Ragged)) or was_uneven or not any(unchanged):
            return partial(_as_array, name, like.dtype)
    if is_list or not all(_has_rows_like(array, like) for array in arrays):
        return _as_objects
    splits_dtype = column.row_splits.dtype if isinstance(column, Ragged) else np.int64
    return partial(_as_ragged, name, like[:0].copy(), splits_dtype)


def _stacked(items: list[Any], name: str, layouts: Mapping[str, Layout]) -> Any:
    """The batch of the values that go by this name in `_leaves`."""
    if isinstance(items[0], tuple) and not name:
        by_place = enumerate(zip(*items, strict=True))
        return tuple(_stacked(list(values), str(place), layouts) for place, values in by_place)
    if not isinstance(items[0], Mapping):
        return layouts.get(name, _stack)(items)
    for record in items:
        if record.keys() != items[0].keys():
            odd = sorted(map(str, record.keys() ^ items[0].keys()))
            raise SchemaError(f"only some records of a batch have {listing(odd)}.", key=odd[0])
    batch: dict[Any, Any] = {}
    for key in items[0]:
        inner = _inner_name(name, key)
        batch[key] = _stacked([record[key] for record in items], inner, layouts)
        if isinstance(column := getattr(layouts.get(inner), "column", None), PaddedColumn):
            batch[key], lengths = column.to_batch(batch[key]).values()
            batch.setdefault(key + LENGTH_SUFFIX, lengths)  # A record's own key of that name wins.
    return batch


def _as_array(name: str, dtype: np.dtype[Any], items: list[Any]) -> Array:
    if isinstance(items[0], _NUMBERS):
        return _widened(np.array(items), dtype)
    arrays = list(map(_to_array, items))
    if len(shapes := sorted({array.shape for array in arrays})) > 1:
        raise error_about(
            name,
            "had one shape in the records that the transform was tried on, so its batches are "
            f"arrays, but this one has the shapes {list(shapes[0])} and {list(shapes[-1])}. "
            f"Pass ragged=[{name!r}].",
        )
    return _widened(np.stack(arrays), dtype)


def _widened(array: Array, dtype: np.dtype[Any]) -> Array:
    """So that a key that is `1` in some records and `0.5` in others is floats in every batch."""
    is_narrower = array.dtype != dtype and np.can_cast(array.dtype, dtype)
    return array.astype(dtype) if is_narrower else array


def _as_ragged(name: str, like: Array, splits_dtype: Any, items: list[Any]) -> Ragged:
    arrays = list(map(_to_array, items))
    # An empty row, such as `[]`, would otherwise turn a column of ints into floats.
    filled = [array for array in arrays if array.shape[:1] != (0,)] or [like]
    try:
        values = _widened(np.concatenate(filled), like.dtype)
    except ValueError:
        odd = next(array for array in filled if not _has_rows_like(array, filled[0]))
        raise error_about(
            name,
            "is a Ragged, whose rows differ only in length, but this batch has the shapes "
            f"{list(filled[0].shape)} and {list(odd.shape)}. Give it one size in the transform, "
            "or pass stack=False to a loader.",
        ) from None
    return ragged(values, np.fromiter(map(len, arrays), np.int64, len(arrays)), splits_dtype)


def _as_objects(items: list[Any]) -> Array:
    return object_array(list(map(_to_array, items)))


def _has_rows_like(array: Array, other: Array) -> bool:
    have_rows = array.ndim > 0 and other.ndim > 0
    return have_rows and (array.shape[1:] == other.shape[1:] or not len(array))


def _are_steps(items: list[Any], empty: Ragged) -> bool:
    """Whether these are still sequences that the column can pad."""
    return all(
        isinstance(item, np.ndarray)
        and item.ndim == empty.values.ndim
        and item.shape[1:] == items[0].shape[1:]
        and (item.dtype == object) == (empty.dtype == object)
        for item in items
    )


def _joined(rows: list[Any], splits_dtype: Any) -> Ragged:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return ragged(concatenate_values(rows), lengths, splits_dtype)


def _stack(items: list[Any]) -> Any:
    """With no layout to go by: an array if the shapes agree, and else a `Ragged` or objects."""
    first = items[0]
    if isinstance(first, _NUMBERS):
        return np.array(items)
    if isinstance(first, Sparse):
        rows = row_ids(np.array([len(item.values) for item in items]))
        indices = np.column_stack([rows, np.concatenate([item.indices for item in items])])
        shape = [len(items), *np.max([item.dense_shape for item in items], axis=0)]
        return Sparse(indices, np.concatenate([item.values for item in items]), shape)
    if isinstance(first, Ragged):
        return _joined(items, first.row_splits.dtype)
    if not _is_array_like(first):
        return object_array(items)
    with suppress(ValueError):  # Their shapes differ.
        return np.stack(list(map(_to_array, items)))
    return _layout("", [(None, item) for item in items], None, is_ragged=True)(items)


def _is_array_like(value: Any) -> bool:
    if isinstance(value, str | bytes | Sparse):
        return False
    return isinstance(value, int | float | complex | list | tuple) or hasattr(value, "__array__")


def _to_array(item: Any) -> Array:
    try:
        array = np.asarray(item)
    except ValueError:
        return object_array(list(item))
    return np.array(item, object) if array.dtype.kind in "SU" else array


def _scalars_as_arrays(value: Any) -> Any:
    """So that every number of an unstacked record becomes a tensor, as it does in a batch."""
    if type(value) in (dict, Record):
        return {key: _scalars_as_arrays(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_scalars_as_arrays, value))
    return np.array(value) if isinstance(value, _NUMBERS) else value
