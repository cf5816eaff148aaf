"""CSV and TSV: flat tables with a header row.

The standard library splits the text into cells. It is the one common parser that takes any mix of
line ends and still refuses a stray quote, where others merge or drop rows. Arrow then matches and
casts the cells of all columns together. Reading takes two passes, the first to find each column's
type.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import islice, starmap
from typing import Any, NamedTuple

import numpy as np

from ...codec.encode.columns import WithNulls
from ...errors import (
    WITH_KEYS,
    Message,
    SchemaError,
    TFRecordError,
    import_extra,
    listing,
    printable,
    quoted,
    warn,
)
from ...schema.dtypes import Array
from ...storage.files import LocalFile
from ...tables import ColumnBatch
from . import Batches, ColumnSelection, OutputSpec, format_of, naming_file, open_content

pa = import_extra("pyarrow", "csv", "CSV")
pc = import_extra("pyarrow.compute", "csv", "CSV")

_BATCH_CHARACTERS = 2 << 20
_LONGEST_CELL = 1 << 28
_SAMPLE_ROWS = 50
# Text that a spreadsheet may run. It is written after an apostrophe. The pattern also matches its
# own output, so that removing one apostrophe on the way back always gives the original.
_FORMULA = r"['\s]*[-=+@\t\r]"
_ESCAPED = f"^'({_FORMULA})"
_AS_TEXT = "To keep it as text, give it the dtype str in a schema."
_OTHER_DIALECTS = "For another dialect, read it with pandas and pass that to Writer.write_batch."


class _Cell(IntEnum):
    """What the text of a cell looks like."""

    INTEGER = 0  # -12, within int64
    POINT = 1  # 1.5
    TEXT = 2
    EMPTY = 3
    MISSING = 4  # What R, pandas, databases and spreadsheets write for a missing number.
    TOO_LONG = 5  # An integer past int64.
    FLOAT = 6  # 1e5, nan
    CODE = 7  # 007, +1555: text, unless a schema says otherwise.
    COMMA = 8  # 1,5
    GROUPED = 9  # 1,234.5


_MOST = str(2**63 - 1)
_UP_TO_MOST = "|".join(
    rf"{_MOST[:place]}[0-{int(digit) - 1}]\d{{{18 - place}}}"
    for place, digit in enumerate(_MOST)
    if place and digit != "0"
)
_DIGITS, _EXPONENT = r"(0|[1-9]\d*)", r"(e[-+]?\d+)"
# The first that matches decides, and a cell that none matches is text.
_PATTERNS = {
    _Cell.INTEGER: rf"-?(0|[1-9]\d{{0,17}}|[1-8]\d{{18}}|{_UP_TO_MOST}|{_MOST})|{-(2**63)}",
    _Cell.POINT: rf"-?({_DIGITS}\.\d*|\.\d+){_EXPONENT}?",
    _Cell.MISSING: r"(?-i:|NA|#?N/A|n/a|NULL|null|None|\\N)",
    _Cell.TOO_LONG: r"-?[1-9]\d*",
    _Cell.FLOAT: rf"-?({_DIGITS}{_EXPONENT}|nan|inf|infinity)",
    _Cell.CODE: rf"[-+]?\d+(\.\d*)?{_EXPONENT}?",
    _Cell.COMMA: rf"-?\d+,\d+{_EXPONENT}?",
    _Cell.GROUPED: r"[-+]?\d{1,3}([,.' \x{a0}\x{202f}\x{2019}]\d{3})+([,.]\d+)?",
}
_NUMBERS = [cell for cell in _PATTERNS if cell != _Cell.MISSING]
# The types of columns, each of which holds all the values of those before it. The first is for a
# column of `_Cell.MISSING` alone, which is text unless another file has numbers in it.
_UNKNOWN, _INTEGER, _FLOAT, _TEXT = range(4)


class _Dialect(NamedTuple):
    """`quotes` is how a quote is written inside quotes, or empty if they are only text."""

    delimiter: str
    quotes: str
    skips_spaces: bool

    def reader(self, lines: Iterable[str]) -> Any:
        if self.quotes == '\\"':  # The parser's own `escapechar` would drop all backslashes.
            lines = (line.replace(self.quotes, '""') for line in lines)
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        options: Any = {"delimiter": self.delimiter, "skipinitialspace": self.skips_spaces}
        return csv.reader(lines, quoting=quoting, strict=True, **options)


class _Layout(NamedTuple):
    """How to read a file. The `header` ends on the `line` of this number, below any `title`."""

    source: LocalFile
    dialect: _Dialect
    header: list[str]
    line: int
    title: str | None


class _Table(NamedTuple):
    """A checked file. `columns` has the place and type of each wanted column that has values."""

    layout: _Layout
    columns: dict[str, tuple[int, int]]
    has_decimal_commas: bool


def read(sources: Sequence[LocalFile], selection: ColumnSelection) -> Iterator[Batches]:
    """Each column gets one type, which fits all the rows of all the sources."""
    # The limit is the whole process's, so putting it back could stop a read on another thread.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    tables: dict[str, _Table] = {}
    types: dict[str, int] = {}
    for source in sources:
        with naming_file(source.name):
            if table := _check_file(source, selection):
                tables[source.path] = table
                types |= {
                    name: max(own, types.get(name, own)) for name, (_, own) in table.columns.items()
                }
    return (_read_file(tables.get(source.path), types) for source in sources)


def _check_file(source: LocalFile, selection: ColumnSelection) -> _Table | None:
    """The table under the first way of quoting that fits all the rows. None for a blank file."""
    is_tsv, errors = format_of(source).name == "tsv", []
    # Spark escapes quotes with a backslash, and many TSV files have quotes that are only text.
    for quotes in ('""', "", '\\"') if is_tsv else ('""', '\\"'):
        try:
            layout = _find_layout(source, quotes, "\t,;|" if is_tsv else ",;\t|")
            return layout and _to_table(layout, selection)
        except csv.Error as error:
            errors.append(error)
    raise TFRecordError(str(errors[0]))


def _lines(source: LocalFile) -> Iterator[list[str]]:
    """The lines of a file, a batch's worth at a time."""
    try:
        with io.TextIOWrapper(open_content(source), "utf-8-sig", newline="") as text:
            while lines := text.readlines(_BATCH_CHARACTERS):
                yield lines
    except UnicodeDecodeError:
        problem = "this is not UTF-8 text. Save it as UTF-8, which spreadsheets call 'CSV UTF-8'."
        raise TFRecordError(problem) from None


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _find_layout(source: LocalFile, quotes: str, delimiters: str) -> _Layout | None:
    """The delimiter is the one that gives the first rows one width, or else the widest header."""
    lines, found = next(_lines(source), []), []
    if not _is_filled(lines):
        return None
    for delimiter in delimiters:
        # As in `1, "a, b"`. No file whose quotes are right by RFC 4180 has this.
        is_spaced = quotes and re.search(rf'[{delimiter}] "[^"{delimiter}\r\n]', "".join(lines))
        dialect = _Dialect(delimiter, quotes, bool(is_spaced))
        reader, rows, ends = dialect.reader(lines), [], []
        with suppress(csv.Error):  # Reading all the rows will raise it, with its line.
            for row in islice(filter(_is_filled, reader), _SAMPLE_ROWS):
                rows.append(row)
                ends.append(reader.line_num)
        titles = _count_titles(rows)
        header, *body = rows[titles:] or [[]]
        if len(header) > 1 and body and all(row[len(header) :] == [""] for row in body):
            header = [*header, ""]  # Only the rows below it end in a delimiter.
        is_even = len(header) > 1 and all(len(row) == len(header) for row in body)
        line, title = ends[titles] if rows else 0, rows[0][0] if titles else None
        layout = _Layout(source, dialect, header, line, title)
        found.append(((is_even, len(header)), layout, body))
    _, layout, body = max(found, key=lambda each: each[0])
    numeric = _numeric_columns(body or [layout.header], len(layout.header))
    if numeric and all(_is_number(layout.header[place]) for place in numeric):
        first = quoted(layout.dialect.delimiter.join(layout.header), 60)
        raise TFRecordError(
            f"the first row, {first}, looks like values and not like the names of columns. Add a "
            f"header row. {_OTHER_DIALECTS}"
        )
    return layout


