"""Counting the records of files, which a slice needs, and a loader that divides streamed files."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing

from ..progress import SILENT_SECONDS, Progress
from ..storage.files import SourceFile
from ..storage.read_ahead import look_then_read
from .cache import Cache
from .frame_reader import Framing

_ADVICE = (
    "The files are read once to count their records. To avoid that, write indexes with "
    "`tfrecord-lite index`"
)


def count_files(
    files: Sequence[SourceFile], cache: Cache, framing: Framing, is_shown: bool, remedy: str = ""
) -> Generator[int]:
    """The number of records of each file. `remedy` is the caller's own way to avoid reading."""
    counts = look_then_read(
        files, lambda number: cache.stored_count(files[number], framing), lambda n: n is None
    )
    progress = Progress(True, "counted", 0 if is_shown else SILENT_SECONDS, f"{_ADVICE}{remedy}.")
    with closing(counts), progress:
        for file, count in counts:
            if count is None:
                count = cache.count(file, framing, lambda found: progress.add(len(found.offsets)))
            yield count
