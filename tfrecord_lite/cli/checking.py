"""The commands that go through every frame and decode none: count, index, verify and repair."""

from __future__ import annotations

import argparse
import json

from ..errors import CorruptRecordError, for_command, plural, printable
from ..integrity import Report, build_index, repair, verify
from ..reading.api import count_records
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
