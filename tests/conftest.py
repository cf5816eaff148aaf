import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TFRECORD_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CORPUS = os.environ.get("TFRECORD_CORPUS")


@pytest.fixture
def corpus():
    """The folder of public files, which are not part of this project."""
    if not CORPUS:
        pytest.skip("TFRECORD_CORPUS is not set")
    return Path(CORPUS)


def pytest_generate_tests(metafunc):
    """A test that takes `corpus_entry` runs for each file of the manifest."""
    if "corpus_entry" in metafunc.fixturenames:
        entries = json.loads(Path(CORPUS, "manifest.json").read_text()) if CORPUS else []
        for entry in entries:
            entry["path"] = Path(CORPUS, entry["file"])
        metafunc.parametrize("corpus_entry", entries, ids=[entry["name"] for entry in entries])
