"""`Target`: the name that output gets. It appears there whole or not at all."""

from __future__ import annotations

import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import Message, option_hint
from ..records.compression import compression_of, holds_records
from ..records.index import INDEX_SUFFIX, valid_bounds
from ..records.names import around_numbers, is_shard_of
from ..storage.files import Location, SourceFile, is_url
from ..storage.folders import LOCAL_SCHEMES, Folder, LocalFolder, RemoteFolder, without_local_scheme
from ..storage.staging import partial_name, remove_local, staging_path, sync_file
from ..storage.streams import read_fully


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
    from ..storage.remote.stores import is_http

    if is_http(url):
        message = "HTTP is for reading only; write to a path or another kind of URL"
        raise OSError(errno.EROFS, message, url.partition("?")[0])
    return RemoteFolder(url, storage_options)


# What a conversion needs for the way back. A file with no room for it has it hidden beside it.
METADATA_NAME = "tfrecord_lite.json"
_INDEX_START = re.compile(rb"0 \d+\r?\n|\Z")


def metadata_name(name: str) -> str:
    return f".{name}.{METADATA_NAME}"


def described_name(name: str) -> str:
    """The name of the file that this is the index or the metadata of, or else the name itself."""
    owner = name[1:].removesuffix(f".{METADATA_NAME}")
    return owner if name == metadata_name(owner) else name.removesuffix(INDEX_SUFFIX)


def related_entries(folder: Folder, target: str) -> list[str]:
    """The names in the folder that begin as the target's, its shards' or their metadata's do.

    The folder may hold many thousands of other names, so this test has to be cheap.
    """
    stem = around_numbers(target)[0]
    is_related = re.compile(rf"\.?{re.escape(stem)}(?:\.|-\d+-of-|\Z)").match
    return list(filter(is_related, folder.entries(containing=stem)))


def earlier_output(
    folder: Folder, entries: list[str], target: str, writes_folders: bool
) -> list[str]:
    """The entries that the target already has: itself, its shards, their indexes and metadata.

    Folders count only if the new output is folders too, and they hold our metadata.
    """
    own = [
        name
        for name in entries
        if target in (name, owner := described_name(name)) or is_shard_of(owner, target)
    ]
    by_stem = _by_stem(entries) if any(name.endswith(INDEX_SUFFIX) for name in own) else {}

    def is_ours(name: str) -> bool:
        if folder.is_folder(name):
            return writes_folders and is_our_folder(folder, name)
        if name != target and name.endswith(INDEX_SUFFIX):
            return _is_our_index(folder, name, by_stem.get(described_name(name), []))
        return True

    return sorted(filter(is_ours, own))


def is_our_folder(folder: Folder, name: str) -> bool:
    return folder.file(f"{name}/{METADATA_NAME}") is not None


def why_not_replaceable(folder: Folder, index_name: str) -> str | None:
    """Why a new index must not replace the file of this name. A stale or damaged one may go."""
    index, owner = folder.file(index_name), described_name(index_name)
    if index is None or _describes(index, folder.file(owner)):
        return None
    if holds_records(index):
        return "holds records"
    for other in _by_stem(folder.entries(containing=f"{owner}.")).get(owner, []):
        if _describes(index, folder.file(other)):
            return f"is the index of {other!r}"
    return None


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """For each `stem`, the names `stem.suffix` that another tool would index as `stem.idx`."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix not in ("", INDEX_SUFFIX):
            by_stem.setdefault(stem, []).append(name)
    return by_stem


def _is_our_index(folder: Folder, name: str, other_owners: list[str]) -> bool:
    index = folder.file(name)
    if index is None or not _looks_like_an_index(index):
        return False
    if not other_owners:
        return True
    owner = folder.file(described_name(name))
    if owner is None:
        return False
    others = filter(None, map(folder.file, other_owners))
    return not any(map(holds_records, others)) or _describes(index, owner)


def _looks_like_an_index(file: SourceFile) -> bool:
    """FAISS, MXNet and Git also call their files `.idx`."""
    with file.open() as stream:
        return _INDEX_START.match(read_fully(stream, 32)) is not None


def _describes(index: SourceFile, file: SourceFile | None) -> bool:
    return file is not None and valid_bounds(file, index, compression_of(file, "auto")) is not None
