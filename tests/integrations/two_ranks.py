"""What the tests of training frameworks share, on both sides of a two-rank launch.

A framework takes many seconds to import, so one launch runs all of a program's scenarios.
"""

import json
import sys
import traceback
from pathlib import Path

import torch
from integrations.recipes import PROGRAMS
from pytorch.launching import torchrun
from support.record_files import flat, write_numbered

from tfrecord_lite.torch import TFRecordLoader

RECORDS = 60
STEPS = 5
OPTIONS = {"batch_size": 6, "shuffle": True, "num_workers": 2}
PACKINGS = ["plain", "gzip"]


# With batches of 6, the ranks share the last two steps of the one, and the last step of the other.
UNEVEN = {"odd": RECORDS + 1, "short": RECORDS + 5}


def launch(program, folder):
    """Run a program on two ranks. Return each scenario's results, as a list by rank."""
    write_numbered(folder / "plain", [RECORDS])
    write_numbered(folder / "gzip", [5, 10] * 4, "gzip")
    for name, records in UNEVEN.items():
        write_numbered(folder / name, [records])
    torchrun(2, "-m", f"integrations.{program}", folder)
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def expected(folder, packing, epochs):
    """Each rank's batches from a loop written by hand, checked to be exact and reshuffled."""
    ranks = []
    for rank in range(2):
        loader = TFRecordLoader(folder / packing, rank=rank, world_size=2, **OPTIONS)
        ranks.append([[batch["id"].tolist() for batch in loader] for _ in range(epochs)])
    for first, second in zip(*ranks, strict=True):
        assert sorted(flat(first + second)) == list(range(RECORDS))
    assert len(set(map(str, ranks[0]))) == epochs
    return [flat(rank) for rank in ranks]


def run_scenarios(scenarios):
    """Run these functions on this rank, and save what each returns or raises."""
    results = {}
    for name, scenario in scenarios.items():
        try:
            results[name] = scenario()
        except Exception as error:
            results[name] = {"error": str(error), "traceback": traceback.format_exc()}
    rank = torch.distributed.get_rank()
    Path(sys.argv[1], f"rank-{rank}.json").write_text(json.dumps(results))
    torch.distributed.barrier()


def run_documented(heading, **names):
    """Run the last block of this recipe, with these variables. Return its own."""
    names["workers"] = OPTIONS["num_workers"]
    exec(compile(PROGRAMS[heading][-1], f"recipes.md: {heading}", "exec"), names)
    return names
