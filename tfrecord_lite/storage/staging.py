"""Staging: output is written under a hidden name, and gets its real name once it is complete.

*Publishing* gives staged files or folders their names and removes earlier ones. If it fails, the
earlier ones are put back. All of them leave before a new one arrives, so a process that is killed
half-way leaves a shard missing, which readers notice, and never a mix of old and new shards.
"""

from __future__ import annotations

import errno
import glob
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import printable, warn
from .files import File, is_url, local_file

LOCAL_SCHEMES = ("file://", "local://")
# Leaves room for the rest of a unique name within the usual limit of 255 bytes.
_LONGEST_LABEL = 48


def partial_name(name: str) -> str:
    """The hidden name under which a writer keeps the file `name` until it is complete."""
    return f".{name}.partial"


def unique_partial_name(label: str) -> str:
    """A hidden name that nothing else uses. The label tells a user what a leftover was for."""
    return partial_name(f"{label[:_LONGEST_LABEL]}.{os.urandom(8).hex()}")


@contextmanager
def staging_path(folder: str, label: str) -> Iterator[str]:
    """Yield a free hidden path in the folder, and afterwards remove whatever is still there.

    The caller makes a file or a folder at the path, and renames what it wants to keep.
    """
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, unique_partial_name(label))
    try:
        yield path
    finally:
        with suppress(OSError):  # A failure to tidy up must not hide the result or the real error.
            remove_local(path)


def create(path: str, mode: int) -> io.FileIO:
    """A new file, which others can at no moment use in more ways than `mode` allows."""
    return io.FileIO(path, "xb", opener=partial(os.open, mode=mode & 0o666 | 0o600))


def mode_of(path: str) -> int:
    """What is not there counts as open to all."""
    try:
        return os.stat(path).st_mode
    except OSError:
        return 0o777


