"""Judges captured picks. A top-k choice may flip where two scores lie within their error of each other."""

import math
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.judges.choices.flips import FLIP_RATE, FlipCount
from dumpd.comparator.judges.choices.rows import has_tokens, row_count, rows_of, width_of
from dumpd.comparator.judges.choices.scores import Scores
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Call, Dataflow
from dumpd.comparator.measure.measurement import Measurement
from dumpd.store.format.dtypes import Array
from dumpd.store.format.roles import is_an_address, role_by_name

_PICKS_A_FLIP = 3
"""One flip between two groups of experts changes several picks."""
_LOST_SPREAD = 0.05
_GROSS = 2.0
"""In standard deviations of a token's scores."""
_MIN_TOKENS = 8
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


class Choices:
    """The captured choices of one round."""

    def __init__(self, flow: Dataflow, context: Context, count: FlipCount) -> None:
        self._flow, self._context, self.scores = flow, context, Scores(flow, context.precision)
        self._picks = {each for each in flow.measurements if self._may_pick(each)}
        self._found: dict[Measurement, Choice] = {}
        for picks in sorted(self._picks, key=flow.index.__getitem__):
            if choice := self._choice_of(picks, count):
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

    def _may_pick(self, value: Measurement) -> bool:
        entry, tensor = value.entry, value.tensor
        if tensor is None or not tensor.figures.exact or self._flow.first_of(value) is not value:
            return False
        if entry.role or role_by_name(entry.alias or entry.name) or is_an_address(entry) or entry.is_per_weight:
            return False
        is_result = any(each.entry.is_of_root("output") for each in self._flow.places_of(value))
        if is_result and any(True for _ in self.scores.near(value)):
            return True
        return _is_by_token_or_flat(value) and any(map(_is_by_token_or_flat, self.scores.floats_near(value)))

    def _choice_of(self, picks: Measurement, count: FlipCount) -> Choice | None:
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
        if picks.tensor.is_equal or (rows := rows_of(picks)) is None:
            count.add(picks.entry.name, 0, expected)
            for each in () if is_mask else fitting:
                if 0 <= count.plain_tokens[picks.entry.name, each.entry.name] < _MIN_TOKENS:
                    self._ties_by_scores(each, picks, count)
            return None
        numbers, *sides = rows
        if not (is_mask or _are_distinct(sides[0])):
            return None
        changed = (sides[0] != sides[1]).sum(axis=1) / 2 if is_mask else _not_in(*sides)
        is_flipped, none = changed > 0, numbers[:0]
        reordered = numbers[(sides[0] != sides[1]).any(axis=1) & ~is_flipped]
        excess = count.add(picks.entry.name, float(np.ceil(changed / _PICKS_A_FLIP).sum()), expected)
        for each in () if is_mask else fitting:
            if (judged := self._ties_by_scores(each, picks, count)) is None:
                continue
            is_tie, is_wrong, is_near_in_order = judged
            if (is_tie | ~is_flipped).all():
                ties = numbers[is_flipped | (is_near_in_order & self._is_reweighted(picks, sides))]
                return Choice(picks, each, ties, reordered, none, is_shown=bool(is_near_in_order.all()))
            if (is_wrong := is_wrong & is_flipped).any():
                words = f"by more than the scores in {each.entry.name} explain"
                return Choice(picks, each, numbers[is_flipped & ~is_wrong], reordered, numbers[is_wrong], words)
        if picks not in self._flow.call_of:
            return None
        # Where a bias or groups take part in the choice, or the scores stay inside, only their number tells.
        scores = scores if is_sibling and not self._has_the_width_of_an_input(scores, picks) else None
        words = "" if excess is None else _TOO_OFTEN.format(*excess)
        for weight in self._context.weights_of(picks.entry.maker):
            if weight.spread_error > _LOST_SPREAD and not self._context.weights.is_quantized:
                words = f"after {weight.name} has lost {weight.spread_error:.0%} of its spread to rounding"
        if words and is_flipped.any():
            return Choice(picks, scores, none, reordered, numbers[is_flipped], words)
        return Choice(picks, scores, numbers[is_flipped], reordered, none)

    def _ties_by_scores(self, scores: Measurement, picks: Measurement, count: FlipCount) -> tuple[Array, ...] | None:
        """For each token: whether it may be a tie, whether it is none, and whether only near scores changed places.

        None unless the baseline takes the plain top k of these scores.
        """
        rows, taken, key = rows_of(scores), rows_of(picks), (picks.entry.name, scores.entry.name)
        if rows is None or taken is None or not np.array_equal(rows[0], taken[0]) or min(map(np.min, taken[1:])) < 0:
            return None
        (_, baseline, target), ours, theirs = rows, taken[1].astype(np.int64), taken[2].astype(np.int64)
        slack = self.scores.slack(scores, baseline)
        is_plain = (_shortfall(baseline, ours) <= slack).all()
        count.plain_tokens[key] += len(ours) if is_plain else -math.inf
        if not is_plain:
            return None
        room, shortfall = slack + 2 * np.abs(baseline - target).max(axis=1), _shortfall(baseline, theirs)
        is_tie = (_shortfall(target, theirs) <= slack) & (shortfall <= room)
        # In a few tokens a choice with a bias may look plain by chance. Then only a gross miss counts.
        is_gross = (shortfall > _GROSS * baseline.std(axis=1)) & (count.plain_tokens[key] > 0)
        moves = np.abs(np.take_along_axis(baseline, ours, 1) - np.take_along_axis(baseline, theirs, 1)).max(axis=1)
        return is_tie, ~is_tie & (is_gross | (count.plain_tokens[key] >= _MIN_TOKENS)), moves <= room

    def _is_reweighted(self, picks: Measurement, sides: list[Array]) -> Array:
        """For each token, whether its picks have changed places and got other weights by that."""
        alike = (each for each in self._flow.siblings_of(picks) if each.entry.shape == picks.entry.shape)
        weights = next((each for each in alike if each.tensor and each.is_activation), None)
        if weights is None or (rows := rows_of(weights)) is None or rows[1].shape != sides[0].shape:
            return np.zeros(len(sides[0]), bool)
        ours, theirs = (np.take_along_axis(row, np.argsort(side), 1) for row, side in zip(rows[1:], sides, strict=True))
        has_moved = np.abs(ours - theirs).max(axis=1) > _REWEIGHTED * np.abs(ours).max(axis=1)
        return np.asarray(has_moved & (sides[0] != sides[1]).any(axis=1))

    def _has_the_width_of_an_input(self, value: Measurement | None, picks: Measurement) -> bool:
        inputs = filter(has_tokens, self._flow.sources_of(picks))
        return value is not None and any(width_of(each) == width_of(value) for each in inputs)


def _is_by_token_or_flat(value: Measurement) -> bool:
    return has_tokens(value) or len(value.entry.shape) == 1


def _are_distinct(picks: Array) -> bool:
    """A top-k takes nothing twice, though it may fill a row up with a negative number."""
    ordered = np.sort(picks)
    return bool(((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(axis=1).mean() < 0.5)


def _not_in(baseline: Array, target: Array) -> Array:
    """For each row, how many of its values only one side has."""
    ours, theirs = np.sort(baseline), np.sort(target)
    counts = np.zeros(len(ours))
    for row in np.flatnonzero((ours != theirs).any(axis=1)):
        counts[row] = max(1, len(np.setdiff1d(ours[row], theirs[row])))
    return counts


def _shortfall(scores: Array, picks: Array) -> Array:
    """By how much the best score that was passed over beats the worst that was taken."""
    taken, rest = np.take_along_axis(scores, picks, axis=1), scores.copy()
    np.put_along_axis(rest, picks, -np.inf, axis=1)
    return np.asarray(rest.max(axis=1) - taken.min(axis=1))
