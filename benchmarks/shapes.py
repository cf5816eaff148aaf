"""Workloads of other shapes than the six, so that tuning serves kinds of data and not six files."""

import io
from dataclasses import replace
from functools import partial

import numpy as np
from workloads import FLOAT, INT, WORKLOADS, Row, Workload

BYTES = ("fixed", "bytes", ())
CORNERS = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
WIDE_KEYS = [f"feature_{number}" for number in range(500)]


def words(rng: np.random.Generator, count: int) -> list[bytes]:
    letters = rng.integers(97, 123, 12 * count, np.uint8).tobytes()
    return [letters[12 * i : 12 * i + n] for i, n in enumerate(rng.integers(1, 13, count))]


def detection(rng: np.random.Generator, i: int) -> Row:
    boxes = int(rng.integers(20))
    return {
        "image/encoded": [rng.bytes(int(rng.integers(20_000, 120_000)))],
        "image/filename": [b"photo-%d.jpg" % i],
        "image/height": [int(rng.integers(300, 900))],
        "image/object/class/text": words(rng, boxes),
        "image/object/class/label": rng.integers(90, size=boxes),
        **{corner: rng.random(boxes, np.float32) for corner in CORNERS},
    }


def text(rng: np.random.Generator, i: int) -> Row:
    return {"words": words(rng, int(rng.integers(5, 120))), "label": [int(rng.integers(2))]}


def token_lists(rng: np.random.Generator, i: int) -> Row:
    lengths = rng.integers(8, 400, 2)
    inputs, targets = (np.exp(rng.uniform(0, np.log(32_000), n)).astype(np.int64) for n in lengths)
    return {"inputs": inputs, "targets": targets}


def negatives(rng: np.random.Generator, i: int) -> Row:
    return {"deltas": rng.integers(-1000, 1000, 128), "hash": [int(rng.integers(-(2**63), 2**63))]}


def wide(rng: np.random.Generator, i: int) -> Row:
    numbers = rng.integers(1000, size=len(WIDE_KEYS)).tolist()
    return {
        key: [n / 7 if k % 2 else n]
        for k, (key, n) in enumerate(zip(WIDE_KEYS, numbers, strict=True))
    }


def bytes_steps(rng: np.random.Generator, i: int) -> Row:
    steps = int(rng.integers(10, 100))
    return {
        "label": [int(rng.integers(5))],
        "frames": [[rng.bytes(128)] for _ in range(steps)],
        "words": [[word] for word in words(rng, steps)],
    }


def large_vocabulary(rng: np.random.Generator, i: int) -> Row:
    return {"tokens": np.exp(rng.uniform(np.log(100), np.log(250_000), 1024)).astype(np.int64)}


def ids_and_words(rng: np.random.Generator, i: int) -> Row:
    return {
        "user": [int(rng.integers(2**63))],
        "history": rng.integers(-(2**63), 2**63, rng.integers(10, 100)),
        "query": words(rng, int(rng.integers(1, 8))),
        "title": words(rng, int(rng.integers(3, 15))),
    }


def token_pairs(rng: np.random.Generator, i: int) -> Row:
    lengths = rng.integers(5, 50, 2)
    inputs, targets = (np.exp(rng.uniform(0, np.log(32_000), n)).astype(np.int64) for n in lengths)
    return {"inputs": inputs, "targets": targets}


def audio(rng: np.random.Generator, i: int) -> Row:
    return {
        "samples": rng.random(rng.integers(10_000, 20_000), np.float32),
        "transcript": rng.integers(5000, size=rng.integers(5, 30)),
        "tags": words(rng, int(rng.integers(1, 5))),
        "speaker": [int(rng.integers(2500))],
    }


def short_steps(rng: np.random.Generator, i: int) -> Row:
    steps = int(rng.integers(2, 9))
    return {
        "user": [int(rng.integers(10**7))],
        "items": rng.integers(10**6, size=(steps, 1)),
        "scores": rng.random((steps, 3), np.float32),
        "actions": [[word] for word in words(rng, steps)],
    }


def blobs(rng: np.random.Generator, i: int) -> Row:
    return {"blob": [rng.bytes(int(rng.integers(80_000, 120_000)))], "label": [i % 1000]}


def jpegs(rng: np.random.Generator, i: int, width: int, height: int) -> Row:
    from PIL import Image

    shape = (height * 2 // 25, width * 2 // 25, 3)
    blotches = Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8))
    blotches.resize((width, height), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG")
    return {"image": [jpeg.getvalue()], "label": [int(rng.integers(1000))]}


INTS, FLOATS, WORDS = (("ragged", dtype, ()) for dtype in ("int64", "float32", "bytes"))
# Modern tokenizers, recommenders, translation, speech and sessions.
FIVE_SHAPES = {
    "vocabulary": Workload(20_000, 256, {"tokens": ("fixed", "int64", (1024,))}, large_vocabulary),
    "ids": Workload(
        50_000, 512, {"user": INT, "history": INTS, "query": WORDS, "title": WORDS}, ids_and_words
    ),
    "token_pairs": Workload(100_000, 512, {"inputs": INTS, "targets": INTS}, token_pairs),
    "audio": Workload(
        3_000, 32, {"samples": FLOATS, "transcript": INTS, "tags": WORDS, "speaker": INT}, audio
    ),
    "short_steps": Workload(
        50_000,
        512,
        {
            "user": INT,
            "items": ("steps", "int64", ()),
            "scores": ("steps", "float32", (3,)),
            "actions": ("steps", "bytes", ()),
        },
        short_steps,
    ),
}
SHAPES = {
    "detection": Workload(
        3_000,
        32,
        {
            "image/encoded": BYTES,
            "image/filename": BYTES,
            "image/height": INT,
            "image/object/class/text": WORDS,
            "image/object/class/label": INTS,
            **dict.fromkeys(CORNERS, FLOATS),
        },
        detection,
    ),
    "text": Workload(40_000, 256, {"words": WORDS, "label": INT}, text),
    "token_lists": Workload(40_000, 256, dict.fromkeys(["inputs", "targets"], INTS), token_lists),
    "negatives": Workload(
        40_000, 256, {"deltas": ("fixed", "int64", (128,)), "hash": INT}, negatives
    ),
    "wide": Workload(
        8_000, 256, {key: FLOAT if k % 2 else INT for k, key in enumerate(WIDE_KEYS)}, wide
    ),
    "bytes_steps": Workload(
        10_000,
        64,
        {
            "label": INT,
            "frames": ("steps", "bytes", ()),
            "words": ("steps", "bytes", ()),
        },
        bytes_steps,
    ),
    "small_files": replace(WORKLOADS["digits"], records=50_000),
}
# The workloads that are written as a folder of so many files.
SHARDS = {"small_files": 1000, "blobs": 8}
BLOBS = Workload(4_000, 32, {"blob": BYTES, "label": INT}, blobs)
JPEGS = {
    name: Workload(
        records, 32, {"image": BYTES, "label": INT}, partial(jpegs, width=width, height=height)
    )
    for name, records, width, height in [("jpegs", 512, 500, 375), ("large_jpegs", 128, 1280, 960)]
}
EVERY_WORKLOAD = {**WORKLOADS, **FIVE_SHAPES, **SHAPES, "blobs": BLOBS, **JPEGS}


def as_read(name: str) -> Workload:
    """The workload with only the keys that readers ask for."""
    workload = EVERY_WORKLOAD[name]
    if name == "wide":
        return replace(workload, spec={key: workload.spec[key] for key in WIDE_KEYS[7::111]})
    return workload
