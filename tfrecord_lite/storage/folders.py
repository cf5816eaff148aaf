"""The local folder that output is published in. `RemoteFolder` has the same methods."""

from __future__ import annotations

import errno
import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from ..errors import printable
from .files import SourceFile, is_url
from .local import local_file
from .staging import remove_local, unique_partial_name

Folder: TypeAlias = "LocalFolder | RemoteFolder"

LOCAL_SCHEMES = ("file://", "local://")


def without_local_scheme(location: str) -> str:
    """The path that a `file://` URL stands for, or else the location as it is."""
    if not location.startswith(LOCAL_SCHEMES):
        return location
    from .remote.stores import filesystem

    return filesystem(location, None)[1]


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.path = os.path.join(os.path.realpath(path), "")

    def entries(self, containing: str) -> list[str]:
        """The names in the folder that contain this text."""
        try:
            return [name for name in os.listdir(self.path) if containing in name]
        except FileNotFoundError:
            return []

    def existing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.path + name)]

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.path + name)

    def is_empty_folder(self, name: str) -> bool:
        return self.is_folder(name) and not os.listdir(self.path + name)

    def file(self, name: str) -> SourceFile | None:
        """The regular file of this name, if there is one."""
        return local_file(self.path + name) if os.path.isfile(self.path + name) else None

    def first_within(self, names: Iterable[str], locations: Iterable[str]) -> str | None:
        """The first of the paths or URLs that is one of these entries, or lies inside one."""
        folders = tuple(os.path.realpath(self.path + name) + os.sep for name in names)
        for location in locations if folders else ():
            path = without_local_scheme(location)
            if not is_url(path) and (os.path.realpath(path) + os.sep).startswith(folders):
                return location
        return None

    def publish(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        """Rename the staged files or folders to their names, and remove the earlier entries.

        Earlier shards go first. If the process dies half-way, a shard is missing, which readers
        notice, and old shards never mix with new.
        """
        first = next(iter(staged))
        for name in earlier:
            if name != first:  # The first rename replaces this one, so it is never missing.
                remove_local(self.path + name)
        for name, path in staged.items():
            self._replace(path, name)
        self._sync()

    def _replace(self, staged: str, name: str) -> None:
        final = self.path + name
        if not (os.path.isdir(staged) and os.path.lexists(final)):
            os.replace(staged, final)
            return
        # A folder cannot be renamed over anything, so the old entry is moved aside first.
        aside = self.path + unique_partial_name(name)
        os.replace(final, aside)
        try:
            os.replace(staged, final)
        except BaseException:
            os.replace(aside, final)
            raise
        remove_local(aside)

    def _sync(self) -> None:
        """Make the renames last through a power cut, where the system allows it."""
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class RemoteFolder:
    """The folder that holds `url`. Names are relative to it, and may have slashes in them."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        from .remote.stores import filesystem

        self._options = options
        self._system, path = filesystem(url, options)
        self._url, self._path = _parent(url), _parent(path)
        # The clients of object stores (S3, GCS, Azure) split a path into a bucket and a key.
        self._has_buckets = hasattr(self._system, "split_path")
        self._made: set[str] = set()
        if self._has_buckets and not self._path:
            raise IsADirectoryError(errno.EISDIR, "The target is a bucket; add a name to it", url)
        self._system.invalidate_cache()

    def require_bucket(self) -> None:
        """Refuse a mistyped bucket before any work is done for it."""
        bucket = self._path.partition("/")[0]
        if self._has_buckets and not self._system.exists(bucket):
            try:
                # `exists` is also false for a user who has rights to only a part of the bucket.
                with suppress(PermissionError):
                    self._system.ls(bucket)
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "No such bucket", self._url) from None

    def entries(self, containing: str) -> list[str]:
        """The names in the folder that contain this text."""
        self._system.invalidate_cache()
        try:
            paths = self._system.ls(self._path, detail=False)
        except FileNotFoundError:
            return []
        own = self._path.strip("/")  # An object store may list the folder's own marker object.
        names = {
            path.rstrip("/").rpartition("/")[2]
            for path in paths
            if containing in path and path.strip("/") != own
        }
        return [name for name in names if containing in name]

    def existing(self, names: Iterable[str]) -> list[str]:
        present = set(self.entries(""))
        return [name for name in names if name in present]

    def is_folder(self, name: str) -> bool:
        return bool(self._system.isdir(self._path + name))

    def is_empty_folder(self, name: str) -> bool:
        return self.is_folder(name) and not self._files(name)

    def file(self, name: str) -> SourceFile | None:
        """The file of this name, if there is one."""
        if not self._system.isfile(self._path + name):
            return None
        from .remote import Remote

        return Remote(self._url + name, self._options).file(self._url + name)

    def first_within(self, names: Iterable[str], locations: Iterable[str]) -> str | None:
        """The first of the paths or URLs that is one of these entries, or lies inside one."""
        from fsspec.core import get_filesystem_class, split_protocol, strip_protocol

        folders = tuple(f"{self._path}{name}/" for name in names)
        own = get_filesystem_class(split_protocol(self._url.rpartition("::")[2])[0]).protocol
        protocols = [own] if isinstance(own, str) else own
        for location in filter(is_url, locations):
            # One object has many URLs: `s3://`, `s3a://`, and either behind `simplecache::`.
            url = location.rpartition("::")[2]
            is_on_this_system = (split_protocol(url)[0] or "file") in protocols
            if is_on_this_system and f"{strip_protocol(url)}/".startswith(folders):
                return location
        return None

    def upload(self, local: str, name: str) -> list[str]:
        """Copy a local file or folder to this name. Returns the names of the files."""
        files = {local: name}
        if os.path.isdir(local):
            paths = [os.path.join(top, file) for top, _, files in os.walk(local) for file in files]
            files = {path: name + path[len(local) :].replace(os.sep, "/") for path in paths}
        for path, remote in files.items():
            self._make_parent(remote)
            self._system.put_file(path, self._path + remote)
        return list(files.values())

    def download(self, name: str, local: str) -> None:
        """Copy a file or a folder that `upload` made."""
        files = self._files(name)
        if not files:
            raise FileNotFoundError(errno.ENOENT, "No such file or folder", self._url + name)
        for remote in files:
            path = local + remote[len(name) :]
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._system.get_file(self._path + remote, path)

    def remove(self, name: str) -> None:
        """Remove a file or a whole folder, if it exists."""
        found = self._find(name, with_folders=not self._has_buckets)
        for inner in sorted(found, reverse=True):  # A folder sorts before what it holds.
            with suppress(FileNotFoundError):
                is_folder = found[inner] and not self._has_buckets
                (self._system.rmdir if is_folder else self._system.rm_file)(self._path + inner)
        self._made.clear()

    def publish(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        """Upload the staged files or folders to their names, and remove the earlier entries.

        Nothing is touched until everything is uploaded to a hidden folder, and nothing is deleted
        until everything is in place.
        """
        work = unique_partial_name(next(iter(staged)))
        replaced = [name for name in earlier if name in staged]
        try:
            files = [
                uploaded.removeprefix(f"{work}/new/")
                for name, path in staged.items()
                for uploaded in self.upload(path, f"{work}/new/{name}")
            ]
            self._swap(work, files, replaced)
        except _NotRestoredError:
            raise
        except BaseException:
            with suppress(Exception):  # The first error is the one worth showing.
                self.remove(work)
            raise
        for name in earlier:
            if name not in staged:
                self.remove(name)
        self.remove(work)

    def _swap(self, work: str, new: list[str], replaced: list[str]) -> None:
        """Move the old files to `work/old` and the new ones out of `work/new`, or undo it all.

        All the old files leave before a new one arrives. If the process dies half-way, a shard is
        missing, which readers notice, and old shards never mix with new.
        """
        old = [file for name in replaced for file in self._files(name)]
        overwritten = old if len(new) == 1 and old == new else []  # One file needs no more.
        moved: list[str] = []
        placed: list[str] = []
        try:
            for name in [] if overwritten else old:
                was_copied = self._transfer(name, f"{work}/old/{name}")
                if was_copied and not moved:
                    # Find out that the old files could be put back before deleting any of them.
                    self._transfer(f"{work}/old/{name}", name)
                moved.append(name)
                if was_copied:
                    self._system.rm_file(self._path + name)
            for name in [] if overwritten else replaced:
                self.remove(name)  # Only empty folders are left.
            for name in new:
                if not overwritten:
                    placed.append(name)  # A request may take effect and still fail.
                self._transfer(f"{work}/new/{name}", name)
        except BaseException as error:
            self._undo(work, placed, moved, error)
            raise

    def _undo(self, work: str, placed: list[str], moved: list[str], cause: BaseException) -> None:
        try:
            for name in placed:
                self.remove(name)
            for name in moved:
                self._transfer(f"{work}/old/{name}", name)
        except BaseException:
            if moved:
                raise _NotRestoredError(
                    "replacing the target failed, and so did putting its old files back. Those "
                    f"that are missing are in {printable(self._url + work)}/old."
                ) from cause

    def _transfer(self, source: str, destination: str) -> bool:
        """Rename a file where the file system can, or else copy it. True if it was copied."""
        from fsspec import AbstractFileSystem

        self._make_parent(destination)
        paths = self._path + source, self._path + destination
        # A wrapper's own `mv` may hand the paths on to one that expands globs.
        can_rename = type(self._system).mv is not AbstractFileSystem.mv
        if not can_rename or glob.has_magic("".join(paths)):
            # FTP and SFTP cannot copy, but their `mv` takes paths literally.
            with suppress(NotImplementedError):
                self._system.cp_file(*paths)
                return True
        self._system.mv(*paths)
        return False

    def _make_parent(self, name: str) -> None:
        # An object store has no folders to make, and its `makedirs` would create the bucket.
        folder = _parent(self._path + name)
        if not self._has_buckets and folder not in self._made:
            with suppress(OSError):  # If the folder is really missing, the next step says so.
                self._system.makedirs(folder, exist_ok=True)
            self._made.add(folder)

    def _files(self, name: str) -> list[str]:
        """The name of a file, or the names of all the files in a folder."""
        return [inner for inner in self._find(name) if not inner.endswith("/")]

    def _find(self, name: str, with_folders: bool = False) -> dict[str, bool]:
        """Whether each entry at or below this name is a folder."""
        path = self._path + name
        self._system.invalidate_cache()
        try:
            info = self._system.info(path)
        except FileNotFoundError:
            return {}
        if info["type"] != "directory":
            return {name: False}
        entries = self._system.find(path, withdirs=with_folders, detail=True)
        return {
            inner.lstrip("/").removeprefix(self._path.lstrip("/")): info["type"] == "directory"
            for inner, info in entries.items()
            if with_folders or info["type"] != "directory" or inner.endswith("/")
        }


class _NotRestoredError(OSError):
    """The hidden folder holds the only copy of some old files, so it has to stay."""


def _parent(path: str) -> str:
    """Everything up to and including the slash before the last name."""
    folder, slash, _ = path.rstrip("/").rpartition("/")
    return folder + slash
