"""Judges captured picks. A top-k choice may flip where two scores lie within their error of each other."""

from dataclasses import dataclass, replace

import numpy as np

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.choices.flips import FLIP_RATE, FlipCount
from dumpd.comparator.judges.choices.routers import Router, Routing
from dumpd.comparator.judges.choices.rows import Rows, has_tokens, row_count, rows_of, shares_of, width_of
from dumpd.comparator.judges.choices.scores import Scores
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.positions import is_positions
from dumpd.comparator.measure.measurement import Measurement
from dumpd.store.format.dtypes import Array
from dumpd.store.format.roles import is_an_address, role_by_name

_PICKS_A_FLIP = 3
"""One flip between two groups of experts changes several picks."""
_LOST_SPREAD = 0.05
_MANY_TOKENS = 32
_REWEIGHTED = 0.2

_TOO_OFTEN = "more often than noise does: {:.0f} flips so far, where it explains {:.2g}"


@dataclass(frozen=True, eq=False)
class Choice:
    """Integers that pick among scores, and that differ. Tokens are given by their numbers."""

    picks: Measurement
    scores: Measurement | None
    ties: Array
    reordered: Array
    """Those with the same picks in another order."""
    rerouted: Array
    """Those whose picks differ by more than the scores' error explains."""
    evidence: str = ""
    is_shown: bool = False
    """The scores show that every difference, also one of order, is a near-tie."""
    is_derived: bool = False
    """A parent's own code has made them of earlier picks."""

    def with_wrong(self, tokens: Array, evidence: str) -> "Choice":
        return replace(self, ties=np.setdiff1d(self.ties, tokens), rerouted=tokens, evidence=evidence)


