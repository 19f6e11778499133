"""Puts a weight's shards together, in whichever way brings the two runs closest."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dumpd.comparator.measure.marginals import Marginals, WeightDistance, distance, joined, places_of
from dumpd.comparator.pairing.weights import Weight
from dumpd.store.format.dtypes import Array

_FUSED = [(1, 1), (1, 1, 1, 1), *((queries, 1, 1) for queries in (*range(1, 17), 32, 64))]
"""The usual ratios of a fused weight's blocks: gate and up, or queries, keys and values."""
_CLOSE = 0.3
"""Rounding, even to 4 bits, seldom leaves a larger error than this. A wrong layout leaves about 1."""
_CLEARLY = 0.8
"""A fused layout must leave less than this share of the error, since among so many one is a little closer by chance."""
_MAX_MESH_AXES = 4

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class WeightLayout:
    """One way to make a whole weight from its shards."""

    grid: Array
    """Indices of shards: along the first axis the copies, and along each other the parts of one cut."""
    cuts: tuple[int, ...]
    """The weight's axis for each cut."""
    blocks: tuple[int, ...] = (1,)
    """The ratio of the fused blocks that each part of the last cut holds."""
    is_declared: bool = False

    def __str__(self) -> str:
        cuts = [f"{parts} parts along axis {axis}" for axis, parts in zip(self.cuts, self.grid.shape[1:], strict=True)]
        return ", ".join(cuts) or ("replicated" if len(self.grid) > 1 else "whole")


@dataclass(frozen=True)
class Pairing:
    """One copy or shard of a weight from each run, and their distance."""

    baseline: Marginals
    target: Marginals
    distance: WeightDistance


@dataclass(frozen=True)
class LinedUp:
    """A weight's shards of both runs, put together so that they can be compared."""

    pairings: list[Pairing]
    """One for each copy, or for each rank."""
    layouts: tuple[WeightLayout, WeightLayout] | None = None
    """None where each rank is held against the same rank."""
    is_transposed: bool = False

    @property
    def error(self) -> float:
        return sum(min(each.distance.error, 2.0) for each in self.pairings) / len(self.pairings)


def rank_by_rank(baseline: Weight, target: Weight) -> LinedUp:
    return LinedUp([_paired(*both) for both in zip(_shards(baseline), _shards(target), strict=True)])


def line_up(baseline: Weight, target: Weight) -> LinedUp | None:
    """Finds the layouts under which the two runs' weights are closest. Returns None if none gives them one shape."""
    shards = _shards(baseline), _shards(target)
    for declared in (True, False) if baseline.first.placements or target.first.placements else (False,):
        options = [_layouts(weight, may_infer=not declared) for weight in (baseline, target)]
        for fits in (_is_same_shape, _is_transposed, _may_be_padded):
            choices = [(left, right) for a, left in options[0] for b, right in options[1] if fits(a, b)]
            best = _closest(shards, choices, fits is _is_transposed)
            if best is None or best.error > _CLOSE:
                in_blocks = [each for choice in choices for each in _with_blocks(shards, choice)]
                fused = _closest(shards, in_blocks, fits is _is_transposed)
                best = fused if best is None or (fused and fused.error < _CLEARLY * best.error) else best
            if best is not None:
                return best
    return None


def with_shards_moved(baseline: Weight, target: Weight, lined: LinedUp) -> tuple[LinedUp, list[int]] | None:
    """Moves each of the target's shards to the place that it fits best.

    Returns the result and the ranks whose shards moved, or None if none did.
    """
    shards = _shards(target)
    if lined.layouts is None:
        places = _shards(baseline)
        gaps = [[distance(a, b).error if a.shape == b.shape else math.inf for b in shards] for a in places]
        if (order := _nearest(np.array(gaps))) is None:
            return None
        moved = [target.ranks[at] for at, shard in enumerate(order) if shard != at]
        return LinedUp([_paired(place, shards[at]) for place, at in zip(places, order, strict=True)]), moved
    theirs, own = lined.layouts
    if len(own.cuts) != 1 or lined.is_transposed or len({shard.shape for shard in shards}) > 1:
        return None
    whole, axis = _wholes(_shards(baseline), theirs)[0], own.cuts[0]
    found: list[tuple[LinedUp, list[int]]] = []
    # With shards out of place, the closest layout is no sign of which blocks they hold.
    for layout in filter(None, (_fused(shards, own, blocks) for blocks in [(1,), *_FUSED])):
        slots = places_of((shards[0].shape[axis],) * layout.grid.shape[1], layout.blocks)
        if sum(map(len, slots)) != whole.shape[axis]:
            continue
        wanted = np.array([whole.axes[axis][0, slot] for slot in slots])
        held = (np.array([shards[at].axes[axis][0] for at in copy]) for copy in layout.grid)
        orders = [_nearest(((wanted[:, None] - each) ** 2).sum(2)) for each in held]
        if any(orders):
            grid = np.array([copy[order or ...] for copy, order in zip(layout.grid, orders, strict=True)])
            again = _closest((_shards(baseline), shards), [(theirs, replace(layout, grid=grid))], False)
            found += [(again, sorted(target.ranks[at] for at in grid[grid != layout.grid]))] if again else []
    return min(found, key=lambda each: each[0].error, default=None)


