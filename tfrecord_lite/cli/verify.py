"""`tfrecord-lite verify`"""

from __future__ import annotations

import argparse
import json

from ..errors import CorruptRecordError, for_command, plural, printable
from ..integrity import Report, verify
from . import common

SUMMARY = "Check every checksum, and say where any damage is."
EXAMPLES = ['verify "train-*.tfrecord"']
_MAX_SHOWN_PER_FILE = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_sources(parser)
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(options: argparse.Namespace) -> int:
    report = verify(common.sources(options), **common.read_options(options, shows_progress=True))
    show(report, options)
    return 0 if report.ok else 1


def show(report: Report, options: argparse.Namespace) -> None:
    if options.json:
        _show_json(report)
    else:
        _show_text(report, options)


def _show_json(report: Report) -> None:
    fields = ("path", "record", "offset", "size", "kind")
    damage = [
        {name: getattr(error, name) for name in fields} | {"message": error.args[0]}
        for error in report.damage
    ]
    document = {"ok": report.ok, "records": report.records, "files": report.files, "damage": damage}
    print(json.dumps(document, indent=2))


def _show_text(report: Report, options: argparse.Namespace) -> None:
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
