"""One subfolder per class to raw 299 x 299 RGB pixels, read in shuffled batches without end."""

from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

import tfrecord_lite as tfr

SIZE = 299
SCHEMA = {
    "image": tfr.RawFeature([SIZE, SIZE, 3], "uint8"),
    "label": tfr.FixedLenFeature([], "int32"),
}


def make_input(folder):
    for colour in ["blue", "green", "red"]:
        (folder / colour).mkdir(parents=True, exist_ok=True)
        for number, (mode, suffix) in enumerate([("RGB", "jpg"), ("RGBA", "png"), ("P", "gif")]):
            image = Image.new(mode, (40 + 20 * number, 60), colour)
            image.save(folder / colour / f"{number}.{suffix}")


def write_records(folder, target):
    """Give the names of the classes, in the order of their labels."""
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    with tfr.Writer(target, SCHEMA) as writer:
        for label, subfolder in enumerate(classes):
            for path in sorted(subfolder.iterdir()):
                with Image.open(path) as image:
                    resized = image.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR)
                writer.write({"image": np.asarray(resized), "label": label})
    return [subfolder.name for subfolder in classes]


def batches(source):
    return tfr.read_batches(source, SCHEMA, batch_size=4, shuffle=True, epochs=None, threads=4)


if __name__ == "__main__":
    make_input(Path("photos"))
    names = write_records(Path("photos"), "photos.tfrecord")
    for batch in islice(batches("photos.tfrecord"), 10):
        print(batch["image"].shape, [names[label] for label in batch["label"]])
