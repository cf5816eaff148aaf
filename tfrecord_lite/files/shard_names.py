"""How shards are named: `train.tfrecord-00002-of-00008`, with a compression suffix staying last."""

from __future__ import annotations

import os
import re

SHARD = re.compile(
    r"(?P<stem>.*)-(?P<index>\d{3,})-of-(?P<count>\d{3,})(?P<suffix>\D[^/\\]*)?", re.S
)
# `name@8`, or `name@8.gz`
SHARDED_NAME = re.compile(r"(?P<stem>.*)@(?P<count>[1-9]\d*)(?P<suffix>\.[^/\\]*)?", re.S)
COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".gzip": "gzip", ".zlib": "zlib", ".zz": "zlib"}


def split_compression_suffix(name: str) -> tuple[str, str]:
    stem, suffix = os.path.splitext(name)
    return (stem, suffix) if suffix.lower() in COMPRESSION_BY_SUFFIX else (name, "")


def compression_by_name(name: str) -> str:
    """Also for a name that is already a shard's, such as `train.gz-00000-of-00002`."""
    shard = SHARD.fullmatch(name)
    name = shard["stem"] if shard and not shard["suffix"] else name
    return COMPRESSION_BY_SUFFIX.get(split_compression_suffix(name)[1].lower(), "")


def shard_name(name: str, index: int, count: int) -> str:
    stem, suffix = split_compression_suffix(name)
    return f"{stem}-{index:05}-of-{count:05}{suffix}"


def is_shard_of(candidate: str, name: str) -> bool:
    shard = SHARD.fullmatch(candidate)
    if shard is None:
        return False
    return candidate == shard_name(name, int(shard["index"]), int(shard["count"]))
