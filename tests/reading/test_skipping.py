"""What `on_error` does, in each function that reads from start to end."""

import itertools
import pickle

import pytest
from support import wire
from support.damaged import places, salvaged, until_error

import tfrecord_lite as tfr

SCHEMA = {"id": tfr.FixedLenFeature([], "int64")}
SIZE = len(wire.numbered(1))
INTACT = [0, 1, 3, 4, 6, 7, 9]


def in_batches(path, *schema, **options):
    batches = tfr.read_batches(path, *schema, batch_size=3, **options)
    return [number for batch in batches for number in batch["id"]]


READERS = {
    "read": lambda path, **options: [row["id"][0] for row in tfr.read(path, **options)],
    "names": lambda path, **options: [row["id"][0] for row in tfr.read(path, ["id"], **options)],
    "schema": lambda path, **options: [row["id"] for row in tfr.read(path, SCHEMA, **options)],
    "inferred batches": in_batches,
    "batches": lambda path, **options: in_batches(path, SCHEMA, **options),
    "load": lambda path, **options: tfr.load(path, **options)["id"].tolist(),
}
ORDERS = [{}, {"threads": 2}, {"shuffle": True}, {"shuffle_buffer": 4}]


@pytest.fixture
def path(tmp_path):
    """Record 2 has a bad payload, 5 a bad header, and 8 intact bytes that do not parse."""
    data = wire.numbered(8) + wire.framed(b"\xff" * (SIZE - 16)) + wire.numbered(1, 9)
    path = tmp_path / "data.tfrecord"
    path.write_bytes(wire.flipped(wire.flipped(data, 2 * SIZE + 14), 5 * SIZE + 1))
    return path


@pytest.mark.parametrize("options", ORDERS, ids=str)
@pytest.mark.parametrize("reader", READERS)
def test_a_callable_gets_each_error_once(path, reader, options):
    errors = []
    assert sorted(READERS[reader](path, on_error=errors.append, **options)) == INTACT
    assert sorted(places(errors), key=lambda place: place[1]) == [
        ("payload", 2, 2 * SIZE, SIZE),
        ("header", 5, 5 * SIZE, SIZE),
        ("content", 8, 8 * SIZE, SIZE),
    ]


@pytest.mark.parametrize("options", ORDERS, ids=str)
@pytest.mark.parametrize("reader", READERS)
def test_skip_warns_once_with_counts(path, reader, options):
    with pytest.warns(UserWarning) as caught:
        assert sorted(READERS[reader](path, on_error="skip", **options)) == INTACT
    assert len(caught) == 1
    start = f"{path}: skipped 3 damaged records or more ({3 * SIZE} bytes)"
    assert str(caught[0].message).startswith(start)


def test_each_file_has_its_own_warning(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.tfrecord").write_bytes(wire.flipped(wire.numbered(3), SIZE + 14))
    with pytest.warns(UserWarning, match=r"skipped 1 damaged record \(") as caught:
        assert tfr.count_records(tmp_path, on_error="skip") == 4
    names = [str(warning.message).partition(": skipped")[0] for warning in caught]
    assert names == [str(tmp_path / "a.tfrecord"), str(tmp_path / "b.tfrecord")]


def test_later_epochs_do_not_count_the_damage_again(path):
    with pytest.warns(UserWarning, match="skipped 3 damaged") as caught:
        assert READERS["read"](path, on_error="skip", epochs=3) == INTACT * 3
    assert len(caught) == 1


def test_endless_reading_warns_without_being_closed(path):
    records = tfr.read(path, on_error="skip", epochs=None)
    with pytest.warns(UserWarning, match="skipped 3 damaged"):
        assert len(list(itertools.islice(records, 20))) == 20


def test_stopping_early_still_warns(path):
    records = tfr.read(path, on_error="skip")
    assert len(list(itertools.islice(records, 3))) == 3
    with pytest.warns(UserWarning, match="skipped 1 damaged"):
        records.close()


@pytest.mark.parametrize("options", ORDERS, ids=str)
def test_endless_reading_of_nothing_but_damage_ends(tmp_path, options):
    (tmp_path / "a.tfrecord").write_bytes(wire.flipped(wire.numbered(1), 14))
    payloads, errors = salvaged(tmp_path, epochs=None, **options)
    assert payloads == [] and errors


def test_a_callable_can_stop_the_reading(path):
    def give_up(error):
        raise RuntimeError(error.record)

    with pytest.raises(RuntimeError, match="2"):
        list(tfr.read(path, on_error=give_up))


def test_a_schema_that_does_not_fit_is_never_skipped(path):
    with pytest.raises(tfr.SchemaError, match="'id'"):
        list(tfr.read(path, {"id": tfr.FixedLenFeature([], "float32")}, on_error="skip"))


def test_the_error_says_where_and_what_to_do_and_pickles(path):
    _, error = until_error(path)
    assert str(error).startswith(f"{path}, record 2, byte {2 * SIZE}: the checksum of the payload")
    assert "on_error='skip'" in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.kind) == (str(error), "payload")


def test_a_long_read_warns_of_a_file_once_it_has_moved_on(tmp_path):
    paths = [tmp_path / "a.tfrecord", tmp_path / "b.tfrecord"]
    paths[0].write_bytes(wire.numbered(3)[:-1])
    paths[1].write_bytes(wire.numbered(3))
    records = tfr.read(paths, SCHEMA, on_error="skip")
    with pytest.warns(UserWarning, match="a.tfrecord: skipped 1"):
        assert [row["id"] for row in itertools.islice(records, 3)] == [0, 1, 0]
    assert len(list(records)) == 2
