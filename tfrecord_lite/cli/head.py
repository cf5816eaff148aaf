"""`tfrecord-lite head`"""

from __future__ import annotations

import argparse
import codecs
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..conversion.formats.jsonl import dumps
from ..errors import SchemaError, did_you_mean, listing, plural, printable, quoted
from ..inference.schemas import holds_examples
from ..inference.values import content_of
from ..reading.api import read, read_records
from ..reading.options import to_settings
from . import common
from .other_messages import format_fields, nested_fields

DESCRIPTION = """Print the first records.

Long values are shortened, and images and tensors are described. Records that
are not Examples are shown by field number, as by protoc --decode_raw."""
EXAMPLES = ["head train.tfrecord -n 2", "head train.tfrecord --keys label,text --json"]
_MAX_KEY_WIDTH = 40
_SHOWN_VALUES, _SHOWN_CHARACTERS, _SHOWN_BYTES = 8, 70, 16
# Of a record that is some other message.
_SHOWN_LINES = 500
# A requested key that is not among this many records is reported as missing.
_KEY_SEARCH_RECORDS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    parser.add_argument(
        "-n", "--limit", type=common.at_least(0), default=5, metavar="N", help="how many (5)"
    )
    common.add_keys(parser)
    parser.add_argument(
        "--json",
        action="store_true",
        help='one object per line, with values in full; binary data is {"base64": ...}',
    )
    common.add_damage_options(parser)


def run(options: argparse.Namespace) -> None:
    for number, record in enumerate(_records(options)):
        if options.json:
            print(_to_json(record))
            continue
        if number:
            print()
        if isinstance(record, bytes):
            print(f"record {number} (not an Example, {plural(len(record), 'byte')})")
            _print_message(record)
        else:
            print(f"record {number}")
            _print_example(record)


COMMAND = common.Command("head", DESCRIPTION, EXAMPLES, add_arguments, run)


def _to_json(record: dict[str, Any] | bytes) -> str:
    line = dumps(dict(sorted(record.items())) if isinstance(record, dict) else record)
    if codecs.lookup(sys.stdout.encoding or "ascii").name == "utf-8":
        return line
    # JSON is UTF-8, and the only part of that which other encodings share is ASCII.
    return re.sub(r"[^\x00-\x7f]+", lambda letters: json.dumps(letters[0])[1:-1], line)


def _print_example(record: dict[str, Any]) -> None:
    names = {key: printable(key[:200]) for key in sorted(record)}
    width = min(_MAX_KEY_WIDTH, max(map(len, names.values()), default=0))
    for key, name in names.items():
        print(f"  {name:{width}}  {_type_of(record[key]):13}  {_format_values(record[key])}")


def _print_message(payload: bytes) -> None:
    if not len(fields := nested_fields(payload)):
        print(f"  {_format_bytes(payload)}")
        return
    lines = format_fields(fields, _format_bytes)
    print(*islice(lines, _SHOWN_LINES), sep="\n")
    if next(lines, None):
        print("  ... and more. --json gives all of the record's bytes.")


def _records(options: argparse.Namespace) -> Iterator[Any]:
    reading = common.read_options(options)
    settings = to_settings(reading)
    files: Any = settings.files(common.sources(options))
    if options.keys:
        searched = max(options.limit, _KEY_SEARCH_RECORDS)
        records = _select_keys(read(files, limit=searched, **reading), options.keys, options.limit)
        return islice(records, options.limit)
    reader: Any = read if holds_examples(files, settings.framing) else read_records
    return reader(files, limit=options.limit, **reading)


def _select_keys(records: Iterator[Any], keys: list[str], limit: int) -> Iterator[dict[str, Any]]:
    """The records with only these keys, once each key is known to occur.

    Passing the keys to `read` would search a whole dataset for one that is mistyped.
    """

    def select(record: dict[str, Any]) -> dict[str, Any]:
        return {key: record[key] for key in record if {key, key.removesuffix(":steps")} & {*keys}}

    buffered: list[dict[str, Any]] = []
    seen: set[str] = set()
    count = 0
    for record in records:
        count += 1
        seen.update(record)
        if len(buffered) < limit:
            buffered.append(select(record))
        if seen.issuperset(keys):
            break
    if count and (missing := [key for key in keys if key not in seen]):
        raise SchemaError(
            f"no feature {quoted(missing[0])} in the first {plural(count, 'record')}. Found "
            f"{listing(sorted(seen)) or 'none'}.{did_you_mean(missing[0], seen)}"
        )
    yield from buffered
    yield from map(select, records)


def _type_of(values: Any) -> str:
    if isinstance(values, np.ndarray):
        return values.dtype.name
    if not values or isinstance(values[0], bytes):
        return "bytes" if values else "empty"
    return f"{next((name for name in map(_type_of, values) if name != 'empty'), 'empty')} steps"


def _format_values(values: Any, max_values: int = _SHOWN_VALUES) -> str:
    """A stored list, or a list of steps, on one line. `repr` escapes control characters."""
    if isinstance(values, bytes):
        return _format_bytes(values)
    if not isinstance(values, list | np.ndarray):
        return str(values)
    is_nested = len(values) and not isinstance(values[0], np.generic)
    shown = [_format_values(value, 4) for value in values[: 3 if is_nested else max_values]]
    rest = f", ... {len(values):,} in all" if len(values) > len(shown) else ""
    return f"[{', '.join(shown)}{rest}]"


def _format_bytes(value: bytes) -> str:
    content, size = content_of(value), plural(len(value), "byte")
    if content.format == "text":
        text = value.decode()
        return (
            repr(text)
            if len(text) <= _SHOWN_CHARACTERS
            else f"{text[:_SHOWN_CHARACTERS]!r}... ({size})"
        )
    if content.format != "raw":
        return f"<{content}, {size}>"
    return repr(value) if len(value) <= _SHOWN_BYTES else f"{value[:_SHOWN_BYTES]!r}... ({size})"
