"""Errors and warnings as the command's users need them: one line, with flags for advice."""

from __future__ import annotations

import sys

from ..errors import printable

PROGRAM = "tfrecord-lite"
# Whole phrases, so that a key or a path that happens to hold an option's name stays as it is.
_FOR_THE_COMMAND = {
    "use overwrite=True or --overwrite": "use --overwrite",
    "Choose one with split=.": "Choose one with --split.",
    "with on_error='skip'": "with --on-error skip",
    "with compression='auto'": "with --compression auto",
    "raise max_record_bytes": "raise --max-record-bytes",
    "raise max_inflated_bytes": "raise --max-inflated-bytes",
    "max_shard_bytes must": "--max-shard-bytes must",
    "layout='records' is": "--layout records is",
    "or give a format:": "or give a --format:",
    "label names the subfolders": "--label names the subfolders",
    "naming the other keys.": "naming the others with --keys.",
    "Name keys of one length.": "Name keys of one length with --keys.",
    "read_records gives the bytes": "`tfrecord-lite head --json` gives the bytes",
}


def complain(message: str) -> None:
    for phrase, replacement in _FOR_THE_COMMAND.items():
        message = message.replace(phrase, replacement)
    print(f"{PROGRAM}: {printable(message)}", file=sys.stderr)
