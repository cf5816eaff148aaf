"""File names: what they say of shards, partitions and work folders, and how text becomes one.

A shard is named `train.tfrecord-00002-of-00008`, with a compression suffix staying last. A
*template* is a name that says where the numbers go: `train-{shard}.parquet`.
"""

from __future__ import annotations

import glob
import hashlib
import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch
from itertools import takewhile
from urllib.parse import unquote, unquote_to_bytes

from ..errors import TFRecordError, listing, printable
from ..storage.files import File, inner_path
from .compression import compression_by_suffix, compression_names

SHARD = re.compile(
    r"(?P<stem>.*)-(?P<index>\d{3,})-of-(?P<count>\d{3,})(?P<suffix>\D[^/\\]*)?", re.S
)
SHARD_PLACE = "-{shard}"
# Starts the names in a `cache_dir`, which may lie among the data. Searches pass over them.
CACHE_PREFIX = "tfrecord_lite-cache"
# `name@8`, or `name@8.gz`
_SHARDED_NAME = re.compile(r"(?P<stem>.*)@(?P<count>[1-9]\d*)(?P<suffix>\.[^/\\]*)?", re.S)
# Hadoop's suffix for zlib. Unlike the others, it does not move to the end of a shard's name.
_HADOOP_ZLIB_SUFFIX = ".deflate"
# Compressions that we neither read nor write. A plain file must not get one of these names either.
_OTHER_COMPRESSION_SUFFIX = re.compile(r"\.(lz4|lzo|zip|7z)")

