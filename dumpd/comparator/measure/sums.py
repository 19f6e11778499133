"""Goes once through two arrays of rows, and keeps the sums from which all their figures follow."""

import math

import numpy as np

from dumpd.comparator.measure.bands import MASKED_BELOW, Bands
from dumpd.comparator.measure.fused_bands import FusedBands, can_fuse
from dumpd.store.format.dtypes import Array, as_numbers, is_exact, lowest

_BAND_ELEMENTS = 2**16
_MIN_NARROW_ELEMENTS = 2**14
"""For fewer elements than this, summing in float32 saves no time."""
_MIN_NARROW_SQUARES = 1e-25
_MAX_NARROW_MEAN = 0.9
"""If the squared mean is more than this share of the mean square, float32 loses the standard deviation."""
_MAX_NARROW_RATIO = 16
"""If one side is this many times the other, float32 loses the cosine and the target's mean."""


def sums_of(baseline: Array, target: Array) -> "Sums":
    """Sums two arrays of rows. Pass one array twice for two that are equal bit for bit.

    Without the compiled kernel, numpy sums in float32, and again in float64 if that has lost digits.
    """
    is_narrow = target.size >= _MIN_NARROW_ELEMENTS and max(baseline.itemsize, target.itemsize) <= 4
    if is_narrow and not can_fuse(baseline, target):
        found = Sums(baseline, target, np.float32)
        if not found.has_lost_digits():
            return found
    return Sums(baseline, target, np.float64)


