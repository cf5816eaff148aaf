"""Which format a source has, and its files. A folder format counts each folder as one file."""

from __future__ import annotations

import glob
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..errors import TFRecordError
from ..reading.options import Settings
from ..records.compression import holds_records
from ..records.finding import matching_folders, parse_split, source_parts, system_for
from ..records.names import SHARD, escaped, label_partitions, path_parts, require_all_shards
from ..storage.fetching import read_ahead
from ..storage.files import File, LocalFile, is_url, read_fully
from ..writing.targets import METADATA_NAME, metadata_name
from .formats import IMAGES, NPY, TFRECORD, Folder, Format, format_by_suffix, format_of
from .formats.images import files_in, is_image_name, walk

# Such files often lie in a folder of images or arrays, to describe them.
_ANNOTATIONS = {"csv", "tsv", "jsonl", "pickle"}


def find_files(source: Any, settings: Settings, scratch: str) -> tuple[Format, list[File]]:
    """Pipes, and remote folders of arrays, are first copied to the folder `scratch`.

    A slice of records is applied only to TFRecord files. Those of another format must be
    read first.
    """
    parts, is_slice = source_parts(source), is_record_slice(settings.split)
    folders = _folders(parts, settings.storage_options)
    formats = set(map(_folder_format, folders))
    if len(formats) == 1 and (format := formats.pop()):
        if settings.split is not None and not is_slice:
            raise TFRecordError(
                f"a folder of {format.name} has no split {settings.split!r}. Name the split's own "
                "folder, or give a slice of the records such as '[:90%]'.",
                path=folders[0].name,
            )
        for folder in folders:
            if format == NPY and is_url(folder.path):
                folder.path = _download(_arrays(folder), scratch)
        return format, list(folders)
    files = (replace(settings, split=None) if is_slice else settings).files(parts)
    files = [local_copy(file, scratch) if file.access == "once" else file for file in files]
    format = _file_format(files[0])
    if format == TFRECORD:  # Opening every file would be slow, and the reader names a stray one.
        return format, settings.files(parts) if is_slice else files
    for file in files[1:]:
        if file.size != 0 and _file_format(file) != format:
            problem = f"this is not {format.name}, as the first source is."
            raise TFRecordError(f"{problem} Convert each format by itself.", path=file.name)
    return format, files


def is_record_slice(split: str | None) -> bool:
    """Whether a split chooses records by their position alone, as "[:90%]" does."""
    terms = [] if split is None else parse_split(split)
    return bool(terms) and all(term.name is None and term.unit != "shard" for term in terms)


def _file_format(file: File) -> Format:
    """A valid TFRecord header counts for more than a name."""
    format = TFRECORD if holds_records(file) else format_of(file)
    if format.name == "pickle":
        raise TFRecordError(
            "a pickle is never loaded, since loading one can run any code. If you trust it, load "
            "it yourself and hand the data to a Writer.",
            path=file.name,
        )
    return format


def _folders(parts: list[Any], storage_options: Mapping[str, Any] | None) -> list[Folder]:
    """The folders that a source names, or nothing if it names anything else."""
    folders = []
    for name in parts:
        if not isinstance(name, str) or not (paths := _folders_named(name, storage_options)):
            return []
        own = [Folder(path, storage_options) for path in paths]
        label_partitions(own, name, are_folders=True)
        folders += own
    label_partitions(folders, are_folders=True)
    return folders


def _folders_named(name: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    """Only a local name may stand for several: a glob, `name@N`, or the parent of npy shards."""
    if not system_for(name, storage_options).is_folder(name):
        return [] if is_url(name) else matching_folders(name)
    inner = matching_folders(os.path.join(glob.escape(name), "*"))
    has_metadata = any(Path(each, METADATA_NAME).is_file() for each in inner)
    if all(map(SHARD.fullmatch, inner)) and has_metadata:
        require_all_shards(inner)
        return inner
    return [name]


def _folder_format(folder: Folder) -> Format | None:
    """None for a folder that is only a list of files."""
    system = system_for(folder.path, folder.storage_options)
    files = files_in(system, folder.path)
    inner = {format.name for format in map(format_by_suffix, files) if format} - _ANNOTATIONS
    others = (files[name] for name in files if not (is_image_name(name) or name.endswith(".npy")))
    readable = (system.file(path) for path in others if is_url(path) or os.path.isfile(path))
    if inner - {"npy"} or any(map(holds_records, readable)):
        return None
    if inner or METADATA_NAME in files:
        return NPY
    return IMAGES if any(is_image_name(name) for name, _ in walk(system, folder.path)) else None


def _arrays(folder: Folder) -> dict[str, File]:
    """An object's key may be any text, including text that would lead out of a local folder."""
    system = system_for(folder.path, folder.storage_options)
    return {
        escaped(name) if re.search(r"[/\\:]", name) else name: system.file(url)
        for name, url in files_in(system, folder.path).items()
        if name.lower().endswith(".npy") or name == METADATA_NAME
    }


def local_copy(file: File, scratch: str) -> File:
    """What `Format.read` takes: a file on this disk, with any metadata that lay beside it."""
    if isinstance(file, LocalFile | Folder):
        return file
    name = escaped(unquote(path_parts(file.name)[-1])) or "copy"
    files = {name: file}
    if metadata := file.beside(metadata_name(file.base_name)):
        files[metadata_name(name)] = metadata
    path = os.path.join(_download(files, scratch), name)
    local = LocalFile(path, os.path.getsize(path))
    local.name, local.partitions = file.name, file.partitions
    return local


def _download(files: dict[str, File], scratch: str) -> str:
    """Copy the files to these names in a new folder, and return that."""
    folder = tempfile.mkdtemp(dir=scratch)
    with read_ahead(list(files.values())) as ahead:
        for name, file in zip(files, ahead, strict=True):
            with file.open() as stream, open(os.path.join(folder, name), "wb") as copy:
                while data := read_fully(stream, 1 << 20):
                    copy.write(data)
    return folder
