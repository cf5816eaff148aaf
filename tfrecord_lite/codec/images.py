"""Encoded images to arrays and back, through Pillow. Import this only when an image is at hand."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from ..errors import CorruptRecordError, SchemaError, TFRecordError, quoted
from ..schema.dtypes import Array, out_of_range
from ..schema.features import IMAGE_CHANNELS, ImageFeature
from .signatures import image_format

# Opened by class, so that bytes from a file never reach Pillow's more exotic plugins.
_READERS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_PNG_DEPTH_BYTE = 24
_EIGHT_TO_SIXTEEN_BITS = 257


def fixed_shape(feature: ImageFeature) -> tuple[int, ...] | None:
    return None if feature.size is None else (*feature.size, IMAGE_CHANNELS[feature.mode or "RGB"])


def decode_images(values: list[bytes], feature: ImageFeature, key: str) -> Array:
    """One row per value. Errors number the value."""
    shape = fixed_shape(feature)
    column = (
        np.empty(len(values), object)
        if shape is None
        else np.empty((len(values), *shape), feature.dtype)
    )
    for place, value in enumerate(values):
        try:
            pixels = decode_image(value, feature)
        except TFRecordError as error:
            raise type(error)(f"{quoted(key)} {error}", record=place, key=key) from error.__cause__
        column[place] = pixels if shape else np.require(pixels, requirements=["C", "W"])
    return column


def open_image(data: bytes) -> Image.Image:
    """The image with its header read, and none of its pixels."""
    if (name := image_format(data)) is None:
        raise CorruptRecordError(
            f"is not a JPEG, PNG, GIF, BMP or WebP image: it starts with {data[:12]!r}. For raw "
            "pixels, use a RawFeature."
        )
    try:
        image = _READERS[name](io.BytesIO(data))
    except Exception as error:  # Pillow's plugins raise whatever their parsing trips over.
        raise CorruptRecordError(f"is a broken {name} image ({error}).") from error
    return image


def decode_image(data: bytes, feature: ImageFeature) -> Array:
    """An array `[H, W, C]`, which may be read-only."""
    image = open_image(data)
    width, height = image.size
    if Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS:
        raise CorruptRecordError(
            f"is an image of {width} x {height} pixels, past the limit of "
            f"{Image.MAX_IMAGE_PIXELS:,}. If that is its true size, raise PIL.Image.MAX_IMAGE_PIXELS."
        )
    try:
        image.load()
    except Exception as error:
        raise CorruptRecordError(f"is a broken {image.format} image ({error}).") from error
    mode = feature.mode or ("RGB" if feature.size else None)
    if image.format == "PNG" and data[_PNG_DEPTH_BYTE] == 16:
        is_grey = image.mode.startswith("I")
        if feature.dtype != np.uint8:
            if not is_grey or mode not in (None, "L", "RGB"):
                raise SchemaError(
                    "is a 16-bit PNG, which Pillow would cut to 8 bits unless it is plain grey "
                    "and is read as L or RGB. Ask for dtype='uint8', or read its bytes."
                )
            return _scaled(_deep_grey(image, feature.size, mode), feature.dtype)
        if is_grey:  # Pillow's own conversion would clip at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    try:
        image = _in_mode(image, mode)
    except ValueError as error:
        raise SchemaError(f"is an image of mode {image.mode} ({error}).") from error
    if feature.size and feature.size != (height, width):
        image = image.resize((feature.size[1], feature.size[0]), Image.Resampling.BILINEAR)
    return _scaled(np.atleast_3d(np.asarray(image)), feature.dtype)


def _in_mode(image: Image.Image, mode: str | None) -> Image.Image:
    if image.mode == "P" and mode != "P":
        image = image.convert(
            "RGBA"
            if "transparency" in image.info or (image.palette and image.palette.mode == "RGBA")
            else "RGB"
        )
    elif image.mode == "1":
        image = image.convert("L")
    return image if mode in (None, image.mode) else image.convert(mode)


def _deep_grey(image: Image.Image, size: tuple[int, ...] | None, mode: str | None) -> Array:
    pixels = np.asarray(image)
    if size and size != pixels.shape:
        floats = Image.fromarray(pixels.astype(np.float32))
        pixels = np.rint(np.asarray(floats.resize((size[1], size[0]), Image.Resampling.BILINEAR)))
    return pixels.astype(np.uint16)[:, :, None].repeat(3 if mode == "RGB" else 1, axis=2)


def _scaled(pixels: Array, dtype: np.dtype[Any]) -> Array:
    """White is the largest value of an integer dtype, and 1 as a float."""
    if pixels.dtype == dtype:
        return pixels
    if dtype.kind == "f":
        return pixels / np.float32(np.iinfo(pixels.dtype).max)
    return pixels.astype(dtype) * np.uint16(_EIGHT_TO_SIXTEEN_BITS)


def encode_image(value: Any, feature: ImageFeature) -> bytes:
    """A PNG of an array or of a Pillow image."""
    image = value if isinstance(value, Image.Image) else _to_image(np.asarray(value), feature)
    png = io.BytesIO()
    try:
        image.save(png, "PNG")
    except (OSError, ValueError, SystemError) as error:
        raise SchemaError(
            f"cannot be written as a PNG ({error}). Encode it and pass the bytes."
        ) from None
    return png.getvalue()


def _to_image(pixels: Array, feature: ImageFeature) -> Image.Image:
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        raise SchemaError(f"has the shape {list(pixels.shape)}, not [H, W] or [H, W, 1 to 4].")
    if feature.mode in ("CMYK", "YCbCr", "HSV"):
        raise SchemaError(
            f"is {feature.mode}, which a PNG cannot hold. Encode it and pass the bytes."
        )
    pixels = _to_integers(np.atleast_3d(pixels), feature.dtype)
    if pixels.dtype == np.uint16 and pixels.shape[2] > 1:
        if not np.count_nonzero(pixels % _EIGHT_TO_SIXTEEN_BITS):
            pixels = (pixels >> 8).astype(np.uint8)
        elif feature.dtype.kind == "f":
            pixels = np.rint(pixels / _EIGHT_TO_SIXTEEN_BITS).astype(np.uint8)
        else:
            raise SchemaError("is 16-bit colour, which Pillow cannot write. Use a RawFeature.")
    return Image.fromarray(
        np.ascontiguousarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    )


def _to_integers(pixels: Array, dtype: np.dtype[Any]) -> Array:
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
