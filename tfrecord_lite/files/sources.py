"""From what a user calls a source to its files, in order."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import IO, Any, Protocol, TypeAlias

from ..errors import TFRecordError, did_you_mean, listing, printable
from .compression import holds_records
from .handles import SourceFile, local_file, object_file
from .shard_names import SHARD, SHARDED_NAME, split_compression_suffix
from .splits import attach_counts, choose_split

Location: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = Location | IO[bytes] | Iterable["Source"]

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")
_METADATA = re.compile(
    r"_.*|(README|LICEN[CS]E|NOTICE|CITATION|(MD5|SHA\d*)SUMS|Thumbs\.db|desktop\.ini).*"
    r"|.*\.(idx|index|tfindex|json|pbtxt|txt|md|ya?ml|[ct]sv|crc|md5|sha\d*|labels|bib|lock)",
    re.I | re.S,
)


class _System(Protocol):
    def is_folder(self, name: str, /) -> bool: ...
    def file(self, name: str, /) -> SourceFile: ...
    def glob(self, name: str, /) -> Iterable[str]: ...
    def list_folder(self, name: str, /) -> Iterable[str]: ...


class _Local:
    is_folder = staticmethod(os.path.isdir)
    file = staticmethod(local_file)

    def glob(self, pattern: str) -> Iterable[str]:
        pattern = _with_literal_folder(pattern)
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def list_folder(self, folder: str) -> Iterable[str]:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if not entry.is_dir()]


def _with_literal_folder(pattern: str) -> str:
    """A folder that exists is not a pattern either: `runs[1]/*.tfrecord` looks in `runs[1]`."""
    folder = os.path.dirname(pattern)
    while glob.has_magic(folder):
        if os.path.isdir(folder):
            return glob.escape(folder) + pattern[len(folder) :]
        if (parent := os.path.dirname(folder)) == folder:
            break
        folder = parent
    return pattern


def is_url(name: str) -> bool:
    return bool(_URL.match(name)) and "://" in name and not os.path.exists(name)


def system_for(name: str, storage_options: Mapping[str, Any] | None) -> _System:
    if not is_url(name):
        return _Local()
    from .remote import Remote

    return Remote(name, storage_options)


def resolve(
    source: Source, split: str | None = None, storage_options: Mapping[str, Any] | None = None
) -> list[SourceFile]:
    """The files of a source. Having none is a FileNotFoundError."""
    files = _resolve(source, split, storage_options)
    if not files:
        raise FileNotFoundError("the source is an empty list: it names no file")
    if split is not None:
        files = choose_split(files, split)
    attach_counts(files)
    return files


def _resolve(source: Any, split: str | None, options: Mapping[str, Any] | None) -> list[SourceFile]:
    if isinstance(source, SourceFile):
        return [source]
    if _is_file_object(source):
        return [object_file(source)]
    if _is_data(source):
        raise TypeError("to read records from bytes in memory, wrap them in io.BytesIO")
    if isinstance(source, str | bytes | os.PathLike):
        name = os.fsdecode(source)
        if name.startswith("~") and not os.path.exists(name):
            name = os.path.expanduser(name)
        return _resolve_name(system_for(name, options), name, split)
    if not isinstance(source, Iterable):
        raise TypeError(f"a source is a path, a URL, a binary file or a list, not {source!r}")
    parts = sorted(source) if isinstance(source, set | frozenset) else source
    files = []
    for part in parts:
        if isinstance(part, Mapping):
            raise TypeError(f"a source names files, but this {type(source).__name__} gives records")
        files += _resolve(part, split, options)
    return files


def _is_file_object(source: object) -> bool:
    # Some classes of path have a `read` too, which gives the whole file as text.
    is_path = isinstance(source, os.PathLike)
    return hasattr(source, "readinto") or (hasattr(source, "read") and not is_path)


def _is_data(source: object) -> bool:
    """No path holds a zero byte, and every frame does."""
    if isinstance(source, bytes):
        return b"\0" in source or not source
    return isinstance(source, bytearray | memoryview)


def _resolve_name(system: _System, name: str, split: str | None) -> list[SourceFile]:
    if system.is_folder(name):
        files = _record_files(system, system.list_folder(name))
        if not files:
            raise _not_found(name, "The folder holds no record files" + _subfolder_advice(name))
        files = choose_split(files, split, folder=name)
        _require_all_shards([file.name for file in files])
        return files
    try:
        return [system.file(name)]
    except OSError as error:
        # Windows calls a name with a * in it invalid.
        if not isinstance(error, FileNotFoundError) and not glob.has_magic(name):
            raise
    if sharded := SHARDED_NAME.fullmatch(name):
        return _shards(system, name, sharded)
    if not glob.has_magic(name):
        raise _not_found(name, "No such file or folder" + _neighbour_advice(name))
    if files := _record_files(system, system.glob(name)):
        return files
    raise _not_found(name, "No record file matches")


def _record_files(system: _System, names: Iterable[str]) -> list[SourceFile]:
    files = []
    for name in sorted(names):
        base_name = os.path.basename(name.partition("::")[0])
        if not base_name.startswith("."):
            file = system.file(name)
            # A name is no proof: records called `_train` or `data.txt` must not go missing.
            if not _METADATA.fullmatch(base_name) or (file.can_reopen and holds_records(file)):
                files.append(file)
    return files


def _shards(system: _System, name: str, sharded: re.Match[str]) -> list[SourceFile]:
    stem, count, suffix = sharded["stem"], int(sharded["count"]), sharded["suffix"] or ""
    if not suffix and not any(system.glob(f"{glob.escape(stem)}-*-of-*")):
        stem, suffix = split_compression_suffix(stem)  # `name.gz@8`, as it was given to a Writer
    by_ending = defaultdict(list)
    for file in _record_files(system, system.glob(f"{glob.escape(stem)}-*-of-*")):
        shard = SHARD.fullmatch(file.name)
        if shard and int(shard["count"]) == count and _same_name(shard["stem"], stem):
            by_ending[shard["suffix"] or ""].append(file)
    # `name@8` also finds `name-00000-of-00008.gz`, if that is all there is.
    ending = next(iter(by_ending)) if len(by_ending) == 1 and not suffix else suffix
    if ending not in by_ending:
        raise _not_found(name, f"No shard such as {stem}-00000-of-{count:05}{suffix} exists")
    _require_all_shards([file.name for file in by_ending[ending]])
    return by_ending[ending]


def _same_name(first: str, second: str) -> bool:
    return os.path.basename(first) == os.path.basename(second)


def _require_all_shards(names: list[str]) -> None:
    sets = defaultdict(set)
    for shard in filter(None, map(SHARD.fullmatch, names)):
        sets[shard["stem"], shard["count"], shard["suffix"] or ""].add(int(shard["index"]))
    for (stem, count, suffix), present in sets.items():
        first = int(max(present) == int(count) and 0 not in present)  # Some writers count from 1.
        wanted = range(first, first + int(count))
        if absent := len(wanted) - sum(index in wanted for index in present):
            missing = next(index for index in wanted if index not in present)
            name = f"{stem}-{missing:0{len(count)}}-of-{count}{suffix}"
            pattern = f"{glob.escape(stem)}-*-of-{count}{glob.escape(suffix)}"
            raise MissingShardError(
                f"missing {absent} of {int(count)} shards, starting with '{printable(name)}'. To "
                f"read those that are present, use the glob '{printable(pattern)}'."
            )


class MissingShardError(TFRecordError, FileNotFoundError):
    """Both a missing file and a dataset that is not whole, so either `except` catches it."""


def _not_found(name: str, problem: str) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT, problem, name.partition("?")[0] if is_url(name) else name
    )


def _subfolder_advice(folder: str) -> str:
    if is_url(folder):
        return ""
    inner = sorted(name for name in os.listdir(folder) if os.path.isdir(os.path.join(folder, name)))
    return f" (it has the folders {listing(inner)}: name one, or use a ** glob)" if inner else ""


def _neighbour_advice(path: str) -> str:
    folder, name = os.path.split(path)
    try:
        neighbours = [] if is_url(path) else os.listdir(folder or ".")
    except OSError:
        return ""
    for shard in filter(None, map(SHARD.fullmatch, neighbours)):
        if name in (shard["stem"], shard["stem"] + (shard["suffix"] or "")):
            sharded = os.path.join(folder, f"{shard['stem']}@{int(shard['count'])}")
            return f" (for its shards, use '{printable(sharded)}')"
    advice = did_you_mean(name, neighbours[:1000]).strip()
    return f" ({advice})" if advice else ""
