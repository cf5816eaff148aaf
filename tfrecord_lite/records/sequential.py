"""The former name of `stream`, until its callers have moved."""

from __future__ import annotations

from collections.abc import Generator, Sequence

from ..storage.files import File
from .block_size import BlockSizer
from .blocks import Event
from .frame_reader import Framing
from .stream import stream


class SequentialReader:
    def __init__(self, files: Sequence[File], framing: Framing) -> None:
        self.files, self.framing = files, framing

    def in_order(self, sizer: BlockSizer) -> Generator[Event]:
        return stream(self.files, self.framing, sizer)
