"""The loader with a protobuf message class in place of a schema."""

import pickle

import pytest
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordLoader, torch
from support import wire
from support.record_files import flat, write_parts

import tfrecord_lite as tfr

pytestmark = ABOUT_THE_MACHINE
MESSAGES = [Duration(seconds=number) for number in range(10)]


def write(folder, packing="plain"):
    frames = [wire.framed(message.SerializeToString()) for message in MESSAGES]
    return write_parts(folder, [b"".join(frames[:4]), b"".join(frames[4:])], packing)


def to_row(message):
    return {"seconds": message.seconds}


@pytest.mark.parametrize(
    ("packing", "workers"),
    [
        ("plain", {}),
        ("plain", {"num_workers": 2}),
        ("gzip", {"num_workers": 2}),
        ("plain", {"num_workers": 1, "multiprocessing_context": "spawn"}),
    ],
    ids=str,
)
def test_a_batch_is_a_list_of_messages(tmp_path, packing, workers):
    batches = list(TFRecordLoader(write(tmp_path, packing), Duration, batch_size=2, **workers))
    assert [(type(batch), len(batch)) for batch in batches] == [(list, 2)] * 5
    assert sorted(flat(batches), key=Duration.ToSeconds) == MESSAGES


def test_a_transform_makes_tensors(tmp_path):
    dataset = tfr.Dataset(write(tmp_path), Duration, transform=to_row).select([7, 2])
    (batch,) = TFRecordLoader(dataset, batch_size=2, num_workers=1)
    assert batch["seconds"].equal(torch.tensor([7, 2]))


def test_each_source_of_a_mixture_keeps_its_class(tmp_path):
    sources = [tfr.Dataset(write(tmp_path), cls) for cls in (Duration, Timestamp)]
    options = {"weights": [1, 1], "batch_size": 20}
    (batch,) = TFRecordLoader(sources, transform=lambda each: type(each).__name__, **options)
    assert set(batch) == {"Duration", "Timestamp"}


def test_a_class_that_does_not_pickle_is_an_error_and_not_a_hang(tmp_path):
    file = descriptor_pb2.FileDescriptorProto(name="made.proto", message_type=[{"name": "Made"}])
    made = message_factory.GetMessages([file])["Made"]
    paths = write_parts(tmp_path, [wire.framed(b"", b"")])
    with pytest.raises(pickle.PicklingError, match="Made"):
        list(TFRecordLoader(paths, made, batch_size=2, num_workers=1))
