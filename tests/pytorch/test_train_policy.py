"""`examples/train_policy.py`, run as a user would."""

import re
import subprocess
import sys
from pathlib import Path

from pytorch.loaders import torch

SCRIPT = Path(__file__).parents[2] / "examples" / "train_policy.py"


def train(folder, *flags):
    output = subprocess.check_output([sys.executable, SCRIPT, folder, *flags], text=True)
    weights = torch.load(folder / "checkpoint.pt", weights_only=True)["policy"]
    return list(map(float, re.findall(r"loss (\S+)", output))), weights


def test_the_loss_falls_and_a_resumed_run_ends_with_the_same_weights(tmp_path):
    losses, weights = train(tmp_path / "whole")
    assert len(losses) == 4 and losses[-1] < losses[0] / 2
    train(tmp_path / "resumed", "--stop-after", "73")
    _, resumed = train(tmp_path / "resumed", "--workers", "0")
    torch.testing.assert_close(resumed, weights)


def test_it_learns_from_what_publish_episodes_writes(tmp_path):
    publish = [sys.executable, SCRIPT.with_name("publish_episodes.py")]
    subprocess.run([*publish, tmp_path / "recordings", tmp_path / "reach"], check=True)
    losses, _ = train(tmp_path / "run", "--data", tmp_path / "reach", "--workers", "0")
    assert losses[-1] < losses[0] / 2
