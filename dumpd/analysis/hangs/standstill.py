"""Follows waits from look to look, to tell those that stand from those that move and those of an idle server."""

from collections.abc import Sequence
from dataclasses import dataclass

from dumpd.analysis.hangs.findings import FROM_A_SOURCE, GroupKey, World, key_of
from dumpd.analysis.hangs.waits import Wait, find_waits
from dumpd.protocol.topics import RankActivity


@dataclass(frozen=True)
class Standstill:
    """The waits of the last look."""

    stuck: dict[Wait, float]
    """With the seconds that each has lasted, at least."""
    idle: list[Wait]
    others: list[Wait]
    at_work: set[int]
    """Ranks that are waited for, and have been exchanging with others meanwhile."""
    is_settled: bool
    """Another look would not change which are stuck."""


def follow(worlds: Sequence[World], stuck_after: float) -> Standstill:
    first_seen: dict[object, int] = {}
    for index, world in enumerate(worlds):
        marks = {wait: _mark(wait, world[wait.rank]) for wait in find_waits(world)}
        idle = _idle_among(list(marks), world)
        first_seen = {mark: first_seen.get(mark, index) for wait, mark in marks.items() if wait not in idle}
    stuck: dict[Wait, float] = {}
    others: dict[Wait, int] = {}
    for wait in (wait for wait in marks if wait not in idle):
        now, since = world[wait.rank].at, first_seen[marks[wait]]
        seconds = now - worlds[since][wait.rank].at
        if wait.entry is not None and _age_counts(wait, world):
            seconds = max(seconds, now - wait.entry.issued_at)
        # Ranks are not looked at in the same instant, so one look proves nothing.
        if since < index and seconds >= stuck_after:
            stuck[wait] = seconds
        else:
            others[wait] = since
    # A rank that is waited for may itself have begun to wait, and is then not to blame.
    awaited = {rank for wait in stuck for rank in wait.absent}
    is_open = any(since == 0 or wait.rank in awaited for wait, since in others.items())
    at_work = {
        rank
        for key, absent in {(key_of(wait.group), wait.absent) for wait in stuck if not wait.has_ended}
        for rank in absent & worlds[-2].keys()
        if _traffic(worlds[-2][rank], key) != _traffic(world[rank], key)
    }
    return Standstill(stuck, [wait for wait in marks if wait in idle], list(others), at_work, not is_open)


def _traffic(look: RankActivity, awaited_in: GroupKey) -> object:
    """Changes with each send, recv and collective, but for the collectives of threads that never use that group."""
    threads = {entry.thread for group in look.groups if key_of(group) == awaited_in for entry in group.entries}
    issued = (entry.issued_at for g in look.groups for entry in g.entries if entry.thread in threads or not threads)
    unlisted = [(group.counter or 0) - (0 if group.is_unread else group.reached or 0) for group in look.groups]
    return max(issued, default=None), unlisted


def _mark(wait: Wait, look: RankActivity) -> object:
    """Equal in two looks only if nothing has moved. A rank that goes on with its work does not wait."""
    if wait.has_ended:
        return wait.rank, key_of(wait.group), wait.absent, wait.seq
    newest = [max((e.order for e in group.entries if e.thread == wait.thread), default=None) for group in look.groups]
    return wait.rank, key_of(wait.group), wait.op, wait.seq, wait.peer, wait.thread, look.step, tuple(newest)


def _age_counts(wait: Wait, world: World) -> bool:
    if wait.op in FROM_A_SOURCE and not world[wait.rank].in_model:  # The server may have been idle until just now.
        return False
    if wait.group.backend == "gloo":
        return True
    # On a device, an old entry that all have issued may only have stood in a long queue.
    views = (group for rank in wait.absent for group in world[rank].groups if key_of(group) == key_of(wait.group))
    return wait.kind == "collective" and any((view.reached or 0) < (wait.seq or 0) for view in views)


def _idle_among(waits: list[Wait], world: World) -> set[Wait]:
    """A server's ranks wait for their next request from one that waits for nobody, or for a request of its own."""
    sources = {wait: _request_sources(wait, world) for wait in waits}
    idle: set[Wait] = set()
    while True:
        busy = {wait.rank for wait in waits if wait not in idle and not wait.has_ended}
        if not (more := {wait for wait in waits if wait not in idle and sources[wait] - busy}):
            return idle
        idle |= more


def _request_sources(wait: Wait, world: World) -> set[int]:
    """The ranks outside the model that it would get a request from, if it is the kind of wait that brings one."""
    own = world[wait.rank]
    at_rest = {rank for rank in wait.absent if not (own.in_model or world[rank].in_model)}
    if wait.op in FROM_A_SOURCE:
        if wait.peer is not None:
            return at_rest & {wait.peer}
        return at_rest if len(wait.absent) == 1 else set()
    # A request comes as sizes, ids or bytes. And a sender that has run a step more than its receiver owes it something.
    if wait.op in ("recv", "wait") and "float" not in (wait.dtype or ""):
        return at_rest if all(world[rank].step <= own.step for rank in wait.absent) else set()
    return set()
