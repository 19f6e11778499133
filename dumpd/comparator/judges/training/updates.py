"""How far an optimizer may carry two runs' weights apart, when their gradients differ only by rounding.

Adam divides each element's step by the size of its gradient. So an element whose gradient is mostly rounding takes a
full step in any direction, and the weights end up much further apart than the gradients were.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.decisions import Decision, Excuse, by_trials
from dumpd.comparator.judges.limits import Limit, whole_limit
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.precision import rounding
from dumpd.comparator.measure.sums import widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.store.format.dtypes import Array

UNSEEN_TRAINING = (
    "The model is in training mode. If an optimizer ran between the steps, it may have grown rounding into this "
    'difference: capture with "params": true, and that is allowed for.'
)
_STEP_GAIN = 4
"""A step whose sign has flipped is off by twice its length."""
_MOMENTUM_GAIN = 2
_UNSEEN_STEP = 1 / 8
"""A step's length as a share of its weight, where the weights were not captured."""
_FAR, _FAR_ROUNDINGS, _GROWTH = 0.2, 200, 50
_DRIFTED = Excuse(
    "different, but the runs' weights have drifted too far apart to tell a bug from that. Compare fewer steps",
    "impossible",
    is_noise=True,
)
_QUANTIZED_GAIN = 2


class Updates:
    """Judges the weights that `params` stores, and follows how far they have drifted."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.noise = 0.0
        """The worst error among the gradients that have agreed. While it is 0, the weights have no cause to differ."""
        self._noise_before = 0.0
        self._weights: dict[str, TensorMeasurement] = {}
        self._earlier: dict[str, TensorMeasurement] = {}
        self._gradients: dict[str, TensorMeasurement] = {}
        self._by_module: dict[str | None, list[TensorMeasurement]] = {}
        """This round's weights that agree."""
        self._replica: object = None
        self._first_size = self._size = 0.0
        """Of the baseline's largest activation: before the weights had drifted, and in any round so far."""

    def begin(self, round: Round) -> None:
        if round.place.replica is not self._replica:
            self._replica, self.noise, self._weights, self._gradients = round.place.replica, 0.0, {}, {}
            self._size = 0.0
        if not self._noise_before:
            self._first_size = self._size
        self._earlier, self._by_module, self._noise_before = dict(self._weights), {}, self.noise

    def learn(self, value: Measurement, decision: Decision) -> None:
        if (entry := value.entry).kind == "output" and value.tensor and value.is_activation:
            baseline = value.tensor.figures.stats[0]
            self._size = max(self._size, min(value.size, 2 * baseline.abs_mean) if baseline else 0.0)
        elif entry.kind == "param" and value.tensor:
            self._weights[entry.name] = value.tensor
            for module in (entry.module, entry.parent):  # A parent may use its child's weight by itself.
                self._by_module.setdefault(module, []).extend([] if decision.differs else [value.tensor])

    def note_gradients(self, backward: Sequence[Measurement], noise: float) -> None:
        self.noise = max(self.noise, noise)
        for value in backward:
            if (entry := value.entry).kind == "grad" and entry.is_per_weight and value.tensor:
                self._gradients[entry.value_name] = value.tensor

    def decide(self, value: Measurement, tensor: TensorMeasurement, dtype: str) -> Decision:
        limit = self._limit(value, tensor, dtype)
        return replace(by_trials(tensor, limit.accepts), limit=limit)

    def _limit(self, value: Measurement, tensor: TensorMeasurement, dtype: str) -> Limit:
        entry, found, precision = value.entry, tensor.figures, self._context.precision
        is_stored_alike = precision.is_alike and len({bundle.entry.dtype for bundle in value.pair.bundles}) == 1
        error = rounding(dtype) / (64 if is_stored_alike and not precision.is_training else 1) * found.offset_ratio
        # Its fingerprint has shown whether rounding to fewer bits explains it.
        for each in self._context.weights_of(entry.module) if self._context.weights.is_quantized else ():
            if each.name == entry.name and each.outcome == "agrees" and each.error > error:
                return whole_limit(dtype, _QUANTIZED_GAIN * each.error)
        at_first = Limit(dtype, error, 2 * error)
        if not self.noise or at_first.accepts(found):
            return at_first
        if (earlier := self._earlier.get(entry.name)) is None:
            return whole_limit(dtype, error + self._unseen)
        error += _explained(earlier, tensor, self._gradients.get(entry.name), self.noise)
        # The limit is held against the error with each row's mean taken off, which is larger for a norm's weight.
        return whole_limit(dtype, error * found.error / (found.rel_l2 or math.inf))

    def drift_of(self, module: str | None, result_size: float) -> float:
        """The relative error that a module's weights may bring to a result with this root mean square."""
        if not (self.noise and self._by_module) or (self._context.is_filtered and module not in self._by_module):
            return self._unseen
        errors = [self.noise]
        for found in (each.figures for each in self._by_module.get(module, ())):
            # A bias begins at zero, so its own relative error says little.
            share = min(1.0, found.size / (result_size or math.inf)) if found.rows <= 1 else 1.0
            # One channel may carry most of a result, and then it is that element of a vector which counts.
            error = found.max_abs / (found.size or math.inf) if found.rows <= 1 else 0.0
            errors.append(max(error, found.worst_error) * share)
        return max(errors)

    def for_drift(self, value: Measurement, decision: Decision) -> Excuse | None:
        """Training amplifies rounding from step to step, until a difference of that size proves nothing."""
        if not (noise := self._noise_before) or value.tensor is None or decision.limit is None or decision.fault:
            return None
        if self._first_size and value.entry.kind != "param":
            # A softmax multiplies an error by the size of its scores, which are products of two activations.
            noise *= (self._size / self._first_size) ** 2
        found, is_far = value.tensor.figures, noise > min(_FAR, _FAR_ROUNDINGS * rounding(decision.limit.dtype))
        return _DRIFTED if is_far and not found.mismatches and found.error < _GROWTH * noise else None

    @property
    def _unseen(self) -> float:
        """The share of steps that flip goes with the gradients' error, so the steps' error goes with its root."""
        return max(self.noise, math.sqrt(self.noise) * _UNSEEN_STEP)


def _explained(
    earlier: TensorMeasurement, now: TensorMeasurement, gradient: TensorMeasurement | None, noise: float
) -> float:
    """The relative error that the last step's gradients, and the weight's error before it, account for."""
    before, after = ([widened(side).reshape(-1) for side in each.worst.arrays()] for each in (earlier, now))
    if before[0].size != after[0].size:
        return 0.0
    with np.errstate(all="ignore"):
        moved = max(_norm(new - old) for old, new in zip(before, after, strict=True))
        doubt = math.sqrt(noise) if gradient is None else _elementwise_error(gradient)
        gap = _MOMENTUM_GAIN * _norm(before[0] - before[1]) + _STEP_GAIN * doubt * moved
        explained = gap / (max(map(_norm, after)) or math.inf)
    return explained if math.isfinite(explained) else 0.0


def _elementwise_error(gradient: TensorMeasurement) -> float:
    """The root mean square of each element's own relative error."""
    left, right = map(widened, gradient.worst.arrays())
    sizes = np.maximum(np.abs(left), np.abs(right))
    errors = np.minimum(1, np.abs(left - right)[sizes > 0] / sizes[sizes > 0])
    return max(_norm(errors) / math.sqrt(errors.size or 1), gradient.figures.rel_l2)


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))
