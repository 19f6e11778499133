"""Sums a band of finite, unmasked rows with numpy, where the compiled kernel is absent or cannot read the dtype.

A band is as many rows as fit in the CPU's cache.
"""

import functools
import math

import numpy as np

from dumpd.store.format.dtypes import Array, as_numbers

MASKED_BELOW = -9000.0
"""Additive masks are -1e4 or lower. Such entries are measured apart, or their size would drown the others."""

_PIECE = 2048
"""A longer sum would round too much in float32, and BLAS might split it over threads."""
_LARGEST = {4: 1e15, 8: math.inf}
"""The largest value that can be squared and summed, by the buffer's item size."""
_ONES: dict[int, Array] = {4: np.ones((_PIECE, 1), np.float32), 8: np.ones((_PIECE, 1))}
_ALL_BUT_SIGN: dict[int, Array] = {4: np.array(2**31 - 1, np.uint32), 8: np.array(2**63 - 1, np.uint64)}
"""Clearing the sign runs on wider vectors than numpy's `abs`."""
_FLOAT16_INFINITY = 2.0**16


class Bands:
    """Adds up two arrays band by band.

    Its three parts are the baseline, the target and their difference. If both sides are one array, it has one part.
    """

    def __init__(self, sides: tuple[Array, ...], band_rows: int, dtype: type[np.floating]) -> None:
        self._sides, (rows, self._width) = sides, sides[0].shape
        self._buffer = _Buffer(sides, min(rows, band_rows), dtype)
        largest = _LARGEST[self._buffer.ones.itemsize]
        self._limits = [_FLOAT16_INFINITY if side.dtype.char == "e" else largest for side in sides]
        self._sums = np.zeros((3, 2 * len(sides) - 1, rows, self._buffer.pieces.shape[2], 1, 1), dtype)
        self.lows, self.highs = [math.inf] * 2, [-math.inf] * 2
        """The extremes of each side, over the bands that were added."""
        self.largest_gap, self.largest_gap_at = 0.0, 0

    def add(self, band: slice) -> bool:
        """Adds the next band. Returns False, and adds nothing, if it has a value that is masked, huge or not finite."""
        buffer, sums = self._buffer, self._sums[:, :, band]
        if sums.shape[2] != buffer.rows:
            buffer = _Buffer(self._sides, sums.shape[2], sums.dtype.type)
        buffer.load(band)
        low, high = other_low, other_high = _extremes(buffer.sides[0])
        if not (low > MASKED_BELOW and high < self._limits[0]):
            return False
        if has_gap := len(self._sides) > 1:
            np.subtract(*buffer.parts)
        np.matmul(buffer.pieces, buffer.columns, sums[0])
        np.matmul(buffer.summed_pieces, buffer.ones, sums[1, buffer.summed])
        if has_gap:
            np.bitwise_and(buffer.gap_bits, buffer.all_but_sign, buffer.gap_bits)
            gaps = buffer.parts[2]
            gap = gaps.item(at := gaps.argmax())
            other_low, other_high = self.lows[1], self.highs[1]
            # The target lies within the gap of the baseline, so most bands cannot hold a new extreme of it.
            if not (other_low <= low - 2 * gap and high + 2 * gap <= other_high):
                other_low, other_high = _extremes(buffer.sides[1])
                if not (other_low > MASKED_BELOW and other_high < self._limits[1]):
                    sums[...] = 0
                    return False
            if gap > self.largest_gap:
                row, column = divmod(int(at), gaps.shape[1])
                self.largest_gap, self.largest_gap_at = gap, (band.start + row) * self._width + column
        np.bitwise_and(buffer.side_bits, buffer.all_but_sign, buffer.side_bits)
        np.matmul(buffer.pieces, buffer.ones, sums[2])
        self.lows = [min(self.lows[0], low), min(self.lows[1], other_low)]
        self.highs = [max(self.highs[0], high), max(self.highs[1], other_high)]
        return True

    def by_row(self) -> Array:
        """The sums of squares, of values and of magnitudes, for each of the three parts and each row."""
        sums: Array = np.add.reduce(self._sums, (3, 4, 5), np.float64)
        if len(self._sides) == 1:
            return np.concatenate([sums, sums, np.zeros_like(sums)], 1)
        if self._buffer.is_narrow:
            sums[1, 1] = sums[1, 0] - sums[1, 2]
        return sums


class _Buffer:
    """One band's memory. Its views are made once, since making them for each band would add a fifth to the time."""

    def __init__(self, sides: tuple[Array, ...], rows: int, dtype: type[np.floating]) -> None:
        self.rows, self.is_narrow, width = rows, dtype is np.float32, sides[0].shape[1]
        pieces = _pieces_in(width)
        shape = 2 * len(sides) - 1, rows, pieces * -(-width // pieces)
        self._memory = (_aligned_zeros if self.is_narrow else np.zeros)(math.prod(shape) + 1)
        values = self._memory[:-1].reshape(shape)
        self.parts = [values[part] for part in range(shape[0])]
        self.sides = self.parts if shape[2] == width else [part[:, :width] for part in self.parts]
        """The parts without the zeros that fill up their last piece."""
        self.pieces = values.reshape(*shape[:2], pieces, 1, -1)
        self.columns = self.pieces.swapaxes(-1, -2)
        # float32 is only trusted for sides of like size. The target's sum then follows from the other two.
        self.summed = slice(None, None, 2 if self.is_narrow else 1)
        self.summed_pieces = self.pieces[self.summed]
        self.ones, self.all_but_sign = _ONES[values.itemsize][: shape[2] // pieces], _ALL_BUT_SIGN[values.itemsize]
        bits = values.view(self.all_but_sign.dtype)
        self.side_bits, self.gap_bits = bits[:2], bits[2:]
        self._routes = [self._route(part, side) for part, side in enumerate(sides)]

    def load(self, band: slice) -> None:
        for source, place, is_float16 in self._routes:
            place[...] = as_numbers(source[band])
            if is_float16:
                place <<= 13
                place &= np.int32(-0x70000001)  # Clears the three copies of the sign that now lie in the exponent.
                place.view(np.float32)[...] *= np.float32(2.0**112)

    def _route(self, part: int, side: Array) -> tuple[Array, Array, bool]:
        """Says what to copy where.

        Bit operations widen 16-bit floats several times faster than the dtypes' own casts.
        """
        place = self.sides[part]
        if not (self.is_narrow and side.itemsize == 2):
            return side, place, False
        if side.dtype.kind == "f":
            return side.view(np.int16), place.view(np.int32), True
        # A bfloat16 is the upper half of a float32. The zeros above it land in the next one's lower half.
        offset = part * self.parts[part].nbytes + 2
        return side.view(np.uint16), np.ndarray(place.shape, np.uint32, self._memory, offset, place.strides), False


def _extremes(values: Array) -> tuple[float, float]:
    """The lowest and the highest value, or NaN if there is one.

    `argmin` and `argmax` are faster than `min` and `max`.
    """
    return values.item(values.argmin()), values.item(values.argmax())


@functools.lru_cache(maxsize=256)
def _pieces_in(width: int) -> int:
    """How many pieces a row is summed in.

    It prefers equal pieces, since a row that is filled up is slower to search.
    """
    fewest = -(-width // _PIECE)
    return next((count for count in range(fewest, 2 * fewest + 1) if not width % count), fewest)


def _aligned_zeros(count: int) -> Array:
    """An array of float32 zeros that starts on a cache line."""
    memory = np.zeros(count + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + count]
