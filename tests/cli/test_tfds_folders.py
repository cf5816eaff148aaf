"""The commands on a TensorFlow Datasets folder, whose description says more than its records."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support.jpeg import jpeg
from support.tfds_folders import LABEL, TEXT, group, image, sequence, tensor, write_folder
from support.wire import example, floats, framed, ints, strings

import tfrecord_lite as tfr
from tfrecord_lite import previews
from tfrecord_lite.cli import main


def record(species, steps):
    return {
        "image": strings(jpeg((8, 8))),
        "species": ints(species),
        "file_name": strings(b"a.jpg"),
        "depth": strings(bytes(12)),
        "steps/action": floats(*[0.5] * 7 * steps),
        "words/ragged_flat_values": ints(1, 1, 0),
        "words/ragged_row_lengths_0": ints(2, 1),
        "objects/bbox": floats(0, 0, 1, 1),
        "objects/label": ints(1),
    }


@pytest.fixture
def folder(run):
    description = group(
        image=image([-1, -1, 3]),
        species=LABEL,
        file_name=TEXT,
        depth=tensor([2, 3], "uint16", "bytes"),
        steps=sequence(group(action=tensor([7], "float32"))),
        words=sequence(sequence(LABEL)),
        objects=sequence(group(bbox={"boundingBox": {}}, label=LABEL)),
    )
    train = [record(0, 2), record(1, 5), record(1, 3)]
    write_folder("d", description, train=train, test=[record(-1, 4)])
    Path("d/species.labels.txt").write_text("cat\ndog\x1b[31m\n")
    Path("d/objects-label.labels.txt").write_text("ear\ntail\n")
    Path("d/words.labels.txt").write_text("no\nyes\n")
    return "d"


def cells(text):
    return [re.split(" {2,}", line) for line in text.splitlines()]


def test_inspect_shows_declared_shapes_splits_and_classes(run, folder):
    text = run("inspect", folder)
    rows = [row[:3] for row in cells(text)]
    for row in (
        ["records", "4"],
        ["splits", "train 3, test 1"],
        ["steps/action", "float32", "[2 to 5, 7]"],
        ["image", "uint8 image", "[?, ?, 3]"],
        ["depth", "uint16", "[2, 3]"],
        ["file_name", "text", "[]"],
        ["words/ragged_flat_values", "int64", "[?, ?]"],
        ["words/ragged_flat_values", "1 'yes': 8 (67%), 0 'no': 4 (33%)"],
        ["species", r"1 'dog\x1b[31m': 2 (50%), -1: 1 (25%), 0 'cat': 1 (25%)"],
        ["objects/label", "2: 'ear' and 'tail'"],
    ):
        assert row in rows
    namespace = {}
    exec(text.rpartition("\n\n")[2], namespace)
    assert namespace["schema"] == tfr.schema_from_tfds(folder)


@pytest.mark.parametrize("source", [["d", "--split", "train[:2]"], ["d/set-train.tfrecord@1"]])
def test_inspect_json_of_a_part_has_the_folders_description(run, folder, source):
    summary = json.loads(run("inspect", *source, "--json"))
    assert (summary["splits"], summary["tfds_folder"]) == ({"train": 3, "test": 1}, "d")
    action = summary["features"]["steps/action"]
    assert (action["length"], action["declared"]["shape"]) == ([14, 35], [[2, 5], 7])
    assert summary["features"]["objects/label"]["class_names"] == ["ear", "tail"]


@pytest.mark.parametrize("schema", ["d/features.json", "inspected.json"])
def test_convert_takes_the_description_as_its_schema(run, folder, schema):
    Path("inspected.json").write_text(run("inspect", folder, "--json"))
    run("convert", folder, "out.npz", "--split", "train", "--schema", schema)
    with np.load("out.npz") as arrays:
        assert arrays["steps/action:values"].shape == (10, 7)


def test_a_url(run, folder):
    pytest.importorskip("fsspec")
    url = Path(folder).resolve().as_uri()
    text = run("inspect", url)
    assert "'ear' and 'tail'" in text and text.endswith(f"schema_from_tfds({url!r})\n")


def test_a_folder_from_before_features_json_has_splits_and_names(run, folder):
    Path("d/features.json").unlink()
    text = run("inspect", folder)
    assert "train 3, test 1" in text and "0 'cat': 1" in text and "schema = Schema(" in text


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("features.json", b"{", "not valid JSON"),
        ("features.json", b'{"other": "tool"}', "does not describe TFDS features"),
        ("set-test.tfrecord-00000-of-00001", framed(example({"id": ints(1)})), "no record has"),
    ],
)
def test_a_description_that_does_not_fit_is_left_aside(folder, capsys, name, content, warning):
    Path(folder, name).write_bytes(content)
    assert main(["inspect", folder, "--split", "test"]) == 0
    out, err = capsys.readouterr()
    assert "schema = Schema(" in out and warning in err


def test_files_of_two_folders_have_no_one_description(run, folder):
    Path("other").write_bytes(framed(example(record(0, 1))))
    text = run("inspect", "d/set-test.tfrecord@1", "other")
    assert "schema = Schema(" in text and "splits" not in text


def test_preview_uses_the_names(run, folder, monkeypatch):
    drawn, draw = [], previews.draw
    monkeypatch.setattr(previews, "draw", lambda tiles: drawn.extend(tiles) or draw(tiles))
    tfr.preview(folder, split="train[:1]+test")
    labels = [(tile.label, tile.boxes[0][1]) for tile in drawn]
    assert labels == [("cat", "tail"), ("-1", "tail")]
