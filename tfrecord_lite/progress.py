"""A line on standard error that counts records."""

from __future__ import annotations

import sys
import time

# How long a pass that the user did not ask for may take before it shows itself.
SILENT_SECONDS = 2.0


class Progress:
    """Redraws itself on a terminal. In a log it writes a line now and then.

    Work that has no record to add after `after_seconds` shows nothing. `advice` is for a pass that
    the user did not ask for, and says how to avoid it.
    """

    def __init__(
        self, is_shown: bool, verb: str = "read", after_seconds: float = 0, advice: str = ""
    ) -> None:
        self._is_wanted = is_shown and sys.stderr is not None
        self._verb, self._after_seconds, self._advice = verb, after_seconds, advice
        self._is_shown = self._is_wanted and not (after_seconds or advice)
        self._redraws = self._is_wanted and sys.stderr.isatty()
        self._records = 0
        self._started = self._drawn = time.monotonic()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self._draw("\n")

    def add(self, records: int) -> None:
        self._records += records
        if not self._is_wanted or (now := time.monotonic()) - self._started < self._after_seconds:
            return
        if self._advice and not self._is_shown:
            print(self._advice, file=sys.stderr, flush=True)
        self._is_shown = True
        if now - self._drawn > (0.1 if self._redraws else 10):
            self._draw("" if self._redraws else "\n")

    def _draw(self, end: str) -> None:
        self._drawn = time.monotonic()
        seconds = self._drawn - self._started
        rate = self._records / max(seconds, 1e-6)
        line = f"{self._verb} {self._records:,} records in {seconds:.1f} s ({rate:,.0f}/s)"
        print(f"\r{line}    " if self._redraws else line, end=end, file=sys.stderr, flush=True)
