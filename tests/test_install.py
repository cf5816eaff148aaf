"""The package as a user gets it: installed outside the checkout, and run from there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.wire import numbered

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree's package, committed."""
    copy = tmp_path / "repository"
    shutil.copytree(
        ROOT / "tfrecord_lite", copy / "tfrecord_lite", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (
        ["init", "-q"],
        ["add", "."],
        ["commit", "-qm", "Add the package", "--no-gpg-sign"],
    ):
        run(*git, *arguments)
    return copy


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_reads_a_file(repository, tmp_path, way):
    package, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if way == "wheel":
        (repository / "build/lib/tfrecord_lite").mkdir(parents=True)  # An earlier install's.
        (repository / "build/lib/tfrecord_lite/deleted.py").touch()
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        (package,) = tmp_path.glob("*-py3-none-any.whl")
    run(*PIP, "install", "--no-deps", "--target", site, package)
    (tmp_path / "data").write_bytes(numbered(3))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "import tfrecord_lite as t; print(t.proto.__file__, t.load('data')['id'])"
    assert (
        run(sys.executable, "-c", code, **outside)
        == f"{site / 'tfrecord_lite/proto/__init__.py'} [0 1 2]\n"
    )
    assert (
        run(shutil.which("tfrecord-lite", path=site / "bin"), "count", "data", **outside) == "3\n"
    )
    assert (site / "tfrecord_lite" / "py.typed").exists()
    assert not (site / "tfrecord_lite" / "deleted.py").exists()
