"""fsspec's memory file system, and an HTTP server on loopback that can drop its connections."""

import gc
import gzip
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from stored_form import parsed, records_in, varied
from wire import flipped, numbered, unframed

import tfrecord_lite as tfr
from tfrecord_lite.files import remote

fsspec = pytest.importorskip("fsspec")
RECORDS = numbered(5000)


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


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        server, body = self.server, self.answer()
        if server.drops and len(body) > server.drop_after:
            server.drops -= 1
            body = body[: server.drop_after]
        server.sent += len(body)
        self.wfile.write(body)

    def answer(self):
        body = self.server.files.get(self.path.partition("?")[0])
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if self.headers.get("Authorization") != self.server.password:
            status, body = 403, b""
        elif body is None:
            status, body = 404, b""
        elif wanted and self.server.takes_ranges:
            status, body = 206, body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
        else:
            status = 200
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(remote, "_FIRST_PAUSE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"/a": RECORDS, "/a.gz": gzip.compress(RECORDS, 1)}
        server.drops, server.drop_after, server.sent = 0, 9000, 0
        server.takes_ranges, server.password = True, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
    gc.collect()  # A connection that was left open warns now, and not in some later test.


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
