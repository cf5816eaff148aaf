"""`Target`: the name that output gets. It appears there whole or not at all."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ...errors import Message, option_hint
from ...records.index import INDEX_SUFFIX
from ..files import Location, is_url
from .folders import LOCAL_SCHEMES, Folder, LocalFolder, RemoteFolder, without_local_scheme
from .ownership import (
    described_name,
    earlier_output,
    is_our_folder,
    related_entries,
    why_not_replaceable,
)
from .staging import partial_name, remove_local, staging_path, sync_file


def is_device(path: Location) -> bool:
    """Whether the path leads to a pipe or a device, which a rename must not replace."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


class Target:
    """A name in a folder, local or behind a URL.

    Output is always staged on the local disk: beside the target, so that a rename publishes it,
    or for a URL in a temporary folder.
    """

    def __init__(
        self, location: Location, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        given = self._given = os.fsdecode(location)
        # Whether the output is folders (npy, images). If not, no folder is ever removed.
        self.writes_folders = False
        self._temporary: str | None = None
        self._folder: Folder
        if is_url(given) and not given.startswith(LOCAL_SCHEMES):
            self._folder = _remote_folder(given, storage_options)
            prefix, _, self.name = given.rstrip("/").rpartition("/")
            self._prefix = prefix + "/"
            return
        path = os.path.expanduser(without_local_scheme(given))
        self._local_path = path = path.rstrip("/" + os.sep) or path
        if os.path.islink(path) or os.path.basename(path) in ("", os.curdir, os.pardir):
            path = os.path.realpath(path)
        folder, self.name = os.path.split(path)
        self._folder = LocalFolder(folder)
        self._prefix = os.path.join(folder, "")
        if is_url(given):
            is_link = path != self._local_path
            self._prefix = f"file://{self._prefix}" if is_link else given[: given.rfind(self.name)]

    @property
    def is_local(self) -> bool:
        return isinstance(self._folder, LocalFolder)

    def shown(self, name: str) -> str:
        """The path or URL of a name in the folder, as the user would write it."""
        return self._prefix + name

    def is_folder(self) -> bool:
        return self._folder.is_folder(self.name)

    def require_no_folder(self) -> None:
        if self.is_folder() or self._given.endswith(("/", os.sep)):
            message = "The target is a folder; name a file in it"
            raise IsADirectoryError(errno.EISDIR, message, self._given)

    def require_new(self) -> None:
        """Refuse a target that exists, unless it is an empty folder."""
        names = [name for name in self._earlier() if name in (self.name, described_name(name))]
        if self.is_folder():
            names = [name for name in names if name != self.name]
            if not self._folder.is_empty_folder(self.name):
                names.insert(0, self.name)
        if names:
            message = Message(
                "The target exists", option_hint("overwrite", True, "; to replace it, use {}")
            )
            raise FileExistsError(errno.EEXIST, message, self.shown(names[0]))

    def require_room(self, names: Iterable[str]) -> None:
        """Refuse to give output these names if one is taken by something that is not ours."""
        self._require_replaceable(self._folder.existing(names))

    def _require_replaceable(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._folder.is_folder(name):
                continue
            # The user has named the target itself, but not its shards.
            is_replaceable = self.writes_folders and (
                name == self.name
                or is_our_folder(self._folder, name)
                or self._folder.is_empty_folder(name)
            )
            if not is_replaceable:
                message = "A folder has the name that the output needs; move it or choose another"
                raise IsADirectoryError(errno.EISDIR, message, self.shown(name))

    def require_room_for_indexes(self, names: Iterable[str]) -> None:
        """Refuse to index the files of these names if that would replace another file's index."""
        indexes = self._folder.existing(name + INDEX_SUFFIX for name in names)
        self._require_replaceable(indexes)
        for name in indexes:
            if reason := why_not_replaceable(self._folder, name):
                message = f"The new index would replace a file that {reason}; rename that file"
                raise FileExistsError(errno.EEXIST, message, self.shown(name))

    def covers(self, paths: Iterable[str]) -> str | None:
        """One of these paths that publishing would replace, if any."""
        return self._folder.first_within([self.name, *self._earlier()], paths)

    def _earlier(self) -> list[str]:
        entries = related_entries(self._folder, self.name)
        return earlier_output(self._folder, entries, self.name, self.writes_folders)

    def partial_path(self, name: str) -> str:
        """The local path at which a writer keeps the file that will have this name."""
        return os.path.join(self._staging_folder(), partial_name(name))

    @contextmanager
    def staging(self) -> Iterator[str]:
        """Yield a free local path for a file or a folder. What is not published is removed."""
        try:
            with staging_path(self._staging_folder(), self.name) as path:
                yield path
        finally:
            self.release()

    @contextmanager
    def replacing(self) -> Iterator[str]:
        """Yield a local path for one file, which replaces the target and nothing beside it."""
        self.require_no_folder()
        with self.staging() as path:
            yield path
            sync_file(path)
            self._folder.publish({self.name: path}, [self.name])

    def publish(self, staged: Mapping[str, str]) -> None:
        """Give staged files or folders their names, and remove the target's earlier output."""
        entries = related_entries(self._folder, self.name)
        earlier = earlier_output(self._folder, entries, self.name, self.writes_folders)
        taken = staged.keys() & entries
        self._require_replaceable(sorted(taken.difference(earlier)))
        self._folder.publish(staged, sorted({*earlier, *taken}))
        if not self.is_local:
            for path in staged.values():
                remove_local(path)
            self.release()

    def release(self) -> None:
        """Remove the temporary folder of a remote target, unless it still holds something."""
        if self._temporary:
            with suppress(OSError):
                os.rmdir(self._temporary)
                self._temporary = None

    def _staging_folder(self) -> str:
        if not isinstance(self._folder, LocalFolder):
            if self._temporary is None:
                self._folder.require_bucket()
                self._temporary = tempfile.mkdtemp(prefix="tfrecord_lite-")
            return self._temporary
        if is_device(self._local_path):
            raise OSError(
                errno.EINVAL, "The target is a pipe or a device; name a file", self._given
            )
        os.makedirs(self._folder.path, exist_ok=True)
        return self._folder.path


def _remote_folder(url: str, storage_options: Mapping[str, Any] | None) -> Folder:
    from ..remote.stores import is_http

    if is_http(url):
        message = "HTTP is for reading only; write to a path or another kind of URL"
        raise OSError(errno.EROFS, message, url.partition("?")[0])
    return RemoteFolder(url, storage_options)
