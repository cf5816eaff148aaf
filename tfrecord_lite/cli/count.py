"""`tfrecord-lite count`"""

from __future__ import annotations

import argparse

from ..reading.api import count_records
from . import common

SUMMARY = "Count the records, checking their checksums."
EXAMPLES = ['count "train-*.tfrecord"']


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    parser.add_argument(
        "--stop-at", type=common.at_least(0), metavar="N", help="stop at this count"
    )
    common.add_damage_options(parser)


def run(options: argparse.Namespace) -> None:
    reading = common.read_options(options, shows_progress=True)
    print(count_records(common.sources(options), options.stop_at, **reading))
