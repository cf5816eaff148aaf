"""RawFeature, TensorFeature and ImageFeature, on bytes that were made without this package."""

import io
import struct
import wave
import zlib

import numpy as np
import pytest
from PIL import Image
from support.wire import example, field, framed, ints, steps, strings, varint
from support.written import by_batch, by_rows, load, plain

import tfrecord_lite as tfr


def column(feature, *values, **options):
    data = framed(*(example({"k": strings(value)}) for value in values))
    return load(data, {"k": feature}, **options)["k"]


@pytest.mark.parametrize(("dtype", "code"), [("uint16", "<4H"), (">u2", ">4H"), (">f8", ">4d")])
def test_raw_dtypes_and_byte_orders(dtype, code):
    found = column(tfr.RawFeature([2, 2], dtype), struct.pack(code, 1, 2, 256, 65535))
    assert found.dtype == np.dtype(dtype).newbyteorder("=")
    assert found.tolist() == [[[1, 2], [256, 65535]]]


def test_raw_bytes_of_the_wrong_size_name_their_record():
    with pytest.raises(tfr.SchemaError, match="record 1: 'k' has 3 bytes"):
        column(tfr.RawFeature([-1], "uint16"), b"ab", b"abc")


def test_stored_dimensions_are_filled_in_or_checked():
    schema = {"k": tfr.RawFeature(["n", -1], "uint8"), "n": tfr.FixedLenFeature([], "int64")}
    data = framed(example({"k": strings(b"\1\2"), "n": ints(2)}))
    assert plain(load(data, schema)) == {"k": [[[1], [2]]], "n": [2]}
    assert by_rows([{"k": [[1], [2]]}], schema) == by_rows([{"k": b"\1\2", "n": 2}], schema) == data
    for value in [[1], [2]], b"\1\2":
        with pytest.raises(tfr.SchemaError, match="record 1: 'k' has"):
            by_batch({"k": [value, value], "n": [2, 3]}, schema)


def test_the_dimensions_of_a_feature_list_go_in_the_context():
    schema = tfr.Schema({}, {"k": tfr.RawFeature("shape", "uint8")})
    stored = example({"shape": ints(1)}, {"k": steps(strings(b"\1"), strings(b"\2"))})
    assert tfr.encode_example({"k": [[1], [2]]}, schema) == stored
    with pytest.raises(tfr.SchemaError, match=r"'shape' is \[1\]"):
        tfr.encode_example({"k": [[1], [2, 3]]}, schema)


def tensor(dtype, shape, *fields):
    dimensions = field(2, *(field(2, b"\x08" + varint(size)) for size in shape))
    return b"".join([b"\x08", varint(dtype), dimensions, *fields])


@pytest.mark.parametrize(
    ("data", "dtype", "values"),
    [
        (tensor(17, [2], field(4, b"\1\0\0\1")), "uint16", [1, 256]),
        (tensor(3, [2, 2], field(7, varint(5), varint(-1))), "int32", [[5, -1], [-1, -1]]),
        (tensor(1, [2]), "float32", [0, 0]),
        (tensor(19, [], field(13, varint(0x3C00))), "float16", 1),
        (tensor(14, [1], field(4, b"\xc0\x3f")), "float32", [1.5]),
        (tensor(8, [2], field(9, struct.pack("<2f", 1, 2))), "complex64", [1 + 2j] * 2),
        (tensor(7, [2], field(8, b"a\0")), object, [b"a\0"] * 2),
        (tensor(7, [2], field(4, b"\1\2abc")), object, [b"a", b"bc"]),
    ],
)
def test_tensors(data, dtype, values):
    for array in tfr.parse_tensor(data), column(tfr.TensorFeature(), data)[0]:
        assert (array.dtype, array.tolist(), array.flags.writeable) == (dtype, values, True)
        assert tfr.parse_tensor(tfr.serialize_tensor(array)).tolist() == values


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\xff", tfr.CorruptRecordError),
        (tensor(3, [1], field(4, b"abc")), tfr.CorruptRecordError),
        (tensor(3, [1], field(7, b"\1\2")), tfr.CorruptRecordError),
        (tensor(3, [2**40]), tfr.SchemaError),
        (tensor(3, [2]), tfr.SchemaError),
        (tensor(9, [1]), tfr.SchemaError),
    ],
)
def test_a_bad_tensor_names_its_record(data, error):
    with pytest.raises(error, match=r"record 1.*'k'"):
        column(tfr.TensorFeature("int32", [1]), tensor(3, [1]), data)


def encoded(image, name, **options):
    image.save(file := io.BytesIO(), name, **options)
    return file.getvalue()


