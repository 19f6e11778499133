from typing import Any

from numpy.typing import NDArray

def sums(
    baseline: NDArray[Any], baseline_format: int, target: NDArray[Any], target_format: int, out: NDArray[Any], /
) -> None:
    """Fills `out`, float64s of shape (rows, 6), from two arrays of logits.

    Let `p` be exp of a baseline's logit less its highest, and `x` the target's logit less the baseline's, less that
    same gap at the baseline's highest. A row has the place of each side's highest, the sums of `p`, of `p * x` and of
    `p * (exp(x) - 1 - x)`, and the largest size of `x`. The sums hold only if that is under 40 and they are finite.
    """
