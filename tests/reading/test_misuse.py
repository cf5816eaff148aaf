"""Easy mistakes with schemas and containers, and what the user is told."""

import numpy as np
import pytest

import tfrecord_lite as tfr


def test_sparse_indices_with_a_row_per_dimension_are_not_reshaped():
    dense = np.array([[0, 1, 0], [2, 0, 0], [0, 3, 0]])
    with pytest.raises(tfr.SchemaError, match=r"shape \(3, 2\), not \(2, 3\)"):
        tfr.Sparse(np.nonzero(dense), [1, 2, 3], dense.shape)
    assert np.array_equal(tfr.Sparse(np.argwhere(dense), [1, 2, 3], dense.shape), dense)
    assert tfr.Sparse([0, 2], [1, 2], [3]).to_dense().tolist() == [1, 0, 2]
    assert tfr.Sparse([[]], [], [1, 1]).to_dense().tolist() == [[0]]
