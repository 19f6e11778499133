"""Compiled code that finds and reads tensors' memory. Each is None where dumpd was installed with no C compiler."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

FORMATS: dict[str | None, int] = {"float32": 0, "bfloat16": 1, "float16": 2}
"""The dtypes that they read, by the numbers of common.h."""

SummarySums = tuple[float, float, float, float, float, int]
"""The lowest and the highest value, the total, the sum of squares, the fingerprint and the number of zeros.
Only the total and the squares are sure to show a NaN."""

PairExtremes = tuple[tuple[float, float], tuple[float, float], float, int]
"""Both sides' lowest values, both highest, the largest gap, and the first place that has it."""

PlainMemory = tuple[int, memoryview, str, tuple[int, ...]]
"""A tensor's address, a view of its bytes that does not keep them alive, its dtype's name and its shape."""

memory_finder: Callable[..., Callable[[Any], PlainMemory | None] | None] | None
summary_sums: Callable[[memoryview, int, NDArray[Any], int], SummarySums] | None
pair_sums: Callable[[NDArray[Any], int, NDArray[Any], int, NDArray[Any]], PairExtremes | None] | None
softmax_sums: Callable[[NDArray[Any], int, NDArray[Any], int, NDArray[Any]], None] | None

try:
    from dumpd.kernels import _memory, _pair, _softmax, _summary
except ImportError:
    memory_finder = pair_sums = softmax_sums = summary_sums = None
else:
    memory_finder, pair_sums, softmax_sums, summary_sums = _memory.finder, _pair.sums, _softmax.sums, _summary.sums
