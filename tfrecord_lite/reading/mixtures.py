"""One collator for a loader's sources, which may differ in their schemas or transforms.

Sources that agree are decoded as one. Otherwise each record is decoded and transformed as its own
source says, and batches are stacked from single records.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from ..codec.decode.decoder import Decoded, Decoder
from ..codec.wire.spans import Bytes, Spans
from ..errors import SchemaError, TFRecordError, listing, quoted
from ..schema.dtypes import Array, object_array
from ..schema.ragged import Ragged, Sparse
from .collate import Collator, EmptyColumn, Trial, leaves, with_origin


class _MixtureDecoder(Decoder):
    """Gives two columns: the number of each record's source, and the record."""

    def __init__(self, decoders: Sequence[Decoder], source_of_file: Array) -> None:
        super().__init__([])
        self._decoders, self._source_of_file = decoders, source_of_file
        self.block_records = min(decoder.block_records for decoder in decoders)
        # The source of each payload. `for_files` sets it on a copy, so that threads may share this.
        self._sources = source_of_file[:0]

    def wants(self, key: str) -> bool:
        return any(decoder.wants(key) for decoder in self._decoders)

    def for_files(self, files: Array) -> _MixtureDecoder:
        decoder = copy(self)
        decoder._sources = self._source_of_file[files]
        return decoder

    def decode(self, buffer: Bytes, payloads: Spans) -> Decoded:
        records = np.empty(len(payloads), object)
        for decoder, places in self._by_source():
            try:
                decoded = decoder.decode(buffer, payloads[places])
            except TFRecordError as error:
                if error.record is not None:
                    error.record = int(places[error.record])
                raise
            records[places] = object_array(list(decoder.to_records(decoded)))
        return Decoded(len(payloads), [self._sources, records])

    def block_sizes(self, buffer: Bytes, payloads: Spans) -> Iterator[int]:
        """Cut wherever the decoder of any source would."""
        cuts = {0, len(payloads)}
        for decoder, places in self._by_source():
            ends = np.cumsum(list(decoder.block_sizes(buffer, payloads[places])))
            cuts.update(places[ends[:-1]].tolist())
        return iter(np.diff(sorted(cuts)).tolist())

    def _by_source(self) -> Iterator[tuple[Decoder, Array]]:
        for source in np.unique(self._sources).tolist():
            yield self._decoders[source], (self._sources == source).nonzero()[0]


class MixtureCollator(Collator):
    """Has each record transformed by its source's collator. Errors name sources by `places`."""

    def __init__(
        self, sources: list[Collator], places: Sequence[int], source_of_file: Array, **options: Any
    ) -> None:
        _require_same_columns(sources, places)
        decoder = _MixtureDecoder([source.decoder for source in sources], source_of_file)
        super().__init__(decoder, **options)
        self._sources, self._makes_records = sources, True

    def records(self, decoded: Decoded) -> Iterator[Any]:
        sources, records = decoded.columns
        # Copied, since a batch that is filled up after damage holds a record twice.
        for source, record in zip(sources, with_origin(map(copy, records), decoded), strict=True):
            yield self._sources[source].transformed(record)

    def trials(self) -> list[Trial]:
        return [trial for source in self._sources for trial in source.trials()]

    @cached_property
    def columns(self) -> dict[str, EmptyColumn]:
        """A key that varies in length in any source does so in the mixture."""
        columns: dict[str, EmptyColumn] = {}
        for source in self._sources:
            for name, empty in source.columns.items():
                if name not in columns or not isinstance(columns[name].values, Ragged):
                    columns[name] = empty
        return columns


def _require_same_columns(sources: list[Collator], places: Sequence[int]) -> None:
    """Compare a record of each source."""
    numbered = zip(places, sources, strict=True)
    found = [(n, _describe(each, *t)) for n, each in numbered for t in each.trials()[:1]]
    remedy = "Give them one schema, or make each a Dataset whose transform gives the same columns."
    for number, columns in found[1:]:
        first, expected = found[0]
        if odd := sorted(columns.keys() ^ expected.keys()):
            raise SchemaError(
                f"only one of the sources {first} and {number} has {listing(odd)}. {remedy}",
                key=odd[0],
            )
        for key, (kind, shape) in columns.items():
            expected_kind, expected_shape = expected[key]
            sizes = zip(shape, expected_shape, strict=False)
            is_other_size = any(None not in pair and pair[0] != pair[1] for pair in sizes)
            if (kind, len(shape)) != (expected_kind, len(expected_shape)) or is_other_size:
                raise SchemaError(
                    f"{quoted(key)} is {expected_kind} of shape {list(expected_shape)} in source "
                    f"{first}, but {kind} of shape {list(shape)} in source {number}. {remedy}",
                    key=key,
                )


def _describe(
    collator: Collator, before: Any, after: Any
) -> dict[str, tuple[str, Sequence[int | None]]]:
    """The type and shape of each value. A size is None unless the schema fixes it."""
    described: dict[str, tuple[str, Sequence[int | None]]] = {}
    for name, value in leaves(after):
        kind, dimensions = _kind_of(value)
        empty = collator.columns.get(name) if before.get(name) is value else None
        shape = empty.values.shape[1:] if empty and isinstance(empty.values, np.ndarray) else ()
        described[name] = kind, shape if len(shape) == dimensions else [None] * dimensions
    return described


def _kind_of(value: Any) -> tuple[str, int]:
    """The name of a value's type, and its number of dimensions."""
    if isinstance(value, Ragged | Sparse):
        return f"{type(value).__name__} {value.values.dtype}", 1
    if isinstance(value, int | float):
        value = np.asarray(value)
    if hasattr(value, "dtype"):
        return str(value.dtype).removeprefix("torch."), value.ndim
    return type(value).__name__, 0
