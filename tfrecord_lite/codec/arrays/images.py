"""The values of an ImageFeature: image files, which are written as PNG or JPEG. This loads Pillow.

With `backend="opencv"`, OpenCV resizes every image. It decodes only ordinary JPEGs, which it does
faster than Pillow, and 16-bit colour, which Pillow cannot.
"""

from __future__ import annotations

import io
import math
import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import (
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    ImageOps,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from ...errors import (
    CorruptRecordError,
    Message,
    SchemaError,
    TFRecordError,
    import_extra,
    option_hint,
)
from ...schema.dtypes import Array, DType, out_of_range
from ...schema.features import ImageFeature, Shape, decoded_mode
from ..encode.values import exact_cast, given_bytes, to_array
from ..wire.spans import Bytes, Spans, to_bytes
from . import BlobCodec, Shapes
from .signatures import image_format, jpeg_shape, without_png_metadata

# Opened by class, so that bytes from a file never reach Pillow's more exotic plugins.
_READERS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_PNG_SIZE = re.compile(rb"\x89PNG\r\n\x1a\n....IHDR(.{8})", re.S)
_PNG_DEPTH_BYTE, _PNG_DEPTH_AND_COLOUR = 24, slice(24, 26)
_16_BIT_COLOUR_MODES = {b"\x10\x02": "RGB", b"\x10\x04": "LA", b"\x10\x06": "RGBA"}
# A PNG has no such modes. It takes their channels as they are, and a text chunk names the mode.
# Other programs take them for RGBA or RGB.
_NAMED_MODES = ("CMYK", "YCbCr", "HSV")
_MODE_KEYWORD = "tfrecord_lite.mode"
# The modes in which a 16-bit PNG can be read with all its bits.
_SIXTEEN_BIT_MODES = (None, "L", "LA", "RGB", "RGBA")
_EIGHT_TO_SIXTEEN_BITS = 257
_PNG_COLOUR_TYPE_BY_CHANNELS = {1: 0, 2: 4, 3: 2, 4: 6}
_JPEG_END = b"\xff\xd9"
# ITU-R 601, which Pillow and TensorFlow use.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_MAX_MASK_LEVELS = 64
# Whether a key holds masks goes by the majority of this many images.
_JUDGED_IMAGES = 8
# Decoding an image costs far more than starting a block, and small blocks spread better over
# threads. So every image counts as at least this large.
_MIN_IMAGE_BYTES = 1 << 19


class ImageCodec(BlobCodec[ImageFeature]):
    def __init__(self, key: str, feature: ImageFeature) -> None:
        super().__init__(key, feature)
        self._mode = decoded_mode(feature)
        channels = Image.getmodebands(feature.mode or "RGB")
        self._pixel_bytes = channels * feature.dtype.itemsize
        if feature.size:
            self.layout = (*feature.size, channels), feature.dtype
        # How many of the resized images were not masks. With enough, no more are looked at.
        self._photographs = 0

    def encode(self, value: Any) -> bytes:
        data = given_bytes(value)
        return encode_image(value, self.feature) if data is None else data

    def _arrays(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Iterator[Array]:
        images = to_bytes(buffer, values).tolist()
        for data in images:
            pixels = self._pixels(data, images)
            yield pixels if self.layout else np.require(pixels, requirements=["C", "W"])

    def _pixels(self, data: bytes, block: list[bytes]) -> Array:
        """An array `[H, W, C]`, which may be read-only. `block` has the images decoded with it."""
        feature, mode, is_opencv = self.feature, self._mode, self.feature.backend == "opencv"
        resample = feature.resample or "bilinear"
        if is_opencv and (pixels := _decode_by_opencv(data, feature, mode)) is not None:
            self._photographs += 1
        else:
            image = open_image(data, loads=True, draft_size=feature.size if feature.draft else None)
            if "P" in (mode, None if feature.resample else image.mode):
                resample = "nearest"
            elif not feature.resample and feature.size not in (None, image.size[::-1]):
                self._refuse_masks(image, block)
            image = _in_mode(image, data, mode, feature.dtype)
            if feature.size and feature.size != image.size[::-1] and not is_opencv:
                resize: Any = ImageOps.fit if feature.crop else Image.Image.resize
                image = resize(image, feature.size[::-1], Image.Resampling[resample.upper()])
            pixels = np.atleast_3d(np.asarray(image))
            if image.mode == "F" and mode != "F":  # 16-bit grey. Bicubic overshoots at edges.
                pixels = np.rint(pixels).clip(0, 65535).astype(np.uint16)
                pixels = _in_mode_16_bit(pixels, mode or "L")
        if is_opencv and feature.size:
            pixels = _resize_by_opencv(pixels, feature.size, resample, feature.crop)
        return pixels if mode == "F" else _scaled(pixels, feature.dtype)

    def _refuse_masks(self, image: Image.Image, block: list[bytes]) -> None:
        """Raise if this image and most of the key's first ones are masks, which blending ruins."""
        if self._photographs >= _JUDGED_IMAGES or (is_mask := _is_mask(image)) is None:
            return
        if not is_mask:
            self._photographs += 1
            return
        votes = _mask_votes(self.first_values()) or _mask_votes(block)
        if votes.count(True) > votes.count(False) + self._photographs:
            is_cut = image.mode.startswith("I") and self.feature.dtype == np.uint8
            raise SchemaError(
                Message(
                    "has one channel and few levels, like a mask, and resizing would blend its "
                    "class numbers into others. Choose ",
                    option_hint("resample", "nearest", "{} for masks, or "),
                    option_hint("resample", "bilinear", "{} for pictures."),
                    " Its 16 bits also need dtype='uint16'." if is_cut else "",
                )
            )
        if len(votes) == _JUDGED_IMAGES:
            self._photographs = _JUDGED_IMAGES

    def decoded_bytes(self, buffer: Bytes, values: Spans, shapes: Shapes) -> ArrayLike:
        view, pixel_bytes = buffer.data, self._pixel_bytes
        return [_count_pixels(view[start:end]) * pixel_bytes for start, end in values.bounds()]

    def declared_bytes(self, is_list: bool) -> int:
        return max(_MIN_IMAGE_BYTES, self.fixed_bytes() or 0) * (8 if is_list else 1)


def open_image(data: bytes, loads: bool = False, draft_size: Shape | None = None) -> Image.Image:
    """The image with its header read, and if `loads` its pixels, at least at `draft_size`."""
    if (name := image_format(data)) is None:
        raise CorruptRecordError(
            f"is not a JPEG, PNG, GIF, BMP or WebP image: it starts with {data[:12]!r}. For raw "
            "pixels, use a RawFeature."
        )
    try:
        image = _READERS[name](io.BytesIO(data))
        if loads:
            _check_pixel_limit(*image.size)
            if draft_size:  # This has no effect on formats other than JPEG.
                image.draft(None, draft_size[::-1])
            image.load()
    except TFRecordError:
        raise
    except Exception as error:  # Pillow's plugins raise whatever their parsing trips over.
        # Pillow refuses a PNG whose metadata is large or damaged. TensorFlow reads its pixels.
        if name == "PNG" and (plain := without_png_metadata(data, _MODE_KEYWORD)) != data:
            return open_image(plain, loads, draft_size)
        raise CorruptRecordError(f"is a broken {name} image ({error}).") from error
    named = image.info.get(_MODE_KEYWORD)
    if loads and named in _NAMED_MODES and len(image.getbands()) == Image.getmodebands(named):
        return Image.merge(named, image.split())
    return image


def _count_pixels(data: memoryview) -> int:
    """Height times width, or 0 for bytes that do not open as an image."""
    # Pillow takes about as long to open a small image as to decode it, so it is asked last.
    if shape := jpeg_shape(data):
        return math.prod(shape[:2])
    if png := _PNG_SIZE.match(data):
        return math.prod(struct.unpack(">II", png[1]))
    try:
        return math.prod(open_image(data.tobytes()).size)
    except CorruptRecordError:
        return 0


@cache
def _opencv() -> Any:
    cv2 = import_extra("cv2", "opencv", "backend='opencv'", "opencv-python-headless")
    if not hasattr(cv2, "IMREAD_COLOR_RGB"):
        raise ImportError(f"backend='opencv' needs OpenCV 4.11 or later, not {cv2.__version__}.")
    # A forked process inherits OpenCV's thread pool but none of its threads, and hangs if it waits
    # for them. Our callers run images in parallel themselves. This must be 0, because 1 waits for
    # the pool's threads to end, and this may first run in a forked worker.
    cv2.setNumThreads(0)
    return cv2


def _decode_by_opencv(data: bytes, feature: ImageFeature, mode: str | None) -> Array | None:
    """None leaves the rarer kinds of image to Pillow, so that both backends read them alike."""
    cv2 = _opencv()

    def decode(data: bytes, flags: int) -> Array | None:
        with suppress(cv2.error):
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
            return None if pixels is None else np.atleast_3d(pixels)
        return None

    # Some versions of OpenCV fill a truncated JPEG with grey, and report nothing. Pillow raises.
    if data.endswith(_JPEG_END) and (shape := jpeg_shape(data)):
        height, width, channels = shape
        own_mode = "RGB" if channels == 3 else "L"
        if mode not in (None, "RGB", own_mode):
            return None
        _check_pixel_limit(width, height)
        flags = cv2.IMREAD_COLOR_RGB if (mode or own_mode) == "RGB" else cv2.IMREAD_GRAYSCALE
        if feature.draft and feature.size:  # Shrink by the factor that Pillow's `draft` would.
            most = min(height // feature.size[0], width // feature.size[1])
            if factor := next((each for each in (8, 4, 2) if each <= most), None):
                flags |= getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}")  # It sets no colour.
        return decode(data, flags | cv2.IMREAD_IGNORE_ORIENTATION)
    own_mode = _16_BIT_COLOUR_MODES.get(data[_PNG_DEPTH_AND_COLOUR], "")
    is_deep = own_mode and image_format(data) == "PNG" and feature.dtype != np.uint8
    if not is_deep or mode not in _SIXTEEN_BIT_MODES:
        return None
    _check_pixel_limit(*open_image(data).size)
    if (pixels := decode(without_png_metadata(data, _MODE_KEYWORD), cv2.IMREAD_UNCHANGED)) is None:
        raise CorruptRecordError("is a broken PNG image.")
    swap = cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB
    return _in_mode_16_bit(cv2.cvtColor(pixels, swap), mode or own_mode)


def _resize_by_opencv(pixels: Array, size: Shape, resample: str, crop: str | None) -> Array:
    if crop:  # Keep the largest middle part of that aspect ratio, to the nearest whole pixel.
        height, width = pixels.shape[:2]
        scale = min(height / size[0], width / size[1])
        kept_height, kept_width = (max(1, round(side * scale)) for side in size)
        top, left = (height - kept_height) // 2, (width - kept_width) // 2
        pixels = pixels[top : top + kept_height, left : left + kept_width]
    if pixels.shape[:2] == size:
        return pixels
    if resample == "nearest":
        # OpenCV's INTER_NEAREST shifts the image by half a pixel, and its INTER_NEAREST_EXACT
        # differs between versions. So take the old pixel that each new one's center falls in.
        for axis, new in enumerate(size):
            pixels = pixels.take((2 * np.arange(new) + 1) * pixels.shape[axis] // (2 * new), axis)
        return pixels
    flag = _opencv().INTER_CUBIC if resample == "bicubic" else _opencv().INTER_LINEAR
    return np.atleast_3d(_opencv().resize(pixels, size[::-1], interpolation=flag))


def _in_mode(image: Image.Image, data: bytes, mode: str | None, dtype: DType) -> Image.Image:
    """The image ready to resize. Grey that keeps its 16 bits is resized as floats."""
    is_16_bit = image.format == "PNG" and data[_PNG_DEPTH_BYTE] == 16
    is_grey_16_bit = is_16_bit and image.mode.startswith("I")
    if mode == "F":
        if (image.format, image.mode) != ("PNG", "RGBA") or is_16_bit:
            raise SchemaError(
                "is not an 8-bit RGBA PNG, so its pixels do not hold the floats of the mode 'F'. "
                "For grey levels from 0 to 1, use ImageFeature('L', dtype='float32')."
            )
        return Image.frombytes("F", image.size, image.tobytes(), "raw", "F;32F")
    if is_16_bit and dtype != np.uint8:
        if not is_grey_16_bit or mode not in _SIXTEEN_BIT_MODES:
            raise SchemaError(
                "is a 16-bit PNG, which keeps its bits only if it is read as L, LA, RGB or RGBA, "
                "and with backend='opencv' unless it is plain grey. For 8 bits, ask for "
                "dtype='uint8'."
            )
        return Image.fromarray(np.asarray(image, np.float32))
    if is_grey_16_bit:  # Pillow's own conversion would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif is_16_bit and _16_BIT_COLOUR_MODES.get(data[_PNG_DEPTH_AND_COLOUR]) == "LA":
        image = image.convert("LA")  # Pillow opens it as RGBA.
    elif image.mode == "P" and mode != "P":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode == "1":
        image = image.convert("L")
    try:
        return image if mode in (None, image.mode) else image.convert(mode)
    except ValueError as error:
        raise SchemaError(f"is an image of mode {image.mode} ({error}).") from error


def _check_pixel_limit(width: int, height: int) -> None:
    if Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS:
        raise CorruptRecordError(
            f"is an image of {width} x {height} pixels, past the limit of "
            f"{Image.MAX_IMAGE_PIXELS:,}. If that is its true size, raise "
            "PIL.Image.MAX_IMAGE_PIXELS."
        )


def _mask_votes(images: list[bytes]) -> list[bool]:
    """`_is_mask` of the first few images that are not blank."""
    votes: list[bool] = []
    for data in images:
        if len(votes) == _JUDGED_IMAGES:
            break
        with suppress(CorruptRecordError):  # It is reported when its turn comes.
            if (is_mask := _is_mask(open_image(data, loads=True))) is not None:
                votes.append(is_mask)
    return votes


def _is_mask(image: Image.Image) -> bool | None:
    """Whether the pixels look like class numbers. None for a blank image, which may be either."""
    if image.format == "JPEG" or len(image.getbands()) > 1:
        return False
    if image.mode.startswith("I"):
        levels = int(np.count_nonzero(np.bincount(np.asarray(image).ravel())))
    else:
        levels = len(image.getcolors() or ())
    # A small drawing, such as a digit, has few levels just because it has few pixels.
    pixels = image.height * image.width
    max_levels = min(_MAX_MASK_LEVELS, max(8, pixels // 256), pixels // 2)
    return None if levels == 1 else levels <= max_levels


def _in_mode_16_bit(pixels: Array, mode: str) -> Array:
    """Convert grey, RGB or RGBA to L, LA, RGB or RGBA, as Pillow does with 8 bits."""
    if pixels.shape[2] == len(mode):
        return pixels
    colours, alpha = pixels[:, :, :3], pixels[:, :, 3:]
    if mode.startswith("RGB"):
        colours = np.broadcast_to(colours, (*pixels.shape[:2], 3))
    elif colours.shape[2] == 3:
        colours = np.rint(colours @ _LUMA_WEIGHTS).astype(np.uint16)[:, :, None]
    if not mode.endswith("A"):
        return colours
    return np.dstack([colours, alpha if alpha.size else np.full_like(pixels[:, :, 0], 65535)])


def _scaled(pixels: Array, dtype: np.dtype[Any]) -> Array:
    """White is the largest value of an integer dtype, and 1 as a float."""
    if pixels.dtype == dtype:
        return pixels
    if dtype.kind == "f":
        return pixels / np.float32(np.iinfo(pixels.dtype).max)
    return pixels.astype(dtype) * np.uint16(_EIGHT_TO_SIXTEEN_BITS)


def encode_image(value: Any, feature: ImageFeature) -> bytes:
    """The file of an array or of a Pillow image, in the feature's format."""
    image, is_jpeg = value, feature.format == "jpeg"
    if not isinstance(value, Image.Image) or feature.mode == "F":
        pixels = _to_pixels(value, feature)
        if pixels.dtype == np.uint16 and (is_jpeg or pixels.shape[2] > 1 or feature.mode == "P"):
            if feature.backend == "opencv" and feature.mode in _SIXTEEN_BIT_MODES and not is_jpeg:
                return _png_of_16_bits(pixels)
            pixels = _to_writable_depth(pixels, feature)
        channels = pixels.shape[2]
        image = Image.fromarray(np.ascontiguousarray(pixels[:, :, 0] if channels == 1 else pixels))
        if feature.mode in _NAMED_MODES and channels == Image.getmodebands(feature.mode):
            image = Image.merge(feature.mode, image.split())
    file, text = io.BytesIO(), PngImagePlugin.PngInfo()
    if is_jpeg and image.has_transparency_data:
        raise SchemaError("has alpha, which a JPEG cannot hold. Remove it, or use format='png'.")
    if is_jpeg and image.mode in ("P", "HSV"):
        image = image.convert("RGB")
    elif not is_jpeg and image.mode in _NAMED_MODES:
        text.add_text(_MODE_KEYWORD, image.mode)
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
    if not np.count_nonzero(pixels % _EIGHT_TO_SIXTEEN_BITS):
        return (pixels >> 8).astype(np.uint8)
    grey, mode = pixels[:, :, :1], decoded_mode(feature) or ""
    if feature.format == "png" and mode in ("LA", "RGB", "RGBA") and pixels.shape[2] == len(mode):
        is_alpha = np.array([band == "A" for band in mode])
        if np.array_equal(pixels, np.where(is_alpha, np.uint16(65535), grey)):
            return grey
    if feature.dtype.kind == "f":
        return np.rint(pixels / _EIGHT_TO_SIXTEEN_BITS).astype(np.uint8)
    if feature.format == "jpeg":
        raise SchemaError("has 16 bits, and a JPEG holds 8. Use format='png'.")
    raise SchemaError(
        "is 16-bit colour, which Pillow cannot write. Pass backend='opencv', or use a RawFeature."
    )
