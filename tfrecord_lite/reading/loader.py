"""`Loader`: exact epochs that can resume from any step, as NumPy batches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..errors import CorruptRecordError, SchemaError, quoted
from ..inference.schemas import checked_schema
from ..limits import optional_number, whole_number
from ..order.epochs import EpochPlan, Schedule, Start
from ..order.shuffling import to_weights
from ..order.state import EpochTracker, Loop, restore_state, save_state
from ..progress import Progress
from ..records.frame_reader import OnDamage, raise_damage
from ..records.numbered import Records, concatenated, fingerprint
from ..schema.dtypes import Array
from ..schema.ragged import Ragged
from ..schema.schema import SchemaLike
from ..storage.parallel import ordered_map
from .collate import collator_for
from .options import ErrorHandler, LoaderOptions, Settings, to_settings
from .reader import Reader, slice_runs
from .sources import (
    AnySource,
    DatasetBase,
    OpenSource,
    Part,
    Transform,
    open_part,
    open_source,
    require_repeatable,
)

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from typing_extensions import Unpack

# The size of each batch, and the batch. Where all its records were skipped, 0 and None.
Steps: TypeAlias = Generator[tuple[int, Any]]


class Loader:
    """Batches for a training loop, with exact epochs, that can resume from any step.

    Each loop over it is one epoch, with a new order. One that is left early gives up the rest of
    its epoch, but a single look at the first batch, as in `next(iter(loader))`, does not count. On
    several ranks no such look counts, since one rank often takes it alone.

    Compressed and remote files are copied to plain local files first, if they fit in
    `max_cache_bytes`. Larger ones are streamed: they are then shuffled within windows, and resume
    in mid-epoch only with the same ranks, workers and batch size, by reading the epoch's earlier
    records again. Unless `steps_per_epoch` is given, they may first be read through to count them.

    Args:
        source: As for `read`. A `Dataset`, such as a subset, brings its schema and transform.
        schema: As for `read_batches`; or a protobuf message class, or `bytes` for raw payloads.
        batch_size: The number of records in a batch, on each rank.
        shuffle: Whether to shuffle each epoch.
        seed: Fixes the order of every epoch, and the draws that the transforms take from `random`,
            `numpy.random` and torch unless there are several `threads`. All ranks need the same.
        transform: Maps one NumPy record, before records are stacked.
        batch_transform: Maps a NumPy batch, after any `transform`.
        drop_last: Whether to give only full batches.
        equal_steps: Whether all ranks get the same number of batches. The last two steps share
            what is left, so that every record comes once. Where they cannot, as with a
            `batch_size` of 1, a shuffled loader leaves out fewer than `world_size` records at
            random, and an unshuffled one refuses. A record that `on_error` skips is made up for by
            repeating a valid one; without `equal_steps` it leaves its batch short.
        rank: Which of the ranks this process is.
        world_size: The number of ranks. Each makes a loader with the same source and seed.
        weights: Makes a mixture. The source is then a list with a source for each weight, and an
            epoch has as many records as they have together. Each source goes on in the next epoch
            where it stopped, and repeats no record before it has given them all.
        steps_per_epoch: Makes an epoch this many full batches on every rank. Each epoch goes on
            where the last one stopped, and no record comes again before all have come. Streamed
            files need no counting then, and the promise holds within each stream.
        group_by_length: A key: a list, a string, or a whole number that states the length. Records
            are sorted by it in pools of 50 batches, which are then shuffled. The key is read
            once, when the loader is made. In a mixture, each batch is then of one source.
        stack: With False, a batch is a list of records.
        ragged: As for `read_batches`.
        sample: As for `read_batches`.
        **options: Those of `read`, other than `shard` and `epochs`.

    Raises:
        ValueError: If an argument would make the order unrepeatable, such as `seed=None`.
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the schema, or a mixture's sources differ in columns.

    Example:
        >>> loader = tfr.Loader("train.tfrecord", batch_size=60)
        >>> [len(batch["label"]) for batch in loader]
        [60, 40]
    """

    # The processes that make batches, and the last state that was loaded with the start it gave.
    _workers = 1
    _loaded: tuple[Mapping[str, Any], Start | None] = {}, None

    def __init__(
        self,
        source: AnySource | Sequence[AnySource],
        schema: SchemaLike | type[bytes | Message] | None = None,
        *,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        drop_last: bool = False,
        equal_steps: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Sequence[float] | None = None,
        steps_per_epoch: int | None = None,
        group_by_length: str | None = None,
        stack: bool = True,
        ragged: Sequence[str] | None = None,
        sample: int | None = 1000,
        **options: Unpack[LoaderOptions],
    ) -> None:
        if seed is None:
            raise ValueError(
                "seed=None is refused: ranks, workers and a resumed run must agree on the order"
            )
        if "shard" in options:
            raise ValueError("shard is refused: records are divided by rank and world_size")
        if "epochs" in options:
            raise ValueError("epochs is refused: each pass is one epoch, so loop over it")
        settings = replace(to_settings(options, LoaderOptions), shuffle=shuffle, seed=seed)
        # A callable stays here, out of the reader, since it need not be picklable.
        self._on_error, settings.on_error = settings.on_error, "skip" if settings.skips else "raise"
        ranks = whole_number("world_size", 1 if world_size is None else world_size, least=1)
        if rank is None and ranks > 1:
            raise ValueError("world_size needs a rank: the number of this process, from 0")
        if not (rank := whole_number("rank", rank or 0)) < ranks:
            raise ValueError(f"rank {rank} is not below the world_size of {ranks}")
        batch_size = whole_number("batch_size", batch_size, least=1)
        steps_per_epoch = optional_number("steps_per_epoch", steps_per_epoch, least=1)
        division = Schedule(batch_size, ranks, bool(drop_last), bool(equal_steps))
        plan = EpochPlan(division, rank, settings.shuffle_seed, settings.limit, steps_per_epoch)
        if steps_per_epoch is not None and settings.limit is not None:
            raise ValueError("limit and steps_per_epoch both set an epoch's length: give one")
        if not (group_by_length is None or isinstance(group_by_length, str)):
            raise TypeError(f"group_by_length is the name of a key, not {group_by_length!r}")
        sample = optional_number("sample", sample, least=1)
        schema = checked_schema(schema, payloads=True)
        sources = _open_sources(source, weights, settings, plan)
        opened = next(iter(sources.values()))
        self._can_stream = weights is None and group_by_length is None and not opened.parts
        if self._can_stream:
            self._reader = Reader(opened.data, settings, plan)
            if self._reader.damage and not settings.skips:
                raise self._reader.damage[0]
            opened = OpenSource(self._reader.source)
        else:
            opened, damage = _by_number(sources, schema, settings, sample, plan, group_by_length)
            self._reader, schema = Reader(opened.data, settings, plan), None
            self._reader.damage = damage
        if steps_per_epoch is not None and plan.sizes == [0]:
            raise ValueError("the source is empty: it has no record to fill steps_per_epoch with")
        self._collator = collator_for(
            opened, settings, schema, sample, transform, batch_transform, ragged, stack
        )
        self._plan, self._tracker, self._length_key = plan, EpochTracker(plan), group_by_length

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        self._settle_rank()
        return self._reader.whole_epoch().steps(self._plan.rank)

    def set_epoch(self, epoch: int, *, skip_batches: int | None = None) -> None:
        """Choose the epoch of the next loop.

        Args:
            epoch: The loop begins at this epoch's start. Naming the present epoch keeps a
                position that `load_state_dict` restored.
            skip_batches: Begin after this many of the epoch's batches, without decoding them.
                It resumes a run that saved its step but not the loader's state. Nothing checks
                that the files, seed, batch size, ranks and workers are the same.

        Raises:
            ValueError: If a number is negative.

        Example:
            >>> loader = tfr.Loader("train.tfrecord", batch_size=16)
            >>> loader.set_epoch(3, skip_batches=len(loader) - 1)
            >>> len(list(loader))
            1
        """
        self._settle_rank()
        epoch, plan, tracker = whole_number("epoch", epoch), self._plan, self._tracker
        if skip_batches is None:
            return tracker.set_epoch(epoch)
        start = plan.start_of(epoch, tracker.present.start)
        self._reader.prepare(start, self._workers)  # The last steps depend on the count.
        position = plan.schedule(start).position_after(whole_number("skip_batches", skip_batches))
        tracker.move_to(start._replace(position=position))

    def state_dict(self) -> dict[str, Any]:
        """Save the place after the last batch that the loop received.

        Returns:
            JSON values, which are the same on all ranks at the same step. `"epoch"` is the epoch
            to go on with. A state from an epoch's last batch resumes with an empty loop, and then
            the next epoch.

        Example:
            >>> loader = tfr.Loader("train.tfrecord", batch_size=16)
            >>> first_batch = next(iter(loader))
            >>> loader.state_dict()["position"]
            16
        """
        self._settle_rank()
        loop = self._tracker.present
        position = loop.start.position if loop.position is None else loop.position
        return save_state(self._plan, self._choices, self._workers, loop.start, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop go on from a saved place.

        The files may have moved, since they are known by their names, sizes and, if they are
        local, their first and last KiB. To go on with other data, call `set_epoch` instead.

        Args:
            state: What `state_dict` returned, in this release or an earlier one, from a `Loader`
                or a `TFRecordLoader`.

        Raises:
            ValueError: If the state was saved for other files or another order.

        Example:
            >>> loader = tfr.Loader("train.tfrecord", batch_size=60)
            >>> first_batch = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> [len(batch["label"]) for batch in loader]
            [40]
        """
        self._settle_rank()
        start = restore_state(self._plan, self._choices, self._workers, state)
        self._tracker.move_to(start)
        self._loaded = dict(state), start

    def __iter__(self) -> Iterator[Any]:
        self._settle_rank()
        return self._batches(self._tracker.begin())

    def _batches(self, loop: Loop) -> Generator[Any]:
        try:
            self._reader.prepare(loop.start, self._workers)  # Here, and not in each worker.
            self._plan.require_no_loss(loop.start)
            schedule = self._plan.schedule(loop.start)
            with closing(self._reported(self._steps, loop.start)) as steps:
                for step, (size, batch) in enumerate(steps, 1):
                    if size:
                        self._tracker.advance(loop, schedule.position_after(step))
                        yield batch
            self._tracker.end(loop)
        finally:
            loop.is_open = False

    def _steps(self, start: Start, on_damage: OnDamage, *worker: int) -> Steps:
        reader, collator = self._reader, self._collator
        threads = 1 if collator.keeps_columns else reader.settings.threads
        # The generators are global, so threads cannot each have their own seed.
        seeds = reader.seeds(start, *worker) if threads == 1 else repeat(None)
        with closing(reader.runs(collator.decoder, start, on_damage, *worker)) as runs:
            batches = slice_runs(chain.from_iterable(runs), self._plan.division.batch_size)
            yield from ordered_map(collator.step, zip(batches, seeds, strict=False), threads)

    def _reported(self, make_steps: Callable[..., Steps], start: Start, *worker: int) -> Steps:
        """The steps that a function like `_steps` makes, with `progress` and `on_error`."""
        report, progress = ErrorHandler(self._on_error), Progress(self._reader.settings.progress)
        with report, progress, closing(make_steps(start, report, *worker)) as steps:
            for step in steps:
                progress.add(step[0])
                yield step

    @cached_property
    def _choices(self) -> dict[str, Any]:
        """What a saved state must agree on, apart from the plan."""
        reader, names = self._reader, ("seed", "shuffle", "shuffle_buffer")
        records = None if self._can_stream else reader.records
        files = fingerprint(reader.files) if records is None else records.describe()
        options = {name: getattr(reader.settings, name) for name in names}
        return {"files": files, **options, "group_by_length": self._length_key}

    def _settle_rank(self) -> None:
        """For a subclass whose rank may be known only after it is made."""


