"""`write_tfds_metadata`: the files that make a folder of shards a TensorFlow Datasets dataset.

The schema becomes leaves, the leaves are tried on every record, and only then is anything written.
TFDS has one way to store each of its features, so one of ours that is stored otherwise is refused,
with the one to use.
"""

from __future__ import annotations

import errno
import glob
import io
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..codec.decode.columns import DEFAULT_ADVICE
from ..codec.decode.decoder import Decoded
from ..errors import (
    Message,
    SchemaError,
    TFRecordError,
    error_about,
    no_such_key,
    option_hint,
    quoted,
)
from ..inference.schemas import declared_decoder
from ..progress import SILENT_SECONDS, Progress
from ..records.compression import compression_of
from ..records.decoding import decode_events, sizer_for
from ..records.finding import DEFAULT_TEMPLATE, INFO_NAME, read_json, resolve
from ..records.frame_reader import Framing
from ..records.names import require_all_shards
from ..records.stream import stream
from ..schema.dtypes import dtype_name
from ..schema.features import (
    Feature,
    FixedLenFeature,
    ImageFeature,
    RaggedFeature,
    RawFeature,
    RowLengths,
    SparseFeature,
    TensorFeature,
    UniformRowLength,
    decoded_mode,
)
from ..schema.ragged import Ragged
from ..schema.schema import Schema, to_schema
from ..storage.files import File, Location, is_url
from ..writing.targets import Target
from .description import (
    FEATURES_NAME,
    MALFORMED,
    STEPS,
    Leaf,
    names_beside,
    names_file,
    nest,
    read_leaves,
)
from .schemas import lowest, schema_of

_SHARD = re.compile(
    r"(?P<prefix>(?P<dataset>[A-Za-z]\w*)-(?=[\w-]+\.tfrecord-))?(?P<split>[\w-]+?)"
    r"(?P<middle>\.tfrecords?)?(?P<index>-\d{5,}(?P<count>-of-\d{5,})?)?"
    r"(?P<suffix>\.tfrec(?:ords?)?)?",
    re.ASCII,
)
_VERSION = re.compile(r"\d+\.\d+\.\d+")
# What an earlier dataset_info.json says that does not depend on the features.
_CREDITS = ("name", "version", "description", "citation", "location", "redistributionInfo")
# The shards are the truth here. An index, or an earlier dataset_info.json, may be out of date.
_FRAMING = Framing(compression="", consults_index=False)
_CHANNELS_BY_PILLOW_MODE = {"1": 1, "L": 1, "I": 1, "I;16": 1, "RGB": 3, "P": 3, "RGBA": 4}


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
    leaves = _labelled_leaves(to_schema(schema), class_names or {})
    Target(f"{folder}/{INFO_NAME}", storage_options)  # Refuses HTTP before anything is read.
    files = resolve(f"{glob.escape(folder)}/*", storage_options=storage_options)
    splits = _splits_of(files)
    try:
        leaves = _check_records(files, leaves)
    except SchemaError as error:
        advice = "TFDS ignores defaults: write it in every record, or leave it out of the schema."
        error.args = (error.args[0].replace(DEFAULT_ADVICE, advice),)
        raise

    texts, info = {}, _earlier_info(files[0])
    if not _is_described(files[0], leaves):
        earlier = files[0].beside(FEATURES_NAME) or files[0].beside(INFO_NAME)
        if earlier and not overwrite:
            hint = option_hint("overwrite", True, "; to replace it, use {}")
            problem = Message("This describes other features or class names", hint)
            raise FileExistsError(errno.EEXIST, problem, earlier.name)
        info = {key: info[key] for key in _CREDITS if key in info}
        texts = {names_file(leaf): "\n".join(leaf.classes) for leaf in leaves if leaf.has_classes}
        tree = nest({leaf.key: leaf for leaf in leaves})
        texts[FEATURES_NAME] = json.dumps(_describe(tree, is_top=True), indent=2)
    info = _identity(folder, files) | info | {"fileFormat": "tfrecord"}
    info["splits"] = [_split_info(*split, info["name"]) for split in splits]
    texts[INFO_NAME] = json.dumps(info, indent=2)  # Last, since this is what makes it a dataset.
    for name, text in texts.items():
        with Target(f"{folder}/{name}", storage_options).replacing() as path:
            Path(path).write_bytes(f"{text}\n".encode())
    return [f"{os.path.dirname(files[0].name)}/{name}" for name in texts]


