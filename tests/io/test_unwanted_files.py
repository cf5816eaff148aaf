"""Files that a folder or a glob should not read, and sources that may not mean what they say."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.wire import numbered

import tfrecord_lite as tfr


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["path", "url"])
def root(request, tmp_path):
    """The current folder, as the start of a path or of a URL."""
    if request.param == "path":
        return ""
    pytest.importorskip("fsspec")
    return f"{tmp_path.as_uri()}/"


def make(*names):
    """Files of one record each, numbered in the order given."""
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(numbered(1, number))


def ids(source, **options):
    return [int(record["id"][0]) for record in tfr.read(source, **options)]


@pytest.mark.parametrize(
    "folder",
    [
        "_temporary/0/_temporary/attempt_1",
        "__magic_job-7/tasks",
        "_task_tmp.-ext-10000",
        "beam-temp-train-0a1b",
        "1.0.0.incompleteA1B2C3",
        "incomplete.A1B2C3_1.0.0",
        ".spark-staging-1",
        "day/.ipynb_checkpoints",
        "__MACOSX",
    ],
)
def test_a_wildcard_stays_out_of_unfinished_output(root, folder):
    make("out/day/part", f"out/{folder}/part")
    assert ids(f"{root}out/**") == ids(f"{root}out/**/part") == [0]
    assert ids(f"{root}out/{folder}/*") == ids(f"{root}ou*/{folder}/**") == [1]


def test_other_folders_are_read_whatever_their_names(root):
    make(".cache/_train/a", ".cache/incomplete/a", ".cache/temporary/a")
    assert ids(f"{root}.cache/**") == [0, 1, 2]


def test_an_everyday_word_is_no_sign_of_an_unfinished_copy():
    make("d/first.part", "d/second.partial")
    assert ids("d") == [0, 1]


def test_finding_only_unfinished_output_says_so():
    make("out/_temporary/0/part")
    with pytest.raises(FileNotFoundError, match="unfinished output"):
        tfr.read("out/**")


@pytest.mark.parametrize("suffix", ["._COPYING_", "_.gstmp", ".crdownload", ".rec.part"])
@pytest.mark.parametrize("source", ["d", "d/*"])
def test_an_unfinished_copy_is_refused(source, suffix):
    make("d/a", f"d/a{suffix}")
    with pytest.raises(tfr.TFRecordError, match=f"unfinished download.*a{suffix}"):
        ids(source)
    assert ids("d/*a") == [0]
    assert ids(f"d/a{suffix}") == [1]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no colons in names")
@pytest.mark.parametrize("folder", ["run::1", ".run::1", "README::1"])
def test_double_colons_mean_nothing_in_a_local_path(folder):
    make(f"{folder}/a", f"{folder}/.a.partial")
    Path(folder, "a.json").write_text("{}")
    assert ids(folder) == ids(f"{folder}/*") == [0]


@pytest.mark.parametrize("source", ["d", "d/t-*"])
def test_two_shard_sets_of_one_name_are_refused(root, source):
    make("d/t-00000-of-00001", "d/t-00000-of-00002", "d/t-00001-of-00002")
    with pytest.raises(tfr.TFRecordError, match=r"t@1' and .*t@2' are sets of shards"):
        ids(root + source)
    assert ids([f"{root}d/t@1", f"{root}d/t@2"]) == [0, 1, 2]


def test_a_compressed_copy_is_a_second_set_but_another_name_or_folder_is_not():
    make("d/t-00000-of-00001", "d/u-00000-of-00002", "d/u-00001-of-00002", "e/u-00000-of-00001")
    assert ids("**") == [0, 1, 2, 3]
    tfr.convert("d/t@1", "d/t-00000-of-00001.gz")
    with pytest.raises(tfr.TFRecordError, match=r"t@1' and '.*t@1\.gz'"):
        ids("d")
    assert ids("d/t@1") == ids("d/t@1.gz") == [0]


def test_a_set_is_found_wherever_its_numbers_stand(root):
    make("d/t-00000-of-00001.rec", "d/t-00000-of-00001.rec.crdownload", "e/t.rec-00000-of-00001")
    make("e/t-00000-of-00001.rec")
    assert ids(f"{root}d/t.rec@1") == ids(f"{root}d/t@1") == ids(f"{root}e/t@1.rec") == [0]
    assert ids(f"{root}e/t.rec@1") == [2]
    with pytest.raises(tfr.TFRecordError, match="sets of shards"):
        ids(f"{root}e")


@pytest.mark.parametrize("source", [{"b": 0.9, "a": 0.1}, ["a", {"b": 1}]])
def test_a_dict_of_weights_is_refused(source):
    make("a", "b")
    with pytest.raises(TypeError, match=r"weights.*mix"):
        ids(source)


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("lr=1/**", ["year", "day"]),
        ("lr=1/year=1/*/a", ["day"]),
        ("lr=1/year=*/day=mon/*", ["year"]),
        (["lr=1/year=1/day=mon/a", "lr=1/year=1/day=a%2Fb"], ["day"]),
        (["lr=1/year=1/day=mon/*", "lr=1/*/day=a%2Fb/*"], ["year", "day"]),
        ("lr=1/year=1/day=mon", []),
        ("lr=1/year=1/day=mon/*", []),
    ],
)
def test_which_partition_folders_become_keys(source, keys):
    make("lr=1/year=1/day=mon/a", "lr=1/year=1/day=a%2Fb/a")
    values = [{"year": [b"1"], "day": [day]} for day in (b"mon", b"a/b")]
    for record in tfr.read(source):
        (number,) = record.pop("id")
        assert record == {key: values[number][key] for key in keys}


def test_a_null_partition_leaves_its_key_out(root):
    make("d/day=__HIVE_DEFAULT_PARTITION__/a", "d/day=mon/a")
    assert [record.get("day") for record in tfr.read(f"{root}d/**")] == [None, [b"mon"]]


def describe(template, **lengths):
    splits = [
        {"name": name, "shardLengths": list(map(str, each)), "filepathTemplate": template}
        for name, each in lengths.items()
    ]
    Path("d/dataset_info.json").write_text(json.dumps({"name": "set", "splits": splits}))


@pytest.mark.parametrize("separator", ["_", "/", "/data/"])
def test_splits_follow_the_filepath_template(root, separator):
    shards = ("train", 0), ("train", 1), ("test", 0)
    make(*(f"d/{split}{separator}set.tfrecord-0000{index}" for split, index in shards))
    describe("{SPLIT}" + separator + "{DATASET}.{FILEFORMAT}-{SHARD_INDEX}", train=[1, 1], test=[2])
    assert ids(f"{root}d", split="train") == [0, 1]
    with pytest.raises(tfr.TFRecordError, match="'test' and 'train'"):
        ids(f"{root}d")
    with pytest.raises(tfr.CorruptRecordError, match=r"dataset_info\.json lists 2"):
        ids(f"{root}d", split="test")
    os.remove(f"d/train{separator}set.tfrecord-00001")
    with pytest.raises(FileNotFoundError, match=r"set\.tfrecord-00001"):
        ids(f"{root}d", split="train")


def test_a_glob_or_a_list_finds_its_split_by_the_template():
    make("d/train-00000-of-00001", "d/test-00000-of-00001")
    describe("{SPLIT}-{SHARD_X_OF_Y}", train=[1], test=[1])
    assert ids("d/*", split="test") == ids(["d/train@1", "d/test@1"], split="test") == [1]


def test_a_template_cannot_lead_out_of_its_folder():
    make("d/a", "train")
    describe("../{SPLIT}", train=[1])
    with pytest.raises(tfr.TFRecordError, match="leads out of the folder"):
        ids("d", split="train")


@pytest.mark.parametrize("form", ["zip://**::{}/all.zip", "simplecache::{}/out/**"])
def test_a_chained_url_leaves_out_the_same_files(tmp_path, form):
    pytest.importorskip("fsspec")
    make("out/day/a", "out/day/.a", "out/__MACOSX/day/a", "out/_temporary/a")
    shutil.make_archive("all", "zip", "out")
    assert ids(form.format(tmp_path.as_uri())) == [0]
