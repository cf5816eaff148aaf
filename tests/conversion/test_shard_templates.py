"""`{shard}` in the name of a target, from `convert` and from `Writer`."""

import gzip
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.wire import numbered, unframed

import tfrecord_lite as tfr

SUFFIXES = [".tfrecord", ".tfrecord.gz", ".npz", ".npy", ".jsonl.gz"] + [
    pytest.param(suffix, marks=pytest.mark.skipif(not find_spec(module), reason=f"needs {module}"))
    for suffix, module in [(".parquet", "pyarrow"), (".csv", "pyarrow")]
]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.tfrecord").write_bytes(numbered(10))
    return path


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


@pytest.mark.parametrize("missing", [0, 2])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_shards_read_back_and_a_missing_one_is_reported(source, tmp_path, suffix, missing):
    folder, back = tmp_path / "out", tmp_path / "back.tfrecord"
    paths = tfr.convert(source, folder / f"train-{{shard}}{suffix}", shards=3)
    names = [f"train-0000{number}-of-00003{suffix}" for number in range(3)]
    assert [Path(path).name for path in paths] == names == visible(folder)
    spellings = [folder, folder / f"train@3{suffix}"]
    for spelling in [*spellings, folder / f"*{suffix}"]:
        assert tfr.load(tfr.convert(spelling, back, overwrite=True))["id"].tolist() == [*range(10)]
    (shutil.rmtree if suffix == ".npy" else os.remove)(paths[missing])
    for spelling in spellings:
        with pytest.raises(FileNotFoundError, match=names[missing]):
            tfr.convert(spelling, back, overwrite=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_the_templates_own_shards_are_replaced(source, tmp_path, suffix):
    (folder := tmp_path / "out").mkdir()
    others = [f"train{suffix}", "train-00000-of-00001.txt", f"train2-00000-of-00001{suffix}"]
    for name in others:
        (folder / name).write_text("mine")
    target = folder / f"train-{{shard}}{suffix}"
    tfr.convert(source, target, max_shard_bytes=100)
    with pytest.raises(FileExistsError, match="train-00000-of-"):
        tfr.convert(source, target, shards=2)
    tfr.convert(source, target, overwrite=True)
    assert visible(folder) == sorted([*others, f"train-00000-of-00001{suffix}"])


@pytest.mark.parametrize(
    ("sharding", "count"), [({}, 1), ({"shards": 2}, 2), ({"max_shard_bytes": 100}, 4)], ids=str
)
def test_a_writer(tmp_path, sharding, count):
    for options in {"shards": 7}, sharding:
        with tfr.Writer(tmp_path / "a-{shard}.tfrecord", index=True, **options) as writer:
            writer.write_batch({"id": np.arange(10)})
    names = [f"a-{number:05}-of-{count:05}.tfrecord" for number in range(count)]
    assert [Path(path).name for path in writer.paths] == names
    assert sorted(os.listdir(tmp_path)) == sorted(names + [f"{name}.idx" for name in names])
    assert sorted(tfr.load(tmp_path)["id"]) == [*range(10)]


@pytest.mark.parametrize("suffix", SUFFIXES[2:])
def test_shards_of_other_formats_keep_their_suffix_last(source, tmp_path, suffix):
    folder, back = tmp_path / "out", tmp_path / "back.tfrecord"
    paths = tfr.convert(source, folder / f"rows{suffix}", shards=2)
    assert visible(folder) == [f"rows-0000{number}-of-00002{suffix}" for number in range(2)]
    stem, packed = suffix.removesuffix(".gz"), ".gz" * suffix.endswith(".gz")
    spellings = [folder, folder / f"rows{stem}@2{packed}"]
    for _ in "now", "as the first release named them":
        for spelling in spellings:
            assert tfr.load(tfr.convert(spelling, back, overwrite=True))["id"].tolist() == [
                *range(10)
            ]
        for number, path in enumerate(filter(os.path.exists, paths)):
            os.rename(path, folder / f"rows{stem}-0000{number}-of-00002{packed}")
    tfr.convert(source, folder / f"rows{suffix}", overwrite=True)
    assert visible(folder) == [f"rows{suffix}"]


def test_a_suffix_may_come_before_the_numbers(source, tmp_path):
    (path,) = tfr.convert(source, tmp_path / "a.gz-{shard}")
    assert unframed(gzip.decompress(Path(path).read_bytes())) == unframed(numbered(10))
    (path,) = tfr.convert(source, tmp_path / "a.npz-{shard}")
    assert path.endswith("a.npz-00000-of-00001") and dict(np.load(path))["id"][-1] == 9


@pytest.mark.parametrize("name", ["{shard}.tfr", "a-{shard}1.tfr", "a-{shard}-{shard}.tfr"])
def test_names_that_would_not_be_recognized_as_shards(source, tmp_path, name):
    with pytest.raises(ValueError, match="after a hyphen"):
        tfr.Writer(tmp_path / name, shards=2)
    with pytest.raises(ValueError, match="after a hyphen"):
        tfr.convert(source, tmp_path / name, shards=2)
    assert os.listdir(tmp_path) == [source.name]