class Sums:
    """The sums over two arrays of rows, in units of `scale`.

    An attribute with three parts has them for the baseline, the target and their difference. One with two has them for
    the two sides.
    """

    def __init__(self, baseline: Array, target: Array, dtype: type[np.floating]) -> None:
        self._baseline, self._target, (rows, self._width) = baseline, target, target.shape
        self.scale = _scale(baseline, target)
        self.counts, self.lows, self.highs = [target.size] * 2, [math.inf] * 2, [-math.inf] * 2
        """These three are of the finite elements."""
        self.nans, self.infs = [0, 0], [0, 0]
        self.largest_gap, self.largest_gap_at = 0.0, 0
        self.mismatches = 0
        self.mismatched_rows: Array | None = None
        band_rows = max(1, _BAND_ELEMENTS // self._width)
        bands, unusual = self._bands(band_rows, dtype), []
        for start in range(0, rows, band_rows):
            band = slice(start, start + band_rows)
            if not (bands and bands.add(band)):
                unusual.append(band)
        if bands:
            self.lows, self.highs = bands.lows, bands.highs
            self.largest_gap, self.largest_gap_at = bands.largest_gap, bands.largest_gap_at
        self.is_ordinary = not unusual
        """Whether all values are finite floats, and none is masked."""
        self._by_row = by_row = bands.by_row() if bands else np.zeros((3, 3, rows))
        self.row_squares: Array = by_row[0].copy() if unusual else by_row[0]
        """Each row's sum of squares, without its masked entries."""
        self.row_values: Array = by_row[1]
        self.row_sizes: Array = by_row[2]
        """These two are 0 for a row in a band that has a masked value, or one that is not finite."""
        totals = np.zeros((5, 3))
        np.add.reduce(by_row, -1, out=totals[:3])
        totals[3] = np.add.reduce(np.square(by_row[1]), -1) / self._width
        for band in unusual:
            totals += self._add_unusual(band)
        self.squares, self.values, self.sizes, self.offsets, self.masked_squares = totals.tolist()
        """`offsets` is the part of `squares` that the rows' means account for."""

    def has_lost_digits(self) -> bool:
        """Whether summing the ordinary bands in float32 may have lost digits that the figures need."""
        squares, _, sizes = self._by_row
        if not sizes.any():
            return False
        has_underflowed = bool(((squares < _MIN_NARROW_SQUARES) & (sizes > 0)).any())
        is_near_its_mean = any(
            self.values[side] ** 2 > _MAX_NARROW_MEAN * self.squares[side] * self.counts[side] for side in (0, 1)
        )
        totals = sizes[:2].sum(axis=1).tolist()
        are_unlike = any(max(both) > _MAX_NARROW_RATIO * min(both) for both in (self.squares[:2], totals))
        return has_underflowed or is_near_its_mean or are_unlike

    def _bands(self, band_rows: int, dtype: type[np.floating]) -> Bands | FusedBands | None:
        baseline, target = self._baseline, self._target
        if can_fuse(baseline, target):
            return FusedBands(baseline, target)
        sides = (target,) if baseline is target else (baseline, target)
        are_floats = all(side.dtype.kind in "fV" for side in sides) and self.scale == 1
        return Bands(sides, band_rows, dtype) if are_floats else None

    def _note(self, start: int, lows: list[float], highs: list[float], at: int, gap: float) -> None:
        self.lows, self.highs = list(map(min, self.lows, lows)), list(map(max, self.highs, highs))
        at += start * self._width
        if gap > self.largest_gap or (gap == self.largest_gap and at < self.largest_gap_at):
            self.largest_gap, self.largest_gap_at = gap, at

    def _add_unusual(self, band: slice) -> Array:
        """Sums a band that may hold any values, in float64. Returns what it adds to the totals."""
        x, y, masked, special, mismatched = self._comparable(self._baseline[band], self._target[band])
        if mismatched is not None and (count := int(mismatched.sum())):
            self.mismatches += count
            if self.mismatched_rows is None:
                self.mismatched_rows = np.zeros(len(self._target), bool)
            self.mismatched_rows[band] = mismatched.any(axis=1)
        if self.scale != 1.0:
            x, y = x / self.scale, y / self.scale
        gap = np.abs(x - y)
        if special is None and mismatched is not None:
            gap = np.maximum(gap, mismatched)  # Above 2^53 a float cannot tell neighbours apart.
        totals, lows, highs = np.zeros((5, 3)), [], []
        for index, part in enumerate((x, y, gap)):
            sizes = gap if part is gap else np.abs(part)
            values = sizes if part.dtype.kind == "c" else part
            totals[1:3, index] = values.sum(), sizes.sum()
            if part is not gap:
                finite = values if special is None else values[~special]
                self.counts[index] -= values.size - finite.size
                lows.append(float(finite.min(initial=math.inf)))
                highs.append(float(finite.max(initial=-math.inf)))
            if masked is not None:
                totals[4, index] = np.square(sizes[masked]).sum()
                sizes = np.where(masked, 0.0, sizes)
            self.row_squares[index, band] = np.einsum("ij,ij->i", sizes, sizes)
            totals[0, index] = self.row_squares[index, band].sum()
        if masked is None:
            sums = x.sum(axis=1), y.sum(axis=1)
            totals[3] = [np.square(np.abs(each)).sum() / self._width for each in (*sums, sums[0] - sums[1])]
        self._note(band.start, lows, highs, at := int(gap.argmax()), float(gap.flat[at]))
        return totals

    def _comparable(
        self, baseline: Array, target: Array
    ) -> tuple[Array, Array, Array | None, Array | None, Array | None]:
        """Returns both sides as finite float64.

        Three masks follow: the entries that are masked, those that were not finite, and those that differ whatever the
        limit.
        """
        x, y = widened(baseline), widened(target)
        if is_exact(baseline) and is_exact(target):
            return x, y, None, None, baseline != target
        is_real = x.dtype.kind == y.dtype.kind == "f"
        if is_real and x.min() > MASKED_BELOW and y.min() > MASKED_BELOW and x.max() < np.inf and y.max() < np.inf:
            return x, y, None, None, None
        for side, values in enumerate((x, y)):
            self.nans[side] += int(np.isnan(values).sum())
            self.infs[side] += int(np.isinf(values).sum())
        special = ~(np.isfinite(x) & np.isfinite(y))
        agreeing = (x == y) | (np.isnan(x) & np.isnan(y))
        if is_real:
            # Each dtype's lowest value stands for minus infinity.
            is_lowest = (x <= _lowest(baseline)) & (y <= _lowest(target))
            special, agreeing = special | is_lowest, agreeing | is_lowest
        x[special] = y[special] = 0
        return x, y, (x < MASKED_BELOW) & (y < MASKED_BELOW) if is_real else None, special, special & ~agreeing


def widened(array: Array) -> Array:
    return as_numbers(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _lowest(array: Array) -> float:
    return -math.inf if is_exact(array) else min(MASKED_BELOW, lowest(array.dtype) * 0.99)


def _scale(*sides: Array) -> float:
    """A power of two that keeps the squares of 64-bit floats within range."""
    largest = 0.0
    for side in sides:
        if side.dtype.char in "dD":
            sizes = np.abs(side)
            counted = np.isfinite(sizes) & (side.real > _lowest(side.real))
            largest = max(largest, float(sizes.max(initial=0.0, where=counted)))
    return 1.0 if 1e-100 < largest < 1e100 or not largest else math.ldexp(1.0, math.frexp(largest)[1] - 1)
