"""Requests to each kind of remote storage, and what their failures mean.

`Store` serves any fsspec file system. fsspec hides the headers of a response, so checking the
version then takes a second request. The subclasses go below it to spare that one. A store makes
one attempt and compares no versions. Its caller retries, with `retried` or `pause_or_raise`.
"""

from __future__ import annotations

import asyncio
import errno
import os
import random
import re
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies_environment

from ..errors import TFRecordError, import_extra, printable
from .files import public_name
from .parallel import REQUESTS, waiting

_Result = TypeVar("_Result")
# A file's `type` and `size`, a version under one of the `VERSION_KEYS`, any content `encoding`,
# and what its store adds.
Info: TypeAlias = dict[str, Any]
# A response's body in lists of pieces. Each comes with what the response says of the file, and with
# the `start` of the body in it.
Response: TypeAlias = Generator[tuple[Info, list[bytes]], None, None]
Options: TypeAlias = Mapping[str, Any] | None

# What changes when a file is replaced, the most telling first. An ETag on Google's storage also
# changes with the metadata, and `CRC` is that of a member of a zip archive.
VERSION_KEYS = (
    *("generation", "ETag", "etag", "X-Linked-Etag", "xet_hash"),
    *("mtime", "LastModified", "Last-Modified", "created", "CRC"),
)
_STREAMED_BYTES, _LONGEST_PULL_BYTES = 1 << 19, 1 << 23
# With pauses that double, these take about 100 seconds, 16 seconds, and two.
_BUSY_ATTEMPTS, _OUTAGE_ATTEMPTS, _OTHER_ATTEMPTS = 10, 7, 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _LONGEST_ASKED_SECONDS = 0.25, 30, 600
_BUSY_STATUSES, _OUTAGE_STATUSES = (429, 503), (408, 500, 502, 504)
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


def honours_ranges(url: str) -> bool | None:
    """Whether the server honours `Range`, or None if no response has shown that yet."""
    return _range_support.get(urlsplit(url).netloc) if is_http(url) and "::" not in url else True


def store_class(url: str) -> type[Store]:
    fsspec = import_extra("fsspec", "remote", "Using a URL")
    if "::" in url:
        return Store
    system = fsspec.get_filesystem_class(url.partition("://")[0])
    if is_http(url):
        return _HttpStore
    library = system.__module__.partition(".")[0]
    # Zonal buckets need gRPC, so a user may still ask for that with gcsfs's own switch.
    if library == "gcsfs" and os.getenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT") not in ("true", "1"):
        return _GcsStore
    known = {"s3fs": _S3Store, "adlfs": _AzureStore, "huggingface_hub": _HubStore}
    return known.get(library, _AsyncStore if system.async_impl else Store)


def filesystem(url: str, options: Options) -> tuple[Any, str]:
    """The file system and the path in it. Asked for anew each time, as none survives a fork."""
    fsspec = import_extra("fsspec", "remote", "Using a URL")
    links, given = url.split("::"), dict(options or {})
    protocols = [link.partition("://")[0] for link in links]
    # In a chain, each link's options are under its protocol, and the rest belong to the first.
    by_link = [dict(given.pop(protocol, {})) for protocol in protocols]
    by_link[0] |= given
    arguments = {}
    for place, (protocol, own) in enumerate(zip(protocols, by_link, strict=True)):
        if "://" in links[place]:
            own = fsspec.config.conf.get(protocol, {}) | own
            used = store_class(links[place]).configure(own) or protocol
            links[place], protocol = used + links[place].removeprefix(protocol), used
        if own:
            arguments[protocol] = own
    system, path = fsspec.core.url_to_fs("::".join(links), **arguments)
    if type(system).async_impl:
        _systems.add(system)
    return system, path


