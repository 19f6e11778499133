"""Finds counterparts for tokens that one run computed more often than the other.

That happens to a prefix that one run took from its cache, after a preemption, and in every step without a cache.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from dumpd.comparator.align.tokens.pairing import CONVINCING_TOKENS, SequenceMatch, agreeing
from dumpd.comparator.align.tokens.sequences import UNKNOWN, Sequence
from dumpd.comparator.align.tokens.sources import SourceKey, label_sources
from dumpd.comparator.align.tokens.token_index import TokenIndex


class Repeats:
    """Adds matches for the tokens that are left once each sequence has at most one partner."""

    def __init__(
        self, matches: list[SequenceMatch], baseline: list[Sequence], target: list[Sequence], *, is_causal: bool
    ) -> None:
        self._matches, self._sides, self._is_causal = matches, (baseline, target), is_causal
        self._is_paired = {each: each.ids == UNKNOWN for each in (*baseline, *target)}
        self._first_paired = {each: match.start for match in matches for each in (match.baseline, match.target)}
        for match in matches:
            self._note(match)

    def find(self, *, is_repeatable: bool, pairs_common_starts: bool) -> Iterator[SequenceMatch]:
        """`is_repeatable` says that a sequence gives the same values whenever it is run. In training it does not.

        With `pairs_common_starts`, two prompts that begin alike pair up to where they differ, if nothing else does.
        """
        if all(each.all() for each in self._is_paired.values()):
            return
        yield from _fed_again(self._matches, [each for each in self._is_paired if each.is_rejected])
        baseline, target = ([each for each in side if not each.is_rejected] for side in self._sides)
        sides = (target, TokenIndex(baseline), True), (baseline, TokenIndex(target), False)
        for own, others, is_target in sides:
            for each in own:
                if is_repeatable and each not in self._first_paired:
                    yield from self._with_a_late_start(each, others, is_target)
                yield from self._of_a_cached_prefix(each, others, is_target)
                yield from self._of_the_rest(each, others, is_target) if is_repeatable else ()
        for own, others, is_target in sides if pairs_common_starts and self._is_causal else ():
            for each in (each for each in own if not (each.start or self._is_paired[each].any())):
                found = self._candidates(each, 0, others, is_target)
                yield from self._longest(
                    each, 0, (it for it in found if 2 * it.end >= min(it.baseline.end, it.target.end))
                )

    def _with_a_late_start(self, sequence: Sequence, others: TokenIndex, is_target: bool) -> Iterator[SequenceMatch]:
        """The other run has served it too, from its cache."""
        for start in sorted(at for at in others.starts if sequence.start < at < sequence.end):
            late = (it for it in self._candidates(sequence, start, others, is_target) if it.start == start)
            if found := self._longest(sequence, start, filter(self._is_the_same_request, late)):
                self._first_paired[sequence] = start
                yield from found
                return

    def _of_a_cached_prefix(self, sequence: Sequence, others: TokenIndex, is_target: bool) -> Iterator[SequenceMatch]:
        """Its partner took these tokens from the cache, where other requests of that run may have put them."""
        while (start := self._next_unpaired(sequence, sequence.start)) < self._first_paired.get(sequence, 0):
            found = self._longest(
                sequence, start, filter(_has_one_context, self._candidates(sequence, start, others, is_target))
            )
            if not found:
                return
            yield replace(found[0], parts_ways=False, is_inner=True)

    def _of_the_rest(self, sequence: Sequence, others: TokenIndex, is_target: bool) -> Iterator[SequenceMatch]:
        while (start := self._next_unpaired(sequence, self._first_paired.get(sequence, sequence.start))) < sequence.end:
            found = filter(self._is_the_same_request, self._candidates(sequence, start, others, is_target))
            if not (longest := self._longest(sequence, start, found)):
                return
            yield from longest

    def _next_unpaired(self, sequence: Sequence, start: int) -> int:
        rest = np.flatnonzero(~self._is_paired[sequence][start - sequence.start :])
        return start + int(rest[0]) if len(rest) else sequence.end

    def _candidates(
        self, sequence: Sequence, start: int, others: TokenIndex, is_target: bool
    ) -> Iterator[SequenceMatch]:
        for other in others.going_on(sequence, start, sequence.id_at(start)):
            if self._sources.get(other) == self._sources.get(sequence):
                yield agreeing(other, sequence) if is_target else agreeing(sequence, other)

    @cached_property
    def _sources(self) -> dict[Sequence, SourceKey]:
        return label_sources(*self._sides)

    def _is_the_same_request(self, match: SequenceMatch) -> bool:
        left, right = match.baseline, match.target
        if not self._is_causal:
            return not match.parts_ways and (left.start, left.end) == (right.start, right.end)
        return _has_one_context(match) and (not match.parts_ways or match.is_sampled_apart)

    def _longest(self, sequence: Sequence, start: int, found: Iterable[SequenceMatch]) -> list[SequenceMatch]:
        """The best of them if there is one, cut down to the sequence's unpaired tokens from `start` on."""
        if (best := max(found, key=lambda each: each.end, default=None)) is None:
            return []
        stop = start + int(np.argmax(np.append(self._is_paired[sequence][start - sequence.start :], True)))
        parts_ways = best.parts_ways and best.end <= stop
        self._note(match := replace(best, start=start, end=min(best.end, stop), parts_ways=parts_ways, is_repeat=True))
        return [match]

    def _note(self, match: SequenceMatch) -> None:
        for each in (match.baseline, match.target):
            self._is_paired[each][match.start - each.start : match.end - each.start] = True


def _fed_again(matches: list[SequenceMatch], rolled_back: list[Sequence]) -> Iterator[SequenceMatch]:
    """A run may go back and feed the same tokens once more. Those were no wrong drafts."""
    by_sequence = {each: match for match in matches for each in (match.baseline, match.target)}
    for each in rolled_back:
        if each.cut_from and (match := by_sequence.get(each.cut_from)) and match.start <= each.start < match.end:
            found = agreeing(match.baseline, each) if match.target is each.cut_from else agreeing(each, match.target)
            yield from [replace(found, parts_ways=False, is_repeat=True, is_inner=True)] * (found.start < found.end)


def _has_one_context(match: SequenceMatch) -> bool:
    """Before a late start the tokens are unknown, so that one or two may agree by chance."""
    is_long = match.end - match.start >= CONVINCING_TOKENS
    if not match.start or is_long or match.baseline.end == match.target.end == match.end:
        return True
    lefts, rights = (list(_with_earlier_parts(each)) for each in (match.baseline, match.target))
    earlier = (agreeing(left, right) for left in lefts for right in rights)
    return any(it.start + CONVINCING_TOKENS <= match.start <= it.end for it in earlier)


def _with_earlier_parts(sequence: Sequence | None) -> Iterator[Sequence]:
    while sequence:
        yield sequence
        sequence = sequence.resumes
