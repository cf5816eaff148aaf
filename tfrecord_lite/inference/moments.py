"""A mean and a standard deviation that can be computed block by block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..schema.dtypes import Array


@dataclass(frozen=True, eq=False)
class Moments:
    """The finite numbers at each position of some vectors. Scalars are vectors of size 1.

    Attributes:
        origin: What `offsets` are measured from. A float64 cannot tell neighbouring int64s apart
            above 2**53, as with times in nanoseconds, but it can tell their distances from this.
        counts: How many numbers each position has.
        offsets: Their means, less `origin`.
        squares: The sums of their squared distances from the mean. Sums of plain squares would
            cancel to noise where the mean is far larger than the spread.
    """

    origin: int
    counts: Array
    offsets: Array
    squares: Array

    @classmethod
    def of(cls, rows: Array) -> Moments:
        """The moments of the columns of an int64 or float32 matrix that is not empty."""
        is_finite = np.isfinite(rows)
        if rows.dtype.kind == "f":
            return _combined(0, is_finite, np.where(is_finite, rows, 0).astype(np.float64), 0.0)
        # With the origin at the point of their range that is nearest zero, nothing overflows.
        origin = min(max(0, int(rows.min())), int(rows.max()))
        return _combined(origin, is_finite, (rows - origin).astype(np.float64), 0.0)

    @property
    def mean(self) -> Array:
        """The mean at each position, or NaN where there are no finite numbers."""
        return np.where(self.counts, float(self.origin) + self.offsets, np.nan)

    @property
    def std(self) -> Array:
        """The same for the standard deviation, which divides by the count as `np.std` does."""
        return np.sqrt(self.squares / np.where(self.counts, self.counts, np.nan))

    def pooled(self) -> Moments:
        """The moments of all the positions together."""
        return _combined(
            self.origin, self.counts[:, None], self.offsets[:, None], self.squares[:, None]
        )

    def merged(self, other: Moments) -> Moments:
        """The moments of both sets of vectors, which are pooled if their sizes differ."""
        parts = [self, other]
        if len(self.counts) != len(other.counts):
            parts = [part.pooled() for part in parts]
        origin = min(self.origin, other.origin, key=abs)
        return _combined(
            origin,
            np.array([part.counts for part in parts]),
            np.array([part.offsets + float(part.origin - origin) for part in parts]),
            np.array([part.squares for part in parts]),
        )


def _combined(origin: int, counts: Array, offsets: Array, squares: Any) -> Moments:
    """The moments of groups of numbers, from those of each group along the first axis."""
    total = counts.sum(axis=0)
    offset = (counts * offsets).sum(axis=0) / np.maximum(total, 1)
    return Moments(origin, total, offset, (squares + counts * (offsets - offset) ** 2).sum(axis=0))
