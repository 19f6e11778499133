"""Compares plain values, on every rank."""

import math
from typing import Any, NamedTuple

from dumpd.comparator.pairing.bundles import Bundle
from dumpd.store.format.records import Entry

_FLOAT32_NOISE = 3e-5


class UnequalValue(NamedTuple):
    """A plain value that differs on one of the target's ranks."""

    rank: int
    step: int
    baseline: Any
    target: Any


def differing_values(baseline: Bundle, target: Bundle, *, is_exact: bool) -> list[UnequalValue]:
    expected = [value_of(shard.entry) for shard in baseline.shards]
    rank_by_rank = [shard.rank for shard in baseline.shards] == [shard.rank for shard in target.shards]
    if rank_by_rank and expected == [value_of(shard.entry) for shard in target.shards]:
        return []
    distinct = list({repr(value): value for value in expected}.values())
    differing = []
    for index, shard in enumerate(target.shards):
        value = value_of(shard.entry)
        others = expected[index : index + 1] if rank_by_rank else distinct
        others = [other for other in others if not _are_equal(other, value, target.entry, is_exact)]
        differing += [UnequalValue(shard.rank, shard.step, other, value) for other in others[:1]]
    return differing


def value_of(entry: Entry) -> Any:
    return {"tensor": f"{entry.dtype}{list(entry.shape)}", "checksum": entry.checksum} if entry.dtype else entry.value


def _are_equal(left: Any, right: Any, entry: Entry, is_exact: bool) -> bool:
    """A dumped float is often a tensor's `item()`, with float32's noise."""
    if entry.kind == "manual" and not is_exact and isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=_FLOAT32_NOISE)
    return bool(left == right)
