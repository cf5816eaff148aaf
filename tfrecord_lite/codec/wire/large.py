"""Walking the entries of an Example that has not been read yet.

The caller can then read each large value straight into the place where it belongs. Like
`single.py`, this raises `UnusualRecordError` for any encoding but the canonical one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from .fields import BYTES_LIST_TAG, CONTEXT_TAG, ITEM_TAG
from .single import UnusualRecordError, read_entries, read_field

WINDOW_BYTES = 1 << 11
# An entry is left to the next window if it starts this near the end, where its key may be cut.
_MARGIN_BYTES = 1 << 9


class Payload(Protocol):
    """A payload that is read from front to back, through a *window* that shows its next bytes.

    Positions count from the start of the window. Each method moves the window past what it reads.

    Attributes:
        window: At least half of `WINDOW_BYTES`, unless the payload ends sooner. It may run on past
            that end.
        remaining: The number of bytes from the start of the window to the end of the payload.
    """

    window: bytes
    remaining: int

    def read(self, start: int, end: int) -> bytes:
        """The bytes between these positions. Only `end` may lie beyond the window."""

    def skip(self, count: int) -> None:
        """Pass over this many bytes of the window."""

    def read_into(self, start: int, target: memoryview) -> None:
        """Fill the target with the bytes from this position in the window on."""


def each_feature(payload: Payload) -> Iterator[tuple[bytes, bytes, int, int]]:
    """The key of each entry, the window, and the start and the end of the entry's Feature.

    A Feature is *large* if it ends beyond the window. The caller must then read up to its end.
    """
    position, end = read_field(payload.window, 0, CONTEXT_TAG)
    if end != payload.remaining:  # The rest is feature lists, whose values are not one piece.
        raise UnusualRecordError
    while position < (remaining := payload.remaining):
        window = payload.window
        is_last = remaining <= len(window)
        stop = remaining if is_last else len(window) - _MARGIN_BYTES
        cells, position = read_entries(window, position, stop)
        if position > remaining:
            raise UnusualRecordError
        for key, (start, end) in cells.items():
            yield key, window, start, end
        if position > len(window):  # The caller has moved the window past a large Feature.
            position = 0
        elif not is_last:
            payload.skip(position)
            position = 0


def read_whole(payload: Payload, window: bytes, start: int, end: int) -> tuple[bytes, int, int]:
    """Bytes that hold all of a Feature from `each_feature`, and its start and end in them."""
    if end <= len(window):
        return window, start, end
    return payload.read(start, end), 0, end - start


def read_large_string(payload: Payload, window: bytes, start: int, end: int) -> bytes | None:
    """The value of a Feature from `each_feature`, if it is large and holds one bytes value."""
    if end <= len(window) or start >= len(window) or window[start] != BYTES_LIST_TAG:
        return None
    start, list_end = read_field(window, start, BYTES_LIST_TAG)
    start, value_end = read_field(window, start, ITEM_TAG)
    return payload.read(start, end) if end == list_end == value_end else None
