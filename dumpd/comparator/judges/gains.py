"""How many times its expected error a value may have: a ceiling by operation, and less where the pair shows more."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dumpd.comparator.judges.calibration import CalibratedNoise
from dumpd.comparator.judges.limits import Limit
from dumpd.comparator.judges.operations import Kind, Operation
from dumpd.comparator.judges.peers import Peers
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import Measure, median
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.unmasking import MIN_WIDTH

_CEILINGS: dict[Kind, float] = {
    "handed_on": 1.3,
    "sum": 2.5,
    "affine": 3.5,
    "elementwise": 5.5,
    "own_code": 4.0,
    "opaque": 8.0,
}
_SCORE_GAIN, _TOKEN_SCORE_GAIN = 1.0, 0.5
"""The first is on top of 2. Both are for each unit of the scores' size."""
_OVER_PEERS, _LEAST_BY_PEERS = 3.5, 2.8
_TOKEN_FACTOR, _WIDE_TOKEN_FACTOR = 3.0, 4.0
"""How many times the median unit's limit any one may have. It is more for units of few values, and for sums."""
_OUTLIERS: dict[Kind, tuple[float, float]] = {"affine": (3.0, 9.0), "own_code": (7.5, 9.0), "opaque": (9.0, 15.0)}
_PEAKS = 8.0, 18.0
"""How many times the other tokens' gain any one may have, for values whose peak is so many times their size."""
_JOINING_OUTLIERS = 4.0, 9.0
"""The same for fused code between modules."""
_OVER_CLEAN, _TOKEN_OVER_CLEAN, _LEAST_GAIN = 2.2, 3.5, 1.5
_MANY_UNITS = 8
_BY_CHANCE = 1e-3
_MOST_NARROWED = 4.0


