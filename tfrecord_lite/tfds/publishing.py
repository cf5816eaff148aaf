"""`write_tfds_metadata`: the files that make a folder of shards a TensorFlow Datasets dataset."""

from __future__ import annotations

import errno
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..codec.decode.columns import DEFAULT_ADVICE
from ..errors import Message, SchemaError, TFRecordError, did_you_mean, option_hint, quoted
from ..records.compression import compression_of
from ..records.finding import resolve
from ..records.names import require_all_shards
from ..records.splits import DEFAULT_TEMPLATE, INFO_NAME, read_json
from ..schema.features import Feature
from ..schema.schema import to_schema
from ..storage.files import File, Location, is_url
from ..writing.targets import Target
from .checking import check_records
from .description import FEATURES_NAME, MALFORMED, Leaf, description_of, read_leaves
from .folder import names_beside, names_file
from .schemas import leaves_of, refuse, schema_of, with_classes

_SHARD = re.compile(
    r"(?:(?P<dataset>[A-Za-z]\w*)-(?=[\w-]+\.tfrecord-))?(?P<split>[\w-]+?)(?:\.tfrecords?)?"
    r"(?:-(?P<index>\d{5,})(?:-of-(?P<count>\d{5,}))?)?(?:\.tfrec(?:ords?)?)?",
    re.ASCII,
)
_VERSION = re.compile(r"\d+\.\d+\.\d+")
# What an earlier dataset_info.json says that does not depend on the features.
_CREDITS = ("name", "version", "description", "citation", "location", "redistributionInfo")


