"""What `on_error` does with damage."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ..errors import CorruptRecordError, TFRecordError, plural, printable
from .options import OnError

_Item = TypeVar("_Item")


@dataclass
class _Tally:
    """What has been skipped in one file."""

    first: CorruptRecordError
    places: int = 0
    size: int = 0
    # Where the framing is lost, nobody knows how many records went with it.
    is_exact: bool = True

    def add(self, error: CorruptRecordError) -> None:
        self.places += 1
        self.size += error.size or 0
        self.is_exact &= error.kind in ("payload", "content", "limit")

    def __str__(self) -> str:
        first, or_more = self.first, "" if self.is_exact else " or more"
        return (
            f"{printable(str(first.path))}: skipped {plural(self.places, 'damaged record')}"
            f"{or_more} ({plural(self.size, 'byte')}). The first is record {first.record}, at "
            f"byte {first.offset}: {first.args[0]}"
        )


class Reporter:
    """Raises an error, hands it to the user's callable, or keeps it for one warning per file.

    Warnings are given by `flush`, and on leaving a `with` block however that happens.
    """

    def __init__(self, on_error: OnError) -> None:
        self._on_error = on_error
        self._unreported: dict[str | None, _Tally] = {}
        self._seen: set[tuple[str | None, int | None, int | None]] = set()

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def __call__(self, error: TFRecordError) -> None:
        if self._on_error == "raise" or not isinstance(error, CorruptRecordError):
            raise error
        if callable(self._on_error):
            self._on_error(error)
        elif (place := (error.path, error.record, error.offset)) in self._seen:
            self._warn(error.path)  # The next epoch has begun, and there may never be a last.
        else:
            self._seen.add(place)
            self._unreported.setdefault(error.path, _Tally(error)).add(error)

    def sound(self, events: Iterable[_Item | TFRecordError]) -> Iterator[_Item]:
        """The events that are not errors."""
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
        if tally := self._unreported.pop(path, None):
            warnings.warn(str(tally), stacklevel=2)