class Gains:
    """Sets each limit's gains. A value's gains in earlier steps stand in for other tokens where a step has few."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, int], deque[float]] = defaultdict(lambda: deque(maxlen=2 * _MANY_UNITS))

    def applied_to(
        self, limit: Limit, value: Measurement, operation: Operation, peers: Peers, clean: CalibratedNoise | None
    ) -> Limit:
        """`limit` has the expected error, and no gains yet."""
        assert value.tensor is not None
        found, (gain, factor) = value.tensor.figures, _ceiling(value.tensor, operation)
        token_gain, earlier = gain * factor, self._latest.get((value.entry.name, value.entry.call), ())
        if clean and clean.typical > limit.own / 4 and operation.kind != "handed_on":
            gain = max(_LEAST_GAIN, _OVER_CLEAN * clean.gain)
            token_gain = max(_TOKEN_OVER_CLEAN * clean.token_gain, _TOKEN_FACTOR * gain)
        elif found.worst_error > _LEAST_BY_PEERS * limit.expected and _is_wide(value.tensor):
            usual = peers.usual_gain(value, operation, limit.own) if operation.mixes_units else None
            gain = min(gain, max(_LEAST_BY_PEERS, _OVER_PEERS * (usual or math.inf)))
            if operation.kind in _OUTLIERS and (own := _gain_of_others(limit, found, operation, earlier, usual)):
                outliers = _JOINING_OUTLIERS if operation.joins_modules else _OUTLIERS[operation.kind]
                outlier = own * float(np.interp(_crest_factor(value, operation), _PEAKS, outliers))
                # Large scores let one rounding move a single token far.
                token_gain = min(token_gain, max(outlier, _TOKEN_SCORE_GAIN * operation.score_size))
                gain = min(gain, token_gain) if operation.kind == "affine" else gain
        if operation.joins_modules and found.tokens.size and not clean and any(it.typical for it in limit.inherited):
            gain = min(gain, _CEILINGS["sum"] + _SCORE_GAIN * operation.score_size)
        if 0 < found.rows < _MANY_UNITS and not (len(earlier) >= _MANY_UNITS and median(np.array(earlier)) > gain):
            # The median of a few tokens is nearly as noisy as one of them.
            gain *= min(2.5, max(1.0, token_gain / gain)) ** (1 / found.rows)
        return replace(limit, gain=gain, token_gain=max(gain, token_gain * _narrowing(value.tensor, operation)))

    def learn(self, value: Measurement, limit: Limit) -> None:
        """Remembers the gain of a value that agrees."""
        assert value.tensor is not None
        found = value.tensor.figures
        gains = [found.median_error / limit.expected] * min(found.rows, _MANY_UNITS)
        self._latest[value.entry.name, value.entry.call].extend(gains)


def by_a_clean_run(limit: Limit, clean: CalibratedNoise) -> Limit:
    """The limit that a clean run sets for a value whose inputs are unknown."""
    typical = _OVER_CLEAN * clean.typical
    return Limit(limit.dtype, typical, max(_TOKEN_OVER_CLEAN * clean.token_gain, 2 * typical), aside=limit.aside)


def _ceiling(tensor: TensorMeasurement, operation: Operation) -> tuple[float, float]:
    """The most gain of the median unit, and how many times that any one unit may have."""
    gain = _CEILINGS["opaque" if operation.has_unseen_parts else operation.kind]
    if operation.kind == "handed_on":
        source = operation.sources[0].tensor
        is_regrouped = source and source.figures.rows != tensor.figures.rows
        return _CEILINGS["sum"] if is_regrouped else gain, 2.0
    gain = max(gain, 2 + _SCORE_GAIN * operation.score_size)
    if (count := math.prod(tensor.shape)) >= MIN_WIDTH:
        is_steady = _is_wide(tensor) and tensor.figures.tokens.size and operation.kind != "sum"
        return gain, _TOKEN_FACTOR if is_steady else _WIDE_TOKEN_FACTOR
    # So few values may be near zero by chance, and then have the absolute error of what they came from.
    size = max((each.size for each in operation.sources if each.is_activation), default=0.0)
    ratio = min(size / (tensor.figures.size or math.inf), _BY_CHANCE ** (-1 / max(1, count)))
    if count == 1 and operation.kind == "own_code":
        return _LEAST_GAIN + gain * ratio, 1.0
    return gain * max(1.0, ratio), _TOKEN_FACTOR


def _narrowing(tensor: TensorMeasurement, operation: Operation) -> float:
    """Where own code cuts tokens into heads, one head's error is no longer averaged with the others'."""
    rows = [each.tensor.figures.rows for each in operation.sources if each.tensor and each.is_activation]
    if not (operation.mixes_units and min(rows, default=0)) or tensor.figures.tokens.size:
        return 1.0
    return min(max(1.0, tensor.figures.rows / min(rows)), _MOST_NARROWED)


def _gain_of_others(
    limit: Limit, found: Measure, operation: Operation, earlier: Sequence[float], usual: float | None
) -> float | None:
    """That which the median token really has, here or among its peers. None where too few tokens show it."""
    if max(found.rows, len(earlier)) >= _MANY_UNITS:
        own = limit.median_gain(found) if found.rows >= _MANY_UNITS else median(np.array(earlier))
        return max(1.0, min(own, usual or math.inf))
    if operation.kind == "affine" and found.rows > 1:
        return 1.5 * max(1.0, float(limit.unit_gains(found)[limit.is_counted(found)].min(initial=math.inf)))
    return None


def _crest_factor(value: Measurement, operation: Operation) -> float:
    """Where a few channels carry much of a norm, tokens differ more in what cancels."""
    figures = (each.tensor.figures for each in (value, *operation.sources) if each.tensor and each.is_activation)
    return max((each.peak / each.size for each in figures if each.size), default=0.0)


def _is_wide(tensor: TensorMeasurement) -> bool:
    return math.prod(tensor.shape) >= MIN_WIDTH * len(tensor.figures.errors)
