"""One rank under torchrun: reads each dataset in a folder, with a collective in every step."""

import json
import sys
from itertools import product
from pathlib import Path

import torch
import torch.distributed as distributed

import tfrecord_lite as tfr
from tfrecord_lite.records import numbered
from tfrecord_lite.torch import TFRecordLoader


def one_epoch(source, workers, equal_steps):
    options = {"num_workers": workers, "equal_steps": equal_steps, "on_error": lambda error: None}
    options["shuffle_buffer"] = 100 if source.name.endswith("streamed") else None
    loader = TFRecordLoader(source, batch_size=4, shuffle=True, **options)
    batches, states = [], []
    for batch in loader:
        if equal_steps:
            distributed.all_reduce(torch.ones(1))
        batches.append(batch["id"].tolist())
        states.append(loader.state_dict())
    return {"len": len(loader), "batches": batches, "states": states}


def main(folder):
    distributed.init_process_group("gloo")
    counted, walk_frames = [], numbered.walk_frames
    numbered.walk_frames = lambda file, *rest: counted.append(file.name) or walk_frames(file, *rest)
    TFRecordLoader(folder / "data" / "many", batch_size=4, max_cache_bytes=0)
    results = {"counted": list(counted)}
    try:
        TFRecordLoader(folder / "cut", batch_size=4, sample=1, max_cache_bytes=0)
    except tfr.CorruptRecordError as error:
        results["cut"] = error.path
    for source, workers, equal_steps in product(
        sorted((folder / "data").iterdir()), [0, 2], [False, True]
    ):
        results[f"{source.name} {workers} {equal_steps}"] = one_epoch(source, workers, equal_steps)
    (folder / f"rank-{distributed.get_rank()}.json").write_text(json.dumps(results))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