class Store:
    """One path on any fsspec file system. It serves one call, or one pass over the file."""

    # Whether threads can make requests at once. In an archive or an FTP session they cannot.
    is_concurrent = False
    # Whether responses name the file's version. If not, only `look_up` does.
    reports_version = False
    # Whether `get` may be given no `end`, and keeps the response open while it is read.
    can_stream = False
    # Whether requests count against a limit, and a look-up lists the file's folder.
    is_rationed = False
    # It stays open because a compressed member of an archive can only be read forwards.
    _file: Any = None

    def __init__(self, url: str, options: Options, info: Info | None = None) -> None:
        """`info` is what `describe` gave, if the file has been found already."""
        self.info = info or {}
        self.system, self.path = filesystem(url, options)

    @staticmethod
    def configure(options: dict[str, Any]) -> str | None:
        """Add our defaults to the user's options. May give another protocol to use."""
        return None

    def describe(self, details: Mapping[str, Any]) -> Info:
        """What we keep of fsspec's details of a file."""
        version = [(key, details[key]) for key in VERSION_KEYS if details.get(key)][:1]
        return {"type": details["type"], "size": details.get("size"), **dict(version)}

    def look_up(self, head_bytes: int = 0) -> Info:
        """If it takes no further request, `head` holds up to `head_bytes` of the first bytes."""
        return self.describe(self.system.info(self.path))

    def _look_up_by_reading(self, head_bytes: int) -> Info:
        with closing(self.get(0, head_bytes)) as response:
            info, pieces = next(response)
        return {**info, "type": "file", "head": b"".join(pieces)[:head_bytes]}

    def get(self, start: int, end: int | None) -> Response:
        from fsspec.caching import BaseCache, ReadAheadCache

        assert end is not None
        if self._file is None:
            self._file = self.system.open(self.path, "rb")
            # By default a read fetches megabytes more than it asks for. Not every file system
            # accepts `cache_type`, so the cache is replaced afterwards.
            if isinstance(old := getattr(self._file, "cache", None), ReadAheadCache):
                self._file.cache = BaseCache(old.blocksize, old.fetcher, old.size)
        self._file.seek(start)
        yield {"start": start}, [self._file.read(end - start)]

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


