"""Files that are not TFRecord, against `json` and `numpy.load`.

An input is a byte that picks the kind of file, and parts with `SEPARATOR` between them. For JSON
Lines they are the metadata and the lines. For arrays they are the metadata, and for each array
`name|dtype|shape|Fortran order|data`. Lengths, checksums and fingerprints are mended.
"""

import gzip
import io
import json
import re
import struct
import tempfile
import warnings
import zipfile
import zlib
from functools import partial
from itertools import chain
from pathlib import Path
from urllib.parse import quote

import numpy as np
from fuzz_oracles import array_columns, array_rows, json_records, leaves
from support import wire

import tfrecord_lite as tfr
from tfrecord_lite.conversion.formats import FORMATS, ColumnSelection, naming_file
from tfrecord_lite.conversion.formats.tfrecord import TableEncoder
from tfrecord_lite.order.epochs import EpochPlan, Schedule
from tfrecord_lite.order.state import restore_state
from tfrecord_lite.proto import SequenceExample
from tfrecord_lite.storage.files import LocalFile

SEPARATOR = b"\xef\xef"
METADATA = "tfrecord_lite.json"
# Arrays that hold no values may state millions of records.
MOST_RECORDS = 300
LISTED_TYPES = ("FixedLenFeature", "VarLenFeature", "RaggedFeature", "FixedLenSequenceFeature")
LANES = {"world_size": 1, "num_workers": 1, "drop_last": False, "equal_steps": False}
STATE = {"version": 2, "files": "1", "seed": 0, "limit": None, "lanes": LANES | {"batch_size": 2}}
TOKENS = [
    re.compile(pattern)
    for pattern in (rb'"[^"]*"', rb"'[^']*'", rb"-?\d+|null|true", rb"\[[^][]*\]", rb"{[^{}]*}")
]
NUMBERS = [b"%d" % number for number in (-1, 0, 1, 2, 3, 256, 2**31, 2**62, 2**63, 10**400)]
WORDS = rb"""null true 0.5 1e39 1e999 NaN [] [[]] [1,2] [null] {} [{}] {"base64":""} "" "\ud800" "a"
"a/b" "a:length" "string" "str" "bool" "float16" "uint64" "complex64" "bfloat16" "FixedLenFeature"
"VarLenFeature" "RaggedFeature" "FixedLenSequenceFeature" "RawFeature" "TensorFeature"
"ImageFeature" {"type":"SparseFeature","index_key":"i","value_key":"v","dtype":"int64","size":4}
""".split()
DTYPES = [
    *(
        b"'%s'" % name
        for name in b"? i1 u1 >i2 u8 f2 >f8 g c8 S0 S1 U0 >U1 V0 V1 O M8[s] T".split()
    ),
    b"[('x','u1')]",
    b"[]",
]


def check(data):
    if not data:
        return
    with tempfile.TemporaryDirectory(prefix="fuzz-") as folder, warnings.catch_warnings():
        # NumPy and Python remark on old dtype names, and on the source text of odd headers.
        for category in (DeprecationWarning, SyntaxWarning, UserWarning):
            warnings.simplefilter("ignore", category)
        CHECKS[data[0] % len(CHECKS)](Path(folder), data[1:])


def imported(format, path):
    """The records that `convert` would write, or None after an error of ours."""
    try:
        source, data, left = LocalFile(str(path), path.stat().st_size), b"", MOST_RECORDS
        with naming_file(source.name):
            (batches,) = FORMATS[format].read([source], ColumnSelection())
            for frames, bounds in chain.from_iterable(map(TableEncoder().frames, batches)):
                data += frames[: bounds[: left + 1][-1]].tobytes()
                if (left := left - (len(bounds) - 1)) <= 0:
                    break
    except tfr.TFRecordError as error:
        assert error.path == str(path), error
        return None
    return list(map(SequenceExample.FromString, wire.unframed(data)))


def compare(messages, columns, described):
    """`columns` has each key's rows. `described` is the schema in the metadata."""
    features = described.get("features", {}) | described.get("sequences", {})
    keys = {key for each in messages for key in (*each.context.feature, *steps_of(each))}
    assert described or keys <= columns.keys()
    for key, rows in columns.items():
        assert min(len(rows), MOST_RECORDS) == len(messages)
        if not all(map(is_listed, features.values())):
            continue  # Such a feature stores other values, and maybe under any key.
        is_float = float in set(map(type, leaves(rows)))
        if key in features:
            is_float = is_float_type(features[key]["dtype"])
        for message, row in zip(messages, rows, strict=False):
            if key not in keys:  # It may be no text at all, which protobuf cannot look up.
                stored, expected = [], as_stored(row, is_float)
            elif key in steps_of(message):
                stored = list(map(values, steps_of(message)[key].feature))
                steps = row if isinstance(row, list) else [row]  # A lone value is a list of one.
                expected = [as_stored(step, is_float) for step in steps]
            else:
                stored, expected = values(message.context.feature[key]), as_stored(row, is_float)
            assert stored == expected, (key, stored, expected)