def _count_titles(rows: list[list[str]]) -> int:
    """The number of rows above the header that have only a first cell, as in "Sales,,,".

    Without a name above numbers to show it, such a row may as well be the header of one column.
    """
    count = next((place for place, row in enumerate(rows) if _is_filled(row[1:])), 0)
    header, *body = rows[count:] or [[]]
    is_padded = all(len(row) > 1 for row in rows[:count]) and not any(map(_is_number, header))
    numeric = _numeric_columns(body, len(header))
    return count if is_padded or any(not _is_number(header[place]) for place in numeric) else 0


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"\s*-?\d+([.,]\d*)?([eE][-+]?\d+)?\s*", cell))


def _numeric_columns(rows: list[list[str]], width: int) -> list[int]:
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    return [
        place
        for place, cells in enumerate(columns)
        if any(cells) and all(map(_is_number, filter(None, cells)))
    ]


def _cells(layout: _Layout) -> Iterator[Any]:
    """The cells below the header, row after row, as Arrow arrays. A bad row is a `csv.Error`."""
    is_full = False

    def lines() -> Iterator[str]:
        nonlocal is_full
        for some in _lines(layout.source):
            yield from some
            is_full = True

    reader, width = layout.dialect.reader(lines()), len(layout.header)
    cells: list[str] = []
    try:
        while reader.line_num < layout.line:
            next(reader)
        for row in reader:
            # Spreadsheets write an empty row as a line of delimiters. A lone "" is a missing value.
            if row and (row[0].strip() or _is_filled(row) or (width, row) == (1, [""])):
                if len(row) != width:
                    break
                cells += row
            if is_full:
                yield pa.array(cells, pa.large_string())
                cells, is_full = [], False
        else:
            yield pa.array(cells, pa.large_string())
            return
    except csv.Error as error:
        raise csv.Error(
            f"line {reader.line_num} cannot be read ({printable(str(error))}). Look on or above "
            f"it for a quote that is not closed. {_OTHER_DIALECTS}"
        ) from None
    raise csv.Error(
        f"a row has a width of {len(row)}, not {width}. Line: {reader.line_num}. Each row needs as "
        "many cells as the header. Put quotes around a cell that holds the delimiter or a decimal "
        "comma, and remove any notes above or below the table."
    )


