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
from enum import Enum
from itertools import compress, count, filterfalse, islice
from typing import Any

import numpy as np

from ...codec.encode.columns import WithNulls
from ...errors import SchemaError, TFRecordError, error_about, import_extra, printable, quoted, warn
from ...schema.dtypes import Array
from ...storage.files import LocalFile
from ...tables import ColumnBatch
from . import (
    Batches,
    ColumnSelection,
    OutputSpec,
    format_of,
    leave_out_error,
    naming_file,
    open_content,
)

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
_OTHER_FORMATS = "Parquet and JSON Lines can hold them."
_OTHER_DIALECTS = "For another dialect, read it with pandas and pass that to Writer.write_batch."


_MOST = str(2**63 - 1)
_UP_TO_MOST = "|".join(
    rf"{_MOST[:place]}[0-{int(digit) - 1}]\d{{{18 - place}}}"
    for place, digit in enumerate(_MOST)
    if place and digit != "0"
)
_DIGITS, _EXPONENT = r"(0|[1-9]\d*)", r"(e[-+]?\d+)"


class _Cell(Enum):
    """What the text of a cell looks like. The first pattern that matches decides."""

    # Within int64.
    INTEGER = rf"-?(0|[1-9]\d{{0,17}}|[1-8]\d{{18}}|{_UP_TO_MOST}|{_MOST})|{-(2**63)}"
    POINT = rf"-?({_DIGITS}\.\d*|\.\d+){_EXPONENT}?"  # 1.5
    # No value, or what R, pandas, databases and spreadsheets write for a missing number.
    MISSING = r"(?-i:|NA|#?N/A|n/a|NULL|null|None|\\N)"
    TOO_LONG = r"-?[1-9]\d*"  # An integer past int64.
    FLOAT = rf"-?({_DIGITS}{_EXPONENT}|nan|inf|infinity)"  # 1e5
    CODE = rf"[-+]?\d+(\.\d*)?{_EXPONENT}?"  # 007, +1555: text, unless a schema says otherwise.
    COMMA = rf"-?\d+,\d+{_EXPONENT}?"  # 1,5
    GROUPED = r"[-+]?\d{1,3}([,.' \x{a0}\x{202f}\x{2019}]\d{3})+([,.]\d+)?"  # 1,234.5
    EMPTY = ""
    TEXT = ".*"


_CELLS = list(_Cell)
_NUMBER = re.compile(r"\s*-?\d+([.,]\d*)?([eE][-+]?\d+)?\s*")
# A number with any signs and separators, a price, a date or a time.
_FIGURE = re.compile(r"\W{0,3}\d[\W\dTZ]*")
# The types of columns, each of which holds all the values of those before it. The first is for a
# column of `_Cell.MISSING` alone, which is text unless another file has numbers in it.
_UNKNOWN, _INTEGER, _FLOAT, _TEXT = range(4)


class _RowError(Exception):
    """A row that does not fit one way of quoting, and may fit another."""


def read(files: Sequence[LocalFile], selection: ColumnSelection) -> Iterator[Batches]:
    """Each column gets one type, which fits all the rows of all the files."""
    # The limit is the whole process's, so putting it back could stop a read on another thread.
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    types: dict[str, int] = {}
    tables = []
    for file in files:
        with naming_file(file.name):
            tables.append(_checked_table(file, selection, types))
    return (table.batches(types) for table in tables)


def _checked_table(file: LocalFile, selection: ColumnSelection, types: dict[str, int]) -> _Table:
    """The table under the first way of quoting that fits all the rows."""
    is_tsv, lines, errors = format_of(file).name == "tsv", next(_lines(file), []), []
    # Spark escapes quotes with a backslash, and many TSV files have quotes that are only text.
    for quotes in ('""', "", '\\"') if is_tsv else ('""', '\\"'):
        tables = [_Table(file, lines, each, quotes) for each in ("\t,;|" if is_tsv else ",;\t|")]
        # The delimiter gives one width to the first rows, or else to those below what may be a
        # title. Failing that, it gives the widest header.
        table = max(tables, key=lambda each: (each.is_even, each.is_even_below, len(each.header)))
        if is_tsv and tables[0].is_even:  # Names and cells may well have more commas than tabs.
            table = tables[0]
        try:
            table.check(selection, types)
            return table
        except _RowError as error:
            errors.append(error)
    raise TFRecordError(str(errors[0]))


def _lines(file: LocalFile) -> Iterator[list[str]]:
    """The lines of a file, a batch's worth at a time."""
    try:
        with io.TextIOWrapper(open_content(file), "utf-8-sig", newline="") as text:
            while lines := text.readlines(_BATCH_CHARACTERS):
                yield lines
    except UnicodeDecodeError:
        problem = "this is not UTF-8 text. Save it as UTF-8, which spreadsheets call 'CSV UTF-8'."
        raise TFRecordError(problem) from None


