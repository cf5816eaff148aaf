"""Payloads that are not Examples: what they appear to be, and their fields by number.

Protobuf does the parsing. Its `Empty` message has no fields, so it keeps every field as unknown.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ..proto import Example

# Protobuf's wire types.
_VARINT, _FIXED64, _DELIMITED, _GROUP, _FIXED32 = 0, 1, 2, 3, 5
# Deeper messages are shown as bytes, as `protoc --decode_raw` shows them.
_MAX_DEPTH = 10


# The messages that people often keep in TFRecord files, and where their classes are.
_EVENT = {
    "description": "TensorBoard events",
    "module": "tensorboard.compat.proto.event_pb2",
    "class_name": "Event",
}
_RANKING_LIST = {
    "description": "ranking lists",
    "module": "tensorflow_serving.apis.input_pb2",
    "class_name": "ExampleListWithContext",
}


def parse_fields(data: bytes) -> Any:
    """The fields, each with `field_number`, `wire_type` and `data`. Empty if they do not parse."""
    try:
        return UnknownFieldSet(Empty.FromString(data))
    except (DecodeError, RecursionError, ValueError):
        return ()


def recognize(payload: bytes) -> dict[str, str] | None:
    """The type of the first record of a file, if it is a well-known one."""
    fields = [(each.field_number, each.data) for each in parse_fields(payload)]
    values = [(number, data) for number, data in fields if isinstance(data, bytes)]
    # Writers begin each event file with this `file_version`.
    if any(number == 3 and data.startswith(b"brain.Event:") for number, data in values):
        return _EVENT
    # The examples are field 1, and the context is field 2.
    if len(values) < len(fields) or any(number > 2 for number, _ in values):
        return None
    try:
        maps = [Example.FromString(data).features.feature for _, data in values]
    except (DecodeError, RecursionError, ValueError):
        return None
    has_kinds = any(feature.WhichOneof("kind") for each in maps for feature in each.values())
    return _RANKING_LIST if has_kinds else None


def nested_fields(data: bytes) -> Any:
    """The fields of a bytes value, if it is more likely to be a message than to be text.

    Many short words parse as messages too, but few messages consist of printable characters.
    """
    is_text = data.decode(errors="surrogateescape").isprintable()
    return () if is_text else parse_fields(data)


def format_fields(
    fields: Any, format_bytes: Callable[[bytes], str], depth: int = 1
) -> Iterator[str]:
    """The fields as indented lines, in the layout of `protoc --decode_raw`."""
    indent = "  " * depth
    for field in fields:
        number, wire_type, data = field.field_number, field.wire_type, field.data
        if wire_type not in (_DELIMITED, _GROUP):
            yield f"{indent}{number}: {_format_number(wire_type, data)}"
            continue
        inner = ()
        if depth <= _MAX_DEPTH:
            inner = data if wire_type == _GROUP else nested_fields(data)
        if len(inner):
            yield f"{indent}{number} {{"
            yield from format_fields(inner, format_bytes, depth + 1)
            yield f"{indent}}}"
        elif wire_type == _GROUP:
            yield f"{indent}{number} {{{' ... ' if len(data) else ''}}}"
        else:
            yield f"{indent}{number}: {format_bytes(data)}"


def _format_number(wire_type: int, bits: int) -> str:
    """The wire does not say what type a number has, so a comment gives its most likely reading."""
    if wire_type == _FIXED32:
        return f"0x{bits:08x}  # {np.uint32(bits).view(np.float32)!s} as a float"
    if wire_type == _FIXED64:
        return f"0x{bits:016x}  # {np.uint64(bits).view(np.float64)!s} as a double"
    return f"{bits}  # {bits - (1 << 64)} as an int64" if bits >> 63 else str(bits)
