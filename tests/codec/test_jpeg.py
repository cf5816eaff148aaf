"""Writing pixels as JPEG, and decoding one image by itself."""

import io

import numpy as np
import pytest
from PIL import Image
from support.written import by_batch, by_rows, load

import tfrecord_lite as tfr

ROWS, COLUMNS = np.mgrid[:48, :64]
PHOTO = np.dstack([4 * ROWS, 3 * COLUMNS, ROWS + COLUMNS]).astype(np.uint8)


def stored(value, *arguments, **options):
    schema = {"x": tfr.ImageFeature(*arguments, format="jpeg", **options)}
    return tfr.decode_example(tfr.encode_example({"x": value}, schema))["x"][0]


def test_the_bytes_are_those_of_pillow():
    for options in {}, {"quality": 40}:
        Image.fromarray(PHOTO).save(file := io.BytesIO(), "JPEG", **{"quality": 95} | options)
        assert stored(PHOTO, **options) == stored(Image.fromarray(PHOTO), **options)
        assert stored(PHOTO, **options) == file.getvalue()
    assert stored(b"as it is") == b"as it is"


@pytest.mark.parametrize(
    ("pixels", "mode", "dtype"),
    [
        (PHOTO, "RGB", "uint8"),
        (PHOTO[:, :, :1], None, "uint8"),
        (PHOTO / 255, "RGB", "float32"),
        (PHOTO * np.uint16(257), "RGB", "uint16"),
        (np.asarray(Image.fromarray(PHOTO).convert("YCbCr")), "YCbCr", "uint8"),
        (np.dstack([PHOTO, PHOTO[:, :, 0]]), "CMYK", "uint8"),
    ],
)
def test_pixels_come_back_nearly_unchanged(pixels, mode, dtype):
    found = tfr.decode_image(stored(pixels, mode, dtype=dtype), mode, dtype=dtype)
    assert (found.shape, found.dtype) == (pixels.shape, dtype) and found.flags.writeable
    assert np.abs(found - pixels.astype(float)).mean() < pixels.max() / 25


def test_frames_of_an_episode():
    schema = {"x": tfr.ImageFeature(size=(24, 32), sequence=True, format="jpeg")}
    data = by_rows([{"x": np.stack([PHOTO] * 3)}], schema)
    assert data == by_batch({"x": [[PHOTO] * 3]}, schema)
    frames = [tfr.decode_image(frame, size=(24, 32)) for frame in load(data)["x"][0]]
    assert np.array_equal(load(data, schema)["x"][0], frames)


def test_what_a_jpeg_cannot_hold_is_refused():
    for pixels in np.dstack([PHOTO, PHOTO[:, :, 0]]), np.full((2, 2), 1000, np.uint16):
        with pytest.raises(tfr.SchemaError, match=r"'x'.*format='png'"):
            stored(pixels)
    for options in {"mode": "P"}, {"quality": 0}, {"quality": 0.9}:
        with pytest.raises(tfr.SchemaError):
            tfr.ImageFeature(format="jpeg", **options)
    with pytest.raises(tfr.SchemaError, match="format='jpeg'"):
        tfr.ImageFeature(quality=80)


def test_decode_image_says_what_is_wrong():
    with pytest.raises(tfr.CorruptRecordError, match="the value is a broken JPEG"):
        tfr.decode_image(stored(PHOTO)[:-200])
    with pytest.raises(TypeError, match="bytes of one image, not a list"):
        tfr.decode_image([stored(PHOTO)])
