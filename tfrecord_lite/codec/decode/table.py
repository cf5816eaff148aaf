"""The second stage of decoding under a schema: the lists of the wanted keys, by key and record.

Columns say which keys they read with `KeyRequest`s. A `FeatureTable` scans one block into a table
with a row for each of those keys and a column for each record. A *cell* is the span of that key's
value in that record. Cells are decoded when a column asks for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ...errors import SchemaError, did_you_mean, listing, quoted
from ...schema.dtypes import KIND_NAMES, Kind
from ...schema.splits import row_holding, row_ids, splits_of
from ..wire.fields import raise_if_noncanonical
from ..wire.repeated import split_items
from ..wire.spans import Bytes, Offsets, Spans, to_bytes
from .lists import Lists, decode_if_simple, decode_lists, read_kinds
from .scan import Entries, KeyIndex, find_maps, have_same_layout, scan, scan_in_slices

ABSENT_LENGTH = -1
# Lists that a schema declares to be longer than this are worth a decoding call of their own.
_SHORT_LIST = 32
# Above this many entries per wanted entry, filter them with `KeyIndex.candidates` first.
_MOSTLY_UNWANTED = 3
# From this many records of one length, `have_same_layout` costs little compared with a scan.
_MIN_RECORDS_FOR_LAYOUT_CHECK = 512


class KeyRequest(NamedTuple):
    """A key that a column reads: its kind, its length if declared, and whether it has steps.

    With `ignore_empty_kind`, an empty list of any kind is accepted as one of this kind. Ints are
    decoded straight into `int_dtype` if they all fit it, and otherwise into int64.
    """

    key: str
    kind: Kind
    size: int | None = None
    has_steps: bool = False
    ignore_empty_kind: bool = False
    int_dtype: str = "int64"


class Steps(NamedTuple):
    """A decoded feature list. `lists` has a row per step, and the others a value per record."""

    lists: Lists
    counts: Offsets
    is_absent: np.ndarray


def encode_key(key: str) -> bytes:
    return key.encode(errors="surrogatepass")


class _KeyRows:
    """The wanted keys of one map: the table row of each, and an index to find them in a block."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        self.index = KeyIndex(list(map(encode_key, self.rows)))


class RequestedKeys:
    """The requests of all columns, prepared once for a schema. See `Decoder` for the flags."""

    def __init__(
        self, requests: Iterable[KeyRequest], is_inferred: bool, is_complete: bool
    ) -> None:
        self.is_inferred, self.is_complete = is_inferred, is_complete
        unique = list(dict.fromkeys(requests))
        self.features = _KeyRows(request.key for request in unique if not request.has_steps)
        self.feature_lists = _KeyRows(request.key for request in unique if request.has_steps)
        # For these, a record that has the key only in the other map is an error.
        self.in_one_map = self.features.rows.keys() ^ self.feature_lists.rows.keys()
        if is_inferred:
            self.in_one_map.clear()
        # Short lists of one kind are decoded together, to share the overhead of the NumPy calls.
        groups: dict[object, list[KeyRequest]] = {}
        for request in unique:
            if not request.has_steps:
                is_long = request.size is not None and request.size > _SHORT_LIST
                label = (
                    request.kind,
                    request.size == 1,
                    request.ignore_empty_kind,
                    request.int_dtype,
                )
                groups.setdefault(request if is_long else label, []).append(request)
        self.groups = {request: group for group in groups.values() for request in group}


