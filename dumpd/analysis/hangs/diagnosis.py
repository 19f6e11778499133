"""One job's diagnosis, from one or more rounds of looks at its ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from dumpd.analysis.hangs.blame import find_hangs, in_words
from dumpd.analysis.hangs.findings import Fault, Kind, World, ranks_in_words, sentence, whereabouts
from dumpd.analysis.hangs.front_ends import find_stuck_front_ends
from dumpd.analysis.hangs.liveness import find_lifeless
from dumpd.analysis.hangs.mismatches import find_mismatches
from dumpd.analysis.hangs.stalls import find_stall
from dumpd.analysis.hangs.standstill import follow
from dumpd.analysis.hangs.stragglers import Clocks, find_stragglers
from dumpd.protocol.late_after import EVERY_GROUP
from dumpd.protocol.topics import UNREAD, GroupRecords, RankActivity

STUCK_AFTER_SECONDS = 5.0
LATE_AFTER_SECONDS = 0.1

# A mismatch comes first, because gloo aborts a rank that is sent more than it expects.
_GRAVEST_FIRST = ("mismatch", "rank_unresponsive", "deadlock", "never_joined", "past", "straggler", "unknown")


@dataclass(frozen=True)
class Limits:
    """The seconds after which a wait counts as a hang, and a rank as late."""

    stuck_after: float = STUCK_AFTER_SECONDS
    late_after: Mapping[str, float] = field(default_factory=dict)
    """By a group's name or description, or for `EVERY_GROUP`."""

    def late_in(self, group: GroupRecords) -> float:
        keys = (group.name, group.description, EVERY_GROUP)
        return next((self.late_after[key] for key in keys if key in self.late_after), LATE_AFTER_SECONDS)


@dataclass(frozen=True)
class Witness:
    """One rank in one round."""

    replica: str
    rank: int
    size: int
    host: str | None = None
    look: RankActivity | None = None
    fault: str | None = None
    """Why there is no look."""
    is_silent: bool = False
    clock_ahead: tuple[float, float] = (0.0, 0.0)
    """The least and the most by which its clock is ahead of the controller's."""


@dataclass(frozen=True)
class Finding:
    """A fault as the user is told of it, with the name of its replica."""

    verdict: Kind
    replica: str
    ranks: list[int]
    evidence: str


@dataclass(frozen=True)
class Diagnosis:
    """All that the rounds so far show of one job."""

    findings: list[Finding]
    """The gravest first. With none, the job is healthy."""
    notes: list[str]
    is_settled: bool
    """False while a wait is too young to judge, so that another round is needed."""


def diagnose(rounds: Sequence[Sequence[Witness]], limits: Limits) -> Diagnosis:
    found: list[tuple[str, Finding]] = []
    notes: list[str] = []
    is_settled = True
    parties = _parties(rounds[-1])
    for replicas in parties:
        own = [[each for each in witnesses if each.replica in replicas] for witnesses in rounds]
        faults, remarks, is_party_settled = _examine(own, limits)
        found += faults
        notes += (f"Replica {', '.join(replicas)}: {remark}" if len(parties) > 1 else remark for remark in remarks)
        is_settled &= is_party_settled
    if all(place in ("past", "straggler") for place, _ in found):  # Any other finding explains a waiting request.
        for ranks in _by_host(rounds):
            stuck, is_host_settled = find_stuck_front_ends(ranks, limits.stuck_after)
            found += [("unknown", Finding("unknown", replica, [], evidence)) for replica, evidence in stuck.items()]
            is_settled &= is_host_settled
    found.sort(key=lambda pair: _GRAVEST_FIRST.index(pair[0]))
    return Diagnosis([finding for _, finding in found], notes, is_settled)


def _by_host(rounds: Sequence[Sequence[Witness]]) -> Iterable[dict[tuple[str, int], list[RankActivity]]]:
    """For each host, all looks at each of its ranks. One front end may serve several replicas."""
    hosts: dict[str | None, dict[tuple[str, int], list[RankActivity]]] = {}
    for each in (each for witnesses in rounds for each in witnesses):
        if each.look is not None:
            hosts.setdefault(each.host, {}).setdefault((each.replica, each.rank), []).append(each.look)
    return hosts.values()


def _parties(witnesses: Sequence[Witness]) -> list[list[str]]:
    """The replicas that share each default process group. Most have one to themselves."""
    sharing: dict[int | None, list[Witness]] = {}
    for each in witnesses:
        if each.look is not None and (each.look.world_size or 0) > each.size:
            sharing.setdefault(each.look.world_size, []).append(each)
    shared = [
        sorted({each.replica for each in alike})
        for alike in sharing.values()
        if len(_by_world_rank(alike)) == len(alike)
    ]
    alone = {each.replica for each in witnesses}.difference(*shared)
    return sorted([*shared, *([replica] for replica in alone)])