class Choices:
    """The captured choices of one round."""

    def __init__(self, flow: Dataflow, context: Context, count: FlipCount) -> None:
        self._flow, self._context, self.scores = flow, context, Scores(flow, context.precision)
        self._count = count
        self._routers: dict[Measurement, list[Router]] = {}
        self._picks = {each for each in flow.measurements if self._may_pick(each)}
        self._found: dict[Measurement, Choice] = {}
        for picks in sorted(self._picks, key=flow.index.__getitem__):
            if choice := self._choice_of(picks):
                self._found[picks] = choice

    def of(self, value: Measurement) -> Choice | None:
        return self._found.get(self._flow.first_of(value))

    def behind(self, value: Measurement) -> list[Choice]:
        """Those that its maker was given or has made by then."""
        if not self._found:
            return []
        nearby = (*self._flow.sources_of(value), *self._flow.siblings_of(value))
        if value not in self._flow.call_of:  # What is dumped by hand may follow from any.
            nearby = tuple(each for each in self._found if self._flow.index[each] < self._flow.index[value] + 3)
        found = dict.fromkeys(filter(None, map(self.of, nearby)))
        return [each for each in found if each.scores is None or each.scores.tensor is not value.tensor]

    def is_routed(self, call: Call, before: Measurement, *, needs_flips: bool) -> bool:
        """Whether rows may be gathered by a choice in this call, or in one that closely encloses it."""
        for outer in list(call.lineage())[:3]:
            earlier = [each for each in outer.members if self._flow.index[each] < self._flow.index[before]]
            if picks := [each for each in earlier if self._flow.first_of(each) in self._picks]:
                return not needs_flips or any(map(self.of, picks))
            if scores := [each.tensor for each in earlier if each.tensor and self.scores.are_of_experts(each, outer)]:
                return not needs_flips or not all(each.is_equal for each in scores)
        return False

    def has_picks(self, call: Call) -> bool:
        """Whether the call shows which alternatives each token has picked."""
        return any(self._flow.first_of(each) in self._picks and has_tokens(each) for each in call.members)

    def follows_the_scores(self, weights: Measurement) -> bool:
        """Whether the baseline shows these weights of picks to be a smooth function of the scores."""
        alike = (each for each in self._flow.siblings_of(weights) if each.entry.shape == weights.entry.shape)
        return any(it.weighs_smoothly for each in alike for it in self._routers.get(self._flow.first_of(each), ()))

    def _may_pick(self, value: Measurement) -> bool:
        entry, tensor = value.entry, value.tensor
        if tensor is None or not tensor.figures.exact or self._flow.first_of(value) is not value:
            return False
        if entry.role or role_by_name(entry.alias or entry.name) or is_an_address(entry) or entry.is_per_weight:
            return False
        if is_positions(value, self._flow) or (entry.kind == "input" and tensor.alignment.mode == "keys"):
            return False
        is_result = any(each.entry.is_of_root("output") for each in self._flow.places_of(value))
        if is_result and any(True for _ in self.scores.near(value)):
            return True
        return _is_by_token_or_flat(value) and any(map(_is_by_token_or_flat, self.scores.floats_near(value)))

    def _choice_of(self, picks: Measurement) -> Choice | None:
        """None where they are equal, or where nothing shows that they pick."""
        assert picks.tensor is not None
        found, width = picks.tensor.figures, width_of(picks)
        is_mask = width > 1 and all(each and 0 <= each.min <= each.max <= 1 for each in found.stats)
        k = max(1.0, width * found.stats[0].mean) if is_mask and found.stats[0] else width
        highest = max(each.max for each in found.stats if each)
        fitting = [each for each in self.scores.near(picks) if width_of(each) > max(k, highest)]
        scores = min(fitting, key=width_of, default=None)
        is_sibling = scores in self._flow.siblings_of(picks)
        # Of what a module is given, a rotary table may fit as well as the scores do, and has next to no error.
        candidates = [scores] if scores and is_sibling else self.scores.floats_near(picks)
        expected = FLIP_RATE * k * row_count(picks) * max(map(self.scores.error_of, candidates))
        shares, fitting = self._shares(picks), [] if is_mask else fitting
        expected *= float(shares.mean())
        self._routers[picks] = [self._router(picks, each) for each in fitting]
        if picks.tensor.is_equal or (rows := rows_of(picks)) is None:
            self._count.add(picks.entry.name, 0, expected)
            for each in (each for each in fitting if self._router(picks, each).is_learning):
                self._learn(picks, each, rows_of(picks))
            return None
        numbers, *sides = rows
        changed = (sides[0] != sides[1]).sum(axis=1) / 2 if is_mask else _not_in(*sides)
        is_flipped, none = changed > 0, numbers[:0]
        choice = Choice(picks, None, numbers[is_flipped], numbers[(sides[0] != sides[1]).any(1) & ~is_flipped], none)
        if self._follows_from_a_tie(choice):
            return replace(choice, is_derived=True)
        if not (is_mask or _has_repeats(sides[0]).mean() < 0.5):
            return None
        excess = self._count.add(picks.entry.name, float(np.ceil(changed / _PICKS_A_FLIP) @ shares), expected)
        never_repeats = not is_mask and len(numbers) >= _MANY_TOKENS and not _has_repeats(sides[0]).any()
        if never_repeats and len(wrong := numbers[_has_repeats(sides[1])]):
            return choice.with_wrong(wrong, "where the target takes one pick twice")
        for each in fitting:
            if judged := self._by_scores(replace(choice, scores=each), rows, shares):
                return judged
        if picks not in self._flow.call_of:
            return None
        # Where a bias takes part in the choice, or the scores stay inside, their number tells too.
        if is_sibling and not self._has_the_width_of_an_input(scores, picks):
            choice = replace(choice, scores=scores)
        words = "" if excess is None else _TOO_OFTEN.format(*excess)
        for weight in self._context.weights_of(picks.entry.maker):
            if weight.spread_error > _LOST_SPREAD and not self._context.weights.is_quantized:
                words = f"after {weight.name} has lost {weight.spread_error:.0%} of its spread to rounding"
        return choice.with_wrong(choice.ties, words) if words and len(choice.ties) else choice

    def _shares(self, picks: Measurement) -> Array:
        """How much each token counts as evidence, so that copies of one count once."""
        assert picks.tensor is not None
        near = [it.tensor.figures.errors for it in self.scores.near(picks) if it.tensor and not it.tensor.is_equal]
        if not (near and has_tokens(picks)):
            return np.ones(max(1, row_count(picks)))
        # A copy whose picks differ where another's do not is no copy.
        errors = np.sum(near, axis=0) * np.where(picks.tensor.figures.token_errors > 0, -1, 1)
        return shares_of(errors) * (not self._count.is_repeated(picks.entry.name, errors.tobytes()))

    def _follows_from_a_tie(self, choice: Choice) -> bool:
        """Whether these are earlier picks in another form, such as renumbered, that differ only where those did."""
        if choice.picks.entry.kind != "input" or not has_tokens(choice.picks):
            return False
        earlier = [each for each in self.behind(choice.picks) if has_tokens(each.picks)]
        moved = [tokens for each in earlier for tokens in (each.ties, each.reordered)]
        return bool(moved and np.isin(np.union1d(choice.ties, choice.reordered), np.concatenate(moved)).all())

    def _by_scores(self, choice: Choice, rows: Rows, shares: Array) -> Choice | None:
        """None unless the scores show that some picks are wrong, or that all are near-ties with no bias at play."""
        picks, scores, (numbers, *sides) = choice.picks, choice.scores, rows
        assert scores is not None
        if self._router(picks, scores).is_ruled_out or (runs := self._learn(picks, scores, rows)) is None:
            return None
        (baseline, target), router, name = runs, self._router(picks, scores), scores.entry.name
        flipped, shortfall = np.flatnonzero(np.isin(numbers, choice.ties)), np.zeros(len(numbers))
        if router.rules and len(flipped):
            shortfall[flipped] = router.shortfall(target, flipped)
            shortfall[_has_repeats(target.picks) & ~_has_repeats(baseline.picks) & router.is_known] = np.inf
        strays = float(shares[shortfall > 0].sum()) * router.is_known
        is_systematic = self._count.routers.strays_too_often((picks.entry.name, name), strays)
        if len(wrong := numbers[shortfall > (0 if is_systematic else router.doubt)]):
            return choice.with_wrong(wrong, f"by more than the scores in {name} explain")
        if len(wrong := numbers[router.is_misweighed(target) & (sides[0] != sides[1]).any(axis=1)]):
            return choice.with_wrong(wrong, f"and its weights are not those that the scores in {name} give its picks")
        if not any(rule.bias is None for rule in router.rules):
            return None
        if len(flipped) and router.shortfall(target, flipped, without_a_bias=True).any():
            return None
        ours, theirs = (np.take_along_axis(baseline.scores, each.picks, 1) for each in runs)
        room = baseline.slack + 2 * np.abs(baseline.scores - target.scores).max(axis=1)
        is_near = np.abs(ours - theirs).max(axis=1) <= room
        ties = np.union1d(choice.ties, numbers[is_near & _is_reweighted(baseline, target)])
        return replace(choice, ties=ties, is_shown=bool(is_near.all()))

    def _learn(self, picks: Measurement, scores: Measurement, taken: Rows | None) -> tuple[Routing, Routing] | None:
        """Shows the baseline's routing to its router, and returns that of each run."""
        rows = rows_of(scores)
        if rows is None or taken is None or not np.array_equal(rows[0], taken[0]) or min(map(np.min, taken[1:])) < 0:
            return None
        alike = (each for each in self._flow.siblings_of(picks) if each.entry.shape == picks.entry.shape)
        weights = next((each for each in alike if each.tensor and each.is_activation), None)
        weighed = rows_of(weights) if weights else None
        weighed = weighed if weighed and weighed[1].shape == taken[1].shape else None
        common = self.scores.slack(scores, rows[1]), self.scores.spacing(scores)
        baseline, target = (
            Routing(rows[at], taken[at].astype(np.int64), weighed[at] if weighed else None, *common) for at in (1, 2)
        )
        self._router(picks, scores).learn(baseline)
        return baseline, target

    def _router(self, picks: Measurement, scores: Measurement) -> Router:
        block = (picks.entry.module or "").rpartition(".")[0]
        names = picks.entry.name, scores.entry.name
        return self._count.routers.get(names, self._context.sides, block, width_of(scores))

    def _has_the_width_of_an_input(self, value: Measurement | None, picks: Measurement) -> bool:
        inputs = filter(has_tokens, self._flow.sources_of(picks))
        return value is not None and any(width_of(each) == width_of(value) for each in inputs)