class _Table:
    """A file as it reads with one delimiter. Its first `lines` show where its header is.

    `quotes` is how a quote is written inside quotes, or empty if they are only text.
    """

    def __init__(self, file: LocalFile, lines: list[str], delimiter: str, quotes: str) -> None:
        self._file, self._delimiter, self._quotes = file, delimiter, quotes
        # As in `1, "a, b"`. No file whose quotes are right by RFC 4180 has this.
        spaced = rf'[{delimiter}] "[^"{delimiter}\r\n]'
        self._skips_spaces = bool(quotes and re.search(spaced, "".join(lines)))
        reader, rows, ends = self._reader(lines), [], []
        with suppress(csv.Error):  # Reading all the rows will raise it, with its line.
            for row in islice(filter(_is_filled, reader), _SAMPLE_ROWS):
                rows.append(row)
                ends.append(reader.line_num)
        if rows[:1] == [["sep=", ""]]:  # This line tells Excel the delimiter.
            del rows[0], ends[0]
        # A title has only a first cell, as in "Sales,,,".
        titles = next((place for place, row in enumerate(rows) if _is_filled(row[1:])), 0)
        header, *body = rows[titles:] or [[]]
        if len(header) > 1 and body and all(row[len(header) :] == [""] for row in body):
            header = [*header, ""]  # Only the rows below it end in a delimiter.
        is_even = len(header) > 1 and all(len(row) == len(header) for row in body)
        self.is_even, self.is_even_below = is_even and not titles, is_even and bool(body)
        if titles and not self._is_below_title([header, *body], lines, ends[titles - 1 :]):
            titles, header, body = 0, rows[0], rows[1:]
        self.header, self._above_numbers = header, _above([header, *body], _NUMBER)
        self._header_line = ends[titles] if rows else 0
        self._title = rows[0][0] if titles else None
        # The place of each wanted column that has values.
        self._places: dict[str, int] = {}

    def _is_below_title(self, rows: list[list[str]], lines: list[str], ends: list[int]) -> bool:
        """A header that names one column looks like a title, so the first of `rows` needs a sign.

        That is a name above numbers. For even rows, a name above figures will do, or a gap above
        the row and none below it. `ends` numbers the lines that end the title and each row.
        """
        heads = _above(rows, _NUMBER)
        if self.is_even_below:
            heads += filterfalse(_FIGURE.fullmatch, _above(rows, _FIGURE))
            gaps = [not lines[end].strip(f"{self._delimiter} \r\n") for end in ends[:2]]
            heads += rows[0] if gaps == [True, False] else []
        return _CELLS.index(_Cell.TEXT) in _classify(pa.array(heads, "str"))

    def _reader(self, lines: Iterable[str]) -> Any:
        if self._quotes == '\\"':  # The parser's own `escapechar` would drop all backslashes.
            lines = (line.replace(self._quotes, '""') for line in lines)
        quoting: Any = csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE
        options: Any = {"delimiter": self._delimiter, "skipinitialspace": self._skips_spaces}
        return csv.reader(lines, quoting=quoting, strict=True, **options)

    def _cells(self) -> Iterator[Any]:
        """The cells below the header, row after row, as Arrow arrays."""
        is_full = False

        def lines() -> Iterator[str]:
            nonlocal is_full
            for some in _lines(self._file):
                yield from some
                is_full = True

        reader, width, cells = self._reader(lines()), len(self.header), []
        try:
            while reader.line_num < self._header_line:
                next(reader)
            for row in reader:
                # Spreadsheets write an empty row as delimiters. A lone "" is a missing value.
                if row and (row[0].strip() or _is_filled(row) or (width, row) == (1, [""])):
                    if len(row) != width:
                        raise _RowError(
                            f"a row has a width of {len(row)}, not {width}. Line: "
                            f"{reader.line_num}. Each row needs as many cells as the header. Put "
                            "quotes around a cell that holds the delimiter or a decimal comma, "
                            "and remove any notes above or below the table."
                        )
                    cells += row
                if is_full and cells:
                    yield pa.array(cells, pa.large_string())
                    cells, is_full = [], False
        except csv.Error as error:
            raise _RowError(
                f"line {reader.line_num} cannot be read ({printable(str(error))}). Look on or "
                f"above it for a quote that is not closed. {_OTHER_DIALECTS}"
            ) from None
        if cells:
            yield pa.array(cells, pa.large_string())

    def check(self, selection: ColumnSelection, types: dict[str, int]) -> None:
        """Read all the rows, check the wanted columns, and widen their `types` to fit."""
        if self._above_numbers and all(map(_NUMBER.fullmatch, self._above_numbers)):
            raise TFRecordError(
                f"the first row, {quoted(self._delimiter.join(self.header), 60)}, looks like "
                f"values and not like the names of columns. Add a header row. {_OTHER_DIALECTS}"
            )
        columns = _survey(self._cells(), len(self.header))
        if not self.header:  # The file is blank.
            return
        # Spreadsheets write semicolons where the comma is the decimal mark.
        others = {_Cell.TEXT, _Cell.POINT, _Cell.GROUPED}
        has_commas = any(_Cell.COMMA in seen and others.isdisjoint(seen) for _, seen in columns)
        self._has_decimal_commas = has_commas and self._delimiter == ";"
        names = [re.sub(_ESCAPED, r"\1", name.strip()) for name in self.header]
        names[0] = names[0] or "column0"  # pandas and R write their index under an empty name.
        repeats, shown = Counter(filter(None, names)), printable(self._file.name)
        wanted = set(selection.among(repeats))
        for place, (name, (found, seen)) in enumerate(zip(names, columns, strict=True)):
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
                own = _column_type(name, dtype, seen, self._has_decimal_commas)
                self._places[name], types[name] = place, max(own, types.get(name, own))
                values = found.total() - found[_Cell.EMPTY] - found[_Cell.MISSING]
                if dtype is None and 0 < found[_Cell.TEXT] <= values / 2:
                    warn(
                        f"{shown}: {quoted(name)} is stored as text, because it holds "
                        f"{quoted(seen[_Cell.TEXT], 60)} among its numbers. Correct such cells, "
                        "or give it a dtype in a schema"
                    )
        if self._title:
            warn(
                f"{shown}: line {self._header_line} is taken for the header, and the text above "
                f"it, {quoted(self._title, 60)}, is left out"
            )

    def batches(self, types: dict[str, int]) -> Batches:
        for cells in self._cells():
            starts = np.arange(0, len(cells), len(self.header))
            columns = {
                name: _to_column(cells.take(starts + place), types[name], self._has_decimal_commas)
                for name, place in self._places.items()
            }
            yield ColumnBatch(len(starts), columns)


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _above(rows: list[list[str]], value: re.Pattern[str]) -> list[str]:
    """The first row's cells that have only such values below them. A lone row gives its own."""
    columns = zip(*(row for row in rows[1:] or rows if len(row) == len(rows[0])), strict=True)
    is_missing = re.compile(_Cell.MISSING.value).fullmatch
    present = (list(filterfalse(is_missing, cells)) for cells in columns)
    return list(compress(rows[0], (each and all(map(value.fullmatch, each)) for each in present)))


