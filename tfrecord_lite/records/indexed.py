"""Fetching the records of uncompressed files by their numbers, once the files are mapped."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from enum import Enum, auto
from os.path import basename

import numpy as np

from ..codec.wire import frames
from ..progress import SILENT_SECONDS, Progress
from ..schema.dtypes import Array
from ..schema.splits import row_holding, splits_of
from ..storage.files import RecordSlice, SourceFile, State
from ..storage.read_ahead import look_then_read
from .blocks import Event
from .cache import Cache
from .compression import compression_of
from .file_map import (
    FileMap,
    GrowingArray,
    for_mapping,
    map_by_reading,
    map_without_reading,
)
from .frame_reader import Framing, OnDamage, OnFrames
from .frames_at import Origins, read_frames_at
from .random_access import RandomAccess
from .sources import file_from_state

# Of each end of a file. Saved states depend on it.
_FINGERPRINT_BYTES = 1024
_MAPPING_ADVICE = (
    "The remote files are downloaded once to find their records. To avoid that, write indexes "
    "with `tfrecord-lite index`, or for compressed files give a cache_dir."
)


class IndexedReader(RandomAccess):
    """The records of files, in file order. It takes twelve bytes a record."""

    are_frames = True

    def __init__(
        self, names: Sequence[str], mapped: Iterable[tuple[SourceFile, FileMap]], checksums: bool
    ) -> None:
        """`mapped` gives the file to read for each name, and is best made one file at a time."""
        self.names, self.checksums = names, checksums
        files: list[SourceFile] = []
        self.files = files
        self._numbers: dict[int, Array] = {}
        offsets, sizes, counts = GrowingArray(np.int64), GrowingArray(np.uint32), []
        for number, (file, whole) in enumerate(mapped):
            found = _part_of(whole, file.part)
            files.append(file)
            counts.append(len(found.sizes))
            if found.numbers is not None:
                self._numbers[number] = found.numbers
            if len(names) > 1:
                offsets.extend(found.offsets)
                sizes.extend(found.sizes)
        if len(names) > 1:
            found = FileMap(offsets.array(), sizes.array())
        self._offsets, self._sizes = found.offsets, found.sizes
        self.file_splits = splits_of(np.array(counts))
        self.mean_size = float(self._sizes.sum(dtype=np.int64)) / max(1, len(self))

    def to_state(self) -> State:
        return {
            "kind": "files",
            "names": list(self.names),
            "checksums": self.checksums,
            "files": [file.to_state() for file in self.files],
            "file_splits": self.file_splits,
            "offsets": self._offsets,
            "sizes": self._sizes,
            "mean_size": self.mean_size,
            "numbers": self._numbers,
        }

    @classmethod
    def from_state(cls, state: State) -> IndexedReader:
        """The map that `to_state` described. No file is read."""
        records = cls.__new__(cls)
        records.names, records.checksums = state["names"], state["checksums"]
        records.files = [file_from_state(file) for file in state["files"]]
        records.file_splits, records._numbers = state["file_splits"], state["numbers"]
        records._offsets, records._sizes = state["offsets"], state["sizes"]
        records.mean_size = state["mean_size"]
        return records

    def __len__(self) -> int:
        return len(self._sizes)

    def size_of(self, indices: Array) -> Array:
        return self._sizes[indices].astype(np.int64)

    def origins(self, indices: Array) -> Origins:
        files = row_holding(self.file_splits, indices)
        numbers = indices - self.file_splits[files]
        for file in self._numbers.keys() & np.unique(files).tolist() if self._numbers else ():
            numbers[files == file] = self._numbers[file][numbers[files == file]]
        return Origins(files, numbers, self._offsets[indices])

    def read(self, indices: Array) -> Iterator[Event]:
        origins, sizes = self.origins(indices.astype(np.int64)), self.size_of(indices)
        return read_frames_at(self.files, self.names, origins, sizes, self.checksums)

    def read_frame(self, index: int) -> bytes | None:
        file = self.files[bisect_right(self.file_splits.data, index) - 1]
        if not file.can_seek_cheaply:  # A request takes far longer than a block does.
            return None
        size = self._sizes.item(index)
        (frame,) = file.read_ranges([self._offsets.item(index)], [size])
        return (
            frame if len(frame) == size and frames.is_valid_frame(frame, self.checksums) else None
        )

    def describe(self) -> str:
        pairs = zip(self.files, self.names, strict=True)
        # A copy in the cache has a name of no meaning.
        names = [file.base_name if file.name == name else basename(name) for file, name in pairs]
        return fingerprint(self.files, names)


def map_plain_files(
    files: Sequence[SourceFile], framing: Framing, report: OnDamage
) -> IndexedReader:
    """Payloads are left to be checked when they are read."""
    headers_only = replace(framing, compression="", checks_payloads=False)
    looks = look_then_read(
        files, lambda n: map_without_reading(files[n], headers_only), lambda found: found is None
    )
    with closing(looks):
        maps = (
            (file, found or map_by_reading(file, headers_only, report)) for file, found in looks
        )
        return IndexedReader([file.name for file in files], maps, framing.checks_payloads)


class _Work(Enum):
    """What it takes to map a file that has no usable index."""

    SCAN = auto()
    COPY = auto()
    OPEN_COPY = auto()


def map_any_files(
    files: Sequence[SourceFile],
    framing: Framing,
    cache: Cache,
    report: OnDamage,
    indexes: Sequence[SourceFile | None] | None = None,
) -> IndexedReader:
    """Map each file where it lies, or a plain local copy of one that cannot be read by range."""
    in_place = replace(for_mapping(framing), compression="")

    def look(number: int) -> FileMap | _Work:
        file, index = files[number], indexes[number] if indexes else None
        found = None
        if file.is_picklable and framing.compression in ("auto", ""):
            # An index that fits shows the file to be plain, which saves a request to sniff it.
            found = map_without_reading(file, in_place, index)
        is_plain = file.is_picklable and (found or not compression_of(file, framing.compression))
        if is_plain and file.serves_ranges():
            return found or _Work.SCAN
        return _Work.OPEN_COPY if cache.has_copy(file) else _Work.COPY

    def mapped(on_frames: OnFrames) -> Iterator[tuple[SourceFile, FileMap]]:
        for original, (file, work) in zip(files, looks, strict=True):
            counted = on_frames if file.is_concurrent else None
            if isinstance(work, FileMap):
                yield original, work
            elif work is _Work.SCAN:
                yield original, map_by_reading(file, in_place, report, counted)
            else:
                copy, found = cache.plain_copy(file, framing, report, counted)
                copy.part = file.part
                yield copy, found

    looks = look_then_read(files, look, lambda work: work is _Work.SCAN or work is _Work.COPY)
    with closing(looks), Progress(True, "found", SILENT_SECONDS, _MAPPING_ADVICE) as progress:
        maps = mapped(lambda found: progress.add(len(found.offsets)))
        return IndexedReader([file.name for file in files], maps, framing.checks_payloads)


def _part_of(found: FileMap, part: RecordSlice | None) -> FileMap:
    if part is None or (part.is_rest and not part.first):
        return found
    numbers = (
        np.arange(len(found.sizes), dtype=np.uint32) if found.numbers is None else found.numbers
    )
    end = None if part.end is None else numbers.searchsorted(part.end)
    rows = slice(numbers.searchsorted(part.first), end)
    return FileMap(found.offsets[rows].copy(), found.sizes[rows].copy(), numbers[rows].copy())


def fingerprint(files: Sequence[SourceFile], base_names: Sequence[str]) -> str:
    """Readable at a glance, and the same when the files move to another folder or machine."""
    digest = hashlib.sha256()
    for file, name in zip(files, base_names, strict=True):
        digest.update(f"{name}\0{file.size}\0".encode(errors="surrogatepass"))
        if file.part is not None:
            digest.update(f"{file.part.first}\0{file.part.size}\0".encode())
        if file.can_seek_cheaply and file.size:
            sampled = min(file.size, _FINGERPRINT_BYTES)
            digest.update(b"".join(file.read_ranges([0, file.size - sampled], [sampled] * 2)))
    size, short_digest = sum(file.size or 0 for file in files), digest.hexdigest()[:16]
    text = f"{len(files)} from {base_names[0]} on, {size} bytes, digest {short_digest}"
    if parts := [file.part for file in files if file.part is not None]:
        text += f", slice of {sum(part.size for part in parts)} records"
    return text
