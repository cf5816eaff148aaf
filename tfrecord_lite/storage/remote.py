"""Files behind a URL, through fsspec: finding them, and reading one version of each."""

from __future__ import annotations

import copy
import gzip
import hashlib
import os
import re
import sys
import zlib
from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from ..errors import CorruptRecordError
from .files import File, PieceStream, Readable, changed_error, local_file, public_name, read_fully
from .parallel import REQUESTS, ordered_map, waiting
from .stores import (
    VERSION_KEYS,
    Info,
    Options,
    Store,
    filesystem,
    honours_ranges,
    is_http,
    not_found,
    pause_or_raise,
    response_of,
    retried,
    store_class,
)

# Where a response cannot be streamed, it is held whole, so longer ranges are cut to this size.
_LONGEST_RANGE_BYTES = 1 << 23
# One connection is slow, so `read_into` cuts a longer range into requests of this size.
_PIECE_BYTES = 1 << 20
# A file that is looked for beside another is small as a rule, and is about to be read. So many of
# its bytes come with the look-up, and are kept for so many such files.
_BESIDE_BYTES, _BESIDE_FILES = 1 << 16, 256
_RANGE_NOT_SATISFIABLE = 416
_WILDCARD = re.compile(r"[*?\[]")
# The parts of a query that sign it, which are new in each run for the same file.
_SIGNATURE = re.compile(
    r"(?<=[?&])(X-(Amz|Goog)-[\w-]+|Signature|Expires|Policy|Key-Pair-Id|sig|se|st)=[^&]*", re.I
)