def _is_by_token_or_flat(value: Measurement) -> bool:
    return has_tokens(value) or len(value.entry.shape) == 1


def _has_repeats(picks: Array) -> Array:
    """For each row. A top-k takes nothing twice, though it may fill a row up with a negative number."""
    ordered = np.sort(picks)
    return np.asarray(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(axis=1))


def _not_in(baseline: Array, target: Array) -> Array:
    """For each row, how many of its values only one side has."""
    ours, theirs = np.sort(baseline), np.sort(target)
    counts = np.zeros(len(ours))
    for row in np.flatnonzero((ours != theirs).any(axis=1)):
        counts[row] = max(1, len(np.setdiff1d(ours[row], theirs[row])))
    return counts


def _is_reweighted(baseline: Routing, target: Routing) -> Array:
    """For each token, whether its picks have changed places and got other weights by that."""
    if baseline.weights is None or target.weights is None:
        return np.zeros(len(baseline.picks), bool)
    ours = np.take_along_axis(baseline.weights, np.argsort(baseline.picks), 1)
    theirs = np.take_along_axis(target.weights, np.argsort(target.picks), 1)
    has_moved = np.abs(ours - theirs).max(axis=1) > _REWEIGHTED * np.abs(ours).max(axis=1)
    return np.asarray(has_moved & (baseline.picks != target.picks).any(axis=1))
