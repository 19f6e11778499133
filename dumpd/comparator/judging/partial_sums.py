"""Decides whether shards that agree only when summed are a design or a missing all-reduce.

A partial sum is fine only if something reduces it before it is used, and only later tensors can show that.
"""

from collections.abc import Sequence

import numpy as np

from dumpd.comparator.measure.tensors import Finding
from dumpd.comparator.results import Result

MISSING_REDUCTION = "the ranks hold partial sums, and nothing reduces them"
_RELATED_COSINE = 0.5
_UNPROVEN = (
    "equal only when the ranks are summed, and nothing captured shows that the model sums them. "
    "Capture the enclosing module's output too"
)


def settle_partial_sums(results: Sequence[Result]) -> None:
    """Revise the status of each result that rests on an inferred sum."""
    first_failure = next((result for result in results if result.record.status == "failed"), None)
    # One stored tensor can be an output and then an input. What either place shows holds for both.
    places: dict[int, list[int]] = {}
    for index, result in enumerate(results):
        if (finding := result.finding) is None or not finding.summed_sides:
            continue
        # A sum of floats may miss by a bias that each rank added. One of integers that misses is a coincidence.
        if finding.passed or (result is first_failure and not finding.worst.measure.exact):
            places.setdefault(id(finding), []).append(index)
    for indices in places.values():
        shown = {_is_reduced(results, index) for index in indices}
        for result in (results[index] for index in indices):
            assert result.finding is not None
            # Where both runs leave it unreduced, that is no difference between them, and still no proof.
            if False in shown and len(result.finding.summed_sides) == 1:
                result.revise("failed", MISSING_REDUCTION)
            elif result.finding.passed and shown - {None} != {True}:
                result.revise("skipped", _UNPROVEN)


def _is_reduced(results: Sequence[Result], index: int) -> bool | None:
    """None where no later tensor tells."""
    partial = results[index]
    assert partial.finding is not None
    if partial.pair.entry.is_of_root("output"):
        return False
    side = partial.finding.summed_sides[-1]
    nothing_failed, has_rival = True, False
    for result in results[index + 1 :]:
        if (finding := result.finding) is None:
            continue
        if side in finding.summed_sides:
            was_passed_on = partial.pair.entry.kind == "input" and nothing_failed and not finding.passed
            if was_passed_on or result.pair.entry.is_of_root("output"):
                return False
            has_rival |= finding is not partial.finding
            continue
        ranks_differ = _ranks_differ(finding, partial.finding, side)
        is_proof = partial.is_within(result) or _is_same_on_other_side(result, partial, side)
        if ranks_differ and (is_proof or nothing_failed):
            return has_rival and _is_unrelated(finding, partial.finding, side)
        if is_proof:
            return True
        nothing_failed &= finding.passed
    return None


def _is_unrelated(finding: Finding, partial: Finding, side: str) -> bool:
    """Whether what sets the ranks apart here is something other than this partial sum."""
    here, there = finding.difference_between_ranks(side), partial.difference_between_ranks(side)
    if here.size != there.size:
        return False
    return bool(abs(np.vdot(here, there)) < _RELATED_COSINE * np.linalg.norm(here) * np.linalg.norm(there))


def _ranks_differ(finding: Finding, partial: Finding, side: str) -> bool:
    """Beside a large residual, an unreduced sum can lie within tolerance. But it keeps the ranks as far apart."""
    if not (spread := finding.spread(side)):
        return False
    apart = max(each.mean_abs for each in spread) > max(each.mean_abs for each in partial.spread(side)) / 10
    return apart or not all(map(finding.tolerance.accepts, spread))


def _is_same_on_other_side(result: Result, partial: Result, side: str) -> bool:
    bundles = [each.pair.target if side == "baseline" else each.pair.baseline for each in (result, partial)]
    return len({bundle.entry.checksum for bundle in bundles if bundle}) == 1
