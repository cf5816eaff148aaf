"""Easy mistakes with schemas and containers, and what the user is told."""

import io

import numpy as np
import pytest
from support.wire import numbered

import tfrecord_lite as tfr


def test_sparse_indices_with_a_row_per_dimension_are_not_reshaped():
    dense = np.array([[0, 1, 0], [2, 0, 0], [0, 3, 0]])
    with pytest.raises(tfr.SchemaError, match=r"shape \(3, 2\), not \(2, 3\)"):
        tfr.Sparse(np.nonzero(dense), [1, 2, 3], dense.shape)
    assert np.array_equal(tfr.Sparse(np.argwhere(dense), [1, 2, 3], dense.shape), dense)
    assert tfr.Sparse([0, 2], [1, 2], [3]).to_dense().tolist() == [1, 0, 2]
    assert tfr.Sparse(np.nonzero([1, 0, 2]), [1, 2], [3]).to_dense().tolist() == [1, 0, 2]
    assert tfr.Sparse([[]], [], [1, 1]).to_dense().tolist() == [[0]]


def test_a_row_past_the_end_of_a_ragged():
    rows = tfr.Ragged([1, 2, 3], [0, 2, 3])
    assert [rows[index].tolist() for index in (-2, -1, 1)] == [[1, 2], [3], [3]]
    for index in 2, -3:
        with pytest.raises(IndexError, match=f"index {index} is out of range for 2 rows"):
            rows[index]


def test_none_in_a_raw_shape_is_told_what_to_write():
    with pytest.raises(tfr.SchemaError, match="-1 if it varies"):
        tfr.RawFeature([None, 3], "uint8")


def test_binary_data_in_place_of_a_schema_is_not_quoted_back():
    with pytest.raises(tfr.SchemaError, match="not the JSON") as caught:
        tfr.Schema.from_json(b"\x80" * 10_000)
    assert len(str(caught.value)) < 200


def test_records_are_not_taken_for_a_list_of_paths():
    with pytest.raises(TypeError, match="gives records"):
        tfr.load(tfr.read(io.BytesIO(numbered(2))))
