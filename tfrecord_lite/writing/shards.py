"""Distributes framed records among a target's files, and writes their indexes."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from ..codec.wire.spans import Bytes, Offsets, Spans, join
from ..records.compression import new_compressor
from ..records.index import INDEX_SUFFIX, format_lines
from ..records.names import is_template, shard_name
from ..schema.splits import lengths_of, row_holding, splits_of
from ..storage.staging import PartialFile, remove_local, send_all
from .targets import Target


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


class Shard:
    """One file under way, with its index if it has one."""

    def __init__(self, records: Sink, files: list[PartialFile], index: Sink | None = None) -> None:
        self.records, self.files, self._index = records, files, index

    @classmethod
    def at(cls, path: str, compression: str, index_path: str | None = None) -> Shard:
        files = [PartialFile(each) for each in (path, index_path) if each]
        index = Sink(files[1].append) if index_path else None
        return cls(Sink(files[0].append, compression), files, index)

    def add_frame(self, frame: bytes | bytearray) -> None:
        if self._index:
            self._index.write(b"%d %d\n" % (self.records.size, len(frame)))
        self.records.write(frame)

    def add_frames(self, data: Bytes, sizes: Offsets) -> None:
        if self._index:
            self._index.write(format_lines(splits_of(sizes)[:-1] + self.records.size, sizes))
        self.records.write(data.data)

    def flush(self) -> None:
        for sink in filter(None, (self.records, self._index)):
            sink.flush()

    def finish(self, sync: bool = True) -> None:
        self.records.finish()
        if self._index:
            self._index.finish()
            os.utime(self.files[1].path)  # An index that is older than its file counts as stale.
        for file in self.files if sync else ():
            file.sync()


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
        if isinstance(target, Target) and is_template(target.name) and most_bytes is None:
            count = count or 1
        self._target, self._compression, self._index = target, compression, index
        self._count, self._most_bytes = count, most_bytes
        self._shards: list[Shard] = []
        self._records = 0
        # Whether unfinished files may hold the only copy of their records.
        self.is_precious = True
        self.has_touched_target = False
        if not isinstance(target, Target):
            # Not every file object takes a view in place of bytes.
            sink = Sink(lambda data: send_all(target, bytes(data)), compression)
            self._shards.append(Shard(sink, []))
        elif most_bytes is not None:
            self._begin(f"{target.name}-00000")
        else:
            names = [target.name]
            if count is not None:
                names = [shard_name(target.name, number, count) for number in range(count)]
            self._require_room(names)
            for name in names:
                self._begin(name)

    def _require_room(self, names: list[str]) -> None:
        if names != [self._target.name]:  # `Writer` has checked that one.
            self._target.require_room(names)
        if self._index:
            self._target.require_room_for_indexes(names)

    def _begin(self, name: str) -> None:
        index_path = self._target.partial_path(name + INDEX_SUFFIX) if self._index else None
        self._shards.append(
            Shard.at(self._target.partial_path(name), self._compression, index_path)
        )

    def _with_room_for(self, size: int, most_bytes: int) -> Shard:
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
        is_plain = not (self._count or self._most_bytes or self._index)
        return self._shards[0].records.write if is_plain else self.add_frame

    def add_frames(self, data: Bytes, bounds: Offsets) -> None:
        """Frames that lie end to end."""
        if self._most_bytes:
            self._fill(data, bounds, self._most_bytes)
        elif len(self._shards) == 1:
            self._shards[0].add_frames(data[bounds[0] : bounds[-1]], lengths_of(bounds))
        else:
            self._add_in_turn(data, Spans(bounds[:-1], lengths_of(bounds)))
        self._records += len(bounds) - 1

    def _fill(self, data: Bytes, bounds: Offsets, most_bytes: int) -> None:
        sizes, used = lengths_of(bounds), self._shards[-1].records.size
        for start, end in pairwise(cuts_by_size(bounds, most_bytes, used)):
            if start < end:
                shard = self._with_room_for(int(sizes[start]), most_bytes)
                shard.add_frames(data[bounds[start] : bounds[end]], sizes[start:end])

    def _add_in_turn(self, data: Bytes, frames: Spans) -> None:
        count = len(self._shards)
        for first in range(min(count, len(frames))):
            own = frames[first::count]
            self._shards[(self._records + first) % count].add_frames(join(data, own), own.lengths)

    def names(self) -> list[str]:
        if not isinstance(self._target, Target):
            return []
        if self._count is None and self._most_bytes is None:
            return [self._target.name]
        return [
            shard_name(self._target.name, number, len(self._shards))
            for number in range(len(self._shards))
        ]

    def paths(self) -> list[str]:
        return [self._target.shown(name) for name in self.names()]

    def partial_paths(self) -> list[str]:
        return [file.path for shard in self._shards for file in shard.files if file.is_in_place()]

    def discard(self) -> None:
        for path in self.partial_paths():
            remove_local(path)
        if isinstance(self._target, Target):
            self._target.release()

    def _open_shards(self) -> list[Shard]:
        return self._shards[-1:] if self._most_bytes else self._shards

    def flush(self) -> None:
        for shard in self._open_shards():
            shard.flush()
        self._flush_file_object()

    def _flush_file_object(self) -> None:
        if hasattr(self._target, "flush"):
            self._target.flush()

    def finish(self, sync: bool = True) -> None:
        for shard in self._open_shards():
            shard.finish(sync)
        self._flush_file_object()

    def salvage(self) -> bool:
        """Write out what can still be written after a failure. True if that was everything."""
        saved = 0
        for shard in self._open_shards():
            with suppress(OSError, ValueError):
                shard.finish(sync=False)
                saved += 1
        with suppress(OSError, ValueError):
            self._flush_file_object()
        return saved == len(self._open_shards())

    def publish(self) -> None:
        if not isinstance(self._target, Target):
            return
        partials = {
            name + suffix: file.path
            for name, shard in zip(self.names(), self._shards, strict=True)
            for suffix, file in zip(("", INDEX_SUFFIX), shard.files, strict=False)
        }
        if self._most_bytes:  # Only now are the names known.
            self._require_room(self.names())
        self.has_touched_target = True
        self._target.publish(partials)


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
