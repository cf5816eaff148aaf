import contextlib
import errno
import gzip
import io
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.wire import (
    example,
    flipped,
    framed,
    numbered,
    strings,
    unframed,
)

import tfrecord_lite as tfr
from tfrecord_lite.cli import main

COMMANDS = ["inspect", "head", "count", "convert", "preview", "index", "verify", "repair"]
PROGRAM = [sys.executable, "-m", "tfrecord_lite"]


def run_any(*arguments):
    """Everything that a command prints, whatever its exit status."""
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        main(list(map(str, arguments)))
    return text.getvalue()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_there_is_a_version(run, command):
    assert f"\n  tfrecord-lite {command} " in run(command, "--help")
    assert run(command, "--version") == run("--version") == f"tfrecord-lite {tfr.__version__}\n"


@pytest.mark.parametrize(
    "arguments",
    [["head"], ["head", "--json"], ["inspect"], ["inspect", "--json"], ["verify"], ["index"]],
)
def test_control_characters_never_reach_the_terminal(run, arguments):
    hostile = "\x1b[2J\x9b\x07\r\u202e"
    name = "file" if os.name == "nt" else f"file{hostile}"
    Path(name).write_bytes(framed(example({hostile: strings(hostile.encode(), b"\x1b[31m red")})))
    texts = [
        run(*arguments, name),
        run("head", name, "--keys", "other", status=1),
        run("count", f"no{hostile}", status=1),
    ]
    assert not set("".join(texts)) & set("\x1b\x9b\x07\r\u202e")


def test_count(run, data):
    assert (run("count", data, data), run("count", data, "--stop-at", 3)) == ("8\n", "3\n")


@pytest.mark.filterwarnings("default")
def test_damage_is_one_message_or_one_warning(run, capsys):
    Path("bad").write_bytes(flipped(numbered(3), 45))
    message = run("count", "bad", status=1)
    assert message.startswith("tfrecord-lite: bad, record 1") and message.count("\n") == 1
    assert main(["count", "bad", "--on-error", "skip"]) == 0
    out, err = capsys.readouterr()
    assert (
        out == "2\n"
        and err.startswith("tfrecord-lite: warning: bad: skipped 1")
        and err.count("\n") == 1
    )


def test_verify_and_repair(run):
    valid = numbered(3)
    Path("good").write_bytes(valid)
    Path("bad").write_bytes(damaged := flipped(valid, 45))
    size = len(valid) // 3
    assert run("verify", "good") == "3 valid records in 1 file, no damage\n"
    text = run("verify", "good", "bad", status=1)
    assert (
        f"bad: 2 valid records, 1 damaged place\n  record 1, bytes {size} to {2 * size} (payload)"
        in text
    )
    assert json.loads(run("verify", "bad", "--json", status=1))["damage"][0]["offset"] == size
    assert run("repair", "bad", "saved").endswith("wrote 2 records to saved\n")
    assert (unframed(Path("saved").read_bytes()), Path("bad").read_bytes()) == (
        unframed(valid)[::2],
        damaged,
    )
    assert "--overwrite" in run("repair", "bad", "saved", status=1)


def test_index(run):
    Path("f").write_bytes(framed(b"a", b"bc"))
    assert (run("index", "f"), Path("f.idx").read_text()) == ("f.idx\n", "0 17\n17 18\n")


def test_convert_takes_its_options(run, data):
    run("convert", data, "out.npz", "--keys", "image,label", "--image-size", "6x8", "--limit", 2)
    with np.load("out.npz") as arrays:
        assert {name: arrays[name].shape for name in arrays} == {
            "image": (2, 6, 8, 3),
            "label": (2,),
        }
    assert "--overwrite" in run("convert", data, "out.npz", status=1)
    assert run("convert", data, "o.tfrecord.gz", "--shards", 2).endswith("and 1 more shard\n")
    assert run("count", "o.tfrecord@2") == "4\n"


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["frobnicate"],
        ["count"],
        ["head", "data", "-n", "-1"],
        ["convert", "data", "out.xlsx"],
        ["preview", "data", "data"],
        ["preview", "data", "out.png", "--raw", "1x2x3x4"],
        ["convert", "data", "out.npz", "--image-size", "1x2x3"],
    ],
)
def test_bad_usage_is_status_2_and_one_line(run, data, arguments):
    assert run(*arguments, status=2).count("\n") == 1


