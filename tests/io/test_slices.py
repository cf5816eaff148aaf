"""Split slices, such as `[:90%]`, in every call that takes a source. TFDS checks the rounding."""

import pytest
from support.record_files import SCHEMA, flat, ids, write_numbered

import tfrecord_lite as tfr

COUNTS = [7, 0, 20, 1, 12]
ALL = list(range(40))
SLICES = {
    "[:90%]": ALL[:36],
    "[90%:]": ALL[36:],
    "[0:80%]": ALL[:32],
    "[10:50%]": ALL[4:20],
    "[5:30]": ALL[5:30],
    "[7:27]": ALL[7:27],
    "[-3:]": ALL[-3:],
    "[:-50%]": ALL[:20],
    "[:3]+[38:]": [0, 1, 2, 38, 39],
    "[8:10]+[9:11]": [8, 9, 9, 10],
    "[2shard]": ALL[7:27],
}


@pytest.fixture(params=["plain", "gzip", "url"])
def files(request, tmp_path):
    paths = write_numbered(tmp_path, COUNTS, "gzip" if request.param == "gzip" else "plain")
    if request.param != "url":
        yield paths
        return
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(paths, f"/{tmp_path.name}/")
    yield f"memory://{tmp_path.name}"
    memory.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize(("split", "expected"), SLICES.items())
def test_every_reader_gives_the_slice(files, split, expected, tmp_path):
    assert ids(tfr.read(files, SCHEMA, split=split)) == expected
    assert ids(tfr.Dataset(files, SCHEMA, split=split)) == expected
    assert (
        tfr.count_records(files, split=split)
        == tfr.verify(files, split=split).records
        == len(expected)
    )
    tfr.repair(files, tmp_path / "copy", split=split)
    assert ids(tfr.read(tmp_path / "copy", SCHEMA)) == expected


def test_a_slice_is_taken_before_the_shuffle(files):
    batches = tfr.read_batches(files, SCHEMA, batch_size=9, split="[5:30]", shuffle=True, epochs=2)
    given = flat(batch["id"].tolist() for batch in batches)
    assert sorted(given[:25]) == sorted(given[25:]) == ALL[5:30]
    assert given[:25] != given[25:]


@pytest.mark.parametrize("packing", ["plain", "gzip"])
def test_damage_keeps_its_place_and_counts_only_inside_the_slice(tmp_path, packing):
    files = write_numbered(tmp_path, COUNTS, packing, {2: "payload", 15: "payload"})
    errors = []
    records = tfr.read(files, SCHEMA, split="[10:20]", on_error=errors.append)
    assert ids(records) == [10, 11, 12, 13, 14, 16, 17, 18, 19]
    assert [(error.path, error.record) for error in errors] == [(files[2], 8)]
    report = tfr.verify(files, split="[10:20]")
    assert (report.records, [error.record for error in report.damage]) == (9, [8])


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("[:41]", "only 40 records"),
        ("[10:10]", "selects no record"),
        ("[:101%]", "at most 100"),
        ("[1shard:50%]", "one unit"),
        ("[1:2:3]", "cannot read the split"),
        ("[3]", "cannot read the split"),
    ],
)
def test_bad_slices_are_refused(tmp_path, split, message):
    with pytest.raises(tfr.TFRecordError, match=message):
        tfr.load(write_numbered(tmp_path, COUNTS), split=split)
