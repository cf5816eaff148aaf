"""`preview`: a contact sheet of the images of some records, with their labels and boxes.

A *tile* is one image on the sheet. Pillow is imported only when there is something to draw.
"""

from __future__ import annotations

import colorsys
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, filterfalse, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .codec.arrays import codec_for
from .codec.arrays.signatures import CHANNEL_COUNTS, image_format, is_image_shape, to_pixels
from .codec.arrays.tensors import parse_tensor
from .codec.decode.schemaless import SchemalessDecoder
from .codec.encode.values import leaves
from .codec.wire.spans import pack
from .conversion.formats.images import LABEL_KEYS, as_text
from .errors import Hint, Message, SchemaError, no_such_key, placed, printable
from .inference.statistics import content_of
from .limits import whole_number
from .reading.options import CheckOptions, to_settings
from .reading.reader import Reader
from .reading.sources import AnySource, open_source
from .records.decoding import ORIGIN_RECORD, ORIGIN_STEP
from .schema.dtypes import Array
from .schema.features import ImageFeature, Shape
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
    place: str  # "#7", or "#7 step 2"
    label: str
    boxes: list[Box]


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
        A Pillow image, which a notebook shows and whose `save` writes a file. Its `info` has the
        "key" that was drawn, and the number of "images".

    Raises:
        SchemaError: If the first records have no images, or lack `key` or `label`.

    Example:
        >>> with tfr.Writer("pets.tfrecord", {"image": tfr.ImageFeature()}) as writer:
        ...     writer.write({"image": np.zeros((48, 64, 3), np.uint8), "label": "cat"})
        >>> tfr.preview("pets.tfrecord").save("sheet.png")
    """
    settings = to_settings(options, PreviewOptions)
    limit = whole_number("limit", limit, least=1)
    shape = None if raw is None else tuple(whole_number("raw", size) for size in raw)
    if shape is not None and not is_image_shape(shape):
        raise ValueError(f"raw is a height and a width, or also 1, 3 or 4 channels, not {shape}")
    data = open_source(source, settings).data
    reader = Reader(data, replace(settings, limit=limit + _EXTRA_RECORDS, origin=True))
    class_names = find_tfds_folder(reader.files, settings.storage_options).class_names
    decoder = _TileDecoder(key, label, shape, class_names)
    with closing(reader.decoded(decoder, finish=decoder.tiles)) as found:
        tiles = list(islice(chain.from_iterable(found), limit))
    if not tiles:
        raise placed(decoder.no_images_error(), path=reader.files[0].name)
    sheet = draw(tiles)
    sheet.info.update(key=decoder.key, images=len(tiles))
    return sheet


class _TileDecoder(SchemalessDecoder):
    """Makes the tiles of each record. With no `key`, the first record with images settles it."""

    block_records = 1  # So that no more images are decoded than are drawn.

    def __init__(
        self, key: str | None, label: str | None, raw: Shape | None, names: Mapping[str, list[str]]
    ) -> None:
        super().__init__()
        self.key, self._label, self._raw, self._class_names = key, label, raw, names
        self._keys_seen: set[str] = set()

    def tiles(self, decoded: Any) -> list[Tile]:
        (stored,) = self.to_records(decoded)
        record = {
            key: leaves(each) if isinstance(each, list) else each for key, each in stored.items()
        }
        if self._label is not None and self._label not in record and not self._keys_seen:
            raise placed(no_such_key("no feature", self._label, sorted(record)), record=0)
        self._keys_seen.update(record)
        keys = [self.key] if self.key else sorted(record)
        keys = [key for key in keys if isinstance(next(iter(record.get(key, ())), None), bytes)]
        encoded = [key for key in keys if not self._raw and image_format(record[key][0])]
        raw = (key for key in keys if self._holds_raw(record[key], record))
        if (key := next(chain(encoded, raw), None)) is None:
            return []
        self.key, images = key, record[key]
        for name, names in self._class_names.items():
            if isinstance(record.get(name), np.ndarray):
                record[name] = _with_names(record[name], names)
        labels, tiles = record.get(self._label or self._find_caption_key(record), []), []
        for step in np.unique(np.linspace(0, len(images) - 1, _STEPS_SHOWN).round().astype(int)):
            pixels: Any
            if encoded:
                (pixels,) = codec_for(key, ImageFeature("RGB")).decode(*pack([images[step]]), None)
            else:
                pixels = _raw_pixels(images[step], record, self._raw)
            place = _place(decoded.origin, step if len(images) > 1 else None)
            own = labels[step : step + 1] if len(labels) == len(images) else labels[:8]
            boxes = list(_boxes(record, *pixels.shape[:2])) if len(images) == 1 else []
            tiles.append(Tile(_thumbnail(pixels), place, ", ".join(map(as_text, own)), boxes))
        return tiles

    def no_images_error(self) -> SchemaError:
        if self.key is not None and self.key not in self._keys_seen:
            return no_such_key("no feature", self.key, sorted(self._keys_seen))
        if self._raw:
            problem = "found no bytes of that size with 1, 3 or 4 channels. `inspect` shows sizes."
            return SchemaError(problem)
        problem = "found no encoded images. If they are raw pixels, give their size with "
        return SchemaError(Message(problem, Hint("raw=(height, width).", "--raw.")))

    def _find_caption_key(self, record: dict[str, Any]) -> str:
        # Classes under a prefix, such as `objects/label`, belong to parts of the image.
        classes = [
            key
            for key in self._class_names
            if "/" not in key and isinstance(next(iter(record.get(key, ())), None), str)
        ]
        keys = *_IMAGE_LABEL_KEYS, *classes, *_TEXT_KEYS
        return next((key for key in keys if len(record.get(key, ()))), "")

    def _holds_raw(self, values: Any, record: dict[str, Any]) -> bool:
        return all(
            isinstance(value, bytes) and _raw_pixels(value, record, self._raw) is not None
            for value in values
        )


def _place(origin: dict[str, Array], step: int | None) -> str:
    """A record that is itself a step of an episode has that step's number."""
    step = origin[ORIGIN_STEP][0] if ORIGIN_STEP in origin else step
    return f"#{origin[ORIGIN_RECORD][0]}" + ("" if step is None else f" step {step}")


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
        yield box, as_text(label)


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
    for number, (image, place, label, boxes) in enumerate(tiles):
        left, top = _GAP + number % columns * cell_width, _GAP + number // columns * cell_height
        _draw_boxes(ImageDraw.Draw(image), image.size, boxes, colours, font)
        margins = (_TILE_PIXELS - image.width) // 2, (height - image.height) // 2
        sheet.paste(image, (left + margins[0], top + margins[1]))
        caption = _fit_text(f"{place}  {label}", font)
        canvas.text((left, top + height + 4), caption, _FOREGROUND, font)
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
