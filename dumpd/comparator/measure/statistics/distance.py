"""How far apart two tensors must be, to have these statistics. Shards are joined or summed as statistics allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dumpd.comparator.measure.bands import MASKED_BELOW
from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.records import Entry, Statistics
from dumpd.store.format.statistics import count_of

_FINGERPRINT_SPREAD = 2.0
"""Two fingerprints differ by the tensors' distance times a roughly standard normal number.

Every other statistic gives a lower bound of the distance.
"""
_INTEGER_SUMS = 1e-6
"""Some releases of msprobe sum integers in float32."""
_MOST_DRIFT = 0.25
_NORM_DRIFT = 5e-14
"""On a CPU, `torch.norm` is off by up to this times the number of elements to the power 1.5."""
_MASK_OVER_VALUES = 30
_LEAST_INTEGER_CHANGE = 0.1
"""The least that a fingerprint moves when one integer changes by 1."""
_WIDE = ("float64", "complex128", "int32", "int64", "uint32", "uint64")


@dataclass(frozen=True)
class TensorStatistics:
    """The statistics of one tensor. A field is None if it cannot be known, as after joining shards."""

    count: int
    dtype: str
    low: float | None
    high: float | None
    mean: float | None
    norm: float | None
    fingerprint: float | None
    zeros: int | None
    non_finite: tuple[int, int, int] | None
    """NaN, Inf and -inf."""
    is_brief: bool = False
    """They are msprobe's: summed in the tensor's own dtype, with no fingerprint and no counts."""

    @classmethod
    def of(cls, entry: Entry, stats: Statistics) -> "TensorStatistics":
        dtype, count = entry.dtype or "", count_of(entry)
        counts = stats.nan, stats.inf - stats.negative_inf, stats.negative_inf
        sizes = stats.min, stats.max, stats.mean, stats.norm, stats.fingerprint
        zeros = None if stats.zeros is None else round(stats.zeros * count)
        return cls(count, dtype, *sizes, zeros, counts, is_brief=zeros is None)

    @property
    def finite(self) -> int:
        return self.count - sum(self.non_finite or ())

    @property
    def size(self) -> float:
        """The root mean square."""
        return (self.norm or 0.0) / math.sqrt(self.finite or 1)

    @property
    def is_masked(self) -> bool:
        """Whether it has entries so far below zero that they drown the others in every sum."""
        low, high = self.low or 0.0, abs(self.high or 0.0)
        return low <= MASKED_BELOW and -low > _MASK_OVER_VALUES * high


@dataclass(frozen=True)
class StatisticsDistance:
    """How far apart two tensors' statistics put them, and which statistic shows that."""

    error: float = 0.0
    """About the relative L2 error. Infinite for what must be equal and is not."""
    evidence: str = ""
    checks_order: bool = True
    is_non_finite: bool = False


def joined(parts: Sequence[TensorStatistics]) -> TensorStatistics:
    """The statistics of the parts joined together.

    The fingerprint is lost, since it depends on where each element lies.
    """
    if len(held := [part for part in parts if part.count] or parts[:1]) == 1:
        return held[0]
    finite = [part for part in held if part.finite]
    total, norms = sum(part.finite for part in finite), [part.norm for part in finite if part.norm is not None]
    has_means = finite and all(part.mean is not None for part in finite)
    nan, inf, negative = map(sum, zip(*(part.non_finite or (0, 0, 0) for part in held), strict=True))
    return TensorStatistics(
        sum(part.count for part in held),
        held[0].dtype,
        min((part.low or 0.0 for part in finite), default=None),
        max((part.high or 0.0 for part in finite), default=None),
        sum((part.mean or 0.0) * (part.finite / total) for part in finite) if has_means else None,
        math.hypot(*norms) if finite and len(norms) == len(finite) else None,
        None,
        None if held[0].is_brief else sum(part.zeros or 0 for part in held),
        (nan, inf, negative),
        held[0].is_brief,
    )


def summed(parts: Sequence[TensorStatistics]) -> TensorStatistics:
    """The statistics of the parts' sum. Only the mean and the fingerprint are linear, so the rest are lost."""
    mean = sum(part.mean or 0.0 for part in parts)
    fingerprint = None if parts[0].is_brief else sum(part.fingerprint or 0.0 for part in parts)
    worst = max((part.non_finite or (0, 0, 0) for part in parts), key=sum)
    return replace(
        parts[0], low=None, high=None, mean=mean, norm=None, fingerprint=fingerprint, zeros=None, non_finite=worst
    )


def own_rounding(*sides: TensorStatistics) -> float:
    """The relative error that computing the statistics adds, on any device."""
    return 1e-11 if all(side.dtype in _WIDE for side in sides) else 2e-6


def distance(baseline: TensorStatistics, target: TensorStatistics) -> StatisticsDistance:
    if not (baseline.is_brief or target.is_brief):
        return _distance(baseline, target)
    # No value of such a run shows its order, so the summary has one gap for all, and none waits to be vouched for.
    return replace(_distance(*_as_brief(baseline, target)), checks_order=True)


