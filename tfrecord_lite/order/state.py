"""A loader's place in its data: how loops move it, and the state in which it is saved.

A *loop* over a loader moves it to the next epoch, whether it ends or is left early. A *look* is a
loop that takes only its first batch, as `next(iter(loader))` does.

A state of version 2 has these keys. Version 1, from release 0.1, lacks the last two.

    version, epoch
    position         How many records of the epoch all ranks have taken, in whole steps.
    files            A fingerprint of the source.
    records          Their number, or null if the epoch is streamed.
    seed, shuffle, shuffle_buffer, limit
                     The loader's options.
    weights, steps_per_epoch, group_by_length (with batch_size)
                     The same, but only if the loader was given them.
    lanes            If the epoch is streamed, the options that divide it. Otherwise null.
    stretch          With weights or steps_per_epoch, the epoch's bounds in the endless sequence.
    order            1, only while an epoch from a state of version 1 is being finished.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .epochs import EpochPlan, Start

_VERSION = 2
_OPTIONAL_KEYS = ("weights", "steps_per_epoch", "group_by_length", "batch_size")
_MAX_LOOKS = 10


@dataclass(eq=False)
class Loop:
    """One loop over a loader.

    Attributes:
        choice: Which choice of an epoch it follows. After a later choice, it no longer counts.
        batches: How many it has taken.
        position: Where the last of them ended, or None before the first.
        is_open: Whether it can still take batches.
    """

    start: Start
    choice: int
    batches: int = 0
    position: int | None = None
    is_open: bool = False


class EpochTracker:
    """Knows a loader's epoch and position, by following the loops over it."""

    def __init__(self, plan: EpochPlan) -> None:
        self._plan, self._choice, self._looks = plan, 0, 0
        # The loop that was begun or used last, and the last that was more than a look.
        self._latest = self._running = Loop(Start(), 0)

    @property
    def present(self) -> Loop:
        """The loop whose place a saved state has. After a look inside a loop, the outer one."""
        is_after_look = self._latest.batches == 1 and not self._latest.is_open
        is_running = self._running.is_open and self._running.choice == self._choice
        return self._running if is_after_look and is_running else self._latest

    def begin(self) -> Loop:
        last, is_alone = self._latest, self._plan.division.ranks == 1
        self._looks += last.batches == 1
        if self._looks + 1 >= _MAX_LOOKS and self._plan.seed is not None and not is_alone:
            raise ValueError(
                f"only the first batch has been taken {self._looks} times in a row, and it was the "
                "same batch: on several ranks, that does not start a new epoch, since one rank "
                "often does it alone. Keep one iterator, or call set_epoch(n) before each."
            )
        moves_on = last.batches > 1 or (last.batches == 1 and self._looks > 1 and is_alone)
        start = self._plan.start_of(last.start.epoch + 1, last.start) if moves_on else last.start
        self._latest = Loop(start, self._choice, is_open=True)
        return self._latest

    def advance(self, loop: Loop, position: int | None = None) -> None:
        """Note that the loop takes a batch."""
        loop.batches, loop.position = loop.batches + 1, position
        if loop.choice == self._choice:
            self._latest = loop
            if loop.batches > 1:
                self._running, self._looks = loop, 0

    def end(self, loop: Loop) -> None:
        """Note that the loop has asked for a batch after the last."""
        if loop.choice == self._choice:
            self.move_to(self._plan.start_of(loop.start.epoch + 1, loop.start))

    def move_to(self, start: Start) -> None:
        self._choice, self._looks = self._choice + 1, 0
        self._latest = Loop(start, self._choice)

    def set_epoch(self, epoch: int, reaches_waiting: bool = False) -> None:
        """Naming the present epoch keeps a restored position, and a running loop still counts.

        With `reaches_waiting`, this also changes a loop that is begun but has given no batch.
        """
        last = self._latest
        is_waiting = reaches_waiting and last.is_open and not last.batches
        if epoch == last.start.epoch:
            self._latest, self._looks = last if is_waiting else Loop(last.start, self._choice), 0
        elif not is_waiting:
            self.move_to(self._plan.start_of(epoch, last.start))
        # A restored loader that is cycled beside a longer one is some epochs ahead of its trainer.
        elif not (last.start.position and epoch < last.start.epoch):
            last.start, self._looks = self._plan.start_of(epoch, last.start), 0


