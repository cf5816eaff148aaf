"""Each reader and writer doing each job, the fastest way that its documentation describes.

A job takes the files and the workload, does its set-up, and returns an iterator. Iterating is what
is timed, and each item stands for one batch. Every peer is imported inside its jobs, because each
runs in an environment of its own.
"""

import io
import math
import os
import random
import tempfile
from collections.abc import Iterator
from itertools import islice

import numpy as np
from workloads import Workload, to_message

RAM_DISK = "/dev/shm" if os.path.isdir("/dev/shm") else None


def cores() -> int:
    return len(os.sched_getaffinity(0))


def has_steps(workload: Workload) -> bool:
    return any(kind == "steps" for kind, _, _ in workload.spec.values())


def default_of(key: str) -> float | None:
    return 0.0 if key.startswith("dense_") else None


def in_groups(items: Iterator, size: int) -> Iterator[list]:
    while group := list(islice(items, size)):
        yield group


def lite_schema(workload: Workload, token_dtype: str = "int64"):
    import tfrecord_lite as tfr

    features, steps = {}, {}
    for key, (kind, dtype, shape) in workload.spec.items():
        if dtype == "int64" and (shape or kind == "ragged"):
            dtype = token_dtype
        if kind == "steps":
            steps[key] = tfr.FixedLenSequenceFeature(shape, dtype)
        elif kind == "ragged":
            features[key] = tfr.RaggedFeature(dtype)
        elif kind == "raw":
            features[key] = tfr.RawFeature(shape, dtype)
        else:
            features[key] = tfr.FixedLenFeature(shape, dtype, default_of(key))
    return tfr.Schema(features, steps)


