"""Writing replaces the target's earlier output and nothing else, on any kind of file system."""

import io
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from support.wire import numbered

import tfrecord_lite as tfr
from tfrecord_lite.cli import main

FRAME = len(numbered(1))
INDEX_OF_TWO = f"0 {FRAME}\n{FRAME} {FRAME}\n".encode()


def write(target, ids=(0, 1, 2, 3), **options):
    with tfr.Writer(target, **options) as writer:
        writer.write_batch({"id": np.array(ids)})
    return writer.paths


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return files


def tree(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def register_file_systems():
    """Two views of the local disk: one that can only copy, and one that can only rename."""
    fsspec = pytest.importorskip("fsspec")
    from fsspec.implementations.local import LocalFileSystem

    class Disk(LocalFileSystem):
        rm = fsspec.AbstractFileSystem.rm  # Expands globs, as on most file systems.

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.rpartition("://")[2])

    class Copying(Disk):
        protocol = "copying"
        mv = fsspec.AbstractFileSystem.mv

    class Renaming(Disk):
        protocol = "renaming"
        cp_file = fsspec.AbstractFileSystem.cp_file

        def put_file(self, local, remote, **options):
            LocalFileSystem().cp_file(local, remote)

        get_file = put_file

    for system in Copying, Renaming:
        fsspec.register_implementation(system.protocol, system, clobber=True)
    return {"copying://": Copying, "renaming://": Renaming}


@pytest.fixture(params=["", "file://", "copying://", "renaming://"])
def root(request, tmp_path):
    """The path or URL of `tmp_path`."""
    if request.param:
        register_file_systems()
    return request.param + tmp_path.as_posix()


@pytest.fixture
def source(tmp_path_factory):
    (path := tmp_path_factory.mktemp("source") / "in.tfrecord").write_bytes(numbered(4))
    return path


def test_files_never_replace_folders(root, tmp_path, source):
    tfr.convert(source, f"{root}/arrays", format="npy", shards=2)
    put(tmp_path, {"arrays.idx/notes": b"1", "arrays-00000-of-00003/notes": b"2"})
    before = tree(tmp_path)
    write(f"{root}/arrays")
    tfr.repair(source, f"{root}/arrays", overwrite=True)
    tfr.convert(source, f"{root}/arrays", format="tfrecord", overwrite=True)
    for options in {"shards": 2}, {"shards": 3}, {"index": True}:
        with pytest.raises(IsADirectoryError, match="arrays"):
            tfr.Writer(f"{root}/arrays", **options)
    with pytest.raises(IsADirectoryError):
        tfr.build_index(f"{root}/arrays")
    assert tree(tmp_path) == before | {"arrays": numbered(4)}


def test_a_folder_replaces_a_file(root, tmp_path, source):
    write(f"{root}/a")
    tfr.convert(source, f"{root}/a", format="npy", overwrite=True)
    assert np.load(tmp_path / "a/id.npy").tolist() == [0, 1, 2, 3]
    assert os.listdir(tmp_path) == ["a"]


def test_a_folder_in_the_way_of_a_shard_that_is_named_only_on_close(tmp_path):
    before = put(tmp_path, {"a": b"old", "a-00000-of-00001/notes": b"1"})
    with pytest.warns(UserWarning, match="unchanged"), pytest.raises(IsADirectoryError):
        write(tmp_path / "a", max_shard_bytes=1000)
    assert tree(tmp_path) == before | {".a-00000.partial": numbered(4)}


def test_npy_shards_replace_only_folders_that_a_conversion_wrote(root, tmp_path, source):
    tfr.convert(source, f"{root}/a", format="npy", shards=3)
    foreign = put(tmp_path, {"a/notes": b"1", "a-00000-of-00004/notes": b"2"})
    for _ in range(2):
        tfr.convert(source, f"{root}/a", format="npy", shards=2, overwrite=True)
    with pytest.raises(IsADirectoryError, match="a-00000-of-00004"):
        tfr.convert(source, f"{root}/a", format="npy", shards=4, overwrite=True)
    names = ["a", "a-00000-of-00002", "a-00000-of-00004", "a-00001-of-00002"]
    assert sorted(os.listdir(tmp_path)) == names
    assert foreign.items() <= tree(tmp_path).items()


