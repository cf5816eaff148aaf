"""The commands that only hand their arguments to one call of the library, and print its result."""

from __future__ import annotations

import argparse
import json
import re

from ..errors import CorruptRecordError, for_command, plural, printable
from ..integrity import Report, build_index, repair, verify
from ..previews import find_tiles
from ..reading.api import count_records
from ..reading.options import to_settings
from ..tfds.description import FEATURES_NAME
from ..tfds.labels import class_names
from ..tfds.publishing import write_tfds_metadata
from ..writing.targets import Target
from . import common

_MAX_SHOWN_PER_FILE = 20


def _count_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    parser.add_argument(
        "--stop-at", type=common.at_least(0), metavar="N", help="stop at this count"
    )
    common.add_damage_options(parser)


def _count(options: argparse.Namespace) -> None:
    reading = common.read_options(options, shows_progress=True)
    print(count_records(common.sources(options), options.stop_at, **reading))


def _index(options: argparse.Namespace) -> None:
    reading = common.read_options(options, shows_progress=True)
    for path in build_index(common.sources(options), **reading):
        print(printable(path))


def _verify_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def _verify(options: argparse.Namespace) -> int:
    report = verify(common.sources(options), **common.read_options(options, shows_progress=True))
    _show(report, options)
    return 0 if report.ok else 1


def _repair_arguments(parser: argparse.ArgumentParser) -> None:
    _verify_arguments(parser)
    common.add_target(parser, "the new file, compressed as its suffix says")


def _repair(options: argparse.Namespace) -> None:
    reading = common.read_options(options, shows_progress=True)
    report = repair(common.sources(options), options.target, overwrite=options.overwrite, **reading)
    _show(report, options)
    if not options.json:
        print(f"wrote {plural(report.records, 'record')} to {printable(options.target)}")


COUNT = common.Command(
    "count",
    "Count the records, checking their checksums.",
    ['count "train-*.tfrecord"'],
    _count_arguments,
    _count,
)
INDEX = common.Command(
    "index",
    "Write a .idx beside each file, for random access without a scan.",
    ["index data/train"],
    common.add_sources,
    _index,
)
VERIFY = common.Command(
    "verify",
    "Check every checksum, and say where any damage is.\n\nIt exits with 1 if it finds any.",
    ['verify "train-*.tfrecord"'],
    _verify_arguments,
    _verify,
)
REPAIR = common.Command(
    "repair",
    "Copy every valid record to a new file. The source is not touched.\n\n"
    "It lists what it left out, and exits with 0 once it has written the target.",
    ["repair broken.tfrecord saved.tfrecord"],
    _repair_arguments,
    _repair,
)


def _show_json(report: Report) -> None:
    fields = ("path", "record", "offset", "size", "kind")
    damage = [
        {name: getattr(error, name) for name in fields} | {"message": error.args[0]}
        for error in report.damage
    ]
    document = {"ok": report.ok, "records": report.records, "files": report.files, "damage": damage}
    print(json.dumps(document, indent=2))


def _show(report: Report, options: argparse.Namespace) -> None:
    if options.json:
        _show_json(report)
        return
    by_file: dict[str, list[CorruptRecordError]] = {}
    for error in report.damage:
        by_file.setdefault(str(error.path), []).append(error)
    for path, errors in by_file.items():
        print(
            f"{printable(path)}: {plural(report.files[path], 'valid record')}, "
            f"{plural(len(errors), 'damaged place')}"
        )
        for error in errors[:_MAX_SHOWN_PER_FILE]:
            start = error.offset or 0
            where = f"bytes {start} to {start + error.size}" if error.size else f"byte {start}"
            reason = printable(for_command(error.args[0], vars(options)))
            print(f"  record {error.record}, {where} ({error.kind}): {reason}")
        if len(errors) > _MAX_SHOWN_PER_FILE:
            print(f"  and {len(errors) - _MAX_SHOWN_PER_FILE:,} more; --json lists them all")
    verdict = f"{len(by_file):,} damaged" if by_file else "no damage"
    print(
        f"{plural(report.records, 'valid record')} in {plural(len(report.files), 'file')}, "
        f"{verdict}"
    )


def _preview_arguments(parser: argparse.ArgumentParser) -> None:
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


def _preview(options: argparse.Namespace) -> None:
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


PREVIEW = common.Command(
    "preview",
    """Draw a PNG contact sheet of the images, with their labels and boxes.

A record with many images, such as an episode, shows six of them. Boxes come
from image/object/bbox/xmin and its siblings, or from a TFDS key that ends in
bbox. Raw pixels need no --raw if they are a serialized tensor, or if keys such
as shape, or height and width, give their size.""",
    [
        "preview train.tfrecord sheet.png",
        "preview digits.tfrecord sheet.png --key image_raw --raw 28x28",
    ],
    _preview_arguments,
    _preview,
)


def _publish_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the path or URL of the folder of shards")
    parser.add_argument(
        "--schema",
        required=True,
        metavar="FILE",
        help="the output of Schema.to_json or inspect --json, or another dataset's features.json",
    )
    parser.add_argument(
        "--class-names",
        metavar="PATH",
        help="a TFDS folder or a .pbtxt label map; by default, those beside a features.json",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace metadata that describes other features"
    )
    common.add_storage_options(parser)


def _publish(options: argparse.Namespace) -> None:
    source = options.class_names or (options.schema.endswith(FEATURES_NAME) and options.schema)
    for path in write_tfds_metadata(
        options.folder,
        common.load_schema(options.schema),
        class_names=class_names(source) if source else None,
        overwrite=options.overwrite,
        storage_options=options.storage_options,
    ):
        print(printable(path))


WRITE_TFDS_METADATA = common.Command(
    "write-tfds-metadata",
    """Make a folder of shards a dataset that TensorFlow Datasets opens.

The shards are uncompressed, and named after their splits, as in
train.tfrecord-00000-of-00008. Every record is checked before anything is written.""",
    ["write-tfds-metadata flowers/1.0.0 --schema schema.json"],
    _publish_arguments,
    _publish,
)
