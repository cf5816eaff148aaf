"""Draws tiles in a grid, with a legend for the colours of their boxes. This loads Pillow."""

from __future__ import annotations

import colorsys
import unicodedata
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from ..errors import printable
from ..schema.dtypes import Array

TILE_PIXELS, _COLUMNS = 256, 6
_GAP, _CAPTION_HEIGHT = 8, 20
_BACKGROUND, _FOREGROUND = (24, 26, 31), (232, 234, 238)
# Labels on more boxes than this would hide the image, so only the legend gives them.
_MAX_LABELLED_BOXES = 6
_MAX_LEGEND_ENTRIES = 60


class Tile(NamedTuple):
    """A box is its left, top, right and bottom, as fractions of the image, and its label."""

    image: Image.Image
    label: str
    boxes: list[tuple[list[float], str]]
    step: int | None
    record: int = 0


def thumbnail(pixels: Array) -> Image.Image:
    image = Image.fromarray(pixels).convert("RGB")
    scale = TILE_PIXELS / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    resampling = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
    return image.resize((width, height), resampling)


def draw(tiles: list[Tile]) -> Image.Image:
    font = ImageFont.load_default(12)
    labels = sorted({label for tile in tiles for _, label in tile.boxes})
    colours = {label: _colour(number) for number, label in enumerate(labels)}
    columns = min(_COLUMNS, len(tiles))
    height = max(tile.image.height for tile in tiles)
    cell_width, cell_height = TILE_PIXELS + _GAP, height + _CAPTION_HEIGHT + _GAP
    grid_height = _GAP + -(-len(tiles) // columns) * cell_height
    legend = [label for label in labels if label][:_MAX_LEGEND_ENTRIES]
    legend_height = -(-len(legend) // columns) * _CAPTION_HEIGHT + _GAP * bool(legend)
    sheet = Image.new(
        "RGB", (_GAP + columns * cell_width, grid_height + legend_height), _BACKGROUND
    )
    canvas = ImageDraw.Draw(sheet)
    for number, tile in enumerate(tiles):
        left, top = _GAP + number % columns * cell_width, _GAP + number // columns * cell_height
        image = _with_boxes(tile, colours, font)
        sheet.paste(
            image, (left + (TILE_PIXELS - image.width) // 2, top + (height - image.height) // 2)
        )
        step = "" if tile.step is None else f" step {tile.step}"
        canvas.text(
            (left, top + height + 4),
            _fit_text(f"#{tile.record}{step}  {tile.label}", font, TILE_PIXELS),
            _FOREGROUND,
            font,
        )
    for number, label in enumerate(legend):
        left, top = (
            _GAP + number % columns * cell_width,
            grid_height + number // columns * _CAPTION_HEIGHT,
        )
        canvas.rectangle((left, top + 2, left + 11, top + 13), colours[label])
        canvas.text((left + 18, top), _fit_text(label, font, TILE_PIXELS - 18), _FOREGROUND, font)
    return sheet


def _with_boxes(tile: Tile, colours: dict[str, tuple[int, ...]], font: Any) -> Image.Image:
    image = tile.image.copy()
    canvas = ImageDraw.Draw(image)
    for corners, label in tile.boxes:
        left, right = sorted(side * (image.width - 1) for side in corners[::2])
        top, bottom = sorted(side * (image.height - 1) for side in corners[1::2])
        canvas.rectangle((left, top, right, bottom), outline=colours[label], width=2)
        if label and len(tile.boxes) <= _MAX_LABELLED_BOXES:
            text = _fit_text(label, font, image.width - 4)
            length = font.getlength(text) + 4
            left, top = min(left, image.width - length), max(0, top - 14)
            canvas.rectangle((left, top, left + length, top + 14), colours[label])
            canvas.text((left + 2, top), text, _BACKGROUND, font)
    return image


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep any number of hues apart."""
    hue = (0.33 + number * 0.618034) % 1
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.85 - 0.3 * (number // 5 % 2), 1)
    )


def _fit_text(text: str, font: Any, width: int) -> str:
    """The text cut to a width in pixels.

    Pillow's default font has few letters beyond ASCII, so accents are dropped and others escaped.
    """
    letters = [
        char
        for char in unicodedata.normalize("NFKD", text[:120])
        if not unicodedata.combining(char)
    ]
    text = printable("".join(letters)).encode("ascii", "backslashreplace").decode()
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(text + "...") > width:
        text = text[:-1]
    return text + "..."
