"""Pairs the two sides' sequences by their ids: exactly, then by prefix, then after a cached prefix."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dumpd.comparator.align.tokens.sequences import UNKNOWN, Sequence
from dumpd.comparator.align.tokens.sources import Source, label_sources
from dumpd.store.format.dtypes import Array

_NEIGHBOURS = 4
_CONVINCING_TOKENS = 4
_CONVINCING_ANYWHERE = 8
"""How many tokens must agree where positions give no hint of the place."""


@dataclass(frozen=True)
class Match:
    """Two sequences that have the same tokens from position `start` up to `end`, and the same tokens before those."""

    baseline: Sequence
    target: Sequence
    start: int
    end: int
    parts_ways: bool = False
    """Whether both go on after that, with different tokens."""
    is_repeat: bool = False
    """Whether one of the two has another match for the same tokens."""
    shift: int = 0
    moves_target: bool = True
    """While pairing, a match may ask that one of the two be moved by `shift` positions."""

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
    is_repeatable: bool = False
    """Whether a sequence gives the same values whenever it is run. In training it does not."""


_Pass = Callable[[list[Sequence], list[Sequence]], Iterator[Match]]


def agreeing(baseline: Sequence, target: Sequence) -> Match:
    """Matches two sequences from the first position that both have, for as long as their ids agree."""
    start = max(baseline.start, target.start)
    end = max(start, min(baseline.end, target.end))
    left, right = (each.ids[start - each.start : end - each.start] for each in (baseline, target))
    is_unequal = (left != right) & (left != UNKNOWN) & (right != UNKNOWN) if len(left) == len(right) else np.zeros(0)
    unequal = np.flatnonzero(is_unequal)
    return Match(baseline, target, start, start + int(unequal[0]) if len(unequal) else end, bool(len(unequal)))


def pair_sequences(baseline: list[Sequence], target: list[Sequence], rules: MatchRules) -> list[Match]:
    """Where the other run shows that linking has split or misplaced a sequence, this mends the sequence."""
    pairer = _Pairer(label_sources(baseline, target), rules)
    matches = pairer.one_to_one(baseline, target)
    # One replica's sequence may be the counterpart of several replicas'.
    for is_baseline in (False, True):
        own, others = (baseline, target) if is_baseline else (target, baseline)
        for replica in dict.fromkeys(each.replica for each in own):
            here = [match for match in matches if (match.baseline if is_baseline else match.target).replica is replica]
            taken = {each for match in here for each in (match.baseline, match.target)} | pairer.joined
            if len(here) < len(matches) and (left := [e for e in own if e.replica is replica and e not in taken]):
                free = [each for each in others if each not in taken]
                matches += pairer.one_to_one(left, free) if is_baseline else pairer.one_to_one(free, left)
    matches += list(_cached_heads(matches, baseline, target))
    return matches + (list(pairer.repeats(matches, baseline, target)) if rules.is_repeatable else [])


class _Pairer:
    """Runs the passes in turn, each over the sequences that those before it have left."""

    def __init__(self, sources: dict[Sequence, Source], rules: MatchRules) -> None:
        self._sources, self._rules = sources, rules
        self.joined: set[Sequence] = set()
        """Those that turned out to go on from another, and are now a part of that."""

    def one_to_one(self, baseline: list[Sequence], target: list[Sequence]) -> list[Match]:
        matches: list[Match] = []
        taken = set(self.joined)

        def run(candidates: _Pass, left: list[Sequence], right: list[Sequence]) -> None:
            count = -1
            while count < (count := len(matches)):
                free = [[each for each in side if each not in taken] for side in (left, right)]
                found = filter(self._have_one_text, candidates(*free) if all(free) else ())
                for match in sorted(found, key=lambda match: match.start - match.end):
                    if taken.isdisjoint(both := (match.baseline, match.target)):
                        taken.update(both)
                        matches.append(match)

        def run_all(left: list[Sequence], right: list[Sequence]) -> None:
            run(partial(_equal, key=lambda each: (each.start, _spelling(each), each.replica.name)), left, right)
            run(partial(_equal, key=lambda each: (each.start, _spelling(each))), left, right)
            if self._rules.is_causal:
                run(partial(_by_prefix, rules=self._rules), left, right)
                matches[:] = self._with_pieces_joined(matches, (baseline, target), taken)
                run(_after_a_cached_prefix, left, right)

        by_source: dict[Source | None, tuple[list[Sequence], list[Sequence]]] = defaultdict(lambda: ([], []))
        for at, side in enumerate((baseline, target)):
            for each in side:
                by_source[self._sources.get(each)][at].append(each)
        unknown = by_source.pop(None, ([], []))
        for sides in by_source.values():
            run_all(*sides)
        if any(unknown):
            run_all(baseline, unknown[1])
            run_all(unknown[0], target)
        # The same tokens with another image, or at other positions, are a finding.
        run(partial(_equal, key=_long_spelling), baseline, target)
        if not matches:
            run_all(baseline, target)
        if self._rules.is_causal:
            run(_elsewhere, baseline, target)
        return self._with_pieces_joined([_at_one_start(each) for each in matches], (baseline, target), taken)

    def repeats(self, matches: list[Match], baseline: list[Sequence], target: list[Sequence]) -> Iterator[Match]:
        """A run may compute tokens again: after it was preempted, or in every step if it has no cache."""
        taken = {each for match in matches for each in (match.baseline, match.target)} | self.joined
        for is_baseline in (False, True):
            own, others = (baseline, target) if is_baseline else (target, baseline)
            left = [each for each in own if each not in taken and not each.start]
            index = _Index([each for each in others if each in taken and each not in self.joined] if left else [])
            for each in left:
                near = (other for other in index.near(each) if self._sources.get(other) == self._sources.get(each))
                found = (agreeing(each, other) if is_baseline else agreeing(other, each) for other in near)
                match = max((it for it in found if not it.parts_ways), key=lambda it: it.end, default=None)
                if match and (self._rules.is_causal or match.baseline.end == match.target.end):
                    yield replace(match, is_repeat=True)

    def _have_one_text(self, match: Match) -> bool:
        ours, theirs = self._sources.get(match.baseline), self._sources.get(match.target)
        return ours == theirs or not (ours and theirs and ours.is_text)

    def _with_pieces_joined(
        self, matches: list[Match], sides: tuple[list[Sequence], list[Sequence]], taken: set[Sequence]
    ) -> list[Match]:
        """Where one run's sequence stops short, a free one with the other run's next tokens goes on from it."""
        free: list[dict[Hashable, list[Sequence]]] = [defaultdict(list), defaultdict(list)]
        for pieces, side in zip(free, sides, strict=True):
            for each in (each for each in side if each not in taken and not each.is_rejected and len(each.ids)):
                pieces[each.replica, each.chunks[0].batch.place.step, int(each.ids[0])].append(each)

        def extended(match: Match) -> Match:
            while not match.parts_ways and match.baseline.end != match.target.end:
                is_target = match.target.end < match.baseline.end
                short, long = (match.target, match.baseline) if is_target else (match.baseline, match.target)
                step, rest = short.chunks[-1].batch.place.step, long.ids[short.end - long.start :]
                near = (it for at in (step, step + 1) for it in free[is_target].get((short.replica, at, rest[0]), ()))
                piece = next((it for it in near if it not in taken and _may_follow(it, short, rest)), None)
                if piece is None:
                    break
                short.extend(piece.chunks)
                self.joined.add(piece)
                taken.add(piece)
                match = agreeing(match.baseline, match.target)
            return match

        return list(map(extended, matches)) if any(free) else matches


def _may_follow(piece: Sequence, sequence: Sequence, expected: Array) -> bool:
    first, last = piece.chunks[0], sequence.chunks[-1]
    if first.batch.place == last.batch.place and not (
        first.batch is last.batch and first.tokens[0] == last.tokens[-1] + 1
    ):
        return False
    count = min(len(first.tokens), len(expected))
    return not first.batch.is_encoding and np.array_equal(piece.ids[:count], expected[:count])


def _at_one_start(match: Match) -> Match:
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
    return _spelling(sequence), sequence.start * (len(sequence.ids) < _CONVINCING_TOKENS)


def _equal(baseline: list[Sequence], target: list[Sequence], key: Callable[[Sequence], Hashable]) -> Iterator[Match]:
    waiting: dict[Hashable, list[Sequence]] = defaultdict(list)
    for each in reversed(baseline):
        waiting[key(each)].append(each)
    for each in target:
        if found := waiting.get(key(each)):
            other = found.pop()
            is_later = each.start > other.start
            yield Match(other, each, each.start, each.end, shift=-abs(each.start - other.start), moves_target=is_later)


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
        for each in (each for each in late if each.start and len(each.ids)):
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


def _elsewhere(baseline: list[Sequence], target: list[Sequence]) -> Iterator[Match]:
    """Matches a sequence that starts late with one that has its first tokens at other positions."""
    for late, others in ((target, baseline), (baseline, target)):
        wanted = [
            each for each in late if each.start and len(each.ids) >= _CONVINCING_ANYWHERE and not each.is_rejected
        ]
        for other in others if wanted else ():
            text = _spelling(other)
            for each in wanted:
                head = each.ids[: max(_CONVINCING_ANYWHERE, len(each.chunks[0].tokens))]
                at, remainder = divmod(text.find(head.astype(">i8").tobytes()), head.itemsize)
                if at >= 0 and not remainder:
                    sides = (other, each) if late is target else (each, other)
                    yield Match(*sides, 0, len(head), shift=other.start + at - each.start, moves_target=late is target)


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
