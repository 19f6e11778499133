"""Who waits for whom, at one moment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from dumpd.analysis.hangs.findings import GroupKey, World, key_of, title_of, views_by_group
from dumpd.protocol.topics import BlockingCall, FlightRecord, GroupRecords, RankActivity, Thread

_P2P_CALLS = {"send": "send", "isend": "send", "recv": "recv", "irecv": "recv", "wait": "wait"}
_COLLECTIVE_CALLS = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")
_OPPOSITE = {"send": "recv", "recv": "send"}


@dataclass(frozen=True, eq=False)
class Wait:
    """One rank's unfinished collective, send or receive, with the ranks that it waits for."""

    rank: int
    kind: Literal["collective", "p2p", "unrecorded"]
    group: GroupRecords
    op: str
    seq: int | None
    thread: int | None
    entry: FlightRecord | None = None
    peer: int | None = None
    """The other end of a send or recv, or the root of a collective, where that is known."""
    tag: int = 0
    dtype: str | None = None
    absent: frozenset[int] = frozenset()
    """The ranks that are known not to have done their part."""
    is_for_any: bool = False
    """It is not known which of `absent` it needs."""

    @property
    def has_ended(self) -> bool:
        """It timed out or failed here, or needed no more of the others, and they have still not issued it."""
        return self.entry is not None and self.entry.state != "unfinished"

    @property
    def title(self) -> str:
        if self.kind == "collective":
            return f"{self.op}{f' #{self.seq}' if self.entry else ''} of {title_of(self.group)}"
        if self.kind == "unrecorded":
            return f"torch.distributed's {self.op}"
        if self.op == "wait":
            return "wait() for a send or recv"
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        tag = f" with tag {self.tag}" if self.tag else ""
        return f"{self.op} {'to' if self.op == 'send' else 'from'} {peer}{tag} in {title_of(self.group)}"


def find_waits(world: World) -> list[Wait]:
    views = views_by_group(world)
    own = {rank: [*_recorded(rank, look), *_on_stacks(rank, look)] for rank, look in sorted(world.items())}
    absences: dict[tuple[GroupKey, int | None], frozenset[int]] = {}
    waits = []
    for wait in (wait for each in own.values() for wait in each):
        if wait.kind == "collective":
            if (key := (key_of(wait.group), wait.seq)) not in absences:
                absences[key] = _absent_from(wait, views.get(key[0], {}), own)
            wait = replace(wait, absent=absences[key])
        elif wait.kind == "p2p":
            wait = _with_peers(wait, own)
        elif wait.op.startswith(_COLLECTIVE_CALLS) and not world[wait.rank].blind_spots:
            absent = _absent_from_call(wait, views.get(key_of(wait.group), {}), own)
            wait = replace(wait, kind="collective", absent=absent) if absent else wait
        waits.append(wait)
    known = {(wait.rank, key_of(wait.group)) for wait in waits}
    counted = (wait for key, each in views.items() for wait in _ahead(each, world) if (wait.rank, key) not in known)
    return [*waits, *counted, *(wait for each in views.values() for wait in _ended_alone(each))]


def _recorded(rank: int, look: RankActivity) -> Iterator[Wait]:
    """gloo's groups run side by side. A device runs its kernels in order, so only the oldest there is at work."""
    calls = {thread.id: thread.call for thread in look.threads}
    unfinished = [(group, entry) for group in look.groups for entry in group.entries if entry.state == "unfinished"]
    oldest: dict[object, tuple[GroupRecords, FlightRecord]] = {}
    for group, entry in sorted(unfinished, key=lambda pair: pair[1].order):
        first_group, first = oldest.setdefault(id(group) if group.backend == "gloo" else group.backend, (group, entry))
        if group is first_group and (entry.seq, entry.is_p2p) == (first.seq, first.is_p2p):
            call = calls.get(entry.thread or 0)
            root = call.peer if call and (call.op, call.group) == (entry.op, group.name) else None
            # The call on the stack is the thread's newest, which need not be its oldest.
            peer = entry.peer if entry.is_p2p else root if entry is group.entries[-1] else None
            kind: Literal["p2p", "collective"] = "p2p" if entry.is_p2p else "collective"
            yield Wait(rank, kind, group, entry.op, entry.seq, entry.thread, entry, peer, dtype=entry.dtype)


def _on_stacks(rank: int, look: RankActivity) -> Iterator[Wait]:
    """gloo records no send or recv, and NCCL nothing until its ranks have connected."""
    busy = {entry.thread for group in look.groups for entry in group.entries if entry.state == "unfinished"}
    for thread in look.threads:
        if thread.call is not None and (group := _group_of(thread.call, look)) is not None:
            is_gloo_transfer = thread.call.op in _OPPOSITE and group.backend == "gloo"
            if is_gloo_transfer or not busy & {thread.id, None}:
                yield _from_call(rank, thread, thread.call, group)


