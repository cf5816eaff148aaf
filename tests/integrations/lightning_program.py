"""One rank of the scenarios that test_lightning.py checks."""

import os
import sys
from functools import partial

import lightning
import torch
from integrations.two_ranks import OPTIONS, PACKINGS, run_documented, run_scenarios
from torch.utils.data import DataLoader

from tfrecord_lite.torch import TFRecordDataset, TFRecordLoader

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
TWO_RANKS = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", **QUIET}


class Model(lightning.LightningModule):
    def __init__(self, make_loader=None):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
        self.make_loader = make_loader

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return (self.weight * batch["id"]).mean()

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)

    def train_dataloader(self):
        return self.make_loader()

    def predict_dataloader(self):
        return self.make_loader()


class Validated(Model):
    def validation_step(self, batch):
        pass

    def val_dataloader(self):
        return loader(shuffle=False, num_workers=0)


class Evaluated(Model):
    def validation_step(self, batch):
        self.seen.append(batch["id"].tolist())
        size = float(len(batch["id"]))  # Lightning would round the ranks' mean of an int down.
        self.log("mean", batch["id"].float().mean(), batch_size=size, sync_dist=True)

    test_step = validation_step


def evaluate(method, batch_size, shuffle):
    model, data = Evaluated(), TFRecordLoader("odd", batch_size=batch_size, shuffle=shuffle)
    (metrics,) = getattr(trainer(), method)(model, data, verbose=False)
    return model.seen, metrics["mean"]


def loader(source="plain", **options):
    return TFRecordLoader(source, **{**OPTIONS, **options})


def trainer(callbacks=(), **options):
    options = {"max_epochs": 3, "enable_checkpointing": bool(callbacks), **options}
    return lightning.Trainer(callbacks=list(callbacks), **TWO_RANKS, **options)


def fit(data=None, checkpoint=None, model=None, **options):
    model = model or Model(loader)
    trainer(**options).fit(model, data, ckpt_path=checkpoint)
    return model.seen


def resumed(name, saving, kind=Model, **options):
    """What runs see that resume from each of the checkpoints of one run."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(name, "{step}", save_top_k=-1, **saving)
    make_loader = partial(loader, num_workers=0)
    fit(model=kind(make_loader), callbacks=[saver], **options)
    torch.distributed.barrier()
    return {
        file[5:-5]: fit(model=kind(make_loader), checkpoint=f"{name}/{file}", **options)
        for file in sorted(os.listdir(name))
    }


def documented(packing):
    """Stopped in the second epoch, and resumed."""
    saver = lightning.pytorch.callbacks.ModelCheckpoint(f"run-{packing}", every_n_train_steps=7)
    first, second = Model(), Model()
    names = {"files": packing, "batch_size": 6, "checkpoint": None}
    run_documented("Lightning", model=first, trainer=trainer([saver], max_steps=7), **names)
    names["checkpoint"] = saver.best_model_path
    run_documented("Lightning", model=second, trainer=trainer(), **names)
    return first.seen + second.seen


def cycled_beside_a_longer_loader():
    class Both(Model):
        def training_step(self, batch):
            return super().training_step(batch[0])

    def model():
        return Both(lambda: [loader(limit=24, num_workers=0), loader(num_workers=0)])

    saver = lightning.pytorch.callbacks.ModelCheckpoint("cycled", every_n_train_steps=3)
    whole = fit(model=model(), max_epochs=1, callbacks=[saver])
    return whole, fit(model=model(), max_epochs=1, checkpoint=saver.best_model_path)


def fabric_resumes():
    fabric, data = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp"), loader()
    fabric.launch()
    data.set_epoch(1, skip_batches=2)
    data = fabric.setup_dataloaders(data)
    return [batch["id"].tolist() for _ in range(2) for batch in data]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    early = {packing: loader(packing, persistent_workers=True) for packing in PACKINGS}
    odd = partial(loader, "odd", shuffle=False, drop_last=True)
    every_step = {"every_n_train_steps": 1}
    run_scenarios(
        {
            **{f"early {name}": partial(fit, data) for name, data in early.items()},
            **{f"documented {name}": partial(documented, name) for name in PACKINGS},
            "limited": lambda: fit(limit_train_batches=2),
            "reloaded": lambda: fit(reload_dataloaders_every_n_epochs=1),
            "overfit given": lambda: fit(loader(), overfit_batches=2),
            "overfit hook": lambda: fit(overfit_batches=2),
            "predict given": lambda: trainer().predict(Model(), odd()),
            "predict hook": lambda: trainer().predict(Model(odd)),
            **{
                f"{method} {size} {shuffle}": partial(evaluate, method, size, shuffle)
                for method in ("validate", "test")
                for size, shuffle in ((6, False), (1, False), (1, True))
            },
            "each epoch": lambda: resumed("each epoch", {}),
            "each epoch by steps": lambda: resumed("by steps", {}, max_epochs=-1, max_steps=15),
            "each step": lambda: resumed("each step", every_step),
            "each validation": lambda: resumed("validation", {}, Validated, val_check_interval=2),
            "cycled": cycled_beside_a_longer_loader,
            "own dataloader": lambda: fit(
                DataLoader(TFRecordDataset("plain"), batch_size=6, num_workers=2), max_epochs=1
            ),
            "fabric": fabric_resumes,
        }
    )
