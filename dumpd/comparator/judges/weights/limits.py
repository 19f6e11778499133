"""What rounding can do to a weight's sums: to another dtype, or to 8 bits and fewer."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.measure.marginals import Marginals, common_axes
from dumpd.comparator.measure.weight_layouts import Pairing
from dumpd.comparator.pairing.weights import Weight
from dumpd.store.format.dtypes import Array

Marks = dict[int, Array]
"""For each axis, whether each index is beyond its limit. Empty where none is."""

UNLOCATED: Marks = {0: np.zeros(0, bool)}
"""It differs, and no row or column shows where."""

_SIGNIFICANDS = {"float64": 53, "complex128": 53, "float32": 24, "complex64": 24, "float16": 11, "bfloat16": 8}
_BFLOAT16_UNDERFLOW = 2.0**-126
_FLOAT16_UNDERFLOW = 2.0**-25
_SQUARES_UNDERFLOW = 1e-18
_COMPUTED = 2.0**-21
"""A buffer such as a rotary frequency is computed, and devices differ in its last bits."""
_DEVIATIONS = 3.6
"""In units of an element's largest error, which is at least 1.7 standard deviations."""
_OWN_SUM, _OWN_DRIFT = 4e-6, 1e-4
"""The rounding of sums in float32: of values that cancel, and of values that all lean one way."""

_SCALE_ROUNDING = 0.02
"""In a squared norm. A quantizer's scales, and the weights that it restores, are themselves rounded."""
_FLOAT8_ERROR = 0.03
_GROUP = 128
"""The most neighbours that usually share a scale, which the largest of them sets."""
_SHORTEST_WINDOW = 8


@dataclass(frozen=True)
class Rounding:
    """How far the dtypes in which two runs hold a weight may take its copies apart."""

    relative: float
    """The largest error of one element."""
    absolute: float
    coherence: float | None
    """The share of that error which the whole norm may show, as it does where many elements are equal.
    None where the dtypes differ: values that were once on the coarser grid all round back one way."""
    is_narrowed: bool
    drift: float = 0.0
    """How far apart any element of a vector may be, whatever its own size."""


NO_ROUNDING = Rounding(0.0, 0.0, None, False)


def rounding_between(baseline: Weight, target: Weight, *, models_match: bool) -> Rounding:
    """`models_match` where both hold most weights in one dtype."""
    dtypes = {baseline.first.dtype, target.first.dtype}
    # A vector of ones fits any dtype, and that is no sign that it was rounded.
    is_alike = models_match and len(dtypes) == 1
    fewer, more = sorted(_bits(each, trusts_round_numbers=not is_alike) for each in (baseline, target))
    relative = 0.0 if fewer == more else 2.0**-fewer + 2.0**-more
    is_computed = target.first.is_buffer and target.first.is_vector and dtypes <= _SIGNIFICANDS.keys()
    may_underflow = (len(dtypes) > 1 and "float16" in dtypes) or (fewer < more and fewer == _SIGNIFICANDS["float16"])
    underflow = _FLOAT16_UNDERFLOW if may_underflow else _BFLOAT16_UNDERFLOW * (fewer < more)
    repeats = max(shard.repeats for each in (baseline, target) for shard in each.shards)
    is_narrowed = models_match and (fewer < more or len({_SIGNIFICANDS.get(each, 0) for each in dtypes}) > 1)
    coherence = 3 * repeats**0.5 if is_alike else None
    return Rounding(relative + _COMPUTED * is_computed, underflow, coherence, is_narrowed)


