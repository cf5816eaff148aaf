"""`read_arrow`. Arrow fixes a stream's types before its first batch is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import tables
from ..arguments import optional_number
from ..codec.decode.decoder import Decoded
from ..errors import SchemaError
from ..inference.schemas import first_decoded, offer_first_images, sample_statistics
from ..inference.values import Detail
from ..reading.options import ReadOptions, to_settings
from ..reading.reader import Reader
from ..reading.sources import AnySource
from ..schema.schema import Schema, SchemaLike
from .sources import open_stored, split_schema

if TYPE_CHECKING:
    from typing_extensions import Unpack


def read_arrow(
    source: AnySource,
    schema: SchemaLike | None = None,
    *,
    batch_size: int | None = None,
    sample: int | None = 1000,
    **options: Unpack[ReadOptions],
) -> Any:
    """Stream the records as an Arrow table, for pandas, Polars, DuckDB and the like.

    Args:
        source: Anything that `read` takes. A `Dataset` brings its schema, and its transform's
            results are the rows.
        schema: A `Schema` or a dict of features. The dtype `str` gives strings and `bytes` gives
            binary, each axis of a shape is a level of lists, and nothing is null or padded. With a
            list of the keys to read, or None for all keys, the columns are inferred: one value per
            record is a scalar, an absent key is null, and UTF-8 text is strings.
        batch_size: The most records in a record batch. By default, a batch is a few megabytes.
        sample: Columns are inferred from this many records, in file order. With None they are
            inferred from all, which reads the source twice.
        **options: Those of `read`.

    Returns:
        A `pyarrow.RecordBatchReader`, which can be read once. For pandas, use its
        `read_pandas(types_mapper=pd.ArrowDtype)`: otherwise integers with nulls become floats.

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
    from . import arrow  # It loads pyarrow.

    settings = to_settings(options)
    batch_size = optional_number("batch_size", batch_size, least=1)
    sample = optional_number("sample", sample, least=1)
    stored = open_stored(source, *split_schema(schema), settings)
    reader = Reader(stored.data, replace(settings, origin=stored.origin))
    framing, advice, statistics = settings.framing, "", None
    if stored.schema is not None:
        metadata = tables.declared_metadata(stored.schema)
    else:
        statistics = sample_statistics(reader.source, framing, stored.names, sample, Detail.TEXT)
        metadata = tables.with_features(
            tables.open_metadata(statistics), statistics, stored.features or Schema()
        )
        metadata = tables.with_text(metadata, statistics)
        advice = (
            f" The columns were inferred from the first {statistics.records:,} records. Look at "
            "all of them with sample=None, or pass a schema."
        )
    metadata = tables.with_origin(metadata) if stored.origin else metadata
    decoder = tables.TableDecoder(
        metadata, is_complete=stored.schema is None and stored.names is None
    )
    offer_first_images(decoder, reader.source, framing)
    if statistics:
        statistics.check_column_size(min(decoder.block_records, statistics.records))

    def to_arrow(decoded: Decoded) -> Any:
        return arrow.to_record_batch(decoder.to_table(decoded))

    first = first_decoded(reader.source, framing, decoder, finish=to_arrow, origin=stored.origin)
    with closing(first):
        types = arrow.settled_types(to_arrow(decoder.empty()).schema, first)

    def batches() -> Iterator[Any]:
        blocks = reader.decoded(
            decoder, batch_size or 1, lambda d: arrow.with_types(to_arrow(d), types)
        )
        try:
            with closing(blocks):
                for block in blocks:
                    size = batch_size or len(block)
                    yield from (block.slice(start, size) for start in range(0, len(block), size))
        except SchemaError as error:
            if error.key is not None:
                error.args = (error.args[0] + advice,)
            raise

    return arrow.pa.RecordBatchReader.from_batches(types, batches())
