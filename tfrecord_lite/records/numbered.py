"""`Records`: records that are fetched by their numbers, and how the files' records get those.

`open_records` gives `FileRecords`, which are the frames of plain files and of local copies.
`Subset` and `Concatenation` only translate numbers, so whatever is promised of records by number
holds for subsets and mixtures too. Files that are streamed are merely counted, by `count_files`.
"""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..codec.wire import frames
from ..codec.wire.frames import FRAMING_BYTES, HEADER_BYTES
from ..codec.wire.spans import Spans, windows
from ..errors import CorruptRecordError, printable
from ..order.shuffling import number_dtype
from ..progress import SILENT_SECONDS, Progress
from ..schema.dtypes import Array
from ..schema.ragged import row_holding, splits_of
from ..storage.fetching import look_then_read, read_spans
from ..storage.files import File, RecordSlice
from ..storage.parallel import ordered_map
from .blocks import BLOCK_RECORDS, Block, BlockSizer, Event, Origins, in_order, merge
from .cache import Cache, LocalCopies, LocalCopy
from .compression import compression_of
from .frame_reader import (
    BAD_PAYLOAD,
    Framing,
    GrowingArray,
    OnDamage,
    for_mapping,
    map_by_reading,
    walk_frames,
)
from .index import FileMap, index_ends, indexed_bounds, map_without_reading
from .large import MIN_RECORD_BYTES, read_large_at

# Each record of a remote file may take a request, so a larger block would delay the first batch.
_REMOTE_BLOCK_RECORDS = 256
_REMOTE_BLOCKS_AHEAD = 3
# Of each end of a file. Saved states depend on it.
_FINGERPRINT_BYTES = 1024
_MAPPING_ADVICE = (
    "The remote files are downloaded once to find their records. To avoid that, write indexes "
    "with `tfrecord-lite index`, or give a cache_dir and a max_cache_bytes that holds them."
)
_COUNTING_ADVICE = (
    "The files are read once to count their records. To avoid that, write indexes with "
    "`tfrecord-lite index`. For a loader, you can also give steps_per_epoch, or keep the counts "
    "in a cache_dir."
)


