"""A folder of encoded images, with one subfolder per label."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...codec.arrays.signatures import IMAGE_SUFFIXES, image_format
from ...errors import SchemaError, TFRecordError, listing, quoted, warn
from ...inference.statistics import Statistics
from ...schema.dtypes import object_array
from ...schema.schema import Schema
from ...tables.tabular import ColumnBatch, Metadata, Presence
from .file_names import IMAGE_NAME, OTHER_IMAGE_NAME, DistinctNames, escaped, walk
from .interface import Batches, ColumnSelection, ImageKeys, LocalSource, OutputSpec
from .raw_pixels import pixel_features

# The keys that usually hold a record's class, names before numbers.
LABEL_KEYS = (
    "label_name", "class_name", "image/class/text", "label_text", "label", "labels", "class",
    "class_id", "image/class/label", "target", "image/object/class/text",
    "image/object/class/label",
)  # fmt: skip
_NAME_KEYS = ("filename", "file_name", "image/filename")
_BATCH_BYTES = 8 << 20


def find_keys(statistics: Statistics, label: str | None, schema: Schema | None) -> ImageKeys:
    """Choose the keys to write from. `label` and `schema` are the user's, if there are any."""
    images = [key for key, _ in statistics.image_keys()]
    pixels = None if schema is None else pixel_features(schema)
    if pixels and images:
        warn(
            f"the raw pixels of {listing(pixels)} are left out, because there are encoded images. "
            f"To write them, leave {listing(images)} out of the schema"
        )
        pixels = None
    images = images or list(pixels or ())
    if statistics.records and not images:
        raise SchemaError(
            "no key holds encoded images (JPEG, PNG, GIF, BMP or WebP) throughout. For raw pixels, "
            "give a schema such as {'image': RawFeature([28, 28, 1], 'uint8')}."
        )
    if label is not None and statistics.records and label not in statistics.context:
        raise statistics.no_such_key(label)
    singles = [key for key, stats in statistics.context.items() if stats.longest == 1]
    label = label or next((key for key in LABEL_KEYS if key in singles), None)
    file_name = next((key for key in _NAME_KEYS if key in singles), None)
    return ImageKeys(images, label, file_name, pixels)


def write(folder: str, batches: Iterable[list[dict[str, Any]]], spec: OutputSpec) -> None:
    """Write each image as it is stored, in a file named by its record's number."""
    keys = spec.image_keys
    assert keys is not None
    os.mkdir(folder)
    label_names, key_names = DistinctNames(), DistinctNames()
    for number, record in enumerate(chain.from_iterable(batches)):
        subfolder = folder
        if len(labels := record.get(keys.label or "", ())):
            label = "+".join(dict.fromkeys(map(as_text, labels)))
            subfolder = os.path.join(folder, label_names(label))
            os.makedirs(subfolder, exist_ok=True)
        for name, image in _named_images(number, record, keys, key_names):
            suffix = IMAGE_SUFFIXES[str(image_format(image))]
            with open(os.path.join(subfolder, name + suffix), "xb") as file:
                file.write(image)


def _named_images(
    number: int, record: dict[str, Any], keys: ImageKeys, key_names: DistinctNames
) -> Iterator[tuple[str, bytes]]:
    """Each image of a record, with its file's name less the suffix."""
    stem = f"{number:08}"
    for original in record.get(keys.file_name or "", ()):
        base_name = re.split(r"[/\\]", as_text(original))[-1]
        stem += "-" + escaped(os.path.splitext(base_name)[0][:24])
    for key in keys.images:
        images = all_values(record.get(key, []))
        name = stem if len(keys.images) == 1 else f"{stem[:8]}-{key_names(key)}"
        for step, image in enumerate(images):
            yield name if len(images) == 1 else f"{name}-{step:05}", image


def all_values(stored: Any) -> list[Any]:
    """The values of a feature, or of all the steps of a feature list."""
    return [
        value
        for item in stored
        for value in (item if isinstance(item, list | np.ndarray) else [item])
    ]


def as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def read(sources: Sequence[LocalSource], selection: ColumnSelection) -> Iterator[Batches]:
    """Records of `image` and `filename`, and inside a subfolder also `label` and `label_name`.

    A label is its subfolder's place among the sorted subfolders of all the sources, or the
    subfolder's own name if all those names are numbers.
    """
    wanted = selection.among(["image", "filename", "label", "label_name"])
    names = {source.path: _image_names(source.path) for source in sources}
    classes = {_class_of(name) for name in chain.from_iterable(names.values())}
    labels = _numbered(sorted(classes - {""}))
    return (_read_folder(source.path, names[source.path], labels, wanted) for source in sources)


def _read_folder(
    folder: str, names: list[str], labels: dict[str, int], wanted: list[str]
) -> Batches:
    images, size = {}, 0
    for name in names:
        with open(os.path.join(folder, name), "rb") as file:
            images[name] = file.read()
        size += len(images[name]) + 256  # Even a tiny image has a name and a label.
        if size >= _BATCH_BYTES:
            yield Metadata(), _to_batch(images, labels, wanted)
            images, size = {}, 0
    if images:
        yield Metadata(), _to_batch(images, labels, wanted)


def _to_batch(images: dict[str, bytes], labels: dict[str, int], wanted: list[str]) -> ColumnBatch:
    classes = list(map(_class_of, images))
    columns = {
        "image": object_array(list(images.values())),
        "filename": object_array([os.fsencode(_composed(name)) for name in images]),
        "label": np.array([labels.get(name, 0) for name in classes], np.int64),
        "label_name": object_array(list(map(os.fsencode, classes))),
    }
    presence = np.array([Presence.LIST if name else Presence.ABSENT for name in classes], np.uint8)
    kept = {name: columns[name] for name in wanted}
    return ColumnBatch(len(images), kept, {"label": presence, "label_name": presence})


def _image_names(folder: str) -> list[str]:
    paths = filter(_is_image, walk(folder))
    return [os.path.relpath(path, folder).replace(os.sep, "/") for path in paths]


def _class_of(name: str) -> str:
    """The first subfolder's name, or nothing for an image outside any."""
    subfolder, slash, _ = name.partition("/")
    return _composed(unquote(subfolder, errors="surrogateescape")) if slash else ""


def _composed(text: str) -> str:
    """The same name on every system: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


def _numbered(classes: list[str]) -> dict[str, int]:
    numbers = {name: int(name) for name in classes if re.fullmatch(r"-?[0-9]{1,18}", name)}
    if len(set(numbers.values())) == len(classes):
        return numbers
    return {name: number for number, name in enumerate(classes)}


def _is_image(path: str) -> bool:
    if OTHER_IMAGE_NAME.fullmatch(path):
        return True
    with open(path, "rb") as file:
        is_image = image_format(file.read(32)) is not None
    if not is_image and IMAGE_NAME.fullmatch(path):
        raise TFRecordError(
            f"{quoted(path, 400)} is named like an image but is not one. Remove or replace it."
        )
    return is_image
