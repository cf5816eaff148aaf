"""The steps of episodes as `Records`, each of which is read from its own bytes alone.

That takes a *step index*, which says where each step's *cells* lie (see `codec/steps.py`). One pass
over the episodes makes it, and `cache_dir` keeps it.
"""

from __future__ import annotations

import hashlib
import io
import random
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..codec.decode.decoder import Decoder
from ..codec.steps import (
    CELL,
    PAD_SUFFIX,
    CellLocator,
    EpisodeCells,
    StepDecoder,
    assemble,
    cells_per_episode,
    checksums,
)
from ..codec.wire.frames import CHECKSUM_BYTES, HEADER_BYTES
from ..codec.wire.spans import Bytes, Spans
from ..errors import CorruptRecordError, SchemaError, quoted
from ..progress import SILENT_SECONDS, Progress
from ..schema.dtypes import Array
from ..schema.ragged import row_holding, splits_of
from ..storage.fetching import read_spans
from ..storage.parallel import ordered_map
from .blocks import Block, BlockSizer, Event, Origins, in_order
from .cache import Cache
from .decoding import decode_events
from .frame_reader import Framing, GrowingArray
from .index import read_pieces
from .numbered import Records

# Part of the name of every stored index. Change it when `EpisodeCells` changes.
_FORMAT = "steps1"
# Locating has a fixed cost for each block, so a block should hold more than one episode.
_BLOCK_BYTES = 24 << 20
# As many files are read at once as have room here for their largest block.
_PASS_BYTES = 96 << 20
_MAX_THREADS = 8


def open_steps(
    episodes: Records, decoder: Decoder, offsets: Any, prefix: str, cache: Cache
) -> tuple[Records, StepDecoder]:
    """The steps of these records, which are read once unless the cache has their index."""
    if isinstance(decoder, StepDecoder):
        raise TypeError("these are steps already: call steps() on the dataset of episodes")
    steps = StepDecoder(decoder, offsets, prefix)
    for key, _ in steps.stored if decoder.is_inferred else ():
        if key.storage == "list":  # A feature list shows its own steps.
            raise SchemaError(
                f"steps() needs a schema, since {quoted(key.request.key)} is stored as one flat "
                "list, which does not show how many values make a step. Give the Dataset a schema "
                "such as schema_from_tfds(folder), or one with RaggedFeature(dtype) for one value "
                "a step and FixedLenSequenceFeature(shape, dtype) for more.",
                key=key.request.key,
            )
    return _Steps(episodes, steps, cache), steps


def _index_file(
    episodes: Records, group: Array, locator: CellLocator, cache: Cache, progress: Progress
) -> EpisodeCells:
    """The cells of some episodes of one file, from the cache or else by reading them."""
    files, _, offsets = episodes.origins(group)
    file = episodes.files[files[0]]
    # The name differs for other episodes or keys. The cache adds the file's version.
    digest = hashlib.sha256(ascii([episodes.checksums, *locator.keys]).encode())
    digest.update(offsets.astype("<i8").tobytes())
    if cache.folder and file.access == "local":  # A changed file may have kept its size and time.
        ends = offsets + episodes.size_of(group) - CHECKSUM_BYTES
        digest.update(read_pieces(file, ends, CHECKSUM_BYTES))
    name = f"{_FORMAT}-{digest.hexdigest()[:32]}.npz"
    # An npz file has checksums, so a damaged index raises one of these.
    failures = OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile
    with suppress(*failures), np.load(io.BytesIO(cache.load(file, name))) as stored:
        found = EpisodeCells(stored["steps"], stored["cells"])
        progress.add(len(group))
        return found
    sizer = BlockSizer(max_records=locator.block_records, target_bytes=_BLOCK_BYTES)
    framing, parts = Framing(checks_payloads=episodes.checksums), []
    for result in decode_events(episodes.read(group, sizer), locator, framing, sizer):
        assert isinstance(result, tuple)  # This framing has damage raised.
        progress.add(len(result[0]))
        parts.append(result[1])
    found = EpisodeCells(*map(np.concatenate, zip(*parts, strict=True)))
    if cache.folder:
        np.savez(output := io.BytesIO(), **found._asdict())
        cache.store(file, name, output.getvalue())
    return found


