"""What each statistic means, as plain code. The agent works out the same figures on the tensor's device."""

import functools
import math

import numpy as np

from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Entry, Statistics

ROW = 1024
"""For the fingerprint, a tensor's elements are laid out in rows of this length."""


@functools.lru_cache(maxsize=32)
def weights(start: int, count: int) -> Array:
    """Fixed numbers that look random, with a mean square of 1 and none near 0. SplitMix64 of their positions."""
    bits = np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    even = (bits >> np.uint64(41)).astype(np.float64) / 2**22 - 1
    return ((even + np.copysign(0.5, even)) * math.sqrt(12 / 13)).astype(np.float32)


def statistics_of(array: Array) -> Statistics:
    """A complex number counts as its two parts."""
    flat = np.ascontiguousarray(array).reshape(-1)
    with np.errstate(all="ignore"):
        values = (flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat).astype(np.float64)
    is_finite = np.isfinite(values)
    counts = [int(np.count_nonzero(found)) for found in (np.isnan(values), np.isinf(values), values == -np.inf)]
    if not is_finite.any():
        return Statistics(None, None, None, None, 0.0, None, *counts)
    finite = values[is_finite]
    low, high = float(finite.min()), float(finite.max())
    # Scaling keeps the squares from overflowing or underflowing. A power of two adds no rounding.
    scale = math.ldexp(0.5, math.frexp(max(-low, high))[1])
    rows = np.zeros(-(-values.size // ROW) * ROW)
    rows[: values.size][is_finite] = finite / scale
    fingerprint = weights(ROW, rows.size // ROW) @ (rows.reshape(-1, ROW) @ weights(0, ROW))
    mean, norm = float(rows.sum()) / finite.size * scale, math.sqrt(rows @ rows) * scale
    zeros = int(np.count_nonzero(values == 0)) / values.size
    return Statistics(low, high, mean, within_range(norm), zeros, within_range(float(fingerprint) * scale), *counts)


def count_of(entry: Entry) -> int:
    """How many numbers its statistics are of."""
    return math.prod(entry.shape) * (2 if (entry.dtype or "").startswith("complex") else 1)


def deviation(stats: Statistics, count: int) -> float | None:
    """The standard deviation, to within about a thousandth of the mean."""
    if stats.norm is None or stats.mean is None:
        return None
    size, mean = stats.norm / math.sqrt(count - stats.nan - stats.inf), abs(stats.mean)
    return 0.0 if stats.min == stats.max else within_range(math.sqrt(max(0.0, size - mean)) * math.sqrt(size + mean))


def within_range(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None
