"""`Dataset.steps`, held against slices of whole episodes."""

import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.http_server import serving
from support.record_files import plain, write_uneven

import tfrecord_lite as tfr
from tfrecord_lite.proto import Example
from tfrecord_lite.storage.files import LocalFile

Ragged, Uniform, Lengths = (
    tfr.RaggedFeature,
    tfr.RaggedFeature.UniformRowLength,
    tfr.RaggedFeature.RowLengths,
)
SCHEMA = {
    "id": tfr.FixedLenFeature([], "int64"),
    "note": tfr.FixedLenFeature([], str, default_value="none"),
    "steps/action": Ragged("float32", partitions=[Uniform(2), Uniform(3)]),
    "steps/count": Ragged("int64"),
    "steps/done": tfr.FixedLenSequenceFeature([], bool),
    "steps/image": tfr.ImageFeature("RGB", (4, 4), sequence=True),
    "steps/text": Ragged(str),
    "steps/depth": tfr.RawFeature([2], "float64", sequence=True, compression="zlib"),
    "steps/force": tfr.RawFeature([-1, 3], "int16"),
    "steps/boxes": Ragged("int64", "steps/boxes/values", [Lengths("steps/boxes/lengths")]),
}
STEP_KEYS = [key for key in SCHEMA if key.startswith("steps/")]


def episode(number, length):
    random = np.random.default_rng(number)
    lengths = random.integers(0, 3, length)
    return {
        "id": number,
        "steps/action": random.random((length, 2, 3), np.float32),
        "steps/count": random.integers(-(2**62), 2**62, length) >> random.integers(0, 63, length),
        "steps/done": np.arange(length) == length - 1,
        "steps/image": random.integers(0, 256, (length, 4, 4, 3), np.uint8),
        "steps/text": ["é" * size for size in random.integers(0, 90, length)],
        "steps/depth": random.random((length, 2)),
        "steps/force": random.integers(-999, 999, (length, 3), np.int16),
        "steps/boxes": tfr.Ragged(
            random.integers(0, 999, lengths.sum()), np.r_[0, lengths.cumsum()]
        ),
    } | ({"note": f"n{number}"} if number % 2 else {})


def write(path, records, schema=None):
    with tfr.Writer(path, schema) as writer:
        for record in records:
            writer.write(record)


def write_episodes(path, lengths, first=0):
    episodes = [episode(number, length) for number, length in enumerate(lengths, first)]
    write(path, episodes, SCHEMA)
    return path


def sliced(episodes, offsets, step_keys=STEP_KEYS):
    """What each step should hold, as builtins."""
    expected = []
    for whole in episodes:
        rows = {key: _rows(whole[key]) for key in step_keys}
        length = len(rows[step_keys[0]])
        for step in range(length):
            item = {key: _rows(value) for key, value in whole.items() if key not in rows}
            for key, values in rows.items():
                item[key] = values[step]
                if key in offsets:
                    wanted = [step + offset for offset in offsets[key]]
                    item[key] = [values[min(max(each, 0), length - 1)] for each in wanted]
                    item[f"{key}:is_pad"] = [not 0 <= each < length for each in wanted]
            expected.append(item)
    return expected


def _rows(value):
    return value.to_list() if isinstance(value, tfr.Ragged) else plain(value)


def builtins(records):
    return [{key: _rows(value) for key, value in record.items()} for record in records]


@pytest.fixture
def path(tmp_path):
    return write_episodes(tmp_path / "episodes.tfrecord", [3, 1, 5])


@pytest.fixture
def bytes_read(monkeypatch):
    """Grows by the size of each range that is read into a block."""
    sizes, read_into = [], LocalFile.read_into

    def counted(self, target, *ranges):
        if set(ranges[1]) != {4}:  # The checksums that name a kept index
            sizes.append(len(target))
        read_into(self, target, *ranges)

    monkeypatch.setattr(LocalFile, "read_into", counted)
    return sizes