def _matches(cells: Any, pattern: str) -> Array:
    matches = pc.match_substring_regex(cells, rf"(?i)^[ \t]*({pattern})[ \t]*$")
    return matches.to_numpy(zero_copy_only=False)


def _classify(cells: Any) -> Array:
    """The `_Cell` of each. A pattern is tried only on the cells that are left."""
    is_empty = pc.binary_length(cells).to_numpy() == 0
    kinds = np.where(is_empty, _Cell.EMPTY, _Cell.TEXT)
    is_left = ~is_empty & _matches(cells, "|".join(_PATTERNS.values()))
    places = np.arange(len(cells))
    for kind, pattern in _PATTERNS.items():
        cells, places = cells.filter(is_left), places[is_left]
        is_left = ~_matches(cells, pattern)
        kinds[places[~is_left]] = kind
    return kinds


def _to_table(layout: _Layout, selection: ColumnSelection) -> _Table:
    """Read all the rows, and check the names and the types of the wanted columns."""
    width, shown = len(layout.header), printable(layout.source.name)
    counts = np.zeros((width, len(_Cell)), np.int64)
    examples: list[dict[int, str]] = [{} for _ in range(width)]
    for cells in filter(len, _cells(layout)):
        kinds = _classify(cells).reshape(-1, width)
        slots = kinds + np.arange(width) * len(_Cell)
        found = np.bincount(slots.ravel(), minlength=counts.size).reshape(counts.shape)
        for place, kind in np.argwhere((found > 0) & (counts == 0)).tolist():
            row = int((kinds[:, place] == kind).argmax())
            examples[place][kind] = cells[row * width + place].as_py()[:200]
        counts += found
    # Spreadsheets write semicolons where the comma is the decimal mark.
    no_others = ~counts[:, [_Cell.TEXT, _Cell.POINT, _Cell.GROUPED]].any(axis=1)
    has_commas = layout.dialect.delimiter == ";" and any(counts[no_others, _Cell.COMMA])
    names = [re.sub(_ESCAPED, r"\1", name.strip()) for name in layout.header] or [""]
    names[0] = names[0] or "column0"  # pandas and R write their index under an empty name.
    repeats = Counter(filter(None, names))
    wanted, columns = set(selection.among(repeats)), {}
    for place, (name, found, seen) in enumerate(zip(names, counts, examples, strict=False)):
        is_filled = bool(seen.keys() - {_Cell.EMPTY})
        if is_filled and not name:
            raise TFRecordError(
                f"column {place + 1} has no name in the header row, which starts with "
                f"{quoted(names[0])}. Name the column, or remove that row if it is a title."
            )
        if name in wanted and repeats[name] > 1:
            raise SchemaError(f"the header has {quoted(name)} twice.", key=name)
        if name in wanted and is_filled:
            dtype = getattr(selection.feature(name), "dtype", None)
            columns[name] = place, _column_type(name, dtype, seen, has_commas)
            if dtype is None and 0 < found[_Cell.TEXT] <= found[_NUMBERS].sum():
                warn(
                    f"{shown}: {quoted(name)} is stored as text, because it "
                    f"holds {quoted(seen[_Cell.TEXT], 60)} among its numbers. Correct such cells, "
                    "or give it a dtype in a schema"
                )
    if layout.title:
        warn(
            f"{shown}: line {layout.line} is taken for the header, and the text "
            f"above it, {quoted(layout.title, 60)}, is left out"
        )
    return _Table(layout, columns, has_commas)


