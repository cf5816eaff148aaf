"""TFDS folders. `tests/interop` checks the encodings against folders that TFDS itself writes."""

import io
import json
import pickle
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from support.tfds_folders import LABEL, TEXT, group, image, sequence, tensor, write_folder
from support.wire import example, floats, ints, numbered, strings

import tfrecord_lite as tfr


@pytest.fixture
def folder(tmp_path):
    splits = {"train": [3, 2], "test": [1]}
    for split, lengths in splits.items():
        for index, length in enumerate(lengths):
            (tmp_path / f"my_set-{split}.tfrecord-{index:05}-of-{len(lengths):05}").write_bytes(
                numbered(length)
            )
    info = [
        {"name": name, "shardLengths": list(map(str, lengths))} for name, lengths in splits.items()
    ]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"splits": info}))
    (tmp_path / "label.labels.txt").write_text("cat\ndog\n")
    return tmp_path


def test_a_split_is_chosen_by_name(folder):
    assert [tfr.count_records(folder, split=split) for split in ("train", "test")] == [5, 1]
    with pytest.raises(tfr.TFRecordError, match="'test' and 'train'"):
        tfr.read(folder)
    with pytest.raises(tfr.TFRecordError, match="Did you mean 'train'"):
        tfr.read(folder, split="trian")


def test_stated_counts_show_a_cut_between_records(folder):
    (folder / "my_set-train.tfrecord-00000-of-00002").write_bytes(numbered(2))
    with pytest.raises(tfr.CorruptRecordError, match=r"dataset_info\.json lists 3"):
        tfr.count_records(folder, split="train")


def test_each_feature_reads_what_tfds_stores(tmp_path):
    description = group(
        label={"classLabel": {"numClasses": "3"}},
        text={"text": {}},
        matrix=tensor([2, 2], "int32"),
        packed=tensor([-1, 2], "uint16", "zlib"),
        free=tensor([-1, -1], "float64", "bytes"),
        objects=sequence(group(bbox={"boundingBox": {}})),
        nested=sequence(sequence(tensor([], "int64"))),
    )
    (tmp_path / "features.json").write_text(json.dumps(description))
    stored = {
        "label": ints(2),
        "text": strings("é".encode()),
        "matrix": ints(1, 2, 3, 4),
        "packed": strings(zlib.compress(np.arange(4, dtype="<u2").tobytes())),
        "free/shape": ints(1, 2),
        "free/value": strings(np.array([0.1, 0.2], "<f8").tobytes()),
        "objects/bbox": floats(0, 0, 1, 1),
        "nested/ragged_flat_values": ints(1, 2, 3),
        "nested/ragged_row_lengths_0": ints(2, 0, 1),
    }
    row = tfr.parse_single_example(example(stored), tfr.schema_from_tfds(tmp_path))
    assert row.pop("nested").to_list() == [[1, 2], [], [3]]
    assert {key: np.asarray(value).tolist() for key, value in row.items()} == {
        "label": 2,
        "text": "é",
        "matrix": [[1, 2], [3, 4]],
        "packed": [[0, 1], [2, 3]],
        "free/shape": [1, 2],
        "free/value": [[0.1, 0.2]],
        "objects/bbox": [[0, 0, 1, 1]],
    }


def test_the_older_form_of_features_json(tmp_path):
    def old(name, content):
        return {"type": f"tensorflow_datasets.core.features.module.{name}", "content": content}

    features = {
        "image": old("Image", {"shape": [None, None, 1], "dtype": "uint8"}),
        "ids": old("Sequence", {"feature": old("ClassLabel", {"num_classes": 2}), "length": None}),
    }
    (tmp_path / "features.json").write_text(json.dumps(old("FeaturesDict", features)))
    assert tfr.schema_from_tfds(tmp_path) == tfr.Schema(
        {"image": tfr.ImageFeature("L"), "ids": tfr.RaggedFeature("int64")}
    )
    assert tfr.schema_from_tfds(tmp_path, decode_images=False)["image"] == tfr.FixedLenFeature(
        [], "string"
    )


