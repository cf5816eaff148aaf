"""`Writer`: records to files that appear whole or not at all."""

from __future__ import annotations

import errno
import io
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from ..codec.encoding import Encoder
from ..codec.frames import frame
from ..codec.spans import Bytes, Offsets
from ..errors import SchemaError, printable
from ..files.compression import to_compression
from ..files.pace import keep_freed_memory
from ..files.shard_names import compression_by_name
from ..files.sources import Location
from ..files.targets import Target, remove_local
from ..schema.features import Feature
from ..schema.schema import Schema
from .options import optional_number
from .shards import Shards


class Writer:
    """Writes records to a path, a URL or a binary file object. Use it in a `with` block.

    Files get their names on `close`, replacing the target's earlier shards and indexes. Until then
    the data is in hidden `.name.partial` files beside them, which stay, with a warning, if the
    writer fails or is never closed.

    `compression` is "gzip", "zlib" or None; "auto" goes by the suffix. `shards` deals the records
    out in turn, and `max_shard_bytes` fills one shard after another, counting bytes before
    compression. `index` writes a `.idx` beside each file.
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
        compression = to_compression(compression)
        name = getattr(target, "name", "") if hasattr(target, "write") else os.fsdecode(target)  # type: ignore[arg-type]
        if compression == "auto":
            # gzip.open("x.gz") has that name too, and compresses by itself.
            is_plain_file = not hasattr(target, "write") or isinstance(
                getattr(target, "raw", target), io.FileIO
            )
            compression = (
                compression_by_name(name) if is_plain_file and isinstance(name, str) else ""
            )
        self._own_file: IO[bytes] | None = None
        destination = self._destination(
            target, name, storage_options, bool(shards or max_shard_bytes or index)
        )
        keep_freed_memory()
        self._shards = Shards(destination, compression, shards, max_shard_bytes, index)
        self._abandon = weakref.finalize(self, _abandon, self._shards, self._own_file, os.getpid())
        self._has_failed = False

    def _destination(
        self, target: Any, name: str, options: Mapping[str, Any] | None, needs_names: bool
    ) -> Any:
        if isinstance(target, io.TextIOBase):
            raise TypeError("open the file in binary mode: open(path, 'wb')")
        is_device = (
            not hasattr(target, "write")
            and os.path.exists(name)
            and not (os.path.isfile(name) or os.path.isdir(name))
        )
        if hasattr(target, "write") or is_device:
            if needs_names:
                raise ValueError("shards, max_shard_bytes and index need the path of a file")
            if is_device:  # A pipe or a device cannot be replaced by a rename.
                target = self._own_file = open(name, "wb", buffering=0)  # noqa: SIM115
            return target
        located = Target(target, options)
        if located.is_folder() or name.endswith(("/", os.sep)):
            raise IsADirectoryError(errno.EISDIR, "The target is a folder; name a file in it", name)
        return located

    @property
    def paths(self) -> list[str]:
        """The files' final names. With `max_shard_bytes` they are settled only on `close`."""
        return self._shards.paths()

    def write(
        self, row: Mapping[str, Any] | Any, sequences: Mapping[str, Any] | None = None
    ) -> None:
        """Write a dict, a protobuf message or bytes. With `sequences`, write a SequenceExample."""
        if type(row) is dict or isinstance(row, Mapping) or sequences is not None:
            self.write_record(self._encoder.record({} if row is None else row, sequences))
        elif hasattr(row, "SerializeToString"):
            self.write_record(row.SerializeToString(deterministic=True))
        elif isinstance(row, bytes | bytearray | memoryview):
            self.write_record(row)
        else:
            raise SchemaError(
                f"a record is a dict, a protobuf message or bytes, not a {type(row).__name__}."
            )

    def write_record(self, data: bytes | bytearray | memoryview) -> None:
        """Write a payload as it is."""
        framed = frame(data if type(data) is bytes else memoryview(data).tobytes())
        self._begin()
        self._shards.add_frame(framed)
        self._has_failed = False

    def write_batch(self, columns: Any, sequences: Any = None) -> None:
        """Write a dict of columns (arrays, lists, `Ragged`), a DataFrame or an Arrow table.

        `sequences` holds the feature lists in the same way. In an error, `record` is the row.
        """
        self._write_frames(self._encoder.batch(columns, sequences))

    def _write_frames(self, pieces: Iterable[tuple[Bytes, Offsets]]) -> None:
        self._begin()
        has_begun = False
        try:
            for data, bounds in pieces:
                has_begun = True
                self._shards.add_frames(data, bounds)
        except SchemaError:
            self._has_failed = has_begun
            raise
        self._has_failed = False

    def _begin(self) -> None:
        """A write counts as failed until it is through, so that a torn one is never published."""
        if not self._abandon.alive:
            raise ValueError("the writer is closed")
        if self._has_failed:
            raise OSError("an earlier write failed part-way, so the output cannot be completed")
        self._has_failed = True

    def flush(self) -> None:
        """Hand all records so far to the operating system. They stay under the hidden name."""
        self._begin()
        self._shards.flush()
        self._has_failed = False

    def close(self) -> None:
        """Finish the files and give them their names. A second call does nothing."""
        if not self._abandon.alive:
            return
        try:
            self._begin()
            self._shards.finish()
            self._shards.publish()
        except BaseException:
            self._abandon()
            raise
        self._abandon.detach()
        if self._own_file:
            self._own_file.close()

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Close, or on failure leave nothing behind: for callers whose source still has the data."""
        self._shards.is_precious = False
        with self:
            yield

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._abandon()


def check_sharding(
    shards: int | None, max_shard_bytes: int | None
) -> tuple[int | None, int | None]:
    if shards is not None and max_shard_bytes is not None:
        raise ValueError("give shards or max_shard_bytes, not both")
    return optional_number("shards", shards, least=1), optional_number(
        "max_shard_bytes", max_shard_bytes, least=1
    )


def _abandon(shards: Shards, own_file: IO[bytes] | None, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has a copy of the buffers, and no business with them.
        return
    with suppress(OSError, ValueError):
        shards.finish(sync=False)
    if own_file:
        own_file.close()
    if not shards.is_precious:
        for path in shards.partial_paths():
            remove_local(path)
    elif paths := shards.partial_paths():
        others = f" and {len(paths) - 1} more beside it" if len(paths) > 1 else ""
        warnings.warn(
            "the writer did not get to close, so its target is unchanged. What it wrote is in "
            f"{printable(paths[0])}{others}.",
            stacklevel=4,
        )
