"""Limits on numbers from outside: the integers that users pass, and the sizes that data claims.

Code that allocates by such a size checks it against one of these first, so that a small or corrupt
file cannot cause a huge allocation.
"""

from __future__ import annotations

import operator
from typing import Any

from .errors import Hint, Message, SchemaError

# The size of the largest message that protobuf supports.
MAX_RECORD_BYTES = 2**31 - 1
# The default of `max_inflated_bytes`, the limit on one record of a compressed file.
MAX_INFLATED_BYTES = 2**30
# The most dimensions of a tensor, or levels of nesting in a value to write. It is the limit of
# NumPy 1.
MAX_DIMENSIONS = 32
# Padding, defaults and declared shapes make values that the file does not hold. A result may
# always take EXPANSION_ALLOWANCE bytes, and beyond that MAX_EXPANSION times the size of its data.
EXPANSION_ALLOWANCE = 1 << 29
MAX_EXPANSION = 100


def check_expansion(
    wanted: int,
    present: int,
    what: str,
    advice: str,
    *,
    key: str | None = None,
    record: int | None = None,
) -> None:
    """Raise `SchemaError` if making `wanted` bytes from `present` bytes is past both limits."""
    if wanted > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * present):
        raise SchemaError(
            f"{what} would take {wanted:,} bytes for {present:,} bytes of data, past the expansion "
            f"limit of {EXPANSION_ALLOWANCE >> 20} MiB or {MAX_EXPANSION} times the data. "
            + advice,
            key=key,
            record=record,
        )


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        option = Hint(name, "--" + name.replace("_", "-"))
        raise ValueError(Message(option, f" must be at least {least}, not {number}"))
    return number


def optional_number(name: str, value: Any, least: int | None = 0) -> int | None:
    return None if value is None else whole_number(name, value, least)
