"""The pickled form of a dataset: a handle for worker processes, made of plain data.

It names none of our private classes, so a process that runs another release either reads it
rightly or refuses it by its version.
"""

from __future__ import annotations

from collections.abc import Container

from ..storage.files import State

_VERSION = 1


def pack_state(instance: object, own_attributes: Container[str], state: State) -> State:
    """The state with its version, and with any attributes that a subclass or a user has added."""
    added = {name: value for name, value in vars(instance).items() if name not in own_attributes}
    return {"version": _VERSION, "attributes": added, **state}


def unpack_state(instance: object, state: State) -> None:
    """Check the version, and restore the added attributes."""
    if state.get("version") != _VERSION:
        raise ValueError(
            f"this {type(instance).__name__} was pickled by another release of tfrecord_lite. "
            "Such a pickle holds no records: open the files again."
        )
    vars(instance).update(state["attributes"])
