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
from ..parallel import waiting

_Result = TypeVar("_Result")

# A broken connection is given up within a second. A busy server gets about a minute and a half.
_ATTEMPTS, _FIRST_PAUSE_SECONDS = 4, 0.1
_BUSY_ATTEMPTS, _FIRST_BUSY_PAUSE_SECONDS = 10, 0.25
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_RETRY_AFTER_SECONDS = 600
BUSY_STATUSES = (429, 503)


def without_query(url: str) -> str:
    """The URL as messages show it. The query of a signed HTTP URL is a secret."""
    return re.sub(r"(https?://[^?]*)\?.*", r"\1", url, flags=re.DOTALL)


def retried(request: Callable[[], _Result], url: str, position: int | None = None) -> _Result:
    """The result of `request`, which reads from `position`, or else looks the URL up."""
    failures = 0
    while True:
        try:
            with waiting():
                return request()
        except (TFRecordError, ImportError):
            raise
        except Exception as error:  # Every back end has exceptions of its own.
            failure = error
        # Outside the `except` block, so that a new error does not get this one as its context.
        failures += 1
        with waiting():
            time.sleep(_pause_or_raise(failure, failures, url, position))
        # Back ends keep their errors, whose frames would keep the caller's buffer locked.
        failure.__traceback__ = None


def _pause_or_raise(error: Exception, failures: int, url: str, position: int | None) -> float:
    """The seconds to wait before the next attempt."""
    name, (status, headers) = without_query(url), response_of(error)
    shown, reason = printable(name), f"HTTP {status}" if status else type(error).__name__
    is_secret = _may_quote_a_query(error, url)
    cause = None if is_secret else error
    if status in BUSY_STATUSES:
        asked = _retry_after(headers)
        if asked > _LONGEST_RETRY_AFTER_SECONDS:
            problem = f"the server is busy ({reason}) and asks for a wait of {asked:,.0f} seconds"
        elif failures >= _BUSY_ATTEMPTS:
            problem = f"the server is still busy ({reason}) after {failures} attempts"
        else:
            pause = min(_FIRST_BUSY_PAUSE_SECONDS * 2 ** (failures - 1), _LONGEST_PAUSE_SECONDS)
            # Workers that were refused together should not return together. The generator is our
            # own, since drawing from the global one would change the results of a seeded program.
            return max(asked, pause) + pause * random.Random().random() / 4
    elif status in (401, 403):
        reason += "" if is_secret else f": {printable(str(error))}"
        raise PermissionError(f"{shown}: the server refused access ({reason}).") from cause
    elif status in (404, 410) or (not status and _is_absence(error)):
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", name) from cause
    elif not is_secret and (position is None or isinstance(error, PermissionError)):
        raise error  # The back end's own message says most, and it has done its own retrying.
    elif failures < _ATTEMPTS and not (status and status < 500 and position is None):
        return _FIRST_PAUSE_SECONDS * 2.0 ** (failures - 1)
    elif position is not None:
        problem = f"reading failed {failures} times at byte {position} ({reason})"
    else:
        problem = (
            f"the server answered {reason}" if status else f"cannot reach the server ({reason})"
        )
    raise ConnectionError(f"{shown}: {problem}.") from cause


def _may_quote_a_query(error: Exception, url: str) -> bool:
    """An HTTP client's errors quote the whole URL, or a signed one that it was redirected to."""
    is_from_client = isinstance(error, OSError | asyncio.TimeoutError) or any(
        type(cause).__module__.startswith("aiohttp") for cause in _causes(error)
    )
    return url != without_query(url) or (is_from_client and bool(re.search("https?://", url)))


def _is_absence(error: BaseException) -> bool:
    """Over HTTP, fsspec calls a file missing even when the cause is a failed connection."""
    return isinstance(error, FileNotFoundError) and not any(
        isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
        for cause in _causes(error)
    )


def response_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error, as far as its library tells them."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):  # botocore
            details = response.get("ResponseMetadata", {})
            return details.get("HTTPStatusCode"), details.get("HTTPHeaders", {})
        holder = cause if response is None else response
        for attribute in "status", "status_code", "code":  # aiohttp, requests and httpx, gcsfs
            status = getattr(holder, attribute, None)
            if isinstance(status, int) and 400 <= status < 600:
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


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a Retry-After header asks for. It holds either a number or a date."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date and date[0] <= 9999 else 0
