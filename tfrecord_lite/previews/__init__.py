"""`preview`: finds the images of some records, with their labels and boxes.

`contact_sheet` draws them. It loads Pillow, so it is imported only when there is something to draw.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ..arguments import whole_number
from ..codec.arrays import decode_image
from ..codec.arrays.signatures import CHANNEL_COUNTS, image_format, is_image_shape, to_pixels
from ..codec.arrays.tensors import parse_tensor
from ..codec.decode.schemaless import SchemalessDecoder
from ..codec.encode.values import leaves
from ..conversion.formats.images import LABEL_KEYS
from ..errors import Hint, Message, SchemaError, TFRecordError, did_you_mean, listing, quoted
from ..inference.values import content_of
from ..reading.options import CheckOptions, Reporter, Settings, to_settings
from ..reading.reader import Reader
from ..reading.sources import AnySource, open_source
from ..records.blocks import BlockCursor
from ..records.decoding import decode_events, sizer_for
from ..records.numbered import Records
from ..schema.dtypes import Array
from ..storage.files import File
from ..tfds.folder import find_tfds_folder

if sys.version_info >= (3, 11):
    from typing import Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack
if TYPE_CHECKING:
    from PIL.Image import Image

    from .contact_sheet import Tile

Shape = tuple[int, ...]

# The search for images ends after this many records more than the number of images asked for.
_EXTRA_RECORDS = 1000
# A record with many images, such as an episode, shows this many of them, evenly spaced.
_STEPS_SHOWN = 6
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


class PreviewOptions(CheckOptions, total=False):
    shuffle: bool
    shuffle_buffer: int | None
    seed: int | None


def preview(
    source: AnySource,
    *,
    limit: int = 24,
    key: str | None = None,
    label: str | None = None,
    raw: Sequence[int] | None = None,
    **options: Unpack[PreviewOptions],
) -> Image:
    """Draw a contact sheet of the images, with their labels and boxes.

    A record with many images, such as an episode, shows six of them. Boxes come from
    `image/object/bbox/xmin` and its siblings, or from a TFDS key that ends in `bbox`, and class
    names from the TFDS folder that holds the files.

    Args:
        source: As for `read`. Of a `Dataset`, the stored images are drawn, before any transform.
        limit: How many images to draw.
        key: The key of the images. The default is the first that has any.
        label: The key of the captions. The default is a usual one, such as "label".
        raw: The (height, width) of images that are raw uint8 pixels, or (channels, height, width)
            if the channels come first. It is not needed for a serialized tensor, or where keys
            such as `shape`, or `height` and `width`, give the size.
        **options: As for `read`: `split`, `shuffle`, `seed`, and how to open and check the files.

    Returns:
        A Pillow image, which a notebook shows and whose `save` writes a file.

    Raises:
        SchemaError: If the first records have no images, or lack `key` or `label`.

    Example:
        >>> with tfr.Writer("pets.tfrecord", {"image": tfr.ImageFeature()}) as writer:
        ...     writer.write({"image": np.zeros((48, 64, 3), np.uint8), "label": "cat"})
        >>> tfr.preview("pets.tfrecord").save("sheet.png")
    """
    from .contact_sheet import draw

    settings = to_settings(options, PreviewOptions)
    return draw(find_tiles(open_source(source, settings).data, settings, limit, key, label, raw)[1])


def find_tiles(
    source: Records | Sequence[File],
    settings: Settings,
    limit: int,
    key: str | None,
    label: str | None,
    raw: Sequence[int] | None,
) -> tuple[str, list[Tile]]:
    """The key of the images, and a tile for each of the first `limit`."""
    limit = whole_number("limit", limit, least=1)
    shape = None if raw is None else tuple(whole_number("raw", size) for size in raw)
    if shape is not None and not is_image_shape(shape):
        raise ValueError(f"raw is a height and a width, or also 1, 3 or 4 channels, not {shape}")
    reader, decoder = Reader(source, settings), SchemalessDecoder()
    class_names = find_tfds_folder(reader.files, settings.storage_options).class_names
    finder = _Finder(key, label, shape, class_names)
    # One record at a time, so that no more images are decoded than are drawn.
    sizer = sizer_for(decoder, max_records=1)
    with closing(reader.blocks(sizer)) as events, Reporter(settings.on_error) as report:
        results = decode_events(
            BlockCursor(events).take(limit + _EXTRA_RECORDS),
            decoder,
            settings.framing,
            sizer,
            finish=lambda decoded: finder.tiles(*decoder.to_records(decoded)),
        )
        found = (
            tile._replace(
                record=block.numbers[0], step=tile.step if block.steps is None else block.steps[0]
            )
            for block, tiles in report.without_errors(results)
            for tile in tiles
        )
        if not (tiles := list(islice(found, limit))):
            raise SchemaError(finder.no_images_message(), path=reader.files[0].name)
    return str(finder.key), tiles


@dataclass
class _Finder:
    """Makes the tiles of each record. With no `key`, the first record with images settles it."""

    key: str | None
    _label: str | None
    _raw_shape: Shape | None
    _class_names: Mapping[str, list[str]]
    _keys_seen: set[str] = field(default_factory=set)

    def tiles(self, stored: dict[str, Any]) -> list[Tile]:
        record = {
            key: leaves(values) if isinstance(values, list) else values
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
        steps = (
            np.unique(np.linspace(0, len(images) - 1, _STEPS_SHOWN).round()).astype(int).tolist()
        )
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
        return Message(
            "found no encoded images. If they are raw pixels, give their size with ",
            Hint("raw=(height, width).", "--raw."),
        )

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
            isinstance(value, bytes) and _raw_pixels(value, record, self._raw_shape) is not None
            for value in values
        )

    def _tile(self, record: dict[str, Any], images: list[bytes], step: int) -> Tile:
        from .contact_sheet import Tile, thumbnail

        try:
            pixels: Any = (
                decode_image(images[step], "RGB")
                if self._holds_encoded(images)
                else _raw_pixels(images[step], record, self._raw_shape)
            )
        except TFRecordError as error:
            raise type(error)(f"{quoted(str(self.key))}: {error}", record=0, key=self.key) from None
        labels = record.get(self._label or self._find_caption_key(record), [])
        labels = labels[step : step + 1] if len(labels) == len(images) else labels[:8]
        caption = ", ".join(map(_as_text, labels))
        if len(images) > 1:
            return Tile(thumbnail(pixels), caption, [], step)
        return Tile(thumbnail(pixels), caption, list(_boxes(record, *pixels.shape[:2])), None)


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _with_names(numbers: Any, names: list[str]) -> list[str]:
    """A number with no name stays a number, such as the -1 of an unlabelled test record."""
    return [names[int(n)] if n in range(len(names)) else str(n) for n in numbers.tolist()]


def _boxes(record: dict[str, Any], height: int, width: int) -> Iterator[tuple[list[float], str]]:
    """Each box's corners and label, stored as by the Object Detection API or as by TFDS."""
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
        (record[key] for key in label_keys if key in record and len(record[key]) == len(corners)),
        [b""] * len(corners),
    )
    for box, label in zip(corners.clip(0, 1).tolist(), labels, strict=True):
        yield box, _as_text(label)