def drift_of(vector: Weight, matrices: Iterable[Weight]) -> float:
    """An optimizer leaves its rounding in each weight, so a vector is held no closer than a matrix's sums are.

    A bias whose gradient cancels, as that of keys does, is nothing but such rounding. So its module's matrices count.
    """
    if not vector.first.is_vector or vector.first.dtype not in _SIGNIFICANDS:
        return 0.0
    alike = (each.first for each in matrices if each.first.dtype == vector.first.dtype and not each.first.unread)
    beside = 0.0 if vector.first.is_buffer else min((Marginals.of(each, 0).size for each in alike), default=0.0)
    typical = float(np.median(np.abs(vector.first.numbers()))) if math.prod(vector.first.shape) else 0.0
    return max(_OWN_DRIFT / 2 * typical, _OWN_SUM * beside)


def _bits(weight: Weight, *, trusts_round_numbers: bool) -> int:
    """The shortest significand that holds its values. Integers, and 8-bit values, count as exact."""
    if (stored := _SIGNIFICANDS.get(weight.first.dtype)) is None:
        return _SIGNIFICANDS["float64"]
    if not weight.first.is_vector:
        return min(stored, max(_SIGNIFICANDS.get(shard.fits or "", stored) for shard in weight.shards))
    used = 0
    for shard in weight.shards:
        used |= int(np.bitwise_or.reduce(shard.numbers().astype(np.float32).view(np.uint32)))
    if used & 0x1FFF or not (trusts_round_numbers or used & 0xFFFFF):
        return stored
    return min(stored, _SIGNIFICANDS["float16" if used & 0xFFFF else "bfloat16"])


def beyond_rounding(pairing: Pairing, rounding: Rounding) -> Marks:
    return _beyond_rounding(pairing, rounding) or _by_extremes(pairing)


def _beyond_rounding(pairing: Pairing, rounding: Rounding) -> Marks:
    baseline, target, unit = pairing.baseline, pairing.target, rounding.relative
    if len(baseline.axes) == 1:
        left, right = baseline.axes[0][0], target.axes[0][0]
        limit = unit * np.maximum(np.abs(left), np.abs(right)) + rounding.absolute + rounding.drift
        return _any({0: np.abs(left - right) > limit})
    marks: Marks = {}
    for at in common_axes(baseline, target) if baseline.count else ():
        left, right, root = baseline.axes[at], target.axes[at], math.sqrt(baseline.count / baseline.shape[at])
        norms, others, totals = np.sqrt(left[1]), np.sqrt(right[1]), np.abs(left[0])
        floor = (_DEVIATIONS * rounding.absolute + _SQUARES_UNDERFLOW) * root
        # Errors cancel in a sum, except as far as the values themselves lean one way.
        bias = unit + _OWN_DRIFT * totals / (root * norms + floor)
        in_sums = (unit * min(_DEVIATIONS, root) + _OWN_SUM) * norms + bias * totals + floor
        marks[at] = np.abs(left[0] - right[0]) > in_sums
        marks[at] |= np.abs(norms - others) > (unit + _OWN_DRIFT / 2) * norms + floor
    if (marks := _any(marks)) or rounding.coherence is None:
        return marks
    # A scale too small to show in one row shows in the whole, where rounding cancels further.
    drift = abs(pairing.distance.ratio - 1) - _OWN_DRIFT - rounding.absolute / (baseline.size or 1)
    is_scaled = drift > 0 and drift > unit * (rounding.coherence + 3 * _concentration(pairing))
    return _everywhere(pairing) if is_scaled else {}


def beyond_quantization(pairing: Pairing) -> Marks:
    """Rounding to the nearest level with a relative error e changes a squared norm by about e squared, at most.

    A wrong scale changes it by twice its own error. The limits follow from the weight's own error, so the caller
    must hold that against what is usual.
    """
    baseline, target, error = pairing.baseline, pairing.target, pairing.distance.residual
    error /= max(1.0, pairing.distance.ratio)
    marks: Marks = {}
    for at in common_axes(baseline, target):
        left, right = baseline.axes[at], target.axes[at]
        marks[at] = _odd_lines(left, right, error) | _scaled_windows(left, right, error, baseline.count / left.shape[1])
    return _any(marks) or _by_extremes(pairing)