def deep_png(colour_type, *samples):
    """One pixel of 16 bits a channel."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(struct.pack(f">x{len(samples)}H", *samples)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


@pytest.mark.parametrize(
    ("name", "mode", "channels"),
    [
        *[("JPEG", mode, len(mode)) for mode in ("L", "RGB", "CMYK")],
        *[("PNG", mode, len(mode)) for mode in ("L", "LA", "RGB", "RGBA")],
        *[(name, "P", 3) for name in ("PNG", "GIF", "BMP")],
        ("PNG", "1", 1),
        ("WebP", "RGB", 3),
    ],
)
def test_image_formats(name, mode, channels):
    image = Image.new("RGB", (6, 4), "white" if mode == "1" else (204, 51, 102)).convert(mode)
    data = encoded(image, name)
    kept = column(tfr.ImageFeature(), data)[0]
    assert (kept.shape, kept.flags.writeable) == ((4, 6, channels), True)
    resized = column(tfr.ImageFeature(size=(3, 5)), data)
    assert resized.shape == (1, 3, 5, 3)
    assert np.allclose(resized, image.convert("RGB").getpixel((0, 0)), atol=4)
    assert by_rows([{"k": data}], {"k": tfr.ImageFeature()}) == framed(
        example({"k": strings(data)})
    )


def test_resizing_is_bilinear_on_any_number_of_threads():
    images = [encoded(Image.fromarray(np.uint8([[n, n + 100]])), "PNG") for n in range(150)]
    found = column(tfr.ImageFeature("L", (1, 4)), *images, threads=3)
    assert found[:, 0, :, 0].tolist() == [[n, n + 25, n + 75, n + 100] for n in range(150)]


def test_sixteen_bits():
    grey = deep_png(0, 0x8001)
    assert plain(column(tfr.ImageFeature(dtype="uint16"), grey)) == [[[[0x8001]]]]
    assert plain(column(tfr.ImageFeature(), grey, deep_png(4, 0x8001, 0x4000))) == [
        [[[0x80]]],
        [[[0x80, 0x40]]],
    ]
    with pytest.raises(tfr.SchemaError, match="record 1: 'k' is a 16-bit PNG"):
        column(tfr.ImageFeature(dtype="uint16"), grey, deep_png(2, 1, 2, 3))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("mode", [None, "L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "HSV", "P"])
def test_an_image_that_was_read_can_be_written(mode, dtype):
    noise = np.random.default_rng(0).integers(256, size=(3, 3, 3), dtype=np.uint8)
    images = [encoded(Image.fromarray(noise), "PNG")]
    if mode in (None, "L", "LA", "RGB", "RGBA"):
        images.append(deep_png(0, 0x8001))
    schema = {"k": tfr.ImageFeature(mode, (2, 2), dtype=dtype)}
    batch = {"k": column(schema["k"], *images)}
    assert plain(load(by_batch(batch, schema), schema)) == plain(batch)


def test_a_broken_or_huge_image_names_its_record(monkeypatch):
    intact, large = (encoded(Image.new("L", (size, size)), "PNG") for size in (2, 4))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for data, reason in [(intact[:43], "broken"), (b"text", "not a JPEG"), (large, "limit")]:
        with pytest.raises(tfr.CorruptRecordError, match=reason) as caught:
            column(tfr.ImageFeature(), intact, data)
        assert (caught.value.record, caught.value.key) == (1, "k")


def wav_file(sample_bytes):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, sample_bytes, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(200))
    return file.getvalue()


@pytest.mark.parametrize(
    ("sample_bytes", "feature"),
    [
        (2, tfr.RawFeature([-1], "int16")),
        (2, tfr.RawFeature([100], "int16")),
        (2, tfr.RawFeature([-1, 1], "float32", sequence=True)),
        (1, tfr.RawFeature([-1], "uint8")),
    ],
)
def test_the_header_of_a_wav_file_is_not_taken_for_samples(sample_bytes, feature):
    with pytest.raises(tfr.SchemaError, match=r"'x' holds a whole WAV file.*transform"):
        tfr.parse_example([tfr.encode_example({"x": wav_file(sample_bytes)})], {"x": feature})


def test_a_whole_file_can_be_read_as_its_bytes_and_as_nothing_wider():
    np.save(file := io.BytesIO(), np.ones(4))
    records = [tfr.encode_example({"x": file.getvalue()})]
    found = tfr.parse_example(records, {"x": tfr.RawFeature([-1], "uint8")})["x"]
    assert found[0].tobytes() == file.getvalue()
    with pytest.raises(tfr.SchemaError, match="whole NPY file"):
        tfr.parse_example(records, {"x": tfr.RawFeature([-1], "float64")})


@pytest.mark.parametrize("shape", [(3,), (2, 3), (300, 2)])
def test_the_header_of_a_tensor_is_not_taken_for_values(shape):
    with pytest.raises(tfr.SchemaError, match="Use a TensorFeature"):
        column(tfr.RawFeature([-1], "int16"), tfr.serialize_tensor(np.ones(shape, np.int16)))
