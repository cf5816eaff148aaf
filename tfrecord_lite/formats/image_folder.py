"""A folder of encoded images, with one subfolder per label."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..codec.signatures import IMAGE_SUFFIXES, image_format
from ..data.survey import Survey
from ..errors import SchemaError, TFRecordError, quoted
from ..schema.dtypes import object_array
from .file_names import DistinctNames, escaped
from .layout import Blank, Layout, Part
from .selection import Selection

# The keys that usually hold a record's class, names before numbers.
LABEL_KEYS = (
    "label_name", "class_name", "image/class/text", "label_text", "label", "labels", "class",
    "class_id", "image/class/label", "target", "image/object/class/text",
    "image/object/class/label",
)  # fmt: skip
_NAME_KEYS = ("filename", "file_name", "image/filename")
_IMAGE_NAME = re.compile(r".*\.(jpe?g|jfif|png|gif|bmp|webp)", re.I | re.S)
# We do not decode these, but their bytes can be stored.
_OTHER_IMAGE_NAME = re.compile(r".*\.(tiff?|avif|hei[cf]|jp2|jxl|p[pgb]m)", re.I | re.S)
_PART_BYTES = 8 << 20


@dataclass(frozen=True)
class Keys:
    """Where the records keep their images, their label and their original file name."""

    images: list[str]
    label: str | None
    file_name: str | None

    @classmethod
    def find(cls, survey: Survey, images: list[str], label: str | None) -> Keys:
        if survey.records and not images:
            raise SchemaError(
                "no key holds encoded images (JPEG, PNG, GIF, BMP or WebP) throughout."
            )
        if label is not None and survey.records and label not in survey.context:
            raise survey.no_such_key(label)
        singles = [key for key, tally in survey.context.items() if tally.longest == 1]
        label = label or next((key for key in LABEL_KEYS if key in singles), None)
        return cls(images, label, next((key for key in _NAME_KEYS if key in singles), None))

    def all(self) -> list[str]:
        return [*self.images, *filter(None, (self.label, self.file_name))]


class Sink:
    """Its parts are lists of records as they are stored. Files are named by record number."""

    def __init__(self, folder: str, keys: Keys) -> None:
        os.mkdir(folder)
        self._folder, self._keys, self._number = folder, keys, 0
        self._folder_name, self._key_name = DistinctNames(), DistinctNames()

    def add(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            folder = self._folder
            if len(labels := record.get(self._keys.label or "", ())):
                folder = os.path.join(
                    folder, self._folder_name("+".join(dict.fromkeys(map(as_text, labels))))
                )
                os.makedirs(folder, exist_ok=True)
            for name, image in self._named_images(record):
                with open(
                    os.path.join(folder, name + IMAGE_SUFFIXES[str(image_format(image))]), "xb"
                ) as file:
                    file.write(image)
            self._number += 1

    def _named_images(self, record: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
        stem = f"{self._number:08}"
        for original in record.get(self._keys.file_name or "", ()):
            stem += "-" + escaped(
                os.path.splitext(re.split(r"[/\\]", as_text(original))[-1])[0][:24]
            )
        for key in self._keys.images:
            images = all_values(record.get(key, []))
            name = stem if len(self._keys.images) == 1 else f"{stem[:8]}-{self._key_name(key)}"
            for step, image in enumerate(images):
                yield name if len(images) == 1 else f"{name}-{step:05}", image

    def close(self) -> None:
        pass

    def abort(self) -> None:
        pass


def all_values(stored: Any) -> list[Any]:
    """The values of a feature, or of all the steps of a feature list."""
    return [
        value
        for item in stored
        for value in (item if isinstance(item, list | np.ndarray) else [item])
    ]


def as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(name) or _OTHER_IMAGE_NAME.fullmatch(name))


def walk(folder: str) -> Iterator[str]:
    """All files below a folder in sorted order, passing over what systems hide there."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_raise):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX", "@eaDir"))
            and os.path.realpath(os.path.join(parent, name)) not in seen
        )
        yield from (
            os.path.join(parent, name) for name in sorted(files) if not name.startswith(".")
        )


def _raise(error: OSError) -> None:
    raise error


def read(folder: str, selection: Selection) -> Iterator[tuple[Layout, Part]]:
    """Records of `image`, `filename`, and inside a subfolder `label` and `label_name`.

    Labels number the sorted subfolders, unless their names are numbers themselves.
    """
    names = [
        os.path.relpath(path, folder).replace(os.sep, "/")
        for path in walk(folder)
        if _is_image(path)
    ]
    classes = [
        unicodedata.normalize("NFC", unquote(name.split("/")[0])) if "/" in name else None
        for name in names
    ]
    known = sorted({name for name in classes if name is not None})
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in known) and len(
        set(map(int, known))
    ) == len(known)
    labels = {name: int(name) if are_numbers else number for number, name in enumerate(known)}
    wanted = selection.among(["image", "filename", "label", "label_name"])
    start = 0
    while start < len(names):
        images: list[bytes] = []
        size = 0
        while start + len(images) < len(names) and size < _PART_BYTES:
            with open(os.path.join(folder, names[start + len(images)]), "rb") as file:
                images.append(file.read())
            size += len(images[-1]) + 256
        rows = slice(start, start := start + len(images))
        columns = {
            "image": object_array(images),
            "filename": object_array(
                [os.fsencode(unicodedata.normalize("NFC", name)) for name in names[rows]]
            ),
            "label": np.array([labels.get(name or "", 0) for name in classes[rows]], np.int64),
            "label_name": object_array([os.fsencode(name or "") for name in classes[rows]]),
        }
        blanks = np.array([Blank.ABSENT * (name is None) for name in classes[rows]], np.uint8)
        yield (
            Layout(),
            Part(
                len(images),
                {name: columns[name] for name in wanted},
                {"label": blanks, "label_name": blanks},
            ),
        )


def _is_image(path: str) -> bool:
    if _OTHER_IMAGE_NAME.fullmatch(path):
        return True
    with open(path, "rb") as file:
        is_image = image_format(file.read(32)) is not None
    if not is_image and _IMAGE_NAME.fullmatch(path):
        raise TFRecordError(
            f"{quoted(path, 400)} is named like an image but is not one. Remove or replace it."
        )
    return is_image
