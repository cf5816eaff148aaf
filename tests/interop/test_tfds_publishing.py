"""TensorFlow Datasets opens the folders that we publish. Skipped where it is absent."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from interop.test_tfds_interop import IN_FILE_ORDER, build, features, numbers, plain, tf, tfds
from PIL import Image

import tfrecord_lite as tfr

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
Fixed, Ragged, Raw = tfr.FixedLenFeature, tfr.RaggedFeature, tfr.RawFeature
PAIRS = Ragged("float32", partitions=[Ragged.UniformRowLength(2)])
INT = Fixed([], "int64")


def nested(key, dtype, **options):
    rows = [Ragged.RowLengths(f"{key}/ragged_row_lengths_0")]
    return Ragged(dtype, f"{key}/ragged_flat_values", rows, **options)


def pixels(*shape):
    return numbers(*shape, dtype=np.uint8)


def publish(folder, schema, rows, **options):
    with tfr.Writer(folder / "train.tfrecord", schema, shards=1) as writer:
        for row in rows:
            writer.write(row)
    tfr.write_tfds_metadata(folder, schema, **options)
    return tfds.builder_from_directory(folder)


def flat(example, prefix=""):
    """An example of TFDS as plain values under `a/b` keys, with a list of steps under each."""
    values = {}
    for name, value in example.items():
        if isinstance(value, dict):
            values |= flat(value, f"{prefix}{name}/")
        elif isinstance(value, tf.data.Dataset):
            steps = [flat(step, f"{prefix}{name}/") for step in value]
            values |= {key: [step[key] for step in steps] for key in steps[0]}
        else:
            is_ragged = isinstance(value, tf.RaggedTensor)
            values[prefix + name] = value.to_list() if is_ragged else plain(value.numpy())
    return values


def they_read(builder, split="train"):
    return [flat(each) for each in builder.as_dataset(split=split, read_config=IN_FILE_ORDER)]


def encoded(value):
    """TFDS gives text as bytes."""
    if isinstance(value, list):
        return [encoded(item) for item in value]
    return value.encode() if isinstance(value, str) else value


CASES = {
    "int": (Fixed([], "int32"), [3, -4]),
    "bool": (Fixed([], "bool"), [True, False]),
    "matrix": (Fixed([2, 2], "float32"), [np.eye(2), np.full((2, 2), 0.25)]),
    "text": (Fixed([], str), ["naïve", ""]),
    "two texts": (Fixed([2], str), [["a", "é"], ["", "d"]]),
    "bytes": (Fixed([], "string"), [b"\xff\0", b""]),
    "list": (Ragged("int64"), [[1, 2**40], [], [3]]),
    "words": (Ragged(str), [["a", "é"], []]),
    "pairs": (PAIRS, [[[0.5, 1], [2, 3]], np.zeros((0, 2))]),
    "sparse list": (tfr.VarLenFeature("int64"), [[1, 2], []]),
    "padded": (tfr.FixedLenSequenceFeature([2], "int64", True), [[[1, 2]], [[3, 4], [5, 6]]]),
    "lists of lists": (nested("a/x", "int64"), [[[1, 2], [], [3]], [[4]]]),
    "any size": (tfr.ImageFeature("RGB"), [pixels(4, 5, 3), pixels(2, 7, 3)]),
    "one size": (tfr.ImageFeature(size=(4, 5)), [pixels(4, 5, 3)]),
    "grey with no mode": (tfr.ImageFeature(), [pixels(4, 5, 1), pixels(3, 3, 1)]),
    "alpha": (tfr.ImageFeature("RGBA"), [pixels(4, 5, 4)]),
    "depth": (tfr.ImageFeature("L", dtype="uint16"), [numbers(4, 5, 1, dtype=np.uint16) * 300]),
    "floats": (tfr.ImageFeature("F", dtype="float32"), [numbers(4, 5, 1, dtype=np.float32)]),
    "frames": (tfr.ImageFeature("RGB", sequence=True), [pixels(2, 4, 5, 3), pixels(1, 2, 2, 3)]),
    "doubles": (Raw([2], "float64"), [[0.1, 1e-60], [12345678.91, -1]]),
    "one double": (Raw([], "float64"), [0.1]),
    "open rows": (Raw([-1, 2], "int16", compression="zlib"), [numbers(3, 2), numbers(1, 2)]),
    "raw list": (Raw([2], "float64", sequence=True), [[[0.1, 0.2], [0.3, 0.4]], [[0.5, 0.6]]]),
    **{
        f"raw {dtype}": (Raw([3], dtype), [np.array([1, 0, 1], dtype)])
        for dtype in ["bool", "int8", "uint8", "uint16", "int32", "uint64", "float16", "complex64"]
    },
}


@pytest.mark.parametrize(("feature", "values"), CASES.values(), ids=CASES)
def test_both_readers_give_what_was_written(tmp_path, feature, values):
    builder = publish(tmp_path, {"a/x": feature}, [{"a/x": value} for value in values])
    assert [each["a/x"] for each in they_read(builder)] == encoded(plain(values))
    ours = tfr.read(tmp_path, tfr.schema_from_tfds(tmp_path, decode_images="all"))
    assert [plain(record["a/x"]) for record in ours] == plain(values)


def test_an_array_that_stores_its_shape(tmp_path):
    schema = {"x/value": Raw("x/shape", "float64"), "x/shape": Fixed([2], "int64")}
    values = [np.full((2, 3), 0.1), np.full((1, 4), 0.2)]
    builder = publish(tmp_path, schema, [{"x/value": x, "x/shape": x.shape} for x in values])
    assert [each["x"] for each in they_read(builder)] == plain(values)


def test_episodes_are_nested_datasets(tmp_path):
    schema = {
        "steps/action": PAIRS,
        "steps/is_last": Ragged("bool"),
        "steps/observation/image": tfr.ImageFeature("RGB", sequence=True),
        "steps/observation/joints": Raw([-1], "float64", sequence=True),
        "steps/words": nested("steps/words", str),
        "metadata/id": INT,
    }
    episodes = [
        {
            "steps/action": numbers(length, 2, dtype=np.float32),
            "steps/is_last": np.arange(length) == length - 1,
            "steps/observation/image": [pixels(2 + step, 4, 3) for step in range(length)],
            "steps/observation/joints": [np.full(1 + step, 0.1) for step in range(length)],
            "steps/words": [["pick"] * step for step in range(length)],
            "metadata/id": length,
        }
        for length in (3, 1)
    ]
    builder = publish(tmp_path, schema, episodes)
    assert isinstance(builder.info.features["steps"], features.Dataset)
    expected = [{key: encoded(plain(value)) for key, value in each.items()} for each in episodes]
    assert they_read(builder) == expected


def test_episodes_of_one_length(tmp_path):
    schema = {"steps/action": Fixed([3, 2], "int64"), "steps/reward": Fixed([3], "int64")}
    episode = {"steps/action": [[1, 2], [3, 4], [5, 6]], "steps/reward": [0, 0, 1]}
    assert they_read(publish(tmp_path, schema, [episode])) == [episode]


def test_jpegs(tmp_path):
    Image.new("RGB", (16, 8), (200, 100, 50)).save(file := io.BytesIO(), "JPEG")
    builder = publish(tmp_path, {"x": tfr.ImageFeature()}, [{"x": file.getvalue()}])
    assert builder.info.features["x"].encoding_format == "jpeg"
    np.testing.assert_allclose(they_read(builder)[0]["x"], np.asarray(Image.open(file)), atol=2)


def test_class_names(tmp_path):
    schema = {
        "label": Fixed([], "int32"),
        "objects/kind": Ragged("int64"),
        "steps/skill": Ragged("int64"),
        "mask": tfr.ImageFeature("L"),
    }
    names = {"label": ["sea lion", "chèvre"], "objects/kind": ["", "cup", "pen"]}
    names |= {"steps/skill": ["push", "pull"], "mask": ["sky", "road"]}
    row = {"label": 1, "objects/kind": [2, 1], "steps/skill": [0], "mask": [[[1]]]}
    builder = publish(tmp_path, schema, [row | {"mask": np.uint8(row["mask"])}], class_names=names)
    theirs = builder.info.features
    assert theirs["label"].names == names["label"]
    assert theirs["objects"]["kind"].names == ["0", "cup", "pen"]
    assert theirs["steps"]["skill"].names == names["steps/skill"]
    assert theirs["mask"].names == names["mask"]
    assert they_read(builder) == [row]


@pytest.mark.parametrize(
    "name",
    [
        "{split}.tfrecord-{index:05}-of-{count:05}",
        "{split}-{index:05}-of-{count:05}.tfrecord",
        "{split}-{index:05}.tfrecord",
        "mine-{split}.tfrecord-{index:05}-of-{count:05}",
    ],
)
def test_splits_counts_and_slices(tmp_path, name):
    shards = {"train": [range(50), range(50, 50), range(50, 120)], "val_2": [range(200, 207)]}
    for split, ranges in shards.items():
        for index, ids in enumerate(ranges):
            path = tmp_path / name.format(split=split, index=index, count=len(ranges))
            with tfr.Writer(path) as writer:
                writer.write_batch({"id": np.array(ids, np.int64)})
    tfr.write_tfds_metadata(tmp_path, {"id": INT})
    builder = tfds.builder_from_directory(tmp_path)
    counts = {split: info.num_examples for split, info in builder.info.splits.items()}
    assert counts == {"train": 120, "val_2": 7}
    expected = {"train[40:60]": range(40, 60), "train[90%:]": range(108, 120)}
    for split, ids in (expected | {"val_2": range(200, 207)}).items():
        assert [each["id"] for each in they_read(builder, split)] == list(ids)
        assert tfr.load(tmp_path, split=split)["id"].tolist() == list(ids)


def test_one_file_in_a_data_dir_loads_by_name(tmp_path):
    with tfr.Writer(tmp_path / "my-arm" / "2.1.0" / "train.tfrecord") as writer:
        writer.write({"id": 7})
    tfr.write_tfds_metadata(tmp_path / "my-arm" / "2.1.0", {"id": INT})
    builder = tfds.builder_from_directory(tmp_path / "my-arm" / "2.1.0")
    assert (builder.info.full_name, they_read(builder)) == ("my_arm/2.1.0", [{"id": 7}])


def test_a_description_that_tfds_wrote_is_kept(tmp_path):
    group = features.FeaturesDict({"id": features.Scalar(np.int64, doc="The serial number.")})
    build(tmp_path, group, {"train": [[{"id": 1}]]})
    with tfr.Writer(tmp_path / "mine-test.tfrecord", shards=1) as writer:
        writer.write({"id": 2})
    tfr.write_tfds_metadata(tmp_path, tfr.schema_from_tfds(tmp_path))
    builder = tfds.builder_from_directory(tmp_path)
    assert builder.info.features["id"].doc.desc == "The serial number."
    assert they_read(builder, "train+test") == [{"id": 1}, {"id": 2}]


def test_two_episodes_of_a_public_dataset(corpus, tmp_path):
    source = corpus / "tfds-rlds-bridge"
    schema = tfr.schema_from_tfds(source)
    chosen = tfr.Dataset(source, schema, split="train").select([7, 2])
    tfr.convert(chosen, tmp_path / "train.tfrecord", shards=1)
    tfr.write_tfds_metadata(tmp_path, schema)
    payloads = list(tfr.read_records(source, split="train"))
    assert list(tfr.read_records(tmp_path)) == [payloads[7], payloads[2]]
    assert tfr.schema_from_tfds(tmp_path) == schema
    original = they_read(tfds.builder_from_directory(source), "train[7:8]+train[2:3]")
    assert they_read(tfds.builder_from_directory(tmp_path)) == original


def test_the_example_publishes_episodes(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "publish_episodes.py"
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    builder = tfds.builder_from_directory(tmp_path / "reach" / "1.0.0")
    assert builder.info.splits["train"].num_examples == 90
    (episode,) = they_read(builder, "val[:1]")
    recording = tmp_path / "recordings" / episode["episode_metadata/name"].decode()
    assert episode["steps/action"] == plain(np.load(recording / "actions.npy").astype(np.float32))
    frame = np.asarray(Image.open(recording / "0000.png"))
    np.testing.assert_allclose(episode["steps/observation/image"][0], frame, atol=16)
