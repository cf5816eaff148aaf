"""Resizing never blends the class numbers of masks, and never stops at one odd photograph."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

import tfrecord_lite as tfr

MASK = np.uint8([[0] * 7 + [20] * 9] * 16)
BLANK = np.zeros((16, 16), np.uint8)
PHOTO = np.arange(256, dtype=np.uint8).reshape(16, 16)
SCHEMA = {"x": tfr.ImageFeature("L", (6, 6))}
READERS = {
    "load": lambda path, schema: tfr.load(path, schema)["x"],
    "one by one": lambda path, schema: [each["x"] for each in tfr.Dataset(path, schema)],
    "by number": lambda path, schema: [tfr.Dataset(path, schema)[0]["x"]],
    "pickled": lambda path, schema: [pickle.loads(pickle.dumps(tfr.Dataset(path, schema)))[0]["x"]],
    "a limit": lambda path, schema: tfr.load(path, schema, limit=1)["x"],
}


def png(image):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def written(tmp_path):
    def write(images):
        with tfr.Writer(tmp_path / "in.tfrecord") as writer:
            writer.write_batch({"x": list(map(png, images))})
        return tmp_path / "in.tfrecord"

    return write


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("mask", [MASK, MASK > 0, MASK.astype(np.uint16) << 8], ids=range(3))
def test_masks_are_refused_until_resample_is_given(mask, reader, written):
    path, read = written([mask] * 3), READERS[reader]
    with pytest.raises(tfr.SchemaError, match=r"record 0: 'x'.*resample='nearest'"):
        read(path, SCHEMA)
    for resample, is_blended in ("nearest", False), ("bilinear", True):
        images = read(path, {"x": tfr.ImageFeature("L", (6, 6), resample=resample)})
        assert (len(np.unique(images)) > 2) == is_blended
    assert len(np.unique(read(path, {"x": tfr.ImageFeature("L", (16, 16))}))) == 2


def test_blank_and_odd_images_do_not_hide_masks(written):
    with pytest.raises(tfr.SchemaError, match=r"record 41: 'x'.*resample"):
        tfr.load(written([BLANK] * 40 + [PHOTO] + [MASK] * 20), SCHEMA)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("place", [0, 1, 30])
def test_one_odd_image_among_photographs_is_resized_like_them(place, reader, written):
    images = [PHOTO] * place + [MASK] + [PHOTO] * 3
    found = READERS[reader](written(images), SCHEMA)
    for image, pixels in zip(images, found, strict=False):
        expected = Image.fromarray(image).resize((6, 6), Image.Resampling.BILINEAR)
        assert np.array_equal(pixels[:, :, 0], expected)


def test_an_odd_first_image_does_not_stop_a_table(written):
    path = written([MASK] + [PHOTO] * 3)
    pytest.importorskip("pyarrow")
    assert len(tfr.read_arrow(path, SCHEMA, limit=1).read_all()) == 1


def test_converting_masks_needs_resample(written, tmp_path):
    with pytest.raises(tfr.SchemaError, match="resample='nearest'"):
        tfr.convert(path := written([MASK]), tmp_path / "out.npz", image_size=(6, 6))
    tfr.convert(path, tmp_path / "out.npz", image_size=(6, 6), resample="nearest")
    with np.load(tmp_path / "out.npz") as arrays:
        assert set(arrays["x"].flat) == {0, 20}


@pytest.mark.parametrize("backend", ["pillow", "opencv"])
@pytest.mark.parametrize("mode", ["L", "RGB", "P"])
def test_a_palette_image_takes_the_nearest_pixel(mode, backend):
    if backend == "opencv":
        pytest.importorskip("cv2")
    data = png(Image.fromarray(MASK).convert("P"))
    assert set(tfr.decode_image(data, mode, (6, 6), backend=backend).flat) == {0, 20}
    blended = tfr.decode_image(data, mode, (6, 6), backend=backend, resample="bicubic")
    assert (len(np.unique(blended)) > 2) == (mode != "P")


def test_rgb_images_of_few_colours_are_blended():
    assert len(np.unique(tfr.decode_image(png(np.dstack([MASK] * 3)), size=(6, 6)))) > 2


def test_the_remedy_for_a_mask_of_16_bits_keeps_its_classes(written):
    path = written([MASK.astype(np.uint16)])
    with pytest.raises(tfr.SchemaError, match=r"resample='nearest'.*dtype='uint16'"):
        tfr.load(path, SCHEMA)
    feature = tfr.ImageFeature("L", (6, 6), resample="nearest", dtype="uint16")
    assert np.unique(tfr.load(path, {"x": feature})["x"]).tolist() == [0, 20]
