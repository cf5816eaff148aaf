"""A random training run with breaks, looks and resumes, held to the promises about epochs."""

import json
import random
from collections import Counter
from itertools import islice

from support.record_files import SCHEMA, flat, write_numbered

import tfrecord_lite as tfr

KINDS = ["plain", "copied", "streamed", "windows", "subset", "datasets", "mixture", "groups"]


class Run:
    """`pools` are sets of ids, none of which may repeat before all of its pool have come."""

    def __init__(self, folder, seed, loader_type, worker_counts=(0,)):
        self.random = chance = random.Random(seed)
        self.loader_type, self.worker_counts = loader_type, worker_counts
        kind = KINDS[seed % len(KINDS)]
        self.is_streamed = kind in ("streamed", "windows")
        counts = [chance.randint(0, 7) for _ in range(chance.choice([16, 21]))] + [9]
        self.source = paths = write_numbered(folder, counts, "plain" if kind == "plain" else "gzip")
        self.ids = list(range(sum(counts)))
        self.options = {"shuffle": chance.random() < 0.7, "seed": seed, "schema": SCHEMA}
        self.options |= {"drop_last": chance.random() < 0.2, "equal_steps": chance.random() < 0.7}
        if chance.random() < 0.4:
            self.options["steps_per_epoch"] = chance.randint(1, 9)
        self.options |= {
            "streamed": {"max_cache_bytes": 0},
            "windows": {"shuffle_buffer": 10, "shuffle": True},
            "mixture": {"weights": [chance.randint(1, 5), 2]},
            "groups": {"group_by_length": "id"},
        }.get(kind, {})
        self.pools = [self.ids]
        if kind == "mixture":
            self.source, self.pools = [paths[:-1], paths[-1]], [self.ids[:-9], self.ids[-9:]]
        elif kind in ("subset", "datasets"):
            whole = tfr.Dataset(paths, self.options.pop("schema"))
            self.ids = chance.sample(self.ids, len(self.ids) - 5)
            parts = [whole.select(self.ids[:7]), whole.select(self.ids[7:])]
            self.source = parts if kind == "datasets" else whole.select(self.ids)
            self.pools = [self.ids]
        elif self.is_streamed and "steps_per_epoch" in self.options:  # A file is in one stream.
            self.pools = [self.ids[sum(counts[:n]) :][:size] for n, size in enumerate(counts)]
        self.is_endless = bool(self.options.keys() & {"steps_per_epoch", "weights"})
        self.can_change = not self.is_streamed and kind != "groups"
        self.choose_numbers()

    def choose_numbers(self):
        chance, options = self.random, self.options
        self.ranks = chance.randint(1, 4)
        may_leave_out = options["shuffle"] or options["drop_last"] or not options["equal_steps"]
        options["batch_size"] = chance.randint(1 if may_leave_out else 2, 5)
        if workers := chance.choice(self.worker_counts):
            options["num_workers"] = workers

    def loaders(self):
        options = self.options | {"world_size": self.ranks}
        return [self.loader_type(self.source, rank=rank, **options) for rank in range(self.ranks)]

    def resumed(self, loaders):
        states = [json.dumps(loader.state_dict()) for loader in loaders]
        assert len(set(states)) == 1
        loaders = self.loaders()
        for loader in loaders:
            loader.load_state_dict(json.loads(states[0]))
        return loaders

    def check_breaks_and_resumes(self):
        """Whatever happened before, a loop gets the batches of a fresh loader in that epoch."""
        loaders, twins = self.loaders(), self.loaders()
        for epoch in range(4):
            for twin in twins:
                twin.set_epoch(epoch)
            expected = [batches(twin) for twin in twins]
            assert list(map(len, expected)) == list(map(len, twins))
            self.check_epoch(expected)
            most = min(map(len, expected))
            action = self.random.choice(["look", "resume", "break"]) if most > 1 else None
            done = self.random.randint(2, most) if action in ("resume", "break") else 0
            if action == "look":
                assert batches(loaders[0], 1) == expected[0][:1]
            if done:
                assert [batches(each, done) for each in loaders] == [e[:done] for e in expected]
            if action == "resume":
                loaders = self.resumed(loaders)
            if action != "break":
                assert [batches(each) for each in loaders] == [e[done:] for e in expected]

    def check_epoch(self, shares):
        options, given = self.options, flat(flat(shares))
        size, equal_steps = options["batch_size"], options["equal_steps"]
        assert max(map(len, shares)) - min(map(len, shares)) <= (not equal_steps)
        if steps := options.get("steps_per_epoch"):
            assert len(given) == steps * size * self.ranks
        elif not self.is_endless:
            step = self.ranks if equal_steps else 1
            most_lost = size * step if options["drop_last"] else step if size == 1 else 1
            assert len(self.ids) - most_lost < len(given) == len(set(given) & set(self.ids))

    def check_nothing_repeats_early(self):
        """Also where the run goes on with other ranks, workers and batch sizes."""
        loaders, seen = self.loaders(), Counter()
        for _ in range(5 if self.is_endless else 1):
            most = min(map(len, loaders))
            done = self.random.randint(0, most)
            seen.update(flat(flat(batches(loader, done) for loader in loaders)))
            self.check_even(seen)
            if self.can_change:
                # So few may be left that more ranks could not each have one.
                self.options["equal_steps"] &= self.is_endless
                self.choose_numbers()
            loaders = self.resumed(loaders)
            seen.update(flat(flat(map(batches, loaders))))
            self.check_even(seen)
        if self.can_change and not (self.is_endless or self.options["drop_last"]):
            assert len(seen) > len(self.ids) - 4

    def check_even(self, seen):
        for pool in filter(None, self.pools):
            counts = [seen[number] for number in pool]
            assert max(counts) - min(counts) <= 1


def batches(loader, count=None):
    return [batch["id"].tolist() for batch in islice(loader, count)]
