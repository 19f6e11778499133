"""Finds ranks that come late to a group's collectives again and again, from when each rank issued them."""

import bisect
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from dumpd.analysis.hangs.findings import FROM_A_SOURCE, Fault, World, by_seq, title_of, views_by_group
from dumpd.protocol.topics import GroupRecords, RankActivity

_RECENT_SECONDS = 60.0
_MIN_TIMES = 5
_MIN_SHARE_OF_TIME = 0.1
_TIMES_MORE_THAN_OTHERS = 3
_MAY_HAVE_WAITED = (
    "It also sends or receives, which gloo does not record, so it may only have waited for another stage. "
    "If that is usual, give this group a 'late_after' of its own."
)

Arrivals = dict[int, float]


@dataclass(frozen=True)
class Clocks:
    """Says how to compare times that the ranks took on different hosts."""

    ahead: Mapping[int, float]
    """By how much each rank's clock is ahead of a common one."""
    error: float
    """Two corrected times can be this far off each other."""


def find_stragglers(world: World, clocks: Clocks, late_after: Callable[[GroupRecords], float]) -> Iterator[Fault]:
    groups = [(next(iter(views.values())), _arrivals(views, world, clocks)) for views in views_by_group(world).values()]
    waited = _Waiting(groups)
    for group, rows in groups:
        threshold = late_after(group)
        delays: dict[int, list[tuple[float, float]]] = {rank: [] for rank in group.members}
        for (_, before), (op, arrivals) in itertools.pairwise([("", {}), *rows]):
            usual = sorted(arrivals, key=arrivals.__getitem__)[(len(arrivals) - 1) // 2]
            for rank, at in arrivals.items() if op not in FROM_A_SOURCE else ():
                if (delay := at - arrivals[usual]) > threshold + clocks.error:
                    delay -= waited.apart_from(usual, rank, before.get(rank, 0.0), at)
                    delays[rank] += [(at, delay)] if delay > threshold + clocks.error else []
        for rank, late in delays.items():
            if len(late) < _MIN_TIMES:
                continue
            lost, span = sum(delay for _, delay in late), max(rows[-1][1].values()) - late[0][0] + late[0][1]
            others = statistics.median_high(len(each) for other, each in delays.items() if other != rank)
            # On a crowded machine every rank is late now and then.
            if len(late) >= _TIMES_MORE_THAN_OTHERS * others and lost >= _MIN_SHARE_OF_TIME * span:
                evidence = (
                    f"Rank {rank} came more than {threshold:g} s late to {len(late)} of the last {len(rows)} "
                    f"collectives of {title_of(group)}, by {statistics.median(d for _, d in late):.3f} s at the "
                    f"median. That cost the others {lost:.1f} s of {span:.1f} s."
                )
                if _unrecorded_transfers(world[rank]) < len(late):
                    yield Fault("straggler", frozenset({rank}), evidence)
                else:
                    yield Fault("unknown", frozenset(), f"{evidence} {_MAY_HAVE_WAITED}")


def _unrecorded_transfers(look: RankActivity) -> int:
    return sum((group.counter or 0) - (group.reached or 0) for group in look.groups if group.backend == "gloo")


def _arrivals(views: dict[int, GroupRecords], world: World, clocks: Clocks) -> list[tuple[str, Arrivals]]:
    """For each recent collective that all the ranks hold: its operation, and when each issued it."""
    return [
        (next(iter(row.values())).op, {rank: entry.issued_at - clocks.ahead[rank] for rank, entry in row.items()})
        for row in by_seq(views).values()
        if len(row) == len(views) > 1
        and all(world[rank].at - entry.issued_at < _RECENT_SECONDS for rank, entry in row.items())
    ]


class _Waiting:
    """A rank that is held up in one group comes late to the next through no fault of its own."""

    def __init__(self, groups: list[tuple[GroupRecords, list[tuple[str, Arrivals]]]]) -> None:
        self._spells: dict[int, list[tuple[float, float, int]]] = {}
        self._members = [set(group.members) for group, _ in groups]
        for index, (_, rows) in enumerate(groups):
            for _, arrivals in rows:
                last = max(arrivals.values())
                for rank, at in arrivals.items():
                    self._spells.setdefault(rank, []).append((at, last - at, index))
        for spells in self._spells.values():
            spells.sort()

    def apart_from(self, other: int, rank: int, start: float, end: float) -> float:
        """How long `rank` waited between these times, in groups to which `other` does not belong."""
        spells = self._spells[rank]
        between = spells[bisect.bisect_left(spells, (start,)) : bisect.bisect_left(spells, (end,))]
        return sum(seconds for _, seconds, index in between if other not in self._members[index])
