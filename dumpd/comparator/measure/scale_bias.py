"""Measures how far a difference leans one way: whether the target is the baseline scaled, under the noise."""

import itertools
import operator
from dataclasses import dataclass

import numpy as np

from dumpd.store.format.dtypes import Array, as_numbers

_MIN_ROWS, _MIN_WIDTH = 8, 16
_STRETCHES = (32, 64, 128)
_MAX_STRETCHES = 256
"""Among more, as along a vocabulary, some stand out by chance."""
_MAX_ELEMENTS = 2**21
_MEDIAN_ERROR = 1.25 * 1.48
"""The standard error of a median, in median absolute deviations."""


@dataclass(frozen=True)
class ScaleBias:
    scale: float = 0.0
    """By what fraction the target is larger."""
    significance: float = 0.0
    """In standard errors."""
    columns: tuple[int, int] | None = None
    """Where it is only these, against the rest."""


def scale_biases(baseline: Array, target: Array) -> tuple[ScaleBias, ScaleBias]:
    """Of the whole, and of the stretch of columns that stands out most."""
    # The rows of a small feature map are too short, so its last dimensions are taken together.
    widths = itertools.accumulate(reversed(target.shape[2 if target.ndim > 3 else target.ndim - 1 :]), operator.mul)
    width = next((each for each in widths if each >= _MIN_WIDTH), 0) if target.ndim > 1 else 0
    if width < _MIN_WIDTH or target.size < _MIN_ROWS * width or "c" in (baseline.dtype.kind, target.dtype.kind):
        return ScaleBias(), ScaleBias()
    stride = max(1, min(target.size // _MAX_ELEMENTS, target.size // width // (4 * _MIN_ROWS)))
    with np.errstate(all="ignore"):
        x, y = (as_numbers(side.reshape(-1, width)[::stride]).astype(np.float32) for side in (baseline, target))
        y -= x
        products, squares = np.multiply(y, x, out=y), np.square(x, out=x)
        sizes = squares.sum(axis=1)
        is_usable = (sizes > 0) & np.isfinite(sizes) & np.isfinite(products.sum(axis=1))
        if is_usable.sum() < _MIN_ROWS:
            return ScaleBias(), ScaleBias()
        # Every token counts alike, so that a huge one does not decide.
        if not is_usable.all():
            squares, products, sizes = squares[is_usable], products[is_usable], sizes[is_usable]
        squares /= sizes[:, None]
        products /= sizes[:, None]
        by_row, column_sizes, column_products = products.sum(axis=1), squares.sum(axis=0), products.sum(axis=0)
        scale = float(by_row.mean())
        # A rounded weight leans one column, and a rounded statistic one row. It has to show across both.
        over_rows = max(abs(scale) * len(by_row) ** 0.5 / by_row.std(), abs(np.sign(by_row).sum()) / len(by_row) ** 0.5)
        over_columns = abs(column_products.sum()) / np.linalg.norm(column_products - scale * column_sizes)
        whole = ScaleBias(scale, float(np.nan_to_num(min(over_rows, over_columns))))
        return whole, _stretch(products, squares, np.nan_to_num(column_products / column_sizes))


def _stretch(products: Array, squares: Array, scales: Array) -> ScaleBias:
    """`scales` are each column's."""
    best = ScaleBias()
    for size in (size for size in _STRETCHES if len(scales) % size == 0 and 1 < len(scales) // size <= _MAX_STRETCHES):
        groups = scales.reshape(-1, size)
        medians = _medians(groups)
        usual = _medians(medians) if len(medians) > 2 else min(medians, key=abs)
        deviations = _medians(np.abs(groups - medians[:, None]))
        errors = np.maximum(deviations, _medians(deviations) / 2) * _MEDIAN_ERROR / size**0.5
        over_columns = np.nan_to_num(np.abs(medians - usual) / errors, posinf=1e9)
        at = int(over_columns.argmax())
        columns = slice(at * size, (at + 1) * size)
        by_row = np.nan_to_num(products[:, columns].sum(axis=1) / squares[:, columns].sum(axis=1)) - usual
        over_rows = np.nan_to_num(abs(by_row.mean()) * len(by_row) ** 0.5 / by_row.std())
        if (significance := float(min(over_columns[at], over_rows))) > best.significance:
            best = ScaleBias(float(medians[at] - usual), significance, (columns.start, columns.stop))
    return best


def _medians(values: Array) -> Array:
    """Along the last dimension. numpy's own takes several times as long."""
    ordered, count = np.sort(values), values.shape[-1]
    return np.asarray((ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2)
