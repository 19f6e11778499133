"""Merges a tensor's records of all steps into one, for a comparison in which `step` is a skipped key."""

import math
import operator

from msgspec.structs import replace

from dumpd.comparator.model.records import (
    Comparison,
    Diff,
    Estimate,
    StatisticsComparison,
    Stats,
    TensorComparison,
    TensorInfo,
)
from dumpd.comparator.pairing.bundles import encoded

_SEVERITY = ("passed", "skipped", "errored", "failed")


class StepMerger:
    """Takes every step's records, and gives one for each tensor with the figures of all its steps."""

    def __init__(self) -> None:
        self._records: dict[object, Comparison] = {}

    def add(self, record: Comparison) -> None:
        key = record.name or record.reason, record.location.replica, record.location.call, encoded(record.location.tags)
        earlier = self._records.get(key)
        self._records[key] = record if earlier is None else _merged(earlier, record)

    def records(self) -> list[Comparison]:
        return list(self._records.values())


def _merged(first: Comparison, second: Comparison) -> Comparison:
    """The merged record has the worst status, and the location of the first step with that status."""
    worse = max(first, second, key=lambda record: _SEVERITY.index(record.status))
    if isinstance(first, StatisticsComparison) and isinstance(second, StatisticsComparison):
        merged: dict[str, object] = {"estimate": _estimate_of_both(first, second)}
    elif isinstance(first, TensorComparison) and isinstance(second, TensorComparison) and first.diff and second.diff:
        merged = {"diff": _diff_of_both(first, second, first if worse is first else second)}
    else:
        return worse
    return replace(
        worse, baseline=_both(first.baseline, second.baseline), target=_both(first.target, second.target), **merged
    )


def _estimate_of_both(first: StatisticsComparison, second: StatisticsComparison) -> Estimate:
    """Each step's error counts by the size of its tensor. Where statistics do not give that size, the worse counts."""
    norms = [max(_norm(record.baseline), _norm(record.target)) for record in (first, second)]
    errors = first.estimate.rel_l2, second.estimate.rel_l2
    error = math.hypot(*map(operator.mul, errors, norms)) / math.hypot(*norms) if all(norms) else max(errors)
    worse = max(first.estimate, second.estimate, key=lambda each: each.rel_l2)
    return Estimate(error, worse.tolerance, first.estimate.checks_order and second.estimate.checks_order)


def _diff_of_both(first: TensorComparison, second: TensorComparison, worse: TensorComparison) -> Diff:
    assert first.diff
    assert second.diff
    sizes = [(_norm(record.baseline), _norm(record.target)) for record in (first, second)]
    unit = max(max(pair) for pair in sizes) or 1.0
    squares = [((left / unit) ** 2, (right / unit) ** 2) for left, right in sizes]
    gaps = sum(diff.rel_diff * sum(pair) for diff, pair in zip((first.diff, second.diff), squares, strict=True))
    xs, ys = map(sum, zip(*squares, strict=True))
    counts = [math.prod(record.target.shape) for record in (first, second)]
    return replace(
        max(first.diff, second.diff, key=lambda diff: diff.max_abs_diff),
        passed=first.diff.passed and second.diff.passed,
        rel_diff=gaps / (xs + ys or 1),
        rel_l2=math.sqrt(gaps / (max(xs, ys) or 1)),
        cosine=min(1.0, (xs + ys - gaps) / (2 * math.sqrt(xs * ys) or math.inf)) if gaps else 1.0,
        median_token_l2=max(first.diff.median_token_l2, second.diff.median_token_l2),
        worst_token_l2=max(first.diff.worst_token_l2, second.diff.worst_token_l2),
        mean_abs_diff=_mean((first.diff.mean_abs_diff, second.diff.mean_abs_diff), counts),
        mismatches=first.diff.mismatches + second.diff.mismatches,
        failure=worse.diff.failure if worse.diff else None,
        per_token_l2=worse.diff.per_token_l2 if worse.diff else None,
    )


def _norm(held: TensorInfo) -> float:
    return math.hypot(held.stats.mean, held.stats.std) * math.sqrt(math.prod(held.shape)) if held.stats else 0.0


def _mean(values: tuple[float, float], counts: list[int]) -> float:
    return sum(value * (count / (sum(counts) or 1)) for value, count in zip(values, counts, strict=True))


def _both(first: TensorInfo, second: TensorInfo) -> TensorInfo:
    counts, stats = [math.prod(held.shape) for held in (first, second)], first.stats or second.stats
    if (a := first.stats) and (b := second.stats):
        mean, shares = _mean((a.mean, b.mean), counts), [math.sqrt(count / sum(counts)) for count in counts]
        std = math.hypot(
            *(share * part for share, s in zip(shares, (a, b), strict=True) for part in (s.std, s.mean - mean))
        )
        stats = Stats(mean, _mean((a.abs_mean, b.abs_mean), counts), std, min(a.min, b.min), max(a.max, b.max))
    return replace(
        first,
        shape=_joined_shape(first.shape, second.shape),
        nan=first.nan + second.nan,
        inf=first.inf + second.inf,
        stats=stats,
    )


def _joined_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    for dim in range(len(first)) if len(first) == len(second) else ():
        if first[:dim] + first[dim + 1 :] == second[:dim] + second[dim + 1 :]:
            return (*first[:dim], first[dim] + second[dim], *first[dim + 1 :])
    return (math.prod(first) + math.prod(second),)
