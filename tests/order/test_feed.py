"""Exact epochs and resuming, for every combination of ranks and workers, in one process."""

import json
from itertools import product

import pytest
import wire
from order.feeds import batches_of, make_feed
from order.record_files import SCHEMA, flat, ids, write_numbered

import tfrecord_lite as tfr
from tfrecord_lite.data import cache
from tfrecord_lite.files.handles import LocalFile

LAYOUTS = {
    "one file": [23],
    "uneven": [9, 0, 1, 13],
    "many": [3, 0, 5, 1, 0, 7, 2, 2, 4, 1, 6, 3, 0],
    "two records": [1, 0, 1],
    "empty": [0, 0],
}
WORLDS = list(product([1, 2, 3], repeat=2))
packings = pytest.mark.parametrize("packing", ["plain", "gzip"])


def feeds_of(paths, ranks, batch_size=4, **options):
    feeds = [make_feed(paths, batch_size, rank, ranks, **options) for rank in range(ranks)]
    for feed in feeds:
        feed.steps_per_chunk = 2
    return feeds


@packings
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_record_comes_once(tmp_path, layout, packing, shuffle):
    paths, total = write_numbered(tmp_path, LAYOUTS[layout], packing), sum(LAYOUTS[layout])
    for ranks, workers in WORLDS:
        feeds = feeds_of(paths, ranks, shuffle=shuffle, equal_steps=False)
        given = flat(flat(batches_of(feed, workers) for feed in feeds))
        assert sorted(given) == list(range(total)), (ranks, workers)


@packings
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_take_equal_steps(tmp_path, layout, packing, drop_last):
    paths, total = write_numbered(tmp_path, LAYOUTS[layout], packing), sum(LAYOUTS[layout])
    for ranks, workers in WORLDS:
        feeds = feeds_of(paths, ranks, shuffle=True, drop_last=drop_last)
        shares = [batches_of(feed, workers) for feed in feeds]
        feeds[0].ensure_counts()
        assert set(map(len, shares)) == {feeds[0].deal().steps(0)}
        given = flat(flat(shares))
        assert len(set(given)) == len(given) > total - ranks * (4 if drop_last else 1)


@packings
@pytest.mark.parametrize("limit", [0, 10, 99])
def test_limit_counts_the_records_of_all_ranks(tmp_path, packing, limit):
    paths = write_numbered(tmp_path, LAYOUTS["many"], packing)
    for (ranks, workers), shuffle in product(WORLDS, [False, True]):
        feeds = feeds_of(paths, ranks, shuffle=shuffle, limit=limit, equal_steps=False)
        given = flat(flat(batches_of(feed, workers) for feed in feeds))
        assert len(given) == len(set(given)) == min(limit, 34)
        assert shuffle or sorted(given) == list(range(len(given)))


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 7}])
@packings
def test_one_stream_has_the_order_of_read(tmp_path, packing, options):
    paths = write_numbered(tmp_path, LAYOUTS["uneven"], packing)
    expected = ids(tfr.read(paths, SCHEMA, shuffle=True, seed=5, epochs=2, **options))
    feed = make_feed(paths, 4, shuffle=True, seed=5, threads=2, **options)
    for workers in (1, 2, 3):
        assert flat(batches_of(feed, workers, 0) + batches_of(feed, workers, 1)) == expected
        feed.ensure_counts()  # As asking for `len` does.


@packings
@pytest.mark.parametrize("damage", [{}, dict.fromkeys([2, 9, 10, 11, 12, 13, 20, 30], "payload")])
def test_resuming_from_every_step(tmp_path, packing, damage):
    paths = write_numbered(tmp_path, LAYOUTS["many"], packing, damage)
    options = {"shuffle": True, "on_error": "skip" if damage else "raise"}
    for ranks, workers in WORLDS:
        feed = feeds_of(paths, ranks, batch_size=2, **options)[-1]
        unbroken = batches_of(feed, workers, epoch=1)
        for step in range(len(unbroken) + 1):
            resumed = batches_of(feed, workers, epoch=1, position=step * ranks * 2)
            assert resumed == unbroken[step:], (ranks, workers, step)


def test_files_that_seek_resume_on_other_numbers(tmp_path):
    paths = write_numbered(tmp_path, LAYOUTS["many"])
    before = [batches_of(feed, 2) for feed in feeds_of(paths, 2, shuffle=True)]
    for (ranks, workers), step in product(WORLDS, range(6)):
        feeds = feeds_of(paths, ranks, batch_size=3, shuffle=True, equal_steps=False)
        after = [batches_of(feed, workers, position=step * 8) for feed in feeds]
        given = flat(flat([share[:step] for share in before] + after))
        assert sorted(given) == list(range(34))


