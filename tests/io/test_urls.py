"""fsspec's memory file system, and an HTTP server on loopback that can drop its connections."""

import gzip
import io
import json
import socket
import tarfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from itertools import islice

import numpy as np
import pytest
from support.http_server import serving
from support.stored_form import parsed, records_in, varied
from support.wire import flipped, numbered, unframed

import tfrecord_lite as tfr

fsspec = pytest.importorskip("fsspec")
RECORDS = numbered(5000)
# Two files whose records have the same sizes.
OLD, NEW = numbered(2000, 1000), numbered(2000, 5000)
SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    yield system
    system.store.clear()
    system.pseudo_dirs[:] = [""]


def ids(source, **options):
    return tfr.load(source, **options)["id"].tolist()


def test_shards_are_written_and_found_by_url(memory):
    for shards in 5, 2:
        with tfr.Writer("memory://data/t.tfrecord.gz", shards=shards, index=True) as writer:
            writer.write_batch({"id": np.arange(4)})
    assert writer.paths == [f"memory://data/t.tfrecord-0000{i}-of-00002.gz" for i in range(2)]
    assert len(memory.find("/data")) == 4
    assert len(unframed(gzip.decompress(memory.cat(writer.paths[0])))) == 2
    for source in "memory://data", "memory://data/*", "memory://data/t.tfrecord@2", writer.paths:
        assert ids(source) == [0, 2, 1, 3]
    assert tfr.Dataset("memory://data")[2]["id"] == 1


def test_errors_name_the_url(memory):
    memory.pipe("/d/bad", flipped(numbered(3), -5))
    with pytest.raises(tfr.CorruptRecordError, match=r"^memory://d/bad, record 2"):
        ids("memory://d/*")
    with pytest.raises(FileNotFoundError):
        ids("memory://d/other*")


@pytest.mark.parametrize("name", ["o.npz", "o.npy", "o.jsonl", "o.tfrecord"])
@pytest.mark.parametrize("shards", [None, 2])
def test_conversion_between_urls(memory, tmp_path, name, shards):
    memory.pipe({"/in/a": varied(3), "/in/b": varied(4)})
    with ThreadPoolExecutor(2) as executor:
        paths = tfr.convert("memory://in", f"memory://out/{name}", shards=shards, executor=executor)
    assert not [path for path in memory.find("/out") if "partial" in path]
    back = tfr.convert(paths, tmp_path / "back.tfrecord")
    assert records_in(*back) == parsed(unframed(varied(3) + varied(4)))
    with pytest.raises(FileExistsError):
        tfr.convert("memory://in", f"memory://out/{name}")