class _AsyncStore(Store):
    is_concurrent = True

    def get(self, start: int, end: int | None) -> Response:
        yield {"start": start}, [self.system.cat_file(self.path, start=start, end=end)]

    def _wait_for(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a coroutine function on the file system's event loop."""
        from fsspec.asyn import sync

        return sync(self.system.loop, function, *arguments)


class _S3Store(_AsyncStore):
    reports_version = True

    @staticmethod
    def configure(options: dict[str, Any]) -> None:
        config = options.get("config_kwargs") or {}
        options["config_kwargs"] = {"max_pool_connections": REQUESTS, **config}  # Boto keeps ten.

    def describe(self, details: Mapping[str, Any]) -> Info:
        return super().describe(details) | {"VersionId": details.get("VersionId")}

    def look_up(self, head_bytes: int = 0) -> Info:
        return self._look_up_by_reading(head_bytes) if head_bytes else super().look_up()

    def get(self, start: int, end: int | None) -> Response:
        bucket, key, version = self.system.split_path(self.path)
        arguments = {"Bucket": bucket, "Key": key, **self.system.req_kw}
        if self.system.version_aware and (version := version or self.info.get("VersionId")):
            arguments["VersionId"] = version
        answer = self.system.call_s3("get_object", Range=_range(start, end), **arguments)

        # The body is read at once, since one left open would hold one of boto's few connections.
        async def read_body() -> bytes:
            try:
                return await answer["Body"].read()
            finally:
                answer["Body"].close()

        details = answer["ResponseMetadata"]
        info = _response_info(details["HTTPStatusCode"], details["HTTPHeaders"], start)
        yield info, [self._wait_for(read_body)]


class _AzureStore(_AsyncStore):
    reports_version = True

    def describe(self, details: Mapping[str, Any]) -> Info:
        encoding = getattr(details.get("content_settings"), "content_encoding", None)
        return super().describe(details) | {"encoding": encoding}

    def get(self, start: int, end: int | None) -> Response:
        assert end is not None
        container, blob, version = self.system.split_path(self.path)
        options = {"version_id": version, **getattr(self.system, "_timeout_kwargs", {})}
        if self.info["encoding"]:  # The client would try to inflate each range by itself.
            options["decompress"] = False

        async def download() -> tuple[Info, list[bytes]]:
            async with self.system.service_client.get_blob_client(container, blob) as client:
                answer = await client.download_blob(start, end - start, **options)
                return {"start": start, "etag": answer.properties.etag}, [await answer.readall()]

        yield self._wait_for(download)


class _HubStore(Store):
    """Reads with huggingface_hub's session and with no file system.

    That library makes one file system for each thread, and each would spend API calls, of which the
    Hub allows a few hundred in five minutes.
    """

    is_concurrent = reports_version = is_rationed = True

    def __init__(self, url: str, options: Options, info: Info | None = None) -> None:
        self.info = info or {}
        self._hub = import_extra("huggingface_hub", "remote", "Using an hf:// URL")
        if not info:
            super().__init__(url, options)

    def describe(self, details: Mapping[str, Any]) -> Info:
        if details["type"] != "file":
            return super().describe(details)
        place = self.system.resolve_path(details["name"])
        if hasattr(place, "repo_id"):  # `url` would search the whole listing for each file.
            where = {"repo_type": place.repo_type, "revision": place.revision}
            address = self._hub.hf_hub_url(
                place.repo_id, place.path_in_repo, endpoint=self.system.endpoint, **where
            )
        else:
            address = self.system.url(details["name"])
        content = (details.get("lfs") or {}).get("sha256") or details.get("blob_id")
        info = super().describe({**details, "X-Linked-Etag": content})
        return info | {"address": address, "token": self.system.token}

    def get(self, start: int, end: int | None) -> Response:
        headers = self._hub.utils.build_hf_headers(token=self.info["token"])
        headers |= {"Range": _range(start, end), "Accept-Encoding": "identity"}
        answer = self._hub.get_session().get(self.info["address"], headers=headers, timeout=60)
        if answer.status_code >= 400:
            raise _StatusError(answer.status_code, answer.headers)
        # The Hub names the content in its redirect. The ETag of its CDN is another one.
        named = [*answer.history, answer][0].headers
        info = _response_info(answer.status_code, answer.headers, start)
        info |= {"X-Linked-Etag": named.get("X-Linked-Etag"), "xet_hash": named.get("X-Xet-Hash")}
        yield info, [answer.content]


class _HttpStore(_AsyncStore):
    """Uses fsspec's session and options, but not its methods, which hide statuses and headers."""

    can_stream = reports_version = True

    @staticmethod
    def configure(options: dict[str, Any]) -> str | None:
        _obey_proxies(options, "client_kwargs")
        if "get_client" not in options:
            options.update(get_client=_new_session, encoded=True)
        return None

    def look_up(self, head_bytes: int = 0) -> Info:
        try:
            info = self._look_up_by_reading(head_bytes) if head_bytes else self._look("HEAD")
            if info["size"] is not None:
                return info
        except Exception as error:
            status = response_of(error)[0]
            if status in _BUSY_STATUSES or (head_bytes and status in (401, 403, 404, 410)):
                raise
        return self._look("GET")  # A URL is signed for one method, and some servers have no HEAD.

    def _look(self, method: str) -> Info:
        answer = self._wait_for(self._request, method, {})
        self._release(answer)
        if answer.headers.get("Accept-Ranges") == "bytes":
            _range_support[urlsplit(self.path).netloc] = True
        else:
            _range_support.pop(urlsplit(self.path).netloc, None)
        return _response_info(answer.status, answer.headers, 0) | {"type": "file"}

    def get(self, start: int, end: int | None) -> Response:
        wanted = _STREAMED_BYTES if end is None else min(end - start, _LONGEST_PULL_BYTES)
        size = self.info.get("size", 0)
        is_ranged = size is not None and (start or end not in (None, size))

        # One coroutine for both. Crossing threads for each chunk would take most of our time, and
        # aiohttp drops what has arrived but was not yet read when a connection is cut.
        async def begin() -> tuple[Any, list[bytes]]:
            answer = await self._request("GET", {"Range": _range(start, end)} if is_ranged else {})
            return answer, await _pull(answer, wanted)

        answer, pieces = self._wait_for(begin)
        try:
            info = _response_info(answer.status, answer.headers, start)
            # A server that ignores a range sends the whole file, which may be all that was asked.
            is_partial = answer.status == 206
            if is_partial or (is_ranged and (start or (end or 0) < (info["size"] or 0))):
                _range_support[urlsplit(self.path).netloc] = is_partial
            yield info, pieces
            while pieces := self._wait_for(_pull, answer, max(wanted, _STREAMED_BYTES)):
                yield info, pieces
        finally:
            self._release(answer)

    async def _request(self, method: str, headers: dict[str, str]) -> Any:
        session, url, options = await self._connection()
        headers = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        options = {"allow_redirects": True, **options, "headers": headers, "auto_decompress": False}
        answer = await session.request(method, url, **options)
        if answer.status >= 400:
            answer.release()
            raise _StatusError(answer.status, answer.headers)
        return answer

    async def _connection(self) -> tuple[Any, Any, Mapping[str, Any]]:
        """The aiohttp session, the URL, and the other arguments of a request."""
        session = await self.system.set_session()
        return session, self.system.encode_url(self.path), self.system.kwargs

    def _release(self, answer: Any) -> None:
        """Without waiting, since the garbage collector may call this on the loop's own thread."""
        self.system.loop.call_soon_threadsafe(answer.release)


class _GcsStore(_HttpStore):
    """Google's storage over its JSON API alone.

    By default gcsfs also starts gRPC, which crashes in a forked process, and lists a prefix along
    with every look-up.
    """

    can_stream = False  # Open responses would use up the hundred connections of gcsfs's session.

    @staticmethod
    def configure(options: dict[str, Any]) -> str:
        _obey_proxies(options, "session_kwargs")
        return _gcs_without_grpc()

    def describe(self, details: Mapping[str, Any]) -> Info:
        info = super().describe(details)
        if details.get("contentEncoding") != "gzip":
            return info
        is_sent_as_stored = "no-transform" in details.get("cacheControl", "")
        return info | ({"encoding": "gzip"} if is_sent_as_stored else {"size": None})

    def look_up(self, head_bytes: int = 0) -> Info:
        bucket, key, generation = self.system.split_path(self.path)
        if not key:
            return {"type": "directory", "size": 0}
        if head_bytes:
            return super().look_up(head_bytes)
        request = "GET", "b/{}/o/{}", bucket, key
        found = self.system.call(*request, json_out=True, generation=generation)
        return self.describe({**found, "type": "file", "size": int(found["size"])})

    async def _connection(self) -> tuple[Any, Any, Mapping[str, Any]]:
        system, options = self.system, {"timeout": self.system.requests_timeout}
        options |= {"headers": system._get_headers(None), "params": system._get_params({})}
        return await system._set_session(), system.url(self.path), options


@cache
def _gcs_without_grpc() -> str:
    """Register gcsfs's plain class under a protocol of our own, which works in chains too."""
    import fsspec

    plain, protocol = import_extra("gcsfs.core", "remote", "Using gs://").GCSFileSystem, "gsjson"
    subclass = type("GCSFileSystem", (plain,), {"protocol": (*plain.protocol, protocol)})
    fsspec.register_implementation(protocol, subclass, clobber=True)
    return protocol


async def _pull(answer: Any, size: int) -> list[bytes]:
    """At least `size` bytes, unless the body ends. A failure after some comes at the next call."""
    pieces: list[bytes] = []
    try:
        while size > 0 and (piece := await answer.content.readany()):
            pieces.append(piece)
            size -= len(piece)
    except Exception:
        if not pieces:
            answer.release()
            raise
    return pieces


def _obey_proxies(options: dict[str, Any], key: str) -> None:
    """Only if there is one, since aiohttp then starts every request on a thread."""
    if getproxies_environment().keys() & {"http", "https"}:
        options[key] = {"trust_env": True, **(options.get(key) or {})}


async def _new_session(**options: Any) -> Any:
    aiohttp = import_extra("aiohttp", "remote", "Using an HTTP URL")
    url_class = import_extra("yarl", "remote", "Using an HTTP URL").URL

    def new_request(method: str, url: Any, **others: Any) -> Any:
        """A signature covers the URL's exact bytes, so quote only what cannot be sent as it is."""
        path = quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", url.raw_path_qs), "%/?:@!$&'()*+,;=[]")
        origin = url_class(str(url.origin()))
        return aiohttp.ClientRequest(method, url_class(f"{origin}{path}", encoded=True), **others)

    if "connector" not in options:
        # Each file being streamed holds a connection, and a shuffle streams 16 files per source.
        # With the default limit of 100, the next file would wait for ever for one of them.
        options["connector"] = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)  # And none for the whole
    defaults = {"timeout": timeout, "requote_redirect_url": False, "request_class": new_request}
    defaults["read_bufsize"] = _STREAMED_BYTES  # Less would pause the socket after every chunk.
    return aiohttp.ClientSession(**defaults | options)


