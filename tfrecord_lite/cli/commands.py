"""The commands, in the order of `--help`. Each calls the library, and prints the result."""

from __future__ import annotations

import json
from argparse import BooleanOptionalAction, Namespace
from dataclasses import fields, replace
from functools import partial
from typing import Any

from ..conversion.formats import FORMATS
from ..errors import CorruptRecordError, for_command, import_extra, plural, printable
from ..integrity import Report, build_index, repair, verify
from ..previews import draw, find_tiles
from ..reading.api import count_records
from ..reading.options import to_settings
from ..records.splits import SplitNeededError
from ..tfds.description import FEATURES_NAME
from ..tfds.folder import class_names
from ..tfds.publishing import write_tfds_metadata
from ..writing.targets import Target
from . import common
from .common import DAMAGE, KEYS, SOURCES, at_least, command, either, flag, switch, target
from .head import print_records, read_head
from .inspect import summarize, summary_lines

_MAX_SHOWN_PER_FILE = 20
_REPORT_AS_JSON = switch("--json", "print the whole report as JSON")
_shard_size = partial(common.size, least=1)


@command(
    ["inspect train.tfrecord", "inspect mnist/3.0.1 --split test --json"],
    SOURCES,
    either(
        flag("--sample N", "look at this many records", type=at_least(1)),
        flag("--all", "look at every record", dest="sample", action="store_const", const=0),
    ),
    switch("--json", "print JSON, with more statistics; in a file, it serves as convert --schema"),
    DAMAGE,
)
def _inspect(options: Namespace) -> None:
    """Say what a dataset holds, and suggest a schema.

    A dataset of up to 16 MiB is read whole. Of a larger one, the statistics and the
    schema describe 1,000 records from up to 8 files, and the count is an estimate.
    In a TFDS folder it also shows the splits, the declared shapes and the class
    names, and looks at all splits unless --split names one.
    """
    settings = to_settings(common.read_options(options, shows_progress=options.sample == 0))
    try:
        files = settings.files(common.sources(options))
    except SplitNeededError:  # This command is how one finds out which splits there are.
        files = replace(settings, split="all").files(common.sources(options))
    found = summarize(files, settings, options.sample)
    print(json.dumps(found, indent=2) if options.json else "\n".join(summary_lines(found)))


@command(
    ["head train.tfrecord -n 2", "head train.tfrecord --keys label,text --json"],
    SOURCES,
    flag("-n --limit N", "how many (5)", type=at_least(0), default=5),
    KEYS,
    switch("--json", 'one object per line, with values in full; binary data is {"base64": ...}'),
    DAMAGE,
)
def _head(options: Namespace) -> None:
    """Print the first records.

    Long values are shortened, and images and tensors are described. Records that
    are not Examples are shown by field number, as by protoc --decode_raw.
    """
    reading = common.read_options(options)
    records = read_head(common.sources(options), options.keys, options.limit, reading)
    print_records(records, options.json)


@command(
    ['count "train-*.tfrecord"'],
    SOURCES,
    flag("--stop-at N", "stop at this count", type=at_least(0)),
    DAMAGE,
)
def _count(options: Namespace) -> None:
    """Count the records, checking their checksums."""
    reading = common.read_options(options, shows_progress=True)
    print(count_records(common.sources(options), options.stop_at, **reading))


