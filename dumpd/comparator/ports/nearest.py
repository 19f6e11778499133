"""Finds each value's nearest counterpart of the same width, from sketches of a few columns."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from dumpd.comparator.ports.matches import NEAR, Match
from dumpd.comparator.ports.samples import Sample, SampledRun, Value
from dumpd.store.format.dtypes import Array

_TIE, _EXACT = 1.1, 1e-6
_FEWEST_ELEMENTS = 8
_UNUSUAL, _PARTIAL = 1.3, 3.0
"""How much nearer a match has to be, if it needs an unusual view or has fewer rows."""


def nearest_matches(frame: SampledRun, other: SampledRun) -> dict[Value, list[Match]]:
    """For each value that has a near one: a match with each value that is as near. Most are one tensor, passed on."""
    families: dict[Hashable, tuple[list[Sample], list[Sample]]] = defaultdict(lambda: ([], []))
    for side, run in enumerate((frame, other)):
        for sample in filter(_is_telling, run.samples):
            families[sample.family][side].append(sample)
    found: dict[Hashable, list[tuple[float, Sample, Sample]]] = defaultdict(list)
    for own, theirs in (each for each in families.values() if all(each)):
        errors, weights = _errors(own, theirs), np.array([_weight(each) for each in theirs])
        counts = np.array([each.present.sum() for each in theirs])
        for sample, row in zip(own, errors, strict=True):
            costs = (row + _EXACT) * weights * _weight(sample) * np.where(counts < sample.present.sum(), _PARTIAL, 1)
            tied = np.flatnonzero((row < NEAR) & (costs <= _TIE * costs.min()))
            found[sample.content] += [(costs[at], sample, theirs[at]) for at in tied]
    matches: dict[Value, list[Match]] = {}
    for value in (each for each in frame.values if found[each.content]):
        least = min(cost for cost, *_ in found[value.content])
        best: dict[Hashable, tuple[Sample, Sample]] = {}
        for cost, sample, source in found[value.content]:
            if cost <= _TIE * least:
                best.setdefault(source.content, (sample, source))
        matches[value] = [Match.plain(value, own, it, source) for own, source in best.values() for it in source.holders]
    return matches


def best_plain(value: Value, source: Value) -> Match | None:
    """Under the views that bring the two nearest, among those that give them the same rows and width."""
    views = [(own, theirs) for own in value.samples for theirs in source.samples if own.family == theirs.family]
    matches = [Match.plain(value, own, source, theirs) for own, theirs in views]
    return min(matches, key=cost_of, default=None)


def cost_of(match: Match) -> float:
    """Of two views under which nothing is near, the usual one is taken."""
    weight = _weight(match.sample) * max(_weight(each) for _, each in match.sources)
    return (min(match.error, 2 * NEAR) + _EXACT) * weight


def _is_telling(sample: Sample) -> bool:
    held = sample.sketch[sample.present]
    return held.size >= _FEWEST_ELEMENTS and bool((held != held.flat[0]).any())


def _weight(sample: Sample) -> float:
    first = sample.holders[0]
    return _UNUSUAL ** ((sample is not first.samples[0]) + first.is_a_sum)


def _errors(own: Sequence[Sample], theirs: Sequence[Sample]) -> Array:
    """`Match.error` for each two, over the rows that both have."""
    left, right = (np.array([each.sketch for each in side], np.float64) for side in (own, theirs))
    held = [np.array([each.present for each in side], np.float64) for side in (own, theirs)]
    sizes = np.einsum("nij,nij->ni", left, left) @ held[1].T + held[0] @ np.einsum("nij,nij->ni", right, right).T
    products = left.reshape(len(own), -1) @ right.reshape(len(theirs), -1).T
    return np.asarray(np.sqrt(2 * (1 - 2 * products / np.where(sizes > 0, sizes, np.inf)).clip(0)))
