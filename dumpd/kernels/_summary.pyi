from typing import Any

from numpy.typing import NDArray

from dumpd.kernels import SummarySums

def sums(values: memoryview, format: int, weights: NDArray[Any], first_row: int, /) -> SummarySums:
    """For a tensor's values from its `first_row` on. `weights` are float32s: the columns', and then every row's."""
