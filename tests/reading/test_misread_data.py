"""Files that could be read as something they are not: ranking lists and empty lists."""

import io
import pickle

import pytest
from support.wire import example, field, floats, framed, ints, steps, strings

import tfrecord_lite as tfr

DOCUMENT, QUERY = example({"relevance": ints(1), "title": strings(b"a")}), example({"q": ints(2)})
RANKING_LISTS = {
    "whole": field(1, DOCUMENT) * 2 + field(2, QUERY),
    "one document": field(1, DOCUMENT),
    "no documents": field(2, QUERY),
    "padded": field(1, DOCUMENT) + field(1, example({})),
    "floats": field(1, example({"score": floats(1.0)})) + field(2, QUERY),
}
READERS = {
    "read": lambda file: list(tfr.read(file)),
    "skipping": lambda file: list(tfr.read(file, on_error="skip")),
    "load": tfr.load,
    "infer_schema": tfr.infer_schema,
    "declared": lambda file: tfr.load(file, {"relevance": tfr.RaggedFeature("int64")}),
    "tf_record_iterator": lambda file: list(tfr.tf_record_iterator(file)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", RANKING_LISTS)
def test_a_ranking_list_is_refused(name, reader):
    with pytest.raises(tfr.SchemaError, match="read_records"):
        READERS[reader](io.BytesIO(framed(RANKING_LISTS[name])))


def test_a_key_that_merely_starts_with_a_newline_is_read():
    entry_without_value = field(1, field(1, field(1, b"\nkey")))
    assert list(tfr.read(io.BytesIO(framed(entry_without_value)))) == [{"\nkey": []}]


@pytest.mark.parametrize("empty", [floats(), strings(), field(2, field(1))])
@pytest.mark.parametrize(
    "restore",
    [
        lambda schema: schema,
        lambda schema: tfr.Schema.from_json(schema.to_json()),
        lambda schema: pickle.loads(pickle.dumps(schema)),
        lambda schema: eval(repr(schema), vars(tfr)),
    ],
)
def test_an_inferred_schema_reads_empty_lists_of_another_kind(empty, restore):
    data = framed(
        example({"a": empty, "b": ints()}, {"s": steps(empty, ints(1))}),
        example({"a": ints(5), "b": ints(6)}, {"s": steps(ints(2))}),
    )
    schema = restore(tfr.infer_schema(io.BytesIO(data), sample=None))
    batch = tfr.load(io.BytesIO(data), schema)
    assert batch["a"].to_list() == [[], [5]]
    assert batch["s"].to_list() == [[[], [1]], [[2]]]
    assert schema["b"] == tfr.RaggedFeature("int64")


def test_only_empty_lists_are_excused_and_only_where_the_schema_says():
    lenient = tfr.RaggedFeature("int64", ignore_empty_kind=True)
    schema = {"a": lenient, "b": tfr.RaggedFeature("int64")}
    for key, value in ("a", floats(1)), ("b", floats()):
        with pytest.raises(tfr.SchemaError, match=f"'{key}' holds float32"):
            tfr.parse_single_example(example({key: value}), schema)
