"""From what a user calls a source to its files, in order."""

from __future__ import annotations

import errno
import glob
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Protocol, TypeAlias

from ..errors import TFRecordError, did_you_mean, listing, plural, printable, quoted, warn
from ..storage.background import map_requests
from ..storage.files import (
    Location,
    RecordSlice,
    SeekableObject,
    SourceFile,
    State,
    inner_path,
    is_url,
    object_file,
)
from ..storage.local import LocalFile, local_file
from .cache import PlainCopy
from .compression import holds_records
from .index import INDEX_SUFFIX
from .names import (
    SHARD,
    SHARDED_NAME,
    MissingShardError,
    is_in_ignored_folder,
    is_unfinished_file,
    require_all_shards,
    split_compression_suffix,
    warn_of_rival_sets,
)
from .splits import (
    INFO_NAME,
    CountFiles,
    ListedShard,
    attach_counts,
    choose_split,
    custom_named_shards,
    label_custom_named,
    parse_split,
    take_slice,
)

Source: TypeAlias = Location | IO[bytes] | Iterable["Source"]

_METADATA = re.compile(
    r"_.*|(README|LICEN[CS]E|NOTICE|CITATION|(MD5|SHA\d*)SUMS|Thumbs\.db|desktop\.ini).*"
    r"|.*\.(idx|index|tfindex|json|pbtxt|txt|md|ya?ml|[ct]sv|crc|md5|sha\d*|labels|bib|lock)",
    re.I | re.S,
)
_TABLE = re.compile(r".*\.[ct]sv", re.I | re.S)


class _System(Protocol):
    is_concurrent: bool

    def is_folder(self, name: str, /) -> bool: ...
    def file(self, name: str, /) -> SourceFile: ...
    def glob(self, name: str, /) -> Iterable[str]: ...
    def list_folder(self, name: str, /) -> Iterable[str]: ...
    def look_up(self, names: Sequence[str], /) -> None: ...


class _Local:
    is_concurrent = False
    is_folder = staticmethod(os.path.isdir)
    file = staticmethod(local_file)

    def glob(self, pattern: str) -> Iterable[str]:
        pattern = _with_literal_folder(pattern)
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def list_folder(self, folder: str) -> Iterable[str]:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if not entry.is_dir()]

    def look_up(self, names: Sequence[str]) -> None:
        """Only requests gain by being made ahead."""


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


def system_for(name: str, storage_options: Mapping[str, Any] | None) -> _System:
    if not is_url(name):
        return _Local()
    from ..storage.remote import Remote

    return Remote(name, storage_options)


def resolve(
    source: Any,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    count: CountFiles | None = None,
) -> list[SourceFile]:
    """The files of a source. Having none is a FileNotFoundError. A slice may have to `count`."""
    if isinstance(source, list) and source and all(isinstance(f, SourceFile) for f in source):
        return list(source)  # Resolved already. A slice must not be taken twice.
    if split is None:
        return _files_of_split(source, None, storage_options)
    if isinstance(source, Iterator) and not _is_file_object(source):
        source = list(source)
    files = []
    for term in parse_split(split):
        whole = _files_of_split(source, term.name, storage_options)
        assert count or term.bounds is None
        files += take_slice(whole, term, count) if count and term.bounds else whole
    if not files:
        raise TFRecordError(f"the split {quoted(split)} is empty: it selects no record.")
    return files


def _files_of_split(
    source: Source, split: str | None, storage_options: Mapping[str, Any] | None
) -> list[SourceFile]:
    files = _resolve(source, split, storage_options)
    if not files:
        raise FileNotFoundError("the source is an empty list: it names no file")
    if split is not None:
        label_custom_named(files)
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
    parts = []
    for part in sorted(source) if isinstance(source, set | frozenset) else source:
        if isinstance(part, Mapping):
            raise TypeError(f"a source names files, but this {type(source).__name__} gives records")
        if not isinstance(part, str | os.PathLike):
            part = _resolve(part, split, options)  # Now, since an iterator may yield without end.
        parts.append(part)
    files, systems = [], _look_up_urls([part for part in parts if isinstance(part, str)], options)
    for part in parts:
        if isinstance(part, list):
            files += part
        elif isinstance(part, str) and part in systems:
            files += _resolve_name(systems[part], part, split)
        else:
            files += _resolve(part, split, options)
    if files and isinstance(source, Mapping):
        warn(
            "the source is a dict, so its keys are each read once and its values, such as weights, "
            "are ignored. To draw by weight, use mix([read(a), read(b)], weights). To read the "
            "files in turn, give a list."
        )
    return files


def _look_up_urls(names: list[str], options: Mapping[str, Any] | None) -> dict[str, _System]:
    """The system of each URL that may name a file. It has looked up all of its own at once."""
    by_host, systems = defaultdict(list), {}
    for name in names:
        if "://" in name and "::" not in name and not name.endswith("/") and is_url(name):
            by_host[tuple(name.split("/", 3)[:3])].append(name)
    for urls in by_host.values():
        system = system_for(urls[0], options)
        system.look_up(urls)
        systems.update(dict.fromkeys(urls, system))
    return systems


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
        return _folder_files(system, name, split)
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
    return _matching_files(system, name)


