"""`tfrecord-lite write-tfds-metadata`"""

from __future__ import annotations

import argparse

from ..errors import printable
from ..tfds.description import FEATURES_NAME
from ..tfds.labels import class_names
from ..tfds.publishing import write_tfds_metadata
from . import common


def _add_arguments(parser: argparse.ArgumentParser) -> None:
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


def _run(options: argparse.Namespace) -> None:
    source = options.class_names or (options.schema.endswith(FEATURES_NAME) and options.schema)
    for path in write_tfds_metadata(
        options.folder,
        common.load_schema(options.schema),
        class_names=class_names(source) if source else None,
        overwrite=options.overwrite,
        storage_options=options.storage_options,
    ):
        print(printable(path))


COMMAND = common.Command(
    "write-tfds-metadata",
    """Make a folder of shards a dataset that TensorFlow Datasets opens.

The shards are uncompressed, and named after their splits, as in
train.tfrecord-00000-of-00008. Every record is checked before anything is written.""",
    ["write-tfds-metadata flowers/1.0.0 --schema schema.json"],
    _add_arguments,
    _run,
)