def lite(files, workload, batch_size=None, token_dtype="int64"):
    import tfrecord_lite as tfr

    schema, size = lite_schema(workload, token_dtype), batch_size or workload.batch_size
    batches = tfr.read_batches(files, schema, batch_size=size, threads=cores())
    return batches if batch_size is None else islice(batches, 0, None, workload.batch_size // size)


def lite_arrow(files, workload):
    import tfrecord_lite as tfr

    size = workload.batch_size
    return tfr.read_arrow(files, lite_schema(workload), batch_size=size, threads=cores())


def tensorflow(files, workload, records=None):
    """Batch first and parse whole batches, with parallel map and prefetch if there are cores."""
    import tensorflow as tf

    context, steps = {}, {}
    for key, (kind, dtype, shape) in workload.spec.items():
        stored = tf.string if dtype == "bytes" or kind == "raw" else tf.as_dtype(dtype)
        if kind == "steps":
            steps[key] = tf.io.FixedLenSequenceFeature(shape, stored)
        elif kind == "ragged":
            context[key] = tf.io.RaggedFeature(stored)
        else:
            context[key] = tf.io.FixedLenFeature(
                () if kind == "raw" else shape, stored, default_of(key)
            )

    def parse(records):
        if steps:
            batch, padded, lengths = tf.io.parse_sequence_example(records, context, steps)
            return batch | padded | {f"{key}:length": value for key, value in lengths.items()}
        batch = tf.io.parse_example(records, context)
        for key, (kind, dtype, shape) in workload.spec.items():
            if kind == "raw":
                batch[key] = tf.reshape(tf.io.decode_raw(batch[key], dtype), (-1, *shape))
            elif kind == "ragged":
                batch[key] = batch[key].values, batch[key].row_splits
        return batch

    batches = (_tf_records(files) if records is None else records).batch(workload.batch_size)
    if cores() == 1:
        return batches.map(parse).as_numpy_iterator()
    auto = tf.data.AUTOTUNE
    return batches.map(parse, num_parallel_calls=auto).prefetch(auto).as_numpy_iterator()


def _tf_records(files):
    import tensorflow as tf

    # A large buffer helps large files, and is only a cost for small ones.
    buffer_size = 1 << 20 if len(files) == 1 else 1 << 16
    return tf.data.TFRecordDataset(files, "GZIP" * files[0].endswith(".gz"), buffer_size)


def empty_page_cache(files):
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # Pages that are not on the disk yet would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def lite_cold(files, workload):
    """Shuffles all records, and first has to find them, since there is no index."""
    import tfrecord_lite as tfr

    empty_page_cache(files)
    schema, size = lite_schema(workload), workload.batch_size
    return tfr.read_batches(files, schema, batch_size=size, shuffle=True, threads=cores())


def tensorflow_cold(files, workload):
    """Reads all files in parallel, each from start to end, and shuffles within 1,024 records."""
    import tensorflow as tf

    empty_page_cache(files)
    records = tf.data.TFRecordDataset(files, buffer_size=1 << 20, num_parallel_reads=len(files))

    def batches():  # Making the iterator already starts its threads.
        yield from tensorflow(files, workload, records.shuffle(1024))

    return batches()


def tfrecord(files, workload):
    """It checks no checksum, and its records are left unstacked."""
    from tfrecord.reader import example_loader, sequence_loader

    records = (sequence_loader if has_steps(workload) else example_loader)(files[0], None)
    return in_groups(records, workload.batch_size)


def tfx_bsl(files, workload):
    """TFX's C++ decoder to Arrow, fed by a plain loop that checks no checksum."""
    from tfx_bsl.coders import example_coder, sequence_example_coder

    decoder = example_coder.ExamplesToRecordBatchDecoder()
    if has_steps(workload):
        decoder = sequence_example_coder.SequenceExamplesToRecordBatchDecoder("steps")
    return map(decoder.DecodeBatch, in_groups(_payloads(files[0]), workload.batch_size))


def _payloads(path):
    with open(path, "rb") as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little"))
            file.read(4)


def lite_records(files, workload):
    import tfrecord_lite as tfr

    return in_groups(tfr.read(files), workload.batch_size)


def lite_parse_single(files, workload):
    """What a first port from TensorFlow does. Reading the payloads is timed too."""
    import tfrecord_lite as tfr

    schema = lite_schema(workload)
    records = (tfr.parse_single_example(payload, schema) for payload in tfr.read_records(files))
    return in_groups(records, workload.batch_size)


def lite_getitem(files, workload):
    """Each record by its number, with one read of its own."""
    import tfrecord_lite as tfr

    dataset = tfr.Dataset(files, lite_schema(workload))
    return in_groups(map(dataset.__getitem__, range(len(dataset))), workload.batch_size)


def lite_count(files, workload):
    import tfrecord_lite as tfr

    return map(tfr.count_records, [files])


def lite_verify(files, workload):
    import tfrecord_lite as tfr

    return map(tfr.verify, [files])


def tensorflow_unparsed(files, workload):
    """The records stay inside TensorFlow: only the size of each batch comes out."""
    import tensorflow as tf

    return _tf_records(files).batch(workload.batch_size).map(tf.size).as_numpy_iterator()


def lite_jpegs(files, workload, **options):
    import tfrecord_lite as tfr

    schema = {
        "image": tfr.ImageFeature("RGB", (224, 224), **options),
        "label": tfr.FixedLenFeature([], "int64"),
    }
    return tfr.read_batches(files, schema, batch_size=workload.batch_size, threads=cores())


def lite_augmented(files, workload):
    """The manual's random crop and flip."""
    import cv2

    import tfrecord_lite as tfr

    def augment(record):
        height, width, _ = record["image"].shape
        area = random.uniform(0.08, 1) * height * width
        aspect = (4 / 3) ** random.uniform(-1, 1)
        rows = min(height, math.ceil(math.sqrt(area / aspect)))
        columns = min(width, math.ceil(math.sqrt(area * aspect)))
        top, left = random.randint(0, height - rows), random.randint(0, width - columns)
        image = cv2.resize(record["image"][top : top + rows, left : left + columns], (224, 224))
        return record | {"image": cv2.flip(image, 1) if random.random() < 0.5 else image}

    schema = {
        "image": tfr.ImageFeature("RGB", backend="opencv"),
        "label": tfr.FixedLenFeature([], "int64"),
    }
    size = workload.batch_size
    return tfr.read_batches(files, schema, batch_size=size, transform=augment, threads=cores())


def tensorflow_jpegs(files, workload, augment=False, antialias=False):
    """With `augment`, the usual ImageNet pipeline, which decodes only the part that it keeps."""
    import tensorflow as tf

    features = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def random_part(jpeg):
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(jpeg),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            use_image_if_no_bounding_boxes=True,
        )
        return tf.io.decode_and_crop_jpeg(jpeg, tf.concat([corner[:2], size[:2]], 0), channels=3)

    def parse(payload):
        record = tf.io.parse_single_example(payload, features)
        image = random_part(record["image"]) if augment else tf.io.decode_jpeg(record["image"], 3)
        image = tf.cast(tf.image.resize(image, (224, 224), antialias=antialias), tf.uint8)
        return record | {"image": tf.image.random_flip_left_right(image) if augment else image}

    return _tf_records(files).map(parse).batch(workload.batch_size).as_numpy_iterator()


