"""ImageFeature's `resample`, `crop`, `draft` and `backend`, and its mode "F"."""

import io
import pickle
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image
from support.wire import example, strings

import tfrecord_lite as tfr
from tfrecord_lite.codec.arrays import images


@pytest.fixture(params=["pillow", "opencv"])
def backend(request):
    if request.param == "opencv":
        pytest.importorskip("cv2")
    return request.param


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2")


def encoded(pixels, name="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), name, **options)
    return file.getvalue()


def decoded(data, *arguments, **options):
    schema = {"k": tfr.ImageFeature(*arguments, **options)}
    return tfr.parse_example([example({"k": strings(data)})], schema)["k"][0]


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def png_of_16_bits(pixels):
    height, width, channels = pixels.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


def test_nearest_keeps_the_class_numbers_of_a_mask(backend):
    mask = np.arange(81, dtype=np.uint8).reshape(9, 9) % 7
    found = decoded(encoded(mask), "L", (3, 3), resample="nearest", backend=backend)
    assert found[:, :, 0].tolist() == mask[1::3, 1::3].tolist()
    with pytest.raises(tfr.SchemaError, match="resample='nearest'"):
        decoded(encoded(mask), "L", (3, 3), backend=backend)


@pytest.mark.parametrize("resample", ["bilinear", "bicubic"])
def test_each_backend_resizes_as_its_library_does(resample, cv2):
    pixels = noise(30, 40, 3)
    by_pillow = Image.fromarray(pixels).resize((11, 7), Image.Resampling[resample.upper()])
    flag = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}[resample]
    by_opencv = cv2.resize(pixels, (11, 7), interpolation=flag)
    for backend, expected in ("pillow", by_pillow), ("opencv", by_opencv):
        found = decoded(encoded(pixels), size=(7, 11), resample=resample, backend=backend)
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("turned", [False, True])
def test_a_center_crop_keeps_the_aspect_ratio(backend, turned):
    pixels = noise(12, 36, 3)
    expected = pixels[1::3, 13:24:3]
    if turned:
        pixels, expected = pixels.swapaxes(0, 1), expected.swapaxes(0, 1)
    options = {"crop": "center", "resample": "nearest", "backend": backend}
    assert np.array_equal(decoded(encoded(pixels), size=(4, 4), **options), expected)


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
def test_draft_decodes_at_the_smallest_scale_that_covers_the_size(backend, reduction):
    data = encoded(noise(64, 96, 3), "JPEG")
    height, width = 64 // reduction, 96 // reduction
    image = Image.open(io.BytesIO(data))
    image.draft(None, (width, height))
    found = decoded(data, size=(height, width), draft=True, backend=backend)
    assert np.allclose(found, np.asarray(image), atol=2)
    assert np.array_equal(found, decoded(data, size=(height, width), backend=backend)) == (
        reduction == 1
    )


def test_draft_changes_nothing_but_a_resized_jpeg(backend):
    png, jpeg = (encoded(noise(64, 96, 3), name) for name in ("PNG", "JPEG"))
    for data, size in (png, (8, 8)), (jpeg, None), (jpeg, (33, 8)):
        exact = decoded(data, size=size, backend=backend)
        assert np.array_equal(decoded(data, size=size, draft=True, backend=backend), exact)


@pytest.mark.parametrize("mode", [None, "L", "LA", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize(
    ("name", "stored"),
    [("JPEG", "L"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("GIF", "P")],
)
def test_the_backends_agree_where_nothing_is_resized(name, stored, mode, cv2):
    exif = Image.Exif()
    exif[0x0112] = 6  # An orientation, which neither may apply.
    data = encoded(Image.fromarray(noise(16, 24, 3)).convert(stored), name, exif=exif)
    by_pillow, by_opencv = decoded(data, mode), decoded(data, mode, backend="opencv")
    assert (by_opencv.shape, by_opencv.flags.writeable) == (by_pillow.shape, True)
    assert np.allclose(by_opencv, by_pillow, atol=2 if name == "JPEG" else 0)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_opencv_reads_and_writes_16_bits(channels, cv2):
    pixels = noise(5, 7, channels, dtype=np.uint16)
    options = {"dtype": "uint16", "backend": "opencv"}
    assert np.array_equal(decoded(png_of_16_bits(pixels), **options), pixels)
    floats = decoded(png_of_16_bits(pixels), dtype="float32", backend="opencv")
    assert np.allclose(floats, pixels / 65535)
    written = tfr.encode_example({"k": pixels}, {"k": tfr.ImageFeature(**options)})
    assert np.array_equal(
        tfr.parse_example([written], {"k": tfr.ImageFeature(**options)})["k"][0], pixels
    )


def test_16_bit_colour_in_other_modes(cv2):
    data = png_of_16_bits(np.uint16([[[1000, 2000, 3000]]]))
    expected = {"L": [1815], "LA": [1815, 65535], "RGBA": [1000, 2000, 3000, 65535]}
    for mode, pixel in expected.items():
        assert decoded(data, mode, dtype="uint16", backend="opencv").tolist() == [[pixel]]
    with pytest.raises(tfr.SchemaError, match="backend='opencv'"):
        decoded(data, dtype="uint16")


def test_the_mode_f_reads_floats_from_rgba(backend):
    depth = np.float32([[0.1, -2e9], [np.inf, 7]])[:, :, None]
    options = {"dtype": "float32", "backend": backend}
    assert np.array_equal(decoded(encoded(depth.view(np.uint8)), "F", **options), depth)
    schema = {"k": tfr.ImageFeature("F", **options)}
    written = tfr.encode_example({"k": depth}, schema)
    assert np.array_equal(tfr.parse_single_example(written, schema)["k"], depth)
    with pytest.raises(tfr.SchemaError, match="not an 8-bit RGBA PNG"):
        decoded(encoded(noise(2, 2, 3)), "F", **options)


def test_broken_and_huge_images_are_errors(backend, monkeypatch):
    jpeg = encoded(noise(64, 64, 3), "JPEG")
    with pytest.raises(tfr.CorruptRecordError, match="'k' is a broken JPEG"):
        decoded(jpeg[: len(jpeg) // 2], backend=backend)
    deep = png_of_16_bits(noise(64, 64, 3, dtype=np.uint16))
    with pytest.raises(tfr.CorruptRecordError, match="'k' is a broken PNG"):
        decoded(deep[: len(deep) // 2], dtype="uint16", backend=backend)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for data in jpeg, deep:
        with pytest.raises(tfr.CorruptRecordError, match="past the limit"):
            decoded(data, dtype="uint16", backend=backend)


def test_a_missing_opencv_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    images._opencv.cache_clear()
    with pytest.raises(ImportError, match="pip install opencv-python-headless"):
        decoded(encoded(noise(2, 2, 3)), backend="opencv")


@pytest.mark.parametrize(
    "options",
    [{"resample": "area"}, {"crop": "center"}, {"size": (2, 2), "crop": True}, {"backend": "cv2"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(tfr.SchemaError, match=list(options)[-1]):
        tfr.ImageFeature(**options)


def test_options_are_stored_and_a_pickle_without_them_loads():
    options = {"resample": "bicubic", "crop": "center", "draft": True, "backend": "opencv"}
    schema = tfr.Schema({"k": tfr.ImageFeature("L", (2, 3), **options)})
    assert tfr.Schema.from_json(schema.to_json()) == pickle.loads(pickle.dumps(schema)) == schema
    older = tfr.ImageFeature("L", (2, 3))
    for name in options:
        del vars(older)[name]
    assert pickle.loads(pickle.dumps(older)) == tfr.ImageFeature("L", (2, 3))