def _matches(cells: Any, pattern: str) -> Array:
    matches = pc.match_substring_regex(cells, rf"(?i)^[ \t]*({pattern})[ \t]*$")
    return matches.to_numpy(zero_copy_only=False)


def _classify(cells: Any) -> Array:
    """The place of each in `_CELLS`. A pattern is tried only on the cells that are left."""
    is_empty = pc.binary_length(cells).to_numpy() == 0
    kinds = np.where(is_empty, _CELLS.index(_Cell.EMPTY), _CELLS.index(_Cell.TEXT))
    patterns = [kind.value for kind in _CELLS if kind not in (_Cell.EMPTY, _Cell.TEXT)]
    is_left = ~is_empty & _matches(cells, "|".join(patterns))
    places = np.arange(len(cells))
    for kind, pattern in enumerate(patterns):
        cells, places = cells.filter(is_left), places[is_left]
        is_left = ~_matches(cells, pattern)
        kinds[places[~is_left]] = kind
    return kinds


def _survey(batches: Iterable[Any], width: int) -> list[tuple[Counter[_Cell], dict[_Cell, str]]]:
    """For each column, how many of its cells are each `_Cell`, and the first example of each."""
    columns: list[Any] = [(Counter(), {}) for _ in range(width)]
    for cells in batches:
        kinds = _classify(cells).reshape(-1, width)
        slots = kinds + np.arange(width) * len(_CELLS)
        for slot in np.flatnonzero(found := np.bincount(slots.ravel())).tolist():
            place, kind = divmod(slot, len(_CELLS))
            counts, examples = columns[place]
            counts[_CELLS[kind]] += found[slot]
            if _CELLS[kind] not in examples:
                row = int((kinds[:, place] == kind).argmax())
                examples[_CELLS[kind]] = cells[row * width + place].as_py()[:200]
    return columns


