"""The former names of `ordered_map`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from .parallel import REQUESTS, ordered_map

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result]:
    return ordered_map(function, items, 3, ahead=3)


def map_requests(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    return list(ordered_map(function, items, REQUESTS, ahead=len(items)))
