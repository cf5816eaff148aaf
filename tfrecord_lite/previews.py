"""`preview`: a contact sheet of the images of some records, with their labels and boxes.

A *tile* is one image on the sheet. Pillow is imported only when there is something to draw.
"""

from __future__ import annotations

import colorsys
import math
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .arguments import whole_number
from .codec.arrays import codec_for
from .codec.arrays.signatures import CHANNEL_COUNTS, image_format, is_image_shape, to_pixels
from .codec.arrays.tensors import parse_tensor
from .codec.decode.schemaless import SchemalessDecoder
from .codec.encode.values import leaves
from .codec.wire.spans import pack
from .conversion.formats.images import LABEL_KEYS
from .errors import Hint, Message, SchemaError, did_you_mean, listing, printable, quoted
from .inference.values import content_of
from .reading.options import CheckOptions, ErrorHandler, Settings, to_settings
from .reading.reader import Reader
from .reading.sources import AnySource, open_source
from .records.blocks import BlockCursor
from .records.decoding import decode_events, sizer_for
from .records.numbered import Records
from .schema.dtypes import Array
from .schema.features import ImageFeature, Shape
from .storage.files import File
from .tfds.description import find_tfds_folder

if TYPE_CHECKING:
    from PIL.Image import Image
    from typing_extensions import Unpack

# Its left, top, right and bottom, as fractions of the image, and its label.
Box = tuple[list[float], str]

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
_TILE_PIXELS, _COLUMNS = 256, 6
_GAP, _CAPTION_HEIGHT = 8, 20
_BACKGROUND, _FOREGROUND = (24, 26, 31), (232, 234, 238)
# Labels on more boxes than this would hide the image, so only the legend gives them.
_MAX_LABELLED_BOXES = 6
_MAX_LEGEND_ENTRIES = 60


