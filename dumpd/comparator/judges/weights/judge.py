"""Decides, from their fingerprints, whether the two runs had the same weights and buffers."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from dumpd.comparator.judges.weights import quantization
from dumpd.comparator.judges.weights.doubts import Discrepancy, doubt_of, may_be_interleaved
from dumpd.comparator.judges.weights.evidence import evidence_of
from dumpd.comparator.judges.weights.limits import (
    NO_ROUNDING,
    UNLOCATED,
    Marks,
    beyond_quantization,
    beyond_rounding,
    drift_of,
    rounding_between,
)
from dumpd.comparator.measure.marginals import Marginals, WeightDistance, distance
from dumpd.comparator.measure.ported_weights import under_the_frames_names
from dumpd.comparator.measure.weight_layouts import (
    LinedUp,
    Pairing,
    WeightLayout,
    line_up,
    rank_by_rank,
    with_shards_moved,
)
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import CauseKind, Comparison, Estimate, Location, StatisticsComparison, TensorInfo
from dumpd.comparator.model.regexes import found_in
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.weights import ReplicaWeights, Weight
from dumpd.comparator.ports.port import Port
from dumpd.core.wording import numbered
from dumpd.store.completeness import Replica

Outcome = Literal["agrees", "differs", "undecided"]

_NEARLY_ALL = 0.8
_DESTROYED = 0.5
"""A weight that rounding took this far would pass with half its values wrong."""
_LACKS_RANKS = "Some ranks left no fingerprints."
_IN_TRAINING = (
    "The weights were not compared: the model is being trained, and its fingerprints are not of the same moment as the "
    'steps that were compared. "params": true keeps the weights of each step.'
)


@dataclass(frozen=True)
class WeightDecision:
    """What the fingerprints show of one weight or buffer."""

    name: str
    module: str
    outcome: Outcome
    error: float = 0.0
    """The estimated relative L2 error. For quantized storage that cannot be lined up, what is usual for its bits."""
    spread_error: float = 0.0
    """The same error, relative to the values' spread about their mean."""
    size: float = 0.0
    """The root mean square."""
    is_narrowed: bool = False
    """Both models hold most weights in one dtype, but one holds this in fewer bits, or its values all fit them."""
    kind: CauseKind = "different_weights"
    ranks: list[int] = field(default_factory=list)
    """The target's ranks whose part differs."""
    evidence: str = ""
    record: Comparison | None = None
    baseline_name: str | None = None


@dataclass(frozen=True)
class Weights:
    """What the fingerprints show of the two models."""

    decisions: dict[Replica, list[WeightDecision]]
    is_quantized: bool
    looks_rounded: bool
    """Nearly all matrices differ, and only as rounding to fewer bits would make them."""
    notes: list[str]


def judge_weights(
    baseline: Side, target: Side, options: Options, *, quantized: bool, port: Port | None = None
) -> Weights:
    theirs, own = ([ReplicaWeights(side, replica) for replica in side.replicas] for side in (baseline, target))
    notes = [note for each in (*theirs, *own) for note in each.notes]
    by_name = {each.replica.name: each for each in theirs if each.taken}
    first = next(iter(by_name.values()), None)
    pairs = [(by_name.get(each.replica.name, first), each) for each in own if first and each.taken]
    pairs = [under_the_frames_names(*each, port) for each in pairs] if port else pairs
    is_quantized = quantized or any(quantization.stores_fewer_bits(*pair) for pair in pairs)
    with np.errstate(all="ignore"):
        judges = [_Judge(*pair, options, is_quantized=is_quantized, is_asked=quantized) for pair in pairs]
        decisions = {judge.target.replica: judge.decisions() for judge in judges}
        looks_rounded = not is_quantized and bool(judges) and all(judge.looks_rounded() for judge in judges)
    wrong = [it.name for each in decisions.values() for it in each if it.outcome == "differs"]
    if wrong and options.diff_threshold:
        notes.append(f"Weights differ, first {wrong[0]}. With diff_threshold, only the values decide the verdict.")
        decisions = {replica: [it for it in each if it.outcome != "differs"] for replica, each in decisions.items()}
    notes += [_IN_TRAINING] * any(judge.is_in_training for judge in judges)
    return Weights(decisions, is_quantized, looks_rounded, list(dict.fromkeys(notes)))


