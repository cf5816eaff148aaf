"""The errors that users see, and the helpers that write their messages.

A message that names an option does so through a `Hint`, so that Python callers read
`on_error='skip'` where users of the command line read `--on-error skip`.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple, TypeVar

_Error = TypeVar("_Error", bound="TFRecordError")
_Result = TypeVar("_Result")


class TFRecordError(ValueError):
    """The base class of the errors about data. It is a `ValueError`, and can be pickled.

    Each argument but `message` is also an attribute, which is None where it does not apply.

    Args:
        message: What is wrong. `str(error)` puts the file and the record before it.
        path: The name of the file.
        record: The number of the record in its file, from 0.
        offset: The position of the record's frame in the file, after any decompression.
        key: The key of the feature.

    Example:
        >>> try:
        ...     tfr.load("train.tfrecord", {"name": tfr.FixedLenFeature([], "int64")})
        ... except tfr.TFRecordError as error:
        ...     print(error.path, error.record, error.key)
        train.tfrecord 0 name
    """

    def __init__(
        self,
        message: str = "",
        *,
        path: str | None = None,
        record: int | None = None,
        offset: int | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(message)
        self.path = path
        self.record = None if record is None else int(record)
        self.offset = None if offset is None else int(offset)
        self.key = key

    def __str__(self) -> str:
        return str(message_of(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def _place(self) -> list[str]:
        path = [] if self.path is None else [printable(self.path)]
        return path + ([] if self.record is None else [f"record {self.record}"])


class CorruptRecordError(TFRecordError):
    """A file is damaged: it has a wrong checksum, is cut short, or holds what does not parse.

    These are the errors that `on_error` can skip. The arguments are those of `TFRecordError`.

    Attributes:
        kind: "header" or "payload" for a wrong checksum, "cut" for a truncated file, "compression"
            for a damaged compressed stream, "limit" for a record that is too long, "format" for
            some other type of file, "content" for a payload that does not decode, or "changed" for
            a file that was replaced while in use.
        size: The number of bytes skipped from `offset`, where reading continued. It may be None.

    Example:
        >>> import io, pathlib
        >>> truncated = io.BytesIO(pathlib.Path("train.tfrecord").read_bytes()[:-1])
        >>> errors = []
        >>> tfr.count_records(truncated, on_error=errors.append)
        99
        >>> errors[0].kind, errors[0].record
        ('cut', 99)
    """

    kind = "content"
    size: int | None = None

    def _place(self) -> list[str]:
        return super()._place() + ([] if self.offset is None else [f"byte {self.offset}"])


class SchemaError(TFRecordError):
    """A schema is invalid or does not fit a record, or a value cannot be written.

    `on_error` never skips it. The arguments are those of `TFRecordError`.

    Example:
        >>> try:
        ...     tfr.load("train.tfrecord", {"tokens": tfr.FixedLenFeature([1], "int64")})
        ... except tfr.SchemaError as error:
        ...     print(error.record, error.key)
        1 tokens
    """


class Hint(NamedTuple):
    """A part of a message that is worded differently in Python and on the command line.

    Attributes:
        python: The text for Python callers.
        command_line: The text for users of the command line.
        option: The option that it advises, if any. A command that lacks it leaves the hint out.
    """

    python: str
    command_line: str
    option: str | None = None


class Message(str):
    """The text of any error or warning, which remembers which of its parts are hints.

    As a string it is the text for Python callers. Extend it with `+`: an f-string drops the hints.
    """

    parts: tuple[str | Hint, ...]

    def __new__(cls, *parts: str | Hint) -> Message:
        texts = (part.python if isinstance(part, Hint) else part for part in parts)
        message = super().__new__(cls, "".join(texts))
        message.parts = parts
        return message

    def __add__(self, other: str) -> Message:
        return Message(self, other)

    def __radd__(self, other: str) -> Message:
        return Message(other, self)


def option_hint(option: str, value: str | bool | None = None, text: str = "{}") -> Hint:
    """A hint that names an option, and any value for it, at the `{}` in `text`."""
    keyword, flag = option, "--" + option.replace("_", "-")
    if value is not None:
        keyword += f"={value!r}"
        flag += "" if value is True else f" {value}"
    return Hint(text.format(keyword), text.format(flag), option)


# It follows advice to name some keys. In Python, they are named in place of a schema.
WITH_KEYS = Hint("", " with --keys", "keys")
# It follows advice that names a feature. A command takes its schema from a file.
WITH_SCHEMA = Message(Hint("", " --schema takes a file of tfr.Schema({...}).to_json().", "schema"))


def for_command(text: str | Hint, options: Container[str]) -> str:
    """The text as worded for a command that has these options."""
    if isinstance(text, Hint):
        return text.command_line if text.option is None or text.option in options else ""
    if isinstance(text, Message):
        return "".join(for_command(part, options) for part in text.parts)
    return text


def message_of(error: BaseException) -> str:
    """The same text as `str(error)`, but with its hints."""
    has_hints = len(error.args) == 1 and isinstance(error.args[0], Message)
    if not isinstance(error, TFRecordError):
        return error.args[0] if has_hints else str(error)
    place = ", ".join(error._place())
    message: str = error.args[0] if has_hints else str(error.args[0])
    return f"{place}: " + message if place else message


def placed(
    error: _Error, *, path: str | None = None, record: int | None = None, offset: int | None = None
) -> _Error:
    """A copy of the error with this location, for a caller that knows where it happened."""
    moved = type(error)(error.args[0], path=path, record=record, offset=offset, key=error.key)
    moved.__cause__ = error.__cause__
    return moved


@contextmanager
def renumbering(to_record: Callable[[int], int]) -> Iterator[None]:
    """Change an error's `record`, for a caller that passed on only some of its records."""
    try:
        yield
    except TFRecordError as error:
        if error.record is not None:
            error.record = int(to_record(error.record))
        raise