def pillow_jpegs(files, workload):
    """Handed the encoded images in memory, so it pays for no reading."""
    from PIL import Image

    import tfrecord_lite as tfr

    def pixels(jpeg):
        image = Image.open(io.BytesIO(jpeg))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR))

    jpegs = iter(tfr.load(files)["image"])
    return (
        {"image": np.stack(list(map(pixels, group)))}
        for group in in_groups(jpegs, workload.batch_size)
    )


def lite_loader(files, workload, workers, shuffle=True):
    from tfrecord_lite.torch import TFRecordLoader

    def batches():
        schema, size = lite_schema(workload), workload.batch_size
        yield from TFRecordLoader(
            files, schema, batch_size=size, shuffle=shuffle, num_workers=workers
        )

    return batches()


def lite_stock_loader(files, workload, workers):
    """PyTorch's own loader, sampler and collate function, over a `Dataset`."""
    import torch

    import tfrecord_lite as tfr

    def batches():
        dataset, size = tfr.Dataset(files, lite_schema(workload)), workload.batch_size
        yield from torch.utils.data.DataLoader(dataset, size, shuffle=True, num_workers=workers)

    return batches()


def tfrecord_loader(files, workload, workers):
    """With an index, without which its workers repeat records, and a shuffle queue of 1024."""
    import torch
    from tfrecord.torch.dataset import TFRecordDataset

    import tfrecord_lite as tfr

    folder = tempfile.TemporaryDirectory()
    os.symlink(files[0], link := os.path.join(folder.name, "records"))
    (index,) = tfr.build_index(link)
    raw = {key: spec for key, spec in workload.spec.items() if spec[0] == "raw"}

    def to_arrays(record):
        for key, (_, dtype, shape) in raw.items():
            record[key] = np.frombuffer(record[key], dtype).reshape(shape)
        return record

    def batches():
        with folder:
            dataset = TFRecordDataset(link, index, shuffle_queue_size=1024, transform=to_arrays)
            yield from torch.utils.data.DataLoader(
                dataset, workload.batch_size, num_workers=workers
            )

    return batches()


_last_rows = {}


def _rows_to_write(workload):
    """About a second's work for TensorFlow. Making them takes longer, so they are kept."""
    if workload.row not in _last_rows:
        _last_rows.clear()
        rows = islice(workload.rows(), workload.records // 5)
        _last_rows[workload.row] = list(in_groups(rows, workload.batch_size))
    return _last_rows[workload.row]


def _writing(open_writer, write, batches):
    with (
        tempfile.TemporaryDirectory(dir=RAM_DISK) as folder,
        open_writer(f"{folder}/out") as writer,
    ):
        for batch in batches:
            yield write(writer, batch)


def _split_steps(workload, values):
    steps = {key: values[key] for key, (kind, _, _) in workload.spec.items() if kind == "steps"}
    return {key: value for key, value in values.items() if key not in steps}, steps or None


def tensorflow_write(files, workload):
    import tensorflow as tf

    def write(writer, rows):
        for row in rows:
            writer.write(to_message(workload, row).SerializeToString())

    return _writing(tf.io.TFRecordWriter, write, _rows_to_write(workload))


def lite_write(files, workload):
    import tfrecord_lite as tfr

    def write(writer, rows):
        for row, steps in rows:
            writer.write(row, steps)

    batches = [[_split_steps(workload, row) for row in rows] for rows in _rows_to_write(workload)]
    return _writing(tfr.Writer, write, batches)


def lite_write_batch(files, workload):
    import tfrecord_lite as tfr

    schema, limit = lite_schema(workload), workload.records // 5
    batches = list(tfr.read_batches(files, schema, batch_size=workload.batch_size, limit=limit))
    return _writing(lambda path: tfr.Writer(path, schema), tfr.Writer.write_batch, batches)


WRITERS = (tensorflow_write, lite_write, lite_write_batch)
