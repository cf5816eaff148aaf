"""`tfrecord-lite inspect`.

`sampling` chooses the records, `summary` turns their statistics into the JSON output, `tfds` adds
what a TensorFlow Datasets folder declares, and `text` formats that JSON for a terminal.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import replace

from ...reading.options import to_settings
from ...records.splits import SplitNeededError
from .. import common
from ..tfds_folder import find_tfds_folder
from .sampling import Sample
from .summary import summarize
from .text import format_summary
from .tfds import with_tfds

SUMMARY = "Say what a dataset holds, and suggest a schema."
EXAMPLES = ["inspect train.tfrecord", "inspect mnist/3.0.1 --split test --json"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument(
        "--sample", type=common.at_least(1), metavar="N", help="look at this many records"
    )
    amount.add_argument(
        "--all", dest="sample", action="store_const", const=0, help="look at every record"
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, which also serves as a schema file"
    )
    common.add_damage_options(parser)


def run(options: argparse.Namespace) -> None:
    settings = to_settings(common.read_options(options, shows_progress=options.sample == 0))
    try:
        files = settings.files(common.sources(options))
    except SplitNeededError:  # This command is how one finds out which splits there are.
        files = replace(settings, split="all").files(common.sources(options))
    summary, schema = summarize(Sample(files, settings, options.sample))
    folder = find_tfds_folder(files, settings.storage_options)
    summary = with_tfds(summary, folder, settings.storage_options)
    print(json.dumps(summary, indent=2) if options.json else format_summary(summary, schema))
