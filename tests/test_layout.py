"""The shape of the package: which part may import which, and what an import loads."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tfrecord_lite

PACKAGE = Path(tfrecord_lite.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))
# Each may import only itself and those after it.
LAYERS = """
    __main__ cli torch __init__ previews conversion tables tfds integrity reading inference writing
    records storage order codec schema proto progress limits errors
"""
RANKS = {layer: rank for rank, layer in enumerate(LAYERS.split())}
EXTRAS = {
    "PIL",
    "torch",
    "pyarrow",
    "pandas",
    "polars",
    "duckdb",
    "fsspec",
    "dask",
    "distributed",
    "isal",
    "cramjam",
    "cv2",
    "tensorflow",
}


def parts_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


def imports_of(path):
    """Every name imported anywhere in the module, as a list of its parts."""
    package = ".".join([PACKAGE.name, *parts_of(path)[:-1]])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: "/".join(parts_of(path)))
def test_imports_run_downwards(path):
    layer, imports = parts_of(path)[0], list(imports_of(path))
    own = [name for name in imports if name[0] == PACKAGE.name]
    ranks = {".".join(name): RANKS.get("".join(name[1:2]), RANKS["__init__"]) for name in own}
    assert [name for name, rank in ranks.items() if rank < RANKS[layer]] == []
    assert layer == "torch" or all(name[0] != "torch" for name in imports)


def test_no_modules_import_each_other():
    def name_of(path):
        return ".".join([PACKAGE.name, *parts_of(path)]).removesuffix(".__init__")

    names, graph = set(map(name_of, MODULES)), {}
    for path in MODULES:
        # `from a import b` imports the module `a.b` if there is one, and otherwise `a`.
        choices = [[".".join(name), ".".join(name[:-1])] for name in imports_of(path)]
        graph[name_of(path)] = {next((n for n in each if n in names), "") for each in choices}
    assert graph["tfrecord_lite.reading.api"] > {"tfrecord_lite.reading.reader"}
    TopologicalSorter(graph).prepare()  # Its error lists the circle.


def test_the_codec_touches_no_file():
    for path in PACKAGE.glob("codec/**/*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {name[0] for name in imports_of(path)}
        assert not names & {"open", "pathlib", "shutil", "tempfile", "mmap"}, path


def test_importing_and_reading_load_neither_pillow_nor_an_extra():
    code = (
        "import io, sys; from tfrecord_lite import *; file = io.BytesIO()\n"
        "with Writer(file) as writer: writer.write({'a': 1})\n"
        "file.seek(0); assert load(file)['a'] == 1; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert not {name.partition(".")[0] for name in loaded.split()} & EXTRAS


def test_reading_usual_records_does_not_wait_for_protobuf(tmp_path):
    with tfrecord_lite.Writer(path := tmp_path / "a.tfrecord") as writer:
        writer.write({"a": [1, 300], "b": "text"})
    code = "import sys, tfrecord_lite as tfr; tfr.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, path]
    loaded = subprocess.check_output(command, cwd=PACKAGE.parent, text=True).split()
    assert "tfrecord_lite.reading.reader" in loaded and "google.protobuf" not in loaded
