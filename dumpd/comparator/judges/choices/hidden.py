"""Explains a few wrong tokens by a choice whose picks were not captured, where its scores bear that out."""

import numpy as np

from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.choices.flips import FLIP_RATE, UNLIKELY, is_plausible
from dumpd.comparator.judges.choices.picks import Choices
from dumpd.comparator.judges.choices.rows import has_tokens, is_dense, rows_of, shares_of, width_of
from dumpd.comparator.judges.choices.scores import MAX_SCORES
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.unmasking import MIN_WIDTH
from dumpd.store.format.dtypes import Array

_MOST_PICKS, _USUAL_PICKS = 16, 4
_PICK_COUNTS = ("top_k", "topk", "num_experts_per_tok")
_STANDS_OUT = 4


class HiddenChoices:
    """The uncaptured choices of one round. `wrong` always holds the numbers of the tokens that are over their limit."""

    def __init__(self, flow: Dataflow, choices: Choices) -> None:
        self._flow, self._choices, self._scores = flow, choices, choices.scores

    def ties(self, value: Measurement, wrong: Array) -> Array | None:
        """The tokens that flip, if the top k of some captured scores flips in just about the wrong ones."""
        if (maker := self._maker_of(value)) is None:
            return None
        shows_picks = self._shows_picks(maker, value)
        for scores in self._scores.near(value):
            # A router may return its first choice alone.
            is_weights = self._is_thinned_to(scores, value) and not self._choices.follows_the_scores(value)
            if shows_picks and not is_weights:
                continue
            is_router = is_weights or (
                self._scores.are_of_experts(scores, maker) and width_of(scores) != width_of(value)
            )
            is_narrow = width_of(scores) < width_of(value) and scores.tensor and not scores.tensor.is_equal
            if is_router or is_narrow:
                ties = self._flips_of(scores, value, wrong, is_router=is_router, is_weights=is_weights)
                if ties is not None:
                    return ties
        return None

    def may_explain(self, value: Measurement, wrong: Array, error: float, *, has_unknown_inputs: bool) -> bool:
        """Whether a choice that shows nowhere may lie before the value, and ties in it can move so many tokens."""
        assert value.tensor is not None
        found, maker, trees = value.tensor.figures, self._maker_of(value), self._flow.trees
        may_choose = has_unknown_inputs and found.median_error > 0 and any(tree.has_experts for tree in trees)
        if maker and not self._shows_picks(maker, value):
            near = list(self._scores.near(value))
            scores = [each for each in near if self._scores.are_of_experts(each, maker)]
            if any(self._are_reordered(each, wrong) for each in scores):
                return True
            # A few scores for each token may also choose among the tokens, as sparse attention's do.
            most = min(MIN_WIDTH, width_of(value) / 8) if value.entry.kind == "input" else 0
            scores += [each for each in near if self._flow.goes_to_own_code(each) and width_of(each) < most]
            is_fused = not maker.children and any(tree.expert_counts(maker.module) for tree in trees)
            may_choose = may_choose or is_fused or bool(scores or self._fused_mixture_before(value))
            may_choose = may_choose or self._flow.fused.may_choose(maker)
            error = max([error, *map(self._scores.error_of, scores)])
        return may_choose and _are_few_enough(value, wrong, FLIP_RATE * _USUAL_PICKS * error)

    def _maker_of(self, value: Measurement) -> Call | None:
        """Fused code hides a mixture's result, so a flip first shows in the next value after the mixture."""
        return self._fused_mixture_before(value) or self._flow.maker_of(value)

    def _fused_mixture_before(self, value: Measurement) -> Call | None:
        left = self._flow.fused.calls_left(value) if self._flow.fused.around(value) else []
        return next((call for call in left if any(tree.is_a_mixture(call.module) for tree in self._flow.trees)), None)

    def _stated_counts(self, scores: Measurement) -> set[int]:
        """How many a fused router picks, where it or its parent says so. Some k would explain any one token."""
        paths = (scores.entry.module, scores.entry.parent) if self._flow.fused else ()
        modules = (tree.modules[path] for tree in self._flow.trees for path in paths if path in tree.modules)
        return {k for each in modules for name, k in each.attributes.items() if name in _PICK_COUNTS and type(k) is int}

    def _flips_of(
        self, scores: Measurement, value: Measurement, wrong: Array, *, is_router: bool, is_weights: bool
    ) -> Array | None:
        # Any tensor's top k flip now and then. So it must be shown to be a router's, or chance must be ruled out.
        error = self._scores.error_of(scores)
        if not (is_router or FLIP_RATE * error < UNLIKELY) or (rows := rows_of(scores)) is None:
            return None
        assert value.tensor is not None
        (numbers, *sides), found = rows, value.tensor.figures
        if not np.isin(wrong, numbers).all():
            return None
        # Under a wide limit, most tokens that a flip has moved are still within it.
        moved = np.union1d(wrong, found.tokens[found.errors > _STANDS_OUT * found.median_error] if is_router else wrong)
        is_wrong, is_moved = np.isin(numbers, wrong), np.isin(numbers, moved)
        orders = [np.argsort(-each, axis=1, kind="stable") for each in sides]
        margins = np.minimum(*(-np.diff(-np.sort(-each, axis=1)) for each in sides))
        slack = self._scores.slack(scores, sides[1]) / 2 * is_router
        if is_weights:
            # A router may weigh its picks by which scores lie close, so its weights can jump where no pick flips.
            margins = np.minimum.accumulate(margins, axis=1)
            slack = 2 * (slack + np.abs(sides[0] - sides[1]).max(axis=1))
        # Equal scores make equal picks, unless two of them are one number.
        slack = np.where((sides[0] == sides[1]).all(axis=1), 1e-300, slack)
        counts = range(1, min(_MOST_PICKS, margins.shape[1]) + 1)
        for k in [each for each in self._stated_counts(scores) if each in counts] or counts:
            is_flipped = (np.sort(orders[0][:, :k]) != np.sort(orders[1][:, :k])).any(axis=1)
            may_flip, rate = is_flipped | (margins[:, k - 1] < slack), FLIP_RATE * k * error
            is_borne_out = may_flip[is_wrong].all() and 3 * may_flip[is_moved].sum() >= is_flipped.sum()
            if is_borne_out and (_are_few_enough(value, wrong, rate) if is_router else rate < UNLIKELY):
                return np.union1d(wrong, numbers[is_flipped])
        return None

    def _are_reordered(self, scores: Measurement, wrong: Array) -> bool:
        """Whether the best scores change places in each wrong token, though they are too precise to by chance.

        That suggests ties, and proves none, since a bug may show in just such tokens.
        """
        if FLIP_RATE * self._scores.error_of(scores) >= UNLIKELY or (rows := rows_of(scores)) is None:
            return False
        ours, theirs = (np.argsort(-each, axis=1, kind="stable")[:, :_MOST_PICKS] for each in rows[1:])
        return bool(np.isin(wrong, rows[0][(ours != theirs).any(axis=1)]).all())

    def _shows_picks(self, maker: Call, value: Measurement) -> bool:
        """As integers, or as a row of weights that is zero for the other experts. A flip would have shown in those."""
        if self._choices.has_picks(maker):
            return True
        sparse = (each for each in self._flow.sources_of(value) if each.is_activation and has_tokens(each))
        return any(
            width_of(scores) == width_of(each)
            and self._scores.are_of_experts(scores, maker)
            and self._is_thinned_to(scores, each)
            for each in sparse
            if not is_dense(each)
            for scores in self._scores.near(each)
        )

    def _is_thinned_to(self, scores: Measurement, value: Measurement) -> bool:
        """Whether the value can be the weights that a router gives to the scores that it has picked."""
        if scores.entry.kind != "output" or value.entry.kind != "output" or width_of(scores) > MAX_SCORES:
            return False
        siblings = self._flow.siblings_of(value)
        # Weights for a few of the experts are of no use without integers that say for which.
        has_indices = self._flow.is_filtered or any(
            each.entry.is_tensor and not each.is_activation for each in siblings
        )
        is_few = width_of(value) < min(width_of(scores), MIN_WIDTH) and scores in siblings and has_indices
        return is_few or (width_of(value) == width_of(scores) and not is_dense(value) and _has_few_each(value))


def _are_few_enough(value: Measurement, wrong: Array, rate: float) -> bool:
    """Whether chance can flip so many of its tokens, at that rate for each."""
    assert value.tensor is not None
    found, shares = value.tensor.figures, shares_of(value.tensor.figures.errors)
    return is_plausible(float(shares[np.isin(found.tokens, wrong)].sum()), rate * float(shares[found.sizes > 0].sum()))


def _has_few_each(value: Measurement) -> bool:
    """Whether every token has about as many entries that are not zero. An activation's zeros are not so regular."""
    assert value.tensor is not None
    counts = np.count_nonzero(widened(value.tensor.worst.arrays()[0]).reshape(-1, width_of(value)), axis=1)
    return bool(np.mean(counts == counts.max()) >= 0.5)