@given(
    files=st.lists(st.lists(st.integers(0, 6), max_size=4), min_size=1, max_size=3),
    offsets=st.dictionaries(
        st.sampled_from(STEP_KEYS), st.lists(st.integers(-7, 7), min_size=1, max_size=4)
    ),
    seed=st.integers(0, 99),
)
def test_steps_are_slices_of_whole_episodes(tmp_path_factory, files, offsets, seed):
    folder, random = tmp_path_factory.mktemp("steps"), np.random.default_rng(seed)
    paths = [write_episodes(folder / f"{n}", each, 10 * n) for n, each in enumerate(files)]
    episodes = tfr.Dataset(paths, SCHEMA)
    episodes = episodes.select(random.integers(0, len(episodes) or 1, len(episodes)))
    steps, expected = episodes.steps(offsets), sliced(episodes, offsets)
    assert builtins(steps) == expected
    order = random.permutation(len(steps))
    batch = pickle.loads(pickle.dumps(steps))[order]
    assert {key: _rows(column) for key, column in batch.items()} == {
        key: [expected[number][key] for number in order] for key in batch
    }
    assert plain(steps.collate(steps.__getitems__(order))) == plain(batch)


def test_batches_are_dense_with_the_window_as_an_axis(path):
    batch = tfr.Dataset(path, SCHEMA).steps({"steps/image": [-1, 0], "steps/action": range(8)})[:4]
    assert batch["steps/image"].shape == (4, 2, 4, 4, 3)
    assert batch["steps/action"].shape == (4, 8, 2, 3)
    assert batch["steps/action:is_pad"].dtype == batch["steps/done"].dtype == bool
    assert batch["steps/force"].shape == (4, 3)


@pytest.mark.parametrize("declared", [True, False])
def test_feature_lists_have_steps(tmp_path, declared):
    schema = tfr.Schema(
        {"id": SCHEMA["id"]},
        {"pose": tfr.FixedLenSequenceFeature([2], "float32"), "words": Ragged("string")},
    )
    episodes = [
        {"id": n, "pose": np.arange(2.0 * n).reshape(n, 2), "words": [[b"a"] * k for k in range(n)]}
        for n in (3, 1, 4)
    ]
    write(tmp_path / "x", episodes, schema)
    whole, offsets = tfr.Dataset(tmp_path / "x", schema if declared else None), {"words": [1, 0]}
    assert builtins(whole.steps(offsets)) == sliced(whole, offsets, ["pose", "words"])


def test_episodes_of_a_fixed_length_under_another_prefix(tmp_path):
    schema = {"t/x": tfr.FixedLenFeature([2, 3], "int32"), "tx": SCHEMA["id"]}
    write(tmp_path / "x", [{"t/x": np.arange(6), "tx": 9}, {"t/x": np.arange(9), "tx": 9}])
    episodes = tfr.Dataset(tmp_path / "x", schema)
    steps = episodes.select([0]).steps(prefix="t")
    assert builtins(steps) == [{"t/x": [0, 1, 2], "tx": 9}, {"t/x": [3, 4, 5], "tx": 9}]
    with pytest.raises(tfr.SchemaError, match=r"record 1.*'t/x' has 9 values"):
        episodes.steps(prefix="t")


def test_compressed_episodes_and_a_transform_of_steps(tmp_path):
    path = write_episodes(tmp_path / "x.tfrecord.gz", [2, 3])
    steps = tfr.Dataset(path, SCHEMA, transform=lambda step: bool(step["steps/done"])).steps()
    assert list(steps) == [False, True, False, False, True]


def test_a_step_reads_its_own_bytes_and_a_filter_those_of_its_keys(tmp_path, bytes_read):
    schema = {"steps/blob": Ragged("string"), "steps/n": Ragged("int64")}
    write(tmp_path / "x", [{"steps/blob": [bytes(5000)] * 40, "steps/n": np.arange(40)}])
    steps = tfr.Dataset(tmp_path / "x", schema).steps()
    bytes_read.clear()
    assert steps[7]["steps/n"] == 7 and 5000 < sum(bytes_read) < 5010
    bytes_read.clear()
    later = steps.select(slice(20, None))
    assert len(later.filter(lambda batch: batch["steps/n"] % 2, keys=["steps/n"])) == 10
    assert sum(bytes_read) == 20


