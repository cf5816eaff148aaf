"""CSV and TSV, as people and spreadsheets save them, and as the standard library reads them."""

import csv
import gzip
import io
import os
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.wire import example, floats, framed, ints, strings

import tfrecord_lite as tfr

pytest.importorskip("pyarrow")

CLEAN = 'id,name,zip,score\n1,Ann Müller,00501,2.5\n2,"Bo, Jr.",10001,\n3,Cy,02134,-1234.5\n'
ROWS = [
    {"id": 1, "name": "Ann Müller".encode(), "zip": b"00501", "score": 2.5},
    {"id": 2, "name": b"Bo, Jr.", "zip": b"10001"},
    {"id": 3, "name": b"Cy", "zip": b"02134", "score": -1234.5},
]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(content, name="in.csv"):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def rows_of(source, *arguments, **options):
    path = tfr.convert(source, "back.tfrecord", *arguments, overwrite=True, **options)
    return [
        {key: np.array(values, object).item() for key, values in record.items()}
        for record in tfr.read(path)
    ]


def same(rows, expected):
    """Equal, and of the same types: 1 is not 1.0."""
    return repr([sorted(row.items()) for row in rows]) == repr(
        [sorted(row.items()) for row in expected]
    )


def respelled(**dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


def cells_of(name, **dialect):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


FORMS = {
    "clean.csv": CLEAN,
    "no last line end.csv": CLEAN.rstrip(),
    "windows.csv": "\ufeff" + respelled(),
    "all quoted.csv": respelled(quoting=csv.QUOTE_ALL),
    "semicolons.csv": respelled(delimiter=";"),
    "decimal commas.csv": respelled(delimiter=";").replace(".5", ",5"),
    "tabs.csv": respelled(delimiter="\t"),
    "tabs.tsv": respelled(delimiter="\t"),
    "commas.tsv": CLEAN,
    "mixed line ends.csv": CLEAN.replace("\n", "\r\n", 1).replace("2.5\n", "2.5\r"),
    "a line of spaces.csv": CLEAN.replace("2.5\n", "2.5\n   \n\t\n"),
    "blank lines.csv": "\n" + CLEAN.replace("\n", "\n\n"),
    "empty rows.csv": CLEAN + ",,,\n,,,\n",
    "trailing delimiters.csv": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header.csv": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "a space before a quote.csv": CLEAN.replace(',"', ', "'),
    "missing number.csv": CLEAN.replace(",\n", ",NA\n"),
    "spaces before numbers.csv": CLEAN.replace(",\n", ", \n").replace(",2.5", ", 2.5"),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "it's [a] 100%; --.CSV": CLEAN,
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_files_records(name):
    assert same(rows_of(save(FORMS[name], name)), ROWS)


@pytest.mark.parametrize(
    "title", ["Sales\n", "Sales\n\n", "Sales,,,\n,,,\n", '"Sales, 2024",,,\nBy town,,,\n']
)
def test_a_title_is_left_out_with_a_warning(title):
    with pytest.warns(UserWarning, match=r"in\.csv: line \d is taken for the header.*Sales"):
        assert same(rows_of(save(title + CLEAN)), ROWS)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("title", "cell"),
    [("Sales\n\n", "Rome"), ("Sales,\n,\n", "Rome"), ("Sales\n", "2024-01-02"), ("Sales,\n", "$5")],
)
def test_a_gap_or_a_name_above_figures_shows_a_title_above_text(title, cell, delimiter):
    with pytest.warns(UserWarning, match="Sales"):
        rows = rows_of(save(f"{title}a,b\nAnn,{cell}\n".replace(",", delimiter)))
    assert rows == [{"a": b"Ann", "b": cell.encode()}]


@pytest.mark.parametrize("texts", [[b"x;y", b"z;1"], [b"x|y", b"z|w"], [b"x\ty", b"z\tw"]])
def test_a_lone_column_is_not_taken_for_a_table_below_a_title(texts):
    save(framed(*(example({"a": strings(text)}) for text in texts)), "in.tfrecord")
    assert rows_of(tfr.convert("in.tfrecord", "out.csv")) == [{"a": text} for text in texts]


def test_a_title_above_numbers_with_gaps():
    with pytest.warns(UserWarning, match="Sales"):
        assert rows_of(save("Sales,\nname,n\nx,NA\ny,1\n")) == [
            {"name": b"x"},
            {"name": b"y", "n": 1},
        ]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("a\nx; y\nz\n", [{"a": b"x; y"}, {"a": b"z"}]),
        ("a,b\nx,p|q|r\ny,s|t|1\n", [{"a": b"x", "b": b"p|q|r"}, {"a": b"y", "b": b"s|t|1"}]),
        ("sep=;\na;b\nx;y\n", [{"a": b"x", "b": b"y"}]),
        ("a,\n1,\n", [{"a": 1}]),
        ('a\n1\n""\n\n2\n', [{"a": 1}, {}, {"a": 2}]),
        (
            "a,b,c,d\n0x1F,0b11,-007,1_0\n",
            [{"a": b"0x1F", "b": b"0b11", "c": b"-007", "d": b"1_0"}],
        ),
        (f"a,b\n{2**63 - 1},{-(2**63)}\n", [{"a": 2**63 - 1, "b": -(2**63)}]),
        ("a,b,c\n.5,1e3,-Inf\n", [{"a": 0.5, "b": 1000.0, "c": -np.inf}]),
        ('a,b\n"say \\"hi\\"",C:\\new\n', [{"a": b'say "hi"', "b": b"C:\\new"}]),
        (",a,A\n0,1,2\n", [{"column0": 0, "a": 1, "A": 2}]),
        ("a,b\n1,NA\n2,US\n", [{"a": 1, "b": b"NA"}, {"a": 2, "b": b"US"}]),
        ("a,b\n#1,'x'\n#2,'y'\n", [{"a": b"#1", "b": b"'x'"}, {"a": b"#2", "b": b"'y'"}]),
        ('a,b\ntrue,5" nail\n', [{"a": b"true", "b": b'5" nail'}]),
        ("a,b\n2024-01-02,9007199254740993\n", [{"a": b"2024-01-02", "b": 2**53 + 1}]),
        ('"x""); SELECT 1; --",b\n1,2\n', [{'x"); SELECT 1; --': 1, "b": 2}]),
    ],
)
def test_cells_are_taken_as_written(content, rows):
    assert same(rows_of(save(content)), rows)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('a,b\n"1,5",2\n', "'a' holds numbers such as '1,5'.*decimal commas"),
        ("a;b\n1.234,5;2\n3,5;4\n", r"'a' holds numbers such as '1\.234,5'"),
        ("a;b\n1,5;1.200\n", r"'b' holds numbers such as '1\.200'"),
        ("a,b\n1,x, y\n2,z,\n", "Line: 2.*Put quotes"),
        ("a\n1,5\n2,5\n", "Line: 2.*decimal comma"),
        ("a,b\n1,2\n3\n4,5\n", "Line: 3.*as many cells as the header"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9,10\n11,12,13\n", "Line: 4"),
        ('a,b\n1,"x\n2,y\n', "quote that is not closed"),
        ('a,b\n1,"x\n2,y\n3,"z"\n4,w\n', "line 4.*quote that is not closed"),
        ("name\nSmith, John\nDoe, Jane\n", "Line: 2.*Put quotes"),
        (f"a,b\n{2**63},1\n", "does not fit int64"),
        ("1,2\n3,4\n", "Add a header row"),
        ("a,,c\n1,2,3\n", "column 2 has no name"),
        ("a,,\nx,y,z\nu,v,w\n", "column 2 has no name"),
        ("a,,\nx,,NA\nu,1,2\n", "column 2 has no name"),
        ("a,,\n\nx,y,z\n\nu,v,w\n", "column 2 has no name"),
        ("Sales\nname;town\nAnn;Rome\n", "Line: 2.*Put quotes.*remove any notes"),
        ("a,a\n1,2\n", "'a' twice"),
        ("a,b\n99999999999999999999,1\n", "does not fit int64"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(content, cause):
    with pytest.raises(tfr.TFRecordError, match=rf"in\.csv.*{cause}"):
        rows_of(save(content))
    assert os.listdir() == ["in.csv"]


@pytest.mark.parametrize("lost", [4, 5000])
def test_a_truncated_gzip_file_is_refused(lost):
    data = gzip.compress("".join(["a,b\n", *(f"{n},x{n}\n" for n in range(20_000))]).encode())
    with pytest.raises(tfr.TFRecordError, match=r"in\.csv\.gz"):
        rows_of(save(data[:-lost], "in.csv.gz"))


def test_a_word_among_numbers_is_reported():
    with pytest.warns(UserWarning, match="'a' is stored as text.*'#DIV/0!'"):
        assert rows_of(save("a,b\n1,1\n#DIV/0!,2\n3,3\n"))[0] == {"a": b"1", "b": 1}


def test_every_row_of_every_file_decides_a_type():
    save("a,b,c\n" + "1,2,NA\n" * 30_000 + "1.5,2,NA\n", "1.csv")
    save("c;b;a\n7;x;3\n", "2.csv")
    assert same(rows_of(["1.csv", "2.csv"], limit=1), [{"a": 1.0, "b": b"2"}])
    assert same(rows_of(["2.csv", "1.csv"], limit=1), [{"a": 3.0, "b": b"x", "c": 7}])


def test_a_schema_decides_the_types():
    dtypes = {"a": str, "b": "int64", "c": "float32", "d": str}
    schema = {key: tfr.FixedLenFeature([], dtype) for key, dtype in dtypes.items()}
    rows = rows_of(save('a,b,c,d,e\n1.50,09007199254740993,2,"1,200",5\n'), schema)
    assert same(rows, [{"a": b"1.50", "b": 2**53 + 1, "c": 2.0, "d": b"1,200", "e": 5}])
    with pytest.raises(tfr.SchemaError, match="'b' holds 'x', but its dtype is int64"):
        rows_of(save("a,b,c,d\n1,x,2,3\n"), schema)


def test_quotes_in_a_tsv_may_be_only_text():
    rows = rows_of(save('a\tb\n1\t"Hi," he said\n2\t"\n', "in.tsv"))
    assert rows == [{"a": 1, "b": b'"Hi," he said'}, {"a": 2, "b": b'"'}]


def test_ids_that_were_written_as_floats_are_refused_and_the_remedy_keeps_them():
    save("user,n\n20000001.0,1\n,2\n")
    with pytest.raises(tfr.SchemaError, match=r"in\.csv.*'user'.*RaggedFeature\('int64'\)"):
        rows_of("in.csv")
    save("user,n\n20000001.0,1\n,2\n9007199254740993.00,3\n")
    rows = rows_of("in.csv", {"user": tfr.RaggedFeature("int64")})
    assert same(rows, [{"user": 20000001, "n": 1}, {"n": 2}, {"user": 2**53 + 1, "n": 3}])
    with pytest.raises(tfr.SchemaError, match=r"record 1: 'user' holds 1\.5"):
        rows_of(save("user\n1\n1.5\n"), {"user": tfr.RaggedFeature("int64")})


def test_long_rows_come_back():
    rows = [{"n": number, "s": b"ab,\n" * 700_000} for number in range(3)]
    with tfr.Writer("in.tfrecord") as writer:
        writer.write_batch(rows)
    assert rows_of(tfr.convert("in.tfrecord", "out.csv")) == rows


def test_columns_that_are_left_out_are_not_checked():
    assert rows_of(save('a,b\n1,"1,5"\n'), ["a"]) == [{"a": 1}]
    with pytest.raises(tfr.SchemaError, match="no column 'c'"):
        rows_of("in.csv", ["c"])


def test_a_table_beside_records_is_not_taken_for_them():
    os.mkdir("data")
    save(framed(example({"a": ints(1)})), "data/train.tfrecord")
    save(CLEAN, "data/labels-00000-of-00001.csv")
    assert rows_of("data") == rows_of("data/*") == [{"a": 1}]


def test_a_folder_stands_for_its_shards_and_a_glob_for_any_tables():
    os.mkdir("data")
    save("a\n1\n", "data/labels.csv")
    with pytest.raises(FileNotFoundError, match="no record files"):
        rows_of("data")
    save("a\n2\n", "data/part-00000.csv")
    save("", "data/_SUCCESS")
    assert rows_of("data") == [{"a": 2}]
    assert rows_of("data/*.csv") == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_what_is_written(name, delimiter):
    first = {"f": floats(0.1), "g": floats(-2), "i": ints(-(2**63)), "s": strings(b'a,"b"\n\tc')}
    save(framed(example(first), example({"f": floats(), "i": ints(3)})), "in.tfrecord")
    tfr.convert("in.tfrecord", name)
    assert cells_of(name, delimiter=delimiter) == [
        ["f", "g", "i", "s"],
        ["0.1", "-2.0", str(-(2**63)), 'a,"b"\n\tc'],
        ["", "", "3", ""],
    ]
    expected = {"f": float(np.float32(0.1)), "g": -2.0, "i": -(2**63), "s": b'a,"b"\n\tc'}
    assert same(rows_of(name), [expected, {"i": 3}])


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "'=1"])
def test_a_formula_stays_text(text):
    save(framed(example({"=n": ints(-1), "s": strings(text.encode())})), "in.tfrecord")
    tfr.convert("in.tfrecord", "out.csv")
    assert cells_of("out.csv") == [["'=n", "s"], ["-1", f"'{text}"]]
    assert rows_of("out.csv") == [{"=n": -1, "s": text.encode()}]


