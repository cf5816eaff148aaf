"""`Writer`: records to files that appear whole or not at all."""

from __future__ import annotations

import errno
import io
import os
import threading
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import pairwise
from typing import IO, Any, cast

from ..codec.encode.encoder import Encoder
from ..codec.encode.values import BYTES_TYPES
from ..codec.wire.frames import frame
from ..codec.wire.spans import Bytes, Offsets, Spans, join
from ..errors import SchemaError, printable
from ..limits import optional_number
from ..records.blocks import keep_freed_memory
from ..records.compression import WINDOW_BITS, to_compression
from ..records.index import INDEX_SUFFIX, format_lines
from ..records.names import compression_by_name
from ..schema.features import Feature
from ..schema.ragged import lengths_of, row_holding, splits_of
from ..schema.schema import Schema
from ..storage.files import Location
from ..storage.staging import NotRestoredError, create, staging_path
from .targets import Target, is_device

_BUFFER_BYTES = 1 << 17
# The limit of the C runtime on Windows, which has no call that tells it.
_WINDOWS_MAX_DESCRIPTORS = 8192
_partial_files: weakref.WeakValueDictionary[str, _PartialFile] = weakref.WeakValueDictionary()
_closed_error = partial(ValueError, "the writer is closed")
_torn_error = partial(OSError, "an earlier write failed part-way, so the output is incomplete")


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
        self._output: _Shards | _Stream
        if not (_is_file_object(target) or is_device(cast(Location, target))):
            named = Target(cast(Location, target), storage_options)
            self._output = _Shards(named, compression, shards, max_shard_bytes, index)
        elif shards or max_shard_bytes or index:
            raise ValueError("shards, max_shard_bytes and index need the path of a file")
        else:
            self._output = _Stream(target, compression)
        keep_freed_memory()
        self._abandon = weakref.finalize(self, _abandon, self._output, os.getpid())
        self._lock = threading.RLock()
        # Why nothing can be written now. A write counts as failed until it is through, so that a
        # torn one is never published.
        self._obstacle: Callable[[], Exception] | None = None

    @property
    def paths(self) -> list[str]:
        """The files' final names. With `max_shard_bytes` they are settled only on `close`."""
        return self._output.paths()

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
            self._output.add_frame(framed)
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
                self._output.add_frames(data, bounds)
            self._obstacle = None

    def _begin(self) -> None:
        if self._obstacle:
            raise self._obstacle()
        self._obstacle = _torn_error

    def flush(self) -> None:
        """Hand all records so far to the operating system. They stay under the hidden name."""
        with self._lock:
            self._begin()
            self._output.flush()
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
                self._output.publish()
            except BaseException:
                self._give_up()
                raise
            self._obstacle = _closed_error
            self._abandon.detach()

    def _give_up(self) -> None:
        with self._lock:
            self._obstacle = _closed_error
            self._abandon()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Close, or on failure leave nothing behind: for callers that still have the data."""
        self._output.is_precious = False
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


def _abandon(output: _Shards | _Stream, process: int) -> None:
    # A forked child has only a copy of the buffers.
    if process == os.getpid() and (consequence := output.abandon()) and output.is_precious:
        # The user's `with` or `close` lies above the finalizer, `_give_up` and its caller.
        warnings.warn(f"the writer did not get to close, so {consequence}", stacklevel=5)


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


def _send_all(file: Any, data: Any) -> None:
    """Write to a file object that may take less than it is given."""
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
        # Many file-like objects return nothing, and take everything.
        data = b"" if count is None else data[count:]


class _Stream(Sink):
    """A writer's output to a file object, a pipe or a device, with the methods of `_Shards`."""

    is_precious = True
    add_frame = Sink.write

    def __init__(self, target: Any, compression: str) -> None:
        self._owns_file = not _is_file_object(target)
        file = self._file = io.FileIO(target, "wb") if self._owns_file else target
        # Not every file object takes a view in place of bytes.
        super().__init__(lambda data: _send_all(file, bytes(data)), compression)

    def paths(self) -> list[str]:
        return []

    def add_frames(self, data: Bytes, bounds: Offsets) -> None:
        self.write(data[bounds[0] : bounds[-1]].data)

    def flush(self) -> None:
        super().flush()
        if hasattr(self._file, "flush"):
            self._file.flush()

    def publish(self) -> None:
        with self._file if self._owns_file else nullcontext():
            self.finish()
            self.flush()

    def abandon(self) -> str | None:
        try:
            self.publish()
        except (OSError, ValueError):
            return "the last records have not reached its file."
        return None


