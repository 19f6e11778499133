"""Finds what is within a value's limit, and still no rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dumpd.comparator.judges.calibration import CalibratedNoise
from dumpd.comparator.judges.caps import capped
from dumpd.comparator.judges.choices.gathered import errors_of_like_rows, errors_of_picked_rows
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.judges.operations import Operation, distance_from_the_curve, is_a_function_of, own_errors_by_token
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import Measure, median
from dumpd.comparator.measure.precision import is_coarse, rounding
from dumpd.comparator.measure.scale_bias import ScaleBias
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.store.format.dtypes import Array

_SUM_ROUNDINGS, _SUM_TOKEN_FACTOR, _SUSPECT_GAIN = 2.0, 1.5, 2.0
_CURVE_ROUNDINGS, _REREAD_GAIN, _SUSPECT_ROUNDINGS = 4.0, 2.5, 12
_LIKE_ROW_GAIN, _MOST_ROWS = 5.5, 0.8
_NOISY_KERNEL = 2.0
"""A clean run with more gain than this shows that the module adds noise of its own."""
_MISFIT = 0.15
"""The terms' coefficients are fitted, so this share of the terms' errors may remain."""
_FLOAT8_BITS, _BFLOAT16_BITS, _VARIED = 3, 7, 16
_SIGNIFICANCE, _EXACTING_SIGNIFICANCE = 10, 4.5
_ROUNDINGS, _EXACTING_ROUNDINGS = 1.2, 1 / 64
"""A constant that one kernel rounds, and the other does not, leans by up to one."""
_SHARE_OF_NOISE = 0.35
_GROSS_ROUNDINGS, _POWER = 3.0, 3.0
_SATURATED = 32
"""Rounding makes larger scores equal, which evens attention out and so shrinks its result."""


def own_error_of(value: Measurement, operation: Operation, limit: Limit, context: Context) -> Decision | None:
    """Looks for an error of the maker's own, in a value whose sources all agree."""
    tensor = value.tensor
    assert tensor is not None
    wrong, clean = Decision("differs", limit=limit, wrong_trials=(tensor.worst,)), context.calibration.of(value)
    is_exact = limit.aside is None and not (clean and clean.gain > _NOISY_KERNEL)
    fault = _by_its_kind(value, operation, wrong, context, is_exact=is_exact)
    if fault or not is_exact or context.weights.is_quantized:
        return fault
    source = _elementwise_source(value, operation)
    words = source and capped(tensor, source, limit, is_replay=context.is_replay)
    return replace(wrong, fault="own_error", evidence=words) if words else None


def _elementwise_source(value: Measurement, operation: Operation) -> TensorMeasurement | None:
    """The one tensor that the baseline makes it from, element by element."""
    sources = [each for each in operation.sources if each.tensor and each.is_activation]
    if operation.kind in ("handed_on", "sum", "elementwise"):
        return sources[0].tensor if len(sources) == 1 else None
    if operation.kind == "affine" or not (sources and (last := sources[-1].tensor) and value.tensor):
        return None
    return last if last.shape == value.tensor.shape and is_a_function_of(sources[-1], value) else None


def _by_its_kind(
    value: Measurement, operation: Operation, wrong: Decision, context: Context, *, is_exact: bool
) -> Decision | None:
    tensor, limit, clean = value.tensor, wrong.limit, context.calibration.of(value)
    assert tensor is not None
    assert limit is not None
    if operation.kind == "sum":
        return _apart_from_its_terms(tensor, operation, wrong) if is_exact and not context.is_replay else None
    if not context.weights.is_quantized and (words := _lost_bits(value, operation)):
        return replace(wrong, fault="own_error", evidence=words)
    sources = [] if context.is_replay else [each.tensor for each in operation.sources if each.tensor]
    if operation.kind == "handed_on" and sources and (fault := _changed_in_passing(tensor, sources[0], wrong)):
        return fault
    is_suspect = operation.kind == "own_code" and is_exact and _has_a_suspect_unit(tensor, limit)
    if is_suspect and (words := _changed_in_picking(tensor, sources, limit)):
        return replace(wrong, fault="own_error", evidence=words)
    if operation.kind == "elementwise" and is_exact and len(sources) == 1 and _has_a_suspect_unit(tensor, limit):
        allowed = math.hypot(_CURVE_ROUNDINGS * limit.own, _SUSPECT_GAIN * limit.expected)
        if words := _off_its_curve(tensor, sources[0], allowed, limit):
            tokens = tensor.figures.tokens[[tensor.figures.errors.argmax()]] if tensor.figures.tokens.size else None
            return replace(wrong, fault="own_error", evidence=words, tokens=tokens)
    is_given_equal = all(each.is_equal for each in sources) and (context.is_replay or context.precision.is_alike)
    if operation.is_leaf and is_given_equal and _has_another_constant(value, context):
        words = "Its inputs and weights are equal bit for bit, and its result is not"
        return replace(wrong, fault="own_error", evidence=words)
    floats = [each for each in sources if not each.figures.exact]
    if operation.kind == "handed_on" or (operation.is_leaf and value.is_affine and operation.sources):
        dims = {len(shape) for shape in value.pair.bundles[0].side.tree.weights_of(value.entry)}
        is_exacting = operation.kind == "affine" and dims == {1} and is_given_equal
        bias = _suspect_bias(tensor, limit, floats, clean, is_exacting=is_exacting)
    else:
        bias = (
            _gross_bias(tensor, limit, floats, clean)
            if operation.sources and operation.score_size < _SATURATED
            else None
        )
    return replace(wrong, bias=bias) if bias else None