def steps_of(message):
    return message.feature_lists.feature_list


def is_listed(feature):
    return feature["type"] in LISTED_TYPES and not feature.keys() & {"value_key", "partitions"}


def is_float_type(name):
    return not is_string_type(name) and np.dtype(tfr.VarLenFeature(name).dtype).kind == "f"


def is_string_type(name):
    return name is not None and tfr.VarLenFeature(name).dtype in (bytes, str)


def values(feature):
    kind = feature.WhichOneof("kind")
    return list(map(repr, getattr(feature, kind).value)) if kind else []


def as_stored(value, is_float):
    items = leaves(value)
    if is_float:
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            return list(map(repr, np.array(items, np.float64).astype(np.float32).tolist()))
    assert not any(isinstance(item, float) and not item.is_integer() for item in items)
    return [repr(item if isinstance(item, bytes) else int(item)) for item in items]


def check_json_lines(folder, data, is_compressed=False):
    metadata, _, content = data.rpartition(SEPARATOR)
    stored = gzip.compress(content, 1, mtime=0) if is_compressed else content
    (path := folder / "in.jsonl").write_bytes(stored)
    fingerprint = [len(stored), zlib.crc32(stored)]
    if metadata := metadata.replace(b"@", str(fingerprint).encode()):
        (folder / f".in.jsonl.{METADATA}").write_bytes(metadata)
    if (messages := imported("jsonl", path)) is None:
        return
    records = json_records(gzip.decompress(stored) if stored[:2] == b"\x1f\x8b" else stored)
    assert min(len(records), MOST_RECORDS) == len(messages)
    keys = {key for record in records for key in record}
    document = json.loads(metadata or "{}")
    described = document["schema"] if document.get("fingerprint") == fingerprint else {}
    compare(messages, {key: [each.get(key, []) for each in records] for key in keys}, described)


def npy_bytes(dtype=b"", shape=b"", is_fortran=b"", data=b""):
    order = b"True" if is_fortran else b"False"
    header = b"{'descr':%s,'fortran_order':%s,'shape':(%s)}" % (dtype, order, shape)
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + data


