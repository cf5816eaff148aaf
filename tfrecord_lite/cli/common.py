"""How commands and their flags are declared, and the flags that several of them take."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from ..errors import SchemaError, placed
from ..reading.options import CheckOptions
from ..records.compression import compression_names
from ..schema.schema import Schema
from ..tfds.description import is_description
from ..tfds.schemas import schema_from_tfds

# Adds some arguments to a parser, or to one of its groups.
Flags: TypeAlias = Callable[[Any], object]
# It may return an exit status.
Run: TypeAlias = Callable[[argparse.Namespace], int | None]


class Command(NamedTuple):
    description: str
    examples: list[str]
    flags: Flags
    run: Run


COMMANDS: dict[str, Command] = {}


def command(examples: list[str], *flags: Flags) -> Callable[[Run], Run]:
    """Register a function under the first word of its examples. Its docstring is the help."""

    def register(run: Run) -> Run:
        name = examples[0].split()[0]
        COMMANDS[name] = Command(inspect.getdoc(run) or "", examples, together(*flags), run)
        return run

    return register


def flag(usage: str, help: str, **options: Any) -> Flags:
    """An `add_argument` call. `usage` has the names, and then any placeholder: "-n --limit N"."""
    *names, last = usage.split()
    if last.startswith("-"):
        return lambda parser: parser.add_argument(*names, last, help=help, **options)
    return lambda parser: parser.add_argument(*names, metavar=last, help=help, **options)


def switch(usage: str, help: str) -> Flags:
    return flag(usage, help, action="store_true")


def together(*flags: Flags) -> Flags:
    return lambda parser: [add(parser) for add in flags]


def either(*flags: Flags) -> Flags:
    return lambda parser: together(*flags)(parser.add_mutually_exclusive_group())


def sources(options: argparse.Namespace) -> list[Any]:
    return [sys.stdin.buffer if source == "-" else source for source in options.sources]


def read_options(options: argparse.Namespace, *, shows_progress: bool = False) -> Any:
    """The reading flags that were given, as keyword arguments."""
    names = CheckOptions.__annotations__
    given = {name: value for name in names if (value := getattr(options, name, None)) is not None}
    return given | {"progress": True} if shows_progress and sys.stderr.isatty() else given


def load_schema(path: str) -> Schema:
    """Load a TFDS `features.json`, or the output of `Schema.to_json` or of `inspect --json`."""
    with open(os.path.expanduser(path), "rb") as file:
        text = file.read()
    document = None
    with suppress(ValueError, RecursionError):
        document = json.loads(text)
    if is_description(document):
        return schema_from_tfds(path)
    if isinstance(document, dict) and "schema" in document:
        text = json.dumps(document["schema"]).encode()
    try:
        return Schema.from_json(text)
    except SchemaError as error:
        raise placed(error, path=path) from None


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not re.fullmatch("[0-9]+", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return number


def size(text: str, least: int = 0) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]?)(?:i?b)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 100M or 2G")
    power = ["", "k", "m", "g", "t"].index(match[2])
    if (number := int(float(match[1]) * 1024**power)) < least:
        raise argparse.ArgumentTypeError(f"it must be at least {least}, not {number}")
    return number


def height_and_width(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch("([1-9][0-9]*)(?:[x,]([1-9][0-9]*))?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 224 or 480x640")
    return int(match[1]), int(match[2] or match[1])


def raw_shape(text: str) -> tuple[int, ...]:
    if re.fullmatch("[1-9][0-9]*([x,][1-9][0-9]*){2}", text.lower()):
        return tuple(map(int, re.findall("[0-9]+", text)))
    return height_and_width(text)


def _target(text: str) -> str:
    if text == "-":
        raise argparse.ArgumentTypeError("it cannot be standard output; name a file")
    return text


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"expected a JSON object such as {_ANONYMOUS}") from None


def target(help: str) -> Flags:
    overwrite = switch("--overwrite", "replace the target if it exists")
    return together(flag("target TARGET", help, type=_target), overwrite)


def compression(name: str, help: str, *, writable: bool, **options: Any) -> Flags:
    choices = ["auto", "none", *compression_names(writable=writable)]
    return flag(name, help, type=str.lower, choices=choices, **options)


_ANONYMOUS = r'"{\"anon\": true}"'
STORAGE_OPTIONS = flag(
    "--storage-options JSON", f"passed to fsspec for a URL, such as {_ANONYMOUS}", type=_json_object
)
_READING = together(
    flag("--split", 'a split of a TFDS folder, or a slice such as "[:90%%]"'),
    compression("--compression", "by default, found by content", writable=False),
    STORAGE_OPTIONS,
    flag("--max-record-bytes SIZE", "refuse longer records; 100M is 100 MiB", type=size),
    flag("--max-inflated-bytes SIZE", "the same in compressed files (1G)", type=size),
)
SOURCES = together(
    flag("sources SOURCE", "a file, folder, glob, name@N or URL; - for standard input", nargs="+"),
    lambda parser: _READING(parser.add_argument_group("reading")),
)
DAMAGE = together(
    flag("--on-error", "by default, stop at damage; skip warns of it", choices=["raise", "skip"]),
    flag("--no-checksums", "do not check checksums", dest="checksums", action="store_false"),
)
KEYS = flag("--keys A,B", "only these keys", type=lambda text: text.split(","), action="extend")
