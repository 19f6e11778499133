"""Reasons why two weights' sums may differ though the weights do not. Each leaves the weight undecided."""

import re
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.judges.weights.evidence import is_transposed, reordered_axis
from dumpd.comparator.judges.weights.limits import Marks, Rounding
from dumpd.comparator.judges.weights.quantization import is_in_codes
from dumpd.comparator.measure.weight_layouts import LinedUp, Pairing, WeightLayout
from dumpd.comparator.pairing.weights import ReplicaWeights, Weight
from dumpd.store.completeness import never_ran

_LARGEST_FLOAT16 = 65504.0
_TABLE_NORM = 0.01
_MANY_LINES = 0.25
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Discrepancy:
    """A weight whose sums are further apart than its dtypes explain."""

    baseline: Weight
    target: Weight
    lined: LinedUp
    rounding: Rounding
    marks: list[Marks]
    """For each of the pairings."""

    @property
    def both(self) -> tuple[Weight, Weight]:
        return self.baseline, self.target

    @property
    def worst(self) -> Pairing:
        return max(self.lined.pairings, key=lambda each: each.distance.error)


def doubt_of(found: Discrepancy, runs: tuple[ReplicaWeights, ReplicaWeights], *, is_quantized: bool) -> str | None:
    dtypes, is_buffer = {each.first.dtype for each in found.both}, found.target.first.is_buffer
    # Each shard has a scale of its own, so codes are equal only where the shards are.
    if any(map(is_in_codes, found.both)) and (is_quantized or len(dtypes) > 1 or _is_cut_unlike(found.lined)):
        return "It is quantized in a way that cannot be lined up with the other run's."
    if is_buffer and "float16" in dtypes and len(dtypes) > 1 and max(map(_peak, found.both)) >= _LARGEST_FLOAT16:
        return "It has values beyond the range of float16."
    if _is_table(found) and runs[0].main_dtype != runs[1].main_dtype:
        return "It is a table that each model computed in its own dtype."
    if is_buffer and any(each.first.module in never_ran(each.holders) for each in found.both):
        return "Its module did not run, so nothing shows that it is not left over from earlier requests."
    if found.baseline.module_class != found.target.module_class and is_transposed(found.worst, found.rounding.relative):
        return "It is the baseline's transposed, and another class may keep it so."
    sides = zip(found.both, found.lined.layouts or (), runs, runs[::-1], strict=False)
    return next(filter(None, (_doubt_of_layout(found, *side) for side in sides)), None)


def may_be_interleaved(lined: LinedUp, pairing: Pairing, marks: Marks, noise: float) -> bool:
    """Whether much of it is in another order along an axis that was cut, as in a fused layout that is not known."""
    cuts = {axis for layout in lined.layouts or () if not layout.is_declared for axis in layout.cuts}
    if not cuts or (axis := reordered_axis(pairing, noise)) not in marks:
        return False
    return (axis in cuts or lined.is_transposed) and float(marks[axis].mean()) > _MANY_LINES


def _doubt_of_layout(
    found: Discrepancy, weight: Weight, layout: WeightLayout, own: ReplicaWeights, other: ReplicaWeights
) -> str | None:
    if layout.is_declared or len(weight.shards) < 2:
        return None
    are_copies = len({shard.data for shard in weight.shards}) == 1
    if layout.cuts and are_copies and weight.first.is_buffer:
        return "Its copies are together as long as the other run's, and may each be a shorter table."
    if not (layout.cuts or are_copies) and _lacks_siblings(weight, own, other):
        return "Its ranks may each number their experts or layers from 0."
    if not layout.cuts and _is_added_in_parts(found, weight, own):
        return "Its copies add up to the other run's, as those of a bias do that is added before a reduction."
    return None


def _is_table(found: Discrepancy) -> bool:
    """A rounded frequency shifts the late positions' phases by any amount, and leaves the norm as it is."""
    first = found.target.first
    keeps_norm = abs(found.worst.distance.ratio - 1) < _TABLE_NORM
    return first.is_computed and not first.is_vector and "float" in first.dtype and keeps_norm


def _is_cut_unlike(lined: LinedUp) -> bool:
    return any(layout.cuts for layout in lined.layouts or ())


def _lacks_siblings(weight: Weight, own: ReplicaWeights, other: ReplicaWeights) -> bool:
    lacking = (other.by_name[name].name for name in other.by_name.keys() - own.by_name.keys())
    return _NUMBER.sub("0", weight.name) in (_NUMBER.sub("0", name) for name in lacking)


def _is_added_in_parts(found: Discrepancy, weight: Weight, own: ReplicaWeights) -> bool:
    beside = (each for each in own.by_name.values() if each.module == weight.module and not each.first.is_vector)
    if not weight.first.is_vector or all(len({shard.data for shard in each.shards}) == 1 for each in beside):
        return False
    other = (found.worst.baseline if weight is found.target else found.worst.target).axes[0][0]
    total = np.sum([shard.numbers() for shard in weight.shards], 0, np.float64)
    return total.shape == other.shape and bool(np.allclose(total, other, 2 * found.rounding.relative + 1e-6, 0))


def _peak(weight: Weight) -> float:
    return float(max(np.abs(each.numbers()).max(initial=0) if each.is_vector else each.peak for each in weight.shards))
