"""Says in words where and how a weight differs."""

import numpy as np

from dumpd.comparator.judges.weights.limits import Marks
from dumpd.comparator.measure.marginals import Marginals, common_axes, distance
from dumpd.comparator.measure.weight_layouts import Pairing
from dumpd.core.wording import counted, listing
from dumpd.store.format.dtypes import Array

_MOST = 0.9
_LEAST_NOISE = 1e-5
"""That of the sums themselves."""


def evidence_of(pairing: Pairing, marks: Marks, noise: float) -> str:
    """`noise` is the relative error that rounding accounts for."""
    baseline, target, apart = pairing.baseline, pairing.target, pairing.distance
    noise = max(noise, _LEAST_NOISE)
    if baseline.extremes != target.extremes:
        counts = f"{counted(target.extremes, 'value')}, and in the baseline {baseline.extremes:,}"
        return f"It is NaN, infinite or huge in {counts}."
    if not target.totals[1] or not baseline.totals[1]:
        return "It is all zeros, and the baseline's is not." if baseline.totals[1] else "The baseline's is all zeros."
    found = {at: np.flatnonzero(marked) for at, marked in marks.items() if marked.any()}
    if len(found) == len(target.axes) and all(len(each) == 1 for each in found.values()) and target.count > 1:
        place = [int(each[0]) for each in found.values()]
        change = target.axes[0][0, place[0]] - baseline.axes[0][0, place[0]]
        return f"The element at {place} differs from the baseline's, by {change:.3g}."
    if (axis := reordered_axis(pairing, noise)) in found:
        return f"Its {_named(target, axis, found[axis])} are the baseline's, in another order."
    if is_transposed(pairing, noise):
        return "It is the baseline's, transposed."
    # A few rows change every column's sum, so the axis with the smallest share tells where.
    axis = min(found, key=lambda at: len(found[at]) / target.shape[at], default=0)
    if axis not in found or len(lines := found[axis]) >= _MOST * target.shape[axis]:
        factor = _factor(baseline.axes[axis], target.axes[axis], noise) if axis in found else None
        if factor:
            return f"It is the baseline's times {factor}."
        return f"It differs from the baseline's by about {_percent(apart.error)}."
    where, verb = _named(target, axis, lines), "is" if len(lines) == 1 else "are"
    left, right = baseline.axes[axis][:, lines], target.axes[axis][:, lines]
    if not right[1].any():
        return f"Its {where} {verb} zero, and the baseline's {verb} not."
    if factor := _factor(left, right, noise):
        return f"Its {where} {verb} the baseline's times {factor}."
    return f"It differs from the baseline's in {where}, by about {_percent(apart.error)} of the whole."


def reordered_axis(pairing: Pairing, noise: float) -> int | None:
    """The one axis along which the target has the baseline's lines in another order, if there is one."""
    both = pairing.baseline, pairing.target
    if pairing.distance.error <= (limit := 2 * max(noise, _LEAST_NOISE)):
        return None
    for axis in common_axes(*both):
        # Sums and norms are sorted apart, so that rounding cannot pair one line's sum with another's norm.
        ordered = [tuple(np.sort(own) if at == axis else own for at, own in enumerate(each.axes)) for each in both]
        if distance(*(Marginals(axes, 0, ()) for axes in ordered)).error <= min(limit, pairing.distance.error / 4):
            return axis
    return None


def is_transposed(pairing: Pairing, noise: float) -> bool:
    shape = pairing.target.shape
    if len(shape) < 2 or shape[-1] != shape[-2] or len(pairing.baseline.known) < len(shape):
        return False
    return distance(pairing.baseline.transposed(), pairing.target).error <= 2 * max(noise, _LEAST_NOISE)


def _factor(left: Array, right: Array, noise: float) -> str | None:
    """The one factor that turns these lines into those, to as many digits as the noise allows."""
    if not (total := left[1].sum()):
        return None
    factor = np.copysign(np.sqrt(right[1].sum() / total), (left[0] * right[0]).sum())
    gaps = right[0] - factor * left[0], np.sqrt(right[1]) - abs(factor) * np.sqrt(left[1])
    rest = np.sqrt(max((each**2).sum() for each in gaps) / max(total, (left[0] ** 2).sum()))
    # What remains must be rounding, and too little to have made the factor.
    if rest > max(3 * noise, 0.005) * abs(factor) or abs(factor - 1) < rest / 4:
        return None
    texts = (f"{factor:.{digits}g}" for digits in range(2 if noise > 0.05 else 3 if noise > 1e-3 else 4, 9))
    return next((text for text in texts if text != "1"), None)


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def _named(weight: Marginals, axis: int, lines: Array) -> str:
    """As in `rows 0 to 63, 70`."""
    runs = np.split(lines, np.flatnonzero(np.diff(lines) > 1) + 1)
    numbers = listing((f"{run[0]} to {run[-1]}" if len(run) > 1 else run[0] for run in runs), 4)
    noun = {1: ("element",), 2: ("row", "column")}.get(len(weight.axes), ("slice",) * len(weight.axes))[axis]
    return f"{noun}{'s' * (len(lines) > 1)} {numbers}" + (f" along axis {axis}" if len(weight.axes) > 2 else "")
