"""A model may return a list with one tensor for each image. Joined, it is batched like the encoder's other tensors."""

import math
from collections import defaultdict

from dumpd.comparator.pairing.presets.derived import concatenated
from dumpd.store.readers.interface import Stored


def with_lists_joined(stored: list[Stored], of_encoders: set[Stored]) -> tuple[list[Stored], set[Stored]]:
    """Takes one rank's values of a step, and those that are an encoder's. A list keeps its first member's name."""
    lists: dict[tuple[str, int], list[Stored]] = defaultdict(list)
    whole = set()
    for item in (item for item in stored if item.entry.key):
        holder, _, index = item.entry.name.rpartition(".")
        if index.isdecimal() and not holder.endswith((".input", ".output")) and holder not in ("input", "output"):
            lists[holder, item.entry.call].append(item)
        else:
            whole.add(item.entry.checksum)
    sizes = {(it.entry.shape[-1:], math.prod(it.entry.shape)) for it in of_encoders if it.entry.key}
    replaced: dict[Stored, Stored | None] = {}
    for members in (each for each in lists.values() if len(each) > 1):
        entries = [each.entry for each in members]
        # Its members are pieces of an encoder's result. Those of a list of layers' states were each seen before.
        is_split = (entries[0].shape[-1:], sum(math.prod(each.shape) for each in entries)) in sizes
        is_alike = len({(each.shape[1:], each.dtype) for each in entries}) == 1 and len(entries[0].shape) > 1
        if is_split and is_alike and whole.isdisjoint(each.checksum for each in entries):
            replaced |= {**dict.fromkeys(members), members[0]: concatenated(members)}
    kept = (replaced.get(item, item) for item in stored)
    return list(filter(None, kept)), of_encoders.union(filter(None, replaced.values()))