def _matching_files(system: _System, pattern: str) -> list[SourceFile]:
    matches, inner_pattern = list(system.glob(pattern)), inner_path(pattern)
    kept = [
        name
        for name in matches
        if not is_in_ignored_folder(os.path.dirname(inner_path(name)), inner_pattern)
    ]
    if files := _record_files(system, kept, wants_tables=bool(_TABLE.fullmatch(inner_pattern))):
        warn_of_rival_sets([file.name for file in files])
        return files
    where = " outside hidden folders and unfinished output" if len(kept) < len(matches) else ""
    raise _not_found(pattern, f"No record file matches{where}")


def _folder_files(system: _System, folder: str, split: str | None) -> list[SourceFile]:
    names = set(system.list_folder(folder))
    listed = _listed_shards(system, names)
    # A template may put the shards in subfolders, which are otherwise left out.
    for subfolder in {_folder_of(name) for name, shard in listed.items() if "/" in shard.path}:
        with suppress(FileNotFoundError):
            names |= listed.keys() & set(system.list_folder(subfolder))
    files = _record_files(system, names)
    if not files:
        raise _not_found(folder, "The folder holds no record files" + _subfolder_advice(folder))
    for file in files:
        if shard := listed.get(file.name):
            file.split, file.records = shard.split, shard.records
    files = choose_split(files, split, folder=folder)
    chosen_names, chosen_splits = [file.name for file in files], {file.split for file in files}
    require_all_shards(chosen_names)
    for name, shard in listed.items():
        if shard.split in chosen_splits and name not in names:
            raise MissingShardError(
                f"missing the shard '{printable(name)}', which {INFO_NAME} lists. To read those "
                "that are present, use a glob."
            )
    warn_of_rival_sets(chosen_names)
    return files


def _listed_shards(system: _System, names: Iterable[str]) -> dict[str, ListedShard]:
    """The custom-named shards that a dataset_info.json among `names` lists, by their full names."""
    info = next((name for name in names if _base_name(name) == INFO_NAME), None)
    if info is None:
        return {}
    before, _, after = info.rpartition(INFO_NAME)
    separator = "/" if is_url(info) else os.sep
    return {
        before + shard.path.replace("/", separator) + after: shard
        for shard in custom_named_shards(system.file(info))
    }


def _base_name(name: str) -> str:
    return os.path.basename(inner_path(name))


def _folder_of(name: str) -> str:
    path = inner_path(name)
    return name.replace(path, path.removesuffix(os.path.basename(path)), 1)


def _record_files(
    system: _System, names: Iterable[str], wants_tables: bool = False
) -> list[SourceFile]:
    visible = [(name, base) for name in sorted(names) if (base := _base_name(name))[:1] != "."]
    unfinished = [base for _, base in visible if is_unfinished_file(base)]
    kept = dict(pair for pair in visible if not (unfinished and is_unfinished_file(pair[1])))
    if system.is_concurrent:  # Sniffing the index of every shard would double the requests.
        for index in kept.keys() & {name + INDEX_SUFFIX for name in kept}:
            del kept[index]
    system.look_up(list(kept))
    found = {name: system.file(name) for name in kept}
    # A name is no proof: records called `_train` or `data.txt` must not go missing.
    doubtful = [name for name, base in kept.items() if _METADATA.fullmatch(base)]
    checks = (map_requests if system.is_concurrent else map)(
        lambda name: found[name].can_reopen and holds_records(found[name]), doubtful
    )
    # CSV usually describes the data. It is the data, for `convert`, only where there is no other.
    tables = [
        found[name]
        for name in doubtful
        if _TABLE.fullmatch(base := kept[name])
        and (wants_tables or SHARD.fullmatch(base) or base.startswith("part-"))
    ]
    for name, is_records in zip(doubtful, checks, strict=True):
        if not is_records:
            del found[name]
    files = list(found.values()) or tables
    if unfinished:
        warn(
            f"left out {plural(len(unfinished), 'file')} named like an unfinished copy, so data "
            f"may be missing: {listing(unfinished, 3)}. To read such a file, give its own path."
        )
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
    require_all_shards([file.name for file in by_ending[ending]])
    return by_ending[ending]


def _same_name(first: str, second: str) -> bool:
    return os.path.basename(first) == os.path.basename(second)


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


def file_from_state(state: State) -> SourceFile:
    """The file that `state` describes. Nothing is read or looked up."""
    file: SourceFile
    if state["kind"] == "local":
        file = LocalFile.from_state(state)
    elif state["kind"] == "memory":
        file = SeekableObject(io.BytesIO(state["data"]), state["name"])
    elif state["kind"] == "copy":
        original = state["original"] and file_from_state(state["original"])
        file = PlainCopy.restore(state, original)
    else:
        from ..storage.remote import RemoteFile

        file = RemoteFile.from_state(state)
    file.records, file.split = state["records"], state["split"]
    file.part = state["part"] and RecordSlice(*state["part"])
    return file
