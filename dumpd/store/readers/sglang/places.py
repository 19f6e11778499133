"""Finds the ranks that SGLang's dumps tell of, and that wrote none of them.

The numbers in the files' names do not show these: data-parallel workers each count their ranks from 0.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

Place = Mapping[str, tuple[int, int]]
"""A process's index and size along each axis."""

_NOT_PROCESSES = ("recompute_pseudo", "vpp")
_GRIDS = (
    ("pp", "tp", "cp"),
    ("pp", "dp", "cp"),
    ("pp", "attn_dp", "attn_cp", "attn_tp"),
    ("pp", "moe_dp", "moe_ep", "moe_tp"),
)
"""Axes that are independent, so that each combination has a rank. Others may overlap, as `dp` and `tp` can."""


def without_pseudo_axes(place: Place) -> dict[str, tuple[int, int]]:
    return {axis: where for axis, where in place.items() if not axis.endswith(_NOT_PROCESSES)}


def absent_place(found: Iterable[tuple[int, Place]]) -> str | None:
    """One place that lacks a rank, in words. `found` has the rank and the place of some files."""
    distinct = {(rank, tuple(sorted(without_pseudo_axes(place).items()))) for rank, place in found}
    places = [dict(place) for _, place in sorted(distinct)]
    axes = sorted({axis for place in places for axis in place})
    for grid in (*((axis,) for axis in axes), *_GRIDS):
        for hole in _holes(places, grid):
            return " with ".join(f"{axis} rank {index} of {size}" for axis, (index, size) in hole.items())
    # However the axes overlap, each index of one has equally many ranks.
    for axis in axes:
        counts = Counter(place[axis] for place in places if axis in place).most_common()
        if counts[0][1] != counts[-1][1]:
            index, size = counts[-1][0]
            return f"a peer of {axis} rank {index} of {size}"
    return None


def _holes(places: list[dict[str, tuple[int, int]]], grid: tuple[str, ...]) -> Iterator[Place]:
    filled: dict[tuple[tuple[str, int], ...], set[tuple[int, ...]]] = defaultdict(set)
    for place in places:
        own = [axis for axis in grid if axis in place]
        filled[tuple((axis, place[axis][1]) for axis in own)].add(tuple(place[axis][0] for axis in own))
    for shape, present in filled.items():
        # The first hole lies within this bound, however large a size the files claim.
        for indices in itertools.product(*(range(min(size, len(present) + 1)) for _, size in shape)):
            if indices not in present:
                yield {axis: (index, size) for (axis, size), index in zip(shape, indices, strict=True)}
