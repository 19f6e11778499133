"""Ranks that stand inside the model in something that torch.distributed does not see: a lock, or a custom kernel."""

from collections.abc import Collection, Sequence

from dumpd.analysis.hangs.findings import Fault, World, ranks_in_words, sentence, whereabouts
from dumpd.protocol.topics import RankActivity, StackFrame


def find_stall(worlds: Sequence[World], waiting: Collection[int], stuck_after: float) -> tuple[Fault | None, bool]:
    """Also whether the looks suffice. `waiting` are the ranks whose waits are known, and are judged as such."""
    first, last = worlds[0], worlds[-1]
    threads = {
        rank: thread
        for rank in sorted(last.keys() - waiting)
        if all(rank in world for world in worlds)
        for thread, place in _places(last[rank]).items()
        if all(_places(world[rank]).get(thread) == place for world in worlds)
    }
    if not threads:
        return None, True
    if (seconds := min(last[rank].at - first[rank].at for rank in threads)) < stuck_after:
        return None, False
    rank, thread = next(iter(threads.items()))
    evidence = [
        sentence(f"{ranks_in_words(threads)} stood in one module's call for {seconds:.1f} s, and in no collective"),
        sentence(f"rank {rank} is {whereabouts(last[rank], thread)}"),
        "It may hang there. If a module can take that long, raise 'stuck_after'.",
    ]
    return Fault("unknown", frozenset(), " ".join(evidence)), True


def _places(look: RankActivity) -> dict[int, object]:
    """For each thread inside a module, what stays the same until it leaves that call or exchanges anything."""
    traffic = [(group.counter, group.reached) for group in look.groups]
    return {thread: (look.step, traffic, calls) for thread, calls in module_calls(look).items()}


def module_calls(look: RankActivity) -> dict[int, list[StackFrame]]:
    """For each thread inside a module, its frames down to the innermost module's call."""
    return {
        thread.id: thread.frames[: calls[-1]]
        for thread in look.threads
        if look.in_model and (calls := [at for at, frame in enumerate(thread.frames) if _calls_a_module(frame)])
    }


def _calls_a_module(frame: StackFrame) -> bool:
    return frame.function == "_call_impl" and frame.file.endswith("torch/nn/modules/module.py")
