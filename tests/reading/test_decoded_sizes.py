"""Records that decode to far more than they store: memory follows the bytes that come out."""

import io
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image
from support.wire import example, field, framed, ints, steps, strings, varint

import tfrecord_lite as tfr

SIDE, RECORDS = 1700, 24
VALUE_BYTES = SIDE * SIDE * 3


def picture(kind, side=SIDE, shade=0, **options):
    Image.new("RGB", (side, side), (shade,) * 3).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def filled_tensor(count):
    """A uint8 tensor whose one listed value fills its shape."""
    return b"\x08\x04" + field(2, field(2, b"\x08" + varint(count))) + field(7, b"\x07")


def deflated():
    return zlib.compress(bytes(VALUE_BYTES))


CASES = {
    "jpeg": (tfr.ImageFeature(), lambda: picture("JPEG")),
    "png": (tfr.ImageFeature(sequence=True), lambda: picture("PNG")),
    "gif": (tfr.ImageFeature(), lambda: picture("GIF")),
    "sized": (tfr.ImageFeature(size=(SIDE, SIDE)), lambda: picture("JPEG")),
    "raw": (tfr.RawFeature([VALUE_BYTES], "uint8", compression="zlib"), deflated),
    "raw-named": (tfr.RawFeature(["n"], "uint8", compression="zlib"), deflated),
    "tensor": (tfr.TensorFeature(), lambda: filled_tensor(VALUE_BYTES)),
}


def peak_while_taking(count, make_items):
    """NumPy reports its arrays to tracemalloc, so this does not depend on the allocator."""
    next(tfr.read_records(io.BytesIO(framed(b""))))
    tracemalloc.start()
    try:
        items = iter(make_items())
        for _ in range(count):
            next(items)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", CASES)
def test_a_few_records_are_decoded_without_the_rest_of_their_block(case, tmp_path):
    feature, make_value = CASES[case]
    path, schema = tmp_path / "large.tfrecord", {"x": feature}
    path.write_bytes(
        framed(*[example({"x": strings(make_value()), "n": ints(VALUE_BYTES)})] * RECORDS)
    )
    for reader in (
        lambda: tfr.read(path, schema),
        lambda: tfr.read_batches(path, schema, batch_size=2),
        lambda: tfr.Dataset(path, schema),
    ):
        assert peak_while_taking(1, reader) < 8 * VALUE_BYTES


def test_unlike_sources_are_bounded_too(tmp_path):
    path = tmp_path / "large.tfrecord"
    path.write_bytes(framed(*[example({"x": strings(picture("PNG"))})] * RECORDS))
    dataset = tfr.Dataset(path, {"x": tfr.ImageFeature()})
    sources = [dataset, tfr.Dataset(dataset, transform=dict)]
    records = tfr.read(sources, shuffle=True, seed=0)
    assert peak_while_taking(1, lambda: records) < 8 * VALUE_BYTES


def test_the_steps_of_a_feature_list_are_counted():
    frames = steps(*[strings(picture("PNG", 8))] * 100)
    file = io.BytesIO(framed(*[example({}, {"x": frames})] * 4))
    schema = tfr.Schema({}, {"x": tfr.ImageFeature(size=(256, 256))})
    assert peak_while_taking(1, lambda: tfr.read(file, schema)) < 3 * 100 * 256 * 256 * 3


@pytest.mark.parametrize("threads", [1, 2])
def test_order_and_damage_are_kept_where_a_block_is_cut(threads):
    sides = [4, SIDE, SIDE, 4, 4, SIDE, 4, SIDE]
    payloads = [example({"x": strings(picture("JPEG", s, 8 * n))}) for n, s in enumerate(sides)]
    payloads[3], payloads[6] = b"\xff\xff", example({"x": strings(b"\xff\xd8\xffbroken")})
    errors, file = [], io.BytesIO(framed(*payloads))
    options = {"batch_size": 4, "on_error": errors.append, "threads": threads}
    batches = list(tfr.read_batches(file, {"x": tfr.ImageFeature()}, **options))
    images = np.concatenate([batch["x"] for batch in batches])
    assert [len(batch["x"]) for batch in batches] == [4, 2]
    assert [(len(image), image[0, 0, 0]) for image in images] == [
        (sides[n], 8 * n) for n in (0, 1, 2, 4, 5, 7)
    ]
    assert [error.record for error in errors] == [3, 6]
