"""Pairs the two sides' sequences by their ids: exactly, then by prefix, then after a cached prefix."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from dumpd.comparator.align.tokens.sequences import UNKNOWN, Sequence
from dumpd.comparator.align.tokens.sources import SourceKey, label_sources

_NEIGHBOURS = 4
CONVINCING_TOKENS = 4
_CONVINCING_ANYWHERE = 8
"""How many tokens must agree where positions give no hint of the place."""


@dataclass(frozen=True)
class SequenceMatch:
    """Two sequences that have the same tokens from position `start` up to `end`, and the same tokens before those."""

    baseline: Sequence
    target: Sequence
    start: int
    end: int
    parts_ways: bool = False
    """Whether both go on after that, with different tokens."""
    is_repeat: bool = False
    """Whether one of the two has another match for the same tokens."""
    is_inner: bool = False
    """Whether it is a repeat of tokens in the middle of a paired sequence, which says nothing of how that ends."""
    shift: int = 0
    moves_target: bool = True
    """While pairing, a match may ask that one of the two be moved by `shift` positions."""

    @property
    def is_sampled_apart(self) -> bool:
        """Whether they part at a generated token, as two runs that sample differently do."""
        return self.parts_ways and any(each.is_continuation(self.end) for each in (self.baseline, self.target))


_Pass = Callable[[list[Sequence], list[Sequence]], Iterator[SequenceMatch]]


def agreeing(baseline: Sequence, target: Sequence) -> SequenceMatch:
    """Matches two sequences from the first position that both have, for as long as their ids agree."""
    start = max(baseline.start, target.start)
    end = max(start, min(baseline.end, target.end))
    left, right = (each.ids[start - each.start : end - each.start] for each in (baseline, target))
    is_unequal = (left != right) & (left != UNKNOWN) & (right != UNKNOWN) if len(left) == len(right) else np.zeros(0)
    unequal = np.flatnonzero(is_unequal)
    return SequenceMatch(baseline, target, start, start + int(unequal[0]) if len(unequal) else end, bool(len(unequal)))


def pair_sequences(baseline: list[Sequence], target: list[Sequence], *, is_causal: bool) -> list[SequenceMatch]:
    """Without `is_causal` a token sees later ones, so that only whole sequences can agree.

    Where the other run shows that wrong positions have misplaced a sequence, this moves the sequence.
    """
    baseline, target = ([each for each in side if not each.is_rejected] for side in (baseline, target))
    sources = label_sources(baseline, target)

    def one_to_one(left: list[Sequence], right: list[Sequence]) -> list[SequenceMatch]:
        return _Pairer(sources, is_causal=is_causal).pair(left, right)

    matches = one_to_one(baseline, target)
    # One replica's sequence may be the counterpart of several replicas'.
    for is_baseline in (False, True):
        own, others = (baseline, target) if is_baseline else (target, baseline)
        for replica in dict.fromkeys(each.replica for each in own):
            here = [match for match in matches if (match.baseline if is_baseline else match.target).replica is replica]
            taken = {each for match in here for each in (match.baseline, match.target)}
            if len(here) < len(matches) and (left := [e for e in own if e.replica is replica and e not in taken]):
                free = [each for each in others if each not in taken]
                matches += one_to_one(left, free) if is_baseline else one_to_one(free, left)
    return matches


class _Pairer:
    """Gives each sequence at most one partner. Each pass goes over the sequences that those before it have left."""

    def __init__(self, sources: dict[Sequence, SourceKey], *, is_causal: bool) -> None:
        self._sources, self._is_causal = sources, is_causal
        self._matches: list[SequenceMatch] = []
        self._taken: set[Sequence] = set()

    def pair(self, baseline: list[Sequence], target: list[Sequence]) -> list[SequenceMatch]:
        by_source: dict[SourceKey | None, tuple[list[Sequence], list[Sequence]]] = defaultdict(lambda: ([], []))
        for at, side in enumerate((baseline, target)):
            for each in side:
                by_source[self._sources.get(each)][at].append(each)
        unknown = by_source.pop(None, ([], []))
        for sides in (*by_source.values(), (baseline, unknown[1]), (unknown[0], target)):
            self._at_their_positions(*sides)
        # The same tokens with another image, or at other positions, are a finding.
        self._take(partial(_equal, key=_long_spelling), baseline, target)
        # Recordings begin with the same few tokens whatever they hold, and prompts with an image do not.
        if not self._matches or any(each and each.kind == "images" for each in by_source):
            self._at_their_positions(baseline, target)
        if self._is_causal:
            self._take(_elsewhere, baseline, target)
        return [_at_one_start(each) for each in self._matches]

    def _at_their_positions(self, baseline: list[Sequence], target: list[Sequence]) -> None:
        passes: list[_Pass] = [
            partial(_equal, key=lambda each: (each.start, _spelling(each), each.replica.name)),
            partial(_equal, key=lambda each: (each.start, _spelling(each))),
        ]
        for each in [*passes, _by_prefix, _after_a_cached_prefix] if self._is_causal else passes:
            self._take(each, baseline, target)

    def _take(self, candidates: _Pass, baseline: list[Sequence], target: list[Sequence]) -> None:
        """Takes the longest matches first, and asks again until none is new."""
        while all(free := [[each for each in side if each not in self._taken] for side in (baseline, target)]):
            count = len(self._matches)
            for match in sorted(filter(self._may_share_a_source, candidates(*free)), key=lambda it: it.start - it.end):
                if self._taken.isdisjoint(both := (match.baseline, match.target)):
                    self._taken.update(both)
                    self._matches.append(match)
            if len(self._matches) == count:
                return

    def _may_share_a_source(self, match: SequenceMatch) -> bool:
        ours, theirs = self._sources.get(match.baseline), self._sources.get(match.target)
        if "lost" in (ours and ours.kind, theirs and theirs.kind):
            return False
        return ours == theirs or not (ours and theirs and ours.kind == "text")


def _at_one_start(match: SequenceMatch) -> SequenceMatch:
    """Moves a sequence whose stated positions have put it in another place than its counterpart."""
    if not match.shift:
        return match
    is_target = match.moves_target
    moved = match.target if is_target else match.baseline
    moved.move_to(moved.start + match.shift)
    return agreeing(match.baseline, match.target)


def _spelling(sequence: Sequence) -> bytes:
    """The ids as bytes that sort as the ids do."""
    return sequence.ids.astype(">i8").tobytes()


def _long_spelling(sequence: Sequence) -> Hashable:
    """A few tokens are equal by chance, unless their positions are too."""
    return _spelling(sequence), sequence.start * (len(sequence.ids) < CONVINCING_TOKENS)


def _equal(
    baseline: list[Sequence], target: list[Sequence], key: Callable[[Sequence], Hashable]
) -> Iterator[SequenceMatch]:
    waiting: dict[Hashable, list[Sequence]] = defaultdict(list)
    for each in reversed(baseline):
        waiting[key(each)].append(each)
    for each in target:
        if found := waiting.get(key(each)):
            other = found.pop()
            is_later = each.start > other.start
            yield SequenceMatch(
                other, each, each.start, each.end, shift=-abs(each.start - other.start), moves_target=is_later
            )


class _Index:
    """Finds the sequences that share the longest beginning with another."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self._sorted = sorted(((each.start, _spelling(each), at) for at, each in enumerate(sequences)))
        self._sequences = sequences

    def near(self, sequence: Sequence) -> list[Sequence]:
        at = bisect.bisect(self._sorted, (sequence.start, _spelling(sequence), 0))
        found = self._sorted[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]
        return [self._sequences[number] for start, _, number in found if start == sequence.start]


