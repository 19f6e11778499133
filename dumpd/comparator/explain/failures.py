"""Says which of a tensor's figures made it fail. The verdict, the records and the pictures all go by this."""

import math

import numpy as np

from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.trials import Trial
from dumpd.comparator.model.records import Failure
from dumpd.core.wording import counted
from dumpd.store.format.dtypes import Array

_UNREDUCED = ("missing_reduction", "unreduced_gradient")


def failure_of(tensor: TensorMeasurement, decision: Decision) -> Failure:
    found = tensor.figures
    if decision.fault in _UNREDUCED:
        return Failure("Its figures are those of the ranks' sum, which the model never takes")
    if found.mismatches and not found.exact:
        return Failure(f"NaN or Inf differs at {counted(found.mismatches, 'element')}")
    if decision.fault == "rerouted" and decision.tokens is not None:
        return Failure(f"The top-k choice differs for {counted(len(decision.tokens), 'token')}")
    if not (decision.wrong_trials or all(decision.replicas_agree.values())):
        return Failure("Its ranks should hold one tensor, and do not")
    return size_of(tensor, decision)


def size_of(tensor: TensorMeasurement, decision: Decision) -> Failure:
    found, limit = (decision.wrong_trials or [tensor.worst])[0].measure, decision.limit
    found = tensor.figures if tensor.worst in decision.wrong_trials else found
    if decision.evidence:
        return Failure(decision.evidence)
    if found.mismatches:
        return Failure(f"It differs in {counted(found.mismatches, 'element')} of {math.prod(tensor.shape):,}")
    if decision.rule:
        return Failure(f"Its rel_diff is {found.rel_diff:.2g}, and the rule is {decision.rule}")
    if limit is None:
        return Failure(f"Its relative L2 error is {found.rel_l2:.2g}, where integers must be equal")
    if bias := decision.bias:
        by = f"{bias.significance:.0f} standard errors"
        return Failure(f"Its error of {found.typical:.2g} is small, but leans one way by {by}, as rounding does not")
    if math.isfinite(limit.gain) and (gain := limit.median_gain(found)) > limit.gain:
        error, most = found.median_error, found.median_error * limit.gain / gain
        whose = "Beside its offset or its huge entries, its" if error > 2 * found.typical else "Its"
        words = f"{whose} relative L2 error is {error:.2g} in the median token"
    elif found.error > limit.whole or not (excess := limit.unit_excess(found)).any():
        error, most = found.error, limit.typical
        words = f"Its relative L2 error is {error:.2g}"
    else:
        error = float(found.errors[excess.argmax()])
        most, words = error / float(excess.max()), f"Its worst token has a relative L2 error of {error:.2g}"
    return Failure(f"{words}, where rounding in {limit.dtype} allows {most:.2g}", error, most)


def failing_tokens(trial: Trial, decision: Decision, failure: Failure) -> Array:
    """Marks those of a trial's tokens that a tensor fails in. A fault of the whole tensor is in all of them."""
    found, limit = trial.measure, decision.limit
    if decision.fault in _UNREDUCED:
        return np.ones(len(found.tokens), bool)
    if decision.wrong_trials and trial not in decision.wrong_trials:
        return np.zeros(len(found.tokens), bool)
    if limit is None:
        wrong = np.isin(found.tokens, decision.tokens) if decision.fault and decision.tokens is not None else None
        wrong = found.errors > 0 if wrong is None else wrong
    else:
        wrong = np.isinf(found.errors) | (limit.unit_excess(found) > 1)
        wrong |= found.errors >= min(failure.error or math.inf, max(failure.limit or math.inf, limit.typical))
        wrong |= np.isin(found.tokens, () if decision.tokens is None else decision.tokens)
    return wrong if wrong.any() else np.ones(len(found.tokens), bool)
