from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.jpeg import jpeg
from support.wire import (
    example,
    floats,
    framed,
    ints,
    strings,
)

import tfrecord_lite as tfr


@pytest.mark.parametrize(
    "boxes",
    [
        {
            f"image/object/bbox/{side}": floats(at)
            for side, at in {"xmin": 0.25, "xmax": 0.75, "ymin": 0.5, "ymax": 0.9}.items()
        },
        {"objects/bbox": floats(0.5, 0.25, 0.9, 0.75)},
    ],
)
def test_preview_draws_boxes_where_they_belong(run, boxes):
    Path("f").write_bytes(framed(example({"image/encoded": strings(jpeg((256, 256))), **boxes})))
    assert run("preview", "f", "sheet.png") == "drew 1 image of 'image/encoded' in sheet.png\n"
    with Image.open("sheet.png") as sheet:
        tile = np.asarray(sheet)[8:264, 8:264]
    assert (tile[:, :, 1] > 200)[180].nonzero()[0].tolist() == [63, 64, 190, 191]
    assert (tile[:, :, 1] > 200)[:, 128].nonzero()[0].tolist() == [127, 128, 228, 229]


def test_preview_writes_labels_and_takes_raw_pixels(run):
    def sheet(label):
        Path("f").write_bytes(
            framed(example({"pixels": strings(bytes([200] * 6)), "label": ints(label)}))
        )
        run("preview", "f", "sheet.png", "--raw", "2x3", "--overwrite")
        with Image.open("sheet.png") as image:
            return np.asarray(image)

    first, second = sheet(1), sheet(88)
    assert first[50, 50].tolist() == [200] * 3
    assert np.array_equal(first[:178], second[:178]) and not np.array_equal(first, second)
    assert "--raw" in run("preview", "f", "other.png", status=1)


@pytest.mark.parametrize("name", ["roboflow-chess", "tfds-rlds-bridge"])
def test_public_images_are_previewed(run, corpus, name):
    assert run("preview", corpus / name, "sheet.png", "-n", 8).startswith("drew 8 images")


def test_preview_refuses_a_folder(run, data):
    Path("sheet.png").mkdir()
    assert "sheet.png: The target is a folder" in run("preview", data, "sheet.png", status=1)


# Red on the left and blue on the right, 8 high and 16 wide.
PICTURE = np.repeat([[[255, 0, 0]] * 8 + [[0, 0, 255]] * 8], 8, axis=0).astype(np.uint8)
PLANES = np.ascontiguousarray(PICTURE.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"data": PLANES.tobytes(), "shape": PLANES.shape}, ["--raw", "8x16"]),
        ({"data": PLANES.tobytes(), "shape": PLANES.shape}, []),
        ({"data": PLANES.tobytes()}, ["--raw", "3x8x16"]),
        ({"data": PLANES.tobytes(), "height": 8, "width": 16}, ["--raw", "3x8x16"]),
        ({"data": tfr.serialize_tensor(PLANES)}, []),
        ({"data": PICTURE.tobytes(), "shape": [16, 8, 3]}, ["--raw", "8x16"]),
        ({"data": PICTURE.tobytes(), "image/height": 8, "image/width": 16, "a": "text"}, []),
    ],
)
def test_preview_finds_the_layout_of_raw_pixels(run, record, flags):
    with tfr.Writer("f") as writer:
        writer.write(record)
    assert "of 'data'" in run("preview", "f", "sheet.png", *flags)
    with Image.open("sheet.png") as sheet:
        assert np.array_equal(np.asarray(sheet)[8:136:16, 8:264:16], PICTURE)


def test_preview_refuses_a_raw_shape_without_channels(run, data):
    assert "1, 3 or 4 channels" in run("preview", data, "s.png", "--raw", "5x8x8", status=2)


def test_a_picture_with_no_boxes(run):
    with tfr.Writer("f") as writer:
        for count in 0, 1:
            sides = ("xmin", "ymin", "xmax", "ymax")
            row = {f"image/object/bbox/{side}": np.full(count, 0.5) for side in sides}
            writer.write(row | {"image/object/class/label": np.ones(count, int), "image": jpeg()})
    assert run("preview", "f", "sheet.png").startswith("drew 2 images")


def test_the_call_gives_the_sheet_that_the_command_writes(run, data):
    run("preview", data, "sheet.png", "-n", 3, "--label", "text", "--shuffle", "--seed", 1)
    options = {"limit": 3, "label": "text", "shuffle": True, "seed": 1}
    with Image.open("sheet.png") as sheet:
        for source in data, tfr.Dataset(data, ["label"]):
            assert np.array_equal(tfr.preview(source, **options), sheet)
    assert tfr.preview(data)._repr_png_().startswith(b"\x89PNG")


def test_the_call_draws_a_subset_and_advises_its_own_option(run):
    with tfr.Writer("f") as writer:
        writer.write_batch({"pixels": [bytes([shade] * 6) for shade in (10, 20, 30)]})
    sheet = np.asarray(tfr.preview(tfr.Dataset("f").select([2, 0]), raw=(2, 3)))
    assert sheet[50, 50::264, 0].tolist() == [30, 10]
    with pytest.raises(tfr.SchemaError, match=r"raw=\(height, width\)"):
        tfr.preview("f")
