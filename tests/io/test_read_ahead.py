"""What reading remote files costs in requests and bytes, and what reading ahead must not change."""

import gzip
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from functools import cache
from itertools import count, islice

import pytest
from support.http_server import serving, wait_for_downloads
from support.wire import example, flipped, framed, ints, strings, unframed

import tfrecord_lite as tfr

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")
SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}
RECORDS, PADDING = 100, 20_000
MIB = 1 << 20


@cache
def shard(number, records=RECORDS):
    """By default 2 MB, which takes several requests at the start of a pass."""
    ids = range(number * records, (number + 1) * records)
    return framed(*(example({"id": ints(n), "padding": strings(bytes(PADDING))}) for n in ids))


def index_of(data):
    lines, offset = [], 0
    for payload in unframed(data):
        lines.append(b"%d %d\n" % (offset, len(payload) + 16))
        offset += len(payload) + 16
    return b"".join(lines)


@pytest.fixture
def server():
    with serving() as server:
        yield server


def publish(server, files, is_indexed=False):
    for number, data in enumerate(files):
        server.files[f"/{number}"] = data
        if is_indexed:
            server.files[f"/{number}.idx"] = index_of(data)
    return [f"{server.url}/{number}" for number in range(len(files))]


def shards(count):
    return list(map(shard, range(count)))


def ids(records):
    return [int(record["id"]) for record in records]


def ids_before(error_type, match, records):
    found = []
    with pytest.raises(error_type, match=match):
        found.extend(int(record["id"]) for record in records)
    return found


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("compress", [bytes, lambda data: gzip.compress(data, 0)])
@pytest.mark.parametrize("shuffle_buffer", [None, 50])
def test_a_pass_gives_what_local_files_give_and_downloads_them_once(
    server, tmp_path, takes_ranges, compress, shuffle_buffer
):
    files = [*map(compress, shards(6)), b"", compress(shard(300, 2))]
    paths = [tmp_path / str(number) for number in range(len(files))]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    server.takes_ranges, urls = takes_ranges, publish(server, files)
    options = {"shuffle_buffer": shuffle_buffer, "seed": 3} if shuffle_buffer else {}
    assert ids(tfr.read(urls, SCHEMA, **options)) == ids(tfr.read(paths, SCHEMA, **options))
    requests, sent = server.traffic()
    # Learning that the server ignores ranges takes a response or two, which are abandoned.
    assert sent <= sum(map(len, files)) + (1 if takes_ranges else 2 * len(files[1]))
    assert requests <= len(files) * (11 if takes_ranges else 4)


class Meeting:
    """Holds back the chosen requests until so many of them are open at once."""

    def __init__(self, size, is_chosen):
        self._size, self._is_chosen, self._arrivals = size, is_chosen, count(1)
        self._is_over, self.took_place = threading.Event(), True

    def __call__(self, *request):
        if self._is_chosen(*request):
            if next(self._arrivals) < self._size and not self._is_over.wait(20):
                self.took_place = False
            self._is_over.set()

    def check(self):
        assert self._is_over.is_set() and self.took_place


