"""The commands, in the order of `--help`, and their flags. Each calls the library, and prints."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import re
import sys
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, NoReturn, TypeAlias

from .. import __version__
from ..conversion.formats import FORMATS
from ..errors import (
    CorruptRecordError,
    SchemaError,
    for_command,
    import_extra,
    placed,
    plural,
    printable,
)
from ..integrity import Report, build_index, repair, verify
from ..limits import optional_number
from ..previews import preview
from ..reading.api import count_records
from ..reading.options import CheckOptions, to_settings
from ..records.compression import compression_names
from ..records.finding import SplitNeededError, read_json
from ..schema.schema import Schema
from ..storage.files import local_file
from ..tfds.description import FEATURES_NAME, class_names, is_description
from ..tfds.publishing import write_tfds_metadata
from ..tfds.schemas import schema_from_tfds
from ..writing.targets import Target
from .head import print_records, read_head
from .inspect import summarize, summary_lines

# Adds some arguments to a parser, or to one of its groups.
Flags: TypeAlias = Callable[[Any], object]
# It may return an exit status.
Run: TypeAlias = Callable[[Namespace], int | None]

PROGRAM = "tfrecord-lite"
_DESCRIPTION = """Look at, check and convert TFRecord files.

Errors, warnings and progress go to standard error. The exit status is 0 for
success, 1 for bad data or files, 2 for bad usage, and 130 or 143 after Ctrl-C
or SIGTERM. For the traceback of an unforeseen error, run
python -X dev -m tfrecord_lite."""
_ANONYMOUS = r'"{\"anon\": true}"'
_INSPECT_EXAMPLES = ["inspect train.tfrecord", "inspect mnist/3.0.1 --split test --json"]
_MAX_SHOWN_PER_FILE = 20


class _Parser(argparse.ArgumentParser):
    def __init__(self, examples: list[str], **options: Any) -> None:
        super().__init__(
            epilog="examples:\n" + "\n".join(f"  {PROGRAM} {example}" for example in examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )
        self.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}. See `{self.prog} --help`.\n")


_PARSER = _Parser(_INSPECT_EXAMPLES, prog=PROGRAM, description=_DESCRIPTION)
_COMMANDS = _PARSER.add_subparsers(title="commands", metavar="COMMAND", required=True)


def parse(arguments: list[str]) -> Namespace:
    """The options, whose `run` is the function of the command."""
    if arguments and arguments[0] in _COMMANDS.choices:
        # Intermixed parsing allows options between the sources, but it does not support subparsers.
        return _COMMANDS.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return _PARSER.parse_args(arguments)


def command(examples: list[str], *flags: Flags) -> Callable[[Run], None]:
    """Register a function under the first word of its examples. Its docstring is the help."""

    def register(run: Run) -> None:
        name, text = examples[0].split()[0], inspect.getdoc(run) or ""
        summary = text.partition("\n")[0]
        parser = _COMMANDS.add_parser(name, examples=examples, description=text, help=summary)
        parser.set_defaults(run=run)
        together(*flags)(parser)

    return register


def flag(usage: str, help: str, **options: Any) -> Flags:
    """An `add_argument` call. `usage` has the names, and then any placeholder: "-n --limit N"."""
    *names, last = usage.split()
    if last.startswith("-"):
        return lambda parser: parser.add_argument(*names, last, help=help, **options)
    return lambda parser: parser.add_argument(*names, metavar=last, help=help, **options)


def switch(usage: str, help: str) -> Flags:
    return flag(usage, help, action="store_true")


def together(*flags: Flags) -> Flags:
    return lambda parser: [add(parser) for add in flags]


def either(*flags: Flags) -> Flags:
    return lambda parser: together(*flags)(parser.add_mutually_exclusive_group())


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]?)(?:i?b)?", text.lower())):
        raise ArgumentTypeError(f"{text!r} is not a size such as 4096, 100M or 2G")
    return int(float(match[1]) * 1024 ** ["", "k", "m", "g", "t"].index(match[2]))


def _shape(text: str, max_dimensions: int = 3) -> tuple[int, ...]:
    sizes = re.split("[xX,]", text)
    if len(sizes) > max_dimensions or not all(re.fullmatch("[1-9][0-9]*", n) for n in sizes):
        raise ArgumentTypeError(f"{text!r} is not a size such as 224 or 480x640")
    return tuple(map(int, sizes * 2 if len(sizes) == 1 else sizes))


def _target(text: str) -> str:
    if text == "-":
        raise ArgumentTypeError("it cannot be standard output; name a file")
    return text


def _json_object(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise ArgumentTypeError(f"expected a JSON object such as {_ANONYMOUS}") from None


def target(help: str) -> Flags:
    overwrite = switch("--overwrite", "replace the target if it exists")
    return together(flag("target TARGET", help, type=_target), overwrite)


def _source(text: str) -> Any:
    return sys.stdin.buffer if text == "-" else text


def compression(name: str, help: str, *, writable: bool, **options: Any) -> Flags:
    choices = ["auto", "none", *compression_names(writable=writable)]
    return flag(name, help, type=str.lower, choices=choices, **options)


STORAGE_OPTIONS = flag(
    "--storage-options JSON", f"passed to fsspec for a URL, such as {_ANONYMOUS}", type=_json_object
)
_READING = together(
    flag("--split", 'a split of a TFDS folder, or a slice such as "[:90%%]"'),
    compression("--compression", "by default, found by content", writable=False),
    STORAGE_OPTIONS,
    flag("--max-record-bytes SIZE", "refuse longer records; 100M is 100 MiB", type=_size),
    flag("--max-inflated-bytes SIZE", "the same in compressed files (1G)", type=_size),
)
SOURCES = together(
    flag(
        "sources SOURCE",
        "a file, folder, glob, name@N or URL; - for standard input",
        nargs="+",
        type=_source,
    ),
    lambda parser: _READING(parser.add_argument_group("reading")),
)
DAMAGE = together(
    flag("--on-error", "by default, stop at damage; skip warns of it", choices=["raise", "skip"]),
    flag("--no-checksums", "do not check checksums", dest="checksums", action="store_false"),
)
KEYS = flag("--keys A,B", "only these keys", type=lambda text: text.split(","), action="extend")
_REPORT_AS_JSON = switch("--json", "print the whole report as JSON")


def _read_options(options: Namespace, *, shows_progress: bool = False) -> Any:
    """The reading flags that were given, as keyword arguments."""
    names = CheckOptions.__annotations__
    given = {name: value for name in names if (value := getattr(options, name, None)) is not None}
    return given | {"progress": True} if shows_progress and sys.stderr.isatty() else given


def _load_schema(path: str) -> Schema:
    """Load a TFDS `features.json`, or the output of `Schema.to_json` or of `inspect --json`."""
    document = read_json(local_file(os.path.expanduser(path)))
    if is_description(document):
        return schema_from_tfds(path)
    if isinstance(document, dict):
        document = document.get("schema", document)
    try:
        return Schema.from_json(json.dumps(document))
    except SchemaError as error:
        raise placed(error, path=path) from None


@command(
    _INSPECT_EXAMPLES,
    SOURCES,
    either(
        flag("--sample N", "look at this many records", type=int),
        switch("--all", "look at every record"),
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
    records = 0 if options.all else optional_number("sample", options.sample, least=1)
    settings = to_settings(_read_options(options, shows_progress=options.all))
    try:
        files = settings.files(options.sources)
    except SplitNeededError:  # This command is how one finds out which splits there are.
        files = replace(settings, split="all").files(options.sources)
    found = summarize(files, settings, records)
    print(json.dumps(found, indent=2) if options.json else "\n".join(summary_lines(found)))


@command(
    ["head train.tfrecord -n 2", "head train.tfrecord --keys label,text --json"],
    SOURCES,
    flag("-n --limit N", "how many (5)", type=int, default=5),
    KEYS,
    switch("--json", 'one object per line, with values in full; binary data is {"base64": ...}'),
    DAMAGE,
)
def _head(options: Namespace) -> None:
    """Print the first records.

    Long values are shortened, and images and tensors are described. Records that
    are not Examples are shown by field number, as by protoc --decode_raw.
    """
    records = read_head(options.sources, options.keys, options.limit, _read_options(options))
    print_records(records, options.json)


@command(
    ['count "train-*.tfrecord"'],
    SOURCES,
    flag("--stop-at N", "stop at this count", type=int),
    DAMAGE,
)
def _count(options: Namespace) -> None:
    """Count the records, checking their checksums."""
    reading = _read_options(options, shows_progress=True)
    print(count_records(options.sources, options.stop_at, **reading))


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
    flag("--image-size HxW", "decode and resize them to this", type=lambda text: _shape(text, 2)),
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
    flag("--limit N", "only this many records", type=int),
    switch("--shuffle", "put all the records in a random order"),
    flag("--seed", "for the same random order again", type=int),
    either(
        flag("--shards N", "split the target into this many files", type=int),
        flag("--max-shard-bytes SIZE", "or into files of this size", type=_size),
    ),
    compression(
        "--target-compression", "by default, as the suffix says", writable=True, default="auto"
    ),
    either(
        flag("--workers N", "processes to use", type=int, default=1),
        flag("--scheduler ADDRESS", "run on this Dask cluster"),
    ),
    DAMAGE,
)
def _convert(options: Namespace) -> None:
    """Convert between TFRecord, npz, npy, pickle, Parquet, JSON Lines, CSV and images.

    The source's format is found by itself. Between two formats other than
    TFRecord, values keep their types. The target appears whole or not at all.
    """
    from ..conversion.api import ConvertCall, convert_and_count

    order = {"limit": options.limit, "shuffle": options.shuffle, "seed": options.seed}
    arguments: dict[str, Any] = vars(options) | {  # The others have flags of their own names.
        "source": options.sources,
        "schema": _load_schema(options.schema) if options.schema else options.keys,
        "executor": None,
        "options": _read_options(options, shows_progress=True) | order,
    }
    call = ConvertCall(*(arguments[field.name] for field in fields(ConvertCall)))
    with ExitStack() as stack:
        if options.scheduler:
            dask: Any = import_extra("distributed", "dask", "--scheduler")
            client = stack.enter_context(dask.Client(options.scheduler, set_as_default=False))
            call.executor = client.get_executor()
        (first, *others), records = convert_and_count(call)
    more = f" and {plural(len(others), 'more shard')}" if others else ""
    print(f"wrote {plural(records, 'record')} to {printable(first)}{more}")


@command(
    [
        "preview train.tfrecord sheet.png",
        "preview digits.tfrecord sheet.png --key image_raw --raw 28x28",
    ],
    SOURCES,
    target("the PNG to write"),
    flag("-n --limit N", "how many images (24)", type=int, default=24),
    flag("--key", "the key of the images; by default the first that has any"),
    flag("--label KEY", "what to write under each"),
    flag("--raw HxW", "the size of raw uint8 pixels; CxHxW if channels come first", type=_shape),
    switch("--shuffle", "draw random records"),
    flag(
        "--shuffle-buffer N",
        "or mix only this many, with no local copy of compressed or remote files",
        type=int,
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
    reading = _read_options(options)
    files: Any = to_settings(reading).files(options.sources)
    output = Target(options.target, options.storage_options)
    output.require_no_folder()
    output.require_free([file.name for file in files], options.overwrite)
    names = "limit", "key", "label", "raw", "shuffle", "shuffle_buffer", "seed"
    sheet = preview(files, **{name: getattr(options, name) for name in names}, **reading)
    with output.replacing() as path:
        sheet.save(path, "PNG")
    where = printable(f"{sheet.info['key']!r} in {options.target}")
    print(f"drew {plural(sheet.info['images'], 'image')} of {where}")


@command(["index data/train"], SOURCES)
def _index(options: Namespace) -> None:
    """Write a .idx beside each file, for random access without a scan."""
    reading = _read_options(options, shows_progress=True)
    for path in build_index(options.sources, **reading):
        print(printable(path))


@command(['verify "train-*.tfrecord"'], SOURCES, _REPORT_AS_JSON)
def _verify(options: Namespace) -> int:
    """Check every checksum, and say where any damage is.

    It exits with 1 if it finds any.
    """
    report = verify(options.sources, **_read_options(options, shows_progress=True))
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
    reading = _read_options(options, shows_progress=True)
    report = repair(options.sources, options.target, overwrite=options.overwrite, **reading)
    _show(report, options)
    if not options.json:
        print(f"wrote {plural(report.records, 'record')} to {printable(options.target)}")


def _show(report: Report, options: Namespace) -> None:
    if options.json:
        names = "path", "record", "offset", "size", "kind"
        damage = [
            {name: getattr(error, name) for name in names} | {"message": error.args[0]}
            for error in report.damage
        ]
        totals = {"ok": report.ok, "records": report.records, "files": report.files}
        print(json.dumps(totals | {"damage": damage}, indent=2))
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
    STORAGE_OPTIONS,
)
def _write_tfds_metadata(options: Namespace) -> None:
    """Make a folder of shards a dataset that TensorFlow Datasets opens.

    The shards are uncompressed, and named after their splits, as in
    train.tfrecord-00000-of-00008. Every record is checked before anything is written.
    """
    source = options.class_names or (options.schema.endswith(FEATURES_NAME) and options.schema)
    storage_options = options.storage_options
    for path in write_tfds_metadata(
        options.folder,
        _load_schema(options.schema),
        class_names=class_names(source, storage_options=storage_options) if source else None,
        overwrite=options.overwrite,
        storage_options=storage_options,
    ):
        print(printable(path))
