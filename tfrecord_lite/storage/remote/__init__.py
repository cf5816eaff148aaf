"""Files behind a URL, through fsspec: finding them, and reading one version of each."""

from __future__ import annotations

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from ..background import map_requests
from ..files import Readable, SourceFile, State, changed_error, joined
from ..local import LocalFile, local_file
from .retries import response_of, retried, without_query
from .stores import (
    Info,
    Response,
    Store,
    is_concurrent,
    known_range_support,
    open_store,
    reports_version,
)
from .stores import filesystem as filesystem
from .stores import is_http as is_http

_READ_BYTES = 1 << 22
# Where a response cannot be streamed, a pass over a file asks for ranges that grow to this size.
_FIRST_RANGE_BYTES, _LONGEST_RANGE_BYTES = 1 << 22, 1 << 25
# One connection is slow, so `read_ranges` cuts a longer range into requests of this size.
_PIECE_BYTES = 1 << 20
# A file that is looked for beside another is small as a rule, and is about to be read.
_BESIDE_BYTES = 1 << 16
_RANGE_NOT_SATISFIABLE = 416
# What the back ends call the detail that changes when a file is replaced, the most telling first.
_VERSION_KEYS = (
    *("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created"),
    "CRC",  # of a member of a zip archive
)


class RemoteFile(SourceFile):
    """Every read raises a CorruptRecordError if the file is no longer the one `info` describes."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, info: Info) -> None:
        self.name, self.size = without_query(url), info.get("size")
        self.url, self._options = url, options
        self._version_key = next((key for key in _VERSION_KEYS if info.get(key)), None)
        self._version = _comparable(info[self._version_key]) if self._version_key else None
        self._version_id = info.get("VersionId")
        self.access = "remote" if is_concurrent(url) else "serial"
        self.version = (
            f"{hashlib.sha256(ascii(url).encode()).hexdigest()} {self.size} {self._version}"
            if self._version
            else None
        )
        # Without it, each range also takes a look-up, to check the version.
        self.is_cheap_to_cut = reports_version(url)
        self._beside: dict[str, SourceFile | None] = {}
        # The first bytes, if they came with the look-up.
        self._head: bytes = info.get("head", b"")

    def _state(self) -> State:
        info = {"size": self.size, "VersionId": self._version_id}
        if self._version_key:
            info[self._version_key] = self._version
        options = None if self._options is None else dict(self._options)
        return {"kind": "remote", "url": self.url, "options": options, "info": info}

    @staticmethod
    def from_state(state: State) -> RemoteFile:
        arguments = state["url"], state["options"], state["info"]
        if "local" in state:
            return _LocalFileByUrl(*arguments, LocalFile.from_state(state["local"]))
        return RemoteFile(*arguments)

    def open(self, start: int = 0) -> AbstractContextManager[Readable]:
        if self._head and len(self._head) == self.size:
            return io.BytesIO(self._head[start:])
        return self._open(start)

    @contextmanager
    def _open(self, start: int) -> Iterator[Readable]:
        if self.download is None or start:
            with closing(self.open_store()) as store, closing(_Range(self, store, start)) as stream:
                yield stream
        else:
            download, self.download = self.download, None
            with closing(download):
                yield download

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        return super().read(start) if size is None else self.read_ranges([start], [size])[0]

    def read_into(self, target: memoryview, starts: Sequence[int], sizes: Sequence[int]) -> None:
        target[:] = joined(self.read_ranges(list(starts), list(sizes)), sizes, len(target))

    def pieces(self, start: int, size: int) -> Iterator[bytes]:
        """One range, as it arrives. Each piece is known to be of this version."""
        with closing(self.open_store()) as store:
            yield from _Range(self, store, start, start + size).pieces()

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        ranges = [(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        if self._head and len(self._head) == self.size:
            return [self._head[start:end] for start, end in ranges]
        with closing(self.open_store()) as store:

            def read(bounds: tuple[int, int]) -> bytes:
                return b"".join(_Range(self, store, *bounds, looks_up_version=False).pieces())

            if self.is_concurrent:
                cuts = [self._cut(start, end) for start, end in ranges]
                pieces = iter(map_requests(read, [piece for cut in cuts for piece in cut]))
                parts = [b"".join(islice(pieces, len(cut))) for cut in cuts]
            else:
                parts = list(map(read, ranges))
            self.look_up_version(store)
            return parts

    def _cut(self, start: int, end: int) -> list[tuple[int, int]]:
        if not self.size or end - start <= _PIECE_BYTES or not self.serves_ranges():
            return [(start, end)]
        firsts = range(start, min(end, self.size), _PIECE_BYTES)
        return [(first, min(first + _PIECE_BYTES, end)) for first in firsts]

    def serves_ranges(self) -> bool:
        if known_range_support(self.url) is None:
            # The reader will meet any failure itself, and in its place.
            with suppress(Exception), closing(self.open_store()) as store:
                store.get(0, 1).close()
        return known_range_support(self.url) is not False

    def require_version(self, info: Info) -> None:
        """Raise if these details, from a response or a look-up, describe another version."""
        version = info.get(self._version_key or "")
        if version and _comparable(version) != self._version:
            raise changed_error(self.name, f"its {self._version_key} differs")
        if self.size and info.get("size") not in (None, self.size):
            raise changed_error(self.name, "its size differs")

    def look_up_version(self, store: Store) -> None:
        """Check what has just been read from a store whose responses do not name the version."""
        if self._version and not store.reports_version:
            store.system.invalidate_cache(store.path)
            self.require_version(retried(store.info, self.url))

    def beside(self, name: str) -> SourceFile | None:
        if self.name != self.url or "::" in self.url:
            return None
        url = f"{self.url.rpartition('/')[0]}/{name}"
        if name not in self._beside:
            try:
                info = _look_up(url, self._options, _BESIDE_BYTES)
                self._beside[name] = _remote_file(url, self._options, info)
            except OSError:
                self._beside[name] = None
        return self._beside[name]

    def open_store(self) -> Store:
        return retried(lambda: open_store(self.url, self._options, self._version_id), self.url)


def _comparable(version: object) -> object:
    """A listing, a look-up and a response may each write one version in their own way."""
    if isinstance(version, datetime):
        return version.timestamp()
    if isinstance(version, str):  # An ETag, with or without its quotes and its mark of weakness
        return version.removeprefix("W/").strip('"')
    return version


class _LocalFileByUrl(RemoteFile):
    """A `file://` URL. Like a plain path, it may be touched or appended to while it is read."""

    def __init__(
        self, url: str, options: Mapping[str, Any] | None, info: Info, local: SourceFile
    ) -> None:
        super().__init__(url, options, info)
        self._local, local.name = local, self.name

    def _state(self) -> State:
        return {**super()._state(), "local": self._local.to_state()}

    def open(self, start: int = 0) -> AbstractContextManager[Readable]:
        return self._local.open(start)

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        return self._local.read_ranges(starts, sizes)

    def remember(self, start: int, data: bytes | memoryview) -> None:
        self._local.remember(start, data)

    def pin_version(self) -> None:
        self._local.pin_version()


def _remote_file(url: str, options: Mapping[str, Any] | None, info: Info) -> RemoteFile:
    if url.startswith("file://"):
        return _LocalFileByUrl(url, options, info, local_file(info["name"]))
    return RemoteFile(url, options, info)


def _look_up(url: str, options: Mapping[str, Any] | None, head_bytes: int = 0) -> Info:
    return retried(lambda: open_store(url, options).info(head_bytes), url)


class _Range:
    """The bytes from `start` to `end`, or with no `end` to the end of the file.

    This is the one place where a byte range is requested, retried and checked for its version. A
    dropped connection is picked up where it left off.
    """

    def __init__(
        self,
        file: RemoteFile,
        store: Store,
        start: int,
        end: int | None = None,
        looks_up_version: bool = True,
    ) -> None:
        self._file, self._store, self._position = file, store, start
        self._looks_up_version, self._process = looks_up_version, os.getpid()
        self._is_pass = end is None
        # Some servers give 0 for a size that they do not know.
        self._end = min(
            (each for each in (end, file.size or None) if each is not None), default=None
        )
        self._response: Response | None = None
        self._response_end: int | None = None
        self._range_bytes = _FIRST_RANGE_BYTES

    def pieces(self) -> Iterator[bytes]:
        with closing(self):
            yield from iter(partial(self.read, _READ_BYTES), b"")

    def readinto(self, target: memoryview) -> int:
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)

    def read(self, size: int) -> bytes:
        """Up to `size` bytes. Only the end gives none."""
        size = min(size, _READ_BYTES)
        if self._end is not None:
            size = min(size, self._end - self._position)
        if size <= 0:
            return b""
        if self._process != os.getpid():  # The connection belongs to the parent process.
            self._response, self._store, self._process = None, self._file.open_store(), os.getpid()
        data = retried(partial(self._read_once, size), self._file.url, self._position)
        self._position += len(data)
        if self._position == self._response_end:
            self.close()
        return data

    def _read_once(self, size: int) -> bytes:
        try:
            data = (self._response or self._request()).read(size)
            if not data and self._file.size:
                self._file.look_up_version(self._store)
                raise EOFError(f"the response ended before byte {self._file.size}")
            return data
        except Exception as error:
            self.close()
            if response_of(error)[0] != _RANGE_NOT_SATISFIABLE:
                raise
        if self._file.size:
            raise changed_error(self._file.name, "it is shorter")
        return b""

    def _request(self) -> Response:
        start, end = self._position, self._end
        if self._is_pass and self._store.can_stream:
            end = None
        elif self._is_pass:
            end = min(start + self._range_bytes, end or start + self._range_bytes)
            self._range_bytes = min(8 * self._range_bytes, _LONGEST_RANGE_BYTES)
        # With no range to honour, any server sends the file and tells its size.
        is_whole = self._store.can_stream and not start and end == self._file.size
        response = self._store.get(start, None if is_whole else end)
        self._response, self._response_end = response, end
        self._file.require_version(response.info)
        if self._looks_up_version:
            self._file.look_up_version(self._store)
        if response.start > start:
            raise EOFError(f"the response starts at byte {response.start}")
        excess = start - response.start
        while excess and (skipped := response.read(min(excess, _READ_BYTES))):
            excess -= len(skipped)
        return response

    def close(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            with suppress(Exception):
                response.close()


class Remote:
    """Looking for files on one file system. Names are whole URLs.

    fsspec keeps listings for the life of the process, so each look-up here first drops those that
    could answer it.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._options = options
        self._system, _ = retried(lambda: filesystem(url, options), url)
        self.is_concurrent = is_concurrent(url)
        self._known: dict[str, Info] = {}
        self._failures: dict[str, OSError] = {}

    def is_folder(self, url: str) -> bool:
        if is_http(url):  # fsspec would download the file and look for links in it.
            return without_query(url).endswith("/")
        if self._known.get(url, {}).get("size") and self._known[url]["type"] == "file":
            return False  # An empty object may be there only to mark a folder.
        path = self._path(url)
        self._system.invalidate_cache(path)
        try:
            return bool(retried(lambda: self._system.isdir(path), url))
        except PermissionError:
            # The question takes a listing, and reading one object needs no permission for that.
            with suppress(OSError):
                if not url.endswith("/") and self._info(url)["type"] != "directory":
                    return False
            if re.search(r"[*?\[]", path):
                return False
            raise

    def file(self, url: str) -> SourceFile:
        return _remote_file(url, self._options, self._info(url))

    def list_folder(self, url: str) -> list[str]:
        return self._list(url, lambda path: self._system.ls(path, detail=True))

    def glob(self, url: str) -> list[str]:
        if not re.search(r"[*?\[]", without_query(url)) and url != without_query(url):
            # The question mark began a query. Any failure but absence is worth raising.
            with suppress(FileNotFoundError):
                self.file(url)
            return []
        return self._list(url, lambda path: self._system.glob(path, detail=True).values())

    def look_up(self, urls: Sequence[str]) -> None:
        """Look these up all at once. A failure is raised later, when its file is asked for."""
        unknown = [u for u in dict.fromkeys(urls) if not (u in self._known or u in self._failures)]
        if unknown and self.is_concurrent:
            self._system.invalidate_cache()
            with suppress(OSError):
                map_requests(self._request_info, unknown)

    def _info(self, url: str) -> Info:
        # If it has failed, a busy server has been waited for once already.
        if url not in self._known and url not in self._failures:
            self._system.invalidate_cache(self._path(url))
            self._request_info(url)
        if url in self._failures:
            raise self._failures[url]
        return self._known[url]

    def _request_info(self, url: str) -> None:
        try:
            self._known[url] = _look_up(url, self._options)
        except OSError as error:
            self._failures[url] = error
            if not isinstance(error, FileNotFoundError):  # A missing name may be a pattern.
                raise

    def _path(self, url: str) -> str:
        return retried(lambda: filesystem(url, self._options), url)[1]

    def _list(self, asked: str, entries_at: Callable[[str], Iterable[Info]]) -> list[str]:
        """The URLs of the files among the entries, written with the host that was asked for."""
        path = self._path(asked)
        self._system.invalidate_cache()
        entries = retried(lambda: list(entries_at(path)), asked)
        # In a chain such as `simplecache::zip://*::s3://b/a.zip`, the first URL names the files.
        links = asked.split("::")
        place = next(place for place, link in enumerate(links) if "://" in link)
        link, path = links[place], path.strip("/")
        prefix = link[: link.rfind(path)] if path and path in link else link.removesuffix("/") + "/"
        urls = []
        for info in _files_among(entries):
            name = info["name"] if "://" in info["name"] else prefix + info["name"].lstrip("/")
            urls.append("::".join([*links[:place], name, *links[place + 1 :]]))
            if info.get("size") is not None:
                self._known[urls[-1]] = info
        return urls


def _files_among(entries: list[Info]) -> list[Info]:
    """Leave out folders, and the empty objects by which consoles and Hadoop mark a folder."""
    folders = {info["name"].rstrip("/") for info in entries if info["type"] == "directory"}
    folders |= {info["name"].rpartition("/")[0] for info in entries}

    def is_marker(info: Info) -> bool:
        name = info["name"]
        is_named_so = name in folders or name.endswith("_$folder$")
        return name.endswith("/") or (is_named_so and info.get("size") == 0)

    return [info for info in entries if info["type"] != "directory" and not is_marker(info)]
