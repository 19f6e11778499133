"""Says, as a capture is armed, which of the CUDA graphs that exist it will not get all values of."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import adapters
from dumpd.agent.sources.cuda_graphs.notes import first_place, records
from dumpd.agent.sources.cuda_graphs.selection import Selection
from dumpd.agent.sources.cuda_graphs.tap import HOW_TO_MAKE_ROOM, bytes_needed
from dumpd.agent.sources.cuda_graphs.watch import watches
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda.landing import SHARE
from dumpd.agent.staging.cuda.memory import ring_bytes
from dumpd.core.wording import counted


def graph_warnings(plan: Plan, model: nn.Module, budget: Budget) -> Iterator[str]:
    if model not in watches:
        if model in adapters.run_in_graphs:
            yield (
                "The engine replays CUDA graphs, whose modules will stay silent. "
                'Start it with `dumpd run --graphs`, or set "eager": true.'
            )
        return
    selection, known = Selection(plan), [(record, record.notes.get(model)) for record in list(records.values())]
    if any(notes and notes.values for _, notes in known):  # Graphs that showed nothing are then a sampler's, or such.
        known = [(record, notes) for record, notes in known if notes is None or notes.was_followed]
    obstacles = Counter(selection.obstacle(*each) for each in known)
    for why in filter(None, obstacles):
        yield f"{counted(obstacles[why], 'CUDA graph')} cannot be tapped: {why}."
    wanted = [selection.wanted(notes) for _, notes in known if notes and notes.values]
    if (place := next(filter(None, map(first_place, wanted)), None)) is None:
        return
    needs, room = list(map(bytes_needed, wanted)), ring_bytes(budget, place.device) // SHARE
    if too_large := [size for size in needs if size > room]:
        yield (
            f"The selected values of {len(too_large):,} of {counted(len(needs), 'CUDA graph')} will not all fit. "
            f"A replay needs up to {max(too_large) / 2**20:,.1f} MiB, and has {room / 2**20:,.1f}. {HOW_TO_MAKE_ROOM}."
        )
