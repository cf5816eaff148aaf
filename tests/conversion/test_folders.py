"""Folders of images and arrays: their classes, their masks, and what replacing one may remove."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tfrecord_lite as tfr
from tfrecord_lite.cli import main


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def add_images(*folders):
    for folder in folders:
        os.makedirs(folder)
        Image.new("RGB", (2, 2)).save(f"{folder}/a.png")


def labels_of(source):
    return tfr.load(tfr.convert(source, "out.tfrecord", overwrite=True))["label"].tolist()


def test_classes_are_numbered_over_all_the_splits(monkeypatch):
    add_images(
        "pets/train/bird", "pets/train/cat", "pets/Val/bird", "pets/Val/dog", "pets/test/eel"
    )
    add_images("pets/spare/ant", "pets/spare/dog", "pets/train/.cache")
    os.mkdir("pets/train/bare")
    found = [labels_of(f"pets/{split}") for split in ("train", "Val/", "test", "spare")]
    assert found == [[0, 1], [0, 2], [3], [0, 1]]
    monkeypatch.chdir("pets/Val")
    assert tfr.load(tfr.convert(".", "../../here.tfrecord"))["label"].tolist() == [0, 2]


@pytest.mark.parametrize(
    "folders",
    [["train/cat", "val/cat"], ["train/cat", "more/cat"], ["train", "test", "more"], ["train"]],
)
def test_splits_are_not_taken_for_classes(folders):
    add_images(*(f"pets/{folder}" for folder in folders))
    with pytest.raises(tfr.TFRecordError, match=r"pets: .*'train'.*Convert each split"):
        labels_of("pets")
    assert tfr.count_records(tfr.convert("pets", "all.tfrecord", ["image"])) == len(folders)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_among_images_is_not_waited_for():
    add_images("pets/cat")
    os.mkfifo("pets/cat/pipe")
    assert labels_of("pets") == [0]


def test_a_train_may_be_a_vehicle():
    add_images("vehicles/bus", "vehicles/train")
    assert labels_of("vehicles") == [0, 1]


@pytest.mark.parametrize("source", ["masks.tfrecord", "masks.jsonl"])
def test_a_mask_is_resized_only_as_resample_says(source, capsys):
    Image.fromarray(np.tri(64, dtype=np.uint8) * 20).save(file := io.BytesIO(), "PNG")
    with tfr.Writer("masks.tfrecord") as writer:
        writer.write({"mask": file.getvalue()})
    tfr.convert("masks.tfrecord", "masks.jsonl")
    with pytest.raises(tfr.SchemaError, match="resample='nearest'"):
        tfr.convert(source, "out.npz", image_size=(24, 24))
    command = ["convert", source, "out.npz", "--image-size", "24"]
    assert main(command) == 1 and "--resample nearest" in capsys.readouterr().err
    assert main([*command, "--resample", "nearest"]) == 0
    with np.load("out.npz") as arrays:
        assert np.unique(arrays["mask"]).tolist() == [0, 20]


@pytest.mark.parametrize("others", [[], [np.ones((1, 2), np.uint8)] * 2])
def test_images_of_16_bits_keep_them_all(others):
    depths = np.array([[3, 300, 65535]], np.uint16)
    with tfr.Writer("in.tfrecord") as writer:
        for pixels in [*others, depths]:
            Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
            writer.write({"depth": file.getvalue()})
    if others:
        with pytest.raises(tfr.SchemaError, match="8 bits and of 16"):
            tfr.convert("in.tfrecord", "out.npz", decode_images=True)
    else:
        with np.load(*tfr.convert("in.tfrecord", "out.npz", decode_images=True)) as arrays:
            np.testing.assert_array_equal(arrays["depth"], depths[None, :, :, None], strict=True)


@pytest.mark.parametrize("source", ["photos.tfrecord", "photos.jsonl"])
def test_one_image_like_a_mask_stops_no_shard(source):
    photos = np.random.default_rng(0).integers(256, size=(3, 64, 64), dtype=np.uint8)
    with tfr.Writer("photos.tfrecord", {"image": tfr.ImageFeature()}) as writer:
        writer.write_batch({"image": [np.tri(64, dtype=np.uint8) * 20, *photos]})
    tfr.convert("photos.tfrecord", "photos.jsonl")
    assert len(tfr.convert(source, "out.npz", image_size=(8, 8), shards=4)) == 4


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name", ["notes.txt", "00000002.png", "cat/00000000-edited.png", "mine.npy"]
)
@pytest.mark.parametrize("format", ["images", "npy"])
def test_a_folder_is_replaced_only_if_we_wrote_all_of_it(format, name):
    add_images("photos/cat", "photos/é")
    for limit in 2, 1:
        tfr.convert("photos", "out", format=format, limit=limit, overwrite=True)
    assert tfr.count_records(tfr.convert("out", "back.tfrecord")) == 1
    (mine := Path("out", name)).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    before = files_in("out")
    with pytest.raises(FileExistsError, match=name):
        tfr.convert("photos", "out", format=format, overwrite=True)
    assert files_in("out") == before


@pytest.mark.parametrize("source", ["out", "out/*"])
def test_two_sets_of_npy_shards_are_refused(source):
    np.savez("rows.npz", id=[1, 2])
    tfr.convert("rows.npz", "out/rows.npy", shards=2)
    os.rename(*tfr.convert("rows.npz", "rows.npy", shards=1), "out/rows-00000-of-00001.npy")
    with pytest.raises(tfr.TFRecordError, match=r"rows@2\.npy' are sets of shards"):
        tfr.convert(source, "a.tfrecord")
    assert tfr.count_records(tfr.convert("out/rows@2.npy", "a.tfrecord")) == 2
