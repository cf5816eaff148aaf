"""`Dataset`: any record by its number."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from ..codec.decode.decoder import Decoded, concatenate
from ..codec.wire.frames import CHECKSUM_BYTES, HEADER_BYTES
from ..errors import plural
from ..inference.schemas import checked_schema
from ..limits import optional_number, whole_number
from ..order.shuffling import random_parts
from ..records.decoding import decode_events, sizer_for
from ..records.finding import system_for
from ..records.frame_reader import Framing
from ..records.numbered import Records, concatenated
from ..records.steps import open_steps
from ..schema.dtypes import Array
from ..schema.schema import Schema, SchemaLike
from ..storage.files import File, Location
from .collate import Collator, empty, require_callable, to_keys
from .options import DatasetOptions, ErrorHandler, to_settings
from .sources import AnySource, DatasetBase, Part, Transform, open_part, open_source

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from typing_extensions import Unpack

_KINDS_OF_INDEX = "an index is an int, a slice, a list of ints, or a mask with one bool per record"
# Up to this many records, reading and decoding each alone is faster than making a block of them.
_FEW_RECORDS = 4


class Dataset(DatasetBase):
    """Random access to the records of any number of files.

    `d[i]` is a record; `d[slice]`, `d[indices]` and `d[mask]` are batches. It keeps 12 bytes for
    each record and no open file, and serves as a map-style dataset: `DataLoader(d,
    collate_fn=d.collate)`. It can be pickled for worker processes, but not for storage.

    Args:
        source: As for `read`. Datasets in a list need the same schema and transform.
        schema: As for `read_batches`; or a protobuf message class, or `bytes` for raw payloads.
        transform: Maps each record.
        index: The path of an index, or one for each file. By default, a valid index beside a file
            is used, and none is needed.
        cache_dir: As for `read`. Compressed files and pipes are always copied, whatever their size.
            Plain remote files are copied if this is given and they fit in `max_cache_bytes`, and
            are otherwise read by range.
        sample: As for `read_batches`.
        ragged: As for `read_batches`.
        **options: Those of `read` from `compression` to `origin`. With `on_error`, all checksums
            are checked at the start, and damaged records get no number. A payload that has valid
            checksums but does not parse still raises when it is read.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.

    Example:
        >>> dataset = tfr.Dataset("train.tfrecord")
        >>> len(dataset), dataset[7]["name"]
        (100, b'n7')
        >>> dataset[[7, 3]]["label"]
        array([2, 3])
    """

    def __init__(  # type: ignore[misc]  # `cache_dir` is an option too.
        self,
        source: AnySource,
        schema: SchemaLike | type[bytes | Message] | None = None,
        *,
        transform: Transform | None = None,
        index: Location | Sequence[Location] | None = None,
        cache_dir: Location | None = None,
        sample: int | None = 1000,
        ragged: Sequence[str] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        settings = to_settings({"cache_dir": cache_dir, **options}, DatasetOptions)
        sample = optional_number("sample", sample, least=1)
        require_callable("transform", transform)
        self._cache, opened = settings.cache, open_source(source, settings)
        schema = checked_schema(schema, payloads=True)
        if isinstance(opened.data, Records):
            part = _joined([part.with_schema(schema) for part in opened.parts], transform)
        else:
            indexes = _index_files(index, opened.data, settings.storage_options)
            # Damage is skipped while the files are mapped. After that, every number has its record.
            with ErrorHandler(settings.on_error) as report:
                part = open_part(opened.data, schema, settings, sample, report, indexes=indexes)
        transform = part.transform if transform is None else transform
        ragged = [*part.ragged, *to_keys(ragged)]
        self._use(part._replace(transform=transform, origin=settings.origin, ragged=ragged))

    def _use(self, part: Part) -> None:
        self._part, self._size = part, len(part.records)
        files = part.records.files
        partitions = {key for file in files for key in file.partitions}
        needs_blocks = part.origin or any(map(part.decoder.wants, partitions))  # They add the keys.
        is_local = all(file.access == "local" for file in files)
        self._has_short_path = part.records.are_frames and is_local and not needs_blocks
        self._collator = Collator([part])

    def _with(self, **changes: Any) -> Dataset:
        """A dataset of the same class, with any attributes that a subclass has added."""
        dataset = copy(self)
        dataset._use(self._part._replace(**changes))
        return dataset

    @property
    def schema(self) -> Schema | None:
        """The `Schema` that was given or inferred, or None for payloads and protobuf messages.

        It describes the records before any `transform`.

        Example:
            >>> tfr.Dataset("train.tfrecord").schema["tokens"] == tfr.RaggedFeature("int64")
            True
        """
        return self._part.decoder.schema

    def __repr__(self) -> str:
        files = plural(len(self._part.records.files), "file")
        return f"<Dataset of {plural(len(self), 'record')} in {files}>"

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        for block in self._part.decoded():
            yield from self._collator.records(block)

    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> Any:
        if type(index) is not int:
            if isinstance(index, slice) or np.ndim(index):
                return self._collator.batch(self._decode(self._checked(index)))
            index = _to_integer(index)
        if not 0 <= index < self._size:
            index = self._checked([index]).item()
        return self._record(index)

    def _record(self, number: int) -> Any:
        """One record by the short path, which leaves anything unusual to the path for blocks."""
        part = self._part
        if self._has_short_path and (frame := part.records.read_frame(number)) is not None:
            record = part.decoder.decode_record(frame, HEADER_BYTES, len(frame) - CHECKSUM_BYTES)
            if record is not None:
                return record if part.transform is None else self._collator.transformed(record)
        return next(self._collator.records(self._decode(np.array([number]))))

    def __getitems__(self, indices: Sequence[int] | Array) -> list[Any]:
        """A list of records, read and decoded together. A DataLoader calls this."""
        numbers = self._checked(indices)
        if self._has_short_path and len(numbers) <= _FEW_RECORDS:
            return list(map(self._record, numbers.tolist()))
        return list(self._collator.records(self._decode(numbers)))

    def collate(self, records: Sequence[Any]) -> Any:
        """Stack records into a batch.

        Args:
            records: Records of this dataset, after any transform.

        Returns:
            A dict of NumPy columns, as `dataset[indices]` gives.

        Raises:
            SchemaError: If only some of the records have a key.

        Example:
            >>> dataset = tfr.Dataset("train.tfrecord")
            >>> dataset.collate([dataset[1], dataset[2]])["tokens"].to_list()
            [[0, 1], [0, 1, 2]]
        """
        return self._collator(records)

    def select(self, indices: slice | Sequence[int] | Array) -> Dataset:
        """Return a dataset of some of these records, without reading any.

        Args:
            indices: Record numbers, a slice or a boolean mask. Numbers may repeat.

        Returns:
            A `Dataset` with the same schema and transform, in the order of `indices`.

        Raises:
            IndexError: If a number is out of range, or a mask has another length.

        Example:
            >>> subset = tfr.Dataset("train.tfrecord").select([7, 2])
            >>> len(subset), subset[0]["name"]
            (2, b'n7')
        """
        return self._with(records=self._part.records.select(self._checked(indices)))

    def filter(
        self, function: Callable[[Any], Any], keys: str | Sequence[str] | None = None
    ) -> Dataset:
        """Return a dataset of the records that a function keeps. It reads all records once.

        Args:
            function: Takes a batch, and returns one bool for each of its records. The batch has
                the stored values, before any `transform`.
            keys: The keys that the function needs. Only these are decoded. By default, all are.

        Returns:
            A `Dataset` with the same schema and transform. It may be empty.

        Raises:
            ValueError: If the function does not return one bool for each record.
            SchemaError: If the schema lacks one of the keys.

        Example:
            >>> dataset = tfr.Dataset("train.tfrecord")
            >>> len(dataset.filter(lambda batch: batch["label"] == 0, keys=["label"]))
            20
        """
        require_callable("the filter", function)
        part = self._part
        if keys is not None:
            keys = [keys] if isinstance(keys, str) else keys
            part = part.only([k for k in keys if not (part.origin and k.startswith("origin:"))])
        to_batch = Collator([part._replace(transform=None)]).batch
        masks = [_to_mask(function(to_batch(block)), len(block)) for block in part.decoded()]
        return self.select(np.concatenate([np.zeros(0, bool), *masks]))

    def random_split(self, fractions: Sequence[float], seed: int = 0) -> list[Dataset]:
        """Divide the records at random among several datasets, without reading any.

        Args:
            fractions: The share of each dataset. They sum to 1.
            seed: The same seed divides the same records in the same way, on every machine.

        Returns:
            A `Dataset` for each fraction. Each record is in one of them, and they keep their order.

        Raises:
            ValueError: If the fractions do not sum to 1, or one of them would get no record.

        Example:
            >>> train, validation = tfr.Dataset("train.tfrecord").random_split([0.9, 0.1])
            >>> len(train), len(validation)
            (90, 10)
        """
        sizes, seed = _part_sizes(fractions, len(self)), whole_number("seed", seed, least=None)
        return [self._with(records=self._part.records.select(n)) for n in random_parts(sizes, seed)]

    def steps(
        self, offsets: Mapping[str, Iterable[int]] | None = None, prefix: str = "steps"
    ) -> Dataset:
        """Return a dataset with one item for each step of each record, such as an RLDS episode.

        The records are read once to index their steps, unless `cache_dir` has that index. After
        that, a step reads only its own bytes. This dataset's `transform` is applied to each step.

        Args:
            offsets: Gives these keys a leading axis of steps, relative to the current one. Past an
                episode's ends the edge step repeats, and the bool array `"<key>:is_pad"` says so.
            prefix: The keys under `prefix/`, and feature lists, have steps. Other keys repeat.

        Returns:
            A `Dataset` of the steps of one record after another.

        Raises:
            SchemaError: If no key has steps, or the keys of a record disagree on how many. Also if
                the schema was inferred, unless only feature lists have steps.
            CorruptRecordError: If a record is damaged.

        Example:
            >>> with tfr.Writer("episodes.tfrecord") as writer:
            ...     writer.write({"task": 7, "steps/reward": [0.0, 0.5, 1.0]})
            >>> schema = {"steps/reward": tfr.RaggedFeature("float32")}
            >>> steps = tfr.Dataset("episodes.tfrecord", schema).steps({"steps/reward": [0, 1]})
            >>> len(steps), steps[2]["steps/reward"].tolist(), steps[2]["steps/reward:is_pad"]
            (3, [1.0, 1.0], array([False,  True]))
        """
        part = self._part
        records, decoder = open_steps(part.records, part.decoder, offsets, prefix, self._cache)
        return self._with(records=records, decoder=decoder)

    def _checked(self, indices: Any) -> Array:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(len(self)))
        array = np.asarray(indices)
        if array.dtype == bool and array.shape == (len(self),):
            return array.nonzero()[0]
        if array.dtype == object and all(isinstance(item, int) for item in array.flat):
            raise IndexError(f"an index is out of range for {len(self):,} records")
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise IndexError(_KINDS_OF_INDEX)
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not -len(self) <= extreme < len(self):
                raise IndexError(f"index {extreme} is out of range for {len(self):,} records")
        return array.astype(np.int64) % max(1, len(self))

    def _decode(self, numbers: Array) -> Decoded:
        records, decoder, origin = self._part.records, self._part.decoder, self._part.origin
        sizer, framing = sizer_for(decoder), Framing(checks_payloads=records.checksums)
        events = records.read(numbers, sizer)
        results: Any = decode_events(events, decoder, framing, sizer, origin=origin)
        return concatenate([decoded for _, decoded in results] or [empty(decoder, origin)])


def _joined(parts: list[Part], transform: Transform | None) -> Part:
    """One dataset of the records of several."""
    first = parts[0]
    if not all(map(first.is_like, parts[1:])):
        raise ValueError("to be joined into one, Datasets need the same schema and transform")
    if transform is not None and first.transform is not None:
        raise ValueError("these records have a transform already: give one that does both")
    return first._replace(records=concatenated([part.records for part in parts]))


def _to_integer(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        raise TypeError(f"{_KINDS_OF_INDEX}, not {index!r}") from None


def _to_mask(result: Any, records: int) -> Array:
    """Integers count too, since a flag is stored as 0 or 1."""
    mask = np.asarray(result)
    if mask.shape not in ((records,), (records, 1)) or mask.dtype.kind not in "biu":
        found = "None" if result is None else f"{mask.dtype} of shape {mask.shape}"
        raise ValueError(
            f"the filter was given a batch of {plural(records, 'record')} and must return one bool "
            f"for each, but it returned {found}"
        )
    return mask.reshape(-1) != 0


def _part_sizes(fractions: Sequence[float], records: int) -> list[int]:
    shares = np.array(fractions, float)
    if shares.ndim != 1 or not ((shares > 0).all() and abs(shares.sum() - 1) < 1e-6):
        raise ValueError(f"fractions must be above 0 and sum to 1, unlike {fractions!r}")
    sizes = np.diff(np.rint(shares.cumsum()[:-1] * records), prepend=0, append=records).astype(int)
    if sizes.min() <= 0:
        raise ValueError(
            f"the fraction {shares[sizes.argmin()]:g} of {plural(records, 'record')} is empty"
        )
    return sizes.tolist()


def _index_files(index: Any, files: Sequence[File], storage_options: Any) -> list[File]:
    if index is None:
        return []
    names = [index] if isinstance(index, str | os.PathLike) else list(index)
    if len(names) != len(files):
        raise ValueError(f"give one index for each of the {len(files)} files, not {len(names)}")
    return [system_for(name, storage_options).file(name) for name in map(os.fsdecode, names)]
