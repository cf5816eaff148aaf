"""The public functions that read a whole source."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..codec.decode.decoder import PayloadDecoder, concatenate, is_message_class
from ..codec.decode.parse import name_filter
from ..codec.decode.schemaless import SchemalessDecoder
from ..inference.schemas import checked_schema, find_keys, read_and_infer, sample_statistics
from ..limits import optional_number, whole_number
from ..records.blocks import BlockSizer
from ..records.numbered import Records
from ..schema.schema import Schema, SchemaLike
from ..storage.files import peeking
from ..storage.parallel import ordered_map
from .collate import Collator, collator_for, empty, require_callable, to_keys
from .options import CheckOptions, ErrorHandler, ReadOptions, Settings, to_settings
from .reader import Reader, decoded_blocks, in_batches
from .sources import AnySource, OpenSource, Transform, apply_transform, open_source

if sys.version_info >= (3, 11):
    from typing import Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack
if TYPE_CHECKING:
    from google.protobuf.message import Message

Row = dict[str, Any]


def read(
    source: AnySource,
    schema: SchemaLike | type[Message] | None = None,
    *,
    transform: Transform | None = None,
    **options: Unpack[ReadOptions],
) -> Iterator[Any]:
    """Iterate over the records, one dict each.

    Args:
        source: A path, glob, `name@N`, folder, URL or binary file, or a list of them. Or a
            `Dataset`, or a list of them, which are read in turn with their schemas and transforms.
        schema: A `Schema` or a dict of features, a list of the keys to read, or None for all keys.
            Or a protobuf message class, to get each record as a message of that class.
        transform: Maps each record. It runs on the `threads`.
        **options: Any of the following.

    Keyword Args:
        compression: By default "auto", which goes by content. Or "gzip", "zlib", "snappy", "bz2",
            "xz", "zstd", or None for none.
        split: A split of a TensorFlow Datasets folder, in its syntax: "train", "train[:90%]",
            "train+test". Without a name, as in "[90%:]", a slice of any files.
        storage_options: Passed to fsspec for a URL.
        max_record_bytes: A longer record is refused. By default 2**31 - 1.
        max_inflated_bytes: The same for a record of a compressed file. By default 2**30.
        checksums: Whether to check both checksums of every record. By default True.
        on_error: "raise" (the default); "skip", to leave out damaged records with one warning for
            each file; or a function, which is called with each `CorruptRecordError` instead.
        cache_dir: Where local copies, record counts and step indexes are kept for later runs. It
            can be deleted at any time. By default, copies lie in a temporary folder.
        max_cache_bytes: For `shuffle` and in a loader, compressed and remote files are copied to
            plain local files if those take no more than this. By default 2**31.
        origin: Whether to add the keys "origin:path", "origin:record" (the record's number in that
            file) and, for steps, "origin:step".
        shuffle: Whether to read in a random order over all records. Pipes, and files above
            `max_cache_bytes`, are streamed instead, and shuffled within windows of 100,000 records
            or 64 MiB that are filled from 16 files at a time. Fewer such files are refused.
        shuffle_buffer: Stream the files, and shuffle within windows of this many records. It
            implies `shuffle`.
        seed: The same seed gives the same order.
        epochs: The number of passes, or None to repeat for ever. By default 1.
        limit: The most records in an epoch, taken after the shuffle and before `shard`. Under a
            shuffle they differ in each epoch, so to hold records out, use `Dataset.random_split`.
        shard: `(index, count)`, to read one of `count` shares of the records.
        threads: The number of threads that decode. It does not change the result.
        progress: Whether to count the records on standard error.

    Returns:
        An iterator of dicts. Under a schema, a record is its row of a batch, without padding.
        Otherwise a value is what is stored: a 1-D int64 or float32 array, a list of bytes, `[]` if
        it has no kind, and for a feature list a list of such steps.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the schema, or no record has one of the listed keys.

    Example:
        >>> record = next(tfr.read("train.tfrecord"))
        >>> record["name"], record["label"]
        ([b'n0'], array([0]))
        >>> list(tfr.read("train.tfrecord", {"name": tfr.FixedLenFeature([], str)}, limit=2))
        [{'name': 'n0'}, {'name': 'n1'}]
    """
    settings, opened = _prepare(source, options)
    require_callable("transform", transform)
    schema = schema if is_message_class(schema) else checked_schema(schema)
    if isinstance(schema, list | None) and not opened.parts:
        keys, collator = schema, Collator([opened.as_part(SchemalessDecoder(schema))])
    else:
        keys, collator = None, collator_for(opened, settings, schema, None, stack=False)
    records = _records(opened, settings, collator, keys)
    return records if transform is None else _transformed(records, transform, settings.threads)


def read_batches(
    source: AnySource,
    schema: SchemaLike | None = None,
    *,
    batch_size: int,
    drop_last: bool = False,
    sample: int | None = 1000,
    transform: Transform | None = None,
    batch_transform: Transform | None = None,
    ragged: Sequence[str] | None = None,
    **options: Unpack[ReadOptions],
) -> Iterator[Any]:
    """Iterate over batches of records. Batches run across files and across epochs.

    Args:
        source: As for `read`.
        schema: A `Schema` or a dict of features. With a list of the keys to read, or None for all
            keys, the schema is inferred.
        batch_size: The number of records in a batch.
        drop_last: Whether to leave out a last batch that is smaller.
        sample: A schema is inferred from this many records, in file order; with None, from all.
        transform: Maps each record, before records are stacked. It runs on the `threads`.
        batch_transform: Maps each batch, after any `transform`. It runs on the `threads` too.
        ragged: Keys whose length varies after a `transform`. A key has the same type in every
            batch, which is otherwise settled by trying the transform on a few records: an array
            if they have one shape, a `Ragged` if only their lengths differ, and else objects. A
            value that is passed on unchanged, if only at times, keeps its column's type.
        **options: Those of `read`.

    Returns:
        An iterator of dicts of columns. A column is an array, a `Ragged` or a `Sparse`, with one
        row for each record. Arrays are writable and contiguous. They may be views of a few
        megabytes that were decoded together, so copy a small one that you keep for long.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the schema, whether it was given or inferred.

    Example:
        >>> batch = next(tfr.read_batches("train.tfrecord", batch_size=3))
        >>> batch["scores"].shape, batch["tokens"].to_list()
        ((3, 2), [[0], [0, 1], [0, 1, 2]])
    """
    settings, opened = _prepare(source, options)
    batch_size = whole_number("batch_size", batch_size, least=1)
    sample, ragged = optional_number("sample", sample, least=1), to_keys(ragged)
    schema = checked_schema(schema)
    require_callable("transform", transform)
    require_callable("batch_transform", batch_transform)

    def batches() -> Iterator[Any]:
        reader = Reader(opened.data, settings)
        first = opened._replace(data=reader.source)
        collator = collator_for(first, settings, schema, sample, transform, batch_transform, ragged)
        threads = 1 if collator.keeps_columns else settings.threads
        with closing(reader.decoded(collator.decoder, batch_size)) as parts:
            decoded = in_batches(parts, batch_size, drop_last)
            yield from ordered_map(collator.batch, decoded, threads)

    return batches()


def load(
    source: AnySource, schema: SchemaLike | None = None, **options: Unpack[ReadOptions]
) -> Row:
    """Read all the records into one batch.

    Args:
        source: As for `read`.
        schema: A `Schema` or a dict of features. With a list of the keys to read, or None for all
            keys, the schema is inferred from all the records that are read.
        **options: Those of `read`, except for `epochs=None`.

    Returns:
        A dict of columns, as in a batch from `read_batches`.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the schema, or a key holds values of two kinds.

    Example:
        >>> tfr.load("train.tfrecord")["scores"].shape
        (100, 2)
        >>> tfr.load("train.tfrecord", ["label"], limit=3)
        {'label': array([0, 1, 2])}
    """
    settings, opened = _prepare(source, options)
    if settings.epochs is None:
        raise ValueError("load cannot take epochs=None: the data would never end")
    schema, reader = checked_schema(schema), Reader(opened.data, settings)
    if isinstance(schema, Schema) or opened.parts:
        collator = collator_for(opened, settings, schema, None)
        parts = list(reader.decoded(collator.decoder))
    else:
        events = reader.blocks(BlockSizer())
        decoder, events = read_and_infer(events, reader.source, settings.framing, schema)
        collator = Collator([opened.as_part(decoder)])
        parts = list(decoded_blocks(events, decoder, settings))
    return collator.batch(concatenate(parts or [empty(collator.decoder, settings.origin)]))


def read_records(source: AnySource, **options: Unpack[ReadOptions]) -> Iterator[bytes]:
    """Iterate over the payloads without decoding them, whatever they hold.

    Args:
        source: As for `read`.
        **options: Those of `read`.

    Returns:
        An iterator of `bytes`, one for each record.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.

    Example:
        >>> payload = next(tfr.read_records("train.tfrecord"))
        >>> tfr.decode_example(payload)["name"]
        [b'n0']
    """
    settings, opened = _prepare(source, options)
    collator = Collator([opened.as_part(PayloadDecoder(), options.get("origin", False))])
    return _records(opened, replace(settings, origin=False), collator)


def count_records(
    source: AnySource, stop_at: int | None = None, **options: Unpack[ReadOptions]
) -> int:
    """Count the records, checking their checksums but not decoding them.

    Args:
        source: As for `read`.
        stop_at: Stop counting at this number.
        **options: Those of `read`. `epochs=None` needs `stop_at`.

    Returns:
        The number of records, without any that `on_error` skips.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.

    Example:
        >>> tfr.count_records("train.tfrecord"), tfr.count_records("train.tfrecord", stop_at=10)
        (100, 10)
    """
    settings, opened = _prepare(source, options)
    stop_at = optional_number("stop_at", stop_at)
    if settings.epochs is None and stop_at is None:
        raise ValueError("count_records cannot take epochs=None: the data would never end")
    with _left_in_place(opened):
        return sum(map(len, Reader(opened.data, settings).checked("counted", stop_at)))


def infer_schema(
    source: AnySource, *, sample: int | None = 1000, **options: Unpack[CheckOptions]
) -> Schema:
    """Infer a schema from the first records.

    Args:
        source: As for `read`.
        sample: The number of records to read, or None for all.
        **options: Those of `read` from `compression` to `max_cache_bytes`.

    Returns:
        A `Schema` that fits those records. A key with the same nonzero number of values in every
        record is a `FixedLenFeature`, and any other is a `RaggedFeature`.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a key holds values of two kinds, or the records are not Examples.

    Example:
        >>> schema = tfr.infer_schema("train.tfrecord")
        >>> schema["scores"] == tfr.FixedLenFeature([2], "float32")
        True
        >>> schema["tokens"] == tfr.RaggedFeature("int64")
        True
    """
    settings = to_settings(options, CheckOptions)
    sample = optional_number("sample", sample, least=1)
    opened = open_source(source, settings)
    keys = opened.parts[0].keys if opened.parts else None
    with _left_in_place(opened), ErrorHandler(settings.on_error) as report:
        found = sample_statistics(opened.data, settings.framing, keys, sample, on_damage=report)
    return found.schema(keys)


def tf_record_iterator(filename: AnySource, names: Iterable[str] | None = ()) -> Iterator[Row]:
    """Iterate over Examples, without their empty features. `read` offers more options.

    Args:
        filename: Any source that `read` takes.
        names: The keys to keep. Empty or None keeps all.

    Returns:
        An iterator of dicts, whose values are 1-D arrays and lists of bytes.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged.

    Example:
        >>> next(tfr.tf_record_iterator("train.tfrecord", ["name"]))
        {'name': [b'n0']}
    """
    settings, opened = _prepare(filename, {})
    part = opened.as_part(SchemalessDecoder(name_filter(names), wants_lists=False))
    records = _records(opened, replace(settings, origin=False), Collator([part]))
    return ({key: value for key, value in record.items() if len(value)} for record in records)


def _prepare(source: AnySource, options: Any) -> tuple[Settings, OpenSource]:
    """Check a reading call's options and find its files, before its first record is asked for."""
    settings = to_settings(options)
    return settings, open_source(source, settings)


def _left_in_place(opened: OpenSource) -> Any:
    """Afterwards, file objects that can seek stand where they stood, ready to be read."""
    files = [] if isinstance(opened.data, Records) else opened.data
    return peeking([file for file in files if file.access != "once"])


def _records(
    opened: OpenSource, settings: Settings, collator: Collator, keys: Any = None
) -> Generator[Any]:
    """The records that the collator makes. The `keys` must occur in the source."""
    reader = Reader(opened.data, settings)
    if keys:
        find_keys(reader.source, settings.framing, keys)
    with closing(reader.decoded(collator.decoder)) as parts:
        for part in parts:
            yield from collator.records(part)


def _transformed(records: Generator[Any], transform: Transform, threads: int) -> Iterator[Any]:
    with closing(records):
        yield from ordered_map(partial(apply_transform, transform), records, threads)