@pytest.mark.parametrize(
    "line",
    [
        "count --stop-at -1",
        "inspect --sample 0",
        "preview out.png --limit 0",
        "preview out.png --shuffle-buffer 0",
        "convert out.npz --limit -1",
        "convert out.npz --shards 0",
        "convert out.npz --workers 0",
    ],
)
def test_a_number_that_is_too_small_names_its_flag(run, data, line):
    command, *rest = line.split()
    assert f"{rest[-2]} must be at least" in run(command, data, *rest, status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_bad_files_are_status_1(run, command):
    target = {"convert": ["out.npz"], "preview": ["out.png"], "repair": ["out"]}.get(command, [])
    assert "missing" in run(command, "missing", *target, status=1)
    Path("page").write_text("<!DOCTYPE html><html>Not found</html>")
    assert "HTML" in run(command, "page", *target, status=int(command != "repair"))


def test_a_missing_extra_says_how_to_install_it(run, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.delitem(sys.modules, "tfrecord_lite.conversion.formats.parquet", raising=False)
    assert "pip install pyarrow" in run("convert", data, "out.parquet", status=1)


def test_standard_input_can_be_the_source(run):
    done = subprocess.run(
        [*PROGRAM, "convert", "-", "out.jsonl"],
        input=gzip.compress(numbered(2)),
        capture_output=True,
    )
    assert (done.stderr, Path("out.jsonl").read_text()) == (b"", '{"id":0}\n{"id":1}\n')


def test_a_broken_connection_is_not_taken_for_a_closed_pipe(run, data, monkeypatch):
    def fail(*_):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(os, "replace", fail)
    run("repair", data, "saved", status=1)


def test_more_workers_than_windows_can_wait_for(run, data):
    run("convert", data, "copy.tfrecord", "--workers", "64")
    assert Path("copy.tfrecord").read_bytes() == Path(data).read_bytes()


def test_a_closed_pipe_is_quiet(run):
    Path("f").write_bytes(numbered(30_000))
    with subprocess.Popen(
        [*PROGRAM, "head", "f", "-n", "30000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_is_quiet_and_leaves_nothing(run):
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}

    def hear_interrupts():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [*PROGRAM, "convert", "-", "out.npz"], preexec_fn=hear_interrupts, **pipes
    ) as process:
        process.stdin.write(numbered(30_000))  # More than a pipe holds, so the command has begun.
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert os.listdir() == []


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_shows_on_a_terminal_alone(run, data):
    assert subprocess.run([*PROGRAM, "count", data], capture_output=True).stderr == b""
    screen, terminal = os.openpty()
    subprocess.run([*PROGRAM, "count", data], stdout=subprocess.DEVNULL, stderr=terminal)
    assert b"4 records" in os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("name", "send"), [("SIGINT", "killpg"), ("SIGTERM", "kill")])
def test_workers_stop_quietly_and_leave_nothing(run, name, send):
    # The first file keeps one worker busy for minutes, while the other is soon idle.
    Path("long").write_bytes(gzip.compress(numbered(1) * 1_000_000) * 200)
    Path("short").write_bytes(numbered(1))
    with subprocess.Popen(
        [*PROGRAM, "convert", "long", "short", "out/o.tfrecord.gz", "--workers", "2"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and len(list(Path().glob("out/.*/*"))) < 2:
            time.sleep(0.01)
        getattr(os, send)(process.pid, getattr(signal, name))
        assert (process.stderr.read(), process.wait()) == (b"", 128 + getattr(signal, name))
    assert os.listdir("out") == []


def test_advice_names_flags(run, data):
    Path("cut").write_bytes(numbered(3)[:-1])
    Path("tfds").mkdir()
    for name in "features.json", *(f"s-{split}.tfrecord-00000-of-00001" for split in "ab"):
        Path("tfds", name).touch()
    np.savez("in.npz", a=1)
    for flag, arguments, status in [
        ("--on-error skip", ["count", "cut"], 1),
        ("--split", ["count", "tfds"], 1),
        ("--max-record-bytes", ["count", data, "--max-record-bytes", 5], 1),
        ("--compression auto", ["count", data, "--compression", "gzip"], 1),
        ("use --overwrite", ["convert", data, "in.npz"], 1),
        ("--keys", ["convert", "in.npz", "out.tfrecord"], 1),
        ("--format", ["convert", data, "out"], 2),
        ("--layout", ["convert", data, "out.npz", "--layout", "records"], 2),
        ("--label", ["convert", data, "out.npz", "--label", "label"], 2),
    ]:
        assert flag in run(*arguments, status=status)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flags", [[], ["--max-record-bytes", 5], ["--compression", "gzip"]])
def test_a_command_advises_only_flags_that_it_has(run, command, flags):
    Path("cut").write_bytes(numbered(3)[:-1])
    target = {"convert": ["out.npz"], "preview": ["out.png"], "repair": ["out"]}.get(command, [])
    text = run_any(command, "cut", *target, *flags)
    advised = set(re.findall("--[a-z-]+", text))
    assert advised <= set(re.findall("--[a-z-]+", run(command, "--help")))
    assert not re.search("on_error|max_record_bytes|compression=", text)
    if flags:
        assert flags[0] in advised
    elif command == "index":
        assert text.endswith("Save the valid records with `tfrecord-lite repair`.\n")


@pytest.mark.filterwarnings("default")
def test_a_warning_names_flags_too(run, data):
    assert "raise --max-record-bytes" in run_any(
        "count", data, "--max-record-bytes", 5, "--on-error", "skip"
    )


def test_advice_names_flags_after_crossing_from_a_worker_process(run):
    Path("good").write_bytes(numbered(3))
    Path("cut").write_bytes(numbered(3)[:-1])
    assert "--on-error skip" in run(
        "convert", "good", "cut", "o.tfrecord", "--workers", 2, status=1
    )


def test_a_file_name_that_reads_like_advice_is_left_alone(run):
    assert "raise max_record_bytes" in run("count", "raise max_record_bytes", status=1)


def test_an_unforeseen_error_is_one_line_too(run, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("the back end\nbroke")

    monkeypatch.setattr("tfrecord_lite.cli.commands.count_records", fail)
    assert run("count", "f", status=1) == "tfrecord-lite: RuntimeError: the back end\\nbroke\n"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize(("command", "target"), [("convert", "a.jsonl"), ("preview", "a.png")])
def test_a_pipe_is_never_replaced_by_a_file(run, data, command, target):
    os.mkfifo(target)
    assert f"{target}: The target is a pipe" in run(command, data, target, "--overwrite", status=1)
    assert Path(target).is_fifo() and sorted(os.listdir()) == [target, data]


@pytest.mark.parametrize("arguments", [["convert", "--format", "jsonl"], ["repair"]])
def test_a_dash_is_not_taken_for_the_name_of_a_target(run, data, arguments):
    assert "standard output" in run(*arguments, data, "-", status=2)
    assert os.listdir() == [data]


def test_looking_at_a_pipe_loses_none_of_its_records(run):
    def output(*arguments):
        return subprocess.check_output([*PROGRAM, *arguments, "-"], input=numbered(3000))

    assert output("head", "--keys", "id", "-n2", "--json").split() == [b'{"id":[0]}', b'{"id":[1]}']
    summary = json.loads(output("inspect", "--all", "--json"))
    assert (summary["records"], summary["features"]["id"]["range"]) == (3000, [0, 2999])


def test_a_command_runs_on_any_thread(tmp_path, capsys):
    with tfr.Writer(path := tmp_path / "one.tfrecord") as writer:
        writer.write({"id": 1})
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(main, ["count", str(path)]).result() == 0
    assert capsys.readouterr().out == "1\n"