def _nearest(gaps: Array) -> list[int] | None:
    """For each place a shard, or None if that is no permutation or moves nothing. A tie leaves a shard where it is."""
    order = [at if row[at] <= row.min() else int(row.argmin()) for at, row in enumerate(gaps)]
    return order if sorted(order) == list(range(len(order))) != order else None


def _paired(baseline: Marginals, target: Marginals) -> Pairing:
    is_equal = len(target.axes) == 1 and baseline.contents == target.contents
    return Pairing(baseline, target, WeightDistance(1.0, 0.0, 0.0) if is_equal else distance(baseline, target))


def _shards(weight: Weight) -> list[Marginals]:
    found: list[Marginals] = []
    for shard, holder in zip(weight.shards, weight.holders, strict=True):
        if found and shard == weight.first:
            found.append(Marginals(found[0].axes, found[0].extremes, ((holder.rank, {}),)))
        else:
            found.append(Marginals.of(shard, holder.rank))
    return found


def _closest(
    shards: tuple[list[Marginals], list[Marginals]],
    choices: list[tuple[WeightLayout, WeightLayout]],
    is_transposed: bool,
) -> LinedUp | None:
    best: LinedUp | None = None
    for choice in choices:
        theirs, own = map(_wholes, shards, choice)
        theirs = [each.transposed() for each in theirs] if is_transposed else theirs
        pairs = [(theirs[0], each) for each in own] + [(each, own[0]) for each in theirs[1:]]
        if (shape := tuple(map(min, theirs[0].shape, own[0].shape))) != max(theirs[0].shape, own[0].shape):
            cut = [(left.without_padding(shape), right.without_padding(shape)) for left, right in pairs]
            if len(pairs := [(left, right) for left, right in cut if left and right]) < len(cut):
                continue
        lined = LinedUp([_paired(*pair) for pair in pairs], choice, is_transposed)
        best = lined if best is None or lined.error < best.error else best
    return best


def _wholes(shards: list[Marginals], layout: WeightLayout) -> list[Marginals]:
    return [_whole(shards, copy, layout.cuts, layout.blocks) for copy in layout.grid.tolist()]


def _whole(shards: list[Marginals], grid: Any, cuts: tuple[int, ...], blocks: tuple[int, ...]) -> Marginals:
    """`grid` is a shard's index, or a list of the grids of one cut's parts."""
    if not cuts:
        return shards[int(grid)]
    return joined([_whole(shards, part, cuts[1:], blocks) for part in grid], cuts[0], (1,) if cuts[1:] else blocks)


def _is_same_shape(left: Shape, right: Shape) -> bool:
    return left == right


def _is_transposed(left: Shape, right: Shape) -> bool:
    return len(left) > 1 and left == (*right[:-2], *right[:-3:-1])