@contextmanager
def naming(key: str) -> Iterator[None]:
    """Put the key before an error's message, unless the error already has a key.

    Entering it takes a microsecond, so code that runs for every value enters it in an `except`.
    """
    try:
        yield
    except TFRecordError as error:
        if error.key is None:
            error.key, error.args = key, (f"{quoted(key)} " + error.args[0],)
        raise


def numbering(results: Iterable[_Result]) -> Iterator[_Result]:
    """Yield the results. If making one fails, the error's `record` is the number of that one."""
    number = 0
    try:
        for result in results:
            yield result
            number += 1
    except TFRecordError as error:
        error.record = number
        raise


def error_about(key: str, problem: str, record: int | None = None) -> SchemaError:
    """The error for a key's values. The `problem` is the rest of a sentence: "has 3 values."."""
    return SchemaError(f"{quoted(key)} " + problem, record=record, key=key)


def no_such_key(problem: str, key: str, known: Collection[str]) -> SchemaError:
    """`the schema has no key 'lable'. It has 'id' and 'label'. Did you mean 'label'?`"""
    choices = f"It has {listing(known) or 'none'}.{did_you_mean(key, known)}"
    return SchemaError(f"{problem} {quoted(key)}. {choices}", key=key)


def warn(message: str) -> None:
    """Issue a warning that points to the first calling line outside this package."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def printable(text: str) -> str:
    """The text with control characters escaped, so that a terminal only displays it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(name: str, max_length: int = 120) -> str:
    """A key or other name from the data, in quotes and of bounded length."""
    return repr(name if len(name) <= max_length else name[:max_length] + "...")


def listing(names: Iterable[str], max_names: int = 12) -> str:
    """Names in a sentence: `'a', 'b' and 'c'`."""
    names = list(names)
    shown = [quoted(name) for name in names[:max_names]]
    if len(names) > max_names:
        shown.append(f"{len(names) - max_names} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def plural(count: int, noun: str) -> str:
    """`1 record`, `2,000 records`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """` Did you mean 'label'?`, or nothing if no known name is close."""
    from difflib import get_close_matches

    close = get_close_matches(name, [other for other in known if other != name], n=1)
    return f" Did you mean {quoted(close[0])}?" if close else ""


def import_extra(module: str, extra: str, purpose: str, pip_name: str = "") -> ModuleType:
    """Import an optional dependency, or say how to install it, by `pip_name` if that differs."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}, which could not be imported ({error}). Run "
            f"`pip install {pip_name or package}`, or `pip install '.[{extra}]'` in a clone of "
            "tfrecord_lite.",
            name=package,
        ) from error
