"""Finds the dtype of a run whose arrays were widened to be saved, as numpy's lack of bfloat16 often forces."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from dumpd.store.format.dtypes import Array
from dumpd.store.readers.arrays.saved import SavedArray

_SAMPLE = 4096
_FEWEST_SIGNIFICANDS = 48
"""Counts, masks and round numbers fit any dtype. Values that were rounded use many of its significands."""
_SIGNIFICAND_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}


def computed_in(dtypes_shown: Iterable[str | None]) -> str | None:
    """The dtype that most of the arrays were rounded to. One array alone may be a stray cast, or a weight."""
    shown = Counter(filter(None, dtypes_shown))
    return next((dtype for dtype in _SIGNIFICAND_BITS if 2 * shown[dtype] > shown.total()), None)


def dtype_shown(array: SavedArray) -> str | None:
    if array.dtype in ("bfloat16", "float16"):
        return array.dtype
    if array.dtype not in ("float32", "float64"):
        return None
    element = np.dtype(array.dtype).newbyteorder("<" if array.element.isnative else ">")
    values = np.frombuffer(array.first_bytes(min(array.nbytes, _SAMPLE * element.itemsize)), element)
    values = values[np.isfinite(values)]
    significands = np.unique(np.frexp(np.abs(values[values != np.round(values)]))[0])
    if not len(significands):
        return None
    fitting = next((dtype for dtype, bits in _SIGNIFICAND_BITS.items() if _fit(significands, bits)), array.dtype)
    return fitting if fitting == array.dtype or len(significands) >= _FEWEST_SIGNIFICANDS else None


def _fit(significands: Array, bits: int) -> bool:
    return not (significands * 2**bits % 1).any()
