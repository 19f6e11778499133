"""Finds a cap or a clamp that only one run applies. It moves the largest elements alone, so a norm hardly shows it."""

import numpy as np

from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.comparator.measure.precision import is_coarse, rounding
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.model.records import Stats
from dumpd.store.format.dtypes import Array

_FEWEST, _MOST, _SHARE = 16, 256, 8
"""How many elements at each end of the range are looked at, and at most one in how many."""
_LEAN, _SCATTER = 1.5, 5.0
"""In roundings: how far any number of elements may lean, and how much further a single one may."""
_MOST_MISFIT, _MOST_SHIFT = 1.5, 0.1


def capped(tensor: TensorMeasurement, source: TensorMeasurement, limit: Limit, *, is_replay: bool) -> str | None:
    """Where the baseline's elements are a function of its source's, the target's must follow it to the ends.

    A replay's baseline has been given the target's source.
    """
    if not is_coarse(limit.dtype) or tensor.shape != source.shape or len(tensor.trials) + len(source.trials) > 2:
        return None
    own = max(rounding(limit.dtype), limit.own / tensor.figures.offset_ratio)
    sides = int(is_replay), 1
    if not _has_other_extremes(tensor, [source.figures.stats[at] for at in sides], own):
        return None
    given, made = ([side.reshape(-1) for side in each.worst.arrays()] for each in (source, tensor))
    given = [given[at] for at in sides]
    is_usable = np.logical_and.reduce([np.isfinite(each) & (each > MASKED_BELOW) for each in (*given, *made)])
    if (count := min(_MOST, int(np.count_nonzero(is_usable)) // _SHARE)) < _FEWEST:
        return None
    for sign in (1, -1):
        at = np.argpartition(np.where(is_usable, -sign * given[0], np.inf), count)[:count]
        at = at[np.argsort(-sign * given[0][at])]
        inputs, results = (np.array([each[at] for each in both], np.float64) for both in (given, made))
        leans = _leans(inputs, results, tensor.figures.size, own)
        allowed = own * (_LEAN + _SCATTER / np.sqrt(np.arange(1, len(leans) + 1)))
        if (excess := np.abs(leans) / allowed).max(initial=0) > 1:
            worst = int(excess.argmax())
            return (
                "The baseline's is an elementwise function of its input. Where that is "
                f"{'highest' if sign > 0 else 'lowest'}, the target's is {abs(leans[worst]):.2g} "
                f"{'larger' if leans[worst] > 0 else 'smaller'} than that function of its own input, where rounding "
                f"in {limit.dtype} allows {allowed[worst]:.2g}: look for a cap, a clamp or a factor that one run lacks"
            )
    return None


def _has_other_extremes(tensor: TensorMeasurement, given: list[Stats | None], own: float) -> bool:
    """Whether an extreme has moved by more than its source's. Only then is it worth reading the tensors again."""
    stats = [*tensor.figures.stats, *given]
    if len(ends := np.array([(each.min, each.max) for each in stats if each], np.float64)) < len(stats):
        return False
    with np.errstate(all="ignore"):
        moves = np.abs(ends[1] / ends[0] - ends[3] / ends[2])
    return bool(((moves > _LEAN * own) & (np.abs(ends[0]) > tensor.figures.size)).any())


def _leans(given: Array, made: Array, size: float, own: float) -> Array:
    """By what share the target's first element is too large, its first two on average, and so on.

    Each array has the baseline's row and the target's. It is empty unless the baseline's lie on a smooth curve.
    """
    if len(np.unique(given[0])) < _FEWEST // 2:
        return np.zeros(0)
    scales = np.copysign(np.maximum(np.abs(made[0]), size), made[0])
    rests = (made - np.polynomial.Polynomial.fit(given[0], made[0], 3, w=1 / np.abs(scales))(given)) / scales
    if np.sqrt(np.mean(np.square(rests[0]))) > _MOST_MISFIT * own:
        return np.zeros(0)
    # The curve says little about an element whose input is far from the baseline's.
    gaps = (rests[1] - rests[0])[np.abs(given[1] - given[0]) <= _MOST_SHIFT * np.abs(given[0])]
    return np.asarray(np.cumsum(gaps) / np.arange(1, len(gaps) + 1))
