"""Compares plain values, on every rank."""

import math
from typing import Any

from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.records import Entry

_FLOAT32_NOISE = 3e-5


def differing_values(baseline: Bundle, target: Bundle) -> list[tuple[int, Any, Any]]:
    """The target's ranks on which a plain value differs, each with the baseline's value and its own."""
    expected = [value_of(shard.entry) for shard in baseline.shards]
    rank_by_rank = [shard.rank for shard in baseline.shards] == [shard.rank for shard in target.shards]
    distinct = list({repr(value): value for value in expected}.values())
    differing = []
    for index, shard in enumerate(target.shards):
        value = value_of(shard.entry)
        others = expected[index : index + 1] if rank_by_rank else distinct
        others = [other for other in others if not _are_equal(other, value, target.entry)]
        differing += [(shard.rank, other, value) for other in others[:1]]
    return differing


def value_of(entry: Entry) -> Any:
    return {"tensor": f"{entry.dtype}{list(entry.shape)}", "checksum": entry.checksum} if entry.dtype else entry.value


def _are_equal(left: Any, right: Any, entry: Entry) -> bool:
    """A dumped float is often a tensor's `item()`, with float32's noise."""
    if entry.kind == "manual" and isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=_FLOAT32_NOISE)
    return bool(left == right)
