"""Recognizing images and other files without Pillow: by signature, header, or an array's shape."""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Sequence
from typing import Any

from ...schema.dtypes import Array

_IMAGE = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)|(?P<WebP>RIFF....WEBP)",
    re.S,
)
IMAGE_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png", "GIF": ".gif", "BMP": ".bmp", "WebP": ".webp"}
# Grey, RGB and RGBA.
CHANNEL_COUNTS = (1, 3, 4)
# Text has none of these: the control characters other than white space and escape.
CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
# These are long enough that raw samples and pixels do not start so by chance.
_FILE = re.compile(
    rb"(?=[RFfOI\0\x08\x93\x89\xff])(?:"  # Most values are ruled out by their first byte.
    rb"(?P<WAV>(?:RIFF|RIFX|RF64)....WAVE)|(?P<AIFF>FORM....AIF[FC])|(?P<FLAC>fLaC[\0\x80]\0\0\x22)"
    rb"|(?P<Ogg>OggS\0\x02\0{8})|(?P<MP3>ID3[\x02-\x04]\0.\0)|(?P<MP4>\0\0\0.ftyp)"
    rb"|(?P<NPY>\x93NUMPY[\x01-\x03]\0)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF....WEBP)"
    rb"|(?P<TensorProto>\x08[\x01-\x17]\x12[\x04-\x40]\x12[\x02-\x06]\x08)"
    rb"|(?P<JPEG>\xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)\0))",
    re.S,
)

_PNG_SIGNATURE_BYTES = 8
# The length, the type and the CRC.
_PNG_CHUNK_OVERHEAD = 12
_JPEG_MARKER = 0xFF
# Baseline, extended and progressive, each with Huffman coding.
_JPEG_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
# What may come before the frame: tables, the restart interval, application data and comments. Some
# other markers have no length, and reading one would skip to another frame than a decoder finds.
_JPEG_SKIPPED_MARKERS = frozenset([0xC4, 0xCC, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE])
# 0xFF, the marker, the length, the bits per sample, the height, the width and the channels.
_JPEG_FRAME = struct.Struct(">BBHBHHB")


def image_format(data: bytes) -> str | None:
    match = _IMAGE.match(data)
    return match.lastgroup if match else None


def file_format(data: Any) -> str | None:
    """The format, such as "WAV", if the value is a whole file with a header, and not raw data."""
    match = _FILE.match(data)
    return match.lastgroup if match else None


def is_image_shape(shape: Sequence[int]) -> bool:
    """Whether a shape is `[H, W]`, `[H, W, C]` or `[C, H, W]`. A size of -1 fits H and W only."""
    if 0 in shape:
        return False
    return len(shape) == 2 or (
        len(shape) == 3 and (shape[2] in CHANNEL_COUNTS or shape[0] in CHANNEL_COUNTS)
    )


def to_pixels(array: Array) -> Array | None:
    """A view of the array as Pillow takes it, or None if it does not have the shape of an image.

    That is `[H, W]` for grey, and otherwise `[H, W, C]`. If both the first axis and the last could
    be the channels, they are the last, as in TensorFlow.
    """
    if not is_image_shape(array.shape):
        return None
    if array.ndim == 3 and array.shape[2] not in CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def jpeg_shape(data: bytes | memoryview) -> tuple[int, int, int] | None:
    """The height, width and channels of an ordinary JPEG: 8 bits of grey or colour. Else None."""
    if image_format(bytes(data[:3])) != "JPEG":
        return None
    position = 2
    while position + _JPEG_FRAME.size <= len(data):
        prefix, marker, length, bits, height, width, channels = _JPEG_FRAME.unpack_from(
            data, position
        )
        if prefix == _JPEG_MARKER and marker in _JPEG_FRAME_MARKERS:
            return (height, width, channels) if bits == 8 and channels in (1, 3) else None
        if prefix != _JPEG_MARKER or marker not in _JPEG_SKIPPED_MARKERS:
            break
        position += 2 + length
    return None


def without_png_metadata(data: bytes, kept_keyword: str) -> bytes:
    """The PNG with only the chunks that decide its pixels, and the text under `kept_keyword`.

    Transparency with a wrong CRC is left out too, as libpng does with any ancillary chunk.
    """
    parts, position = [data[:_PNG_SIGNATURE_BYTES]], _PNG_SIGNATURE_BYTES
    while position + _PNG_CHUNK_OVERHEAD <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunk = data[position : position + length + _PNG_CHUNK_OVERHEAD]
        is_ancillary = kind.isalpha() and kind[:1].islower()
        if (
            not is_ancillary
            or (kind == b"tRNS" and zlib.crc32(chunk[4:-4]).to_bytes(4, "big") == chunk[-4:])
            or chunk.startswith(b"tEXt" + kept_keyword.encode(), 4)
        ):
            parts.append(chunk)
        position += len(chunk)
    return b"".join(parts)
