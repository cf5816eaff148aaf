"""What a command is, and the arguments that several of them take."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..errors import SchemaError, placed
from ..reading.options import CheckOptions
from ..records.compression import compression_names
from ..schema.schema import Schema
from ..tfds.description import is_description
from ..tfds.schemas import schema_from_tfds

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Command(NamedTuple):
    """The first line of `description` is its summary. `run` may return an exit status."""

    name: str
    description: str
    examples: list[str]
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]


def add_sources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a file, folder, glob, name@N or URL; - for standard input",
    )
    group = parser.add_argument_group("reading")
    group.add_argument("--split", help='a split of a TFDS folder, or a slice such as "[:90%%]"')
    group.add_argument(
        "--compression",
        type=str.lower,
        choices=["auto", "none", *compression_names()],
        help="by default, found by content",
    )
    add_storage_options(group)
    group.add_argument(
        "--max-record-bytes",
        type=size,
        metavar="SIZE",
        help="refuse longer records; 100M is 100 MiB",
    )
    group.add_argument(
        "--max-inflated-bytes", type=size, metavar="SIZE", help="the same in compressed files (1G)"
    )


def add_storage_options(parser: Any) -> None:
    parser.add_argument(
        "--storage-options",
        type=_json_object,
        metavar="JSON",
        help=r'passed to fsspec for a URL, such as "{\"anon\": true}"',
    )


def add_target(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("target", type=_target, metavar="TARGET", help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace the target if it exists")


def add_damage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on-error",
        choices=["raise", "skip"],
        help="stop at damage (the default), or skip it with a warning",
    )
    parser.add_argument(
        "--no-checksums",
        dest="checksums",
        action="store_const",
        const=False,
        help="do not check checksums",
    )


def add_keys(parser: Any) -> None:
    parser.add_argument(
        "--keys",
        type=lambda text: text.split(","),
        action="extend",
        metavar="A,B",
        help="only these keys",
    )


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


def size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]?)(?:i?b)?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 100M or 2G")
    return int(float(match[1]) * 1024 ** _UNITS[match[2]])


def height_and_width(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch("([1-9][0-9]*)(?:[x,]([1-9][0-9]*))?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 224 or 480x640")
    return int(match[1]), int(match[2] or match[1])


def _target(text: str) -> str:
    if text == "-":
        raise argparse.ArgumentTypeError("it cannot be standard output; name a file")
    return text


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(
            r'expected a JSON object such as "{\"anon\": true}"'
        ) from None
