"""Names the kind of a difference, and puts its figures into words."""

import math

from dumpd.comparator.explain.failures import size_of
from dumpd.comparator.explain.patterns import Pattern, find_pattern, is_unreduced
from dumpd.comparator.explain.results import Result
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.measure.statistics.readings import Reading
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.model.records import TensorComparison
from dumpd.core.wording import counted, shortened
from dumpd.store.format.dtypes import Array


def diagnose(result: Result, tokens: Array | None = None) -> Pattern:
    """With `tokens`, a pattern is sought in their rows alone."""
    value, decision = result.measurement, result.decision
    if value.tensor and isinstance(result.record, TensorComparison):
        kind, evidence = _of_tensor(result, result.record, value.tensor, tokens)
    elif value.reading:
        kind, evidence = _of_statistics(value.reading, decision)
    elif value.unequal_values:
        *_, left, right = value.unequal_values[0]
        kind, evidence = (
            "different_values",
            f"It is {shortened(left)} in the baseline and {shortened(right)} in the target.",
        )
    else:
        kind, evidence = "replicas_disagree", decision.evidence
    return "different_weights" if value.entry.kind == "param" and kind != "permuted_shards" else kind, evidence


def _of_statistics(reading: Reading, decision: Decision) -> Pattern:
    if decision.fault:
        side = "target" if reading.target.is_partial else "baseline"
        return "missing_reduction" if decision.fault == "missing_reduction" else "replicas_disagree", (
            f"The {side}'s ranks each hold a different tensor. Their fingerprints add up to the other run's, but the "
            "model goes on without summing them: look for a missing all-reduce."
        )
    worst, limit = reading.worst, decision.limit
    allowed = f"rounding in {limit.dtype} allows {limit.whole:.2g}" if limit else f"the rule is {decision.rule}"
    size = f". That takes a relative L2 error of about {worst.error:.2g}, where {allowed}"
    return (
        "non_finite" if worst.is_non_finite else "different_values",
        f"{worst.evidence}{size * math.isfinite(worst.error)}.",
    )


def _of_tensor(result: Result, record: TensorComparison, tensor: TensorMeasurement, tokens: Array | None) -> Pattern:
    diff, baseline, target, decision = record.diff, record.baseline, record.target, result.decision
    assert diff is not None
    if decision.fault == "unreduced_gradient":
        return "replicas_disagree", (
            f"The {tensor.summed_sides[0]}'s ranks each hold a different gradient for a weight that they share. Their "
            f"sum has a relative L2 error of {diff.rel_l2:.2g}: look for a missing all-reduce."
        )
    if decision.fault == "missing_reduction":
        likeness = "is nearer than any of them to" if decision.wrong_trials else "equals"
        return "missing_reduction", (
            f"The {tensor.summed_sides[0]}'s ranks each hold a different tensor. Their sum {likeness} the other run's "
            f"(relative L2 error {diff.rel_l2:.2g}), but the model goes on without summing them: look for a "
            "missing all-reduce."
        )
    if diff.mismatches and not tensor.figures.exact:
        return "non_finite", (
            f"NaN or Inf differs at {counted(diff.mismatches, 'element')}: the target has {target.nan:,} NaN and "
            f"{target.inf:,} Inf, the baseline {baseline.nan:,} and {baseline.inf:,}."
        )
    if decision.fault == "rerouted" and decision.tokens is not None:
        return (
            "changed_routing",
            f"The top-k choice differs for {counted(len(decision.tokens), 'token')}, {decision.evidence}.",
        )
    size = f"{size_of(tensor, decision).words}."
    if not tensor.is_equal:
        size += f" The largest difference is {diff.max_abs_diff:.3g} at {list(diff.max_diff_coord)}."
    for side in (side for side, agree in decision.replicas_agree.items() if not agree):
        if is_unreduced(tensor, side):
            return "missing_reduction", (
                f"The {side}'s ranks each hold a different tensor. But for a bias, their sum is the other run's: "
                "look for a missing all-reduce."
            )
        return "replicas_disagree", f"The {side}'s ranks should hold one tensor, and do not. {size}"
    kind, words = find_pattern(tensor, decision, tokens) or ("different_values", "")
    return kind, f"{words} {size}".strip()
