"""The fallback for records that are not in the canonical encoding (see `wire/fields.py`).

Protobuf parses each such record. It either rejects it or serializes it again, canonically, and
the vectorized decoder then starts over. Only this module decides that a payload does not parse,
which is a `CorruptRecordError` that names no key.

With `wants_lists` a payload must parse as a SequenceExample, and without it only as an Example.
With `reject_other_messages`, a protobuf message of another type is an error. Without it, such a
message reads as an empty Example, as in TensorFlow.

Protobuf has three backends, and we follow upb, the usual one. The C++ backend stops at a zero tag
or a stray end of a group with only a warning. It and the pure-Python one also accept a map entry
with an unknown field, which upb drops. So under those two, `read_fields` checks every payload.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import compress, repeat
from typing import Any, TypeVar

import numpy as np

from ...errors import CorruptRecordError, Hint, Message, SchemaError, TFRecordError
from ..wire.fields import (
    CONTEXT_TAG,
    FEATURE_LISTS_TAG,
    ITEM_TAG,
    KEY_TAG,
    VALUE_TAG,
    NonCanonicalError,
)
from ..wire.spans import Bytes, Offsets, Spans, pack

_Result = TypeVar("_Result")

OTHER_PAYLOAD_ADVICE = Message(
    "If the file holds another kind of message, ",
    Hint(
        "`read` takes its protobuf class as the schema, and read_records",
        "`tfrecord-lite head --json`",
    ),
    " gives the bytes of each record.",
)
# Each attempt to decode may find more records to rewrite. The last round rewrites them all.
_MAX_ROUNDS = 4
# The tags that start and end a group, with a field number that no message is likely to use.
_GROUP_START, _GROUP_END = b"\xfb\xff\xff\xff\x07", b"\xfc\xff\xff\xff\x07"


def decode_with_fallback(
    decode: Callable[[Bytes, Spans], _Result],
    buffer: Bytes,
    payloads: Spans,
    *,
    wants_lists: bool,
    reject_other_messages: bool,
) -> _Result:
    """Run `decode`, rewriting the records that it finds not canonical until there are none."""
    for attempt in range(_MAX_ROUNDS + 1):
        try:
            return decode(buffer, payloads)
        except NonCanonicalError as error:
            chosen = records_holding(payloads, error.positions) | (attempt == _MAX_ROUNDS - 1)
        view = buffer.data
        records: list[Any] = [view[start:end] for start, end in payloads.bounds()]
        for record in chosen.nonzero()[0].tolist():
            try:
                message = parse(bytes(records[record]), wants_lists, reject_other_messages)
            except TFRecordError as error:
                error.record = record
                raise
            records[record] = message.SerializeToString(deterministic=True)
        buffer, payloads = pack(records)
    raise AssertionError("protobuf wrote a record in a form that the scanner does not read")


def records_holding(payloads: Spans, positions: Offsets) -> Any:
    """A mask of the records that hold any of the positions."""
    starts = np.sort(payloads.starts)
    return np.isin(payloads.starts, starts[starts.searchsorted(positions, side="right") - 1])


def parse(payload: bytes, wants_lists: bool, reject_other_messages: bool) -> Any:
    """Parse the payload with protobuf, into a SequenceExample with no unknown fields."""
    proto, map_tags = load_protobuf(), [CONTEXT_TAG, FEATURE_LISTS_TAG]
    try:
        try:
            message = _with_text_keys(proto.parse(proto.classes.SequenceExample, payload))
        except proto.failures:
            if wants_lists:
                raise
            # To an Example, field 2 is an unknown field and may hold anything.
            context = proto.parse(proto.classes.Example, payload).features
            message = _with_text_keys(proto.classes.SequenceExample(context=context))
            map_tags = [CONTEXT_TAG]
            if reject_other_messages and not message.context.feature:
                raise
        maps = message.context, message.feature_lists
        is_empty = not (maps[0].feature or maps[1].feature_list)
        if is_empty or not proto.is_upb or any(map(len, map(proto.unknown_fields, maps))):
            _check_maps(payload, map_tags, wants_lists, reject_other_messages)
    except proto.failures as error:
        raise CorruptRecordError("the payload does not parse as an Example.") from error
    if _is_list_of_examples(message):
        raise SchemaError(
            "the payload is not an Example but holds Examples, as a ranking list "
            "(ExampleListWithContext) does. " + OTHER_PAYLOAD_ADVICE
        )
    message.DiscardUnknownFields()
    return message


def parse_as(message_class: Any, payloads: Iterable[bytes]) -> list[Any]:
    """Parse the payloads as messages of the user's class.

    Protobuf takes nearly any message for any other, and sets its fields aside as unknown. So a
    payload that gives no value, only unknown fields, is an error. Each one is checked, since a
    block can hold the records of many files.
    """
    proto, descriptor = load_protobuf(), message_class.DESCRIPTOR
    parse_one = message_class.FromString if proto.is_upb else partial(proto.parse, message_class)
    messages: list[Any] = []
    try:
        messages.extend(map(parse_one, payloads))
    except proto.failures as error:
        problem = f"the payload does not parse as {descriptor.full_name}."
        raise CorruptRecordError(problem, record=len(messages)) from error
    # An Example is all nested in field 1. If the class nests too, the unknown fields lie deeper.
    nests = getattr(descriptor.fields_by_number.get(1), "message_type", None) is not None
    looks_deeper = nests and descriptor.name not in ("Example", "SequenceExample")
    is_suspect = repeat(True) if looks_deeper else map(proto.unknown_fields, messages)
    for record in compress(range(len(messages)), is_suspect):
        if _has_no_value(messages[record]) and _discards_fields(messages[record]):
            raise SchemaError(
                f"the payload has no value of {descriptor.full_name}, only fields that it lacks. "
                "For Examples, give a schema or none. " + OTHER_PAYLOAD_ADVICE,
                record=record,
            )
    return messages


def is_message_class(schema: object) -> bool:
    if not isinstance(schema, type):  # The usual case, in which protobuf need not be imported.
        return False
    from google.protobuf.message import Message as ProtobufMessage

    return issubclass(schema, ProtobufMessage)


class _Protobuf:
    """What we use of protobuf. It is imported when first needed, for a faster start-up."""

    def __init__(self) -> None:
        from google.protobuf.empty_pb2 import Empty
        from google.protobuf.internal import api_implementation
        from google.protobuf.message import DecodeError
        from google.protobuf.unknown_fields import UnknownFieldSet

        from ... import proto

        self.classes, self.is_upb = proto, api_implementation.Type() == "upb"
        self.unknown_fields: Any = UnknownFieldSet
        self._empty, self._error = Empty, DecodeError
        # The pure-Python backend also raises the last two.
        self.failures = DecodeError, UnicodeError, RecursionError

    def parse(self, message_class: Any, payload: bytes) -> Any:
        if not self.is_upb:
            self.read_fields(payload)
        return message_class.FromString(payload)

    def read_fields(self, data: bytes) -> list[tuple[int, Any]]:
        """The tag and the body of each field of any message.

        They are parsed inside a group, where all backends refuse a zero tag or a stray end.
        """
        groups = self.unknown_fields(self._empty.FromString(_GROUP_START + data + _GROUP_END))
        if len(groups) != 1 or not all(field.field_number for field in groups[0].data):
            raise self._error("the bytes are not a sequence of fields")
        return [(field.field_number << 3 | field.wire_type, field.data) for field in groups[0].data]


load_protobuf = cache(_Protobuf)


def _check_maps(payload: bytes, tags: list[int], wants_lists: bool, rejects_others: bool) -> None:
    """Raise if the payload is another type of message, or if upb would silently drop a feature."""
    read_fields = load_protobuf().read_fields
    fields = read_fields(payload)
    items = [(tag, *item) for tag, body in fields if tag in tags for item in read_fields(body)]
    entries = [
        (map_tag, {tag for tag, _ in read_fields(entry)} <= {KEY_TAG, VALUE_TAG})
        for map_tag, item_tag, entry in items
        if item_tag == ITEM_TAG
    ]
    has_other_fields = items or (fields and not any(tag in tags for tag, _ in fields))
    if rejects_others and has_other_fields and not any(is_valid for _, is_valid in entries):
        raise SchemaError(
            "the payload has no features, only fields that no Example has. " + OTHER_PAYLOAD_ADVICE
        )
    if not all(is_valid for tag, is_valid in entries if wants_lists or tag == CONTEXT_TAG):
        raise CorruptRecordError(
            "a map entry of the payload holds a field beside its key and value."
        )


def _with_text_keys(message: Any) -> Any:
    """Early releases of protobuf 4 give a key that is not UTF-8 as bytes. Later ones refuse it."""
    for key in (*message.context.feature, *message.feature_lists.feature_list):
        if isinstance(key, bytes):
            key.decode()  # Raises the UnicodeDecodeError that `parse` expects.
    return message


def _is_list_of_examples(message: Any) -> bool:
    """Whether the payload has Examples where a SequenceExample has its two maps.

    That parses, one level too shallow: each key is then a whole map entry, and has no value.
    """
    keys = []
    for entries in message.context.feature, message.feature_lists.feature_list:
        for key in entries:
            if key[:1] not in ("", chr(KEY_TAG)) or entries[key].ByteSize():
                return False
            keys.append(key.encode())
    for key in keys:
        with suppress(*load_protobuf().failures):
            if [tag for tag, _ in load_protobuf().read_fields(key)] == [KEY_TAG, VALUE_TAG]:
                return True
    return False


def _has_no_value(message: Any) -> bool:
    """Whether it holds nothing but messages, which hold nothing but messages."""
    for field, value in message.ListFields():
        if field.message_type is None or hasattr(value, "keys"):
            return False
        if not all(map(_has_no_value, [value] if hasattr(value, "ListFields") else value)):
            return False
    return True


def _discards_fields(message: Any) -> bool:
    whole = message.SerializePartialToString()
    message.DiscardUnknownFields()
    return len(message.SerializePartialToString()) < len(whole)
