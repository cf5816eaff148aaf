"""Verifying, repairing and indexing files by their frames, whatever the payloads are."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from .codec.wire.frames import FRAMING_BYTES, HEADER_BYTES
from .errors import CorruptRecordError
from .progress import Progress
from .reading.options import ScanOptions, Settings, to_settings
from .reading.reader import Reader
from .records.blocks import Block
from .records.finding import Source
from .records.frame_reader import raise_damage, walk_frames
from .records.index import INDEX_SUFFIX, format_lines
from .storage.fetching import read_ahead
from .storage.files import File, Location, Pipe, SeekableObject
from .writing.targets import Target
from .writing.writer import Writer

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Report:
    """What `verify` and `repair` found.

    Attributes:
        records: The number of valid records.
        damage: An error for each damaged place, in file order.
        files: The number of valid records of each file, by name.

    Example:
        >>> report = tfr.verify("train.tfrecord")
        >>> report.ok, report.records, report.damage
        (True, 100, [])
    """

    records: int = 0
    damage: list[CorruptRecordError] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict, repr=False)

    @property
    def ok(self) -> bool:
        """Whether there is no damage. A report is true just when this is."""
        return not self.damage

    def __bool__(self) -> bool:
        return self.ok


def verify(source: Source, **options: Unpack[ScanOptions]) -> Report:
    """Check every checksum of every file, going on past damage.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
        **options: `compression`, `split`, `storage_options`, `max_record_bytes`,
            `max_inflated_bytes` and `progress`, as for `read`.

    Returns:
        A `Report`, which is true if nothing is damaged. Damage is listed there, and not raised.

    Raises:
        FileNotFoundError: If the source has no files.

    Example:
        >>> bool(tfr.verify("train.tfrecord"))
        True
    """
    settings = to_settings(options, ScanOptions)
    return _check_files(settings.files(source), settings)


def repair(
    source: Source,
    target: Location | IO[bytes],
    *,
    overwrite: bool = False,
    **options: Unpack[ScanOptions],
) -> Report:
    """Copy every valid record to a new file. The source is never changed.

    Like `verify`, it judges the frames alone, so it works whatever the payloads are.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
        target: A path, URL or binary file. It is compressed as its suffix says.
        overwrite: Whether a target that exists may be replaced.
        **options: As for `verify`.

    Returns:
        A `Report` of the records that were copied and the damage that was left out.

    Raises:
        FileExistsError: If the target exists, unless `overwrite` is given.
        ValueError: If the target is one of the sources.

    Example:
        >>> with open("train.tfrecord", "ab") as file:
        ...     _ = file.write(b"torn")
        >>> report = tfr.repair("train.tfrecord", "saved.tfrecord")
        >>> report.records, len(report.damage)
        (100, 1)
    """
    settings = to_settings(options, ScanOptions)
    files = settings.files(source)
    named = None
    if isinstance(target, str | bytes | os.PathLike):
        named = Target(target, settings.storage_options)
        named.require_free([file.name for file in files], overwrite)
    elif _is_open_source(target, source, files):
        raise ValueError("the target would write into its own source: choose another")
    writer = Writer(target, storage_options=settings.storage_options)

    def keep(block: Block) -> None:
        starts = block.payloads.starts - HEADER_BYTES  # The frames lie end to end.
        bounds = np.append(starts, starts[-1] + block.payloads.lengths[-1] + FRAMING_BYTES)
        writer._write_frames([(block.buffer, bounds)])

    with writer._all_or_nothing():
        report = _check_files(files, settings, keep)
        if named and not overwrite:
            named.require_new()  # Something else may have made it in the meantime.
    return report


def _is_open_source(target: Any, source: Source, files: Sequence[File]) -> bool:
    """Whether a file object is one of the sources, or is open on one."""
    if any(target is item for item in (source if isinstance(source, list | tuple) else [source])):
        return True
    name = getattr(target, "name", None)
    paths = {os.path.realpath(file.name) for file in files}
    return isinstance(name, str | os.PathLike) and os.path.realpath(name) in paths


def _check_files(
    files: Sequence[File], settings: Settings, keep: Callable[[Block], None] | None = None
) -> Report:
    """Of a slice, only the records and the damage inside it count."""
    report = Report(files={file.name: 0 for file in files})
    reader = Reader(files, replace(settings, on_error=report.damage.append))
    with closing(reader.checked("checked")) as blocks:
        for block in blocks:
            report.records += len(block)
            report.files[files[block.files[0]].name] += len(block)
            if keep:
                keep(block)
    return report


def build_index(source: Source, **options: Unpack[ScanOptions]) -> list[str]:
    """Write a `.idx` beside each file, with one `offset size` line for each of its records.

    An index saves the pass that finds where records lie. DALI and the `tfrecord` package read
    the same format, and their `train.idx`, `train.tfindex` or `train.index` beside a local
    `train.tfrecord` is used too. An index that does not fit its file is passed over, unless it
    shows the file to be cut short. The offsets of a compressed file are those after inflating,
    so its index only saves counting it, and only for gzip.

    Args:
        source: A path, glob, folder or URL, or a list of them.
        **options: As for `verify`. A file that a slice reaches is indexed whole.

    Returns:
        The paths of the indexes.

    Raises:
        CorruptRecordError: If a file is damaged.
        ValueError: If the source is an open file, which has no place for an index.

    Example:
        >>> tfr.build_index("train.tfrecord")
        ['train.tfrecord.idx']
    """
    settings = to_settings(options, ScanOptions)
    files, paths = settings.files(source), []
    framing = replace(settings.framing, consults_index=False)
    with Progress(settings.progress, "indexed") as progress, read_ahead(files) as upcoming:
        for file in upcoming:
            if isinstance(file, Pipe | SeekableObject):
                raise ValueError(
                    f"an index goes beside a file, so give a path or a URL: {file.name} is a stream"
                )
            paths.append(file.name + INDEX_SUFFIX)
            target = Target(file.location + INDEX_SUFFIX, settings.storage_options)
            target.require_room_for_indexes([target.name.removesuffix(INDEX_SUFFIX)])
            with target.replacing() as staged, open(staged, "wb") as index:
                for block in walk_frames(file, framing, raise_damage):
                    index.write(format_lines(block.offsets, block.frame_sizes))
                    progress.add(len(block))
    return paths