class _Judge:
    """Decides the weights of one of the target's replicas."""

    def __init__(
        self, baseline: ReplicaWeights, target: ReplicaWeights, options: Options, *, is_quantized: bool, is_asked: bool
    ) -> None:
        self.baseline, self.target = runs = baseline, target
        self._options, self._is_quantized, self._is_asked = options, is_quantized, is_asked
        self._is_cut_alike = baseline.topology == target.topology and baseline.taken.keys() == target.taken.keys()
        self._has_every_rank = baseline.has_every_rank and target.has_every_rank
        # Whether steps ran between the fingerprints and the first step that is compared.
        self._is_later = any(
            options.start_step or run.replica.fired or any(run.replica.step_numbers[:1]) for run in runs
        )
        taken = [each for run in runs for each in run.taken.values()]
        self.is_in_training = any(each.is_training and (self._is_later or not each.is_of_first_step) for each in taken)
        self._matrices_of: dict[str, list[Weight]] = defaultdict(list)
        for weight in (each for each in baseline.by_name.values() if not each.first.is_vector):
            self._matrices_of[weight.module].append(weight)
        # The filter narrows what is reported. Every matrix still counts towards what is usual.
        self._found = {name: self._measure(name) for name in {**target.by_name, **baseline.by_name}}
        matrices = [self._found[name] for name, weight in target.by_name.items() if not weight.first.is_vector]
        self._beyond = [each for each in matrices if isinstance(each, Discrepancy)]
        self._matrices = sum(isinstance(each, Discrepancy) or each.outcome == "agrees" for each in matrices)
        agreed = [each.error for each in matrices if isinstance(each, WeightDecision) and each.outcome == "agrees"]
        self._agreed_error = float(np.median(agreed or [0.0]))
        self._usual = quantization.UsualError.among((each.baseline, each.worst) for each in self._beyond)
        self._is_mostly_on_grids = 2 * sum(quantization.is_on_a_grid(*x.both) for x in self._beyond) > len(self._beyond)

    def decisions(self) -> list[WeightDecision]:
        wanted = {name: each for name, each in self._found.items() if self._is_wanted(name)}
        decided = {name: self._decide(each) if isinstance(each, Discrepancy) else each for name, each in wanted.items()}
        with_a_difference = {each.module.rpartition(".")[0] for each in decided.values() if each.outcome == "differs"}
        # A fused weight's columns matter only where they show what its parts' rows did not.
        return [
            each
            for name, each in decided.items()
            if not self._weight(name).has_only_columns or (each.record and each.module not in with_a_difference)
        ]

    def looks_rounded(self) -> bool:
        """Rounding leaves values on a grid. Noise of the same size, as from further training, does not."""
        rounded = [each for each in self._beyond if quantization.is_coarser(*each.both)]
        enough = max(2, _NEARLY_ALL * len(self._beyond), self._matrices / 2)
        if len(rounded) < enough or self._usual.relative > _DESTROYED:
            return False
        return sum(not any(self._quantized_marks(each, each.lined)) for each in rounded) >= enough

    def _weight(self, name: str) -> Weight:
        return self.target.by_name.get(name) or self.baseline.by_name[name]

    def _is_wanted(self, name: str) -> bool:
        held, pattern = (run.by_name.get(name) for run in (self.target, self.baseline)), self._options.filter
        return not pattern or any(found_in(pattern, weight.name) for weight in held if weight)

    def _measure(self, name: str) -> WeightDecision | Discrepancy:
        baseline, target = self.baseline.by_name.get(name), self.target.by_name.get(name)
        if baseline is None or target is None:
            return self._undecided(self._weight(name), None, f"Only the {'target' if target else 'baseline'} has it.")
        shards = [*baseline.shards, *target.shards]
        if unread := next((shard.unread for shard in shards if shard.unread), None):
            return self._undecided(target, baseline, f"It has no fingerprint, since {unread}.")
        if self.is_in_training or (self._is_later and any(shard.changed for shard in shards)):
            return self._undecided(target, baseline, "Its fingerprints are not of the steps that were compared.")
        is_rank_by_rank = self._is_cut_alike and _cut(baseline) == _cut(target)
        if is_rank_by_rank and _contents(baseline) == _contents(target):
            own = Marginals.of(max(target.shards, key=lambda shard: shard.extremes), 0)
            return self._agreeing(
                baseline, target, [Pairing(own, own, WeightDistance(1.0, 0.0, 0.0))], is_narrowed=False
            )
        if not (is_rank_by_rank or self._has_every_rank):
            return self._undecided(target, baseline, _LACKS_RANKS)
        lined = rank_by_rank(baseline, target) if is_rank_by_rank else line_up(baseline, target)
        if lined is None or any(each.kind == "partial" for shard in shards for each in shard.placements):
            shapes = f"{list(baseline.first.shape)} and {list(target.first.shape)}"
            return self._undecided(target, baseline, f"No layout explains its shapes, {shapes}.")
        rounding = rounding_between(baseline, target, models_match=self.baseline.main_dtype == self.target.main_dtype)
        rounding = replace(rounding, drift=drift_of(baseline, self._matrices_of[baseline.module]))
        found = Discrepancy(baseline, target, lined, rounding, [beyond_rounding(x, rounding) for x in lined.pairings])
        if not (any(found.marks) or _odd_copies(lined)):
            return self._agreeing(baseline, target, lined.pairings, is_narrowed=rounding.is_narrowed)
        doubt = doubt_of(found, (self.baseline, self.target), is_quantized=self._is_quantized)
        return self._undecided(target, baseline, doubt) if doubt else found

    def _agreeing(
        self, baseline: Weight, target: Weight, pairings: list[Pairing], *, is_narrowed: bool
    ) -> WeightDecision:
        if not self._has_every_rank:
            return self._undecided(target, baseline, _LACKS_RANKS)
        if any(each.target.extremes for each in pairings):
            return self._undecided(target, baseline, "Both have values that are NaN, infinite or huge.")
        return WeightDecision(target.name, target.module, "agrees", *_figures(pairings), is_narrowed)

    def _undecided(self, own: Weight, other: Weight | None, reason: str) -> WeightDecision:
        is_nominal = self._is_quantized and quantization.is_narrow(own.first)
        error = quantization.nominal_error(own, other) if is_nominal else 0.0
        return WeightDecision(own.name, own.module, "undecided", error, error, evidence=reason)

    def _may_be_quantized(self, found: Discrepancy) -> bool:
        if not self._is_quantized or found.target.first.is_vector:
            return False
        if any(quantization.is_narrow(each.first) for each in found.both):
            return True
        # One matrix among many is no quantized model, unless the others only just pass as rounded to their dtype.
        is_alone = len(self._beyond) == 1 and self._matrices > 3 and found.worst.distance.error > 2 * self._agreed_error
        return (
            self._is_asked and not is_alone and (quantization.is_on_a_grid(*found.both) or not self._is_mostly_on_grids)
        )

    def _quantized_marks(self, found: Discrepancy, lined: LinedUp) -> list[Marks]:
        def marks(pairing: Pairing) -> Marks:
            if (apart := pairing.distance).residual <= self._usual.limit(*found.both, pairing):
                # One huge element can make the step so large that whole rows become zero.
                is_destroyed = apart.error > _DESTROYED and apart.residual > _DESTROYED * apart.ratio
                return {} if is_destroyed else beyond_quantization(pairing)
            # Its own error is no yardstick, so the others' says where it differs.
            return beyond_rounding(pairing, replace(NO_ROUNDING, relative=2 * self._usual.relative)) or UNLOCATED

        return list(map(marks, lined.pairings))

    def _decide(self, found: Discrepancy) -> WeightDecision:
        baseline, target, lined, is_quantized = *found.both, found.lined, self._may_be_quantized(found)
        noise = self._usual.relative if is_quantized else found.rounding.relative

        def marks_of(each: LinedUp) -> list[Marks]:
            if is_quantized:
                return self._quantized_marks(found, each)
            return found.marks if each is lined else [beyond_rounding(one, found.rounding) for one in each.pairings]

        def undecided(reason: str) -> WeightDecision:
            return WeightDecision(target.name, target.module, "undecided", *_figures(lined.pairings), evidence=reason)

        failing = [(pairing, marks) for pairing, marks in zip(lined.pairings, marks_of(lined), strict=True) if marks]
        if not failing:
            if odd := _odd_copies(lined):
                return self._differs(
                    found, "different_weights", odd, f"The copy on {numbered('rank', odd)} is unlike the others."
                )
            if found.worst.distance.error > _DESTROYED:
                return undecided("Rounding has left too little of it to tell.")
            if not quantization.is_on_a_grid(baseline, target):
                return undecided("It differs as little as rounding would make it, but its values are on no grid.")
            return self._agreeing(baseline, target, lined.pairings, is_narrowed=False)
        if (
            len(target.shards) > 1
            and (moved := with_shards_moved(baseline, target, lined))
            and not any(marks_of(moved[0]))
        ):
            evidence = f"Its shards are the baseline's, but {numbered('rank', moved[1])} hold each other's."
            return self._differs(found, "permuted_shards", moved[1], evidence)
        pairing, marks = max(failing, key=lambda each: each[0].distance.error)
        if may_be_interleaved(lined, pairing, marks, noise):
            return undecided("It has the baseline's values in another order, which its layout may explain.")
        ranks = sorted({rank for each, own in failing for rank in each.target.ranks_of(own)}) or target.ranks
        evidence = evidence_of(pairing, marks, noise) + _which_copy(lined, pairing, len(failing))
        return self._differs(found, "different_weights", ranks, evidence)

    def _differs(self, found: Discrepancy, kind: CauseKind, ranks: list[int], evidence: str) -> WeightDecision:
        target, figures, layouts = found.target, _figures(found.lined.pairings), found.lined.layouts or (None, None)
        record = StatisticsComparison(
            name=target.name,
            status="failed",
            location=Location(self._options.start_step, self.target.replica.name),
            reason=evidence,
            baseline=_held(found.baseline, found.worst.baseline, layouts[0]),
            target=_held(target, found.worst.target, layouts[1]),
            estimate=Estimate(figures[0], None, True),
        )
        is_narrowed, theirs = found.rounding.is_narrowed, found.baseline.name
        return WeightDecision(
            target.name, target.module, "differs", *figures, is_narrowed, kind, ranks, evidence, record, theirs
        )