class _PartialFile(Sink):
    """A writer's file under its hidden name, in place of any that an earlier writer left there.

    It may hold the only copy of its records, so it stays on failure, unlike a `staging_path`.
    It is opened once, since a mounted bucket uploads a file at each close. Only when the process
    has used half of its descriptors is it opened for each append, so that any number of shards can
    be under way.
    """

    _file: io.FileIO

    def __init__(self, path: str, mode: int, compression: str = "") -> None:
        super().__init__(self._append, compression)
        self.path, self._stored_bytes = path, 0
        if forgotten := _partial_files.get(path):
            forgotten._file.close()  # Windows cannot replace an open file.
        if os.path.lexists(path):
            # The new file is made while the old one exists, so that it gets a different inode. The
            # old file's writer uses the inode to detect that its file was replaced.
            with staging_path(*os.path.split(path)) as fresh:
                create(fresh, mode).close()
                os.replace(fresh, path)
            self._file = io.FileIO(path, "r+b")
        else:
            self._file = create(path, mode)
        self._inode, _partial_files[path] = os.fstat(self._file.fileno()).st_ino, self
        self._spare_descriptors()

    def _append(self, data: Any, sync: bool = False) -> None:
        if self._file.closed:
            self._file = io.FileIO(self.path, "r+b")
        try:
            if self._file.seek(0, os.SEEK_END) != self._stored_bytes or not self.is_in_place():
                raise OSError(
                    errno.EBUSY, "Something else changed this: is another writer at work?"
                )
            _send_all(self._file, memoryview(data))
            self._stored_bytes += len(data)
            if sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            error.filename = self.path
            raise
        finally:
            self._spare_descriptors()

    def _spare_descriptors(self) -> None:
        # A new descriptor is the lowest that is free, so its number tells how many are in use.
        limit = _WINDOWS_MAX_DESCRIPTORS if os.name == "nt" else os.sysconf("SC_OPEN_MAX")
        if not self._file.closed and self._file.fileno() >= limit // 2 > 0:
            self._file.close()

    def close(self, sync: bool) -> None:
        try:
            self.finish()
            if sync:
                self._append(b"", sync=True)
        finally:
            self._file.close()

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file, and not to another writer's or to none."""
        try:
            return os.stat(self.path).st_ino == self._inode
        except OSError:
            return False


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