CALLS = {
    "read": lambda urls: len(tfr.load(urls, SCHEMA)["id"]),
    "count": tfr.count_records,
    "verify": lambda urls: tfr.verify(urls).records,
    "Dataset": lambda urls: len(tfr.Dataset(urls, SCHEMA)),
    "slice": lambda urls: tfr.count_records(urls, split="[:100%]"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("what", ["look-ups", "later files"])
def test_requests_do_not_wait_for_each_other(server, call, what):
    def is_chosen(method, path, first):
        if what == "look-ups":
            return method == "HEAD"
        return method == "GET" and path in ("/4", "/5", "/6", "/7") and not first

    server.on_request = meeting = Meeting(4, is_chosen)
    assert CALLS[call](publish(server, shards(8))) == 8 * RECORDS
    meeting.check()


def test_ranges_of_one_file_do_not_wait_for_each_other(server):
    server.on_request = meeting = Meeting(4, lambda method, path, first: first > 2 * MIB)
    assert tfr.count_records(publish(server, [shard(0, 400)])) == 400
    meeting.check()


def test_scattered_records_do_not_wait_for_each_other(server):
    dataset = tfr.Dataset(publish(server, shards(4), is_indexed=True), SCHEMA)
    server.on_request = meeting = Meeting(8, lambda *_: True)
    numbers = list(range(399, 0, -50))
    assert dataset[numbers]["id"].tolist() == numbers
    meeting.check()


def test_an_indexed_dataset_costs_little_more_than_its_indexes(server):
    urls = publish(server, shards(8), is_indexed=True)
    dataset = tfr.Dataset(urls, SCHEMA)
    requests, sent = server.traffic()
    assert requests <= 4 * len(urls)
    assert sent <= len(urls) * (len(server.files["/7.idx"]) + 1100)
    assert dataset[456]["id"] == 456
    assert server.traffic() == (1, len(shard(4)) // RECORDS)


def test_a_dataset_downloads_once_from_a_server_that_ignores_ranges(server):
    server.takes_ranges = False
    dataset = tfr.Dataset(publish(server, shards(3), is_indexed=True), SCHEMA)
    server.traffic()
    assert dataset[[250, 3, 120]]["id"].tolist() == [250, 3, 120]
    assert server.traffic() == (0, 0)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("failure", ["damage", "deleted", "refused", "replaced"])
def test_an_error_comes_after_all_records_before_it(server, failure, threads):
    records = tfr.read(publish(server, shards(6)), SCHEMA, threads=threads)
    error_type, match, expected = tfr.CorruptRecordError, "/3: the file has changed", 300
    if failure == "damage":
        server.files["/3"], match, expected = flipped(shard(3), MIB), "/3, record 52", 352
        records = tfr.read([f"{server.url}/{n}" for n in range(6)], SCHEMA, threads=threads)
    elif failure == "deleted":
        del server.files["/3"]
        error_type, match = FileNotFoundError, "/3"
    elif failure == "refused":
        server.on_request = lambda method, path, first: path == "/3" and (403, {})
        error_type, match = PermissionError, "/3: the server refused"
    else:
        server.files["/3"] = shard(4)
    assert ids_before(error_type, match, records) == list(range(expected))


def test_a_failed_range_is_raised_only_when_the_reader_gets_to_it(server):
    refused = []

    def refuse(method, path, first):
        if first > 20 * MIB:
            refused.append(first)
            return 403, {}

    server.on_request, data = refuse, shard(0, 1200)
    found = ids_before(PermissionError, "/0", tfr.read(publish(server, [data]), SCHEMA))
    assert found == list(range(len(found)))
    assert 8 * MIB < len(found) * len(data) / 1200 <= min(refused)


def test_a_failure_past_the_limit_is_never_raised(server):
    records = tfr.read(publish(server, shards(4)), SCHEMA, limit=290)
    del server.files["/3"]
    assert ids(records) == list(range(290))


def test_a_file_cut_between_records_is_told_by_its_index(server):
    urls = publish(server, shards(3), is_indexed=True)
    server.files["/1"] = framed(*unframed(shard(1))[:90])
    found = ids_before(tfr.CorruptRecordError, "1.idx lists 100", tfr.read(urls, SCHEMA))
    assert found == list(range(190))


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 100}], ids=["in order", "shuffled"])
def test_at_most_256_mib_are_held(server, takes_ranges, options):
    server.takes_ranges, data = takes_ranges, shard(0, 400)
    batches = tfr.read_batches(publish(server, [data] * 100), SCHEMA, batch_size=400, **options)
    tracemalloc.start()
    try:
        for _ in islice(batches, 12):
            server.settle()  # As with a slow consumer, whom the downloads outrun.
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        batches.close()
    assert 16 * MIB < server.sent - 12 * len(data) < 256 * MIB
    assert peak < 256 * MIB


def test_a_few_records_download_little(server):
    records = tfr.read(publish(server, [shard(0, 400)] * 50), SCHEMA, limit=5)
    assert ids(records) == [0, 1, 2, 3, 4]
    wait_for_downloads()
    assert server.sent < 8 * MIB


