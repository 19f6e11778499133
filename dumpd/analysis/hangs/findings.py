"""What the checks share: their input, their result, and how they word it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from dumpd.core.wording import numbered
from dumpd.protocol.topics import FlightRecord, GroupRecords, RankActivity, Thread

World = dict[int, RankActivity]
"""One look at each rank that answered, by its rank in the default process group."""

GroupKey = tuple[str, str, tuple[int, ...]]
Kind = Literal["rank_unresponsive", "never_joined", "mismatch", "deadlock", "straggler", "unknown"]

FROM_A_SOURCE = ("broadcast", "scatter")
"""A request can arrive by these. Their source then comes last, and the recorder does not say which rank it is."""

_FRAMES_SHOWN = 3
_MACHINERY = re.compile(r"/torch/|/dumpd/agent/")
_STANDARD_LIBRARY = re.compile(r"/python3\.\d+/(?!(site|dist)-packages/)")


@dataclass(frozen=True)
class Fault:
    """What one check has found wrong in a replica, and the ranks that it blames."""

    kind: Kind
    ranks: frozenset[int]
    evidence: str
    is_past: bool = False
    """The ranks have gone on since, so it does not explain why they stand now."""


def key_of(group: GroupRecords) -> GroupKey:
    """Disjoint groups that come from one split can share a name."""
    return group.name, group.backend, tuple(group.members)


def views_by_group(world: World) -> dict[GroupKey, dict[int, GroupRecords]]:
    """Each group as each of its members sees it."""
    views: dict[GroupKey, dict[int, GroupRecords]] = {}
    for rank, look in sorted(world.items()):
        for group in look.groups:
            if group.members:
                views.setdefault(key_of(group), {})[rank] = group
    return views


def by_seq(views: dict[int, GroupRecords]) -> dict[int, dict[int, FlightRecord]]:
    """Each collective of one group, oldest first, as each member that still holds it recorded it."""
    rows: dict[int, dict[int, FlightRecord]] = {}
    for rank, group in views.items():
        for entry in group.entries:
            if not entry.is_p2p:
                rows.setdefault(entry.seq, {})[rank] = entry
    return dict(sorted(rows.items()))


def has_left_step_of(rank: RankActivity, waiter: RankActivity) -> bool:
    """Whether `rank` is done with the step in which `waiter` still stands."""
    return waiter.in_model and (rank.step > waiter.step or (rank.step == waiter.step and not rank.in_model))


def title_of(group: GroupRecords) -> str:
    described = f" ({group.description})" if group.description not in ("", "undefined") else ""
    return f"group {group.name}{described}" if group.name else "an unnamed group"


def ranks_in_words(ranks: Iterable[int]) -> str:
    return numbered("rank", sorted(ranks))


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def whereabouts(look: RankActivity, thread_id: int | None = None, depth: int = _FRAMES_SHOWN) -> str:
    """Where that thread is. By default the one that issued the rank's last collective, or else the main one."""
    if thread_id is None:
        entries = [group.entries[-1] for group in look.groups if group.entries]
        thread_id = max(entries, key=lambda entry: entry.issued_at).thread if entries else None
    thread = next((each for each in look.threads if each.id == thread_id), look.threads[0] if look.threads else None)
    place = f"inside step {look.step}" if look.in_model else f"outside the model, after step {look.step}"
    if thread is not None and thread.has_ended:
        return f"without the loop that ran step {look.step}, which has ended. That was in {calls_of(thread, depth)}"
    return f"{place}, in {calls}" if thread and (calls := calls_of(thread, depth)) else place


def calls_of(thread: Thread, depth: int) -> str:
    frames = [frame for frame in thread.frames[::-1] if not _MACHINERY.search(frame.file)]
    shown = [*frames[:1], *(frame for frame in frames[1:] if not _STANDARD_LIBRARY.search(frame.file))][:depth]
    return " < ".join(f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})" for frame in shown)
