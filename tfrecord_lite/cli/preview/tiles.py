"""Decodes a record into tiles. A tile is one resized image, with its label and its boxes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...codec.arrays import decode_image
from ...codec.arrays.signatures import image_format
from ...codec.decode.decoder import BlockDecoder
from ...codec.decode.schemaless import SchemalessDecoder
from ...codec.wire.spans import Bytes, Spans
from ...conversion.formats.images import LABEL_KEYS, all_values, as_text
from ...errors import SchemaError, TFRecordError, did_you_mean, listing, quoted
from .raw_pixels import raw_pixels

TILE_PIXELS = 256
# A record with many images, such as an episode, shows this many of them, evenly spaced.
STEPS_SHOWN = 6
_IMAGE_LABEL_KEYS = tuple(key for key in LABEL_KEYS if "object" not in key)
# What serves as the caption of an image that has no label.
_TEXT_KEYS = (
    "steps/language_instruction",
    "steps/observation/natural_language_instruction",
    "caption",
    "text",
    "filename",
    "file_name",
    "image/filename",
)
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX_LABEL_KEYS = ("image/object/class/text", "image/object/class/label")


class Box(NamedTuple):
    """Left, top, right and bottom, as fractions of the image."""

    corners: tuple[float, ...]
    label: str


class Tile(NamedTuple):
    image: Image.Image
    label: str
    boxes: list[Box]
    step: int | None
    record: int = 0


class TileDecoder(BlockDecoder[list[Tile]]):
    """A block decoder for one record at a time, whose result is the record's tiles."""

    block_records = 1

    def __init__(
        self,
        key: str | None,
        label: str | None,
        raw_shape: tuple[int, ...] | None,
        class_names: Mapping[str, list[str]],
    ) -> None:
        self._class_names = class_names
        self.key, self._label, self._raw_shape = key, label, raw_shape
        self._decoder = SchemalessDecoder()
        self._keys_seen: set[str] = set()

    def decode(self, buffer: Bytes, payloads: Spans) -> list[Tile]:
        (stored,) = self._decoder.to_records(self._decoder.decode(buffer, payloads))
        record = {
            key: all_values(values) if isinstance(values, list) else values
            for key, values in stored.items()
        }
        if self._label is not None and self._label not in record and not self._keys_seen:
            raise SchemaError(
                f"no feature {quoted(self._label)}.{did_you_mean(self._label, record)}",
                record=0,
                key=self._label,
            )
        self._keys_seen.update(record)
        self.key = self.key or self._find_key(record)
        images = record.get(self.key or "", [])
        if not (self._holds_encoded(images) or self._holds_raw(images, record)):
            return []
        steps = np.unique(np.linspace(0, len(images) - 1, STEPS_SHOWN).round()).astype(int).tolist()
        record |= {
            key: _with_names(record[key], names)
            for key, names in self._class_names.items()
            if isinstance(record.get(key), np.ndarray)
        }
        return [self._tile(record, images, step) for step in steps]

    def no_images_message(self) -> str:
        keys = sorted(self._keys_seen)
        if self.key is not None and self.key not in keys:
            advice = did_you_mean(self.key, keys)
            return f"no feature {quoted(self.key)}. It has {listing(keys) or 'none'}.{advice}"
        if self._raw_shape:
            return (
                "found no bytes of that size with 1, 3 or 4 channels. `inspect` shows their sizes."
            )
        return "found no encoded images. If they are raw pixels, give their size with --raw."

    def _find_key(self, record: dict[str, Any]) -> str | None:
        keys = sorted(record)
        encoded = (key for key in keys if self._holds_encoded(record[key]))
        raw = (key for key in keys if self._holds_raw(record[key], record))
        return next(chain(encoded, raw), None)

    def _find_caption_key(self, record: dict[str, Any]) -> str:
        # Classes under a prefix, such as `objects/label`, belong to parts of the image.
        classes = [
            key
            for key in self._class_names
            if "/" not in key and isinstance(next(iter(record.get(key, ())), None), str)
        ]
        keys = *_IMAGE_LABEL_KEYS, *classes, *_TEXT_KEYS
        return next((key for key in keys if len(record.get(key, ()))), "")

    def _holds_encoded(self, values: Any) -> bool:
        if self._raw_shape or not len(values):
            return False
        return isinstance(values[0], bytes) and image_format(values[0]) is not None

    def _holds_raw(self, values: Any, record: dict[str, Any]) -> bool:
        return len(values) > 0 and all(
            isinstance(value, bytes) and raw_pixels(value, record, self._raw_shape) is not None
            for value in values
        )

    def _pixels(self, record: dict[str, Any], images: list[bytes], step: int) -> Any:
        if not self._holds_encoded(images):
            return raw_pixels(images[step], record, self._raw_shape)
        try:
            return decode_image(images[step], "RGB")
        except TFRecordError as error:
            raise type(error)(f"{quoted(str(self.key))}: {error}", record=0, key=self.key) from None

    def _tile(self, record: dict[str, Any], images: list[bytes], step: int) -> Tile:
        image = Image.fromarray(self._pixels(record, images, step)).convert("RGB")
        width, height = image.size
        scale = TILE_PIXELS / max(height, width)
        resampling = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
        image = image.resize(
            (max(1, round(width * scale)), max(1, round(height * scale))), resampling
        )
        labels = record.get(self._label or self._find_caption_key(record), [])
        labels = labels[step : step + 1] if len(labels) == len(images) else labels[:8]
        boxes = list(_boxes(record, width, height)) if len(images) == 1 else []
        return Tile(
            image, ", ".join(map(as_text, labels)), boxes, step if len(images) > 1 else None
        )


def _with_names(numbers: Any, names: list[str]) -> list[str]:
    """A number with no name stays a number, such as the -1 of an unlabelled test record."""
    return [names[int(n)] if n in range(len(names)) else str(n) for n in numbers.tolist()]


def _boxes(record: dict[str, Any], width: int, height: int) -> Iterator[Box]:
    """The bounding boxes, stored as by the Object Detection API or as by TFDS."""
    sides = [record.get(f"image/object/bbox/{corner}", []) for corner in _CORNERS]
    label_keys: tuple[str, ...] = _BOX_LABEL_KEYS
    if key := next((key for key in sorted(record) if key.rpartition("/")[2] == "bbox"), None):
        sides = [record[key][index::4] for index in (1, 0, 3, 2)]
        label_keys = (key.removesuffix("bbox") + "label",)
    if len(set(map(len, sides))) > 1 or not all(isinstance(side, np.ndarray) for side in sides):
        return
    corners = np.nan_to_num(np.column_stack(sides).astype(float))
    if corners.max(initial=0) > 2:  # The corners are in pixels, and not in fractions.
        corners /= [width, height, width, height]
    labels = next(
        (record[key] for key in label_keys if len(record.get(key, ())) == len(corners)),
        [b""] * len(corners),
    )
    for box, label in zip(corners.clip(0, 1).tolist(), labels, strict=True):
        yield Box(tuple(box), as_text(label))
