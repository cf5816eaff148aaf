"""What the PyTorch tests share. Importing it skips a test module if torch is missing."""

import pytest

torch = pytest.importorskip("torch")

from tfrecord_lite.torch import TFRecordDataset, TFRecordLoader  # noqa: E402

__all__ = ["ABOUT_THE_MACHINE", "TFRecordDataset", "TFRecordLoader", "id_batches", "torch"]

# Every other warning is an error. These two are about the number of cores and about fork.
ABOUT_THE_MACHINE = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*use of fork:DeprecationWarning"
)


def id_batches(loader):
    return [batch["id"].tolist() for batch in loader]
