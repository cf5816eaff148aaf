"""`tfrecord-lite preview`"""

from __future__ import annotations

import argparse
import re

from ..errors import plural, printable
from ..previews import find_tiles
from ..reading.options import to_settings
from ..writing.targets import Target
from . import common

DESCRIPTION = """Draw a PNG contact sheet of the images, with their labels and boxes.

A record with many images, such as an episode, shows six of them. Boxes come
from image/object/bbox/xmin and its siblings, or from a TFDS key that ends in
bbox. Raw pixels need no --raw if they are a serialized tensor, or if keys such
as shape, or height and width, give their size."""
EXAMPLES = [
    "preview train.tfrecord sheet.png",
    "preview digits.tfrecord sheet.png --key image_raw --raw 28x28",
]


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
    add(
        "--shuffle-buffer",
        type=common.at_least(1),
        metavar="N",
        help="or mix only this many, with no local copy of compressed or remote files",
    )
    add("--seed", type=int, help="for the same records again")
    common.add_damage_options(parser)


def _raw_shape(text: str) -> tuple[int, ...]:
    if re.fullmatch("[1-9][0-9]*([x,][1-9][0-9]*){2}", text.lower()):
        return tuple(map(int, re.findall("[0-9]+", text)))
    return common.height_and_width(text)


def run(options: argparse.Namespace) -> None:
    from ..previews.contact_sheet import draw

    if not options.target.lower().endswith(".png"):
        raise ValueError(f"the last argument is the PNG to write, not {options.target!r}")
    order = {name: getattr(options, name) for name in ("shuffle", "shuffle_buffer", "seed")}
    settings = to_settings(common.read_options(options, shows_progress=options.shuffle) | order)
    files = settings.files(common.sources(options))
    target = Target(options.target, settings.storage_options)
    target.require_no_folder()
    target.require_free([file.name for file in files], options.overwrite)
    key, tiles = find_tiles(files, settings, options.limit, options.key, options.label, options.raw)
    with target.replacing() as path:
        draw(tiles).save(path, "PNG")
    print(f"drew {plural(len(tiles), 'image')} of {printable(f'{key!r} in {options.target}')}")


COMMAND = common.Command("preview", DESCRIPTION, EXAMPLES, add_arguments, run)
