"""Files behind a URL, through fsspec."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from ..errors import import_extra, printable
from .handles import Readable, SourceFile

# A connection is given up after failing this many times in a row without bringing a byte.
_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 0.1
_READ_BYTES = 1 << 22
# What the back ends call the detail that changes when a file is replaced.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "created")


def filesystem(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system and the path in it. Asked for anew each time, as none survives a fork."""
    fsspec = import_extra("fsspec", "remote", "Using a URL")
    return fsspec.core.url_to_fs(url, **(options or {}))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


class RemoteFile(SourceFile):
    def __init__(
        self, url: str, options: Mapping[str, Any] | None, info: Mapping[str, Any]
    ) -> None:
        # The query of a signed URL is a secret, and names go into messages.
        self.name = url.partition("?")[0] if is_http(url) else url
        self.size, self._url, self._options = info.get("size"), url, options
        self._version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)

    @contextmanager
    def open(self, start: int = 0) -> Iterator[Readable]:
        with closing(_Download(self, start)) as download:
            yield download

    def read_ranges(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        system, path = filesystem(self._url, self._options)
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        parts = system.cat_ranges([path] * len(starts), starts, ends, on_error="return")
        for place, (start, end) in enumerate(zip(starts, ends, strict=True)):
            failures = 0
            while isinstance(parts[place], Exception):
                self.pause(failures := failures + 1, parts[place], start)
                (parts[place],) = system.cat_ranges([path], [start], [end], on_error="return")
            if len(parts[place]) > end - start:  # The server ignored the range.
                parts[place] = parts[place][start:end]
        return parts

    def beside(self, name: str) -> SourceFile | None:
        if self.name != self._url or "::" in self._url:
            return None
        try:
            return Remote(self._url, self._options).file(f"{self._url.rpartition('/')[0]}/{name}")
        except OSError:
            return None

    def identity(self) -> str:
        return f"{self.name} {self.size} {self._version}"

    def connect(self, start: int) -> Any:
        """An open file that stands at `start`."""
        system, path = filesystem(self._url, self._options)
        if not is_http(self._url):
            file = system.open(path, "rb")
            file.seek(start)
            return file
        # One streamed response: a server need not take ranges to be read from start to end.
        headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if start:
            headers["Range"] = f"bytes={start}-"
        # Any size keeps fsspec from asking for one, and a stream has no use for it.
        file = system.open(path, "rb", block_size=0, size=self.size or 1, headers=headers)
        excess = 0 if file.r.status == 206 else start
        with ExitStack() as on_failure:
            on_failure.callback(file.close)
            while excess and (skipped := file.read(min(excess, _READ_BYTES))):
                excess -= len(skipped)
            on_failure.pop_all()
        return file

    def pause(self, failures: int, error: Exception, position: int) -> None:
        """Wait before another attempt, or give up."""
        if isinstance(error, FileNotFoundError | PermissionError):
            raise error
        if failures >= _ATTEMPTS:
            raise ConnectionError(
                f"{printable(self.name)}: reading failed {failures} times at byte {position} "
                f"({type(error).__name__})."
            ) from error
        time.sleep(_FIRST_PAUSE_SECONDS * 2 ** (failures - 1))


class _Download:
    """A sequential read that picks up where a dropped connection left it."""

    def __init__(self, file: RemoteFile, start: int) -> None:
        self._file, self._position = file, start
        self._connection: Any = None

    def readinto(self, target: memoryview) -> int:
        failures, size = 0, self._file.size
        while not size or self._position < size:
            try:
                if self._connection is None:
                    self._connection = self._file.connect(self._position)
                data = self._connection.read(min(len(target), _READ_BYTES))
                if not data and size:
                    raise EOFError(f"the connection ended before byte {size}")
            except Exception as error:  # Every back end has exceptions of its own.
                self.close()
                self._file.pause(failures := failures + 1, error, self._position)
                # Back ends keep their errors, whose frames would keep the caller's buffer locked.
                error.__traceback__ = None
            else:
                target[: len(data)] = data
                self._position += len(data)
                return len(data)
        return 0

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(Exception):
                connection.close()


def _raise_unless_absent(url: str, cause: BaseException | None) -> None:
    """Over HTTP, fsspec calls a file missing whatever went wrong."""
    name, status = printable(url.partition("?")[0]), getattr(cause, "status", None)
    if status in (401, 403):
        raise PermissionError(f"{name}: the server refused access (HTTP {status}).") from None
    if status not in (None, 404, 410):
        raise ConnectionError(f"{name}: the server answered HTTP {status}.") from None
    if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
        raise ConnectionError(
            f"{name}: cannot reach the server ({type(cause).__name__})."
        ) from None


class Remote:
    """Looking for files on one file system. Names are whole URLs."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._options = options
        self._system, _ = filesystem(url, options)
        self._known: dict[str, Mapping[str, Any]] = {}

    def is_folder(self, url: str) -> bool:
        # To answer for HTTP, fsspec would download the file and look for links in it.
        return url.endswith("/") if is_http(url) else bool(self._system.isdir(self._path(url)))

    def file(self, url: str) -> SourceFile:
        try:
            info = self._known.get(url) or self._system.info(self._path(url))
        except FileNotFoundError as error:
            if is_http(url):
                _raise_unless_absent(url, error.__cause__)
            raise
        return RemoteFile(url, self._options, info)

    def list_folder(self, url: str) -> list[str]:
        return self._files(url, self._system.ls(self._path(url), detail=True))

    def glob(self, url: str) -> list[str]:
        if is_http(url) and not re.search(r"[*\[]", url.partition("?")[0]):
            # The question mark began a query. Any failure but absence is worth raising.
            with suppress(FileNotFoundError):
                self.file(url)
            return []
        return self._files(url, self._system.glob(self._path(url), detail=True).values())

    def _path(self, url: str) -> str:
        return filesystem(url, self._options)[1]

    def _files(self, asked: str, infos: Any) -> list[str]:
        """The URLs of the files among the entries, written with the host that was asked for."""
        link, chained, rest = asked.partition("::")
        path = self._path(asked).strip("/")
        prefix = link[: link.rfind(path)] if path and path in link else link.rstrip("/") + "/"
        urls = []
        for info in infos:
            if info["type"] != "directory":
                name = info["name"] if "://" in info["name"] else prefix + info["name"].lstrip("/")
                urls.append(name + chained + rest)
                if info.get("size") is not None:
                    self._known[urls[-1]] = info
        return urls
