"""What is compared with what, and the ratio that we aim for."""

from dataclasses import dataclass, field

from shapes import FIVE_SHAPES, JPEGS, SHAPES
from worker import Place
from workloads import WORKLOADS

SIX, ELEVEN = tuple(WORKLOADS), (*WORKLOADS, *FIVE_SHAPES)
# Without a collate_fn, `tfrecord` cannot batch absent keys, ragged lists or steps.
BATCHABLE = ("tokens", "digits", "photos")


@dataclass(frozen=True)
class Job:
    """With `seconds`, it is stopped after that long, and judged by the records that it read."""

    function: str
    place: Place = Place("lite")  # noqa: RUF009
    options: dict = field(default_factory=dict)
    seconds: float = 0


@dataclass(frozen=True)
class Suite:
    """A ratio is their time over ours, so above 1 we are ahead."""

    title: str
    ours: Job
    theirs: Job
    aim: str
    workloads: tuple[str, ...] = SIX
    suffix: str = ""
    compares_values: bool = False


LITE, TF = Job("lite"), Job("tensorflow", Place("tensorflow"))
TWO = Place("lite", 2)
TFRECORD, TF_WRITE = Job("tfrecord", seconds=0.4), Job("tensorflow_write", TF.place)
TFX = Job("tfx_bsl", Place("tfx"), seconds=1)
UNPARSED = Job("tensorflow_unparsed", TF.place)


def loader(workers: int, **options) -> Job:
    return Job("lite_loader", TWO, {"workers": workers, **options})


SUITES = {
    "read": Suite(
        "read_batches against tf.data, one core",
        LITE,
        TF,
        "1.4 each, 2.5 mean",
        compares_values=True,
    ),
    "five_shapes": Suite(
        "five common shapes against tf.data, one core",
        LITE,
        TF,
        "1.4 each, 2.3 mean",
        tuple(FIVE_SHAPES),
        compares_values=True,
    ),
    "int32": Suite(
        "tokens read as int32 against our own int64",
        Job("lite", options={"token_dtype": "int32"}),
        LITE,
        "1",
        ("tokens", "vocabulary", "token_lists"),
        compares_values=True,
    ),
    "shapes": Suite(
        "other shapes against tf.data, one core",
        LITE,
        TF,
        "1 each",
        tuple(SHAPES),
        compares_values=True,
    ),
    "tfx": Suite(
        "read_batches against tfx-bsl",
        LITE,
        TFX,
        "1 each",
        compares_values=True,
    ),
    "tfrecord": Suite(
        "read_batches against tfrecord", LITE, TFRECORD, "1 each", compares_values=True
    ),
    "threads": Suite(
        "threads=2 against parallel tf.data, two cores",
        Job("lite", TWO),
        Job("tensorflow", Place("tensorflow", 2)),
        "1.15 each, 2.2 mean",
        compares_values=True,
    ),
    "cold": Suite(
        "shuffled 100 KB records against parallel tf.data, page cache emptied, two cores",
        Job("lite_cold", TWO),
        Job("tensorflow_cold", Place("tensorflow", 2)),
        "1",
        ("blobs",),
    ),
    "isal": Suite(
        "gzip with isal against tf.data", LITE, TF, "1.3 each", suffix=".gz", compares_values=True
    ),
    "zlib": Suite(
        "gzip with zlib against tf.data",
        Job("lite", Place("lite", 1, "isal")),
        TF,
        "1 mean",
        suffix=".gz",
        compares_values=True,
    ),
    "records": Suite(
        "read with no schema against tfrecord",
        Job("lite_records", seconds=0.4),
        TFRECORD,
        "1 each, 2 mean",
        compares_values=True,
    ),
    "small": Suite(
        "batch_size=8 against our large batches",
        Job("lite", options={"batch_size": 8}),
        LITE,
        "0.5 each, or 3 us more",
    ),
    "single": Suite(
        "parse_single_example against tfrecord",
        Job("lite_parse_single", seconds=0.4),
        TFRECORD,
        "0.9 each, 1.5 mean",
        ELEVEN,
        compares_values=True,
    ),
    "getitem": Suite(
        "dataset[i] against tfrecord, which reads in order",
        Job("lite_getitem", seconds=0.4),
        TFRECORD,
        "0.85 each, 1.1 mean",
        ELEVEN,
        compares_values=True,
    ),
    "arrow": Suite(
        "read_arrow against read_batches", Job("lite_arrow"), LITE, "0.8 each", compares_values=True
    ),
    "arrow_tfx": Suite(
        "read_arrow against tfx-bsl", Job("lite_arrow"), TFX, "1 each", compares_values=True
    ),
    "count": Suite("count_records against unparsed tf.data", Job("lite_count"), UNPARSED, "2 each"),
    "verify": Suite("verify against unparsed tf.data", Job("lite_verify"), UNPARSED, "2 each"),
    "jpeg": Suite(
        "JPEG to 224 x 224 against a Pillow loop, two cores",
        Job("lite_jpegs", TWO),
        Job("pillow_jpegs", TWO),
        "1.5",
        ("jpegs",),
    ),
    **{
        f"jpeg_{name}": Suite(
            f"JPEG to 224 x 224 with {title} against tf.data, one core",
            Job("lite_jpegs", options=options),
            Job("tensorflow_jpegs", TF.place),
            aim,
            tuple(JPEGS),
        )
        for name, title, options, aim in [
            ("pillow", "Pillow", {}, "none"),
            ("draft", "Pillow and draft=True", {"draft": True}, "1.1 on large_jpegs"),
            ("opencv", "OpenCV", {"backend": "opencv"}, "1.1 on jpegs"),
        ]
    },
    "jpeg_antialiased": Suite(
        "JPEG to 224 x 224 with Pillow against tf.data with antialias=True, one core",
        Job("lite_jpegs"),
        Job("tensorflow_jpegs", TF.place, {"antialias": True}),
        "1 each",
        tuple(JPEGS),
    ),
    "augment": Suite(
        "a random crop and flip against tf.data's decode_and_crop_jpeg, one core",
        Job("lite_augmented"),
        Job("tensorflow_jpegs", TF.place, {"augment": True}),
        "1 on jpegs",
        tuple(JPEGS),
    ),
    "write_batch": Suite(
        "write_batch against TensorFlow's writer",
        Job("lite_write_batch"),
        TF_WRITE,
        "4 each, photos 1",
    ),
    "write": Suite("write against TensorFlow's writer", Job("lite_write"), TF_WRITE, "1 each"),
    **{
        f"{name}{workers}": Suite(
            f"{title} against tfrecord's shuffled loader, {workers} workers",
            Job(function, TWO, {"workers": workers}),
            Job("tfrecord_loader", TWO, {"workers": workers}, seconds=2.5),
            aim,
            BATCHABLE,
        )
        for name, title, function, aim in [
            ("loader", "our shuffled loader", "lite_loader", "6.7 mean"),
            ("stock", "a shuffled DataLoader of a Dataset", "lite_stock_loader", "1 each, 2 mean"),
        ]
        for workers in (0, 2)
    },
    "shuffle": Suite(
        "shuffled loader against ours in order", loader(0), loader(0, shuffle=False), "0.5 mean"
    ),
}