def _labelled_leaves(schema: Schema, class_names: Mapping[str, Sequence[str]]) -> list[Leaf]:
    """The leaves of the schema, with the class names as TFDS will read them back."""
    if not len(schema):
        raise SchemaError("the schema has no features.")
    leaves = {name: _leaf(name, schema) for name in schema}
    for leaf in list(leaves.values()):
        if leaf.stores_shape:
            del leaves[leaf.child("shape").key]
    nest({leaf.key: leaf for leaf in leaves.values()})  # Refuses "a" beside "a/b".
    keys_by_file: dict[str, str] = {}
    for key, given in class_names.items():
        if key not in leaves:
            raise no_such_key("there are class names, but the schema has no key", key, leaves)
        leaves[key] = _with_classes(leaves[key], given)
        file = names_file(leaves[key])
        is_taken = keys_by_file.setdefault(file.lower(), key) != key
        if is_taken or not file.isprintable() or re.search(r'[\\:*?"<>|]', file):
            problem = f"cannot have class names, which TFDS would look for in {quoted(file)}."
            raise error_about(key, f"{problem} Rename the key.")
    return list(leaves.values())


def _leaf(name: str, schema: Schema) -> Leaf:
    if name in schema.sequences:
        problem = "is a feature list of a SequenceExample, and TFDS reads Examples. Write it as a"
        raise error_about(name, f"{problem} RaggedFeature, under '{STEPS}/' for an episode.")
    feature: Any = schema[name]
    leaf, shape = Leaf(tuple(name.split("/"))), getattr(feature, "shape", ())
    if isinstance(feature, RaggedFeature):
        shape = tuple(p.length for p in feature.partitions if isinstance(p, UniformRowLength))
        leaf = replace(leaf, lengths=(-1,) * (1 + len(feature.partitions) - len(shape)))
        partitions = (*map(RowLengths, leaf.row_lengths_keys), *map(UniformRowLength, shape))
        if (feature.value_key or name, feature.partitions) != (leaf.values_key, partitions):
            theirs = feature._replace(value_key=leaf.values_key, partitions=partitions)
            raise error_about(name, f"is not stored as TFDS stores lists. Write it as {theirs}.")
        feature = feature.element or feature
    elif not isinstance(feature, FixedLenFeature):
        leaf = leaf.in_sequence(-1) if getattr(feature, "sequence", True) else leaf
    elif shape and (leaf.is_step or feature.dtype is str):
        leaf, shape = leaf.in_sequence(shape[0]), shape[1:]
    elif feature.default_value is not None:
        # TFDS fills in one default only. Under any other, every record must have the key.
        is_lowest = np.all(feature.default_value == lowest(feature.dtype))
        leaf = replace(leaf, is_optional=bool(is_lowest))

    if isinstance(feature, SparseFeature | TensorFeature):
        remedy = "Use a RawFeature for an array, or a RaggedFeature for each list."
        raise error_about(name, f"is a {type(feature).__name__}, which TFDS lacks. {remedy}")
    if leaf.is_step and not leaf.lengths:
        remedy = f"Use a RaggedFeature or sequence=True, or a name outside '{STEPS}/'."
        raise error_about(name, f"must have a value for each step of the episode. {remedy}")
    if isinstance(feature, ImageFeature):
        return _image_leaf(leaf, feature)
    if isinstance(feature, RawFeature):
        return _raw_leaf(leaf, feature, schema)
    if feature.dtype is not str:
        return replace(leaf, shape=shape, dtype=dtype_name(feature.dtype))
    if shape:
        raise error_about(name, "is a table of text, which TFDS has as bytes. Use dtype='string'.")
    return replace(leaf, kind="text")


def _image_leaf(leaf: Leaf, feature: ImageFeature) -> Leaf:
    """An image with no mode has -1 channels, until the records tell."""
    mode = decoded_mode(feature)
    channels = {None: -1, "L": 1, "F": 1, "RGB": 3, "RGBA": 4}.get(mode)
    if channels is None:
        raise error_about(leaf.key, f"has the mode {mode!r}, which TFDS lacks. Use L, RGB or RGBA.")
    if feature.dtype == np.float32 and mode != "F":
        problem = "is an image scaled to float32, which TFDS does not give."
        raise error_about(leaf.key, f"{problem} Use uint8 or uint16, or write it with mode='F'.")
    shape = (*(feature.size or (-1, -1)), channels)
    return replace(leaf, kind="image", shape=shape, dtype=feature.dtype.name)


