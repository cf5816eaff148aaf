"""Every kind of file, and a map of its records, goes to plain data and back."""

import io
import pickle

import numpy as np
import pytest

import tfrecord_lite as tfr
from tfrecord_lite.records.cache import Cache
from tfrecord_lite.records.file_map import map_file
from tfrecord_lite.records.frame_reader import Framing
from tfrecord_lite.records.indexed import IndexedReader
from tfrecord_lite.records.sources import file_from_state, resolve


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy"), f"the state names {module}.{name}"
        return super().find_class(module, name)


def through_a_pickle(state):
    return PlainUnpickler(io.BytesIO(pickle.dumps(state))).load()


def write(target, word=b"old"):
    with tfr.Writer(target) as writer:
        for number in range(5):
            writer.write(word + bytes([number]))
    return target


def source_of(kind, folder):
    if kind in ("remote", "file URL"):
        pytest.importorskip("fsspec")
    path = write(folder / "a.tfrecord")
    if kind == "memory":
        file = io.BytesIO(b"skipped" + path.read_bytes())
        file.seek(7)
        return file
    if kind == "remote":
        return write(f"memory://{folder.name}/a.tfrecord")
    return f"file://{path}" if kind == "file URL" else path


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("kind", ["local", "memory", "remote", "file URL"])
def test_a_map_reads_the_same_records_after_a_round_trip(tmp_path, kind, is_copied):
    (file,) = resolve(source_of(kind, tmp_path))
    if is_copied:
        mapped = Cache(None).plain_copy(file, Framing(), pytest.fail)
    else:
        mapped = file, map_file(file, Framing(), pytest.fail)
    state = through_a_pickle(IndexedReader([file.name], [mapped], True).to_state())
    del mapped  # A temporary copy goes with it, and has to be made again.
    (block,) = IndexedReader.from_state(state).read(np.array([3, 0]))
    assert [block.buffer[at : at + 4].tobytes() for at in block.payloads.starts] == [
        b"old\3",
        b"old\0",
    ]


@pytest.mark.parametrize("kind", ["local", "remote", "file URL"])
def test_the_state_holds_the_version(tmp_path, kind):
    source = source_of(kind, tmp_path)
    (file,) = resolve(source)
    file.pin_version()
    state = through_a_pickle(file.to_state())
    write(source, b"new")
    with pytest.raises(tfr.CorruptRecordError, match="has changed"):
        file_from_state(state).read_all()


def test_an_open_file_has_no_state(tmp_path):
    with open(write(tmp_path / "a"), "rb") as opened, pytest.raises(TypeError, match="a path"):
        resolve(opened)[0].to_state()
