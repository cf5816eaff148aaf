"""`Dataset`: any record by its number."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..codec.decoder import Decoded, Decoder, concatenate
from ..errors import TFRecordError
from ..files.compression import compression_of
from ..files.handles import LocalFile, SourceFile
from ..files.pace import Pace
from ..files.sources import Location, Source, system_for
from ..schema.dtypes import Array
from ..schema.schema import SchemaLike
from .blocks import resized
from .cache import Cache
from .collate import Collator, Transform
from .damage import Reporter
from .decoding import decode_around_errors
from .inference import PayloadDecoder, decoder_for
from .options import CheckOptions, optional_number, to_settings
from .record_map import RecordMap, map_file

if TYPE_CHECKING:
    from typing_extensions import Unpack

_RECORDS_PER_STEP = 256


class Dataset:
    """Random access to the records of any number of files.

    `d[i]` is a record; `d[slice]`, `d[indices]` and `d[mask]` are batches. It pickles, holds no open
    file, and serves as a map-style dataset: `DataLoader(d, collate_fn=d.collate)`.

    `transform` maps each record. `schema=bytes` gives payloads of any type. `index` is the path of
    an index, or one per file; by default a sound one beside the file is used. Compressed files are
    inflated once into `cache_dir`, by default a temporary folder. With `on_error`, all checksums are
    checked at the start and damaged records get no number.
    """

    def __init__(
        self,
        source: Source,
        schema: SchemaLike | type[bytes] | None = None,
        *,
        transform: Transform | None = None,
        index: Location | Sequence[Location] | None = None,
        cache_dir: Location | None = None,
        sample: int | None = 1000,
        **options: Unpack[CheckOptions],
    ) -> None:
        settings = to_settings(options, CheckOptions)
        sample = optional_number("sample", sample, least=1)
        self._files, self._framing = settings.files(source), settings.framing
        self._indexes = _index_files(index, self._files, settings.storage_options)
        self._decoder: Decoder = (
            PayloadDecoder()
            if schema is bytes
            else decoder_for(self._files, schema, settings, sample)
        )
        self._collator, self._cache = Collator(self._decoder, transform), Cache(cache_dir)
        with Reporter(settings.on_error) as report:
            self._records = self._map(report)

    def _map(self, report: Reporter) -> RecordMap:
        framing, readable, maps = self._framing, [], []
        in_place = replace(
            framing, compression="", checks_payloads=framing.recovers and framing.checks_payloads
        )
        for file, index in zip(self._files, self._indexes, strict=True):
            if file.can_travel and not compression_of(file, framing.compression):
                found = map_file(file, in_place, report, index)
            else:
                file, found = self._cache.plain_copy(file, framing, report)
            readable.append(file)
            maps.append(found)
        return RecordMap(
            readable, [file.name for file in self._files], maps, framing.checks_payloads
        )

    def __getstate__(self) -> dict[str, Any]:
        pairs = zip(self._files, self._records.files, strict=True)
        return {**vars(self), "_files": [file if file.can_travel else copy for file, copy in pairs]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A temporary copy goes with the Dataset that made it.
        for number, (file, copy) in enumerate(zip(self._files, self._records.files, strict=True)):
            if file is not copy and isinstance(copy, LocalFile) and not os.path.exists(copy.path):
                self._records.files[number] = self._cache.plain_copy(
                    file, self._framing, lambda error: None
                )[0]

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} records in {len(self._files):,} file(s)>"

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _RECORDS_PER_STEP):
            for part in self._parts(np.arange(start, min(start + _RECORDS_PER_STEP, len(self)))):
                yield from self._collator.records(part)

    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> Any:
        if isinstance(index, slice):
            return self._collator.batch(self._decode(np.arange(*index.indices(len(self)))))
        if np.ndim(index) == 0:
            return self.__getitems__([operator.index(index)])[0]  # type: ignore[arg-type]
        return self._collator.batch(self._decode(self._checked(index)))

    def __getitems__(self, indices: Sequence[int] | Array) -> list[Any]:
        """A list of records, read and decoded together. A DataLoader calls this."""
        return self._collator.records(self._decode(self._checked(indices)))

    def collate(self, records: Sequence[Any]) -> Any:
        """Stack records into a batch."""
        return self._collator(records)

    def _checked(self, indices: Any) -> Array:
        array = np.asarray(indices)
        if array.dtype == bool and array.shape == (len(self),):
            return array.nonzero()[0]
        if array.dtype == object and all(isinstance(item, int) for item in array.flat):
            raise IndexError(f"an index is out of range for {len(self):,} records")
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise IndexError(
                "an index is an int, a slice, a list of ints, or a mask with one bool per record"
            )
        for extreme in (int(array.min()), int(array.max())) if array.size else ():
            if not -len(self) <= extreme < len(self):
                raise IndexError(f"index {extreme} is out of range for {len(self):,} records")
        return array.astype(np.int64) % max(1, len(self))

    def _decode(self, indices: Array) -> Decoded:
        return concatenate(list(self._parts(indices)) or [self._decoder.empty()])

    def _parts(self, indices: Array) -> Iterator[Decoded]:
        if len(indices) == 1:
            events = self._records.read(indices)
        else:
            events = resized(
                self._records.read_in_blocks(indices, Pace()), self._decoder.block_records
            )
        for event in events:
            for result in decode_around_errors(self._decoder, event, skips=False):
                if isinstance(result, TFRecordError):
                    raise result
                yield result[1]


def _index_files(
    index: Any, files: list[SourceFile], storage_options: Any
) -> list[SourceFile | None]:
    if index is None:
        return [None] * len(files)
    names = [index] if isinstance(index, str | os.PathLike) else list(index)
    if len(names) != len(files):
        raise ValueError(f"give one index for each of the {len(files)} files, not {len(names)}")
    return [system_for(name, storage_options).file(name) for name in map(os.fsdecode, names)]
