"""Everything that can name the files to read."""

import gzip
import io
import os
import threading

import pytest
from support.http_server import serving
from support.messages import Trickle
from support.wire import numbered

import tfrecord_lite as tfr


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names, data=None):
    """Files of one record each, numbered in the order given."""
    for number, name in enumerate(names):
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(numbered(1, number) if data is None else data)


def ids(source, **options):
    return [int(record["id"][0]) for record in tfr.read(source, **options)]


def test_paths_in_every_spelling(tmp_path):
    class ReadablePath:
        def __fspath__(self):
            return "a"

        def read(self):
            return "the whole file"

    make("a")
    assert ids(["a", b"a", tmp_path / "a", ReadablePath()]) == [0] * 4


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    make("home/d/a")
    make("home/d/label.labels.txt", data=b"cat\n")
    described = b'{"featuresDict": {"features": {"label": {"classLabel": {}}}}}'
    make("home/d/features.json", data=described)
    assert ids(["~/d", "~/d/a", "~/d/*"]) == [0, 0, 0]
    assert list(tfr.schema_from_tfds("~/d")) == ["label"]
    assert tfr.class_names("~/d") == {"label": ["cat"]}
    tfr.build_index("~/d/a")
    assert len(tfr.Dataset("~/d/a", index="~/d/a.idx", cache_dir="~/cache")) == 1
    assert os.listdir() == ["home"]


def test_a_list_keeps_its_order_and_matches_are_sorted():
    make("d/c", "d/a", "d/b", "e/deep/z")
    assert ids("d") == ids("d/*") == ids({"d/c", "d/b", "d/a"}) == [1, 2, 0]
    assert ids(["d/c", ("d/[ab]", io.BytesIO(numbered(1, 9))), "e/**"]) == [0, 1, 2, 9, 3]


def test_a_path_that_exists_is_no_pattern():
    make("a[1]", "a1", "b@2", "runs[1]/x.rec", "runs1/x.rec", "runs[1]/s-00000-of-00001")
    assert ids(["a[1]", "b@2", "runs[1]/*.rec", "runs[1]/s@1"]) == [0, 2, 3, 5]


@pytest.mark.parametrize("source", ["absent", "absent*", "absent@3", "empty", "", []])
def test_no_match_is_an_error_at_the_call(source):
    os.mkdir("empty")
    with pytest.raises(FileNotFoundError):
        tfr.read(source)


@pytest.mark.parametrize(
    ("source", "advice"),
    [("trian", "Did you mean 'train'"), ("test", "'test@1'"), ("data", "folders 'inner'")],
)
def test_a_near_miss_gets_advice(source, advice):
    make("train", "test-00000-of-00001", "data/inner/a")
    with pytest.raises(FileNotFoundError, match=advice):
        tfr.read(source)


@pytest.mark.parametrize("source", ["d", "d/*"])
def test_what_is_not_data_is_passed_over(source):
    make("d/a.tfrecord", "d/_train", "d/named.txt", "d/.a.partial", "d/inner/b")
    make("d/_SUCCESS", data=b"")
    make(
        "d/b.idx",
        "d/b.index",
        "d/b.index.npz",
        "d/features.json",
        "d/README",
        "d/map.pbtxt",
        data=b"some text",
    )
    assert ids(source) == [1, 0, 2]


def test_shards_by_count():
    make("t-00000-of-00002", "t-00001-of-00002", "t-00000-of-00001", "t-x-00000-of-00002")
    make("z-00000-of-00001.gz", data=gzip.compress(numbered(1, 7)))
    assert ids("t@2") == [0, 1]
    assert ids(["z@1", "z@1.gz", "z.gz@1"]) == [7] * 3


@pytest.mark.parametrize("source", ["d[1]", "d[1]/t@3"])
def test_a_missing_shard_is_an_error_that_gives_a_glob(source):
    make("d[1]/t-00000-of-00003", "d[1]/t-00002-of-00003")
    with pytest.raises(FileNotFoundError, match="t-00001-of-00003") as raised:
        tfr.read(source)
    assert isinstance(raised.value, tfr.TFRecordError)
    assert ids(str(raised.value).split("'")[-2]) == [0, 1]


