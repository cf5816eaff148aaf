"""A folder of encoded images, with one subfolder per label. Arrays of pixels become PNG files."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any
from urllib.parse import unquote

import numpy as np

from ...codec.arrays.signatures import IMAGE_SUFFIXES, image_format, is_image_shape, to_pixels
from ...codec.decode.decoder import Decoded, Decoder
from ...codec.encode.values import leaves
from ...errors import SchemaError, TFRecordError, listing, quoted
from ...inference.statistics import Statistics
from ...records.names import is_ignored_folder
from ...schema.dtypes import object_array
from ...schema.features import Feature, ImageFeature, RawFeature, TensorFeature
from ...schema.schema import Schema
from ...storage.files import File
from ...tables import ColumnBatch, Presence, merged_schemas, only_features, open_metadata
from . import Batches, ColumnSelection, ImageKeys, LocalSource, OutputSpec, file_names, in_groups
from .file_names import DistinctNames, escaped, is_image_name, is_split_name, walk

# The keys that usually hold a record's class, names before numbers.
LABEL_KEYS = (
    "label_name", "class_name", "image/class/text", "label_text", "label", "labels", "class",
    "class_id", "image/class/label", "target", "image/object/class/text",
    "image/object/class/label",
)  # fmt: skip
_NAME_KEYS = ("filename", "file_name", "image/filename")
_BATCH_BYTES = 8 << 20
_PIXEL_DTYPES = ("uint8", "uint16")
# Under this backend, the encoder keeps all the bits of 16-bit colour. It does not import OpenCV.
_PNG = ImageFeature(backend="opencv")
# Users number their own images too, so only this list tells which files `overwrite` may remove.
# After its first line, it has the name of one file on each.
_LIST_NAME, _LIST_VERSION = ".tfrecord_lite.files", "version 1"


def find_keys(statistics: Statistics, label: str | None, schema: Schema | None) -> ImageKeys:
    """Choose the keys to write from. `label` and `schema` are the user's, if there are any."""
    images = [key for key, _ in statistics.image_keys()]
    declared = {**schema.features, **schema.sequences} if schema else {}
    arrays = [key for key in declared if key not in images and _is_pixels(declared[key])]
    images += arrays
    if label is not None and statistics.records and label not in statistics.group(False):
        raise statistics.no_such_key(label)
    singles = [key for key, stats in statistics.group(False).items() if stats.longest == 1]
    label = label or next((key for key in LABEL_KEYS if key in singles), None)
    file_name = next((key for key in _NAME_KEYS if key in singles), None)
    wanted = [*images, *filter(None, [label, file_name])]
    stored = only_features(open_metadata(statistics).schema, wanted)
    pixels = only_features(schema or Schema(), arrays)
    return ImageKeys(images, label, file_name, merged_schemas(stored, pixels))


def _is_pixels(feature: Feature) -> bool:
    """Whether the feature may describe an image or a video."""
    if not isinstance(feature, RawFeature | TensorFeature):
        return False
    if feature.dtype is not None and np.dtype(feature.dtype).name not in _PIXEL_DTYPES:
        return False
    if not isinstance(feature.shape, tuple):
        return True
    # A size that each record gives might be the number of channels.
    sizes = [size if isinstance(size, int) and size != -1 else 1 for size in feature.shape]
    return is_image_shape(sizes[-3:])


def to_records(decoder: Decoder, decoded: Decoded) -> list[dict[str, Any]]:
    """The records to write, with a list of PNG files in place of each array of pixels."""
    records = list(decoder.to_records(decoded))
    for column in (each for each in decoder.columns if _is_pixels(each.feature)):
        # Feature lists and `sequence=True` each add a level of lists around the arrays.
        key, depth = column.name, column.has_steps + column.feature.sequence
        for number, record in enumerate(records):
            try:
                record[key] = list(_to_pngs(record[key], depth))
            except SchemaError as error:
                raise SchemaError(f"{quoted(key)} {error}", record=number, key=key) from None
    return records


def _to_pngs(value: Any, depth: int) -> Iterator[bytes]:
    """An array of more than three dimensions is a series of images."""
    from ...codec.arrays.images import encode_image  # This loads Pillow.

    if depth or value.ndim > 3:
        for item in value:
            yield from _to_pngs(item, max(0, depth - 1))
        return
    pixels = to_pixels(value)
    if pixels is None or value.dtype.name not in _PIXEL_DTYPES:
        raise SchemaError(
            f"holds {value.dtype} values of the shape {list(value.shape)}, which is no image. "
            "Pixels are uint8 or uint16, as [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels."
        )
    yield encode_image(pixels, _PNG)


