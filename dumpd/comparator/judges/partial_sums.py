"""Tells whether shards that agree only when summed are a design or a missing all-reduce.

A partial sum is fine only if something reduces it before it is used, and only later tensors can show that.
"""

from dataclasses import replace

import numpy as np

from dumpd.comparator.align.layouts.plans import shards_of
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Excuse
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement

_RELATED_COSINE = 0.5
UNPROVEN = Excuse(
    "equal only when the ranks are summed, and nothing captured shows that the model sums them. "
    "Capture the enclosing module's output too",
    "impossible",
    is_noise=True,
)


def as_a_partial_sum(value: Measurement, decision: Decision, flow: Dataflow, *, is_first: bool) -> Decision:
    """`decision` is on the sum. `is_first` says that nothing has differed before it."""
    tensor = value.tensor
    assert tensor is not None
    # A sum of floats may miss by a bias that each rank added. One of integers that misses is a coincidence.
    if decision.differs and (tensor.figures.exact or not is_first):
        return decision
    # One stored tensor can be an output and then an input. What either place shows holds for both.
    shown = {_is_reduced(each, flow) for each in flow.places_of(value)}
    # Where both runs leave it unreduced, that is no difference between them, and still no proof.
    if False in shown and len(tensor.summed_sides) == 1:
        return replace(decision, outcome="differs", excuse=None, fault="missing_reduction", is_new=is_first)
    if not decision.differs and shown - {None} != {True}:
        return replace(decision, outcome="undecided", excuse=UNPROVEN)
    return decision


def _is_reduced(partial: Measurement, flow: Dataflow) -> bool | None:
    """None where no later tensor tells."""
    assert partial.tensor is not None
    if partial.entry.is_of_root("output"):
        return False
    side, enclosing = partial.tensor.summed_sides[-1], set(flow.enclosing_results(partial))
    all_were_near, has_rival = True, False
    for at in range(flow.index[partial] + 1, len(flow.measurements)):
        later = flow.measurements[at]
        if (tensor := later.tensor) is None or later.entry.is_backward:
            continue
        if side in tensor.summed_sides:
            was_passed_on = partial.entry.kind == "input" and all_were_near and not tensor.is_near
            if was_passed_on or later.entry.is_of_root("output"):
                return False
            has_rival |= tensor is not partial.tensor
            continue
        is_proof = later in enclosing or _is_same_on_other_side(later, partial, side)
        if (is_proof or all_were_near) and _ranks_differ(tensor, partial.tensor, side):
            return has_rival and _is_unrelated(tensor, partial.tensor, side)
        if is_proof:
            return True
        all_were_near &= tensor.is_near
    return None


def _is_unrelated(tensor: TensorMeasurement, partial: TensorMeasurement, side: str) -> bool:
    """Whether what sets the ranks apart here is something other than this partial sum."""
    here, there = tensor.difference_between_ranks(side), partial.difference_between_ranks(side)
    if here.size != there.size:
        return False
    return bool(abs(np.vdot(here, there)) < _RELATED_COSINE * np.linalg.norm(here) * np.linalg.norm(there))


def _ranks_differ(tensor: TensorMeasurement, partial: TensorMeasurement, side: str) -> bool:
    """Beside a large residual, an unreduced sum can be as small as rounding. But it keeps the ranks as far apart."""
    if not (spread := tensor.spread(side)):
        return False
    # Over many steps, ranks that are apart in a few have a fault of their own.
    if len({shard.step for shard in shards_of(tensor.worst.target)}) > 1 and not any(it.median_error for it in spread):
        return False
    apart = max(each.mean_abs for each in spread) > max(each.mean_abs for each in partial.spread(side)) / 10
    return apart or not all(map(tensor.comes_near, spread))


def _is_same_on_other_side(later: Measurement, partial: Measurement, side: str) -> bool:
    bundles = [each.pair.target if side == "baseline" else each.pair.baseline for each in (later, partial)]
    return len({bundle.entry.checksum for bundle in bundles if bundle}) == 1
