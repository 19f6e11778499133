"""Learns from the baseline how a router picks and weighs, and holds the target to that, given its own scores."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dumpd.comparator.judges.choices.rules import (
    SQUASHES,
    Rule,
    Weighing,
    as_they_are,
    grouped_rules,
    sigmoid,
    simple_rules,
)
from dumpd.comparator.judges.choices.scores import MAX_SCORES
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.weights import ReplicaWeights
from dumpd.store.format.dtypes import Array

_FEW_TOKENS, _ENOUGH_TOKENS = 8, 32
_GROSS = 2.0
"""In standard deviations of a token's scores."""
_MOST_STRAYS, _MOSTLY = 3, 0.7
_FITS, _MISFITS = 0.05, 0.15


@dataclass(frozen=True, eq=False)
class Routing:
    """What one run's router made of some tokens, with a row for each."""

    scores: Array
    picks: Array
    weights: Array | None
    slack: Array
    """How far apart two scores may be that the choice still takes for equal."""
    spacing: float

    def shortfall(self, rule: Rule, rows: Array | slice) -> Array:
        return rule.shortfall(self.scores[rows], self.picks[rows], self.slack[rows], self.spacing)


class Router:
    """The rules that the baseline has followed in every token so far. The target may follow any of them."""

    def __init__(self, width: int, biases: Sequence[Array] | None) -> None:
        """`biases` are the vectors near it that have an element for each score, or None if those are not known."""
        self._biases, self._may_have_a_bias = biases or (), biases is None or bool(biases)
        # A choice among a vocabulary is plain, and trying other rules on it would be slow.
        self._may_have_groups = is_narrow = width <= MAX_SCORES
        self.rules = simple_rules(self._biases) if is_narrow else [Rule()]
        self._weighings = [Weighing(each, it) for each in SQUASHES for it in (False, True) if is_narrow]
        self._followed = self._weighed = 0

    @property
    def is_ruled_out(self) -> bool:
        return not (self.rules or self._weighings)

    @property
    def is_learning(self) -> bool:
        return not self.is_ruled_out and self._followed < _ENOUGH_TOKENS

    @property
    def is_known(self) -> bool:
        return bool(self.rules) and self._followed >= _FEW_TOKENS

    @property
    def weighs_smoothly(self) -> bool:
        return bool(self._weighings) and self._weighed >= _FEW_TOKENS

    @property
    def doubt(self) -> float:
        """The shortfall that a rule may have which only fits by chance, as a small bias lets the plain top k do."""
        if self._followed < _FEW_TOKENS:
            return _GROSS
        return _FEW_TOKENS / self._followed * self._may_have_a_bias

    def learn(self, baseline: Routing) -> None:
        # Most floats near a choice are not its scores, and trying every rule on those would be slow.
        if not (self._followed or _picks_high(baseline)):
            self.rules, self._weighings, self._may_have_groups = [], [], False
        self.rules = [each for each in self.rules if _follows(baseline, each)]
        if self._may_have_groups and not self.rules:
            width, fits = baseline.scores.shape[1], partial(_follows, baseline)
            self.rules = list(grouped_rules(self._biases, width, baseline.picks, fits))
            self._may_have_groups, self._may_have_a_bias, self._followed = False, True, 0
        self._followed += len(baseline.picks)
        if baseline.weights is None:
            self._weighings = []
            return
        given = baseline.scores, baseline.picks, baseline.weights
        fitted = self._weighings if self._weighed else [each.fitted_to(*given) for each in self._weighings]
        self._weighings = [each for each in fitted if (each.misfit(*given) <= _FITS).all()]
        self._weighed += len(baseline.picks)

    def shortfall(self, target: Routing, rows: Array, *, without_a_bias: bool = False) -> Array:
        """For these rows, by the rule that suits each best."""
        has_a_sigmoid = any(each.squash is sigmoid for each in self._weighings)
        rules = [each for each in self.rules if each.bias is None or not without_a_bias]
        # Any large scores would be equal after a sigmoid, so the weights have to show that there is one.
        shown = [it for it in rules if has_a_sigmoid or it.squash is as_they_are or it.bias is not None or it.groups]
        shortfalls = (target.shortfall(each, rows) for each in shown or rules)
        return np.asarray(np.min([np.full(len(rows), np.inf), *shortfalls], axis=0))

    def is_misweighed(self, target: Routing) -> Array:
        if target.weights is None or not self.weighs_smoothly:
            return np.zeros(len(target.picks), bool)
        misfits = [each.misfit(target.scores, target.picks, target.weights) for each in self._weighings]
        return np.asarray(np.min(misfits, axis=0) > _MISFITS)


