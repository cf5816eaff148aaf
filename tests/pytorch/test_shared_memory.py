"""Workers reuse their shared memory, which must never change a batch that somebody still has."""

import os
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

import tfrecord_lite as tfr
from tfrecord_lite.codec.wire.spans import using_allocator
from tfrecord_lite.reading import reader

torch = pytest.importorskip("torch")
from tfrecord_lite.torch import TFRecordLoader, transport  # noqa: E402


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
    monkeypatch.setattr(reader, "_LOADER_BLOCK_RECORDS", 20)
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
    packer, schema = transport.Packer(), {key: SCHEMA[key] for key in ("long", "short", "bits")}
    payloads = [tfr.encode_example(random_row(number), SCHEMA) for number in range(20)]
    for is_in_place in False, True, True:
        with using_allocator(packer.allocate):
            batch = tfr.parse_example(payloads, schema)
        _, buffer, *_ = packer.pack([batch]).args
        memory = buffer.view()
        assert {np.may_share_memory(memory, column) for column in batch.values()} == {is_in_place}


def sent(buffer):
    buffer.mark_sent()
    return ForkingPickler.loads(ForkingPickler.dumps(buffer))


def test_a_buffer_is_reused_only_after_the_last_view_on_either_side():
    packer = transport.Packer()
    buffer = packer.free_buffer(1000)
    in_worker = buffer.view()[64:]
    in_training_loop = torch.from_numpy(sent(buffer)[64:])[5:]
    in_worker[5] = 7
    assert in_training_loop[0] == 7
    del in_training_loop
    assert packer.free_buffer(1000) is not buffer
    in_training_loop = torch.from_numpy(sent(buffer)[64:])[5:]
    del in_worker
    assert packer.free_buffer(1000) is not buffer
    del in_training_loop
    assert packer.free_buffer(1000) is buffer


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_buffer_that_a_forked_process_can_see_is_never_reused():
    packer = transport.Packer()
    buffer = packer.free_buffer(1000)
    data = sent(buffer)
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    del data
    assert packer.free_buffer(1000) is not buffer


def write_wide_rows(path):
    rows = np.arange(8000, dtype=np.float32)[:, None].repeat(1000, axis=1)
    with tfr.Writer(path) as writer:
        writer.write_batch({"x": rows})
    return rows


def refuse(name):
    raise PermissionError(name)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("system", ["has no memory files", "refuses them"])
def test_batches_arrive_where_there_are_no_memory_files(tmp_path, monkeypatch, system):
    rows = write_wide_rows(tmp_path / "data")
    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)
    if system == "has no memory files":
        monkeypatch.delattr(os, "memfd_create")
    loader = TFRecordLoader(tmp_path / "data", batch_size=64, num_workers=1)
    assert np.array_equal(torch.cat([batch["x"] for batch in loader]), rows)


IN_A_CONTAINER = """
from tfrecord_lite.torch import TFRecordLoader
for workers in 2, 0:
    loader = TFRecordLoader("data", batch_size=64, num_workers=workers, shuffle=True)
    print(sum(int(batch["x"][:, -1].sum()) for batch in loader))
"""


def test_a_small_dev_shm_is_enough(tmp_path):
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*in_namespace, mount]).returncode:
        pytest.skip("needs a mount namespace of its own")
    write_wide_rows(tmp_path / "data")
    command = [*in_namespace, f'{mount} && exec "$0" -c "$1"', sys.executable, IN_A_CONTAINER]
    variables = os.environ | {"PYTHONPATH": str(Path(tfr.__file__).parents[1])}
    output = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert output.split() == [str(sum(range(8000)))] * 2
