"""Checks, on the writer's thread, what a step reads twice: a recompute, and a weight's gradient."""

import numpy as np

from dumpd.agent.step import Step
from dumpd.protocol.names import listing
from dumpd.store.records import Entry
from dumpd.store.segments import Item, Payload, checksum


def settle_repeats(step: Step, items: list[Item], problems: list[str]) -> list[Item]:
    """Marks the recomputes that differ, and leaves out a gradient's second reading if it brings nothing new."""
    checksums: dict[int, str] = {}
    kept, differing = [], []
    for entry, data in items:
        if data is not None:
            entry.checksum = checksums.get(id(data)) or checksums.setdefault(id(data), checksum(data))
        if entry.is_tensor and not entry.dropped:
            content = (entry.dtype, entry.shape, entry.checksum or entry.stats)
            series = (entry.name, entry.call, entry.layer_id, repr(entry.tags))
            first = step.contents.get(series)
            if entry.replaces and first is not None and (first == content or _was_cleared(entry, data)):
                continue
            if not entry.recompute:
                step.contents[series] = content
            elif first not in (None, content):
                entry.differs = True
                differing.append(entry.name)
        kept.append((entry, data))
    if differing:
        problems.append(
            f"the recompute of {listing(differing, 3)} differs from the first pass, so gradients are of other values "
            "than the loss was. Look for randomness or state in the checkpointed code."
        )
    return kept


def _was_cleared(entry: Entry, data: Payload | None) -> bool:
    """Zeros, where no optimizer was about to read them, are only the start of the next step."""
    if entry.replaces == "optimizer":
        return False
    return entry.stats.zeros == 1 if entry.stats else not np.frombuffer(data or b"", np.uint8).any()