def _raw_pixels(value: bytes, record: dict[str, Any], given: Shape | None) -> Array | None:
    """The pixels of a bytes value, or None if no shape is known that fits it.

    Args:
        value: The memory of an array, or a serialized tensor.
        record: The record that holds it, whose other keys may give its shape.
        given: The user's shape. If it is only a height and a width, the record may still tell
            whether the channels come first.
    """
    for array in _arrays(value, record, given):
        pixels = to_pixels(array)
        if pixels is not None and (given in (None, array.shape, pixels.shape[:2])):
            return pixels
    return None


def _arrays(value: bytes, record: dict[str, Any], given: Shape | None) -> Iterator[Array]:
    """The arrays that the value may hold, most likely first."""
    content = content_of(value)
    if content.format == "tensor" and content.shape.startswith("uint8"):
        yield parse_tensor(value)
    for shape in _stated_shapes(record) + ([given] if given else []):
        sizes = [shape] if len(shape) != 2 else [(*shape, count) for count in CHANNEL_COUNTS]
        for size in sizes:
            if min(size) > 0 and math.prod(size) == len(value):
                yield np.frombuffer(value, np.uint8).reshape(size)


def _stated_shapes(record: dict[str, Any]) -> list[Shape]:
    """The shapes under keys such as `shape`, and pairs such as `image/height` and `image/width`."""
    ints = {
        key: tuple(values.tolist())
        for key, values in record.items()
        if isinstance(values, np.ndarray) and values.dtype.kind == "i" and 1 <= len(values) <= 3
    }
    return [sizes for key, sizes in ints.items() if key.endswith("shape")] + [
        sizes + ints.get(key.removesuffix("height") + "width", ())
        for key, sizes in ints.items()
        if key.endswith("height")
    ]
