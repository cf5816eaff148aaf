"""`write_batch` of a list of dicts and of Arrow streams gives the bytes that `write` gives."""

import os

import numpy as np
import pytest
from support.stored_form import parsed, varied
from support.wire import numbered, unframed
from support.written import by_batch, by_rows

import tfrecord_lite as tfr

ROWS = [
    {"id": 2**62 + 1, "name": "a name that is longer than a view", "tags": ["x", "y"], "p": 0.5},
    {"id": None, "name": None, "tags": None, "p": 1.5},
    {"id": 3, "name": "é", "tags": ["z"], "p": None},
]


def test_a_list_of_dicts():
    rows = [*ROWS, {}, {"late": np.eye(2)}]
    assert by_batch(rows) == by_batch(tuple(rows)) == by_rows(rows)
    assert by_batch([]) == b"" and by_batch([{}, {}]) == by_rows([{}, {}])
    steps = [{"s": [[1], [2, 3]]}, {"s": [[4]]}]
    assert by_batch(ROWS[:2], sequences=steps) == by_rows(ROWS[:2], sequences=steps)


def test_rows_that_were_read_are_written_back(tmp_path):
    (path := tmp_path / "a.tfrecord").write_bytes(varied())
    rows = list(tfr.read(path, ["big", "name", "tokens", "rare", "text"]))
    assert parsed(unframed(by_batch(rows))) == parsed(unframed(by_rows(rows)))


def test_a_row_that_is_no_dict_is_named():
    with pytest.raises(tfr.SchemaError, match=r"record 1: .* a dict of values by key, not a int"):
        by_batch([{"a": 1}, 2])


def test_a_polars_frame():
    pytest.importorskip("pyarrow")
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(ROWS)
    assert by_batch(frame) == by_rows(ROWS)
    assert by_batch(frame.with_columns(pl.col("name").cast(pl.Categorical))) == by_rows(ROWS)
    assert by_batch(frame[1:]) == by_rows(ROWS[1:]) and by_batch(frame[:0]) == b""
    nested = pl.DataFrame({"a": [{"b": "x"}, None], "l": [[{"c": "y"}], None]})
    assert by_batch(nested) == by_rows([{"a/b": "x", "l/c": ["y"]}, {}])
    steps = [{"s": [[1], [2, 3]]}] * 3
    assert by_batch(frame, sequences=pl.DataFrame(steps)) == by_rows(ROWS, sequences=steps)
    with pytest.raises(tfr.SchemaError, match="this Series is not a table"):
        by_batch(frame["id"])


def test_a_duckdb_query_over_read_arrow(tmp_path):
    pytest.importorskip("pyarrow")
    (path := tmp_path / "a.tfrecord").write_bytes(numbered(10))
    with pytest.importorskip("duckdb").connect() as connection:
        connection.register("records", tfr.read_arrow(path))
        query = connection.sql("SELECT id * 2 AS iloc, 'n' || id AS n FROM records WHERE id > 7")
        assert by_batch(query) == by_rows([{"iloc": 16, "n": "n8"}, {"iloc": 18, "n": "n9"}])
        with pytest.raises(tfr.SchemaError, match="'day' has the Arrow type date32"):
            by_batch(connection.sql("SELECT DATE '2020-01-01' AS day"))


@pytest.mark.parametrize("null", [[], [None]])
def test_string_views_are_stored_like_other_strings(null):
    pa = pytest.importorskip("pyarrow", minversion="18")
    rows = [[["a", "b"], ["c", "d"]], *null]
    views, plain = (
        by_batch({"k": pa.array(rows, pa.list_(pa.list_(text, 2)))})
        for text in (pa.string_view(), pa.string())
    )
    assert views == plain


@pytest.fixture
def stream(monkeypatch):
    """Makes a stream of these batches of `x`, each of which is encoded by itself."""
    pa = pytest.importorskip("pyarrow")
    monkeypatch.setattr("tfrecord_lite.codec.encode.columns._STREAM_PIECE_BYTES", 1)
    types = pa.schema({"x": pa.int64()})
    return lambda columns: pa.RecordBatchReader.from_batches(
        types, (pa.record_batch([column], schema=types) for column in columns)
    )


def test_a_stream_is_written_in_pieces(stream):
    assert by_batch(stream([[1, 2], [], [None]])) == by_rows([{"x": 1}, {"x": 2}, {}])


@pytest.mark.filterwarnings("ignore:the writer did not get to close")
def test_a_stream_that_fails_part_way_is_never_published(stream, tmp_path):
    writer = tfr.Writer(tmp_path / "a.tfrecord", {"x": tfr.FixedLenFeature([], "int8")})
    with pytest.raises(tfr.SchemaError, match="record 0: 'x' holds 300"):
        writer.write_batch(stream([[300]]))
    with pytest.raises(tfr.SchemaError, match="record 3: 'x' holds 300"):
        writer.write_batch(stream([[1, 2], [3, 300]]))
    with pytest.raises(OSError, match="failed part-way"):
        writer.close()
    assert "a.tfrecord" not in os.listdir(tmp_path)
