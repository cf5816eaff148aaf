"""Workers reuse their shared memory, which must never change a batch that somebody still has."""

import os

import numpy as np
import pytest

import tfrecord_lite as tfr
from tfrecord_lite.codec.memory import offering
from tfrecord_lite.data import feed

torch = pytest.importorskip("torch")
from tfrecord_lite.torch import TFRecordLoader, packing, shared_memory  # noqa: E402


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_kept_rows_stay_as_they_were(tmp_path):
    with tfr.Writer(path := tmp_path / "data") as writer:
        writer.write_batch({"x": np.arange(3000, dtype=np.float32)[:, None].repeat(1000, axis=1)})
    # With a transform, every batch travels by itself.
    loader = TFRecordLoader(path, batch_size=50, num_workers=1, batch_transform=dict)
    kept = {step: batch["x"][7] for step, batch in enumerate(loader) if step % 13 == 0}
    assert {step: set(row.tolist()) for step, row in kept.items()} == {
        step: {50 * step + 7} for step in range(0, 60, 13)
    }


SCHEMA = {
    "long": tfr.RawFeature([40_000], "uint8"),
    "short": tfr.RawFeature([5000], "int16"),
    "floats": tfr.RaggedFeature("float32"),
    "bits": tfr.FixedLenFeature([2000], "int64"),
    "narrowed": tfr.FixedLenFeature([2000], "int32"),
    "padded": tfr.FixedLenSequenceFeature([], "int64", allow_missing=True),
}


def random_row(number):
    random = np.random.default_rng(number)
    return {
        "long": random.integers(256, size=40_000),
        "short": random.integers(-999, 999, 5000),
        # Some batches need several times the memory of the one before.
        "floats": random.random(100_000 if number // 20 % 5 == 3 else 3000, np.float32),
        "bits": random.integers(2, size=2000),
        "narrowed": random.integers(-5, 70_000, 2000),
        "padded": random.integers(999, size=2000 + number),
    }


def assert_holds_rows(batch, numbers):
    for place, number in enumerate(numbers):
        for key, values in random_row(number).items():
            assert np.array_equal(batch[key][place][: len(values)], values), (number, key)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 2])
def test_batches_that_are_decoded_into_shared_memory(tmp_path, monkeypatch, threads):
    with tfr.Writer(path := tmp_path / "data", SCHEMA) as writer:
        for number in range(400):
            writer.write(random_row(number))
    monkeypatch.setattr(feed, "_MOST_RECORDS_PER_CHUNK", 20)
    kept = {}
    loader = TFRecordLoader(path, SCHEMA, batch_size=10, num_workers=1, threads=threads)
    for step, batch in enumerate(loader):
        assert_holds_rows(batch, range(10 * step, 10 * step + 10))
        if step % 9 == 2:
            kept[step] = batch
    assert len(kept) == 5
    for step, batch in kept.items():
        assert_holds_rows(batch, range(10 * step, 10 * step + 10))


def test_from_the_second_batch_on_the_columns_need_no_copy():
    packer, schema = packing.Packer(), {key: SCHEMA[key] for key in ("long", "short", "bits")}
    payloads = [tfr.encode_example(random_row(number), SCHEMA) for number in range(20)]
    for is_in_place in False, True, True:
        with offering(packer.offer):
            batch = tfr.parse_example(payloads, schema)
        memory = packer.pack([batch]).memory.numpy()
        assert {np.may_share_memory(memory, column) for column in batch.values()} == {is_in_place}


def test_a_piece_is_lent_again_only_after_its_last_view():
    pool = shared_memory.Pool()
    piece = pool.lend(1000)
    view = torch.from_numpy(shared_memory.borrow(piece)[64:])[5:]
    assert pool.lend(1000) is not piece
    del view
    assert pool.lend(1000) is piece


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_piece_that_a_forked_process_can_see_is_never_lent_again():
    pool = shared_memory.Pool()
    piece = pool.lend(1000)
    data = shared_memory.borrow(piece)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    del data
    assert pool.lend(1000) is not piece
