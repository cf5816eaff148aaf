"""`write_tfds_metadata`, read back by ourselves. TFDS is the judge in tests/interop."""

import json
from pathlib import Path

import numpy as np
import pytest

import tfrecord_lite as tfr
from tfrecord_lite.cli import main

Fixed, Ragged, Raw, Image = tfr.FixedLenFeature, tfr.RaggedFeature, tfr.RawFeature, tfr.ImageFeature
IDS = {"id": Fixed([], "int64")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows, schema=None, **options):
    with tfr.Writer(name, schema, **options) as writer:
        for row in rows:
            writer.write(row)


def write_ids(name, count, **options):
    write(name, [{"id": number} for number in range(count)], **options)


def contents(folder="d"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def refusal(error_type, *arguments, **options):
    before = contents()
    with pytest.raises(error_type) as caught:
        tfr.write_tfds_metadata("d", *arguments, **options)
    assert contents() == before
    return caught.value


def pixels(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("key", "feature", "advice"),
    [
        ("x", tfr.TensorFeature("float32"), "RawFeature"),
        ("x", tfr.SparseFeature("i", "v", "int64", 3), "RaggedFeature"),
        ("x", Raw([2], ">u2"), "little-endian"),
        ("x", Raw([2], "uint32"), "uint32"),
        ("x", Raw(["h", "w"], "uint8"), "'x/value'"),
        ("x", Image("HSV"), "RGB"),
        ("x", Image("RGB", dtype="float32"), "uint8"),
        ("x", Fixed([2, 2], str), "'string'"),
        ("x", Ragged("int64", "v", [Ragged.RowSplits("s")]), "x/ragged_row_lengths_0"),
        ("steps/x", Fixed([], "int64"), "each step"),
        ("id/x", Fixed([], "int64"), "Rename"),
    ],
    ids=str,
)
def test_features_that_tfds_does_not_have(key, feature, advice):
    write_ids("d/train.tfrecord", 1)
    error = refusal(tfr.SchemaError, IDS | {key: feature})
    assert error.key == key and advice in str(error)


def test_feature_lists_are_refused():
    write_ids("d/train.tfrecord", 1)
    assert refusal(tfr.SchemaError, tfr.Schema(IDS, {"x": Ragged("int64")})).key == "x"


@pytest.mark.parametrize(
    ("feature", "good", "bad", "advice"),
    [
        (Fixed([], "int8"), 1, 300, "int8"),
        (Fixed([], "int64", 5), 1, None, "ignores defaults"),
        (Fixed([], "int64"), 1, None, "leave it out of the schema"),
        (Image(size=(4, 4)), pixels(4, 4, 3), pixels(4, 5, 3), "does not resize"),
        (Image(), pixels(4, 4, 3), pixels(4, 4, 1), "a mode"),
        (Image(), pixels(4, 4, 3), b"GIF89a", "PNG or a JPEG"),
        (Image(sequence=True), [pixels(4, 4, 3)], [pixels(4, 4, 3), pixels(2, 4, 3)], "steps/"),
        (Raw([-1], "int8", sequence=True), [[1], [2]], [[1], [2, 3]], "steps/"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_last_record_that_does_not_fit(feature, good, bad, advice):
    stored_as = {} if isinstance(feature, Fixed) else {"x": feature}
    write("d/train.tfrecord", [{"x": good}] * 5 + [{"x": bad}], stored_as, shards=2)
    error = refusal(tfr.SchemaError, {"x": feature})
    assert (error.key, error.record, error.path[-14:]) == ("x", 2, "00001-of-00002")
    assert advice in str(error)


def test_keys_that_disagree_on_the_number_of_steps():
    write("d/train.tfrecord", [{"steps/action": np.ones((3, 7)), "steps/done": [0, 0, 1]}])
    schema = {"steps/done": Ragged("bool"), "steps/action": Ragged("float32")}
    assert "21 steps, and 'steps/done' has 3" in str(refusal(tfr.SchemaError, schema))


@pytest.mark.parametrize(
    "names", [["a", "b"], ["a", "b", "a"], ["a", "b", "c\nd"], ["a", "b", " c"], "abc"], ids=str
)
def test_class_names_that_tfds_would_get_wrong(names):
    write_ids("d/train.tfrecord", 3)
    assert refusal(tfr.SchemaError, IDS, class_names={"id": names}).key == "id"


@pytest.mark.parametrize("keys", [["a\\..\\b"], ["a-b", "a/b"], ["id", "Id"]], ids=str)
def test_keys_that_cannot_name_a_file_of_classes(keys):
    write("d/train.tfrecord", [dict.fromkeys(keys, 0)])
    schema, names = dict.fromkeys(keys, IDS["id"]), {key: ["one"] for key in keys}
    assert refusal(tfr.SchemaError, schema, class_names=names).key == keys[-1]


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["train.tfrecord.gz"], "gzip"),
        (["train.tfrecord-00000-of-00002"], "00001-of-00002"),
        (["train-00000.tfrecord", "train-00002.tfrecord"], "train-00001.tfrecord"),
        (["train-00000.tfrecord", "train.tfrecord"], "one whole set"),
        (["train.tfrecord", "train (copy).tfrecord"], "does not tell the split"),
    ],
    ids=str,
)
def test_shards_that_do_not_make_a_split(names, problem):
    Path("d").mkdir()
    for name in names:
        write_ids(name, 1)
        Path(name).rename(Path("d", name))
    assert problem in str(refusal(tfr.TFRecordError, IDS))


def test_other_features_are_replaced_only_when_told():
    write_ids("d/train.tfrecord", 2)
    tfr.write_tfds_metadata("d", IDS, class_names={"id": ["no", "yes"]})
    floats = {"id": Fixed([], "int8")}
    assert "overwrite=True" in str(refusal(FileExistsError, floats))
    refusal(FileExistsError, IDS, class_names={"id": ["yes", "no"]})
    tfr.write_tfds_metadata("d", floats, overwrite=True)
    assert dict(tfr.schema_from_tfds("d")) == floats and tfr.class_names("d") == {}


def test_rewritten_and_new_splits_keep_the_credits():
    write_ids("d/train.tfrecord", 9, shards=2)
    tfr.write_tfds_metadata("d", IDS)
    info = Path("d/dataset_info.json")
    info.write_text(json.dumps(json.loads(info.read_text()) | {"citation": "@misc{ours}"}))
    write_ids("d/train.tfrecord", 4, shards=2)
    write_ids("d/test.tfrecord", 3, shards=3)
    assert [Path(path) for path in tfr.write_tfds_metadata("d", IDS)] == [info]
    assert json.loads(info.read_text())["citation"] == "@misc{ours}"
    assert [tfr.count_records("d", split=split) for split in ("train", "test[1:]")] == [4, 2]


def test_at_a_url(tmp_path):
    pytest.importorskip("fsspec")
    url = f"memory://{tmp_path.name}/run[1]"
    write_ids(f"{url}/train.tfrecord", 3, shards=2)
    tfr.write_tfds_metadata(url, IDS, class_names={"id": ["a", "b", "c"]})
    assert tfr.class_names(url) == {"id": ["a", "b", "c"]}
    assert tfr.load(url, tfr.schema_from_tfds(url), split="train[1:]")["id"].tolist() == [2, 1]


def test_the_command_takes_features_and_names_from_another_folder(capsys):
    write_ids("whole/train.tfrecord", 3)
    tfr.write_tfds_metadata("whole", IDS, class_names={"id": ["a", "b", "c"]})
    write_ids("part/test.tfrecord", 2)
    assert main(["write-tfds-metadata", "part", "--schema", "whole/features.json"]) == 0
    assert "dataset_info.json" in capsys.readouterr().out
    assert tfr.class_names("part") == tfr.class_names("whole")
    assert tfr.schema_from_tfds("part") == tfr.schema_from_tfds("whole")


def test_class_names_need_a_key_and_an_order():
    write_ids("d/train.tfrecord", 2)
    assert '{"label": [' in str(refusal(TypeError, IDS, class_names=["cat", "dog"]))
    assert refusal(tfr.SchemaError, IDS, class_names={"id": {"cat", "dog"}}).key == "id"


def test_a_split_needs_a_record_but_a_shard_does_not():
    write_ids("d/train.tfrecord", 1, shards=2)
    tfr.write_tfds_metadata("d", IDS)
    write_ids("d/test.tfrecord", 0)
    assert refusal(tfr.TFRecordError, IDS).path.endswith("test.tfrecord")


def test_a_listed_split_without_files_and_the_folder_above_a_version():
    write_ids("d/1.0.0/train.tfrecord", 1)
    write_ids("d/1.0.0/test.tfrecord", 1)
    tfr.write_tfds_metadata("d/1.0.0", IDS)
    Path("d/1.0.0/test.tfrecord").unlink()
    with pytest.raises(tfr.TFRecordError, match="no file here has the split 'test'"):
        tfr.count_records("d/1.0.0", split="test")
    with pytest.raises(FileNotFoundError, match="name a folder like"):
        tfr.schema_from_tfds("d")


def test_pixels_in_place_of_an_encoded_image_need_its_feature():
    write("photos.tfrecord", [{"x": pixels(8, 8, 3)}], {"x": Image()})
    small = tfr.Dataset(
        "photos.tfrecord", transform=lambda row: {"x": tfr.decode_image(row["x"], size=(4, 4))}
    )
    with pytest.raises(tfr.SchemaError, match="need an ImageFeature"):
        tfr.convert(small, "d/train.tfrecord")
    tfr.convert(small, "d/train.tfrecord", {"x": Image()})
    assert tfr.load("d", {"x": Image()})["x"][0].shape == (4, 4, 3)
