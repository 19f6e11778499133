"""How far apart two arrays of one shape are. A row is a run along the last dimension, which is usually a token."""

import functools
import math
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.sums import Sums, sums_of
from dumpd.comparator.measure.sums import widened as widened
from dumpd.comparator.measure.unmasking import MIN_WIDTH, OFFSET_SHARE, without_huge_entries, without_offsets
from dumpd.comparator.model.records import Stats
from dumpd.store.format.dtypes import Array, as_numbers, is_exact

_SAMPLE_SIZE = 128
_ARRAYS = 6
"""How many of the fields of `Measure`, the last ones, are arrays."""
_NO_TOKENS, _NO_FIGURES = np.zeros(0, np.int32), np.zeros(0, np.float32)


@dataclass
class Measure:
    """The figures of one pair of arrays. A unit is a token or, where no tokens are known, a row."""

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
    typical: float = 0.0
    """The relative L2 error of the median unit."""
    rows: int = 0
    """How many units that is the median of. Those that are zero in both runs do not count."""
    median_error: float = 0.0
    worst_error: float = 0.0
    """The median and the largest of `errors`."""
    offset_ratio: float = 1.0
    """How many times larger the rows are with their means than without. Their rounding grows by that."""
    size: float = 0.0
    """The root mean square of the median row."""
    mismatches: int = 0
    has_other_bits: bool = False
    """The values are equal and of one dtype, and yet their bits are not, as with zeros of two signs."""
    nans: list[int] = field(default_factory=lambda: [0, 0])
    infs: list[int] = field(default_factory=lambda: [0, 0])
    stats: list[Stats | None] = field(default_factory=lambda: [None, None])
    tokens: Array = field(default_factory=lambda: _NO_TOKENS)
    token_errors: Array = field(default_factory=lambda: _NO_FIGURES)
    """The relative L2 error of each of `tokens`, infinite where it has a mismatch."""
    errors: Array = field(default_factory=lambda: _NO_FIGURES)
    """Each unit's error. It is the largest of three: as the unit is, without its mean, and without its huge entries."""
    sizes: Array = field(default_factory=lambda: _NO_FIGURES)
    """The norm that each error is relative to: the unit's own, or a typical one if that is larger.

    It is 0 for a unit that does not count.
    """
    own_errors: Array = field(default_factory=lambda: _NO_FIGURES)
    """Each unit's error relative to its own norm, however small that is. A normalization brings this error out."""
    sample: Array = field(default_factory=lambda: _NO_FIGURES)
    """Some of the baseline's elements, and then the target's, from places that depend on the size alone."""

    @property
    def error(self) -> float:
        return max(self.rel_l2, self.centred_l2)

    @property
    def peak(self) -> float:
        """The largest magnitude among the baseline's elements."""
        return max(-stats.min, stats.max) if (stats := self.stats[0]) else 0.0

    @property
    def is_equal(self) -> bool:
        return not (self.max_abs or self.mismatches)

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers send one for each pair, and arrays pickle several times more slowly than their bytes."""
        values = list(vars(self).values())
        return _unpickled, (values[:-_ARRAYS], *(each.tobytes() for each in values[-_ARRAYS:]))


def _unpickled(figures: list[Any], tokens: bytes, *arrays: bytes) -> Measure:
    figures = [*figures, np.frombuffer(tokens, np.int32), *(np.frombuffer(each, np.float32) for each in arrays)]
    return Measure(*figures)


def measure(baseline: Array, target: Array, tokens: Array | None = None) -> Measure:
    """Measures two arrays of one shape. `tokens` broadcasts against them, and gives each element's token.

    For two arrays that are equal bit for bit, pass one of them twice. Then no difference is taken.
    """
    baseline, target = _as_same_kind_of_mask(baseline, target), _as_same_kind_of_mask(target, baseline)
    result = Measure(exact=is_exact(baseline) and is_exact(target))
    if not target.size:
        return result
    last = _last_dim(target.shape)
    width = 1 if last is None else target.shape[last]
    with np.errstate(all="ignore"):
        sides = _as_rows(baseline, target, width)
        sums = sums_of(*sides)
        _set_whole_figures(result, sums, *sides)
        result.has_other_bits = result.is_equal and _have_other_bits(*sides)
        rows = _Errors(*_sizes_and_gaps(sums), is_image=target.ndim >= 4)
        result.worst_row, result.size = rows.worst(), math.sqrt(rows.median_size / width)
        if tokens is not None and last is not None and tokens.shape[last] > 1:
            sums = sums_of(*(sides := _as_rows(baseline, target, width := 1)))
            rows = _Errors(*_sizes_and_gaps(sums))
        unit_of_row = None
        if tokens is not None:
            has_one_each = tokens.size == len(rows.sizes)
            of_row = tokens.reshape(-1) if has_one_each else np.broadcast_to(tokens, target.shape).flat[::width]
            result.tokens = of_row.astype(np.int32)
            if not has_one_each or np.count_nonzero(of_row[1:] <= of_row[:-1]):
                result.tokens, unit_of_row = np.unique(result.tokens, return_inverse=True)

        def by_unit(sizes: Array, gaps: Array) -> _Errors:
            if unit_of_row is not None:
                sizes, gaps = (np.bincount(unit_of_row, each) for each in (sizes, gaps))
            return _Errors(sizes, gaps, is_image=tokens is None and target.ndim >= 4)

        is_by_row = tokens is None or (unit_of_row is None and target.ndim < 4)
        units = rows if is_by_row else by_unit(rows.sizes, rows.gaps)
        others = []
        if not (result.exact or result.is_equal):
            if centred := without_offsets(sums, rows.sizes, rows.gaps, width):
                others.append(by_unit(*centred))
                result.offset_ratio = math.sqrt(_ratio(units.median_size, others[0].median_size)) or 1.0
            if rest := without_huge_entries(sums, rows.sizes, rows.gaps, *sides):
                others.append(by_unit(*rest))
        _set_unit_figures(result, units, others)
        if not result.exact and target.size >= MIN_WIDTH:
            result.sample = _sample_of(*sides)
    return result


def relative_error(baseline: Array, target: Array) -> float:
    return measure(baseline, target).rel_l2


def median(values: Array | float) -> float:
    """The median, or 0 for an empty array. It is many times faster than numpy's on a short array."""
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
        self.scales: Array = np.maximum(sizes, typical)
        self.errors: Array = np.sqrt(gaps / self.scales)
        self.largest = float(self.errors.item(self.errors.argmax()))

    def worst(self) -> float:
        if math.isfinite(self.largest):
            return self.largest
        return float(self.errors.max(initial=0.0, where=np.isfinite(self.errors)))

    def counted(self) -> Array | slice:
        is_all = math.isfinite(self.largest) and not self._has_zeros
        return slice(None) if is_all else np.asarray((self.sizes > 0) & np.isfinite(self.errors))