@pytest.mark.parametrize(
    "foreign",
    [
        {"train.tfrecord": numbered(2), "train.idx": INDEX_OF_TWO},
        {"train.rec": b"MXNet", "train.idx": b"0\t0\n"},
        {"train.idx": b"IxF2 of FAISS"},
        {"train.idx": numbered(1)},
    ],
)
def test_an_index_of_something_else_stays(root, tmp_path, source, foreign):
    put(tmp_path, foreign)
    tfr.repair(source, f"{root}/train")
    write(f"{root}/train")
    write(f"{root}/train", shards=2)
    tfr.convert(source, f"{root}/train", format="tfrecord", overwrite=True)
    assert tree(tmp_path) == foreign | {"train": numbered(4)}


@pytest.mark.parametrize("index", [INDEX_OF_TWO, numbered(1)])
def test_a_new_index_does_not_replace_what_is_another_files(root, tmp_path, index):
    before = {"train": numbered(3), "train.tfrecord": numbered(2), "train.idx": index}
    put(tmp_path, before)
    with pytest.raises(FileExistsError, match=r"train\.idx"):
        tfr.Writer(f"{root}/train", index=True)
    with pytest.raises(FileExistsError, match=r"train\.idx"):
        tfr.build_index(f"{root}/train")
    assert tree(tmp_path) == before


def test_our_own_index_goes_even_beside_a_file_of_the_same_stem(root, tmp_path):
    write(f"{root}/a.tfrecord.gz", index=True)
    for index in True, True, False:
        write(f"{root}/a.tfrecord", range(9), index=index)
    assert sorted(tree(tmp_path)) == ["a.tfrecord", "a.tfrecord.gz", "a.tfrecord.gz.idx"]


def test_build_index_replaces_one_file_only(root, tmp_path):
    others = ["a.idx.idx", "a.idx-00000-of-00001", ".a.idx.partial"]
    before = put(tmp_path, {"a": numbered(2), "a.idx": b"junk"} | dict.fromkeys(others, b"0 16\n"))
    tfr.build_index(f"{root}/a")
    assert tree(tmp_path) == before | {"a.idx": INDEX_OF_TWO}


def test_preview_replaces_one_file_only(tmp_path):
    with tfr.Writer(tmp_path / "in") as writer:
        writer.write({"pixels": bytes(6)})
    names = ["s.png", "s.png.idx", "s.png-00000-of-00001", ".s.png.partial"]
    before = tree(tmp_path) | put(tmp_path, dict.fromkeys(names, b"0 16\n"))
    main(["preview", str(tmp_path / "in"), str(tmp_path / "s.png"), "--raw", "2x3", "--overwrite"])
    after = tree(tmp_path)
    assert after["s.png"].startswith(b"\x89PNG")
    assert after == before | {"s.png": after["s.png"]}


def test_a_folder_with_the_name_of_the_partial_file_stays(tmp_path):
    before = put(tmp_path, {".a.partial/notes": b"1"})
    with pytest.raises(OSError, match="partial"):
        tfr.Writer(tmp_path / "a")
    assert tree(tmp_path) == before


def test_a_target_is_not_a_glob(root, tmp_path, source):
    names = ["a", "a-00000-of-00002", ".a.partial", "o.npy/id.npy"]
    others = put(tmp_path, {f"run1/{name}": b"other" for name in names})
    for shards in None, 2, 2, None:
        write(f"{root}/run[1]/a", shards=shards)
        with ThreadPoolExecutor(1) as pool:
            options = {"shards": shards, "overwrite": True, "executor": pool}
            tfr.convert(source, f"{root}/run[1]/o.npy", **options)
    assert sorted(os.listdir(tmp_path / "run[1]")) == ["a", "o.npy"]
    assert np.load(tmp_path / "run[1]/o.npy/id.npy").tolist() == [0, 1, 2, 3]
    assert {name: data for name, data in tree(tmp_path).items() if "run1" in name} == others


def test_a_source_is_recognised_under_another_url(tmp_path):
    pytest.importorskip("fsspec")
    path = write(tmp_path / "a", shards=1)[0]
    for source, target in (path, f"file://{tmp_path}/a"), (f"file://{path}", tmp_path / "a"):
        with pytest.raises(ValueError, match="its own source"):
            tfr.repair(source, target, overwrite=True)


def test_a_target_that_appears_during_a_conversion_stays(tmp_path, source):
    source.write_bytes(numbered(4) + b"cut")
    target = tmp_path / "out.tfrecord"
    with pytest.raises(FileExistsError):
        tfr.convert(source, target, on_error=lambda _: target.write_bytes(b"theirs"))
    assert tree(tmp_path) == {"out.tfrecord": b"theirs"}