def _column_type(name: str, dtype: Any, seen: dict[int, str], has_decimal_commas: bool) -> int:
    """`seen` has an example of each `_Cell` in the column. `dtype` is from the user's schema."""
    if dtype in (bytes, str) or (dtype is None and _Cell.TEXT in seen):
        return _TEXT
    # Among decimal commas, a point may mark thousands.
    odd = seen.get(_Cell.GROUPED) or seen.get(_Cell.POINT if has_decimal_commas else _Cell.COMMA)
    if dtype is not None:
        if cause := seen.get(_Cell.TEXT, odd):
            problem = f"{quoted(name)} holds {quoted(cause, 60)}, but its dtype is {dtype}."
            raise SchemaError(problem, key=name)
        return _FLOAT if dtype.kind == "f" else _INTEGER
    if odd:
        raise SchemaError(
            f"{quoted(name)} holds numbers such as {quoted(odd)}, in a file with decimal commas "
            f"or thousands separators. Write all numbers like 1234.5. {_AS_TEXT}",
            key=name,
        )
    if _Cell.CODE in seen:
        return _TEXT
    if _Cell.TOO_LONG in seen:
        problem = f"{quoted(name)} holds {quoted(seen[_Cell.TOO_LONG])}, which does not fit int64."
        raise SchemaError(f"{problem} {_AS_TEXT}", key=name)
    if seen.keys() & {_Cell.POINT, _Cell.FLOAT, _Cell.COMMA}:
        return _FLOAT
    return _INTEGER if _Cell.INTEGER in seen else _UNKNOWN


