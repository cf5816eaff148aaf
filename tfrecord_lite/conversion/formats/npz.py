"""The arrays of an npy folder in one zip archive, as `numpy.load` reads it."""

from __future__ import annotations

import errno
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO

from ...errors import TFRecordError
from ...tables.tabular import ColumnBatch
from ...writing.targets import METADATA_NAME
from . import Batches, ColumnSelection, LocalSource, OutputSpec, npy
from .arrays import ArrayRows
from .file_names import escaped

_LONGEST_COMMENT = 0xFFFF
_COMMENT_START = b'{"version"'
# Names that would lead out of the folder that the archive is unpacked in, or that zip mangles.
_UNSAFE_MEMBER = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)|[\\\x00-\x1f]|.{4000}", re.S)


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    # A zip archive is written one member at a time, so the arrays are first gathered in a folder.
    folder = path + ".arrays"
    written = npy.ArrayFolder(folder, batches, spec)
    members = {
        name: (escaped(name) if _UNSAFE_MEMBER.search(name) else name) + npy.SUFFIX
        for name in written.arrays
    }
    with zipfile.ZipFile(path, "x") as archive:
        for name, array in written.arrays.items():
            # A ZipInfo of our own has a fixed date, so equal input gives equal bytes.
            with (
                archive.open(zipfile.ZipInfo(members[name]), "w", force_zip64=True) as member,
                open(array.path, "rb") as file,
            ):
                shutil.copyfileobj(file, member, 1 << 20)
            os.remove(array.path)
        renamed = {file: name for name, file in members.items() if file != name + npy.SUFFIX}
        stored_json = written.metadata_json(renamed).encode()
        # In the archive's comment, the metadata does not show up among `numpy.load`'s arrays.
        if len(stored_json) <= _LONGEST_COMMENT:
            archive.comment = stored_json
        else:
            archive.writestr(zipfile.ZipInfo(METADATA_NAME), stored_json)
    os.rmdir(folder)


def read(sources: Sequence[LocalSource], selection: ColumnSelection) -> Iterator[Batches]:
    return (_read_file(source.path, selection) for source in sources)


def _read_file(path: str, selection: ColumnSelection) -> Batches:
    with ExitStack() as stack:
        with _unzipping():
            archive = stack.enter_context(zipfile.ZipFile(path))
            stored_json = archive.comment if archive.comment.startswith(_COMMENT_START) else None
            if METADATA_NAME in archive.namelist():
                stored_json = archive.read(METADATA_NAME)

        def rows(member: str, name: str) -> ArrayRows:
            with _unzipping():
                stream = stack.enter_context(archive.open(member))
            return ArrayRows(name, partial(_unzipping, stream))

        files = {
            member: partial(rows, member)
            for member in archive.namelist()
            if member.endswith(npy.SUFFIX)
        }
        if not files and not stored_json and archive.namelist():
            raise TFRecordError("this zip archive holds no .npy arrays. Unpack it first.")
        yield from npy.read_arrays(path, files, os.path.getsize(path), stored_json, selection, str)


@contextmanager
def _unzipping(stream: IO[bytes] | None = None) -> Iterator[IO[bytes] | None]:
    """Report a damaged archive. `zipfile` raises whatever its decompressors and seeks raise."""
    try:
        yield stream
    except (TFRecordError, MemoryError):
        raise
    except Exception as error:
        # Seeking to a damaged offset gives EINVAL. Any other errno is a failure of the disk.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise TFRecordError(f"this is not a valid .npz file ({error}).") from error