class Routers:
    """The routers of a whole capture, each by the names of its picks and its scores."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Router] = {}
        self._strays: dict[tuple[str, str], float] = defaultdict(float)
        self._vectors: dict[int, list[tuple[str, Array]]] | None = None

    def get(self, names: tuple[str, str], sides: Sequence[Side], block: str, width: int) -> Router:
        """`block` is the module within which its bias may be kept."""
        if names not in self._known:
            if self._vectors is None:
                self._vectors = _vectors_of(sides)
            near = (values for module, values in self._vectors.get(width, ()) if f"{module}.".startswith(f"{block}."))
            everywhere = (values for _, values in self._vectors.get(width, ()))
            self._known[names] = Router(width, list(near if block else everywhere) if self._vectors else None)
        return self._known[names]

    def strays_too_often(self, names: tuple[str, str], count: float) -> bool:
        """Counts tokens in which only the target misses the rules, by however little, over all layers.

        A rule that fits by chance is missed by both runs alike, and so in some layer by the baseline.
        """
        key = in_any_layer(names[0]), in_any_layer(names[1])
        self._strays[key] += count
        alike = (it for known, it in self._known.items() if tuple(map(in_any_layer, known)) == key)
        return bool(count) and self._strays[key] > _MOST_STRAYS and all(each.rules for each in alike)


def _picks_high(routing: Routing) -> bool:
    """Whether most picks are among the better half of the scores, as far as they fit in it."""
    scores, picks = routing.scores[:_ENOUGH_TOKENS], routing.picks[:_ENOUGH_TOKENS]
    middles = np.median(scores, axis=1, keepdims=True)
    share = float((np.take_along_axis(scores, picks, axis=1) >= middles).mean())
    return share >= min(_MOSTLY, 0.9 * scores.shape[1] / (2 * picks.shape[1]))


def _follows(baseline: Routing, rule: Rule) -> bool:
    # Most rules fail in the first few tokens.
    parts = [slice(_FEW_TOKENS), slice(_FEW_TOKENS, None)][: 1 + (len(baseline.picks) > _FEW_TOKENS)]
    return not any(baseline.shortfall(rule, rows).any() for rows in parts)


def _vectors_of(sides: Sequence[Side]) -> dict[int, list[tuple[str, Array]]]:
    """By length, the weights and buffers that could be a bias, with their modules. It is empty without fingerprints."""
    found: dict[int, list[tuple[str, Array]]] = {}
    baseline, target = (ReplicaWeights(side, side.replicas[0]).by_name for side in sides)
    # The target has no values of a buffer that changed, or in a capture of one request. The baseline's stand in.
    unread = (name for name, weight in target.items() if not weight.first.data and name in baseline)
    for weight in (target | {name: baseline[name] for name in unread}).values():
        alike = found.setdefault(size := math.prod(weight.first.shape), [])
        if weight.first.data and size <= MAX_SCORES and weight.first.shape[-1:] == (size,):
            # Of a single row, the columns' sums are the values.
            values = np.atleast_2d(weight.first.numbers())[0, -size:].astype(np.float64)
            alike += [(weight.module, values)] * bool(np.ptp(values) > 0)
    return found
