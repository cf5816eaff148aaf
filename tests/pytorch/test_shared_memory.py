"""Workers reuse their shared memory, which must never change a batch that somebody still has."""

import os

import numpy as np
import pytest

import tfrecord_lite as tfr

torch = pytest.importorskip("torch")
from tfrecord_lite.torch import TFRecordLoader, shared_memory  # noqa: E402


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
