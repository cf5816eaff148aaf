"""Folders of arrays and images behind a URL."""

import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image
from support.http_server import serving
from support.stored_form import records_in, varied

import tfrecord_lite as tfr

memory = pytest.importorskip("fsspec.implementations.memory")


@pytest.fixture
def url(tmp_path):
    yield f"memory://{tmp_path.name}"
    if (system := memory.MemoryFileSystem()).exists(tmp_path.name):
        system.rm(tmp_path.name, recursive=True)


def contents(url):
    system = memory.MemoryFileSystem()
    root = len(url.removeprefix("memory:/")) + 1
    return {path[root:]: system.cat_file(path) for path in system.find(url)}


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("format", ["images", "npy"])
def test_an_executor_changes_nothing_in_a_remote_folder(tmp_path, url, format, count):
    Image.fromarray(np.zeros((2, 2), np.uint8)).save(image := tmp_path / "a.png")
    with tfr.Writer(source := tmp_path / "in.tfrecord") as writer:
        for label in range(count):
            writer.write({"image": image.read_bytes(), "label": label})
    tfr.convert(source, f"{url}/alone/out", format=format)
    with ThreadPoolExecutor(2) as executor:
        paths = tfr.convert(source, f"{url}/shared/out", format=format, executor=executor)
    assert paths == [f"{url}/shared/out"]
    assert contents(f"{url}/shared") == contents(f"{url}/alone")
    if format == "images":
        visible = [name for name in contents(f"{url}/shared") if "/." not in name]
        assert visible == [f"out/{n}/{n:08}.png" for n in range(count)]


def test_remote_splits_agree_on_their_classes(tmp_path, url):
    Image.new("L", (1, 1)).save(image := tmp_path / "a.png")
    for name in "train/bird", "train/cat", "train/dog", "val/bird", "val/dog", "other/ant":
        memory.MemoryFileSystem().pipe_file(f"{url}/pets/{name}/a.png", image.read_bytes())
    paths = tfr.convert(f"{url}/pets/val", tmp_path / "val.tfrecord")
    assert tfr.load(paths)["label"].tolist() == [0, 2]


def test_remote_images_are_those_of_the_same_local_folder(tmp_path, url):
    for number, name in enumerate(
        ["top.png", "cat/b.png", "cat/deep/a", "cat/.a.png", "dog/c.png"]
    ):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), number).save(path, "PNG")
        memory.MemoryFileSystem().pipe_file(f"{url}/pets/{name}", path.read_bytes())
    local = records_in(*tfr.convert(tmp_path / "pets", tmp_path / "local.tfrecord"))
    assert len(local) == 4
    assert records_in(*tfr.convert(f"{url}/pets", tmp_path / "remote.tfrecord")) == local


@pytest.mark.parametrize("source", ["my pets/", "arrays/", "days/*/*.tfrecord", "k%3A1.npy"])
def test_names_over_http_are_those_on_disk(tmp_path, source):
    pytest.importorskip("aiohttp")
    root = tmp_path / "served"
    for name in "big cat/é 1.png", "50%25/a%20b.png", "@eaDir/a.png":
        (path := root / "my pets" / name).parent.mkdir(parents=True)
        Image.new("L", (1, 1)).save(path)
    np.save(root / "k%3A1.npy", [1, 2])
    tfr.convert(root / "k%3A1.npy", root / "arrays", format="npy")
    tfr.convert(root / "k%3A1.npy", root / "days/day=a%2Fb/rows.tfrecord")
    with serving() as server:
        for path in root.rglob("*"):
            place = "/" + quote(path.relative_to(root).as_posix())
            if path.is_file():
                server.files[place] = path.read_bytes()
                continue
            links = (quote(each.name) + "/" * each.is_dir() for each in path.iterdir())
            page = "".join(f'<a href="{link}">link</a>' for link in links).encode()
            server.files[place] = server.files[place + "/"] = page
        remote = tfr.convert(f"{server.url}/{quote(source, '/*')}", tmp_path / "remote.tfrecord")
    local = tfr.convert(root / source, tmp_path / "local.tfrecord")
    assert records_in(*remote) == records_in(*local) != []


class BusyError(Exception):
    status = 503


@pytest.fixture
def arrays(tmp_path, url, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    (tmp_path / "in.tfrecord").write_bytes(varied(9))
    return tfr.convert(tmp_path / "in.tfrecord", f"{url}/arrays", format="npy")[0]


def fail(monkeypatch, method, error, times):
    """Make the first calls of a method of the file system raise. Returns the errors yet to come."""
    original, errors = getattr(memory.MemoryFileSystem, method), [error] * times

    def failing(*arguments, **options):
        if errors:
            raise errors.pop()
        return original(*arguments, **options)

    monkeypatch.setattr(memory.MemoryFileSystem, method, failing)
    return errors


@pytest.mark.parametrize(
    ("method", "error"),
    [("ls", BusyError()), ("_open", BusyError()), ("_open", ConnectionResetError())],
)
def test_the_download_of_a_folder_is_retried(tmp_path, arrays, monkeypatch, method, error):
    pending = fail(monkeypatch, method, error, times=2)
    paths = tfr.convert(arrays, tmp_path / "back.tfrecord")
    assert not pending
    assert records_in(*paths) == records_in(tmp_path / "in.tfrecord")


def test_a_download_that_keeps_failing_names_its_file(tmp_path, arrays, monkeypatch):
    fail(monkeypatch, "_open", ConnectionResetError(), times=100)
    with pytest.raises(ConnectionError, match=r"/arrays/.+: reading failed \d times"):
        tfr.convert(arrays, tmp_path / "back.tfrecord")
