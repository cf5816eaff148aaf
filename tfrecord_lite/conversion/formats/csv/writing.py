"""Writing CSV: one value in each cell, and no text that a spreadsheet would run."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from typing import Any

from ....errors import WITH_KEYS, Message, SchemaError, import_extra, listing, quoted
from ....tables.tabular import ColumnBatch, Metadata
from ....writing.shards import Sink
from ..interface import OutputSpec
from .cells import FORMULA

pa = import_extra("pyarrow", "csv", "CSV")
pc = import_extra("pyarrow.compute", "csv", "CSV")


def write(
    path: str, batches: Iterable[ColumnBatch], spec: OutputSpec, delimiter: str = ","
) -> None:
    assert spec.metadata is not None
    with open(path, "xb") as file:
        sink = Sink(file.write, spec.compression)  # type: ignore[arg-type]
        for number, batch in enumerate(batches):
            writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
            if number == 0 and batch.columns:
                writer.writerow(_to_cells("the header", pa.array(list(batch.columns))))
            columns = _flat_columns(batch, spec.metadata).items()
            writer.writerows(zip(*(_to_cells(*column) for column in columns), strict=True))
            sink.write(text.getvalue().encode())
        sink.finish()


def _flat_columns(batch: ColumnBatch, metadata: Metadata) -> dict[str, Any]:
    """Each column as an Arrow array with one value, or a null, for each record."""
    # Imported here, so that a missing pyarrow is reported as the csv extra.
    from ....tables.arrow import to_record_batch

    if len(batch) and not batch.columns:
        raise SchemaError("the records have no features, and CSV cannot hold rows without columns.")
    columns = dict(zip(batch.columns, to_record_batch(batch, metadata).columns, strict=True))
    for name, column in columns.items():
        while pa.types.is_list(column.type) and name not in metadata.schema.sequences:
            lengths = column.value_lengths().fill_null(0).to_numpy()
            if lengths.max(initial=0) > 1:
                break
            column = column.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        columns[name] = column
    if nested := [name for name, column in columns.items() if pa.types.is_list(column.type)]:
        problem = f"a cell holds one value, and there are lists under {listing(nested)}."
        raise _cannot_hold(problem, nested[0])
    return columns


def _to_cells(name: str, column: Any) -> Any:
    """An object array of text, with None for a null."""
    if pa.types.is_floating(column.type):
        # Without a point, a column of whole numbers would be read back as integers.
        cells = pc.replace_substring_regex(column.cast(pa.string()), r"^(-?\d+)$", r"\1.0")
    elif pa.types.is_boolean(column.type):
        cells = column.cast(pa.int8()).cast(pa.string())
    elif pa.types.is_binary(column.type) or pa.types.is_string(column.type):
        cells = pc.replace_substring_regex(_to_text(name, column), f"^({FORMULA})", r"'\1")
    else:
        cells = column.cast(pa.string())
    return cells.to_numpy(zero_copy_only=False)


def _to_text(name: str, column: Any) -> Any:
    try:
        if not pc.any(pc.match_substring(text := column.cast(pa.string()), "\0")).as_py():
            return text
    except pa.ArrowInvalid:
        pass
    raise _cannot_hold(f"a cell holds text, and {quoted(name)} has bytes that are not.", name)


def _cannot_hold(problem: str, key: str) -> SchemaError:
    advice = Message(" Name the keys to keep", WITH_KEYS, ", or use Parquet or JSON Lines.")
    return SchemaError(problem + advice, key=key)
