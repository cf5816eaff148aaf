"""`Writer`: records to files that appear whole or not at all."""

from __future__ import annotations

import io
import os
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import IO, Any

from ..arguments import optional_number
from ..codec.encode.encoder import Encoder
from ..codec.encode.values import BYTES_TYPES
from ..codec.wire.frames import frame
from ..codec.wire.spans import Bytes, Offsets, Spans, join
from ..errors import SchemaError, printable
from ..records.blocks import keep_freed_memory
from ..records.compression import to_compression
from ..records.deflate import WINDOW_BITS
from ..records.index import INDEX_SUFFIX, format_lines
from ..records.names import compression_by_name
from ..schema.features import Feature
from ..schema.ragged import lengths_of, row_holding, splits_of
from ..schema.schema import Schema
from ..storage.files import Location
from ..storage.staging import NotRestoredError, PartialFile, send_all
from .targets import Target, is_device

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


class Writer:
    """Writes records to a path, a URL or a binary file object. Use it in a `with` block.

    Files get their names on `close`, replacing the target's earlier shards and indexes. Until then
    the data is in hidden `.name.partial` files beside them. If the writer fails or is never closed,
    the old files are untouched and the partial ones stay, for `repair`, until the next writer to
    that target. File objects and pipes are written directly, and left open. Threads may share a
    writer; processes need a target each.

    New files keep the permissions of those they replace. A URL is written to the temporary folder
    first, and needs the rights to list, read, write and delete in its folder. A mounted bucket must
    be able to rename files; where it cannot, as with Mountpoint for S3, give the bucket's URL.

    Records hold floats as float32. Unless the schema says "float32", a key's floats are refused
    where that would ruin them: if all are whole numbers and one would change, as with ids, or if
    they are beyond 2**24 and a tenth lie closer together than float32 can tell, as with Unix times.
    A batch is judged at once, and rows at the key's hundredth or on `close`, and never after that.

    Args:
        target: A path, a URL or a binary file. Missing folders are made. In the file's name,
            `{shard}` says where a shard's numbers go, after a hyphen: "train-{shard}.tfrecord".
        schema: The features to check and store the values as. Other keys are written too. What
            a reader gives under a schema, the writer takes back under it.
        compression: "gzip", "zlib", None, or "auto" to follow the target's suffix.
        shards: Write this many files, which take the records in turn.
        max_shard_bytes: Or fill one file after another, with this many bytes before compression.
        index: Whether to write a `.idx` beside each file, for random access.
        storage_options: Passed to fsspec for a URL.

    Raises:
        ValueError: If the arguments conflict, as `shards` does with a file object.
        SchemaError: If the schema is invalid.
        OSError: If the target is a folder, or cannot be written.

    Example:
        >>> with tfr.Writer("digits.tfrecord.gz", shards=2) as writer:
        ...     writer.write({"label": 7})
        >>> writer.paths
        ['digits.tfrecord-00000-of-00002.gz', 'digits.tfrecord-00001-of-00002.gz']
    """

    def __init__(
        self,
        target: Location | IO[bytes],
        schema: Schema | Mapping[str, Feature] | None = None,
        *,
        compression: str | None = "auto",
        shards: int | None = None,
        max_shard_bytes: int | None = None,
        index: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._encoder = Encoder(schema)
        shards, max_shard_bytes = check_sharding(shards, max_shard_bytes)
        compression = to_compression(compression, writable=True)
        if compression == "auto":
            compression = compression_by_name(_name_of(target))
        destination: Any = target
        is_file = _is_file_object(target)
        is_stream = is_file or is_device(destination)
        if is_stream and (shards or max_shard_bytes or index):
            raise ValueError("shards, max_shard_bytes and index need the path of a file")
        self._own_file: IO[bytes] | None = None
        if not is_stream:
            destination = Target(destination, storage_options)
            destination.require_no_folder()
        elif not is_file:
            destination = self._own_file = open(destination, "wb", buffering=0)  # noqa: SIM115
        keep_freed_memory()
        self._shards = Shards(destination, compression, shards, max_shard_bytes, index)
        self._abandon = weakref.finalize(self, _abandon, self._shards, self._own_file)
        self._add_frame = self._shards.frame_adder()
        self._lock = threading.RLock()
        # Why nothing can be written now. A write counts as failed until it is through, so that a
        # torn one is never published.
        self._obstacle: Callable[[], Exception] | None = None

    @property
    def paths(self) -> list[str]:
        """The files' final names. With `max_shard_bytes` they are settled only on `close`."""
        return self._shards.paths()

    def write(
        self, row: Mapping[str, Any] | Any, sequences: Mapping[str, Any] | None = None
    ) -> None:
        """Write one record.

        Args:
            row: A dict of values, as for `encode_example`; or a protobuf message, or its bytes.
            sequences: Feature lists by key, each with one item per step. With them, the record is
                a SequenceExample, and `row` is its context. They may also stand in `row`, if the
                schema names them or they are as `read` gave them with no schema. Any other array
                or nested list there is stored flat.

        Raises:
            SchemaError: If a value cannot be stored, or would not read back under the schema.
                Nothing of the record is written, and the writer can still be used.
            ValueError: If the writer is closed.

        Example:
            >>> with tfr.Writer("rose.tfrecord") as writer:
            ...     writer.write({"name": "rose", "petals": [5, 8]})
            >>> next(tfr.read("rose.tfrecord"))
            {'name': [b'rose'], 'petals': array([5, 8])}
        """
        if type(row) is dict or isinstance(row, Mapping) or sequences is not None:
            parts = self._encoder.encode_row({} if row is None else row, sequences)
            self._write_frame(frame(*parts))
        else:
            self.write_record(serialized(row))

    def write_record(self, data: bytes | bytearray | memoryview) -> None:
        """Write a payload as it is.

        Args:
            data: Any bytes. They need not be an Example.

        Raises:
            SchemaError: If `data` is not bytes.
            ValueError: If the writer is closed.

        Example:
            >>> with tfr.Writer("notes.tfrecord") as writer:
            ...     writer.write_record(b"any bytes")
            >>> list(tfr.read_records("notes.tfrecord"))
            [b'any bytes']
        """
        if type(data) is not bytes and not isinstance(data, BYTES_TYPES):
            raise SchemaError(f"a payload is bytes, not a {type(data).__name__}.")
        self._write_frame(frame(data if type(data) is bytes else bytes(data)))

    def _write_frame(self, framed: bytes | bytearray) -> None:
        with self._lock:
            if self._obstacle:  # This is `_begin`, without the cost of a call for each record.
                raise self._obstacle()
            self._obstacle = _torn_error
            self._add_frame(framed)
            self._obstacle = None

    def write_batch(self, columns: Any, sequences: Any = None) -> None:
        """Write one record for each row of a table. This is much faster than `write` for each.

        Args:
            columns: A dict of columns (arrays, lists, `Ragged`, `Sparse`), a list of dicts, a
                pandas DataFrame, or anything with `__arrow_c_stream__`, such as an Arrow table, a
                Polars frame or a DuckDB query. A null, or NaN in pandas, leaves its key out of that
                record. An Arrow struct gives a key "a/b" for each member, and a list of lists is a
                feature list. Of a DataFrame's index, the levels that have a name are written. A
                column has one kind, so its ints become floats if it has any.
            sequences: The feature lists, in the same form.

        Raises:
            SchemaError: As for `write`, or if the columns differ in length. Its `record` is the
                row. Nothing of the batch is written. A stream is written 16 MiB at a time, so an
                error later in one fails the writer, which then publishes nothing.
            ValueError: If the writer is closed.

        Example:
            >>> with tfr.Writer("rows.tfrecord") as writer:
            ...     writer.write_batch({"label": np.arange(3), "name": ["a", None, "c"]})
            >>> [sorted(record) for record in tfr.read("rows.tfrecord")]
            [['label', 'name'], ['label'], ['label', 'name']]
        """
        self._write_frames(self._encoder.encode_batch(columns, sequences))

    def _write_frames(self, pieces: Iterable[tuple[Bytes, Offsets]]) -> None:
        with self._lock:
            self._begin()
            self._obstacle = None  # Until the first piece is made, nothing is torn.
            for data, bounds in pieces:
                self._obstacle = _torn_error
                self._shards.add_frames(data, bounds)
            self._obstacle = None

    def _begin(self) -> None:
        if self._obstacle:
            raise self._obstacle()
        self._obstacle = _torn_error

    def flush(self) -> None:
        """Hand all records so far to the operating system. They stay under the hidden name."""
        with self._lock:
            self._begin()
            self._shards.flush()
            self._obstacle = None

    def close(self) -> None:
        """Finish the files and give them their names. A second call does nothing.

        Raises:
            SchemaError: If float32 has ruined a key that had fewer than 100 rows. See `Writer`.
        """
        with self._lock:
            if not self._abandon.alive:
                return
            try:
                self._begin()
                self._encoder.finish()
                self._shards.publish()
            except BaseException:
                self._give_up()
                raise
            self._obstacle = _closed_error
            self._abandon.detach()
            if self._own_file:
                self._own_file.close()

    def _give_up(self) -> None:
        with self._lock:
            self._obstacle = _closed_error
            self._abandon()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Close, or on failure leave nothing behind: for callers that still have the data."""
        self._shards.is_precious = False
        with self:
            yield

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._give_up()


def check_sharding(
    shards: int | None, max_shard_bytes: int | None
) -> tuple[int | None, int | None]:
    if shards is not None and max_shard_bytes is not None:
        raise ValueError("give shards or max_shard_bytes, not both")
    shards = optional_number("shards", shards, least=1)
    return shards, optional_number("max_shard_bytes", max_shard_bytes, least=1)


def _is_file_object(target: Any) -> bool:
    if isinstance(target, io.TextIOBase):
        raise TypeError("open the file in binary mode: open(path, 'wb')")
    return hasattr(target, "write") and not isinstance(target, os.PathLike)


def _name_of(target: Any) -> str:
    """The name whose suffix tells the compression."""
    if not _is_file_object(target):
        return os.fsdecode(target)
    # What `gzip.open("x.gz")` gives has that name too, and compresses by itself.
    is_plain = isinstance(getattr(target, "raw", target), io.FileIO)
    return target.name if is_plain and isinstance(target.name, str) else ""


def serialized(row: Any) -> bytes:
    if hasattr(row, "SerializeToString"):
        return row.SerializeToString(deterministic=True)
    if isinstance(row, BYTES_TYPES):
        return bytes(row)
    advice = " Pass a table to write_batch." if hasattr(row, "columns") else ""
    raise SchemaError(
        f"a record is a dict, a protobuf message or bytes, not a {type(row).__name__}.{advice}"
    )


def _closed_error() -> Exception:
    return ValueError("the writer is closed")


def _torn_error() -> Exception:
    return OSError("an earlier write failed part-way, so the output cannot be completed")


def _abandon(shards: Shards, own_file: IO[bytes] | None) -> None:
    consequence = shards.abandon()
    if own_file:
        own_file.close()
    if consequence:
        # The user's `with` or `close` lies above the finalizer, `_give_up` and its caller.
        warnings.warn(f"the writer did not get to close, so {consequence}", stacklevel=5)