def _open_sources(
    source: Any, weights: Any, settings: Settings, plan: EpochPlan
) -> dict[int, OpenSource]:
    """Each source that has a weight above 0, by its place in the user's list."""
    sources = {0: source}
    if weights is not None:
        is_one = isinstance(source, str | bytes | DatasetBase | Mapping | set | frozenset)
        if is_one or hasattr(source, "read") or not isinstance(source, Iterable):
            raise TypeError("with weights, the source is a list with a source or Dataset for each")
        if not (listed := list(source)):
            raise ValueError("the list of sources is empty")
        shares = to_weights(weights, len(listed), "sources")
        # Rounded, so that [1, 3] and [0.1, 0.3] are the same weights to a saved state.
        plan.weights = [float(f"{share:.12g}") for share in shares[shares > 0] / shares.sum()]
        sources = {number: listed[number] for number in shares.nonzero()[0].tolist()}
    is_alone = all(isinstance(each, DatasetBase) for each in sources.values()) or weights is None
    opened = {n: open_source(each, settings, is_alone) for n, each in sources.items()}
    for each in opened.values():
        if not isinstance(each.data, Records):
            require_repeatable(each.data, "a loader")
            for file in each.data:  # Each epoch's workers are new, and must read the same version.
                file.pin_version()
    return opened


