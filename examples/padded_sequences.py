"""SequenceExamples of varying length: written, counted, and read in padded, shuffled batches."""

import numpy as np

import tfrecord_lite as tfr

FILES = ["sequences-a.tfrecord", "sequences-b.tfrecord"]
SCHEMA = tfr.Schema(
    {"label": tfr.FixedLenFeature([], "int64")},
    {
        "inputs": tfr.FixedLenSequenceFeature([3], "float32"),
        "tokens": tfr.FixedLenSequenceFeature([], "int64"),
    },
)


def make_input(count_per_file):
    rng = np.random.default_rng(0)
    for number, path in enumerate(FILES):
        with tfr.Writer(path, SCHEMA) as writer:
            for steps in rng.integers(1, 12, count_per_file):
                inputs, tokens = rng.random((steps, 3)), rng.integers(1, 100, steps)
                writer.write({"label": number}, {"inputs": inputs, "tokens": tokens})


def batches(epochs):
    return tfr.read_batches(FILES, SCHEMA, batch_size=8, shuffle=True, seed=0, epochs=epochs)


def real_steps(padded, lengths):
    """From `[N, T, ...]` to the steps that are not padding, end to end."""
    return padded[np.arange(padded.shape[1]) < lengths[:, None]]


if __name__ == "__main__":
    make_input(20)
    print("records:", tfr.count_records(FILES))
    print("counted up to 5:", tfr.count_records(FILES, stop_at=5))
    for batch in batches(epochs=3):
        steps = real_steps(batch["inputs"], batch["inputs:length"])
        print("padded", batch["inputs"].shape, "real", steps.shape)