class FeatureTable:
    """One scanned block. Errors count records from the start of the block."""

    def __init__(self, requested: RequestedKeys, buffer: Bytes, payloads: Spans) -> None:
        self.buffer, self.size = buffer, len(payloads)
        self._requested, self._payloads = requested, payloads
        self._feature_cells, self._feature_list_cells = self._find_cells()
        self._decoded: dict[KeyRequest, Lists] = {}
        self._require_right_maps()

    def _find_cells(self) -> list[Spans]:
        """The cells of the features, and those of the feature lists."""
        buffer, payloads = self.buffer, self._payloads
        wanted = self._requested.features, self._requested.feature_lists
        if self.size >= _MIN_RECORDS_FOR_LAYOUT_CHECK and payloads.shared_length():
            first = scan(buffer, payloads[:1])
            if have_same_layout(buffer, payloads, first):
                shifts = payloads.starts - payloads.starts[0]
                first_cells = (
                    self._arrange([(0, entries)], 1, keys)
                    for entries, keys in zip(first, wanted, strict=True)
                )
                return [
                    Spans(cells.starts + shifts, cells.lengths.repeat(self.size, axis=1))
                    for cells in first_cells
                ]
        return [
            self._arrange(scan_in_slices(buffer, maps), self.size, keys)
            for maps, keys in zip(find_maps(buffer, payloads), wanted, strict=True)
        ]

    def _require_right_maps(self) -> None:
        """Raise for a feature list that is asked for as a feature, or the reverse."""
        requested = self._requested
        for has_steps, wanted, cells in (
            (False, requested.features, self._feature_cells),
            (True, requested.feature_lists, self._feature_list_cells),
        ):
            is_absent = cells.lengths[:-1] == ABSENT_LENGTH
            if not requested.in_one_map or not np.count_nonzero(is_absent):
                continue
            maps = find_maps(self.buffer, self._payloads)[not has_steps]
            if np.count_nonzero(maps.lengths):
                others = self._arrange(scan_in_slices(self.buffer, maps), self.size, wanted)
                is_misplaced = is_absent & (others.lengths[:-1] != ABSENT_LENGTH)
                for key, row in wanted.rows.items():
                    if key in requested.in_one_map and is_misplaced[row].any():
                        request = KeyRequest(key, Kind.NONE, has_steps=has_steps)
                        raise self.missing(request, int(is_misplaced[row].argmax()), "")

    def lists(self, request: KeyRequest) -> Lists:
        """One list per record."""
        if request not in self._decoded:
            self._decode_group(self._requested.groups[request])
        return self._decoded[request]

    def steps(self, request: KeyRequest) -> Steps:
        """One list per step."""
        cells = self.cells(request)
        bodies = Spans(cells.starts, np.maximum(cells.lengths, 0))
        features, counts = split_items(self.buffer, bodies)
        lists = self._decode(
            request,
            features,
            lambda step: (request, int(row_holding(splits_of(counts), step))),
        )
        return Steps(lists, counts, cells.lengths == ABSENT_LENGTH)

    def cells(self, request: KeyRequest) -> Spans:
        """The Feature or FeatureList of each record, undecoded."""
        if request.has_steps:
            return self._feature_list_cells[self._requested.feature_lists.rows[request.key]]
        return self._feature_cells[self._requested.features.rows[request.key]]

    def missing(self, request: KeyRequest, record: int, advice: str) -> SchemaError:
        """The error for a key that a record must have and does not."""
        key, nouns = quoted(request.key), ("feature", "feature list")
        entries = scan(self.buffer, self._payloads[record : record + 1])
        own, other = (
            entries[has_steps].all_keys(self.buffer)
            for has_steps in (request.has_steps, not request.has_steps)
        )
        if request.key in own:
            problem = f"the feature {key} has no kind, which stands for null."
        else:
            problem = f"no {nouns[request.has_steps]} {key}. It has {listing(own) or 'none'}."
            problem += did_you_mean(request.key, own)
        if request.key in other and request.key not in own:
            group = "features" if request.has_steps else "sequences"
            advice = (
                f"{key} is a {nouns[not request.has_steps]} here: put it among the {group} of a "
                "Schema(features, sequences)."
            )
        return SchemaError(f"{problem} {advice}".strip(), record=record, key=request.key)

    def _arrange(self, slices: Iterable[tuple[int, Entries]], size: int, wanted: _KeyRows) -> Spans:
        """The value of each wanted key in each record, as `Spans` of shape `[keys, records]`."""
        key_count, index = len(wanted.rows), wanted.index
        # One more row takes the entries whose keys are not wanted.
        shape = (key_count + 1, size)
        cells = Spans(np.zeros(shape, np.int64), np.full(shape, ABSENT_LENGTH))
        for first, entries in slices:
            keys, values, counts = entries.keys, entries.values, entries.counts
            if not len(keys) or not (key_count or self._requested.is_complete):
                continue
            records = row_ids(counts)
            records += first
            if (
                len(keys) > _MOSTLY_UNWANTED * key_count * len(counts)
                and not self._requested.is_complete
            ):
                chosen = index.candidates(self.buffer, keys)
                keys, values, records = keys[chosen], values[chosen], records[chosen]
            cell_ids = index.lookup(self.buffer, keys)
            if self._requested.is_complete and cell_ids.max() == key_count:
                entry = int(cell_ids.argmax())
                raise self._new_key_error(keys[entry : entry + 1], int(records[entry]))
            cell_ids *= size
            cell_ids += records
            # If a record repeats a key, the last assignment wins. Protobuf also keeps the last.
            cells.starts.reshape(-1)[cell_ids] = values.starts
            cells.lengths.reshape(-1)[cell_ids] = values.lengths
        return cells

    def _new_key_error(self, key_bytes: Spans, record: int) -> SchemaError:
        key = to_bytes(self.buffer, key_bytes)[0].decode(errors="replace")
        return SchemaError(f"the key {quoted(key)} is new.", record=record, key=key)

    def _decode_group(self, group: list[KeyRequest]) -> None:
        rows = [self._requested.features.rows[request.key] for request in group]
        cells = self._feature_cells[rows if len(rows) > 1 else rows[0]]
        cells = Spans(cells.starts.ravel(), cells.lengths.ravel())
        lists = self._decode(
            group[0],
            cells,
            lambda cell: (group[cell // self.size], cell % self.size),
            len(group),
        )
        _mark_absent(lists.kinds, cells)
        if len(group) == 1:
            self._decoded[group[0]] = lists
            return
        kinds, counts = (
            array.reshape(len(group), self.size) for array in (lists.kinds, lists.counts)
        )
        splits = splits_of(counts.sum(axis=1)).tolist()
        for row, request in enumerate(group):
            own_values = lists.values[splits[row] : splits[row + 1]]
            self._decoded[request] = Lists(kinds[row], counts[row], own_values)

    def _decode(
        self,
        wanted: KeyRequest,
        features: Spans,
        locate: Callable[[int], tuple[KeyRequest, int]],
        key_count: int = 1,
    ) -> Lists:
        """Decode Features of one kind. `locate` gives one's request and record, for errors."""
        kind = wanted.kind
        if simple := decode_if_simple(self.buffer, kind, features, key_count, wanted.int_dtype):
            return simple
        kinds, bodies = read_kinds(self.buffer, features)
        is_other = (kinds != np.uint8(kind)) & (kinds != 0)
        # Under an inferred schema, an empty list of another kind is accepted. The user declared no
        # kind, and no value is lost.
        ignores_empty = self._requested.is_inferred or wanted.ignore_empty_kind
        if ignores_empty:
            is_other &= bodies.lengths > 0
        if np.count_nonzero(is_other):
            if ignores_empty:
                self._rewrite_if_empty(Kind(kinds[is_other.argmax()]), bodies[is_other][:1])
            request, record = locate(int(is_other.argmax()))
            raise _wrong_kind_error(request, kinds[is_other.argmax()], record)
        values, counts = decode_lists(self.buffer, kind, bodies, wanted.int_dtype)
        return Lists(kinds, counts, values)

    def _rewrite_if_empty(self, kind: Kind, bodies: Spans) -> None:
        """Send a list to protobuf if it has a body but no values, such as an empty packed run.

        Protobuf rewrites it with an empty body, which `_decode` then accepts.
        """
        raise_if_noncanonical(decode_lists(self.buffer, kind, bodies)[1] == 0, bodies)


def _mark_absent(kinds: Bytes, cells: Spans) -> Bytes:
    kinds += (cells.lengths == ABSENT_LENGTH).view(np.uint8) * np.uint8(Kind.ABSENT)
    return kinds


def _wrong_kind_error(request: KeyRequest, found: int, record: int) -> SchemaError:
    expected, actual = KIND_NAMES[request.kind], KIND_NAMES[Kind(found)]
    dtype = "string" if found == Kind.BYTES else actual
    advice = ", or a RawFeature if the bytes hold an array" if found == Kind.BYTES else ""
    return SchemaError(
        f"{quoted(request.key)} holds {actual} values, not {expected}. "
        f"Give it the dtype {dtype!r}{advice}.",
        record=record,
        key=request.key,
    )
