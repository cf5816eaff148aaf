"""The step index: one pass over episodes that finds their cells, and its files in `cache_dir`."""

from __future__ import annotations

import hashlib
import random
import zipfile
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..codec.steps.layout import StepDecoder
from ..codec.steps.locating import CELL, CellLocator, EpisodeCells, cells_per_episode
from ..codec.wire.frames import CHECKSUM_BYTES
from ..progress import Progress
from ..reading.options import Settings
from ..reading.pipeline import decode_blocks
from ..schema.dtypes import Array
from ..schema.splits import splits_of
from ..storage.files import SourceFile
from ..storage.parallel import map_in_threads
from .block_size import BlockSizer
from .cache import Cache
from .file_map import GrowingArray
from .random_access import RandomAccess

# Part of the name of every stored index. Change it when `EpisodeCells` changes.
_FORMAT = "steps1"
# Locating has a fixed cost for each block, so a block should hold more than one episode.
_BLOCK_BYTES = 24 << 20
# As many files are read at once as have room here for their largest block.
_PASS_BYTES = 96 << 20
_MAX_THREADS = 8


@dataclass
class StepIndex:
    """Episode `i` has `steps[i]` steps, and its cells start at `cells[first_cells[i]]`."""

    steps: Array
    first_cells: Array
    cells: Array


def index_steps(episodes: RandomAccess, decoder: StepDecoder, cache: Cache) -> StepIndex:
    """Read the episodes of each file that the cache has no index for."""
    locator, everything = CellLocator(decoder), np.arange(len(episodes))
    files, _, offsets = episodes.origins(everything)
    order = np.lexsort((offsets, files))
    edges = [*np.unique(files[order], return_index=True)[1].tolist(), len(order)]
    groups = [order[start:end] for start, end in pairwise(edges)]
    if cache.is_lasting:
        # Ranks that start together then work on different files, and find the rest in the cache.
        random.SystemRandom().shuffle(groups)
    largest = int(episodes.size_of(everything).max(initial=_BLOCK_BYTES))
    threads = max(1, min(_MAX_THREADS, _PASS_BYTES // largest, len(groups)))
    steps, first_cells = np.empty_like(everything), np.empty_like(everything)
    cells, cell_count = GrowingArray(CELL), 0
    with Progress(True, "found the steps of", after_seconds=2) as progress:
        indexer = _FileIndexer(episodes, locator, cache, progress)
        with closing(map_in_threads(indexer.index, groups, threads)) as results:
            for group, found in zip(groups, results, strict=True):
                splits = splits_of(cells_per_episode(locator.keys, found.steps))
                steps[group], first_cells[group] = found.steps, cell_count + splits[:-1]
                cells.extend(found.cells)
                cell_count += len(found.cells)
    return StepIndex(steps, first_cells, cells.array())


@dataclass
class _FileIndexer:
    episodes: RandomAccess
    locator: CellLocator
    cache: Cache
    progress: Progress

    def index(self, group: Array) -> EpisodeCells:
        """The cells of some episodes of one file."""
        files, _, offsets = self.episodes.origins(group)
        file = self.episodes.files[files[0]]
        name = self._name(file, offsets, group) if self.cache.is_lasting else ""
        if stored := self._load(file, name):
            self.progress.add(len(group))
            return stored
        found = EpisodeCells(*map(np.concatenate, zip(*self._scan(group), strict=True)))
        self.cache.store(file, name, lambda output: np.savez(output, **found._asdict()))
        return found

    def _scan(self, group: Array) -> Iterable[EpisodeCells]:
        sizer = BlockSizer(max_records=self.locator.block_records, target_bytes=_BLOCK_BYTES)
        settings = Settings(checksums=self.episodes.checksums)
        events = self.episodes.read_in_blocks(group, sizer)
        for found in decode_blocks(events, self.locator, settings, sizer):
            self.progress.add(len(found.steps))
            yield found

    def _name(self, file: SourceFile, offsets: Array, group: Array) -> str:
        """A name that differs for other episodes or keys. The cache adds the file's version."""
        digest = hashlib.sha256(ascii([self.episodes.checksums, *self.locator.keys]).encode())
        digest.update(offsets.astype("<i8").tobytes())
        if file.can_seek_cheaply:  # A copying tool may keep a changed file's size and time.
            ends = offsets + self.episodes.size_of(group) - CHECKSUM_BYTES
            digest.update(b"".join(file.read_ranges(ends.tolist(), [CHECKSUM_BYTES] * len(ends))))
        return f"{_FORMAT}-{digest.hexdigest()[:32]}.npz"

    def _load(self, file: SourceFile, name: str) -> EpisodeCells | None:
        """None if there is no index, or it is damaged: an npz file has checksums."""
        if path := self.cache.path(file, name):
            failures = OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile
            with suppress(*failures), open(path, "rb") as opened, np.load(opened) as stored:
                return EpisodeCells(stored["steps"], stored["cells"])
        return None
