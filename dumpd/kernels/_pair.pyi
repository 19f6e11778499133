from typing import Any

from numpy.typing import NDArray

from dumpd.kernels import PairExtremes

def sums(
    baseline: NDArray[Any], baseline_format: int, target: NDArray[Any], target_format: int, out: NDArray[Any], /
) -> PairExtremes | None:
    """Fills `out`, float64s of shape (rows, 3, 3): the sums of squares, values and sizes, of each side and their gap.

    None if a value is not finite. Where both sides are the same memory, it is read once.
    """