def test_resuming_reads_nothing_that_came_before(tmp_path):
    paths = write_numbered(tmp_path, [20])
    unbroken = batches_of(make_feed(paths, 4, shuffle=True))
    write_numbered(tmp_path, [20], damage=dict.fromkeys(flat(unbroken[:3]), "payload"))
    assert batches_of(make_feed(paths, 4, shuffle=True), position=12) == unbroken[3:]


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 64}])
@pytest.mark.parametrize("counts", [[100] * 4, [100] * 12])
@packings
def test_files_sorted_by_class_mix_from_the_first_step(tmp_path, packing, counts, options):
    paths = write_numbered(tmp_path, counts, packing)
    for ranks, workers in WORLDS:
        first = batches_of(make_feed(paths, 32, 0, ranks, shuffle=True, **options), workers)[0]
        assert len({number // 100 for number in first}) >= 4


@packings
@pytest.mark.parametrize("kind", ["header", "payload", "content"])
@pytest.mark.parametrize("equal_steps", [False, True])
def test_skipping(tmp_path, packing, kind, equal_steps):
    damaged = [4, 12, 33]
    paths = write_numbered(tmp_path, LAYOUTS["many"], packing, dict.fromkeys(damaged, kind))
    sound = set(range(34)) - set(damaged)
    for ranks, workers in WORLDS:
        feeds = feeds_of(paths, ranks, shuffle=True, on_error="skip", equal_steps=equal_steps)
        told = [list(feed.damage) for feed in feeds]
        shares = [batches_of(f, workers, skipped=own) for f, own in zip(feeds, told, strict=True)]
        given = flat(flat(shares))
        if equal_steps:
            assert set(map(len, shares)) == {feeds[0].deal().steps(0)}
            assert all(len(batch) == 4 for share in shares for batch in share[:-1])
            assert set(given) <= sound
            assert len(sound - set(given)) < ranks
        else:
            assert sorted(given) == sorted(sound)
        places = {(paths.index(error.path), error.record) for error in flat(told)}
        assert places == {(2, 1), (5, 3), (11, 2)}
        if ranks == 1:
            assert len(told[0]) == 3


@packings
def test_nothing_to_repeat_is_an_error(tmp_path, packing):
    paths = write_numbered(tmp_path, [3], packing, dict.fromkeys(range(3), "payload"))
    with pytest.raises(tfr.CorruptRecordError, match="none to repeat"):
        batches_of(make_feed(paths, 2, on_error="skip"))


@packings
def test_the_batches_before_damage_come_first(tmp_path, packing):
    paths = write_numbered(tmp_path, [5, 9], packing, {9: "payload"})
    chunks = make_feed(paths, 4).run(0, 0, 0, 1)
    assert next(chunks).splits == [0, 4, 8]
    with pytest.raises(tfr.CorruptRecordError) as caught:
        next(chunks)
    assert (caught.value.path, caught.value.record) == (paths[1], 4)


def test_a_wrong_gzip_trailer_is_found_after_the_last_batch(tmp_path):
    (path,) = write_numbered(tmp_path, [8], "gzip")
    feed = make_feed([path], 4)
    feed.ensure_counts()
    file = tmp_path / "part-0000.tfrecord"
    file.write_bytes(wire.flipped(file.read_bytes(), -6))
    with pytest.raises(tfr.CorruptRecordError):
        batches_of(feed)


@pytest.mark.parametrize(("now", "how"), [(7, "fewer"), (13, "more")])
def test_files_that_changed_since_counting_are_an_error(tmp_path, now, how):
    feed = make_feed(write_numbered(tmp_path, [10], "gzip"), 4)
    feed.ensure_counts()
    write_numbered(tmp_path, [now], "gzip")
    with pytest.raises(tfr.TFRecordError, match=f"{how} records than were counted"):
        batches_of(feed)


@pytest.fixture
def counted(monkeypatch):
    """The files that are read through to be counted."""
    names, count_frames = [], cache._count_frames

    def spy(file, framing):
        names.append(file.name)
        return count_frames(file, framing)

    monkeypatch.setattr(cache, "_count_frames", spy)
    return names


def counts_of(paths, **options):
    feed = make_feed(paths, 4, **options)
    feed.ensure_counts()
    return feed.counts


def test_one_stream_is_not_counted(tmp_path, counted):
    paths = write_numbered(tmp_path, [5, 6], "gzip")
    assert len(batches_of(make_feed(paths, 4, shuffle=True), workers=2)) == 3
    assert counted == []


def test_counts_are_kept_until_a_file_changes(tmp_path, counted):
    paths, folder = write_numbered(tmp_path / "data", [5, 6], "gzip"), tmp_path / "cache"
    assert counts_of(paths, cache_dir=folder) == counts_of(paths, cache_dir=folder) == [5, 6]
    assert counted == paths
    write_numbered(tmp_path / "data", [50], "gzip")
    assert counts_of(paths, cache_dir=folder) == [50, 6]


def test_counts_come_from_an_index(tmp_path, counted):
    paths = write_numbered(tmp_path, [5, 6], "gzip")
    tfr.build_index(paths[0])
    assert counts_of(paths) == [5, 6]
    assert counted == paths[1:]


def test_counts_come_from_dataset_info(tmp_path, counted):
    write_numbered(tmp_path, [5], "gzip")
    (tmp_path / "part-0000.tfrecord").rename(tmp_path / "set-train.tfrecord-00000-of-00001")
    info = {"splits": [{"name": "train", "shardLengths": ["5"]}]}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    assert (counts_of(tmp_path), counted) == ([5], [])


def test_a_stream_opens_only_its_own_files(tmp_path, monkeypatch):
    paths = write_numbered(tmp_path, [4] * 8, "gzip")
    feed, opened, open_file = make_feed(paths, 4, rank=1, ranks=2), set(), LocalFile.open
    feed.ensure_counts()
    monkeypatch.setattr(
        LocalFile, "open", lambda file, start=0: opened.add(file.name) or open_file(file, start)
    )
    assert flat(batches_of(feed)) == list(range(16, 32))
    assert opened == set(paths[4:])
