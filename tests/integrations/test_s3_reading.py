"""Reading through s3fs from a moto server."""

import gzip
import io
import pickle
import time
import zipfile

import numpy as np
import pytest

import tfrecord_lite as tfr

SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}


def content(first, count=10, padding=0):
    with tfr.Writer(file := io.BytesIO()) as writer:
        ids = np.arange(first, first + count)
        writer.write_batch({"id": ids, "padding": [bytes(padding)] * count})
    return file.getvalue()


def ids(s3, key):
    return tfr.load(s3.url(key), SCHEMA, storage_options=s3.storage_options)["id"].tolist()


def raises_changed():
    return pytest.raises(tfr.CorruptRecordError, match="/d/a: the file has changed")


class Gate:
    """Stands before moto, to note each request and refuse some as S3 would."""

    def __init__(self):
        self.requests, self.refuse = [], lambda request: None


@pytest.fixture
def gate(s3, monkeypatch):
    from moto.server import DomainDispatcherApplication
    from werkzeug import Request, Response

    gate, serve = Gate(), DomainDispatcherApplication.__call__

    def guarded(application, environ, start_response):
        gate.requests.append(request := Request(environ))
        if not (refusal := gate.refuse(request)):
            return serve(application, environ, start_response)
        status, code = refusal
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
        return Response(body, status, {"Retry-After": "17"})(environ, start_response)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", guarded)
    return gate


@pytest.mark.parametrize("source", ["d", "d/", "d/*", "**"])
def test_a_later_call_sees_new_and_replaced_objects(s3, source):
    s3.put("d/a", content(0, 2))
    assert ids(s3, source) == [0, 1]
    s3.put("d/b", content(2, 1))
    assert ids(s3, "d/b") == [2]
    assert ids(s3, source) == [0, 1, 2]
    s3.put("d/a", content(7, 3))
    assert ids(s3, "d/a") == [7, 8, 9]
    s3.put("d/c", content(3, 1))
    assert ids(s3, source) == [7, 8, 9, 2, 3]


@pytest.mark.parametrize("source", ["d", "d/", "d/*", "d/**"])
def test_folder_markers_are_not_files(s3, source):
    for marker in "d/", "d/inner/", "d/other_$folder$":
        s3.put(marker, b"")
    with pytest.raises(FileNotFoundError):
        ids(s3, source)
    s3.put("d/a", content(0))
    dataset = tfr.Dataset(s3.url(source), storage_options=s3.storage_options)
    assert repr(dataset) == "<Dataset of 10 records in 1 file>"


@pytest.mark.parametrize("new", [content(20), content(20, 2)], ids=["same size", "shorter"])
def test_ranges_are_checked_for_their_version_at_no_cost(s3, gate, new):
    s3.put("d/a", content(10))
    dataset = tfr.Dataset(s3.url("d"), SCHEMA, storage_options=s3.storage_options)
    s3.put("d/a", content(10))  # The same bytes are the same version.
    gate.requests.clear()
    assert dataset[[1, 5, 9]]["id"].tolist() == [11, 15, 19]
    assert [request.method for request in gate.requests] == ["GET"] * 3
    s3.put("d/a", new)
    for each in dataset, pickle.loads(pickle.dumps(dataset)):
        with raises_changed():
            each[[5, 9]]


def test_a_stream_does_not_go_on_in_another_version(s3, monkeypatch):
    monkeypatch.setattr("tfrecord_lite.storage.fetching._MAX_ALLOWANCE_BYTES", 1 << 20)
    s3.put("d/a", content(200, 150, 100_000))
    assert ids(s3, "d/a") == list(range(200, 350))
    records = tfr.read(s3.url("d/a"), SCHEMA, storage_options=s3.storage_options)
    seen = [next(records)["id"]]
    s3.put("d/a", content(500, 150, 100_000))
    with raises_changed():
        seen.extend(record["id"] for record in records)
    assert max(seen) < 350


def test_a_version_aware_file_system_keeps_the_old_records(s3):
    s3.client.put_bucket_versioning(Bucket=s3.bucket, VersioningConfiguration={"Status": "Enabled"})
    s3.put("d/a", content(10))
    options = {**s3.storage_options, "version_aware": True}
    dataset = tfr.Dataset(s3.url("d/a"), SCHEMA, storage_options=options)
    s3.put("d/a", content(20))
    assert dataset[3]["id"] == 13


