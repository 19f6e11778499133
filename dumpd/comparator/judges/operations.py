"""What the values and the recorded weights show of the code that made a value. Names have no part in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.fused_code import is_presumed
from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import median, widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.unmasking import MIN_WIDTH
from dumpd.store.format.dtypes import Array

Kind = Literal["handed_on", "sum", "affine", "elementwise", "own_code", "opaque"]

_MAX_TERMS, _MIN_SAMPLE = 6, 32
_SUM_FIT = 0.01
_MOST_BENDS = 3.5
_CURVE_POINTS, _CURVE_DOUBT = 2**16, 3
_USUAL_SPAN = 6.0
"""In natural logarithms, from the first decile to the last. Normal values span 2.6, and their products 4."""


@dataclass(frozen=True, eq=False)
class Operation:
    """How a value follows from its sources."""

    kind: Kind
    sources: Sequence[Measurement]
    coefficients: Sequence[float] = ()
    """For a sum, one for each source."""
    own_error: float = 0.0
    """For a sum: how far its difference is from that of its terms, as a share of their size."""
    score_size: float = 0.0
    """How large a softmax's scores may be, or another exponent. It turns its absolute error into a relative one."""
    has_unseen_parts: bool = False
    """Some of its maker's children were filtered out, or their values could not be compared."""
    joins_modules: bool = False
    """It is fused code that leads from one module to another, as a residual sum and a norm do."""
    is_fused_sum: bool = False
    """It is fused code that starts from no result of its maker's own linears, so is no activation and no product."""

    @property
    def is_leaf(self) -> bool:
        return self.kind in ("affine", "elementwise", "opaque")

    @property
    def mixes_units(self) -> bool:
        return self.kind in ("own_code", "opaque")


def operation_of(value: Measurement, maker: Call, flow: Dataflow) -> Operation:
    sources = [each for each in flow.sources_of(value) if not is_presumed(each)]
    measured = [each for each in sources if each.is_activation and (each.tensor or each.reading)]
    if same := next((each for each in reversed(measured) if _is_handed_on(each, value)), None):
        return Operation("handed_on", [same])
    if parts := _parts_of(value, measured):
        return Operation("handed_on", parts)
    if flow.is_leaf(maker):
        return _leaf(value, sources, measured)
    if value.tensor and (total := _as_a_sum(value, measured)):
        return total
    around = flow.fused.around(value)
    own = (each for each in measured if not around or flow.call_of[each].parent is maker)
    fresh = [each for each in own if flow.goes_to_own_code(each)]
    # One result can hold both factors only if it is wider than what is made of it, as fused queries and keys are.
    is_fused = len(fresh) == 1 and _count(fresh[0]) > _count(value)
    score_size = max(_product(fresh * (1 + is_fused)), _exponent_size(value))
    joins, is_sum = around not in (None, maker), around is not None and not (fresh or score_size)
    return Operation("own_code", sources, score_size=score_size, joins_modules=joins, is_fused_sum=is_sum)


def _leaf(value: Measurement, sources: list[Measurement], measured: list[Measurement]) -> Operation:
    has_weights = any(bundle.side.tree.weights_of(bundle.entry) for bundle in value.pair.bundles)
    if len(measured) <= 1 and has_weights and _rounds_like_a_linear(value, measured):
        return Operation("affine", sources)
    if len(measured) == 1 and _count(measured[0]) == _count(value) and is_a_function_of(measured[0], value):
        return Operation("elementwise", sources)
    given = 2 * measured[0].size if len(measured) == 1 and _rows_sum_to_one(value) else _product(measured)
    return Operation("opaque", sources, score_size=max(given, _exponent_size(value)))


def _rounds_like_a_linear(value: Measurement, measured: list[Measurement]) -> bool:
    """A convolution does only where it has no error to amplify, since a filter can cancel most of a smooth image.

    So its inputs must be equal, and in 16 bits, where it sums in a wider type.
    """
    if value.is_affine:
        return True
    target = value.pair.bundles[0]
    dtypes = {bundle.entry.dtype for each in (value, *measured) for bundle in each.pair.bundles}
    is_given_equal = all(each.tensor and each.tensor.is_equal for each in measured)
    return target.side.tree.is_convolution(value.entry) and is_given_equal and dtypes in ({"bfloat16"}, {"float16"})


