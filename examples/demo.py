"""What `make demo` runs: write a small dataset, read it in batches, look at it and convert it.

python demo.py [SHEET.png]      also keeps a contact sheet of its pictures
"""

import io
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import tfrecord_lite as tfr
from tfrecord_lite.cli import main as command

RECORDS = 100_000


@contextmanager
def timed(what: str, records: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"{what}: {records:,} records in {seconds:.2f} s ({records / seconds:,.0f} a second)")


def picture(rng: np.random.Generator) -> dict[str, object]:
    """A few shapes on a plain ground, with their boxes as object detectors store them."""
    image = Image.new("RGB", (320, 240), tuple(rng.integers(190, 250, 3).tolist()))
    pen, names, boxes = ImageDraw.Draw(image), [], []
    for slot in rng.permutation(3)[: rng.integers(1, 4)]:
        size = int(rng.integers(50, 95))
        left, top = 10 + 102 * int(slot), int(rng.integers(25, 235 - size))
        box, colour = (left, top, left + size, top + size), tuple(rng.integers(30, 160, 3).tolist())
        names.append(str(rng.choice(["disc", "square", "triangle"])))
        if names[-1] == "triangle":
            pen.polygon([(left, box[3]), (left + size // 2, top), box[2:]], colour)
        else:
            (pen.ellipse if names[-1] == "disc" else pen.rectangle)(box, colour)
        boxes.append(np.divide(box, (320, 240, 320, 240)))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    sides = zip(("xmin", "ymin", "xmax", "ymax"), np.transpose(boxes), strict=True)
    return {
        "image/encoded": jpeg.getvalue(),
        "image/object/class/text": names,
        **{f"image/object/bbox/{side}": values for side, values in sides},
        "caption": " and ".join(names),
    }


def main(folder: Path, sheet: str | None) -> None:
    rng, path = np.random.default_rng(0), folder / "demo.tfrecord"
    lengths = rng.integers(1, 40, RECORDS)
    columns = {
        "label": rng.integers(10, size=RECORDS),
        "embedding": rng.random((RECORDS, 64), np.float32),
        "tokens": tfr.Ragged(
            rng.integers(30_000, size=lengths.sum()), np.append(0, lengths.cumsum())
        ),
        "name": [f"item-{number}" for number in range(RECORDS)],
    }
    with timed("wrote demo.tfrecord", RECORDS), tfr.Writer(path) as writer:
        writer.write_batch(columns)
    with timed("read it in batches of 256, checking every checksum", RECORDS):
        labels = np.concatenate(
            [batch["label"] for batch in tfr.read_batches(path, batch_size=256)]
        )
    for name in "demo.npz", "demo.pkl":
        with timed(f"converted it to {name}", RECORDS):
            tfr.convert(path, folder / name)
    with np.load(folder / "demo.npz") as arrays:
        returned = {"label": labels, "embedding": arrays["embedding"]}
    if not all(np.array_equal(array, columns[key]) for key, array in returned.items()):
        sys.exit("what came back differs from what was written")
    print("the labels and embeddings came back as they were written")
    print("\n$ tfrecord-lite inspect demo.tfrecord")
    command(["inspect", str(path)])
    if sheet:
        with tfr.Writer(folder / "shapes.tfrecord") as writer:
            for _ in range(6):
                writer.write(picture(rng))
        command(["preview", *writer.paths, sheet, "--overwrite"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), sys.argv[1] if len(sys.argv) > 1 else None)
