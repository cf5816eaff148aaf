"""The loader's promises for subsets, mixtures, length groups and `steps_per_epoch`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from pytorch.choices import FIRST, SCHEMA, choices, write_sources
from pytorch.launching import torchrun
from pytorch.loaders import ABOUT_THE_MACHINE, TFRecordLoader, id_batches, torch
from support import record_files
from support.record_files import flat, write_numbered

import tfrecord_lite as tfr

pytestmark = ABOUT_THE_MACHINE
NAMES = ["subset", "slice", "mixture", "groups", "steps", "subset groups", "everything"]
NAMES += ["episodes", "episodes mixed"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_sources(folder := tmp_path_factory.mktemp("choices"))
    return folder


@pytest.fixture(params=NAMES)
def choice(request, folder):
    return choices(folder)[request.param]


def loaders(choice, ranks, **options):
    options = {"batch_size": 4, "shuffle": True, "world_size": ranks, **choice.options, **options}
    return [TFRecordLoader(choice.source, rank=rank, **options) for rank in range(ranks)]


def steps(loaders):
    """The ids of each step, over all ranks. They must take the same number of steps."""
    return [flat(step) for step in zip(*map(id_batches, loaders), strict=True)]


def assert_whole_passes(given, choice):
    """No source repeats a record before it has given them all."""
    assert set(given) <= set(flat(choice.sources))
    for source in choice.sources:
        counts = [Counter(given)[number] for number in source]
        assert max(counts) - min(counts) <= 1
    if not choice.options.keys() & {"weights", "steps_per_epoch"}:
        assert sorted(given) == sorted(choice.sources[0])


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_epochs_are_exact_and_differ(choice, ranks):
    made = loaders(choice, ranks)
    first, second = steps(made), steps(made)
    assert len(first) == len(second) == len(made[0]) and first != second
    assert len(first) == choice.options.get("steps_per_epoch", len(first))
    assert_whole_passes(flat(first), choice)
    is_endless = choice.options.keys() & {"weights", "steps_per_epoch"}
    assert_whole_passes(flat(first + second if is_endless else second), choice)


def test_every_step_resumes_exactly(choice):
    (loader, _), rest = loaders(choice, 2), []
    states = [json.dumps(loader.state_dict()) for _ in loader]
    whole = steps(loaders(choice, 2))
    for done, state in enumerate(states, 1):
        resumed = loaders(choice, 2)
        for each in resumed:
            each.load_state_dict(json.loads(state))
        rest = steps(resumed)
        assert rest == whole[done:]
    assert rest == []


@pytest.mark.parametrize("ranks", [1, 4])
def test_every_step_resumes_on_other_ranks(choice, ranks):
    options = dict(choice.options)
    if "steps_per_epoch" in options:
        options["steps_per_epoch"] = 12
    choice = choice._replace(options=options)
    (loader, _), whole = loaders(choice, 2), steps(loaders(choice, 2))
    for done, _ in enumerate(loader, 1):
        resumed = loaders(choice, ranks, equal_steps=False)
        for each in resumed:
            each.load_state_dict(loader.state_dict())
        given = flat(whole[:done]) + flat(flat(map(id_batches, resumed)))
        assert_whole_passes(given, choice)
        assert "steps_per_epoch" in options or sorted(given) == sorted(flat(whole))


def test_real_ranks_with_workers_give_the_same_epochs(folder):
    torchrun(2, Path(__file__).with_name("choices_program.py"), folder)
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    for name, choice in choices(folder).items():
        for rank, loader in zip(ranks, loaders(choice, 2), strict=True):
            assert rank[name] == [id_batches(loader), id_batches(loader)], name


def test_spawned_workers_give_the_same_epoch(folder):
    choice = choices(folder)["everything"]
    spawned = loaders(choice, 1, num_workers=1, multiprocessing_context="spawn")
    assert steps(spawned) == steps(loaders(choice, 1))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixture", {"weights": [1, 1]}, "weights"),
        ("slice", {"split": "[:48]"}, "files"),
        ("groups", {"group_by_length": "id"}, "group_by_length"),
        ("groups", {"batch_size": 8}, "batch_size"),
        ("steps", {"steps_per_epoch": None}, "steps_per_epoch"),
    ],
)
def test_a_state_for_other_choices_is_refused(folder, name, change, message):
    choice = choices(folder)[name]
    with pytest.raises(ValueError, match=f"saved with {message}="):
        loaders(choice, 1, **change)[0].load_state_dict(loaders(choice, 1)[0].state_dict())


def test_a_state_for_another_subset_of_the_same_size_is_refused(folder):
    halves = tfr.Dataset(folder / "first.tfrecord").random_split([0.5, 0.5])
    first, second = (TFRecordLoader(half, batch_size=4) for half in halves)
    with pytest.raises(ValueError, match="subset of 30 records"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("weights", [[1, 1], [0.9, 0.1], [1, 30]])
def test_weights_hold_in_every_batch_of_every_step(folder, weights):
    choice = choices(folder)["mixture"]
    made = loaders(choice, 2, weights=weights, batch_size=16, steps_per_epoch=1200)
    from_first = (np.array(steps(made)) < len(FIRST)).sum(axis=1)
    assert np.abs(from_first - 32 * weights[0] / sum(weights)).max() <= 2


@pytest.mark.parametrize(("records", "batch_size"), [(600, 16), (5000, 32)])
def test_length_groups_waste_little_and_are_shuffled(tmp_path, records, batch_size):
    lengths = np.random.default_rng(0).integers(1, 301, records)
    with tfr.Writer(tmp_path / "text") as writer:
        for length in lengths:
            writer.write({"tokens": np.ones(length, int)})
    options = {"batch_size": batch_size, "shuffle": True, "group_by_length": "tokens"}
    padded = [batch["tokens"].to_dense() for batch in TFRecordLoader(tmp_path / "text", **options)]
    assert lengths.sum() / sum(batch.numel() for batch in padded) > 0.9
    widths = [batch.shape[1] for batch in padded]
    assert 0.3 < np.mean(np.diff(widths) > 0) < 0.7


def test_each_source_of_a_mixture_has_its_own_transform(folder, tmp_path):
    with tfr.Writer(tmp_path / "other") as writer:
        writer.write_batch({"number": np.arange(-8, 0)})
    first = tfr.Dataset(folder / "first.tfrecord", {"id": SCHEMA["id"]})
    other = tfr.Dataset(tmp_path / "other", transform=lambda record: {"id": record["number"]})
    loader = TFRecordLoader([first, other], weights=[1, 1], batch_size=4, steps_per_epoch=4)
    assert sorted(flat(id_batches(loader))) == list(range(-8, 8))


@pytest.mark.parametrize("workers", [0, 2])
def test_streamed_files_go_round_and_resume_with_steps_per_epoch(tmp_path, workers):
    files = write_numbered(tmp_path, [5, 9, 0, 7] * 4, "gzip")
    options = {"schema": record_files.SCHEMA, "batch_size": 4, "shuffle": True}
    options |= {
        "max_cache_bytes": 0,
        "steps_per_epoch": 40,
        "num_workers": workers,
        "world_size": 2,
    }
    made = [TFRecordLoader(files, rank=rank, **options) for rank in range(2)]
    whole = steps(made)
    assert np.shape(whole) == (40, 8) and set(flat(whole)) == set(range(84))
    assert steps(made) != whole
    for loader in made:
        loader.set_epoch(0, skip_batches=25)
    assert steps(made) == whole[25:]


@pytest.mark.parametrize("workers", [0, 1])
def test_unstacked_batches_suit_the_collate_fn_of_detection(folder, workers):
    dataset = tfr.Dataset(folder / "first.tfrecord", transform=as_pair)
    loader = TFRecordLoader(
        dataset, batch_size=3, stack=False, num_workers=workers, collate_fn=unzip
    )
    tokens, targets = next(iter(loader))
    assert [each.shape for each in tokens] == [(1,), (8,), (4,)]
    assert all(isinstance(each, torch.Tensor) for each in tokens)
    assert [int(target["id"]) for target in targets] == [0, 1, 2]


def as_pair(record):
    return record["tokens"], {"id": record["id"]}


def unzip(records):
    return tuple(zip(*records, strict=True))


def test_bad_arguments_are_refused_before_any_step(folder):
    path = folder / "first.tfrecord"
    whole = tfr.Dataset(path, SCHEMA)
    narrow = tfr.Dataset(path, {"id": SCHEMA["id"]})
    short_ids = tfr.Dataset(path, SCHEMA | {"id": tfr.FixedLenFeature([], "int32")})
    for source, options, message in [
        (whole.select([]), {}, "the source is empty"),
        ([whole, whole.select([])], {"weights": [1, 1]}, "source 1 is empty"),
        ([whole, narrow], {"weights": [1, 1]}, "only one of the sources 0 and 1 has 'tokens'"),
        ([whole, short_ids], {"weights": [1, 1]}, "'id' is int64 .* but int32"),
        ([whole, whole], {"weights": [1]}, "weight"),
        ([whole, path], {}, "files or Datasets, not both"),
        (path, {"weights": [1]}, "the source is a list"),
        (tfr.Dataset(whole, transform=dict), {"schema": SCHEMA}, "give schema to Dataset"),
        (whole, {"shuffle_buffer": 8}, "pass shuffle=True"),
        ([path, path], {"weights": [1, 1], "shuffle_buffer": 8}, "pass shuffle=True"),
        (whole, {"group_by_length": "token"}, "Did you mean 'tokens'"),
        (whole, {"steps_per_epoch": 0}, "steps_per_epoch"),
    ]:
        with pytest.raises((ValueError, TypeError, tfr.SchemaError), match=message):
            TFRecordLoader(source, batch_size=4, **options)
