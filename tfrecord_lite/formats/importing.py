"""From the other formats to framed records."""

from __future__ import annotations

import importlib
from collections.abc import Generator
from contextlib import closing
from typing import Any

from ..errors import TFRecordError, placed
from ..files.handles import LocalFile
from ..schema.schema import Schema
from .detection import copied
from .records import Framed, to_frames
from .selection import Selection

_READERS = {
    "npz": "npz",
    "npy": "npy",
    "parquet": "parquet",
    "jsonl": "jsonl_reader",
    "images": "image_folder",
}


def import_frames(
    format: str,
    sources: list[Any],
    schema: Schema | None,
    selection: Selection,
    limit: int | None,
    scratch: str,
) -> Generator[Framed]:
    """`sources` are files, or the paths of folders."""
    reader = importlib.import_module(f".{_READERS[format]}", __package__)
    left = 1 << 62 if limit is None else limit
    for source in sources:
        if not isinstance(source, str | LocalFile):
            source = copied(source, scratch)
        name, path = (source, source) if isinstance(source, str) else (source.name, source.path)
        with closing(_frames(reader.read(path, selection), schema, name)) as pieces:
            for data, bounds in pieces:
                bounds = bounds[: left + 1]
                left -= len(bounds) - 1
                yield data[: bounds[-1]], bounds
                if not left:
                    return


def _frames(parts: Any, schema: Schema | None, name: str) -> Generator[Framed]:
    done = 0
    try:
        with closing(parts):
            for layout, part in parts:
                try:
                    yield from to_frames(layout, part, schema)
                except TFRecordError as error:
                    error.record = None if error.record is None else error.record + done
                    raise
                done += len(part)
    except TFRecordError as error:
        raise placed(error, path=name, record=error.record) from error.__cause__