def _raw_leaf(leaf: Leaf, feature: RawFeature, schema: Schema) -> Leaf:
    # `tf.io.decode_raw` has no uint32, and TFDS calls it for little-endian bytes.
    if feature.dtype.str[0] == ">" or feature.dtype == np.uint32:
        problem = f"holds raw {dtype_name(feature.dtype)}, which TFDS cannot read."
        raise error_about(leaf.key, f"{problem} Write a little-endian dtype other than uint32.")
    leaf = replace(leaf, dtype=feature.dtype.name, encoding=feature.compression or "bytes")
    sizes = tuple(size for size in feature.shape if isinstance(size, int))
    if len(sizes) == len(feature.shape):
        return replace(leaf, shape=sizes)
    outer = replace(leaf, path=leaf.path[:-1] if leaf.path[-1] == "value" else leaf.path)
    shape_key, value_key = outer.child("shape").key, outer.child("value").key
    rank: tuple[Any, ...] = getattr(schema.get(shape_key), "shape", ())
    is_theirs = (leaf.key, feature.shape) == (value_key, shape_key) and not leaf.lengths
    if not is_theirs or len(rank) != 1 or rank[0] < 2:
        raise error_about(
            leaf.key,
            "takes its shape from keys that TFDS does not know. Use one dimension of -1. For more, "
            f"outside a sequence, write {value_key!r} as RawFeature({shape_key!r}, dtype), and "
            f"{shape_key!r} as FixedLenFeature([rank], 'int64').",
        )
    return replace(outer, shape=(-1,) * rank[0])


def _with_classes(leaf: Leaf, given: Sequence[str]) -> Leaf:
    """The leaf as class numbers: labels, or the pixels of a mask."""
    key = leaf.key
    if isinstance(given, str | Mapping | Set) or not all(isinstance(name, str) for name in given):
        raise error_about(key, "needs a list of class names. Give one str for each class number.")
    # TFDS strips each line and skips the empty ones, which would shift the later numbers.
    names = tuple(str(name or number) for number, name in enumerate(given))
    for name, count in Counter(names).items():
        if count > 1 or name.splitlines() != [name.strip()]:
            remedy = "TFDS needs distinct names of one line each, with no space at either end."
            raise error_about(key, f"has the class name {quoted(name)}. {remedy}")
    is_mask = leaf.kind == "image" and leaf.shape[-1] in (1, -1) and leaf.dtype != "float32"
    is_list = leaf.kind == "tensor" and leaf.encoding == "none" and "int" in leaf.dtype
    if is_list and len(leaf.shape) == 1 and not leaf.lengths:
        leaf = replace(leaf.in_sequence(leaf.shape[0]), shape=())
    if not (is_mask or (is_list and not leaf.shape)):
        problem = "is not an integer, a list of them or a one-channel image."
        raise error_about(key, f"{problem} Leave it out of class_names.")
    dtype = leaf.dtype if is_mask else "int64"
    return replace(leaf, dtype=dtype, has_classes=True, classes=names, is_optional=False)


def _check_records(files: list[File], leaves: list[Leaf]) -> list[Leaf]:
    """Count each file's `records`, and return the leaves with what only their images tell."""
    schema = schema_of(leaves, decodes_images=False)
    # For each key, the formats of its images with the channels that TFDS would give them.
    images: dict[str, set[tuple[str, int]]] = defaultdict(set)

    def check(decoded: Decoded) -> None:
        columns = dict(zip(schema, decoded.columns, strict=True))
        for leaf in leaves:
            if not leaf.stores_shape:
                _check_column(leaf, columns[leaf.key], images[leaf.key])
        _require_equal_steps({leaf: columns[leaf.key] for leaf in leaves if leaf.is_step})

    decoder, counts = declared_decoder(schema), np.zeros(len(files), np.int64)
    sizer = sizer_for(decoder)
    for file in files:
        file.records = None
    events = stream(files, _FRAMING, sizer)
    with Progress(True, "checked", SILENT_SECONDS) as progress:
        for result in decode_events(events, decoder, _FRAMING, sizer, finish=check):
            assert isinstance(result, tuple)  # Damage is raised.
            counts += np.bincount(result[0].files, minlength=len(files))
            progress.add(len(result[0]))
    for file, count in zip(files, counts.tolist(), strict=True):
        file.records = count
    return [_completed(leaf, images[leaf.key]) if leaf.kind == "image" else leaf for leaf in leaves]


