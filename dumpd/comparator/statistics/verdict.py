"""Runs each round through the judge, names the cause, and says what statistics cannot show."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from dumpd.comparator.align.tokens.coverage import coverage_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.schedule import Schedule
from dumpd.comparator.explain.gaps import Gaps
from dumpd.comparator.explain.remarks import Notes, SetupDifferences
from dumpd.comparator.explain.summary import NOTHING_COMPARED, summary_of
from dumpd.comparator.judging.lineage import maker_of
from dumpd.comparator.measure.selection import Scope
from dumpd.comparator.model.operators import in_any_layer
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Cause, Comparison, DetectionLimit, Error, Location, Status, Summary
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import pair_bundles
from dumpd.comparator.statistics.judge import Judge
from dumpd.comparator.statistics.outcomes import Outcome, outcome_of
from dumpd.comparator.statistics.readings import Known
from dumpd.comparator.statistics.settling import settle
from dumpd.protocol.wording import counted
from dumpd.store.records import OWN_SUFFIX

_SURE = 20
"""How many times its limit an error must be, for a fingerprint to show it nine times in ten."""
_LIMITS = (
    "Only statistics were compared. They show no token, element or pattern, and a difference in a few elements "
    'can be lost in the whole. For those, capture with "mode": "tensors".'
)
_TOO_COARSE = (
    "The runs differ by a relative L2 error of up to about {:.2g}. Rounding in 16 bits can do that, and so can most "
    'bugs: statistics cannot tell them apart. Capture with "mode": "tensors", or say what you accept, as in '
    "--diff-threshold '.*' 'rel_l2 <= 0.1'."
)


class StatisticsTally:
    def __init__(self, sides: tuple[Side, Side], options: Options, noise: Mapping[str, float]) -> None:
        self._sides, self._options = sides, options
        self._judge = Judge(sides, options, noise)
        self._cause: Cause | None = None
        self._earned = False
        self._limits = Counter[float]()
        self._gaps, self._notes = Gaps(), Notes(*sides, options)
        self._setup = SetupDifferences(*sides, is_replay=False)
        self.errors: dict[str, float] = {}
        """For names in any layer, the largest so far."""

    def records_of(self, round: Round) -> Iterator[Comparison]:
        (left, left_errors), (right, right_errors) = map(Side.bundles, self._sides, (round.baseline, round.target))
        for message in map(str, left_errors + right_errors):
            where = Location(round.place.step, round.place.replica.name)
            self._gaps.add(error := Error(name="", location=where, reason=message, errors=[message]))
            yield error
        is_foreign = any(side.is_foreign for side in self._sides)
        scope, known = Scope(pair_bundles(left, right), round, self._options, has_foreign_side=is_foreign), Known()
        outcomes = [outcome_of(pair, round, known) for pair in scope.compared]
        self._judge.judge(outcomes, round)
        settle(outcomes)
        setup = scope.setup + [each.pair for each in outcomes if each.is_setup]
        for pair in setup:
            self._setup.add(pair)
        for remark in scope.remarks:
            self._notes.remark(*remark)
        # Equal inputs show nothing about a model whose result one run lacks.
        lacks_result = any(pair.entry.kind == "output" for pair in setup)
        outcomes = [each for each in outcomes if not each.is_setup]
        for at, outcome in enumerate(outcomes):
            record, pair = outcome.record(round), outcome.pair
            self._note(outcome)
            if record.status == "passed":
                self._earned |= scope.is_selected(pair) and not (lacks_result and pair.entry.is_of_root("input"))
            elif self._is_allowed(record):
                record.allowed = True
                self._notes.remark(f"The verdict overlooks, as allowed, the {record.status} status of", record.name)
            elif record.status != "failed":
                self._gaps.add(record)
            elif self._cause is None:
                self._cause = self._explain(outcome, outcomes[:at], record.location)
            else:
                self._cause.downstream += 1
            yield record

    def summary(self, schedule: Schedule, counts: Counter[Status]) -> Summary:
        options, cause, limit = self._options, self._cause, self._detection_limit()
        notes = [_LIMITS]
        if limit:
            notes.append(
                f"Detection limit: a relative L2 error above {limit.typical:.2g} can show in a typical tensor, and "
                f"above {limit.worst:.2g} in any. One that changes no norm or mean may take {_SURE} times that."
            )
        notes += self._notes.lines()
        problems = [f"{side.label}: {text}" for side in self._sides for text in side.capture.problems]
        coverage, left_out = coverage_of(schedule.aligner, schedule.rounds, schedule.matches, schedule.batches, options)
        (notes if options.common_tokens else problems).extend(left_out)
        problems += self._gaps.lines()
        if self._judge.coarse_error and not cause:
            problems.append(_TOO_COARSE.format(self._judge.coarse_error))
        return summary_of(
            counts,
            [cause] if cause else [],
            problems,
            notes,
            nothing_checked=None if self._earned else NOTHING_COMPARED,
            detection_limit=limit,
            coverage=coverage,
            setup_differences=self._setup.lines(),
        )

    def _note(self, outcome: Outcome) -> None:
        entry = outcome.pair.entry
        self._setup.add_compared(outcome.pair)
        if not outcome.readings:
            return
        if outcome.limit and math.isfinite(outcome.error):
            name = in_any_layer(entry.name)
            self.errors[name] = max(self.errors.get(name, 0.0), outcome.error)
        if outcome.status != "passed":
            return
        if outcome.limit and entry.kind not in ("param", "grad", "optimizer"):
            self._limits[float(f"{outcome.limit:.2g}")] += 1
        if any((figures.non_finite or (0,))[0] for _, figures in outcome.readings[0].target.copies):
            self._notes.remark("Both runs have as many NaN in", entry.name)
        if not outcome.readings[0].worst.checks_order:
            self._notes.remark("Only the tensors after them vouch for the order of the values in", entry.name)

    def _explain(self, first: Outcome, earlier: Sequence[Outcome], where: Location) -> Cause:
        entry, kind = first.pair.entry, first.kind
        module, evidence = maker_of(entry), first.reason or ""
        unchecked = sum(each.status in ("skipped", "errored") for each in earlier)
        if entry.is_of_root("input") or entry.role:
            module, kind, evidence = "", "different_inputs", f"The two runs were not given the same input. {evidence}"
        elif entry.kind == "param":
            kind = "different_weights"
        elif entry.kind in ("grad", "optimizer"):
            own = entry.name + OWN_SUFFIX, entry.call
            is_cleared = any((each.pair.entry.name, each.pair.entry.call) == own for each in earlier)
            is_its_own = entry.is_per_weight or (entry.of == "input" and not is_cleared) or entry.module == ""
            module = entry.module if is_its_own else entry.parent
        if entry.op:
            evidence += f" It first shows in {entry.op.name}, at {entry.op.source}."
        if unchecked:
            evidence += f" It may start earlier: {counted(unchecked, 'tensor')} before it could not be compared."
        elif self._judge.is_filtered:
            evidence += " It may start earlier, in something that the filter left out."
        elif kind in ("different_values", "non_finite"):
            evidence += _earlier_sign(earlier)
        return Cause(module, entry.name, kind, where.step, where.replica, first.ranks, [], [], evidence)

    def _detection_limit(self) -> DetectionLimit | None:
        if not self._limits:
            return None
        left = self._limits.total() / 2
        typical = next(limit for limit in sorted(self._limits) if (left := left - self._limits[limit]) <= 0)
        return DetectionLimit(typical, max(self._limits), math.inf)

    def _is_allowed(self, record: Comparison) -> bool:
        patterns = {"failed": self._options.allow_failed_pattern, "skipped": self._options.allow_skipped_pattern}
        return is_whole_of(patterns.get(record.status), record.name)


def _earlier_sign(earlier: Sequence[Outcome]) -> str:
    """A fingerprint can miss a difference by chance, and that of shards cannot be compared at all."""
    noise, jumped = 0.0, None
    for each in (each for each in earlier if each.limit):
        if each.error > max(5 * noise, (each.limit or 0) / 8):
            jumped = each
        noise = max(noise, each.error)
    if jumped is not None:
        where = jumped.pair.entry.name
        return f" It may start earlier: the error jumps within its limit, to {jumped.error:.2g}, at {where}."
    last = next((each for each in reversed(earlier) if each.limit), None)
    if last is not None and not last.readings[0].worst.checks_order:
        return f" It may start earlier, in the order of the values of a sharded tensor such as {last.pair.entry.name}."
    return " The statistics before it agree."
