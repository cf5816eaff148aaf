"""Where a writer's bytes go: buffered, perhaps deflated, and appended to a file."""

from __future__ import annotations

import errno
import io
import os
import zlib
from collections.abc import Callable
from typing import Any

from ..errors import printable
from .compression import WINDOW_BITS
from .targets import PARTIAL_SUFFIX, remove_local

_BUFFER_BYTES = 1 << 17


class Sink:
    """Collects small writes, and compresses on the way out."""

    def __init__(self, send: Callable[[Any], None], compression: str = "") -> None:
        self._send, self._buffer = send, bytearray()
        # zlib's gzip header has no name and no time, so equal input gives equal bytes.
        self._deflater = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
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
        if self._deflater:
            self._send(self._deflater.flush(zlib.Z_SYNC_FLUSH))

    def finish(self) -> None:
        self._drain()
        deflater, self._deflater = self._deflater, None
        if deflater:
            self._send(deflater.flush())

    def _drain(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._pass_on(data)

    def _pass_on(self, data: Any) -> None:
        if data := self._deflater.compress(data) if self._deflater else data:
            self._send(data)


def send_all(file: Any, data: Any) -> None:
    """Write to a file object that may take less than it is given."""
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
        # Many file-like objects return nothing, and take everything.
        data = b"" if count is None else data[count:]


class PartialFile:
    """A file that is open only while it is appended to, so that any number can be under way."""

    def __init__(self, path: str) -> None:
        self.path, self._size = path, 0
        if not os.path.lexists(path):
            self._identity = _create(path)
            return
        # Made while the old file exists, it cannot get the number by which its writer knows that.
        fresh = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
        self._identity = _create(fresh)
        remove_local(path)
        os.replace(fresh, path)

    def append(self, data: Any, sync: bool = False) -> None:
        with open(self.path, "r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size != self._size or os.fstat(file.fileno()).st_ino != self._identity:
                raise OSError(
                    f"{printable(self.path)} was changed by something else: is another writer at "
                    "work?"
                )
            try:
                send_all(file, memoryview(data))
                if sync:
                    os.fsync(file.fileno())
            except OSError as error:
                error.filename = self.path
                raise
            self._size += len(data)

    def sync(self) -> None:
        self.append(b"", sync=True)

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file, and not to another writer's or to none."""
        try:
            return os.stat(self.path).st_ino == self._identity
        except OSError:
            return False


def _create(path: str) -> int:
    with open(path, "xb") as file:
        return os.fstat(file.fileno()).st_ino
