"""A model may return a list with one tensor for each image. Joined, it is batched like the encoder's other tensors."""

from collections import defaultdict
from collections.abc import Hashable

from dumpd.comparator.pairing.derived import concatenated
from dumpd.comparator.pairing.encoders import has_rows_of, own_ids
from dumpd.store.readers.interface import Stored


def with_lists_joined(stored: list[Stored], of_encoders: set[Stored]) -> tuple[list[Stored], set[Stored]]:
    """Takes one rank's values of a step, and those that are an encoder's. A list keeps its first member's name."""
    lists: dict[tuple[str, int], list[Stored]] = defaultdict(list)
    # Lists inside an encoder or a layer are of other things, such as a rotary table's sines and cosines.
    outer = {item.entry.module for item in stored if item not in of_encoders and item.entry.layer_id is None}
    whole = set[Hashable]()
    for item in (item for item in stored if item.entry.key):
        holder, _, index = item.entry.name.rpartition(".")
        if (
            index.isdecimal()
            and item.entry.module in outer
            and not holder.endswith((".input", ".output"))
            and holder not in ("input", "output")
        ):
            lists[holder, item.entry.call].append(item)
        else:
            whole.update([item.entry.checksum, item.entry.shape] if item in of_encoders else [item.entry.checksum])
    ids = next((item.entry.shape for item in own_ids(stored)), ())
    replaced: dict[Stored, Stored | None] = {}
    for members in (each for each in lists.values() if len(each) > 1):
        entries = [each.entry for each in members]
        is_alike = (
            len({(each.shape[1:], each.dtype) for each in entries}) == 1
            and len(entries[0].shape) > 1
            and not has_rows_of(entries[0].shape, ids)
        )
        # The members of a list of layers' states were each seen before, or have the shape of what was.
        if is_alike and whole.isdisjoint(key for each in entries for key in (each.checksum, each.shape)):
            replaced |= {**dict.fromkeys(members), members[0]: concatenated(members)}
    kept = (replaced.get(item, item) for item in stored)
    return list(filter(None, kept)), of_encoders.union(filter(None, replaced.values()))
