"""The first records, as `head` prints them: Examples by key, and other messages by field number."""

from __future__ import annotations

import codecs
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ..conversion.formats.jsonl import dumps
from ..errors import plural, printable
from ..inference.schemas import find_keys, holds_examples
from ..inference.statistics import content_of
from ..reading.api import read, read_records
from ..reading.options import to_settings

_MAX_KEY_WIDTH = 40
_SHOWN_VALUES, _SHOWN_CHARACTERS, _SHOWN_BYTES = 8, 70, 16
# Of some other message. Deeper levels are shown as bytes, as `protoc --decode_raw` shows them.
_SHOWN_LINES, _SHOWN_DEPTH = 500, 10
# Protobuf's wire types.
_FIXED64, _DELIMITED, _GROUP, _FIXED32 = 1, 2, 3, 5
# A requested key that is not among this many records is reported as missing.
_KEY_SEARCH_RECORDS = 1000


def read_head(source: Any, keys: list[str] | None, limit: int, reading: Any) -> Iterator[Any]:
    """Dicts, or bytes if the records are not Examples. `reading` has the options of `read`."""
    settings = to_settings(reading)
    files: Any = settings.files(source)
    if keys:  # `read` alone would search a whole dataset for one that is mistyped.
        find_keys(files, settings.framing, keys, limit=max(limit, _KEY_SEARCH_RECORDS))
    elif not holds_examples(files, settings.framing):
        return read_records(files, limit=limit, **reading)
    return read(files, keys, limit=limit, **reading)


def print_records(records: Iterator[Any], as_json: bool) -> None:
    for number, record in enumerate(records):
        if as_json:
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
    if not len(fields := _nested_fields(payload)):
        print(f"  {_format_bytes(payload)}")
        return
    lines = _format_fields(fields)
    print(*islice(lines, _SHOWN_LINES), sep="\n")
    if next(lines, None):
        print("  ... and more. --json gives all of the record's bytes.")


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
        rest = f"... ({size})" if len(text) > _SHOWN_CHARACTERS else ""
        return repr(text[:_SHOWN_CHARACTERS]) + rest
    if content.format != "raw":
        return f"<{content}, {size}>"
    return repr(value) if len(value) <= _SHOWN_BYTES else f"{value[:_SHOWN_BYTES]!r}... ({size})"


def parse_fields(data: bytes) -> Any:
    """The fields, each with `field_number`, `wire_type` and `data`. Empty if they do not parse."""
    try:  # `Empty` has no fields, so it keeps every one as unknown.
        return UnknownFieldSet(Empty.FromString(data))
    except (DecodeError, RecursionError, ValueError):
        return ()


def _nested_fields(data: bytes) -> Any:
    """The fields of a bytes value, if it is more likely to be a message than to be text.

    Many short words parse as messages too, but few messages consist of printable characters.
    """
    is_text = data.decode(errors="surrogateescape").isprintable()
    return () if is_text else parse_fields(data)


def _format_fields(fields: Any, depth: int = 1) -> Iterator[str]:
    """The fields as indented lines, in the layout of `protoc --decode_raw`."""
    indent = "  " * depth
    for field in fields:
        number, wire_type, data = field.field_number, field.wire_type, field.data
        if wire_type not in (_DELIMITED, _GROUP):
            yield f"{indent}{number}: {_format_number(wire_type, data)}"
            continue
        inner = ()
        if depth <= _SHOWN_DEPTH:
            inner = data if wire_type == _GROUP else _nested_fields(data)
        if len(inner):
            yield f"{indent}{number} {{"
            yield from _format_fields(inner, depth + 1)
            yield f"{indent}}}"
        elif wire_type == _GROUP:
            yield f"{indent}{number} {{{' ... ' if len(data) else ''}}}"
        else:
            yield f"{indent}{number}: {_format_bytes(data)}"


def _format_number(wire_type: int, bits: int) -> str:
    """The wire does not say what type a number has, so a comment gives its most likely reading."""
    if wire_type == _FIXED32:
        return f"0x{bits:08x}  # {np.uint32(bits).view(np.float32)!s} as a float"
    if wire_type == _FIXED64:
        return f"0x{bits:016x}  # {np.uint64(bits).view(np.float64)!s} as a double"
    return f"{bits}  # {bits - (1 << 64)} as an int64" if bits >> 63 else str(bits)
