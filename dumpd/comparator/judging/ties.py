"""A top-k choice may flip where two scores lie within noise of each other. That is no bug."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.results import Result
from dumpd.store.dtypes import Array, epsilon

_MAX_K = 16
_NEARBY = 12
_ROUNDINGS = 2
"""Scores go through a softmax or a sigmoid before the choice, which may round two of them to one value."""


@dataclass(frozen=True)
class Choice:
    """Tokens by their numbers."""

    scores: Result
    ties: Array
    changed: Array
    """Those whose choice differs by more than their scores explain."""


def choices_in(results: Sequence[Result]) -> Iterator[tuple[Result, Choice]]:
    """For integers that differ and that are a top-k of some scores nearby, where they first appear."""
    seen = set()
    for index, result in enumerate(results):
        if (finding := result.finding) and finding.worst.measure.exact and not finding.agrees and finding not in seen:
            seen.add(finding)
            if choice := _choice_at(results, index):
                yield result, choice


def _choice_at(results: Sequence[Result], index: int) -> Choice | None:
    result = results[index]
    if (rows := _rows(result)) is None or rows[1].shape[1] > _MAX_K or result.pair.entry.role:
        return None
    numbers, *chosen = rows
    for other in sorted(results[max(0, index - _NEARBY) : index + 3], key=lambda each: not _is_sibling(each, result)):
        if other.finding is None or other.finding.worst.measure.exact or (scored := _rows(other)) is None:
            continue
        count = scored[1].shape[1]
        if not np.array_equal(scored[0], numbers) or count <= chosen[0].shape[1]:
            continue
        if not all(each.min() >= 0 and each.max() < count for each in chosen):
            continue
        picks, scores = [each.astype(np.int64) for each in chosen], scored[1:]
        slack = _slack(other, scores[0]) + 2 * np.abs(scores[0] - scores[1]).max(axis=1)
        differs = (picks[0] != picks[1]).any(axis=1)
        # The rule is a plain top-k if the baseline follows it.
        if (_shortfall(scores[0], picks[0]) <= _slack(other, scores[0])).all():
            is_tie = _shortfall(scores[1], picks[1]) <= _slack(other, scores[1])
            is_tie &= _shortfall(scores[0], picks[1]) <= slack
            return Choice(other, numbers[differs & is_tie], numbers[differs & ~is_tie])
        # A bias or groups take part in the choice. Then only their rarity tells ties from a bug.
        if other.is_router and other.finding.worst.measure.rel_l2:
            swapped = (np.sort(picks[0]) != np.sort(picks[1])).any(axis=1)
            is_rare = swapped.sum() <= 1 + len(numbers) * min(
                0.5, 8 * picks[0].shape[1] * other.finding.worst.measure.typical
            )
            return Choice(other, numbers[differs & is_rare], numbers[differs & ~is_rare])
    return None


def hidden_ties(router: Result, wrong: Array) -> Array | None:
    """Where only a router's scores were captured: its flipped tokens, if some k flips just about the wrong ones."""
    if not router.is_router or (rows := _rows(router)) is None or not len(wrong):
        return None
    numbers, *scores = rows
    orders = [np.argsort(-each, axis=1, kind="stable") for each in scores]
    ranked = -np.sort(-scores[1], axis=1)
    for k in range(1, min(_MAX_K, scores[0].shape[1] - 1) + 1):
        is_flipped = (np.sort(orders[0][:, :k]) != np.sort(orders[1][:, :k])).any(axis=1)
        may_flip = is_flipped | (ranked[:, k - 1] - ranked[:, k] <= _slack(router, scores[1]) / 4)
        if np.isin(wrong, numbers[may_flip]).all() and 2 * len(wrong) >= is_flipped.sum():
            return np.union1d(wrong, numbers[is_flipped])
    return None


def _is_sibling(other: Result, result: Result) -> bool:
    return (other.pair.entry.module, other.pair.entry.kind) == (result.pair.entry.module, result.pair.entry.kind)


def _rows(result: Result) -> tuple[Array, Array, Array] | None:
    """Each token's number, and its row on each side."""
    trial = result.finding.worst if result.finding else None
    if trial is None or (not trial.measure.tokens.size and len(result.pair.entry.shape) != 1):
        return None
    left, right = trial.arrays()
    numbers = trial.tokens.numbers if trial.tokens else np.arange(right.size)
    if right.dtype.kind in "bc" or right.size % numbers.size or numbers.shape[:-1] != right.shape[: numbers.ndim - 1]:
        return None
    return numbers.reshape(-1), widened(left).reshape(numbers.size, -1), widened(right).reshape(numbers.size, -1)


def _slack(result: Result, scores: Array) -> Array:
    dtypes = (
        result.finding.tolerance.dtype if result.finding else None,
        *(each.entry.dtype for each in result.pair.bundles),
    )
    spacing = max(epsilon(dtype or "") or 0.0 for dtype in dtypes)
    return np.asarray(_ROUNDINGS * spacing * np.maximum(np.abs(scores).max(axis=1), 1e-30))


def _shortfall(scores: Array, picks: Array) -> Array:
    """By how much the best score that was passed over beats the worst that was taken."""
    taken, rest = np.take_along_axis(scores, picks, axis=1), scores.copy()
    np.put_along_axis(rest, picks, -np.inf, axis=1)
    return np.asarray(rest.max(axis=1) - taken.min(axis=1))
