"""The factor that two correct runs may have between all their activations' gradients."""

import math
from collections.abc import Sequence

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.sums import widened
from dumpd.comparator.measure.tensors import TensorMeasurement


def is_loss_scaled(backward: Sequence[Measurement], forward: Sequence[Measurement], round: Round) -> bool:
    """Whether a run is in float16, which scales its loss, and weights' gradients will show that this was undone."""
    entries = (bundle.entry for each in forward for bundle in each.pair.bundles)
    if not any("float16" in (entry.dtype, entry.autocast) for entry in entries):
        return False
    if round.place.step in round.place.replica.accumulating_steps:
        return True
    return any(each.tensor and each.pair.entry.kind == "grad" and each.pair.entry.is_per_weight for each in backward)


def loss_scale(first: Measurement, tensor: TensorMeasurement, limit: float, *, may_be_scaled: bool) -> float:
    """Data-parallel ranks each take the mean over their own part, and a loss scaler multiplies by a power of two.

    Only the loss's own gradient sets this factor, so a later gradient that is reduced twice still fails.
    """
    if all(trial.measure.error <= limit for trial in tensor.trials):
        return 1.0
    sizes, scales = [bundle.replica.size for bundle in first.pair.bundles], {1.0}
    if sizes[0] != sizes[1] and not all(map(tensor.is_replicated, tensor.layouts)):
        target, baseline = ([parts for parts in range(1, size + 1) if size % parts == 0] for size in sizes)
        scales = {ours / theirs for ours in target for theirs in baseline}
    if may_be_scaled and (ratio := size_ratio(tensor)):
        scales = {scale * 2.0 ** round(math.log2(ratio / scale)) for scale in scales}
    error, scale = min((error_at(tensor, scale), scale) for scale in scales)
    return scale if error <= limit else 1.0


def size_ratio(tensor: TensorMeasurement) -> float | None:
    """The target's size over the baseline's."""
    sizes = [side.abs_mean for side in tensor.figures.stats if side]
    return sizes[1] / sizes[0] if len(sizes) == 2 and all(0 < size < math.inf for size in sizes) else None


def error_at(tensor: TensorMeasurement, scale: float) -> float:
    """Its relative L2 error, once the target is divided by `scale`."""
    errors = []
    for trial in tensor.trials:
        baseline, target = map(widened, trial.arrays())
        with np.errstate(all="ignore"):
            difference = float(np.linalg.norm(target / scale - baseline))
            errors.append(difference and difference / (float(np.linalg.norm(baseline)) or math.nan))
    return math.inf if any(map(math.isnan, errors)) else max(errors)
