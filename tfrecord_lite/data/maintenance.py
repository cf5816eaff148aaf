"""Judging, repairing and indexing files by their frames, whatever the payloads are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ..codec.frames import FRAMING_BYTES, HEADER_BYTES
from ..errors import CorruptRecordError
from ..files.frame_reader import Frames, read_frames
from ..files.handles import SourceFile
from ..files.index import INDEX_SUFFIX, format_lines
from ..files.pace import Pace
from ..files.sources import Location, Source
from ..files.targets import Target
from .options import ScanOptions, Settings, to_settings
from .progress import Progress
from .writer import Writer

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Report:
    """`records` is the number of sound ones, and `damage` has an error for each damaged place.

    `files` gives the sound records of each file by name.
    """

    records: int = 0
    damage: list[CorruptRecordError] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


def verify(source: Source, **options: Unpack[ScanOptions]) -> Report:
    """Check every checksum of every file, going on past damage."""
    settings = to_settings(options, ScanOptions)
    return _judge(settings.files(source), settings, lambda frames: None)


def repair(
    source: Source, target: Location, *, overwrite: bool = False, **options: Unpack[ScanOptions]
) -> Report:
    """Copy every sound record to the target, compressed as its suffix says. The source is not touched."""
    settings = to_settings(options, ScanOptions)
    files = settings.files(source)
    if not hasattr(target, "write"):
        require_free(Target(target, settings.storage_options), files, overwrite)
    writer = Writer(target, storage_options=settings.storage_options)

    def keep(frames: Frames) -> None:
        starts = frames.payloads.starts - HEADER_BYTES
        bounds = np.append(starts, starts[-1] + frames.payloads.lengths[-1] + FRAMING_BYTES)
        writer._write_frames([(frames.buffer, bounds)])

    with writer._all_or_nothing():
        return _judge(files, settings, keep)


def require_free(target: Target, sources: Sequence[SourceFile], overwrite: bool) -> None:
    if path := target.covers(file.name for file in sources):
        raise ValueError(f"the target would replace its own source, {path!r}: choose another")
    if not overwrite:
        target.require_new()


def _judge(
    files: Sequence[SourceFile], settings: Settings, keep: Callable[[Frames], None]
) -> Report:
    report, framing, pace = (
        Report(),
        replace(settings.framing, recovers=True),
        Pace(block_bytes=1 << 20),
    )
    with Progress(settings.progress, "checked") as progress:
        for file in files:
            report.files.setdefault(file.name, 0)
            for item in read_frames(file, framing, pace):
                if isinstance(item, Frames):
                    report.records += len(item.offsets)
                    report.files[file.name] += len(item.offsets)
                    progress.add(len(item.offsets))
                    keep(item)
                else:
                    report.damage.append(item)
    return report


def build_index(source: Source, **options: Unpack[ScanOptions]) -> list[str]:
    """Write a `.idx` beside each file, with one `offset size` line per frame. Gives their paths.

    The offsets of a compressed file are those after inflating.
    """
    settings = to_settings(options, ScanOptions)
    files, paths = settings.files(source), []
    framing = replace(settings.framing, consults_index=False)
    with Progress(settings.progress, "indexed") as progress:
        for file in files:
            if file.identity() is None:
                raise ValueError(f"an index goes beside a file, and {file.name} has no folder")
            paths.append(file.name + INDEX_SUFFIX)
            with (
                Target(paths[-1], settings.storage_options).replacing() as partial,
                open(partial, "wb") as index,
            ):
                for item in read_frames(file, framing, Pace()):
                    if not isinstance(item, Frames):
                        raise item
                    index.write(format_lines(item.offsets, item.payloads.lengths + FRAMING_BYTES))
                    progress.add(len(item.offsets))
    return paths
