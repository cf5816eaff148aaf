"""When a failed request is tried again, and the error that the user sees when it is not."""

from __future__ import annotations

import asyncio
import errno
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from ...errors import TFRecordError, printable
from ..files import public_name
from ..parallel import waiting

_Result = TypeVar("_Result")

# With pauses that double, these take about 100 seconds, 16 seconds, and two.
_BUSY_ATTEMPTS, _OUTAGE_ATTEMPTS, _OTHER_ATTEMPTS = 10, 7, 4
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _LONGEST_ASKED_SECONDS = 0.25, 30, 600
BUSY_STATUSES, _OUTAGE_STATUSES = (429, 503), (408, 500, 502, 504)


class StatusError(Exception):
    """An HTTP error. Unlike those of HTTP clients, it holds no signed URL and no access token."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(headers.get("X-Error-Message", ""))  # The Hub explains itself there.
        self.status = status
        self.headers = {key: headers.get(key, "") for key in ("retry-after", "ratelimit")}


def not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder", public_name(url))


def retried(request: Callable[[], _Result], url: str, position: int | None = None) -> _Result:
    """The result of `request`, which reads from `position`, or else looks the URL up."""
    failures = 0
    while True:
        try:
            with waiting():
                return request()
        except Exception as error:  # Every back end has exceptions of its own.
            failure, failures = error, failures + 1
        pause_or_raise(failure, failures, url, position)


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
    if status in BUSY_STATUSES:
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