def test_remote_names_become_keys_and_none_is_dropped(memory, tmp_path):
    np.save(array := io.BytesIO(), [5])
    memory.pipe({"/y.npy": array.getvalue(), "/folder/12:30.npy": array.getvalue()})
    for source, key in ("y.npy", "y"), ("folder", "12:30"):
        paths = tfr.convert(f"memory://{source}", tmp_path / "out.tfrecord", overwrite=True)
        assert list(tfr.load(paths)) == [key]


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that would have been slept."""
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


@pytest.fixture
def server(pauses):
    pytest.importorskip("aiohttp")
    with serving() as server:
        server.files = {"/a": RECORDS, "/a.gz": gzip.compress(RECORDS, 1)}
        yield server


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_a_dropped_connection_is_picked_up(server, name, takes_ranges):
    server.drops, server.takes_ranges = 2, takes_ranges
    assert [row["id"][0] for row in tfr.read(f"{server.url}/{name}")] == list(range(5000))
    assert server.drops == 0


def test_a_connection_that_keeps_dropping_is_an_error(server):
    server.drops, server.takes_ranges = 100, False
    with pytest.raises(ConnectionError, match=f"{server.url}/a: reading failed"):
        tfr.count_records(f"{server.url}/a?signature=secret", on_error="skip")


def test_random_access_fetches_only_what_it_needs(server):
    frames = [len(payload) + 16 for payload in unframed(server.files["/a"])]
    lines = zip(np.cumsum([0, *frames]), frames, strict=False)
    server.files["/a.idx"] = "".join(f"{offset} {size}\n" for offset, size in lines).encode()
    dataset = tfr.Dataset(f"{server.url}/a", {"id": tfr.FixedLenFeature([], "int64")})
    server.sent, server.drops, server.drop_after = 0, 1, 10
    assert dataset[[4000, 7, 4001]]["id"].tolist() == [4000, 7, 4001]
    assert server.sent < 200


def test_random_access_without_an_index_or_ranges(server):
    server.takes_ranges = False
    assert tfr.Dataset([f"{server.url}/a", f"{server.url}/a.gz"])[[3, 9999]]["id"].tolist() == [
        3,
        4999,
    ]


def test_storage_options_reach_the_server(server):
    server.password = "open"
    for name in "a", "a?signature=secret":
        with pytest.raises(PermissionError, match=r"/a: the server refused access \(HTTP 403"):
            tfr.count_records(f"{server.url}/{name}")
    assert (
        tfr.count_records(f"{server.url}/a", storage_options={"headers": {"Authorization": "open"}})
        == 5000
    )


@pytest.mark.parametrize("name", ["b", "b?signature=secret"])
def test_a_missing_file_is_named_without_its_query(server, name):
    with pytest.raises(FileNotFoundError) as caught:
        tfr.count_records(f"{server.url}/{name}")
    assert caught.value.filename == f"{server.url}/b"


def raises_changed():
    return pytest.raises(tfr.CorruptRecordError, match="/a: the file has changed")


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize(
    ("header", "new"),
    [("ETag", NEW), ("Last-Modified", NEW), (None, NEW[:20000])],
    ids=["etag", "time", "size"],
)
def test_a_download_does_not_resume_in_another_version(server, header, new, takes_ranges):
    server.files, server.files_after_drop, server.drops = {"/a": OLD}, {"/a": new}, 1
    server.version_header, server.takes_ranges = header, takes_ranges
    with raises_changed():
        tfr.load(f"{server.url}/a", SCHEMA, on_error="skip")


def test_each_range_is_checked_for_its_version_at_no_cost(server):
    server.files["/a"] = OLD
    dataset = tfr.Dataset(f"{server.url}/a", SCHEMA)
    server.requests.clear()
    assert dataset[[5, 500, 1500]]["id"].tolist() == [1005, 1500, 2500]
    assert server.requests == ["GET"] * 3
    server.files["/a"] = NEW
    with raises_changed():
        dataset[[5, 500]]
    assert ids(f"{server.url}/a")[0] == 5000


def test_a_change_is_found_on_other_file_systems(memory):
    memory.pipe("/d/a", OLD)
    dataset = tfr.Dataset("memory://d", SCHEMA)
    records = tfr.read("memory://d/a", SCHEMA, epochs=None)
    assert next(records)["id"] == dataset[0]["id"] == 1000
    memory.pipe("/d/a", NEW)
    with raises_changed():
        dataset[0]
    with raises_changed():
        list(islice(records, 100_000))


def test_more_than_a_hundred_files_stream_at_once(server):
    with tfr.Writer(file := io.BytesIO()) as writer:
        writer.write_batch({"id": np.arange(40), "padding": [bytes(50_000)] * 40})
    server.files["/a"] = file.getvalue()
    # With too few connections, this timeout turns a wait for ever into a failure.
    options = {"timeout": pytest.importorskip("aiohttp").ClientTimeout(connect=5)}
    sources = [
        tfr.read_records([f"{server.url}/a"] * 16, shuffle_buffer=64, storage_options=options)
        for _ in range(7)
    ]
    try:
        assert all(len(next(source)) > 50_000 for source in sources)
    finally:
        for source in sources:
            source.close()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("while_reading", [False, True])
def test_a_busy_server_is_waited_for(server, pauses, status, while_reading):
    dataset = tfr.Dataset(f"{server.url}/a", SCHEMA) if while_reading else None
    server.refusals = [(status, {})] * 8
    assert (dataset or tfr.Dataset(f"{server.url}/a", SCHEMA))[7]["id"] == 7
    assert len(pauses) == 8 and pauses == sorted(pauses) and sum(pauses) > 60


@pytest.mark.parametrize("form", ["seconds", "date", "RateLimit"])
def test_retry_after_is_obeyed(server, pauses, form):
    value = "45" if form == "seconds" else formatdate(time.time() + 45, usegmt=True)
    header = {form: '"api";r=0;t=45'} if form == "RateLimit" else {"Retry-After": value}
    server.refusals = [(429, header)]
    assert tfr.count_records(f"{server.url}/a") == 5000
    assert len(pauses) == 1 and 35 < pauses[0] < 46


@pytest.mark.parametrize(
    ("retry_after", "attempts", "words"),
    [("soon", 10, "still busy"), ("86400", 1, "a wait of 86,400 seconds")],
)
def test_a_server_that_stays_busy_is_an_error(server, retry_after, attempts, words):
    server.refusals = [(503, {"Retry-After": retry_after})] * 100
    with pytest.raises(ConnectionError, match=words):
        tfr.count_records(f"{server.url}/a?signature=secret")
    assert len(server.requests) == attempts


def text_of(error):
    """All that a log or an error tracker could show of the error and those behind it."""
    if error is None:
        return ""
    return f"{error} {error!r} {text_of(error.__cause__)} {text_of(error.__context__)}"


@pytest.mark.parametrize("status", [400, 403, 404, 500, 503])
@pytest.mark.parametrize("moment", ["look-up", "range", "stream", "archive"])
def test_no_error_shows_the_query_of_a_signed_url(server, status, moment):
    url = f"{server.url}/a?signature=secret"
    dataset, records = tfr.Dataset(url, SCHEMA), tfr.read_records(url)
    server.refusals = [(status, {})] * 100
    actions = {
        "look-up": lambda: tfr.count_records(url),
        "range": lambda: dataset[[1, 9]],
        "stream": lambda: next(records),
        "archive": lambda: tfr.count_records(f"zip://inner::{url}"),
    }
    expected = {403: PermissionError, 404: FileNotFoundError}.get(status, ConnectionError)
    with pytest.raises(expected, match=f"{server.url}/a") as caught:
        actions[moment]()
    assert "secret" not in text_of(caught.value)


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("where", ["local", "memory", "http"])
def test_members_of_an_archive_are_read(tmp_path, memory, server, kind, where):
    (tmp_path / "a").write_bytes(numbered(3))
    (tmp_path / "b").write_bytes(gzip.compress(numbered(2, 3)))
    path = tmp_path / f"d.{kind}"
    is_zip = kind == "zip"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED)
        if is_zip
        else tarfile.open(path, "w") as archive
    ):
        for name in "a", "b":
            (archive.write if is_zip else archive.add)(tmp_path / name, name)
    memory.pipe(f"/{path.name}", path.read_bytes())
    server.files[f"/{path.name}"] = path.read_bytes()
    outer = {"local": path, "memory": f"memory://{path.name}", "http": f"{server.url}/{path.name}"}[
        where
    ]
    assert ids(f"{kind}://a::{outer}") == [0, 1, 2]
    assert ids(f"{kind}://*::{outer}") == ids(f"{kind}://::{outer}") == [0, 1, 2, 3, 4]
    assert tfr.Dataset(f"{kind}://*::{outer}")[[4, 0, 2]]["id"].tolist() == [4, 0, 2]


@pytest.mark.parametrize("status", [500, 502, 504])
@pytest.mark.parametrize("while_reading", [False, True])
def test_an_outage_of_some_seconds_is_waited_out(server, pauses, status, while_reading):
    records = tfr.read_records(f"{server.url}/a") if while_reading else None
    server.on_request = lambda *_: sum(pauses) < 10 and (status, {})
    assert len(list(records or tfr.read_records(f"{server.url}/a"))) == 5000
    assert 10 < sum(pauses) < 30


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}], ids=["plain", "encoded"])
def test_a_server_that_cuts_every_response_is_read_to_the_end(server, headers):
    server.headers, server.drops, server.drop_after = headers, 10**6, 3000
    url = f"{server.url}/a.gz"
    assert ids(url, schema=SCHEMA) == list(range(5000))
    assert tfr.Dataset(url, SCHEMA)[4999]["id"] == 4999


@pytest.mark.parametrize("compression", ["auto", "gzip", ""])
def test_a_content_encoding_is_no_part_of_the_file(server, compression):
    server.headers = {"Content-Encoding": "gzip"}
    url = f"{server.url}/a.gz"
    assert ids(url, compression=compression) == list(range(5000))
    assert tfr.Dataset(url, compression=compression)[[4999, 2]]["id"].tolist() == [4999, 2]


def test_any_file_may_have_a_content_encoding(server, tmp_path):
    server.headers = {"Content-Encoding": "gzip"}
    server.files["/twice"] = gzip.compress(server.files["/a.gz"])
    server.files["/t.jsonl"] = gzip.compress(json.dumps({"id": 7}).encode())
    server.files["/cut"] = server.files["/a.gz"][:5000]
    assert tfr.count_records(f"{server.url}/twice") == 5000
    assert ids(tfr.convert(f"{server.url}/t.jsonl", tmp_path / "t.tfrecord")) == [7]
    with pytest.raises(tfr.CorruptRecordError, match=r"/cut: .* no valid gzip"):
        tfr.count_records(f"{server.url}/cut")


@pytest.mark.parametrize("is_redirected", [False, True])
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/x%3Dy?name=a%27b%2Fc%3B+d*&Signature=%7E",) * 2,
        ("/two words/100%?q=\N{EURO SIGN}", "/two%20words/100%25?q=%E2%82%AC"),
    ],
    ids=["signed", "not quoted"],
)
def test_a_url_is_quoted_only_where_it_must_be(server, is_redirected, given, sent):
    server.files[sent] = RECORDS
    location = {"Location": given.encode().decode("latin-1")}
    server.on_request = lambda method, path, first: path == "/moved" and (302, location)
    assert tfr.count_records(server.url + ("/moved" if is_redirected else given)) == 5000
    assert set(server.targets) - {"/moved", "/moved.idx"} == {sent}


def test_the_proxy_in_the_environment_is_used(server, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/a"
        server.files[url] = RECORDS
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", server.url)
        assert tfr.count_records(url) == 5000


@pytest.mark.parametrize(
    ("user", "sent"), [("me:secret", "bWU6c2VjcmV0"), ("secret", "c2VjcmV0Og==")]
)
def test_a_password_is_sent_and_never_shown(server, user, sent):
    server.password, root = f"Basic {sent}", server.url.replace("//", f"//{user}@")
    server.files["/bad"] = flipped(RECORDS, -5)
    assert tfr.count_records(f"{root}/a") == 5000
    for name in "bad", "missing", "missing*", "missing@2", "folder/":
        with pytest.raises((FileNotFoundError, tfr.CorruptRecordError)) as caught:
            tfr.count_records(f"{root}/{name}")
        assert "secret" not in text_of(caught.value)


def test_the_query_tells_copies_apart_but_a_new_signature_does_not(server, tmp_path):
    server.version_header, server.headers = None, {"ETag": '"of the script"'}
    for name, data in ("old", OLD), ("new", NEW):
        for signature in "12":
            server.files[f"/get?id={name}&X-Amz-Signature={signature}"] = data

    def first_id(name, signature):
        url = f"{server.url}/get?id={name}&X-Amz-Signature={signature}"
        return tfr.Dataset(url, SCHEMA, cache_dir=tmp_path)[0]["id"]

    assert (first_id("old", 1), first_id("new", 1)) == (1000, 5000)
    server.traffic()
    assert (first_id("old", 2), first_id("new", 2)) == (1000, 5000)
    assert server.sent < 1000


def test_a_copy_of_a_file_with_no_version_is_not_used_again(server, tmp_path):
    server.version_header = None
    for data, first in (OLD, 1000), (NEW, 5000):
        server.files["/b"] = gzip.compress(data, 0)
        assert tfr.Dataset(f"{server.url}/b", SCHEMA, cache_dir=tmp_path)[0]["id"] == first
