"""Public files from other writers, against digests of what TensorFlow and protobuf read in them."""

import hashlib

import numpy as np
import pytest

import tfrecord_lite as tfr


def digest(parts):
    joined = b"".join(len(part).to_bytes(8, "little") + part for part in parts)
    return hashlib.sha256(joined).hexdigest()


def parts_of(value):
    if isinstance(value, dict):
        return [
            b"row",
            *(p for key in sorted(value) for p in [key.encode(), *parts_of(value[key])]),
        ]
    if isinstance(value, list):
        return [b"list of %d" % len(value), *(part for item in value for part in parts_of(item))]
    if isinstance(value, np.ndarray):
        return [f"{value.dtype.str}{value.shape}".encode() + value.tobytes()]
    return [value]


def leaves(value):
    """All the values, with floats as text so that NaN equals NaN."""
    if isinstance(value, list | np.ndarray | tfr.Ragged):
        return [leaf for item in value for leaf in leaves(item)]
    return [str(value) if isinstance(value, np.floating) else value]


def test_payloads(corpus_entry):
    assert tfr.count_records(corpus_entry["path"]) == corpus_entry["records"]
    assert digest(tfr.read_records(corpus_entry["path"])) == corpus_entry["records_digest"]


def test_values(corpus_entry):
    if corpus_entry["payload"] == "other":
        with pytest.raises(tfr.SchemaError, match="read_records"):
            next(tfr.read(corpus_entry["path"]))
    else:
        parts = [part for row in tfr.read(corpus_entry["path"]) for part in parts_of(row)]
        assert digest(parts) == corpus_entry["values_digest"]


def test_batches_hold_what_read_gives(corpus_entry):
    path = corpus_entry["path"]
    if corpus_entry["payload"] == "other":
        with pytest.raises(tfr.SchemaError, match="read_records"):
            tfr.load(path)
        return
    rows = list(tfr.read(path, limit=30))
    schema = tfr.Schema.from_json(tfr.infer_schema(path, sample=None).to_json())
    assert set(schema) == set(tfr.load(path)) >= {key for row in rows for key in row}
    batches = list(tfr.read_batches(path, schema, batch_size=7, limit=30))
    assert len(batches) == -(-len(rows) // 7)
    for number, row in enumerate(rows):
        for key, column in batches[number // 7].items():
            assert leaves(column[number % 7]) == leaves(row.get(key, [])), (number, key)
