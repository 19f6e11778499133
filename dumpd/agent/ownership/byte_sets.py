"""Sets of a storage's bytes. They are kept as runs, since a flag for each byte would be as large as the storage."""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dumpd.agent.ownership.extents import Extent
from dumpd.agent.ownership.marks import Flags

Offsets = NDArray[np.int64]


class Runs(NamedTuple):
    """Stretches of bytes that have one length."""

    starts: Offsets
    length: int

    @classmethod
    def of(cls, tensor: Tensor, without: Container[int] = ()) -> "Runs":
        """A view's bytes, at the first index of each axis in `without`."""
        start, axes = Extent.of(tensor, without)
        length = axes.pop()[1] if axes and axes[-1][0] == 1 else 1
        starts = np.array([start], np.int64)
        for step, count in axes:
            starts = np.add.outer(starts, step * np.arange(count)).ravel()
        return cls(starts, length)

    def at_each(self, offsets: Offsets) -> "Runs":
        return Runs(np.add.outer(offsets.ravel(), self.starts).ravel(), self.length)


class ByteSet(NamedTuple):
    """Sorted runs that do not touch. The first lies before the storage, so that every search finds one."""

    starts: Offsets
    ends: Offsets

    @classmethod
    def below(cls, end: int) -> "ByteSet":
        return cls(np.array([-1], np.int64), np.array([end], np.int64))

    def joined(self, runs: Runs) -> "ByteSet":
        starts = np.concatenate([self.starts, runs.starts])
        order = starts.argsort(kind="stable")
        starts, ends = starts[order], np.concatenate([self.ends, runs.starts + runs.length])[order]
        ends = np.maximum.accumulate(ends)
        is_gap = starts[1:] > ends[:-1]
        return ByteSet(starts[np.append(True, is_gap)], ends[np.append(is_gap, True)])

    def holds(self, runs: Runs) -> Flags:
        """For each run, whether it has all of its bytes."""
        return np.asarray(self.ends[self.starts.searchsorted(runs.starts, "right") - 1] >= runs.starts + runs.length)

    def touches(self, runs: Runs) -> bool:
        return bool((self.ends[self.starts.searchsorted(runs.starts + runs.length) - 1] > runs.starts).any())

    def holds_all_below(self, end: int) -> bool:
        return bool(self.ends[0] >= end)
