"""Finds the tokens that only one run has because of how it was served, and that therefore need no counterpart."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from dumpd.comparator.align.tokens.pairing import Match
from dumpd.comparator.align.tokens.sequences import Sequence


class Reason(Enum):
    """Each value is how a verdict's scope lists such tokens."""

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


def surplus_of(matches: list[Match], sides: tuple[list[Sequence], list[Sequence]]) -> Iterator[Surplus]:
    drafts = [each for side in sides for each in side if each.is_rejected]
    yield from (Surplus(Reason.REJECTED, each, each.start, each.end) for each in drafts)
    speculating = {each.replica for each in drafts}
    last_steps: dict[object, int] = defaultdict(int)
    for match in matches:
        for each in (match.baseline, match.target):
            for batch, _ in each.between(match.end - 1, match.end):
                last_steps[each.replica] = max(last_steps[each.replica], batch.place.step)
    for match in (match for match in matches if not match.is_repeat):
        for own, other in ((match.baseline, match.target), (match.target, match.baseline)):
            if own.start < other.start == match.start and not other.is_rejected:
                yield Surplus(Reason.CACHED, own, own.start, match.start)
            if own.end > match.end and (
                reason := _why_it_goes_on(own, other, match, own.replica in speculating, last_steps[own.replica])
            ):
                yield Surplus(reason, own, match.end, own.end)


def _why_it_goes_on(own: Sequence, other: Sequence, match: Match, speculates: bool, last_step: int) -> Reason | None:
    last = own.chunks[-1]
    # No later step shows whether the last drafts were accepted.
    if speculates and len(own.chunks) > 1 and last.start < match.end:
        return Reason.REJECTED
    if match.parts_ways or other.end > match.end:
        return None
    is_rollout = len(other.chunks) > 1 or other.chunks[0].batch.has_cache
    if own.end == match.end + 1 and last.start < match.end and is_rollout:
        return Reason.NEVER_FED
    # `generate` keeps a finished row in its batch, and feeds it its last token and then padding.
    rest = [each for each in own.chunks if each.end > match.end]
    is_kept_in = all(len(each.tokens) == 1 < each.batch.grid[0] for each in rest) and last.batch.place.step <= last_step
    return Reason.FILLER if is_kept_in and len(set(own.ids[match.end + 1 - own.start :].tolist())) <= 1 else None
