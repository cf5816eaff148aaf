"""The fuzzer's checks, run without it on their seeds and on every input that it has found."""

from pathlib import Path

import fuzz_examples
import fuzz_foreign
import fuzz_frames
import fuzz_tensors
import fuzz_text
import pytest
from google.protobuf.internal import api_implementation

TARGETS = {
    "examples": fuzz_examples,
    "foreign": fuzz_foreign,
    "frames": fuzz_frames,
    "tensors": fuzz_tensors,
    "text": fuzz_text,
}
FINDINGS = sorted(Path(__file__).parent.glob("findings/*/*"))


@pytest.mark.parametrize("name", TARGETS)
def test_seeds(name):
    for seed in TARGETS[name].seeds():
        TARGETS[name].check(seed)


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_finding(path):
    if path.parent.name == "examples" and api_implementation.Type() != "upb":
        pytest.skip("the oracle is protobuf's upb back end")
    TARGETS[path.parent.name].check(path.read_bytes())
