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
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import printable, warn
from .files import File, is_url, local_file, public_name

PARTIAL_SUFFIX = ".partial"
# Leaves room for the rest of a unique name within the usual limit of 255 bytes.
_LONGEST_LABEL = 48
# The limit of the C runtime on Windows, which has no call that tells it.
_WINDOWS_MAX_DESCRIPTORS = 8192
_partial_files: weakref.WeakValueDictionary[str, PartialFile] = weakref.WeakValueDictionary()


def partial_name(name: str) -> str:
    """The hidden name under which a writer keeps the file `name` until it is complete."""
    return f".{name}{PARTIAL_SUFFIX}"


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


def create(path: str, mode: int | None = None) -> io.FileIO:
    """A new file, which others can at no moment use in more ways than `mode` allows."""
    mode = 0o666 if mode is None else mode & 0o666 | 0o600
    return io.FileIO(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def mode_of(path: str) -> int | None:
    try:
        return stat.S_IMODE(os.stat(path).st_mode)
    except OSError:
        return None


def inherit_access(old: str, new: str) -> None:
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


def remove_local(path: str) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.remove(path)


def sync_file(path: str) -> None:
    """Flush a file to the disk, so that a power cut cannot leave it published but empty."""
    # Only Windows needs the right to write for this, and mounted buckets may refuse it.
    with open(path, "ab" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())


def send_all(file: Any, data: Any) -> None:
    """Write to a file object that may take less than it is given."""
    while data:
        count = file.write(data)
        if count == 0 or (count is None and isinstance(file, io.RawIOBase)):
            raise BlockingIOError(errno.EAGAIN, "The file takes no more bytes")
        # Many file-like objects return nothing, and take everything.
        data = b"" if count is None else data[count:]


class PartialFile:
    """A writer's file under its hidden name, in place of any that an earlier writer left there.

    It is opened once, since a mounted bucket uploads a file at each close. Only when the process
    has used half of its descriptors is it opened for each append, so that any number of shards can
    be under way.
    """

    def __init__(self, path: str, mode: int | None = None) -> None:
        self.path, self._size = path, 0
        if forgotten := _partial_files.get(path):
            forgotten.close()  # Windows cannot replace an open file.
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

    def append(self, data: Any, sync: bool = False) -> None:
        if self._file.closed:
            self._file = io.FileIO(self.path, "r+b")
        try:
            if self._file.seek(0, os.SEEK_END) != self._size or not self.is_in_place():
                raise OSError(
                    errno.EBUSY, "Something else changed this: is another writer at work?"
                )
            send_all(self._file, memoryview(data))
            self._size += len(data)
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
            self.close()

    def close(self) -> None:
        self._file.close()

    def is_in_place(self) -> bool:
        """Whether the path still leads to this file, and not to another writer's or to none."""
        try:
            return os.stat(self.path).st_ino == self._inode
        except OSError:
            return False


LOCAL_SCHEMES = ("file://", "local://")


def without_local_scheme(location: str) -> str:
    """The path that a `file://` URL stands for, or else the location as it is."""
    if not location.startswith(LOCAL_SCHEMES):
        return location
    from .stores import filesystem

    return filesystem(location, None)[1]


def _related(names: Iterable[str], stem: str) -> list[str]:
    """In any letter case. A folder may hold many thousands of names, so the first test is cheap."""
    stem = stem.lower()
    starts = f"{stem}.", f"{stem}-", f".{stem}.", f".{stem}-"
    found = [name for name in names if stem in name.lower()]
    return [name for name in found if f"{name.lower()}.".startswith(starts)]


class LocalFolder:
    """Names are relative to the folder, and may have slashes in them."""

    def __init__(self, path: str) -> None:
        self.path = os.path.join(os.path.realpath(path), "")

    def entries(self, stem: str) -> dict[str, bool]:
        """Whether each entry is a folder, for those that may belong to a file named `stem`."""
        try:
            names = _related(os.listdir(self.path), stem)
        except FileNotFoundError:
            return {}
        return {name: os.path.isdir(self.path + name) for name in names}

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
        self._inherit_access(staged, earlier)
        self._swap(staged, earlier)
        # Make the renames last through a power cut, where the system allows it.
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _inherit_access(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        """Each takes after the entry of its name, or else after the most private that goes."""
        replaced = staged.keys() & earlier
        other = self.most_private(earlier) if len(replaced) < len(staged) else None
        for name, path in staged.items():
            if old := name if name in replaced else other:
                for inner in self.files(old) if os.path.isdir(path) else ():
                    inherit_access(self.path + inner, path + inner[len(old) :])
                inherit_access(self.path + old, path)

    def most_private(self, names: Iterable[str]) -> str | None:
        """The entry that other users may do the least with."""
        return min(names, key=lambda name: (mode_of(self.path + name) or 0) & 0o077, default=None)

    def _swap(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        first = next(iter(staged))
        if len(staged) == 1 and set(earlier) <= {first} and not os.path.isdir(staged[first]):
            with _naming_lock(self.path + first):  # One file needs no more than one rename.
                return os.replace(staged[first], self.path + first)
        work = self.path + unique_partial_name(first)
        moves = [(self.path + name, os.path.join(work, name)) for name in earlier]
        moves += [(path, self.path + name) for name, path in staged.items()]
        begun: list[tuple[str, str]] = []
        os.mkdir(work)
        try:
            for source, destination in moves:
                begun.append((source, destination))  # Ctrl-C may come just after the rename.
                # A link keeps the first file in place until a rename replaces it. So readers
                # never find a lone file missing while it and its index are replaced.
                if not (source == self.path + first and _link(source, destination)):
                    with _naming_lock(source if len(begun) <= len(earlier) else destination):
                        os.replace(source, destination)
        except BaseException as error:
            with _restoring(work, error):
                for source, destination in reversed(begun):
                    if not os.path.lexists(source) and os.path.lexists(destination):
                        os.replace(destination, source)
            with suppress(OSError):
                remove_local(work)
            raise
        try:
            remove_local(work)
        except OSError as error:
            warn(f"the output is complete, but what it replaced is in {printable(work)}: {error}")


def _link(source: str, destination: str) -> bool:
    with suppress(OSError):  # A folder cannot be linked, and not every file system has links.
        if os.name != "nt":
            os.link(source, destination, follow_symlinks=False)
            return True
    return False


@contextmanager
def _naming_lock(path: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        message = "This cannot be replaced: it is read-only, or a program has it open"
        raise PermissionError(errno.EACCES, message, path) from error


class NotRestoredError(OSError):
    """The hidden folder holds the only copy of some old files, so it has to stay."""


@contextmanager
def _restoring(work: str, cause: BaseException) -> Iterator[None]:
    try:
        yield
    except BaseException:
        raise NotRestoredError(
            "replacing the target failed, and so did putting its old files back. Those that are "
            f"missing are in {printable(work)}."
        ) from cause


class RemoteFolder:
    """The folder that holds `url`, with the methods of `LocalFolder`."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        from .stores import filesystem, is_http

        if is_http(url):
            message = "HTTP is for reading only; write to a path or another kind of URL"
            raise OSError(errno.EROFS, message, public_name(url))
        self._options = options
        self._system, path = filesystem(url, options)
        self._url, self._path = _parent(url), _parent(path)
        # The clients of object stores (S3, GCS, Azure) split a path into a bucket and a key.
        self._has_buckets = hasattr(self._system, "split_path")
        self._made: set[str] = set()
        if self._has_buckets and not self._path:
            raise IsADirectoryError(errno.EISDIR, "The target is a bucket; add a name to it", url)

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

    def entries(self, stem: str) -> dict[str, bool]:
        listed = self._list()
        return {name: listed[name] for name in _related(listed, stem)}

    def _list(self) -> dict[str, bool]:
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
        entries = self._list() if (names := list(names)) else {}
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
        self._made.clear()

    def publish(self, staged: Mapping[str, str], earlier: Sequence[str]) -> None:
        """Upload the staged paths to a hidden folder, and then move them to their names.

        A move may be a copy, so earlier shards of other names are simply deleted, at the end. A
        process that is killed just then leaves two sets, which readers of the folder refuse.
        """
        work = unique_partial_name(next(iter(staged)))
        try:
            files = [
                uploaded.removeprefix(f"{work}/new/")
                for name, path in staged.items()
                for uploaded in self.upload(path, f"{work}/new/{name}")
            ]
            self._swap(work, files, [name for name in earlier if name in staged])
        except NotRestoredError:
            raise
        except BaseException:
            with suppress(Exception):  # The first error is the one worth showing.
                self.remove(work)
            raise
        for name in (*(name for name in earlier if name not in staged), work):
            self.remove(name)
        for path in staged.values():
            remove_local(path)

    def _swap(self, work: str, new: list[str], replaced: list[str]) -> None:
        """Move the old files to `work/old` and the new ones out of `work/new`, or undo it all."""
        old = [file for name in replaced for file in self.files(name)]
        if len(new) == 1 and old == new:  # One file is simply overwritten.
            self._transfer(f"{work}/new/{new[0]}", new[0])
            return
        moved: list[str] = []
        placed: list[str] = []
        try:
            for name in old:
                was_copied = self._transfer(name, f"{work}/old/{name}")
                if was_copied and not moved:
                    # Find out that the old files could be put back before deleting any of them.
                    self._transfer(f"{work}/old/{name}", name)
                moved.append(name)
                if was_copied:
                    self._system.rm_file(self._path + name)
            for name in replaced:
                self.remove(name)  # Only empty folders are left.
            for name in new:
                placed.append(name)  # A request may take effect and still fail.
                self._transfer(f"{work}/new/{name}", name)
        except BaseException as error:
            with _restoring(f"{self._url}{work}/old", error) if moved else suppress(Exception):
                for name in placed:
                    self.remove(name)
                for name in moved:
                    self._transfer(f"{work}/old/{name}", name)
            raise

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
        folder = _parent(self._path + name)
        if not self._has_buckets and folder not in self._made:
            with suppress(OSError):  # If the folder is really missing, the next step says so.
                self._system.makedirs(folder, exist_ok=True)
            self._made.add(folder)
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