@pytest.mark.parametrize("how", ["closed", "dropped"])
@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 16}], ids=["in order", "shuffled"])
def test_downloads_stop_with_their_iterator(server, how, options):
    """The later files are refused as busy, which a live download would try ten times."""
    is_asked, is_dropped, refused = threading.Event(), threading.Event(), []

    def refuse(method, path, first):
        if method == "GET" and path in ("/2", "/3") and first > 4 * MIB:
            refused.append((path, first))
            is_asked.set()
            is_dropped.wait(20)
            return 503, {}

    server.on_request = refuse
    records = tfr.read(publish(server, [shard(0, 400)] * 4), SCHEMA, **options)
    list(islice(records, 200))
    assert is_asked.wait(20)
    if how == "closed":
        records.close()
    else:
        del records
    is_dropped.set()
    wait_for_downloads()
    assert len(refused) == len(set(refused))


FORKING = """
import os, sys
from itertools import islice
import tfrecord_lite as tfr

urls, schema = sys.argv[2:], {"id": tfr.FixedLenFeature([], "int64")}
records = tfr.read(urls, schema, **eval(sys.argv[1]))
first = list(islice(records, 150))
child = os.fork()
ids = sorted(int(record["id"]) for record in [*first, *records])
assert ids == list(range(100 * len(urls)))
assert not child or os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("options", ["{}", "{'shuffle_buffer': 20}"])
def test_both_processes_read_on_after_a_fork(server, takes_ranges, options):
    server.takes_ranges = takes_ranges
    command = [sys.executable, "-c", FORKING, options, *publish(server, shards(20))]
    subprocess.run(command, check=True, timeout=120)


def test_a_program_ends_without_waiting_for_its_downloads(server):
    is_asked, has_ended = threading.Event(), threading.Event()

    def hold_back(method, path, first):
        if method == "GET" and path == "/3":
            is_asked.set()
            has_ended.wait(150)

    server.on_request = hold_back
    code = "import sys, tfrecord_lite as tfr; next(kept := tfr.read_records(sys.argv[1:]))"
    command = [sys.executable, "-c", code + "; [next(kept) for _ in range(500)]"]
    try:
        subprocess.run([*command, *publish(server, [shard(0, 400)] * 4)], check=True, timeout=120)
        assert is_asked.is_set()
    finally:
        has_ended.set()


@pytest.fixture
def slow_clock(monkeypatch):
    """Makes every pass seem long. The event loop keeps the true time, for its timeouts."""
    real, seconds = time.monotonic, count(0, 3)
    monkeypatch.setattr(
        time,
        "monotonic",
        lambda: real() + next(seconds) * (threading.current_thread() is threading.main_thread()),
    )


@pytest.mark.parametrize(("call", "verb"), [("slice", "counted"), ("Dataset", "found")])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_long_counting_pass_says_how_to_avoid_it(
    server, slow_clock, capsys, call, verb, is_indexed
):
    assert CALLS[call](publish(server, shards(3), is_indexed)) == 300
    shown = capsys.readouterr().err
    assert shown.count("To avoid that, write indexes with `tfrecord-lite index`") == 1 - is_indexed
    assert (f"{verb} 300 records" in shown) != is_indexed


def loader_of(urls, **options):
    pytest.importorskip("torch")
    from tfrecord_lite.torch import TFRecordLoader

    return TFRecordLoader(urls, SCHEMA, batch_size=10, **options)


def test_a_loader_that_counts_says_how_to_avoid_it(server, slow_clock, capsys, tmp_path):
    urls = publish(server, shards(3))
    assert len(loader_of(urls, cache_dir=tmp_path, max_cache_bytes=0)) == 30
    shown = capsys.readouterr().err
    assert "give steps_per_epoch, or keep the counts in a cache_dir" in shown
    assert "counted 300 records" in shown
    server.traffic()
    assert len(loader_of(urls, cache_dir=tmp_path, max_cache_bytes=0)) == 30
    assert (capsys.readouterr().err, server.sent) == ("", 0)


@pytest.mark.parametrize("known_by", ["steps_per_epoch", "indexes"])
def test_the_first_batch_needs_no_pass_over_the_files(server, known_by):
    urls = publish(server, [shard(0)] * 60, is_indexed=known_by == "indexes")
    options = {"steps_per_epoch": 500} if known_by == "steps_per_epoch" else {}
    loader = loader_of(urls, shuffle_buffer=64, **options)
    assert len(loader) >= 500 and len(next(iter(loader))["id"]) == 10
    server.settle()
    assert server.sent < 40 * len(shard(0))
