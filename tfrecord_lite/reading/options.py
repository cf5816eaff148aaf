"""The keyword options of the reading calls: their types, their checking, and `on_error`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

from ..errors import CorruptRecordError, TFRecordError, did_you_mean, plural, printable
from ..limits import MAX_INFLATED_BYTES, MAX_RECORD_BYTES, optional_number, whole_number
from ..order.epochs import EpochPlan, Schedule
from ..order.shuffling import seed_or_new
from ..records.cache import MAX_CACHE_BYTES, Cache
from ..records.compression import to_compression
from ..records.finding import Source, resolve
from ..records.frame_reader import Framing
from ..records.numbered import count_files
from ..storage.files import File, Location

_Item = TypeVar("_Item")
OnError: TypeAlias = Literal["raise", "skip"] | Callable[[CorruptRecordError], object]


class SourceOptions(TypedDict, total=False):
    """What every call that takes a source accepts."""

    compression: str | None
    split: str | None
    storage_options: Mapping[str, Any] | None
    max_record_bytes: int
    max_inflated_bytes: int


class ScanOptions(SourceOptions, total=False):
    progress: bool


class CheckOptions(SourceOptions, total=False):
    checksums: bool
    on_error: OnError
    cache_dir: Location | None
    max_cache_bytes: int


class DatasetOptions(CheckOptions, total=False):
    origin: bool


class LoaderOptions(DatasetOptions, total=False):
    shuffle_buffer: int | None
    limit: int | None
    threads: int
    progress: bool


class ReadOptions(LoaderOptions, total=False):
    shuffle: bool
    seed: int | None
    epochs: int | None
    shard: tuple[int, int] | None


@dataclass
class Settings:
    """Checked options. With `shuffle`, `seed` is always a number."""

    compression: str = "auto"
    split: str | None = None
    storage_options: Mapping[str, Any] | None = None
    max_record_bytes: int = MAX_RECORD_BYTES
    max_inflated_bytes: int = MAX_INFLATED_BYTES
    checksums: bool = True
    on_error: OnError = "raise"
    cache_dir: Location | None = None
    max_cache_bytes: int = MAX_CACHE_BYTES
    origin: bool = False
    shuffle: bool = False
    shuffle_buffer: int | None = None
    seed: int | None = None
    epochs: int | None = 1
    limit: int | None = None
    shard: tuple[int, int] | None = None
    threads: int = 1
    progress: bool = False

    def __post_init__(self) -> None:
        self.compression = to_compression(self.compression)
        self.max_record_bytes = whole_number("max_record_bytes", self.max_record_bytes)
        self.max_inflated_bytes = whole_number("max_inflated_bytes", self.max_inflated_bytes)
        self.max_cache_bytes = whole_number("max_cache_bytes", self.max_cache_bytes)
        self.origin = bool(self.origin)
        self.threads = whole_number("threads", self.threads, least=1)
        self.shuffle_buffer = optional_number("shuffle_buffer", self.shuffle_buffer, least=1)
        self.epochs = optional_number("epochs", self.epochs)
        self.limit = optional_number("limit", self.limit)
        if not callable(self.on_error) and self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error is 'raise', 'skip' or a callable, not {self.on_error!r}")
        self.shuffle = bool(self.shuffle) or self.shuffle_buffer is not None
        if self.shard is not None:
            self.shard = _checked_shard(self.shard)
            if self.shuffle and self.seed is None:
                raise ValueError(
                    "shuffle with shard needs a seed, so that all shards see one order"
                )
        if self.shuffle or self.seed is not None:
            self.seed = seed_or_new(self.seed)

    @property
    def skips(self) -> bool:
        return self.on_error != "raise"

    @property
    def shuffle_seed(self) -> int | None:
        """The seed to shuffle with, or None to read in file order."""
        return self.seed if self.shuffle else None

    @property
    def is_in_order(self) -> bool:
        """Whether the records come once, in file order from the first. `limit` may end them."""
        return not (self.shuffle or self.shard) and self.epochs == 1

    def plan(self) -> EpochPlan:
        """The epochs of a reading call, which is rank 0 of 1 unless it has a `shard`."""
        rank, ranks = self.shard or (0, 1)
        return EpochPlan(
            Schedule(1, ranks), rank, self.shuffle_seed, self.limit, is_one_stream=True
        )

    @property
    def framing(self) -> Framing:
        return Framing(
            self.compression,
            self.max_record_bytes,
            self.max_inflated_bytes,
            checks_headers=bool(self.checksums),
            checks_payloads=bool(self.checksums),
            recovers=self.skips,
        )

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.cache_dir, self.max_cache_bytes)

    def files(self, source: Source) -> list[File]:
        """The source's files. If a slice has to count them, the cache keeps the counts."""
        count = partial(count_files, cache=self.cache, framing=self.framing, is_shown=self.progress)
        return resolve(source, self.split, self.storage_options, count)