class _Steps(Records):
    """Gives each step as a short episode. Its origin, as errors name it, is its episode's."""

    def __init__(self, episodes: Records, decoder: StepDecoder, cache: Cache) -> None:
        self._episodes, self._decoder = episodes, decoder
        self.files, self.checksums = episodes.files, episodes.checksums
        # The keys to read, by their place in `decoder.stored`.
        self._wanted = list(range(len(decoder.stored)))
        # Episode `i` has `_counts[i]` steps, and its cells start at `_cells[_first_cells[i]]`.
        self._counts, self._first_cells = np.empty((2, len(episodes)), np.int64)
        self._cells = self._make_index(cache)
        self._splits = splits_of(self._counts)

    def _make_index(self, cache: Cache) -> Array:
        episodes, locator = self._episodes, CellLocator(self._decoder)
        files, _, offsets = episodes.origins(everything := np.arange(len(episodes)))
        order = np.lexsort((offsets, files))
        groups = np.split(order, np.unique(files[order], return_index=True)[1])[1:]
        if cache.folder:
            # Ranks that start together then take different files, and find the rest in the cache.
            random.SystemRandom().shuffle(groups)
        largest = int(episodes.size_of(everything).max(initial=_BLOCK_BYTES))
        threads, cells = max(1, min(_MAX_THREADS, _PASS_BYTES // largest)), GrowingArray(CELL)
        progress = Progress(True, "found the steps of", SILENT_SECONDS)
        index = partial(_index_file, episodes, locator=locator, cache=cache, progress=progress)
        with progress, closing(ordered_map(index, groups, threads)) as results:
            for group, found in zip(groups, results, strict=True):
                splits = splits_of(cells_per_episode(locator.keys, found.steps))
                self._counts[group] = found.steps
                self._first_cells[group] = len(cells.array()) + splits[:-1]
                cells.extend(found.cells)
        return cells.array()

    def __len__(self) -> int:
        return int(self._splits[-1])

    @cached_property
    def mean_size(self) -> float:  # type: ignore[override]
        sample = np.arange(0, len(self), len(self) // 256 + 1)
        return float(self.size_of(sample).sum()) / max(1, len(sample))

    def only(self, keys: Collection[str]) -> _Steps:
        reader = copy(self)
        vars(reader).pop("mean_size", None)
        stored = self._decoder.stored
        reader._wanted = [n for n in self._wanted if stored[n][0].request.key in keys] or [0]
        return reader

    def size_of(self, numbers: Array) -> Array:
        cells = np.hstack(self._cell_numbers(*self._places(numbers)))
        return self._cells["length"][cells].clip(0).sum(axis=1, dtype=np.int64)  # type: ignore[no-any-return]

    def origins(self, numbers: Array) -> Origins:
        return self._episodes.origins(row_holding(self._splits, numbers))

    def read_block(self, numbers: Array) -> Iterator[Event]:
        episodes, steps = self._places(numbers)
        origins, by_key = self._episodes.origins(episodes), self._cell_numbers(episodes, steps)
        buffer, spans, is_changed = self._read_cells(np.hstack(by_key), origins)
        columns = splits_of(np.array([cells.shape[1] for cells in by_key]))
        keys = [self._decoder.stored[number][0] for number in self._wanted]
        cells = [(key, spans[:, columns[n] : columns[n + 1]]) for n, key in enumerate(keys)]
        flags = {
            name + PAD_SUFFIX: self._within(episodes, steps, window) != steps[:, None] + window
            for name, window in self._decoder.windows.items()
        }
        block = Block(*assemble(buffer, cells, flags, len(numbers)), self.files, *origins, steps)
        errors = {}
        for row in np.flatnonzero(is_changed.any(axis=1)).tolist():
            key = keys[row_holding(columns, is_changed[row].argmax())].request.key
            problem = (
                f"the bytes of {quoted(key)} for step {steps[row]} are not those that were "
                "indexed, so the file has been damaged or changed since."
            )
            errors[row] = block.locate(CorruptRecordError(problem, key=key), row)
            errors[row].kind, errors[row].size = "payload", int(block.payloads.lengths[row])
        return in_order(block, np.arange(len(block)), errors)

    def describe(self) -> str:
        return f"{self._episodes.describe()}, as {len(self)} steps"

    def _places(self, numbers: Array) -> tuple[Array, Array]:
        """The episode of each step, and its number within that."""
        episodes = row_holding(self._splits, numbers)
        return episodes, numbers.astype(np.int64) - self._splits[episodes]

    def _within(self, episodes: Array, steps: Array, window: tuple[int, ...]) -> Array:
        """The steps of each one's window. Past an episode's ends, the edge step repeats."""
        last = self._counts[episodes, None] - 1
        return np.minimum(np.maximum(steps[:, None] + window, 0), last)  # type: ignore[no-any-return]

    def _cell_numbers(self, episodes: Array, steps: Array) -> list[Array]:
        """For each wanted key, an array `[steps, window]` of places in the index's cells."""
        stored = self._decoder.stored
        firsts, counts = self._first_cells[episodes, None], self._counts[episodes, None]
        repeated = sum(key.storage == "repeated" for key, _ in stored)
        # An episode has one cell for each repeated key, and then one a step for each other key.
        by_key = [firsts + n for n in self._wanted if n < repeated]
        for n in self._wanted[len(by_key) :]:
            within = self._within(episodes, steps, stored[n][1])
            by_key.append(firsts + repeated + (n - repeated) * counts + within)
        return by_key

    def _read_cells(self, numbers: Array, origins: Origins) -> tuple[Bytes, Spans, Array]:
        """Read each cell once. Returns a buffer, and each cell's span and whether it changed."""
        distinct, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
        cells, rows = self._cells[distinct], firsts // numbers.shape[1]
        files, lengths = origins.files[rows], cells["length"].astype(np.int64)
        stored = Spans(origins.offsets[rows] + HEADER_BYTES + cells["start"], lengths)
        order = np.lexsort((stored.starts, files))
        order = order[lengths[order] > 0]
        starts, is_changed = np.zeros(len(cells), np.int64), np.zeros(len(cells), bool)
        buffer, starts[order] = read_spans(self.files, files[order], stored[order])
        spans = Spans(starts, lengths)
        is_changed[order] = checksums(buffer, spans[order]) != cells["crc"][order]
        places = places.reshape(numbers.shape)
        return buffer, spans[places], is_changed[places]
