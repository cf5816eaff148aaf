"""Decoding payloads with the user's own protobuf class, which is given in place of a schema."""

from __future__ import annotations

from typing import Any

from ...schema.dtypes import object_array
from ..wire.spans import Bytes, Spans
from .decoder import Decoded, Decoder, PayloadDecoder
from .protobuf_fallback import UnparsableError


def is_message_class(schema: object) -> bool:
    if not isinstance(schema, type):  # The usual case, in which protobuf need not be imported.
        return False
    from google.protobuf.message import Message

    return issubclass(schema, Message)


class MessageDecoder(PayloadDecoder):
    """A record is a message of this class, and a batch is an object array of them."""

    def __init__(self, message_class: Any) -> None:
        from google.protobuf.message import DecodeError

        super().__init__()
        self.message_class = message_class
        # Protobuf's pure-Python backend also raises the last two.
        self._failures = DecodeError, UnicodeDecodeError, RecursionError

    def decode(self, buffer: Bytes, payloads: Spans) -> Decoded:
        (stored,) = super().decode(buffer, payloads).columns
        messages: list[Any] = []
        try:
            messages.extend(map(self.message_class.FromString, stored))
        except self._failures as error:
            problem = f"the payload does not parse as {self.message_class.DESCRIPTOR.full_name}."
            raise UnparsableError(problem, record=len(messages)) from error
        return Decoded(len(messages), [object_array(messages)])

    def decode_record(self, data: bytes, start: int, end: int) -> Any:
        try:
            return self.message_class.FromString(data[start:end])
        except self._failures:
            return None

    def for_large_records(self) -> None:
        """Protobuf copies each value itself."""

    def is_like(self, other: Decoder) -> bool:
        return isinstance(other, MessageDecoder) and other.message_class is self.message_class
