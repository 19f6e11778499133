"""A weight's sums along each axis. They can be cut, joined and compared as the weight itself can."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumpd.store.format.dtypes import Array
from dumpd.store.format.fingerprints import EXTREME, Fingerprint

_LEANING = 9.0
"""A squared sum over the sum of squares. Values of random signs seldom reach it."""
_TINY = 1e-100


@dataclass(frozen=True, eq=False)
class Marginals:
    axes: tuple[Array, ...]
    """For each axis, the sum at each index above the sum of squares. NaN where a translation could not tell."""
    extremes: int
    owners: tuple[tuple[int, dict[int, Array]], ...]
    """Each rank that holds a part, and its indices along the axes that are cut."""

    @classmethod
    def of(cls, shard: Fingerprint, rank: int) -> "Marginals":
        numbers, owners = shard.numbers().astype(np.float64), ((rank, dict[int, Array]()),)
        if shard.is_vector:
            numbers[is_extreme := ~(np.abs(numbers) <= EXTREME)] = 0
            return cls((np.array([numbers, numbers * numbers]),), int(np.count_nonzero(is_extreme)), owners)
        numbers[1] *= numbers[1]
        ends = [sum(shard.shape[:axis]) for axis in range(len(shard.shape) + 1)]
        return cls(tuple(numbers[:, ends[at] : ends[at + 1]] for at in range(len(shard.shape))), shard.extremes, owners)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.shape[1] for axis in self.axes)

    @functools.cached_property
    def contents(self) -> bytes:
        """Equal for equal copies."""
        return b"".join(axis.tobytes() for axis in self.axes)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def known(self) -> list[int]:
        """The axes whose sums are known."""
        return [at for at, axis in enumerate(self.axes) if not (axis.size and math.isnan(axis[0, 0]))]

    @functools.cached_property
    def totals(self) -> tuple[float, float]:
        """The sum of all elements, and of their squares."""
        total, squares = min((self.axes[at] for at in self.known), key=lambda axis: axis.size).sum(1)
        return float(total), float(squares)

    @property
    def size(self) -> float:
        return math.sqrt(self.totals[1] / max(1, self.count))

    @property
    def spread(self) -> float:
        """The standard deviation."""
        return math.sqrt(max(0.0, self.size**2 - (self.totals[0] / max(1, self.count)) ** 2))

    def transposed(self) -> "Marginals":
        last = len(self.axes) - 1
        swap = {last: last - 1, last - 1: last}
        owners = tuple((rank, {swap.get(at, at): own for at, own in cuts.items()}) for rank, cuts in self.owners)
        return Marginals((*self.axes[:-2], self.axes[-1], self.axes[-2]), self.extremes, owners)

    def without_padding(self, shape: tuple[int, ...]) -> "Marginals | None":
        """Cut down to `shape`, if all that lies beyond is zero."""
        if any(axis[1, size:].any() for axis, size in zip(self.axes, shape, strict=True)):
            return None
        return replace(self, axes=tuple(axis[:, :size] for axis, size in zip(self.axes, shape, strict=True)))

    def ranks_of(self, marks: dict[int, Array]) -> list[int]:
        """Those whose part has a marked index along every axis that has one."""
        found = {at: np.flatnonzero(marked) for at, marked in marks.items() if marked.any()}
        return [
            rank
            for rank, cuts in self.owners
            if all(np.isin(own, found[at]).any() for at, own in cuts.items() if at in found)
        ]


def joined(parts: Sequence[Marginals], axis: int, blocks: tuple[int, ...] = (1,)) -> Marginals:
    """Side by side along `axis`. With `blocks`, each part holds its share of several fused weights, in that ratio."""
    places = places_of(tuple(part.shape[axis] for part in parts), blocks)
    along = np.empty((2, sum(map(len, places))))
    owners: list[tuple[int, dict[int, Array]]] = []
    for part, place in zip(parts, places, strict=True):
        along[:, place] = part.axes[axis]
        owners += ((rank, {**cuts, axis: place[cuts[axis]] if axis in cuts else place}) for rank, cuts in part.owners)
    axes = [along if at == axis else np.sum([part.axes[at] for part in parts], 0) for at in range(len(parts[0].axes))]
    return Marginals(tuple(axes), sum(part.extremes for part in parts), tuple(owners))


@functools.lru_cache(maxsize=256)
def places_of(lengths: tuple[int, ...], blocks: tuple[int, ...]) -> list[Array]:
    """Where each part's indices lie in the whole."""
    if len(blocks) == 1:
        return [np.arange(start := sum(lengths[:at]), start + length) for at, length in enumerate(lengths)]
    ends = np.cumsum(blocks)[:-1] * (sum(lengths) // sum(blocks))
    return list(np.hstack([block.reshape(len(lengths), -1) for block in np.split(np.arange(sum(lengths)), ends)]))


@dataclass(frozen=True)
class Distance:
    ratio: float
    """The target's norm over the baseline's."""
    residual: float
    """The relative error that this one factor does not account for."""
    error: float
    """The whole relative L2 error."""


def distance(baseline: Marginals, target: Marginals) -> Distance:
    """Independent errors add up in a sum as they do in a norm, so the sums' errors estimate the elements'."""
    total, other = baseline.totals[1], target.totals[1]
    if not total:
        return Distance(1.0, float(other > 0), float(other > 0))
    ratio = math.sqrt(other / total)
    if len(baseline.axes) == 1:
        left, right = baseline.axes[0][0], target.axes[0][0]
        return Distance(
            ratio, math.sqrt(_squared(right - ratio * left) / total), math.sqrt(_squared(right - left) / total)
        )
    squares, least, lines = 0.0, 0.0, 0
    for at in common_axes(baseline, target):
        left, right = baseline.axes[at], target.axes[at]
        # Where a line's values lean one way its errors may too, and then they say little about the elements'.
        trust = 1 / (1 + left[0] ** 2 / (_LEANING * left[1] + _TINY))
        estimate = (trust * (right[0] - ratio * left[0]) ** 2).sum() * total / ((trust * left[1]).sum() + _TINY)
        # An axis with more indices gives the better estimate.
        squares, lines = squares + left.shape[1] * float(estimate), lines + left.shape[1]
        least = max(least, _squared(np.sqrt(right[1]) - ratio * np.sqrt(left[1])))
    residual = math.sqrt(min(max(squares / max(1, lines), least), 4 * other) / total)
    return Distance(ratio, residual, math.hypot(ratio - 1, residual))


def common_axes(baseline: Marginals, target: Marginals) -> list[int]:
    return [at for at in baseline.known if at in target.known]


def _squared(values: Array) -> float:
    return float(np.einsum("i,i", values, values))
