"""Question-answering features to a pickled list of one dict per record."""

import pickle

import numpy as np

import tfrecord_lite as tfr

LENGTH = 512
ANSWER_KEYS = ["start_positions", "end_positions", "answer_types"]


def schema(is_training):
    scalars = ["unique_ids", *ANSWER_KEYS] if is_training else ["unique_ids"]
    lists = ["input_ids", "input_mask", "segment_ids"]
    return {key: tfr.FixedLenFeature([], "int64") for key in scalars} | {
        key: tfr.FixedLenFeature([LENGTH], "int64") for key in lists
    }


def make_input(path, count, is_training):
    rng = np.random.default_rng(0)
    mask = np.arange(LENGTH) < rng.integers(64, LENGTH, (count, 1))
    columns = {
        "unique_ids": np.arange(count),
        "input_ids": rng.integers(1, 30522, (count, LENGTH)) * mask,
        "input_mask": mask,
        "segment_ids": mask & (np.arange(LENGTH) >= 16),
    }
    if is_training:
        starts = rng.integers(16, 56, count)
        answers = starts, starts + rng.integers(8, size=count), rng.integers(5, size=count)
        columns.update(zip(ANSWER_KEYS, answers, strict=True))
    with tfr.Writer(path) as writer:
        writer.write_batch(columns)


def to_pickle(source, target, is_training):
    records = []
    for batch in tfr.read_batches(source, schema(is_training), batch_size=1000, progress=True):
        rows = zip(*batch.values(), strict=True)
        records += [dict(zip(batch, row, strict=True)) for row in rows]
    with open(target, "wb") as file:
        pickle.dump(records, file)
    print(f"{target}: {len(records)} records")


if __name__ == "__main__":
    make_input("train.tfrecord", 2500, is_training=True)
    make_input("eval.tfrecord", 300, is_training=False)
    to_pickle("train.tfrecord", "train.pkl", is_training=True)
    to_pickle("eval.tfrecord", "eval.pkl", is_training=False)