def _group_of(call: BlockingCall, look: RankActivity) -> GroupRecords | None:
    if call.group is not None:
        return next((group for group in look.groups if group.name == call.group), None)
    # A bare wait() names no group. It can be for any in which gloo has counted more than the collectives.
    used = [g for g in look.groups if g.backend == "gloo" and (g.counter or 0) > (g.reached or 0)]
    members = sorted({member for group in used for member in group.members})
    counter = sum(group.counter or 0 for group in used)
    return GroupRecords(name="", description="", backend="gloo", members=members, counter=counter) if used else None


def _from_call(rank: int, thread: Thread, call: BlockingCall, group: GroupRecords) -> Wait:
    # With no entries to go by, a call that moves objects stands for the operation inside it.
    op, dtype = call.op, call.dtype
    if group.is_unread and op.endswith("_object_list"):
        op, dtype = op.removesuffix("_object_list"), None
    # The counter tells one call from the next of a loop.
    if op not in _P2P_CALLS:
        return Wait(rank, "unrecorded", group, op, group.counter, thread.id, peer=call.peer)
    return Wait(rank, "p2p", group, _P2P_CALLS[op], group.counter, thread.id, None, call.peer, call.tag, dtype)


def _absent_from(wait: Wait, views: dict[int, GroupRecords], own: dict[int, list[Wait]]) -> frozenset[int]:
    def is_absent(member: int) -> bool:
        if (view := views.get(member)) is None:
            return member in own
        if view.reached is not None and view.reached < (wait.seq or 0):
            return True
        is_queued = any((e.seq, e.is_p2p, e.state) == (wait.seq, False, "unfinished") for e in view.entries)
        return is_queued and not any(each.group is view and each.kind == "collective" for each in own[member])

    return frozenset(filter(is_absent, wait.group.members))


def _absent_from_call(wait: Wait, views: dict[int, GroupRecords], own: dict[int, list[Wait]]) -> frozenset[int]:
    """For a collective that has no entry yet."""
    if wait.group.backend != "gloo":  # NCCL counts it before it connects.
        return _absent_from(wait, views, own)
    # This is a monitored barrier, as also precedes each collective with TORCH_DISTRIBUTED_DEBUG=DETAIL. No rank can
    # join one and go on.
    return frozenset(rank for rank, view in views.items() if all(each.group is not view for each in own[rank]))


def counterpart(wait: Wait, candidates: list[Wait]) -> Wait | None:
    """The recv that fits a send, or the send that fits a recv."""
    wanted = (_OPPOSITE.get(wait.op), key_of(wait.group), wait.tag)
    fitting = (each for each in candidates if (each.op, key_of(each.group), each.tag) == wanted)
    return next((each for each in fitting if each.peer in (wait.rank, None) and wait.peer in (each.rank, None)), None)


def _with_peers(wait: Wait, own: dict[int, list[Wait]]) -> Wait:
    peers = set(wait.group.members) - {wait.rank} if wait.peer is None else {wait.peer}
    if any(counterpart(wait, own.get(peer, [])) for peer in peers):
        return wait
    # A batch ends as one, so the recorder does not say which of its parts are through.
    batch = [each for each in own[wait.rank] if wait.entry and each.entry and each.group is wait.group]
    peers |= {e.peer for e in batch if e.peer is not None and not counterpart(e, own.get(e.peer, []))}
    return replace(wait, absent=frozenset(peers & own.keys()), is_for_any=len(peers) > 1)


def _ahead(views: dict[int, GroupRecords], world: World) -> Iterator[Wait]:
    """By the counters alone: a rank with work in hand that has issued more collectives than others waits for those."""
    reached = {rank: view.reached for rank, view in views.items() if view.is_unread and view.reached is not None}
    least = min(reached.values(), default=0)
    behind = frozenset(rank for rank, count in reached.items() if count == least)
    for rank in sorted(reached.keys() - behind):
        if any(thread.role == "working" for thread in world[rank].threads):
            yield Wait(rank, "collective", views[rank], "a collective", least + 1, None, absent=behind)


def _ended_alone(views: dict[int, GroupRecords]) -> Iterator[Wait]:
    reached = {rank: view.reached for rank, view in views.items() if view.reached is not None}
    least = min(reached.values(), default=None)
    behind = frozenset(rank for rank, seq in reached.items() if seq == least)
    for rank, view in views.items() if least is not None else ():
        entry = next((each for each in view.entries if not each.is_p2p and each.seq > (least or 0)), None)
        if entry is not None and entry.state != "unfinished":
            yield Wait(rank, "collective", view, entry.op, entry.seq, entry.thread, entry, absent=behind)
