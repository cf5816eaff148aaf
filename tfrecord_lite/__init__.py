"""Read and write TFRecord files straight to and from NumPy, without TensorFlow.

The names in `__all__` are the public interface, with `tfrecord_lite.torch` and
`tfrecord_lite.proto`. Every other module is private.
"""

from .codec.encoding import encode_example, encode_sequence_example
from .codec.parsing import (
    decode_example,
    parse_example,
    parse_sequence_example,
    parse_single_example,
    parse_single_sequence_example,
)
from .codec.tensors import parse_tensor, serialize_tensor
from .data.dataset import Dataset
from .data.maintenance import build_index, repair, verify
from .data.mixing import mix
from .data.reading import (
    count_records,
    infer_schema,
    load,
    read,
    read_batches,
    read_records,
    tf_record_iterator,
)
from .data.writer import Writer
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

__version__ = "0.1.0"
