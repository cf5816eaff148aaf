"""Loaders over subsets, mixtures and length groups, alone and combined, with what each promises."""

from typing import NamedTuple

import numpy as np

import tfrecord_lite as tfr

SCHEMA = {"id": tfr.FixedLenFeature([], "int64"), "tokens": tfr.RaggedFeature("int64")}
STEP_SCHEMA = {"id": tfr.RaggedFeature("int64")}
FIRST, SECOND, STEPS = range(60), range(1000, 1024), range(2000, 2048)


class Choice(NamedTuple):
    """`sources` has the ids that may be drawn from each source."""

    source: object
    options: dict
    sources: list


def write_sources(folder):
    for name, numbers in ("first.tfrecord", FIRST), ("second.tfrecord.gz", SECOND):
        with tfr.Writer(folder / name) as writer:
            for number in numbers:
                writer.write({"id": number, "tokens": np.arange(1 + number * 7 % 11)})
    with tfr.Writer(folder / "episodes.tfrecord") as writer:
        for numbers in np.split(np.array(STEPS), [9, 10, 31]):
            writer.write({"id": numbers})


def choices(folder):
    first, second = folder / "first.tfrecord", folder / "second.tfrecord.gz"
    subset = tfr.Dataset(first, SCHEMA).filter(lambda batch: batch["id"] % 5 > 0, keys=["id"])
    kept = [number for number in FIRST if number % 5]
    groups, files = {"group_by_length": "tokens"}, {"schema": SCHEMA}
    mixed = {"weights": [2, 1], **files}
    steps = tfr.Dataset(folder / "episodes.tfrecord", STEP_SCHEMA).steps(prefix="")
    ids_only = tfr.Dataset(second, ["id"])
    return {
        "episodes": Choice(steps, {}, [STEPS]),
        "episodes mixed": Choice([steps, ids_only], {"weights": [2, 1]}, [STEPS, SECOND]),
        "subset": Choice(subset, {}, [kept]),
        "slice": Choice(first, {"split": "[12:]", **files}, [FIRST[12:]]),
        "mixture": Choice([first, second], mixed, [FIRST, SECOND]),
        "groups": Choice(second, groups | files, [SECOND]),
        "steps": Choice(first, {"steps_per_epoch": 23, **files}, [FIRST]),
        "subset groups": Choice(subset, groups, [kept]),
        "everything": Choice(
            [subset, second], {"steps_per_epoch": 17, **mixed, **groups}, [kept, SECOND]
        ),
    }
