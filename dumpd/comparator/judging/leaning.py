"""Rounding errs both ways alike. A difference that leans one way over many elements is a bug, however small."""

from dumpd.comparator.judging.limits import Given
from dumpd.comparator.judging.noise import Noise
from dumpd.comparator.measure.scale_bias import Leaning
from dumpd.comparator.measure.tensors import Finding

_SIGNIFICANCE = 10
_NORM_SIGNIFICANCE = 4.5
_ROUNDINGS = 1.2
"""A constant that one kernel rounds, and the other does not, leans by up to one."""
_NORM_ROUNDINGS = 1 / 64
_SHARE_OF_NOISE = 0.35


def suspect_leaning(
    finding: Finding, given: Given, sources: list[tuple[Finding | None, Noise]], *, has_same_weights: bool
) -> Leaning | None:
    """Only a plain operator whose inputs are all known can be held to lean no more than they do."""
    origin, inherited, found = given.origin, given.inherited, finding.worst.measure
    if not (origin.is_plain and found.rel_l2):
        return None
    # With equal inputs and weights, a 16-bit norm is left with unbiased rounding alone.
    is_exacting = origin.kind == "norm" and has_same_weights and not inherited.worst and given.rounding > 1e-4
    if not is_exacting and found.rel_l2 < given.rounding / 8:
        return None
    for part, leaning in enumerate(finding.leanings):
        roundings, significance = (
            (_NORM_ROUNDINGS, _NORM_SIGNIFICANCE) if is_exacting and not part else (_ROUNDINGS, _SIGNIFICANCE)
        )
        limit = max(
            roundings * given.rounding, _SHARE_OF_NOISE * inherited.spread, 2 * given.seen.scale if given.seen else 0
        )
        if leaning.significance > significance and abs(leaning.scale) > limit:
            theirs = [each.leanings for each, noise in sources if each and noise.worst and not each.worst.measure.exact]
            carried = (abs(each[part].scale) for each in theirs if not part or each[part].columns == leaning.columns)
            if abs(leaning.scale) > limit + 2 * max(carried, default=0.0):
                return leaning
    return None
