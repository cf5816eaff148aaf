"""Arrays of pixels, exported as a folder of PNG files."""

import io
import os

import numpy as np
import pytest
from PIL import Image
from support.wire import example, framed, ints, strings

import tfrecord_lite as tfr

VIDEO = np.random.default_rng(0).integers(256, size=(2, 5, 6, 3), dtype=np.uint8)
RGB, GREY = VIDEO[0], VIDEO[0, :, :, 0]
RAW = tfr.RawFeature(RGB.shape, "uint8")


def exported(folder, records, schema, **options):
    """Each file's pixels, by its name."""
    with tfr.Writer(folder / "in.tfrecord", schema) as writer:
        for record in records:
            writer.write(record)
    tfr.convert(folder / "in.tfrecord", out := folder / "out", schema, format="images", **options)
    return {
        path.relative_to(out).as_posix(): np.array(Image.open(io.BytesIO(path.read_bytes())))
        for path in sorted(out.rglob("*.png"))
    }


@pytest.mark.parametrize(
    ("schema", "value", "images"),
    [
        ({"x": RAW}, RGB, [RGB]),
        ({"x": tfr.RawFeature([5, 6], "uint8")}, GREY, [GREY]),
        ({"x": tfr.RawFeature([5, 6, 1], ">u2")}, GREY[..., None].astype("u2") * 9, [GREY * 9.0]),
        ({"x": tfr.RawFeature("shape", "uint8")}, RGB.transpose(2, 0, 1), [RGB]),
        ({"x": tfr.RawFeature(["h", "w", "c"], "uint8", compression="zlib")}, RGB, [RGB]),
        ({"x": tfr.RawFeature([-1, 5, 6, 3], "uint8")}, VIDEO, VIDEO),
        ({"x": tfr.RawFeature([5, 6], "uint8", sequence=True)}, VIDEO[..., 0], VIDEO[..., 0]),
        ({"x": tfr.TensorFeature()}, RGB, [RGB]),
        (tfr.Schema({}, {"x": tfr.RawFeature([5, 6], "uint8")}), VIDEO[..., 0], VIDEO[..., 0]),
    ],
)
def test_the_files_hold_the_pixels(tmp_path, schema, value, images):
    found = exported(tmp_path, [{"x": value}], schema)
    np.testing.assert_array_equal(list(found.values()), images)


@pytest.mark.parametrize("workers", [1, 2])
def test_labels_name_the_folders_and_other_arrays_are_left_out(tmp_path, workers):
    schema = {"x": RAW, "label": tfr.FixedLenFeature([], "int64")}
    schema |= {"flat": tfr.RawFeature([90], "uint8"), "floats": tfr.RawFeature([5, 6], "float32")}
    records = [
        {"x": x, "label": 7 + n, "flat": x.ravel(), "floats": GREY} for n, x in enumerate(VIDEO)
    ]
    found = exported(tmp_path, records, schema, workers=workers)
    np.testing.assert_equal(found, {"7/00000000.png": VIDEO[0], "8/00000001.png": VIDEO[1]})


def test_encoded_images_and_raw_pixels_are_both_written(tmp_path):
    found = exported(tmp_path, [{"x": RGB, "y": GREY}], {"x": RAW, "y": tfr.ImageFeature()})
    np.testing.assert_equal(found, {"00000000-x.png": RGB, "00000000-y.png": GREY})


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (None, "For raw pixels, give a schema"),
        ({"x": tfr.RawFeature("shape", "uint8")}, r"record 1.*'x'.*\[90\], which is no image"),
        ({"x": tfr.RawFeature([4, 4], "uint8")}, "record 0.*'x'"),
    ],
)
def test_what_is_no_image_is_refused(tmp_path, schema, problem):
    records = [{"x": strings(RGB.tobytes()), "shape": ints(*shape)} for shape in (RGB.shape, [90])]
    (source := tmp_path / "in.tfrecord").write_bytes(framed(*map(example, records)))
    with pytest.raises(tfr.SchemaError, match=problem):
        tfr.convert(source, tmp_path / "out", schema, format="images")
    assert os.listdir(tmp_path) == [source.name]
