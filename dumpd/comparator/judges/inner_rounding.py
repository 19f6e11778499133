"""Finds attention that both runs compute from quantized keys and values, as with a float8 cache.

No captured tensor has that dtype, and quantizing turns a small difference into a whole step of its grid. But the first
token attends to itself alone, so its result is its quantized value, and lies on that grid.
"""

import math

import numpy as np

from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.store.format.dtypes import Array

_ELEMENTS, _FEWEST = 32, 16
_ON_A_GRID, _OFF_A_GRID = 0.78, 0.85
"""The share of distinct sizes among one head's elements: 0.6 in float8, and 0.97 in bfloat16."""
_SAME_POINT, _WIDEST_STEP = 0.02, 0.125
"""In natural logarithms. Neighbours are at most 0.118 apart with three bits, and at least 0.134 with two."""


class InnerRounding:
    """Keeps each module's first result, since a later step of decoding no longer has the first token."""

    def __init__(self) -> None:
        self._first: dict[str, TensorMeasurement] = {}

    def note(self, value: Measurement, tensor: TensorMeasurement) -> None:
        self._first.setdefault(value.entry.name, tensor)

    def is_shown(self, value: Measurement) -> bool:
        """Whether the first token lies on the same coarse grid in both runs, and the last does not."""
        sides = [widened(each).reshape(-1) for each in self._first[value.entry.name].worst.arrays()]
        return all(map(_begins_on_a_grid, sides)) and len(set(map(_has_two_bits, sides))) == 1


def _has_two_bits(values: Array) -> bool:
    """Whether the grid has as few bits of mantissa as float8_e5m2, under any scale."""
    steps = np.diff(np.log(np.sort(np.abs(values[np.flatnonzero(values)[:_ELEMENTS]]))))
    return bool(steps.min(where=steps > _SAME_POINT, initial=np.inf) > _WIDEST_STEP)


def _begins_on_a_grid(values: Array) -> bool:
    places = np.flatnonzero(values)  # Padding is zero here.
    if len(places) < 2 * _ELEMENTS:
        return False
    first, last = (_distinct_share(values[each]) for each in (places[:_ELEMENTS], places[-_ELEMENTS:]))
    return first <= _ON_A_GRID and last >= _OFF_A_GRID


def _distinct_share(values: Array) -> float:
    # Only equal sizes count. Heads that share their values and attend almost alike give sizes that are merely near.
    _, counts = np.unique(np.abs(values), return_counts=True)
    # Small heads that share their keys and values repeat them.
    count = len(values) // math.gcd(*counts.tolist())
    return len(counts) / count if count >= _FEWEST else 1.0