def _cut(weight: Weight) -> list[object]:
    return [(rank, shard.shape, shard.placements) for rank, shard in zip(weight.ranks, weight.shards, strict=True)]


def _contents(weight: Weight) -> list[object]:
    return [(shard.dtype, shard.extremes, shard.data) for shard in weight.shards]


def _odd_copies(lined: LinedUp) -> list[int]:
    """The target's ranks whose copy is not the usual one. Copies are rounded alike, so no rounding excuses that."""
    groups: dict[bytes, list[Pairing]] = {}
    for pairing in sorted(lined.pairings, key=lambda each: each.distance.error) if len(lined.pairings) > 1 else ():
        groups.setdefault(pairing.baseline.contents, []).append(pairing)
    odd: set[int] = set()
    for copies in ([each.target for each in group] for group in groups.values()):
        contents = [each.contents for each in copies]
        usual = copies[contents.index(max(contents, key=contents.count))]
        for copy in (each for each in copies if each.contents != usual.contents):
            if marks := beyond_rounding(Pairing(usual, copy, distance(usual, copy)), NO_ROUNDING):
                odd.update(copy.ranks_of(marks))
    return sorted(odd)


def _figures(pairings: list[Pairing]) -> tuple[float, float, float]:
    """The error, the same against the spread, and the size, of the worst copy or rank."""
    worst = max(pairings, key=lambda each: each.distance.error)
    error, size, spread = worst.distance.error, worst.baseline.size, worst.baseline.spread
    return error, error * size / spread if spread > 1e-6 * size else error, size


def _held(weight: Weight, whole: Marginals, layout: WeightLayout | None) -> TensorInfo:
    how = str(layout or ("rank by rank" if len(weight.shards) > 1 else "whole"))
    source = "placements" if layout and layout.is_declared else "inferred"
    return TensorInfo(whole.shape if weight.first.shape else (), weight.first.dtype, weight.ranks, how, source)


def _which_copy(lined: LinedUp, shown: Pairing, failing: int) -> str:
    """Where there are several copies or shards, which of them the evidence is of."""
    own, theirs = (numbered("rank", [rank for rank, _ in each.owners]) for each in (shown.target, shown.baseline))
    if lined.layouts is None:
        return f" That is of what {own} holds." * (len(lined.pairings) > 1)
    if failing == len(lined.pairings):
        return ""
    if len({each.target.contents for each in lined.pairings}) == 1:
        return f" The baseline's own copies disagree, and that is against the one on {theirs}."
    return f" That is of the copy on {own}, and its copies disagree."
