"""A weight's marginals: its sums along each axis. They can be cut, joined and compared as the weight itself can."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.store.format.dtypes import Array
from dumpd.store.format.fingerprints import EXTREME, Fingerprint

_ONE_SIGNED = 9.0
"""A row's values mostly share a sign if its squared sum is this many times its sum of squares."""
_TINY = 1e-100

_Owners = tuple[tuple[int, dict[int, Array]], ...]
"""Each rank that holds a part, with its indices along the axes that are cut."""


class Marginals:
    """What is known of a weight, or of a shard of one, from its fingerprint."""

    __slots__ = ("_totals", "axes", "count", "extremes", "known", "owners", "shape")

    def __init__(self, axes: tuple[Array, ...], extremes: int, owners: _Owners) -> None:
        self.axes = axes
        """For each axis, the sum at each index above the sum of squares. NaN where a translation could not tell."""
        self.extremes = extremes
        """How many elements the sums leave out, because they are huge or not finite."""
        self.owners = owners
        self.shape: tuple[int, ...] = tuple([axis.shape[1] for axis in axes])
        self.count = math.prod(self.shape)
        self.known = [at for at, axis in enumerate(axes) if not (axis.size and math.isnan(axis.item(0)))]
        """The axes whose sums are known."""
        self._totals: tuple[float, float] | None = None

    @classmethod
    def of(cls, shard: Fingerprint, rank: int) -> "Marginals":
        numbers, owners = shard.numbers().astype(np.float64), ((rank, dict[int, Array]()),)
        if shard.is_vector:
            numbers[is_extreme := ~(np.abs(numbers) <= EXTREME)] = 0
            return cls((np.array([numbers, numbers * numbers]),), int(np.count_nonzero(is_extreme)), owners)
        np.square(norms := numbers[1], norms)
        ends = itertools.pairwise(itertools.accumulate(shard.shape, initial=0))
        return cls(tuple([numbers[:, start:stop] for start, stop in ends]), shard.extremes, owners)

    @property
    def contents(self) -> bytes:
        """Equal for equal copies."""
        return b"".join([axis.tobytes() for axis in self.axes])

    @property
    def totals(self) -> tuple[float, float]:
        """The sum of all elements, and of their squares."""
        if self._totals is None:
            total, squares = np.add.reduce(self.axes[min(self.known, key=self.shape.__getitem__)], 1).tolist()
            self._totals = total, squares
        return self._totals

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
        """Cuts it down to `shape`. Returns None unless everything beyond that is zero."""
        if any(axis[1, size:].any() for axis, size in zip(self.axes, shape, strict=True)):
            return None
        axes = tuple(axis[:, :size] for axis, size in zip(self.axes, shape, strict=True))
        return Marginals(axes, self.extremes, self.owners)

    def ranks_of(self, marks: dict[int, Array]) -> list[int]:
        """The ranks whose part has a marked index along every axis that has marks."""
        found = {at: np.flatnonzero(marked) for at, marked in marks.items() if marked.any()}
        return [
            rank
            for rank, cuts in self.owners
            if all(np.isin(own, found[at]).any() for at, own in cuts.items() if at in found)
        ]


def joined(parts: Sequence[Marginals], axis: int, blocks: tuple[int, ...] = (1,)) -> Marginals:
    """Joins the parts along `axis`.

    With `blocks`, each part holds its share of several fused weights, in that ratio.
    """
    places = places_of(tuple([part.shape[axis] for part in parts]), blocks)
    axes = [
        np.concatenate(own, 1) if at == axis else functools.reduce(np.add, own)
        for at, own in enumerate(zip(*[part.axes for part in parts], strict=True))
    ]
    if len(blocks) > 1:
        axes[axis] = axes[axis][:, np.argsort(np.concatenate(places))]
    owners = [
        (rank, {**cuts, axis: place[cuts[axis]] if axis in cuts else place})
        for part, place in zip(parts, places, strict=True)
        for rank, cuts in part.owners
    ]
    return Marginals(tuple(axes), sum([part.extremes for part in parts]), tuple(owners))


@functools.lru_cache(maxsize=256)
def places_of(lengths: tuple[int, ...], blocks: tuple[int, ...]) -> list[Array]:
    """Where each part's indices lie in the whole."""
    if len(blocks) == 1:
        return [np.arange(start := sum(lengths[:at]), start + length) for at, length in enumerate(lengths)]
    ends = np.cumsum(blocks)[:-1] * (sum(lengths) // sum(blocks))
    return list(np.hstack([block.reshape(len(lengths), -1) for block in np.split(np.arange(sum(lengths)), ends)]))


@dataclass(frozen=True)
class WeightDistance:
    """How far apart two weights are, as far as their marginals show."""

    ratio: float
    """The target's norm over the baseline's."""
    residual: float
    """The relative error that this one factor does not account for."""
    error: float
    """The whole relative L2 error."""


def distance(baseline: Marginals, target: Marginals) -> WeightDistance:
    """Estimates the elements' error from the sums' errors. Independent errors add up in a sum as they do in a norm."""
    total, other = baseline.totals[1], target.totals[1]
    if not total:
        return WeightDistance(1.0, float(other > 0), float(other > 0))
    ratio = math.sqrt(other / total)
    if len(baseline.axes) == 1:
        left, right = baseline.axes[0][0], target.axes[0][0]
        return WeightDistance(
            ratio, math.sqrt(_squared(right - ratio * left) / total), math.sqrt(_squared(right - left) / total)
        )
    squares, least, lines = 0.0, 0.0, 0
    for at in common_axes(baseline, target):
        left, right = baseline.axes[at], target.axes[at]
        sums, sizes, gaps = left[0], left[1], right[0] - ratio * left[0]
        # If a row's values mostly share a sign, its errors may too. Its sum then says little about one element.
        trust = (allowed := _ONE_SIGNED * sizes + _TINY) / (allowed + sums * sums)
        estimate = np.einsum("i,i,i", trust, gaps, gaps) * total / (np.einsum("i,i", trust, sizes) + _TINY)
        # An axis with more indices gives the better estimate.
        squares, lines = squares + len(sums) * float(estimate), lines + len(sums)
        least = max(least, _squared(np.sqrt(right[1]) - ratio * np.sqrt(sizes)))
    residual = math.sqrt(min(max(squares / max(1, lines), least), 4 * other) / total)
    return WeightDistance(ratio, residual, math.hypot(ratio - 1, residual))


def common_axes(baseline: Marginals, target: Marginals) -> list[int]:
    return [at for at in baseline.known if at in target.known]


def _squared(values: Array) -> float:
    return float(np.einsum("i,i", values, values))
