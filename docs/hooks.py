"""MkDocs hooks: the site has the repository's layout, and a reference made from the docstrings."""

import re
import subprocess
import sys
from pathlib import Path

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# Their links are relative to the repository, so that they also work as plain Markdown.
SOURCES = ["*.md", "LICENSE", "docs/*.md", "docs/*.png", "docs/*.svg", "examples/*.py"]
MODULES = ["tfrecord_lite", "tfrecord_lite.torch"]


class Doctests(griffe.Extension):
    """Griffe shows doctests as code only under the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")


def on_files(files, config):
    paths = [path.relative_to(ROOT) for pattern in SOURCES for path in ROOT.glob(pattern)]
    ours = [File(path.as_posix(), str(ROOT), config.site_dir, False) for path in paths]
    return Files([file for file in files if file.src_dir != config.docs_dir] + ours)


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "docs/reference.md":
        return markdown
    parts, public = [markdown], {}
    modules = griffe.load(MODULES[0], search_paths=[ROOT]).modules_collection
    for path in MODULES:
        names = sorted(map(str, modules[path].exports), key=str.lower)
        public |= {name: modules[path][name] for name in names}
        parts += [f"## `{path}`", *(f"::: {path}.{name}" for name in names)]
    if missing := [each for item in public.values() for each in undocumented(item, public)]:
        raise PluginError(f"no docstring describes {', '.join(missing)}")
    parts.append("## Commands")
    for command in re.findall(r"^    (\w[\w-]*)", help_of(), re.M):
        parts += [f"### `tfrecord-lite {command}`", f"```text\n{help_of(command)}```"]
    return "\n\n".join(parts)


def undocumented(item, public):
    """The public object, its arguments and its methods, where no docstring describes them."""
    if not item.docstring:
        yield item.path
    elif item.is_function or (item.is_class and "__init__" in item.members):
        described = {"self", "cls", *described_arguments(item, public)}
        yield from (f"{item.path}({p.name})" for p in item.parameters if p.name not in described)
    for name, member in item.members.items() if item.is_class else ():
        if name[0] != "_" and (member.is_function or "property" in member.labels):
            yield from undocumented(member, public)


def described_arguments(item, public):
    """Each is described once, so a docstring may take the rest from another's."""
    text = item.docstring.value
    names = set(re.findall(r"^ {4}\**(\w+): ", text, re.M))
    for other in re.findall(r"(?:As for(?= `\w+`, and so)|[Tt]hose of) `(\w+)`", text):
        names |= described_arguments(public[other], public)
    return names


def help_of(*command):
    arguments = [sys.executable, "-m", "tfrecord_lite", *command, "--help"]
    return subprocess.check_output(arguments, cwd=ROOT, text=True)