def _exponent_size(value: Measurement) -> float:
    """Values that span many orders of magnitude are exponentials, of arguments that span about this much."""
    sample = value.tensor.figures.sample if value.tensor else np.zeros(0)
    sizes = np.abs(sample[: len(sample) // 2])
    sizes.sort()
    if len(sizes := sizes[sizes.searchsorted(0, "right") : sizes.searchsorted(-MASKED_BELOW)]) < _MIN_SAMPLE:
        return 0.0
    return max(0.0, 2 * (math.log(sizes[-len(sizes) // 10]) - math.log(sizes[len(sizes) // 10]) - _USUAL_SPAN))


def is_a_function_of(source: Measurement, value: Measurement) -> bool:
    """In the order of its input's elements, an activation's own lie on a curve, and anything else's jump about."""
    if source.tensor is None or value.tensor is None:
        return not any(bundle.side.tree.weights_of(bundle.entry) for bundle in value.pair.bundles)
    given, made = (each.figures.sample[: len(each.figures.sample) // 2] for each in (source.tensor, value.tensor))
    if len(given) != len(made) or not len(made):
        return False
    ordered, tail = np.sort(made), len(made) // 16
    low, high = ordered[tail], ordered[-1 - tail]  # A few huge elements would make any curve look flat.
    return bool(np.abs(np.diff(made[given.argsort()].clip(low, high))).sum() <= _MOST_BENDS * (high - low))


def _is_handed_on(source: Measurement, value: Measurement) -> bool:
    """The baseline passes it on as it is, so the target can only round it."""
    if source.tensor is None or value.tensor is None or source.tensor.summed_sides:
        return False
    ours, theirs = source.pair.bundles[1].shards, value.pair.bundles[1].shards
    if ours[0].entry.checksum != theirs[0].entry.checksum:
        return False
    return [shard.entry.checksum for shard in ours] == [shard.entry.checksum for shard in theirs]


def _parts_of(value: Measurement, sources: list[Measurement]) -> list[Measurement]:
    """Where a port has split a tensor, the parts that it only joins again. All pair with one tensor of the baseline."""
    if value.tensor is None or (origin := value.pair.bundles[1].origin) is None:
        return []
    alike = (each for each in sources if each.tensor and each.pair.bundles[1].origin == origin)
    parts = [each for each in alike if each.entry.kind == "output" and each.tensor and not each.tensor.summed_sides]
    return parts if len(parts) > 1 and sum(map(_count, parts)) == _count(value) else []


def _as_a_sum(value: Measurement, sources: list[Measurement]) -> Operation | None:
    """Where the baseline's elements are a linear combination of its sources' elements, as a residual stream's are."""
    assert value.tensor is not None
    sample, count = value.tensor.figures.sample, _count(value)
    alike = {each.tensor: each for each in sources if each.tensor and math.prod(each.tensor.shape) == count}
    tensors = [each for each in alike if each.figures.sample.size == sample.size][-_MAX_TERMS:]
    if (length := sample.size // 2) < _MIN_SAMPLE or not tensors:
        return None
    samples = np.array([sample, *(each.figures.sample for each in tensors)], np.float64)
    sizes = np.abs(samples[:, :length])
    ordered, means = np.sort(sizes), np.add.reduce(sizes, 1) / length
    if not (np.isfinite(samples).all() and means[0]):
        return None
    usual = (ordered[:, (length - 1) // 2] + ordered[:, length // 2]) / 2 + means / 64 + 1e-300
    weighted = samples[:, :length] / (1 + (1 / usual) @ sizes)
    norms = np.sqrt(np.einsum("ij,ij->i", weighted[1:], weighted[1:])) + 1e-300
    # Terms that others add up to, but for rounding, must not get large coefficients that cancel.
    coefficients = np.linalg.lstsq(weighted[1:].T / norms, weighted[0], rcond=_SUM_FIT)[0] / norms
    rests = (samples[0] - coefficients @ samples[1:]).reshape(2, -1)
    if not coefficients.any():
        return None
    baseline, target = rests / _scales(np.abs(coefficients) @ sizes[1:])
    if _root_mean_square(baseline) > _SUM_FIT or median(np.abs(rests[0]) / _scales(sizes[0])) > 10 * _SUM_FIT:
        return None
    shares = np.abs(coefficients) * norms
    kept = np.flatnonzero(shares > _SUM_FIT * shares.max())
    has_one_copy = all(len(each.trials) == 1 for each in (value.tensor, *tensors))
    own_error = max(0.0, _root_mean_square(target - baseline) - _root_mean_square(baseline)) * has_one_copy
    return Operation("sum", [alike[tensors[at]] for at in kept], coefficients[kept].tolist(), own_error)


def own_errors_by_token(tensor: TensorMeasurement, total: Operation) -> Array:
    """`own_error` for each token, from all of its elements. Where it has no tokens, for each row."""
    terms = [each.tensor for each in total.sources if each.tensor]
    if any(len(each.trials) > 1 for each in (tensor, *terms)) or not tensor.shape:
        return np.zeros(0)
    tokens, rows = tensor.worst.tokens, math.prod(tensor.shape[:-1])
    numbers = tokens.numbers.reshape(-1) if tokens else np.arange(rows)
    if not (rows == len(numbers) == len(tensor.figures.tokens) if tokens else tensor.shape[-1] >= MIN_WIDTH):
        return np.zeros(0)
    rests = [widened(side).reshape(len(numbers), -1) for side in tensor.worst.arrays()]
    sizes = np.zeros(len(numbers))
    for coefficient, term in zip(total.coefficients, terms, strict=True):
        for rest, side in zip(rests, term.worst.arrays(), strict=True):
            rest -= (part := coefficient * widened(side).reshape(rest.shape))
        sizes += np.linalg.norm(part, axis=1)
    unexplained, difference = (np.linalg.norm(each, axis=1) for each in (rests[0], rests[1] - rests[0]))
    # The sample may have missed tokens that are no such sum, as those are that an image replaces.
    errors = np.nan_to_num(np.maximum(difference - unexplained, 0) / (sizes + 1e-300))
    return np.asarray(np.where(unexplained > 2 * _SUM_FIT * sizes, 0, errors)[np.argsort(numbers, kind="stable")])


def distance_from_the_curve(tensor: TensorMeasurement, source: TensorMeasurement) -> float:
    """For an elementwise function: how far the target's worst row is from the curve that the baseline's others draw."""
    if any(len(each.trials) > 1 for each in (tensor, source)) or tensor.shape != source.shape:
        return 0.0
    given, made = ([side.reshape(-1, tensor.shape[-1]) for side in each.worst.arrays()] for each in (source, tensor))
    baseline, target = map(widened, made)
    sizes = np.linalg.norm(baseline, axis=1)
    # A row of zeros lies on any curve, and so would not show how well it is drawn.
    scales = np.where(sizes > 0, np.maximum(sizes, median(sizes[sizes > 0])), np.inf)
    row = int(np.argmax(np.nan_to_num(np.linalg.norm(baseline - target, axis=1) / scales)))
    others = np.delete(np.arange(len(sizes)), row)[:: max(1, baseline.size // _CURVE_POINTS)]
    xs, at = np.unique(widened(given[0][others]), return_index=True)
    if len(xs) < _MIN_SAMPLE:
        return 0.0
    ys, inputs = baseline[others].reshape(-1)[at], widened(np.array([side[row] for side in given]))
    is_drawn = ((inputs >= xs[0]) & (inputs <= xs[-1])).all(axis=0)
    rests = (np.array([baseline[row], target[row]]) - np.interp(inputs, xs, ys))[:, is_drawn]
    distance = np.linalg.norm(rests[1]) - _CURVE_DOUBT * np.linalg.norm(rests[0])
    return float(np.nan_to_num(distance / scales[row]))


def _scales(sizes: Array) -> Array:
    """Each element counts by its own size, so that a huge one does not decide."""
    return sizes + median(sizes[sizes > 0]) / 2 + 1e-300


def _root_mean_square(values: Array) -> float:
    return math.sqrt(float(values @ values) / len(values))


def _product(factors: list[Measurement]) -> float:
    sizes = sorted(each.size for each in factors)
    return sizes[-1] * sizes[-2] if len(sizes) > 1 else 0.0


def _rows_sum_to_one(value: Measurement) -> bool:
    stats = value.tensor and value.tensor.figures.stats[0]
    return bool(stats and stats.min >= 0 and abs(stats.mean * math.prod(value.entry.shape[-1:]) - 1) < 0.05)


def _count(value: Measurement) -> int:
    return math.prod(value.tensor.shape if value.tensor else value.entry.shape)
