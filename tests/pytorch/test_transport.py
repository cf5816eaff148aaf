"""What happens to a batch between a loader's workers and the training loop."""

import pytest
from pytorch.loaders import ABOUT_THE_MACHINE
from support.record_files import write_numbered

torch = pytest.importorskip("torch")
from tfrecord_lite.torch import TFRecordLoader  # noqa: E402

pytestmark = ABOUT_THE_MACHINE


def draw(batch):
    return batch | {"transform": torch.rand(1).item()}


def draw_again(batch):
    return [batch["transform"], torch.rand(1).item()]


def test_draws_depend_on_the_batch_and_not_on_the_worker(tmp_path):
    paths, state = write_numbered(tmp_path, [12]), torch.get_rng_state()
    options = {"batch_size": 2, "batch_transform": draw, "collate_fn": draw_again}
    alone, by_two = (list(TFRecordLoader(paths, num_workers=n, **options)) for n in (0, 2))
    assert alone == by_two
    assert len({number for batch in alone for number in batch}) == 12
    assert torch.equal(torch.get_rng_state(), state)


def test_two_loops_cannot_share_persistent_workers(tmp_path):
    paths = write_numbered(tmp_path, [40])
    options = {"num_workers": 1, "persistent_workers": True, "batch_transform": dict}
    loader = TFRecordLoader(paths, batch_size=2, **options)
    with pytest.raises(RuntimeError, match="make two loaders"):
        list(zip(loader, loader, strict=True))
