"""The figures of one tensor under one layout, as the judges see them."""

from collections.abc import Iterable, Sequence

from dumpd.comparator.align.layouts.alignment import Layout
from dumpd.comparator.align.layouts.plans import Plan, addends, first_shard, shape_of, shards_of
from dumpd.comparator.measure.candidates import Candidate, distinct_copies, is_replicated
from dumpd.comparator.measure.metrics import Measure, measure, widened
from dumpd.comparator.measure.trials import Trial, worst_of
from dumpd.comparator.model.records import TensorInfo
from dumpd.store.format.dtypes import Array

_ROW_FACTOR = 4
_GROSS_ERROR = 0.01


class TensorMeasurement:
    """A candidate whose trials have been measured. It holds no values, so those of a whole step fit in memory."""

    def __init__(self, candidate: Candidate, near: float) -> None:
        self.alignment, self.trials, self.replicas = candidate.alignment, candidate.trials, candidate.replicas
        self.replica_trials = [trial for apart in self.replicas.values() for trial in apart]
        self.near = near
        """The error that rounding builds up over a whole model. A layout that comes this near is the right one."""
        self.worst = self.trials[worst_of([trial.measure for trial in self.trials])]
        self.figures, self.shape = self.worst.measure, shape_of(self.worst.target)
        self.is_equal = all(trial.measure.is_equal for trial in self.trials)
        self.is_near = all(comes_near(trial.measure, near) for trial in self.trials + self.replica_trials)
        """Whether both runs hold the same tensor under this layout. It may still differ by more than its limit."""
        self.layouts = {"baseline": self.alignment.baseline, "target": self.alignment.target}
        self.summed_sides = [side for side, layout in self.layouts.items() if layout.inferred_sum]
        """The sides whose shards were taken for partial sums."""
        self.dtypes = first_shard(self.worst.baseline).entry.dtype, first_shard(self.worst.target).entry.dtype
        self._held: tuple[TensorInfo, TensorInfo] | None = None

    @property
    def has_equal_bits(self) -> bool:
        is_alike = self.is_equal and self.dtypes[0] == self.dtypes[1]
        return is_alike and not any(trial.measure.has_other_bits for trial in self.trials)

    @property
    def may_be_rank_local(self) -> bool:
        """What every rank holds alike, or what joins up into one tensor, has a counterpart in any other run."""
        if not (self.replica_trials or self.summed_sides):
            return False
        found = self.figures
        return found.exact or (max(found.rel_l2, found.worst_row) > _GROSS_ERROR and not found.mismatches)

    @property
    def held(self) -> tuple[TensorInfo, TensorInfo]:
        """How each side held the tensor. The records of all its places in the model share these."""
        if self._held is None:
            self._held = self._held_by(0, self.alignment.baseline), self._held_by(1, self.alignment.target)
        return self._held

    def comes_near(self, found: Measure) -> bool:
        return comes_near(found, self.near)

    def spread(self, side: str) -> list[Measure]:
        """How far a side's copies, or the parts of its sum, are from the first of them. Equal ones are left out."""
        first, *rest = self._per_rank(side)
        return [measure(*Trial(first, other, self.worst.tokens).raw_arrays()) for other in rest]

    def difference_between_ranks(self, side: str) -> Array:
        first, second = self._per_rank(side)[:2]
        left, right = Trial(first, second, self.worst.tokens).arrays()
        return widened(left) - widened(right)

    def is_replicated(self, side: str) -> bool:
        return is_replicated(self.alignment, side)

    def _held_by(self, side: int, layout: Layout) -> TensorInfo:
        shape = self.shape if side else shape_of(self.worst.baseline)
        nans = max([trial.measure.nans[side] for trial in self.trials])
        infs = max([trial.measure.infs[side] for trial in self.trials])
        how = ranks_of(layout.copies), layout.description, layout.source
        return TensorInfo(shape, self.dtypes[side] or "", *how, nans, infs, self.figures.stats[side])

    def _per_rank(self, side: str) -> Sequence[Plan]:
        layout = self.layouts[side]
        if layout.inferred_sum:
            return addends(layout.copies[0])
        return distinct_copies(layout) if self.is_replicated(side) else layout.copies[:1]


def comes_near(found: Measure, near: float) -> bool:
    return not found.mismatches and found.error <= near and found.worst_row <= _ROW_FACTOR * near


def ranks_of(plans: Iterable[Plan]) -> list[int]:
    return sorted({shard.rank for plan in plans for shard in shards_of(plan)})