def _by_prefix(baseline: list[Sequence], target: list[Sequence]) -> Iterator[SequenceMatch]:
    index = _Index([each for each in baseline if not each.start])
    for match in (agreeing(other, each) for each in target for other in index.near(each)):
        if match.end and (not match.parts_ways or match.is_sampled_apart):
            yield match


def _after_a_cached_prefix(baseline: list[Sequence], target: list[Sequence]) -> Iterator[SequenceMatch]:
    """Matches a sequence that starts after a cached prefix with one that has the same tokens at the same positions."""
    for late, others in ((target, baseline), (baseline, target)):
        by_first_token: dict[tuple[int, int], list[Sequence]] = defaultdict(list)
        for each in (each for each in late if each.start and len(each.ids)):
            by_first_token[each.start, int(each.ids[0])].append(each)
        for other in others if by_first_token else ():
            for token in enumerate(other.ids.tolist(), other.start):
                for each in by_first_token.get(token, ())[: 4 * _NEIGHBOURS]:
                    match = agreeing(other, each) if late is target else agreeing(each, other)
                    # The cached tokens are unknown, so one or two tokens that agree may do so by chance.
                    is_long = match.end - match.start >= CONVINCING_TOKENS
                    ends_alike = not match.parts_ways and abs(each.end - other.end) <= (match.end - match.start > 1)
                    if ends_alike or (is_long and (match.is_sampled_apart or not match.parts_ways)):
                        yield match


def _elsewhere(baseline: list[Sequence], target: list[Sequence]) -> Iterator[SequenceMatch]:
    """Matches a sequence that starts late with one that has its first tokens at other positions."""
    for late, others in ((target, baseline), (baseline, target)):
        wanted = [each for each in late if each.start and len(each.ids) >= _CONVINCING_ANYWHERE]
        for other in others if wanted else ():
            text = _spelling(other)
            for each in wanted:
                head = each.ids[: max(_CONVINCING_ANYWHERE, len(each.chunks[0].tokens))]
                at, remainder = divmod(text.find(head.astype(">i8").tobytes()), head.itemsize)
                if at >= 0 and not remainder:
                    sides = (other, each) if late is target else (each, other)
                    yield SequenceMatch(
                        *sides, 0, len(head), shift=other.start + at - each.start, moves_target=late is target
                    )
