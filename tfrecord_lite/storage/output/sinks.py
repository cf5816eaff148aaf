"""Where a writer's bytes go: buffered, perhaps compressed, and appended to a file."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable
from typing import Any

from ...records.compression import new_compressor

_BUFFER_BYTES = 1 << 17


class Sink:
    """Collects small writes, and compresses on the way out."""

    def __init__(self, send: Callable[[Any], None], compression: str = "") -> None:
        self._send, self._buffer = send, bytearray()
        self._compressor = new_compressor(compression) if compression else None
        self.size = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.size += len(data)
        if len(data) >= _BUFFER_BYTES:
            self._drain()
            self._pass_on(data)
        else:
            self._buffer += data
            if len(self._buffer) >= _BUFFER_BYTES:
                self._drain()

    def flush(self) -> None:
        """Send all that was written, in a form that can be read at once."""
        self._drain()
        if self._compressor:
            self._send(self._compressor.flush())

    def finish(self) -> None:
        self._drain()
        compressor, self._compressor = self._compressor, None
        if compressor:
            self._send(compressor.finish())

    def _drain(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._pass_on(data)

    def _pass_on(self, data: Any) -> None:
        if data := self._compressor.compress(data) if self._compressor else data:
            self._send(data)


def send_all(file: Any, data: Any) -> None:
    """Write to a file object that may take less than it is given."""
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
        # Many file-like objects return nothing, and take everything.
        data = b"" if count is None else data[count:]
