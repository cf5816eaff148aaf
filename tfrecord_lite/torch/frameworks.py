"""What Accelerate, Trainer and Lightning do to a loader, and how to keep its epochs exact.

They rebuild a DataLoader from its attributes and divide its data among ranks, without telling the
dataset. The call stack is the only sign of it, so the functions here look there, and import none
of them. tests/integrations checks the names below against the real libraries.
"""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..order.epochs import Schedule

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
                "from get_train_dataloader, and evaluate a tfrecord_lite.Dataset), or pass "
                "rank=0, world_size=1 to TFRecordDataset."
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


class AccelerateGuard:
    """Follows one loader through `Accelerator.prepare`, which is to return it as it is.

    Accelerate expects a loader that it divides and pads itself. For ours, `dispatch_batches` and
    `split_batches` do not apply, and `accumulate` forces no update at an epoch's end.
    """

    def __init__(self) -> None:
        self._is_prepared = False
        # Whether its length was asked before `prepare`, and so may have sized a schedule.
        self._has_sized_schedule: bool | None = None

    def note_prepare(self, world_size: int) -> None:
        for frame in callers_in("accelerate.accelerator"):
            accelerator, self._is_prepared = frame.f_locals["self"], True
            if world_size > 1 and "gather" not in vars(accelerator):
                accelerator.gather = _gather_uneven

    def note_length(self, world_size: int) -> None:
        if self._has_sized_schedule is None and world_size > 1 and not self._is_prepared:
            self._has_sized_schedule = not _schedulers_that_step_per_rank()

    def refuse_short_schedule(self) -> None:
        """Raise if a schedule that is as long as one rank's steps would advance for every rank."""
        if self._has_sized_schedule and _schedulers_that_step_per_rank():
            raise RuntimeError(
                "Accelerate advances a prepared scheduler once for each rank, but len(loader) is "
                "one rank's steps, so the schedule would end early. Size it by those, and make the "
                "Accelerator with step_scheduler_with_optimizer=False."
            )
        self._has_sized_schedule = False


def _schedulers_that_step_per_rank() -> list[Any]:
    """Those that have not begun. A loader that is not prepared has no other way to find them."""
    kind = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", None)
    return [
        each
        for each in (gc.get_referrers(kind) if kind else ())
        if type(each) is kind
        and each.step_with_optimizer
        and not each.split_batches
        and not getattr(each.scheduler, "last_epoch", 0)
    ]


def _gather_uneven(tensor: Any) -> Any:
    """`Accelerator.gather`, for the last batches of an epoch too, which differ among the ranks.

    `gather_for_metrics` calls it. Accelerate's own crashes or hangs unless the sizes are equal.
    """
    utils = sys.modules["accelerate.utils"]

    def gather_one(own: Any) -> Any:
        if not own.ndim:
            return utils.gather(own)
        sizes = utils.gather(torch.tensor([len(own)], device=own.device)).tolist()
        if min(sizes) == max(sizes):
            return utils.gather(own)
        padding = own.new_zeros((max(sizes) - len(own), *own.shape[1:]))
        padded = utils.gather(torch.cat([own, padding])).split(max(sizes))
        return torch.cat([rows[:size] for rows, size in zip(padded, sizes, strict=True)])

    return utils.recursively_apply(gather_one, tensor, error_on_other_type=True)


def refuse_uneven_evaluation(epoch: Callable[[], Schedule]) -> None:
    """Raise if a Trainer is about to evaluate on batches that are not all full.

    It weighs the loss of each batch as if it were full, and gathers them as if they were equal.
    """
    for frame in callers_in("transformers.trainer"):
        if frame.f_code.co_name == "evaluation_loop" and epoch().total % epoch().step_size:
            raise RuntimeError(
                "Trainer cannot count each record of a TFRecordLoader once on several ranks: give "
                "evaluate, predict or eval_dataset a tfrecord_lite.Dataset in its place."
            )


def is_lightning_evaluating() -> bool:
    """Whether Lightning is setting up or running `validate`, `test` or the validation of `fit`."""
    return any(callers_in(".loops.evaluation_loop"))
