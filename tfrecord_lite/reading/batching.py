"""The batch step: slicing and joining decoded blocks into batches.

A *run* is decoded records that make one or more full batches, or one short batch. Runs are sliced
only when their batches are used, since a block can hold tens of thousands of small batches.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ..codec.decode.decoder import Decoded, Decoder, concatenate
from ..errors import TFRecordError
from ..order.division import UNCOUNTED


class Batcher:
    """Collects decoded blocks, and returns the runs that each one completes.

    After the number of `full_batches`, if that is known, come batches of the `last_sizes`.
    """

    def __init__(
        self,
        decoder: Decoder,
        batch_size: int,
        full_batches: int = UNCOUNTED,
        last_sizes: Sequence[int] = (),
    ) -> None:
        self._decoder, self._batch_size = decoder, batch_size
        self._full_batches, self._last_sizes = full_batches, list(last_sizes)
        # The records of the unfinished batch, and their number with those that were skipped.
        self._unfinished: list[Decoded] = []
        self._filled = 0

    def add(self, block: Decoded) -> list[Decoded]:
        runs, start = [], 0
        while rest := len(block) - start:
            whole = 0 if self._filled else min(self._full_batches, rest // self._batch_size)
            count = whole * self._batch_size or min(rest, self._size - self._filled)
            records, start = block[start : start + count], start + count
            if whole:
                runs.append(records)
                self._full_batches -= whole
            else:
                self._unfinished.append(records)
                runs += self._advance(count)
        return runs

    def skip(self) -> list[Decoded]:
        """Pass over one record. Its batch will be short, and may be empty."""
        return self._advance(1)

    def skip_rest(self) -> list[Decoded]:
        """Pass over all the records that are still to come."""
        batches = range(self._full_batches + len(self._last_sizes))
        return [run for _ in batches for run in self._advance(self._size - self._filled)]

    def finish(self) -> list[Decoded]:
        """The short batch that is left, if there is one."""
        return [self._join()] if self._unfinished else []

    @property
    def _size(self) -> int:
        return self._batch_size if self._full_batches else self._last_sizes[0]

    def _advance(self, count: int) -> list[Decoded]:
        self._filled += count
        if self._filled < self._size:
            return []
        if self._full_batches:
            self._full_batches -= 1
        else:
            del self._last_sizes[0]
        return [self._join()]

    def _join(self) -> Decoded:
        parts, self._unfinished, self._filled = self._unfinished, [], 0
        return concatenate(parts or [self._decoder.empty()])


def slice_runs(runs: Iterable[Decoded], batch_size: int) -> Iterator[Decoded]:
    """The batches of the runs. An empty run is one empty batch."""
    for run in runs:
        if len(run) <= batch_size:
            yield run
        else:
            for start in range(0, len(run), batch_size):
                yield run[start : start + batch_size]


def in_batches(
    blocks: Iterable[Decoded], decoder: Decoder, batch_size: int, drop_last: bool
) -> Iterator[Decoded]:
    """The batches of the blocks. The valid records before an error come out before it is raised."""
    batcher, failure = Batcher(decoder, batch_size), None
    try:
        for block in blocks:
            yield from slice_runs(batcher.add(block), batch_size)
    except TFRecordError as error:
        failure = error
    if not drop_last:
        yield from batcher.finish()
    if failure:
        raise failure
