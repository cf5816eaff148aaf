"""`tfrecord-lite preview`.

`tiles` finds the images in the records, with `raw_pixels` for those that are not encoded, and
`contact_sheet` draws them. They import Pillow, so they are imported only when this command runs.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING

from ...codec.arrays.pixels import is_image_shape
from ...errors import SchemaError, plural, printable
from ...reading.damage import Reporter
from ...reading.options import Settings, to_settings
from ...reading.reader import Reader
from ...records.block_size import BlockSizer
from ...records.blocks import BlockCursor
from ...records.decoding import decode_events
from ...storage.files import SourceFile
from ...writing.targets import Target
from .. import common
from ..tfds_folder import find_tfds_folder

if TYPE_CHECKING:
    from .tiles import Tile, TileDecoder

SUMMARY = "Draw a PNG contact sheet of the images, with their labels and boxes."
EXAMPLES = [
    "preview train.tfrecord sheet.png",
    "preview digits.tfrecord sheet.png --key image_raw --raw 28x28",
]
# The search for images ends after this many records more than the number of images asked for.
_EXTRA_RECORDS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    common.add_target(parser, "the PNG to write")
    add = parser.add_argument
    add(
        "-n",
        "--limit",
        type=common.at_least(1),
        default=24,
        metavar="N",
        help="how many images (24)",
    )
    add("--key", help="the key of the images; by default the first that has any")
    add("--label", metavar="KEY", help="what to write under each")
    add(
        "--raw",
        type=_raw_shape,
        metavar="HxW",
        help="the images are raw uint8 pixels of this size; or give CxHxW if channels come first",
    )
    add("--shuffle", action="store_true", help="draw random records")
    add("--seed", type=int, help="for the same records again")
    common.add_damage_options(parser)


def _raw_shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch("[1-9][0-9]*([x,][1-9][0-9]*){2}", text.lower()):
        return common.height_and_width(text)
    shape = tuple(map(int, re.findall("[0-9]+", text)))
    if not is_image_shape(shape):
        raise argparse.ArgumentTypeError(f"{text!r} does not begin or end with 1, 3 or 4 channels")
    return shape


def run(options: argparse.Namespace) -> None:
    from .contact_sheet import draw
    from .tiles import TileDecoder

    if not options.target.lower().endswith(".png"):
        raise ValueError(f"the last argument is the PNG to write, not {options.target!r}")
    settings = to_settings(
        common.read_options(options) | {"shuffle": options.shuffle, "seed": options.seed}
    )
    files = settings.files(common.sources(options))
    target = Target(options.target, settings.storage_options)
    target.require_no_folder()
    target.require_free([file.name for file in files], options.overwrite)
    class_names = find_tfds_folder(files, settings.storage_options).class_names
    decoder = TileDecoder(options.key, options.label, options.raw, class_names)
    with closing(_tiles(files, settings, decoder, options.limit + _EXTRA_RECORDS)) as found:
        tiles = list(islice(found, options.limit))
    if not tiles:
        raise SchemaError(decoder.no_images_message(), path=files[0].name)
    with target.replacing() as path:
        draw(tiles).save(path, "PNG")
    print(
        f"drew {plural(len(tiles), 'image')} of {printable(repr(decoder.key))} in "
        f"{printable(options.target)}"
    )


def _tiles(
    files: list[SourceFile], settings: Settings, decoder: TileDecoder, max_records: int
) -> Generator[Tile]:
    with (
        closing(Reader(files, settings).blocks(BlockSizer())) as events,
        Reporter(settings.on_error) as report,
    ):
        results = decode_events(BlockCursor(events).take(max_records), decoder, settings.framing)
        for block, tiles in report.without_errors(results):
            yield from (tile._replace(record=int(block.numbers[0])) for tile in tiles)
