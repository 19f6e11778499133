"""Says in which step a difference begins, where one measurement has the tensors of many."""

from dataclasses import replace

import numpy as np

from dumpd.comparator.align.tokens.locating import steps_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import Measure, median
from dumpd.store.format.dtypes import Array

_MUCH_SMALLER = 50
_CLEAN = 3
"""A unit whose error is this many times smaller than most is not among the wrong ones."""
_CHANGE, _STANDARD_ERRORS = 1.5, 4
"""How many times larger the errors must become, for a fault to have begun after the first step."""


def first_wrong_step(value: Measurement, decision: Decision, round: Round) -> tuple[int, Array | None]:
    """Returns the step, and the numbers of the tokens that are wrong in it if tokens are known."""
    if value.unequal_values:
        return value.unequal_values[0].step, None
    if (tensor := value.tensor) is None:
        return round.place.step, None
    if decision.tokens is not None and len(decision.tokens) and tensor.worst.tokens:
        numbers = decision.tokens
    else:
        trial = (decision.wrong_trials or tensor.replica_trials or [tensor.worst])[0]
        if not len(trial.measure.errors):
            return round.place.step, None
        units = _wrong_units(trial.measure, decision if decision.wrong_trials else replace(decision, limit=None))
        if not trial.measure.tokens.size:
            steps = tensor.alignment.steps
            return round.place.step if steps is None else int(
                steps[units[0] * len(steps) // len(trial.measure.errors)]
            ), None
        numbers = trial.measure.tokens[units]
    of_tokens = np.array(steps_of(round, numbers.tolist()))
    return int(of_tokens.min()), numbers[of_tokens == of_tokens.min()]


def _wrong_units(found: Measure, decision: Decision) -> Array:
    errors, limit = np.minimum(found.errors, 1e9), decision.limit
    if limit is None or found.mismatches:
        return np.flatnonzero(errors >= errors.max() / (1 if found.mismatches else _MUCH_SMALLER))
    excess = limit.unit_excess(found)
    is_over = (excess > 1) & (errors >= errors.max(where=excess > 1, initial=0) / _MUCH_SMALLER)
    if is_over.any() and not decision.bias and limit.median_gain(found) <= limit.gain:
        return np.flatnonzero(is_over)
    (units,) = np.nonzero(found.sizes > 0)
    sizes = np.log(errors[units] + median(errors[units]) / _MUCH_SMALLER + 1e-30)
    start = _change_point(sizes)
    least = (sizes[:start].mean() + sizes[start:].mean()) / 2 if start else np.median(sizes) - np.log(_CLEAN)
    # A fault's effect varies from token to token, and may be small in the first one.
    while start > 1 and errors[units[start - 1]] > max(limit.typical, _CLEAN * errors[units[: start - 1]].max()):
        start, least = start - 1, min(least, sizes[start - 1])
    return np.asarray(units[start:][sizes[start:] >= least])


def _change_point(values: Array) -> int:
    """The index from which the values are clearly larger than before, or 0."""
    count, before = len(values), np.arange(1, len(values))
    sums = np.cumsum(values - values.mean())[:-1]
    between = np.square(np.minimum(sums, 0)) * count / (before * (count - before))
    if not between.any():
        return 0
    start = int(between.argmax()) + 1
    within = max(values.var() * count - between.max(), 0) / max(1, count - 2)
    has_grown = values[start:].mean() - values[:start].mean() > np.log(_CHANGE)
    return start if has_grown and between.max() > _STANDARD_ERRORS**2 * within else 0