def zipped(members, comment=b"", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def check_arrays(folder, data, format):
    metadata, *parts = data.split(SEPARATOR)
    contents = {}
    for name, *fields in (part.split(b"|", 4) for part in parts):
        contents[re.sub(rb"[^\w:]", b"", name).decode()[:60] or "a"] = npy_bytes(*fields)
    if format == "npz":
        files = {name + ".npy": name for name in contents}
        members = {file: contents[name] for file, name in files.items()}
        (path := folder / "in.npz").write_bytes(zipped(members | {METADATA: metadata}))
    else:
        files, path = {quote(name) + ".npy": name for name in sorted(contents)}, folder
        for file, name in files.items():
            (folder / file).write_bytes(contents[name])
        (folder / METADATA).write_bytes(metadata)
    if (messages := imported(format, path)) is not None:
        loaders = {file: partial(loaded, contents[name]) for file, name in files.items()}
        compare_arrays(messages, files, loaders, metadata)


def loaded(content):
    try:
        return np.load(io.BytesIO(content))
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
    return np.empty(0)  # An object array may pass only if no row of it is read.


def compare_arrays(messages, names, loaders, metadata):
    """`names` and `loaders` go by file name."""
    document = json.loads(metadata or "{}")
    if len(messages) == MOST_RECORDS or document.get("records") == 0:
        return  # Not all was read.
    assert len(messages) == (document.get("records") or len(messages))
    names = names | document.get("files", {})
    arrays = {names[file]: load for file, load in loaders.items()}
    described = document.get("schema", {})
    features = described.get("sequences", {}) | described.get("features", {})
    columns = {}
    for key in features or array_columns(arrays):
        feature = features.get(key, {})
        if feature and not is_listed(feature):
            return
        is_strings = is_string_type(feature.get("dtype"))
        columns[key] = array_rows(key, arrays, is_strings)
        if feature.get("type") == "FixedLenSequenceFeature" and not is_strings:
            lengths = array_rows(key + ":length", arrays)
            pairs = list(zip(columns[key], lengths, strict=True))
            assert all(0 <= length <= len(row) for row, length in pairs)
            columns[key] = [row[:length] for row, length in pairs]
    compare(messages, columns, described)


def check_npy_file(folder, data):
    (path := folder / "a.npy").write_bytes(data)
    if (messages := imported("npy", path)) is not None:
        compare_arrays(messages, {"a": "a"}, {"a": partial(loaded, data)}, None)


def check_npz_file(folder, data):
    (path := folder / "in.npz").write_bytes(data)
    if (messages := imported("npz", path)) is not None:
        with zipfile.ZipFile(path) as archive:
            names = {file: file[:-4] for file in archive.namelist() if file.endswith(".npy")}
            loaders = {file: lambda file=file: loaded(archive.read(file)) for file in names}
            comment = archive.comment if archive.comment.startswith(b'{"version"') else None
            compare_arrays(messages, names, loaders, comment)


def check_features(folder, data):
    (path := folder / "features.json").write_bytes(data)
    try:
        schema = tfr.schema_from_tfds(folder, decode_images=len(data) % 4 > 0)
    except tfr.TFRecordError as error:
        assert error.path == str(path), error
        return
    assert isinstance(json.loads(data), dict)
    assert tfr.Schema.from_json(schema.to_json()) == schema


def check_dataset_info(folder, data):
    """The counts may show a shard to be cut. Whatever else the file says, the records are read."""
    (folder / "dataset_info.json").write_bytes(data)
    (path := folder / "d-train.tfrecord-00000-of-00001").write_bytes(wire.framed(b"a", b"b"))
    try:
        assert list(tfr.read_records(path)) == [b"a", b"b"]
    except tfr.CorruptRecordError as error:
        assert (error.path, error.kind) == (str(path), "cut")
        *_, split = (each for each in json.loads(data)["splits"] if each["name"] == "train")
        (count,) = split.get("shardLengths", split.get("shard_lengths"))
        assert int(count) > 2


def check_loader_state(_, data):
    try:
        state = json.loads(data)
    except (ValueError, RecursionError):
        return
    try:
        plan, choices = EpochPlan(Schedule(2)), {"files": "1", "seed": 0}
        epoch, position, *_ = restore_state(plan, choices, 1, state)
    except ValueError:
        return
    assert (epoch, position) == (state["epoch"], state["position"])
    assert isinstance(epoch + position, int) and min(epoch, position) >= 0
    assert all(state.get(name) == STATE[name] for name in STATE if name not in ("version", "lanes"))
    assert not position or state["lanes"]["batch_size"] == 2


CHECKS = [
    check_json_lines,
    partial(check_json_lines, is_compressed=True),
    partial(check_arrays, format="npy"),
    partial(check_arrays, format="npz"),
    check_npy_file,
    check_npz_file,
    check_features,
    check_dataset_info,
    check_loader_state,
]


def mutated(data, generator):
    """Swap one value for another. Changed bytes seldom leave JSON or a header that parses."""
    if not (spots := [match for token in TOKENS for match in token.finditer(data, 1)]):
        return data
    spot = generator.choice(spots)
    word = generator.choice(generator.choice([WORDS, NUMBERS, [each[0] for each in spots]]))
    if spot[0].startswith(b"'"):
        word = generator.choice(DTYPES)
    elif generator.random() < 0.2:
        word = generator.choice([b"[%s]" % spot[0], spot[0] + b"," + word])
    return data[: spot.start()] + word + data[spot.end() :]


def seeds():
    kinds = [
        json_seeds(),
        json_seeds()[:2],
        array_seeds()[::2],
        array_seeds(),
        [saved(np.arange(6, dtype="<i2").reshape(2, 3).T), saved(np.array(["é", ""]), (3, 0))],
        [
            zipped({"a.npy": npy_bytes(b"'u1'", b"2,", b"", b"ab")}, method=method)
            for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA)
        ],
        list(map(text, features_seeds())),
        [text({"splits": [{"name": "train", "shardLengths": [n]}]}) for n in ("2", 3, 1e300)],
        [text(STATE | {"epoch": 1, "position": position}) for position in (0, 7)],
    ]
    return [bytes([kind]) + seed for kind, group in enumerate(kinds) for seed in group]


def text(value):
    return json.dumps(value, separators=(",", ":")).encode()


