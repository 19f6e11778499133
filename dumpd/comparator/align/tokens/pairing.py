"""Pairs the two sides' sequences by their ids: exactly, then by prefix, then after a cached prefix."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.align.tokens.sequences import Sequence

_NEIGHBOURS = 4
_CONVINCING_TOKENS = 4


@dataclass(frozen=True)
class Match:
    """Two sequences that have the same tokens from position `start` up to `end`, and the same tokens before those."""

    baseline: Sequence
    target: Sequence
    start: int
    end: int
    parts_ways: bool = False
    """Whether both go on after that, with different tokens."""

    @property
    def is_sampled_apart(self) -> bool:
        """Whether they part at a generated token, as two runs that sample differently do."""
        return self.parts_ways and any(each.is_continuation(self.end) for each in (self.baseline, self.target))


@dataclass(frozen=True)
class MatchRules:
    """Which sequences may be paired although they are not equal."""

    is_causal: bool
    """False where a token sees later ones, so that only whole sequences can agree."""
    pairs_common_starts: bool
    """Whether two prompts that begin alike pair up to where they differ."""


_Pass = Callable[[list[Sequence], list[Sequence]], Iterator[Match]]


def agreeing(baseline: Sequence, target: Sequence) -> Match:
    """Matches two sequences from the first position that both have, for as long as their ids agree."""
    start = max(baseline.start, target.start)
    end = max(start, min(baseline.end, target.end))
    left, right = (each.ids[start - each.start : end - each.start] for each in (baseline, target))
    unequal = np.flatnonzero(left != right) if len(left) == len(right) else np.zeros(0)
    return Match(baseline, target, start, start + int(unequal[0]) if len(unequal) else end, bool(len(unequal)))


def pair_sequences(baseline: list[Sequence], target: list[Sequence], rules: MatchRules) -> list[Match]:
    matches = _one_to_one(baseline, target, rules)
    # One replica's sequence may be the counterpart of several replicas'.
    for is_baseline in (False, True):
        own, others = (baseline, target) if is_baseline else (target, baseline)
        for replica in dict.fromkeys(each.replica for each in own):
            here = [match for match in matches if (match.baseline if is_baseline else match.target).replica is replica]
            taken = {each for match in here for each in (match.baseline, match.target)}
            if len(here) < len(matches) and (left := [e for e in own if e.replica is replica and e not in taken]):
                free = [each for each in others if each not in taken]
                matches += _one_to_one(left, free, rules) if is_baseline else _one_to_one(free, left, rules)
    return matches + list(_cached_heads(matches, baseline, target))


def _one_to_one(baseline: list[Sequence], target: list[Sequence], rules: MatchRules) -> list[Match]:
    passes: list[_Pass] = [
        lambda left, right: _equal(left, right, lambda each: (each.start, _spelling(each), each.replica.name)),
        lambda left, right: _equal(left, right, lambda each: (each.start, _spelling(each))),
    ]
    if rules.is_causal:
        passes += [lambda left, right: _by_prefix(left, right, rules), _after_a_cached_prefix]
    matches: list[Match] = []
    taken: set[Sequence] = set()
    for candidates in passes:
        count = -1
        while count < (count := len(matches)):
            free = ([each for each in side if each not in taken] for side in (baseline, target))
            for match in sorted(candidates(*free), key=lambda match: match.start - match.end):
                if taken.isdisjoint(both := (match.baseline, match.target)):
                    taken.update(both)
                    matches.append(match)
    return matches


def _spelling(sequence: Sequence) -> bytes:
    """The ids as bytes that sort as the ids do."""
    return sequence.ids.astype(">i8").tobytes()


def _equal(baseline: list[Sequence], target: list[Sequence], key: Callable[[Sequence], Hashable]) -> Iterator[Match]:
    waiting: dict[Hashable, list[Sequence]] = defaultdict(list)
    for each in reversed(baseline):
        waiting[key(each)].append(each)
    for each in target:
        if found := waiting.get(key(each)):
            yield Match(found.pop(), each, each.start, each.end)


class _Index:
    """Finds the sequences that share the longest beginning with another."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._sorted = sorted(((each.start, _spelling(each), at) for at, each in enumerate(sequences)))
        self._sequences = sequences

    def near(self, sequence: Sequence) -> list[Sequence]:
        at = bisect.bisect(self._sorted, (sequence.start, _spelling(sequence), 0))
        found = self._sorted[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]
        return [self._sequences[number] for start, _, number in found if start == sequence.start]


def _by_prefix(baseline: list[Sequence], target: list[Sequence], rules: MatchRules) -> Iterator[Match]:
    index = _Index([each for each in baseline if not each.start])
    for match in (agreeing(other, each) for each in target for other in index.near(each)):
        is_most = 2 * match.end >= min(match.baseline.end, match.target.end)
        if match.end and (not match.parts_ways or match.is_sampled_apart or (rules.pairs_common_starts and is_most)):
            yield match


def _after_a_cached_prefix(baseline: list[Sequence], target: list[Sequence]) -> Iterator[Match]:
    """Matches a sequence that starts after a cached prefix with one that has the same tokens at the same positions."""
    for late, others in ((target, baseline), (baseline, target)):
        by_first_token: dict[tuple[int, int], list[Sequence]] = defaultdict(list)
        for each in (each for each in late if each.start):
            by_first_token[each.start, int(each.ids[0])].append(each)
        for other in others if by_first_token else ():
            for token in enumerate(other.ids.tolist(), other.start):
                for each in by_first_token.get(token, ())[: 4 * _NEIGHBOURS]:
                    match = agreeing(other, each) if late is target else agreeing(each, other)
                    # The cached tokens are unknown, so one or two tokens that agree may do so by chance.
                    is_long = match.end - match.start >= _CONVINCING_TOKENS
                    if each.end == other.end == match.end or (
                        is_long and (match.is_sampled_apart or not match.parts_ways)
                    ):
                        yield match


def _cached_heads(matches: list[Match], baseline: list[Sequence], target: list[Sequence]) -> Iterator[Match]:
    """A prefix that one side took from its cache pairs with the earlier request that computed it."""
    late = [match for match in matches if match.start > min(match.baseline.start, match.target.start)]
    baselines, targets = (_Index(side if late else []) for side in (baseline, target))
    for match in late:
        if match.baseline.start < match.start:
            found = [agreeing(match.baseline, other) for other in targets.near(match.baseline)]
        else:
            found = [agreeing(other, match.target) for other in baselines.near(match.target)]
        if (best := max(found, key=lambda each: each.end, default=None)) and best.end >= match.start:
            yield Match(best.baseline, best.target, best.start, match.start)