@command(
    [
        "convert train.tfrecord train.npz --keys label,image --image-size 224",
        "convert rows.jsonl rows.tfrecord.gz --shards 8",
        "convert train.tfrecord photos --format images",
    ],
    SOURCES,
    target("its suffix gives the format"),
    flag("--format", "the target's format, if its suffix does not give it", choices=list(FORMATS)),
    either(KEYS, flag("--schema FILE", "from Schema.to_json, inspect --json or a features.json")),
    switch("--decode-images", "turn encoded images into pixels"),
    flag("--image-size HxW", "decode and resize them to this", type=common.height_and_width),
    flag("--resample", "how; masks need nearest", choices=["nearest", "bilinear", "bicubic"]),
    flag("--label KEY", "what names the subfolders of a folder of images"),
    flag(
        "--strings",
        "in Parquet, store text as strings (the default), or else as binary",
        action=BooleanOptionalAction,
    ),
    flag(
        "--layout",
        "of a pickle: a dict, or a list of dicts",
        choices=["columns", "records"],
        default="columns",
    ),
    flag("--limit N", "only this many records", type=at_least(0)),
    switch("--shuffle", "put all the records in a random order"),
    flag("--seed", "for the same random order again", type=int),
    either(
        flag("--shards N", "split the target into this many files", type=at_least(1)),
        flag("--max-shard-bytes SIZE", "or into files of this size", type=_shard_size),
    ),
    common.compression(
        "--target-compression", "by default, as the suffix says", writable=True, default="auto"
    ),
    either(
        flag("--workers N", "processes to use", type=at_least(1), default=1),
        flag("--scheduler ADDRESS", "run on this Dask cluster"),
    ),
    DAMAGE,
)
def _convert(options: Namespace) -> None:
    """Convert between TFRecord, npz, npy, pickle, Parquet, JSON Lines, CSV and images.

    The source's format is found by itself. Between two formats other than
    TFRecord, values keep their types. The target appears whole or not at all.
    """
    from ..conversion.api import ConvertOptions, run_conversion

    order = {"limit": options.limit, "shuffle": options.shuffle, "seed": options.seed}
    settings = to_settings(common.read_options(options, shows_progress=True) | order)
    asked = ConvertOptions(*(getattr(options, field.name) for field in fields(ConvertOptions)))
    schema = common.load_schema(options.schema) if options.schema else options.keys
    convert = partial(run_conversion, common.sources(options), options.target, schema, asked)
    if options.scheduler:
        dask: Any = import_extra("distributed", "dask", "--scheduler")
        with dask.Client(options.scheduler, set_as_default=False) as client:
            (first, *others), records, _ = convert(settings, client.get_executor())
    else:
        (first, *others), records, _ = convert(settings)
    more = f" and {plural(len(others), 'more shard')}" if others else ""
    print(f"wrote {plural(records, 'record')} to {printable(first)}{more}")


@command(
    [
        "preview train.tfrecord sheet.png",
        "preview digits.tfrecord sheet.png --key image_raw --raw 28x28",
    ],
    SOURCES,
    target("the PNG to write"),
    flag("-n --limit N", "how many images (24)", type=at_least(1), default=24),
    flag("--key", "the key of the images; by default the first that has any"),
    flag("--label KEY", "what to write under each"),
    flag(
        "--raw HxW",
        "the size of raw uint8 pixels; CxHxW if channels come first",
        type=common.raw_shape,
    ),
    switch("--shuffle", "draw random records"),
    flag(
        "--shuffle-buffer N",
        "or mix only this many, with no local copy of compressed or remote files",
        type=at_least(1),
    ),
    flag("--seed", "for the same records again", type=int),
    DAMAGE,
)
def _preview(options: Namespace) -> None:
    """Draw a PNG contact sheet of the images, with their labels and boxes.

    A record with many images, such as an episode, shows six of them. Boxes come
    from image/object/bbox/xmin and its siblings, or from a TFDS key that ends in
    bbox. Raw pixels need no --raw if they are a serialized tensor, or if keys such
    as shape, or height and width, give their size.
    """
    if not options.target.lower().endswith(".png"):
        raise ValueError(f"the last argument is the PNG to write, not {options.target!r}")
    order = {name: getattr(options, name) for name in ("shuffle", "shuffle_buffer", "seed")}
    settings = to_settings(common.read_options(options, shows_progress=options.shuffle) | order)
    files = settings.files(common.sources(options))
    sheet = Target(options.target, settings.storage_options)
    sheet.require_no_folder()
    sheet.require_free([file.name for file in files], options.overwrite)
    key, tiles = find_tiles(files, settings, options.limit, options.key, options.label, options.raw)
    with sheet.replacing() as path:
        draw(tiles).save(path, "PNG")
    print(f"drew {plural(len(tiles), 'image')} of {printable(f'{key!r} in {options.target}')}")


