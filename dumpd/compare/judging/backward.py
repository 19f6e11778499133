"""Judges a round's gradients and optimizer state, in the order of the backward pass."""

import math
from collections.abc import Sequence

import numpy as np

from dumpd.compare.judging.precision import Precision
from dumpd.compare.judging.tolerance import Tolerance, without_inputs
from dumpd.compare.results import Result
from dumpd.compare.tensors import Finding, widened
from dumpd.store.dtypes import epsilon
from dumpd.store.records import Entry

UNREDUCED = "the ranks hold different gradients for one weight"
_ANY = 1e300
"""One row's gradient can cancel to nothing, so only the whole tensor has a limit."""
_STATE_GAIN = 2
"""Optimizers keep squares, which have twice the relative error."""
_NEGLIGIBLE = 8


def is_backward(entry: Entry) -> bool:
    return entry.kind in ("grad", "optimizer")


def of_the_whole(dtype: str, noise: float, gain: float = 1) -> Tolerance:
    return Tolerance(dtype, _ANY, _ANY, gain * without_inputs(dtype, None, (noise, noise)).whole)


class BackwardJudge:
    def __init__(self, precision: Precision) -> None:
        self.drift = 0.0
        """The worst error among gradients that agree. An optimizer turns it into a difference between the weights."""
        self._precision = precision

    def judge(self, results: Sequence[Result], forward: Sequence[Result]) -> None:
        passed = [each.finding for each in forward if each.finding and each.record.status == "passed"]
        noise = max((each.worst.measure.error for each in passed if not each.worst.measure.exact), default=0.0)
        activations = None
        for finding in passed:
            activations = self._precision.carried(activations, finding.tolerance.dtype)
        scale, negligible = None, _negligible_weights(results)
        for result in results:
            if (finding := result.finding) is None:
                continue
            entry, dtype = result.pair.entry, self._precision.of(result.pair, activations)
            if dtype is not None and not finding.tolerance.predicate:
                tolerance = of_the_whole(dtype, noise, _STATE_GAIN if entry.kind == "optimizer" else 1)
                finding.tolerance = finding.replica_tolerance = tolerance
                limit = tolerance.whole
                if entry.is_per_weight:
                    finding.is_tie = _weight_of(entry) in negligible
                else:
                    scale = scale or _loss_scale(result, finding, limit)
                    finding.is_tie = scale != 1 and _error_at(finding, scale) <= limit
            result.settle()
            # An activation's gradient may be summed further on. Nothing comes after a weight's.
            if entry.is_per_weight and finding.summed_sides and not finding.is_tie:
                result.revise("failed", UNREDUCED)
            elif finding.passed and not finding.is_tie:
                noise = max(noise, finding.worst.measure.error)
                self.drift = max(self.drift, finding.worst.measure.error)


def _loss_scale(first: Result, finding: Finding, limit: float) -> float:
    """Data-parallel ranks each take the mean over their own part, which makes every activation's gradient larger.

    Only the loss's own gradient sets this factor, so a later gradient that is reduced twice still fails.
    """
    sizes = [bundle.replica.size for bundle in first.pair.bundles]
    if finding.agrees or sizes[0] == sizes[1] or all(map(finding.is_replicated, finding.layouts)):
        return 1.0
    target, baseline = ([parts for parts in range(1, size + 1) if size % parts == 0] for size in sizes)
    scales = {ours / theirs for ours in target for theirs in baseline}
    return next((scale for scale in sorted(scales) if _error_at(finding, scale) <= limit), 1.0)


def _error_at(finding: Finding, scale: float) -> float:
    errors = []
    for trial in finding.trials:
        baseline, target = map(widened, trial.arrays())
        with np.errstate(all="ignore"):
            difference = float(np.linalg.norm(target / scale - baseline))
            errors.append(difference and difference / (float(np.linalg.norm(baseline)) or math.nan))
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _negligible_weights(results: Sequence[Result]) -> set[str]:
    """Those whose gradient is nothing but rounding in both runs, as that of a bias on attention's keys is."""
    gradients = [
        (each.pair.entry, each.finding.worst.measure)
        for each in results
        if each.finding and each.pair.entry.kind == "grad" and each.pair.entry.is_per_weight
    ]
    largest: dict[str | None, float] = {}
    for entry, found in gradients:
        largest[entry.module] = max(largest.get(entry.module, 0.0), found.size)
    return {
        _weight_of(entry)
        for entry, found in gradients
        if not found.mismatches
        and max(found.size, found.mean_abs)
        < min(_NEGLIGIBLE * (epsilon(entry.dtype or "") or 0), 0.01) * largest[entry.module]
    }


def _weight_of(entry: Entry) -> str:
    return entry.name.removesuffix(".grad") if entry.kind == "grad" else entry.name.rpartition(".optimizer.")[0]
