"""Which format a source has, and its files. A folder format counts each folder as one file."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

from ..errors import TFRecordError
from ..reading.options import Settings
from ..records.compression import holds_records
from ..records.names import (
    SHARD,
    SHARD_PLACE,
    SHARDED_NAME,
    is_ignored_folder,
    is_in_ignored_folder,
    shard_name,
)
from ..records.splits import parse_split
from ..storage.files import SourceFile, is_url, read_fully
from ..storage.local import LocalFile
from ..storage.read_ahead import read_ahead
from ..writing.targets import METADATA_NAME, metadata_name
from .formats import FORMATS, TFRECORD, Format, format_by_suffix
from .formats.file_names import escaped, is_image_name, walk


def open_source(source: Any, settings: Settings, scratch: str) -> tuple[Format, list[SourceFile]]:
    """Pipes, and remote folders of arrays or images, are first copied to the folder `scratch`.

    A slice of records is applied only to TFRecord files. Any other format is imported first.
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


def _open(source: Any, settings: Settings, scratch: str) -> tuple[Format, list[SourceFile]]:
    folders = _folders(source, settings, scratch)
    if folders and len(found := set(map(_folder_format, folders))) == 1 and (format := found.pop()):
        if settings.split is not None:
            raise TFRecordError(
                f"a folder of {format.name} has no split {settings.split!r}. Name the split's own "
                "folder, or give a slice of the records such as '[:90%]'.",
                path=folders[0],
            )
        return format, [LocalFile(folder, 0) for folder in folders]
    files = [
        file if file.can_reopen else local_copy(file, scratch) for file in settings.files(source)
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


def _folders(source: Any, settings: Settings, scratch: str) -> list[str]:
    if isinstance(source, list | tuple):
        each = [_folders(part, settings, scratch) for part in source]
        return [folder for part in each for folder in part] if all(each) else []
    if not isinstance(source, str | os.PathLike):
        return []
    name = os.path.expanduser(os.fsdecode(source))
    if is_url(name):
        return _downloaded_folder(name, settings, scratch)
    matches = _shard_folders(name) or ([name] if os.path.exists(name) else _matches(name))
    return matches if all(map(os.path.isdir, matches)) else []


def _matches(pattern: str) -> list[str]:
    return sorted(path for path in glob.glob(pattern) if not is_in_ignored_folder(path, pattern))


def _shard_folders(name: str) -> list[str]:
    """The npy shards that `name@N` or their parent folder stands for. All must be there."""
    if os.path.isdir(name):
        inner = [SHARD.fullmatch(each) for each in os.listdir(name) if not each.startswith(".")]
        sets = {
            f"{shard['stem']}@{int(shard['count'])}{shard['suffix'] or ''}" if shard else ""
            for shard in inner
        }
        name = os.path.join(name, sets.pop()) if len(sets) == 1 else ""
    if not (sharded := SHARDED_NAME.fullmatch(name)) or os.path.exists(name):
        return []
    template, count = _template_of(sharded), int(sharded["count"])
    present = glob.glob(glob.escape(template).replace(SHARD_PLACE, f"-*-of-{count:05}"))
    if not any(os.path.isfile(os.path.join(folder, METADATA_NAME)) for folder in present):
        return []
    folders = [shard_name(template, number, count) for number in range(count)]
    if missing := next((folder for folder in folders if not os.path.isdir(folder)), None):
        raise FileNotFoundError(errno.ENOENT, "This shard is missing", missing)
    return folders


def _template_of(sharded: re.Match[str]) -> str:
    return sharded["stem"] + SHARD_PLACE + (sharded["suffix"] or "")


def _downloaded_folder(url: str, settings: Settings, scratch: str) -> list[str]:
    """A local copy of the folder at the URL, if it is one of a folder format."""
    from ..storage.remote import Remote, filesystem
    from ..storage.remote.retries import retried

    if not Remote(url, settings.storage_options).is_folder(url):
        return []
    system, path = retried(partial(filesystem, url, settings.storage_options), url)
    found = {key[len(path) :].lstrip("/"): key for key in retried(partial(system.find, path), url)}
    names = [name for name in found if not any(map(is_ignored_folder, name.split("/")[:-1]))]
    if not _listed_format([name for name in names if "/" not in name], names):
        return []
    folder = os.path.join(scratch, os.urandom(8).hex())
    for name in names:
        local = os.path.join(folder, *map(_inside_folder, name.split("/")))
        os.makedirs(os.path.dirname(local), exist_ok=True)
        try:
            retried(partial(system.get_file, found[name], local), f"{url.rstrip('/')}/{name}", 0)
        except ConnectionError as error:
            # `get_file` also writes, and a full disk is not a failure of the connection.
            if isinstance(cause := error.__cause__, OSError) and cause.errno == errno.ENOSPC:
                raise cause from None
            raise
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
    inner = filter(None, map(format_by_suffix, top_names))
    if any(not (format.is_folder or format.may_annotate_folder) for format in inner):
        return None
    for format in FORMATS.values():
        if format.matches_folder and format.matches_folder(top_names, all_names):
            return format
    return None


def _file_format(file: SourceFile) -> Format:
    """A valid TFRecord header decides. Failing that the suffix does, and then the first bytes."""
    if holds_records(file):
        return TFRECORD
    format = format_by_suffix(file.base_name)
    if format is None:
        head = file.head(64)
        matches = (
            each for each in FORMATS.values() if each.signature and re.match(each.signature, head)
        )
        format = next(matches, TFRECORD)
    if format.why_unreadable:
        raise TFRecordError(format.why_unreadable, path=file.name)
    return format


def local_copy(file: SourceFile, scratch: str) -> LocalFile:
    """A copy under the file's own name, with any metadata that lies beside it."""
    folder = os.path.join(scratch, os.urandom(8).hex())
    os.makedirs(folder)
    name = escaped(unquote(file.base_name)) or "copy"
    path = os.path.join(folder, name)
    with read_ahead([file]) as (ahead,), ahead.open() as stream, open(path, "wb") as copy:
        while data := read_fully(stream, 1 << 20):
            copy.write(data)
    if metadata := file.beside(metadata_name(file.base_name)):
        with open(os.path.join(folder, metadata_name(name)), "wb") as copy:
            copy.write(metadata.read_all())
    local = LocalFile(path, os.path.getsize(path))
    local.name = file.name
    return local
