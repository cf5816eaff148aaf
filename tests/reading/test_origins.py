"""Keys that come from where a record lies: its partition folders, and `origin=True`."""

import numpy as np
import pytest
from support import wire
from support.record_files import write_numbered

import tfrecord_lite as tfr
from tfrecord_lite.cli import main

ID = {"id": tfr.FixedLenFeature([], "int64")}


def rows_of(batches):
    columns = [{key: list(values) for key, values in batch.items()} for batch in batches]
    return [
        dict(zip(c, row, strict=True)) for c in columns for row in zip(*c.values(), strict=True)
    ]


def torch_loader(source, schema, **options):
    loader = pytest.importorskip("tfrecord_lite.torch", exc_type=ImportError).TFRecordLoader
    return rows_of(loader(source, schema, batch_size=4, shuffle=True, num_workers=1, **options))


def arrow(source, schema, **options):
    pytest.importorskip("pyarrow")
    return tfr.read_arrow(source, schema, **options).read_all().to_pylist()


def one_by_one(source, schema, **options):
    dataset = tfr.Dataset(source, schema, **options)
    return [dataset[number] for number in range(len(dataset))]


READERS = {
    "read": lambda *given, **options: list(tfr.read(*given, **options)),
    "load": lambda *given, **options: rows_of([tfr.load(*given, **options)]),
    "shuffled": lambda *given, **options: rows_of(
        tfr.read_batches(*given, batch_size=4, shuffle=True, threads=2, **options)
    ),
    "streamed": lambda *given, **options: rows_of(
        tfr.read_batches(*given, batch_size=4, shuffle_buffer=5, transform=dict, **options)
    ),
    "subset": lambda *given, **options: rows_of(
        [tfr.Dataset(*given, **options).select(slice(None, None, -1))[:]]
    ),
    "dataset as source": lambda *given, **options: list(tfr.read(tfr.Dataset(*given, **options))),
    "loader": lambda *given, **options: rows_of(tfr.Loader(*given, batch_size=4, **options)),
    "one by one": one_by_one,
    "workers": torch_loader,
    "arrow": arrow,
}
every_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


def scalar(value):
    value = np.ravel(np.asarray(value, object) if isinstance(value, bytes | str) else value)[0]
    return value.decode() if isinstance(value, bytes) else value


