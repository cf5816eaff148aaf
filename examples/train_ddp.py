"""Train a small classifier on several processes, with a checkpoint that resumes in mid-epoch.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_ddp.py run

The folder `run` gets made-up records, sorted by class, and the checkpoint. Stop the job at any
time, or with --stop-after, and start it again on any number of processes.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel

import tfrecord_lite as tfr
from tfrecord_lite.torch import TFRecordLoader

CLASSES, WIDTH, RECORDS_PER_CLASS = 4, 16, 500
STEPS_PER_CHECKPOINT = 10
SCHEMA = {
    "features": tfr.FixedLenFeature([WIDTH], "float32"),
    "label": tfr.FixedLenFeature([], "int64"),
}


def write_records(path: Path) -> None:
    random = np.random.RandomState(0)
    labels = np.arange(CLASSES).repeat(RECORDS_PER_CLASS)
    centres = random.normal(size=(CLASSES, WIDTH))
    features = centres[labels] + random.normal(size=(len(labels), WIDTH))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tfr.Writer(path, SCHEMA) as writer:
        writer.write_batch({"features": features, "label": labels})


def save(path: Path, parts: dict) -> None:
    """The loader's state is the same on every rank, so one rank saves for all."""
    if distributed.get_rank() == 0:
        partial = path.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)


def train(folder: Path, epochs: int, workers: int, stop_after: int | None) -> None:
    records, checkpoint = folder / "train.tfrecord", folder / "checkpoint.pt"
    if distributed.get_rank() == 0 and not records.exists():
        write_records(records)
    distributed.barrier()

    torch.manual_seed(0)
    loader = TFRecordLoader(records, SCHEMA, batch_size=32, shuffle=True, num_workers=workers)
    model = DistributedDataParallel(torch.nn.Linear(WIDTH, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    parts = {"loader": loader, "model": model, "optimizer": optimizer}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    steps = 0
    for epoch in range(loader.state_dict()["epoch"], epochs):
        losses = []
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["features"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            steps += 1
            if steps % STEPS_PER_CHECKPOINT == 0 or steps == stop_after:
                save(checkpoint, parts)
            if steps == stop_after:
                return
        save(checkpoint, parts)
        if losses and distributed.get_rank() == 0:
            print(f"epoch {epoch}: {len(losses)} steps, loss {np.mean(losses):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier under torchrun.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("run"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    distributed.init_process_group("gloo")
    try:
        train(arguments.folder, arguments.epochs, arguments.workers, arguments.stop_after)
        distributed.barrier()
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
