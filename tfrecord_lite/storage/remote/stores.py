"""One request to each kind of remote storage: HTTP, S3, or any other fsspec file system.

Nothing here retries or compares versions. All that reaches below fsspec's common interface, to
aiohttp or to boto, is in this module.
"""

from __future__ import annotations

import io
import math
import os
import re
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ...errors import import_extra
from ..parallel import REQUESTS
from .retries import BUSY_STATUSES, response_of

Info = Mapping[str, Any]

_S3_PREFIXES = ("s3://", "s3a://")
# For each HTTP host, whether it has lately honoured a `Range` header, or has said that it does.
_range_support: dict[str, bool] = {}

# A forked process must never finalize its parent's file systems. Both processes share one epoll
# set, so closing a connection in the child would leave the parent waiting on it for ever.
_systems: weakref.WeakSet[Any] = weakref.WeakSet()
_systems_at_fork: set[Any] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _systems_at_fork.update(_systems))


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_concurrent(url: str) -> bool:
    """Whether threads can make requests for this URL at once, and gain by it.

    Others, such as an archive, a cache or an FTP session, share a file position or a connection.
    """
    if "::" in url:
        return False
    if is_http(url) or url.startswith("hf://"):
        return True
    fsspec = import_extra("fsspec", "remote", "Using a URL")
    return bool(fsspec.get_filesystem_class(url.partition("://")[0]).async_impl)


def reports_version(url: str) -> bool:
    return is_http(url) or url.startswith(_S3_PREFIXES)


def known_range_support(url: str) -> bool | None:
    """Whether the server honours `Range`, or None if no response has shown that yet."""
    return _range_support.get(urlsplit(url).netloc) if is_http(url) else True


