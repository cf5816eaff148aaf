"""The `tfrecord-lite` command. To add one, write a function with `@command` in `commands`."""

from __future__ import annotations

import argparse
import errno
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

from ..errors import TFRecordError, for_command, message_of, printable
from .commands import PROGRAM, parse

_BAD_DATA, _BAD_USAGE, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = argparse.Namespace()

    def print_error(message: str) -> None:
        print(f"{PROGRAM}: {printable(for_command(message, vars(options)))}", file=sys.stderr)

    def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        print_error("warning: " + (message if isinstance(message, str) else message_of(message)))

    try:
        with warnings.catch_warnings(), _exit_on_sigterm():
            warnings.showwarning = print_warning
            options = parse(sys.argv[1:] if arguments is None else list(arguments))
            status = options.run(options) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        # Windows reports a closed pipe as an invalid argument.
        may_be_pipe = error.errno in (errno.EPIPE, errno.EINVAL) and not error.filename
        if may_be_pipe and _is_output_closed():
            return 0
        if error.filename is not None and error.strerror:
            print_error(f"{os.fsdecode(error.filename)}: " + error.strerror)
        else:
            print_error(message_of(error))
    except (TFRecordError, ImportError, BrokenExecutor) as error:
        print_error(message_of(error))
    except ValueError as error:
        print_error(message_of(error))
        return _BAD_USAGE
    except Exception as error:  # Storage back ends and clusters have exceptions of their own.
        if sys.flags.dev_mode:
            raise
        print_error(f"{type(error).__name__}: {error}")
    return _BAD_DATA


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into `SystemExit`, so that unfinished files are removed, as after Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _is_output_closed() -> bool:
    """Whether the reader has gone, as `head` does. A broken upload gives the same error."""
    try:
        print(flush=True)
    except OSError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False
