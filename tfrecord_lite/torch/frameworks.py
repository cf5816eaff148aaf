"""What Accelerate, Trainer and Lightning do to a loader, and how to keep its epochs exact.

They rebuild a DataLoader from its attributes and divide its data among ranks, without telling the
dataset. The call stack is the only sign of it, so the functions here look there, and import none
of them. tests/integrations checks the names below against the real libraries.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

_ACCELERATE_LOADERS = "accelerate.data_loader"
# The first reads on rank 0 alone and scatters that. The second keeps every n-th batch.
_ACCELERATE_SHARDERS = ("DataLoaderDispatcher", "IterableDatasetShard")


def callers_in(*modules: str) -> Iterator[FrameType]:
    """The frames on the call stack whose module's name has one of these endings, nearest first."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).endswith(modules):
            yield frame
        frame = frame.f_back


def refuse_second_sharding() -> None:
    """Raise if Accelerate is about to divide among the ranks what is one rank's share already."""
    for frame in callers_in(_ACCELERATE_LOADERS):
        if type(frame.f_locals.get("self")).__name__ in _ACCELERATE_SHARDERS:
            raise RuntimeError(
                "TFRecordDataset and Accelerate would both divide the records among the ranks, and "
                "most would be lost. Use a TFRecordLoader in its place (with Trainer, return it "
                "from get_train_dataloader), or pass rank=0, world_size=1 to TFRecordDataset."
            )


def refuse_rebuilding() -> None:
    """Raise if Accelerate is making a plain DataLoader out of a TFRecordLoader's attributes."""
    for frame in callers_in(_ACCELERATE_LOADERS):
        if frame.f_code.co_name == "skip_first_batches":
            raise RuntimeError(
                "skip_first_batches cannot resume a TFRecordLoader. Call "
                "loader.set_epoch(epoch, skip_batches=n) in its place (with Trainer, override "
                "get_resumed_dataloader to call that and return the loader)."
            )
        if frame.f_code.co_name == "prepare_data_loader":
            raise RuntimeError(
                "Accelerate would batch a TFRecordLoader's batches again. Use the loader as it "
                "is: it already gives each rank its share."
            )


def lightning_overrides() -> dict[str, Any]:
    """The arguments to change in a loader that Lightning is rebuilding.

    Lightning gets these effects by swapping the sampler, which it cannot do for an iterable.
    """
    for frame in callers_in(".connectors.data_connector", ".loops.prediction_loop"):
        if frame.f_code.co_name == "_resolve_overfit_batches":
            return {"shuffle": False, "shuffle_buffer": None}
        if frame.f_globals["__name__"].endswith("prediction_loop"):
            return {"equal_steps": False, "drop_last": False}
    return {}


def should_ignore_sampler_epoch() -> bool:
    """Whether Lightning is naming an epoch that must not replace a restored position.

    Fabric counts epochs from 0 even in a resumed run. And a Trainer with `max_steps` that resumes
    from an epoch's end names the next epoch, but ends it after one batch. The restored position
    gives it none instead.
    """
    return any(callers_in("fabric.wrappers")) or any(
        getattr(frame.f_locals.get("self"), "restarted_on_epoch_end", False)
        for frame in callers_in(".loops.fit_loop")
    )


def dataloader_asking_length(dataset: object) -> DataLoader[Any] | None:
    """The DataLoader that is working out its own length from that of `dataset`, if one is."""
    for frame in callers_in(DataLoader.__module__):
        if frame.f_code.co_name == "__len__":
            loader = frame.f_locals["self"]
            return loader if getattr(loader, "dataset", None) is dataset else None
    return None