def _range(start: int, end: int | None) -> str:
    return f"bytes={start}-{'' if end is None else end - 1}"


def _response_info(status: int, headers: Mapping[str, str], asked_start: int) -> Info:
    """What a response says of its file. Boto has the headers' names in lower case only."""
    info: Info = {key: headers.get(key.lower()) for key in ("ETag", "Last-Modified")}
    info["generation"] = headers.get("x-goog-generation")
    encoding = headers.get("content-encoding", "identity")
    start, size = 0, headers.get("content-length")
    if status == 206:
        match = re.match(r"bytes (\d+)-\d+/(\d+)?", headers.get("content-range", ""))
        start, size = (int(match[1]), match[2]) if match else (asked_start, None)
    # Google inflates an object that was stored with an encoding, and then ignores ranges.
    if headers.get("x-goog-stored-content-encoding", encoding) not in ("identity", encoding):
        size = None
    return info | {"start": start, "size": int(size) if size else None, "encoding": encoding}


class _StatusError(Exception):
    """An HTTP error. Unlike those of HTTP clients, it holds no signed URL and no access token."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(headers.get("X-Error-Message", ""))  # The Hub explains itself there.
        self.status = status
        self.headers = {key: headers.get(key, "") for key in ("retry-after", "ratelimit")}


def not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", public_name(url))


def retried(request: Callable[[], _Result], url: str) -> _Result:
    """The result of `request`, which looks the URL up or lists it."""
    failures = 0
    while True:
        try:
            with waiting():
                return request()
        except Exception as error:  # Every back end has exceptions of its own.
            failure, failures = error, failures + 1
        pause_or_raise(failure, failures, url, None)


def pause_or_raise(error: Exception, failures: int, url: str, position: int | None) -> None:
    """Wait before another attempt to look a URL up, or to read it from `position`.

    Call it outside the `except` block, or what it raises would have a secret in its context.
    """
    if isinstance(error, TFRecordError | ImportError):
        raise error
    shown, (status, headers) = printable(public_name(url)), response_of(error)
    reason = f"HTTP {status}" if status else type(error).__name__
    cause = None if _may_hold_a_secret(error, url) else error
    if status in (401, 403):
        reason += f": {printable(str(error))}" if cause and str(error) else ""
        raise PermissionError(f"{shown}: the server refused access ({reason}).") from cause
    if status in (404, 410) or (not status and _is_absence(error)):
        raise not_found(url) from cause

    problem = f"reading failed {failures} times at byte {position} ({reason})"
    if status in _BUSY_STATUSES:
        attempts = _BUSY_ATTEMPTS
        problem = f"the server is still busy ({reason}) after {failures} attempts"
    elif status:
        attempts = _OUTAGE_ATTEMPTS if status in _OUTAGE_STATUSES else 1
        problem = f"the server answered {reason}"
    elif cause and (position is None or isinstance(error, PermissionError)):
        raise error  # The back end's own message says most, and it has done its own retrying.
    elif position is None:
        attempts, problem = _OTHER_ATTEMPTS, f"cannot reach the server ({reason})"
    else:  # In an archive, the cause is more likely damage than the network.
        attempts = _OTHER_ATTEMPTS if "::" in url else _OUTAGE_ATTEMPTS
    if (asked := _asked_seconds(headers)) > _LONGEST_ASKED_SECONDS:
        attempts = 0
        problem = f"the server is busy ({reason}) and asks for a wait of {asked:,.0f} seconds"
    if failures >= attempts:
        raise ConnectionError(f"{shown}: {problem}.") from cause

    pause = min(_FIRST_PAUSE_SECONDS * 2 ** (failures - 1), _LONGEST_PAUSE_SECONDS)
    # Back ends keep their errors, whose frames would keep the caller's buffer locked.
    error.__traceback__ = None
    with waiting():
        # Workers that were refused together should not return together. The generator is our own,
        # since drawing from the global one would change the results of a seeded program.
        time.sleep(max(asked, pause) + pause * random.Random().random() / 4)


def _may_hold_a_secret(error: Exception, url: str) -> bool:
    """An HTTP client's errors quote the whole URL, or a signed one that it was redirected to."""
    is_from_client = isinstance(error, OSError | asyncio.TimeoutError) or any(
        type(cause).__module__.startswith("aiohttp") for cause in _causes(error)
    )
    return url != public_name(url) or (is_from_client and bool(re.search("https?://", url)))