def saved(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def layout(feature, column=None, is_sequence=False, **extras):
    schema = tfr.Schema({}, {"a": feature}) if is_sequence else tfr.Schema({"a": feature})
    columns = {} if column is None else {"a": column}
    return text({"version": 1, "schema": json.loads(schema.to_json()), "columns": columns} | extras)


def json_seeds():
    lines = [
        '{"a":1,"t":"é\\u00e9","n":null}\r\n\n{"a":1.5e3,"l":[1,-2],"ok":true}\r{"l":[],"a":NaN}',
        '{"m":{"x":1},"o":[{"k":"a"},{"k":"b"}],"b":{"base64":"/w=="}}\n{"o":[]}',
        '{"s":[[1],[]],"d":[[[9223372036854775807]]]}\n{"s":[],"e":[[]]}',
    ]
    described = [
        (tfr.RaggedFeature("int64"), {"blanks": [1, 2], "is_scalar": True}, False, "1", "null"),
        (tfr.RaggedFeature("float32"), {"has_null_steps": True}, True, "[[1.5],[]]", "[]"),
        (tfr.FixedLenFeature([2, 1], str), None, False, '[["a"],["b"]]', '[[""],[""]]'),
        (tfr.RawFeature([-1, 2], "float64"), None, False, "[[1,2]]", "[[3,4],[5,6]]"),
        (tfr.TensorFeature("int8", sequence=True), None, False, "[[1,2]]", "[[3],[4,5]]"),
        (tfr.ImageFeature("L"), None, False, "[[[1],[2]]]", "[[[3]]]"),
    ]
    inputs = [line.encode() for line in lines] + [lines[0].encode("utf-16")]
    for feature, column, is_sequence, *rows in described:
        metadata = layout(feature, column, is_sequence, fingerprint="@").replace(b'"@"', b"@")
        inputs.append(metadata + SEPARATOR + "\n".join(f'{{"a":{row}}}' for row in rows).encode())
    return inputs


def array_seeds():
    def array(name, values, dtype="i1"):
        values = np.array(values, dtype)
        shape = "".join(f"{size}," for size in values.shape)
        return f"{name}|'{dtype}'|{shape}||".encode() + values.tobytes()

    def described(*arguments):
        return layout(*arguments, records=2, files={"b.npy": "a"})

    ragged = array("a:values", [97, 98, 99], "u1"), array("a:row_splits", [0, 0, 3])
    nested = array("a:values:values", [1, 2], "u1"), array("a:values:row_splits", [0, 1, 1, 2])
    shaped = *ragged, array("a:shapes", [[0, 1], [3, 1]])
    padded = array("a", [[1, 0], [2, 3]]), array("a:length", [1, 2])
    blanks = array("a:blanks", [2, 0], "u1")
    partitioned = tfr.RaggedFeature("int64", "v", [tfr.RaggedFeature.RowLengths("n")])
    inputs = [
        (b"", array("a", [[1.5, 2], [3, 4]], ">f4"), array("b", [True, False], "?")),
        (b"", array("a", ["é", "bc"], "<U2"), array("b", [b"x", b""], "S1"), b"c|'u8'|2,0|F|"),
        (b"", *ragged),
        (b"", *shaped),
        (b"", *nested, ragged[1]),
        (described(tfr.FixedLenFeature([2], "int32")), array("b", [[1, 2], [3, 4]])),
        (described(tfr.FixedLenFeature([], "string")), *ragged),
        (described(tfr.RaggedFeature("int64"), {"blanks": [1, 2]}), *ragged, blanks),
        (described(tfr.RaggedFeature("string"), {"blanks": [2]}), *nested, ragged[1]),
        (described(tfr.RaggedFeature("int64"), {"has_null_steps": True}, True), *nested, ragged[1]),
        (described(tfr.FixedLenSequenceFeature([], "int64"), None, True), *padded),
        (described(partitioned), *nested, ragged[1]),
        (described(tfr.RawFeature(["h", 1], "uint8")), *shaped),
        (described(tfr.TensorFeature("uint8")), *shaped),
        (described(tfr.ImageFeature("L", (1, 1))), array("a", [[[[1]]], [[[2]]]], "u1")),
    ]
    return list(map(SEPARATOR.join, inputs))


def features_seeds():
    def tensor(dimensions, dtype, **more):
        return {"tensor": {"shape": {"dimensions": dimensions}, "dtype": dtype, **more}}

    def old(name, content):
        return {"type": f"a.{name}", "content": content}

    features = [
        tensor(["2", 1e3], "int32", optional=True),
        tensor([-1, -1], "float64", encoding="zlib"),
        {"sequence": {"feature": {"sequence": {"feature": {"text": {}}}}, "length": "-1"}},
        {"sequence": {"feature": {"boundingBox": {}}, "length": 3}},
        {"video": {"shape": {"dimensions": [-1, 8, 8, 3]}, "dtype": "uint8"}},
        {"translation": {"languages": ["en", "de"]}},
        {"pythonClassName": "a.Audio", "jsonFeature": {"json": '{"lazy_decode":true}'}},
    ]
    return [
        *({"featuresDict": {"features": {"a": feature}}} for feature in features),
        old("FeaturesDict", {"a": old("Image", {"shape": [None, None, 1]})}),
    ]
