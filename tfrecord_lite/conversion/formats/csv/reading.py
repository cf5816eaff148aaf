"""Reading CSV: every file is checked first, and then its rows are streamed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....codec.encode.dataframes import to_columns
from ....errors import TFRecordError, import_extra
from ....tables.tabular import ColumnBatch, Metadata
from ..interface import Batches, ColumnSelection, LocalSource
from .cells import ESCAPED, TEXT, TYPES, UNKNOWN, is_missing_sql, to_literal
from .columns import Table, to_table
from .layout import connect, explained, find_layout

pa = import_extra("pyarrow", "csv", "CSV")


def read(
    sources: Sequence[LocalSource], selection: ColumnSelection, delimiter: str | None = None
) -> Iterator[Batches]:
    """Each column gets one type, which fits all the rows of all the sources."""
    tables: dict[LocalSource, Table] = {}
    types: dict[str, str] = {}
    for source in dict.fromkeys(sources):
        with source.named_in_errors(), connect() as connection:
            if layout := find_layout(connection, source, delimiter):
                tables[source] = to_table(connection, layout, source, selection)
                for name, (_, own) in tables[source].columns.items():
                    types[name] = max(own, types.get(name, own), key=TYPES.index)
    return (_read_file(tables.get(source), types) for source in sources)


def _read_file(table: Table | None, types: dict[str, str]) -> Batches:
    if table is None:
        return
    layout = table.layout

    def typed(cell: str, type: str) -> str:
        if type in (TEXT, UNKNOWN):
            return f"regexp_replace({cell}, {to_literal(ESCAPED)}, '\\1')"
        number = f"replace({cell}, ',', '.')" if layout.has_decimal_commas else cell
        return f"if({is_missing_sql(cell)}, NULL, {number})::{type}"

    columns = [typed(cell, types[name]) for name, (cell, _) in table.columns.items()]
    # Spreadsheets write an empty row as a line of delimiters.
    is_filled = f"trim(concat({', '.join(layout.cells)})) <> ''"
    with connect() as connection:
        # A query needs a column, even if none has values.
        rows = layout.query(connection, ", ".join([*columns, "0"]), f"WHERE {is_filled}")
        try:
            for batch in rows.to_arrow_reader(table.batch_rows):
                named = pa.table(batch.columns[:-1], list(table.columns))
                yield Metadata(), ColumnBatch(len(batch), to_columns(named))
        except (OSError, pa.ArrowException) as error:  # As DuckDB's errors arrive through Arrow.
            raise TFRecordError(explained(str(error))) from error
