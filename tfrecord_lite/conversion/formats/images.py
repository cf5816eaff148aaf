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
from ...errors import SchemaError, TFRecordError, error_about, listing, quoted
from ...inference.statistics import Statistics
from ...records.finding import System, system_for
from ...records.names import DistinctNames, escaped, is_ignored_folder, path_parts
from ...schema.dtypes import object_array
from ...schema.features import Feature, ImageFeature, RawFeature, TensorFeature
from ...schema.schema import Schema
from ...storage.files import File, inner_path, is_url
from ...storage.parallel import REQUESTS, ordered_map
from ...tables import ColumnBatch, Presence, inferred_metadata, merged_schemas, only_features
from . import Batches, ColumnSelection, Folder, ImageKeys, OutputSpec, in_groups

# The keys that usually hold a record's class, names before numbers.
LABEL_KEYS = (
    "label_name", "class_name", "image/class/text", "label_text", "label", "labels", "class",
    "class_id", "image/class/label", "target", "image/object/class/text",
    "image/object/class/label",
)  # fmt: skip
_NAME_KEYS = ("filename", "file_name", "image/filename")
_SPLIT_NAMES = ("train", "val", "valid", "validation", "dev", "test")
_IMAGE_NAME = re.compile(r".*\.(jpe?g|jfif|png|gif|bmp|webp)", re.I | re.S)
# We do not decode these, but their bytes can be stored.
_OTHER_IMAGE_NAME = re.compile(r".*\.(tiff?|avif|hei[cf]|jp2|jxl|p[pgb]m)", re.I | re.S)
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
    stored = only_features(inferred_metadata(statistics, is_sample=True).schema, wanted)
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
                raise error_about(key, str(error), number) from None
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
                subfolder = label_names["+".join(dict.fromkeys(map(as_text, labels)))] + "/"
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
        own = re.split(r"[/\\]", as_text(original))[-1]
        stem += "-" + escaped(os.path.splitext(own)[0][:24])
    for key in keys.images:
        images = leaves(record.get(key, []))
        name = stem if len(keys.images) == 1 else f"{stem[:8]}-{key_names[key]}"
        for step, image in enumerate(images):
            yield name if len(images) == 1 else f"{name}-{step:05}", image


def as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def read(folders: Sequence[Folder], selection: ColumnSelection) -> Iterator[Batches]:
    """Records of `image` and `filename`, and inside a subfolder also `label` and `label_name`.

    A label is its subfolder's place among the sorted subfolders of all the sources and of the
    splits beside them, or the subfolder's own name if all those names are numbers.
    """
    wanted = selection.among(["image", "filename", "label", "label_name"])
    found, classes = [], set[str]()
    for folder in folders:
        system = system_for(folder.path, folder.storage_options)
        images = dict(_images(system, folder.path))
        found.append((system, images))
        if {"label", "label_name"} & set(wanted):
            classes |= _classes(images, folder) | _classes_of_splits(system, folder.path)
    labels = _numbered(sorted(classes))
    return (_read_folder(system, images, labels, wanted) for system, images in found)


def files_in(system: System, folder: str) -> dict[str, str]:
    """The path or URL of each file that is not hidden, by its name, in sorted order."""
    files = sorted((path_parts(file)[-1], file) for file in system.list_folder(folder))
    return {name: file for name, file in files if not name.startswith(".")}


def _subfolders(system: System, folder: str) -> dict[str, str]:
    subfolders = sorted((path_parts(each)[-1], each) for each in system.subfolders(folder))
    return {name: each for name, each in subfolders if not is_ignored_folder(name)}


def walk(system: System, folder: str, seen: set[str] | None = None) -> Iterator[tuple[str, str]]:
    """As `files_in`, and then those of the subfolders, under names such as "cat/1.jpg"."""
    seen = set() if seen is None else seen
    seen.add(os.path.realpath(folder))  # A link may lead back to it.
    yield from files_in(system, folder).items()
    new = {k: v for k, v in _subfolders(system, folder).items() if os.path.realpath(v) not in seen}
    for name, subfolder in new.items():
        yield from ((f"{name}/{inner}", file) for inner, file in walk(system, subfolder, seen))


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_NAME.fullmatch(name) or _OTHER_IMAGE_NAME.fullmatch(name))


def _images(system: System, folder: str) -> Iterator[tuple[str, str]]:
    for name, path in walk(system, folder):
        file = None if is_image_name(name) else system.file(path)
        if file is None or (file.access != "once" and image_format(file.read(0, 32))):
            yield name, path


def _classes(names: Iterable[str], folder: Folder) -> set[str]:
    """A lone "train" among other classes, with its images directly in it, is a vehicle."""
    classes = set(map(_class_of, names)) - {""}
    splits = {name for name in classes if name.lower() in _SPLIT_NAMES}
    has_subfolders = any(name.count("/") > 1 and _class_of(name) in splits for name in names)
    if len(splits) > 1 or has_subfolders or (splits and splits == classes):
        raise TFRecordError(
            f"the splits among its subfolders, {listing(sorted(splits))}, would be taken for "
            "classes. Convert each split by itself: its classes get the same numbers in all.",
            path=folder.name,
        )
    return classes


def _classes_of_splits(system: System, folder: str) -> set[str]:
    """For `pets/val`, the classes in `pets/train` and `pets/test`."""
    path = inner_path(folder) if is_url(folder) else os.path.abspath(folder)
    parent, own = os.path.split(path.rstrip("/"))
    if own.lower() not in _SPLIT_NAMES or parent.endswith(":"):  # A bucket has no parent.
        return set()
    parent = folder.replace(path, f"{parent}/", 1) if is_url(folder) else parent
    return {
        _class_of(f"{name}/")
        for split, sibling in _subfolders(system, parent).items()
        if split.lower() in _SPLIT_NAMES
        for name, subfolder in _subfolders(system, sibling).items()
        if any(_images(system, subfolder))
    }


def _read_folder(
    system: System, images: dict[str, str], labels: dict[str, int], wanted: list[str]
) -> Batches:
    def load(name: str) -> tuple[str, bytes]:
        file = system.file(images[name])
        image = file.read(0, file.size or None)
        if not image_format(image) and _IMAGE_NAME.fullmatch(name):
            problem = "is named like an image but is not one. Remove or replace it."
            raise TFRecordError(f"{quoted(file.name, 400)} {problem}")
        return name, image

    loaded = ordered_map(load, images, REQUESTS if system.is_concurrent else 1)
    # Even a tiny image has a name and a label.
    for group in map(dict, in_groups(loaded, lambda item: len(item[1]) + 256, _BATCH_BYTES)):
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
