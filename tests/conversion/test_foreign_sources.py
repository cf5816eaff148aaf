"""Files that other tools wrote, as people really have them."""

import codecs
import io
import os
import pickle
import unicodedata

import numpy as np
import pytest
from PIL import Image
from support.stored_form import parsed, records_in
from support.wire import NO_KIND, example, floats, framed, ints, steps, strings

import tfrecord_lite as tfr


def imported(path, *schema, **options):
    return records_in(
        *tfr.convert(path, path.parent / "out.tfrecord", *schema, overwrite=True, **options)
    )


LINES = [
    '{"a": 1, "t": "é", "n": null}',
    "",
    '  {"a": 1.5, "t": null, "l": [1, 2]}  ',
    '{"l": [], "ok": true}',
]
EXPECTED = [
    example({"a": floats(1), "t": strings("é".encode())}),
    example({"a": floats(1.5), "l": ints(1, 2)}),
    example({"l": ints(), "ok": ints(1)}),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_json_lines_however_they_were_saved(tmp_path, encoding, newline):
    (path := tmp_path / "in.jsonl").write_bytes(newline.join(LINES).encode(encoding))
    assert imported(path) == parsed(EXPECTED)


def test_json_structure_becomes_keys_and_feature_lists(tmp_path):
    (path := tmp_path / "in.ndjson").write_text(
        '{"m": {"x": 1}, "o": [{"k": "a"}, {"k": "b"}], '
        '"b": {"base64": "/w=="}, "s": [[1], []], "e": []}'
    )
    context = {"m/x": ints(1), "o/k": strings(b"a", b"b"), "b": strings(b"\xff"), "e": NO_KIND}
    assert imported(path) == parsed([example(context, {"s": steps(ints(1), ints())})])


def test_a_schema_says_how_json_values_are_stored(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"m": [[0.1, 2], [3, 4]], "f": 1, "v": [[1], [2]]}')
    schema = {
        "m": tfr.RawFeature([2, 2], "float64"),
        "f": tfr.FixedLenFeature([], "float32"),
        "v": tfr.FixedLenFeature([2, 1], "int64"),
    }
    matrix = np.array([[0.1, 2], [3, 4]], "<f8").tobytes()
    assert imported(path, schema) == parsed(
        [example({"m": strings(matrix), "f": floats(1), "v": ints(1, 2)})]
    )


@pytest.mark.parametrize(
    ("line", "message", "key"),
    [
        (b'{"a": "x"}', "line 3, 'a' has held both text and numbers", "a"),
        (b'{"a": 9223372036854775808}', "line 3, 'a' holds an integer that does not fit", "a"),
        (b'{"a": [1, null]}', "line 3, 'a' has null inside a list", "a"),
        (b'{"a": [[1]]}', "line 3, 'a' is nested more or less", "a"),
        (b'{"b": {"base64": "?"}}', "line 3, 'b' is not valid base64", "b"),
        (b'{"a": 1e300}', "too large for float32", "a"),
        (b'{"a": 1, "a": 2}', "line 3 has the key 'a' twice", None),
        (b'{"a": 1', "line 3 is not JSON", None),
        (b"[1, 2]", "line 3 is not a JSON object", None),
        (b'{"b": "caf\xe9"}', "line 3 is not UTF-8", None),
        (b"[" * 100_000, "line 3 is nested past the limit", None),
    ],
    ids=range(11),
)
def test_a_bad_json_line_is_named(tmp_path, line, message, key):
    (path := tmp_path / "in.jsonl").write_bytes(codecs.BOM_UTF8 + b'{"a": 1}\n\n' + line)
    with pytest.raises(tfr.TFRecordError, match=message) as caught:
        imported(path)
    assert (caught.value.path, caught.value.record, caught.value.key) == (str(path), 1, key)
    assert os.listdir(tmp_path) == ["in.jsonl"]


@pytest.mark.parametrize("lines", [1, 150_000])
def test_a_json_integer_among_floats_is_never_rounded(tmp_path, lines):
    (path := tmp_path / "in.jsonl").write_text(
        '{"a": 2.0}\n' * lines + '{"a": 1234567890123456789}'
    )
    with pytest.raises(tfr.SchemaError, match=r"'a' mixes.*1234567890123456789.*'int64'"):
        imported(path)
    with pytest.raises(tfr.SchemaError, match="'a' mixes"):
        tfr.convert(path, tmp_path / "out.npz")
    paths = tfr.convert(path, tmp_path / "kept.tfrecord", {"a": tfr.RaggedFeature("int64")})
    assert tfr.load(paths)["a"][-2:].tolist() == [2, 1234567890123456789]


def test_edited_json_lines_no_longer_follow_their_metadata(tmp_path):
    (source := tmp_path / "in.tfrecord").write_bytes(
        framed(example({"a": NO_KIND}), example({"a": ints(1)}))
    )
    tfr.convert(source, path := tmp_path / "rows.jsonl")
    path.write_text('{"a": "text now"}\n')
    assert imported(path) == parsed([example({"a": strings(b"text now")})])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_from_numpy(tmp_path, save):
    matrix = np.asfortranarray(np.arange(4, dtype=">i2").reshape(2, 2))
    ragged = {"r:values": [1.5, 2, 3], "r:row_splits": [0, 0, 3]}
    save(tmp_path / "in.npz", m=matrix, s=np.array(["é", "b"]), ok=[True, False], **ragged)
    assert imported(tmp_path / "in.npz") == parsed(
        [
            example({"m": ints(0, 1), "s": strings("é".encode()), "ok": ints(1), "r": floats()}),
            example({"m": ints(2, 3), "s": strings(b"b"), "ok": ints(0), "r": floats(1.5, 2, 3)}),
        ]
    )


def test_npy_files_from_numpy(tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    np.save(folder / "x.npy", [[1, 2], [3, 4]])
    np.save(folder / "y.npy", [5, 6])
    assert imported(folder, limit=1) == parsed([example({"x": ints(1, 2), "y": ints(5)})])
    assert imported(folder / "y.npy") == parsed([example({"y": ints(5)}), example({"y": ints(6)})])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"b": np.array([{}, {}])}, "'b' is an object array"),
        ({"b": [1, 2, 3]}, "'a' has 2 rows where others have 3"),
        ({"b": 1}, "'b' is a single value"),
        ({"b:values": [1], "b:row_splits": [0, 2, 1]}, "does not rise"),
    ],
)
def test_arrays_that_are_no_column_are_named_and_can_be_left_out(tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", a=[1, 2], **arrays)
    with pytest.raises(tfr.TFRecordError, match=message):
        imported(tmp_path / "in.npz")
    assert len(imported(tmp_path / "in.npz", ["a"])) == 2


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["in.pkl", "in"])
def test_a_pickle_is_never_loaded(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(Trap(str(tmp_path / "sprung")), 4))
    with pytest.raises(tfr.TFRecordError, match="never loaded"):
        imported(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["in.npz", "in.npy", "in.parquet"])
