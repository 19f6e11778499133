"""Ranks that give no sign of health: they make no progress, and are not known to wait for a request."""

from collections.abc import Collection, Sequence

from dumpd.analysis.hangs.findings import Fault, World, ranks_in_words, sentence, whereabouts
from dumpd.analysis.hangs.stalls import module_calls
from dumpd.analysis.hangs.waits import Wait
from dumpd.protocol.topics import RankActivity

_PLACES_SHOWN = 4
_FRAMES_SHOWN = 6


def find_lifeless(worlds: Sequence[World], waits: Collection[Wait], stuck_after: float) -> tuple[Fault | None, bool]:
    """Also whether the looks suffice. `waits` are judged as such, and so are the threads that stand in them."""
    first, last = worlds[0], worlds[-1]
    judged = {(wait.rank, wait.thread) for wait in waits}
    threads = {
        rank: thread
        for rank in sorted(last)
        if all(rank in world for world in worlds) and (rank, None) not in judged
        for thread in _standing([world[rank] for world in worlds])[::-1]
        if (rank, thread) not in judged
    }
    if not threads:
        return None, True
    if (seconds := min(last[rank].at - first[rank].at for rank in threads)) < stuck_after:
        return None, False
    places: dict[str, list[int]] = {}
    for rank, thread in threads.items():
        places.setdefault(whereabouts(last[rank], thread, _FRAMES_SHOWN), []).append(rank)
    evidence = [
        sentence(f"{ranks_in_words(threads)} made no progress for {seconds:.1f} s, and did not wait for a request"),
        *(
            sentence(f"{ranks_in_words(ranks)} {'are' if len(ranks) > 1 else 'is'} {place}")
            for place, ranks in list(places.items())[:_PLACES_SHOWN]
        ),
        "It may hang there, or idle in a way that dumpd does not know. Send it a request, and ask again.",
    ]
    return Fault("unknown", frozenset(), " ".join(evidence)), True


def _standing(looks: list[RankActivity]) -> list[int]:
    """The threads that had work in hand at every look, and got nowhere with it."""
    if len({look.step for look in looks}) > 1:
        return []
    working = [[thread.id for thread in look.threads if thread.role == "working"] for look in looks]
    return [each for each in working[-1] if all(each in others for others in working) and not _has_moved(looks, each)]


def _has_moved(looks: list[RankActivity], thread: int) -> bool:
    def differ(marks: Sequence[object]) -> bool:
        return any(mark != marks[0] for mark in marks)

    def issued(look: RankActivity, *, by_it: bool) -> float | None:
        entries = (entry for group in look.groups for entry in group.entries)
        return max((each.issued_at for each in entries if (each.thread in (thread, None)) == by_it), default=None)

    if differ([module_calls(look).get(thread) for look in looks]):
        return True
    if looks[-1].has_work:  # An engine's loop exchanges with its peers whether or not it gets anywhere.
        return False
    if differ([issued(look, by_it=True) for look in looks]):
        return True
    # The counters also show sends and recvs, but not which thread made them.
    counters = [[group.counter for group in look.groups] for look in looks]
    return differ(counters) and not differ([issued(look, by_it=False) for look in looks])
