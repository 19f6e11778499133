"""One pair's outcome, before and after it is judged."""

from dataclasses import dataclass, field
from typing import Any

from dumpd.comparator.align.layouts.meshes import UnalignedError
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.measure.selection import opaque_result
from dumpd.comparator.measure.values import differing_values, value_of
from dumpd.comparator.model.records import (
    CauseKind,
    Comparison,
    Error,
    Estimate,
    Location,
    Skip,
    StatisticsComparison,
    Status,
    ValueComparison,
)
from dumpd.comparator.model.regexes import SlowRegexError
from dumpd.comparator.pairing.matching import Pair
from dumpd.comparator.statistics.readings import Known, Reading, held, readings
from dumpd.errors import DumpdError
from dumpd.protocol.wording import shortened

_BATCHED_APART = (
    "batched differently in the two runs, and statistics cannot be cut by token. "
    'Send both the same batches, or capture with "mode": "tensors"'
)


@dataclass(eq=False)
class Outcome:
    pair: Pair
    status: Status = "passed"
    reason: str | None = None
    readings: list[Reading] = field(default_factory=list)
    """Once it is judged, the one that was taken comes first."""
    limit: float | None = None
    kind: CauseKind = "different_values"
    ranks: list[int] = field(default_factory=list)
    """The target's ranks that differ."""
    is_setup: bool = False

    @property
    def error(self) -> float:
        return self.readings[0].worst.error if self.readings else 0.0

    def revise(self, status: Status, reason: str) -> None:
        self.status, self.reason = status, reason

    def record(self, round: Round) -> Comparison:
        bundle, steps = self.pair.bundles[0], [each.step for each in round.baseline]
        place = Location(round.place.step, round.place.replica.name, bundle.call, bundle.tags, steps)
        head: dict[str, Any] = {"name": bundle.entry.name, "location": place, "reason": self.reason}
        if self.status == "errored":
            return Error(**head, errors=[self.reason or ""])
        if self.status == "skipped" and not self.readings:
            return Skip(**head)
        target, baseline = self.pair.bundles
        if not self.readings:
            values = {"baseline_value": value_of(baseline.entry), "target_value": value_of(target.entry)}
            return ValueComparison(**head, **values, status=self.status, values_equal=self.status == "passed")
        reading = self.readings[0]
        copy = next((at for at, (ranks, _) in enumerate(reading.target.copies) if set(ranks) & set(self.ranks)), 0)
        return StatisticsComparison(
            **head,
            status=self.status,
            baseline=held(baseline, reading.baseline, copy if reading.baseline.words == "rank by rank" else 0),
            target=held(target, reading.target, copy),
            estimate=Estimate(self.error, self.limit, reading.worst.checks_order),
        )


def outcome_of(pair: Pair, round: Round, known: Known) -> Outcome:
    try:
        return _measured(pair, round, known)
    except UnalignedError as error:
        return Outcome(pair, "skipped", str(error))
    except SlowRegexError:
        raise
    except Exception as error:  # One bad tensor must not stop the rest.
        return Outcome(pair, "errored", str(error) if isinstance(error, DumpdError) else f"it failed with {error!r}")


def _measured(pair: Pair, round: Round, known: Known) -> Outcome:
    baseline, target = pair.baseline, pair.target
    shards = [shard for bundle in pair.bundles for shard in bundle.shards]
    if dropped := next((shard.entry.dropped for shard in shards if shard.entry.dropped), None):
        raise UnalignedError(f"dropped: {dropped}")
    if baseline is None or target is None:
        raise UnalignedError(f"only in the {'target' if baseline is None else 'baseline'}")
    if opaque := opaque_result(pair):
        raise UnalignedError(f"a {opaque}, which dumpd cannot look into. Return a tuple, a dict or a dataclass")
    if round.blocks:
        raise UnalignedError(_BATCHED_APART)
    if baseline.topology == target.topology and baseline.side.splits == target.side.splits:
        for bundle, other in ((baseline, target), (target, baseline)):
            if set(bundle.ranks) - set(other.ranks):
                raise UnalignedError(f"on some ranks only in the {bundle.side.label}")
    if all(shard.entry.is_tensor for shard in shards):
        return Outcome(pair, readings=readings(baseline, target, known))
    if not (differing := differing_values(baseline, target)):
        return Outcome(pair)
    _, left, right = differing[0]
    reason = f"It is {shortened(left)} in the baseline and {shortened(right)} in the target."
    return Outcome(pair, "failed", reason, ranks=[rank for rank, _, _ in differing])