def own_error_in_other_rows(value: Measurement, operation: Operation, limit: Limit, flow: Dataflow) -> Decision | None:
    """Checks a module without children whose rows the runs order differently, as they do for experts."""
    tensor = value.tensor
    sources = [each.tensor for each in operation.sources if each.tensor and each.is_activation]
    parents = next(flow.enclosing_results(value), value).tensor
    # Only where its parent's result is off is it worth reading the tensors again.
    if not (tensor and parents and len(sources) == 1) or parents.figures.median_error < _SUSPECT_ROUNDINGS * limit.own:
        return None
    if operation.kind == "elementwise":
        words = _off_its_curve(tensor, sources[0], _CURVE_ROUNDINGS * limit.own, limit)
    else:
        words = None if operation.score_size else _apart_in_like_rows(tensor, sources[0], limit)
    if words is None:
        return None
    return Decision("differs", limit=limit, wrong_trials=(tensor.worst,), fault="off_its_curve", evidence=words)


def _apart_in_like_rows(tensor: TensorMeasurement, source: TensorMeasurement, limit: Limit) -> str | None:
    if (errors := errors_of_like_rows(source, tensor)) is None:
        return None
    given, made = errors
    # A row whose token was tied has gone to another expert, so only a fault in most rows shows.
    allowed = _LIKE_ROW_GAIN * np.hypot(np.maximum(given, median(given)), limit.own)
    if np.mean(made > allowed) < _MOST_ROWS:
        return None
    return (
        f"The runs order its rows differently. Paired by their inputs, the median row has a relative L2 error of "
        f"{median(made):.2g}, where rounding in {limit.dtype} allows {median(allowed):.2g}"
    )


def _apart_from_its_terms(tensor: TensorMeasurement, operation: Operation, wrong: Decision) -> Decision | None:
    """A sum's difference is that of its terms, whatever their noise. A sample shows that, but not for one token."""
    limit, found, tokens = wrong.limit, tensor.figures, None
    assert limit is not None
    error = operation.own_error
    allowed = math.hypot(_SUM_ROUNDINGS * limit.own / found.offset_ratio, _MISFIT * limit.expected)
    if error <= allowed and found.worst_error > _SUSPECT_GAIN * limit.expected:
        errors, allowed = own_errors_by_token(tensor, operation), _SUM_TOKEN_FACTOR * allowed
        error = float(errors.max(initial=0))
        tokens = found.tokens[errors > allowed] if len(errors) and found.tokens.size else None
    words = (
        f"The baseline's is a weighted sum of its inputs. The target's is {error:.2g} of their size away from that "
        f"sum, where rounding in {limit.dtype} allows {allowed:.2g}"
    )
    return replace(wrong, fault="own_error", evidence=words, tokens=tokens) if error > allowed else None


def _changed_in_passing(tensor: TensorMeasurement, source: TensorMeasurement, wrong: Decision) -> Decision | None:
    """Where most tokens have just the error that they came with, the target hands it on too, and may change none."""
    limit, found, given = wrong.limit, tensor.figures, source.figures
    assert limit is not None
    if tensor.shape != source.shape or not (found.tokens.size and np.array_equal(found.tokens, given.tokens)):
        return None
    added, allowed = np.abs(found.errors - given.errors), _SUM_ROUNDINGS * limit.own
    is_changed = (added > allowed) & limit.is_counted(found)
    if not is_changed.any() or median(np.abs(found.own_errors - given.own_errors)):
        return None
    words = (
        f"The baseline hands it on as it is, and so does the target in most tokens. In the others it changes by "
        f"{added[is_changed].max():.2g} or more, where rounding in {limit.dtype} allows {allowed:.2g}"
    )
    return replace(wrong, fault="own_error", evidence=words, tokens=found.tokens[is_changed])


def _changed_in_picking(tensor: TensorMeasurement, sources: Sequence[TensorMeasurement], limit: Limit) -> str | None:
    """Code that only picks rows, as a slice of the tokens does, has no gain. The target may pick others after a tie."""
    allowed = _SUM_ROUNDINGS * limit.own
    for source in sources:
        if (errors := errors_of_picked_rows(source, tensor)) is not None and errors.max() > allowed:
            return (
                f"The baseline's rows are rows of its input. The target's are up to {errors.max():.2g} away from "
                f"those of its own input, where rounding in {limit.dtype} allows {allowed:.2g}"
            )
    return None