# Such a folder holds valid records, so only its name shows that reading it would repeat data. A
# rule such as "starts with an underscore" would also drop a user's own `_train`.
_IGNORED_FOLDER = re.compile(
    r"""
    \.(?!\.?$).*                                    # hidden, as our own `.partial` folders are
    | _temporary | _spark_metadata | _delta_log     # Hadoop, Spark and Delta Lake
    | __magic(_job-.*)?                             # Hadoop's committer for S3
    | _(task_)?tmp\..* | _impala_insert_staging     # Hive and Impala
    | beam-temp-.*                                  # Apache Beam
    | incomplete\.\w+_.* | .*\.incomplete\w*        # TensorFlow Datasets, Hugging Face
    | __MACOSX | @eaDir | \$RECYCLE\.BIN            # macOS archives, Synology, Windows
    """,
    re.S | re.X,
)
_SEPARATOR = re.compile(f"[/{re.escape(os.sep)}]")
# What Spark and Hive call the folder of the rows whose key is null.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_LONGEST_NAME_BYTES = 200
_UNSAFE = re.compile(r'[%/\\:*?"<>|]|^[. ]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.I | re.S)


def path_parts(name: str) -> list[str]:
    """The names between the slashes of a path or a URL, which HTTP alone percent-encodes."""
    parts = _SEPARATOR.split(inner_path(name).rstrip("/"))
    if parts[0] in ("http:", "https:"):
        return [unquote(part, errors="surrogateescape") for part in parts]
    return parts


def split_compression_suffix(name: str) -> tuple[str, str]:
    """The name without a suffix such as `.gz`, which shards keep last, and that suffix."""
    stem, suffix = os.path.splitext(name)
    is_written = compression_by_suffix(suffix) in compression_names(writable=True)
    moves = is_written and suffix.lower() != _HADOOP_ZLIB_SUFFIX
    return (stem, suffix) if moves else (name, "")


def compression_by_name(name: str) -> str:
    """The compression to write under a name, also a shard's such as `train.gz-00000-of-00002`."""
    name = name.removesuffix(SHARD_PLACE)
    shard = SHARD.fullmatch(name)
    unsharded = shard["stem"] if shard and not shard["suffix"] else name
    suffix = os.path.splitext(unsharded)[1].lower()
    compression = compression_by_suffix(suffix)
    if compression in compression_names(writable=True):
        return compression
    if compression or _OTHER_COMPRESSION_SUFFIX.fullmatch(suffix):
        raise ValueError(
            f"{os.path.basename(name)!r} promises {compression or suffix[1:]} compression, which "
            f"cannot be written{', only read' if compression else ''}. "
            "End the name in .gz or .zlib, or drop the suffix."
        )
    return ""


def is_template(name: str) -> bool:
    """Whether a target's name has `{shard}`. Raises if readers would not recognize its shards."""
    if "{shard}" not in name:
        return False
    if name.count("{shard}") > 1 or not re.search(r"-\{shard\}(?!\d)", name):
        raise ValueError(
            f"{name!r} must have {{shard}} once, after a hyphen and before no digit, as in "
            "'train-{shard}.tfrecord'. Only such names are recognized as shards."
        )
    return True


def around_numbers(name: str) -> tuple[str, str]:
    """What comes before and after `-00002-of-00008` in the names of this target's shards."""
    stem, place, suffix = name.rpartition(SHARD_PLACE)
    return (stem, suffix) if place else split_compression_suffix(name)


def shard_name(name: str, index: int, count: int) -> str:
    stem, suffix = around_numbers(name)
    return f"{stem}-{index:05}-of-{count:05}{suffix}"


def shard_templates(name: str) -> tuple[int, list[str]] | None:
    """The count in `rows.csv@2`, and the templates that it may stand for, the most literal first.

    Here they are `rows.csv-{shard}` and `rows-{shard}.csv`, since writers differ in where they put
    the numbers.
    """
    if not (sharded := _SHARDED_NAME.fullmatch(name)):
        return None
    stem, suffix = sharded["stem"], sharded["suffix"] or ""
    stems = [stem, shorter := os.path.splitext(stem)[0], os.path.splitext(shorter)[0]]
    templates = [each + SHARD_PLACE + stem[len(each) :] + suffix for each in dict.fromkeys(stems)]
    return int(sharded["count"]), templates


class MissingShardError(TFRecordError, FileNotFoundError):
    """Both a missing file and a dataset that is not whole, so either `except` catches it."""

    def __reduce__(self) -> str | tuple[object, ...]:
        # Dask pickles errors with tblib. For a class without a `__reduce__` of its own, that calls
        # `ValueError.__new__`, which refuses a class that is also an OSError.
        return super().__reduce__()


def require_all_shards(names: Iterable[str]) -> None:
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


def require_one_set_per_name(names: Iterable[str]) -> None:
    """Refuse several sets of shards of one name, as a rerun with another count leaves."""
    sets_by_name = defaultdict(set)
    shards = filter(None, map(SHARD.fullmatch, names))
    for stem, count, suffix in {(each["stem"], each["count"], each["suffix"]) for each in shards}:
        unsharded = split_compression_suffix(stem + (suffix or ""))[0]
        sets_by_name[unsharded].add(f"{stem}@{int(count)}{suffix or ''}")
    if rivals := min((sorted(each) for each in sets_by_name.values() if len(each) > 1), default=[]):
        raise TFRecordError(
            f"{listing(rivals)} are sets of shards with one name, so records may repeat. Remove "
            "the stale set, or give the one that you want as the source. To read them all, give "
            "them in a list."
        )


def is_ignored_folder(name: str) -> bool:
    """Whether other tools keep hidden copies or unfinished output in folders of this name."""
    return bool(_IGNORED_FOLDER.fullmatch(name))


def is_in_ignored_folder(folder: str, pattern: str) -> bool:
    """Whether a wildcard of `pattern` led into an ignored folder on the way to `folder`.

    A folder that the pattern spells out, as `out/_temporary/**` or `.*/*` does, was asked for.
    """
    parts, pattern_parts = path_parts(folder), path_parts(pattern)
    literal = sum(takewhile(bool, map(operator.eq, parts, pattern_parts)))
    asked_for = list(filter(is_ignored_folder, pattern_parts[literal:]))
    return any(
        is_ignored_folder(part) and not any(fnmatch(part, each) for each in asked_for)
        for part in parts[literal:]
    )


def label_partitions(
    files: Sequence[File], pattern: str | None = None, are_folders: bool = False
) -> None:
    """Give the files the values of their `key=value` folders, as Spark finds them.

    A key counts if its value differs among the files, or if a wildcard of `pattern` matched its
    folder, also in an earlier call. Any other, as in `runs/lr=0.1/train`, is just part of the path.
    """

    def partitions_in(name: str) -> dict[str, str]:
        # A folder's own name may be a `key=value` too.
        parts = (part.partition("=") for part in path_parts(name)[: None if are_folders else -1])
        return {unquote(key): value for key, equals, value in parts if key and equals}

    found = [(file, partitions_in(file.name)) for file in files if "=" in unquote(file.name)]
    spelled_out = partitions_in(pattern or "").items()
    values: dict[str, str] = {}
    keys = set()
    for file, folders in found:
        for key, value in folders.items():
            is_matched = pattern is not None and (key, value) not in spelled_out
            if values.setdefault(key, value) != value or is_matched or key in file.partitions:
                keys.add(key)
    for file, folders in found:
        file.partitions = {
            key: unquote_to_bytes(os.fsencode(value))
            for key, value in folders.items()
            if key in keys and value != _NULL_PARTITION
        }


def escaped(text: str) -> str:
    """The text as a file name that is valid, and stays inside its folder, on any system.

    Unsafe characters are percent-encoded. A name that would be too long ends in a digest.
    """
    name = _UNSAFE.sub(lambda match: _percent(match[0]), text)
    name = "".join(char if char.isprintable() else _percent(char) for char in name)
    if _DEVICE.fullmatch(name):
        name = _percent(name[0]) + name[1:]
    if len(encoded := name.encode()) > _LONGEST_NAME_BYTES:
        digest = hashlib.sha256(encoded).hexdigest()[:16]
        name = f"{encoded[: _LONGEST_NAME_BYTES - 17].decode(errors='ignore')}~{digest}"
    return name


def _percent(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogateescape"))


class DistinctNames(dict[str, str]):
    """A name for any text. They differ even where a file system ignores case and accents' forms."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def __missing__(self, text: str) -> str:
        name = escaped(text)
        if not name or _folded(name) in self._taken:
            is_short = 0 < len(text.encode(errors="surrogateescape")) < 64
            name = _percent(text) if is_short else f"{name}~{len(self)}"
        self._taken.add(_folded(name))
        return self.setdefault(text, name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
