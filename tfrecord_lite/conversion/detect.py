"""Which format a source has, and its files. A folder format counts each folder as one file."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import TFRecordError
from ..reading.options import Settings
from ..records.compression import holds_records
from ..records.names import (
    SHARD,
    SHARD_PLACE,
    is_ignored_folder,
    is_in_ignored_folder,
    label_partitions,
    require_all_shards,
    require_one_set_per_name,
    shard_templates,
)
from ..records.splits import parse_split
from ..storage.fetching import read_ahead
from ..storage.files import File, LocalFile, is_url, public_name, read_fully
from ..writing.targets import METADATA_NAME, metadata_name
from .formats import FORMATS, IMAGES, NPY, TFRECORD, Format, format_by_suffix
from .formats.file_names import escaped, is_image_name, is_split_name, walk


def find_files(source: Any, settings: Settings, scratch: str) -> tuple[Format, list[File]]:
    """Pipes, and remote folders of arrays or images, are first copied to the folder `scratch`.

    A slice of records is applied only to TFRecord files. Those of another format must be
    read first.
    """
    if not is_record_slice(settings.split):
        return _open(source, settings, scratch)
    if isinstance(source, Iterator) and not hasattr(source, "read"):
        source = list(source)
    format, files = _open(source, replace(settings, split=None), scratch)
    return format, settings.files(source) if format == TFRECORD else files


def is_record_slice(split: str | None) -> bool:
    """Whether a split chooses records by their position alone, as "[:90%]" does."""
    terms = [] if split is None else parse_split(split)
    return bool(terms) and all(term.name is None and term.unit != "shard" for term in terms)


def _open(source: Any, settings: Settings, scratch: str) -> tuple[Format, list[File]]:
    folders = _folders(source, settings, scratch)
    found = {_folder_format(each.path) for each in folders}
    if len(found) == 1 and (format := found.pop()):
        if settings.split is not None:
            raise TFRecordError(
                f"a folder of {format.name} has no split {settings.split!r}. Name the split's own "
                "folder, or give a slice of the records such as '[:90%]'.",
                path=folders[0].name,
            )
        return format, list(folders)
    files = [
        file if file.access != "once" else local_copy(file, scratch)
        for file in settings.files(source)
    ]
    format = _file_format(files[0])
    # Opening every TFRecord file would be slow, and their reader says what a stray file is.
    for file in files[1:] if format != TFRECORD else ():
        if file.size != 0 and _file_format(file) != format:
            raise TFRecordError(
                f"this is not {format.name}, as the first source is. "
                "Convert each format by itself.",
                path=file.name,
            )
    return format, files


def _folders(source: Any, settings: Settings, scratch: str) -> list[LocalFile]:
    """The folders that the source names, or nothing if it names anything else."""
    pattern = None
    if isinstance(source, list | tuple):
        each = [_folders(part, settings, scratch) for part in source]
        folders = [folder for part in each for folder in part] if all(each) else []
    elif not isinstance(source, str | os.PathLike):
        return []
    elif is_url(name := os.path.expanduser(os.fsdecode(source))):
        return _downloaded_folder(name, settings, scratch)
    else:
        paths = _shard_folders(name) or [name] * os.path.exists(name)
        if not paths:
            paths = sorted(path for path in glob.glob(name) if not is_in_ignored_folder(path, name))
            pattern = f"{name}/"
            require_one_set_per_name(filter(os.path.isdir, paths))
        folders = [LocalFile(path, 0) for path in paths] if all(map(os.path.isdir, paths)) else []
    for folder in folders:  # Its own name may be a `key=value` too.
        folder.name += "/"
    label_partitions(folders, pattern)
    for folder in folders:
        folder.name = folder.name[:-1]
    return folders


def _shard_folders(name: str) -> list[str]:
    """The npy shards that `name@N` or their parent folder stands for. All must be there."""
    patterns = [os.path.join(glob.escape(name), "*")]
    if not os.path.exists(name) and (sharded := shard_templates(name)):
        numbers = f"-*-of-{sharded[0]:05}"
        patterns = [glob.escape(each).replace(SHARD_PLACE, numbers) for each in sharded[1]]
    for paths in map(sorted, map(glob.glob, patterns)):
        sets = {s and s.group("stem", "count", "suffix") for s in map(SHARD.fullmatch, paths)}
        if all(sets) and any(Path(path, METADATA_NAME).is_file() for path in paths):
            require_one_set_per_name(paths)
            require_all_shards(paths)
            return paths if len(sets) == 1 else []
    return []


def _downloaded_folder(url: str, settings: Settings, scratch: str) -> list[LocalFile]:
    """A local copy of the folder at the URL, if it is one of a folder format."""
    from ..storage.remote import Remote
    from ..storage.stores import filesystem, retried

    if not Remote(url, settings.storage_options).is_folder(url):
        return []
    system, path = retried(partial(filesystem, url, settings.storage_options), url)

    def files_in(folder: str) -> dict[str, str]:
        keys = retried(partial(system.find, folder), url)
        found = {key[len(folder) :].lstrip("/"): key for key in keys}
        return {
            k: v for k, v in found.items() if not any(map(is_ignored_folder, k.split("/")[:-1]))
        }

    def local_path(name: str) -> str:
        local = os.path.join(copy, *map(_inside_folder, name.split("/")))
        os.makedirs(os.path.dirname(local), exist_ok=True)
        return local

    found, copy = files_in(path), os.path.join(scratch, os.urandom(8).hex())
    if not (format := _listed_format([name for name in found if "/" not in name], found)):
        return []
    parent, _, split = path.rstrip("/").rpartition("/")
    if format == IMAGES and parent and is_split_name(split):
        # Classes are numbered over all the splits. An empty file stands for each of the others'.
        for other in retried(partial(system.ls, parent, detail=False), url):
            if is_split_name(name := other.rstrip("/").rpartition("/")[2]) and name != split:
                images = (each for each in files_in(other) if "/" in each and is_image_name(each))
                for label in {each.partition("/")[0] for each in images}:
                    open(local_path(f"{name}/{label}/0.png"), "x").close()
    else:
        split = "copy"
    for name, key in found.items():
        download = partial(system.get_file, key, local_path(f"{split}/{name}"))
        try:
            retried(download, f"{url.rstrip('/')}/{name}", 0)
        except ConnectionError as error:
            # `get_file` also writes, and a full disk is not a failure of the connection.
            if isinstance(cause := error.__cause__, OSError) and cause.errno == errno.ENOSPC:
                raise cause from None
            raise
    folder = LocalFile(os.path.join(copy, split), 0)
    folder.name = public_name(url)
    return [folder]


def _inside_folder(name: str) -> str:
    """An object's key may be any text, including text that would lead out of a local folder."""
    return escaped(name) if name == os.pardir or re.search(r"[\\:]", name) else name


