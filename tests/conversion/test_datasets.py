"""A `Dataset` as the source of `convert` and `read_arrow`, with and without a transform."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.wire import example, framed, ints

import tfrecord_lite as tfr
from tfrecord_lite.conversion import tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SCHEMA = {"id": tfr.FixedLenFeature([], "int64"), "image": tfr.ImageFeature()}


@pytest.fixture(autouse=True)
def _records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tasks, "_TASK_BYTES", (4000, 4000))
    with tfr.Writer("in.tfrecord", {"image": tfr.ImageFeature(format="jpeg")}) as writer:
        for number in range(30):
            image = np.full((8, 8, 3), number, np.uint8)
            writer.write({"id": number, "image": image, "tokens": [7] * (number % 3)})


def shrink(record):
    return {"id": record["id"], "image": record["image"][::2, ::2], "twice": 2 * record["id"]}


@pytest.mark.parametrize(
    "options", [{}, {"workers": 2}, {"shards": 4}, {"max_shard_bytes": 2000}], ids=str
)
@pytest.mark.parametrize("schema", [None, SCHEMA, bytes])
def test_payloads_are_copied_unchanged(schema, options):
    stored, dataset = list(tfr.read_records("in.tfrecord")), tfr.Dataset("in.tfrecord", schema)
    paths = tfr.convert([dataset.select([9, 2, 9]), dataset], "out.tfrecord", **options)
    assert list(tfr.read_records(paths)) == [stored[9], stored[2], stored[9], *stored]
    assert max(map(os.path.getsize, paths)) <= options.get("max_shard_bytes", 10**6)


def test_a_list_of_keys_keeps_only_those():
    image = next(tfr.read("in.tfrecord"))["image"]
    for source, keys in (
        (tfr.Dataset("in.tfrecord", ["image"]), None),
        (tfr.Dataset("in.tfrecord", SCHEMA), ["image"]),
    ):
        paths = tfr.convert(source, "out.tfrecord", keys, limit=1, overwrite=True)
        assert list(tfr.read(paths)) == [{"image": image}]
    parts = [tfr.Dataset("in.tfrecord", keys).select([1]) for keys in (["id"], ["tokens"])]
    assert list(map(list, tfr.read(tfr.convert(parts, "mixed.tfrecord")))) == [["id"], ["tokens"]]


def test_a_table_has_the_datasets_columns():
    schema = SCHEMA | {"image": tfr.ImageFeature("RGB", (8, 8))}
    subset = tfr.Dataset("in.tfrecord", schema).filter(lambda batch: batch["id"] % 10 == 0)
    with np.load(*tfr.convert(subset, "out.npz")) as arrays:
        np.testing.assert_equal(dict(arrays), subset[:])


@pytest.mark.parametrize(
    "options", [{}, {"shards": 3}, {"max_shard_bytes": 999}, {"shuffle": True, "seed": 1}], ids=str
)
@pytest.mark.parametrize("workers", [1, 2])
def test_a_transforms_results_are_stored_in_order(workers, options):
    dataset = tfr.Dataset("in.tfrecord", SCHEMA, transform=shrink)
    paths = tfr.convert(dataset, "out.tfrecord", workers=workers, **options)
    order = tfr.load("in.tfrecord", ["id"], shuffle="seed" in options, seed=1)["id"]
    found = tfr.read(paths, SCHEMA | {"twice": SCHEMA["id"]})
    np.testing.assert_equal(list(found), [dict(dataset[number]) for number in order])


def note_process(record):
    Path(f"ran-{record['id']}").mkdir()  # Raises if it runs twice.
    return {"process": os.getpid(), "random": np.random.rand()}


@pytest.mark.parametrize("name", ["out.tfrecord", "out.npz"])
def test_a_transform_runs_once_and_on_the_workers(name):
    np.random.seed(0)
    paths = tfr.convert(tfr.Dataset("in.tfrecord", transform=note_process), name, workers=2)
    found = tfr.load(tfr.convert(paths, "back.tfrecord"))
    assert os.getpid() not in found["process"] and len(set(found["random"])) == 30


def test_several_epochs_of_a_transform_are_cut_into_shards():
    seen = []
    dataset = tfr.Dataset("in.tfrecord", ["id"], transform=lambda row: seen.append(row) or row)
    options = {"epochs": 2, "shuffle": True, "seed": 1}
    paths = tfr.convert(dataset, "out.tfrecord", shards=3, **options)
    expected = tfr.load("in.tfrecord", ["id"], **options)["id"].tolist()
    assert tfr.load(paths)["id"].tolist() == expected and len(seen) == 60


def test_an_executor_runs_the_transform_for_another_format():
    dataset = tfr.Dataset("in.tfrecord", SCHEMA, transform=shrink)
    sized = {"image": tfr.ImageFeature("RGB", (4, 4))}
    with ThreadPoolExecutor(2) as executor:
        (path,) = tfr.convert(dataset, "out.npz", sized, executor=executor)
    with np.load(path) as arrays:
        np.testing.assert_equal(dict(arrays), dataset[:])
    assert sorted(os.listdir()) == ["in.tfrecord", "out.npz"]


def test_the_calls_schema_says_how_results_are_stored():
    dataset = tfr.Dataset("in.tfrecord", SCHEMA, transform=shrink).select([5])
    paths = tfr.convert(dataset, "out.tfrecord", {"image": tfr.RawFeature([4, 4, 3], "uint8")})
    assert next(tfr.read(paths))["image"] == [dataset[0]["image"].tobytes()]
    assert list(next(tfr.read(tfr.convert(dataset, "one.tfrecord", ["twice"])))) == ["twice"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_result_that_does_not_fit_names_its_key(workers):
    dataset = tfr.Dataset("in.tfrecord", SCHEMA, transform=widen)
    with pytest.raises(tfr.SchemaError, match=r"in\.tfrecord, record 17: 'id'"):
        tfr.convert(dataset, "out.tfrecord", workers=workers)
    assert os.listdir() == ["in.tfrecord"]


def widen(record):
    return {"id": [1, 2] if record["id"] == 17 else 1}


def test_a_transform_of_payloads():
    dataset = tfr.Dataset("in.tfrecord", bytes, transform=lambda payload: payload[:3]).select([0])
    assert list(tfr.read_records(tfr.convert(dataset, "out.tfrecord"))) == [dataset[0]]


def test_a_transform_may_drop_a_partition_key():
    for day in "mon", "tue":
        Path(f"day={day}").mkdir()
        Path(f"day={day}/part").write_bytes(framed(example({"id": ints(1)})))
    dataset = tfr.Dataset("day=*/*", transform=lambda record: {"name": record["day"]})
    assert list(tfr.read(tfr.convert(dataset, "out.tfrecord"))) == [
        {"name": [b"mon"]},
        {"name": [b"tue"]},
    ]
    assert tfr.load(tfr.convert(tfr.Dataset("day=*/*"), "all.tfrecord"))["day"].tolist() == [
        b"mon",
        b"tue",
    ]


@pytest.mark.parametrize("offsets", [None, {"steps/action": [0, 1], "steps/frame": [-1, 0]}])
def test_steps_become_records(offsets):
    schema = {
        "task": tfr.FixedLenFeature([], str),
        "steps/action": tfr.RawFeature([-1, 2], "float64"),
        "steps/frame": tfr.ImageFeature(size=(2, 2), sequence=True),
    }
    with tfr.Writer("episodes.tfrecord", schema) as writer:
        for count in 2, 3:
            frames = np.arange(count * 12, dtype=np.uint8).reshape(count, 2, 2, 3)
            writer.write(
                {"task": "go", "steps/action": frames[:, 0, 0, :2] / 7, "steps/frame": frames}
            )
    steps = tfr.Dataset("episodes.tfrecord", schema).steps(offsets)
    np.testing.assert_equal(
        list(tfr.read(tfr.convert(steps, "out.tfrecord"), steps.schema)), list(steps)
    )


def test_read_arrow():
    pytest.importorskip("pyarrow")
    subset = tfr.Dataset("in.tfrecord", ["id", "tokens"]).select([5, 1])
    rows = [{"id": 5, "tokens": [7, 7]}, {"id": 1, "tokens": [7]}]
    assert tfr.read_arrow([subset, subset]).read_all().to_pylist() == rows * 2
    dataset = tfr.Dataset("in.tfrecord", SCHEMA, transform=shrink).select([3])
    image = dataset[0]["image"].tolist()
    assert tfr.read_arrow(dataset).read_all().to_pylist() == [{"id": 3, "image": image, "twice": 6}]
    assert tfr.read_arrow(subset, ["id"], origin=True).read_all().to_pylist()[0] == {
        "id": 5, "origin:path": "in.tfrecord", "origin:record": 5
    }  # fmt: skip


@pytest.mark.parametrize("name", ["out.tfrecord", "out.npz", "out.jsonl"])
def test_origins_are_written_on_request(name):
    paths = tfr.convert("in.tfrecord", name, ["id"], origin=True, shuffle=True, limit=5)
    found = tfr.load(tfr.convert(paths, "back.tfrecord"))
    assert found["id"].tolist() == found["origin:record"].tolist()
    assert set(found["origin:path"]) == {b"in.tfrecord"}


def test_a_dataset_never_replaces_its_own_files():
    for name in "in.tfrecord", *tfr.convert("in.tfrecord", "packed.tfrecord.gz"):
        with pytest.raises(ValueError, match="its own source"):
            tfr.convert(tfr.Dataset(name).select([0]), name, overwrite=True)
