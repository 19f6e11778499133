"""What only the rest of a round can settle: partial sums, unchecked order, and arguments that describe the batch."""

from collections.abc import Sequence

from dumpd.comparator.judging.batching import is_an_address
from dumpd.comparator.measure.selection import is_a_setting
from dumpd.comparator.model.records import CauseKind
from dumpd.comparator.statistics.outcomes import Outcome

UNORDERED = (
    "alike, but its statistics do not show each value's place, being of unlike shards, a mask or huge integers, and "
    'nothing later vouches for it. Also capture what follows it, or use "mode": "tensors"'
)
_NEVER_SUMMED = "right only as a sum over the ranks, and nothing later shows that the model takes that sum"


def settle(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        outcome.is_setup = _describes_the_batch(outcome)
    tensors = [each for each in outcomes if each.readings and not each.is_setup]
    for is_backward in (False, True):
        _settle_flow(
            [each for each in tensors if _is_in_flow(each) and (each.pair.entry.kind == "grad") == is_backward]
        )
    # Nothing in the step is computed from these.
    for each in (each for each in tensors if each.status == "passed" and not _is_in_flow(each)):
        if each.readings[0].is_partial:
            _fail_as_unreduced(each, "replicas_disagree")
        elif not each.readings[0].worst.checks_order and not is_a_setting(each.pair.entry):
            each.revise("skipped", UNORDERED)


def _is_in_flow(outcome: Outcome) -> bool:
    return outcome.pair.entry.of != "param" and not is_a_setting(outcome.pair.entry)


def _settle_flow(outcomes: Sequence[Outcome]) -> None:
    """From the last tensor back. A whole result that agrees shows that what it was made from was in order."""
    is_vouched, following = False, None
    for each in reversed(outcomes):
        reading, entry = each.readings[0], each.pair.entry
        if each.status != "passed":
            following = each
        elif reading.is_partial:
            if following is None:
                each.revise("skipped", _NEVER_SUMMED)
            elif following.status == "failed" and entry.kind != "grad":
                _fail_as_unreduced(each, "missing_reduction")
        elif not reading.worst.checks_order:
            if not is_vouched and (following is None or following.reason == UNORDERED):
                each.revise("skipped", UNORDERED)
        elif entry.kind != "param":
            # One dumped value says nothing of another.
            is_vouched, following = is_vouched or entry.kind in ("output", "grad"), each


def _fail_as_unreduced(outcome: Outcome, kind: CauseKind) -> None:
    side = "target" if outcome.readings[0].target.is_partial else "baseline"
    outcome.kind, outcome.ranks = kind, outcome.pair.bundles[0].ranks
    outcome.revise(
        "failed",
        f"The {side}'s ranks each hold a different tensor. Their fingerprints add up to the other run's, but the "
        "model goes on without summing them: look for a missing all-reduce.",
    )


def _describes_the_batch(outcome: Outcome) -> bool:
    """Two attention back ends spell one mask differently, and two runs name their requests as they please."""
    pair = outcome.pair
    if outcome.status in ("passed", "errored") or len(pair.bundles) < 2 or pair.was_dropped:
        return False
    if pair.entry.role == "requests":
        return True
    forms = {(len(bundle.entry.shape), (bundle.entry.dtype or "").count("float")) for bundle in pair.bundles}
    return is_an_address(pair.entry) and (len(forms) > 1 or not outcome.readings)
