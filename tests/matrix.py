"""Run the tests on every supported Python, with the oldest and the newest dependencies.

    python tests/matrix.py [ENVIRONMENT ...] [--build-only] [-- PYTEST ARGUMENTS]

Environments are kept in .venv-matrix/. They hold no extras, so tests that need one are skipped.
The one with protobuf's C++ backend comes from conda-forge, and needs micromamba on the PATH.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
TOOLS = ["pytest", "hypothesis"]
SUFFIXES = {"upb": "", "python": "-pure", "cpp": "-cpp"}


class Environment(NamedTuple):
    python: str
    age: str
    back_end: str = "upb"

    @property
    def name(self):
        return f"{self.python}-{self.age}" + SUFFIXES[self.back_end]

    @property
    def folder(self):
        return ROOT / ".venv-matrix" / f"{self.python}-{self.age}"

    @property
    def executable(self):
        return self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


ENVIRONMENTS = [
    *(Environment(python, age) for python in PYTHONS for age in ("oldest", "newest")),
    Environment(PYTHONS[-1], "newest", back_end="python"),
    Environment(PYTHONS[0], "conda", back_end="cpp"),
]


class SetupError(Exception):
    pass


def main():
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    known = {environment.name: environment for environment in ENVIRONMENTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="ENVIRONMENT", help=", ".join(known))
    parser.add_argument("--build-only", action="store_true", help="run no tests")
    arguments = parser.parse_args(sys.argv[1:split])
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no environment is named {min(unknown)}: choose from {', '.join(known)}")

    lines, has_failed = [], False
    for name in arguments.names or known:
        print(f"== {name}", flush=True)
        try:
            detail = build(known[name])
            is_ok = arguments.build_only or run_tests(known[name], sys.argv[split + 1 :])
        except SetupError as error:
            is_ok, detail = False, str(error)
        has_failed |= not is_ok
        lines.append(f"{name:17} {'ok' if is_ok else 'FAILED':7} {detail}")
    print("", *lines, sep="\n")
    return int(has_failed)


def build(environment):
    """Make the environment or bring it up to date. Gives the versions that it holds."""
    if environment.age == "conda":
        return build_with_conda(environment)
    if not environment.executable.exists():
        output_of(find_python(environment.python), "-m", "venv", environment.folder)
    pip = [environment.executable, "-m", "pip", "--disable-pip-version-check"]
    floors = dependency_floors(environment.python)
    if environment.age == "oldest":
        wanted = [f"{name}=={oldest_release(pip, name, floor)}" for name, floor in floors.items()]
    else:
        wanted = [f"{name}>={floor}" for name, floor in floors.items()]
    output_of(*pip, "install", "--upgrade", "--only-binary=:all:", *wanted, *TOOLS)
    installed = output_of(*pip, "freeze").lower().split()
    return " ".join(line for line in installed if line.partition("==")[0] in floors)


def build_with_conda(environment):
    """No wheel has protobuf's C++ backend, and conda-forge's builds have it only before 5.27."""
    if not environment.executable.exists():
        if not shutil.which("micromamba"):
            raise SetupError("micromamba is not on the PATH: install it")
        wanted = [f"python={environment.python}", "protobuf=4.25", "numpy", "crc32c", "pillow"]
        create = ["micromamba", "create", "--yes", "--prefix", environment.folder]
        output_of(*create, "--override-channels", "--channel=conda-forge", *wanted, *TOOLS)
    show = "from google.protobuf import __version__ as v; print(f'protobuf=={v}', end='')"
    return output_of(environment.executable, "-c", show)


def run_tests(environment, pytest_arguments):
    variables = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": environment.back_end}
    command = [environment.executable, "-m", "pytest", "-q", "--ignore=tests/integrations"]
    command += pytest_arguments
    return subprocess.call(command, cwd=ROOT, env=variables) == 0


def find_python(version):
    candidates = [shutil.which(f"python{version}")]
    if pyenv := shutil.which("pyenv"):
        versions = Path(output_of(pyenv, "root").strip(), "versions")
        candidates += sorted(versions.glob(f"{version}.*/bin/python"), reverse=True)
    for candidate in filter(None, candidates):
        # A pyenv shim is on the PATH even for a version that is not selected, and then fails.
        done = subprocess.run([candidate, "--version"], capture_output=True, text=True)
        if done.stdout.startswith(f"Python {version}."):
            return candidate
    raise SetupError(f"Python {version} is neither on the PATH nor in pyenv: install it")


def dependency_floors(python):
    """The least version of each dependency. Python 3.10 has no TOML parser."""
    text = (ROOT / "pyproject.toml").read_text("utf-8")
    listed = re.search(r"^dependencies = \[(.*?)\]", text, re.M | re.S)[1]
    floors = re.findall(r'"([\w-]+)>=([\d.]+)(?:; python_version >= .([\d.]+))?', listed.lower())
    return {
        name: floor for name, floor, since in floors if numbers(python) >= numbers(since or "3")
    }


def oldest_release(pip, name, floor):
    """The first release from the floor on that has a wheel for this Python."""
    listing = output_of(*pip, "index", "versions", "--only-binary=:all:", name)
    releases = re.search(r"Available versions: (.*)", listing)[1].split(", ")
    # Some versions of pip also list the releases that come only as source.
    trial = [*pip, "install", "--dry-run", "--no-deps", "--only-binary=:all:"]
    for release in sorted(releases, key=numbers):
        if numbers(release) >= numbers(floor):
            done = subprocess.run([*trial, f"{name}=={release}"], capture_output=True)
            if not done.returncode:
                return release
    raise SetupError(f"{name}>={floor} has no wheel for this Python")


def numbers(version):
    return [int(number) for number in re.findall(r"\d+", version)]


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
        raise SetupError(f"this failed: {' '.join(map(str, command))}")
    return done.stdout


if __name__ == "__main__":
    sys.exit(main())
