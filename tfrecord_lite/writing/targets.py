"""`Target`: the name that output gets. It appears there whole or not at all.

A target's *earlier output* is what publishing removes: the files with its name or that of one of
its shards, with their indexes and metadata. A name is not enough for a folder, nor for an index:
`train.idx` is our index of `train`, but also what other tools call that of `train.tfrecord`.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeAlias

from ..errors import Message, option_hint, quoted
from ..records.compression import holds_records
from ..records.index import INDEX_SUFFIX, indexed_bounds
from ..records.names import SHARD, SHARD_PLACE, around_numbers, is_template, shard_name
from ..storage import staging
from ..storage.files import File, Location, is_url, public_name
from ..storage.staging import LocalFolder, RemoteFolder, partial_name

# Given a way to get a file in a folder and the names of all its files, those that we wrote.
WrittenFiles: TypeAlias = Callable[[Callable[[str], File | None], list[str]], Iterable[str]]

# What a conversion needs for the way back. A file with no room for it has it hidden beside it.
METADATA_NAME = "tfrecord_lite.json"
# FAISS, MXNet and Git also call their files `.idx`.
_INDEX_START = re.compile(rb"0 \d+\r?\n|\Z")


def metadata_name(name: str) -> str:
    return f".{name}.{METADATA_NAME}"


def is_device(path: Location) -> bool:
    """Whether the path leads to a pipe or a device, which a rename must not replace."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