def write_tfds_metadata(
    folder: Location,
    schema: Mapping[str, Feature],
    *,
    class_names: Mapping[str, Sequence[str]] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Make a folder of shards a dataset that `tfds.builder_from_directory` opens.

    This writes `features.json`, `dataset_info.json` and the files of class names. It first reads
    every record, to count it and to check that TFDS can decode it. Call it again after adding or
    rewriting a split: the description and citation in `dataset_info.json` are kept.

    Args:
        folder: A path or URL. Its shards are uncompressed, and their names give their splits:
            `train.tfrecord-00000-of-00008`, `train-00000-of-00008.tfrecord`, `train.tfrecord`,
            `train-00000.tfrecord` or TFDS's own `name-train.tfrecord-00000-of-00008`. The dataset
            is named after the folder, and `name/1.0.0`, as TFDS has it, also gives its version.
        schema: The features that TFDS is to read. Keys such as `a/b` become nested dicts, and those
            under `steps/` become the nested dataset of an RLDS episode.
        class_names: Names by class number for each key of labels or masks, as `class_names` returns
            them. A class whose name is "" is named by its number.
        overwrite: Replace metadata that describes other features.
        storage_options: Passed to fsspec for a URL.

    Returns:
        The paths of the files that were written.

    Raises:
        SchemaError: If TFDS cannot express a feature, or a record does not fit. Nothing is written.
        FileExistsError: If the folder describes other features, and `overwrite` is false.

    Example:
        >>> _ = tfr.convert("train.tfrecord", "flowers/train.tfrecord", shards=2)
        >>> schema = {"label": tfr.FixedLenFeature([], "int64")}
        >>> _ = tfr.write_tfds_metadata("flowers", schema, class_names={"label": list("abcde")})
        >>> tfr.count_records("flowers", split="train[:10%]")
        10
    """
    folder = os.fsdecode(folder).rstrip("/")
    if not isinstance(class_names, Mapping | None):
        raise TypeError('class_names is a dict of lists, such as {"label": ["cat", "dog"]}')
    leaves, names = _labelled_leaves(schema, class_names or {})
    Target(f"{folder}/{INFO_NAME}", storage_options)  # Refuses HTTP before anything is read.
    files = resolve(f"{glob.escape(folder)}/*", storage_options=storage_options)
    splits = _splits_of(files)
    try:
        counts, leaves = check_records(files, leaves)
    except SchemaError as error:
        advice = "TFDS ignores defaults: write it in every record, or leave it out of the schema."
        error.args = (error.args[0].replace(DEFAULT_ADVICE, advice),)
        raise

    texts, info = {}, _earlier_info(files[0])
    if not _is_described(files[0], leaves, names):
        earlier = files[0].beside(FEATURES_NAME) or files[0].beside(INFO_NAME)
        if earlier and not overwrite:
            hint = option_hint("overwrite", True, "; to replace it, use {}")
            problem = Message("This describes other features or class names", hint)
            raise FileExistsError(errno.EEXIST, problem, earlier.name)
        info = {key: info[key] for key in _CREDITS if key in info}
        texts = {
            names_file(leaf): "\n".join(names[leaf.key]) for leaf in leaves if leaf.has_classes
        }
        texts[FEATURES_NAME] = json.dumps(description_of(leaves), indent=2)
    info = _identity(folder, files) | info | {"fileFormat": "tfrecord"}
    by_file = dict(zip(files, counts, strict=True))
    info["splits"] = [_split_info(shards, by_file, info["name"]) for shards in splits]
    texts[INFO_NAME] = json.dumps(info, indent=2)  # Last, since this is what makes it a dataset.
    for name, text in texts.items():
        with Target(f"{folder}/{name}", storage_options).replacing() as path:
            Path(path).write_bytes(f"{text}\n".encode())
    return [f"{os.path.dirname(files[0].name)}/{name}" for name in texts]


def _labelled_leaves(
    schema: Mapping[str, Feature], class_names: Mapping[str, Sequence[str]]
) -> tuple[list[Leaf], dict[str, list[str]]]:
    """The leaves of the schema, and the class names as TFDS will read them back."""
    leaves, names, keys_by_file = leaves_of(to_schema(schema)), {}, dict[str, str]()
    for key, given in class_names.items():
        if key not in leaves:
            remedy = f"Leave it out of class_names.{did_you_mean(key, leaves)}"
            refuse(key, "has class names, but is not in the schema", remedy)
        if isinstance(given, str | Mapping | Set) or not all(isinstance(n, str) for n in given):
            refuse(key, "needs a list of class names", "Give one str for each class number.")
        # TFDS strips each line and skips the empty ones, which would shift the later numbers.
        names[key] = [str(name or number) for number, name in enumerate(given)]
        seen: set[str] = set()
        for name in names[key]:
            if name in seen or name.splitlines() != [name.strip()]:
                remedy = "TFDS needs distinct names of one line each, with no space at either end."
                refuse(key, f"has the class name {quoted(name)}", remedy)
            seen.add(name)
        leaves[key] = with_classes(leaves[key], names[key])
        file = names_file(leaves[key])
        is_taken = keys_by_file.setdefault(file.lower(), key) != key
        if is_taken or not file.isprintable() or re.search(r'[\\:*?"<>|]', file):
            problem = f"cannot have class names, which TFDS would look for in {quoted(file)}"
            refuse(key, problem, "Rename the key.")
    return list(leaves.values()), names


def _splits_of(files: list[File]) -> list[list[File]]:
    """The shards of each split, in order."""
    splits = defaultdict(list)
    for file in files:
        if compression := compression_of(file, "auto"):
            raise TFRecordError(
                f"TFDS does not read {compression} files. Convert it to a plain one.",
                path=file.name,
            )
        shard = _SHARD.fullmatch(file.base_name)
        if not shard or shard["split"] == "all":  # To TFDS, "all" means every split.
            raise TFRecordError(
                "the name does not tell the split. Name the shards like "
                "'train.tfrecord-00000-of-00008', and move other records out of the folder.",
                path=file.name,
            )
        splits[shard["split"]].append(file)
    require_all_shards(file.name for file in files)
    for split, shards in splits.items():
        template, count = _template(shards[0]), f"{len(shards):05}"
        for index, file in enumerate(shards):
            number = f"{index:0{len(count)}}"
            name = template.format(
                SPLIT=split, SHARD_INDEX=number, SHARD_X_OF_Y=f"{number}-of-{count}"
            )
            if file.base_name != name:
                raise TFRecordError(
                    f"the split {quoted(split)} is not one whole set of shards, numbered from 0: "
                    f"this should be {quoted(name)}. Add missing ones, or remove stale ones.",
                    path=file.name,
                )
    return list(splits.values())


def _shard(file: File) -> re.Match[str]:
    shard = _SHARD.fullmatch(file.base_name)
    assert shard
    return shard


def _template(file: File) -> str:
    """The file's name, with TFDS's variables for its split and its numbers."""
    name, shard = file.base_name, _shard(file)
    if shard["index"]:
        last, variable = (
            ("count", "{SHARD_X_OF_Y}") if shard["count"] else ("index", "{SHARD_INDEX}")
        )
        name = name[: shard.start("index")] + variable + name[shard.end(last) :]
    return name[: shard.start("split")] + "{SPLIT}" + name[shard.end("split") :]


def _split_info(shards: list[File], counts: Mapping[File, int], dataset: str) -> dict[str, Any]:
    if not any(map(counts.get, shards)):
        problem = "this split has no records, so TFDS cannot read it. Fill it, or remove its files."
        raise TFRecordError(problem, path=shards[0].name)
    template = _template(shards[0])
    if template == f"{dataset}-{{SPLIT}}.tfrecord-{{SHARD_X_OF_Y}}":
        template = DEFAULT_TEMPLATE
    return {
        "name": _shard(shards[0])["split"],
        "filepathTemplate": template,
        "numBytes": str(sum(file.size or 0 for file in shards)),
        "shardLengths": [str(counts[file]) for file in shards],
    }


def _identity(folder: str, files: list[File]) -> dict[str, str]:
    """The name and version under which `tfds.load` finds `name/1.0.0` in its `data_dir`."""
    parent, last = os.path.split(folder if is_url(folder) else os.path.abspath(folder))
    name, version = (
        (os.path.basename(parent), last) if _VERSION.fullmatch(last) else (last, "1.0.0")
    )
    name = re.sub(r"\W", "_", _shard(files[0])["dataset"] or name, flags=re.ASCII)
    return {"name": name if name[:1].isalpha() else f"dataset_{name}", "version": version}


def _earlier_info(shard: File) -> dict[str, Any]:
    with suppress(*MALFORMED):
        if file := shard.beside(INFO_NAME):
            info = dict(read_json(file))
            # Hugging Face writes a file of this name too, whose splits are a dict.
            return info if isinstance(info["splits"], list) else {}
    return {}


def _is_described(shard: File, leaves: list[Leaf], names: dict[str, list[str]]) -> bool:
    """Whether the folder's own description reads the same values. It may say more, so it stays."""
    with suppress(TFRecordError):
        if file := shard.beside(FEATURES_NAME):
            has_names = names.items() <= names_beside(file).items()
            return has_names and schema_of(read_leaves(file)) == schema_of(leaves)
    return False
