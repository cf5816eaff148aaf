"""A `Dataset`, or a list of them, as the source of a reading call."""

import numpy as np
import pytest
from support.record_files import UNEVEN_SCHEMA, flat, ids, plain, write_uneven

import tfrecord_lite as tfr


@pytest.fixture
def dataset(tmp_path):
    return tfr.Dataset(write_uneven(tmp_path, 20), UNEVEN_SCHEMA)


def doubled(record):
    return {"id": record["id"] + record["id"], "name": record["name"]}


def test_every_reader_gives_the_records_of_a_subset(dataset):
    subset = dataset.select([7, 2, 2, 19])
    assert plain(list(tfr.read(subset))) == plain(list(subset))
    assert plain(tfr.load(subset)) == plain(subset[:])
    assert plain(list(tfr.read_batches(subset, batch_size=3))) == plain([subset[:3], subset[3:]])
    assert plain(list(tfr.Loader(subset, batch_size=3))) == plain([subset[:3], subset[3:]])
    assert [tfr.decode_example(each)["id"] for each in tfr.read_records(subset)] == [7, 2, 2, 19]
    assert tfr.count_records(subset) == 4
    assert tfr.infer_schema(dataset.select([2, 6]))["tokens"] == tfr.FixedLenFeature([2], "int64")
    assert plain(tfr.load(subset.select([]))) == plain(subset[:0])


def test_a_list_is_read_in_turn_with_each_ones_transform(dataset, tmp_path):
    first = tfr.Dataset(dataset, ["id", "name"]).select([3, 4])
    sources = [first, tfr.Dataset(dataset.select([5, 6]), transform=doubled)]
    assert ids(tfr.read(sources)) == tfr.load(sources)["id"].tolist() == [3, 4, 10, 12]
    assert flat(batch["id"] for batch in tfr.Loader(sources, batch_size=3)) == [3, 4, 10, 12]
    assert {type(record) for record in tfr.read(sources)} == {dict}
    assert ids(tfr.read(sources, transform=doubled)) == [6, 8, 20, 24]
    assert plain(tfr.load(sources, ["id"])) == {"id": [3, 4, 10, 12]}
    assert ids(tfr.Dataset([first, first])) == [3, 4, 3, 4]
    with pytest.raises(ValueError, match="same schema and transform"):
        tfr.Dataset(sources)


def test_each_of_unlike_datasets_gets_only_its_own_partition_keys(tmp_path):
    for day in "mon", "tue":
        (tmp_path / f"day={day}").mkdir()
        with tfr.Writer(tmp_path / f"day={day}" / "data.tfrecord") as writer:
            writer.write({"id": 1})
    files = str(tmp_path / "day=*" / "data.tfrecord")
    days = tfr.Dataset(files, ["day"])
    payloads = tfr.Dataset(files, bytes, transform=lambda payload: {"day": payload})
    stored = tfr.encode_example({"id": 1})
    assert tfr.load([days, payloads])["day"].tolist() == [b"mon", b"tue", stored, stored]


def test_the_options_of_order_apply(dataset, tmp_path):
    options = {"shuffle": True, "seed": 3, "epochs": 2, "limit": 9, "shard": (1, 2)}
    assert ids(tfr.read(dataset, **options)) == ids(
        tfr.read(tmp_path, ["id"], transform=only_id, **options)
    )


def only_id(record):
    return {"id": record["id"][0]}


def test_another_schema_decodes_the_same_records(dataset):
    wide = {"id": tfr.FixedLenFeature([1], "int64")}
    assert plain(tfr.load(dataset.select([4]), wide)) == {"id": [[4]]}
    assert plain(list(tfr.Loader(dataset.select([4]), wide, batch_size=1))) == [{"id": [[4]]}]
    with pytest.raises(ValueError, match="give schema to Dataset"):
        tfr.load(tfr.Dataset(dataset, transform=doubled), wide)
    with pytest.raises(tfr.SchemaError, match="Did you mean 'name'"):
        tfr.load(dataset, ["nane"])
    with pytest.raises(ValueError, match="give split to Dataset"):
        tfr.load(dataset, split="[:5]")


def test_steps_and_origins_come_through(tmp_path):
    schema = tfr.Schema({"id": UNEVEN_SCHEMA["id"]}, {"frames": UNEVEN_SCHEMA["frames"]})
    steps = tfr.Dataset(write_uneven(tmp_path, 3), schema, origin=True).steps()
    batch = tfr.load(steps)
    assert np.array_equal(batch["frames"], [[1, 0.5], [2, 0.5], [2, 0.5]])
    assert [batch[f"origin:{key}"].tolist() for key in ("record", "step")] == [[1, 2, 2], [0, 0, 1]]
    assert len(steps.filter(lambda batch: batch["origin:step"] == 0, keys=["origin:step"])) == 2


def test_the_schema_is_the_one_given_or_inferred(dataset, tmp_path):
    assert dataset.schema == dataset.select([1]).schema == UNEVEN_SCHEMA
    assert tfr.Dataset(tmp_path).schema == tfr.infer_schema(tmp_path)
    assert tfr.Dataset(tmp_path, bytes).schema is None