def _may_be_padded(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and sum(map(int.__ne__, left, right)) == 1


def _with_blocks(
    shards: Sequence[list[Marginals]], choice: tuple[WeightLayout, WeightLayout]
) -> Iterator[tuple[WeightLayout, WeightLayout]]:
    for blocks in _FUSED:
        left, right = (_fused(own, layout, blocks) for own, layout in zip(shards, choice, strict=True))
        for one, other in ((choice[0], right), (left, choice[1]), (left, right)):
            if one and other:
                yield one, other


def _fused(shards: list[Marginals], layout: WeightLayout, blocks: tuple[int, ...]) -> WeightLayout | None:
    lengths = {shard.shape[layout.cuts[-1]] for shard in shards} if layout.cuts else set()
    if len(lengths) != 1 or min(lengths) % sum(blocks) or not min(lengths):
        return None
    return replace(layout, blocks=blocks)


def _layouts(weight: Weight, *, may_infer: bool) -> Sequence[tuple[Shape, WeightLayout]]:
    """The weight's possible layouts, each with the shape that it gives."""
    shapes = tuple(shard.shape or (1,) for shard in weight.shards)
    if not may_infer and (declared := _declared(weight)) is not None:
        return [(shape, declared)] if (shape := _shape(shapes, declared)) else []
    parallel = [holder.manifest.parallel for holder in weight.holders]
    return _inferred(shapes, tuple(tuple(own.get(axis, (0,))[0] for axis in parallel[0]) for own in parallel))


def _declared(weight: Weight) -> WeightLayout | None:
    """The layout that a DTensor's placements give, if every rank has the same kinds of placement."""
    kinds = {tuple((each.kind, each.dim, each.size) for each in shard.placements) for shard in weight.shards}
    if len(kinds) > 1 or not (own := kinds.pop()) or any(kind not in ("shard", "replicate") for kind, _, _ in own):
        return None
    cut = [(at, dim or 0, size) for at, (kind, dim, size) in enumerate(own) if kind == "shard"]
    holders: dict[Shape, list[int]] = {place: [] for place in itertools.product(*(range(each[2]) for each in cut))}
    for index, shard in enumerate(weight.shards):
        holders.get(tuple(shard.placements[each[0]].index for each in cut), []).append(index)
    if len({len(copies) for copies in holders.values()}) > 1 or not all(holders.values()):
        return None
    grid = np.array(list(holders.values())).T.reshape(-1, *(each[2] for each in cut))
    return WeightLayout(grid, tuple(each[1] for each in cut), is_declared=True)


@functools.lru_cache(maxsize=1024)
def _inferred(shapes: tuple[Shape, ...], places: tuple[Shape, ...]) -> list[tuple[Shape, WeightLayout]]:
    """Each axis of the mesh either cuts one axis of the weight, or holds copies."""
    found: dict[object, tuple[Shape, WeightLayout]] = {}
    for is_guessed, mesh in enumerate(_meshes(places) if len(set(map(len, shapes))) == 1 else ()):
        for count in range(min(mesh.ndim, 2) + 1):
            for cutting in itertools.permutations(range(mesh.ndim), count):
                copying = [axis for axis in range(mesh.ndim) if axis not in cutting]
                grid = mesh.transpose(*copying, *cutting).reshape(-1, *(mesh.shape[axis] for axis in cutting))
                for cuts in itertools.product(range(len(shapes[0])), repeat=count):
                    if is_guessed and len(set(cuts)) < count:
                        continue  # It would put shards that are on the wrong ranks back in order.
                    if shape := _shape(shapes, layout := WeightLayout(grid, cuts)):
                        # Two cuts of one axis are the same as one cut into more parts.
                        how = (len(grid), cuts[0]) if len(set(cuts)) == 1 else (grid.shape, cuts)
                        found.setdefault((grid.tobytes(), how) if cuts else None, (shape, layout))
    return list(found.values())


def _meshes(places: tuple[Shape, ...]) -> Iterator[Array]:
    """The shards along the named axes, and then with one axis split in two, as where ranks share a key-value head."""
    sizes = [size for size in map(len, map(set, zip(*places, strict=True))) if size > 1]
    if math.prod(sizes) == len(set(places)) == len(places) and 0 < len(sizes) <= _MAX_MESH_AXES:
        mesh = np.array(sorted(range(len(places)), key=places.__getitem__)).reshape(sizes)
    else:
        mesh = np.arange(len(places))
    yield mesh if len(places) > 1 else mesh.reshape(())
    for at, size in enumerate(mesh.shape):
        for factor in (each for each in range(2, size) if size % each == 0):
            yield mesh.reshape(*mesh.shape[:at], factor, -1, *mesh.shape[at + 1 :])


def _shape(shapes: tuple[Shape, ...], layout: WeightLayout) -> Shape | None:
    def whole(grid: Array, cuts: tuple[int, ...]) -> Shape | None:
        if not cuts:
            return shapes[int(grid)]
        parts, axis = [shape for part in grid if (shape := whole(part, cuts[1:]))], cuts[0]
        if (
            len(parts) < len(grid)
            or len({(part[:axis], part[axis + 1 :]) for part in parts}) > 1
            or axis >= len(parts[0])
        ):
            return None
        return (*parts[0][:axis], sum(part[axis] for part in parts), *parts[0][axis + 1 :])

    copies = {whole(copy, layout.cuts) for copy in layout.grid}
    return copies.pop() if len(copies) == 1 else None
