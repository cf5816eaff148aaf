"""A loader's place in its data, as JSON, and the check that a saved one still applies."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..files.handles import SourceFile
from .feed import Feed

VERSION = 1
_SAMPLED_BYTES = 1024


def describe(feed: Feed, workers: int) -> dict[str, Any]:
    """What decides an epoch's order. `lanes` matters only part-way through streamed files."""
    settings, deal = feed.settings, feed.deal()
    lanes = {
        "world_size": deal.ranks,
        "num_workers": workers,
        "batch_size": deal.batch_size,
        "drop_last": deal.drop_last,
        "equal_steps": deal.equal_steps,
    }
    return {
        "version": VERSION,
        "files": _fingerprint(feed.files),
        "seed": settings.seed,
        "shuffle": settings.shuffle,
        "shuffle_buffer": settings.shuffle_buffer,
        "limit": settings.limit,
        "records": None if feed.records is None else len(feed.records),
        "lanes": lanes if feed.records is None else None,
    }


def _fingerprint(files: Sequence[SourceFile]) -> str:
    """Readable at a glance, and the same when the files move to another folder or machine."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.base_name}\0{file.size}\0".encode(errors="surrogatepass"))
        if file.is_near and file.size:
            sampled = min(file.size, _SAMPLED_BYTES)
            digest.update(b"".join(file.read_ranges([0, file.size - sampled], [sampled] * 2)))
    size, short_digest = sum(file.size or 0 for file in files), digest.hexdigest()[:16]
    return f"{len(files)} from {files[0].base_name} on, {size} bytes, digest {short_digest}"


def restore(state: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[int, int]:
    """The state's epoch and position."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not the state of a TFRecordLoader")
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has version {state['version']!r}, and this release reads version {VERSION}"
        )
    epoch, position = state.get("epoch"), state.get("position")
    if not (isinstance(epoch, int) and isinstance(position, int) and min(epoch, position) >= 0):
        raise ValueError(
            f"the state's epoch and position are not counts: {epoch!r} and {position!r}"
        )
    _require_same({name: value for name, value in own.items() if name != "lanes"}, state, "")
    if position and own["lanes"]:
        reason = " Part-way through an epoch, streamed files resume only with the same numbers."
        lanes = state.get("lanes")
        _require_same(own["lanes"], lanes if isinstance(lanes, Mapping) else {}, reason)
    return epoch, position


def _require_same(own: Mapping[str, Any], saved: Mapping[str, Any], reason: str) -> None:
    for name, value in own.items():
        if saved.get(name) != value:
            raise ValueError(
                f"the state was saved with {name}={saved.get(name)!r}, but this loader has "
                f"{name}={value!r}.{reason}"
            )