def test_no_changed_byte_gives_a_wrong_value(tmp_path):
    # A change near either end of a file is noticed sooner, as a change of the whole file.
    path = write_episodes(tmp_path / "x", [200, 2, 200])
    data, status, middle = path.read_bytes(), path.stat(), tfr.Dataset(path, bytes)[1]
    steps = tfr.Dataset(path, SCHEMA).select([1]).steps()
    expected, messages = builtins(steps), set()
    for position in range(data.index(middle), data.index(middle) + len(middle), 3):
        with open(path, "r+b") as file:
            file.write(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        try:
            assert builtins(steps) == expected
        except tfr.CorruptRecordError as error:
            messages.add((error.path, error.record, error.key))
    assert {(str(path), 1, key) for key in ("id", "steps/image", "steps/action")} <= messages


def test_the_first_pass_checks_checksums(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)
    with pytest.raises(tfr.CorruptRecordError, match="record 2"):
        tfr.Dataset(path, SCHEMA).steps()
    with pytest.warns(UserWarning, match="skipped"):
        assert len(tfr.Dataset(path, SCHEMA, on_error="skip").steps()) == 4


def test_a_kept_index_serves_other_offsets_without_a_pass(path, tmp_path, bytes_read):
    def steps(**options):
        return tfr.Dataset(path, SCHEMA, cache_dir=tmp_path / "cache").steps(**options)

    expected = builtins(steps())
    bytes_read.clear()
    again = steps(offsets={"steps/count": [0, 1]})
    assert not bytes_read and len(again) == 9
    (stored,) = (tmp_path / "cache").iterdir()
    whole = stored.read_bytes()
    for damaged in b"", whole[:-30], whole[:600] + bytes(20) + whole[620:]:
        stored.write_bytes(damaged)
        assert builtins(steps()) == expected


def test_a_stale_index_is_noticed_though_size_and_time_are_kept(tmp_path):
    path, schema = tmp_path / "x", {"steps/a": Ragged("int64")}
    for values in [300, 300], [1, 2, 3, 4]:
        write(path, [{"steps/a": values}])
        os.utime(path, ns=(0, 0))
        steps = tfr.Dataset(path, schema, cache_dir=tmp_path / "cache").steps()
        assert steps[:]["steps/a"].tolist() == values


def counts_of_steps(folder):
    steps = tfr.Dataset(folder / "data", SCHEMA, cache_dir=folder / "cache").steps()
    return steps[:]["steps/count"].tolist()


def test_processes_fill_one_cache_together(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(12):
        write_episodes(tmp_path / "data" / f"{number:02}.tfrecord", [2, 3], 2 * number)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = list(pool.map(counts_of_steps, [tmp_path] * 2))
    expected = tfr.load(tmp_path / "data", SCHEMA)["steps/count"].values.tolist()
    assert results == [expected] * 2 and len(list((tmp_path / "cache").iterdir())) == 12


@pytest.mark.parametrize("schema", [None, ["steps/action"]])
def test_an_inferred_schema_cannot_divide_a_flat_list(tmp_path, schema):
    write(tmp_path / "x", [{"steps/action": np.ones((n, 7), np.float32)} for n in (10, 5)])
    with pytest.raises(tfr.SchemaError, match=r"needs a schema.*'steps/action'"):
        tfr.Dataset(tmp_path / "x", schema).steps()
    schema = {"steps/action": tfr.FixedLenSequenceFeature([7], "float32")}
    assert tfr.Dataset(tmp_path / "x", schema).steps()[:]["steps/action"].shape == (15, 7)


def test_feature_lists_need_no_schema(tmp_path):
    path = write_uneven(tmp_path, 3)
    assert tfr.Dataset(path).steps()[:]["frames"].to_list() == [[1, 0.5], [2, 0.5], [2, 0.5]]


def test_keys_that_disagree_are_named_with_their_episode(tmp_path):
    schema = dict.fromkeys(["steps/a", "steps/b"], Ragged("int64"))
    write(tmp_path / "x", [{"steps/a": [1] * n, "steps/b": [1, 2]} for n in (2, 2, 3)])
    message = r"x, record 2.*3 steps in 'steps/a'; 2 steps in 'steps/b'.*shape"
    with pytest.raises(tfr.SchemaError, match=message):
        tfr.Dataset(tmp_path / "x", schema).steps()


def test_an_unusual_encoding_is_refused_with_a_remedy_that_works(tmp_path):
    unpacked = bytes.fromhex("0a130a110a0773746570732f6112061a0408050806")
    assert Example.FromString(unpacked).features.feature["steps/a"].int64_list.value == [5, 6]
    with tfr.Writer(tmp_path / "x") as writer:
        writer.write(unpacked)
    schema = {"steps/a": Ragged("int64")}
    with pytest.raises(tfr.SchemaError, match=r"record 0.*rows of read"):
        tfr.Dataset(tmp_path / "x", schema).steps()
    write(tmp_path / "y", tfr.read(tmp_path / "x"))
    assert tfr.Dataset(tmp_path / "y", schema).steps()[:]["steps/a"].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.steps({"steps/acton": [0]}), tfr.SchemaError, "mean 'steps/action'"),
        (lambda d: d.steps({"id": [0]}), tfr.SchemaError, "keys that have steps are"),
        (lambda d: d.steps({"steps/action": 8}), TypeError, "list of ints"),
        (lambda d: d.steps({"steps/action": []}), ValueError, "at least one"),
        (lambda d: d.steps([0, 1]), TypeError, "dict from keys"),
        (lambda d: d.steps(prefix="frames"), tfr.SchemaError, "no key under 'frames/'"),
        (lambda d: d.steps().steps(), TypeError, "steps already"),
    ],
)
def test_bad_arguments(path, call, error, message):
    with pytest.raises(error, match=message):
        call(tfr.Dataset(path, SCHEMA))


