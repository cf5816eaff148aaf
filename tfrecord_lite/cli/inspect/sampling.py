"""Samples a dataset of any size: the first records of a few files, and an estimated count."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

from ...codec.wire.frames import FRAMING_BYTES
from ...progress import Progress
from ...reading.options import Settings
from ...records.block_size import BlockSizer
from ...records.blocks import Block, BlockCursor, Event
from ...records.compression import compression_of, compression_ratio
from ...records.stream import stream
from ...storage.files import SourceFile

# By default, a dataset that takes no more than this on disk is read to its end.
_SMALL_BYTES = 16 << 20
_SAMPLE_RECORDS = 1000
# The default sample ends after this many uncompressed bytes, even in a small dataset.
_SAMPLE_BYTES = 64 << 20
_SAMPLE_FILES = 8
_UNLIMITED = 1 << 62


class _FileSample(NamedTuple):
    """What was read of one file. `stored_bytes` is an estimate if the file is compressed."""

    stored_bytes: float
    compression: str
    is_complete: bool


class Sample:
    """Some records of a dataset. Its properties describe them once `events` has been consumed.

    Args:
        files: The files of the dataset.
        settings: How to read them.
        records: How many records to read; None to choose by the dataset's size, or 0 for all.
    """

    def __init__(
        self, files: Sequence[SourceFile], settings: Settings, records: int | None = None
    ) -> None:
        self.files, self.settings, self._requested = files, settings, records
        self._sampled: list[_FileSample] = []
        self.records_seen = 0

    @property
    def files_seen(self) -> int:
        return len(self._sampled)

    @property
    def compressions(self) -> set[str]:
        return {file.compression or "none" for file in self._sampled}

    @property
    def is_complete(self) -> bool:
        """Whether the sample is the whole dataset."""
        return sum(file.is_complete for file in self._sampled) == len(self.files)

    def estimate_total(self) -> tuple[int | None, bool]:
        """The number of records in the dataset, or None if unknown, and whether it is exact."""
        if self.is_complete:
            return self.records_seen, True
        if all(file.known_count is not None for file in self.files):
            return sum(file.known_count or 0 for file in self.files), True
        bytes_seen = sum(file.stored_bytes for file in self._sampled)
        if not bytes_seen or any(file.size is None for file in self.files):
            return None, False
        estimate = self.records_seen / bytes_seen * sum(file.size or 0 for file in self.files)
        return max(self.records_seen, int(float(f"{estimate:.3g}"))), False

    def events(self) -> Generator[Event]:
        """Fetch the records. Where they are limited in number, the files share the limit evenly."""
        numbers, max_records, bytes_left = self._plan()
        with Progress(self.settings.progress) as progress:
            for position, number in enumerate(numbers):
                file = self.files[number]
                shares = 1 if max_records == _UNLIMITED else len(numbers) - position
                file_records = (max_records - self.records_seen) // shares
                compression = compression_of(file, self.settings.compression)
                ratio, count, size = compression_ratio(file, compression), 0, 0
                sizer = BlockSizer(target_bytes=1 << 20)
                with closing(stream([file], self.settings.framing, sizer)) as events:
                    cursor = BlockCursor(events)
                    for event in cursor.take(file_records, bytes_left // shares):
                        if isinstance(event, Block):
                            count += len(event)
                            size += event.payload_bytes + FRAMING_BYTES * len(event)
                            progress.add(len(event))
                        yield event
                    is_complete = not list(cursor.take(1))
                self._sampled.append(_FileSample(size / ratio, compression, is_complete))
                self.records_seen += count
                bytes_left -= size
                if bytes_left <= 0:
                    break

    def _plan(self) -> tuple[range, int, int]:
        """The numbers of the files to read, and the most records and bytes to read in all."""
        numbers, sizes = range(len(self.files)), [file.size for file in self.files]
        if self._requested == 0:
            return numbers, _UNLIMITED, _UNLIMITED
        is_small = None not in sizes and sum(filter(None, sizes)) <= _SMALL_BYTES
        if self._requested is None and is_small:
            return numbers, _UNLIMITED, _SAMPLE_BYTES
        records = self._requested or _SAMPLE_RECORDS
        evenly_spaced = numbers[:: -(-len(numbers) // min(_SAMPLE_FILES, records))]
        return evenly_spaced, records, _UNLIMITED if self._requested else _SAMPLE_BYTES