def test_a_broken_file_is_named(tmp_path, name):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    (tmp_path / name).write_bytes(b"not what the name says")
    with pytest.raises(tfr.TFRecordError) as caught:
        imported(tmp_path / name)
    assert caught.value.path == str(tmp_path / name)


def test_parquet_from_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    columns = {"n": pandas.array([1, None], "Int64"), "t": ["a", None], "l": [[1.5], []]}
    pandas.DataFrame(columns, index=[7, 3]).to_parquet(tmp_path / "in.parquet")
    assert imported(tmp_path / "in.parquet") == parsed(
        [example({"n": ints(1), "t": strings(b"a"), "l": floats(1.5)}), example({"l": floats()})]
    )


def test_one_foreign_format_becomes_another(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a": 1}\n{"a": 2}\n')
    tfr.convert(tmp_path / "in.jsonl", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["a"].tolist() == [1, 2]


def picture(shade, kind="PNG", size=(4, 3)):
    Image.new("RGB", size, (shade, 0, 0)).save(encoded := io.BytesIO(), kind)
    return encoded.getvalue()


def test_an_image_folder_with_its_usual_litter(tmp_path):
    decomposed = unicodedata.normalize("NFD", "éléphant")
    files = {
        "cat/b.JPG": picture(1, "JPEG"),
        "cat/a.png": picture(2),
        f"{decomposed}/deep/ü.png": picture(3),
        ".DS_Store": b"\0",
        "cat/._b.JPG": b"\0",
        "cat/notes.txt": b"hello",
        "cat/Thumbs.db": b"\0",
        "labels.jsonl": b"{}",
        "__MACOSX/cat/b.JPG": b"\0",
    }
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    rows = [
        ("cat/a.png", picture(2), 0),
        ("cat/b.JPG", files["cat/b.JPG"], 0),
        ("éléphant/deep/ü.png", picture(3), 1),
    ]
    assert imported(tmp_path / "in", format="images") == parsed(
        example(
            {
                "image": strings(image),
                "filename": strings(name.encode()),
                "label": ints(label),
                "label_name": strings(name.partition("/")[0].encode()),
            }
        )
        for name, image, label in rows
    )
    (tmp_path / "in" / "cat" / "c.jpg").write_text("<html>not found</html>")
    with pytest.raises(tfr.TFRecordError, match=r"c\.jpg"):
        imported(tmp_path / "in")


@pytest.mark.parametrize("labels", [[10, 2, 10], [b"../../up", b"..", b"a/b"]])
def test_images_go_to_folders_by_label_and_come_back(tmp_path, labels):
    is_text = isinstance(labels[0], bytes)
    rows = [
        {"img": strings(picture(i)), "label": (strings if is_text else ints)(label)}
        for i, label in enumerate(labels)
    ]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*map(example, rows)))
    tfr.convert(source, tmp_path / "out", format="images")
    assert sorted(os.listdir(tmp_path)) == ["in.tfrecord", "out"]
    assert len(list((tmp_path / "out").glob("*/*.png"))) == 3
    back = tfr.load(tfr.convert(tmp_path / "out", tmp_path / "back.tfrecord"))
    found = dict(zip(back["image"], back["label_name" if is_text else "label"], strict=True))
    assert found == {picture(i): label for i, label in enumerate(labels)}


