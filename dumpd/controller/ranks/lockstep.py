"""Checks that a replica's ranks are all there and step together, which sealing assumes."""

from collections import Counter

from dumpd.controller.ranks.roster import Rank
from dumpd.core.wording import listing, numbered
from dumpd.protocol.settings import Settings

IDLE_SECONDS = 1.0
_PIPELINE_DEPTH = 64
"""How many steps one busy rank may be ahead of another, as the first stage of a pipeline is."""
_SAME_POINT = (
    "Call dumpd.attach at the same point of the program on every rank, or give ranks that step on their own "
    "each its own DUMPD_REPLICA."
)


def membership_fault(live: list[Rank], settings: Settings) -> str | None:
    claims = Counter(rank.identity.rank for rank in live)
    sizes = {rank.identity.size for rank in live}
    if twice := sorted(rank for rank, count in claims.items() if count > 1):
        return f"several processes claim {numbered('rank', twice)}. Give each replica its own DUMPD_REPLICA."
    if len(sizes) > 1:
        return f"its ranks disagree on how many there are ({listing(sorted(sizes))}). Pass each the same axes."
    size = sizes.pop()
    if missing := [rank for rank in settings.ranks or range(size) if rank < size and rank not in claims]:
        return (
            f"{numbered('rank', missing)} of {size} {'is' if len(missing) == 1 else 'are'} not attached or not "
            'answering. Wait for every rank, or capture the others with "ranks".'
        )
    return None


def is_undecided(ranks: list[Rank]) -> bool:
    """The counters differ and nothing is running, but not yet for long enough to call the replica idle."""
    return len({rank.status.step for rank in ranks}) > 1 and 0 < _quiet(ranks) < IDLE_SECONDS


def counter_fault(ranks: list[Rank], steps_before: dict[str, int]) -> str | None:
    """`steps_before` holds each rank's counter from a `Hub.sync` that ended before the latest one began."""
    steps = [rank.status.step for rank in ranks]
    differ_at_rest = len(set(steps)) > 1 and _quiet(ranks) >= IDLE_SECONDS
    if differ_at_rest or max(steps_before[rank.boot_id] for rank in ranks) > min(steps) + _PIPELINE_DEPTH:
        counters = listing(f"rank {rank.identity.rank} is at step {rank.status.step}" for rank in ranks)
        return f"its ranks do not step together: {counters}. {_SAME_POINT} If it hangs, run `dumpd diagnose`."
    return None


def _quiet(ranks: list[Rank]) -> float:
    return min(rank.status.quiet_seconds for rank in ranks)
