"""The public functions that read files from start to end."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..arguments import optional_number, whole_number
from ..codec.decode.decoder import PayloadDecoder, concatenate, is_message_class
from ..codec.decode.parse import name_filter
from ..codec.decode.schemaless import SchemalessDecoder
from ..inference.schemas import (
    Names,
    declared_decoder,
    decoder_for,
    find_keys,
    is_declared,
    read_and_infer,
    to_names,
    warning_if_large,
)
from ..inference.statistics import collect_statistics
from ..progress import Progress
from ..records.block_size import SCAN_BLOCK_BYTES, BlockSizer
from ..records.blocks import BlockCursor
from ..records.sources import Source
from ..schema.schema import Schema, SchemaLike
from ..storage.files import SourceFile, left_in_place
from ..storage.parallel import map_in_threads
from .batching import in_batches
from .collate import Collator, Transform, apply_transform, require_callable, sample_of
from .damage import Reporter
from .epochs import read_epochs, require_repeatable
from .options import CheckOptions, ReadOptions, Settings, to_settings
from .pipeline import decode_blocks, decode_files

if sys.version_info >= (3, 11):
    from typing import Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack
if TYPE_CHECKING:
    from google.protobuf.message import Message

Row = dict[str, Any]


def read(
    source: Source,
    schema: SchemaLike | type[Message] | None = None,
    *,
    transform: Transform | None = None,
    **options: Unpack[ReadOptions],
) -> Iterator[Any]:
    """Iterate over the records, one dict each.

    Args:
        source: A path, glob, `name@N`, folder, URL or binary file, or a list of them.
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
        shuffle: Whether to read in a random order.
        shuffle_buffer: Shuffle within windows of this many records. It implies `shuffle`.
        seed: The same seed gives the same order.
        epochs: The number of passes, or None to repeat for ever. By default 1.
        limit: The most records in an epoch, taken after the shuffle and before `shard`.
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
    settings, files = _prepare(source, options)
    require_callable("transform", transform)
    if is_message_class(schema):
        records = _records(files, PayloadDecoder(schema), settings)
    elif is_declared(schema):
        records = _records(files, declared_decoder(schema), settings)
    else:
        records = _stored_records(files, to_names(schema), settings)
    return records if transform is None else _transformed(records, transform, settings.threads)


def read_batches(
    source: Source,
    schema: SchemaLike | None = None,
    *,
    batch_size: int,
    drop_last: bool = False,
    sample: int | None = 1000,
    transform: Transform | None = None,
    batch_transform: Transform | None = None,
    **options: Unpack[ReadOptions],
) -> Iterator[Any]:
    """Iterate over batches of records. Batches run across files and across epochs.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
        schema: A `Schema` or a dict of features. With a list of the keys to read, or None for all
            keys, the schema is inferred.
        batch_size: The number of records in a batch.
        drop_last: Whether to leave out a last batch that is smaller.
        sample: A schema is inferred from this many records, in file order; with None, from all.
        transform: Maps each record, before records are stacked. It runs on the `threads`.
        batch_transform: Maps each batch, after any `transform`. It runs on the `threads` too.
        **options: Those of `read`.

    Returns:
        An iterator of dicts of columns. A column is an array, a `Ragged` or a `Sparse`, with one
        row for each record.

    Raises:
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the schema, whether it was given or inferred.

    Example:
        >>> batch = next(tfr.read_batches("train.tfrecord", batch_size=3))
        >>> batch["scores"].shape, batch["tokens"].to_list()
        ((3, 2), [[0], [0, 1], [0, 1, 2]])
    """
    settings, files = _prepare(source, options)
    batch_size = whole_number("batch_size", batch_size, least=1)
    sample = optional_number("sample", sample, least=1)
    declared = declared_decoder(schema) if is_declared(schema) else None
    names = None if declared else to_names(schema)
    require_callable("transform", transform)
    require_callable("batch_transform", batch_transform)

    def batches() -> Iterator[Any]:
        decoder = declared or decoder_for(files, names, settings.framing, sample)
        tried = sample_of(files, decoder, settings.framing) if transform else None
        collator = Collator(decoder, transform, batch_transform=batch_transform, sample=tried)
        threads = 1 if collator.keeps_columns else settings.threads
        with closing(decode_files(files, decoder, settings, batch_size)) as parts:
            decoded = in_batches(parts, decoder, batch_size, drop_last)
            yield from map_in_threads(collator.batch, decoded, threads)

    return batches()