def to_settings(options: Mapping[str, Any], allowed: type = ReadOptions) -> Settings:
    known = [field.name for field in fields(Settings) if field.name in allowed.__annotations__]
    for name in options:
        if name not in known:
            raise TypeError(
                f"unexpected keyword argument {name!r}.{did_you_mean(name, known)} "
                f"The options here are {', '.join(known)}."
            )
    return Settings(**options)


def _checked_shard(shard: Any) -> tuple[int, int]:
    with suppress(TypeError, ValueError):
        index, count = map(operator.index, shard)
        if 0 <= index < count:
            return index, count
    raise ValueError(f"shard is (index, count) with 0 <= index < count, not {shard!r}")


class ErrorHandler:
    """Raises an error, hands it to the user's callable, or keeps it for one warning per file.

    Warnings are given by `flush`, and on leaving a `with` block however that happens. A damaged
    place is warned of once. A callable hears of it each time that it is read, unless `once` is set.
    """

    def __init__(self, on_error: OnError, once: bool = False) -> None:
        self._on_error, self._once = on_error, once
        self._unreported: dict[str | None, list[CorruptRecordError]] = {}
        self._seen: set[tuple[str | None, int | None, str]] = set()

    def __enter__(self) -> ErrorHandler:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def __call__(self, error: TFRecordError) -> None:
        if self._on_error == "raise" or not isinstance(error, CorruptRecordError):
            raise error
        place = error.path, error.offset, error.kind
        if place in self._seen:
            if not self._once:  # A new epoch has begun. Warn now: the read may be endless.
                self._warn(error.path)
            return
        if self._once or not callable(self._on_error):
            self._seen.add(place)
        if callable(self._on_error):
            self._on_error(error)
        else:
            # A traceback would keep the damaged record's whole block in memory.
            error.__cause__ = error.__context__ = error.__traceback__ = None
            self._unreported.setdefault(error.path, []).append(error)

    def without_errors(self, events: Iterable[_Item | TFRecordError]) -> Iterator[_Item]:
        """Report the errors among the events, and pass on the rest."""
        for event in events:
            if isinstance(event, TFRecordError):
                self(event)
            else:
                yield event

    def flush(self, except_path: str | None = None) -> None:
        for path in list(self._unreported):
            if except_path is None or path != except_path:
                self._warn(path)

    def _warn(self, path: str | None) -> None:
        if errors := self._unreported.pop(path, None):
            first, size = errors[0], sum(error.size or 0 for error in errors)
            # The bytes after a damaged header may have held any number of records.
            is_exact = all(error.kind in ("payload", "content", "limit") for error in errors)
            warnings.warn(
                f"{printable(str(path))}: skipped {plural(len(errors), 'damaged record')}"
                f"{'' if is_exact else ' or more'} ({plural(size, 'byte')}). The first is record "
                f"{first.record}, at byte {first.offset}: " + first.args[0],  # `+` keeps its hints.
                stacklevel=2,
            )
