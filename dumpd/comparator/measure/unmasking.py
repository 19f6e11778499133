"""Measures rows again without what can hide their error: a common offset, or a few huge entries."""

import numpy as np

from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.sums import Sums, widened
from dumpd.store.format.dtypes import Array, as_numbers

MIN_WIDTH = 16
OFFSET_SHARE = 1 / 8
"""Rounding grows with a value's whole size, so a row without its offset still counts as this share of its size."""

_HUGE = 8
"""An entry is huge if it is within this factor of its row's largest."""
_APART = 64
"""How many times the other entries' size the largest must be."""
_HIDDEN = 4
"""How many times the other entries' norm the row's must be."""
_HIGH_PEAK = 512
_CHUNK_ELEMENTS = 2**18

SquaredRows = tuple[Array, Array]
"""Each row's squared size, and its squared difference."""


def without_offsets(sums: Sums, sizes: Array, gaps: Array, width: int) -> SquaredRows | None:
    """Measures each row without its mean. Returns None if the means are a small part of the rows."""
    if width < MIN_WIDTH or 2 * max(sums.offsets[:2]) <= max(sums.squares[:2]):
        return None
    baseline, target, centred_gaps = np.maximum(sums.row_squares - np.square(sums.row_values) / width, 0)
    centred = np.maximum(np.maximum(baseline, target), sizes * OFFSET_SHARE**2)
    return centred, np.where(np.isfinite(gaps), centred_gaps, gaps)


def without_huge_entries(sums: Sums, sizes: Array, gaps: Array, baseline: Array, target: Array) -> SquaredRows | None:
    """Measures rows without the few entries that carry nearly all their norm in both runs.

    Returns None if no row has such entries.
    """
    width, peak = target.shape[1], max(-sums.lows[0], sums.highs[0])
    if width < MIN_WIDTH or sums.scale != 1 or "c" in (baseline.dtype.kind, target.dtype.kind):
        return None
    # The sums that are at hand rule most rows out: (sum |x|)^2 / sum x^2 counts the entries that matter.
    is_suspect = gaps > 0
    if peak <= _HIGH_PEAK:
        is_suspect &= np.square(sums.row_sizes[0]) < (width / 8 + 4) * sums.row_squares[0]
    (suspects,) = is_suspect.nonzero()
    found: SquaredRows | None = None
    for start in range(0, len(suspects), step := max(1, _CHUNK_ELEMENTS // width)):
        rows = suspects[start : start + step]
        if len(rows) > 2 and sums.is_ordinary and max(baseline.itemsize, target.itemsize) <= 4:
            rows = rows[_may_hide(baseline[rows], target[rows])]
        if not len(rows):
            continue
        is_hidden, rest_sizes, rest_gaps = _rest_of(widened(baseline[rows]), widened(target[rows]), sums.is_ordinary)
        if (is_hidden := is_hidden & np.isfinite(gaps[rows])).any():
            found = found or (sizes.copy(), gaps.copy())
            found[0][rows[is_hidden]], found[1][rows[is_hidden]] = rest_sizes[is_hidden], rest_gaps[is_hidden]
    return found


def _may_hide(x: Array, y: Array) -> Array:
    """A quick test in float32, which every row passes that `_rest_of` finds huge entries in. The values are finite."""
    shared = np.abs(as_numbers(x), dtype=np.float32)
    np.minimum(shared, np.abs(as_numbers(y), dtype=np.float32), out=shared)
    shared /= np.maximum.reduce(shared, 1, keepdims=True)
    shared *= shared < 0.99 / _HUGE
    return np.asarray(~(np.einsum("ij,ij->i", shared, shared) * _APART**2 > 1.01 * shared.shape[1]))


def _rest_of(x: Array, y: Array, is_ordinary: bool) -> tuple[Array, Array, Array]:
    """Returns which rows have huge entries, and the squared size and difference of their other entries.

    It overwrites both arrays.
    """
    if not is_ordinary:
        is_special = ~(np.isfinite(x) & np.isfinite(y) & (np.maximum(x, y) > MASKED_BELOW))
        x[is_special] = y[is_special] = 0
    shared, is_hidden = np.minimum(x * x, y * y), np.zeros(len(x), bool)
    for _ in range(2):  # Huge entries come in several sizes.
        peaks = np.maximum.reduce(shared, 1)
        is_huge = shared > peaks[:, None] / _HUGE**2
        rest = np.where(is_huge, 0, shared)
        rest_sizes, counts = np.add.reduce(rest, 1), np.add.reduce(rest > 0, 1)
        hides = (rest_sizes * _HIDDEN**2 < np.add.reduce(shared, 1)) & (rest_sizes * _APART**2 < peaks * counts)
        if not np.count_nonzero(hides := hides & (counts >= MIN_WIDTH // 2)):
            break
        is_hidden |= hides
        is_huge &= hides[:, None]
        x[is_huge] = y[is_huge] = shared[is_huge] = 0
    sizes = np.maximum(np.add.reduce(x * x, 1), np.add.reduce(y * y, 1))
    return is_hidden, sizes, np.add.reduce(np.square(x - y), 1)
