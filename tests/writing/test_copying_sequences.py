"""What is read from SequenceExamples keeps its feature lists when it is written again."""

import copy
import io
import pickle
import pickletools

import numpy as np
import pytest
from support.wire import example, floats, framed, ints, steps, strings, unframed

import tfrecord_lite as tfr
from tfrecord_lite.proto import Example, SequenceExample

PAYLOADS = [
    example(
        {"id": ints(number), "both": strings(b"c")},
        {
            "both": steps(ints(number), ints(2)),
            "points": steps(floats(1, 2), floats(), floats(number)),
            "words": steps(*[strings(b"a", b"b")] * number),
        },
    )
    for number in range(3)
]


def source():
    return io.BytesIO(framed(*PAYLOADS))


def written(method, items, schema=None):
    with tfr.Writer(file := io.BytesIO(), schema) as writer:
        for item in items:
            getattr(writer, method)(item)
    return [SequenceExample.FromString(payload) for payload in unframed(file.getvalue())]


def columns_of_rows():
    rows = list(tfr.read(source()))
    return [{key: [row[key] for row in rows] for key in rows[0]}]


def dataset_rows(tmp_path):
    (tmp_path / "in").write_bytes(framed(*PAYLOADS))
    return tfr.Dataset(tmp_path / "in")


WAYS = {
    "read": ("write", lambda _: tfr.read(source())),
    "changed rows": ("write", lambda _: ({**row} for row in tfr.read(source()))),
    "deep copies": ("write", lambda _: map(copy.deepcopy, tfr.read(source()))),
    "read under a schema": ("write", lambda _: tfr.read(source(), tfr.infer_schema(source()))),
    "Dataset": ("write", dataset_rows),
    "read_batches": ("write_batch", lambda _: tfr.read_batches(source(), batch_size=2)),
    "load": ("write_batch", lambda _: [tfr.load(source())]),
    "columns of rows": ("write_batch", lambda _: columns_of_rows()),
}
SCHEMAS = {
    "none": lambda: None,
    "context only": lambda: {"id": tfr.FixedLenFeature([], "int64")},
    "inferred": lambda: tfr.infer_schema(source()),
}


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("way", WAYS)
def test_a_copy_equals_its_source(way, schema, tmp_path):
    method, read = WAYS[way]
    copies = written(method, read(tmp_path), SCHEMAS[schema]())
    assert copies == list(map(SequenceExample.FromString, PAYLOADS))


def test_encode_example_keeps_feature_lists_and_slices_of_them():
    row = next(tfr.read(source()))
    assert SequenceExample.FromString(tfr.encode_example(row)) == SequenceExample.FromString(
        PAYLOADS[0]
    )
    cut = SequenceExample.FromString(tfr.encode_example({"p": row["points"][:2]}))
    assert cut == SequenceExample.FromString(example({}, {"p": steps(floats(1, 2), floats())}))


def test_other_nested_lists_and_a_declared_feature_are_still_flat():
    flat = Example.FromString(example({"x": floats(1, 2, 0)})).SerializeToString()
    assert tfr.encode_example({"x": [np.float32([1, 2]), np.float32([0])]}) == flat
    points = next(tfr.read(source()))["points"]
    assert tfr.encode_example({"x": points}, {"x": tfr.RaggedFeature("float32")}) == flat


def test_a_pickled_row_does_not_need_this_package():
    data = pickle.dumps(next(tfr.read(source())))
    assert not any("tfrecord_lite" in str(argument) for _, argument, _ in pickletools.genops(data))
    assert [step.tolist() for step in pickle.loads(data)["points"]] == [[1, 2], [], [0]]


def test_padded_steps_need_their_schema():
    schema = tfr.Schema({}, {"words": tfr.FixedLenSequenceFeature([2], "string")})
    batch = tfr.load(source(), schema)
    copies = written("write_batch", [batch], schema)
    assert [len(each.feature_lists.feature_list["words"].feature) for each in copies] == [0, 1, 2]
    rows = [{key: column[row] for key, column in batch.items()} for row in range(3)]
    for method, items in ("write_batch", [batch]), ("write_batch", [rows]), ("write", rows):
        with pytest.raises(tfr.SchemaError, match=r"'words'.*padded steps.*schema"):
            written(method, items)
        copies = written(method, items, {"words:length": tfr.FixedLenFeature([], "int64")})
        assert sorted(copies[0].context.feature) == ["words", "words:length"]


def test_steps_come_back_from_pandas():
    pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    frame = tfr.read_arrow(source()).read_pandas()
    originals = list(map(SequenceExample.FromString, PAYLOADS))
    assert written("write_batch", [frame]) == originals
    assert written("write", frame[1:].to_dict("records")) == originals[1:]
