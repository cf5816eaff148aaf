"""The codec of an ImageFeature, and the decoding of images.

This loads Pillow, so import it only where it is needed.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import partial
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

from ...errors import CorruptRecordError, Message, SchemaError, TFRecordError, option_hint, quoted
from ...schema.dtypes import Array
from ...schema.features import IMAGE_CHANNELS, ImageFeature, Shape
from ..encode.values import given_bytes
from ..wire.spans import Bytes, Spans, to_bytes
from . import BlobCodec, Shapes
from .image_encoding import (
    EIGHT_TO_SIXTEEN_BITS,
    MODE_KEYWORD,
    NAMED_MODES,
    SIXTEEN_BIT_MODES,
    encode_image,
)
from .signatures import JpegFrame, image_format, jpeg_frame, pixel_count, without_png_metadata

_Resize = Callable[[Image.Image], Array]
# Opened by class, so that bytes from a file never reach Pillow's more exotic plugins.
_READERS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_PNG_DEPTH_BYTE, _PNG_COLOUR_BYTE = 24, 25
_PNG_GREY_WITH_ALPHA = 4
_PNG_COLOUR_MODES = {2: "RGB", _PNG_GREY_WITH_ALPHA: "LA", 6: "RGBA"}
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
        self._mode = feature.mode or ("RGB" if feature.size else None)
        # How many of the resized images were not masks. With enough, no more are looked at.
        self._photographs = 0

    def encode(self, value: Any) -> bytes:
        data = given_bytes(value)
        return encode_image(value, self.feature) if data is None else data

    def decode(self, buffer: Bytes, values: Spans, shapes: Shapes) -> Array:
        size, images = self.feature.size, to_bytes(buffer, values).tolist()
        if size is None:
            column = np.empty(len(values), object)
        else:
            column = np.empty((len(values), *size, self._channels()), self.feature.dtype)
        for place, data in enumerate(images):
            try:
                pixels = self._pixels(data, images)
            except TFRecordError as error:
                message = f"{quoted(self.key)} " + error.args[0]
                raise type(error)(message, record=place, key=self.key) from error.__cause__
            column[place] = pixels if size else np.require(pixels, requirements=["C", "W"])
        return column

    def decode_one(self, data: bytes) -> Array:
        try:
            return np.require(self._pixels(data, [data]), requirements=["C", "W"])
        except TFRecordError as error:
            raise type(error)("the value " + error.args[0]) from error.__cause__

    def _pixels(self, data: bytes, block: list[bytes]) -> Array:
        """An array `[H, W, C]`, which may be read-only. `block` has the images decoded with it."""
        feature, mode, is_opencv = self.feature, self._mode, self.feature.backend == "opencv"
        resample = feature.resample or "bilinear"
        if is_opencv and (pixels := _decode_by_opencv(data, feature, mode)) is not None:
            self._photographs += 1
        else:
            draft_size = feature.size if feature.draft else None
            image = _read_ignoring_bad_metadata(partial(_load, draft_size=draft_size), data)
            if "P" in (mode, None if feature.resample else image.mode):
                resample = "nearest"
            elif not feature.resample and feature.size not in (None, image.size[::-1]):
                self._refuse_masks(image, block)
            resize = partial(
                _to_array,
                size=None if is_opencv else feature.size,
                resample=resample,
                crop=feature.crop,
            )
            pixels = _pixels_by_pillow(image, data, mode, feature.dtype, resize)
        if is_opencv and feature.size:
            from . import opencv

            pixels = opencv.resize(pixels, feature.size, resample, feature.crop)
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
            raise SchemaError(
                Message(
                    "has one channel and few levels, like a mask, and resizing would blend its "
                    "class numbers into others. Choose ",
                    option_hint("resample", "nearest", "{} for masks, or "),
                    option_hint("resample", "bilinear", "{} for pictures."),
                )
            )
        if len(votes) == _JUDGED_IMAGES:
            self._photographs = _JUDGED_IMAGES

    def fixed_bytes(self) -> int | None:
        size = self.feature.size
        return None if size is None else math.prod(size) * self._pixel_bytes()

    def decoded_bytes(self, buffer: Bytes, values: Spans, shapes: Shapes) -> ArrayLike:
        view, pixel_bytes = buffer.data, self._pixel_bytes()
        return [_count_pixels(view[start:end]) * pixel_bytes for start, end in values.bounds()]

    def declared_bytes(self, is_list: bool) -> int:
        return max(_MIN_IMAGE_BYTES, self.fixed_bytes() or 0) * (8 if is_list else 1)

    def _channels(self) -> int:
        return IMAGE_CHANNELS[self.feature.mode or "RGB"]

    def _pixel_bytes(self) -> int:
        return self._channels() * self.feature.dtype.itemsize


def open_image(data: bytes) -> Image.Image:
    """The image with its header read, and none of its pixels."""
    return _read_ignoring_bad_metadata(_open, data)


def _count_pixels(data: memoryview) -> int:
    """Height times width, or 0 for bytes that do not open as an image."""
    if (count := pixel_count(data)) is not None:
        return count
    try:
        return math.prod(open_image(data.tobytes()).size)
    except CorruptRecordError:
        return 0


def _read_ignoring_bad_metadata(read: Callable[[bytes], Image.Image], data: bytes) -> Image.Image:
    """Pillow refuses a PNG whose metadata is large or damaged. TensorFlow reads its pixels."""
    try:
        return read(data)
    except CorruptRecordError:
        if image_format(data) != "PNG":
            raise
    return read(without_png_metadata(data, MODE_KEYWORD))


def _open(data: bytes) -> Image.Image:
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


def _decode_by_opencv(data: bytes, feature: ImageFeature, mode: str | None) -> Array | None:
    """None leaves the rarer kinds of image to Pillow, so that both backends read them alike."""
    from . import opencv

    pixels = None
    frame = jpeg_frame(data)
    # Some versions of OpenCV fill a truncated JPEG with grey, and report nothing. Pillow raises.
    if frame and frame.is_common and data.endswith(_JPEG_END):
        own_mode = "RGB" if frame.channels == 3 else "L"
        if mode in (None, "RGB", own_mode):
            _check_pixel_limit(frame.width, frame.height)
            is_colour = (mode or own_mode) == "RGB"
            pixels = opencv.decode_jpeg(data, is_colour, _draft_reduction(frame, feature))
    elif _is_16_bit_colour(data) and feature.dtype != np.uint8 and mode in SIXTEEN_BIT_MODES:
        _check_pixel_limit(*open_image(data).size)
        pixels = opencv.decode_colour_png(without_png_metadata(data, MODE_KEYWORD))
        if pixels is None:
            raise CorruptRecordError("is a broken PNG image.")
        pixels = _in_mode_16_bit(pixels, mode or _PNG_COLOUR_MODES[data[_PNG_COLOUR_BYTE]])
    return pixels


def _draft_reduction(frame: JpegFrame, feature: ImageFeature) -> int:
    """The factor by which Pillow's `draft` would shrink this JPEG."""
    if not (feature.draft and feature.size):
        return 1
    most = min(frame.height // feature.size[0], frame.width // feature.size[1])
    return next((reduction for reduction in (8, 4, 2) if reduction <= most), 1)


def _is_16_bit_colour(data: bytes) -> bool:
    """Whether it is a 16-bit PNG with more than one channel."""
    return (
        image_format(data) == "PNG"
        and len(data) > _PNG_COLOUR_BYTE
        and data[_PNG_DEPTH_BYTE] == 16
        and data[_PNG_COLOUR_BYTE] in _PNG_COLOUR_MODES
    )


def _pixels_by_pillow(
    image: Image.Image, data: bytes, mode: str | None, dtype: np.dtype[Any], resize: _Resize
) -> Array:
    """The pixels at their stored depth."""
    is_16_bit = image.format == "PNG" and data[_PNG_DEPTH_BYTE] == 16
    if mode == "F":
        return resize(_rgba_as_floats(image, is_16_bit))
    if is_16_bit:
        if dtype != np.uint8:
            return _grey_16_bit(image, mode, resize)
        if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif data[_PNG_COLOUR_BYTE] == _PNG_GREY_WITH_ALPHA:  # Pillow opens it as RGBA.
            image = image.convert("LA")
    try:
        image = _in_mode(image, mode)
    except ValueError as error:
        raise SchemaError(f"is an image of mode {image.mode} ({error}).") from error
    return resize(image)


def _check_pixel_limit(width: int, height: int) -> None:
    if Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS:
        raise CorruptRecordError(
            f"is an image of {width} x {height} pixels, past the limit of "
            f"{Image.MAX_IMAGE_PIXELS:,}. If that is its true size, raise "
            "PIL.Image.MAX_IMAGE_PIXELS."
        )


def _load(data: bytes, draft_size: Shape | None) -> Image.Image:
    image = _open(data)
    _check_pixel_limit(*image.size)
    try:
        if draft_size:  # This has no effect on formats other than JPEG.
            image.draft(None, (draft_size[1], draft_size[0]))
        image.load()
    except Exception as error:
        raise CorruptRecordError(f"is a broken {image.format} image ({error}).") from error
    named = image.info.get(MODE_KEYWORD)
    if named in NAMED_MODES and len(image.getbands()) == IMAGE_CHANNELS[named]:
        return Image.merge(named, image.split())
    return image


def _mask_votes(images: list[bytes]) -> list[bool]:
    """`_is_mask` of the first few images that are not blank."""
    votes: list[bool] = []
    for data in images:
        try:
            image = _read_ignoring_bad_metadata(partial(_load, draft_size=None), data)
        except CorruptRecordError:
            continue  # It is reported when its turn comes.
        if (is_mask := _is_mask(image)) is not None:
            votes.append(is_mask)
        if len(votes) == _JUDGED_IMAGES:
            break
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


def _to_array(image: Image.Image, size: Shape | None, resample: str, crop: str | None) -> Array:
    """The pixels as `[H, W, C]`, resized if there is a `size`."""
    if size is not None and size != (image.height, image.width):
        resize: Any = ImageOps.fit if crop else Image.Image.resize
        image = resize(image, (size[1], size[0]), Image.Resampling[resample.upper()])
    return np.atleast_3d(np.asarray(image))


def _rgba_as_floats(image: Image.Image, is_16_bit: bool) -> Image.Image:
    if (image.format, image.mode) != ("PNG", "RGBA") or is_16_bit:
        raise SchemaError(
            "is not an 8-bit RGBA PNG, so its pixels do not hold the floats of the mode 'F'. For "
            "grey levels from 0 to 1, use ImageFeature('L', dtype='float32')."
        )
    return Image.frombytes("F", image.size, image.tobytes(), "raw", "F;32F")


def _in_mode(image: Image.Image, mode: str | None) -> Image.Image:
    if image.mode == "P" and mode != "P":
        has_alpha = "transparency" in image.info or getattr(image.palette, "mode", "") == "RGBA"
        image = image.convert("RGBA" if has_alpha else "RGB")
    elif image.mode == "1":
        image = image.convert("L")
    return image if mode in (None, image.mode) else image.convert(mode)


def _grey_16_bit(image: Image.Image, mode: str | None, resize: _Resize) -> Array:
    """All 16 bits of a PNG."""
    if not image.mode.startswith("I") or mode not in SIXTEEN_BIT_MODES:
        raise SchemaError(
            "is a 16-bit PNG, which keeps its bits only if it is read as L, LA, RGB or RGBA, and "
            "with backend='opencv' unless it is plain grey. For 8 bits, ask for dtype='uint8'."
        )
    floats = resize(Image.fromarray(np.asarray(image, np.float32)))
    # Bicubic resampling overshoots at edges.
    return _in_mode_16_bit(np.rint(floats).clip(0, 65535).astype(np.uint16), mode or "L")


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
    return pixels.astype(dtype) * np.uint16(EIGHT_TO_SIXTEEN_BITS)
