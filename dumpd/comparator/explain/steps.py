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
_CHANGE = 3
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
    if not decision.bias and limit.median_gain(found) <= limit.gain and (excess := limit.unit_excess(found)).max() > 1:
        return np.flatnonzero((excess > 1) & (errors >= errors.max(where=excess > 1, initial=0) / _MUCH_SMALLER))
    # Most units are wrong. Those before them are clean if their errors are much smaller.
    return np.flatnonzero(errors >= median(errors[found.sizes > 0]) / _CHANGE)
