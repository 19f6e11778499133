"""Finds counterparts for tokens that one run computed more often than the other.

That happens to a prefix that one run took from its cache, after a preemption, and in every step without a cache.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dumpd.comparator.align.tokens.pairing import CONVINCING_TOKENS, Match, agreeing
from dumpd.comparator.align.tokens.sequences import UNKNOWN, Sequence
from dumpd.comparator.align.tokens.sources import label_sources
from dumpd.comparator.align.tokens.token_index import TokenIndex


def repeats_of(
    matches: list[Match], baseline: list[Sequence], target: list[Sequence], *, is_causal: bool, is_repeatable: bool
) -> Iterator[Match]:
    """`is_repeatable` says that a sequence gives the same values whenever it is run. In training it does not."""
    is_paired = {each: each.ids == UNKNOWN for each in (*baseline, *target)}
    heads: dict[Sequence, int] = {}
    """For a sequence whose partner starts later: where that is."""

    def note(match: Match) -> None:
        for each in (match.baseline, match.target):
            is_paired[each][match.start - each.start : match.end - each.start] = True

    for match in matches:
        note(match)
        heads.update((each, match.start) for each in (match.baseline, match.target))
    if all(each.all() for each in is_paired.values()):
        return
    yield from _fed_again(matches, [it for it in (*baseline, *target) if it.is_rejected and not is_paired[it].any()])
    sources = label_sources(baseline, target)
    for own, others in ((target, baseline), (baseline, target)):
        index = TokenIndex([each for each in others if not each.is_rejected])
        for each in (each for each in own if not each.is_rejected):
            while len(rest := np.flatnonzero(~is_paired[each])):
                start = each.start + int(rest[0])
                is_head = start < heads.get(each, 0)
                near = (
                    it for it in index.going_on(each, start, each.id_at(start)) if sources.get(it) == sources.get(each)
                )
                found = (agreeing(it, each) if own is target else agreeing(each, it) for it in near)
                found = (it for it in found if (is_head or is_repeatable) and _is_convincing(it, is_head, is_causal))
                if (best := max(found, key=lambda it: it.end, default=None)) is None:
                    # What follows may have a counterpart, if this had none only since the other run had it cached.
                    if not is_head:
                        break
                    is_paired[each][: heads[each] - each.start] = True
                    continue
                stop = start + int(np.argmax(np.append(is_paired[each][start - each.start :], True)))
                end = min(best.end, stop)
                note(
                    best := replace(
                        best, start=start, end=end, parts_ways=best.parts_ways and end == best.end and not is_head
                    )
                )
                yield replace(best, is_repeat=True, is_inner=is_head)


def _fed_again(matches: list[Match], rolled_back: list[Sequence]) -> Iterator[Match]:
    """A run may go back and feed the same tokens once more. Those were no wrong drafts."""
    by_sequence = {each: match for match in matches for each in (match.baseline, match.target)}
    for each in rolled_back:
        if each.cut_from and (match := by_sequence.get(each.cut_from)) and match.start <= each.start < match.end:
            found = agreeing(match.baseline, each) if match.target is each.cut_from else agreeing(each, match.target)
            yield from [replace(found, parts_ways=False, is_repeat=True, is_inner=True)] * (found.start < found.end)


def _is_convincing(match: Match, is_head: bool, is_causal: bool) -> bool:
    left, right = match.baseline, match.target
    if not is_causal:
        return not match.parts_ways and (left.start, left.end) == (right.start, right.end)
    # Before a late start the tokens are unknown, so that one or two may agree by chance.
    is_long = match.end - match.start >= CONVINCING_TOKENS or (left.end == right.end == match.end)
    return (is_long or not match.start) and (is_head or not match.parts_ways or match.is_sampled_apart)
