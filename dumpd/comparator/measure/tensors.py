"""Compares one tensor: tries its possible layouts, and keeps the first that agrees or else the nearest."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dumpd.comparator.align.layouts.alignment import Alignment, Layout
from dumpd.comparator.align.layouts.plans import SHARED, Plan, Shape, addends, content_of, owners, shape_of, shards_of
from dumpd.comparator.align.tokens.numbering import Tokens
from dumpd.comparator.judging.tolerance import Tolerance
from dumpd.comparator.measure.metrics import Measure, measure, widened
from dumpd.comparator.measure.scale_bias import Leaning
from dumpd.comparator.measure.trials import Trial, worst_trial
from dumpd.comparator.model.records import Diff, Held, ReplicatedCheck
from dumpd.store.dtypes import Array

_NEAR = 0.5
"""Shards in a wrong arrangement are further apart than this."""


@dataclass(eq=False)
class Finding:
    """It holds no tensor, so a whole step's findings fit in memory. The judge refines its tolerances."""

    alignment: Alignment
    tolerance: Tolerance
    replica_tolerance: Tolerance
    """Between the copies of one run. A user's threshold is for two runs, and never applies to them."""
    locate: Callable[[Alignment, Plan], Tokens | None]
    leaning: Leaning | None = None
    """Set where it is within its tolerance, and leans one way as rounding does not."""
    is_tie: bool = False
    """A top-k choice that differs only where the scores lie within noise of each other."""
    _accepted: dict[tuple[Tolerance, Trial], bool] = field(default_factory=dict, init=False)

    @cached_property
    def trials(self) -> list[Trial]:
        return [self._try(*plans) for plans in _plans_to_try(self.alignment)]

    @cached_property
    def worst(self) -> Trial:
        return worst_trial(self.trials)

    @property
    def leanings(self) -> tuple[Leaning, Leaning]:
        return self.worst.leanings

    def accepts(self, trial: Trial) -> bool:
        return self.is_tie or (self._is_within(self.tolerance, trial) and not (self.leaning and trial is self.worst))

    def _is_within(self, tolerance: Tolerance, trial: Trial) -> bool:
        """It is asked many times over."""
        if (accepted := self._accepted.get((tolerance, trial))) is None:
            accepted = self._accepted[tolerance, trial] = tolerance.accepts(trial.measure)
        return accepted

    @property
    def agrees(self) -> bool:
        """With the other run."""
        return all(map(self.accepts, self.trials))

    @property
    def passed(self) -> bool:
        return self.agrees and (not self._replicas or all(check.passed for check in self.replicated_checks))

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return {"baseline": self.alignment.baseline, "target": self.alignment.target}

    @cached_property
    def plan(self) -> str:
        return " | ".join(layout.description for layout in self.layouts.values())

    @property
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

    def _per_rank(self, side: str) -> Sequence[Plan]:
        layout = self.layouts[side]
        if layout.inferred_sum:
            return addends(layout.copies[0])
        return _distinct(layout) if self.is_replicated(side) else layout.copies[:1]

    @property
    def replicated_checks(self) -> list[ReplicatedCheck]:
        """For each side that holds the tensor more than once, whether its copies agree with each other."""
        checks = []
        for side, (ranks, apart) in self._replicas.items():
            is_excused = self.is_tie or (
                self.tolerance.predicate and self.agrees and not self.layouts[side].declares_replicas
            )
            agree = all(self._is_within(self.replica_tolerance, each) for each in apart)
            checks.append(ReplicatedCheck(side, ranks, bool(is_excused) or agree))
        return checks

    @property
    def replica_trials(self) -> list[Trial]:
        return [trial for _, apart in self._replicas.values() for trial in apart]

    @cached_property
    def _replicas(self) -> dict[str, tuple[list[int], list[Trial]]]:
        found = {}
        for side in filter(self.is_replicated, self.layouts):
            first, *rest = _distinct(layout := self.layouts[side])
            found[side] = _ranks(layout.copies), [self._try(first, copy) for copy in rest]
        return found

    @property
    def has_unequal_replicas(self) -> bool:
        return any(apart for _, apart in self._replicas.values())

    def is_replicated(self, side: str) -> bool:
        # Rank by rank, only the other side can show that these shards are meant to be equal.
        other = self.alignment.target if side == "baseline" else self.alignment.baseline
        return len(self.layouts[side].copies) > 1 and not (self.alignment.rank_by_rank and len(_distinct(other)) > 1)

    def diff(self) -> Diff:
        found, shape, predicate = self.worst.measure, shape_of(self.worst.target), self.tolerance.predicate
        coordinate = _coordinate(found.worst_index, shape) if all(shape) else ()
        limit = None if found.exact or predicate else min(self.tolerance.typical, self.tolerance.whole)
        figures = (
            found.rel_diff,
            found.rel_l2,
            found.cosine,
            found.typical,
            found.worst_row,
            found.max_abs,
            found.mean_abs,
        )
        rule = predicate.text if predicate else None
        return Diff(self.passed, *figures, coordinate, *found.worst_values, found.mismatches, limit, rule)

    def held(self) -> tuple[Held, Held]:
        def of(side: int, layout: Layout, plan: Plan) -> Held:
            dtype = next(shards_of(plan)).entry.dtype or ""
            nans = max([trial.measure.nans[side] for trial in self.trials])
            infs = max([trial.measure.infs[side] for trial in self.trials])
            how = layout.description, layout.source
            return Held(shape_of(plan), dtype, _ranks(layout.copies), *how, nans, infs, self.worst.measure.stats[side])

        return of(0, self.alignment.baseline, self.worst.baseline), of(1, self.alignment.target, self.worst.target)

    def wrong_ranks(self) -> list[int]:
        """The target's ranks whose own part differs."""
        wrong: set[int] = set()
        for trial in [trial for trial in self.trials if not self.accepts(trial)] or [self.worst]:
            owned = owners(trial.target)
            ranks = _ranks([trial.target]) if SHARED in owned else np.unique(owned).tolist()
            if len(ranks) > 1 and SHARED not in owned:
                ranks = self._wrong_parts(trial, owned, ranks)
            # Equal copies were tried once, and are equally wrong.
            twins = [trial.target] if self.alignment.rank_by_rank else self.alignment.target.copies
            for twin in (copy for copy in twins if content_of(copy) == content_of(trial.target)):
                shards = zip(shards_of(trial.target), shards_of(twin), strict=True)
                wrong.update(same.rank for shard, same in shards if shard.rank in ranks)
        return sorted(wrong)

    def _wrong_parts(self, trial: Trial, owned: Array, ranks: list[int]) -> list[int]:
        if self.leaning:
            columns = self.leaning.columns or (0, owned.shape[-1])
            return list(np.unique(owned[..., columns[0] : columns[1]]).tolist())
        baseline, target = trial.arrays()
        parts = {rank: measure(baseline[owned == rank], target[owned == rank]) for rank in ranks}
        largest = max(part.rel_l2 for part in parts.values())
        unequal = [rank for rank, part in parts.items() if part.mismatches]
        limit = min(largest / 2, self.tolerance.typical if not self.tolerance.predicate else largest)
        return unequal or [rank for rank, part in parts.items() if part.rel_l2 >= limit]

    def _try(self, baseline: Plan, target: Plan) -> Trial:
        return Trial(baseline, target, self.locate(self.alignment, target))


def best_of(findings: Iterable[Finding], earlier: Container[str]) -> Finding | None:
    """They come likeliest first. `earlier` are the plans by which this tensor agreed in earlier layers."""
    best = None
    for other in findings:
        is_clearly_nearer = best is None or other.worst.measure.rel_l2 < best.worst.measure.rel_l2 / 2
        if best is None or other.passed > best.passed or (other.passed == best.passed and is_clearly_nearer):
            best = other
        is_proven = best.plan in earlier and best.worst.measure.rel_l2 < _NEAR
        # Partial sums can pass for replicas under a wide tolerance, so unequal replicas settle nothing.
        if (best.passed or is_proven) and not best.has_unequal_replicas:
            break
    return best


def _coordinate(index: int, shape: Shape) -> tuple[int, ...]:
    places = []
    for size in reversed(shape):
        index, place = divmod(index, size)
        places.append(place)
    return tuple(reversed(places))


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


def _ranks(plans: Iterable[Plan]) -> list[int]:
    return sorted({shard.rank for plan in plans for shard in shards_of(plan)})