def save_state(
    plan: EpochPlan, choices: Mapping[str, Any], workers: int, start: Start, position: int
) -> dict[str, Any]:
    """`choices` has what else decides the order: `files`, and options that the plan lacks."""
    state = {"version": _VERSION, "epoch": start.epoch, "position": position}
    state |= {
        name: value
        for name, value in _description(plan, choices, start).items()
        if value is not None or name not in _OPTIONAL_KEYS
    }
    extras: dict[str, Any] = {"lanes": _lanes(plan, workers) if plan.is_streamed(start) else None}
    if plan.is_endless:
        extras["stretch"] = list(plan.stretch(start))
    return state | extras | ({"order": 1} if start.is_old else {})


def restore_state(
    plan: EpochPlan, choices: Mapping[str, Any], workers: int, state: Mapping[str, Any]
) -> Start:
    """Where to go on, if the state was saved for the same order."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not the state of a loader")
    if state["version"] not in (1, _VERSION):
        raise ValueError(
            f"the state has version {state['version']!r}, and this release reads up to {_VERSION}"
        )
    epoch, position, stretch = state.get("epoch"), state.get("position"), state.get("stretch")
    if not (_are_integers([epoch, position]) and min(state["epoch"], state["position"]) >= 0):
        raise ValueError(f"the state's epoch and position are not counts: {epoch!r}, {position!r}")
    if not (stretch is None or (_are_integers(stretch) and stretch[0] <= stretch[1])):
        raise ValueError(f"the state's stretch is not two rising integers: {stretch!r}")
    start = Start(state["epoch"], state["position"])
    is_midway, was_streamed = start.position > 0, state.get("records") is None
    start = start._replace(
        is_old=is_midway and 1 in (state["version"], state.get("order")),
        is_streamed=is_midway and was_streamed and plan.sizes is not None and not plan.is_endless,
    )
    own = _description(plan, choices, start)
    records = own.pop("records")
    _require_same(own, state, start)
    if not was_streamed and (is_midway or records is not None):
        reason = " Raise max_cache_bytes, so that the files are copied as they were then."
        _require_same({"records": records}, state, start, reason if records is None else "")
    if is_midway and plan.is_streamed(start):
        saved = state["lanes"] if isinstance(state.get("lanes"), Mapping) else {}
        reason = " Part-way through an epoch, streamed files resume only with the same numbers."
        _require_same(_lanes(plan, workers), saved, start, reason)
    return _in_stretch(plan, start, *stretch or plan.stretch(start)) if plan.is_endless else start


def _in_stretch(plan: EpochPlan, start: Start, first: int, end: int) -> Start:
    """Go on with the very next record of the endless sequence, even if steps have a new size."""
    position = start.position
    if plan.steps_per_epoch is None:
        end = first + min(position, end - first) + plan.schedule(start).records
        return start._replace(stretch=(first, end))
    if not start.is_old:  # The epoch keeps the number of steps that it had left.
        steps = position * plan.steps_per_epoch // max(1, end - first)
        position = steps * plan.division.step_size
    first += start.position - position
    return start._replace(position=position, stretch=(first, first + plan.schedule().records))


def _description(plan: EpochPlan, choices: Mapping[str, Any], start: Start) -> dict[str, Any]:
    return {
        **choices,
        "records": None if plan.is_streamed(start) else sum(plan.sizes or ()),
        "limit": plan.limit,
        "weights": plan.weights and list(plan.weights),
        "steps_per_epoch": plan.steps_per_epoch,
        "batch_size": None if plan.lengths is None else plan.division.batch_size,
    }


def _lanes(plan: EpochPlan, workers: int) -> dict[str, Any]:
    return {
        "world_size": plan.division.ranks,
        "num_workers": workers,
        "batch_size": plan.division.batch_size,
        "drop_last": plan.division.drop_last,
        "equal_steps": plan.division.equal_steps,
    }


def _are_integers(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and list(map(type, pair)) == [int, int]


def _require_same(
    own: Mapping[str, Any], saved: Mapping[str, Any], start: Start, reason: str = ""
) -> None:
    for name, value in own.items():
        if saved.get(name) != value:
            raise ValueError(
                f"the state was saved with {name}={saved.get(name)!r}, but this loader has "
                f"{name}={value!r}.{reason} To go on with a new epoch of this loader's data, call "
                f"loader.set_epoch({start.epoch + (start.position > 0)}) in place of "
                "load_state_dict. If a trainer calls that for you, turn it off first: "
                "loader.load_state_dict = lambda state: None"
            )
