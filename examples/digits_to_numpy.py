"""Handwritten characters to two arrays: black-and-white pixels and one-hot labels."""

import numpy as np

import tfrecord_lite as tfr

CLASSES = 68
SCHEMA = {
    "image_raw": tfr.RawFeature([28, 28], "uint8"),
    "label": tfr.FixedLenFeature([], "int64"),
}


def make_input(path, count):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(count, 28, 28), dtype=np.uint8)
    with tfr.Writer(path, SCHEMA) as writer:
        writer.write_batch({"image_raw": pixels, "label": rng.integers(CLASSES, size=count)})


def load_digits(path):
    data = tfr.load(path, SCHEMA)
    images = (data["image_raw"] > 127).astype(np.uint8)
    return images, np.eye(CLASSES, dtype=np.float32)[data["label"]]


if __name__ == "__main__":
    make_input("digits.tfrecord", 500)
    images, labels = load_digits("digits.tfrecord")
    np.savez("digits.npz", images=images, labels=labels)
    print(f"digits.npz: images {images.shape}, labels {labels.shape}")
