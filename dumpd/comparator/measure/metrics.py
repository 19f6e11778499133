"""How far apart two arrays of one shape are. A row is a run along the last dimension, which is usually a token."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.sums import Sums, sums_of
from dumpd.comparator.measure.sums import widened as widened
from dumpd.comparator.model.records import Stats
from dumpd.store.dtypes import Array, as_numbers, is_exact

_MIN_CENTRED_WIDTH = 16
_OFFSET_SHARE = 1 / 8
_NO_TOKENS, _NO_FIGURES = np.zeros(0, np.int32), np.zeros(0, np.float32)


@dataclass
class Measure:
    exact: bool
    """Whether these are integers or bools."""
    rel_l2: float = 0.0
    centred_l2: float = 0.0
    """The same with each row's mean taken off. A large common offset, as logits have, would hide the rest."""
    rel_diff: float = 0.0
    cosine: float = 1.0
    max_abs: float = 0.0
    mean_abs: float = 0.0
    worst_index: int = 0
    worst_values: tuple[float, float] = (0.0, 0.0)
    worst_row: float = 0.0
    worst_token: float = 0.0
    """The largest of `token_errors`, or the worst row's where no tokens are known."""
    typical: float = 0.0
    """The relative L2 error of the median token, or row."""
    rows: int = 0
    """How many tokens, or rows, that is the median of."""
    size: float = 0.0
    """The root mean square of the median row."""
    mismatches: int = 0
    nans: list[int] = field(default_factory=lambda: [0, 0])
    infs: list[int] = field(default_factory=lambda: [0, 0])
    stats: list[Stats | None] = field(default_factory=lambda: [None, None])
    tokens: Array = field(default_factory=lambda: _NO_TOKENS)
    token_errors: Array = field(default_factory=lambda: _NO_FIGURES)
    """The relative L2 error of each of `tokens`, infinite where it has a mismatch."""
    token_sizes: Array = field(default_factory=lambda: _NO_FIGURES)
    """The norms that those are relative to."""

    @property
    def error(self) -> float:
        return max(self.rel_l2, self.centred_l2)

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers send one for each pair, and arrays pickle several times more slowly than their bytes."""
        *figures, tokens, errors, sizes = vars(self).values()
        return _unpickled, (figures, tokens.tobytes(), errors.tobytes(), sizes.tobytes())


def _unpickled(figures: list[Any], *arrays: bytes) -> Measure:
    found = Measure(*figures)
    found.tokens, found.token_errors, found.token_sizes = map(np.frombuffer, arrays, (np.int32, np.float32, np.float32))
    return found


def measure(baseline: Array, target: Array, tokens: Array | None = None) -> Measure:
    """`tokens` broadcasts against the arrays, and numbers the token of each element.

    For two that are equal bit for bit, pass one array twice: then no difference is taken.
    """
    baseline, target = _as_same_kind_of_mask(baseline, target), _as_same_kind_of_mask(target, baseline)
    result = Measure(exact=is_exact(baseline) and is_exact(target))
    if not target.size:
        return result
    last = max((dim for dim, size in enumerate(target.shape) if size > 1), default=None)
    width = 1 if last is None else target.shape[last]
    with np.errstate(all="ignore"):
        sides = _as_rows(baseline, target, width)
        sums = sums_of(*sides)
        _set_whole_figures(result, sums, *sides)
        rows = tokenwise = _Errors(*_sizes_and_gaps(sums), is_image=target.ndim >= 4)
        result.worst_row = result.worst_token = rows.worst()
        result.size = math.sqrt(rows.median_size / width)
        if tokens is not None:
            sizes, gaps = rows.sizes, rows.gaps
            if last is not None and tokens.shape[last] > 1:
                (sizes, gaps), width = _sizes_and_gaps(sums_of(*_as_rows(baseline, target, 1))), 1
            has_one_each = tokens.size == len(sizes)
            of_row = tokens.reshape(-1) if has_one_each else np.broadcast_to(tokens, target.shape).flat[::width]
            result.tokens = of_row.astype(np.int32)
            if not has_one_each or np.count_nonzero(of_row[1:] <= of_row[:-1]):
                result.tokens, index = np.unique(result.tokens, return_inverse=True)
                sizes, gaps = (np.bincount(index, each) for each in (sizes, gaps))
            if sizes is not rows.sizes or target.ndim >= 4:
                tokenwise = _Errors(sizes, gaps)
            result.token_errors = tokenwise.errors.astype(np.float32)
            result.worst_token = float(np.float32(tokenwise.largest))
            result.token_sizes = np.sqrt(np.maximum(sizes, tokenwise.median_size)).astype(np.float32)
        counted = tokenwise.counted()
        result.typical, result.rows = median(counted), len(counted)
    return result


def median(values: Array | float) -> float:
    """Many times quicker than numpy's on a short array. It is 0 for an empty one."""
    if not isinstance(values, np.ndarray):
        return float(values)
    ordered, count = values.flatten(), values.size
    ordered.sort()
    return float(ordered.item((count - 1) // 2) + ordered.item(count // 2)) / 2 if count else 0.0


class _Errors:
    """The relative L2 error of each row or token, from its squared size and its squared difference."""

    def __init__(self, sizes: Array, gaps: Array, *, is_image: bool = False) -> None:
        self.sizes, self.gaps, self.median_size = sizes, gaps, median(sizes)
        # A row near zero is judged against a typical one, since its own size says nothing about its noise.
        # Among tokens the median serves, as a few are huge. Among an image's channels, most can be nearly dead.
        self._has_zeros = np.count_nonzero(sizes) < len(sizes)
        alive = sizes[sizes > 0] if self._has_zeros else sizes
        typical = self.median_size
        if is_image or self._has_zeros:
            typical = float(np.mean(alive) if is_image else median(alive)) if len(alive) else 1.0
        self.errors: Array = np.sqrt(gaps / np.maximum(sizes, typical))
        self.largest = float(self.errors.item(self.errors.argmax()))

    def worst(self) -> float:
        if math.isfinite(self.largest):
            return self.largest
        return float(self.errors.max(initial=0.0, where=np.isfinite(self.errors)))

    def counted(self) -> Array:
        if math.isfinite(self.largest) and not self._has_zeros:
            return self.errors
        return np.asarray(self.errors[(self.sizes > 0) & np.isfinite(self.errors)])


def _as_rows(baseline: Array, target: Array, width: int) -> tuple[Array, Array]:
    rows = target.reshape(-1, width)
    return rows if baseline is target else baseline.reshape(-1, width), rows


def _sizes_and_gaps(sums: Sums) -> tuple[Array, Array]:
    sizes, gaps = np.maximum(sums.row_squares[0], sums.row_squares[1]), sums.row_squares[2]
    return sizes, gaps if sums.mismatched_rows is None else np.where(sums.mismatched_rows, np.inf, gaps)


def _set_whole_figures(result: Measure, sums: Sums, baseline: Array, target: Array) -> None:
    for xs, ys, gaps in (sums.masked_squares, sums.squares):
        result.rel_l2 = max(result.rel_l2, math.sqrt(_ratio(gaps, max(xs, ys))))
        result.rel_diff = max(result.rel_diff, _ratio(gaps, xs + ys))
    result.cosine = min(1.0, _ratio(xs + ys - gaps, 2 * math.sqrt(xs) * math.sqrt(ys))) if gaps else 1.0
    if target.shape[1] >= _MIN_CENTRED_WIDTH:
        xs, ys, gaps = (max(whole - offset, 0) for whole, offset in zip(sums.squares, sums.offsets, strict=True))
    # Rounding goes with the values' whole size, so the offset still counts for a part of it.
    result.centred_l2 = math.sqrt(_ratio(gaps, max(xs, ys, max(sums.squares) * _OFFSET_SHARE**2)))
    result.mean_abs, result.max_abs = sums.sizes[2] / target.size * sums.scale, sums.largest_gap * sums.scale
    result.mismatches, result.nans, result.infs = sums.mismatches, sums.nans, sums.infs
    result.stats = [_stats(sums, side) for side in (0, 1)]
    result.worst_index = at = sums.largest_gap_at
    result.worst_values = _value_at(baseline, at), _value_at(target, at)


def _value_at(rows: Array, at: int) -> float:
    value = rows.item(at)
    return float((as_numbers(np.frombuffer(value, rows.dtype)).item() if isinstance(value, bytes) else value).real)


def _stats(sums: Sums, side: int) -> Stats | None:
    if not (count := sums.counts[side]):
        return None
    mean, scale = sums.values[side] / count, sums.scale
    std = math.sqrt(max(0.0, (sums.squares[side] + sums.masked_squares[side]) / count - mean * mean))
    return Stats(
        mean * scale, sums.sizes[side] / count * scale, std * scale, sums.lows[side] * scale, sums.highs[side] * scale
    )


def _as_same_kind_of_mask(array: Array, other: Array) -> Array:
    """One attention back end is passed a mask of bools where another is passed one to add to its scores."""
    if other.dtype.kind == "b" and array.dtype.kind not in "biuc":
        values = widened(array)
        if ((values == 0) | (values < MASKED_BELOW)).all() and ((values < 0).any() or other.all()):
            return np.asarray(values == 0)
    return array


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0