@pytest.mark.parametrize("feature", [ints(1, 2), strings(b"\xff"), strings(b"a\0")])
def test_a_column_that_is_not_flat_text_or_numbers_is_refused_by_name(feature):
    save(framed(example({"a": ints(1)}), example({"a": ints(2), "odd": feature})), "in.tfrecord")
    with pytest.raises(tfr.SchemaError, match=r"'odd'.*keys to keep"):
        tfr.convert("in.tfrecord", "out.csv")
    assert os.listdir() == ["in.tfrecord"]
    assert cells_of(*tfr.convert("in.tfrecord", "out.csv", ["a"])) == [["a"], ["1"], ["2"]]


@settings(max_examples=20)
@given(
    st.lists(st.text("a,;|\t\"'\\\n\r =#é", min_size=1), min_size=1, max_size=5),
    st.sampled_from(["out.csv", "out.tsv", "out.csv.gz"]),
)
def test_any_text_comes_back(texts, name):
    rows = [{"n": number, "s": text.encode()} for number, text in enumerate(texts)]
    with tfr.Writer("in.tfrecord") as writer:
        writer.write_batch(rows)
    assert rows_of(tfr.convert("in.tfrecord", name, overwrite=True)) == rows


def test_workers_write_one_header():
    for number in range(2):
        save(framed(example({"a": ints(number)})), f"{number}.tfrecord")
    assert cells_of(*tfr.convert("*.tfrecord", "out.csv", workers=2)) == [["a"], ["0"], ["1"]]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "tfrecord_lite.conversion.formats.csv", raising=False)
    with pytest.raises(ImportError, match=r"\[csv\]"):
        rows_of(save(CLEAN))


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize(
    "row",
    [
        {"last, first": b"Doe, Jo", "city, state": b"Austin, TX"},
        {"last, first": b"Doe"},
        {"a;b;c": b"x;y;z", "d": b"w"},
    ],
)
def test_other_delimiters_in_names_and_cells_come_back(tmp_path, suffix, row):
    with tfr.Writer(path := tmp_path / "in.tfrecord") as writer:
        writer.write_batch([row, row])
    back = tfr.convert(tfr.convert(path, tmp_path / f"a.{suffix}"), tmp_path / "back.tfrecord")
    assert list(tfr.read(back)) == [{key: [value] for key, value in row.items()}] * 2