@every_reader
@pytest.mark.parametrize("packing", ["plain", "gzip"])
@pytest.mark.parametrize("schema", [None, ID])
def test_each_record_names_its_file_and_number(read, tmp_path, schema, packing):
    paths = write_numbered(tmp_path, [7, 0, 6], packing)
    records = read(paths, schema, origin=True)
    assert {type(record["origin:path"]) for record in records} == {str}
    found = [(scalar(r["id"]), r["origin:path"], int(r["origin:record"])) for r in records]
    assert sorted(found) == [(n, paths[n // 7 * 2], n % 7) for n in range(13)]


def test_skipped_records_keep_their_numbers(tmp_path):
    paths = write_numbered(tmp_path, [6], damage={1: "payload", 3: "content"})
    batch = tfr.load(paths, origin=True, on_error=lambda error: None)
    assert batch["origin:record"].tolist() == batch["id"].tolist() == [0, 2, 4, 5]


@pytest.mark.parametrize("transform", [None, dict])
def test_origins_in_a_mixture(tmp_path, transform):
    paths = write_numbered(tmp_path, [7, 6])
    sources = [tfr.Dataset(paths[0], transform=transform), tfr.Dataset(paths[1]).select([5, 2])]
    for record in rows_of(tfr.Loader(sources, weights=[1, 1], batch_size=4, origin=True)):
        assert record["id"] == 7 * paths.index(record["origin:path"]) + record["origin:record"]


def test_steps_name_their_episode_and_step(tmp_path):
    schema = {"steps/place": tfr.RaggedFeature("int64")}
    with tfr.Writer(tmp_path / "episodes", schema) as writer:
        for episode in range(4):
            writer.write({"steps/place": 10 * episode + np.arange(episode + 1)})
    steps = tfr.Dataset(tmp_path / "episodes", schema, origin=True).select([3, 1]).steps()
    loaded = rows_of(tfr.Loader(steps, batch_size=4, shuffle=True))
    for step in [steps[1], *steps, *loaded]:
        assert step["steps/place"] == 10 * step["origin:record"] + step["origin:step"]
    assert len(loaded) == 6


def test_large_records_have_origins_and_partitions(tmp_path):
    for day in "ab":
        with tfr.Writer(tmp_path / f"day={day}" / "part") as writer:
            writer.write_batch({"data": [bytes(1 << 20)] * 3})
    schema = {"data": tfr.FixedLenFeature([], bytes), "day": tfr.FixedLenFeature([], str, "none")}
    assert tfr.load(f"{tmp_path}/*/*", schema)["day"].tolist() == list("aaabbb")
    assert tfr.load(tmp_path / "day=a", origin=True)["origin:record"].tolist() == [0, 1, 2]


def test_payloads_have_no_place_for_an_origin(tmp_path):
    with pytest.raises(ValueError, match="origin=True adds keys"):
        tfr.Dataset(write_numbered(tmp_path, [1]), bytes, origin=True)


@pytest.fixture
def days(tmp_path):
    payloads = {
        "mon": [
            wire.example({"id": wire.ints(n), "pad": wire.strings(bytes(60 * n))}) for n in range(3)
        ],
        "tue": [
            wire.example(
                {"day": wire.strings(b"own"), "id": wire.ints(3), "pad": wire.strings(b"")}
            ),
            # An unknown field first, which only protobuf can read.
            b"\x78\x01" + wire.example({"id": wire.ints(4), "pad": wire.strings(b"")}),
        ],
    }
    for day, own in payloads.items():
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}" / "part").write_bytes(wire.framed(*own))
    return f"{tmp_path}/*/*", [*payloads["mon"], *payloads["tue"]]


@every_reader
@pytest.mark.parametrize(
    "schema", [None, ["id", "day"], ID | {"day": tfr.FixedLenFeature([], str, "none")}]
)
def test_partition_folders_are_keys_unless_the_record_has_its_own(read, days, schema):
    found = sorted((scalar(r["id"]), scalar(r["day"])) for r in read(days[0], schema))
    assert found == list(enumerate(["mon", "mon", "mon", "own", "tue"]))


@pytest.mark.parametrize("schema", [["id"], ID])
def test_a_schema_gets_only_the_partitions_that_it_names(days, schema):
    assert list(tfr.load(days[0], schema)) == ["id"]


def test_inspect_counts_the_records_of_each_partition(days, capsys):
    assert not main(["inspect", days[0]])
    assert "'mon': 3" in capsys.readouterr().out


def test_payloads_do_not_get_partitions(days):
    source, payloads = days
    assert list(tfr.read_records(source)) == list(tfr.Dataset(source, bytes)) == payloads


def test_partitions_of_empty_records_and_of_steps(tmp_path):
    (tmp_path / "day=mon").mkdir()
    only_steps = wire.example({}, {"x": wire.steps(wire.ints(1), wire.ints(2))})
    (tmp_path / "day=mon" / "part").write_bytes(wire.framed(b"", only_steps))
    batch = tfr.load(f"{tmp_path}/*/*")
    assert (batch["day"].tolist(), batch["x"].to_list()) == ([b"mon"] * 2, [[], [[1], [2]]])
    schema = tfr.Schema({"day": tfr.FixedLenFeature([], str)}, {"x": tfr.RaggedFeature("int64")})
    assert tfr.Dataset(f"{tmp_path}/*/*", schema).steps()[:]["day"].tolist() == ["mon"] * 2


def test_a_partition_does_not_make_another_message_an_example(tmp_path):
    (tmp_path / "day=mon").mkdir()
    (tmp_path / "day=mon" / "part").write_bytes(wire.framed(b"\x18\x01"))
    with pytest.raises(tfr.SchemaError, match="no features"):
        tfr.load(f"{tmp_path}/*/*")
