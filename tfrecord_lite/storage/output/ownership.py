"""Which entries of a folder are a target's earlier output, and may be removed to replace it.

A file is, if it has the target's name or that of one of its shards. A name is not enough for a
folder, nor for an index: `train.idx` is our index of `train`, but also what other tools call the
index of `train.tfrecord`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ...records.compression import compression_of, holds_records
from ...records.index import INDEX_SUFFIX, valid_bounds
from ..files import SourceFile
from ..sources.shards import around_numbers, is_shard_of
from ..streams import read_fully
from .folders import Folder

# What a conversion needs for the way back. A file with no room for it has it hidden beside it.
METADATA_NAME = "tfrecord_lite.json"
_INDEX_START = re.compile(rb"0 \d+\r?\n|\Z")


def metadata_name(name: str) -> str:
    return f".{name}.{METADATA_NAME}"


def described_name(name: str) -> str:
    """The name of the file that this is the index or the metadata of, or else the name itself."""
    owner = name[1:].removesuffix(f".{METADATA_NAME}")
    return owner if name == metadata_name(owner) else name.removesuffix(INDEX_SUFFIX)


def related_entries(folder: Folder, target: str) -> list[str]:
    """The names in the folder that begin as the target's, its shards' or their metadata's do.

    The folder may hold many thousands of other names, so this test has to be cheap.
    """
    stem = around_numbers(target)[0]
    is_related = re.compile(rf"\.?{re.escape(stem)}(?:\.|-\d+-of-|\Z)").match
    return list(filter(is_related, folder.entries(containing=stem)))


def earlier_output(
    folder: Folder, entries: list[str], target: str, writes_folders: bool
) -> list[str]:
    """The entries that the target already has: itself, its shards, their indexes and metadata.

    Folders count only if the new output is folders too, and they hold our metadata.
    """
    own = [
        name
        for name in entries
        if target in (name, owner := described_name(name)) or is_shard_of(owner, target)
    ]
    by_stem = _by_stem(entries) if any(name.endswith(INDEX_SUFFIX) for name in own) else {}

    def is_ours(name: str) -> bool:
        if folder.is_folder(name):
            return writes_folders and is_our_folder(folder, name)
        if name != target and name.endswith(INDEX_SUFFIX):
            return _is_our_index(folder, name, by_stem.get(described_name(name), []))
        return True

    return sorted(filter(is_ours, own))


def is_our_folder(folder: Folder, name: str) -> bool:
    return folder.file(f"{name}/{METADATA_NAME}") is not None


def why_not_replaceable(folder: Folder, index_name: str) -> str | None:
    """Why a new index must not replace the file of this name. A stale or damaged one may go."""
    index, owner = folder.file(index_name), described_name(index_name)
    if index is None or _describes(index, folder.file(owner)):
        return None
    if holds_records(index):
        return "holds records"
    for other in _by_stem(folder.entries(containing=f"{owner}.")).get(owner, []):
        if _describes(index, folder.file(other)):
            return f"is the index of {other!r}"
    return None


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """For each `stem`, the names `stem.suffix` that another tool would index as `stem.idx`."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        stem, suffix = os.path.splitext(name)
        if suffix not in ("", INDEX_SUFFIX):
            by_stem.setdefault(stem, []).append(name)
    return by_stem


def _is_our_index(folder: Folder, name: str, other_owners: list[str]) -> bool:
    index = folder.file(name)
    if index is None or not _looks_like_an_index(index):
        return False
    if not other_owners:
        return True
    owner = folder.file(described_name(name))
    if owner is None:
        return False
    others = filter(None, map(folder.file, other_owners))
    return not any(map(holds_records, others)) or _describes(index, owner)


def _looks_like_an_index(file: SourceFile) -> bool:
    """FAISS, MXNet and Git also call their files `.idx`."""
    with file.open() as stream:
        return _INDEX_START.match(read_fully(stream, 32)) is not None


def _describes(index: SourceFile, file: SourceFile | None) -> bool:
    return file is not None and valid_bounds(file, index, compression_of(file, "auto")) is not None
