"""Finds the layout of a tensor of which only statistics were kept. A reading is one layout for each side."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.measure.statistics.distance import StatisticsDistance, TensorStatistics, distance, joined, summed
from dumpd.comparator.model.records import Stats, TensorInfo
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.core.wording import listing
from dumpd.store.format.records import Statistics

StatisticsCache = dict[object, Statistics]
"""The statistics that this round has computed from stored tensors, by file and key."""

_SUMS_ROUNDING = 1e-5
_Shards = list[tuple[int, TensorStatistics]]


@dataclass(frozen=True)
class StatisticsLayout:
    """One way to make the whole tensor's statistics from one side's shards."""

    copies: list[tuple[list[int], TensorStatistics]]
    """Each copy should be the whole tensor, and comes with the ranks that hold it."""
    words: str
    is_partial: bool = False
    """Whether the shards were taken for partial sums, although nothing declares that."""


@dataclass(frozen=True)
class Reading:
    """A layout for each side, and the distances between the runs under those layouts."""

    baseline: StatisticsLayout
    target: StatisticsLayout
    distances: list[tuple[list[int], StatisticsDistance]]
    """Each distance comes with the target's ranks that it is about."""

    @functools.cached_property
    def worst(self) -> StatisticsDistance:
        return max((each for _, each in self.distances), key=lambda each: each.error)

    @property
    def is_partial(self) -> bool:
        return self.baseline.is_partial or self.target.is_partial


def nearest_reading(baseline: Bundle, target: Bundle, known: StatisticsCache, near: float) -> Reading:
    """The reading under which the runs are nearest. Raises `UnalignedError` if there is none, or `UnreadableError`."""

    def doubt(reading: Reading) -> tuple[bool, float]:
        # A sum has only two statistics that can differ, so it easily looks nearest. It is accepted only if it comes
        # within rounding.
        return reading.is_partial and reading.worst.error > max(near, _SUMS_ROUNDING), reading.worst.error

    return min(_readings(baseline, target, known), key=doubt)


def _readings(baseline: Bundle, target: Bundle, known: StatisticsCache) -> list[Reading]:
    """Returns the possible readings, likeliest first."""
    left, right = (_shards(bundle, known) for bundle in (baseline, target))
    if _held(baseline) == _held(target) and not _are_arranged_apart(baseline, target):
        words = "rank by rank" if len(right) > 1 else "whole"
        ours, theirs = (StatisticsLayout([([rank], each) for rank, each in side], words) for side in (left, right))
        pairs = zip(left, right, strict=True)
        found = [Reading(ours, theirs, [([rank], distance(a, b)) for (_, a), (rank, b) in pairs])]
        # One run may reduce here, and the other further on.
        may_be_partial = len(right) > 1 and found[0].worst.error != 0
        others = _across_layouts(baseline, target, left, right) if may_be_partial else ()
        return found + [each for each in others if each.is_partial]
    if baseline.lacks_ranks or target.lacks_ranks:
        raise UnalignedError("sharded over ranks of which some are missing")
    if found := list(_across_layouts(baseline, target, left, right)):
        return found
    shapes = (listing(dict.fromkeys(str(list(s.entry.shape)) for s in each.shards), 3) for each in (baseline, target))
    raise UnalignedError(f"statistics cannot line the baseline's {next(shapes)} up with the target's {next(shapes)}")


def held(bundle: Bundle, layout: StatisticsLayout, copy: int = 0) -> TensorInfo:
    whole, stats = layout.copies[copy][1], None
    if whole.mean is not None and whole.low is not None and whole.high is not None:
        spread = math.sqrt(max(0.0, whole.size - abs(whole.mean))) * math.sqrt(whole.size + abs(whole.mean))
        stats = Stats(whole.mean, math.nan, spread, whole.low, whole.high)
    nan, inf, negative = whole.non_finite or (0, 0, 0)
    source = "whole" if layout.words == "whole" else "inferred"
    return TensorInfo(bundle.entry.shape, whole.dtype, bundle.ranks, layout.words, source, nan, inf + negative, stats)


