"""Measures one tensor under each of its possible layouts, and keeps the nearest."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from dumpd.comparator.align.layouts.alignment import Alignment, Layout
from dumpd.comparator.align.layouts.plans import Plan, Shape, addends, content_of, shape_of, shards_of
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.measure.metrics import Measure, measure, widened
from dumpd.comparator.measure.trials import Trial, worst_trial
from dumpd.store.format.dtypes import Array

_MISARRANGED = 0.5
"""Shards in a wrong arrangement are further apart than this."""
_ROW_FACTOR = 4


@dataclass(frozen=True, eq=False)
class TensorMeasurement:
    """The figures of one tensor under one layout. It holds no values, so a whole step's fit in memory."""

    alignment: Alignment
    locate: Callable[[Alignment, Plan], Tokens | None]
    near: float
    """The distance that rounding builds up over a whole model. A layout that comes this near needs no rival."""

    @cached_property
    def trials(self) -> list[Trial]:
        """One for each rank or distinct copy that is held against the other run."""
        return [self._trial(*plans) for plans in _plans_to_try(self.alignment)]

    @cached_property
    def worst(self) -> Trial:
        return worst_trial(self.trials)

    @cached_property
    def figures(self) -> Measure:
        return self.worst.measure

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.worst.target)

    @cached_property
    def is_equal(self) -> bool:
        return all(trial.measure.is_equal for trial in self.trials)

    @property
    def has_equal_bits(self) -> bool:
        """Equal values of one dtype count, whatever the signs of their zeros."""
        dtypes = {next(shards_of(plan)).entry.dtype for plan in (self.worst.baseline, self.worst.target)}
        return len(dtypes) == 1 and self.is_equal

    def comes_near(self, found: Measure) -> bool:
        return not found.mismatches and found.error <= self.near and found.worst_row <= _ROW_FACTOR * self.near

    @cached_property
    def is_near(self) -> bool:
        """It may well be wrong, but it is the same tensor."""
        return all(self.comes_near(trial.measure) for trial in (*self.trials, *self.replica_trials))

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return {"baseline": self.alignment.baseline, "target": self.alignment.target}

    @cached_property
    def plan(self) -> str:
        return " | ".join(layout.description for layout in self.layouts.values())

    @cached_property
    def summed_sides(self) -> list[str]:
        """Those whose shards were taken for partial sums."""
        return [side for side, layout in self.layouts.items() if layout.inferred_sum]

    def spread(self, side: str) -> list[Measure]:
        """How far a side's copies, or the parts of its sum, are from the first of them. Equal ones are left out."""
        first, *rest = self._per_rank(side)
        return [measure(*Trial(first, other, self.worst.tokens).arrays()) for other in rest]

    def difference_between_ranks(self, side: str) -> Array:
        first, second = self._per_rank(side)[:2]
        left, right = Trial(first, second, self.worst.tokens).arrays()
        return widened(left) - widened(right)

    @cached_property
    def replicas(self) -> dict[str, list[Trial]]:
        """For each side that holds the tensor more than once: its first copy against each one that is not equal."""
        found = {}
        for side in filter(self.is_replicated, self.layouts):
            first, *rest = _distinct(self.layouts[side])
            found[side] = [self._trial(first, copy) for copy in rest]
        return found

    @cached_property
    def replica_trials(self) -> list[Trial]:
        return [trial for apart in self.replicas.values() for trial in apart]

    def is_replicated(self, side: str) -> bool:
        # Rank by rank, only the other side can show that these shards are meant to be equal.
        other = self.alignment.target if side == "baseline" else self.alignment.baseline
        return len(self.layouts[side].copies) > 1 and not (self.alignment.rank_by_rank and len(_distinct(other)) > 1)

    def _per_rank(self, side: str) -> Sequence[Plan]:
        layout = self.layouts[side]
        if layout.inferred_sum:
            return addends(layout.copies[0])
        return _distinct(layout) if self.is_replicated(side) else layout.copies[:1]

    def _trial(self, baseline: Plan, target: Plan) -> Trial:
        return Trial(baseline, target, self.locate(self.alignment, target))


def nearest_of(candidates: Iterable[TensorMeasurement], earlier: Container[str]) -> TensorMeasurement | None:
    """They come likeliest first. `earlier` are the plans under which this tensor came near in earlier layers."""
    best = None
    for other in candidates:
        is_clearly_nearer = best is None or other.figures.rel_l2 < best.figures.rel_l2 / 2
        if best is None or other.is_near > best.is_near or (other.is_near == best.is_near and is_clearly_nearer):
            best = other
        is_proven = best.plan in earlier and best.figures.rel_l2 < _MISARRANGED
        # Partial sums can come near to being replicas, so unequal replicas settle nothing.
        if (best.is_near or is_proven) and not best.replica_trials:
            break
    return best


def _plans_to_try(alignment: Alignment) -> list[tuple[Plan, Plan]]:
    if alignment.rank_by_rank:
        return list(zip(alignment.baseline.copies, alignment.target.copies, strict=True))
    baselines, targets = _distinct(alignment.baseline), _distinct(alignment.target)
    return [(baselines[0], copy) for copy in targets] + [(copy, targets[0]) for copy in baselines[1:]]


def _distinct(layout: Layout) -> Sequence[Plan]:
    if len(layout.copies) == 1:
        return layout.copies
    first_of_each: dict[object, Plan] = {}
    for copy in layout.copies:
        first_of_each.setdefault(content_of(copy), copy)
    return list(first_of_each.values())


def ranks_of(plans: Iterable[Plan]) -> list[int]:
    return sorted({shard.rank for plan in plans for shard in shards_of(plan)})
