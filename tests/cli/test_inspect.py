import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from support.wire import (
    example,
    field,
    floats,
    framed,
    ints,
    numbered,
    steps,
    strings,
)

import tfrecord_lite as tfr
from tfrecord_lite.cli import inspect


def test_inspect_describes_each_key(run, data):
    found = json.loads(run("inspect", data, "--json"))
    assert (found["records"], found["sampled"], found["payload"]) == (4, False, "SequenceExample")
    contents = {
        key: about["looks_like"] for key, about in found["features"].items() if about["looks_like"]
    }
    assert contents == {
        "image": "JPEG 64 x 48",
        "text": "text",
        "tensor": "tensor float32 [2, 3]",
        "raw": "raw",
    }
    score = found["features"]["score"]
    assert (score["type"], score["length"], score["absent"], score["nan"]) == (
        "float32",
        [2, 4],
        1,
        3,
    )
    assert (found["features"]["label"]["range"], found["features"]["null"]["null"]) == ([-1, 2], 4)
    assert (found["sequences"]["s"]["steps"], found["sequences"]["s"]["length"]) == ([0, 3], [2, 2])


def test_inspect_ends_with_a_schema_that_reads_the_data(run, data):
    text, pasted = run("inspect", data), {}
    assert "JPEG 64 x 48" in text
    exec(text[text.index("from tfrecord_lite") :], pasted)
    assert tfr.load(data, pasted["schema"])["label"].tolist() == [-1, 0, 1, 2]
    Path("schema.json").write_text(run("inspect", data, "--json"))
    assert (
        run("convert", data, "--schema", "schema.json", "out.npz") == "wrote 4 records to out.npz\n"
    )


def test_public_files_are_inspected_and_shown(run, corpus_entry):
    found = json.loads(run("inspect", corpus_entry["path"], "--json"))
    assert (found["records"], found["compression"]) == (
        corpus_entry["records"],
        corpus_entry["compression"],
    )
    payloads = {"example": "Example", "sequence_example": "SequenceExample", "other": "other"}
    assert found["payload"] == (payloads[corpus_entry["payload"]] if found["records"] else None)
    assert f"records      {found['records']:,}\n" in run("inspect", corpus_entry["path"])
    assert len(run("head", corpus_entry["path"], "--json").splitlines()) == min(5, found["records"])
    assert ("record 0" in run("head", corpus_entry["path"])) == bool(found["records"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_dataset_is_sampled_and_says_so(run, monkeypatch, pack):
    monkeypatch.setattr(inspect, "_SMALL_BYTES", 100)
    for shard in range(20):
        Path(f"part-{shard:02}").write_bytes(pack(numbered(2000, start=1000)))
    Path("part-19").write_bytes(
        b"\xff" * Path("part-19").stat().st_size
    )  # A sample never gets here.
    assert "1,000 records of 7 files; --all looks at every one" in run("inspect", "part-*")
    found = json.loads(run("inspect", "part-*", "--json"))
    assert (found["records"], found["records_exact"]) == (pytest.approx(40_000, rel=0.02), False)
    assert "part-19" in run("inspect", "part-*", "--all", status=1)


def test_inspect_counts_one_of_a_thing_in_the_singular(run):
    Path("f").write_bytes(framed(example({"b": strings(b"x")}, {"s": steps(ints(1, 2))})))
    text = run("inspect", "f")
    assert "text, 1 byte\n" in text and "[1 step, 2]" in text


def test_inspect_gives_means_deviations_and_counts(run):
    with tfr.Writer("f") as writer:
        for number in range(200):
            kind = "rare\x1b[2J" if number == 0 else "common"
            ratio = [0.1, np.nan, np.inf, 0.3][number % 4]
            writer.write(
                {"id": number, "kind": kind, "ratio": ratio, "xy": [number, 5], "by30": number % 30}
            )
    found = json.loads(run("inspect", "f", "--json"), parse_constant=pytest.fail)["features"]
    assert (found["id"]["mean"], found["id"]["counts"]) == (99.5, None)
    assert found["id"]["std"] == pytest.approx(np.arange(200).std())
    assert found["xy"]["mean_by_position"] == [99.5, 5] and found["xy"]["mean"] == 52.25
    assert found["kind"]["counts"] == {"common": 199, "rare\x1b[2J": 1}
    assert found["ratio"]["counts"] == {"0.1": 50, "0.3": 50, "inf": 50}
    text = run("inspect", "f")
    assert "0.1 to inf, mean 0.2, std 0.1, 50 NaN, 50 infinite\n" in text
    assert "'common': 199 (>99%), 'rare\\x1b[2J': 1 (<1%)\n" in text
    assert "30 distinct values, 6 to 7 times each" in text and "sample" not in text
    sampled = run("inspect", "f", "--sample", 10)
    assert "values in the sample" in sampled and "counts in the sample" in sampled


def test_inspect_has_no_mean_of_nothing_and_no_counts_of_binary_values(run, data):
    Path("f").write_bytes(framed(example({"x": floats(np.nan, np.inf), "raw": strings(b"\xff")})))
    found = json.loads(run("inspect", "f", "--json"), parse_constant=pytest.fail)["features"]
    assert (found["x"]["mean"], found["x"]["std_by_position"]) == (None, [None, None])
    assert found["raw"]["counts"] is None
    assert "mean" not in run("inspect", "f")


def test_inspect_names_ranking_lists_and_event_files(run):
    documents = [field(1, example({"relevance": ints(number)})) for number in (1, 0)]
    Path("lists").write_bytes(framed(b"".join(documents) + field(2, example({"q": ints(1)}))))
    Path("events").write_bytes(framed(b"\x09" + bytes(8) + field(3, b"brain.Event:2")))
    Path("unknown").write_bytes(framed(field(1, b"name") + field(2, b"")))
    assert "ranking lists (ExampleListWithContext)" in run("inspect", "lists")
    assert "TensorBoard events (Event)" in run("inspect", "events")
    found = json.loads(run("inspect", "unknown", "--json"))
    assert (found["payload"], found["message"]) == ("other", None)