def test_a_target_that_appears_during_a_repair_stays(tmp_path):
    class Source(io.BytesIO):
        def readinto(self, buffer):
            if any(tmp_path.iterdir()):  # The work has begun.
                (tmp_path / "out").write_bytes(b"theirs")
            return super().readinto(buffer)

    with pytest.raises(FileExistsError):
        tfr.repair(Source(numbered(4)), tmp_path / "out")
    assert tree(tmp_path) == {"out": b"theirs"}


@pytest.mark.parametrize("scheme", ["copying://", "renaming://"])
@pytest.mark.parametrize("name", ["o.tfrecord", "o.npy"])
@pytest.mark.parametrize(("old", "new"), [(None, None), (2, 2), (3, 2)])
def test_a_failed_request_leaves_the_old_output(
    tmp_path, source, monkeypatch, scheme, name, old, new
):
    system, url = register_file_systems()[scheme], f"{scheme}{tmp_path.as_posix()}/{name}"
    tfr.convert(source, url, shards=old, limit=3)
    before = tree(tmp_path)
    method = "cp_file" if scheme == "copying://" else "mv"
    original = getattr(system, method)
    for failing in count():
        calls = count()

        def fail_once(*arguments, calls=calls, failing=failing):
            if next(calls) == failing:
                raise ConnectionError
            original(*arguments)

        monkeypatch.setattr(system, method, fail_once)
        try:
            paths = tfr.convert(source, url, shards=new, overwrite=True)
            break
        except ConnectionError:
            assert tree(tmp_path) == before
    assert failing > 0
    assert sorted(os.listdir(tmp_path)) == [path.rpartition("/")[2] for path in paths]


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.rglob("*")}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_new_output_has_the_mode_of_the_old(tmp_path, source, mode):
    os.chmod(write(target := tmp_path / "a")[0], mode)
    for options in {}, {"shards": 2, "index": True}, {"max_shard_bytes": 1}:
        with tfr.Writer(target, **options) as writer:
            writer.write({"id": 0})
            assert not any(each & 0o077 & ~mode for each in modes(tmp_path))
        assert modes(tmp_path) == {mode}
    tfr.repair(source, target, overwrite=True)
    tfr.convert(source, target, format="jsonl", shards=2, overwrite=True)
    assert modes(tmp_path) == {mode}


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="Only root can give a file away")
def test_new_output_has_the_owners_of_the_old(tmp_path):
    os.chown(write(tmp_path / "a")[0], 1234, 5678)
    status = os.stat(write(tmp_path / "a")[0])
    assert (status.st_uid, status.st_gid) == (1234, 5678)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_a_private_folder_stays_private(tmp_path, source):
    tfr.convert(source, tmp_path / "a.npy")
    for path in tmp_path.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    tfr.convert(source, tmp_path / "a.npy", overwrite=True)
    assert modes(tmp_path) == {0o700, 0o600}


@pytest.mark.parametrize("name", ["o.tfrecord", "o.npy"])
@pytest.mark.parametrize(("old", "new"), [(None, None), (None, 2), (2, 2), (3, 2)])
def test_a_failed_rename_leaves_the_old_output(tmp_path, source, monkeypatch, name, old, new):
    tfr.convert(source, tmp_path / name, shards=old, limit=3)
    before, replace = tree(tmp_path), os.replace
    for failing in count():
        calls = count()

        def fail_once(*paths, calls=calls, failing=failing):
            if tmp_path in (Path(path).parent for path in paths) and next(calls) == failing:
                raise PermissionError
            replace(*paths)

        monkeypatch.setattr(os, "replace", fail_once)
        try:
            paths = tfr.convert(source, tmp_path / name, shards=new, overwrite=True)
            break
        except PermissionError as error:
            locked = error.filename
        assert Path(locked).parent == tmp_path
        assert tree(tmp_path) == before
    assert failing > 0
    assert sorted(map(str, tmp_path.iterdir())) == paths


@pytest.mark.skipif(os.name == "nt", reason="It takes a hard link")
@pytest.mark.parametrize("index", [False, True])
def test_a_lone_file_is_never_missing_nor_beside_the_wrong_index(tmp_path, monkeypatch, index):
    write(tmp_path / "a", [0, 1], index=True)
    replace, seen = os.replace, set()

    def replace_and_look(*paths):
        replace(*paths)
        files = tree(tmp_path)
        seen.add((files.get("a"), files.get("a.idx")))

    monkeypatch.setattr(os, "replace", replace_and_look)
    write(tmp_path / "a", [0], index=index)
    states = {(numbered(2), None), (numbered(1), None)}
    assert seen == states | ({(numbered(1), f"0 {FRAME}\n".encode())} if index else set())


