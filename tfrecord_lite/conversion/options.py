"""The arguments of a conversion, checked before any file is written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ..arguments import whole_number
from ..errors import Message, SchemaError, listing, option_hint
from ..inference.values import Detail
from ..records.compression import to_compression
from ..records.names import compression_by_name, is_template
from ..schema.features import ImageFeature
from ..tables.sources import split_schema
from ..writing.writer import check_sharding
from .formats import FORMATS, IMAGES, TFRECORD, Format, OutputSpec, format_by_suffix
from .tasks import Sharding

# A TFRecord file may have any other name, but nobody expects records under one of these.
_FOREIGN_SUFFIX = re.compile(r"\.(json|txt|xlsx?|h5|hdf5|arrow|feather|pth?|zip|tar)$", re.I)
WITH_IMAGE_FEATURE = "with a schema, decode images by giving them an ImageFeature"


@dataclass
class ConvertOptions:
    """The arguments of `convert`. `schema` ends up as `declared` features, or as key `names`."""

    schema: Any = None
    format: str | None = None
    layout: str = "columns"
    shards: int | None = None
    max_shard_bytes: int | None = None
    target_compression: str | None = "auto"
    decode_images: bool = False
    image_size: tuple[int, int] | None = None
    resample: Any = None
    label: str | None = None
    strings: bool | None = None
    workers: int = 1
    overwrite: bool = False

    def __post_init__(self) -> None:
        self.sharding = Sharding(*check_sharding(self.shards, self.max_shard_bytes))
        self.workers = whole_number("workers", self.workers, least=1)
        if self.layout not in ("columns", "records"):
            raise ValueError(f"layout is 'columns' or 'records', not {self.layout!r}")
        if self.resample is not None and self.image_size is None:
            problem = " says how to resize, so it needs "
            raise ValueError(Message(option_hint("resample"), problem, option_hint("image_size")))
        # How to decode the keys that hold images, if they are to be decoded.
        self.images = None
        if self.decode_images or self.image_size is not None:
            self.images = ImageFeature(size=self.image_size, resample=self.resample)
        self.declared, self.names = split_schema(self.schema)
        if self.declared is not None and self.images:
            raise ValueError(WITH_IMAGE_FEATURE)

    def detail(self, format: Format) -> Detail:
        """What must be known of the values, to choose the columns for this format."""
        has_text = "strings" in format.options and self.strings is not False
        has_images = format == IMAGES or self.images
        return (Detail.TEXT if has_text else Detail.NONE) | (
            Detail.IMAGE_SHAPES if has_images else Detail.NONE
        )

    def require_images(self, were_found: bool) -> None:
        if self.images and not were_found:
            raise SchemaError(
                "no key holds encoded images (JPEG, PNG, GIF, BMP or WebP) throughout, so there "
                "are none to decode. For raw pixels, give a schema with their RawFeature."
            )

    def output_spec(self, target_name: str, source_format: Format) -> OutputSpec:
        """What the target is to be, as far as the arguments tell. Its columns are added later."""
        format = self._target_format(target_name, source_format)
        compression = to_compression(self.target_compression)
        if compression == "auto":
            compression = compression_by_name(target_name)
        if compression and compression not in format.compressions:
            raise ValueError(f"{format.name} cannot be written with {compression} compression")
        if self.layout == "records" and "layout" not in format.options:
            raise ValueError(Message(option_hint("layout", "records"), " is for pickle alone"))
        if (is_template(target_name) or any(self.sharding)) and format == IMAGES:
            raise ValueError("a folder of images cannot be sharded")
        if self.strings and "strings" not in format.options:
            raise ValueError(Message(option_hint("strings", True), " is for Parquet alone"))
        if self.label is not None and "label" not in format.options:
            problem = " names the subfolders of a folder of images, which this is not"
            raise ValueError(Message(option_hint("label"), problem))
        if self.images and "decode_images" not in format.options:
            raise ValueError(
                f"{format.name} holds images encoded, so they cannot be decoded or resized. To "
                "resize them, convert a Dataset that has a transform"
            )
        format.load()  # A missing extra should be reported before any records are read.
        return OutputSpec(format, compression, as_records=self.layout == "records")

    def _target_format(self, name: str, source_format: Format) -> Format:
        by_suffix, known = format_by_suffix(name), ", ".join(FORMATS)
        if self.format is not None:
            if (format := FORMATS.get(str(self.format).lower())) is None:
                raise ValueError(f"the formats are {listing(FORMATS)}, not {self.format!r}")
            # `convert("photos", "a.tfrecord", format="images")` means the source's format.
            return TFRECORD if format == source_format and by_suffix == TFRECORD else format
        if by_suffix is None and source_format == TFRECORD:
            suffixes = ", ".join(each.suffixes[0] for each in FORMATS.values() if each.suffixes)
            problem = f"the suffix of {name!r} tells no format. End it in one of {suffixes}"
            raise ValueError(
                Message(f"{problem}, or give a ", option_hint("format"), f": {known}.")
            )
        if by_suffix is None and (suffix := _FOREIGN_SUFFIX.search(name)):
            raise ValueError(f"{suffix[0]} files cannot be written. The formats are {known}.")
        return by_suffix or TFRECORD
