"""Does the work of `Bands` in one compiled pass, and in float64, for the dtypes that models compute in."""

import functools
import math

import numpy as np

from dumpd import kernels
from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.store.format.dtypes import BFLOAT16_BITS, Array


def can_fuse(baseline: Array, target: Array) -> bool:
    return kernels.pair_sums is not None and None not in (format_of(baseline.dtype), format_of(target.dtype))


class FusedBands:
    """Has the interface of `Bands`, and calls the compiled kernel for each band."""

    def __init__(self, baseline: Array, target: Array) -> None:
        self._sides = baseline, target
        self._sums = np.zeros((len(target), 3, 3))
        self.lows, self.highs = [math.inf] * 2, [-math.inf] * 2
        self.largest_gap, self.largest_gap_at = 0.0, 0

    def add(self, band: slice) -> bool:
        """Adds the next band. Returns False, and adds nothing, if it has a value that is masked or not finite."""
        assert kernels.pair_sums is not None
        (baseline, target), sums = self._sides, self._sums[band]
        x = np.ascontiguousarray(baseline[band])
        y = x if baseline is target else np.ascontiguousarray(target[band])
        found = kernels.pair_sums(x, format_of(x.dtype) or 0, y, format_of(y.dtype) or 0, sums)
        if found is None or min(found[0]) <= MASKED_BELOW:
            sums[...] = 0
            return False
        lows, highs, gap, at = found
        self.lows, self.highs = list(map(min, self.lows, lows)), list(map(max, self.highs, highs))
        if gap > self.largest_gap:
            self.largest_gap, self.largest_gap_at = gap, band.start * target.shape[1] + at
        return True

    def by_row(self) -> Array:
        return np.ascontiguousarray(self._sums.transpose(1, 2, 0))


@functools.cache
def format_of(dtype: np.dtype[np.generic]) -> int | None:
    """The kernel's number for a dtype, or None for one that it cannot read."""
    return kernels.FORMATS.get("bfloat16" if dtype.type is BFLOAT16_BITS.type else dtype.name)
