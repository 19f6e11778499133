"""Finds the wrong one among weights' gradients. Clipping by their total norm lets it scale all the others."""

import math
import statistics
from collections.abc import Sequence

from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.training.loss_scale import error_at, size_ratio

_FEWEST = 3
_NEARLY_ALL = 0.9


def is_weights_gradient(result: Result) -> bool:
    return result.entry.kind == "grad" and result.entry.is_per_weight


def culprit_first(results: Sequence[Result]) -> Sequence[Result]:
    """If the first failure is a weight's gradient, moves the gradient that stands out most into its place."""
    first = next((each for each in results if each.has_failed), None)
    if first is None or first.tensor is None or not is_weights_gradient(first):
        return results
    excess = _beyond_a_factor(results)[1]
    largest = max(excess.values(), default=0.0)
    found = next((each for each in excess if excess[each] >= largest / 2 > 0.5 and each.has_failed), first)
    # A tied weight's gradient is finished by the module that the backward pass reaches last.
    culprit = [each for each in results if each.tensor is found.tensor and each.has_failed][-1]
    at = results.index(first)
    return [*results[:at], culprit, *(each for each in results[at:] if each is not culprit)]


def shared_factor(results: Sequence[Result]) -> float | None:
    """The one factor by which all weights' gradients differ, or None if that does not explain them."""
    factor, excess = _beyond_a_factor(results)
    return factor if excess and max(excess.values()) <= 1 else None


def are_all_wrong(results: Sequence[Result]) -> bool:
    """Whether nearly all of them differ, and by more than one factor."""
    excess = _beyond_a_factor(results)[1]
    wrong = [each for each in excess if excess[each] > 1]
    return len({each.entry.module for each in wrong}) >= _FEWEST and len(wrong) >= _NEARLY_ALL * len(excess)


def _beyond_a_factor(results: Sequence[Result]) -> tuple[float, dict[Result, float]]:
    """If most weights' gradients differ, returns their median factor, and each one's error without that factor in units
    of its limit.
    """
    gradients = {each: each.tensor for each in results if each.tensor and is_weights_gradient(each)}
    failed = {each: tensor for each, tensor in gradients.items() if each.has_failed}
    if len(set(failed.values())) < max(_FEWEST, len(gradients) / 2):
        return 1.0, {}
    factor = statistics.median(list(filter(None, map(size_ratio, failed.values()))) or [1.0])
    return factor, {
        each: math.inf if each.decision.fault == "unreduced_gradient" else error_at(tensor, factor) / limit.whole
        for each, tensor in gradients.items()
        # A gradient that passed although it is beyond its limit holds nothing but rounding noise.
        if (limit := each.decision.limit) and (each.decision.differs or limit.accepts(tensor.figures))
    }
