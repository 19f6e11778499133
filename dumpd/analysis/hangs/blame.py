"""Follows stuck waits to the ranks that they lead to. A rank that waits for another in turn is not to blame."""

from collections.abc import Iterable, Iterator

from dumpd.analysis.hangs.findings import Fault, World, has_left_step_of, key_of, ranks_in_words, sentence, whereabouts
from dumpd.analysis.hangs.waits import Wait

_SENTENCES_SHOWN = 4


def find_hangs(stuck: dict[Wait, float], at_work: set[int], world: World) -> list[Fault]:
    # What a rank waits for after it has skipped a collective is only a consequence. On a device the host runs ahead
    # of its collectives, so there its place proves nothing.
    skipped = {
        rank
        for wait in stuck
        if wait.kind == "collective" and wait.group.backend == "gloo" and not wait.has_ended
        for rank in wait.absent
        if has_left_step_of(world[rank], world[wait.rank])
    }
    waits = [wait for wait in stuck if wait.rank not in skipped] or list(stuck)
    at_work = at_work - skipped
    excused = at_work | {wait.rank for wait in waits if not wait.has_ended}
    faults = [*_cycles(waits, stuck), *_never_joined(waits, excused, stuck, world)]
    blamed = {rank for fault in faults for rank in fault.ranks}
    faults += _lone_transfers([wait for wait in waits if not wait.absent & blamed], excused, stuck, world)
    if faults:
        return faults
    ends = [wait for wait in waits if wait.absent & at_work or not wait.absent] or waits
    reasons = (f"{in_words(alike, stuck)} {_why_unexplained(alike, at_work, world)}" for alike in _alike(ends))
    return [Fault("unknown", frozenset(), reason) for reason in reasons]


def in_words(waits: Iterable[Wait], seconds: dict[Wait, float] | None = None) -> str:
    """One sentence for all the ranks that wait in the same place."""
    sentences = []
    for alike in _alike(waits):
        first, ranks = alike[0], {wait.rank for wait in alike}
        span = f"{max(seconds[wait] for wait in alike):.1f} s" if seconds else ""
        if first.has_ended:
            text = f"{ranks_in_words(ranks)} issued {first.title}{span and f' {span} ago'}, and it ended or timed out"
        else:
            verbs = ("has waited", "have waited") if span else ("waits", "wait")
            text = f"{ranks_in_words(ranks)} {verbs[len(ranks) > 1]}{span and f' {span}'} in {first.title}"
        if first.kind == "collective" and first.absent:
            text += f" {'without' if first.has_ended else 'for'} {ranks_in_words(first.absent)}"
        sentences.append(sentence(text))
    more = [f"And {len(sentences) - _SENTENCES_SHOWN} more."] if len(sentences) > _SENTENCES_SHOWN else []
    return " ".join([*sentences[:_SENTENCES_SHOWN], *more])


def _alike(waits: Iterable[Wait]) -> list[list[Wait]]:
    places: dict[object, list[Wait]] = {}
    for wait in waits:
        places.setdefault((key_of(wait.group), wait.title, wait.has_ended), []).append(wait)
    return list(places.values())


def _cycles(waits: list[Wait], seconds: dict[Wait, float]) -> Iterator[Fault]:
    """Peels off the waits that others could still end, and then those that hold nobody up."""
    remaining = [wait for wait in waits if not wait.has_ended]
    for test in (_is_held, _holds):
        while True:
            ranks, awaited = {wait.rank for wait in remaining}, {rank for wait in remaining for rank in wait.absent}
            if len(kept := [wait for wait in remaining if test(wait, ranks, awaited)]) == len(remaining):
                break
            remaining = kept
    if remaining:
        evidence = f"{sentence(ranks_in_words(ranks) + ' wait for each other')} {in_words(remaining, seconds)}"
        yield Fault("deadlock", frozenset(ranks), evidence)


def _is_held(wait: Wait, ranks: set[int], awaited: set[int]) -> bool:
    return bool(wait.absent & ranks) and (wait.absent <= ranks or not wait.is_for_any)


def _holds(wait: Wait, ranks: set[int], awaited: set[int]) -> bool:
    return wait.rank in awaited


def _never_joined(waits: list[Wait], excused: set[int], seconds: dict[Wait, float], world: World) -> Iterator[Fault]:
    by_culprits: dict[frozenset[int], list[Wait]] = {}
    for wait in waits:
        if wait.kind == "collective" and (culprits := wait.absent - excused):
            by_culprits.setdefault(culprits, []).append(wait)
    for culprits, held in by_culprits.items():
        yield Fault("never_joined", culprits, f"{in_words(held, seconds)} {_places(culprits, world)}")


def _lone_transfers(waits: list[Wait], excused: set[int], seconds: dict[Wait, float], world: World) -> Iterator[Fault]:
    """Nothing says whether one end is too many or the other is missing, so both are named."""
    by_rank: dict[int, list[Wait]] = {}
    for wait in waits:
        if wait.kind == "p2p" and wait.absent - excused:
            by_rank.setdefault(wait.rank, []).append(wait)
    for rank, own in by_rank.items():
        peers = frozenset(peer for wait in own if not wait.is_for_any for peer in wait.absent)
        place = sentence(f"rank {rank} is {whereabouts(world[rank], own[0].thread)}")
        free = frozenset(peer for wait in own for peer in wait.absent) - excused
        others = _places(peers, world) or f"Nothing records which peer it still needs. {_places(free, world)}"
        yield Fault("deadlock", peers | {rank}, f"{in_words(own, seconds)} {place} {others}")


def _places(ranks: frozenset[int], world: World) -> str:
    return " ".join(sentence(f"rank {rank} is {whereabouts(world[rank])}") for rank in sorted(ranks)[:_SENTENCES_SHOWN])


def _why_unexplained(alike: list[Wait], at_work: set[int], world: World) -> str:
    wait = alike[0]
    if working := wait.absent & at_work:
        return f"With {ranks_in_words(working)} still at work, it may only be a long wait. Ask again later."
    if wait.kind == "unrecorded" or not wait.group.members:
        others = _places(frozenset(world) - {each.rank for each in alike}, world)
        return f"Nothing records whom it waits for. {others}".strip()
    needed = set(wait.group.members) if wait.kind == "collective" or wait.peer is None else {wait.peer}
    if unseen := needed - world.keys():
        return f"Nothing is known of {ranks_in_words(unseen)} of the process group. Call dumpd.attach there too."
    views = {rank: group for rank in needed for group in world[rank].groups if key_of(group) == key_of(wait.group)}
    lacking = [rank for rank, view in views.items() if all(entry.seq != wait.seq for entry in view.entries)]
    if wait.kind == "collective" and lacking and not wait.group.is_unread:
        return f"The recorder of {ranks_in_words(lacking)} does not reach back to it. Raise TORCH_FR_BUFFER_SIZE."
    return "No rank is missing from it, so it is slow, or a link or a device has failed. Ask again later."
