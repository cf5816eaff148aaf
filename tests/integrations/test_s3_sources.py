"""Which objects a prefix or a glob on S3 stands for."""

import json

import pytest
from PIL import Image
from support.wire import numbered

import tfrecord_lite as tfr


def ids(s3, key, **options):
    records = tfr.read(s3.url(key), storage_options=s3.storage_options, **options)
    return [int(record["id"][0]) for record in records]


def test_a_glob_stays_out_of_unfinished_output(s3):
    for number, folder in enumerate(["day", "_temporary/0", ".spark-staging-1", "__magic/job"]):
        s3.put(f"out/{folder}/part-0", numbered(1, number))
    assert ids(s3, "out/**") == [0]
    assert ids(s3, "out/_temporary/**") == [1]


@pytest.mark.parametrize("template", ["{SPLIT}-{SHARD_INDEX}", "{SPLIT}/{SHARD_INDEX}"])
@pytest.mark.parametrize("folder", ["set", "set/"])
def test_splits_follow_the_filepath_template(s3, folder, template):
    splits = []
    for number, name in enumerate(["train", "test"]):
        s3.put("set/" + template.format(SPLIT=name, SHARD_INDEX="00000"), numbered(1, number))
        splits.append({"name": name, "shardLengths": ["1"], "filepathTemplate": template})
    s3.put("set/dataset_info.json", json.dumps({"name": "set", "splits": splits}).encode())
    assert (ids(s3, folder, split="train"), ids(s3, folder, split="test")) == ([0], [1])
    with pytest.raises(tfr.TFRecordError, match="'test' and 'train'"):
        ids(s3, folder)


@pytest.mark.parametrize("folder", ["pets/val", "pets/val/"])
def test_the_objects_that_mark_folders_are_no_images_or_classes(s3, tmp_path, folder):
    Image.new("L", (1, 1)).save(image := tmp_path / "a.png")
    for name in "train/bird", "train/cat", "val/bird", "val/dog":
        s3.put(f"pets/{name}/a.png", image.read_bytes())
    for marker in "", "val/", "val/bird/", "val/dog_$folder$", "val/ant/", "val_$folder$":
        s3.put(f"pets/{marker}", b"")
    paths = tfr.convert(s3.url(folder), tmp_path / "out", storage_options=s3.storage_options)
    assert tfr.load(paths)["label"].tolist() == [0, 2]
