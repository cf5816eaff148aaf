"""The names under which other tools keep hidden copies and unfinished output.

Such a folder holds valid records, so only its name shows that reading it would repeat data. The
names are listed one by one because a rule such as "starts with an underscore" would also drop a
user's own `_train`.
"""

from __future__ import annotations

import operator
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatch
from itertools import takewhile

from ...errors import listing, warn
from ..files import inner_path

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
# Hadoop, gsutil, Chrome, WinSCP, Hugging Face and TensorFlow rename a file once it is complete.
_UNFINISHED_FILE = re.compile(
    r".*\.(_COPYING_|gstmp|crdownload|filepart|incomplete|tempstate\d+)", re.S
)
_SEPARATOR = re.compile(f"[/{re.escape(os.sep)}]")


def is_ignored_folder(name: str) -> bool:
    return bool(_IGNORED_FOLDER.fullmatch(name))


def is_unfinished_file(name: str) -> bool:
    return bool(_UNFINISHED_FILE.fullmatch(name))


def path_parts(path: str) -> list[str]:
    return _SEPARATOR.split(path)


def is_in_ignored_folder(folder: str, pattern: str) -> bool:
    """Whether a wildcard of `pattern` led into an ignored folder on the way to `folder`.

    A folder that the pattern spells out, as `out/_temporary/**` or `.*/*` does, was asked for.
    """
    parts, pattern_parts = path_parts(folder), path_parts(pattern)
    literal = sum(takewhile(bool, map(operator.eq, parts, pattern_parts)))
    return any(
        is_ignored_folder(part) and not _is_spelled_out(part, pattern_parts[literal:])
        for part in parts[literal:]
    )


def _is_spelled_out(name: str, patterns: Iterable[str]) -> bool:
    return any(is_ignored_folder(pattern) and fnmatch(name, pattern) for pattern in patterns)


_PARTITION = re.compile(r"(?P<key>[^=]+)=(?P<value>.*)", re.S)


def partition_keys(names: Iterable[str]) -> list[str]:
    """The keys whose value differs between these files. A constant one tells no records apart."""
    folders = {part for name in names if "=" in name for part in path_parts(inner_path(name))[:-1]}
    values = defaultdict(set)
    for partition in filter(None, map(_PARTITION.fullmatch, folders)):
        values[partition["key"]].add(partition["value"])
    return sorted(key for key in values if len(values[key]) > 1)


def warn_of_dropped_keys(keys: Iterable[str]) -> None:
    if keys := list(keys):
        warn(
            f"the files are in key=value partition folders, and the values of {listing(keys)} are "
            "only in the folders' names, so the records do not have them. To keep them, read each "
            "folder by itself. If they are not needed, name the keys that are."
        )