def _by_number(
    sources: dict[int, OpenSource],
    schema: Any,
    settings: Settings,
    sample: int | None,
    plan: EpochPlan,
    length_key: str | None,
) -> tuple[OpenSource, list[CorruptRecordError]]:
    """Join sources that cannot stream, and tell the plan their sizes. Also gives any damage."""
    is_for_datasets = all(source.parts for source in sources.values())
    damage: list[CorruptRecordError] = []
    note, by_source = damage.append if settings.skips else raise_damage, {}
    for number, source in sources.items():
        if isinstance(source.data, Records):
            parts = [p.with_schema(schema) if is_for_datasets else p for p in source.parts]
        else:
            parts = [open_part(source.data, schema, settings, sample, note, copies_remote=True)]
        if not any(len(part.records) for part in parts):
            which = "the source" if plan.weights is None else f"source {number}"
            raise ValueError(f"{which} is empty: it has no record to put in a batch")
        by_source[number] = [p._replace(place=number) for p in parts] if plan.weights else parts
    plan.sizes = [sum(len(part.records) for part in each) for each in by_source.values()]
    if key := length_key:
        plan.lengths = [_lengths(each, key, settings.skips) for each in by_source.values()]
    parts = [part for each in by_source.values() for part in each]
    return OpenSource(concatenated([part.records for part in parts]), parts), damage


def _lengths(parts: list[Part], key: str, skips: bool) -> Array:
    """One pass that decodes the key alone. A record that will be skipped has length 0."""
    lengths, zero = [np.zeros(0, np.uint32)], np.zeros(1, np.uint32)
    for part in (each.only([key]) for each in parts):
        for block in part.decoded((lambda _: lengths.append(zero)) if skips else "raise"):
            lengths.append(_lengths_of(block.columns[0], key).astype(np.uint32))
    return np.concatenate(lengths)


def _lengths_of(column: Array | Ragged, key: str) -> Array:
    if isinstance(column, Ragged):
        return column.lengths
    if column.ndim > 1 and column.shape[1:] != (1,):
        return np.full(len(column), column.shape[1])
    column = column.reshape(-1)
    if column.dtype == object:
        return np.fromiter(map(len, column), np.int64, len(column))
    if column.dtype.kind not in "iu":
        raise SchemaError(
            f"group_by_length needs a list, a string or a whole number, but {quoted(key)} is a "
            f"single {column.dtype}.",
            key=key,
        )
    return column.clip(0, None).astype(np.uint64).clip(0, np.iinfo(np.uint32).max)
