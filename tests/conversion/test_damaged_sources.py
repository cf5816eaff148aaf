"""Foreign files whose headers, arrays or metadata contradict themselves."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest
from support.stored_form import parsed, records_in
from support.wire import example, ints

import tfrecord_lite as tfr
from tfrecord_lite.conversion.formats import jsonl


def npy(shape, dtype="<i8", data=b"", is_fortran=False, version=b"\1\0"):
    header = repr({"descr": dtype, "fortran_order": is_fortran, "shape": shape}).encode()
    return b"\x93NUMPY" + version + struct.pack("<H", len(header)) + header + data


def archive(arrays, metadata="", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as zipped:
        zipped.comment = metadata.encode()
        for name, values in arrays.items():
            with zipped.open(f"{name}.npy", "w") as member:
                member.write(values) if isinstance(values, bytes) else np.save(member, values)
    return file.getvalue()


def layout(feature=None, column=None, **entries):
    schema = json.loads(tfr.Schema({"a": feature} if feature else {}).to_json())
    columns = {"a": column} if column else {}
    return json.dumps({"version": 1, "schema": schema, "columns": columns} | entries)


def assert_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(tfr.TFRecordError, match=message) as caught:
        tfr.convert(path, path.parent / "out.tfrecord")
    assert caught.value.path == str(path)


ARRAYS = {
    "a vast row": (npy((1, 2**50)), "cut short"),
    "a vast Fortran array": (npy((2**25, 2**25), is_fortran=True), "cut short"),
    "a negative size": (npy((-1,)), "no array has its shape"),
    "a size past int64": (npy((1, 0, 2**70)), "no array has its shape"),
    "a bool for a size": (npy((True, True), data=bytes(8)), "no array has its shape"),
    "too many dimensions": (npy((1,) * 70, data=bytes(8)), "not a .npy array"),
    "a dtype with a shape": (npy((2,), "0U2"), "shape of its own"),
    "a later version": (npy((1,), data=bytes(8), version=b"\4\0"), "unknown version"),
    "a vast header": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "not a .npy array"),
    "a code point past Unicode": (npy((1,), ">U1", b"\1\0\0\0"), "not valid Unicode"),
    "endless empty records": (npy((2**50, 0)), "empty rows"),
    "millions of empty strings": (npy((256, 256, 256), "U0"), "empty rows"),
    "endless empty strings": (npy((1, 2**50), "S0"), "empty rows"),
}


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_a_bad_array(tmp_path, name, suffix):
    content, message = ARRAYS[name]
    content = archive({"a": content}) if suffix == "npz" else content
    assert_refused(tmp_path / f"in.{suffix}", content, message)


RAGGED = {"a:values": [1, 2, 3], "a:row_splits": [0, 0, 3]}
PADDED = layout(tfr.FixedLenSequenceFeature([], "int64", allow_missing=True))
BLANK = layout(tfr.RaggedFeature("int64"), {"blanks": [1, 2]})
DEEP = {"a" + ":values" * depth + ":row_splits": [0, 1] for depth in range(40)}
COLUMNS = {
    "splits that wrap": (RAGGED | {"a:row_splits": [0, 2**63 - 1, -2, 3]}, "", "does not rise"),
    "values in no row": (RAGGED | {"a:row_splits": [0]}, "", "does not rise"),
    "no splits": (RAGGED | {"a:row_splits": npy((0,), data=bytes(8))}, "", "does not rise"),
    "deep splits": (DEEP | {"a" + ":values" * 40: [1]}, "", "nested past the limit"),
    "wrong shapes": (RAGGED | {"a:shapes": [[0], [4]]}, "", "does not give a shape"),
    "float shapes": (RAGGED | {"a:shapes": [[0.0], [3.0]]}, "", "does not give a shape"),
    "too few shapes": (RAGGED | {"a:shapes": [[0]]}, "", "does not give a shape"),
    "vast shapes": (RAGGED | {"a:shapes": [[2**50, 0], [3, 1]]}, "", "empty rows"),
    "wide bytes": (RAGGED, layout(tfr.FixedLenFeature([], "string")), "not a list of bytes"),
    "a long length": ({"a": [[1], [2]], "a:length": [1, 2]}, PADDED, "lengths do not fit"),
    "a negative length": ({"a": [[1], [2]], "a:length": [-1, 1]}, PADDED, "lengths do not fit"),
    "nested lengths": ({"a": [[1], [2]], "a:length": [[1], [1]]}, PADDED, "one integer for each"),
    "ragged padding": (RAGGED | {"a:length": [0, 3]}, PADDED, "not one padded array"),
    "a blank with values": (RAGGED | {"a:blanks": [0, 2]}, BLANK, "does not fit the values"),
    "an unknown blank": (RAGGED | {"a:blanks": [7, 0]}, BLANK, "does not fit the values"),
    "blanks of no kind": (RAGGED, BLANK.replace("[1, 2]", "[300]"), "unknown kind of blank"),
    "blanks in no list": (RAGGED, BLANK.replace("[1, 2]", "1"), "unknown kind of blank"),
    "endless records": ({}, layout(records=2**50), "empty rows"),
    "records as text": ({}, layout(records="2"), "not a count"),
    "files in a list": (RAGGED, layout(files=[]), "metadata cannot be read"),
    "a number for a name": (RAGGED, layout(files={"a:values.npy": 1}), "not text"),
    "deep metadata": (RAGGED, '{"version":' + "[" * 60_000, "metadata cannot be read"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_arrays_that_do_not_fit_together(tmp_path, name):
    arrays, metadata, message = COLUMNS[name]
    assert_refused(tmp_path / "in.npz", archive(arrays, metadata), message)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_any_damaged_byte_of_an_archive_is_named_or_harmless(tmp_path, method):
    intact, path = archive({"é": [5]}, layout(records=1), method), tmp_path / "in.npz"
    for position in range(intact.index(b'{"version"') - 2):
        path.write_bytes(intact[:position] + b"\xff" + intact[position + 1 :])
        try:
            paths = tfr.convert(path, tmp_path / "out.tfrecord", ["é"], overwrite=True)
        except tfr.TFRecordError as error:
            assert error.path == str(path)
        else:
            assert records_in(*paths) == parsed([example({"é": ints(5)})])


@pytest.mark.parametrize("values", [("[[]]", "1"), ("1", "[[]]"), ("[[1]]", "[[[]]]")])
def test_empty_lists_that_nest_deeper_than_the_values(tmp_path, values):
    content = "\n".join(f'{{"a": {value}}}' for value in values).encode()
    assert_refused(tmp_path / "in.jsonl", content, "line 2, 'a' is nested more or less deeply")


def test_objects_with_no_key_in_common_take_room_in_proportion():
    row = jsonl._parse(json.dumps({"o": [{str(number): 1} for number in range(500)]}))
    assert sum(map(len, row.values())) <= 1000


@pytest.mark.parametrize(
    "text", ['{"video": []}', '{"sequence": {"length": 1e999}}', '{"tensor": {"shape": [1e999]}}']
)
def test_a_misshapen_features_json(tmp_path, text):
    (tmp_path / "features.json").write_text(text)
    with pytest.raises(tfr.SchemaError, match=r"features\.json: this does not describe"):
        tfr.schema_from_tfds(tmp_path)
