"""The arguments of a conversion, checked before any file is written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ..arguments import whole_number
from ..errors import Message, option_hint
from ..inference.schemas import declared_decoder, is_declared, to_names
from ..records.compression import to_compression
from ..records.names import compression_by_name, is_template
from ..schema.features import ImageFeature
from ..schema.schema import to_schema
from ..writing.writer import check_sharding
from .formats import FORMATS, TFRECORD, Format, format_by_suffix, format_named
from .formats.interface import OutputSpec

# A TFRecord file may have any other name, but nobody expects records under one of these.
_FOREIGN_SUFFIX = re.compile(r"\.(json|txt|xlsx?|h5|hdf5|arrow|feather|pth?|zip|tar)$", re.I)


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
    label: str | None = None
    strings: bool = False
    workers: int = 1
    overwrite: bool = False

    def __post_init__(self) -> None:
        self.shards, self.max_shard_bytes = check_sharding(self.shards, self.max_shard_bytes)
        self.workers = whole_number("workers", self.workers, least=1)
        if self.layout not in ("columns", "records"):
            raise ValueError(f"layout is 'columns' or 'records', not {self.layout!r}")
        self.decode_images = self.decode_images or self.image_size is not None
        ImageFeature(size=self.image_size)  # Refuses a bad size.
        self.declared = to_schema(self.schema) if is_declared(self.schema) else None
        self.names = None if self.declared is not None else to_names(self.schema)
        if self.declared is not None:
            declared_decoder(self.declared)  # Refuses keys that collide.
            if self.decode_images:
                raise ValueError("with a schema, decode images by giving them an ImageFeature")

    @property
    def is_sharded(self) -> bool:
        return bool(self.shards or self.max_shard_bytes)

    def output_spec(self, target_name: str, source_format: Format) -> OutputSpec:
        """What the target is to be, as far as the arguments tell. Its columns are added later."""
        format = self._target_format(target_name, source_format)
        compression = to_compression(self.target_compression)
        if compression == "auto":
            compression = compression_by_name(target_name)
        if compression and compression not in format.compressions:
            raise ValueError(f"{format.name} cannot be written with {compression} compression")
        if self.layout == "records" and not format.can_hold_records:
            raise ValueError(Message(option_hint("layout", "records"), " is for pickle alone"))
        if (is_template(target_name) or self.is_sharded) and format.holds_only_images:
            raise ValueError("a folder of images cannot be sharded")
        if self.strings and not format.has_string_type:
            raise ValueError(Message(option_hint("strings", True), " is for Parquet alone"))
        if self.label is not None and not format.holds_only_images:
            problem = " names the subfolders of a folder of images, which this is not"
            raise ValueError(Message(option_hint("label"), problem))
        if self.decode_images and not format.can_hold_pixels:
            raise ValueError(
                f"{format.name} holds images encoded, so they cannot be decoded or resized"
            )
        format.load()  # A missing extra should be reported before any records are read.
        return OutputSpec(format, compression, as_records=self.layout == "records")

    def _target_format(self, name: str, source_format: Format) -> Format:
        by_suffix, known = format_by_suffix(name), ", ".join(FORMATS)
        if self.format is not None:
            format = format_named(self.format)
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