def _is_absence(error: BaseException) -> bool:
    """Over HTTP, fsspec calls a file missing even when the cause is a failed connection."""
    return isinstance(error, FileNotFoundError) and not any(
        isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
        for cause in _causes(error)
    )


def response_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error, as far as its library tells them."""
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        return 403, {}
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):  # botocore
            details = response.get("ResponseMetadata", {})
            return details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
        holder = cause if response is None else response
        for attribute in "status", "status_code", "code":  # aiohttp, httpx and Azure, gcsfs
            status = getattr(holder, attribute, None)
            # aiohttp's parser gives its own errors, such as a cut body, the code 400.
            is_parsers = type(holder).__module__ == "aiohttp.http_exceptions"
            if isinstance(status, int) and 400 <= status < 600 and not is_parsers:
                return status, getattr(holder, "headers", None) or {}
    return None, {}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        # s3fs translates some errors without setting a cause, but inside their `except` block.
        is_translated = isinstance(getattr(error.__context__, "response", None), Mapping)
        error = error.__cause__ or (error.__context__ if is_translated else None)


def _asked_seconds(headers: Mapping[str, str]) -> float:
    """The wait in `Retry-After`, as a number or a date, or in a `RateLimit` that is used up.

    The latter reads `"api";r=0;t=55`: no request remains, and the limit is reset in 55 seconds.
    """
    waits = list(map(float, re.findall(r";\s*r=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))))
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        waits.append(float(value))
    elif (date := parsedate_tz(value)) and date[0] <= 9999:
        waits.append(mktime_tz(date) - time.time())
    return max(waits, default=0)