class Records:
    """Records numbered from 0. Files are open only during a read, so it forks and pickles freely.

    Attributes:
        files: The files that are read. A local copy has the name and labels of its original.
        checksums: Whether reading checks them.
        mean_size: Of a record, in bytes.
        are_frames: Whether each record is the frame at its origin, and not a part of it.
    """

    files: Sequence[File]
    checksums: bool
    mean_size: float
    are_frames = False

    def __len__(self) -> int:
        raise NotImplementedError

    def size_of(self, numbers: Array) -> Array:
        """The number of bytes that reading each of these records takes."""
        raise NotImplementedError

    def origins(self, numbers: Array) -> Origins:
        raise NotImplementedError

    def read_block(self, numbers: Array) -> Iterator[Event]:
        """As `read`, into one buffer."""
        origins = self.origins(numbers)
        # By file and then by offset. One key sorts several times faster than `lexsort` does two.
        order = np.argsort(origins.files * (origins.offsets.max(initial=0) + 1) + origins.offsets)
        origins, sizes = Origins(*(each[order] for each in origins)), self.size_of(numbers)[order]
        buffer, starts = read_spans(self.files, origins.files, Spans(origins.offsets, sizes))
        payloads = Spans(starts + HEADER_BYTES, sizes - FRAMING_BYTES)
        block, rows = Block(buffer, payloads, self.files, *origins), np.empty_like(order)
        rows[order] = np.arange(len(order))
        damaged = _damaged_rows(block, self.checksums)
        return in_order(block, rows, {int(order[row]): _error_at(block, row) for row in damaged})

    def read_frame(self, number: int) -> bytes | None:
        """One record's valid frame, without the cost of a block. After None, use `read`."""
        return None

    def describe(self) -> str:
        """Text that differs for other records, and stays when the files move. States hold it."""
        raise NotImplementedError

    def select(self, numbers: Array) -> Records:
        return Subset(self, numbers)

    def only(self, keys: Collection[str]) -> Records:
        """The same records, which may now lack other keys than these, if that saves reading."""
        return self

    def read(self, numbers: Array, sizer: BlockSizer) -> Iterator[Event]:
        """The records in the order asked for. An error stands in place of each damaged one.

        The blocks are of bounded size, and those of remote files are fetched ahead.
        """
        if len(numbers) > 1 and self._is_remote:
            whole_batches = -(-_REMOTE_BLOCK_RECORDS // sizer.batch_size) * sizer.batch_size
            blocks, threads = self._blocks(numbers, sizer, whole_batches), _REMOTE_BLOCKS_AHEAD
            lists = ordered_map(lambda n: list(self.read_block(n)), blocks, threads, ahead=threads)
            with closing(lists):
                for events in lists:
                    yield from events
        else:
            are_large = self.are_frames and self.mean_size >= MIN_RECORD_BYTES
            for some in self._blocks(numbers, sizer, len(numbers)):
                block = None
                if are_large and sizer.large_records:
                    origins, sizes = self.origins(some), self.size_of(some)
                    block = read_large_at(self.files, origins, sizes, self.checksums, sizer)
                yield from [block] if block else self.read_block(some)

    @cached_property
    def _is_remote(self) -> bool:
        return any(file.access == "remote" for file in self.files)

    def _blocks(self, numbers: Array, sizer: BlockSizer, max_records: int) -> Iterator[Array]:
        # Looking up the sizes of more records than a block is likely to take would cost time.
        likely = int(2 * sizer.target_bytes / max(1, self.mean_size)) + sizer.batch_size
        start, likely = 0, min(likely, max_records)
        while start < len(numbers):
            # Not the sizer's `max_records`: the more a read takes, the fewer files are opened.
            count = sizer.first_block(self.size_of(numbers[start : start + likely]), BLOCK_RECORDS)
            yield numbers[start : start + count]
            start += count


class FileRecords(Records):
    """The records of plain files, in file order. It takes twelve bytes a record."""

    are_frames = True

    def __init__(self, mapped: Iterable[tuple[File, FileMap]], checksums: bool) -> None:
        """`mapped` is best made one file at a time, so that no map is held twice."""
        files, counts = list[File](), []
        # The numbers in their file of the records of each file that is sliced or has gaps.
        self._numbers: dict[int, Array] = {}
        offsets, sizes = GrowingArray(np.int64), GrowingArray(np.uint32)
        for file, whole in mapped:
            found = _part_of(whole, file.part)
            if found.numbers is not None:
                self._numbers[len(files)] = found.numbers
            files.append(file)
            counts.append(len(found.sizes))
            offsets.extend(found.offsets)
            sizes.extend(found.sizes)
        self.files, self.checksums = files, checksums
        self._offsets, self._sizes = offsets.array(), sizes.array()
        self._splits = splits_of(np.array(counts, np.int64))
        self._first_numbers: list[int] = self._splits.tolist()
        self.mean_size = float(self._sizes.sum(dtype=np.int64)) / max(1, len(self))

    def __len__(self) -> int:
        return len(self._sizes)

    def size_of(self, numbers: Array) -> Array:
        return self._sizes[numbers].astype(np.int64)

    def origins(self, numbers: Array) -> Origins:
        files = row_holding(self._splits, numbers)
        own = numbers.astype(np.int64) - self._splits[files]
        for file in self._numbers.keys() & np.unique(files).tolist() if self._numbers else ():
            own[files == file] = self._numbers[file][own[files == file]]
        return Origins(files, own, self._offsets[numbers])

    def read_frame(self, number: int) -> bytes | None:
        file = self.files[bisect_right(self._first_numbers, number) - 1]
        if file.access != "local":  # A request takes far longer than a block does.
            return None
        size = self._sizes.item(number)
        frame = file.read(self._offsets.item(number), size)
        is_valid = len(frame) == size and frames.is_valid_frame(frame, self.checksums)
        return frame if is_valid else None

    def describe(self) -> str:
        return fingerprint(self.files)


class Subset(Records):
    """Record `i` is record `numbers[i]` of the parent."""

    def __init__(self, parent: Records, numbers: Array) -> None:
        self._parent, self._numbers = parent, numbers.astype(number_dtype(len(parent)), copy=False)
        self.files, self.checksums = parent.files, parent.checksums
        self.mean_size, self.are_frames = parent.mean_size, parent.are_frames

    def __len__(self) -> int:
        return len(self._numbers)

    def size_of(self, numbers: Array) -> Array:
        return self._parent.size_of(self._numbers[numbers])

    def origins(self, numbers: Array) -> Origins:
        return self._parent.origins(self._numbers[numbers])

    def read_block(self, numbers: Array) -> Iterator[Event]:
        return self._parent.read_block(self._numbers[numbers])

    def read_frame(self, number: int) -> bytes | None:
        return self._parent.read_frame(self._numbers.item(number))

    def describe(self) -> str:
        little_endian = self._numbers.astype(self._numbers.dtype.newbyteorder("<"), copy=False)
        digest = hashlib.sha256(little_endian.data).hexdigest()[:16]
        return f"{self._parent.describe()}, subset of {len(self)} records, digest {digest}"

    def select(self, numbers: Array) -> Records:
        return Subset(self._parent, self._numbers[numbers])

    def only(self, keys: Collection[str]) -> Records:
        return Subset(self._parent.only(keys), self._numbers)


class Concatenation(Records):
    """The records of several parts, numbered one part after another."""

    def __init__(self, parts: Sequence[Records]) -> None:
        self._parts, self._splits = parts, splits_of(np.array(list(map(len, parts))))
        self._first_files = splits_of(np.array([len(part.files) for part in parts]))
        self.files = [file for part in parts for file in part.files]
        self.checksums = all(part.checksums for part in parts)
        self.mean_size = min(part.mean_size for part in parts)
        self.are_frames = all(p.are_frames and p.checksums == self.checksums for p in parts)

    def __len__(self) -> int:
        return int(self._splits[-1])

    def size_of(self, numbers: Array) -> Array:
        sizes = np.empty(len(numbers), np.int64)
        for part, places, own in self._by_part(numbers):
            sizes[places] = self._parts[part].size_of(own)
        return sizes

    def origins(self, numbers: Array) -> Origins:
        found = np.empty((3, len(numbers)), np.int64)
        for part, places, own in self._by_part(numbers):
            files, in_file, offsets = self._parts[part].origins(own)
            found[:, places] = files + self._first_files[part], in_file, offsets
        return Origins(*found)

    def read_block(self, numbers: Array) -> Iterator[Event]:
        if self.are_frames:  # One buffer takes them all, which saves the copy that `merge` makes.
            return super().read_block(numbers)
        blocks, errors, rows, row = [], {}, np.zeros(len(numbers), np.int64), 0
        for part, places, own in self._by_part(numbers):
            for event in self._parts[part].read_block(own):
                if isinstance(event, Block):
                    files = event.files + self._first_files[part]
                    blocks.append(replace(event, sources=self.files, files=files))
                    rows[places[: len(event)]] = np.arange(row, row + len(event))
                    places, row = places[len(event) :], row + len(event)
                else:
                    errors[int(places[0])], places = event, places[1:]
        if not blocks:
            return (errors[place] for place in sorted(errors))
        return in_order(merge(blocks), rows, errors)

    def describe(self) -> str:
        return " + ".join(part.describe() for part in self._parts)

    def only(self, keys: Collection[str]) -> Records:
        return Concatenation([part.only(keys) for part in self._parts])

    def _by_part(self, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each part that is asked for, its places among the numbers, and its own numbers there."""
        parts = row_holding(self._splits, numbers)
        for part in np.bincount(parts).nonzero()[0].tolist():
            places = (parts == part).nonzero()[0]
            yield part, places, numbers[places].astype(np.int64) - self._splits[part]


def concatenated(parts: Sequence[Records]) -> Records:
    return parts[0] if len(parts) == 1 else Concatenation(parts)


def fingerprint(files: Sequence[File]) -> str:
    """Readable at a glance, and the same when the files move to another folder or machine."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.base_name}\0{file.size}\0".encode(errors="surrogatepass"))
        if file.part is not None:
            digest.update(f"{file.part.first}\0{file.part.size}\0".encode())
        # A plain remote file is described in one way, whether or not it has been copied.
        is_remote = isinstance(file, LocalCopy) and file.is_only_for_speed
        if file.access == "local" and file.size and not is_remote:
            size = min(file.size, _FINGERPRINT_BYTES)
            digest.update(file.read(0, size) + file.read(file.size - size, size))
    size, short_digest = sum(file.size or 0 for file in files), digest.hexdigest()[:16]
    text = f"{len(files)} from {files[0].base_name} on, {size} bytes, digest {short_digest}"
    if parts := [file.part for file in files if file.part is not None]:
        text += f", slice of {sum(part.size for part in parts)} records"
    return text


def _part_of(found: FileMap, part: RecordSlice | None) -> FileMap:
    if part is None or (part.is_rest and not part.first):
        return found
    numbers = found.numbers
    numbers = np.arange(len(found.sizes), dtype=np.uint32) if numbers is None else numbers
    end = None if part.end is None else numbers.searchsorted(part.end)
    rows = slice(numbers.searchsorted(part.first), end)
    return FileMap(found.offsets[rows].copy(), found.sizes[rows].copy(), numbers[rows].copy())


def _damaged_rows(block: Block, checksums: bool) -> list[int]:
    if not checksums:
        claimed = windows(block.buffer, "<i8")[block.payloads.starts - HEADER_BYTES]
        return (claimed != block.payloads.lengths).nonzero()[0].tolist()
    damaged: list[int] = []
    row = frames.count_valid_frames(block.buffer, block.payloads)
    while row < len(block):
        damaged.append(row)
        row += 1 + frames.count_valid_frames(block.buffer, block.payloads[row + 1 :])
    return damaged


def _error_at(block: Block, row: int) -> CorruptRecordError:
    view, header = block.buffer.data, int(block.payloads.starts[row]) - HEADER_BYTES
    length = int(block.payloads.lengths[row])
    kind, problem = "payload", BAD_PAYLOAD
    if frames.valid_length(view, header) != length:
        kind = "header"
        problem = (
            "the header is damaged, or the file has changed since it was opened or indexed. "
            "If it has an index, remove or rebuild that."
        )
    if isinstance(file := block.sources[block.files[row]], LocalCopy):
        problem += f" It was read from the local copy '{printable(file.path)}': delete that."
    error = block.locate(CorruptRecordError(problem), row)
    error.kind, error.size = kind, length + FRAMING_BYTES
    return error


def open_records(
    files: Sequence[File],
    framing: Framing,
    cache: Cache,
    on_damage: OnDamage,
    indexes: Sequence[File | None] | None = None,
    copies_remote: bool = False,
    may_stream: bool = False,
    is_shown: bool = False,
) -> Records:
    """The records of any files. What cannot be read by range is read from a local copy.

    Args:
        indexes: The index to use for each file, in place of one beside it.
        copies_remote: Copy plain remote files too, if they fit in the cache's `max_bytes`. A cache
            with a folder does that anyway.
        may_stream: Copy all remote files, and raise `TooLargeError` if the copies would not fit.
            That depends on the files alone, so all ranks agree. As in a stream, the payloads of
            plain files are checked only when they are read.
        is_shown: Show the progress of copying from its start.
    """
    checks_ahead = for_mapping(framing).checks_payloads and not may_stream
    in_place = replace(framing, compression="", checks_payloads=checks_ahead)
    fits = sum(file.size or 0 for file in files if file.access != "local") <= cache.max_bytes
    copies_remote = may_stream or (fits and (copies_remote or bool(cache.folder)))
    remote_maps: dict[int, FileMap | None] = {}

    def look(number: int) -> FileMap | None:
        if number in remote_maps or checks_ahead:
            return remote_maps.pop(number, None)
        index = indexes[number] if indexes else None
        return map_without_reading(files[number], framing.max_record_bytes, index)

    def needs_copy(number: int) -> bool:
        file = files[number]
        if not (file.is_picklable or may_stream) or (copies_remote and file.access != "local"):
            return True
        # An index that fits shows a file to be plain, which saves a request to sniff it.
        if file.access != "local" and framing.compression in ("auto", ""):
            remote_maps[number] = look(number)
        is_plain = remote_maps.get(number) or not compression_of(file, framing.compression)
        return not (is_plain and file.serves_ranges())

    def count_if_remote(block: Block) -> None:
        if block.sources[0].access == "remote":
            progress.add(len(block))

    def mapped() -> Iterator[tuple[File, FileMap]]:
        for file, has_copy in zip(files, is_copied, strict=True):
            if has_copy:
                yield made.pop()  # Each map is dropped as soon as it is joined to the others.
            else:
                reading, found = next(looks)
                yield file, found or map_by_reading(reading, in_place, on_damage, count_if_remote)

    is_copied = [answer for _, answer in look_then_read(files, needs_copy, lambda _: False)]
    originals = [file for file, has_copy in zip(files, is_copied, strict=True) if has_copy]
    copies = LocalCopies(originals, framing, cache, is_shown)
    made = copies.make(originals, on_damage, cache.max_bytes if may_stream else math.inf)[::-1]
    plain = [number for number, has_copy in enumerate(is_copied) if not has_copy]
    looks = look_then_read(
        [files[n] for n in plain], lambda n: look(plain[n]), lambda found: not found, index_ends
    )
    with closing(looks), Progress(True, "found", SILENT_SECONDS, _MAPPING_ADVICE) as progress:
        return FileRecords(mapped(), framing.checks_payloads)


def count_files(
    files: Sequence[File], cache: Cache, framing: Framing, is_shown: bool
) -> Generator[int]:
    """The number of records of each file, with each damaged place as one."""
    counts = look_then_read(
        files, lambda n: stored_count(files[n], cache, framing), lambda n: n is None, index_ends
    )
    progress = Progress(True, "counted", 0 if is_shown else SILENT_SECONDS, _COUNTING_ADVICE)
    with closing(counts), progress:
        for file, count in counts:
            if count is None:
                count, damage = 0, list[CorruptRecordError]()
                for block in walk_frames(file, for_mapping(framing), damage.append):
                    count += len(block)
                    progress.add(len(block))
                if not damage:
                    cache.store(file, "count", b"%d\n" % count)
                elif not framing.recovers:
                    raise damage[0]
                count += len(damage)
            yield count


def stored_count(file: File, cache: Cache, framing: Framing) -> int | None:
    """The number of records, if it can be had without reading them."""
    if file.known_count is not None:
        return file.known_count
    stored = cache.load(file, "count")
    if stored.endswith(b"\n") and stored[:-1].isdigit():
        return int(stored)
    bounds = indexed_bounds(file, framing.compression)
    return None if bounds is None else len(bounds) - 1
