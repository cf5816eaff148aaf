"""Behaviour cloning on a weighted mix of two robot datasets, with a checkpoint.

    python examples/train_policy.py run

The folder `run` gets made-up episodes in the layout of RLDS, their step indexes and the checkpoint.
In each episode an arm moves to a goal that only the camera shows. The policy sees the last two
frames and its own position, and predicts the next actions. Stop it at any time, or with
--stop-after, and start it again: it goes on from the same step of the same shuffle.

With --data it trains on RLDS folders instead, such as the one that publish_episodes.py writes.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import tfrecord_lite as tfr
from tfrecord_lite.torch import TFRecordLoader

SIDE, CHUNK, STEPS_PER_CHECKPOINT = 8, 4, 20
IMAGE, STATE, ACTION = "steps/observation/image", "steps/observation/state", "steps/action"
PAIRS = tfr.RaggedFeature("float32", partitions=[tfr.RaggedFeature.UniformRowLength(2)])
FRAMES = tfr.ImageFeature("L", (SIDE, SIDE), sequence=True, resample="bilinear")
SCHEMA = {IMAGE: FRAMES, STATE: PAIRS, ACTION: PAIRS}
OFFSETS = {IMAGE: [-1, 0], ACTION: range(CHUNK)}


@dataclass
class Robot:
    name: str
    episodes: int
    units_per_metre: float
    weight: float


ROBOTS = [Robot("large", 240, 1, weight=2), Robot("small", 60, 1000, weight=1)]


def write_episodes(path: Path, robot: Robot) -> None:
    random = np.random.default_rng(robot.episodes)
    with tfr.Writer(path, SCHEMA) as writer:
        for _ in range(robot.episodes):
            pixel, length = random.integers(0, SIDE, 2), random.integers(5, 12)
            goal, image = pixel / SIDE, np.zeros((SIDE, SIDE, 1), np.uint8)
            image[tuple(pixel)] = 255
            states = goal + (random.random(2) - goal) * 0.8 ** np.arange(length)[:, None]
            actions = 0.2 * (goal - states)
            units = robot.units_per_metre
            writer.write({IMAGE: [image] * length, STATE: states * units, ACTION: actions * units})


class Normalize:
    """Scales one dataset's states and actions by its own statistics. It must pickle."""

    def __init__(self, path: Path, schema: dict, split: str | None) -> None:
        columns = tfr.load(path, {key: schema[key] for key in (STATE, ACTION)}, split=split)
        steps = {key: episodes.values for key, episodes in columns.items()}
        self.moments = {key: (values.mean(0), values.std(0)) for key, values in steps.items()}

    def __call__(self, step: dict) -> dict:
        return step | {key: (step[key] - mean) / std for key, (mean, std) in self.moments.items()}


def open_steps(path: Path, schema: dict, split: str | None, cache: Path) -> tfr.Dataset:
    normalize = Normalize(path, schema, split)
    episodes = tfr.Dataset(path, schema, split=split, transform=normalize, cache_dir=cache)
    return episodes.steps(OFFSETS)


def made_up_steps(folder: Path, robot: Robot) -> tfr.Dataset:
    path = folder / f"{robot.name}.tfrecord"
    if not path.exists():
        write_episodes(path, robot)
    return open_steps(path, SCHEMA, None, folder / "cache")


def published_steps(folder: Path, dataset: Path) -> tfr.Dataset:
    described = tfr.schema_from_tfds(dataset)
    schema = {IMAGE: FRAMES, STATE: described[STATE], ACTION: described[ACTION]}
    return open_steps(dataset, schema, "train", folder / "cache")


def chunk_loss(policy: torch.nn.Module, batch: dict) -> torch.Tensor:
    """The mean error of the predicted actions, leaving out those past the end of an episode."""
    inputs = torch.cat([batch[IMAGE].flatten(1) / 255, batch[STATE]], dim=1)
    errors = policy(inputs).view_as(batch[ACTION]) - batch[ACTION]
    return errors[~batch[f"{ACTION}:is_pad"]].abs().mean()


def train(
    folder: Path, data: list[Path], epochs: int, workers: int, stop_after: int | None
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if data:
        sources, weights = [published_steps(folder, dataset) for dataset in data], [1] * len(data)
    else:
        sources = [made_up_steps(folder, robot) for robot in ROBOTS]
        weights = [robot.weight for robot in ROBOTS]
    loader = TFRecordLoader(
        sources,
        weights=weights,
        steps_per_epoch=50,
        batch_size=32,
        shuffle=True,
        num_workers=workers,
    )
    torch.manual_seed(0)
    step = sources[0][0]
    inputs, outputs = step[IMAGE].size + step[STATE].size, step[ACTION].size
    policy = torch.nn.Sequential(
        torch.nn.Linear(inputs, 64), torch.nn.ReLU(), torch.nn.Linear(64, outputs)
    )
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    parts = {"loader": loader, "policy": policy, "optimizer": optimizer}
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    def save() -> None:
        partial = checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(checkpoint)

    steps = 0
    for epoch in range(loader.state_dict()["epoch"], epochs):
        losses = []
        for batch in loader:
            loss = chunk_loss(policy, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            steps += 1
            if steps % STEPS_PER_CHECKPOINT == 0 or steps == stop_after:
                save()
            if steps == stop_after:
                return
        save()
        if losses:
            print(f"epoch {epoch}: {len(losses)} steps, loss {np.mean(losses):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Clone the behaviour of two made-up robots.")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("run"))
    parser.add_argument("--data", type=Path, nargs="+", default=[], metavar="RLDS_FOLDER")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
