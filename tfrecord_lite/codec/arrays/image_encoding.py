"""Writing the value of an ImageFeature as a PNG or a JPEG. This loads Pillow."""

from __future__ import annotations

import io
import os
import struct
import zlib
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from ...errors import SchemaError
from ...schema.dtypes import Array, out_of_range
from ...schema.features import IMAGE_CHANNELS, ImageFeature
from ..encode.values import exact_cast, to_array

# A PNG has no such modes. It takes their channels as they are, and a text chunk names the mode.
# Other programs take them for RGBA or RGB.
NAMED_MODES = ("CMYK", "YCbCr", "HSV")
MODE_KEYWORD = "tfrecord_lite.mode"
# The modes in which a 16-bit PNG can be read with all its bits.
SIXTEEN_BIT_MODES = (None, "L", "LA", "RGB", "RGBA")
EIGHT_TO_SIXTEEN_BITS = 257
_PNG_COLOUR_TYPE_BY_CHANNELS = {1: 0, 2: 4, 3: 2, 4: 6}


def encode_image(value: Any, feature: ImageFeature) -> bytes:
    """The file of an array or of a Pillow image, in the feature's format."""
    image, is_jpeg = value, feature.format == "jpeg"
    if not isinstance(value, Image.Image) or feature.mode == "F":
        pixels = _to_pixels(value, feature)
        if pixels.dtype == np.uint16 and (is_jpeg or pixels.shape[2] > 1 or feature.mode == "P"):
            if feature.backend == "opencv" and feature.mode in SIXTEEN_BIT_MODES and not is_jpeg:
                return _png_of_16_bits(pixels)
            pixels = _to_writable_depth(pixels, feature)
        channels = pixels.shape[2]
        image = Image.fromarray(np.ascontiguousarray(pixels[:, :, 0] if channels == 1 else pixels))
        if feature.mode in NAMED_MODES and channels == IMAGE_CHANNELS[feature.mode]:
            image = Image.merge(feature.mode, image.split())
    file, text = io.BytesIO(), PngImagePlugin.PngInfo()
    if is_jpeg and image.has_transparency_data:
        raise SchemaError("has alpha, which a JPEG cannot hold. Remove it, or use format='png'.")
    if is_jpeg and image.mode in ("P", "HSV"):
        image = image.convert("RGB")
    elif not is_jpeg and image.mode in NAMED_MODES:
        text.add_text(MODE_KEYWORD, image.mode)
        image = Image.merge("RGBA" if image.mode == "CMYK" else "RGB", image.split())
    try:
        # Each format passes over the other's option.
        image.save(file, feature.format, pnginfo=text, quality=feature.quality)
    except (OSError, ValueError, SystemError) as error:
        problem = f"cannot be written as a {feature.format.upper()} ({error})."
        raise SchemaError(f"{problem} Encode it and pass the bytes.") from None
    return file.getvalue()


def _png_of_16_bits(pixels: Array) -> bytes:
    """Pillow writes no 16-bit colour, and OpenCV no grey with alpha."""
    height, width, channels = pixels.shape
    rows = pixels.astype(">u2", order="C").reshape(height, -1).view(np.uint8)
    # Each row starts with the number of its filter, and 0 is none.
    rows = np.pad(rows, [(0, 0), (1, 0)])
    header = struct.pack(">IIBBxxx", width, height, 16, _PNG_COLOUR_TYPE_BY_CHANNELS[channels])
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def _to_pixels(value: Any, feature: ImageFeature) -> Array:
    """An array `[H, W, C]` of uint8 or uint16."""
    if isinstance(value, str | os.PathLike):
        raise SchemaError("is a path or text, not an image. Read the file and pass its bytes.")
    array, dtype = to_array(value), feature.dtype
    if array.ndim not in (2, 3) or not array.size or (pixels := np.atleast_3d(array)).shape[2] > 4:
        raise SchemaError(f"has the shape {list(array.shape)}, not [H, W] or [H, W, 1 to 4].")
    if feature.mode == "F":
        if pixels.shape[2] != 1:
            raise SchemaError(f"has {pixels.shape[2]} channels, but the mode 'F' has one.")
        return np.ascontiguousarray(exact_cast(pixels, np.dtype("<f4"))).view(np.uint8)
    if pixels.dtype.name in ("uint8", "uint16"):
        return pixels.astype(pixels.dtype.name, copy=False)
    if pixels.dtype.kind in "iu" and dtype.kind == "u" and out_of_range(pixels, dtype) is None:
        return pixels.astype(dtype)
    if pixels.dtype.kind == dtype.kind == "f" and 0 <= pixels.min() <= pixels.max() <= 1:
        return np.rint(pixels.astype(np.float64) * 65535).astype(np.uint16)
    raise SchemaError(
        f"has {pixels.dtype} values that are not {dtype} pixels. Integers fill their dtype's "
        "range, and floats, under dtype='float32', run from 0 to 1."
    )


def _to_writable_depth(pixels: Array, feature: ImageFeature) -> Array:
    """Pillow writes 16 bits only in a PNG of plain grey. Most arrays that were read fit that."""
    if not np.count_nonzero(pixels % EIGHT_TO_SIXTEEN_BITS):
        return (pixels >> 8).astype(np.uint8)
    grey, mode = pixels[:, :, :1], feature.mode or ("RGB" if feature.size else "")
    if feature.format == "png" and mode in ("LA", "RGB", "RGBA") and pixels.shape[2] == len(mode):
        is_alpha = np.array([band == "A" for band in mode])
        if np.array_equal(pixels, np.where(is_alpha, np.uint16(65535), grey)):
            return grey
    if feature.dtype.kind == "f":
        return np.rint(pixels / EIGHT_TO_SIXTEEN_BITS).astype(np.uint8)
    if feature.format == "jpeg":
        raise SchemaError("has 16 bits, and a JPEG holds 8. Use format='png'.")
    raise SchemaError(
        "is 16-bit colour, which Pillow cannot write. Pass backend='opencv', or use a RawFeature."
    )
