"""A key has the same type in every batch, whatever a transform does to single records."""

import io
import random

import numpy as np
import pytest

import tfrecord_lite as tfr

TOKENS = {"tokens": tfr.RaggedFeature("int64")}
IMAGES = {"image": tfr.ImageFeature("RGB")}


def write(path, schema, values):
    with tfr.Writer(path, schema) as writer:
        for value in values:
            writer.write(dict.fromkeys(schema, value))
    return path


def rows(path, lengths):
    return write(path, TOKENS, [np.arange(length) for length in lengths])


def through_dataset(source, schema, *, batch_size, **options):
    dataset = tfr.Dataset(source, schema, **options)
    return [dataset[at : at + batch_size] for at in range(0, len(dataset), batch_size)]


def through_collate(source, schema, *, batch_size, **options):
    dataset = tfr.Dataset(source, schema, **options)
    records = list(dataset)
    return [
        dataset.collate(records[at : at + batch_size]) for at in range(0, len(records), batch_size)
    ]


@pytest.fixture(params=["read_batches", "Loader", through_dataset, through_collate])
def batches(request):
    read = request.param if callable(request.param) else getattr(tfr, request.param)
    return lambda *arguments, **options: list(read(*arguments, **options))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


def cut(record):
    return {"tokens": record["tokens"][:32]}


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("short", [0, 417, 599])
def test_one_short_row_makes_every_batch_ragged(batches, path, short, batch_size):
    lengths = [5 if number == short else 40 + number % 9 for number in range(600)]
    found = batches(rows(path, lengths), TOKENS, batch_size=batch_size, transform=cut)
    assert {type(batch["tokens"]) for batch in found} == {tfr.Ragged}
    assert [len(row) for batch in found for row in batch["tokens"]] == np.minimum(
        lengths, 32
    ).tolist()


def test_a_loader_finds_a_short_row_anywhere(path):
    loader = tfr.Loader(rows(path, [40] * 3000 + [5, 40]), TOKENS, batch_size=500, transform=cut)
    assert {type(batch["tokens"]) for batch in loader} == {tfr.Ragged}


def test_the_shortest_row_is_found_beside_a_larger_key(batches, path):
    with tfr.Writer(path) as writer:
        for number in range(300):
            writer.write(
                {"tokens": [1] * (5 if number == 131 else 40), "other": bytes(number * 50)}
            )
    found = batches(path, None, batch_size=2, transform=cut)
    assert {type(batch["tokens"]) for batch in found} == {tfr.Ragged}


def test_padding_only_the_short_rows_gives_arrays(batches, path):
    def pad(record):
        gap = 4 - len(record["tokens"])
        return {"tokens": np.pad(record["tokens"], (0, gap))} if gap else record

    found = batches(rows(path, [4, 4, 2, 3, 4, 4]), TOKENS, batch_size=2, transform=pad)
    assert [batch["tokens"].shape for batch in found] == [(2, 4)] * 3


def test_a_random_flip_keeps_the_type_of_the_column(batches, path):
    def flip(record):
        return {"image": record["image"][:, ::-1]} if random.random() < 0.5 else record

    write(path, IMAGES, np.zeros((60, 4, 4, 3), np.uint8))
    found = batches(path, IMAGES, batch_size=2, transform=flip)
    assert {(batch["image"].dtype.name, batch["image"].shape) for batch in found} == {
        ("object", (2,))
    }


def test_images_that_differ_only_in_height_at_times(batches, path):
    sizes = [(4, 4), (4, 4), (5, 4), (6, 4), (4, 5), (6, 6)]
    write(path, IMAGES, [np.zeros((*size, 3), np.uint8) for size in sizes])
    found = batches(path, IMAGES, batch_size=2, transform=lambda r: {"image": r["image"] / 255})
    assert {batch["image"].dtype.name for batch in found} == {"object"}
    assert [image.shape[:2] for batch in found for image in batch["image"]] == sizes


def test_values_in_tuples_and_dicts_and_empty_lists(batches, path):
    def split(record):
        return record["tokens"], {"pairs": [[n, n] for n in record["tokens"].tolist()]}

    found = batches(rows(path, [0, 0, 2, 2, 0, 1]), TOKENS, batch_size=2, transform=split)
    assert [tokens.lengths.tolist() for tokens, _ in found] == [[0, 0], [2, 2], [0, 1]]
    pairs = [target["pairs"].values for _, target in found]
    assert {(values.dtype.kind, values.shape[1:]) for values in pairs} == {("i", (2,))}


def test_ints_among_floats_and_none_among_arrays(batches, path):
    def mark(record):
        is_long = len(record["tokens"]) > 1
        return {"weight": 0.5 if is_long else 1, "rest": record["tokens"] if is_long else None}

    found = batches(rows(path, [1, 1, 2, 2]), TOKENS, batch_size=2, transform=mark)
    assert {(b["weight"].dtype.name, b["rest"].dtype.name) for b in found} == {
        ("float64", "object")
    }


def test_a_batch_that_does_not_fit_names_a_remedy_that_works(batches, path):
    def strip(record):
        return {"tokens": np.trim_zeros(record["tokens"])}

    write(path, TOKENS, [[1, 1]] * 1100 + [[1, 0]])
    with pytest.raises(tfr.SchemaError, match=r"ragged=\['tokens'\]"):
        batches(path, TOKENS, batch_size=40, transform=strip)
    found = batches(path, TOKENS, batch_size=40, transform=strip, ragged=["tokens"])
    assert {type(batch["tokens"]) for batch in found} == {tfr.Ragged}


def test_ragged_is_checked(batches, path):
    rows(path, [1, 2])
    with pytest.raises(ValueError, match="'tokens'"):
        batches(path, TOKENS, batch_size=2, transform=cut, ragged=["token"])
    with pytest.raises(TypeError, match="list of keys"):
        batches(path, TOKENS, batch_size=2, transform=cut, ragged="tokens")


def test_trying_the_transform_uses_up_neither_a_pipe_nor_random_numbers(path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    pipe = Pipe(rows(path, [1, 2, 3]).read_bytes())
    random.seed(1)
    (batch,) = tfr.read_batches(pipe, TOKENS, batch_size=3, transform=lambda _: random.random())
    random.seed(1)
    assert batch.tolist() == [random.random() for _ in range(3)]


def test_a_mixture_of_unlike_sources(tmp_path):
    long = tfr.Dataset(rows(tmp_path / "long", [40] * 20), TOKENS, transform=cut)
    short = tfr.Dataset(rows(tmp_path / "short", [3] * 20), TOKENS)
    loader = tfr.Loader([long, short], weights=[1, 1], batch_size=1)
    assert sorted(batch["tokens"].lengths.item() for batch in loader) == [3] * 20 + [32] * 20


def draw(record):
    return {"draws": [random.random(), np.random.rand()]}


def test_a_loaders_draws_follow_from_the_seed_and_the_place(path):
    def draws(epoch=0, skip=0, **options):
        loader = tfr.Loader(path, batch_size=2, transform=draw, **options)
        loader.set_epoch(epoch, skip_batches=skip)
        return [value for batch in loader for value in batch["draws"].ravel().tolist()]

    rows(path, [1] * 12)
    state = random.getstate(), np.random.get_state()[1].tolist()
    assert draws() == draws()
    assert draws(skip=2) == draws()[8:]
    ranks = [draws(rank=rank, world_size=2) for rank in range(2)]
    assert len({*draws(seed=1), *draws(epoch=1), *ranks[0], *ranks[1]}) == 3 * 24
    assert state == (random.getstate(), np.random.get_state()[1].tolist())