def test_a_feature_of_the_whole_episode_under_the_prefix_is_refused(path):
    with pytest.raises(tfr.SchemaError, match=r"'steps/image'.*sequence=True"):
        tfr.Dataset(path, {"steps/image": tfr.ImageFeature()}).steps()


def test_steps_of_a_real_rlds_dataset(corpus):
    folder = corpus / "tfds-rlds-bridge"
    episodes = tfr.Dataset(folder, schema := tfr.schema_from_tfds(folder)).select([0, -1])
    offsets = {"steps/action": range(8), "steps/observation/state": [-1, 0]}
    keys = [key for key in schema if key.startswith("steps/")]
    assert builtins(episodes.steps(offsets)) == sliced(episodes, offsets, keys)


def test_remote_steps_are_fetched_by_range(tmp_path):
    pytest.importorskip("aiohttp")
    path, offsets = write_episodes(tmp_path / "a", [90, 70]), {"steps/action": range(3)}
    local, numbers = tfr.Dataset(path, SCHEMA).steps(offsets), [159, 3, 89]
    with serving() as server:
        server.files["/a"] = path.read_bytes()
        for most_bytes in 2.1 * path.stat().st_size, 0.1 * path.stat().st_size:
            steps = tfr.Dataset(server.url + "/a", SCHEMA, cache_dir=tmp_path / "cache").steps(
                offsets
            )
            assert server.traffic()[1] < most_bytes
            tfr.build_index(path)
            server.files["/a.idx"] = (tmp_path / "a.idx").read_bytes()
        assert plain(steps[numbers]) == plain(local[numbers])
        assert server.traffic()[1] < 0.05 * path.stat().st_size