def test_more_files_stream_at_once_than_boto_has_connections(s3):
    for number in range(16):
        s3.put(f"d/{number}", gzip.compress(content(10 * number)))
    batch = tfr.load(s3.url("d"), SCHEMA, shuffle_buffer=8, storage_options=s3.storage_options)
    assert sorted(batch["id"]) == list(range(160))


def test_one_object_is_read_without_permission_to_list(s3, gate):
    s3.put("d/a", content(0, 3))
    gate.refuse = lambda request: "list-type" in request.args and (403, "AccessDenied")
    assert ids(s3, "d/a") == [0, 1, 2]
    assert tfr.Dataset(s3.url("d/a"), storage_options=s3.storage_options)[2]["id"] == 2
    for source in "", "d", "d/", "d/*":
        with pytest.raises(PermissionError, match=s3.bucket):
            ids(s3, source)


@pytest.mark.parametrize("call", ["list", "head", "get"])
@pytest.mark.parametrize("refusal", [(429, "TooManyRequests"), (503, "ServiceUnavailable")])
def test_a_busy_store_is_waited_for(s3, gate, monkeypatch, call, refusal):
    s3.put("d/a", content(0, 3))
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)

    def refuse(request):
        kind = "list" if "list-type" in request.args else request.method.lower()
        return kind == call and len(pauses) < 5 and refusal

    gate.refuse = refuse
    # Boto's own attempts would really sleep.
    s3.storage_options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    assert ids(s3, "d/" if call == "list" else "d/a") == [0, 1, 2]
    assert len(pauses) == 5 and min(pauses) >= 17


def test_an_empty_object_holds_no_records(s3):
    s3.put("d/a", b"")
    s3.put("d/b", content(0, 2))
    assert ids(s3, "d") == [0, 1]


def test_chained_urls_reach_the_store(s3, tmp_path):
    s3.put("d/a", content(0, 2))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner/a", content(0, 2))
    s3.put("d.zip", file.getvalue())
    options = {"s3": s3.storage_options, "simplecache": {"cache_storage": str(tmp_path)}}
    for url in f"zip://inner::{s3.url('d.zip')}", f"simplecache::{s3.url('d/*')}":
        own = {name: value for name, value in options.items() if name in url}
        assert tfr.Dataset(url, SCHEMA, storage_options=own)[[1, 0]]["id"].tolist() == [1, 0]


def requested_bytes(gate):
    """What the requests for objects have asked for. One with no range would fail here."""
    reads = [each for each in gate.requests if each.method == "GET" and "/d/" in each.path]
    return sum(stop - start for each in reads for start, stop in each.range.ranges)


@pytest.mark.parametrize("source", ["d", "d/train*", "d/train@4"])
def test_an_indexed_dataset_costs_little_more_than_its_indexes(s3, gate, source):
    options = {"storage_options": s3.storage_options}
    with tfr.Writer(s3.url("d/train"), shards=4, index=True, **options) as writer:
        writer.write_batch({"id": np.arange(400), "padding": [bytes(20_000)] * 400})
    gate.requests.clear()
    dataset = tfr.Dataset(s3.url(source), SCHEMA, **options)
    assert len(gate.requests) <= 3 * 4 + 5  # Three for each shard, and some to find the shards.
    assert requested_bytes(gate) < 4 * 3000
    gate.requests.clear()
    assert dataset[105]["id"] == 21
    assert len(gate.requests) == 1 and requested_bytes(gate) < 20_100


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_pass_downloads_each_byte_once(s3, gate, shuffle):
    files = [content(100 * number, 100, 20_000) for number in range(4)]
    for number, data in enumerate(files):
        s3.put(f"d/{number}", data)
    gate.requests.clear()
    found = tfr.load(s3.url("d"), SCHEMA, shuffle=shuffle, storage_options=s3.storage_options)
    assert sorted(found["id"]) == list(range(400))
    assert 0 <= requested_bytes(gate) - sum(map(len, files)) < 100  # A look at the first bytes
    assert len(gate.requests) <= 10 * len(files)
