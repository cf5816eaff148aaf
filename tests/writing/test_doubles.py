"""Doubles round to float32 where they are measurements, and are refused where that ruins them."""

import io
import re

import numpy as np
import pytest
from support.written import by_batch, by_rows, load

import tfrecord_lite as tfr
from tfrecord_lite.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the writer did not get to close")

PRICES = np.random.default_rng(0).uniform(3e7, 1e9, 100_000).round(2)
RUINED = {
    "an id": [123456789.0],
    "ids": [7.0, -20000001.0],
    "ids past 2**53": [2.0**60 + 1024],
    "two times": [1700000000.25, 1700000001.25],
    "times in a loop": list(1.7e9 + 1e-5 * np.arange(300)),
    "times a minute apart": list(1.7e9 + 60.5 * np.arange(300)),
    "times and zeros": [0.0, 1700000000.25, 0.0, 1700000001.25],
    "milliseconds": list(1.7e12 + np.arange(300.0)),
}
ROUNDED = {
    "a latitude": [52.3702157],
    "a track": list(52.3702157 + 1e-7 * np.arange(300)),
    "a mole": [6.02e23],
    "masses": [1.5e17, 6.02e23],
    "small whole numbers": [1.0, 2.0**24, 2.0**40],
    "a whole price first": [123456789.0, *PRICES[:300]],
    "a whole price late": [*PRICES[:300], 123456789.0],
    "sorted prices": list(np.sort(PRICES)[:-300:-1]),
    "float32 already": np.float32(1.7e9 + 128 * np.arange(300)).tolist(),
    "no numbers": [np.inf, -np.inf],
}
# Each way takes the values of one key, and a feature for it or None.
WAYS = {
    "a list": lambda x, f: by_batch({"x": x}, f and {"x": f}),
    "an array": lambda x, f: by_batch({"x": np.array(x)}, f and {"x": f}),
    "a gap": lambda x, f: by_batch({"x": [None, *x]}, f and {"x": f}),
    "dicts": lambda x, f: by_batch([{"x": each} for each in x], f and {"x": f}),
    "rows": lambda x, f: by_rows([{"x": float(each)} for each in x], f and {"x": f}),
    "rows of arrays": lambda x, f: by_rows([{"x": np.array([each])} for each in x], f and {"x": f}),
    "one row": lambda x, f: by_rows([{"x": x}], f and {"x": f}),
    "steps": lambda x, f: by_rows([{}], f and tfr.Schema({}, {"x": f}), [{"x": x}]),
    "a batch of steps": lambda x, f: by_batch({}, f and tfr.Schema({}, {"x": f}), {"x": [x]}),
}


def values_of(data, way, feature=None):
    schema = feature and (tfr.Schema({}, {"x": feature}) if "steps" in way else {"x": feature})
    column = load(data, schema)["x"]
    while isinstance(column, tfr.Ragged):
        column = column.values
    return column.ravel().tolist()


def advised_feature(error):
    return eval(re.search(r"tfr\.\w+Feature\(.*?\)", str(error))[0])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("column", RUINED)
def test_ids_and_times_are_refused_and_the_remedy_keeps_them(column, way):
    write, values = WAYS[way], RUINED[column]
    for feature in tfr.RaggedFeature("float64"), None:
        with pytest.raises(tfr.SchemaError, match=r"'x' holds.*float32") as caught:
            write(values, feature)
    feature = advised_feature(caught.value)
    assert values_of(write(values, feature), way, feature) == values
    rounded = write(values, tfr.RaggedFeature("float32"))
    assert values_of(rounded, way) == np.float32(values).tolist()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("column", ROUNDED)
def test_measurements_round(column, way):
    values = ROUNDED[column]
    assert values_of(WAYS[way](values, None), way, tfr.RaggedFeature("float32")) == list(
        np.float32(values)
    )


def test_many_prices_round():
    for prices in PRICES, np.sort(PRICES):
        assert np.array_equal(load(by_batch({"x": prices}))["x"], np.float32(prices))


