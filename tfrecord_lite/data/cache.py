"""What is kept in `cache_dir`: plain copies of compressed files, and counts of their records."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ..codec.frames import CHECKSUM_BYTES, HEADER_BYTES
from ..errors import CorruptRecordError
from ..files.compression import compression_of
from ..files.frame_reader import Frames, Framing, read_frames
from ..files.handles import LocalFile, SourceFile
from ..files.index import indexes_beside, sound_bounds
from ..files.pace import Pace
from ..files.sources import Location
from .record_map import FileMap, map_file, scan_file

# Part of every name in the cache, so that a release never misreads another's files.
_FORMAT = "v1"


class Cache:
    """With no folder given, a temporary one is made on demand and goes when this object does."""

    def __init__(self, folder: Location | None) -> None:
        self._folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        self._temporary: str | None = None

    def __getstate__(self) -> dict[str, str | None]:
        return {"_folder": self._folder, "_temporary": None}

    def plain_copy(
        self, file: SourceFile, framing: Framing, report: Callable[[CorruptRecordError], None]
    ) -> tuple[LocalFile, FileMap]:
        """The file's sound frames at their own offsets, in a local file that can seek."""
        lasting = self._path(file, "tfrecord")
        if lasting and os.path.exists(lasting):
            copy = LocalFile(lasting, os.path.getsize(lasting))
            with suppress(CorruptRecordError):  # A damaged copy is made again.
                plain = replace(
                    framing, compression="", recovers=False, checks_payloads=framing.recovers
                )
                return copy, map_file(copy, plain, _raise)
        damage: list[CorruptRecordError] = []
        with self._new_file(self._folder if lasting else None) as path, open(path, "wb") as output:

            def keep(frames: Frames) -> None:
                payloads = frames.payloads
                output.seek(frames.offsets[0])
                output.write(
                    frames.buffer[
                        payloads.starts[0] - HEADER_BYTES : payloads.ends[-1] + CHECKSUM_BYTES
                    ].data
                )

            found = scan_file(file, framing, damage.append if framing.recovers else _raise, keep)
        if lasting and not damage:
            os.replace(path, lasting)
            path = lasting
        elif lasting:  # A later run would not hear of the damage.
            path = shutil.move(path, self._temporary_folder())
        for error in damage:
            report(error)
        return LocalFile(path, os.path.getsize(path)), found

    def count(self, file: SourceFile, framing: Framing) -> int:
        """The number of records, with each damaged place as one."""
        if file.records is not None:
            return file.records
        path = self._path(file, "count")
        with suppress(OSError, ValueError), open(path or "", encoding="ascii") as stored:
            return int(stored.read())
        for index in indexes_beside(file):
            bounds = sound_bounds(file, index, compression_of(file, framing.compression))
            if bounds is not None:
                return len(bounds) - 1
        count, is_sound = 0, True
        for item in read_frames(
            file,
            replace(framing, checks_payloads=framing.recovers and framing.checks_payloads),
            Pace(),
        ):
            if not isinstance(item, Frames) and not framing.recovers:
                raise item
            count += len(item.offsets) if isinstance(item, Frames) else 1
            is_sound &= isinstance(item, Frames)
        if path and is_sound:
            with (
                self._new_file(self._folder) as partial,
                open(partial, "w", encoding="ascii") as output,
            ):
                output.write(f"{count}\n")
            os.replace(partial, path)
        return count

    def _path(self, file: SourceFile, suffix: str) -> str | None:
        """A name that changes when the file does; None if there is no telling, or no folder."""
        identity = file.identity()
        if self._folder is None or identity is None:
            return None
        digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:32]
        return os.path.join(self._folder, f"{_FORMAT}-{digest}.{suffix}")

    @contextmanager
    def _new_file(self, folder: str | None) -> Iterator[str]:
        """A name of its own, since several ranks may fill one cache at once."""
        folder = folder or self._temporary_folder()
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f".{os.urandom(12).hex()}.partial")
        try:
            yield path
        except BaseException:
            with suppress(OSError):
                os.remove(path)
            raise

    def _temporary_folder(self) -> str:
        if self._temporary is None:
            self._temporary = tempfile.mkdtemp(prefix="tfrecord_lite-")
            weakref.finalize(self, _remove, self._temporary, os.getpid())
        return self._temporary


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _raise(error: CorruptRecordError) -> None:
    raise error