class RemoteFile(File):
    """Every read raises a CorruptRecordError if the file is no longer the one `info` describes."""

    def __init__(self, url: str, info: Info, remote: Remote) -> None:
        self.name, self.size, self._url = public_name(url), info["size"], url
        self._kind, self._info, self._remote = remote.kind, info, remote
        self.access = "remote" if self._kind.is_concurrent else "serial"
        self._version_key = next((key for key in VERSION_KEYS if info.get(key)), "")
        self._version = _comparable(info.get(self._version_key))
        if self._version_key:
            place = hashlib.sha256(ascii(_SIGNATURE.sub("", url)).encode()).hexdigest()
            self.version = f"{place} {self.size} {self._version}"
        # Otherwise each range also takes a look-up, or counts against a limit.
        self.is_cheap_to_cut = self._kind.reports_version and not self._kind.is_rationed
        # What the next `open` reads, if `read_ahead` has set it.
        self.download: Generator[bytes] | None = None
        self._stores: dict[int, Store] = {}

    def __getstate__(self) -> dict[str, Any]:
        remote = self._remote.around(self._url)
        return {**vars(self), "download": None, "_stores": {}, "_remote": remote}

    def __copy__(self) -> RemoteFile:
        """Unlike a pickle, a copy keeps all that the search has found."""
        vars(file := object.__new__(type(self))).update(vars(self))
        return file

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Readable]:
        if self.download and not start:
            pieces, self.download = self.download, None
        else:
            pieces = self.pieces(start)
        with closing(pieces):
            yield PieceStream(pieces)

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        return b"".join(self.pieces(start, size))

    def read_into(self, target: memoryview, starts: Sequence[int], sizes: Sequence[int]) -> None:
        step = max(sizes, default=0) or 1
        if step > _PIECE_BYTES and self.is_cheap_to_cut and self.serves_ranges():
            step = _PIECE_BYTES
        ranges = [
            (start + done, target[place + done : place + min(size, done + step)])
            for start, size, place in zip(starts, sizes, accumulate(sizes, initial=0), strict=False)
            for done in range(0, size, step)
        ]

        def fill(each: tuple[int, memoryview]) -> None:
            start, room = each
            for piece in self._read_range(store, start, start + len(room)):
                room[: len(piece)], room = piece, room[len(piece) :]
            room[:] = bytes(len(room))

        with closing(self._open_store()) as store:
            threads = REQUESTS if store.is_concurrent else 1
            list(ordered_map(fill, ranges, threads, ahead=len(ranges)))
            self._look_up_version(store)

    def pieces(self, start: int, size: int | None = None) -> Generator[bytes]:
        """One range, or the rest, as it arrives. Each piece is known to be of this version."""
        end = None if size is None else start + size
        if (head := self._info.get("head")) and len(head) == self.size:  # It came with the look-up.
            yield head[start:end]
            return
        while True:
            process = os.getpid()
            with closing(self._open_store()) as store:
                for piece in self._read_range(store, start, end):
                    self._look_up_version(store)
                    yield piece
                    start += len(piece)
                    if os.getpid() != process:  # The connection belongs to the parent process.
                        break
                else:
                    return

    def _read_range(self, store: Store, start: int, end: int | None) -> Iterator[bytes]:
        """The one place where bytes are retried. A cut response is picked up where it left off."""
        # Some servers give 0 for a size that they do not know.
        stop = min(self.size or sys.maxsize, sys.maxsize if end is None else end)
        failures = 0
        while (first := start) < stop:
            asked_end = None if end is None else stop
            if not store.can_stream:
                asked_end = min(start + _LONGEST_RANGE_BYTES, stop)
            try:
                for piece in self._request(store, start, asked_end, stop):
                    start, failures = start + len(piece), 0
                    yield piece
                if not self.size and start != asked_end:  # Only a short response shows the end.
                    return
                if start > first:
                    continue
                self._look_up_version(store)
                raise EOFError(f"the response ended before byte {self.size}")
            except Exception as error:
                failure = error
            with suppress(Exception):
                store.close()
            if response_of(failure)[0] == _RANGE_NOT_SATISFIABLE:
                if self.size:
                    raise changed_error(self.name, "it is shorter")
                return
            pause_or_raise(failure, failures := failures + 1, self._url, start)

    def _request(self, store: Store, start: int, end: int | None, stop: int) -> Iterator[bytes]:
        """Ask for `start` to `end`. A server may send more, which is cut at `start` and `stop`."""
        with closing(store.get(start, end)) as response:
            with waiting():
                info, pieces = next(response)
            self._require_version(info)
            if (position := info["start"]) > start:
                raise EOFError(f"the response starts at byte {position}")
            while pieces:
                for piece in pieces:
                    if wanted := piece[max(0, start - position) : stop - position]:
                        yield wanted
                    if (position := position + len(piece)) >= stop:
                        return
                with waiting():
                    _, pieces = next(response, (info, []))

    def serves_ranges(self) -> bool:
        if self.size is None and self._kind.reports_version:
            return False
        if honours_ranges(self._url) is None:
            # The reader will meet any failure itself, and in its place.
            with suppress(Exception), closing(self._open_store().get(0, 1)) as response:
                next(response)
        return honours_ranges(self._url) is not False

    def _require_version(self, info: Info) -> None:
        """Raise if these details, from a response or a look-up, describe another version."""
        version = info.get(self._version_key)
        if version and _comparable(version) != self._version:
            raise changed_error(self.name, f"its {self._version_key} differs")
        if self.size and info.get("size") not in (None, self.size):
            raise changed_error(self.name, "its size differs")

    def _look_up_version(self, store: Store) -> None:
        """Check what has just been read from a store whose responses do not name the version."""
        if self._version_key and not store.reports_version:
            for path in store.path, store.path.rpartition("/")[0]:
                store.system.invalidate_cache(path)
            self._require_version(retried(store.look_up, self._url))

    def beside(self, name: str) -> File | None:
        if "::" in self._url or (is_http(self._url) and "?" in self._url):
            return None
        return self._remote.small_file(f"{self._url.rpartition('/')[0]}/{name}")

    def _open_store(self) -> Store:
        """One that is concurrent holds nothing open, so it serves all the reads of a process."""
        make = partial(self._kind, self._url, self._remote.options, self._info)
        store = self._stores.get(os.getpid()) or retried(make, self._url)
        if store.is_concurrent:
            self._stores[os.getpid()] = store
        return store


def _comparable(version: object) -> object:
    """A listing, a look-up and a response may each write one version in their own way."""
    if isinstance(version, datetime):
        return version.timestamp()
    if isinstance(version, str):  # An ETag, with or without its quotes and its mark of weakness
        return version.removeprefix("W/").strip('"')
    return version


