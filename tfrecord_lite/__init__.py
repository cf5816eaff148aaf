"""Read and write TFRecord files straight to and from NumPy, without TensorFlow.

The names in `__all__` are the public interface, with `tfrecord_lite.torch` and
`tfrecord_lite.proto`. Every other module is private.
"""

import importlib as _importlib
import typing as _typing

from .codec.arrays import decode_image
from .codec.decode.parse import (
    decode_example,
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
)
from .errors import CorruptRecordError, SchemaError, TFRecordError
from .schema.features import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    ImageFeature,
    RaggedFeature,
    RawFeature,
    SparseFeature,
    TensorFeature,
    VarLenFeature,
)
from .schema.ragged import Ragged, Sparse
from .schema.schema import Schema

__version__ = "0.2.0"
__all__ = [
    "CorruptRecordError",
    "Dataset",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "ImageFeature",
    "Loader",
    "Ragged",
    "RaggedFeature",
    "RawFeature",
    "Schema",
    "SchemaError",
    "Sparse",
    "SparseFeature",
    "TFRecordError",
    "TensorFeature",
    "VarLenFeature",
    "Writer",
    "build_index",
    "class_names",
    "convert",
    "count_records",
    "decode_example",
    "decode_image",
    "encode_example",
    "encode_sequence_example",
    "infer_schema",
    "load",
    "mix",
    "nest",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "parse_tensor",
    "preview",
    "read",
    "read_arrow",
    "read_batches",
    "read_records",
    "repair",
    "schema_from_tfds",
    "serialize_tensor",
    "tf_record_iterator",
    "verify",
    "write_tfds_metadata",
]

# Imported on first use, so that a program waits only for the parts that it calls. Whatever touches
# a file needs crc32c, which alone takes longer to import than everything above.
_LAZY_MODULES = {
    "Dataset": "reading.dataset",
    "Loader": "reading.loader",
    "Writer": "writing.writer",
    "build_index": "integrity",
    "class_names": "tfds.description",
    "convert": "conversion.api",
    "count_records": "reading.api",
    "encode_example": "codec.encode.encoder",
    "encode_sequence_example": "codec.encode.encoder",
    "infer_schema": "reading.api",
    "load": "reading.api",
    "mix": "order.shuffling",
    "nest": "tfds.description",
    "parse_tensor": "codec.arrays.tensors",
    "preview": "previews",
    "read": "reading.api",
    "read_arrow": "tables.sources",
    "read_batches": "reading.api",
    "read_records": "reading.api",
    "repair": "integrity",
    "schema_from_tfds": "tfds.schemas",
    "serialize_tensor": "codec.arrays.tensors",
    "tf_record_iterator": "reading.api",
    "verify": "integrity",
    "write_tfds_metadata": "tfds.publishing",
}

if _typing.TYPE_CHECKING:
    from .codec.arrays.tensors import parse_tensor, serialize_tensor
    from .codec.encode.encoder import encode_example, encode_sequence_example
    from .conversion.api import convert
    from .integrity import build_index, repair, verify
    from .order.shuffling import mix
    from .previews import preview
    from .reading.api import (
        count_records,
        infer_schema,
        load,
        read,
        read_batches,
        read_records,
        tf_record_iterator,
    )
    from .reading.dataset import Dataset
    from .reading.loader import Loader
    from .tables.sources import read_arrow
    from .tfds.description import class_names, nest
    from .tfds.publishing import write_tfds_metadata
    from .tfds.schemas import schema_from_tfds
    from .writing.writer import Writer
else:

    def __getattr__(name: str) -> object:
        if name in ("proto", "torch"):
            return _importlib.import_module(f".{name}", __name__)
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f".{_LAZY_MODULES[name]}", __name__)
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
