"""A measurement with its decision, and the record that a report gives for the two."""

from dataclasses import dataclass
from typing import Any

from dumpd.comparator.align.layouts.plans import Shape
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.explain.failures import failure_of
from dumpd.comparator.explain.ranks import wrong_ranks
from dumpd.comparator.judges.decisions import Decision
from dumpd.comparator.judges.threshold import NO_RULE
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.statistics.readings import Reading, held
from dumpd.comparator.measure.tensors import TensorMeasurement, ranks_of
from dumpd.comparator.measure.values import value_of
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import (
    Comparison,
    Diff,
    Error,
    Estimate,
    Location,
    ReplicatedCheck,
    Skip,
    StatisticsComparison,
    Status,
    TensorComparison,
    TensorInfo,
    ValueComparison,
)
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.pairing.bundles import Bundle
from dumpd.comparator.pairing.matching import Pair
from dumpd.store.format.records import Entry

_FAULTS = {
    "missing_reduction": "the ranks hold partial sums, and nothing reduces them",
    "unreduced_gradient": "the ranks hold different gradients for one weight",
    "unlike_replicas": "the ranks hold different shapes of one tensor",
}


@dataclass(eq=False, slots=True)
class Result:
    """One value's measurement, decision and record. Everything that explains a verdict starts from these."""

    measurement: Measurement
    decision: Decision
    record: Comparison
    is_allowed: bool
    """The user has said that it need not agree."""
    pair: Pair
    entry: Entry
    tensor: TensorMeasurement | None

    @property
    def is_measured(self) -> bool:
        return bool(self.measurement.tensor or self.measurement.reading)

    @property
    def has_failed(self) -> bool:
        return self.decision.differs and not self.is_allowed

    @property
    def is_gap(self) -> bool:
        return self.record.status in ("skipped", "errored") and not self.record.allowed


def is_allowed(value: Measurement, decision: Decision, options: Options) -> bool:
    if decision.outcome == "agrees" or _is_an_error(value, decision):
        return False
    patterns = [options.allow_failed_pattern if decision.differs else options.allow_skipped_pattern]
    # SGLang calls two shapes that do not fit a failure.
    patterns += [options.allow_failed_pattern] if value.obstacle and value.obstacle.kind == "misshapen" else []
    names = [value.entry.name, *(each.origin.name for each in value.pair.bundles if each.origin)]
    return any(is_whole_of(pattern, name) for pattern in patterns for name in names)


def result_of(
    value: Measurement, decision: Decision, round: Round, *, is_gap: bool, is_allowed: bool, is_verbose: bool
) -> Result:
    excuse, bundle = decision.excuse, value.pair.bundles[0]
    status: Status = "failed" if decision.differs else "errored" if _is_an_error(value, decision) else "skipped"
    is_exempt = excuse is not None and excuse.cover == "exempt"
    if decision.is_measured_alike and not (is_gap or (is_allowed and not is_exempt)):
        status = "passed"
    last_step = round.target[-1].step if len(round.target) > 1 else None
    head: dict[str, Any] = {
        "name": value.entry.name,
        "status": status,
        "location": Location(
            round.place.step, round.place.replica.name, bundle.call, bundle.tags, round.baseline_steps, last_step
        ),
        "reason": excuse.reason if excuse and status != "passed" else _FAULTS.get(decision.fault or ""),
        "allowed": status != "passed" and (is_allowed or not (is_gap or decision.differs)),
        "paired_with": next((each.origin.name for each in value.pair.bundles if each.origin), None),
    }
    record = _record_of(value, decision, head, is_detailed=is_verbose or decision.differs)
    return Result(value, decision, record, is_allowed and status != "passed", value.pair, value.entry, value.tensor)


def _is_an_error(value: Measurement, decision: Decision) -> bool:
    lacks_a_rule = decision.excuse is not None and decision.excuse.reason == NO_RULE
    return lacks_a_rule or (value.obstacle is not None and value.obstacle.kind == "error")


def _record_of(value: Measurement, decision: Decision, head: dict[str, Any], *, is_detailed: bool) -> Comparison:
    if head["status"] == "errored":
        return Error(**head, errors=[head["reason"]])
    if value.tensor:
        return _of_tensor(value.tensor, decision, head, is_detailed)
    if value.reading:
        return _of_statistics(value, value.reading, decision, head)
    if value.obstacle and (value.obstacle.kind == "misshapen" or decision.differs):
        target, baseline = map(_as_stored, value.pair.bundles)
        return TensorComparison(**head, baseline=baseline, target=target, diff=None)
    if value.obstacle:
        return Skip(**head)
    right, left = (value_of(bundle.entry) for bundle in value.pair.bundles)
    *_, left, right = value.unequal_values[0] if value.unequal_values else (0, left, right)
    return ValueComparison(**head, baseline_value=left, target_value=right, values_equal=not value.unequal_values)


def _of_tensor(tensor: TensorMeasurement, decision: Decision, head: dict[str, Any], is_detailed: bool) -> Comparison:
    found, shape = tensor.figures, tensor.shape
    diff = Diff(
        head["status"] == "passed",
        *(found.rel_diff, found.rel_l2, found.cosine, found.typical, found.worst_row, found.max_abs, found.mean_abs),
        _coordinate(found.worst_index, shape) if all(shape) else (),
        *found.worst_values,
        found.mismatches,
        decision.limit.typical if decision.limit else None,
        decision.rule,
        [float(f"{error:.3g}") for error in found.token_errors] or None if is_detailed else None,
        failure_of(tensor, decision) if decision.differs else None,
    )

    checks = [
        ReplicatedCheck(side, ranks_of(tensor.layouts[side].copies), decision.replicas_agree.get(side, True))
        for side in tensor.replicas
    ]
    baseline, target = tensor.held
    return TensorComparison(**head, baseline=baseline, target=target, diff=diff, replicated_checks=checks)


def _of_statistics(value: Measurement, reading: Reading, decision: Decision, head: dict[str, Any]) -> Comparison:
    wrong, (target, baseline) = set(wrong_ranks(value, decision) if decision.differs else ()), value.pair.bundles
    copy = next((at for at, (ranks, _) in enumerate(reading.target.copies) if wrong.intersection(ranks)), 0)
    return StatisticsComparison(
        **head,
        baseline=held(baseline, reading.baseline, copy if reading.baseline.words == "rank by rank" else 0),
        target=held(target, reading.target, copy),
        estimate=Estimate(
            reading.worst.error, decision.limit.whole if decision.limit else None, reading.worst.checks_order
        ),
    )


def _as_stored(bundle: Bundle) -> TensorInfo:
    return TensorInfo(
        bundle.entry.shape, bundle.entry.dtype or "", bundle.ranks, "as the first rank stored it", "whole"
    )


def _coordinate(index: int, shape: Shape) -> tuple[int, ...]:
    places = []
    for size in reversed(shape):
        index, place = divmod(index, size)
        places.append(place)
    return tuple(reversed(places))
