"""One rank of the scenarios that test_accelerate.py checks."""

import gc
import os
import sys
from contextlib import suppress
from functools import partial

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from integrations.two_ranks import OPTIONS, PACKINGS, UNEVEN, run_documented, run_scenarios
from pytorch.loaders import id_batches
from torch.utils.data import DataLoader, IterableDataset

from tfrecord_lite.torch import TFRecordDataset, TFRecordLoader


class Wrapper(IterableDataset):
    """A user's dataset around ours, which does not pass on `set_epoch`."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def accelerator(dispatch=None):
    config = DataLoaderConfiguration(dispatch_batches=dispatch)
    return Accelerator(cpu=True, dataloader_config=config)


def prepared_dataset(dispatch, dataset, **options):
    return id_batches(accelerator(dispatch).prepare(DataLoader(dataset, batch_size=6, **options)))


def prepared_loader(dispatch):
    loader = accelerator(dispatch).prepare(TFRecordLoader("plain", **OPTIONS))
    return id_batches(loader) + id_batches(loader)


def gathered(source):
    """The last batches are of other sizes on the two ranks."""
    own = accelerator()
    loader = own.prepare(TFRecordLoader(source, batch_size=6))
    results = [own.gather_for_metrics((b["id"], {"loss": torch.tensor(0.5)})) for b in loader]
    assert all(scalars["loss"].tolist() == [0.5, 0.5] for _, scalars in results)
    return torch.cat([ids for ids, _ in results]).tolist()


def scheduled(is_sized_early=True, prepares_loader=True, **options):
    """The learning rate of each step, under a schedule that should fall to 0 in one epoch."""
    gc.collect()  # The schedulers of earlier scenarios.
    own, loader, rates = Accelerator(cpu=True, **options), TFRecordLoader("plain", batch_size=6), []
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
    steps = len(loader) if is_sized_early else len(own.prepare(loader)) * own.num_processes
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    optimizer, schedule = own.prepare(optimizer, schedule)
    try:
        for _ in own.prepare(loader) if prepares_loader else loader:
            rates += schedule.get_last_lr()
            optimizer.step()
            schedule.step()
    except RuntimeError as error:
        return {"error": str(error), "rates": rates}
    return rates


def documented(packing, last_step):
    """Interrupted after so many steps, and resumed."""
    seen = []

    def train_step(batch):
        seen.append(batch["id"].tolist())
        if len(seen) == last_step:
            names["accelerator"].save_state(f"run-{packing}-{last_step}")
            torch.distributed.barrier()
            raise InterruptedError

    for checkpoint in (None, f"run-{packing}-{last_step}"):
        model = torch.nn.Linear(1, 1)
        names = {"accelerator": accelerator(), "model": model, "checkpoint": checkpoint}
        names |= {"optimizer": torch.optim.SGD(model.parameters()), "train_step": train_step}
        with suppress(InterruptedError):
            run_documented("Accelerate", files=packing, batch_size=6, epochs=3, **names)
    return seen


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    early = TFRecordDataset("plain")
    accelerator()
    datasets = {
        "early": (early, {}),
        "plain": (TFRecordDataset("plain"), {}),
        "workers": (TFRecordDataset("plain"), {"num_workers": 2}),
        "ranked": (TFRecordDataset("plain", rank=torch.distributed.get_rank(), world_size=2), {}),
        "wrapped": (Wrapper(TFRecordDataset("plain")), {}),
        "undivided": (TFRecordDataset("plain", rank=0, world_size=1), {}),
    }
    scenarios = {
        **{f"gathered {name}": partial(gathered, name) for name in UNEVEN},
        "sized early": scheduled,
        "sized early, unprepared": partial(scheduled, prepares_loader=False),
        "stepped by hand": partial(scheduled, step_scheduler_with_optimizer=False),
        "sized late": partial(scheduled, is_sized_early=False),
        "skipped": lambda: skip_first_batches(TFRecordLoader("plain", **OPTIONS), 2),
        "rebuilt": lambda: prepare_data_loader(TFRecordLoader("plain", **OPTIONS)),
    }
    for dispatch in (None, True, False):
        scenarios[f"loader {dispatch}"] = partial(prepared_loader, dispatch)
        for name, (dataset, options) in datasets.items():
            scenarios[f"{name} {dispatch}"] = partial(
                prepared_dataset, dispatch, dataset, **options
            )
    for packing in PACKINGS:
        for step in (7, 10):
            scenarios[f"documented {packing} {step}"] = partial(documented, packing, step)
    run_scenarios(scenarios)
