"""Distributes framed records among a target's files, and writes their indexes."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ..codec.wire.spans import Bytes, Offsets, Spans, join
from ..errors import printable
from ..records.deflate import WINDOW_BITS
from ..records.index import INDEX_SUFFIX, format_lines
from ..schema.ragged import lengths_of, row_holding, splits_of
from ..storage.folders import NotRestoredError
from ..storage.staging import PartialFile, send_all
from .targets import Target

_BUFFER_BYTES = 1 << 17


class Sink:
    """Collects small writes, and compresses on the way out."""

    def __init__(self, send: Callable[[Any], object], compression: str = "") -> None:
        self._send, self._buffer = send, bytearray()
        # zlib's gzip header has no name and no time, so equal input gives equal bytes.
        self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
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
            self._send(self._compressor.flush(zlib.Z_SYNC_FLUSH))

    def finish(self) -> None:
        self._drain()
        compressor, self._compressor = self._compressor, None
        if compressor:
            self._send(compressor.flush())

    def _drain(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._pass_on(data)

    def _pass_on(self, data: Any) -> None:
        if data := self._compressor.compress(data) if self._compressor else data:
            self._send(data)


def cuts_by_size(bounds: Offsets, most_bytes: int, used: int = 0) -> list[int]:
    """The record numbers at which shards begin and end, given the bounds of the frames.

    A record that is larger than a shard gets one to itself. The first shard already holds `used`
    bytes, so it may get no more.
    """
    cuts = [0]
    while (start := cuts[-1]) < len(bounds) - 1:
        limit = min(int(bounds[start]) + most_bytes - used, int(bounds[-1]))
        cuts.append(max(start if used else start + 1, int(row_holding(bounds, limit))))
        used = 0
    return cuts


class _Shard:
    """One file under way, and then its index if it has one. A file object has no `files`."""

    def __init__(self, sinks: list[Sink], files: list[PartialFile]) -> None:
        self.sinks, self.files = sinks, files
        self.records, self._index = sinks[0], sinks[1] if sinks[1:] else None

    def add_frame(self, frame: bytes | bytearray) -> None:
        if self._index:
            self._index.write(b"%d %d\n" % (self.records.size, len(frame)))
        self.records.write(frame)

    def add_frames(self, data: Bytes, sizes: Offsets) -> None:
        if self._index:
            self._index.write(format_lines(splits_of(sizes)[:-1] + self.records.size, sizes))
        self.records.write(data.data)

    def finish(self, sync: bool = True) -> None:
        try:
            for sink in self.sinks:
                sink.finish()
            for file in self.files if sync else ():
                file.append(b"", sync=True)
        finally:
            for file in self.files:
                file.close()


class Shards:
    """All the files of one target. With `count` records go round; with `most_bytes` they fill."""

    def __init__(
        self,
        target: Target | Any,
        compression: str,
        count: int | None,
        most_bytes: int | None,
        index: bool,
    ) -> None:
        self._target, self._compression = target, compression
        self._count, self._most_bytes = count, most_bytes
        self._suffixes = ["", INDEX_SUFFIX] if index else [""]
        self._shards: list[_Shard] = []
        self._records, self._process, self._state = 0, os.getpid(), "is unchanged"
        # Whether unfinished files may hold the only copy of their records.
        self.is_precious = True
        if not isinstance(target, Target):
            # Not every file object takes a view in place of bytes.
            sink = Sink(lambda data: send_all(target, bytes(data)), compression)
            self._shards.append(_Shard([sink], []))
            return
        names = [f"{target.name}-00000"] if most_bytes else self._checked_names()
        self._mode = target.mode(is_sharded=names != [target.name])
        try:
            for name in names:
                self._begin(name)
        except BaseException:
            self.is_precious = False
            self.abandon()
            raise

    def names(self) -> list[str]:
        if not isinstance(self._target, Target):
            return []
        return self._target.names(len(self._shards) if self._most_bytes else self._count)

    def paths(self) -> list[str]:
        return [self._target.shown(name) for name in self.names()]

    def _checked_names(self) -> list[str]:
        if (names := self.names()) != [self._target.name]:  # `Writer` has checked that one.
            self._target.require_room(names)
        if INDEX_SUFFIX in self._suffixes:
            self._target.require_room_for_indexes(names)
        return names

    def _begin(self, name: str) -> None:
        paths = (self._target.partial_path(name + suffix) for suffix in self._suffixes)
        records, *index = files = [PartialFile(path, self._mode) for path in paths]
        sinks = [Sink(records.append, self._compression), *(Sink(file.append) for file in index)]
        self._shards.append(_Shard(sinks, files))

    def _with_room_for(self, size: int, most_bytes: int) -> _Shard:
        """A record that is larger than a shard gets one to itself."""
        if 0 < self._shards[-1].records.size > most_bytes - size:
            self._shards[-1].finish()
            self._begin(f"{self._target.name}-{len(self._shards):05}")
        return self._shards[-1]

    def add_frame(self, frame: bytes | bytearray) -> None:
        if self._most_bytes:
            self._with_room_for(len(frame), self._most_bytes).add_frame(frame)
        else:
            self._shards[self._records % len(self._shards)].add_frame(frame)
        self._records += 1

    def frame_adder(self) -> Callable[[bytes | bytearray], None]:
        """`add_frame`, or its last step if there is no shard to choose and no index to keep."""
        is_plain = not (self._count or self._most_bytes or INDEX_SUFFIX in self._suffixes)
        return self._shards[0].records.write if is_plain else self.add_frame

    def add_frames(self, data: Bytes, bounds: Offsets) -> None:
        """Frames that lie end to end."""
        sizes, count = lengths_of(bounds), len(self._shards)
        if most_bytes := self._most_bytes:
            cuts = cuts_by_size(bounds, most_bytes, self._shards[-1].records.size)
            for start, end in pairwise(dict.fromkeys(cuts)):
                shard = self._with_room_for(int(sizes[start]), most_bytes)
                shard.add_frames(data[bounds[start] : bounds[end]], sizes[start:end])
        elif count == 1:
            self._shards[0].add_frames(data[bounds[0] : bounds[-1]], sizes)
        else:
            for first in range(min(count, len(sizes))):
                own = Spans(bounds[:-1], sizes)[first::count]
                shard = self._shards[(self._records + first) % count]
                shard.add_frames(join(data, own), own.lengths)
        self._records += len(sizes)

    def _open_shards(self) -> list[_Shard]:
        return self._shards[-1:] if self._most_bytes else self._shards

    def flush(self) -> None:
        for shard in self._open_shards():
            for sink in shard.sinks:
                sink.flush()
        if hasattr(self._target, "flush"):
            self._target.flush()

    def publish(self) -> None:
        for shard in self._open_shards():
            shard.finish()
        if not isinstance(self._target, Target):
            return self.flush()
        # With `most_bytes`, only now are the names known.
        names = self._checked_names() if self._most_bytes else self.names()
        partials = {
            name + suffix: file.path
            for name, shard in zip(names, self._shards, strict=True)
            for suffix, file in zip(self._suffixes, shard.files, strict=True)
        }
        try:
            self._target.publish(partials, is_synced=True)
        except BaseException as error:
            if isinstance(error, NotRestoredError) or not self._target.is_local:
                self._state = "may be incomplete"
            raise

    def abandon(self) -> str | None:
        """Save what can still be written, or discard it all. Returns what the user should know."""
        if os.getpid() != self._process:  # A forked child has only a copy of the buffers.
            return None
        if not isinstance(self._target, Target):
            with suppress(OSError, ValueError):
                self.publish()
                return None
            return "the last records have not reached its file." if self.is_precious else None
        for shard in self._open_shards():
            with suppress(OSError):
                shard.finish(sync=False)
        paths = [file.path for shard in self._shards for file in shard.files if file.is_in_place()]
        if self.is_precious and paths:
            others = f" and {len(paths) - 1} more beside it" if len(paths) > 1 else ""
            return f"its target {self._state}. What it wrote is in {printable(paths[0])}{others}."
        for path in paths:
            os.remove(path)
        self._target.release()
        return None
