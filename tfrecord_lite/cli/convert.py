"""`tfrecord-lite convert`"""

from __future__ import annotations

import argparse
from dataclasses import fields
from functools import partial
from typing import Any

from ..conversion.formats import FORMATS
from ..errors import import_extra, plural, printable
from ..reading.options import to_settings
from ..records.compression import compression_names
from . import common

_DESCRIPTION = """Convert between TFRecord, npz, npy, pickle, Parquet, JSON Lines, CSV and images.

The source's format is found by itself. Between two formats other than
TFRecord, values keep their types. The target appears whole or not at all."""
_EXAMPLES = [
    "convert train.tfrecord train.npz --keys label,image --image-size 224",
    "convert rows.jsonl rows.tfrecord.gz --shards 8",
    "convert train.tfrecord photos --format images",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    add, number = parser.add_argument, common.at_least
    common.add_target(parser, "its suffix gives the format")
    add(
        "--format",
        choices=list(FORMATS),
        help="the target's format, if its suffix does not give it",
    )
    columns = parser.add_mutually_exclusive_group()
    common.add_keys(columns)
    columns.add_argument(
        "--schema", metavar="FILE", help="from Schema.to_json or inspect --json, or a features.json"
    )
    add("--decode-images", action="store_true", help="turn encoded images into pixels")
    add(
        "--image-size",
        type=common.height_and_width,
        metavar="HxW",
        help="decode and resize them to this",
    )
    add("--resample", choices=["nearest", "bilinear", "bicubic"], help="how; masks need nearest")
    add("--label", metavar="KEY", help="what names the subfolders of a folder of images")
    add(
        "--strings",
        action=argparse.BooleanOptionalAction,
        help="in Parquet, store text as strings (the default), or else as binary",
    )
    add(
        "--layout",
        choices=["columns", "records"],
        default="columns",
        help="of a pickle: a dict, or a list of dicts",
    )
    add("--limit", type=number(0), metavar="N", help="only this many records")
    add("--shuffle", action="store_true", help="put all the records in a random order")
    add("--seed", type=int, help="for the same random order again")
    sharding = parser.add_mutually_exclusive_group()
    sharding.add_argument(
        "--shards", type=number(1), metavar="N", help="split the target into this many files"
    )
    sharding.add_argument(
        "--max-shard-bytes", type=_shard_size, metavar="SIZE", help="or into files of this size"
    )
    add(
        "--target-compression",
        type=str.lower,
        choices=["auto", "none", *compression_names(writable=True)],
        default="auto",
        help="by default, as the suffix says",
    )
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--workers", type=number(1), default=1, metavar="N", help="processes to use")
    work.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    common.add_damage_options(parser)


def _shard_size(text: str) -> int:
    if (size := common.size(text)) < 1:
        raise argparse.ArgumentTypeError(f"it must be at least 1, not {size}")
    return size


def run(options: argparse.Namespace) -> None:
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


COMMAND = common.Command("convert", _DESCRIPTION, _EXAMPLES, add_arguments, run)
