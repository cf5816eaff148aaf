"""One rank of the scenarios that test_trainer.py checks."""

import os
import sys
from functools import partial

import torch
from integrations.two_ranks import OPTIONS, PACKINGS, UNEVEN, run_documented, run_scenarios
from transformers import Trainer, TrainingArguments

import tfrecord_lite as tfr
from tfrecord_lite.torch import TFRecordDataset, TFRecordLoader


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": (self.weight * id).mean()}


class WithoutResuming(Trainer):
    def get_train_dataloader(self):
        return TFRecordLoader("plain", **OPTIONS)


def arguments(folder, **options):
    options = {"num_train_epochs": 3, "per_device_train_batch_size": 6, "save_steps": 1, **options}
    return TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **options)


def documented(packing, updates, accumulation=1):
    """What a whole run sees, and then runs that resume from some of its checkpoints."""
    folder, seen = f"run-{packing}-{accumulation}", []
    for checkpoint in [None, *(f"{folder}/checkpoint-{update}" for update in updates)]:
        saving = "no" if checkpoint else "steps"
        args = arguments(folder, gradient_accumulation_steps=accumulation, save_strategy=saving)
        names = run_documented(
            "Trainer", model=Model(), args=args, files=packing, checkpoint=checkpoint
        )
        seen.append(names["model"].seen)
        torch.distributed.barrier()
    return seen


def train(kind=Trainer, dataset=None, checkpoint=None, **options):
    model = Model()
    trainer = kind(model, arguments("other", save_strategy="no", **options), train_dataset=dataset)
    try:
        trainer.train(checkpoint)
    except RuntimeError as error:
        return {"error": str(error), "seen": model.seen}
    return model.seen


class Echo(Model):
    def forward(self, id):
        return super().forward(id) | {"logits": id}


class WithEvaluationLoader(Trainer):
    def get_eval_dataloader(self, dataset=None):
        return TFRecordLoader("odd", batch_size=6)


def evaluate(dataset, kind=Trainer):
    """The records that the metrics of `evaluate` cover, and what `predict` gives."""
    args = arguments("other", per_device_eval_batch_size=6, label_names=["id"])
    trainer = kind(Echo(), args, compute_metrics=lambda result: {"ids": result.label_ids.tolist()})
    try:
        return trainer.evaluate(dataset)["eval_ids"], trainer.predict(dataset).predictions.tolist()
    except RuntimeError as error:
        return {"error": str(error), "seen": trainer.model.seen}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    early = TFRecordDataset("plain")
    run_scenarios(
        {
            "early": lambda: train(dataset=early),
            "dispatched": lambda: train(dataset=TFRecordDataset("plain")),
            "sharded": lambda: train(
                dataset=TFRecordDataset("plain"), accelerator_config={"dispatch_batches": False}
            ),
            "undivided": lambda: train(
                dataset=TFRecordDataset("plain", shuffle=True, rank=0, world_size=1)
            ),
            **{name: partial(documented, name, [2, 7, 10]) for name in PACKINGS},
            **{f"evaluated {name}": partial(evaluate, tfr.Dataset(name)) for name in UNEVEN},
            "evaluated undivided": lambda: evaluate(TFRecordDataset("odd", rank=0, world_size=1)),
            "evaluated dataset": lambda: evaluate(TFRecordDataset("odd")),
            "evaluated loader": lambda: evaluate(None, WithEvaluationLoader),
            "accumulated": lambda: documented("plain", [4], accumulation=2),
            "skipped": lambda: train(WithoutResuming, checkpoint="run-plain-1/checkpoint-7"),
        }
    )