def _read_file(table: _Table | None, types: dict[str, int]) -> Batches:
    if table is None:
        return
    width = len(table.layout.header)
    for cells in filter(len, _cells(table.layout)):
        starts, columns = np.arange(0, len(cells), width), {}
        for name, (place, _) in table.columns.items():
            own = cells.take(starts + place)
            if types[name] in (_INTEGER, _FLOAT):
                values, is_present = _to_numbers(own, types[name], table.has_decimal_commas)
            else:
                is_present = pc.binary_length(own).to_numpy() > 0
                if pc.any(pc.starts_with(own, "'")).as_py():
                    own = pc.replace_substring_regex(own, _ESCAPED, r"\1")
                values = own.cast(pa.large_binary()).to_numpy(zero_copy_only=False)[is_present]
            columns[name] = values if is_present.all() else WithNulls(values, is_present)
        yield ColumnBatch(len(starts), columns)


def _to_numbers(cells: Any, type: int, has_decimal_commas: bool) -> tuple[Array, Array]:
    """The numbers in a column, and which of its cells have one."""
    dtype = pa.int64() if type == _INTEGER else pa.float64()
    with suppress(pa.ArrowInvalid):  # Most columns need none of what follows.
        return cells.cast(dtype).to_numpy(), np.ones(len(cells), bool)
    is_present = ~_matches(cells, _PATTERNS[_Cell.MISSING])
    cells = pc.utf8_ltrim(pc.utf8_trim(cells.filter(is_present), " \t"), "+")
    cells = pc.replace_substring(cells, ",", ".") if has_decimal_commas else cells
    # Under a schema's integer dtype, 20000001.0 is an integer. The encoder refuses 1.5.
    if type == _INTEGER:
        with suppress(pa.ArrowInvalid):
            whole = pc.replace_substring_regex(cells, r"\.0*$", "")
            return whole.cast(dtype).to_numpy(), is_present
    return cells.cast(pa.float64()).to_numpy(), is_present


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    def to_text(number: int, batch: ColumnBatch) -> bytes:
        delimiter = "\t" if spec.format.name == "tsv" else ","
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
        if number == 0 and batch.columns:
            writer.writerow(_to_cells("the header", pa.array(list(batch.columns))))
        columns = _flat_columns(batch).items()
        writer.writerows(zip(*(_to_cells(*column) for column in columns), strict=True))
        return text.getvalue().encode()

    spec.write_bytes(path, starmap(to_text, enumerate(batches)))


def _flat_columns(batch: ColumnBatch) -> dict[str, Any]:
    """Each column as an Arrow array with one value, or a null, for each record."""
    # Imported here, so that a missing pyarrow is reported as the csv extra.
    from ...tables.arrow import to_record_batch

    if len(batch) and not batch.columns:
        raise SchemaError("the records have no features, and CSV cannot hold rows without columns.")
    columns = dict(zip(batch.columns, to_record_batch(batch).columns, strict=True))
    for name, column in columns.items():
        while pa.types.is_list(column.type) and name not in batch.metadata.schema.sequences:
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
        cells = pc.replace_substring_regex(_to_text(name, column), f"^({_FORMULA})", r"'\1")
    else:
        cells = column.cast(pa.string())
    return cells.to_numpy(zero_copy_only=False)


def _to_text(name: str, column: Any) -> Any:
    with suppress(pa.ArrowInvalid):
        if not pc.any(pc.match_substring(text := column.cast(pa.string()), "\0")).as_py():
            return text
    raise _cannot_hold(f"a cell holds text, and {quoted(name)} has bytes that are not.", name)


def _cannot_hold(problem: str, key: str) -> SchemaError:
    advice = Message(" Name the keys to keep", WITH_KEYS, ", or use Parquet or JSON Lines.")
    return SchemaError(problem + advice, key=key)
