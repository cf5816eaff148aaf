"""The pass over a dataset that counts its records, and checks that TFDS can read each of them."""

from __future__ import annotations

import io
from collections import defaultdict
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..codec.decode.decoder import Decoded
from ..errors import SchemaError, quoted
from ..inference.schemas import declared_decoder
from ..progress import SILENT_SECONDS, Progress
from ..records.blocks import Block
from ..records.decoding import decode_events, sizer_for
from ..records.frame_reader import Framing
from ..records.stream import stream
from ..schema.dtypes import Array
from ..schema.ragged import Ragged
from ..storage.files import File
from .description import STEPS, Leaf
from .schemas import schema_of

# The shards are the truth here. An index, or an earlier dataset_info.json, may be out of date.
_FRAMING = Framing(compression="", consults_index=False)
_CHANNELS_BY_PILLOW_MODE = {"1": 1, "L": 1, "I": 1, "I;16": 1, "RGB": 3, "P": 3, "RGBA": 4}


def check_records(files: list[File], leaves: list[Leaf]) -> tuple[list[int], list[Leaf]]:
    """The number of records in each file, and the leaves with what only their images tell."""
    schema = schema_of(leaves, decodes_images=False)
    decoder, checker = declared_decoder(schema), _Checker(leaves, list(schema))
    counts = np.zeros(len(files), np.int64)
    sizer = sizer_for(decoder)
    for file in files:
        file.records = None
    events = stream(files, _FRAMING, sizer)
    with Progress(True, "checked", SILENT_SECONDS) as progress:
        for result in decode_events(events, decoder, _FRAMING, sizer, finish=checker.check):
            assert isinstance(result, tuple)  # Damage is raised.
            block: Block = result[0]
            counts += np.bincount(block.files, minlength=len(files))
            progress.add(len(block))
    return counts.tolist(), [checker.completed(leaf) for leaf in leaves]


class _Checker:
    """Checks what decoding a block under the schema does not."""

    def __init__(self, leaves: list[Leaf], names: list[str]) -> None:
        self._leaves, self._names = leaves, names
        self._channels: dict[str, int] = {}
        self._formats: dict[str, set[str]] = defaultdict(set)

    def check(self, decoded: Decoded) -> None:
        columns, steps = dict(zip(self._names, decoded.columns, strict=True)), {}
        for leaf in self._leaves:
            if leaf.stores_shape:
                continue
            column: Any = columns[leaf.key]
            values, rows = _flatten(column)
            if leaf.is_step:
                is_ragged = isinstance(column, Ragged)
                steps[leaf.key] = (
                    column.lengths if is_ragged else np.full(len(rows), leaf.lengths[0])
                )
            if leaf.kind == "image":
                shapes = self._image_shapes(leaf, values.ravel(), rows)
            elif leaf.encoding != "none" and values.dtype == object:
                shapes = np.fromiter(map(np.size, values), np.int64, len(values))[:, None]
            else:
                _require_known_classes(leaf, values, rows)
                continue
            if len(leaf.lengths) > leaf.is_step:
                _require_one_size(leaf, shapes, rows)
        _require_equal_steps(steps)

    def _image_shapes(self, leaf: Leaf, images: Array, rows: Array) -> Array:
        from PIL import Image

        shapes = np.empty((len(images), 2), np.int64)
        for number, (data, row) in enumerate(zip(images, rows.tolist(), strict=True)):
            try:
                image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
            except (OSError, Image.DecompressionBombError):
                _fail(leaf.key, row, "is not a PNG or a JPEG, which are what TFDS has")
            shapes[number] = image.height, image.width
            self._formats[leaf.key].add(str(image.format).lower())
            if leaf.shape[0] != -1 and leaf.shape[:2] != (image.height, image.width):
                _fail(
                    leaf.key,
                    row,
                    f"is {image.height} high and {image.width} wide, and TFDS does not resize it "
                    f"to {leaf.shape[:2]}. Give its ImageFeature no size, or resize the images",
                )
            self._check_channels(leaf, image, row)
        return shapes

    def _check_channels(self, leaf: Leaf, image: Any, row: int) -> None:
        channels = 4 if leaf.dtype == "float32" else leaf.shape[-1]
        if channels == -1:
            channels = _CHANNELS_BY_PILLOW_MODE.get(image.mode, 0)
            if image.mode == "P" and "transparency" in image.info:
                channels = 4
            if not channels or self._channels.setdefault(leaf.key, channels) != channels:
                problem = f"has an image of mode {image.mode}, and TFDS needs 1, 3 or 4 channels in"
                _fail(leaf.key, row, f"{problem} all. Give its ImageFeature a mode, such as 'RGB'")
        if channels == 4 and image.format == "JPEG":
            _fail(leaf.key, row, "is a JPEG, which TFDS cannot give four channels. Use mode 'RGB'")
        if leaf.has_classes and image.mode not in ("1", "L", "I", "I;16"):
            _fail(leaf.key, row, f"has class names, but is a {image.mode} image. Write it as grey")

    def completed(self, leaf: Leaf) -> Leaf:
        if leaf.kind != "image":
            return leaf
        if leaf.shape[-1] == -1:
            usual = 1 if leaf.has_classes else 3  # Where there is no image to tell.
            leaf = replace(leaf, shape=(*leaf.shape[:2], self._channels.get(leaf.key, usual)))
        is_jpeg = self._formats[leaf.key] == {"jpeg"} and leaf.dtype == "uint8"
        return replace(leaf, image_format="jpeg" if is_jpeg else "png")


def _flatten(column: Any) -> tuple[Array, Array]:
    """The innermost values of a column, and the row of the block that each is in."""
    rows = np.arange(len(column))
    while isinstance(column, Ragged):
        rows, column = np.repeat(rows, column.lengths), column.values
    return column, rows


def _require_known_classes(leaf: Leaf, values: Array, rows: Array) -> None:
    # TFDS uses -1 for a label that is withheld, as in a test split.
    if leaf.has_classes and len(unknown := np.argwhere((values < -1) | (values >= leaf.classes))):
        problem = f"is {values[tuple(unknown[0])]}, and class_names has {leaf.classes} names for it"
        _fail(leaf.key, rows[unknown[0, 0]], problem)


def _require_one_size(leaf: Leaf, shapes: Array, rows: Array) -> None:
    """TFDS stacks the arrays of a list, unless the list is the steps of an episode."""
    differs = (shapes[1:] != shapes[:-1]).any(axis=1) & (rows[1:] == rows[:-1])
    if differs.any():
        problem = f"holds arrays of different sizes, which TFDS allows only for the {STEPS} of an"
        _fail(leaf.key, rows[differs.argmax()], f"{problem} episode. Write them under '{STEPS}/'")


def _require_equal_steps(steps: dict[str, Array]) -> None:
    first = next(iter(steps), "")
    for key, counts in steps.items():
        if (differs := counts != steps[first]).any():
            row = differs.argmax()
            _fail(
                key,
                row,
                f"has {counts[row]} steps, and {quoted(first)} has {steps[first][row]}. A step of "
                "n values needs partitions=[RaggedFeature.UniformRowLength(n)]",
            )


def _fail(key: str, row: Any, problem: str) -> NoReturn:
    """The decode loop turns the row into a file and a record."""
    raise SchemaError(f"{quoted(key)} {problem}.", record=row, key=key)