def test_rows_are_refused_within_the_first_hundred_or_never(tmp_path):
    writer = tfr.Writer(tmp_path / "a")
    with pytest.raises(tfr.SchemaError, match="'time'"):
        for number in range(100):
            writer.write({"time": 1.7e9 + number / 1000})
    with pytest.raises(tfr.SchemaError, match="'time'"):
        writer.close()  # Passing over the error must not publish the 99 rounded rows.
    assert not (tmp_path / "a").exists()
    with tfr.Writer(io.BytesIO()) as writer:
        for number in [*range(100), 123456789]:
            writer.write({"count": float(number)})


def test_a_short_file_of_ruined_rows_is_not_published(tmp_path):
    with pytest.raises(tfr.SchemaError, match="'id'"), tfr.Writer(tmp_path / "a") as writer:
        writer.write({"id": 123456789.0})
    assert not (tmp_path / "a").exists()


def test_batches_are_one_column():
    with tfr.Writer(file := io.BytesIO()) as writer:
        writer.write_batch({"id": np.arange(500.0), "price": PRICES[:500]})
        with pytest.raises(tfr.SchemaError, match="record 1: 'id'"):
            writer.write_batch({"id": [501.0, 123456789.0]})
        writer.write_batch({"id": [501.0], "price": [123456789.0]})
        writer.write_batch({"time": [1700000000.25]})
        with pytest.raises(tfr.SchemaError, match="'time'"):
            writer.write_batch({"time": [1700000001.25]})
    assert tfr.count_records(io.BytesIO(file.getvalue())) == 502


def test_ids_with_a_gap():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    frame, ids = pd.DataFrame({"x": [123456789, None]}), [123456789, np.nan]
    for table in frame, pa.Table.from_pandas(frame), {"x": np.array(ids)}, frame.to_dict("records"):
        with pytest.raises(tfr.SchemaError, match="123456789 would become 123456792") as caught:
            by_batch(table)
        schema = {"x": advised_feature(caught.value)}
        assert load(by_batch(table, schema))["x"].to_list() == [[123456789], []]
    assert by_rows(frame.to_dict("records"), schema) == by_batch(frame.astype("Int64"))


@pytest.mark.parametrize("other", [0.5, 1.0, np.float32(0.5)])
@pytest.mark.parametrize("way", ["a list", "dicts", "one row", "steps"])
def test_an_int_among_floats_never_changes(way, other):
    values = [other] * 200 + [123456789]
    with pytest.raises(tfr.SchemaError, match="'x' holds the int 123456789") as caught:
        WAYS[way](values, None)
    feature = advised_feature(caught.value)
    assert values_of(WAYS[way](values, feature), way, feature) == values
    with pytest.raises(tfr.SchemaError, match="among floats"):
        WAYS[way]([other, 2**24 + 1], None)
    assert values_of(WAYS[way]([other, 2**30], None), way) == [other, 2**30]


def test_encode_example_refuses_only_such_an_int():
    data = tfr.encode_example({"id": 123456789.0, "times": [1700000000.25, 1700000001.25]})
    assert tfr.decode_example(data)["id"] == [123456792]
    with pytest.raises(tfr.SchemaError, match="among floats"):
        tfr.encode_example({"x": [123456789, 0.5]})
    data = tfr.encode_example({"x": [2**53 + 1, 1.0]}, {"x": tfr.RaggedFeature("int64")})
    assert tfr.decode_example(data)["x"].tolist() == [2**53 + 1, 1]


@pytest.mark.parametrize(
    ("other", "place", "kept"), [("NaN", 0, []), ("0.5", 1, [0.5]), ("null", 1, [])]
)
def test_the_remedies_for_json_lines_work_in_the_command(
    other, place, kept, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text(f'{{"x": 123456789}}\n{{"x": 1.0}}\n{{"x": {other}}}\n')
    assert main(["convert", "a.jsonl", "a.tfrecord"]) == 1
    error = capsys.readouterr().err
    assert "--schema takes a file of tfr.Schema(" in error
    schema = tfr.Schema({"x": eval(re.findall(r"tfr\.\w+Feature\(.*?\)", error)[place])})
    (tmp_path / "schema.json").write_text(schema.to_json())
    assert main(["convert", "a.jsonl", "a.tfrecord", "--schema", "schema.json"]) == 0
    assert tfr.load("a.tfrecord", schema)["x"].to_list() == [[123456789], [1], kept]