def _as_brief(*sides: TensorStatistics) -> list[TensorStatistics]:
    """Keeps what brief statistics can show: whether there is NaN or Inf, and sums beyond their own rounding."""
    spacing = max(epsilon(side.dtype) or _INTEGER_SUMS for side in sides if side.is_brief)
    slack = {"mean": spacing, "norm": max(spacing, min(_NORM_DRIFT * sides[0].count ** 1.5, _MOST_DRIFT))}
    sums = {key: [getattr(side, key) for side in sides] for key in slack}
    alike: dict[str, Any] = {
        key: None for key, pair in sums.items() if None in pair or math.isclose(*pair, rel_tol=slack[key])
    }
    # The norm is the scale of every other difference.
    if "norm" in alike:
        alike["norm"] = max(filter(None, sums["norm"]), default=None)
    brief = []
    for side in sides:
        nan, inf, negative = side.non_finite or (0, 0, 0)
        seen = (1, 0, 0) if nan else (0, min(inf, 1), min(negative, 1))
        brief.append(replace(side, non_finite=seen, zeros=None, fingerprint=None, is_brief=True, **alike))
    return brief


def _distance(baseline: TensorStatistics, target: TensorStatistics) -> StatisticsDistance:
    checks_order = not target.finite or (baseline.fingerprint is not None and target.fingerprint is not None)
    # A fingerprint takes NaN and Inf for zeros, so among zeros alone they may lie anywhere.
    checks_order &= not (0 < target.finite < target.count and target.norm == 0)
    if baseline.non_finite != target.non_finite:
        left, right = (_in_words(side) for side in (baseline, target))
        return StatisticsDistance(
            math.inf, f"It has {left} in the baseline, and {right} in the target", is_non_finite=True
        )
    is_exact = not (epsilon(baseline.dtype) and epsilon(target.dtype))
    is_masked = not is_exact and (baseline.is_masked or target.is_masked)
    if baseline == target:
        return StatisticsDistance(checks_order=checks_order and not is_masked)
    if is_masked and baseline.is_masked and target.is_masked and not target.high:
        baseline, target = map(_as_plain_mask, (baseline, target))
    root = math.sqrt(target.finite)
    scale = max(side.norm or 0.0 for side in (baseline, target))
    scale = scale or max(
        abs(each or 0.0) for side in (baseline, target) for each in (side.low, side.high, side.fingerprint)
    )
    # Among large integers, a small change can pass for the sums' own rounding.
    checks_order &= not (is_exact and scale * own_rounding(baseline, target) > _LEAST_INTEGER_CHANGE)
    # Each statistic's difference, times its gain, bounds the tensors' distance. Of a masked tensor's real values, only
    # the largest shows.
    gains = {"norm": 1.0, "mean": root, "low": 1.0, "high": 1.0, "fingerprint": 1 / _FINGERPRINT_SPREAD}
    if is_masked:
        gains["high"] = scale / (4 * max(abs(baseline.high or 0.0), abs(target.high or 0.0), 1.0))
    error, evidence = 0.0, ""
    for key, gain in (gains | {"zeros": 1.0} if is_exact else gains).items():
        ours, theirs = getattr(baseline, key), getattr(target, key)
        if ours is None or theirs is None or ours == theirs:
            continue
        found = abs(ours / (scale or 1) - theirs / (scale or 1)) * gain
        if is_exact:
            is_sum = key in ("norm", "mean", "fingerprint")
            found = 0.0 if is_sum and found <= own_rounding(baseline, target) else math.inf
        if found > error:
            word = {"low": "minimum", "high": "maximum", "zeros": "number of zeros"}.get(key, key)
            digits = next((count for count in range(4, 17) if f"{ours:.{count - 1}g}" != f"{theirs:.{count - 1}g}"), 17)
            error, evidence = (
                found,
                f"Its {word} is {ours:.{digits}g} in the baseline and {theirs:.{digits}g} in the target",
            )
    return StatisticsDistance(error, evidence, checks_order and not is_masked)


def _as_plain_mask(side: TensorStatistics) -> TensorStatistics:
    """Rescales a mask so that its masked entries are -1, since each dtype masks with its own lowest value."""
    unit = -(side.low or -1.0)
    mean, norm, fingerprint = (
        None if each is None else each / unit for each in (side.mean, side.norm, side.fingerprint)
    )
    return replace(side, low=-1.0, high=(side.high or 0.0) / unit, mean=mean, norm=norm, fingerprint=fingerprint)


def _in_words(side: TensorStatistics) -> str:
    counts = zip(side.non_finite or (0, 0, 0), ("NaN", "Inf", "-inf"), strict=True)
    words = [word if side.is_brief else f"{count:,} {word}" for count, word in counts if count]
    return " and ".join(words) or "no NaN or Inf"