class _InflatedFile(File):
    """The content of an object with `Content-Encoding: gzip`, which is no part of the file.

    The HTTP client is not left to inflate it, since that could not go on after a cut response.
    """

    def __init__(self, stored: RemoteFile) -> None:
        self.name, self._url, self.version = stored.name, stored.location, stored.version
        self._stored = stored

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Readable]:
        with self._stored.open() as stream:
            stored: Any = SimpleNamespace(read=partial(read_fully, stream))
            content = gzip.GzipFile(fileobj=stored, mode="rb")
            try:
                content.seek(start)
                yield content
            except (gzip.BadGzipFile, zlib.error, EOFError) as error:
                problem = (
                    f"it is stored with Content-Encoding: gzip, but is no valid gzip ({error})."
                )
                raise CorruptRecordError(problem, path=self.name) from None

    def serves_ranges(self) -> bool:
        return False

    def beside(self, name: str) -> File | None:
        return self._stored.beside(name)


class Remote:
    """One call's search for files on one file system. It asks nothing twice. Names are URLs."""

    def __init__(self, url: str, options: Options) -> None:
        self.kind, self.options = store_class(url), dict(options or {})
        self.is_concurrent = self.kind.is_concurrent
        self._forget()
        # fsspec keeps listings for the life of the process.
        retried(lambda: filesystem(url, options), url)[0].invalidate_cache()

    def _forget(self) -> None:
        # What each look-up gave, and the URLs in each listing.
        self._known: dict[str, Info | OSError] = {}
        self._listings: dict[str, list[str]] = {}
        # All the files of a folder whose URLs begin with one of these are known.
        self._listed: set[str] = set()
        self._sorted_urls: list[str] = []
        self._small_files: dict[str, File] = {}
        self._with_heads: deque[Info] = deque()

    def around(self, url: str) -> Remote:
        """A copy for a pickle, which knows only of the files whose URLs begin with this one."""
        if len(urls := self._sorted_urls) != len(self._known):
            urls = self._sorted_urls = sorted(self._known)
        (small := copy.copy(self))._forget()
        for each in urls[bisect_left(urls, url) : bisect_left(urls, url + "\U0010ffff")]:
            small._known[each] = self._known[each]
        small._listed = {url} if self._is_listed(url) else set()
        return small

    def is_folder(self, url: str) -> bool:
        if is_http(url):  # fsspec would download the file and look for links in it.
            return public_name(url).endswith("/")
        info = None
        with suppress(FileNotFoundError, PermissionError):
            info = None if url.endswith("/") else self._info(url)
        # An empty object may be there only to mark a folder.
        if info and (_is_folder(info) or info["size"] != 0):
            return _is_folder(info)
        try:
            self.list_folder(url)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except PermissionError:  # Reading one object needs no permission to list.
            if info or _WILDCARD.search(url):
                return False
            raise
        return bool(self._listings[url]) or url.endswith("/")

    def file(self, url: str) -> File:
        if not url.startswith("file://"):
            stored = RemoteFile(url, info := self._info(url), self)
            return _InflatedFile(stored) if info.get("encoding") == "gzip" else stored
        # Like a plain path, it may be touched or appended to while it is read.
        file = local_file(filesystem(url, self.options)[1])
        # The fingerprints in saved states depend on its not being "local".
        file.name, file.access = url, "serial" if file.access == "local" else file.access
        return file

    def small_file(self, url: str) -> File | None:
        """A file such as an index, if it is there and may be read."""
        if url not in self._small_files:
            try:
                self._with_heads.append(self._info(url, _BESIDE_BYTES))
            except OSError:
                return None
            self._small_files[url] = self.file(url)
            if len(self._with_heads) > _BESIDE_FILES:
                self._with_heads.popleft().pop("head", None)
        return self._small_files[url]

    def list_folder(self, url: str) -> list[str]:
        """The files in a folder."""
        return self._list(url, "ls", url.removesuffix("/") + "/")

    def subfolders(self, url: str) -> list[str]:
        others = {*self.list_folder(url), url.rstrip("/") + "/"}  # That is its own marker.
        inner = (each for each in self._listings[url] if each not in others)
        return [each for each in inner if not each.endswith("_$folder$")]

    def glob(self, url: str) -> list[str]:
        if is_http(url) and "?" in url and not _WILDCARD.search(url.partition("?")[0]):
            # The question mark began a query. Any failure but absence is worth raising.
            with suppress(FileNotFoundError):
                self.file(url)
            return []
        prefix = _WILDCARD.split(url, maxsplit=1)[0]
        rest = url[len(prefix) :]
        if not self.is_concurrent or is_http(url) or not rest or "/" in rest or "**" in rest:
            return self._list(url, "glob")
        # The same request gives all that has this prefix, which shows whether there are indexes.
        if not self._is_listed(prefix):
            self._list(prefix + "*", "glob", prefix)
        return [
            name
            for name, info in list(self._known.items())
            if name.startswith(prefix) and "/" not in name[len(prefix) :]
            if fnmatchcase(name[len(prefix) :], rest)
            if not isinstance(info, OSError) and not _is_folder(info)
        ]

    def look_up(self, urls: Sequence[str]) -> None:
        """Look these up all at once. A failure is raised later, when its file is asked for."""

        def look(url: str) -> None:
            with suppress(FileNotFoundError):  # A missing name may be a pattern.
                self._info(url)

        if self.is_concurrent and not self.kind.is_rationed:
            unknown = [url for url in dict.fromkeys(urls) if url not in self._known]
            with suppress(OSError):
                list(ordered_map(look, unknown, REQUESTS, ahead=4 * REQUESTS))

    def _is_listed(self, url: str) -> bool:
        return any(url[:end] in self._listed for end in range(url.rfind("/") + 1, len(url) + 1))

    def _info(self, url: str, head_bytes: int = 0) -> Info:
        if url not in self._known and not self._is_listed(url):
            store = partial(self.kind, url, self.options)
            try:
                found = self._known[url] = retried(lambda: store().look_up(head_bytes), url)
                if self.kind.is_rationed and not _is_folder(found):
                    self.list_folder(url.rpartition("/")[0])  # fsspec has just fetched it.
            except OSError as error:  # A busy server has been waited for, and once is enough.
                self._known[url] = error.with_traceback(None)
        info = self._known.get(url) or not_found(url)
        if isinstance(info, OSError):
            # A copy, since a raised error holds its callers' frames.
            raise copy.copy(info) from info.__cause__
        return info

    def _list(self, asked: str, method: str, prefix: str | None = None) -> list[str]:
        """The files that fsspec's `ls` or `glob` finds, which are all that begin with `prefix`."""
        if asked not in self._listings:
            store = retried(partial(self.kind, asked, self.options), asked)
            found = retried(partial(getattr(store.system, method), store.path, detail=True), asked)
            entries = list(found.values() if isinstance(found, Mapping) else found)
            folders = {entry["name"].rstrip("/") for entry in entries if _is_folder(entry)}
            folders |= {entry["name"].rpartition("/")[0] for entry in entries}
            urls = [_url_of(entry["name"], asked, store.path) for entry in entries]
            for url, entry in zip(urls, entries, strict=True):
                if _is_folder(entry) or _is_marker(entry, folders):
                    self._known[url] = {"type": "directory", "size": 0}
                elif entry.get("size") is not None:
                    self._known[url] = store.describe(entry)
            # Given a file, `ls` gives that file.
            self._listings[asked] = [url for url in urls if method == "glob" or url != asked]
            if prefix and self.is_concurrent and not is_http(asked):  # A page may omit links.
                self._listed.add(prefix)
        infos = ((url, self._known.get(url)) for url in self._listings[asked])
        return [url for url, info in infos if not isinstance(info, dict) or not _is_folder(info)]


def _is_folder(entry: Info) -> bool:
    return bool(entry["type"] == "directory")


def _is_marker(entry: Info, folders: set[str]) -> bool:
    """Whether it is one of the empty objects by which consoles and Hadoop mark a folder."""
    name: str = entry["name"]
    is_named_so = name in folders or name.endswith("_$folder$")
    return name.endswith("/") or (is_named_so and entry.get("size") == 0)


def _url_of(name: str, asked: str, path: str) -> str:
    """A name from the listing of `asked`, which is `path` to fsspec, written as that URL was.

    The two share their end and may differ before it: `abfss://box@account.example/d` is `box/d`.
    """
    # In a chain such as `simplecache::zip://*::s3://b/a.zip`, the first URL names the files.
    links = asked.split("::")
    place = next(place for place, link in enumerate(links) if "://" in link)
    if "://" not in name:
        link, path = re.sub("(?<![:/])/+$", "", links[place]), path.strip("/")
        shared = len(os.path.commonprefix([link[::-1], path[::-1]]))  # noqa: RUF071
        before = link[: len(link) - shared] if path else link.removesuffix("/") + "/"
        name = before + name.lstrip("/")[len(path) - shared :]
    return "::".join([*links[:place], name, *links[place + 1 :]])
