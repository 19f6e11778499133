"""Measures a scale bias: whether the target is the baseline times a factor, underneath the rounding noise.

Rounding errs both ways alike, so a small but consistent factor is a sign of a bug.
"""

import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.measure.metrics import median
from dumpd.store.format.dtypes import Array

_MIN_ROWS, _MIN_WIDTH = 8, 16
_STRETCHES = (32, 64, 128)
_MAX_STRETCHES = 256
"""Among more runs of columns than this, as along a vocabulary, some would stand out by chance."""
_MAX_ELEMENTS = 2**21
_BAND_ELEMENTS = 2**17
"""So many at a time stay in the CPU's cache."""
_CERTAIN = 1e9
"""The significance of a scale that has no spread at all."""
_MEDIAN_ERROR = 1.25 * 1.48
"""The standard error of a median, in median absolute deviations."""


@dataclass(frozen=True)
class ScaleBias:
    """A factor between the two runs, and how sure it is."""

    scale: float = 0.0
    """By what fraction the target is larger."""
    significance: float = 0.0
    """How far the scale is from zero, in standard errors."""
    columns: tuple[int, int] | None = None
    """The range of columns that has this scale relative to the rest, or None if it is the whole tensor's."""


def scale_biases(baseline: Array, target: Array) -> tuple[ScaleBias, ScaleBias]:
    """Returns the bias of the whole tensor, and that of the run of columns which stands out most, such as one head."""
    # The rows of a small feature map are too short, so its last dimensions are taken together.
    widths = itertools.accumulate(reversed(target.shape[2 if target.ndim > 3 else target.ndim - 1 :]), operator.mul)
    width = next((each for each in widths if each >= _MIN_WIDTH), 0) if target.ndim > 1 else 0
    if width < _MIN_WIDTH or target.size < _MIN_ROWS * width or "c" in (baseline.dtype.kind, target.dtype.kind):
        return ScaleBias(), ScaleBias()
    stride = max(1, min(target.size // _MAX_ELEMENTS, target.size // width // (4 * _MIN_ROWS)))
    sides = baseline.reshape(-1, width)[::stride], target.reshape(-1, width)[::stride]
    with np.errstate(all="ignore"):
        sums = _ScaleSums(*sides)
        by_row, (column_sizes, column_products) = sums.row_scales, sums.columns
        if len(by_row) < _MIN_ROWS:
            return ScaleBias(), ScaleBias()
        scale, over_rows = _mean_and_significance(by_row)
        over_rows = max(over_rows, abs(float(np.sign(by_row).sum())) / math.sqrt(len(by_row)))
        rest = column_products - scale * column_sizes
        over_columns = _ratio(abs(float(column_products.sum())), math.sqrt(np.einsum("i,i", rest, rest)))
        # A rounded weight scales one column, and a rounded statistic one row. A real bias has to show across both.
        whole = ScaleBias(scale, min(over_rows, over_columns))
        return whole, _stretch(sums, _finite(column_products / column_sizes))


class _ScaleSums:
    """Sums of the baseline's squares, and of its products with the difference. Their ratio is a scale.

    Rows that are zero or not finite are left out. Each other row counts alike, so that one huge token does not decide.
    """

    def __init__(self, baseline: Array, target: Array) -> None:
        self._sides, rows = (baseline, target), max(1, _BAND_ELEMENTS // target.shape[1])
        self.columns = np.zeros((2, target.shape[1]), np.float32)
        usable, scales = [], []
        for start in range(0, len(target), rows):
            terms = _terms(baseline[start : start + rows], target[start : start + rows])
            sizes, products = np.einsum("ijk->ij", terms)
            weights = 1 / sizes
            usable.append(is_usable := np.isfinite(weights + sizes + products))
            if np.count_nonzero(is_usable) < len(is_usable):
                terms, products, weights = terms[:, is_usable], products[is_usable], weights[is_usable]
            scales.append(products * weights)
            self.columns += np.einsum("j,ijk->ik", weights, terms)
        self.row_scales, self._is_usable = np.concatenate(scales), np.concatenate(usable)
        self._all_terms = terms if len(target) <= rows else None

    def row_scales_within(self, columns: slice) -> Array:
        if self._all_terms is None:
            terms = _terms(*(side[:, columns] for side in self._sides))[:, self._is_usable]
        else:
            terms = self._all_terms[:, :, columns]
        squares, products = np.einsum("ijk->ij", terms)
        return _finite(products / squares)


def _terms(baseline: Array, target: Array) -> Array:
    """The baseline's squares, stacked on its products with the difference."""
    terms = np.empty((2, *target.shape), np.float32)
    for part, side in zip(terms, (baseline, target), strict=True):
        if side.dtype.type is np.void:  # A bfloat16 is the upper half of a float32.
            np.left_shift(side.view(np.uint16), 16, part.view(np.uint32), dtype=np.uint32)
        else:
            part[...] = side
    x, y = terms
    y -= x
    y *= x
    x *= x
    return terms


def _stretch(sums: _ScaleSums, scales: Array) -> ScaleBias:
    """Finds the run of columns whose scale stands out most. `scales` has one for each column."""
    suspects = []
    for size in (size for size in _STRETCHES if len(scales) % size == 0 and 1 < len(scales) // size <= _MAX_STRETCHES):
        groups = scales.reshape(-1, size)
        medians = _medians(groups)
        usual = median(medians) if len(medians) > 2 else min(medians.tolist(), key=abs)
        deviations = _medians(np.abs(groups - medians[:, None]))
        ratios = _finite(np.abs(medians - usual) / np.maximum(deviations, median(deviations) / 2))
        over_columns = ratios.item(at := int(ratios.argmax())) * size**0.5 / _MEDIAN_ERROR
        suspects.append((over_columns, (at * size, (at + 1) * size), medians.item(at), usual))
    best = ScaleBias()
    for over_columns, columns, scale, usual in sorted(suspects, key=lambda each: -each[0]):
        if over_columns > best.significance:
            over_rows = _mean_and_significance(sums.row_scales_within(slice(*columns)) - usual)[1]
            if (significance := min(over_columns, over_rows)) > best.significance:
                best = ScaleBias(scale - usual, significance, columns)
    return best


def _mean_and_significance(values: Array) -> tuple[float, float]:
    """The significance is the mean's distance from zero, in standard errors."""
    rest = values - (mean := float(np.add.reduce(values)) / len(values))
    return mean, _ratio(abs(mean) * len(values), math.sqrt(np.einsum("i,i", rest, rest)))


def _ratio(numerator: float, denominator: float) -> float:
    return min(numerator / denominator, _CERTAIN) if denominator > 0 else _CERTAIN * (numerator > 0)


def _finite(values: Array) -> Array:
    """numpy's `nan_to_num` costs more than all the rest for a short array, so it runs only where it has work."""
    return values if math.isfinite(np.add.reduce(values)) else np.nan_to_num(values, posinf=_CERTAIN, neginf=-_CERTAIN)


def _medians(rows: Array) -> Array:
    """The median of each row, whose length must be even. numpy's own takes several times as long."""
    ordered, half = rows.copy(), rows.shape[1] // 2
    ordered.sort()
    return np.asarray((ordered[:, half - 1] + ordered[:, half]) / 2)
