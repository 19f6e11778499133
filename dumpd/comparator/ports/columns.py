"""Finds which columns of which tensors make up another, as when projections are fused, split or permuted.

A column's values over the tokens identify it. Few are looked for at first, and most of the rest then follow in order.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.comparator.ports.arrangements import Arrangement
from dumpd.comparator.ports.samples import Sample, evenly
from dumpd.store.format.dtypes import Array

FEWEST_ROWS = 8
"""With fewer, some of a wide tensor's columns look like any other."""

_SCOUTS, _PASSES, _FEWEST_VOTES = 48, 4, 3
_BY_CHANCE, _FARTHEST = 0.02, 0.4
_SPREAD, _EXACT = 16, 1e-5
"""A column may be so many times further from its counterpart than the usual one is."""
_MOST_PRODUCTS, _CHUNK = 2**30, 2**23
_LEAST_SCALE = 1.15
"""A factor that is nearer to 1 is no convention."""
_LONGEST_PERIOD, _REGULAR = 512, 0.65


@dataclass(frozen=True, eq=False)
class Columns:
    """A sample's columns, one to a row."""

    values: Array
    directions: Array
    """Centred and of length 1, or zero for a column that is constant."""

    @classmethod
    def of(cls, sample: Sample) -> "Columns":
        values = np.ascontiguousarray(sample.read().T)
        centred = values - values.mean(axis=1, keepdims=True)
        lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred))
        is_constant = lengths <= 1e-5 * np.abs(values[:, 0])
        return cls(values, centred / np.where(is_constant, np.inf, lengths)[:, None].astype(np.float32))


def arrangement_of(
    sample: Sample, sources: Sequence[Sample], columns_of: Callable[[Sample], Columns]
) -> tuple[list[Sample], Arrangement] | None:
    """The sources that `sample` is made of, and how. All must have every row."""
    search = _Search(columns_of(sample), sources, columns_of)
    for _ in range(_PASSES):
        if not search.advance():
            break
    return search.result()