@pytest.mark.parametrize("last", range(5))
def test_an_interrupt_just_after_a_rename_leaves_both_sets(tmp_path, monkeypatch, last):
    write(tmp_path / "a", shards=3)
    before, replace, calls = tree(tmp_path), os.replace, count()

    def replace_and_interrupt(*paths):
        replace(*paths)
        if next(calls) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace_and_interrupt)
    with pytest.warns(UserWarning, match="partial"), pytest.raises(KeyboardInterrupt):
        write(tmp_path / "a", [4, 5, 6], shards=3)
    new = {f".a-0000{n}-of-00003.partial": numbered(1, 4 + n) for n in range(3)}
    assert tree(tmp_path) == before | new


@pytest.mark.skipif(os.name != "nt", reason="Only Windows cannot replace an open file")
def test_an_open_shard_is_named_and_both_sets_stay_whole(tmp_path):
    paths = write(tmp_path / "a", shards=4)
    before = tree(tmp_path)
    refusal = pytest.raises(PermissionError, match=r"has it open.*a-00002-of-00004")
    with open(paths[2], "rb"), pytest.warns(UserWarning, match="unchanged"), refusal:
        write(tmp_path / "a", range(4, 8), shards=4)
    assert before.items() < tree(tmp_path).items()
    assert tfr.load(sorted(tmp_path.glob(".*.partial")))["id"].tolist() == [4, 5, 6, 7]


@pytest.mark.skipif(os.name != "nt", reason="Only Windows cannot replace an open file")
def test_a_mapped_array_is_named_and_its_folder_stays_whole(tmp_path, source):
    tfr.convert(source, tmp_path / "a.npy", limit=2)
    before, mapped = tree(tmp_path), np.load(tmp_path / "a.npy/id.npy", mmap_mode="r")
    with pytest.raises(PermissionError, match=r"id\.npy"):
        tfr.convert(source, tmp_path / "a.npy", overwrite=True)
    assert (tree(tmp_path), mapped.tolist()) == (before, [0, 1])


def test_letter_case_counts_just_where_the_file_system_counts_it(tmp_path, source):
    write(tmp_path / "Data.tfrecord", shards=2, index=True)
    tfr.convert(source, tmp_path / "Keep.npz")
    before = tree(tmp_path)
    if not (tmp_path / "keep.npz").exists():
        tfr.convert(tmp_path / "Data.tfrecord@2", tmp_path / "data.tfrecord", shards=2)
        tfr.convert(source, tmp_path / "keep.npz")
        write(tmp_path / "data.tfrecord")
        assert before.items() < tree(tmp_path).items()
        return
    for name in "keep.npz", "data.tfrecord":
        with pytest.raises(FileExistsError):
            tfr.convert(source, tmp_path / name)
    for name in "Data.tfrecord@2", "DATA.tfrecord@2":
        with pytest.raises(ValueError, match="its own source"):
            tfr.convert(tmp_path / name, tmp_path / "data.tfrecord", shards=2, overwrite=True)
    assert tree(tmp_path) == before
    for name, shards in ("data.tfrecord", 2), ("DATA.tfrecord", 3), ("data.TFRECORD", None):
        names = {Path(path).name for path in write(tmp_path / name, shards=shards)}
        assert tree(tmp_path).keys() == {"Keep.npz", *names}


def test_the_deflate_suffix_means_zlib(tmp_path):
    write(tmp_path / "a.tfrecord.deflate")
    assert zlib.decompress((tmp_path / "a.tfrecord.deflate").read_bytes()) == numbered(4)


@pytest.mark.parametrize("name", ["a.bz2", "a.tfrecord.ZST", "a.xz-00000-of-00001", "a.snappy"])
def test_a_suffix_of_a_compression_that_we_lack_is_refused(tmp_path, source, name):
    for start in (
        tfr.Writer,
        lambda target: tfr.repair(source, target),
        lambda target: tfr.convert(source, target, format="jsonl"),
    ):
        with pytest.raises(ValueError, match="compression, which cannot be written"):
            start(tmp_path / name)
    assert tree(tmp_path) == {}
    write(tmp_path / name, compression=None)
    assert tree(tmp_path) == {name: numbered(4)}