def _check_column(leaf: Leaf, values: Any, images: set[tuple[str, int]]) -> None:
    """Check what decoding does not. The decode loop turns an error's row into a record."""
    rows, count = np.arange(len(values)), len(leaf.classes)
    while isinstance(values, Ragged):
        rows, values = np.repeat(rows, values.lengths), values.values
    if leaf.kind == "image":
        pairs = zip(values.ravel(), rows.tolist(), strict=True)
        sizes = np.reshape([_check_image(leaf, data, row, images) for data, row in pairs], (-1, 2))
    elif leaf.encoding != "none" and values.dtype == object:
        sizes = np.fromiter(map(np.size, values), np.int64, len(values))[:, None]
    # TFDS uses -1 for a label that is withheld, as in a test split.
    elif leaf.has_classes and len(odd := np.argwhere((values < -1) | (values >= count))):
        problem = f"is {values[tuple(odd[0])]}, and class_names has {count} names for it."
        raise error_about(leaf.key, problem, rows[odd[0, 0]])
    else:
        return
    # TFDS stacks the arrays of a list, unless the list is the steps of an episode.
    differs = (sizes[1:] != sizes[:-1]).any(axis=1) & (rows[1:] == rows[:-1])
    if len(leaf.lengths) > leaf.is_step and differs.any():
        problem = f"holds arrays of different sizes, which TFDS allows only under '{STEPS}/'."
        raise error_about(leaf.key, f"{problem} Write them there.", rows[differs.argmax()])


def _check_image(leaf: Leaf, data: bytes, row: int, seen: set[tuple[str, int]]) -> tuple[int, int]:
    """Its height and width. Its format and channels are added to those `seen`."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
    except (OSError, Image.DecompressionBombError):
        raise error_about(leaf.key, "is not a PNG or a JPEG, as TFDS needs.", row) from None
    channels = 4 if leaf.dtype == "float32" else leaf.shape[-1]
    if channels == -1:
        is_transparent = image.mode == "P" and "transparency" in image.info
        channels = 4 if is_transparent else _CHANNELS_BY_PILLOW_MODE.get(image.mode, 0)
    if leaf.shape[0] != -1 and leaf.shape[:2] != (image.height, image.width):
        problem = (
            f"is {image.height} high and {image.width} wide, and TFDS does not resize it to "
            f"{leaf.shape[:2]}. Give its ImageFeature no size, or resize the images."
        )
    elif not channels or any(channels != others for _, others in seen):
        problem = (
            f"has an image of mode {image.mode}, and TFDS needs 1, 3 or 4 channels in all. "
            "Give its ImageFeature a mode, such as 'RGB'."
        )
    elif channels == 4 and image.format == "JPEG":
        problem = "is a JPEG, which TFDS cannot give four channels. Use mode 'RGB'."
    elif leaf.has_classes and _CHANNELS_BY_PILLOW_MODE.get(image.mode) != 1:
        problem = f"has class names, but is a {image.mode} image. Write it as grey."
    else:
        seen.add((str(image.format), channels))
        return image.height, image.width
    raise error_about(leaf.key, problem, row)


def _completed(leaf: Leaf, seen: set[tuple[str, int]]) -> Leaf:
    if leaf.shape[-1] == -1:
        usual = 1 if leaf.has_classes else 3  # Where there is no image to tell.
        leaf = replace(leaf, shape=(*leaf.shape[:2], next((count for _, count in seen), usual)))
    is_jpeg = {name for name, _ in seen} == {"JPEG"} and leaf.dtype == "uint8"
    return replace(leaf, image_format="jpeg" if is_jpeg else "png")


def _require_equal_steps(columns: dict[Leaf, Any]) -> None:
    steps = {}
    for leaf, column in columns.items():
        is_fixed = not isinstance(column, Ragged)
        steps[leaf.key] = np.full(len(column), leaf.lengths[0]) if is_fixed else column.lengths
    for (earlier, expected), (key, counts) in pairwise(steps.items()):
        if (differs := counts != expected).any():
            row = differs.argmax()
            problem = f"has {counts[row]} steps, and {quoted(earlier)} has {expected[row]}."
            remedy = "A step of n values needs partitions=[RaggedFeature.UniformRowLength(n)]."
            raise error_about(key, f"{problem} {remedy}", row)


def _describe(node: Leaf | Mapping[str, Any], is_top: bool = False) -> dict[str, Any]:
    """The content of `features.json`, for leaves in nested dicts."""
    if isinstance(node, Leaf):
        described = _describe_element(node)
        for length in reversed(node.lengths[node.is_step :]):
            content = {"feature": described, "length": length}
            described = _feature("sequence_feature.Sequence", sequence=content)
        return described
    features = {name: _describe(inner) for name, inner in node.items()}
    if is_top and isinstance(node.get(STEPS), dict):
        # RLDS tools expect a nested dataset, which is also the one place where TFDS lets the
        # images of a list differ in size.
        content = {"feature": features[STEPS], "length": -1}
        features[STEPS] = _feature("dataset_feature.Dataset", sequence=content)
    return _feature("features_dict.FeaturesDict", featuresDict={"features": features})


def _describe_element(leaf: Leaf) -> dict[str, Any]:
    content: dict[str, Any] = {"shape": {"dimensions": leaf.shape}, "dtype": leaf.dtype}
    classes = {"numClasses": len(leaf.classes)}
    if leaf.kind == "text":
        return _feature("text_feature.Text", text={})
    if leaf.kind == "image" and leaf.has_classes:
        return _feature("labeled_image.LabeledImage", image=content | {"label": classes})
    if leaf.kind == "image":
        content["encodingFormat"] = leaf.image_format
        return _feature("image_feature.Image", image=content)
    if leaf.has_classes:
        return _feature("class_label_feature.ClassLabel", classLabel=classes)
    content["encoding"] = leaf.encoding
    if leaf.is_optional:  # Older releases of TFDS refuse the field, even if it is false.
        content["optional"] = True
    return _feature("tensor_feature.Tensor", tensor=content)


def _feature(name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{name}", **content}


def _splits_of(files: list[File]) -> list[tuple[str, str, list[File]]]:
    """The name of each split, TFDS's template for the names of its shards, and those in order."""
    splits: dict[str, tuple[str, str, list[File]]] = {}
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
        numbers = "-{SHARD_X_OF_Y}" if shard["count"] else "-{SHARD_INDEX}"
        numbers = numbers if shard["index"] else ""
        template = shard.expand(rf"\g<prefix>{{SPLIT}}\g<middle>{numbers}\g<suffix>")
        splits.setdefault(shard["split"], (shard["split"], template, []))[2].append(file)
    require_all_shards(file.name for file in files)
    for split, template, shards in splits.values():
        count = f"{len(shards):05}"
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


