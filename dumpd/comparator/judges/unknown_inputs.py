"""Judges a value whose inputs were not captured: a dump, a module under a filter, or the root's input.

Beyond a fixed limit it differs. Within that it is undecided where it has jumped further than the layers between can
take it, since a bug of that size and rounding look alike.
"""

import math
from dataclasses import replace

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Excuse
from dumpd.comparator.judges.inheritance import Inheritance
from dumpd.comparator.judges.limits import Limit, fixed_limit
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.precision import is_coarse, model_rounding
from dumpd.comparator.measure.scale_bias import ScaleBias

UNSEEN_INPUTS = Excuse(
    "further apart than what was compared before it explains. Capture what it is made from too",
    "impossible",
    is_noise=True,
)
_DRIFTED_INPUTS = Excuse(
    "an input that has drifted apart over the steps, by rounding or by a bug outside the model. Compare fewer steps",
    "impossible",
    is_noise=True,
)
_QUANTIZED_MODEL_GAIN, _QUANTIZED_LAYER_GAIN = 8, 4
_LAYER_SHARE = 1 / 3
"""Of the rounding that builds up over a whole model, the most that one layer adds, or the code that makes its input."""
_NARROW_ROWS = 4
"""One row of a feature map has few values, and may be nearly all zeros."""
_JUMP, _TOKEN_JUMP, _STANDS_OUT = 5, 3, 12
_LEAN_SHARE, _LEAN_OF_ERROR, _SIGNIFICANCE = 1 / 5, 0.35, 10


def widened_for_quantization(limit: Limit, error: float) -> Limit:
    """A fixed limit, for a model in which each matrix product may add that error."""
    most = max(limit.gain, _QUANTIZED_MODEL_GAIN * error)
    return replace(limit, gain=most, token_gain=max(limit.token_gain, 3 * most), whole=max(limit.whole, most))


class UnknownInputs:
    """Gives the limits and excuses of one round's values whose inputs were not captured."""

    def __init__(
        self, flow: Dataflow, context: Context, inheritance: Inheritance, round: Round, *, is_first: bool
    ) -> None:
        self._flow, self._context, self._inheritance = flow, context, inheritance
        self._token_count, self._is_first = round.token_count, is_first
        self._layer, self._has_begun = -1, False
        """The last layer of which a float was measured, and whether any module has returned."""

    def limit_for(self, value: Measurement, dtype: str | None) -> Limit:
        if self._is_given(value) and self._is_first and is_coarse(dtype):
            limit = fixed_limit(dtype, self._token_count)
            return replace(limit, gain=limit.gain * _LAYER_SHARE, whole=limit.whole * _LAYER_SHARE)
        limit = fixed_limit(dtype, self._token_count, self._inheritance.agreed)
        if value.tensor and len(value.tensor.shape) > 3 and not value.tensor.figures.tokens.size:
            limit = replace(limit, token_gain=_NARROW_ROWS * limit.token_gain)
        if value.entry.is_of_root("input") or not self._context.quantization_error:
            return limit
        return widened_for_quantization(limit, self._context.quantization_error)

    def learn(self, value: Measurement, decision: Decision) -> None:
        self._has_begun |= value.entry.kind == "output"
        if value.tensor and value.is_activation and value.entry.layer_id is not None and decision.is_measured_alike:
            self._layer = value.entry.layer_id

    def bias_of(self, value: Measurement, limit: Limit) -> ScaleBias | None:
        """A scale bias that rounding cannot explain, however many operators have rounded the value."""
        assert value.tensor is not None
        found = value.tensor.figures
        least = max(_LEAN_SHARE * model_rounding(limit.dtype), _LEAN_OF_ERROR * found.typical)
        if found.typical <= least or limit.aside is not None or self._is_allowed_more(value):
            return None
        bias = value.tensor.worst.biases[0]
        return bias if bias.significance > _SIGNIFICANCE and abs(bias.scale) > least else None

    def excuse_of(self, value: Measurement, limit: Limit) -> Excuse | None:
        assert value.tensor is not None
        found, (whole, token) = value.tensor.figures, self._inheritance.agreed
        if limit.aside is not None or self._context.calibration.of(value):
            return None
        floor = model_rounding(limit.dtype) * (1 + 1 / (self._token_count or math.inf))
        if self._is_given(value):
            return _DRIFTED_INPUTS if is_coarse(limit.dtype) and found.error > _LAYER_SHARE * floor else None
        # With experts, a token far off from the others may be a tie. Without noise in the others it is none.
        is_dense = all(tree.weight_shapes and not tree.has_experts for tree in self._flow.trees)
        stands_out = found.worst_error > max(_STANDS_OUT * found.median_error, _STANDS_OUT / 2 * token, floor)
        if stands_out and found.tokens.size and found.rows >= _STANDS_OUT and (is_dense or not found.median_error):
            return UNSEEN_INPUTS
        if value.entry.layer_id is None or not is_coarse(limit.dtype):
            return None
        layer = max(_LAYER_SHARE * floor, _QUANTIZED_LAYER_GAIN * self._context.quantization_error)
        added = layer * math.sqrt(max(1, abs(value.entry.layer_id - self._layer)))
        has_jumped = found.median_error > max(added, _JUMP * whole)
        has_jumped |= is_dense and found.worst_error > max(_TOKEN_JUMP * added, 2 * _JUMP * token)
        return UNSEEN_INPUTS if has_jumped else None

    def _is_given(self, value: Measurement) -> bool:
        """Whether it is an input from the caller, and not from an earlier pipeline stage."""
        return value.entry.is_of_root("input") and not self._has_begun

    def _is_allowed_more(self, value: Measurement) -> bool:
        is_quantized = self._context.quantization_error and not value.entry.is_of_root("input")
        return bool(is_quantized or self._context.calibration.of(value))
