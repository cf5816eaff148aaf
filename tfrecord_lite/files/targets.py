"""Output that appears whole or not at all: written under a hidden name, then put in place."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from .index import INDEX_SUFFIX
from .shard_names import is_shard_of
from .sources import Location, is_url

PARTIAL_SUFFIX = ".partial"
# What a conversion needs for the way back. A file with no room for it has it hidden beside it.
METADATA_NAME = "tfrecord_lite.json"


def metadata_name(name: str) -> str:
    return f".{name}.{METADATA_NAME}"


def is_device(path: Location) -> bool:
    """Whether the path leads to a pipe or a device, which a rename must not replace."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


class Target:
    """A name in a folder, local or behind a URL. Remote files are staged in a temporary folder."""

    def __init__(
        self, location: Location, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        given = self._given = os.fsdecode(location)
        self._system: Any = None
        if is_url(given):
            from .remote import filesystem, is_http

            if is_http(given):
                message = "HTTP is for reading only; write to a path or another kind of URL"
                raise OSError(errno.EROFS, message, given.partition("?")[0])
            self._system, path = filesystem(given, storage_options)
            self._prefix, self.name = _split_last(given.rstrip("/"))
            self._folder = _split_last(path.rstrip("/"))[0]
            self._staging: str | None = None
            return
        given = os.path.expanduser(given).rstrip("/" + os.sep) or given
        if os.path.islink(given) or os.path.basename(given) in ("", os.curdir, os.pardir):
            given = os.path.realpath(given)
        folder, self.name = os.path.split(given)
        self._prefix = os.path.join(folder, "")
        self._folder = self._staging = os.path.join(os.path.realpath(folder), "")

    @property
    def is_local(self) -> bool:
        return self._system is None

    def shown(self, name: str) -> str:
        """The path or URL of a name in the folder, as the user would write it."""
        return self._prefix + name

    def partial(self, name: str) -> str:
        """The local path at which to write what will have this name."""
        if is_device(os.path.expanduser(self._given)):
            raise OSError(
                errno.EINVAL, "The target is a pipe or a device; name a file", self._given
            )
        if self._staging is None:
            self._staging = tempfile.mkdtemp(prefix="tfrecord_lite-")
        os.makedirs(self._staging, exist_ok=True)
        return os.path.join(self._staging, f".{name}{PARTIAL_SUFFIX}")

    def is_folder(self) -> bool:
        return (self._system.isdir if self._system else os.path.isdir)(self._folder + self.name)

    def require_no_folder(self) -> None:
        if self.is_folder() or self._given.endswith(("/", os.sep)):
            message = "The target is a folder; name a file in it"
            raise IsADirectoryError(errno.EISDIR, message, self._given)

    def earlier(self) -> list[str]:
        """The names that the target already has: itself, its shards, their indexes and metadata."""
        return sorted(filter(self._is_own, self._listing()))

    def _is_own(self, name: str) -> bool:
        stem = _described(name)
        return self.name in (name, stem) or is_shard_of(stem, self.name)

    def _listing(self) -> list[str]:
        try:
            if self.is_local:
                return os.listdir(self._folder)
            self._system.invalidate_cache()
            paths = self._system.ls(self._folder, detail=False)
        except FileNotFoundError:
            return []
        return [_split_last(path.rstrip("/"))[1] for path in paths]

    def require_new(self) -> None:
        """Refuse a target that exists, unless it is an empty folder."""
        names = [name for name in self.earlier() if name in (self.name, _described(name))]
        if self.is_local and self.is_folder() and not os.listdir(self._folder + self.name):
            names = [name for name in names if name != self.name]
        if names:
            message = "The target exists; to replace it, use overwrite=True or --overwrite"
            raise FileExistsError(errno.EEXIST, message, self.shown(names[0]))

    def covers(self, paths: Iterable[str]) -> str | None:
        """One of these paths that publishing would replace, if any."""
        if self.is_local:
            earlier = [os.path.realpath(self._folder + name) for name in self.earlier()]
        else:
            earlier = list(map(self.shown, self.earlier()))
        folders = tuple(each + (os.sep if self.is_local else "/") for each in earlier)
        for path in paths:
            own = os.path.realpath(path) if self.is_local and not is_url(path) else path
            if own in earlier or own.startswith(folders):
                return path
        return None

    def publish(self, partials: Mapping[str, str]) -> None:
        """Put finished files or folders in place by name, and remove what the target was before.

        Earlier shards go first. If the process dies half-way, a shard is missing, which readers
        notice, and old shards never mix with new.
        """
        if not self.is_local:
            partials = {name: self._upload(path, name) for name, path in partials.items()}
        for name in self.earlier():
            if name != self.name or name not in partials:
                self._remove(self._folder + name)
        for name, path in partials.items():
            self._replace(path, self._folder + name)
        if self.is_local:
            _sync_folder(self._folder)
        elif self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def _upload(self, path: str, name: str) -> str:
        remote = f"{self._folder}.{name}{PARTIAL_SUFFIX}"
        uploads = {path: remote}
        if os.path.isdir(path):
            if self._system.exists(remote):
                self._remove(remote)
            files = [
                os.path.join(folder, file) for folder, _, files in os.walk(path) for file in files
            ]
            uploads = {file: remote + file[len(path) :].replace(os.sep, "/") for file in files}
        for local, uploaded in uploads.items():
            with suppress(OSError):  # Object stores have no folders to make.
                self._system.makedirs(_split_last(uploaded)[0], exist_ok=True)
            self._system.put_file(local, uploaded)
        return remote

    def _replace(self, partial: str, final: str) -> None:
        if not self.is_local:
            is_folder = self._system.isdir(partial)
            if is_folder and self._system.exists(final):
                self._remove(final)
            self._system.mv(partial, final, recursive=is_folder)
        elif os.path.isdir(partial) and os.path.lexists(final):
            # A folder cannot be renamed over anything, so the old one steps aside first.
            aside = tempfile.mkdtemp(prefix=f".{self.name}.", suffix=".old", dir=self._folder)
            os.replace(final, os.path.join(aside, self.name))
            os.replace(partial, final)
            shutil.rmtree(aside)
        else:
            os.replace(partial, final)

    def _remove(self, path: str) -> None:
        if self.is_local:
            remove_local(path)
        else:
            self._system.rm(path, recursive=True)

    @contextmanager
    def replacing(self) -> Iterator[str]:
        """A free local path for a file or a folder, which becomes the target if all goes well."""
        partial = self.partial(self.name)
        remove_local(partial)
        try:
            yield partial
            if os.path.isfile(partial):
                with open(partial, "ab") as file:
                    os.fsync(file.fileno())
            self.publish({self.name: partial})
        finally:
            remove_local(partial)


def remove_local(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def _described(name: str) -> str:
    """The name of the file that this is the index or the metadata of, or else the name itself."""
    owner = name[1:].removesuffix(f".{METADATA_NAME}")
    return owner if name == metadata_name(owner) else name.removesuffix(INDEX_SUFFIX)


def _split_last(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    return folder + slash, name


def _sync_folder(folder: str) -> None:
    """Make the renames last through a power cut, where the system allows it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
