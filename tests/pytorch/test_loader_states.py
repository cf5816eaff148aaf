"""Saved states of each version, and the batches that followed them when they were saved.

Checkpoints hold such states. If a test here fails, mend the code and not the files. The first
five states of version 1 are from the first release that had a loader, and the rest from the second.
"""

import json
from pathlib import Path

import pytest
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordLoader, id_batches
from support.record_files import SCHEMA

pytestmark = ABOUT_THE_MACHINE
FOLDER = Path(__file__).parents[1] / "support" / "saved"
OLD, NEW = (json.loads((FOLDER / f"states-{version}.json").read_text()) for version in (1, 2))


def resumed(case, state=None):
    files = case["files"]
    source = str(FOLDER / files) if isinstance(files, str) else [str(FOLDER / f) for f in files]
    loader = TFRecordLoader(source, SCHEMA, **case["arguments"])
    loader.load_state_dict(state or case["state"])
    return loader


@pytest.mark.parametrize("name", OLD)
def test_a_state_of_version_1_finishes_its_epoch(name):
    case = OLD[name]
    loader = resumed(case)
    rest, next_epoch = id_batches(loader), id_batches(loader)
    if case["arguments"].keys() & {"weights", "steps_per_epoch"}:  # Those epochs were samples.
        assert len(rest) == len(case["rest"])
    else:
        assert rest == case["rest"]
    if name in ("plain", "plain, buffered", "gzip, buffered", "length groups"):
        assert next_epoch == case["next_epoch"]
    first = resumed(case)
    next(iter(first))
    assert first.state_dict()["version"] == 2
    assert id_batches(resumed(case, first.state_dict())) == rest[1:]


@pytest.mark.parametrize("name", NEW)
def test_a_state_of_version_2_goes_on_as_it_did(name):
    loader = resumed(case := NEW[name])
    assert loader.state_dict() == case["state"]
    assert [id_batches(loader), id_batches(loader)] == [case["rest"], case["next_epoch"]]
