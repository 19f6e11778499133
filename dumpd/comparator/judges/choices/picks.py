"""A top-k choice may flip where two scores lie within their error of each other. More flips than that are a bug."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Call, Dataflow
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.unmasking import MIN_WIDTH
from dumpd.comparator.model.names import in_any_layer
from dumpd.store.format.dtypes import Array, epsilon
from dumpd.store.format.roles import is_an_address, role_by_name

_FLIP_RATE = 3.0
"""Of each pick, per unit of the scores' relative error. Normally distributed scores give 0.7 to 1.5."""
_UNLIKELY = 5e-4
_PICKS_A_FLIP = 3
"""One flip between two groups of experts changes several picks."""
_ROUNDINGS = 2
"""Scores go through a softmax or a sigmoid before the choice, which may round two of them to one value."""
_LOST_SPREAD = 0.05
_GROSS = 2.0
"""In standard deviations of a token's scores."""
_MAX_HIDDEN_K, _MAX_SCORES, _NEARBY, _MIN_TOKENS = 16, 2048, 12, 8

_TOO_OFTEN = "more often than noise does: {:.0f} flips so far, where it explains {:.2g}"
_DENSE = 0.6

Count = tuple[float, float]
"""Flips, and how many were expected."""
Rows = tuple[Array, Array, Array]
"""Each token's number, and its row in the baseline and in the target."""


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


class FlipCount:
    """The flips of a whole capture, against those that the errors explain. So decoding is judged as a prefill is."""

    def __init__(self) -> None:
        self._totals: dict[str, Count] = defaultdict(lambda: (0.0, 0.0))
        self._latest: dict[str, Count] = defaultdict(lambda: (0.0, 0.0))
        """Since they were last no more than expected, so that a clean prefill does not dilute a fault in decoding."""
        self._tries = 0
        self.plain_tokens: dict[tuple[str, str], float] = defaultdict(float)
        """For picks and scores: in how many tokens the baseline took the plain top k. -inf once it did not."""

    def add(self, name: str, flips: float, expected: float) -> Count | None:
        """Both so far, for this module or for those of all layers, once the flips are too many."""
        self._tries += 1
        counts = []
        for key in dict.fromkeys((name, in_any_layer(name))):
            self._totals[key] = total = self._totals[key][0] + flips, self._totals[key][1] + expected
            latest = self._latest[key][0] + flips, self._latest[key][1] + expected
            self._latest[key] = latest if latest[0] > latest[1] else (0.0, 0.0)
            counts += [(total, 1), (latest, self._tries)]
        return next((count for count, tries in counts if flips and not is_plausible(*count, tries)), None)


def is_plausible(flips: float, expected: float, tries: int = 1) -> bool:
    """By the tail of a Poisson distribution."""
    if flips <= expected or not expected:
        return flips <= expected
    log_chance = flips * math.log(expected) - expected - math.lgamma(flips + 1)
    return log_chance - math.log(1 - expected / (flips + 1)) >= math.log(_UNLIKELY / tries)