def _by_world_rank(witnesses: Sequence[Witness]) -> dict[int, Witness]:
    return {w.rank if w.look.world_rank is None else w.look.world_rank: w for w in witnesses if w.look is not None}


def _world(witnesses: Sequence[Witness]) -> World:
    return {rank: each.look for rank, each in _by_world_rank(witnesses).items() if each.look is not None}


def _examine(rounds: list[list[Witness]], limits: Limits) -> tuple[list[tuple[str, Finding]], list[str], bool]:
    """The findings, each with its place in `_GRAVEST_FIRST`; the notes; and whether the looks suffice."""
    witnesses, worlds = rounds[-1], [_world(each) for each in rounds]
    places, world, replica = _by_world_rank(witnesses), worlds[-1], witnesses[0].replica
    if len(world) < sum(each.look is not None for each in witnesses):
        evidence = "Several processes claim the same rank. Give each replica its own DUMPD_REPLICA."
        return [("unknown", Finding("unknown", replica, [], evidence))], [], True

    standstill = follow(worlds, limits.stuck_after)
    absences = list(_absences(witnesses, in_words([*standstill.stuck, *standstill.others])))
    mismatches = list(find_mismatches(world, list(standstill.stuck)))
    is_explained = any(each.is_silent for each in witnesses) or any(not each.is_past for each in mismatches)
    hangs = find_hangs(standstill.stuck, standstill.at_work, world)
    if is_explained:  # The looks end here, perhaps too soon to judge the waits.
        hangs = [each for each in hangs if standstill.is_settled and each.kind != "unknown"]
    blind_spots = dict.fromkeys(spot for look in world.values() for spot in look.blind_spots)
    faults = [*mismatches, *hangs, *(Fault("unknown", frozenset(), spot) for spot in blind_spots)]
    is_settled = standstill.is_settled or is_explained
    if not (is_explained or hangs):
        waits = [*standstill.stuck, *standstill.others, *standstill.idle]
        stall, is_stall_settled = find_stall(worlds, {wait.rank for wait in waits}, limits.stuck_after)
        if stall is None and is_stall_settled and not blind_spots:
            stall, is_stall_settled = find_lifeless(worlds, waits, limits.stuck_after)
        faults += [stall] if stall else []
        is_settled &= is_stall_settled
    faults += find_stragglers(world, _clocks(places), limits.late_in)

    found: list[tuple[str, Finding]] = [(each.verdict, each) for each in absences]
    is_renumbered = any(rank != each.rank for rank, each in places.items())
    for fault in faults:
        evidence = fault.evidence + " These are the ranks' numbers in the default process group." * is_renumbered
        for name in sorted({places[rank].replica for rank in fault.ranks}) or [replica]:
            ranks = sorted(places[rank].rank for rank in fault.ranks if places[rank].replica == name)
            found.append(("past" if fault.is_past else fault.kind, Finding(fault.kind, name, ranks, evidence)))

    notes = [UNREAD] if any(group.is_unread for look in world.values() for group in look.groups) else []
    if standstill.idle:
        sources = sorted({rank for wait in standstill.idle for rank in wait.absent})[:2]
        where = (sentence(f"rank {rank} is {whereabouts(world[rank])}") for rank in sources)
        notes.append(" ".join([in_words(standstill.idle), "An idle server waits so for its next request.", *where]))
    return found, notes, is_settled


def _absences(witnesses: Sequence[Witness], waiting: str) -> Iterator[Finding]:
    lacking: dict[tuple[str, bool], list[Witness]] = {}
    for each in witnesses:
        if each.look is None:
            lacking.setdefault((each.replica, each.is_silent), []).append(each)
    for (replica, is_silent), alike in lacking.items():
        ranks = sorted(each.rank for each in alike)
        reasons = " ".join(list(dict.fromkeys(each.fault or "" for each in alike))[:3])
        if is_silent:
            evidence = f"No answer came from {ranks_in_words(ranks)}. {reasons} {waiting}"
            yield Finding("rank_unresponsive", replica, ranks, evidence.strip())
        else:
            yield Finding("unknown", replica, [], f"Nothing could be learnt of {ranks_in_words(ranks)}. {reasons}")


def _clocks(places: dict[int, Witness]) -> Clocks:
    bounds = {rank: each.clock_ahead for rank, each in places.items()}
    lows, highs = [low for low, _ in bounds.values()], [high for _, high in bounds.values()]
    if not places or (len({each.host for each in places.values()}) == 1 and max(lows) <= min(highs)):
        return Clocks(dict.fromkeys(places, 0.0), 0.0)
    middles = {rank: (low + high) / 2 for rank, (low, high) in bounds.items()}
    return Clocks(middles, max(abs(high - low) for low, high in bounds.values()))