def _folder_format(folder: str) -> Format | None:
    with os.scandir(folder) as entries:
        files = [entry for entry in entries if entry.is_file() and not entry.name.startswith(".")]
    if any(
        not is_image_name(file.name) and holds_records(LocalFile(file.path, file.stat().st_size))
        for file in files
    ):
        return None
    return _listed_format([file.name for file in files], walk(folder))


def _listed_format(top_names: list[str], all_names: Iterable[str]) -> Format | None:
    """The format of a folder with these files, or None if it is only a list of files."""
    inner = set(filter(None, map(format_by_suffix, top_names)))
    if any(not (format.is_folder or format.may_annotate_folder) for format in inner):
        return None
    if NPY in inner or METADATA_NAME in top_names:
        return NPY
    return IMAGES if any(map(is_image_name, all_names)) else None


def _file_format(file: File) -> Format:
    """A valid TFRecord header decides. Failing that the suffix does, and then the first bytes."""
    if holds_records(file):
        return TFRECORD
    format = format_by_suffix(file.base_name)
    if format is None:
        head = file.read(0, 64)
        matches = (f for f in FORMATS.values() if f.signature and re.match(f.signature, head))
        format = next(matches, TFRECORD)
    if format.why_unreadable:
        raise TFRecordError(format.why_unreadable, path=file.name)
    return format


def local_copy(file: File, scratch: str) -> LocalFile:
    """A copy under the file's own name, with any metadata that lies beside it."""
    folder = os.path.join(scratch, os.urandom(8).hex())
    os.makedirs(folder)
    name = escaped(unquote(file.base_name)) or "copy"
    path = os.path.join(folder, name)
    with read_ahead([file]) as (ahead,), ahead.open() as stream, open(path, "wb") as copy:
        while data := read_fully(stream, 1 << 20):
            copy.write(data)
    if metadata := file.beside(metadata_name(file.base_name)):
        Path(folder, metadata_name(name)).write_bytes(metadata.read())
    local = LocalFile(path, os.path.getsize(path))
    local.name, local.partitions = file.name, file.partitions
    return local
