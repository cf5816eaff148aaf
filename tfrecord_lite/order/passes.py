"""Which epoch a loop over a loader gets, when the user does not say.

A *pass* here is one such loop. It moves the loader to the next epoch, whether it ends or is left
early. A *look* is a pass that takes only its first batch, as `next(iter(loader))` does.
"""

from __future__ import annotations

from dataclasses import dataclass

from .epochs import EpochPlan, Start

_MAX_LOOKS = 10


@dataclass(eq=False)
class Pass:
    """One loop over a loader.

    Attributes:
        choice: Which choice of an epoch it follows. After a later choice, it no longer counts.
        batches: How many the loop has taken.
        position: Where the last of them ended, or None before the first.
        is_open: Whether the loop can still take batches from it.
    """

    start: Start
    choice: int
    batches: int = 0
    position: int | None = None
    is_open: bool = False


class Passes:
    """Follows the passes over one loader."""

    def __init__(self, plan: EpochPlan) -> None:
        self._plan, self._choice, self._looks = plan, 0, 0
        # The pass that was begun or used last, and the last that was more than a look.
        self._latest = self._running = Pass(Start(), 0)

    def __getstate__(self) -> dict[str, object]:
        """A copy has no loop that could go on."""
        return vars(self) | {"_running": Pass(Start(), -1)}

    @property
    def present(self) -> Pass:
        """The pass whose place a saved state has. After a look inside a loop, the loop's."""
        is_after_look = self._latest.batches == 1 and not self._latest.is_open
        is_running = self._running.is_open and self._running.choice == self._choice
        return self._running if is_after_look and is_running else self._latest

    def begin(self) -> Pass:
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
        self._latest = Pass(start, self._choice, is_open=True)
        return self._latest

    def advance(self, this: Pass, position: int | None = None) -> None:
        """Note that the loop takes a batch."""
        this.batches, this.position = this.batches + 1, position
        if this.choice == self._choice:
            self._latest = this
            if this.batches > 1:
                self._running, self._looks = this, 0

    def end(self, this: Pass) -> None:
        """Note that the loop has asked for a batch after the last."""
        if this.choice == self._choice:
            self.move_to(self._plan.start_of(this.start.epoch + 1, this.start))

    def move_to(self, start: Start) -> None:
        self._choice, self._looks = self._choice + 1, 0
        self._latest = Pass(start, self._choice)

    def set_epoch(self, epoch: int, reaches_waiting: bool = False) -> None:
        """Naming the present epoch keeps a restored position, and a running pass still counts.

        With `reaches_waiting`, this also changes a pass that is begun but has given no batch.
        """
        last = self._latest
        is_waiting = reaches_waiting and last.is_open and not last.batches
        if epoch == last.start.epoch:
            self._latest, self._looks = last if is_waiting else Pass(last.start, self._choice), 0
        elif not is_waiting:
            self.move_to(self._plan.start_of(epoch, last.start))
        # A restored loader that is cycled beside a longer one is some epochs ahead of its trainer.
        elif not (last.start.position and epoch < last.start.epoch):
            last.start, self._looks = self._plan.start_of(epoch, last.start), 0
