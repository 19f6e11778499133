"""Judges a round's gradients and optimizer state, in the order of the backward pass."""

import itertools
import math
from collections.abc import Sequence

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.limits import gain_of
from dumpd.comparator.judging.lineage import maker_of
from dumpd.comparator.judging.loss_scale import error_at, is_loss_scaled, loss_scale
from dumpd.comparator.judging.partial_sums import MISSING_REDUCTION
from dumpd.comparator.judging.precision import Precision
from dumpd.comparator.judging.tolerance import ALWAYS_WRONG, Tolerance, without_inputs
from dumpd.comparator.judging.unprovable_gradients import settle_unprovable
from dumpd.comparator.judging.updates import Updates
from dumpd.comparator.measure.tensors import Finding
from dumpd.comparator.results import Result
from dumpd.store.records import OWN_SUFFIX, Entry

UNREDUCED = "the ranks hold different gradients for one weight"
_SHARP_SCORES = (
    "different, but attention's scores are so large that the error they were given can do that. "
    "Run both in float32, and compare the first step"
)
_GAIN = 4
"""How many times the worst error before it a gradient may have. Clean runs of pretrained models reach 2.5."""
_STATE_GAIN = 2
"""Optimizers keep squares, which have twice the relative error."""
_NEGLIGIBLE = 0.02


def is_backward(entry: Entry) -> bool:
    return entry.kind in ("grad", "optimizer")


class BackwardJudge:
    def __init__(self, precision: Precision, updates: Updates) -> None:
        self._precision, self._updates = precision, updates

    def judge(self, results: Sequence[Result], forward: Sequence[Result], round: Round) -> None:
        passed = [each.finding for each in forward if each.finding and each.record.status == "passed"]
        activations = None
        for each in passed:
            activations = self._precision.carried(activations, each.tolerance.dtype)
        # An optimizer's state, and an accumulated gradient, hold the errors of earlier steps.
        noise, worst, scale = max(_forward_noise(forward), self._updates.noise), 0.0, None
        sizes, softmax = _neighbours_sizes(results), _softmax_noise(forward)
        negligible: set[str] = set()
        may_be_scaled = is_loss_scaled(results, forward, round)
        for result in results:
            if (finding := result.finding) is None:
                continue
            entry, dtype = result.pair.entry, self._precision.of(result.pair, activations)
            error = finding.worst.measure.error
            if dtype is not None and not finding.tolerance.predicate:
                limit = max(without_inputs(dtype, None).whole, min(_GAIN * max(noise, worst), ALWAYS_WRONG))
                limit *= _STATE_GAIN if entry.kind == "optimizer" else 1
                finding.tolerance = finding.replica_tolerance = Tolerance.of_the_whole(dtype, limit)
                if entry.is_per_weight:
                    if entry.kind == "grad" and _is_negligible(finding, min(limit, _NEGLIGIBLE) * sizes[result]):
                        negligible.add(entry.value_name)
                    finding.is_tie = _weight_of(entry) in negligible
                elif math.prod(entry.shape) > 1:  # A loss's own gradient is 1, whatever it is the mean of.
                    scale = scale or loss_scale(result, finding, limit, may_be_scaled=may_be_scaled)
                    error = error if scale == 1 else error_at(finding, scale)
                    finding.is_tie = scale != 1 and error <= limit
            result.settle()
            maker = entry.module if entry.of == "input" else entry.parent
            if not (finding.passed or entry.is_per_weight) and finding.tolerance.whole < error <= softmax.get(maker, 0):
                result.revise("skipped", _SHARP_SCORES)
                worst = max(worst, error)
            # An activation's gradient may be summed further on. Nothing comes after a weight's.
            if entry.is_per_weight and finding.summed_sides and not finding.is_tie:
                result.revise("failed", UNREDUCED)
            elif finding.passed and error <= finding.tolerance.whole and not finding.worst.measure.exact:
                worst = max(worst, error)
        self._updates.note_gradients(results, worst)
        settle_unprovable(results, forward, round)
        _settle_partial_sums(results)


def _forward_noise(forward: Sequence[Result]) -> float:
    errors = [0.0]
    for result in forward:
        if result.finding and result.record.status == "passed" and result.pair.entry.kind != "param":
            found = result.finding.worst.measure
            errors += [] if found.exact else [found.error]
            # A token that went to another expert may have any gradient.
            errors += [] if result.ties is None else [math.sqrt(len(result.ties) / max(1, found.rows)) / 2]
    return max(errors)


def _softmax_noise(forward: Sequence[Result]) -> dict[str | None, float]:
    """What each attention module's scores could make of their rounding. Its gradients are products of the same."""
    limits: dict[str | None, float] = {}
    for result in forward:
        if result.finding and result.record.status == "passed" and result.origin and result.origin.kind == "attention":
            maker = maker_of(result.pair.entry)
            limits[maker] = max(limits.get(maker, 0.0), min(gain_of(result.origin) * result.inherited, ALWAYS_WRONG))
    return limits


def _settle_partial_sums(results: Sequence[Result]) -> None:
    """A backward pass is linear, so ranks' parts go on adding up to the right gradient until they meet a whole one."""
    measured = [each for each in results if each.finding and not each.pair.entry.is_per_weight]
    at = next((at for at, each in enumerate(measured) if each.has_failed), None)
    if at is None or (first := measured[at].finding) is None or not (first.has_unequal_replicas or first.summed_sides):
        return
    run = itertools.takewhile(lambda each: each.finding and len(each.finding.summed_sides) == 1, measured[:at][::-1])
    if parts := [each for each in run if not each.pair.entry.name.endswith(OWN_SUFFIX)]:
        parts[-1].revise("failed", MISSING_REDUCTION)


def _neighbours_sizes(results: Sequence[Result]) -> dict[Result, float]:
    """For each weight's gradient, the size of the largest in its module or, for a bias, among its siblings' too."""

    def places(entry: Entry) -> list[object]:
        return [entry.module, *[(entry.parent, entry.name.removeprefix(entry.module or ""))] * (len(entry.shape) == 1)]

    sizes = {
        each: each.finding.worst.measure.size for each in results if each.finding and each.pair.entry.of == "param"
    }
    largest: dict[object, float] = {}
    for result, size in sizes.items():
        for place in places(result.pair.entry) if result.pair.entry.kind == "grad" else ():
            largest[place] = max(largest.get(place, 0.0), size)
    return {each: max(largest.get(place, 0.0) for place in places(each.pair.entry)) for each in sizes}


def _is_negligible(finding: Finding, size: float) -> bool:
    """Nothing but rounding in both runs, as the gradient of a bias on attention's keys is."""
    found = finding.worst.measure
    return not found.mismatches and max(found.size, found.mean_abs) < size


def _weight_of(entry: Entry) -> str:
    return entry.value_name if entry.kind == "grad" else entry.name.rpartition(".optimizer.")[0]
