"""Values of every kind, and the rows of a DataFrame, read back as one shuffled stream."""

import numpy as np
import pandas as pd

import tfrecord_lite as tfr

SCHEMA = {
    "id": tfr.FixedLenFeature([], "int64"),
    "score": tfr.FixedLenFeature([], "float32", default_value=-1.0),
    "name": tfr.FixedLenFeature([], str, default_value="unknown"),
    "readings": tfr.VarLenFeature("float32"),
    # The writer stores each matrix's shape under this second key.
    "matrix": tfr.RawFeature("matrix_shape", "float64"),
}


def make_input():
    with tfr.Writer("table-rows.tfrecord", SCHEMA) as writer:
        for number in range(6):
            row = {"id": number, "score": number / 2, "name": f"n° {number}"}
            matrix = np.full((2, number + 1), number / 3)
            writer.write(row | {"readings": [0.5] * number, "matrix": matrix})

    frame = pd.DataFrame(
        {
            "id": [6, 7, 8],
            "score": [3.0, None, 4.0],
            "name": ["six", "seven", None],
            "readings": [[1.0], None, [2.0, 3.0]],
            "matrix": [np.eye(size) for size in (1, 2, 3)],
        }
    )
    with tfr.Writer("table-frame.tfrecord", SCHEMA) as writer:
        writer.write_batch(frame)


def batches(epochs):
    options = {"shuffle": True, "shuffle_buffer": 1000, "seed": 0, "epochs": epochs}
    for batch in tfr.read_batches("table-*.tfrecord", SCHEMA, batch_size=3, **options):
        yield batch | {"readings": batch["readings"].to_dense()}


if __name__ == "__main__":
    make_input()
    for batch in batches(epochs=2):
        shapes = [matrix.shape for matrix in batch["matrix"]]
        print(batch["id"], batch["score"], batch["name"], batch["readings"].shape, shapes)