def filesystem(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The file system and the path in it. Asked for anew each time, as none survives a fork."""
    fsspec = import_extra("fsspec", "remote", "Using a URL")
    options = dict(options or {})
    if is_http(url):
        options.setdefault("get_client", _session_without_limit)
    elif url.startswith(_S3_PREFIXES) and "::" not in url:
        # Boto keeps only ten connections. Passing `config_kwargs` would hide the configured ones.
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs")
        config = options.get("config_kwargs", configured) or {}
        options["config_kwargs"] = {"max_pool_connections": REQUESTS, **config}
    system, path = fsspec.core.url_to_fs(url, **options)
    if type(system).async_impl:
        _systems.add(system)
    return system, path


async def _session_without_limit(**options: Any) -> Any:
    """Each file being streamed holds a connection, and a shuffle streams 16 files per source.

    With aiohttp's default limit of 100, the next file would wait for ever for one of them.
    """
    aiohttp = import_extra("aiohttp", "remote", "Using an HTTP URL")
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**options)


class Response(NamedTuple):
    """A body that begins at byte `start` of the file, and what came with it about the file."""

    start: int
    info: Info
    read: Callable[[int], bytes]
    close: Callable[[], object]


def _downloaded(start: int, info: Info, data: bytes) -> Response:
    body = io.BytesIO(data)
    return Response(start, info, body.read, body.close)


class Store:
    """One path on any fsspec file system. It serves one call, or one pass over the file."""

    # Whether a response can stay open to the file's end. If not, `get` needs an `end`.
    can_stream = False
    # Whether responses name the file's version. If not, only `info` does.
    reports_version = False

    def __init__(self, system: Any, path: str) -> None:
        self.system, self.path = system, path
        # Open files that no thread is reading. They stay open because a compressed member of an
        # archive can only be read forwards.
        self._idle_files: list[Any] = []

    def info(self, head_bytes: int = 0) -> Info:
        """fsspec's details of the file, perhaps from a cached listing.

        If it takes no extra request, `head` holds up to `head_bytes` of the file's first bytes.
        """
        return self.system.info(self.path)

    def get(self, start: int, end: int | None) -> Response:
        assert end is not None
        if self.system.async_impl:
            return _downloaded(start, {}, self.system.cat_file(self.path, start=start, end=end))
        try:
            file = self._idle_files.pop()
        except IndexError:
            file = self._open()
        try:
            file.seek(start)
            data = file.read(end - start)
        except BaseException:
            file.close()
            raise
        self._idle_files.append(file)
        return _downloaded(start, {}, data)

    def _open(self) -> Any:
        from fsspec.caching import BaseCache, ReadAheadCache

        file = self.system.open(self.path, "rb")
        # By default a read fetches megabytes more than it asks for. Not every file system accepts
        # `cache_type`, so the cache is replaced afterwards.
        if isinstance(cache := getattr(file, "cache", None), ReadAheadCache):
            file.cache = BaseCache(cache.blocksize, cache.fetcher, cache.size)
        return file

    def close(self) -> None:
        while self._idle_files:
            self._idle_files.pop().close()

    def _wait_for(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a coroutine function on the file system's event loop."""
        from fsspec.asyn import sync

        return sync(self.system.loop, function, *arguments)


class _S3Store(Store):
    """s3fs's `cat_file` drops the ETag of the response, so the object is asked for directly."""

    reports_version = True

    def __init__(self, system: Any, path: str, version_id: str | None) -> None:
        super().__init__(system, path)
        bucket, key, version_in_path = system.split_path(path)
        self._arguments = {"Bucket": bucket, "Key": key, **system.req_kw}
        if system.version_aware and (version_id := version_in_path or version_id):
            self._arguments["VersionId"] = version_id

    def get(self, start: int, end: int | None) -> Response:
        assert end is not None
        wanted = f"bytes={start}-{end - 1}"
        answer = self.system.call_s3("get_object", Range=wanted, **self._arguments)

        # The body is read at once, since one left open would hold one of boto's few connections.
        async def read_body() -> bytes:
            try:
                return await answer["Body"].read()
            finally:
                answer["Body"].close()

        first, size = _content_range(answer.get("ContentRange"), start)
        info = {"ETag": answer.get("ETag"), "size": size}
        return _downloaded(first, info, self._wait_for(read_body))


class _HttpStore(Store):
    """Uses fsspec's session and options, but not its methods, which hide statuses and headers."""

    can_stream = reports_version = True

    def info(self, head_bytes: int = 0) -> Info:
        try:
            info = self._info_with_head(head_bytes) if head_bytes else self._look("HEAD")
            if info["size"] is not None:
                return info
        except Exception as error:
            status = response_of(error)[0]
            if status in BUSY_STATUSES or (head_bytes and status in (401, 403, 404, 410)):
                raise
        # A URL is signed for one method, and some servers answer only GET.
        return self._look("GET")

    def _look(self, method: str) -> Info:
        answer = self._wait_for(self._request, method, {})
        self._release(answer)
        if answer.headers.get("Accept-Ranges") == "bytes":
            _range_support[urlsplit(self.path).netloc] = True
        else:
            _range_support.pop(urlsplit(self.path).netloc, None)
        return {**_http_info(answer), "type": "file"}

    def _info_with_head(self, size: int) -> Info:
        with closing(self.get(0, size)) as response:
            head = b""
            while len(head) < size and (piece := response.read(size - len(head))):
                head += piece
        return {**response.info, "head": head}

    def get(self, start: int, end: int | None) -> Response:
        last = "" if end is None else end - 1
        headers = {"Range": f"bytes={start}-{last}"} if start or end else {}
        answer = self._wait_for(self._request, "GET", headers)
        # A server may ignore the range and send the whole file, which may be all that was asked.
        is_partial, info = answer.status == 206, _http_info(answer)
        if is_partial or start or (end and end < (info["size"] or math.inf)):
            _range_support[urlsplit(self.path).netloc] = is_partial
        first = _content_range(answer.headers.get("Content-Range"), start)[0] if is_partial else 0
        if is_partial and "Content-Range" not in answer.headers and answer.content_length:
            # The size is not stated, but a range that stops early has stopped at the file's end.
            stop = start + answer.content_length
            info = {**info, "size": stop if stop < (end or math.inf) else None}
        return Response(
            first,
            info,
            lambda size: self._wait_for(answer.content.read, size),
            lambda: self._release(answer),
        )

    async def _request(self, method: str, headers: dict[str, str]) -> Any:
        options = dict(self.system.kwargs)
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        session = await self.system.set_session()
        send = session.head if method == "HEAD" else session.get
        url = self.system.encode_url(self.path)
        answer = await send(url, **{"allow_redirects": True, **options})
        answer.raise_for_status()
        return answer

    def _release(self, answer: Any) -> None:
        """Without waiting, since the garbage collector may call this on the loop's own thread."""
        self.system.loop.call_soon_threadsafe(answer.release)


def _http_info(answer: Any) -> Info:
    headers, size = answer.headers, None
    if answer.status == 206:
        size = _content_range(headers.get("Content-Range"), 0)[1]
    elif headers.get("Content-Encoding", "") in ("", "identity"):
        size = answer.content_length
    return {"size": size, **{key: headers.get(key) for key in ("ETag", "Last-Modified")}}


def _content_range(header: str | None, asked_start: int) -> tuple[int, int | None]:
    """The first byte and the file's size, from a header such as `bytes 10-19/500`."""
    match = re.match(r"bytes (\d+)-\d+/(\d+)?", header or "")
    if not match:
        return asked_start, None
    return int(match[1]), int(match[2]) if match[2] else None


def open_store(url: str, options: Mapping[str, Any] | None, version_id: str | None = None) -> Store:
    """`version_id` picks one version of an S3 object, if the file system is `version_aware`."""
    system, path = filesystem(url, options)
    if is_http(url):
        return _HttpStore(system, path)
    # Asked of the class, since a caching file system passes on the attributes of the one it wraps.
    if hasattr(type(system), "call_s3"):
        return _S3Store(system, path, version_id)
    return Store(system, path)
