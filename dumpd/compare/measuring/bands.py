"""Sums a band of ordinary rows in a buffer that stays in the cache. Nearly all of a comparison's time is spent here."""

import math

import numpy as np

from dumpd.store.dtypes import Array, as_numbers

MASKED_BELOW = -9000.0
"""Additive masks are -1e4 or lower. Such entries are measured apart, or their size would drown the others."""

_PIECE = 2048
"""A longer sum would round too much in float32, and BLAS might split it over threads."""
_LARGEST = {4: 1e15, 8: math.inf}
"""By the buffer's item size: what can be squared and summed."""
_ONES: dict[int, Array] = {4: np.ones((_PIECE, 1), np.float32), 8: np.ones((_PIECE, 1))}
_FLOAT16_INFINITY = 2.0**16


class Bands:
    """The parts are the baseline, the target and their difference; or the one side, where both are the same array."""

    def __init__(self, sides: tuple[Array, ...], band_rows: int, dtype: type[np.floating]) -> None:
        self._sides, (rows, self._width) = sides, sides[0].shape
        parts, pieces = 2 * len(sides) - 1, -(-self._width // _PIECE)
        shape = parts, min(rows, band_rows), pieces * -(-self._width // pieces)
        self._is_narrow = dtype is np.float32
        memory = (_aligned_zeros if self._is_narrow else np.zeros)(math.prod(shape) + 1)
        self._values = memory[:-1].reshape(shape)
        if self._is_narrow:
            self._upper_halves = np.ndarray(shape, np.uint32, memory, offset=2)
        # float32 is only trusted for sides of like size. The target's sum then follows from the other two.
        self._summed = slice(None, None, 2 if self._is_narrow else 1)
        self._pieces = self._values.reshape(*shape[:2], pieces, 1, -1)
        self._ones = _ONES[memory.itemsize][: self._pieces.shape[-1]]
        self._limits = [_FLOAT16_INFINITY if side.dtype == np.float16 else _LARGEST[memory.itemsize] for side in sides]
        self._sums = np.zeros((3, parts, rows, pieces, 1, 1), dtype)

    def add(self, band: slice) -> tuple[list[float], list[float], int, float] | None:
        """Each side's lowest and highest value, and the place and size of the largest difference in the band.

        None, with nothing added, if it has a value that is masked, huge or not finite.
        """
        for part, side in enumerate(self._sides):
            rows = self._load(part, side[band])
        values, pieces = self._values[:, :rows], self._pieces[:, :rows]
        sides = values[:2, :, : self._width]
        lows, highs = np.minimum.reduce(sides, (1, 2)).tolist(), np.maximum.reduce(sides, (1, 2)).tolist()
        for low, high, limit in zip(lows, highs, self._limits, strict=True):
            if not (low > MASKED_BELOW and high < limit):
                return None
        if has_gap := len(values) > 1:
            np.subtract(values[0], values[1], out=values[2])
        np.matmul(pieces, pieces.swapaxes(-1, -2), out=self._sums[0, :, band])
        np.matmul(pieces[self._summed], self._ones, out=self._sums[1, self._summed, band])
        np.abs(values, out=values)
        np.matmul(pieces, self._ones, out=self._sums[2, :, band])
        if not has_gap:
            return lows * 2, highs * 2, 0, 0.0
        row, column = divmod(int(values[2].argmax()), values.shape[2])
        return lows, highs, row * self._width + column, values.item(2, row, column)

    def by_row(self) -> Array:
        """The sums of squares, of values and of sizes; of each of the three parts; in each row that was added."""
        sums: Array = np.add.reduce(self._sums, (3, 4, 5), np.float64)
        if len(self._sides) == 1:
            return np.concatenate([sums, sums, np.zeros_like(sums)], 1)
        if self._is_narrow:
            sums[1, 1] = sums[1, 0] - sums[1, 2]
        return sums

    def _load(self, part: int, band: Array) -> int:
        """Bit operations widen 16-bit floats several times faster than the dtypes' own casts."""
        where = part, slice(len(band)), slice(self._width)
        if self._is_narrow and band.dtype == np.float16:
            bits = self._values[where].view(np.int32)
            bits[...] = band.view(np.int16)
            bits <<= 13
            bits &= np.int32(-0x70000001)  # Clears the three copies of the sign that now lie in the exponent.
            self._values[where] *= np.float32(2.0**112)
        elif self._is_narrow and band.itemsize == 2 and band.dtype.kind == "V":
            # A bfloat16 is the upper half of a float32. The zeros above it land in the next one's lower half.
            self._upper_halves[where] = band.view(np.uint16)
        else:
            self._values[where] = as_numbers(band)
        return len(band)


def _aligned_zeros(count: int) -> Array:
    """float32, from the start of a cache line."""
    memory = np.zeros(count + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + count]
