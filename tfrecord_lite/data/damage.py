"""What `on_error` does with damage."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ..errors import CorruptRecordError, TFRecordError, plural, printable
from .options import OnError

_Item = TypeVar("_Item")


class Reporter:
    """Raises an error, hands it to the user's callable, or keeps it for one warning per file.

    Warnings are given by `flush`, and on leaving a `with` block however that happens.
    """

    def __init__(self, on_error: OnError) -> None:
        self._on_error = on_error
        self._skipped: dict[str | None, tuple[CorruptRecordError, int, int]] = {}
        self._warned: set[str | None] = set()

    def __enter__(self) -> Reporter:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def __call__(self, error: TFRecordError) -> None:
        if self._on_error == "raise" or not isinstance(error, CorruptRecordError):
            raise error
        if callable(self._on_error):
            self._on_error(error)
        elif error.path not in self._warned:
            first, count, size = self._skipped.get(error.path, (error, 0, 0))
            self._skipped[error.path] = first, count + 1, size + (error.size or 0)

    def sound(self, events: Iterable[_Item | TFRecordError]) -> Iterator[_Item]:
        """The events that are not errors."""
        for event in events:
            if isinstance(event, TFRecordError):
                self(event)
            else:
                yield event

    def flush(self, except_path: str | None = None) -> None:
        for path in [path for path in self._skipped if except_path is None or path != except_path]:
            first, count, size = self._skipped.pop(path)
            self._warned.add(path)
            warnings.warn(
                f"{printable(str(path))}: skipped {plural(count, 'damaged record')} "
                f"({plural(size, 'byte')}). The first is record {first.record}, at byte "
                f"{first.offset}: {first.args[0]}",
                stacklevel=2,
            )
