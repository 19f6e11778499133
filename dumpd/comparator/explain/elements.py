"""Takes a second pass over a tensor, for the spread of its errors and its worst elements."""

import math

import numpy as np

from dumpd.comparator.measure.metrics import widened
from dumpd.store.format.dtypes import Array, as_numbers

DECADES = range(-9, 2)
"""A histogram has a bin for equal elements, one that ends at each of these powers of ten, and one for the rest."""

_WORST = 5
_BAND_ELEMENTS = 2**17
_THUMBNAIL_SIDE = 128


def spread_of(baseline: Array, target: Array, size: float) -> tuple[list[int], list[tuple[int, ...]]]:
    """Returns the histogram of the errors, as shares of `size`, and the indices of the worst elements."""
    bounds = size * np.array([0.0, *(10.0**power for power in DECADES)])
    histogram, worst = np.zeros(len(bounds) + 1, np.int64), list[tuple[float, int]]()
    left, right = baseline.reshape(-1), target.reshape(-1)
    for start in range(0, right.size, _BAND_ELEMENTS):
        errors = _errors(left[start : start + _BAND_ELEMENTS], right[start : start + _BAND_ELEMENTS])
        histogram += np.bincount(np.searchsorted(bounds, errors), minlength=len(histogram))
        larger = np.flatnonzero(errors > (-worst[-1][0] if len(worst) == _WORST else 0))
        if len(larger) > _WORST:
            larger = larger[errors[larger] >= np.partition(errors[larger], -_WORST)[-_WORST]]
        largest = larger[np.argsort(-errors[larger], kind="stable")[:_WORST]].tolist()
        worst = sorted([*worst, *((-errors[at], start + at) for at in largest)])[:_WORST]
    return histogram.tolist(), [tuple(map(int, np.unravel_index(at, target.shape))) for _, at in worst]


def text_at(array: Array, index: tuple[int, ...]) -> str:
    """As text, since it may be NaN."""
    plain = as_numbers(array[tuple(slice(at, at + 1) for at in index)].reshape(1)).item()
    return f"{plain:.9g}" if isinstance(plain, float) else str(plain)


def thumbnails_of(baseline: Array, target: Array) -> list[list[list[float]]]:
    """Small pictures of the baseline, the target and their difference."""
    return [_thumbnail(widened(each)) for each in (baseline, target, _errors(baseline, target))]


def _errors(baseline: Array, target: Array) -> Array:
    """Each element's absolute error.

    It is infinite where only one side is NaN or Inf, and 0 where both have the same.
    """
    left, right = widened(baseline), widened(target)
    errors = np.abs(left - right)
    errors = np.where((left == right) | ((left != left) & (right != right)), 0, errors)
    return np.asarray(np.where(errors != errors, np.inf, errors))


def _thumbnail(values: Array) -> list[list[float]]:
    """Each cell is the element of its block that is furthest from 0."""
    grid = np.abs(values) if values.dtype.kind == "c" else values
    grid = np.nan_to_num(grid.reshape(-1, grid.shape[-1] if grid.ndim else 1).astype(np.float32))
    for axis in (0, 1):
        starts = np.arange(0, grid.shape[axis], math.ceil(grid.shape[axis] / _THUMBNAIL_SIDE))
        low, high = np.minimum.reduceat(grid, starts, axis), np.maximum.reduceat(grid, starts, axis)
        grid = np.where(-low > high, low, high)
    return list(grid.tolist())