def _split_info(name: str, template: str, shards: list[File], dataset: str) -> dict[str, Any]:
    if not any(file.records for file in shards):
        problem = "this split has no records, so TFDS cannot read it. Fill it, or remove its files."
        raise TFRecordError(problem, path=shards[0].name)
    is_default = template == f"{dataset}-{{SPLIT}}.tfrecord-{{SHARD_X_OF_Y}}"
    return {
        "name": name,
        "filepathTemplate": DEFAULT_TEMPLATE if is_default else template,
        "numBytes": str(sum(file.size or 0 for file in shards)),
        "shardLengths": [str(file.records) for file in shards],
    }


def _identity(folder: str, files: list[File]) -> dict[str, str]:
    """The name and version under which `tfds.load` finds `name/1.0.0` in its `data_dir`."""
    parent, last = os.path.split(folder if is_url(folder) else os.path.abspath(folder))
    name, version = (
        (os.path.basename(parent), last) if _VERSION.fullmatch(last) else (last, "1.0.0")
    )
    shard = _SHARD.fullmatch(files[0].base_name)
    name = re.sub(r"\W", "_", (shard and shard["dataset"]) or name, flags=re.ASCII)
    return {"name": name if name[:1].isalpha() else f"dataset_{name}", "version": version}


def _earlier_info(shard: File) -> dict[str, Any]:
    with suppress(*MALFORMED):
        if file := shard.beside(INFO_NAME):
            info = dict(read_json(file))
            # Hugging Face writes a file of this name too, whose splits are a dict.
            return info if isinstance(info["splits"], list) else {}
    return {}


def _is_described(shard: File, leaves: list[Leaf]) -> bool:
    """Whether the folder's own description reads the same values. It may say more, so it stays."""
    with suppress(TFRecordError):
        if file := shard.beside(FEATURES_NAME):
            names = {leaf.key: list(leaf.classes) for leaf in leaves if leaf.has_classes}
            has_names = names.items() <= names_beside(file).items()
            return has_names and schema_of(read_leaves(file)) == schema_of(leaves)
    return False
