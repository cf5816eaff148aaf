"""Records that can be fetched by their numbers, and the ways to choose among them or join them.

`IndexedReader` gives the records of files. The classes here only translate numbers, so whatever is
promised of records by number holds for subsets and mixtures too.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..codec.decode.large import MIN_RECORD_BYTES
from ..errors import TFRecordError
from ..order.shuffling import number_dtype
from ..schema.dtypes import Array
from ..schema.splits import row_holding, splits_of
from ..storage.background import map_ahead
from ..storage.files import SourceFile, State
from .block_size import BlockSizer
from .blocks import Block, Event, in_order, merge
from .frames_at import Origins, read_frames_at
from .large_records import read_large_at

# Each record of a remote file may take a request, so a larger block would delay the first batch.
_REMOTE_BLOCK_RECORDS = 256


class RandomAccess:
    """Records numbered from 0. Files are open only during a read, so it forks and pickles freely.

    Attributes:
        files: The files that are read.
        names: What the user calls each of them. A file may be a plain copy of the one named.
        checksums: Whether reading checks them.
        mean_size: Of a record, in bytes.
        are_frames: Whether each record is the frame at its origin, and not a part of it.
    """

    files: Sequence[SourceFile]
    names: Sequence[str]
    checksums: bool
    mean_size: float
    are_frames = False

    def __len__(self) -> int:
        raise NotImplementedError

    def size_of(self, indices: Array) -> Array:
        """The number of bytes that reading each of these records takes."""
        raise NotImplementedError

    def origins(self, indices: Array) -> Origins:
        raise NotImplementedError

    def read(self, indices: Array) -> Iterator[Event]:
        """The records in the order asked for. An error stands in place of each damaged one."""
        raise NotImplementedError

    def read_frame(self, index: int) -> bytes | None:
        """One record's valid frame, without the cost of a block. After None, use `read`."""
        return None

    def describe(self) -> str:
        """Text that differs for other records, and stays when the files move. States hold it."""
        raise NotImplementedError

    def to_state(self) -> State:
        """This as builtins and NumPy arrays, with its `kind`. See `IndexedSource.from_state`."""
        raise NotImplementedError

    def select(self, numbers: Array) -> Subset:
        return Subset(self, numbers)

    def only(self, keys: Collection[str]) -> RandomAccess:
        """The same records, which may now lack other keys than these, if that saves reading."""
        return self

    def read_in_blocks(self, indices: Array, sizer: BlockSizer) -> Iterator[Event]:
        """As `read`, in blocks of bounded size. Those of remote files are fetched ahead."""
        if len(indices) > 1 and self._is_concurrent:
            whole_batches = -(-_REMOTE_BLOCK_RECORDS // sizer.batch_size) * sizer.batch_size
            blocks = self._blocks(indices, sizer, whole_batches)
            with closing(map_ahead(lambda some: list(self.read(some)), blocks)) as results:
                for events in results:
                    yield from events
        else:
            for some in self._blocks(indices, sizer, len(indices)):
                yield from self._read_large(some, sizer) or self.read(some)

    def _read_large(self, indices: Array, sizer: BlockSizer) -> list[Event]:
        """The records as one decoded block, or nothing if that is not possible or not faster."""
        if not (sizer.large_records and self.are_frames and self.mean_size >= MIN_RECORD_BYTES):
            return []
        origins, sizes = self.origins(indices.astype(np.int64)), self.size_of(indices)
        block = read_large_at(self.files, self.names, origins, sizes, self.checksums, sizer)
        return [block] if block else []

    @cached_property
    def _is_concurrent(self) -> bool:
        return any(file.is_concurrent for file in self.files)

    def _blocks(self, indices: Array, sizer: BlockSizer, max_records: int) -> Iterator[Array]:
        # Looking up the sizes of more records than a block is likely to take would cost time.
        likely = int(2 * sizer.target_bytes / max(1, self.mean_size)) + sizer.batch_size
        start, likely = 0, min(likely, max_records)
        while start < len(indices):
            count = sizer.records_to_read(self.size_of(indices[start : start + likely]))
            yield indices[start : start + count]
            start += count


class Subset(RandomAccess):
    """Record `i` is record `numbers[i]` of the parent."""

    def __init__(self, parent: RandomAccess, numbers: Array) -> None:
        self._parent, self._numbers = parent, numbers.astype(number_dtype(len(parent)), copy=False)
        self.files, self.names = parent.files, parent.names
        self.checksums, self.mean_size = parent.checksums, parent.mean_size
        self.are_frames = parent.are_frames

    def __len__(self) -> int:
        return len(self._numbers)

    def size_of(self, indices: Array) -> Array:
        return self._parent.size_of(self._numbers[indices])

    def origins(self, indices: Array) -> Origins:
        return self._parent.origins(self._numbers[indices].astype(np.int64))

    def read(self, indices: Array) -> Iterator[Event]:
        return self._parent.read(self._numbers[indices])

    def read_frame(self, index: int) -> bytes | None:
        return self._parent.read_frame(self._numbers.item(index))

    def describe(self) -> str:
        little_endian = self._numbers.astype(self._numbers.dtype.newbyteorder("<"), copy=False)
        digest = hashlib.sha256(little_endian.data).hexdigest()[:16]
        return f"{self._parent.describe()}, subset of {len(self)} records, digest {digest}"

    def to_state(self) -> State:
        return {"kind": "subset", "parent": self._parent.to_state(), "numbers": self._numbers}

    def select(self, numbers: Array) -> Subset:
        return Subset(self._parent, self._numbers[numbers])

    def only(self, keys: Collection[str]) -> Subset:
        return Subset(self._parent.only(keys), self._numbers)


class Concatenation(RandomAccess):
    """The records of several parts, numbered one part after another.

    Attributes:
        part_of_file: For each of `files`, the part that it came from.
    """

    def __init__(self, parts: Sequence[RandomAccess]) -> None:
        self._parts, self._splits = parts, splits_of(np.array(list(map(len, parts))))
        file_counts = np.array([len(part.files) for part in parts])
        self._first_files = splits_of(file_counts)
        self.part_of_file = np.arange(len(parts)).repeat(file_counts)
        self.files = [file for part in parts for file in part.files]
        self.names = [name for part in parts for name in part.names]
        self.checksums = all(part.checksums for part in parts)
        self.mean_size = min(part.mean_size for part in parts)
        self.are_frames = all(p.are_frames and p.checksums == self.checksums for p in parts)

    def __len__(self) -> int:
        return int(self._splits[-1])

    def size_of(self, indices: Array) -> Array:
        sizes = np.empty(len(indices), np.int64)
        for part, places, own in self._by_part(indices):
            sizes[places] = self._parts[part].size_of(own)
        return sizes

    def origins(self, indices: Array) -> Origins:
        found = np.empty((3, len(indices)), np.int64)
        for part, places, own in self._by_part(indices):
            files, numbers, offsets = self._parts[part].origins(own)
            found[:, places] = files + self._first_files[part], numbers, offsets
        return Origins(*found)

    def read(self, indices: Array) -> Iterator[Event]:
        if self.are_frames:  # One buffer takes them all, which saves the copy that `merge` makes.
            origins, sizes = self.origins(indices), self.size_of(indices)
            return read_frames_at(self.files, self.names, origins, sizes, self.checksums)
        blocks, errors, rows, row = [], {}, np.zeros(len(indices), np.int64), 0
        for part, places, own in self._by_part(indices):
            for event in self._parts[part].read(own):
                if isinstance(event, Block):
                    files = event.files + self._first_files[part]
                    blocks.append(replace(event, names=self.names, files=files))
                    rows[places[: len(event)]] = np.arange(row, row + len(event))
                    places, row = places[len(event) :], row + len(event)
                else:
                    errors[int(places[0])], places = event, places[1:]
        return in_order(merge(blocks), rows, errors) if blocks else _in_place_order(errors)

    def describe(self) -> str:
        return " + ".join(part.describe() for part in self._parts)

    def _by_part(self, indices: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each part that is asked for, its places among the indices, and its own numbers there."""
        parts = row_holding(self._splits, indices)
        for part in np.bincount(parts).nonzero()[0].tolist():
            places = (parts == part).nonzero()[0]
            yield part, places, indices[places] - self._splits[part]


def _in_place_order(errors: Mapping[int, TFRecordError]) -> Iterator[Event]:
    return (errors[place] for place in sorted(errors))