def _off_its_curve(tensor: TensorMeasurement, source: TensorMeasurement, allowed: float, limit: Limit) -> str | None:
    """An activation may amplify its input's error in one token, but it remains the same function."""
    if (distance := distance_from_the_curve(tensor, source)) <= allowed:
        return None
    return (
        f"The baseline's is an elementwise function of its input. In one row the target's is {distance:.2g} away from "
        f"that function of its own input, where rounding in {limit.dtype} allows {allowed:.2g}"
    )


def _has_a_suspect_unit(tensor: TensorMeasurement, limit: Limit) -> bool:
    """Only then is it worth reading the tensors again."""
    found = tensor.figures
    return found.worst_error > _SUSPECT_GAIN * limit.expected and limit.unit_gains(found).max() > _REREAD_GAIN


def _lost_bits(value: Measurement, operation: Operation) -> str | None:
    """Values that all fit a coarser format show that exactly, however small the error."""
    assert value.tensor is not None
    baseline, target = value.tensor.figures.sample.reshape(2, -1)
    if (bits := _mantissa_bits(target)) > _FLOAT8_BITS or _mantissa_bits(baseline) < _BFLOAT16_BITS:
        return None
    given = (each.tensor.figures.sample.reshape(2, -1)[1] for each in operation.sources if each.tensor)
    if len(np.unique(target)) < _VARIED or (value.entry.dtype or "").startswith("float8"):
        return None
    if any(len(each) and _mantissa_bits(each) <= _FLOAT8_BITS for each in given):
        return None
    return f"The target's values have only {bits} bits of mantissa, and the baseline's have more"


def _mantissa_bits(values: Array) -> int:
    """The most that one of these float32 values uses."""
    used = int(np.bitwise_or.reduce(values.view(np.uint32), initial=0)) & (2**23 - 1)
    return 24 - (used & -used).bit_length() if used else 0


def _has_another_constant(value: Measurement, context: Context) -> bool:
    """Whether a float among its module's attributes is all that the runs were seen to differ in there."""
    if len({bundle.entry.dtype for bundle in value.pair.bundles}) > 1 or context.is_replay:
        return False
    if any(each.error for each in context.weights_of(value.entry.module)):
        return False
    both = ((each.baseline, each.target) for each in context.attributes.get(value.entry.module or "", ()))
    return any(
        type(ours) is type(theirs) is float and not math.isclose(ours, theirs, rel_tol=1e-3) for ours, theirs in both
    )


def _suspect_bias(
    tensor: TensorMeasurement,
    limit: Limit,
    sources: Sequence[TensorMeasurement],
    clean: CalibratedNoise | None,
    *,
    is_exacting: bool,
) -> ScaleBias | None:
    """Rounding errs both ways alike, so one operator leans no more than its `sources` do.

    `is_exacting` is for a norm with equal inputs and weights, which in 16 bits is left with unbiased rounding alone.
    """
    own = max(rounding(limit.dtype), limit.own / tensor.figures.offset_ratio)
    is_exacting &= is_coarse(limit.dtype)
    if tensor.figures.rel_l2 <= (0 if is_exacting else own / 8):
        return None
    noise = max((each.spread for each in limit.inherited), default=0.0)
    for part, bias in enumerate(tensor.worst.biases):
        is_strict = is_exacting and not part
        least = own * (_EXACTING_ROUNDINGS if is_strict else _ROUNDINGS)
        least = max(least, _SHARE_OF_NOISE * noise, 2 * clean.bias if clean else 0)
        if bias.significance > (_EXACTING_SIGNIFICANCE if is_strict else _SIGNIFICANCE) and abs(bias.scale) > least:
            theirs = (each.worst.biases[part] for each in sources if not each.is_equal)
            carried = max((abs(each.scale) for each in theirs if each.columns == bias.columns), default=0.0)
            if abs(bias.scale) > least + 2 * carried:
                return bias
    return None


def _gross_bias(
    tensor: TensorMeasurement, limit: Limit, sources: Sequence[TensorMeasurement], clean: CalibratedNoise | None
) -> ScaleBias | None:
    """A scale bias in other code, which may hold several rounded constants and raise its inputs' scale to a power."""
    least = max(_GROSS_ROUNDINGS * limit.own, limit.expected, 2 * clean.typical if clean else 0)
    least += _POWER * max((abs(size_ratio(each.figures) - 1) for each in sources), default=0.0)
    if abs(size_ratio(tensor.figures) - 1) <= least or limit.aside is not None:
        return None
    bias = tensor.worst.biases[0]
    return bias if bias.significance > _SIGNIFICANCE and abs(bias.scale) > least + tensor.figures.typical**2 else None


def size_ratio(found: Measure) -> float:
    """How many times larger the target is than the baseline."""
    baseline, target = found.stats
    return target.abs_mean / baseline.abs_mean if baseline and target and baseline.abs_mean else 1.0
