"""Finds the tokens that only one run has because of how it was served, and that therefore need no counterpart."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from dumpd.comparator.align.tokens.pairing import SequenceMatch
from dumpd.comparator.align.tokens.sequences import MOST_DRAFTS, Sequence


class Reason(Enum):
    """Why some tokens need no counterpart. Each value is how a verdict's scope lists them."""

    REJECTED = "rejected draft tokens"
    CACHED = "tokens that one run took from its cache"
    NEVER_FED = "a rollout's last token"
    FILLER = "tokens after the end of a sequence"


@dataclass(frozen=True)
class Surplus:
    """A stretch of one sequence's tokens, from position `start` up to `end`."""

    reason: Reason
    sequence: Sequence
    start: int
    end: int


def surplus_of(matches: list[SequenceMatch], sides: tuple[list[Sequence], list[Sequence]]) -> Iterator[Surplus]:
    drafts = [each for side in sides for each in side if each.is_rejected]
    yield from (Surplus(Reason.REJECTED, each, each.start, each.end) for each in drafts)
    last_steps: dict[object, int] = defaultdict(int)
    for match in matches:
        for each in (match.baseline, match.target):
            for batch, _ in each.between(match.end - 1, match.end):
                last_steps[each.replica] = max(last_steps[each.replica], batch.place.step)
    for match in (match for match in matches if not match.is_inner):
        both = match.baseline, match.target
        drafted = [own for own, other in (both, both[::-1]) if _ends_in_drafts(own, other, match)]
        for own, other in (both, both[::-1]):
            if own.start < other.start == match.start:
                yield Surplus(Reason.CACHED, own, own.start, match.start)
            if own.end > match.end and own in drafted:
                yield Surplus(Reason.REJECTED, own, match.end, own.end)
            elif own.end > match.end and (other.end == match.end or other in drafted):
                reason = _why_it_goes_on(own, other, match, last_steps[own.replica])
                yield from [Surplus(reason, own, match.end, own.end)] if reason else []


def _ends_in_drafts(own: Sequence, other: Sequence, match: SequenceMatch) -> bool:
    """Whether its last step ran several tokens that were generated. No later step shows which were accepted."""
    last = own.chunks[-1]
    if len(own.chunks) < 2 or len(last.tokens) > 1 + MOST_DRAFTS or last.start >= match.end:
        return False
    decoded = (start for each in (own, other) if (start := each.decodes_from) is not None)
    return own.has_rolled_back or other.has_rolled_back or any(start <= last.start for start in decoded)


def _why_it_goes_on(own: Sequence, other: Sequence, match: SequenceMatch, last_step: int) -> Reason | None:
    """`last_step` is the last in which the run has a token with a counterpart."""
    last = own.chunks[-1]
    is_rollout = other.has_rolled_back or (other.chunks[-1].start > 0 and len(other.chunks[-1].tokens) == 1)
    is_fed_with_others = last.start < match.end
    if own.end == match.end + 1 and is_fed_with_others and is_rollout:
        return Reason.NEVER_FED
    # `generate` keeps a finished row in its batch, and feeds it its last token and then padding.
    rest = [each for each in own.chunks if each.end > match.end]
    is_kept_in = (
        all(len(each.tokens) == 1 and each.batch.grid[0] > 1 for each in rest) and last.batch.place.step <= last_step
    )
    return Reason.FILLER if is_kept_in and len(set(own.ids[match.end + 1 - own.start :].tolist())) <= 1 else None
