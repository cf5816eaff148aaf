"""`ordered_map`, by which the package runs things at once. Only torch's workers do without it.

It has threads of its own because a `ThreadPoolExecutor` gives no results in a forked process, and
because Python waits for one at exit, however long a server takes to answer.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# The `threads` to ask for when each call is a request to a server.
REQUESTS = 64
# Maps that run inside the calls of another map share this many threads.
_NESTED_THREADS = 96


def ordered_map(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    threads: int,
    *,
    ahead: int | Callable[[], int] | None = None,
    executor: Any = None,
) -> Generator[_Result]:
    """`map`, with the same results and the same first error, but with calls running ahead.

    Closing the generator cancels the calls that have not begun. On its own threads it also waits
    for those that are computing, but not for those that are `waiting` for a server.

    Args:
        function: What to call. A process that is forked meanwhile repeats the unfinished calls.
        items: Its arguments, which are taken on the caller's thread.
        threads: The most calls at once. With 1, they are made on the caller's thread.
        ahead: The most results that are waiting or being made, or a function that gives that
            number as it changes. The default is `threads + 1`.
        executor: A `concurrent.futures.Executor` to make the calls on, in place of threads.
    """
    if executor is None:
        threads = min(threads, len(items)) if isinstance(items, Sized) else threads
        threads = min(threads, _thread.pool.share) if _thread.pool else threads
        if threads <= 1:
            yield from map(function, items)
            return
    pool = _Pool(threads) if executor is None else executor
    limit = ahead if callable(ahead) else lambda: ahead or threads + 1
    calls: deque[Any] = deque()
    remaining = iter(items)
    try:
        while True:
            try:
                calls.append(pool.submit(function, next(remaining)))
            except StopIteration:
                break
            except Exception:  # As with `map`, a failure of `items` comes after earlier results.
                while calls:
                    yield calls.popleft().result()
                raise
            while calls and len(calls) >= limit():
                yield calls.popleft().result()
        while calls:
            yield calls.popleft().result()
    finally:
        if executor is None:
            pool.close()
        else:
            for call in calls:
                call.cancel()


class _Cancelled(BaseException):
    """Ends a call whose result is no longer wanted. It is no `Exception`, so nothing retries it."""


class _Thread(threading.local):
    """In a pool's thread: the pool, and a lock that the thread holds while it computes."""

    pool: _Pool | None = None
    computing: threading.Lock | None = None


_thread = _Thread()


@contextmanager
def waiting() -> Iterator[None]:
    """Around a wait that may be long. A call whose map has been closed ends here."""
    computing, _thread.computing = _thread.computing, None
    try:
        if computing:
            computing.release()
        _raise_if_cancelled()
        yield
    finally:
        if computing:
            computing.acquire()
        _thread.computing = computing
    _raise_if_cancelled()


def _raise_if_cancelled() -> None:
    pool = _thread.pool
    while pool:
        if pool.is_closed:
            raise _Cancelled
        pool = pool.parent


class _Call:
    def __init__(self, function: Callable[[Any], Any], item: Any) -> None:
        self._work: Callable[[], Any] | None = lambda: function(item)
        self._value, self._error = None, list[BaseException]()
        self._process, self._unfinished = os.getpid(), threading.Lock()
        self._unfinished.acquire()

    def run(self) -> None:
        assert self._work
        try:
            _raise_if_cancelled()
            self._value = self._work()
        except BaseException as error:
            self._error.append(error)
        self._work = None
        self._unfinished.release()

    def result(self) -> Any:
        if work := self._work:
            if self._process != os.getpid():  # A forked process has none of its parent's threads.
                return work()
            with waiting():
                self._unfinished.acquire()
        if self._error:
            raise self._error.pop()
        return self._value


class _Pool:
    """Daemon threads, which are started as calls arrive."""

    def __init__(self, threads: int) -> None:
        self.parent, self.is_closed, self._threads = _thread.pool, False, threads
        self.share: int = (self.parent.share if self.parent else _NESTED_THREADS) // threads
        self._reset()

    def _reset(self) -> None:
        self._process, self._queue = os.getpid(), SimpleQueue[_Call | None]()
        self._locks: list[threading.Lock] = []

    def submit(self, function: Callable[[Any], Any], item: Any) -> _Call:
        if self._process != os.getpid():
            self._reset()
        self._queue.put(call := _Call(function, item))
        if len(self._locks) < self._threads:
            self._locks.append(lock := threading.Lock())
            threading.Thread(None, self._serve, "tfrecord_lite", [lock], daemon=True).start()
        return call

    def _serve(self, computing: threading.Lock) -> None:
        _thread.pool, _thread.computing = self, computing
        while call := self._queue.get():
            with computing:
                call.run()
            del call  # Or an idle thread would keep its last result in memory.

    def close(self) -> None:
        self.is_closed = True
        if self._process != os.getpid():
            return
        for _ in self._locks:
            self._queue.put(None)
        # The garbage collector may close a map on one of its own threads, or after they are gone.
        if _thread.pool is not self and not sys.is_finalizing():
            for computing in self._locks:
                with computing:
                    pass