def read_arrow(
    source: Source,
    schema: SchemaLike | None = None,
    *,
    batch_size: int | None = None,
    sample: int | None = 1000,
    **options: Unpack[ReadOptions],
) -> Any:
    """Stream the records as an Arrow table, for pandas, Polars, DuckDB and the like.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
        schema: A `Schema` or a dict of features, in which the dtype `str` gives strings and `bytes`
            gives binary. With a list of the keys to read, or None for all keys, the columns are
            inferred: text is strings, an absent key is null, and one value per record is a scalar.
        batch_size: The most records in a record batch. By default, a batch is a few megabytes.
        sample: Columns are inferred from this many records, in file order; with None, from all.
        **options: Those of `read`.

    Returns:
        A `pyarrow.RecordBatchReader`, which can be read once.

    Raises:
        ImportError: If pyarrow is not installed.
        FileNotFoundError: If the source has no files.
        CorruptRecordError: If a file is damaged, unless `on_error` says otherwise.
        SchemaError: If a record does not fit the columns, whether they were given or inferred.

    Example:
        >>> table = tfr.read_arrow("train.tfrecord", ["name", "tokens"]).read_all()
        >>> table.slice(1, 1).to_pylist()
        [{'name': 'n1', 'tokens': [0, 1]}]
    """
    from ..tables.arrow_reader import open_reader  # It loads pyarrow.

    settings, files = _prepare(source, options)
    batch_size = optional_number("batch_size", batch_size, least=1)
    sample = optional_number("sample", sample, least=1)
    return open_reader(
        files, schema if is_declared(schema) else to_names(schema), settings, batch_size, sample
    )


def load(source: Source, schema: SchemaLike | None = None, **options: Unpack[ReadOptions]) -> Row:
    """Read all the records into one batch.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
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
    settings, files = _prepare(source, options)
    if settings.epochs is None:
        raise ValueError("load cannot take epochs=None: the data would never end")
    if is_declared(schema):
        decoder = declared_decoder(schema)
        parts = list(decode_files(files, decoder, settings))
    else:
        decoder, events = read_and_infer(
            read_epochs(files, settings, BlockSizer()), files, settings.framing, to_names(schema)
        )
        parts = list(decode_blocks(events, decoder, settings))
    return decoder.to_batch(concatenate(parts or [decoder.empty()]))


def read_records(source: Source, **options: Unpack[ReadOptions]) -> Iterator[bytes]:
    """Iterate over the payloads without decoding them, whatever they hold.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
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
    settings, files = _prepare(source, options)
    return _records(files, PayloadDecoder(), settings)


def count_records(
    source: Source, stop_at: int | None = None, **options: Unpack[ReadOptions]
) -> int:
    """Count the records, checking their checksums but not decoding them.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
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
    settings, files = _prepare(source, options)
    stop_at = optional_number("stop_at", stop_at)
    if settings.epochs is None and stop_at is None:
        raise ValueError("count_records cannot take epochs=None: the data would never end")
    events = read_epochs(files, settings, BlockSizer(target_bytes=SCAN_BLOCK_BYTES))
    total = 0
    with (
        left_in_place(files),
        closing(events),
        Reporter(settings.on_error) as report,
        Progress(settings.progress, "counted") as progress,
    ):
        for block in report.without_errors(
            events if stop_at is None else BlockCursor(events).take(stop_at)
        ):
            total += len(block)
            progress.add(len(block))
    return total


def infer_schema(
    source: Source, *, sample: int | None = 1000, **options: Unpack[CheckOptions]
) -> Schema:
    """Infer a schema from the first records.

    Args:
        source: A path, glob, folder, URL or binary file, or a list of them.
        sample: The number of records to read, or None for all.
        **options: Those of `read` from `compression` to `on_error`.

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
    files = settings.files(source)
    sizer = BlockSizer(max_records=SchemalessDecoder.block_records)
    events = read_epochs(files, replace(settings, limit=sample), sizer)
    with left_in_place(files), closing(events), Reporter(settings.on_error) as report:
        return collect_statistics(
            warning_if_large(events, sample), settings.framing, on_damage=report
        ).schema()


def tf_record_iterator(filename: Source, names: Iterable[str] | None = ()) -> Iterator[Row]:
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
    settings, files = _prepare(filename, {})
    records = _records(files, SchemalessDecoder(name_filter(names), wants_lists=False), settings)
    return ({key: value for key, value in record.items() if len(value)} for record in records)


def _prepare(source: Source, options: Any) -> tuple[Settings, list[SourceFile]]:
    settings = to_settings(options)
    files = settings.files(source)
    if settings.epochs not in (0, 1):
        require_repeatable(files, "a second epoch")
    return settings, files


def _records(files: Sequence[SourceFile], decoder: Any, settings: Settings) -> Generator[Any]:
    with closing(decode_files(files, decoder, settings)) as parts:
        for part in parts:
            yield from decoder.to_records(part)


def _stored_records(
    files: Sequence[SourceFile], names: Names, settings: Settings
) -> Generator[Row]:
    if names:
        find_keys(files, settings.framing, names)
    yield from _records(files, SchemalessDecoder(names), settings)


def _transformed(records: Generator[Any], transform: Transform, threads: int) -> Iterator[Any]:
    with closing(records):
        yield from map_in_threads(partial(apply_transform, transform), records, threads)
