"""The ways in which routers turn scores into picks, and picks into weights. Only the baseline's values say which."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumpd.store.format.dtypes import Array

Squash = Callable[[Array, Array | float], Array]
"""Takes rows of scores, and how far each score is moved first."""

_MOST_GROUPS = 16


def as_they_are(scores: Array, shift: Array | float) -> Array:
    return scores + shift


def sigmoid(scores: Array, shift: Array | float) -> Array:
    return np.asarray((1 + np.tanh((scores + shift) / 2)) / 2)


def softmax(scores: Array, shift: Array | float) -> Array:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True))
    # The others may move the other way.
    return np.asarray(powers / powers.sum(axis=1, keepdims=True) * np.exp(2 * shift))


def root_of_softplus(scores: Array, shift: Array | float) -> Array:
    return np.asarray(np.sqrt(np.logaddexp(0, scores + shift)))


SQUASHES: tuple[Squash, ...] = as_they_are, sigmoid, softmax, root_of_softplus


@dataclass(frozen=True)
class Groups:
    """Picks come only from the best few groups of neighbours."""

    count: int
    kept: int | None = None
    """None for any, which leaves only the order within the groups that were picked from."""
    summed: int = 1
    """A group's score is the sum of so many of its best."""

    def shortfall(self, low: Array, high: Array, picks: Array) -> Array:
        """As `_shortfall`, among the groups and then within those that must have been kept."""
        size, is_used = low.shape[1] // self.count, np.zeros((len(low), self.count), bool)
        np.put_along_axis(is_used, picks // size, values=True, axis=1)
        if self.kept is None:
            return _shortfall(np.where(is_used.repeat(size, axis=1), low, -np.inf), high, picks)
        least, most = np.sort(np.reshape([low, high], (2, -1, self.count, size)))[..., -self.summed :].mean(axis=3)
        weakest = most.min(axis=1, where=is_used, initial=np.inf)
        first_left_out = np.sort(np.where(is_used, np.inf, least))[:, -self.kept - 1]
        is_kept = is_used | (least > np.sort(most)[:, -self.kept - 1, None])
        within = _shortfall(np.where(is_kept.repeat(size, axis=1), low, -np.inf), high, picks)
        return np.asarray(np.maximum(first_left_out - weakest, within))


@dataclass(frozen=True, eq=False)
class Rule:
    """A way to pick. By default it takes the plain top k."""

    squash: Squash = as_they_are
    bias: Array | None = None
    groups: Groups | None = None

    def shortfall(self, scores: Array, picks: Array, slack: Array, spacing: float) -> Array:
        """For each row, how far the picks are from following it, in standard deviations. It is at most 0 if they do.

        `slack` is how far apart two scores may be and count as equal, and `spacing` is that of the choice's dtype.
        """
        with np.errstate(all="ignore"):
            low, high = (self.squash(scores, side * slack[:, None] / 2) for side in (-1, 1))
            if self.bias is not None:
                rounded = spacing * (np.abs(high) + np.abs(self.bias))
                low, high = low + self.bias - rounded, high + self.bias + rounded
            elif self.squash is not as_they_are:
                low, high = low * (1 - spacing / 2), high * (1 + spacing / 2)
            gap = self.groups.shortfall(low, high, picks) if self.groups else _shortfall(low, high, picks)
            return np.asarray(np.where(gap > 0, np.fmax(gap / low.std(axis=1), 1e-30), 0))


def simple_rules(biases: Sequence[Array]) -> list[Rule]:
    # Without a bias a squash changes no order. But a sigmoid rounds large scores to one value.
    return [Rule(), Rule(sigmoid), *(Rule(squash, bias) for bias in biases for squash in SQUASHES)]


def grouped_rules(biases: Sequence[Array], width: int, picks: Array, fits: Callable[[Rule], bool]) -> Iterator[Rule]:
    """Those that fit, and so keep at least as many groups as these picks come from."""
    ungrouped = [Rule(squash, bias) for bias in (None, *biases) for squash in SQUASHES]
    for count in (each for each in range(2, min(_MOST_GROUPS, width // 2) + 1) if width % each == 0):
        used = 1 + int(np.count_nonzero(np.diff(np.sort(picks // (width // count))), axis=1).max())
        for rule in (each for each in ungrouped if used < count and fits(replace(each, groups=Groups(count)))):
            choices = (Groups(count, kept, summed) for kept in range(used, count) for summed in (1, 2))
            yield from filter(fits, (replace(rule, groups=each) for each in choices))


@dataclass(frozen=True)
class Weighing:
    """A way to weigh picks by their scores."""

    squash: Squash
    is_normalized: bool
    factor: float = 1.0

    def fitted_to(self, scores: Array, picks: Array, weights: Array) -> "Weighing":
        with np.errstate(all="ignore"):
            return replace(self, factor=self.factor * float(weights.sum() / self._weights(scores, picks).sum()))

    def misfit(self, scores: Array, picks: Array, weights: Array) -> Array:
        """For each row, the furthest that a weight is off, as a share of the largest."""
        with np.errstate(all="ignore"):
            own = self._weights(scores, picks)
            return np.asarray(np.nan_to_num(np.abs(weights - own).max(axis=1) / np.abs(own).max(axis=1), nan=np.inf))

    def _weights(self, scores: Array, picks: Array) -> Array:
        taken = np.take_along_axis(self.squash(scores, 0.0), picks, axis=1)
        return np.asarray(self.factor * taken / (taken.sum(axis=1, keepdims=True) if self.is_normalized else 1))


def _shortfall(low: Array, high: Array, picks: Array) -> Array:
    """By how much the best score that was passed over must beat the worst that was taken."""
    rest = low.copy()
    np.put_along_axis(rest, picks, -np.inf, axis=1)
    return np.asarray(rest.max(axis=1) - np.take_along_axis(high, picks, axis=1).min(axis=1))
