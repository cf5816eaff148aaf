"""`IndexedSource`: records by number, with their decoder and transform. A `Dataset` wraps one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..codec.decode.decoder import Decoded, Decoder
from ..codec.wire.frames import CHECKSUM_BYTES, HEADER_BYTES
from ..errors import SchemaError, did_you_mean, listing, quoted
from ..order.division import every_nth
from ..records.block_size import BLOCK_RECORDS, BlockSizer
from ..records.blocks import Event
from ..records.cache import Cache
from ..records.numbered import Records
from ..records.steps import open_steps
from ..schema.dtypes import Array
from ..storage.files import State
from .collate import Transform
from .options import Settings
from .pipeline import decode_blocks


@dataclass(frozen=True)
class IndexedSource:
    records: Records
    decoder: Decoder
    transform: Transform | None = None

    def select(self, numbers: Array) -> IndexedSource:
        return replace(self, records=self.records.select(numbers))

    def only(self, keys: Sequence[str]) -> IndexedSource:
        """The same records, with no transform, of which only these keys are decoded."""
        names = [column.name for column in self.decoder.columns]
        for key in keys:
            if key not in names:
                raise SchemaError(
                    f"the schema has no key {quoted(key)}. It has {listing(names) or 'none'}."
                    f"{did_you_mean(key, names)}",
                    key=key,
                )
        decoder = self.decoder.only(keys)
        stored = {request.key for column in decoder.columns for request in column.requests()}
        return IndexedSource(self.records.only(stored), decoder)

    def steps(self, offsets: Any, prefix: str, cache: Cache) -> IndexedSource:
        """The steps of these records, which are read once unless the cache has their index."""
        records, decoder = open_steps(self.records, self.decoder, offsets, prefix, cache)
        return IndexedSource(records, decoder, self.transform)

    def decode(self, indices: Array | None = None) -> Iterator[Decoded]:
        """These records, or else all of them, in blocks. Damage is raised."""
        large_records = self.decoder.for_large_records()
        sizer = BlockSizer(max_records=self.decoder.block_records, large_records=large_records)
        settings = Settings(checksums=self.records.checksums)
        return decode_blocks(self.fetch(indices, sizer), self.decoder, settings, sizer)

    def try_record(self, index: int) -> Any:
        """One record by the short path, before any transform, or None if it needs `decode`."""
        if (frame := self.records.read_frame(index)) is None:
            return None
        return self.decoder.decode_record(frame, HEADER_BYTES, len(frame) - CHECKSUM_BYTES)

    def fetch(self, indices: Array | None, sizer: BlockSizer) -> Iterator[Event]:
        """These records, or else all of them, as blocks for `decode_events`."""
        everything = every_nth(0, 1, len(self.records), BLOCK_RECORDS)
        for some in everything if indices is None else [indices]:
            yield from self.records.read(some, sizer)

    def to_state(self) -> State:
        """Builtins, NumPy arrays, a `Schema` and the user's transform."""
        records, decoder = self.records, self.decoder
        return {"records": records, "decoder": decoder, "transform": self.transform}

    @classmethod
    def from_state(cls, state: State) -> IndexedSource:
        """No file is read."""
        decoder = state["decoder"]
        return cls(state["records"], decoder, state["transform"])
