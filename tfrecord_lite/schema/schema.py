"""`Schema`: the features of a record by name, and its versioned JSON form.

Users store schemas as JSON and as pickles. So every JSON version must stay readable, and this
module and the attributes of `Schema` may not be renamed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from ..errors import SchemaError, did_you_mean, quoted
from .features import (
    BlobFeature,
    Described,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    KeyedPartition,
    RaggedFeature,
    SparseFeature,
    UniformRowLength,
    VarLenFeature,
)

# Version 2 added ImageFeature's `format` and `quality`. A schema that has no use for them is still
# written as version 1, which earlier releases read too.
JSON_VERSION = 2
_SEQUENCE_TYPES = (
    FixedLenSequenceFeature,
    VarLenFeature,
    RaggedFeature,
    *BlobFeature.__subclasses__(),
)
_CONTEXT_TYPES = (FixedLenFeature, SparseFeature, *_SEQUENCE_TYPES)
_TYPES_BY_NAME = {
    cls.__name__: cls
    for cls in (*_CONTEXT_TYPES, *KeyedPartition.__subclasses__(), UniformRowLength)
}


class Schema(Mapping[str, Feature]):
    """What to read from each record.

    A schema is a read-only mapping over both of its groups. If a name is in both, the mapping
    gives the feature. `dict(schema)` forgets which names are feature lists, so to extend a
    schema that has any, build a new one from `schema.features` and `schema.sequences`.

    Args:
        features: The features of an Example, or the context of a SequenceExample, by name.
        sequences: The feature lists of a SequenceExample, by name.

    Raises:
        SchemaError: If a name is not a string, or a value is not a feature that its group allows.

    Example:
        >>> schema = tfr.Schema({"label": tfr.FixedLenFeature([], "int64")})
        >>> dict(schema)
        {'label': FixedLenFeature([], 'int64')}
        >>> tfr.load("train.tfrecord", schema)["label"].shape
        (100,)
    """

    def __init__(
        self,
        features: Mapping[str, Feature] | None = None,
        sequences: Mapping[str, Feature] | None = None,
    ) -> None:
        self.features = _check_features(features, _CONTEXT_TYPES, "feature")
        self.sequences = _check_features(sequences, _SEQUENCE_TYPES, "feature list")

    def __getitem__(self, name: str) -> Feature:
        return self.features[name] if name in self.features else self.sequences[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self.features, **self.sequences})

    def __len__(self) -> int:
        return len(self.features.keys() | self.sequences.keys())

    def __bool__(self) -> bool:
        # An empty schema reads no keys, and None reads them all. `schema or None` must not turn
        # the first into the second.
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and vars(self) == vars(other)

    def __repr__(self) -> str:
        """Source code that rebuilds the schema, given the names of `tfrecord_lite`."""
        groups = [_to_source(self.features)]
        if self.sequences:
            groups.append(_to_source(self.sequences))
        return f"Schema({', '.join(groups)})"

    def to_json(self) -> str:
        """Serialize the schema.

        Returns:
            Versioned JSON text, which `from_json` reads in this and every later release.

        Example:
            >>> import json
            >>> text = tfr.Schema({"tokens": tfr.RaggedFeature("int64")}).to_json()
            >>> json.loads(text)["features"]
            {'tokens': {'type': 'RaggedFeature', 'dtype': 'int64'}}
        """
        import json

        features = [*self.features.values(), *self.sequences.values()]
        formats = [getattr(getattr(each, "element", each), "format", None) for each in features]
        version = 2 if "jpeg" in formats else 1
        document = {"version": version, "features": self.features, "sequences": self.sequences}
        return json.dumps(_to_json_value(document), indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Schema:
        """Load a schema that `to_json` serialized.

        Args:
            text: The JSON text. A byte order mark is allowed.

        Returns:
            A schema equal to the one that was serialized.

        Raises:
            SchemaError: If the text is not a schema, or needs a later release.

        Example:
            >>> schema = tfr.infer_schema("train.tfrecord")
            >>> tfr.Schema.from_json(schema.to_json()) == schema
            True
        """
        import json

        try:
            document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if document["version"] not in range(1, JSON_VERSION + 1):
                raise SchemaError(
                    f"this schema has version {document['version']!r}, and this release of "
                    f"tfrecord_lite reads up to version {JSON_VERSION}. Upgrade it."
                )
            if unknown := document.keys() - {"version", "features", "sequences"}:
                raise TypeError(f"unknown entries {sorted(unknown)}")
            features, sequences = (
                {name: _from_json_value(item) for name, item in document.get(group, {}).items()}
                for group in ("features", "sequences")
            )
        except SchemaError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            # The repr of a decoding error would hold the whole text.
            reason = f"{type(error).__name__}: {error}"
            raise SchemaError(f"this is not the JSON of a Schema ({reason}).") from error
        return cls(features, sequences)


# What the reading calls take: a schema, a dict of features, or the names of the keys to keep.
SchemaLike: TypeAlias = Mapping[str, Feature] | Iterable[str]


def to_schema(schema: Mapping[str, Feature]) -> Schema:
    return schema if isinstance(schema, Schema) else Schema(schema)


def _check_features(
    features: Mapping[str, Feature] | None, allowed: tuple[type, ...], role: str
) -> dict[str, Feature]:
    if features is None:
        return {}
    # A Schema is a Mapping too, but using it as one would turn its feature lists into features.
    if isinstance(features, Schema) or not isinstance(features, Mapping):
        raise SchemaError(f"a schema is a dict of features by name, not {features!r}.")
    for name, feature in features.items():
        if not isinstance(name, str):
            raise SchemaError(f"the names in a schema are str, not {name!r}.")
        if not isinstance(feature, allowed):
            choices = ", ".join(cls.__name__ for cls in allowed)
            raise SchemaError(
                f"the {role} {quoted(name)} cannot be {feature!r}. Use one of tfrecord_lite's "
                f"{choices}.",
                key=name,
            )
    return dict(features)


def _to_source(features: dict[str, Feature]) -> str:
    lines = "".join(f"    {name!r}: {feature!r},\n" for name, feature in features.items())
    return f"{{\n{lines}}}" if lines else "{}"


def _to_json_value(value: Any) -> Any:
    """JSON has no bytes and no NaN, so each goes into an object that names its type."""
    if isinstance(value, Described):
        return {"type": type(value).__name__, **_to_json_value(value._arguments())}
    if isinstance(value, dict):
        return {name: _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, bytes):
        return {"type": "bytes", "hex": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    return value


def _from_json_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_json_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value["type"] == "bytes":
        return bytes.fromhex(value["hex"])
    if value["type"] == "float":
        return float(value["value"])
    arguments = {name: _from_json_value(item) for name, item in value.items() if name != "type"}
    if value["type"] not in _TYPES_BY_NAME:
        raise SchemaError(
            f"the schema has a feature of type {quoted(str(value['type']))}, which this release of "
            f"tfrecord_lite does not know.{did_you_mean(str(value['type']), _TYPES_BY_NAME)}"
        )
    return _TYPES_BY_NAME[value["type"]](**arguments)