def _by_extremes(pairing: Pairing) -> Marks:
    """The sums leave such values out, so their number can differ where no sum does."""
    return UNLOCATED if pairing.baseline.extremes != pairing.target.extremes else {}


def _odd_lines(left: Array, right: Array, error: float) -> Array:
    """Single rows or columns that moved by far more than the step of their group's grid."""
    norms = np.sqrt(left[1])
    largest = np.maximum.reduceat(norms, np.arange(0, len(norms), _GROUP)).repeat(_GROUP)[: len(norms)]
    noise = error * np.maximum(largest, math.sqrt(left[1].mean()))
    is_odd: Array = np.abs(np.sqrt(right[1]) - norms) > 3 * noise + _SCALE_ROUNDING * norms
    # Small values that lean one way may all become zero, and take their sum with them.
    lost = np.abs(left[0]) * np.minimum(1, _SCALE_ROUNDING + 6 * noise / norms)
    is_odd |= np.abs(right[0] - left[0]) > 12 * noise + _SCALE_ROUNDING * norms + np.nan_to_num(lost)
    return is_odd


def _scaled_windows(left: Array, right: Array, error: float, line_length: float) -> Array:
    """Runs of rows or columns whose squared norm changed by more than their own error explains."""
    starts, stops = _windows(lines := left.shape[1])
    running = np.zeros((6, lines + 1))
    np.cumsum([left[1], right[1], left[1] ** 2, left[0] ** 2, right[0] ** 2, left[0] * right[0]], 1, out=running[:, 1:])
    before, after, fourths, own, other, mixed = running[:, stops] - running[:, starts]
    with np.errstate(all="ignore"):
        gain, widths = after / before, stops - starts
        local = (other - 2 * np.sqrt(gain) * mixed + gain * own) / np.maximum(before, after)
        variance = np.maximum(error**2, local)
        # Values under half a step become zero, which takes from the norm more than the error adds to it.
        bias = variance * np.where(gain < 1, 2 / gain, 1.25) * (1 + 3 / np.sqrt(widths))
        # In a floating format one large element can carry a whole row's error.
        carried = 8 * min(error, _FLOAT8_ERROR) * np.sqrt(fourths) / before
        limit = bias + carried + 10 * np.sqrt(variance / (widths * line_length)) + _SCALE_ROUNDING
        # The running sums have lost a window that is far smaller than what came before it.
        excess = np.where(before > 1e-6 * running[0, -1], np.abs(gain - 1) - limit, 0)
    marked = np.zeros(lines, bool)
    if (found := np.flatnonzero(excess > 0)).size:
        # A wide window is beyond its limit for the sake of a part, so only the lines that moved likewise are marked.
        worst = gain[found[np.abs(gain[found] - 1).argmax()]]
        for at in found:
            marked[starts[at] : stops[at]] = True
        likewise = marked & (np.abs(right[1] - worst * left[1]) < np.abs(right[1] - left[1]))
        return likewise if likewise.any() else marked
    return marked


@functools.lru_cache(maxsize=256)
def _windows(lines: int) -> tuple[Array, Array]:
    """All the lines, and overlapping runs of each power of two."""
    spans, width = [(0, lines)], _SHORTEST_WINDOW
    while width < lines:
        spans += [(start, start + width) for start in (*range(0, lines - width, width // 2), lines - width)]
        width *= 2
    starts, stops = np.array(spans).T
    return starts, stops


def _concentration(pairing: Pairing) -> float:
    """Near 1 where one row or column has the whole norm."""
    axes = (pairing.baseline.axes[at][1] for at in pairing.baseline.known)
    return min(math.sqrt((each * each).sum()) for each in axes) / (pairing.baseline.totals[1] or 1)


def _everywhere(pairing: Pairing) -> Marks:
    return {at: np.ones(size, bool) for at, size in enumerate(pairing.target.shape)}


def _any(marks: Marks) -> Marks:
    return marks if any(each.any() for each in marks.values()) else {}
