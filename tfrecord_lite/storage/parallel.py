"""`map` with a bounded number of calls running ahead, whose results still come in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Generator[_Result]:
    """With one thread, the calls are made on the caller's."""
    if threads == 1:
        yield from map(function, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, thread_name_prefix="tfrecord_lite")
    try:
        yield from map_on_executor(pool, function, items, threads + 1)
    finally:
        pool.shutdown(cancel_futures=True)


def map_on_executor(
    executor: Any, function: Callable[[_Item], _Result], items: Iterable[_Item], ahead: int
) -> Generator[_Result]:
    """At most `ahead` results are waiting or being made."""
    futures: deque[Any] = deque()
    failures: list[Exception] = []
    try:
        for item in _until_failure(items, failures.append):
            futures.append(executor.submit(function, item))
            if len(futures) >= ahead:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
        if failures:  # As with `map`, a failure of `items` comes after the results before it.
            raise failures.pop()
    finally:
        for future in futures:
            future.cancel()


def _until_failure(items: Iterable[_Item], keep: Callable[[Exception], None]) -> Iterator[_Item]:
    iterator = iter(items)
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        except Exception as failure:
            return keep(failure)
        yield item
