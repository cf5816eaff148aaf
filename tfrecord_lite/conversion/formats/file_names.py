"""The names in a folder format: which are read, and how keys and labels become safe ones."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator

from ...records.names import is_ignored_folder

IMAGE_NAME = re.compile(r".*\.(jpe?g|jfif|png|gif|bmp|webp)", re.I | re.S)
# We do not decode these, but their bytes can be stored.
OTHER_IMAGE_NAME = re.compile(r".*\.(tiff?|avif|hei[cf]|jp2|jxl|p[pgb]m)", re.I | re.S)
_LONGEST_NAME_BYTES = 200
_UNSAFE = re.compile(r'[%/\\:*?"<>|]|^[. ]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.I | re.S)


def is_image_name(name: str) -> bool:
    return bool(IMAGE_NAME.fullmatch(name) or OTHER_IMAGE_NAME.fullmatch(name))


def is_split_name(name: str) -> bool:
    return name.lower() in ("train", "val", "valid", "validation", "dev", "test")


def walk(folder: str) -> Iterator[str]:
    """All files below a folder in sorted order, except hidden ones and those in work folders."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not is_ignored_folder(name)
            and os.path.realpath(os.path.join(parent, name)) not in seen
        )
        yield from (
            os.path.join(parent, name) for name in sorted(files) if not name.startswith(".")
        )


def _raise(error: OSError) -> None:
    raise error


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


class DistinctNames:
    """Escaped names that also differ where a file system ignores letter case and accents' forms."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()

    def __call__(self, text: str) -> str:
        if text not in self._names:
            name = escaped(text)
            if not name or _folded(name) in self._taken:
                name = (
                    _percent(text)
                    if 0 < len(text.encode(errors="surrogateescape")) < 64
                    else f"{name}~{len(self._names)}"
                )
            self._names[text] = name
            self._taken.add(_folded(name))
        return self._names[text]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
