"""Measures rows again without what can hide their error: a common offset, or a few huge entries."""

import numpy as np

from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.sums import Sums, widened
from dumpd.store.format.dtypes import Array

MIN_WIDTH = 16
OFFSET_SHARE = 1 / 8
"""Rounding goes with the values' whole size, so an offset still counts for this much of it."""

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
    """None where the rows' means are a small part of them."""
    if width < MIN_WIDTH or 2 * max(sums.offsets[:2]) <= max(sums.squares[:2]):
        return None
    baseline, target, centred_gaps = np.maximum(sums.row_squares - np.square(sums.row_values) / width, 0)
    centred = np.maximum(np.maximum(baseline, target), sizes * OFFSET_SHARE**2)
    return centred, np.where(np.isfinite(gaps), centred_gaps, gaps)


def without_huge_entries(sums: Sums, sizes: Array, gaps: Array, baseline: Array, target: Array) -> SquaredRows | None:
    """None where no row has entries that carry nearly all of its norm in both runs."""
    width, peak = target.shape[1], max(-sums.lows[0], sums.highs[0])
    if width < MIN_WIDTH or sums.scale != 1 or "c" in (baseline.dtype.kind, target.dtype.kind):
        return None
    # The sums that are at hand rule most rows out: (sum |x|)^2 / sum x^2 counts the entries that matter.
    is_peaked = np.square(sums.row_sizes[0]) < (width / 8 + 4) * sums.row_squares[0]
    suspects = np.flatnonzero((gaps > 0) & (is_peaked | (peak > _HIGH_PEAK)))
    found: SquaredRows | None = None
    for start in range(0, len(suspects), step := max(1, _CHUNK_ELEMENTS // width)):
        rows = suspects[start : start + step]
        is_hidden, rest_sizes, rest_gaps = _rest_of(widened(baseline[rows]), widened(target[rows]))
        if (is_hidden := is_hidden & np.isfinite(gaps[rows])).any():
            found = found or (sizes.copy(), gaps.copy())
            found[0][rows[is_hidden]], found[1][rows[is_hidden]] = rest_sizes[is_hidden], rest_gaps[is_hidden]
    return found


def _rest_of(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """Which rows have huge entries; and the squared size and difference of their other entries."""
    is_kept = np.isfinite(x) & np.isfinite(y) & (np.maximum(x, y) > MASKED_BELOW)
    shared = np.where(is_kept, np.minimum(x * x, y * y), 0)
    is_hidden = np.zeros(len(x), bool)
    for _ in range(2):  # Huge entries come in several sizes.
        peaks = shared.max(axis=1)
        is_huge = shared * _HUGE**2 > peaks[:, None]
        rest = np.where(is_huge, 0, shared)
        rest_sizes, counts = rest.sum(axis=1), np.count_nonzero(rest, axis=1)
        hides = (rest_sizes * _HIDDEN**2 < shared.sum(axis=1)) & (rest_sizes * _APART**2 < peaks * counts)
        if not (hides := hides & (counts >= MIN_WIDTH // 2)).any():
            break
        is_hidden |= hides
        is_kept[hides] &= ~is_huge[hides]
        shared[hides] = rest[hides]
    x, y = np.where(is_kept, x, 0), np.where(is_kept, y, 0)
    return is_hidden, np.maximum(np.square(x).sum(axis=1), np.square(y).sum(axis=1)), np.square(x - y).sum(axis=1)
