"""Feeding PyTorch. This is the only part of the package that imports torch."""

from ..errors import import_extra

import_extra("torch", "torch", "tfrecord_lite.torch")

from .loaders import TFRecordDataset, TFRecordLoader  # noqa: E402

__all__ = ["TFRecordDataset", "TFRecordLoader"]
