"""Opening what a loader is given: files, a `Dataset`, or a weighted list of either."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..arguments import to_weights
from ..codec.decode.decoder import Decoder
from ..errors import CorruptRecordError, SchemaError, quoted
from ..inference.schemas import decoder_for
from ..order.records import OrderRules
from ..records.block_size import BlockSizer
from ..records.cache import Cache
from ..records.decoding import decode_events
from ..records.file_map import GrowingArray
from ..records.frame_reader import Framing
from ..records.numbered import Concatenation, Records, fingerprint
from ..records.opening import open_records, records_if_they_fit
from ..schema.dtypes import Array
from ..schema.ragged import Ragged
from ..storage.files import SourceFile, State
from .collate import Collator, Transform
from .dataset import Dataset
from .epochs import can_seek, require_repeatable
from .indexed_source import IndexedSource
from .mixtures import _MixtureDecoder, mix
from .options import Settings, SourceOptions


@dataclass
class StreamedFiles:
    """Files that a loader reads from start to end."""

    files: Sequence[SourceFile]
    decoder: Decoder

    def collator(self, transform: Transform | None, **options: Any) -> Collator:
        return mix([(self.files, self.decoder, None)], None, transform, Framing(), **options)

    def describe(self) -> dict[str, Any]:
        return {"files": fingerprint(self.files), "records": None}

    def to_state(self) -> State:
        files = self.files
        return {"files": files, "decoder": self.decoder}


@dataclass
class IndexedSources:
    """Sources whose records a loader fetches by number.

    Attributes:
        parts: One source, or those of a mixture that have a weight above 0.
        weights: The share of each, if it is a mixture.
        length_key: The key by which batches are grouped, if any.
        lengths: That key's length in each record of each part.
        damage: What was found while mapping the files, and so will not be found again.
    """

    parts: Sequence[IndexedSource]
    weights: list[float] | None = None
    length_key: str | None = None
    lengths: list[Array] | None = None
    damage: list[CorruptRecordError] = field(default_factory=list)
    numbers: list[int] | None = None

    @cached_property
    def records(self) -> Records:
        records = [part.records for part in self.parts]
        return records[0] if len(records) == 1 else Concatenation(records)

    @property
    def files(self) -> Sequence[SourceFile]:
        return self.records.files

    @cached_property
    def decoder(self) -> Decoder:
        first, *others = self.parts
        if all(first.decoder.is_like(p.decoder) and first.transform == p.transform for p in others):
            return first.decoder
        assert isinstance(self.records, Concatenation)
        return _MixtureDecoder([part.decoder for part in self.parts], self.records.part_of_file)

    def collator(self, transform: Transform | None, **options: Any) -> Collator:
        parts = [(part.records, part.decoder, part.transform) for part in self.parts]
        part_of_file = getattr(self.records, "part_of_file", None)
        return mix(parts, part_of_file, transform, Framing(), numbers=self.numbers, **options)

    def order_rules(self, batch_size: int) -> OrderRules:
        sizes = [len(part.records) for part in self.parts]
        return OrderRules(sizes, self.weights, self.lengths, batch_size)

    def describe(self) -> dict[str, Any]:
        return {
            "files": self.records.describe(),
            "records": len(self.records),
            "weights": self.weights,
            "group_by_length": self.length_key,
        }

    def to_state(self) -> State:
        plain = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return plain | {"parts": [part.to_state() for part in self.parts]}


LoaderSource = StreamedFiles | IndexedSources


def source_from_state(state: State) -> LoaderSource:
    if "parts" in state:
        parts = list(map(IndexedSource.from_state, state["parts"]))
        arguments: State = state | {"parts": parts}
        return IndexedSources(**arguments)
    files = state["files"]
    return StreamedFiles(files, state["decoder"])


@dataclass
class SourceOpener:
    """Holds the loader's arguments that say how files are opened and decoded."""

    schema: Any
    settings: Settings
    sample: int | None
    cache: Cache
    _damage: list[CorruptRecordError] = field(default_factory=list)

    def open(
        self, source: Any, weights: Any, length_key: str | None, transform: Transform | None
    ) -> LoaderSource:
        if not (length_key is None or isinstance(length_key, str)):
            raise TypeError(f"group_by_length is the name of a key, not {length_key!r}")
        if weights is None and length_key is None and not isinstance(source, Dataset):
            return self._open_plain(source)
        sources = [source] if weights is None else _sources_of_mixture(source)
        shares = to_weights([1] if weights is None else weights, len(sources), "sources")
        self._refuse_unused_options(sources)
        parts = {
            n: self._open_indexed(sources[n], n, weights) for n in shares.nonzero()[0].tolist()
        }
        opened = IndexedSources(
            list(parts.values()), None, length_key, None, self._damage, list(parts)
        )
        if weights is not None:
            # Rounded, so that [1, 3] and [0.1, 0.3] are the same weights to a saved state.
            opened.weights = [float(f"{share:.12g}") for share in shares[shares > 0] / shares.sum()]
        if length_key is not None:
            opened.lengths = [self._lengths(part, length_key) for part in opened.parts]
        return opened

    def _open_plain(self, source: Any) -> LoaderSource:
        """Files that are simply gone through, which need not be able to seek."""
        if isinstance(source, list | tuple) and any(isinstance(each, Dataset) for each in source):
            raise TypeError("a list of Datasets is a mixture, so give weights=, one for each")
        files, decoder = self._files_and_decoder(source)
        if not can_seek(files, self.settings):
            return StreamedFiles(files, decoder)
        records = records_if_they_fit(files, self.settings.framing, self.cache, self._note_damage)
        assert records is not None
        return IndexedSources([IndexedSource(records, decoder)], damage=self._damage)

    def _open_indexed(self, source: Any, number: int, weights: Any) -> IndexedSource:
        if isinstance(source, Dataset):
            opened = _source_of_dataset(source)
        else:
            files, decoder = self._files_and_decoder(source)
            records = open_records(files, self.settings.framing, self.cache, self._note_damage)
            opened = IndexedSource(records, decoder)
        if not len(opened.records):
            which = "the source" if weights is None else f"source {number}"
            raise ValueError(f"{which} is empty: it has no record to put in a batch")
        return opened

    def _files_and_decoder(self, source: Any) -> tuple[list[SourceFile], Decoder]:
        files = self.settings.files(source, self.cache)
        decoder = decoder_for(files, self.schema, self.settings.framing, self.sample)
        require_repeatable(files, "a loader")
        for file in files:  # Each epoch's workers are new, and must read the same version.
            file.pin_version()
        return files, decoder

    def _note_damage(self, error: CorruptRecordError) -> None:
        if not self.settings.skips:
            raise error
        self._damage.append(error)

    def _refuse_unused_options(self, sources: list[Any]) -> None:
        if self.settings.shuffle_buffer is not None:
            raise ValueError(
                "shuffle_buffer is for streamed files. A Dataset, a mixture and length groups are "
                "shuffled over all their records: pass shuffle=True."
            )
        if all(isinstance(source, Dataset) for source in sources):
            names, defaults = [*SourceOptions.__annotations__, "checksums"], Settings()
            given = [n for n in names if getattr(self.settings, n) != getattr(defaults, n)]
            if given := given + ["schema"] * (self.schema is not None):
                raise ValueError(f"a Dataset is open already: give {given[0]} to Dataset(...)")

    def _lengths(self, source: IndexedSource, key: str) -> Array:
        """One pass that decodes the key alone. A record that will be skipped has length 0."""
        source, lengths = source.only([key]), GrowingArray(np.uint32)
        sizer = BlockSizer(max_records=source.decoder.block_records)
        settings = replace(self.settings, checksums=source.records.checksums)
        results = decode_events(
            source.fetch(None, sizer),
            source.decoder,
            settings.framing,
            sizer,
            threads=settings.threads,
        )
        with closing(results):
            for result in results:
                if isinstance(result, CorruptRecordError):
                    lengths.extend(np.zeros(1))
                else:
                    lengths.extend(_lengths_of(result[1].columns[0], key))
        return lengths.array()


def _sources_of_mixture(source: Any) -> list[Any]:
    is_one = isinstance(source, str | bytes | Dataset | Mapping) or hasattr(source, "read")
    if is_one or not isinstance(source, Iterable) or isinstance(source, set | frozenset):
        raise TypeError("with weights, the source is a list with a source or Dataset for each")
    if not (sources := list(source)):
        raise ValueError("the list of sources is empty")
    return sources


def _source_of_dataset(dataset: Dataset) -> IndexedSource:
    for method in "__getitem__", "__getitems__", "__len__":
        if getattr(type(dataset), method) is not getattr(Dataset, method):
            raise TypeError(
                f"the loader reads a Dataset in blocks, and would bypass {type(dataset).__name__}."
                f"{method}. Use a transform or a subset for it, or a DataLoader."
            )
    return dataset._source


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
