"""How far an optimizer may carry two runs' weights apart, when their gradients differ only by rounding.

Adam divides each element's step by the size of its gradient. So an element whose gradient is mostly rounding takes a
full step in any direction, and the weights end up much further apart than the gradients were.
"""

import math
from collections.abc import Sequence

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.tolerance import Tolerance, rounding
from dumpd.comparator.measure.sums import widened
from dumpd.comparator.measure.tensors import Finding
from dumpd.comparator.results import Result
from dumpd.store.dtypes import Array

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
_DRIFTED = "different, but the runs' weights have drifted too far apart to tell a bug from that. Compare fewer steps"


class Updates:
    def __init__(self, *, is_filtered: bool) -> None:
        self._is_filtered = is_filtered
        self.noise = 0.0
        """The worst error among the gradients that have agreed. While it is 0, the weights have no cause to differ."""
        self._noise_before = 0.0
        self._weights: dict[str, Finding] = {}
        self._earlier: dict[str, Finding] = {}
        self._gradients: dict[str, Finding] = {}
        self._by_module: dict[str | None, list[Finding]] = {}
        self._replica: object = None

    def begin(self, results: Sequence[Result], round: Round) -> None:
        if round.place.replica is not self._replica:
            self._replica, self.noise, self._weights, self._gradients = round.place.replica, 0.0, {}, {}
        self._earlier, self._by_module, self._noise_before = dict(self._weights), {}, self.noise
        for result in results:
            if (entry := result.pair.entry).kind == "param" and result.finding:
                self._weights[entry.name] = result.finding
                for module in (entry.module, entry.parent):  # A parent may use its child's weight by itself.
                    self._by_module.setdefault(module, []).append(result.finding)

    def note_gradients(self, results: Sequence[Result], noise: float) -> None:
        self.noise = max(self.noise, noise)
        for result in results:
            if (entry := result.pair.entry).kind == "grad" and entry.is_per_weight and result.finding:
                self._gradients[entry.value_name] = result.finding

    def tolerance_of(self, result: Result, finding: Finding, at_first: Tolerance) -> Tolerance:
        """For a weight, which must meet `at_first` as long as nothing has moved it."""
        entry, found = result.pair.entry, finding.worst.measure
        if not self.noise or at_first.accepts(found):
            return at_first
        if (earlier := self._earlier.get(entry.name)) is None:
            return Tolerance.of_the_whole(at_first.dtype, at_first.typical + self._unseen)
        limit = at_first.typical + _explained(earlier, finding, self._gradients.get(entry.name), self.noise)
        # The limit is held against the error with each row's mean taken off, which is larger for a norm's weight.
        return Tolerance.of_the_whole(at_first.dtype, limit * found.error / (found.rel_l2 or math.inf))

    def drift_of(self, module: str | None, result_size: float) -> float:
        """The relative error that a module's weights may bring to a result with this root mean square."""
        if not (self.noise and self._by_module) or (self._is_filtered and module not in self._by_module):
            return self._unseen
        errors = [self.noise]
        for found in (each.worst.measure for each in self._by_module.get(module, ()) if each.passed):
            # A bias begins at zero, so its own relative error says little.
            share = min(1.0, found.size / (result_size or math.inf)) if found.rows <= 1 else 1.0
            errors.append(found.worst_row * share)
        return max(errors)

    def settle_drift(self, results: Sequence[Result]) -> None:
        """Training amplifies rounding from step to step, until a failure of that size proves nothing."""
        for result in results if (noise := self._noise_before) else ():
            if result.record.status != "failed" or result.record.reason or (finding := result.finding) is None:
                continue
            found, tolerance = finding.worst.measure, finding.tolerance
            is_far = noise > min(_FAR, _FAR_ROUNDINGS * rounding(tolerance.dtype)) and not tolerance.predicate
            if is_far and not (found.mismatches or found.exact) and found.error < _GROWTH * noise:
                result.revise("skipped", _DRIFTED)

    @property
    def _unseen(self) -> float:
        """The share of steps that flip goes with the gradients' error, so the steps' error goes with its root."""
        return max(self.noise, math.sqrt(self.noise) * _UNSEEN_STEP)


def _explained(earlier: Finding, now: Finding, gradient: Finding | None, noise: float) -> float:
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


def _elementwise_error(gradient: Finding) -> float:
    """The root mean square of each element's own relative error."""
    left, right = map(widened, gradient.worst.arrays())
    sizes = np.maximum(np.abs(left), np.abs(right))
    errors = np.minimum(1, np.abs(left - right)[sizes > 0] / sizes[sizes > 0])
    return max(_norm(errors) / math.sqrt(errors.size or 1), gradient.worst.measure.rel_l2)


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values))
