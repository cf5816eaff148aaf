"""Real ranks, under torchrun with gloo on the loopback interface."""

import json
import re
from itertools import product
from pathlib import Path

import pytest
from pytorch.launching import ROOT, torchrun
from pytorch.loaders import torch
from support.record_files import flat, write_numbered

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no torch.distributed")
MANY = [3, 0, 5, 1, 0, 7, 2, 2, 4, 1, 6, 3, 0]
DATASETS = {
    "one": ([25], "plain", {}),
    "many": (MANY, "gzip", {}),
    "tiny": ([1, 0, 1], "zlib", {}),
    "damaged-plain": (MANY, "plain", {3: "payload", 20: "header"}),
    "damaged-gzip": (MANY, "gzip", {3: "payload", 20: "header"}),
    "damaged-streamed": (MANY, "gzip", {3: "payload", 20: "header"}),
}


def test_three_ranks_share_each_epoch(tmp_path):
    (tmp_path / "data").mkdir()
    paths = {name: write_numbered(tmp_path / "data" / name, *how) for name, how in DATASETS.items()}
    cut = Path(write_numbered(tmp_path / "cut", [5, 5], "gzip")[1])
    cut.write_bytes(cut.read_bytes()[:-20])
    torchrun(3, Path(__file__).with_name("rank_program.py"), tmp_path)
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(3)]

    assert [rank["counted"] for rank in ranks] == [paths["many"][rank::3] for rank in range(3)]
    assert [rank["cut"] for rank in ranks] == [str(cut)] * 3
    for (name, (counts, _, damage)), workers in product(DATASETS.items(), [0, 2]):
        intact = set(range(sum(counts))) - set(damage)
        exact = [rank[f"{name} {workers} False"] for rank in ranks]
        assert sorted(flat(flat(each["batches"] for each in exact))) == sorted(intact)
        equal = [rank[f"{name} {workers} True"] for rank in ranks]
        assert {len(each["batches"]) for each in equal} == {each["len"] for each in equal}
        assert equal[0]["states"] == equal[1]["states"] == equal[2]["states"]
        given = flat(flat(each["batches"] for each in equal))
        assert len(intact) - 3 < len(set(given) & intact) == len(set(given))
        assert damage or len(given) == len(set(given))


def test_the_example_learns_and_resumes_on_fewer_ranks(tmp_path):
    example = ROOT / "examples" / "train_ddp.py"
    output = torchrun(2, example, tmp_path, "--stop-after=40")
    output += torchrun(1, example, tmp_path)
    lines = re.findall(r"epoch (\d): (\d+) steps, loss (\S+)", output)
    # Of 2,000 records, the second epoch has 8 steps of 64 behind it when it resumes in steps of 32.
    assert [line[:2] for line in lines] == [("0", "32"), ("1", "47"), ("2", "63")]
    first, second, third = (float(line[2]) for line in lines)
    assert first / 2 > second > third
