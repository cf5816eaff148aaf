"""How much is read before the first record is given."""

import gzip
import io
import os
import sys

import pytest
from support.wire import numbered

import tfrecord_lite as tfr


class Repeated(io.RawIOBase):
    """A seekable file of many copies of some bytes, which counts what is read from it."""

    def __init__(self, data, copies):
        self.data, self.size, self.position, self.bytes_read = data, len(data) * copies, 0, 0

    def seekable(self):
        return True

    def seek(self, position, whence=os.SEEK_SET):
        self.position = position + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, target):
        start = self.position % len(self.data)
        count = min(len(target), len(self.data) - start, self.size - self.position)
        target[:count] = memoryview(self.data)[start : start + count]
        self.position += count
        self.bytes_read += count
        return count


def large_records(count):
    file = io.BytesIO()
    with tfr.Writer(file) as writer:
        writer.write({"id": 1, "video": bytes(8 << 20)})
    return Repeated(file.getvalue(), count)


@pytest.mark.parametrize(
    "call", [tfr.infer_schema, lambda file: next(tfr.read_batches(file, ["id"], batch_size=1))]
)
def test_a_large_sample_warns_once_with_the_remedy(call):
    with pytest.warns(UserWarning, match="pass a schema or a smaller sample=") as caught:
        assert "id" in call(large_records(36))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_warning_comes_before_the_sample_is_read():
    file = large_records(1000)
    with pytest.raises(UserWarning):  # The tests turn warnings into errors.
        tfr.Dataset(file)
    assert file.bytes_read < 300 << 20


@pytest.mark.parametrize("sample", [4, None])
def test_a_small_sample_or_one_of_everything_does_not_warn(sample):
    assert "id" in tfr.infer_schema(large_records(36), sample=sample)


def test_checking_names_reads_only_a_few_large_records():
    file = large_records(1000)
    assert next(tfr.read(file, ["id"]))["id"] == 1
    assert file.bytes_read < 64 << 20


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_endless_reader_reads_in_proportion_to_what_it_gives(shuffle):
    once, endless = Repeated(numbered(4), 1), Repeated(numbered(4), 1)
    list(tfr.read(once, shuffle=shuffle))
    records = tfr.read(endless, shuffle=shuffle, epochs=None)
    next(records)
    assert endless.bytes_read <= once.bytes_read
    assert sorted(next(records)["id"][0] for _ in range(4 * 20 - 1)).count(3) in (19, 20)
    assert endless.bytes_read <= 2 * 20 * once.bytes_read


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_paused_reader_of_a_small_file_does_not_hold_it_open(tmp_path, compress, shuffle):
    (path := tmp_path / "small").write_bytes(compress(numbered(4)))
    records = tfr.read(path, shuffle=shuffle, epochs=None)
    for _ in range(40):
        next(records)
        targets = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
        assert str(path.resolve()) not in targets
