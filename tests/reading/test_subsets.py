"""`select`, `filter` and `random_split`, and the transforms of the reading calls."""

import pickle
import threading

import numpy as np
import pytest
from support.record_files import SCHEMA, flat, ids, write_numbered, write_uneven

import tfrecord_lite as tfr


@pytest.fixture
def dataset(tmp_path):
    return tfr.Dataset(write_numbered(tmp_path, [30, 0, 70]), SCHEMA)


@pytest.mark.parametrize(
    "indices", [[5, 99, 5, -1], slice(10, 50, 7), np.arange(100) % 3 == 0, []], ids=str
)
def test_select_chooses_as_numpy_does(dataset, indices):
    expected = np.arange(100)[indices].tolist()
    subset = dataset.select(indices)
    assert ids(subset) == subset[:]["id"].tolist() == expected
    assert ids(pickle.loads(pickle.dumps(subset.select(slice(None, None, -1))))) == expected[::-1]


def test_subsets_read_nothing(dataset, tmp_path):
    for path in tmp_path.iterdir():
        path.unlink()
    assert list(map(len, dataset.select(slice(50)).random_split([0.8, 0.2]))) == [40, 10]


def test_a_filter_sees_stored_values_of_its_keys_and_keeps_the_transform(tmp_path):
    dataset = tfr.Dataset(write_uneven(tmp_path, 20), transform=lambda r: {"id": -r["id"]})
    seen = set()

    def has_three_tokens(batch):
        seen.update(batch)
        return batch["tokens"].lengths == 3

    assert ids(dataset.filter(has_three_tokens, keys=["tokens"])) == [-3, -7, -11, -15, -19]
    assert seen == {"tokens"}


def test_a_random_split_is_disjoint_whole_and_seeded(dataset):
    parts = [ids(part) for part in dataset.random_split([0.7, 0.2, 0.1], seed=3)]
    assert list(map(len, parts)) == [70, 20, 10]
    assert sorted(flat(parts)) == list(range(100))
    assert parts[2] == [7, 16, 26, 36, 37, 43, 47, 56, 64, 83]  # A seed keeps its split.
    assert parts[2] != ids(dataset.random_split([0.7, 0.2, 0.1], seed=4)[2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.random_split([0.8, 0.1]), ValueError, "sum to 1"),
        (lambda d: d.random_split([90, 10]), ValueError, "sum to 1"),
        (lambda d: d.random_split([0.999, 0.001]), ValueError, "is empty"),
        (lambda d: d.select([100]), IndexError, "out of range"),
        (lambda d: d.select([True, False]), IndexError, "one bool per record"),
        (lambda d: d.filter(lambda batch: True), ValueError, "one bool for each"),
        (lambda d: d.filter(lambda batch: batch["id"][1:] > 0), ValueError, "one bool for each"),
        (lambda d: d.filter(lambda batch: None, keys=["di"]), tfr.SchemaError, "no key 'di'"),
    ],
)
def test_bad_arguments_are_refused(dataset, call, error, message):
    with pytest.raises(error, match=message):
        call(dataset)


def test_a_pickle_is_small(tmp_path):
    data = pickle.dumps(tfr.Dataset(write_uneven(tmp_path, 2)).select([1]))
    assert len(data) < 4000


def test_transforms_run_on_the_threads_and_keep_the_order(tmp_path):
    files, threads = write_numbered(tmp_path, [500] * 4), set()

    def negate(record):
        threads.add(threading.current_thread())
        return {"id": -record["id"]}

    expected = list(range(0, -2000, -1))
    assert ids(tfr.read(files, SCHEMA, transform=negate, threads=2)) == expected
    options = {"transform": negate, "batch_transform": lambda batch: batch["id"].tolist()}
    batches = list(tfr.read_batches(files, SCHEMA, batch_size=300, threads=2, **options))
    assert flat(batches) == expected
    assert list(map(len, batches)) == [300] * 6 + [200]
    assert threading.main_thread() not in threads


def test_to_dense_pads_or_cuts_to_a_length(tmp_path):
    tokens = tfr.load(write_uneven(tmp_path, 4))["tokens"]
    assert tokens.to_dense(-1, 2).tolist() == [[-1, -1], [1, -1], [2, 3], [3, 4]]
    assert tokens.to_dense(length=4).tolist()[3] == [3, 4, 5, 0]
