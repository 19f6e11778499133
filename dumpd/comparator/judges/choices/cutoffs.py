"""A top-k or top-p filter sets all but the best scores to -inf. Two runs may keep other scores near its cut-off."""

import numpy as np

from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.measure.metrics import measure, widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.trials import Trial

_MOST_MOVED = 0.1
"""Of the scores that both runs keep. Another k changes every row the same way, and soon passes this."""
_LEAST_SPAN = 4
"""In errors. A mask's own values are all equal, so that any of them would lie at the cut-off."""


def differs_only_at_the_cutoff(tensor: TensorMeasurement, limit: Limit) -> bool:
    """Whether what both runs keep is within the limit, and what only one keeps is within its error of the cut-off."""
    return bool(tensor.shape and not tensor.replica_trials) and all(_is_a_tie(each, limit) for each in tensor.trials)


def _is_a_tie(trial: Trial, limit: Limit) -> bool:
    if any(trial.measure.nans) or not all(trial.measure.infs):
        return False
    sides = np.array([widened(each) for each in trial.arrays()])
    is_cut = np.isneginf(sides)
    is_kept, is_moved = ~(is_cut[0] | is_cut[1]), is_cut[0] != is_cut[1]
    common = np.where(is_kept, sides, -np.inf)
    if not limit.accepts(measure(common[0], common[1], trial.tokens.numbers if trial.tokens else None)):
        return False
    if np.count_nonzero(is_moved) > 1 + _MOST_MOVED * np.count_nonzero(is_kept):
        return False
    rows = is_moved.any(axis=-1)
    sides, is_cut, is_kept, is_moved = sides[:, rows], is_cut[:, rows], is_kept[rows], is_moved[rows]
    with np.errstate(invalid="ignore"):
        gaps = np.abs(sides[0] - sides[1]).max(axis=1, where=is_kept, initial=0)
        room = 2 * np.maximum(gaps, limit.own * np.abs(sides[0]).max(axis=1, where=is_kept, initial=0))
        lowest, highest = sides.min(axis=2, where=~is_cut, initial=np.inf), sides.max(axis=2)
        # Each score that only one run keeps is held against the lowest that the other keeps.
        distances = np.abs(sides - lowest[::-1, :, None]).max(axis=(0, 2), where=is_moved & ~is_cut, initial=0)
        return bool((distances <= room).all() and np.median((highest - lowest).min(axis=0) - _LEAST_SPAN * room) > 0)
