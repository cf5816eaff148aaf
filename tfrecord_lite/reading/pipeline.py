"""The decode step with planning, fetching, `on_error` and progress around it."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import TypeVar

from ..codec.decode.decoder import BlockDecoder
from ..progress import Progress
from ..records.block_size import BlockSizer
from ..records.blocks import Event
from ..records.decoding import decode_events, sizer_for
from ..storage.files import SourceFile
from .damage import Reporter
from .epochs import read_epochs
from .options import Settings

_Result = TypeVar("_Result")


def decode_files(
    files: Sequence[SourceFile],
    decoder: BlockDecoder[_Result],
    settings: Settings,
    batch_size: int = 1,
) -> Generator[_Result]:
    """Every record that the settings ask for, decoded block by block."""
    sizer = sizer_for(decoder, batch_size)
    with closing(read_epochs(files, settings, sizer)) as events:
        yield from decode_blocks(events, decoder, settings, sizer)


def decode_blocks(
    events: Iterable[Event],
    decoder: BlockDecoder[_Result],
    settings: Settings,
    sizer: BlockSizer | None = None,
) -> Generator[_Result]:
    """The decoded blocks. Skipped records go to `on_error`."""
    with (
        closing(
            decode_events(
                events,
                decoder,
                settings.framing,
                sizer,
                threads=settings.threads,
                starts_small=settings.epochs != 1,
            )
        ) as results,
        Reporter(settings.on_error) as report,
        Progress(settings.progress) as progress,
    ):
        for block, decoded in report.without_errors(results):
            if not settings.shuffle:  # Earlier files are finished, so their warnings are complete.
                report.flush(except_path=block.sources[block.files[0]].name)
            progress.add(len(block))
            yield decoded
