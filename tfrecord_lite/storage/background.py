"""Threads that wait for requests, so that one request need not wait for the one before it.

A thread pool would not do: its results never come in a forked process, and Python waits for its
queue at exit. Starting a thread costs little beside a request.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Generic, TypeVar

from .parallel import map_on_executor

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The most requests that one call of `map_requests` has open, with any calls nested in it.
MAX_REQUESTS = 64
_CALLS_AHEAD = 3


class Cancelled(BaseException):
    """Ends a task whose result is no longer wanted. It is no `Exception`, so nothing retries it."""


class _Current(threading.local):
    """The task that this thread runs, if any."""

    task: Task[object] | None = None


_current = _Current()


class Task(Generic[_Result]):
    """A call on a thread of its own. It must be safe to repeat, which `result` does after a fork.

    Args:
        function: What to call.
        requests: How many requests it may have open at once.
    """

    def __init__(self, function: Callable[[], _Result], requests: int = 1) -> None:
        self._function, self.requests = function, requests
        self._parent, self._is_cancelled = _current.task, False
        self._outcome: list[_Result] | BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="tfrecord_lite", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        _current.task = self  # type: ignore[assignment]
        try:
            self._outcome = [self._function()]
        except Cancelled:
            pass
        except BaseException as error:
            self._outcome = error

    def result(self) -> _Result:
        """Wait for the call, and return or raise what it did. Ask only once."""
        self._thread.join()
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, BaseException):
            raise outcome
        # A forked process has none of its parent's threads, so the call may never have ended.
        return self._function() if outcome is None else outcome[0]

    def cancel(self) -> None:
        """Stop it at its next `raise_if_cancelled`. It never waits, so a finalizer may call it."""
        self._is_cancelled = True

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled or (self._parent is not None and self._parent.is_cancelled)


def raise_if_cancelled() -> None:
    if _current.task is not None and _current.task.is_cancelled:
        raise Cancelled


class _Tasks:
    """As much of an executor as `map_on_executor` needs."""

    def submit(self, function: Callable[[_Item], _Result], item: _Item) -> Task[_Result]:
        return Task(partial(function, item), MAX_REQUESTS // 2)


def map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result]:
    """`map`, with the next few calls running while a result is used. Each may `map_requests`."""
    return map_on_executor(_Tasks(), function, items, _CALLS_AHEAD)


def map_requests(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """`list(map(function, items))` with the calls made at once, and the same first error."""
    allowed = MAX_REQUESTS if _current.task is None else _current.task.requests
    if (threads := min(allowed, len(items))) <= 1:
        return list(map(function, items))
    results: dict[int, _Result] = {}
    failures: dict[int, Exception] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        while not failures and (number := next(numbers, None)) is not None:
            try:
                results[number] = function(items[number])
            except Exception as error:
                failures[number] = error

    tasks: list[Task[None]] = []
    try:
        tasks.extend(Task(work, allowed // threads) for _ in range(threads))
        for task in tasks:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
    if failures:
        raise failures[min(failures)]
    return [results[number] for number in range(len(items))]