class Choices:
    """Those of one round."""

    def __init__(self, flow: Dataflow, context: Context, count: FlipCount) -> None:
        self._flow, self._context = flow, context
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
            if scores := [each.tensor for each in earlier if each.tensor and self._scores_experts(each, outer)]:
                return not needs_flips or not all(each.is_equal for each in scores)
        return False

    def hidden_ties(self, value: Measurement, wrong: Array) -> Array | None:
        """Where only scores were captured: the tokens that flip, if some k flips just about the `wrong` ones."""
        if (maker := self._flow.maker_of(value)) is None:
            return None
        for scores in self._scores_near(value):
            # A router may return its first choice alone.
            is_router = self._is_thinned_to(scores, value)
            if self._has_picks(maker) and not is_router:
                continue
            is_router = is_router or (self._scores_experts(scores, maker) and _width(scores) != _width(value))
            is_narrow = _width(scores) < _width(value) and scores.tensor and not scores.tensor.is_equal
            if (is_router or is_narrow) and (ties := self._flips_of(scores, wrong, is_router=is_router)) is not None:
                return ties
        return None

    def _flips_of(self, scores: Measurement, wrong: Array, *, is_router: bool) -> Array | None:
        if (rows := _rows(scores)) is None:
            return None
        numbers, *sides = rows
        orders = [np.argsort(-each, axis=1, kind="stable") for each in sides]
        margins = np.minimum(*(-np.diff(-np.sort(-each, axis=1)) for each in sides))
        error, slack = float(np.mean(self._errors_of(scores))), self._slack(scores, sides[1]) / 2 * is_router
        for k in range(1, min(_MAX_HIDDEN_K, margins.shape[1]) + 1):
            is_flipped = (np.sort(orders[0][:, :k]) != np.sort(orders[1][:, :k])).any(axis=1)
            may_flip, rate = is_flipped | (margins[:, k - 1] < slack), _FLIP_RATE * k * error
            # Any tensor's top k flip now and then. So it must be shown to be a router's, or chance must be ruled out.
            is_credible = is_plausible(len(wrong), rate * len(numbers)) if is_router else rate < _UNLIKELY
            if is_credible and np.isin(wrong, numbers[may_flip]).all() and 3 * len(wrong) >= is_flipped.sum():
                return np.union1d(wrong, numbers[is_flipped])
        return None

    def may_hide_ties(self, value: Measurement, wrong: Array, error: float) -> bool:
        """Whether its maker holds experts and shows no choice, and so few tokens are wrong that ties could do it."""
        if (maker := self._flow.maker_of(value)) is None or self._has_picks(maker) or value.tensor is None:
            return False
        scores = [each for each in self._scores_near(value) if self._scores_experts(each, maker)]
        is_fused = not maker.children and any(tree.expert_counts(maker.module) for tree in self._flow.trees)
        # A few scores for each token may also choose among the tokens, as sparse attention's do.
        gates = [
            it
            for it in self._scores_near(value)
            if self._flow.goes_to_own_code(it) and _width(it) < min(MIN_WIDTH, _width(value) / 8)
        ]
        scores += gates if value.entry.kind == "input" else []
        error = max([error, *(float(np.mean(self._errors_of(each))) for each in scores)])
        return bool(scores or is_fused) and is_plausible(len(wrong), _hidden_flips(value.tensor.figures.rows, error))

    def may_follow_ties(self, value: Measurement, wrong: Array, error: float) -> bool:
        """For one whose inputs are unknown: whether a choice anywhere before it could have moved so few tokens."""
        assert value.tensor is not None
        found, has_experts = value.tensor.figures, any(tree.has_experts for tree in self._flow.trees)
        return has_experts and found.median_error > 0 and is_plausible(len(wrong), _hidden_flips(found.rows, error))

    def _may_pick(self, value: Measurement) -> bool:
        entry, tensor = value.entry, value.tensor
        if tensor is None or not tensor.figures.exact or self._flow.first_of(value) is not value:
            return False
        if entry.role or role_by_name(entry.alias or entry.name) or is_an_address(entry) or entry.is_per_weight:
            return False
        return _has_rows(value) and any(map(_has_rows, self._floats_near(value)))

    def _has_picks(self, call: Call) -> bool:
        return any(self._flow.first_of(each) in self._picks for each in call.members)

    def _choice_of(self, picks: Measurement, count: FlipCount) -> Choice | None:
        """None where they are equal, or where nothing shows that they pick."""
        assert picks.tensor is not None
        found, width = picks.tensor.figures, math.prod(picks.tensor.shape) // len(picks.tensor.figures.errors)
        is_mask = width > 1 and all(each and 0 <= each.min <= each.max <= 1 for each in found.stats)
        k = max(1.0, width * found.stats[0].mean) if is_mask and found.stats[0] else width
        highest = max(each.max for each in found.stats if each)
        fitting = [each for each in self._scores_near(picks) if _width(each) > max(k, highest)]
        scores = min(fitting, key=_width, default=None)
        errors = [self._errors_of(each) for each in ([scores] if scores else self._floats_near(picks))]
        expected = _FLIP_RATE * k * len(found.errors) * max(float(np.mean(each)) for each in errors)
        if picks.tensor.is_equal or (rows := _rows(picks)) is None:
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
                return Choice(picks, each, numbers[is_flipped], reordered, none, is_shown=bool(is_near_in_order.all()))
            if (is_wrong := is_wrong & is_flipped).any():
                words = f"by more than the scores in {each.entry.name} explain"
                return Choice(picks, each, numbers[is_flipped & ~is_wrong], reordered, numbers[is_wrong], words)
        if picks not in self._flow.call_of:
            return None
        # Where a bias or groups take part in the choice, or the scores stay inside, only their number tells.
        is_sibling = scores in self._flow.siblings_of(picks) and not self._has_the_width_of_an_input(scores, picks)
        scores = scores if is_sibling else None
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
        rows, taken, key = _rows(scores), _rows(picks), (picks.entry.name, scores.entry.name)
        if rows is None or taken is None or not np.array_equal(rows[0], taken[0]) or min(map(np.min, taken[1:])) < 0:
            return None
        (_, baseline, target), ours, theirs = rows, taken[1].astype(np.int64), taken[2].astype(np.int64)
        slack = self._slack(scores, baseline)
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

    def _floats_near(self, value: Measurement) -> Iterator[Measurement]:
        nearby = (*self._flow.siblings_of(value), *reversed(self._flow.sources_of(value)))
        if value not in self._flow.call_of:
            at = self._flow.index[value]
            nearby = tuple(self._flow.measurements[max(0, at - _NEARBY) : at + 3])
        return (each for each in nearby if each.tensor and each.is_activation and each.tensor is not value.tensor)

    def _scores_near(self, value: Measurement) -> Iterator[Measurement]:
        """Those with a dense row for each of its tokens."""
        assert value.tensor is not None
        for each in filter(_has_rows, self._floats_near(value)):
            assert each.tensor is not None
            if (
                is_dense(each)
                and len(each.tensor.figures.errors) == len(value.tensor.figures.errors)
                and _width(each) > 1
            ):
                yield each

    def _scores_experts(self, scores: Measurement, call: Call) -> bool:
        """Whether a weight makes one score for each of the alternatives that the call's module holds."""
        width, entry = math.prod(scores.entry.shape[-1:]), self._flow.first_of(scores).entry
        if not scores.is_activation or entry.kind != "output" or width > _MAX_SCORES:
            return False
        for tree in (tree for tree in self._flow.trees if width in tree.expert_counts(call.module)):
            if any(len(shape) == 2 and width in shape for shape in tree.weights_of(entry)):
                return True
            if not tree.weight_shapes and entry.layer_id is not None:  # The capture has no shapes.
                return True
        return False

    def _is_thinned_to(self, scores: Measurement, value: Measurement) -> bool:
        """Whether the value can be the weights that a router gives to the scores that it has picked."""
        if scores.entry.kind != "output" or value.entry.kind != "output" or _width(scores) > _MAX_SCORES:
            return False
        is_few = _width(value) < min(_width(scores), MIN_WIDTH) and scores in self._flow.siblings_of(value)
        return is_few or (_width(value) == _width(scores) and not is_dense(value) and self._has_few_each(value))

    def _has_few_each(self, value: Measurement) -> bool:
        """Every token has about as many entries that are not zero. An activation's zeros are not so regular."""
        assert value.tensor is not None
        counts = np.count_nonzero(widened(value.tensor.worst.arrays()[0]).reshape(-1, _width(value)), axis=1)
        return bool(np.mean(counts == counts.max()) >= 0.5)

    def _has_the_width_of_an_input(self, value: Measurement | None, picks: Measurement) -> bool:
        inputs = (each for each in self._flow.sources_of(picks) if each.tensor and _has_rows(each))
        return value is not None and any(_width(each) == _width(value) for each in inputs)

    def _errors_of(self, scores: Measurement) -> Array:
        """For each token, as a share of the scores' spread."""
        assert scores.tensor is not None
        found, spacing = scores.tensor.figures, self._spacing(scores)
        stats = found.stats[0]
        rounding = spacing * max(1.0, 0.25 / stats.std) if stats and stats.std else spacing
        return np.asarray(np.minimum(np.hypot(found.errors, rounding), 1))

    def _slack(self, scores: Measurement, values: Array) -> Array:
        return np.asarray(_ROUNDINGS * self._spacing(scores) * np.maximum(np.abs(values).max(axis=1), 1))

    def _spacing(self, scores: Measurement) -> float:
        return epsilon(self._context.precision.of(scores.pair) or "") or 0.0