@command(["index data/train"], SOURCES)
def _index(options: Namespace) -> None:
    """Write a .idx beside each file, for random access without a scan."""
    reading = common.read_options(options, shows_progress=True)
    for path in build_index(common.sources(options), **reading):
        print(printable(path))


@command(['verify "train-*.tfrecord"'], SOURCES, _REPORT_AS_JSON)
def _verify(options: Namespace) -> int:
    """Check every checksum, and say where any damage is.

    It exits with 1 if it finds any.
    """
    report = verify(common.sources(options), **common.read_options(options, shows_progress=True))
    _show(report, options)
    return 0 if report.ok else 1


@command(
    ["repair broken.tfrecord saved.tfrecord"],
    SOURCES,
    _REPORT_AS_JSON,
    target("the new file, compressed as its suffix says"),
)
def _repair(options: Namespace) -> None:
    """Copy every valid record to a new file. The source is not touched.

    It lists what it left out, and exits with 0 once it has written the target.
    """
    reading = common.read_options(options, shows_progress=True)
    report = repair(common.sources(options), options.target, overwrite=options.overwrite, **reading)
    _show(report, options)
    if not options.json:
        print(f"wrote {plural(report.records, 'record')} to {printable(options.target)}")


def _show_json(report: Report) -> None:
    names = ("path", "record", "offset", "size", "kind")
    damage = [
        {name: getattr(error, name) for name in names} | {"message": error.args[0]}
        for error in report.damage
    ]
    document = {"ok": report.ok, "records": report.records, "files": report.files, "damage": damage}
    print(json.dumps(document, indent=2))


def _show(report: Report, options: Namespace) -> None:
    if options.json:
        _show_json(report)
        return
    by_file: dict[str, list[CorruptRecordError]] = {}
    for error in report.damage:
        by_file.setdefault(str(error.path), []).append(error)
    for path, errors in by_file.items():
        records = plural(report.files[path], "valid record")
        print(f"{printable(path)}: {records}, {plural(len(errors), 'damaged place')}")
        for error in errors[:_MAX_SHOWN_PER_FILE]:
            start = error.offset or 0
            where = f"bytes {start} to {start + error.size}" if error.size else f"byte {start}"
            reason = printable(for_command(error.args[0], vars(options)))
            print(f"  record {error.record}, {where} ({error.kind}): {reason}")
        if len(errors) > _MAX_SHOWN_PER_FILE:
            print(f"  and {len(errors) - _MAX_SHOWN_PER_FILE:,} more; --json lists them all")
    verdict = f"{len(by_file):,} damaged" if by_file else "no damage"
    records, files = plural(report.records, "valid record"), plural(len(report.files), "file")
    print(f"{records} in {files}, {verdict}")


@command(
    ["write-tfds-metadata flowers/1.0.0 --schema schema.json"],
    flag("folder FOLDER", "the path or URL of the folder of shards"),
    flag("--schema FILE", "from Schema.to_json, inspect --json or a features.json", required=True),
    flag(
        "--class-names PATH",
        "a TFDS folder or a .pbtxt label map; by default, those beside a features.json",
    ),
    switch("--overwrite", "replace metadata that describes other features"),
    common.STORAGE_OPTIONS,
)
def _write_tfds_metadata(options: Namespace) -> None:
    """Make a folder of shards a dataset that TensorFlow Datasets opens.

    The shards are uncompressed, and named after their splits, as in
    train.tfrecord-00000-of-00008. Every record is checked before anything is written.
    """
    source = options.class_names or (options.schema.endswith(FEATURES_NAME) and options.schema)
    for path in write_tfds_metadata(
        options.folder,
        common.load_schema(options.schema),
        class_names=class_names(source) if source else None,
        overwrite=options.overwrite,
        storage_options=options.storage_options,
    ):
        print(printable(path))