@pytest.mark.parametrize("status", [400, 403, 404])
@pytest.mark.parametrize("query", ["", "?token=1"])
def test_shards_on_a_server_that_cannot_list(status, query):
    pytest.importorskip("aiohttp")
    with serving() as server:
        server.files = {f"/d/t-0000{n}-of-00002.rec": numbered(1, n) for n in range(2)}
        server.files["/d/u-00000-of-00002"] = numbered(1)
        server.on_request = lambda _, path, __: (status, {}) if path in ("/d", "/d/") else None
        assert (
            ids([f"{server.url}/d/{name}{query}" for name in ("t@2.rec", "t.rec@2")]) == [0, 1] * 2
        )
        for name, problem in ("u@2", "missing 1 of 2"), ("v@2", "No shard such as"):
            with pytest.raises(FileNotFoundError, match=problem) as caught:
                ids(f"{server.url}/d/{name}{query}")
            assert "token" not in str(caught.value)


def test_splits():
    make("d/set-train.tfrecord-00000-of-00001", "d/set-test.tfrecord-00000-of-00001")
    make("d/dataset_info.json", data=b"{}")
    assert (ids("d", split="train"), ids("d", split="test")) == ([0], [1])
    for options in ({}, {"split": "valid"}):
        with pytest.raises(tfr.TFRecordError, match="'test' and 'train'"):
            tfr.read("d", **options)


def test_several_splits_take_one_listing(monkeypatch):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    for number, split in enumerate(["train", "test"]):
        memory.pipe(f"/listed/set-{split}.tfrecord-00000-of-00001", numbered(2, 2 * number))
    listed, ls = [], type(memory).ls
    monkeypatch.setattr(type(memory), "ls", lambda *a, **k: listed.append(a[1]) or ls(*a, **k))
    assert ids("memory://listed", split="test+train[1:]+train[:1]") == [2, 3, 1, 0]
    assert listed == ["/listed"]


class OnlyRead:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


@pytest.mark.parametrize("wrap", [io.BytesIO, OnlyRead, lambda data: Trickle(data, 1)])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_file_objects(wrap, compress):
    data = compress(numbered(30))
    assert ids(wrap(data)) == ids(wrap(data), schema=["id"]) == list(range(30))
    batches = tfr.read_batches(wrap(data), batch_size=20, sample=5)
    assert [batch["id"].tolist() for batch in batches] == [list(range(20)), list(range(20, 30))]


def test_a_file_object_is_read_from_where_it_stands_and_stays_open():
    make("a", data=b"junk" + numbered(3))
    with open("a", "rb") as file:
        file.seek(4)
        assert tfr.count_records(file) == 3
        assert list(tfr.infer_schema(file)) == ["id"]
        assert ids(file, epochs=2) == [0, 1, 2] * 2
        assert not file.closed


def test_a_stream_cannot_give_two_epochs():
    with pytest.raises(ValueError, match="only once"):
        tfr.read(Trickle(numbered(3), 9), epochs=2)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=make, args=["pipe"], kwargs={"data": numbered(5)}, daemon=True).start()
    (batch,) = tfr.read_batches("pipe", batch_size=9)
    assert batch["id"].tolist() == list(range(5))


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (io.StringIO(), "binary mode"),
        (numbered(1), "BytesIO"),
        (bytearray(numbered(1)), "BytesIO"),
        (None, "a source is"),
    ],
    ids=["text", "bytes", "bytearray", "None"],
)
def test_what_is_no_source(source, advice):
    with pytest.raises(TypeError, match=advice):
        tfr.read(source)


def test_changing_folder_after_the_call():
    make("a", "d/a")
    records = tfr.read("a")
    os.chdir("d")
    assert next(records)["id"].tolist() == [0]