@pytest.mark.parametrize("text", ["{", "[]", json.dumps(group(x={"pythonClassName": "my.Custom"}))])
def test_a_description_that_cannot_be_used_is_named(tmp_path, text):
    (tmp_path / "features.json").write_text(text)
    with pytest.raises(tfr.TFRecordError, match=r"features\.json"):
        tfr.schema_from_tfds(tmp_path)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_float32_images_are_decoded_only_on_request(tmp_path):
    depth = np.linspace(-0.2, 3, 12, dtype=np.float32).reshape(3, 4, 1)
    stored = png(depth.view(np.uint8))
    write_folder(tmp_path, group(d=image([3, 4, 1], "float32")), train=[{"d": strings(stored)}])
    assert tfr.load(tmp_path, tfr.schema_from_tfds(tmp_path))["d"].tolist() == [stored]
    decoded = tfr.load(tmp_path, tfr.schema_from_tfds(tmp_path, decode_images="all"))["d"]
    assert decoded.dtype == np.float32 and np.array_equal(decoded, [depth])
    with pytest.raises(ValueError, match="True, False or 'all'"):
        tfr.schema_from_tfds(tmp_path, decode_images="every")


VIEWS = np.arange(4 * 18, dtype=np.uint8).reshape(4, 2, 3, 3)
NESTED_VIEWS = [[VIEWS[:2].tolist(), [], VIEWS[2:3].tolist()], [], [VIEWS[3:].tolist()]]


def nested_views(folder, shape=(2, 3, 3), last=None):
    pictures = [*map(png, VIEWS[:3]), last or png(VIEWS[3])]
    rows = [
        {"v/ragged_flat_values": strings(*values), "v/ragged_row_lengths_0": ints(*lengths)}
        for values, lengths in [(pictures[:3], [2, 0, 1]), ([], []), (pictures[3:], [1])]
    ]
    write_folder(folder, group(v=sequence(sequence(image(shape)))), train=rows)
    return tfr.schema_from_tfds(folder, decode_images="all")


def to_lists(value):
    return value.item() if np.isscalar(value) else [to_lists(item) for item in value]


@pytest.mark.parametrize("shape", [(2, 3, 3), (-1, -1, 3)], ids=str)
def test_images_in_nested_sequences(tmp_path, shape):
    schema = nested_views(tmp_path / "set", shape)
    assert tfr.Schema.from_json(schema.to_json()) == pickle.loads(pickle.dumps(schema)) == schema
    assert eval(repr(schema), vars(tfr) | {}) == schema
    batch = tfr.load(tmp_path / "set", schema)
    assert to_lists(batch["v"]) == NESTED_VIEWS
    assert [to_lists(row["v"]) for row in tfr.read(tmp_path / "set", schema)] == NESTED_VIEWS
    assert to_lists(tfr.Dataset(tmp_path / "set", schema)[[2, 1, 0]]["v"]) == NESTED_VIEWS[::-1]
    with tfr.Writer(tmp_path / "again", schema) as writer:
        writer.write_batch(batch)
    assert to_lists(tfr.load(tmp_path / "again", schema)["v"]) == NESTED_VIEWS


@pytest.mark.parametrize("suffix", ["npz", "jsonl", "parquet"])
def test_images_in_nested_sequences_convert_there_and_back(tmp_path, suffix):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    schema = nested_views(tmp_path / "set")
    tfr.convert(tmp_path / "set", tmp_path / f"out.{suffix}", schema=schema)
    tfr.convert(tmp_path / f"out.{suffix}", tmp_path / "back.tfrecord")
    assert to_lists(tfr.load(tmp_path / "back.tfrecord", schema)["v"]) == NESTED_VIEWS


def test_a_broken_image_in_nested_sequences_is_placed(tmp_path):
    schema = nested_views(tmp_path, last=png(VIEWS[3])[:50])
    with pytest.raises(tfr.CorruptRecordError) as caught:
        tfr.load(tmp_path, schema)
    assert (caught.value.record, caught.value.key) == (2, "v/ragged_flat_values")


@pytest.mark.parametrize(
    "arguments",
    [
        ("string", None, [], tfr.ImageFeature()),
        ("int64", None, [tfr.RaggedFeature.RowLengths("n")], tfr.ImageFeature()),
        ("string", None, [tfr.RaggedFeature.RowLengths("n")], tfr.ImageFeature(sequence=True)),
        ("string", None, [tfr.RaggedFeature.RowLengths("n")], tfr.RawFeature("shape", "int8")),
        ("string", None, [tfr.RaggedFeature.RowLengths("n")], "image"),
    ],
    ids=str,
)
def test_an_element_that_cannot_work_is_refused(arguments):
    with pytest.raises(tfr.SchemaError, match="an element"):
        tfr.RaggedFeature(*arguments[:3], element=arguments[3])