def write(folder: str, batches: Iterable[list[dict[str, Any]]], spec: OutputSpec) -> None:
    """Write each image as it is stored, in a file named by its record's number."""
    keys = spec.image_keys
    assert keys is not None
    os.mkdir(folder)
    label_names, key_names = DistinctNames(), DistinctNames()
    with open(os.path.join(folder, _LIST_NAME), "x", encoding="utf-8") as written:
        print(_LIST_VERSION, file=written)
        for number, record in enumerate(chain.from_iterable(batches)):
            subfolder = ""
            if len(labels := record.get(keys.label or "", ())):
                subfolder = label_names("+".join(dict.fromkeys(map(_as_text, labels)))) + "/"
                os.makedirs(os.path.join(folder, subfolder), exist_ok=True)
            for stem, image in _named_images(number, record, keys, key_names):
                name = subfolder + stem + IMAGE_SUFFIXES[str(image_format(image))]
                with open(os.path.join(folder, name), "xb") as file:
                    file.write(image)
                print(name, file=written)


def written_files(open_file: Callable[[str], File | None], names: list[str]) -> list[str]:
    """Those of a folder's files that a conversion wrote."""
    file = open_file(_LIST_NAME)
    lines = _composed(file.read().decode(errors="replace")).splitlines() if file else []
    listed = {_LIST_NAME, *lines[1:]} if lines[:1] == [_LIST_VERSION] else set()
    return [name for name in names if _composed(name) in listed]


def _named_images(
    number: int, record: dict[str, Any], keys: ImageKeys, key_names: DistinctNames
) -> Iterator[tuple[str, bytes]]:
    """Each image of a record, with its file's name less the suffix."""
    stem = f"{number:08}"
    for original in record.get(keys.file_name or "", ()):
        base_name = re.split(r"[/\\]", _as_text(original))[-1]
        stem += "-" + escaped(os.path.splitext(base_name)[0][:24])
    for key in keys.images:
        images = leaves(record.get(key, []))
        name = stem if len(keys.images) == 1 else f"{stem[:8]}-{key_names(key)}"
        for step, image in enumerate(images):
            yield name if len(images) == 1 else f"{name}-{step:05}", image


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def read(sources: Sequence[LocalSource], selection: ColumnSelection) -> Iterator[Batches]:
    """Records of `image` and `filename`, and inside a subfolder also `label` and `label_name`.

    A label is its subfolder's place among the sorted subfolders of all the sources and of the
    splits beside them, or the subfolder's own name if all those names are numbers.
    """
    wanted = selection.among(["image", "filename", "label", "label_name"])
    names = {source.path: _image_names(source.path) for source in sources}
    classes = set()
    for source in sources:
        classes |= set(map(_class_of, names[source.path]))
        if {"label", "label_name"} & set(wanted):
            with source.named_in_errors():
                _refuse_splits(names[source.path])
            classes |= _classes_of_other_splits(source.path)
    labels = _numbered(sorted(classes - {""}))
    return (_read_folder(source.path, names[source.path], labels, wanted) for source in sources)


def _refuse_splits(names: list[str]) -> None:
    """A lone "train" among other classes, with its images directly in it, is a vehicle."""
    classes = set(map(_class_of, names)) - {""}
    splits = set(filter(is_split_name, classes))
    has_subfolders = any(name.count("/") > 1 and _class_of(name) in splits for name in names)
    if len(splits) > 1 or has_subfolders or (splits and splits == classes):
        raise TFRecordError(
            f"the splits among its subfolders, {listing(sorted(splits))}, would be taken for "
            "classes. Convert each split by itself: its classes get the same numbers in all."
        )


def _classes_of_other_splits(folder: str) -> set[str]:
    """For `pets/val`, the classes in `pets/train` and `pets/test`."""
    parent, name = os.path.split(os.path.abspath(folder))
    splits = filter(is_split_name, os.listdir(parent)) if is_split_name(name) else ()
    return {
        _class_of(f"{inner}/")
        for split in (os.path.join(parent, split) for split in splits)
        for inner in (os.listdir(split) if os.path.isdir(split) else ())
        if os.path.isdir(path := os.path.join(split, inner))
        and not is_ignored_folder(inner)
        and any(is_image_name(file) or _is_image(file) for file in walk(path))
    }


def _read_folder(
    folder: str, names: list[str], labels: dict[str, int], wanted: list[str]
) -> Batches:
    def load(name: str) -> tuple[str, bytes]:
        with open(os.path.join(folder, name), "rb") as file:
            return name, file.read()

    images = map(load, names)
    # Even a tiny image has a name and a label.
    for group in map(dict, in_groups(images, lambda item: len(item[1]) + 256, _BATCH_BYTES)):
        classes = list(map(_class_of, group))
        columns = {
            "image": object_array(list(group.values())),
            "filename": object_array([os.fsencode(_composed(name)) for name in group]),
            "label": np.array([labels.get(name, 0) for name in classes], np.int64),
            "label_name": object_array(list(map(os.fsencode, classes))),
        }
        codes = np.array([Presence.LIST if name else Presence.ABSENT for name in classes], np.uint8)
        presence = {"label": codes, "label_name": codes}
        yield ColumnBatch(len(group), columns, presence=presence).only(wanted)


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
    if file_names.OTHER_IMAGE_NAME.fullmatch(path):
        return True
    with open(path, "rb") as file:
        is_image = image_format(file.read(32)) is not None
    if not is_image and file_names.IMAGE_NAME.fullmatch(path):
        raise TFRecordError(
            f"{quoted(path, 400)} is named like an image but is not one. Remove or replace it."
        )
    return is_image