class Tile(NamedTuple):
    image: Image
    label: str
    boxes: list[Box]
    step: int | None
    record: int = 0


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
    with closing(reader.blocks(sizer)) as events, ErrorHandler(settings.on_error) as report:
        results = decode_events(
            BlockCursor(events).take(limit + _EXTRA_RECORDS),
            decoder,
            settings.framing,
            sizer,
            finish=lambda decoded: finder.tiles(*decoder.to_records(decoded)),
        )
        found = (
            tile._replace(record=block.numbers[0], step=block.steps[0])
            if block.steps is not None
            else tile._replace(record=block.numbers[0])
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
            raise SchemaError(_no_feature(self._label, record), record=0, key=self._label)
        self._keys_seen.update(record)
        self.key = self.key or self._find_key(record)
        images = record.get(self.key or "", [])
        if not (self._holds_encoded(images) or self._holds_raw(images, record)):
            return []
        record |= {
            key: _with_names(record[key], names)
            for key, names in self._class_names.items()
            if isinstance(record.get(key), np.ndarray)
        }
        steps = np.unique(np.linspace(0, len(images) - 1, _STEPS_SHOWN).round().astype(int))
        return [self._tile(record, images, step) for step in steps.tolist()]

    def no_images_message(self) -> str:
        if self.key is not None and self.key not in self._keys_seen:
            return _no_feature(self.key, self._keys_seen)
        if self._raw_shape:
            return "found no bytes of that size with 1, 3 or 4 channels. `inspect` shows sizes."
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
        pixels: Any
        if self._holds_encoded(images):
            codec = codec_for(str(self.key), ImageFeature("RGB"))
            (pixels,) = codec.decode(*pack([images[step]]), None)
        else:
            pixels = _raw_pixels(images[step], record, self._raw_shape)
        labels = record.get(self._label or self._find_caption_key(record), [])
        labels = labels[step : step + 1] if len(labels) == len(images) else labels[:8]
        caption = ", ".join(map(_as_text, labels))
        if len(images) > 1:
            return Tile(_thumbnail(pixels), caption, [], step)
        return Tile(_thumbnail(pixels), caption, list(_boxes(record, *pixels.shape[:2])), None)


def _no_feature(key: str, keys: Collection[str]) -> str:
    found = listing(sorted(keys)) or "none"
    return f"no feature {quoted(key)}. It has {found}.{did_you_mean(key, keys)}"


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _with_names(numbers: Any, names: list[str]) -> list[str]:
    """A number with no name stays a number, such as the -1 of an unlabelled test record."""
    return [names[int(n)] if n in range(len(names)) else str(n) for n in numbers.tolist()]


def _boxes(record: dict[str, Any], height: int, width: int) -> Iterator[Box]:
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
    """The pixels of a serialized tensor or of an array's memory. None if no known shape fits.

    Where the user has `given` only a height and a width, the record's other keys may still tell
    whether the channels come first.
    """
    content = content_of(value)
    is_tensor = content.format == "tensor" and content.shape.startswith("uint8")
    arrays = [parse_tensor(value)] if is_tensor else []
    for shape in _stated_shapes(record) + ([given] if given else []):
        for sizes in [shape] if len(shape) != 2 else [(*shape, n) for n in CHANNEL_COUNTS]:
            if min(sizes) > 0 and math.prod(sizes) == len(value):
                arrays.append(np.frombuffer(value, np.uint8).reshape(sizes))
    for array in arrays:
        pixels = to_pixels(array)
        if pixels is not None and given in (None, array.shape, pixels.shape[:2]):
            return pixels
    return None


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


def _thumbnail(pixels: Array) -> Image:
    from PIL.Image import Resampling, fromarray

    image = fromarray(pixels).convert("RGB")
    scale = _TILE_PIXELS / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.resize((width, height), Resampling.NEAREST if scale >= 2 else Resampling.BILINEAR)


def draw(tiles: list[Tile]) -> Image:
    """The tiles in a grid, above a legend for the colours of their boxes."""
    from PIL import Image, ImageDraw, ImageFont

    font = ImageFont.load_default(12)
    labels = sorted({label for tile in tiles for _, label in tile.boxes})
    colours = {label: _colour(number) for number, label in enumerate(labels)}
    legend = [label for label in labels if label][:_MAX_LEGEND_ENTRIES]
    columns, height = min(_COLUMNS, len(tiles)), max(tile.image.height for tile in tiles)
    cell_width, cell_height = _TILE_PIXELS + _GAP, height + _CAPTION_HEIGHT + _GAP
    grid_height = _GAP + math.ceil(len(tiles) / columns) * cell_height
    legend_height = math.ceil(len(legend) / columns) * _CAPTION_HEIGHT + _GAP * bool(legend)
    size = _GAP + columns * cell_width, grid_height + legend_height
    canvas = ImageDraw.Draw(sheet := Image.new("RGB", size, _BACKGROUND))
    for number, (image, label, boxes, step, record) in enumerate(tiles):
        left, top = _GAP + number % columns * cell_width, _GAP + number // columns * cell_height
        _draw_boxes(ImageDraw.Draw(image), image.size, boxes, colours, font)
        margins = (_TILE_PIXELS - image.width) // 2, (height - image.height) // 2
        sheet.paste(image, (left + margins[0], top + margins[1]))
        caption = f"#{record}  {label}" if step is None else f"#{record} step {step}  {label}"
        canvas.text((left, top + height + 4), _fit_text(caption, font), _FOREGROUND, font)
    for number, label in enumerate(legend):
        row, column = divmod(number, columns)
        left, top = _GAP + column * cell_width, grid_height + row * _CAPTION_HEIGHT
        canvas.rectangle((left, top + 2, left + 11, top + 13), colours[label])
        canvas.text((left + 18, top), _fit_text(label, font, _TILE_PIXELS - 18), _FOREGROUND, font)
    return sheet


def _draw_boxes(canvas: Any, size: Shape, boxes: list[Box], colours: Any, font: Any) -> None:
    width, height = size
    for corners, label in boxes:
        left, right = sorted(side * (width - 1) for side in corners[::2])
        top, bottom = sorted(side * (height - 1) for side in corners[1::2])
        canvas.rectangle((left, top, right, bottom), outline=colours[label], width=2)
        if label and len(boxes) <= _MAX_LABELLED_BOXES:
            text = _fit_text(label, font, width - 4)
            length = font.getlength(text) + 4
            left, top = min(left, width - length), max(0, top - 14)
            canvas.rectangle((left, top, left + length, top + 14), colours[label])
            canvas.text((left + 2, top), text, _BACKGROUND, font)


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep any number of hues apart."""
    hue, saturation = (0.33 + number * 0.618034) % 1, 0.85 - 0.3 * (number // 5 % 2)
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, saturation, 1))


def _fit_text(text: str, font: Any, width: int = _TILE_PIXELS) -> str:
    """The text cut to a width in pixels.

    Pillow's default font has few letters beyond ASCII, so accents are dropped and others escaped.
    """
    decomposed = unicodedata.normalize("NFKD", text[:120])
    text = printable("".join(filterfalse(unicodedata.combining, decomposed)))
    text = text.encode("ascii", "backslashreplace").decode()
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."