class Target:
    """A name in a folder, local or behind a URL.

    Output is always staged on the local disk: beside the target, so that a rename publishes it,
    or for a URL in the temporary folder.
    """

    # Whether its shards are named like `rows-00000-of-00002.csv`, which other tools expect.
    keeps_suffix_last = False
    # For output that is folders (npy, images). Without it, no folder is ever removed.
    written_files: WrittenFiles | None = None

    def __init__(
        self, location: Location, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        given = self._given = os.fsdecode(location)
        self._folder: LocalFolder | RemoteFolder
        if given.startswith(("http://", "https://")):
            message = "HTTP is for reading only; write to a path or another kind of URL"
            raise OSError(errno.EROFS, message, public_name(given))
        self.is_local = not is_url(given) or given.startswith(staging.LOCAL_SCHEMES)
        if not self.is_local:
            self._folder = RemoteFolder(given, storage_options)
            prefix, _, self.name = given.rstrip("/").rpartition("/")
            self._prefix = prefix + "/"
            return
        path = os.path.expanduser(staging.without_local_scheme(given))
        self._local_path = path = path.rstrip("/" + os.sep) or path
        if os.path.islink(path) or os.path.basename(path) in ("", os.curdir, os.pardir):
            path = os.path.realpath(path)
        folder, self.name = os.path.split(path)
        self._folder = LocalFolder(folder)
        self._prefix = os.path.join(folder, "")
        if is_url(given):
            is_link = path != self._local_path
            self._prefix = f"file://{self._prefix}" if is_link else given[: given.rfind(self.name)]

    def shown(self, name: str) -> str:
        """The path or URL of a name in the folder, as the user would write it."""
        return self._prefix + name

    def names(self, count: int | None) -> list[str]:
        """The names of `count` shards, or with None that of the one file."""
        if count is None and not is_template(self.name):
            return [self.name]
        return [shard_name(self._template(), index, count or 1) for index in range(count or 1)]

    def _template(self) -> str:
        if is_template(self.name) or not self.keeps_suffix_last:
            return self.name
        stem = os.path.splitext(around_numbers(self.name)[0])[0]
        return stem + SHARD_PLACE + self.name[len(stem) :]

    def require_no_folder(self) -> None:
        if self._given.endswith(("/", os.sep)) or any(self._folder.existing([self.name]).values()):
            message = "The target is a folder; name a file in it"
            raise IsADirectoryError(errno.EISDIR, message, self._given)

    def require_free(self, sources: Iterable[str], overwrite: bool) -> None:
        """Refuse to replace one of these paths, or without `overwrite` to replace anything."""
        # A writer that was interrupted left its records where the next one will write.
        replaced = [self.name, partial_name(self.name), *self._earlier()]
        if path := self._folder.first_within(replaced, sources):
            raise ValueError(f"the target would replace its own source, {path!r}: choose another")
        if not overwrite:
            self.require_new()

    def require_new(self) -> None:
        """Refuse a target that exists, unless it is an empty folder."""
        names = [self.name, *self._earlier(with_companions=False)]
        for name, is_folder in self._folder.existing(names).items():
            if not is_folder or self._folder.files(name):
                hint = option_hint("overwrite", True, "; to replace it, use {}")
                message = Message("The target exists", hint)
                raise FileExistsError(errno.EEXIST, message, self.shown(name))

    def require_room(self, names: Iterable[str]) -> None:
        """Refuse to give output these names if one is a folder that is not ours to replace."""
        for name, is_folder in self._folder.existing(names).items():
            if is_folder and not self._is_our_folder(name, is_needed=True):
                message = "A folder has the name that the output needs; move it or choose another"
                raise IsADirectoryError(errno.EISDIR, message, self.shown(name))

    def require_room_for_indexes(self, names: Iterable[str]) -> None:
        """Refuse to index these files if that would replace another's index, or records."""
        indexes = list(self._folder.existing(name + INDEX_SUFFIX for name in names))
        self.require_room(indexes)
        for name in indexes:
            index, owner = self._folder.file(name), name.removesuffix(INDEX_SUFFIX)
            if index is None or _describes(index, self._folder.file(owner)):
                continue
            others = _by_stem(self._folder.entries(owner)).get(owner, [])
            other = next((x for x in others if _describes(index, self._folder.file(x))), None)
            if other or holds_records(index):
                reason = f"is the index of {other!r}" if other else "holds records"
                message = f"The new index would replace a file that {reason}; rename that file"
                raise FileExistsError(errno.EEXIST, message, self.shown(name))

    def _earlier(self, with_companions: bool = True) -> list[str]:
        """The target's earlier output, sorted. Its companions are indexes and metadata."""
        # Shards of any format were once named as those of TFRecord are, with the numbers last.
        parts = [around_numbers(each) for each in (self._template(), self.name)]
        entries = self._folder.entries(parts[0][0])
        fold = str.lower if self._folder.ignores_case(entries) else str
        parts = [(fold(stem), fold(suffix)) for stem, suffix in parts]
        by_stem = _by_stem(entries) if with_companions else {}

        def is_output(name: str) -> bool:
            shard = SHARD.fullmatch(fold(name))
            if shard and (shard["stem"], shard["suffix"] or "") in parts:
                return all(text == f"{int(text):05}" for text in shard.group("index", "count"))
            return fold(name) == fold(self.name)

        def is_ours(name: str) -> bool:
            if is_output(name):
                return not entries[name] or self._is_our_folder(name)
            if entries[name] or not with_companions:
                return False
            if is_output(owner := name.removesuffix(INDEX_SUFFIX)):
                return self._is_our_index(owner, by_stem.get(owner, []))
            owner = name[1:].removesuffix(f".{METADATA_NAME}")
            return name == metadata_name(owner) and is_output(owner)

        return sorted(filter(is_ours, entries))

    def _is_our_folder(self, name: str, is_needed: bool = False) -> bool:
        """Whether we wrote all that it holds. Raises if it must be replaced, and we did not."""
        if self.written_files is None:
            return False
        files = [file[len(name) + 1 :] for file in self._folder.files(name)]
        written = set(self.written_files(lambda each: self._folder.file(f"{name}/{each}"), files))
        stranger = min((file for file in files if file not in written), default=None)
        if stranger and (written or (is_needed and name == self.name)):
            message = (
                f"The folder holds {quoted(stranger)}, which no conversion is known to have "
                "written; move that away, delete the folder yourself, or choose another target"
            )
            raise FileExistsError(errno.EEXIST, message, self.shown(name))
        return not stranger and (is_needed or bool(written))

    def _is_our_index(self, name: str, other_owners: list[str]) -> bool:
        """Whether `name.idx` is an index of `name`, and not of one of these other files."""
        index = self._folder.file(name + INDEX_SUFFIX)
        if index is None or not _INDEX_START.match(index.read(0, 32)):
            return False
        if not other_owners:
            return True
        owner = self._folder.file(name)
        others = filter(None, map(self._folder.file, other_owners))
        return bool(owner) and (not any(map(holds_records, others)) or _describes(index, owner))

    def mode(self, is_sharded: bool = False) -> int:
        """The mode for staged files: private, unless everyone may read the earlier output."""
        if not isinstance(self._folder, LocalFolder):
            return 0o600
        names = self._earlier(with_companions=False) if is_sharded else [self.name]
        is_public = all(staging.mode_of(self._folder.path + name) & stat.S_IROTH for name in names)
        return 0o666 if is_public else 0o600

    def partial_path(self, name: str) -> str:
        """Where a writer keeps the file of this name. Beside the target, a user can predict it."""
        hidden = partial_name(name) if self.is_local else staging.unique_partial_name(name)
        return os.path.join(self._staging_folder, hidden)

    def staging(self) -> AbstractContextManager[str]:
        """Yields a free local path for a file or a folder. What is not published is removed."""
        return staging.staging_path(self._staging_folder, self.name)

    @contextmanager
    def replacing(self) -> Iterator[str]:
        """Yield a local path for one file, which replaces the target and nothing beside it."""
        self.require_no_folder()
        with self.staging() as path:
            staging.create(path, self.mode()).close()
            yield path
            staging.sync(path)
            self._folder.publish({self.name: path}, list(self._folder.existing([self.name])))

    def publish(self, staged: Mapping[str, str], is_synced: bool = False) -> None:
        """Give staged files or folders their names, and remove the target's earlier output."""
        for path in () if is_synced else filter(os.path.isfile, staged.values()):
            staging.sync(path)
        earlier = self._earlier()
        # Where letter case is ignored, `Train` is taken for `train` too, and must not move twice.
        known = {name.lower() for name in earlier}
        taken = self._folder.existing(name for name in staged if name.lower() not in known)
        self.require_room(taken)
        self._folder.publish(staged, [*taken, *earlier])

    @cached_property
    def _staging_folder(self) -> str:
        if isinstance(self._folder, RemoteFolder):
            self._folder.require_bucket()  # Before any work is done for a mistyped one.
            return tempfile.gettempdir()
        if is_device(self._local_path):
            message = "The target is a pipe or a device; name a file"
            raise OSError(errno.EINVAL, message, self._given)
        os.makedirs(self._folder.path, exist_ok=True)
        return self._folder.path


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """For each `stem`, the names `stem.suffix` that another tool would index as `stem.idx`."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix not in ("", INDEX_SUFFIX):
            by_stem.setdefault(stem, []).append(name)
    return by_stem


def _describes(index: File, file: File | None) -> bool:
    return file is not None and indexed_bounds(file, "auto", index) is not None
