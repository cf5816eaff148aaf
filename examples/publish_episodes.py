"""From folders of camera frames and arrays of actions to an RLDS dataset.

    python examples/publish_episodes.py recordings reach/1.0.0
    python examples/train_policy.py run --data reach/1.0.0

Each subfolder of `recordings` is an episode: frames named in order, such as `0007.png`, with
`states.npy` and `actions.npy`, which have a row for each frame, and `instruction.txt`. If there is
no such folder, one is made up. Every tenth episode goes to the split "val". The result also opens
with `tfds.builder_from_directory("reach/1.0.0")`.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import tfrecord_lite as tfr


def make_up_recordings(folder: Path, side: int = 32) -> None:
    """An arm moves to a goal that only the camera shows."""
    random = np.random.default_rng(0)
    for number in range(100):
        (episode := folder / f"episode_{number:03}").mkdir(parents=True)
        (row, column), length = random.integers(0, side - 4, 2), random.integers(5, 12)
        goal, frame = np.array([row, column]) / side, np.zeros((side, side, 3), np.uint8)
        frame[row : row + 4, column : column + 4] = 255
        for step in range(length):
            Image.fromarray(frame).save(episode / f"{step:04}.png")
        states = goal + (random.random(2) - goal) * 0.8 ** np.arange(length)[:, None]
        np.save(episode / "states.npy", states)
        np.save(episode / "actions.npy", 0.2 * (goal - states))
        (episode / "instruction.txt").write_text("reach the white square")


def read_episode(folder: Path) -> dict:
    frames = [tfr.decode_image(path.read_bytes(), "RGB") for path in sorted(folder.glob("*.png"))]
    steps = np.arange(len(frames))
    is_last = steps == steps[-1]
    return {
        "episode_metadata/name": folder.name,
        "steps/observation/image": frames,
        "steps/observation/state": np.load(folder / "states.npy"),
        "steps/action": np.load(folder / "actions.npy"),
        "steps/language_instruction": [(folder / "instruction.txt").read_text()] * len(steps),
        # RLDS tools expect these. Each demonstration succeeds, at its last step.
        "steps/reward": is_last.astype(np.float32),
        "steps/discount": np.ones(len(steps), np.float32),
        "steps/is_first": steps == 0,
        "steps/is_last": is_last,
        "steps/is_terminal": is_last,
    }


def schema_like(episode: dict) -> dict:
    def rows(key: str) -> tfr.RaggedFeature:
        width = tfr.RaggedFeature.UniformRowLength(episode[key].shape[1])
        return tfr.RaggedFeature("float32", partitions=[width])

    size = episode["steps/observation/image"][0].shape[:2]
    return {
        "episode_metadata/name": tfr.FixedLenFeature([], str),
        "steps/observation/image": tfr.ImageFeature("RGB", size, sequence=True, format="jpeg"),
        "steps/observation/state": rows("steps/observation/state"),
        "steps/action": rows("steps/action"),
        "steps/language_instruction": tfr.RaggedFeature(str),
        "steps/reward": tfr.RaggedFeature("float32"),
        "steps/discount": tfr.RaggedFeature("float32"),
        "steps/is_first": tfr.RaggedFeature("bool"),
        "steps/is_last": tfr.RaggedFeature("bool"),
        "steps/is_terminal": tfr.RaggedFeature("bool"),
    }


def publish(recordings: Path, dataset: Path) -> None:
    episodes = sorted(path for path in recordings.iterdir() if path.is_dir())
    schema, held_out = schema_like(read_episode(episodes[0])), episodes[9::10]
    splits = {"train": sorted(set(episodes) - set(held_out)), "val": held_out}
    for split, folders in splits.items():
        with tfr.Writer(dataset / f"{split}.tfrecord", schema, max_shard_bytes=2**28) as writer:
            for folder in folders:
                writer.write(read_episode(folder))
        print(f"{split}: {len(folders)} episodes")
    tfr.write_tfds_metadata(dataset, schema)


def main() -> None:
    parser = argparse.ArgumentParser(description="Publish robot recordings as an RLDS dataset.")
    parser.add_argument("recordings", type=Path, nargs="?", default=Path("recordings"))
    parser.add_argument("dataset", type=Path, nargs="?", default=Path("reach/1.0.0"))
    arguments = parser.parse_args()
    if not arguments.recordings.exists():
        make_up_recordings(arguments.recordings)
    publish(arguments.recordings, arguments.dataset)


if __name__ == "__main__":
    main()