def _set_unit_figures(result: Measure, units: _Errors, others: list[_Errors]) -> None:
    """`others` are the same units without what can hide an error."""
    counted, errors, scales = units.counted(), units.errors, units.scales
    result.typical = result.median_error = median(errors[counted])
    result.rows, result.worst_error = len(errors[counted]), units.largest
    result.errors = errors.astype(np.float32)
    result.token_errors = result.errors if result.tokens.size else _NO_FIGURES
    for other in others:
        scales, errors = np.where(other.errors > errors, other.scales, scales), np.maximum(errors, other.errors)
    if others:
        result.median_error, result.worst_error = median(errors[counted]), float(errors.max())
        result.errors = errors.astype(np.float32)
    if not result.rows and result.rel_l2 and (stats := result.stats[0]) and stats.max < MASKED_BELOW:
        # Values that all lie so far below zero are no mask.
        result.errors = np.full_like(result.errors, result.rel_l2)
        result.median_error = result.worst_error = result.rel_l2
        counted, result.rows = slice(None), len(errors)
    result.own_errors = result.errors
    if result.worst_error:
        own = functools.reduce(np.maximum, [each.gaps / (each.sizes + 1e-300) for each in (units, *others)])
        result.own_errors = np.maximum(np.sqrt(own).astype(np.float32), result.errors)
    result.sizes = np.maximum(np.sqrt(scales), 1e-37).astype(np.float32)
    if not isinstance(counted, slice):
        result.sizes[~counted] = 0


def _have_other_bits(baseline: Array, target: Array) -> bool:
    if baseline is target or baseline.dtype != target.dtype or target.dtype.kind in "biuc":
        return False
    return not np.array_equal(baseline.view(f"u{target.itemsize}"), target.view(f"u{target.itemsize}"))


def _sample_of(baseline: Array, target: Array) -> Array:
    places = _sample_places(target.size)
    return np.concatenate([as_numbers(side.flat[places]).real for side in (baseline, target)], dtype=np.float32)


@functools.lru_cache(maxsize=256)
def _sample_places(size: int) -> Array:
    """Multiples of the golden ratio spread evenly over the tensor, and fall in step with no row or head."""
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    return np.sort(np.arange(_SAMPLE_SIZE) * (math.sqrt(5) - 1) / 2 % 1 * size).astype(np.int64)


@functools.lru_cache(maxsize=256)
def _last_dim(shape: tuple[int, ...]) -> int | None:
    """The last dimension that has more than one element."""
    return max((dim for dim, size in enumerate(shape) if size > 1), default=None)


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
    if target.shape[1] >= MIN_WIDTH:
        xs, ys, gaps = (max(whole - offset, 0) for whole, offset in zip(sums.squares, sums.offsets, strict=True))
    result.centred_l2 = math.sqrt(_ratio(gaps, max(xs, ys, max(sums.squares) * OFFSET_SHARE**2)))
    result.mean_abs, result.max_abs = sums.sizes[2] / target.size * sums.scale, sums.largest_gap * sums.scale
    result.mismatches, result.nans, result.infs = sums.mismatches, sums.nans, sums.infs
    result.stats = [_stats(sums, side) for side in (0, 1)]
    result.worst_index = at = sums.largest_gap_at
    result.worst_values = _value_at(baseline, at), _value_at(target, at)


def _value_at(rows: Array, at: int) -> float:
    value = rows.item(at)
    # A bfloat16 comes as its bytes, which are the upper half of a float32.
    return float(struct.unpack("<f", b"\0\0" + value)[0] if isinstance(value, bytes) else value.real)


def _stats(sums: Sums, side: int) -> Stats | None:
    if not (count := sums.counts[side]):
        return None
    mean, scale = sums.values[side] / count, sums.scale
    std = math.sqrt(max(0.0, (sums.squares[side] + sums.masked_squares[side]) / count - mean * mean))
    return Stats(
        mean * scale, sums.sizes[side] / count * scale, std * scale, sums.lows[side] * scale, sums.highs[side] * scale
    )


def _as_same_kind_of_mask(array: Array, other: Array) -> Array:
    """Turns an additive mask into bools if the other side has bools. Attention back ends differ in which they take."""
    if other.dtype.kind == "b" and array.dtype.kind not in "biuc":
        values = widened(array)
        if ((values == 0) | (values < MASKED_BELOW)).all() and ((values < 0).any() or other.all()):
            return np.asarray(values == 0)
    return array


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else 0.0
