"""What is kept in `cache_dir`: plain copies of compressed files, counts, and step indexes."""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import BinaryIO

from ..errors import CorruptRecordError, printable
from ..storage.files import Location, SourceFile, State
from ..storage.local import LocalFile, LocalVersion
from ..storage.staging import staging_path
from .file_map import FileMap, for_mapping, map_file, scan_file
from .frame_reader import Frames, Framing, OnDamage, OnFrames, raise_damage, walk_frames
from .index import indexes_beside, valid_bounds

# Part of every name in the cache, so that a release never misreads another's files.
_FORMAT = "v1"
_READ_ONLY_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)


class Cache:
    """With no folder given, a temporary one is made on demand and goes when this object does."""

    def __init__(self, folder: Location | None) -> None:
        self._folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))
        self._temporary: str | None = None
        self._is_read_only = False

    @property
    def is_lasting(self) -> bool:
        """Whether the user gave a folder, which other processes and later runs may share."""
        return self._folder is not None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_temporary": None}

    def to_state(self) -> State:
        """The temporary folder is left out, because it belongs to the process that made it."""
        return {"folder": self._folder, "is_read_only": self._is_read_only}

    @classmethod
    def from_state(cls, state: State) -> Cache:
        cache = cls(state["folder"])
        cache._is_read_only = state["is_read_only"]
        return cache

    def plain_copy(
        self,
        file: SourceFile,
        framing: Framing,
        report: OnDamage,
        on_frames: OnFrames | None = None,
    ) -> tuple[LocalFile, FileMap]:
        """The file's valid frames at their own offsets, in a local file that can seek."""
        cached = self.path(file, "tfrecord")
        if cached and (found := _map_earlier_copy(cached, framing)):
            return self._open_copy(cached, file, framing), found
        if cached and not self._can_write():
            cached = None
        damage: list[CorruptRecordError] = []
        with self._staging(self._folder if cached else None) as path:
            on_damage = damage.append if framing.recovers else raise_damage
            found = _copy_frames(file, path, framing, on_damage, on_frames)
            # A later run that found the copy of a damaged file would not hear of the damage.
            if cached and not damage:
                os.replace(path, cached)
                path = cached
            else:
                name = f"{os.urandom(12).hex()}.tfrecord"
                path = shutil.move(path, os.path.join(self._temporary_folder(), name))
        for error in damage:
            report(error)
        return self._open_copy(path, file, framing), found

    def has_copy(self, file: SourceFile) -> bool:
        return os.path.exists(self.path(file, "tfrecord") or "")

    def stored_count(self, file: SourceFile, framing: Framing) -> int | None:
        """The number of records, if it can be had without reading them."""
        if file.known_count is not None:
            return file.known_count
        if path := self.path(file, "count"):
            with suppress(OSError, ValueError), open(path, encoding="ascii") as stored:
                return int(stored.read())
        for index in indexes_beside(file):
            if (bounds := valid_bounds(file, index, framing.compression)) is not None:
                return len(bounds) - 1
        return None

    def count(self, file: SourceFile, framing: Framing, on_frames: OnFrames) -> int:
        """Read the file to count its records, with each damaged place as one."""
        on_damage = _ignore if framing.recovers else raise_damage
        valid, damaged = walk_frames(file, for_mapping(framing), on_damage, on_frames)
        if not damaged:
            self.store(file, "count", lambda output: output.write(b"%d\n" % valid))
        return valid + len(damaged)

    def store(self, file: SourceFile, suffix: str, write: Callable[[BinaryIO], object]) -> None:
        """Keep what `write` writes at `path(file, suffix)`, if there is such a place."""
        if (path := self.path(file, suffix)) and self._can_write():
            with self._staging(self._folder) as partial:
                with open(partial, "wb") as output:
                    write(output)
                os.replace(partial, path)

    def _open_copy(self, path: str, original: SourceFile, framing: Framing) -> PlainCopy:
        # Another rank may put its own, equal copy in this one's place at any time.
        version = LocalVersion(None, may_be_replaced=True)
        kept = original if original.is_picklable else None
        return PlainCopy(path, os.path.getsize(path), version, kept, framing, self)

    def path(self, file: SourceFile, suffix: str) -> str | None:
        """A name that changes when the file does; None for a stream, or with no folder."""
        identity = file.identity()
        if self._folder is None or identity is None:
            return None
        digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()[:32]
        return os.path.join(self._folder, f"{_FORMAT}-{digest}.{suffix}")

    def _can_write(self) -> bool:
        """Try it, since permission bits do not tell on a network file system. Warn once if not."""
        if self._is_read_only:
            return False
        try:
            with self._staging(self._folder) as path:
                open(path, "xb").close()
        except OSError as error:
            if error.errno not in _READ_ONLY_ERRORS:
                raise
            self._is_read_only = True
            warnings.warn(
                f"cache_dir '{printable(str(self._folder))}' cannot be written ({error.strerror}). "
                "What it lacks is made anew in each run, with copies in the temporary folder.",
                stacklevel=2,
            )
        return not self._is_read_only

    def _staging(self, folder: str | None) -> AbstractContextManager[str]:
        """A unique path, since several ranks may fill one cache at once."""
        return staging_path(folder or self._temporary_folder(), "cache")

    def _temporary_folder(self) -> str:
        if self._temporary is None:
            self._temporary = tempfile.mkdtemp(prefix="tfrecord_lite-")
            weakref.finalize(self, _remove, self._temporary, os.getpid())
        return self._temporary


class PlainCopy(LocalFile):
    """A copy in the cache. If it has been deleted, as a temporary one is, it is made again."""

    def __init__(
        self,
        path: str,
        size: int,
        version: LocalVersion,
        original: SourceFile | None,
        framing: Framing,
        cache: Cache,
    ) -> None:
        super().__init__(path, size, version)
        self._original, self._framing, self._cache = original, framing, cache

    def _state(self) -> State:
        return {
            **super()._state(),
            "kind": "copy",
            "original": self._original and self._original.to_state(),
            "framing": self._framing.to_state(),
            "cache": self._cache.to_state(),
        }

    @classmethod
    def restore(cls, state: State, original: SourceFile | None) -> PlainCopy:
        version = LocalVersion.from_state(state["version"])
        framing, cache = Framing.from_state(state["framing"]), Cache.from_state(state["cache"])
        return cls(state["path"], state["size"], version, original, framing, cache)

    def open_descriptor(self) -> int:
        try:
            return super().open_descriptor()
        except FileNotFoundError:
            if self._original is None:
                raise
        # Raises if the original has changed: the cache may already hold a copy of its successor.
        self._original.pin_version()
        # Any damage was reported when the first copy was made.
        self.path = self._cache.plain_copy(self._original, self._framing, _ignore)[0].path
        return super().open_descriptor()


def _map_earlier_copy(path: str, framing: Framing) -> FileMap | None:
    """None if there is no copy, or it is damaged or another user's."""
    plain = replace(for_mapping(framing), compression="", recovers=False)
    try:
        return map_file(LocalFile(path, os.path.getsize(path)), plain, raise_damage)
    except (FileNotFoundError, PermissionError, CorruptRecordError):
        return None


def _copy_frames(
    file: SourceFile, path: str, framing: Framing, report: OnDamage, on_frames: OnFrames | None
) -> FileMap:
    with open(path, "wb") as output:

        def keep(frames: Frames) -> None:
            output.seek(frames.offsets[0])
            output.write(frames.data.data)
            if on_frames:
                on_frames(frames)

        return scan_file(file, framing, report, keep)


def _ignore(error: CorruptRecordError) -> None:
    pass


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
