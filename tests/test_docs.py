"""The manual's examples, run page by page in an empty folder.

`python` blocks share one namespace, and `$ tfrecord-lite` lines in `console` blocks must succeed
unless they end in `# fails`. A block that follows `<!-- needs: module -->` runs only if that module
is installed.
"""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- needs: (\S+) -->\n)?```(python|console)\n(.*?)^```", re.M | re.S)
PAGES_WITH_EXAMPLES = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    namespace = {"__name__": "__main__"}
    for needs, language, code in BLOCK.findall(page.read_text("utf-8")):
        if needs and not importlib.util.find_spec(needs):
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for line in re.findall(r"^\$ tfrecord-lite (.*)", code, re.M):
            command = [sys.executable, "-m", "tfrecord_lite", *shlex.split(line, comments=True)]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == line.endswith("# fails"), f"{line}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?://)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