def test_every_image_of_a_public_episode_is_written(corpus, tmp_path):
    tfr.convert(corpus / "tfds-rlds-bridge", tmp_path / "out", format="images", limit=2)
    rows = tfr.read(corpus / "tfds-rlds-bridge", limit=2)
    images = [
        image
        for row in rows
        for key in row
        if "/image_" in key and "has_" not in key
        for image in row[key]
    ]
    assert sorted(path.read_bytes() for path in (tmp_path / "out").glob("*.jpg")) == sorted(images)


def test_decoded_images_make_one_array_where_they_can(tmp_path):
    rows = [
        {
            "same": strings(picture(i)),
            "odd": strings(picture(i, size=(i + 1, 2))),
            "t": strings(b"x"),
        }
        for i in range(3)
    ]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*map(example, rows)))
    tfr.convert(source, tmp_path / "a.npz", decode_images=True)
    tfr.convert(source, tmp_path / "b.npz", image_size=(5, 6))
    with np.load(tmp_path / "a.npz") as kept, np.load(tmp_path / "b.npz") as resized:
        assert (kept["same"].shape, kept["same"][:, 0, 0, 0].tolist()) == ((3, 3, 4, 3), [0, 1, 2])
        assert kept["odd:shapes"].tolist() == [[2, 1, 3], [2, 2, 3], [2, 3, 3]]
        assert (resized["odd"].shape, bytes(resized["t:values"])) == ((3, 5, 6, 3), b"xxx")


def test_json_types_are_settled_over_all_the_files(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1, "l": []}')
    (tmp_path / "b.jsonl").write_text('{"x": 1.5, "l": ["w"], "late": 2}')
    assert imported(tmp_path / "*.jsonl") == parsed(
        [
            example({"x": floats(1), "l": strings()}),
            example({"x": floats(1.5), "l": strings(b"w"), "late": ints(2)}),
        ]
    )
    assert imported(tmp_path / "*.jsonl", ["late"])[0] == ({}, {})
    (tmp_path / "c.jsonl").write_text('{"x": "text"}')
    with pytest.raises(tfr.SchemaError, match=r"c\.jsonl, record 0: on line 1, 'x'"):
        imported(tmp_path / "*.jsonl")


def test_a_class_has_one_number_in_all_the_folders(tmp_path):
    for name in "one/cat", "one/dog", "two/dog":
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.png").write_bytes(picture(0))
    paths = tfr.convert([tmp_path / "one", tmp_path / "two"], tmp_path / "out.tfrecord")
    assert tfr.load(paths)["label"].tolist() == [0, 1, 1]


def test_an_array_added_to_our_folder_is_a_column(tmp_path):
    (source := tmp_path / "in.tfrecord").write_bytes(framed(example({"a": strings(b"x")})))
    tfr.convert(source, folder := tmp_path / "out.npy")
    np.save(folder / "a%3Aguess.npy", [7])
    assert imported(folder) == parsed([example({"a": strings(b"x"), "a:guess": ints(7)})])


def test_records_are_not_written_under_another_formats_suffix(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"a": 1}')
    with pytest.raises(ValueError, match=r"\.xlsx files cannot be written"):
        tfr.convert(tmp_path / "in.jsonl", tmp_path / "out.xlsx")


def test_an_empty_list_of_objects_leaves_no_stray_key(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"o": []}\n{"o": [{"x": 1}]}')
    assert imported(path) == parsed([example({}), example({"o/x": ints(1)})])


def test_sources_of_two_formats_are_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1}')
    np.savez(tmp_path / "b.npz", x=[2])
    with pytest.raises(tfr.TFRecordError, match=r"b\.npz: this is not jsonl"):
        imported(tmp_path / "*")


@pytest.mark.skipif(os.name == "nt", reason="Links need privileges on Windows.")
def test_a_dangling_link_beside_arrays_is_passed_over(tmp_path):
    (folder := tmp_path / "arrays").mkdir()
    np.save(folder / "id.npy", np.arange(3))
    (folder / "latest").symlink_to(tmp_path / "gone")
    (path,) = tfr.convert(folder, tmp_path / "out.tfrecord")
    assert tfr.load(path)["id"].tolist() == [0, 1, 2]


def test_a_glob_of_folders_may_end_like_a_set_of_shards(tmp_path):
    (folder := tmp_path / "icons@2" / "cat").mkdir(parents=True)
    Image.new("L", (2, 2)).save(folder / "a.png")
    (path,) = tfr.convert(tmp_path / "i*@2", tmp_path / "out.tfrecord")
    assert tfr.load(path)["label_name"].tolist() == [b"cat"]