def _column_type(name: str, dtype: Any, seen: dict[_Cell, str], has_decimal_commas: bool) -> int:
    """`seen` has an example of each `_Cell` in the column. `dtype` is from the user's schema."""
    if dtype in (bytes, str) or (dtype is None and _Cell.TEXT in seen):
        return _TEXT
    # Among decimal commas, a point may mark thousands.
    odd = seen.get(_Cell.GROUPED) or seen.get(_Cell.POINT if has_decimal_commas else _Cell.COMMA)
    if dtype is not None:
        if cause := seen.get(_Cell.TEXT, odd):
            raise error_about(name, f"holds {quoted(cause, 60)}, but its dtype is {dtype}.")
        return _FLOAT if dtype.kind == "f" else _INTEGER
    if odd:
        problem = f"holds numbers such as {quoted(odd)}, in a file with decimal commas or thousands"
        raise error_about(name, f"{problem} separators. Write all numbers like 1234.5. {_AS_TEXT}")
    if _Cell.CODE in seen:
        return _TEXT
    if number := seen.get(_Cell.TOO_LONG):
        raise error_about(name, f"holds {quoted(number)}, which does not fit int64. {_AS_TEXT}")
    if seen.keys() & {_Cell.POINT, _Cell.FLOAT, _Cell.COMMA}:
        return _FLOAT
    return _INTEGER if _Cell.INTEGER in seen else _UNKNOWN


def _to_column(cells: Any, type: int, has_decimal_commas: bool) -> Array | WithNulls:
    if type in (_INTEGER, _FLOAT):
        dtype = pa.int64() if type == _INTEGER else pa.float64()
        with suppress(pa.ArrowInvalid):  # Most columns need none of what follows.
            return cells.cast(dtype).to_numpy()
        is_present = ~_matches(cells, _Cell.MISSING.value)
        cells = pc.utf8_ltrim(pc.utf8_trim(cells.filter(is_present), " \t"), "+")
        cells = pc.replace_substring(cells, ",", ".") if has_decimal_commas else cells
        values = cells.cast(pa.float64())
        # Under a schema's integer dtype, 20000001.0 is an integer. The encoder refuses 1.5.
        if type == _INTEGER:
            with suppress(pa.ArrowInvalid):
                values = pc.replace_substring_regex(cells, r"\.0*$", "").cast(dtype)
    else:
        is_present = pc.binary_length(cells).to_numpy() > 0
        if pc.any(pc.starts_with(cells, "'")).as_py():
            cells = pc.replace_substring_regex(cells, _ESCAPED, r"\1")
        values = cells.filter(is_present).cast(pa.large_binary())
    values = values.to_numpy(zero_copy_only=False)
    return values if is_present.all() else WithNulls(values, is_present)


def write(path: str, batches: Iterable[ColumnBatch], spec: OutputSpec) -> None:
    # Imported here, so that a missing pyarrow is reported as the csv extra.
    from ...tables.arrow import to_record_batch

    def to_text(number: int, batch: ColumnBatch) -> bytes:
        if len(batch) and not batch.columns:
            raise SchemaError("the records have no features, and a row of CSV needs a column.")
        delimiter = "\t" if spec.format.name == "tsv" else ","
        table, sequences = to_record_batch(batch), batch.metadata.schema.sequences
        columns = [_to_cells(name, table[name], name in sequences) for name in batch.columns]
        # A bare semicolon or the like could pass for the delimiter: in a lone column, or in the
        # header of a CSV, which programs write with any of them.
        if len(columns) == 1:
            is_unclear = re.search("[,;|\t]", "".join([*batch.columns, *filter(None, columns[0])]))
        else:
            is_unclear = re.search("[;|\t]", "".join(batch.columns)) if delimiter == "," else None
        quoting: Any = csv.QUOTE_ALL if is_unclear else csv.QUOTE_MINIMAL
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
        if number == 0 and batch.columns:
            writer.writerow(_to_cells("the header", pa.array(list(batch.columns))))
        writer.writerows(zip(*columns, strict=True))
        return text.getvalue().encode()

    spec.write_bytes(path, map(to_text, count(), batches))


def _to_cells(name: str, column: Any, has_steps: bool = False) -> Any:
    """An Arrow array as an object array of text, with None for a null or an empty list."""
    while pa.types.is_list(column.type):
        lengths = column.value_lengths().fill_null(0).to_numpy()
        if has_steps or lengths.max(initial=0) > 1:
            raise leave_out_error(name, f"has lists, and a cell holds one value. {_OTHER_FORMATS}")
        column = column.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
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
    raise leave_out_error(name, f"has bytes that are not text, as a cell is. {_OTHER_FORMATS}")