def remove_local(path: str) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def sync(path: str) -> None:
    """Flush a file or a folder to the disk, so that a power cut cannot undo what was written."""
    # Only Windows needs the right to write for this, and mounted buckets may refuse it.
    descriptor = os.open(path, os.O_WRONLY if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def without_local_scheme(location: str) -> str:
    """The path that a `file://` URL stands for, or else the location as it is."""
    if not location.startswith(LOCAL_SCHEMES):
        return location
    from .stores import filesystem

    return filesystem(location, None)[1]


class NotRestoredError(OSError):
    """The hidden folder may hold the only copy of some old files, so it has to stay."""


@contextmanager
def _all_or_none(work: str, remove_work: Callable[[], None]) -> Iterator[list[Callable[[], Any]]]:
    """Around moves into and out of the hidden folder `work`. Yields a list for steps to undo them.

    If the block fails, those run, last first, and the folder is removed.
    """
    undo: list[Callable[[], Any]] = []
    try:
        yield undo
    except BaseException as error:
        try:
            for step in reversed(undo):
                step()
        except BaseException:
            raise NotRestoredError(
                "replacing the target failed, and so did undoing that. Any old files that are "
                f"missing are in {printable(work)}."
            ) from error
        with suppress(Exception):  # The first error is the one worth showing.
            remove_work()
        raise


class LocalFolder:
    """Names are relative to the folder, and may have slashes in them."""

    def __init__(self, path: str) -> None:
        self.path = os.path.join(os.path.realpath(path), "")

    def entries(self, stem: str) -> dict[str, bool]:
        """Whether each entry is a folder. Those that do not begin with `stem` may be left out."""
        starts = stem.lower(), f".{stem.lower()}"
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return {}
        return self.existing(name for name in names if name.lower().startswith(starts))

    def ignores_case(self, entries: Mapping[str, bool]) -> bool:
        """Whether these entries are found under another spelling too, as on Windows and macOS."""
        others = (name.swapcase() for name in entries)
        other = next((name for name in others if name not in entries), None)
        return other is not None and os.path.lexists(self.path + other)

    def existing(self, names: Iterable[str]) -> dict[str, bool]:
        """Whether each is a folder, for those of the names that are taken."""
        taken = (name for name in names if os.path.lexists(self.path + name))
        return {name: os.path.isdir(self.path + name) for name in taken}

    def file(self, name: str) -> File | None:
        """The regular file of this name, if there is one."""
        return local_file(self.path + name) if os.path.isfile(self.path + name) else None

    def files(self, name: str) -> list[str]:
        """The name of a file, or the names of all the files and links in a folder."""
        if not os.path.isdir(self.path + name):
            return [name]
        return [
            os.path.join(top, inner)[len(self.path) :].replace(os.sep, "/")
            for top, folders, files in os.walk(self.path + name)
            for inner in files + [each for each in folders if Path(top, each).is_symlink()]
        ]

    def first_within(self, names: Iterable[str], locations: Iterable[str]) -> str | None:
        """The first of the paths or URLs that is one of these entries, or lies inside one."""
        paths = (os.path.realpath(self.path + name) for name in self.existing(names))
        entries = {path.lower(): path for path in paths}
        for location in locations if entries else ():
            path = Path(os.path.realpath(without_local_scheme(location)))
            for each in path, *path.parents:
                # Only the file system knows whether letter case tells two names apart.
                entry = entries.get(str(each).lower())
                if entry and each.exists() and each.samefile(entry):
                    return location
        return None

    def publish(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        """Rename the staged paths to their names, with the permissions of what they replace."""
        for name in earlier if os.name == "nt" else ():
            for path in (self.path + inner for inner in self.files(name)):
                with _naming_lock(path):  # This fails for an open file, before any has moved.
                    os.rename(path, path)
        # Each takes after the entry of its name, or else after the most private that goes.
        private = min(earlier, key=lambda name: mode_of(self.path + name) & 0o077, default=None)
        replaced = set(earlier)
        for name, path in staged.items():
            if old := name if name in replaced else private:
                for inner in self.files(old) if os.path.isdir(path) else ():
                    _inherit_access(self.path + inner, path + inner[len(old) :])
                _inherit_access(self.path + old, path)
        self._swap(staged, earlier)
        with suppress(OSError):  # Not every system can do this for a folder.
            sync(self.path)

    def _swap(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        first = next(iter(staged))
        is_file = not os.path.isdir(staged[first])
        if is_file and len(staged) == 1 and set(earlier) <= {first}:
            with _naming_lock(self.path + first):  # One file needs no more than one rename.
                return os.replace(staged[first], self.path + first)
        os.mkdir(work := self.path + unique_partial_name(first))
        moves = [(name, self.path + name, os.path.join(work, name)) for name in earlier]
        moves += [(name, path, self.path + name) for name, path in staged.items()]
        with _all_or_none(work, partial(remove_local, work)) as undo:
            for name, source, destination in moves:
                undo.append(partial(_move_back, source, destination))  # Ctrl-C may come just after.
                # A link leaves the first file in place until a rename replaces it. So a lone file
                # is never missing, even while its index is replaced too.
                if is_file and source == self.path + first and _link(source, destination):
                    continue
                with _naming_lock(self.path + name):
                    os.replace(source, destination)
        try:
            remove_local(work)
        except OSError as error:
            warn(f"the output is complete, but what it replaced is in {printable(work)}: {error}")


def _link(source: str, destination: str) -> bool:
    try:
        os.link(source, destination, follow_symlinks=False)
    except (OSError, NotImplementedError):  # Not every system or file system can.
        return False
    return True


def _move_back(source: str, destination: str) -> None:
    if not os.path.lexists(source) and os.path.lexists(destination):
        os.replace(destination, source)


@contextmanager
def _naming_lock(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        message = "This cannot be replaced: it is read-only, or a program has it open"
        raise PermissionError(errno.EACCES, message, path) from error


def _inherit_access(old: str, new: str) -> None:
    """Give a new file or folder the mode and the owners of the old one, where there is one."""
    with suppress(OSError):  # Mounted buckets and FAT disks have one mode for all files.
        before, now = os.stat(old), os.stat(new)
        # A folder that its owner cannot write could be neither moved nor tidied away.
        mode = stat.S_IMODE(before.st_mode) | stat.S_IRWXU * stat.S_ISDIR(now.st_mode)
        if stat.S_IFMT(before.st_mode) != stat.S_IFMT(now.st_mode):
            return
        owner = before.st_uid if now.st_uid == 0 else now.st_uid  # Only root can give a file away.
        if (owner, before.st_gid) != (now.st_uid, now.st_gid):
            try:
                os.chown(new, owner, before.st_gid)
            except OSError:  # What the old group was allowed must not pass to another.
                mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        if mode != stat.S_IMODE(now.st_mode):
            os.chmod(new, mode)


class RemoteFolder:
    """The folder that holds `url`, with the methods of `LocalFolder`."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        from .stores import filesystem

        self._options = options
        self._system, path = filesystem(url, options)
        self._url, self._path = _parent(url), _parent(path)
        # The clients of object stores (S3, GCS, Azure) split a path into a bucket and a key.
        self._has_buckets = hasattr(self._system, "split_path")
        if self._has_buckets and not self._path:
            raise IsADirectoryError(errno.EISDIR, "The target is a bucket; add a name to it", url)

    def require_bucket(self) -> None:
        bucket = self._path.partition("/")[0]
        if self._has_buckets and not self._system.exists(bucket):
            try:
                # `exists` is also false for a user who has rights to only a part of the bucket.
                with suppress(PermissionError):
                    self._system.ls(bucket)
            except FileNotFoundError:
                raise FileNotFoundError(errno.ENOENT, "No such bucket", self._url) from None

    def entries(self, stem: str = "") -> dict[str, bool]:
        self._system.invalidate_cache()
        found: dict[str, bool] = {}
        with suppress(FileNotFoundError):
            for info in self._system.ls(self._path, detail=True):
                name = info["name"].rstrip("/").rpartition("/")[2]
                # An object store may list the folder's own marker object.
                if info["name"].strip("/") != self._path.strip("/"):
                    found[name] = found.get(name) or info["type"] == "directory"
        return found

    def ignores_case(self, entries: Mapping[str, bool]) -> bool:
        return False

    def existing(self, names: Iterable[str]) -> dict[str, bool]:
        entries = self.entries() if (names := list(names)) else {}
        return {name: entries[name] for name in names if name in entries}

    def file(self, name: str) -> File | None:
        from .remote import Remote

        if not self._system.isfile(self._path + name):
            return None
        return Remote(self._url + name, self._options).file(self._url + name)

    def files(self, name: str) -> list[str]:
        found = self._find(name).items()
        return [inner for inner, is_folder in found if not (is_folder or inner.endswith("/"))]

    def first_within(self, names: Iterable[str], locations: Iterable[str]) -> str | None:
        from fsspec.core import get_filesystem_class, split_protocol, strip_protocol

        def place(url: str) -> str:
            """One object has many URLs: `s3://`, `s3a://`, and either behind `simplecache::`."""
            url = url.rpartition("::")[2]
            return f"{get_filesystem_class(split_protocol(url)[0])}{strip_protocol(url)}/"

        entries = tuple(place(self._url + name) for name in names)
        return next(
            (url for url in locations if is_url(url) and place(url).startswith(entries)), None
        )

    def upload(self, local: str, name: str) -> list[str]:
        """Copy a local file or folder to this name. Returns the names of the files."""
        folder, own = os.path.split(local)
        files = {file: name + file[len(own) :] for file in LocalFolder(folder).files(own)}
        for file, remote in files.items():
            self._system.put_file(os.path.join(folder, file), self._with_parent(remote))
        return list(files.values())

    def download(self, name: str, local: str) -> None:
        """Copy a file or a folder that `upload` made."""
        for remote in self.files(name) or [name]:
            os.makedirs(os.path.dirname(path := local + remote[len(name) :]), exist_ok=True)
            self._system.get_file(self._path + remote, path)

    def remove(self, name: str) -> None:
        """Remove a file or a whole folder, if it exists."""
        # A folder sorts before what it holds.
        for inner, is_folder in sorted(self._find(name).items(), reverse=True):
            with suppress(FileNotFoundError):
                (self._system.rmdir if is_folder else self._system.rm_file)(self._path + inner)

    def publish(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        """Upload the staged paths to a hidden folder, and then move them to their names.

        A move may be a copy, so earlier shards of other names are simply deleted, at the end. A
        process that is killed just then leaves two sets, which readers of the folder refuse.
        """
        work = unique_partial_name(next(iter(staged)))
        replaced = [name for name in earlier if name in staged]
        with _all_or_none(self._url + work, partial(self.remove, work)) as undo:
            new = [
                uploaded.removeprefix(f"{work}/new/")
                for name, path in staged.items()
                for uploaded in self.upload(path, f"{work}/new/{name}")
            ]
            old = [file for name in replaced for file in self.files(name)]
            if len(new) == 1 and old == new:  # One file is simply overwritten.
                self._transfer(f"{work}/new/{new[0]}", new[0])
            else:
                for name in old:
                    was_copied = self._transfer(name, f"{work}/old/{name}")
                    put_back = partial(self._transfer, f"{work}/old/{name}", name)
                    if was_copied and not undo:
                        put_back()  # Find out that this works before deleting any old file.
                    undo.append(put_back)
                    if was_copied:
                        self._system.rm_file(self._path + name)
                for name in replaced:
                    self.remove(name)  # Only empty folders are left.
                for name in new:
                    undo.append(partial(self.remove, name))  # A request may act and still fail.
                    self._transfer(f"{work}/new/{name}", name)
        for name in (*(name for name in earlier if name not in staged), work):
            self.remove(name)
        for path in staged.values():
            remove_local(path)

    def _transfer(self, source: str, destination: str) -> bool:
        """Rename a file where the file system can, or else copy it. True if it was copied."""
        from fsspec import AbstractFileSystem

        paths = self._path + source, self._with_parent(destination)
        # A wrapper's own `mv` may hand the paths on to one that expands globs.
        can_rename = type(self._system).mv is not AbstractFileSystem.mv
        if not can_rename or glob.has_magic("".join(paths)):
            # FTP and SFTP cannot copy, but their `mv` takes paths literally.
            with suppress(NotImplementedError):
                self._system.cp_file(*paths)
                return True
        self._system.mv(*paths)
        return False

    def _with_parent(self, name: str) -> str:
        """The path of a name, once its folder exists."""
        # An object store has no folders to make, and its `makedirs` would create the bucket.
        if not self._has_buckets:
            with suppress(OSError):  # If the folder is really missing, the next step says so.
                self._system.makedirs(_parent(self._path + name), exist_ok=True)
        return self._path + name

    def _find(self, name: str) -> dict[str, bool]:
        """Whether each entry at or below this name is a folder. A marker object is a file."""
        self._system.invalidate_cache()
        try:
            if self._system.info(self._path + name)["type"] != "directory":
                return {name: False}
        except FileNotFoundError:
            return {}
        has_folders, start = not self._has_buckets, len(self._path.lstrip("/"))
        found = self._system.find(self._path + name, withdirs=has_folders, detail=True)
        return {
            path.lstrip("/")[start:]: has_folders and info["type"] == "directory"
            for path, info in found.items()
        }


def _parent(path: str) -> str:
    """Everything up to and including the slash before the last name."""
    folder, slash, _ = path.rstrip("/").rpartition("/")
    return folder + slash