@pytest.mark.parametrize(
    ("feature", "stored", "expected", "reason"),
    [
        (sequence(tensor([0], "float32")), floats(), [], "a dimension of 0"),
        (image([-1, 8, 8, 3]), strings(b"GIF"), b"GIF", "4 dimensions"),
        ({"pythonClassName": "my.Custom"}, ints(4, 5), [4, 5], "'my.Custom', a custom feature"),
        (tensor([2], "int32", "brotli"), strings(b"?"), [b"?"], "the encoding 'brotli'"),
        (tensor([], "variant"), strings(b"?"), [b"?"], "no counterpart"),
        ({"sequence": {}}, floats(0.5), [0.5], "malformed"),
    ],
)
def test_an_odd_feature_is_left_as_stored_and_named(tmp_path, feature, stored, expected, reason):
    write_folder(tmp_path, group(odd=feature, y=LABEL), train=[{"odd": stored, "y": ints(1)}])
    with pytest.warns(UserWarning, match=f"'odd' .*{reason}.* as it is stored"):
        schema = tfr.schema_from_tfds(tmp_path)
    (record,) = tfr.read(tmp_path, schema)
    assert (np.asarray(record["odd"]).tolist(), record["y"]) == (expected, 1)


def test_a_custom_feature_with_no_records_to_look_at_is_left_out(tmp_path):
    write_folder(tmp_path, group(odd={"pythonClassName": "my.Custom"}, y=LABEL))
    with pytest.warns(UserWarning, match="'odd' .* is left out"):
        assert list(tfr.schema_from_tfds(tmp_path)) == ["y"]


def test_sixteen_bit_colour_stays_encoded_without_opencv(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    write_folder(tmp_path, group(normal=image([4, 4, 3], "uint16"), y=LABEL))
    with pytest.warns(UserWarning, match="'normal' is 16-bit colour.*opencv"):
        assert tfr.schema_from_tfds(tmp_path)["normal"] == tfr.FixedLenFeature([], "string")


def test_text_that_is_not_utf8_has_a_way_through(tmp_path):
    write_folder(tmp_path, group(text=TEXT), train=[{"text": strings(b"caf\xe9")}])
    with pytest.raises(tfr.SchemaError, match="decode_text=False"):
        tfr.load(tmp_path, tfr.schema_from_tfds(tmp_path))
    schema = tfr.schema_from_tfds(tmp_path, decode_text=False)
    assert tfr.load(tmp_path, schema)["text"].tolist() == [b"caf\xe9"]


@pytest.mark.parametrize("form", ["current", "wrapped", "oldest"])
def test_features_may_be_named_like_the_words_of_the_description(tmp_path, form):
    names = ["content", "features", "sequence", "type"]
    description = group(**dict.fromkeys(names, LABEL))
    if form != "current":
        inner = {key: {"type": "module.ClassLabel", "content": {}} for key in names}
        content = {"features": inner} if form == "wrapped" else inner
        description = {"type": "module.FeaturesDict", "content": content}
    schema = tfr.schema_from_tfds(write_folder(tmp_path, description))
    assert dict(schema) == dict.fromkeys(names, tfr.FixedLenFeature([], "int64"))
    assert tfr.Schema.from_json(schema.to_json()) == schema


def test_public_episodes(corpus):
    folder = corpus / "tfds-rlds-bridge"
    stored, episode = (
        next(tfr.read(folder, schema)) for schema in (None, tfr.schema_from_tfds(folder))
    )
    assert episode.keys() == stored.keys()
    assert np.array_equal(episode["steps/action"], stored["steps/action"].reshape(-1, 7))
    last = Image.open(io.BytesIO(stored["steps/observation/image_0"][-1]))
    assert np.array_equal(episode["steps/observation/image_0"][-1], last)
    assert episode["steps/is_last"].dtype == bool


def test_a_folder_from_before_features_json(corpus):
    with pytest.raises(FileNotFoundError, match="infer_schema"):
        tfr.schema_from_tfds(corpus / "tfds-flowers-old")


def test_an_optional_tensor_that_stores_its_shape_keeps_its_default(tmp_path):
    optional = tensor([-1, -1], "uint8", "zlib")
    optional["tensor"]["optional"] = True
    schema = tfr.schema_from_tfds(write_folder(tmp_path, group(x=optional)))
    assert schema["x/value"] == tfr.FixedLenFeature([], "string", b"")
