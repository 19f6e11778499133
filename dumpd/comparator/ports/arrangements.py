"""How a tensor's columns follow from those of its sources, laid side by side."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dumpd.store.format.dtypes import Array
from dumpd.store.format.segments import checksum


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Says which of its sources' columns make up a tensor, and with which scales.

    It may give fewer columns than the tensor has. The rest are padding, or have no counterpart.
    """

    widths: tuple[int, ...]
    """One for each source."""
    scales: tuple[float, ...]
    picked: Array | None = None
    """None for all the columns, in order."""

    @classmethod
    def of(cls, columns: Array | None, widths: Sequence[int], scales: Sequence[float] | None = None) -> "Arrangement":
        is_all = columns is None or np.array_equal(columns, np.arange(sum(widths)))
        return cls(tuple(widths), tuple(scales or [1.0] * len(widths)), None if is_all else columns)

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for two that differ only by the noise in their scales."""
        return self.digest, tuple(f"{each:.1e}" for each in self.scales)

    @functools.cached_property
    def digest(self) -> str:
        return checksum(repr(self.widths).encode() + (b"" if self.picked is None else self.picked.tobytes()))

    @property
    def width(self) -> int:
        return sum(self.widths) if self.picked is None else len(self.picked)

    @property
    def columns(self) -> Array:
        return np.arange(self.width) if self.picked is None else self.picked

    @property
    def is_scaled(self) -> bool:
        return set(self.scales) != {1.0}

    @property
    def is_identity(self) -> bool:
        return len(self.widths) == 1 and self.picked is None and not self.is_scaled

    @functools.cached_property
    def is_in_order(self) -> bool:
        """Whether it only fuses and splits, with no scale and no permutation within a source."""
        return not self.is_scaled and all((np.diff(own) > 0).all() for _, own in self.by_source())

    def by_source(self, at: Array | None = None) -> Iterator[tuple[Array, Array]]:
        """For each source: which of the columns `at` are its, and their numbers there."""
        columns = self.columns if at is None else at if self.picked is None else self.picked[at]
        for start, end in itertools.pairwise(itertools.accumulate(self.widths, initial=0)):
            places = np.flatnonzero((start <= columns) & (columns < end))
            yield places, columns[places] - start

    @functools.cached_property
    def straightened(self) -> "Arrangement":
        """Without what could as well be a bug: a scale, and any order within a source but a rotary convention's."""
        columns, start = self.columns.copy(), 0
        for (places, own), width in zip(self.by_source(), self.widths, strict=True):
            if not _is_rotary(own) and len(np.unique(own)) == len(own):
                columns[places] = start + np.sort(own)
            start += width
        is_same = not self.is_scaled and np.array_equal(columns, self.columns)
        return self if is_same else Arrangement.of(columns, self.widths)


def _is_rotary(columns: Array) -> bool:
    """Whether each head's halves are interleaved, or the reverse. A head may rotate only some of its columns."""
    order = np.argsort(np.argsort(columns))
    for each in (order, np.argsort(order)):
        if not len(moved := np.flatnonzero(each != np.arange(len(each)))):
            return False
        expected, is_covered = np.arange(len(each)), np.zeros(len(each), bool)
        for second in moved.tolist():
            start, half = second - 1, int(each[second]) - second + 1
            if not is_covered[second] and start >= 0 and half > 1 and start + 2 * half <= len(each):
                expected[start : start + 2 * half] = start + np.arange(2 * half).reshape(2, -1).T.reshape(-1)
                is_covered[start : start + 2 * half] = True
        # Two neighbours that are swapped look like one head of four columns.
        if np.array_equal(each, expected) and 8 * np.count_nonzero(is_covered) >= len(each) + 32:
            return True
    return False
