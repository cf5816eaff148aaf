"""gcsfs, adlfs and huggingface_hub, against the servers of `services.py`."""

import gzip
import os
import pickle
import socket
import ssl
import subprocess
import sys
import time

import pytest
import trustme
from services import SCHEMA, AzureBlobs, GoogleStorage, Hub, content

import tfrecord_lite as tfr

ROOTS = {
    "gs://b": "gcs",
    "az://box": "azure",
    "abfss://box@team.dfs.core.windows.net": "azure",
    "hf://datasets/team/data": "hub",
}


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A client that loses its endpoint falls back on the real service, which must not be asked."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host == "127.0.0.1", f"a request for {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")  # Or gcsfs looks for a metadata server.
    import aiohttp.connector

    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    # aiohttp has read that variable already, as it was imported.
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", ssl.create_default_context())
    with GoogleStorage(tls) as service:
        yield service


@pytest.fixture
def azure():
    with AzureBlobs() as service:
        yield service


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import constants

    with Hub() as service:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield service


@pytest.fixture(params=ROOTS)
def store(request):
    service = request.getfixturevalue(ROOTS[request.param])
    service.root = request.param
    return service


def put_shards(service, count):
    names = [f"d/train-{number:05}-of-{count:05}" for number in range(count)]
    for number, name in enumerate(names):
        service.put(name, content(10 * number))
    return names


@pytest.mark.parametrize("source", ["d", "d/", "d/train-*", "d/train@20", "*/t*", "d/**"])
def test_shards_are_found_with_a_few_requests(store, source):
    put_shards(store, 20)
    assert store.ids(f"{store.root}/{source}") == list(range(200))
    downloads = store.seen.pop("download", 0) + store.seen.pop("resolve", 0)
    del store.seen["bytes"], store.seen["cdn"]
    # A pattern that spans folders does not show whether there are indexes, so they are asked for.
    if source not in ("*/t*", "d/**"):
        assert downloads <= 20 + 2 and store.seen.total() <= 9


def test_the_root_is_a_folder(store):
    store.put("a", content(0))
    store.put("empty", b"")
    assert store.ids(store.root) == store.ids(f"{store.root}/") == list(range(10))
    assert store.ids([f"{store.root}/empty", f"{store.root}/a"]) == list(range(10))
    with pytest.raises(FileNotFoundError, match="missing"):
        store.ids(f"{store.root}/missing")


@pytest.mark.parametrize("source", ["d", "d/a"])
def test_a_replaced_file_is_noticed_at_no_cost(store, source):
    store.put("d/a", content(10))
    dataset = store.dataset(f"{store.root}/{source}")
    store.seen.clear()
    assert dataset[3]["id"] == 13
    assert store.seen.keys() <= {"download", "resolve", "cdn", "bytes"}
    assert store.seen["bytes"] == len(content(13, 1))
    store.put("d/a", content(20))
    for each in dataset, pickle.loads(pickle.dumps(dataset)):
        with pytest.raises(tfr.CorruptRecordError, match="/d/a: the file has changed"):
            each[3]


def test_a_copy_is_used_again_until_its_file_is_replaced(store, tmp_path):
    for first in 10, 20:
        store.put("d/a", gzip.compress(content(first, 10, 1000), 0))
        assert store.dataset(f"{store.root}/d", cache_dir=tmp_path / "cache")[0]["id"] == first
        assert store.dataset(f"{store.root}/d/a", cache_dir=tmp_path / "cache")[0]["id"] == first
        assert len(list((tmp_path / "cache").glob("*.tfrecord"))) == first // 10


def test_a_pass_downloads_each_byte_once(store):
    store.put("d/a", data := content(0, 300, 20_000))
    assert store.ids(f"{store.root}/d") == list(range(300))
    assert store.seen["bytes"] == len(data)


@pytest.mark.parametrize("store", ["gs://b", "az://box"], indirect=True)
@pytest.mark.parametrize("cache_control", ["", "no-transform"])
@pytest.mark.parametrize("source", ["d", "d/a"])
def test_an_object_with_a_content_encoding_is_read_whole(store, source, cache_control):
    stored = gzip.compress(content(0, 100, 10_000), 0)
    store.put("d/a", stored, encoding="gzip", cache_control=cache_control)
    for compression in "auto", "gzip":
        assert store.ids(f"{store.root}/{source}", compression=compression) == list(range(100))
    assert store.dataset(f"{store.root}/{source}")[99]["id"] == 99


def test_new_metadata_is_no_change(gcs):
    gcs.put("a", content(0))
    dataset = gcs.dataset("gs://b/a")
    gcs.objects["a"].metageneration += 1
    assert dataset[5]["id"] == 5


@pytest.mark.parametrize("status", [401, 403])
def test_one_object_needs_no_right_to_list_and_logs_nothing(gcs, caplog, status):
    gcs.put("d/a", content(0))
    gcs.refuses_listing = status
    assert gcs.ids("gs://b/d/a") == list(range(10))
    assert not caplog.records and not gcs.seen["list"]
    with pytest.raises(PermissionError, match="gs://b/d"):
        gcs.ids("gs://b/d/")


def test_the_requester_can_pay(gcs):
    gcs.put("a", content(0))
    gcs.needs_project, gcs.options["requester_pays"] = True, "project"
    assert gcs.ids("gs://b/a") == list(range(10))


FORKING = """
import sys
import gcsfs
from tfrecord_lite.torch import TFRecordLoader

options = {"token": "anon", "endpoint_url": sys.argv[1]}
cached = {"gs": options, "simplecache": {"cache_storage": sys.argv[2]}}
for source, given in ("gs://b/d", options), ("simplecache::gs://b/d/*", cached):
    loader = TFRecordLoader(
        source, ["id"], batch_size=10, num_workers=2, multiprocessing_context="fork",
        max_cache_bytes=0, storage_options=given, timeout=60,
    )
    assert sorted(int(n) for batch in loader for n in batch["id"].flatten()) == list(range(40))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_workers_read_from_gcs(gcs, tmp_path):
    put_shards(gcs, 4)
    command = [sys.executable, "-c", FORKING, gcs.options["endpoint_url"], tmp_path / "cache"]
    subprocess.run(command, check=True, timeout=180)


def test_a_list_of_hub_files_takes_one_listing(hub):
    urls = [f"hf://datasets/team/data/{name}" for name in put_shards(hub, 100)]
    assert hub.ids(urls) == list(range(1000))
    assert hub.seen["api"] <= 2 and hub.seen["resolve"] == 100


def test_an_indexed_hub_dataset_reads_little(hub, tmp_path):
    (tmp_path / "a").write_bytes(content(0, 100, 20_000))
    tfr.build_index(tmp_path / "a")
    for name in "a", "a.idx":
        hub.put(name, (tmp_path / name).read_bytes())
    assert hub.dataset("hf://datasets/team/data/a")[55]["id"] == 55
    assert hub.seen["bytes"] < 30_000


def test_the_hub_gets_the_token_and_its_rate_limit_is_obeyed(hub, monkeypatch):
    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    hub.put("a", content(0))
    hub.options["token"], url = "hf_dummy", "hf://datasets/team/data/a"
    hub.refusals = [(429, {"RateLimit": '"resolvers";r=0;t=123'})]
    assert tfr.load(url, SCHEMA, storage_options=hub.options)["id"].tolist() == list(range(10))
    assert len(pauses) == 1 and 123 <= pauses[0] < 124
    assert hub.authorizations == {"Bearer hf_dummy"}
    hub.refusals = [(403, {"X-Error-Message": "This dataset is gated."})]
    with pytest.raises(PermissionError, match=r"data/a: .* is gated"):
        hub.ids(url)
