import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import tfrecord_lite as tfr

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", tfr.__all__)
def test_every_public_name_has_a_docstring(name):
    value = getattr(tfr, name)
    methods = [
        member
        for key, member in vars(value).items()
        if key[0] != "_" and inspect.isfunction(member)
    ]
    assert all(each.__doc__ for each in [value, *methods])


def test_the_demo_runs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py"], text=True)
    assert "came back as they were written" in output and "RaggedFeature('int64')" in output
