"""`convert` takes exactly the records of a split's slice, with any number of workers."""

import gzip
import json

import numpy as np
import pytest
from support.record_files import write_numbered
from support.wire import numbered

import tfrecord_lite as tfr
from tfrecord_lite.cli import main
from tfrecord_lite.conversion import tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

IDS = list(range(1000))
SLICES = {
    "[:90%]": IDS[:900],
    "[90%:]": IDS[900:],
    "[137:611]": IDS[137:611],
    "[-3:]": IDS[-3:],
    "[300:450]+[:10]+[440:460]": IDS[300:450] + IDS[:10] + IDS[440:460],
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(tasks, "_TASK_BYTES", (1000, 1000))


def ids_in(paths):
    if ".npz" in paths[0]:
        return [int(id) for path in paths for id in dict(np.load(path))["id"]]
    return tfr.load(paths)["id"].tolist()


@pytest.mark.parametrize("split", SLICES)
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("name", "sharding"),
    [("o.tfrecord", {}), ("o.npz", {"shards": 3}), ("o.tfrecord", {"max_shard_bytes": 3000})],
    ids=str,
)
def test_a_slice_of_any_files(tmp_path, split, workers, name, sharding):
    sources = write_numbered(tmp_path / "in", [500, 0, 200])
    (packed := tmp_path / "last.gz").write_bytes(gzip.compress(numbered(300, 700)))
    paths = tfr.convert(
        iter([*sources, packed]), tmp_path / name, split=split, workers=workers, **sharding
    )
    assert ids_in(paths) == SLICES[split]


@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize(
    ("split", "ids"),
    [
        ("train[:90%]", IDS[:720]),
        ("train+test", IDS),
        ("test[50%:]+train[:5]", IDS[900:] + IDS[:5]),
    ],
)
def test_the_command_takes_named_splits(tmp_path, capsys, workers, split, ids):
    (folder := tmp_path / "tfds").mkdir()
    (folder / "d-train.tfrecord-00000-of-00002").write_bytes(numbered(400))
    (folder / "d-train.tfrecord-00001-of-00002").write_bytes(numbered(400, 400))
    (folder / "d-test.tfrecord-00000-of-00001").write_bytes(numbered(200, 800))
    lengths = {"train": ["400", "400"], "test": ["200"]}
    splits = [{"name": name, "shardLengths": lengths[name]} for name in lengths]
    (folder / "dataset_info.json").write_text(json.dumps({"splits": splits}))
    target = str(tmp_path / "out.npz")
    assert not main(["convert", str(folder), target, "--split", split, "--workers", workers])
    assert ids_in([target]) == ids
    assert f"wrote {len(ids):,} records" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [1, 2])
def test_only_damage_inside_the_slice_is_reported(tmp_path, workers):
    damage = dict.fromkeys([50, 300, *range(600, 700)], "payload")
    sources, errors = write_numbered(tmp_path / "in", [1000], damage=damage), []
    options = {"split": "[200:400]", "workers": workers, "on_error": errors.append}
    paths = tfr.convert(sources, tmp_path / "out.tfrecord", **options)
    assert ids_in(paths) == IDS[200:300] + IDS[301:400]
    assert [error.record for error in errors] == [300]


@pytest.mark.parametrize("split", SLICES)
@pytest.mark.parametrize("name", ["in.jsonl", "in.npy"])
def test_a_slice_of_another_format(tmp_path, name, split):
    sources = tfr.convert(write_numbered(tmp_path / "in", [1000]), tmp_path / name, shards=2)
    paths = tfr.convert(sources, tmp_path / "out.tfrecord", split=split, workers=2)
    assert ids_in(paths) == SLICES[split]
    paths = tfr.convert(sources, tmp_path / "two.tfrecord", split=split, limit=2)
    assert ids_in(paths) == SLICES[split][:2]


def test_a_folder_of_arrays_has_no_named_split(tmp_path):
    sources = tfr.convert(write_numbered(tmp_path / "in", [3]), tmp_path / "in.npy")
    with pytest.raises(tfr.TFRecordError, match="has no split 'train"):
        tfr.convert(sources, tmp_path / "out.tfrecord", split="train[:1]")