def _hidden_flips(tokens: int, error: float) -> float:
    """How many to expect, of a choice whose k is not known."""
    return tokens * _FLIP_RATE * 4 * error


def _has_rows(value: Measurement) -> bool:
    return value.tensor is not None and bool(value.tensor.figures.tokens.size or len(value.entry.shape) == 1)


def is_dense(value: Measurement) -> bool:
    assert value.tensor is not None
    found = value.tensor.figures
    return bool(np.count_nonzero(found.sample) >= _DENSE * found.sample.size * found.rows / len(found.errors))


def _width(value: Measurement) -> int:
    assert value.tensor is not None
    return math.prod(value.tensor.shape) // max(1, len(value.tensor.figures.errors))


def _rows(value: Measurement) -> Rows | None:
    assert value.tensor is not None
    trial = value.tensor.worst
    left, right = trial.arrays()
    numbers = trial.tokens.numbers if trial.tokens else np.arange(right.size)
    if right.dtype.kind == "c" or not right.size:
        return None
    order = np.argsort(np.broadcast_to(numbers, right.shape), axis=None, kind="stable")
    numbers = np.unique(numbers)
    sides = (np.nan_to_num(widened(each).reshape(-1)[order], neginf=-1e300) for each in (left, right))
    return numbers, next(sides).reshape(len(numbers), -1), next(sides).reshape(len(numbers), -1)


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