def _across_layouts(baseline: Bundle, target: Bundle, left: _Shards, right: _Shards) -> Iterator[Reading]:
    if (
        len(left) == len(right) == 1
        and _squeezed(baseline) != _squeezed(target)
        and not _is_flattened(baseline, target)
    ):
        return
    pairs = itertools.product(_layouts(baseline, left), _layouts(target, right))
    for ours, theirs in sorted(pairs, key=lambda pair: sum(each.is_partial for each in pair)):
        first, other = ours.copies[0][1], theirs.copies[0][1]
        # Two sums or two joins would hide shards that the ranks have swapped.
        is_blind = len(left) == len(right) > 1 and ours.words == theirs.words and ours.is_partial
        if first.count == other.count and not is_blind and (first.norm or other.norm or not ours.is_partial):
            found = [(ranks, distance(first, each)) for ranks, each in theirs.copies]
            found += [(target.ranks, distance(each, other)) for _, each in ours.copies[1:]]
            if _are_arranged_apart(baseline, target):
                found = [(ranks, distance(_unordered(first), each)) for ranks, each in theirs.copies]
            yield Reading(ours, theirs, found)


def _layouts(bundle: Bundle, shards: _Shards) -> Iterator[StatisticsLayout]:
    ranks, parts = [rank for rank, _ in shards], [each for _, each in shards]
    if len(parts) == 1:
        yield StatisticsLayout([(ranks, parts[0])], "whole")
        return
    kinds = {each.kind for each in bundle.entry.placements}
    is_even = len({shard.entry.shape for shard in bundle.shards}) == 1
    if is_even and not kinds & {"shard", "partial"}:
        yield StatisticsLayout([([rank], each) for rank, each in shards], "replicated")
    if kinds == {"replicate"}:
        return
    # Several ranks may hold each shard, as with key-value heads. They are then neighbours, or a stride apart.
    for times in (times for times in range(1, len(parts)) if len(parts) % times == 0):
        groupings = dict.fromkeys((_neighbours(len(parts), times), _strided(len(parts), times)))
        for groups in groupings:
            if all(parts[at] == parts[groups[0][place]] for group in groups for place, at in enumerate(group)):
                own, again = [parts[at] for at in groups[0]], f", held {times} times" * (times > 1)
                if "partial" not in kinds:
                    yield StatisticsLayout([(ranks, joined(own))], f"joined{again}")
                if is_even and "shard" not in kinds and (len(set(own)) > 1 or "partial" in kinds):
                    yield StatisticsLayout([(ranks, summed(own))], f"summed{again}", is_partial="partial" not in kinds)


def _neighbours(count: int, times: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(range(start, start + count // times)) for start in range(0, count, count // times))


def _strided(count: int, times: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(range(start, count, times)) for start in range(times))


def _shards(bundle: Bundle, known: StatisticsCache) -> _Shards:
    found = []
    for shard in bundle.shards:
        if (stats := shard.entry.stats) is None:
            place = shard.file.path, shard.entry.key
            stats = known[place] = known.get(place) or shard.statistics()
        found.append((shard.rank, TensorStatistics.of(shard.entry, stats)))
    return found


def _held(bundle: Bundle) -> object:
    return bundle.topology, [(shard.rank, shard.entry.shape, shard.entry.placements) for shard in bundle.shards]


def _are_arranged_apart(baseline: Bundle, target: Bundle) -> bool:
    return bool(baseline.dims and target.dims and baseline.dims.text != target.dims.text)


def _squeezed(bundle: Bundle) -> list[int]:
    return [size for size in bundle.entry.shape if size != 1]


def _is_flattened(baseline: Bundle, target: Bundle) -> bool:
    """Whether one shape only merges neighbouring dimensions of the other, which leaves the elements in order."""
    fewer, more = sorted(
        (set(itertools.accumulate(_squeezed(each), int.__mul__)) for each in (baseline, target)), key=len
    )
    return fewer <= more or _are_arranged_apart(baseline, target)


def _unordered(figures: TensorStatistics) -> TensorStatistics:
    return replace(figures, fingerprint=None)
