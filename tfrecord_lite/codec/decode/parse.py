"""The public functions that decode serialized records in memory, with no file or framing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...errors import SchemaError, quoted
from ...schema.features import Feature
from ...schema.schema import Schema
from ..wire.spans import pack
from .columns import LENGTH_SUFFIX, Column
from .decoder import Decoder, columns_of
from .protobuf_fallback import parse

Features = Mapping[str, Feature]
Columns = dict[str, Any]

_BYTES_TYPES = (bytes, bytearray, memoryview)
_CACHED_DECODERS = 16
_recent_decoders: list[tuple[list[Any], Decoder]] = []


def parse_example(serialized: Iterable[bytes], features: Features) -> Columns:
    """Decode serialized Examples into one batch, as `tf.io.parse_example` does.

    Args:
        serialized: The payloads, as `bytes`. A lone `bytes` goes to `parse_single_example`.
        features: A dict of features by name, or a `Schema`.

    Returns:
        An array, `Ragged` or `Sparse` for each name, with one row for each record.

    Raises:
        SchemaError: If a required feature is missing, or has another kind or size.
        CorruptRecordError: If a payload does not parse.

    Example:
        >>> payloads = [tfr.encode_example({"label": label}) for label in (3, 4)]
        >>> tfr.parse_example(payloads, {"label": tfr.FixedLenFeature([], "int64")})
        {'label': array([3, 4])}
    """
    if isinstance(serialized, bytes):
        return parse_single_example(serialized, features)
    context, sequences, _ = _to_groups(_flat_decoder(features), serialized)
    return context | sequences


def parse_single_example(serialized: bytes, features: Features) -> Columns:
    """Decode one serialized Example, as `tf.io.parse_single_example` does.

    For many records, one call of `parse_example` is several times faster.

    Args:
        serialized: The payload.
        features: A dict of features by name, or a `Schema`.

    Returns:
        The value for each name, with no batch dimension.

    Raises:
        SchemaError: If a required feature is missing, or has another kind or size.
        CorruptRecordError: If a payload does not parse.

    Example:
        >>> payload = tfr.encode_example({"tokens": [5, 6, 7]})
        >>> tfr.parse_single_example(payload, {"tokens": tfr.RaggedFeature("int64")})
        {'tokens': array([5, 6, 7])}
    """
    decoder = _flat_decoder(features)
    if type(serialized) is bytes and (
        record := decoder.decode_record(serialized, 0, len(serialized))
    ):
        return record
    context, sequences = _to_record(decoder, serialized)
    return context | sequences


def parse_sequence_example(
    serialized: Iterable[bytes],
    context_features: Features | None = None,
    sequence_features: Features | None = None,
) -> tuple[Columns, Columns, Columns]:
    """Decode serialized SequenceExamples into one batch, as `tf.io.parse_sequence_example` does.

    Args:
        serialized: The payloads, as `bytes`.
        context_features: The features to read from the context, by name.
        sequence_features: The feature lists to read, by name.

    Returns:
        Three dicts: the context, the feature lists, and for each `FixedLenSequenceFeature` among
        the feature lists the number of steps in each record before padding.

    Raises:
        SchemaError: If a required feature is missing, or has another kind or size.
        CorruptRecordError: If a payload does not parse.

    Example:
        >>> payloads = [tfr.encode_sequence_example({}, {"x": x}) for x in ([1, 2], [3])]
        >>> features = {"x": tfr.FixedLenSequenceFeature([], "int64")}
        >>> context, sequences, lengths = tfr.parse_sequence_example(payloads, None, features)
        >>> sequences["x"].tolist(), lengths["x"].tolist()
        ([[1, 2], [3, 0]], [2, 1])
    """
    return _to_groups(_decoder(context_features, sequence_features), serialized)


def parse_single_sequence_example(
    serialized: bytes,
    context_features: Features | None = None,
    sequence_features: Features | None = None,
) -> tuple[Columns, Columns]:
    """Decode one serialized SequenceExample, as `tf.io.parse_single_sequence_example` does.

    Args:
        serialized: The payload.
        context_features: The features to read from the context, by name.
        sequence_features: The feature lists to read, by name.

    Returns:
        Two dicts, the context and the feature lists, with no batch dimension.

    Raises:
        SchemaError: If a required feature is missing, or has another kind or size.
        CorruptRecordError: If a payload does not parse.

    Example:
        >>> payload = tfr.encode_sequence_example({}, {"x": [1, 2]})
        >>> features = {"x": tfr.FixedLenSequenceFeature([], "int64")}
        >>> tfr.parse_single_sequence_example(payload, None, features)
        ({}, {'x': array([1, 2])})
    """
    return _to_record(_decoder(context_features, sequence_features), serialized)


def decode_example(buffer: bytes, names: Iterable[str] | None = ()) -> Columns:
    """Decode one serialized Example with no schema.

    Args:
        buffer: The payload.
        names: The keys to keep. Empty or None keeps all of them.

    Returns:
        A 1-D int64 array, a 1-D float32 array or a list of `bytes` for each key. Features with no
        values are left out.

    Raises:
        CorruptRecordError: If the payload does not parse.
        SchemaError: If it is some other type of message.

    Example:
        >>> payload = tfr.encode_example({"label": 3, "name": "cat"})
        >>> tfr.decode_example(payload, ["name"])
        {'name': [b'cat']}
    """
    payload = buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
    wanted = name_filter(names)
    # For one record, protobuf takes less time than the vectorized decoder's fixed overhead.
    features = parse(payload, wants_lists=False, reject_other_messages=True).context.feature
    example: Columns = {}
    for key in features if wanted is None else [key for key in features if key in wanted]:
        field = features[key].WhichOneof("kind")
        if field and (values := getattr(features[key], field).value[:]):
            dtype = {"int64_list": np.int64, "float_list": np.float32}.get(field)
            example[key] = np.array(values, dtype) if dtype else values
    return example


def name_filter(names: Iterable[str | bytes] | None) -> frozenset[str] | None:
    """The set of keys to keep, or None for all. A single string counts as one name."""
    listed = [names] if isinstance(names, str | bytes) else () if names is None else names
    return frozenset(n.decode() if isinstance(n, bytes) else n for n in listed) or None


def _to_groups(decoder: Decoder, serialized: Iterable[bytes]) -> tuple[Columns, Columns, Columns]:
    """The features, the feature lists, and the lengths of those that are padded."""
    if isinstance(serialized, (*_BYTES_TYPES, str)):
        raise TypeError("give a list of serialized records, or use a parse_single function")
    groups: tuple[Columns, Columns, Columns] = ({}, {}, {})
    for column, values in _decode(decoder, serialized):
        batch = column.to_batch(values)
        groups[column.has_steps][column.name] = batch[column.name]
        if column.has_steps and column.name + LENGTH_SUFFIX in batch:
            groups[2][column.name] = batch[column.name + LENGTH_SUFFIX]
    return groups


def _to_record(decoder: Decoder, payload: bytes) -> tuple[Columns, Columns]:
    """The features and the feature lists of one record."""
    if isinstance(payload, _BYTES_TYPES):
        payload = bytes(payload)
        record = decoder.decode_record(payload, 0, len(payload))
        # The short path gives a single dict, which is too small if a name is in both groups.
        if record and len(record) == len(decoder.columns):
            return record, {c.name: record.pop(c.name) for c in decoder.columns if c.has_steps}
    groups: tuple[Columns, Columns] = ({}, {})
    for column, values in _decode(decoder, [payload]):
        (groups[column.has_steps][column.name],) = column.to_records(values)
    return groups


def _decode(decoder: Decoder, serialized: Iterable[bytes]) -> Iterable[tuple[Column[Any], Any]]:
    if isinstance(serialized, np.ndarray) and serialized.dtype.kind == "S":
        raise TypeError("an array of dtype S has lost its trailing zero bytes: use dtype=object")
    payloads = list(serialized)
    try:
        packed = pack(payloads)
    except TypeError as error:
        raise TypeError(f"a serialized record is bytes: {error}") from None
    return zip(decoder.columns, decoder.decode(*packed).columns, strict=True)


def _flat_decoder(features: Features) -> Decoder:
    """The decoder, checked to have no name in both groups, since the result is a single dict."""
    # `isinstance` is slow for `Schema`, which has an abstract base class.
    if type(features) is dict or not (type(features) is Schema or isinstance(features, Schema)):
        return _decoder(features, {})
    if features.sequences and (shared := features.features.keys() & features.sequences.keys()):
        raise SchemaError(
            f"two columns would be named {quoted(min(shared))}. Use parse_sequence_example, which "
            "keeps the features and the feature lists apart.",
            key=min(shared),
        )
    return _decoder(features.features, features.sequences)


def _decoder(features: Features | None, sequences: Features | None) -> Decoder:
    """The decoder of these features and feature lists.

    Users parse in loops, and preparing a schema takes far longer than a record, so it is cached.
    The cache compares contents, since a dict may be changed between calls. It does not hash them:
    comparing a feature with itself costs nothing, but hashing one is a Python call.
    """
    global _recent_decoders
    if type(features) is not dict or type(sequences) is not dict:
        schema = Schema(features, sequences)
        features, sequences = schema.features, schema.sequences
    contents = [*features, *sequences, len(features), *features.values(), *sequences.values()]
    for known, decoder in _recent_decoders:
        if known == contents:
            # Remember these very objects. Comparing equal copies takes longer than the record.
            known[:] = contents
            return decoder
    decoder = Decoder(columns_of(Schema(features, sequences)), is_strict=False)
    # A new list, because another thread may be going through the old one.
    _recent_decoders = [(contents, decoder), *_recent_decoders[: _CACHED_DECODERS - 1]]
    return decoder