class _Shards:
    """A writer's output to files: `count` shards round-robin, or each up to `most_bytes`."""

    # Whether unfinished files may hold the only copy of their records.
    is_precious = True

    def __init__(
        self,
        target: Target,
        compression: str,
        count: int | None,
        most_bytes: int | None,
        has_indexes: bool,
    ) -> None:
        self._target, self._compression, self._has_indexes = target, compression, has_indexes
        self._count, self._most_bytes = count, most_bytes
        self._files: list[_PartialFile] = []
        self._indexes: list[_PartialFile] = []
        self._records, self._state = 0, "is unchanged"
        target.require_no_folder()
        names = [f"{target.name}-00000"] if most_bytes else self._checked_names()
        self._mode = target.mode(is_sharded=names != [target.name])
        try:
            for name in names:
                self._begin(name)
        except BaseException:
            self.is_precious = False
            self.abandon()
            raise
        if not (count or most_bytes or has_indexes):  # This spares two calls for each record.
            self.add_frame = self._files[0].write  # type: ignore[method-assign, assignment]

    def _names(self) -> list[str]:
        return self._target.names(len(self._files) if self._most_bytes else self._count)

    def paths(self) -> list[str]:
        return list(map(self._target.shown, self._names()))

    def _checked_names(self) -> list[str]:
        if (names := self._names()) != [self._target.name]:  # That one is known to be no folder.
            self._target.require_room(names)
        if self._has_indexes:
            self._target.require_room_for_indexes(names)
        return names

    def _begin(self, name: str) -> None:
        path_of = self._target.partial_path
        self._files.append(_PartialFile(path_of(name), self._mode, self._compression))
        if self._has_indexes:
            self._indexes.append(_PartialFile(path_of(name + INDEX_SUFFIX), self._mode))

    def _unfinished(self) -> list[_PartialFile]:
        first = -1 if self._most_bytes else 0
        return self._files[first:] + self._indexes[first:]

    def _shard_for(self, size: int) -> int:
        """Where the next frame goes. One that is larger than a shard gets one to itself."""
        if self._most_bytes and 0 < self._files[-1].size > self._most_bytes - size:
            for file in self._unfinished():
                file.close(sync=True)
            self._begin(f"{self._target.name}-{len(self._files):05}")
        return self._records % self._count if self._count else -1

    def add_frame(self, frame: bytes | bytearray) -> None:
        shard = self._shard_for(len(frame))
        if self._has_indexes:
            self._indexes[shard].write(b"%d %d\n" % (self._files[shard].size, len(frame)))
        self._files[shard].write(frame)
        self._records += 1

    def add_frames(self, data: Bytes, bounds: Offsets) -> None:
        """Frames that lie end to end."""
        sizes, count = lengths_of(bounds), self._count or 1
        if self._most_bytes:
            cuts = cuts_by_size(bounds, self._most_bytes, self._files[-1].size)
            for start, end in pairwise(dict.fromkeys(cuts)):
                shard = self._shard_for(int(sizes[start]))
                self._add_to(shard, data[bounds[start] : bounds[end]], sizes[start:end])
        elif count == 1:
            self._add_to(0, data[bounds[0] : bounds[-1]], sizes)
        else:
            for first in range(min(count, len(sizes))):
                own = Spans(bounds[:-1], sizes)[first::count]
                self._add_to((self._records + first) % count, join(data, own), own.lengths)
        self._records += len(sizes)

    def _add_to(self, shard: int, data: Bytes, sizes: Offsets) -> None:
        if self._has_indexes:
            offsets = splits_of(sizes)[:-1] + self._files[shard].size
            self._indexes[shard].write(format_lines(offsets, sizes))
        self._files[shard].write(data.data)

    def flush(self) -> None:
        for file in self._unfinished():
            file.flush()

    def publish(self) -> None:
        for file in self._unfinished():
            file.close(sync=True)
        # With `most_bytes`, only now are the names known.
        names = self._checked_names() if self._most_bytes else self._names()
        if self._has_indexes:
            names += [name + INDEX_SUFFIX for name in names]
        paths = [file.path for file in self._files + self._indexes]
        try:
            self._target.publish(dict(zip(names, paths, strict=True)), is_synced=True)
        except BaseException as error:
            if isinstance(error, NotRestoredError) or not self._target.is_local:
                self._state = "may be incomplete"
            raise

    def abandon(self) -> str | None:
        """Save what can still be written, or discard it all. Returns what the user should know."""
        for file in self._unfinished():
            with suppress(OSError):
                file.close(sync=False)
        paths = [file.path for file in self._files + self._indexes if file.is_in_place()]
        if self.is_precious and paths:
            others = f" and {len(paths) - 1} more beside it" if len(paths) > 1 else ""
            return f"its target {self._state}. What it wrote is in {printable(paths[0])}{others}."
        for path in paths:
            os.remove(path)
        return None