class _Search:
    """Holds, for each column, the best source and column so far."""

    def __init__(self, own: Columns, sources: Sequence[Sample], columns_of: Callable[[Sample], Columns]) -> None:
        self._own, self._sources, self._columns_of = own, sources, columns_of
        width, rows = own.values.shape
        self._source, self._column = np.full(width, -1), np.full(width, -1)
        self._distance = np.full(width, np.inf)
        self._is_varied: Array = np.asarray(own.directions.any(axis=1))
        self._is_open = self._is_varied.copy()
        self._scales: dict[int, float] = {}
        self._nearest = math.inf
        # Of so many random directions, the nearest is seldom nearer than this.
        count = max(2, sum(each.width for each in sources))
        sine = min(1.0, (_BY_CHANCE * math.sqrt(2 * math.pi * rows) / count) ** (1 / (rows - 2)))
        self._chance = min(_FARTHEST, 1 - math.sqrt(1 - sine**2))

    def advance(self) -> bool:
        """Looks for a few open columns everywhere, and follows up the sources that have them."""
        open_ = np.flatnonzero(self._is_open)
        if not (len(open_) and self._sources):
            return False
        scouts = open_[evenly(len(open_), _SCOUTS)]
        products = (self._own.directions[scouts] @ self._columns_of(each).directions.T for each in self._sources)
        nearest = [(1 - each.max(axis=1), each.argmax(axis=1)) for each in products]
        distances, columns = (np.array(each) for each in zip(*nearest, strict=True))
        hits = distances <= np.minimum(self._chance, 2 * distances.min(axis=0).clip(0) + 1e-6)
        fewest, has_advanced = min(_FEWEST_VOTES, len(scouts)), False
        while (votes := hits.sum(axis=1)).max() >= fewest:
            best = int(votes.argmax())
            own = hits[best].copy()
            usual, found = float(np.median(distances[best, own])), columns[best, own]
            self._nearest = min(self._nearest, usual)
            # Columns that are far from their matches, and in no order, are more likely to have met them by chance.
            is_ordered = max(Counter((found - scouts[own]).tolist()).values()) >= _FEWEST_VOTES
            if best not in self._scales and (is_ordered or usual <= _SPREAD * self._nearest + _EXACT):
                self._follow(best, scouts[own], found, usual)
                has_advanced = True
            hits[:, own] = False
        return has_advanced

    def result(self) -> tuple[list[Sample], Arrangement] | None:
        if 2 * np.count_nonzero(self._source >= 0) < max(1, int(self._is_varied.sum())):
            return None
        # A column that is much further from its match than the others are from theirs has met one by chance.
        self._source[self._is_open] = -1
        if not (is_found := self._source >= 0).any():
            return None
        self._fill_holes()
        for own in [self._source == number for number in self._scales]:
            if 3 * np.count_nonzero(is_found & own) < np.count_nonzero(self._is_varied & own):
                self._source[own] = -1
        if (self._source < 0).all():
            return None
        kept = int(np.flatnonzero(self._source >= 0)[-1]) + 1
        if (self._source[:kept] < 0).any():
            return None
        sources = self._source[:kept]
        blocks = _in_blocks(sources)
        return self._arranged(blocks, is_found[:kept] & (blocks == sources)) or self._arranged(sources, is_found[:kept])

    def _arranged(self, sources: Array, is_found: Array) -> tuple[list[Sample], Arrangement] | None:
        used = list(dict.fromkeys(sources.tolist()))
        columns, scales, start = np.zeros(len(sources), np.int64), [], 0
        for number in used:
            at, theirs = np.flatnonzero(sources == number), self._columns_of(self._sources[number]).values
            if (own := _regular(self._column[at], is_found[at], len(theirs))) is None:
                if (self._source[at] != number).any():
                    return None
                own = self._column[at]
            scales.append(_scale(self._own.values[at], theirs[own]))
            columns[at], start = start + own, start + len(theirs)
        parts = [self._sources[number] for number in used]
        return parts, Arrangement.of(columns, [each.width for each in parts], scales)

    def _follow(self, number: int, scouts: Array, found: Array, usual: float) -> None:
        own, theirs = self._own, self._columns_of(self._sources[number])
        self._scales[number] = _scale(own.values[scouts], theirs.values[found])
        near = min(_FARTHEST, max(_SPREAD * usual, _EXACT))
        for offset, votes in Counter((found - scouts).tolist()).most_common():
            if votes >= _FEWEST_VOTES:
                at = np.arange(max(0, -offset), min(len(own.values), len(theirs.values) - offset))
                self._offer(number, theirs, at, at + offset, near, near)
        # What follows no offset is permuted, or another source's. Only the first is worth the search.
        if (
            not self._is_open[scouts].any()
            or (at := np.flatnonzero(self._is_open)).size * len(theirs.values) > _MOST_PRODUCTS
        ):
            return
        scaled = theirs.values * np.float32(math.sqrt(self._scales[number]))
        halves = np.einsum("ij,ij->i", scaled, scaled) / 2
        for chunk in np.array_split(at, 1 + len(at) * len(scaled) // _CHUNK):
            products = own.values[chunk] @ scaled.T
            products -= halves
            self._offer(number, theirs, chunk, products.argmax(axis=1), self._chance, near)

    def _offer(self, number: int, theirs: Columns, at: Array, columns: Array, most: float, near: float) -> None:
        distances = 1 - np.einsum("ij,ij->i", self._own.directions[at], theirs.directions[columns])
        is_better = (distances <= most) & (2 * distances.clip(0) + 1e-6 < self._distance[at])
        at, distances = at[is_better], distances[is_better]
        self._source[at], self._column[at], self._distance[at] = number, columns[is_better], distances.clip(0)
        self._is_open[at[distances <= near]] = False

    def _fill_holes(self) -> None:
        """A column that is constant or wrong follows its neighbour, or else takes one of that source's that is left."""
        width = len(self._source)
        if not len(holes := np.flatnonzero(self._source < 0).tolist()):
            return
        free = {
            it: set(range(self._sources[it].width)) - set(self._column[self._source == it].tolist())
            for it in self._scales
        }
        for must_follow, step in ((True, 1), (True, -1), (False, 1), (False, -1)):
            for hole in holes[::step]:
                if self._source[hole] >= 0 or not 0 <= hole - step < width or (number := self._source[hole - step]) < 0:
                    continue
                if (column := self._column[hole - step] + step) in free[number]:
                    free[number].remove(column)
                elif must_follow or not free[number]:
                    continue
                else:
                    column = free[number].pop()
                self._source[hole], self._column[hole] = number, column


def _in_blocks(sources: Array) -> Array:
    """If most columns' sources follow each other whole, or head by head, all do."""
    numbers, counts = np.unique(sources, return_counts=True)
    layouts = []
    for groups in _divisors(math.gcd(*counts.tolist()), len(sources)) if len(numbers) > 1 else ():
        order = np.argsort([np.median(np.flatnonzero(sources == each) % (len(sources) // groups)) for each in numbers])
        layouts.append(np.tile(np.repeat(numbers[order], counts[order] // groups), groups))
    best = max(layouts, key=lambda each: np.mean(each == sources), default=sources)
    return best if np.mean(best == sources) >= _REGULAR else sources


def _regular(columns: Array, is_found: Array, width: int) -> Array | None:
    """The pattern that most columns follow in every head. The others are noisy, or they are a bug's."""
    patterns: list[tuple[float, Array]] = []
    for period in _divisors(len(columns), min(_LONGEST_PERIOD, len(columns) // 2)) if is_found.any() else ():
        heads = columns.reshape(-1, period)
        steps = np.arange(len(heads))[:, None] * _middle(np.diff(heads, axis=0).reshape(-1))
        pattern = (_middle(heads - steps) + steps).reshape(-1)
        if pattern.min() >= 0 and pattern.max() < width and len(np.unique(pattern)) == len(columns):
            patterns.append((float(np.mean((pattern != columns)[is_found])), pattern))
            if not patterns[-1][0]:
                break
    # A long period fits some of the exceptions too.
    most = min(1 - _REGULAR, 3 * min((misses for misses, _ in patterns), default=0.0))
    return next((pattern for misses, pattern in patterns if misses <= most), None)


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


def _middle(values: Array) -> Array:
    return np.asarray(np.sort(values, axis=0)[len(values) // 2])


def _scale(own: Array, theirs: Array) -> float:
    """Both are square roots."""
    sizes = [float(np.square(each, dtype=np.float64).sum()) for each in (own, theirs)]
    scale = sizes[0] / sizes[1] if all(sizes) else 1.0
    return 1.0 if 1 / _LEAST_SCALE < scale < _LEAST_SCALE else scale
