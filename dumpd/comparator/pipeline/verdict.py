"""Has each measured round judged, and gathers what the summary needs."""

from collections import Counter
from collections.abc import Iterator

from dumpd.comparator.align.tokens.coverage import Schedule, account_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.explain.blind_spots import RESULT_NAME, blind_spots
from dumpd.comparator.explain.causes import Causes
from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.explain.gaps import Gaps
from dumpd.comparator.explain.inexact import InexactModules
from dumpd.comparator.explain.notes import Notes, SetupDifferences
from dumpd.comparator.explain.results import Result, is_allowed, result_of
from dumpd.comparator.explain.scope import scope_of
from dumpd.comparator.explain.sensitivity import Sensitivity
from dumpd.comparator.explain.summary import NOTHING_COMPARED, summary_of
from dumpd.comparator.explain.weight_order import with_weights
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.coverage import covering_names, is_covered_alone, is_covered_apart, uncovered
from dumpd.comparator.judges.driver import Judge
from dumpd.comparator.judges.excuses import RETURNED_CACHE
from dumpd.comparator.judges.last_rows import HEAD_ROWS, RETURNED_STATE
from dumpd.comparator.judges.training.gradients import unfinished_gradients
from dumpd.comparator.judges.training.updates import UNSEEN_TRAINING
from dumpd.comparator.judges.weights.judge import WeightDecision
from dumpd.comparator.measure.rounds import MeasuredRound
from dumpd.comparator.model.records import Bitwise, Comparison, Error, Location, Skip, Status, Summary
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.pairing.matching import Pair
from dumpd.comparator.ports.port import Lone
from dumpd.core.wording import counted, listing

_ONLY_STATISTICS = (
    "Only statistics were compared. They show no token, element or pattern, and a difference in a few elements "
    'can be lost in the whole. For those, capture with "mode": "tensors".'
)
_LOOKS_ROUNDED = (
    "All the target's weights look like the baseline's, rounded to fewer bits. If that is meant, pass --quantized."
)
_LEFT_OUT = {
    HEAD_ROWS: "logits that one run's head was not asked for",
    RETURNED_CACHE: "the returned cache",
    RETURNED_STATE: "the returned cache",
}


class VerdictBuilder:
    """Turns each measured round into records, in order, and then gives the summary with the verdict."""

    def __init__(self, context: Context, figure_collector: FigureCollector | None = None) -> None:
        self._context, self._options, self._figure_collector = context, context.options, figure_collector
        self._judge, self._causes = Judge(context), Causes(context)
        self._inexact = self._judge.bitwise and InexactModules(self._judge.bitwise)
        self._waiting_weights = dict(context.weights.decisions)
        self._has_a_selected_pass = False
        self._steps: set[int] = set()
        self._left_out: dict[str, None] = {}
        self._bitwise = Bitwise(0, 0)
        self._has_common_rows: dict[str, bool] = {}
        self._gaps, self._sensitivity = Gaps(), Sensitivity(is_quantized=context.weights.is_quantized)
        self._setup, self._notes = SetupDifferences(context), Notes(*context.sides, context.options)

    def records_of(self, measured: MeasuredRound) -> Iterator[Comparison]:
        round = measured.round
        for message in map(str, measured.errors):
            where = Location(round.place.step, round.place.replica.name)
            self._gaps.add(error := Error(name="", location=where, reason=message, errors=[message]))
            yield error
        for remark in measured.selection.remarks:
            self._notes.remark(*remark)
        flow, decisions = self._judge.decide(measured)
        allowed = {each for each, decision in decisions.items() if is_allowed(each, decision, self._options)}
        gaps, is_verbose = uncovered(flow, decisions, allowed), self._options.verbosity == "verbose"
        for pair in measured.apart:
            self._note_apart(pair, measured, is_covered=is_covered_apart(pair, flow, decisions, gaps))
        results, setup = list[Result](), list[Result]()
        for value in flow.measurements:
            excuse, how = decisions[value].excuse, {"is_gap": value in gaps, "is_allowed": value in allowed}
            result = result_of(value, decisions[value], round, **how, is_verbose=is_verbose)
            if excuse and excuse.cover == "needed" and not any(how.values()):
                result.record.covered_by = covering_names(flow.fed_by(value), decisions)
            (setup if excuse and excuse.is_setup and value not in gaps else results).append(result)
            if excuse in _LEFT_OUT:
                self._left_out[_LEFT_OUT[excuse]] = None
        for result in setup:
            self._has_common_rows.update((bundle.entry.name, True) for bundle in result.pair.bundles)
            if (excuse := result.decision.excuse) and excuse != RETURNED_CACHE and result.entry.kind != "grad":
                self._setup.add(result.entry.name, excuse.reason)
        items = with_weights(results, self._wrong_weights(results, round))
        self._causes.add(items, setup, flow, measured)
        if self._inexact:
            self._inexact.add(results, flow)
        for item in items:
            if isinstance(item, Result):
                self._note(item, measured)
            if item.record:
                yield item.record
        by_pair = {each.pair: each for each in flow.measurements} if measured.lone else {}
        for lone in measured.lone:
            fed = [by_pair[each] for each in lone.fed if each in by_pair]
            is_covered = is_covered_alone(fed, decisions, gaps)
            record = self._record_of_lone(lone, round, is_covered=is_covered)
            record.covered_by = covering_names(fed, decisions) if is_covered else []
            yield record
        if self._figure_collector:
            self._figure_collector.add(results, round)

    def summary(self, schedule: Schedule, counts: Counter[Status]) -> Summary:
        context, options, causes = self._context, self._options, self._causes.found
        account = account_of(schedule, options)
        coverage, unpaired = account.coverage, account.gaps
        notes, problems = [*self._leading_notes(), *account.notes], self._capture_problems()
        left_out = [*account.left_out, *self._left_out, *["tied tokens"] * bool(self._sensitivity.tied)]
        if not causes:
            (notes if is_whole_of(options.allow_skipped_pattern, RESULT_NAME) else problems).extend(
                blind_spots(context)
            )
        if options.common_tokens:
            notes += unpaired
        elif unpaired:
            problems += [*unpaired[:-1], f"{unpaired[-1]} To compare only common tokens, pass --common-tokens."]
        if coverage.padding:
            notes.append(f"Padding was not compared: {counted(coverage.padding, 'token')} over both runs.")
        problems += [*self._gaps.lines(), *(() if context.is_replay else unfinished_gradients(context))]
        apart = [name for name, has_rows in self._has_common_rows.items() if not has_rows]
        if apart := [name for name in apart if not is_whole_of(options.allow_skipped_pattern, name)]:
            text = f"The runs hold {counted(len(apart), 'tensor')} for different tokens only: {listing(apart, 3)}."
            (notes if options.common_tokens else problems).append(text)
        advice = " A comparison's filter is a regex over names, such as layers\\.[01]\\." if options.filter else ""
        left_out += ["a padded vocabulary"] * bool(context.port and any(it.has_padding for it in context.port.usages))
        summary = summary_of(
            counts,
            causes,
            problems,
            notes,
            nothing_checked=None if self._has_a_selected_pass else NOTHING_COMPARED + advice,
            detection_limit=self._sensitivity.limit,
            near_ties=self._sensitivity.near_ties,
            coverage=coverage,
            setup_differences=self._setup.lines(causes[0] if causes else None),
            scope=scope_of(context, self._steps, coverage, len(self._sensitivity.tied), left_out),
            bitwise=None if self._is_by_statistics else self._bitwise,
            inexact=self._inexact.found if self._inexact else (),
        )
        summary.detection_note, summary.has_open_sums = self._sensitivity.limit_in_words, self._gaps.has_open_sums
        summary.pairs = context.port.record if context.port else None
        return summary

    def _wrong_weights(self, results: list[Result], round: Round) -> list[WeightDecision]:
        """The weights whose fingerprints differ, returned in their replica's first round.

        A weight that `params` stored is left out, since its own record says more.
        """
        stored = {each.entry.name for each in results if each.entry.kind == "param" and each.is_measured}
        stored = set() if self._context.weights.is_quantized else stored
        decisions = self._waiting_weights.pop(round.place.replica, [])
        wrong = [each for each in decisions if each.outcome == "differs" and each.name not in stored]
        allowed = [each for each in wrong if is_whole_of(self._options.allow_failed_pattern, each.name)]
        for each in allowed:
            self._notes.remark("The verdict overlooks, as allowed, the failed status of", each.name)
        return [each for each in wrong if each not in allowed]

    def _record_of_lone(self, lone: Lone, round: Round, *, is_covered: bool) -> Skip:
        bundle, last_step = lone.pair.bundles[0], round.target[-1].step if len(round.target) > 1 else None
        where = Location(
            round.place.step, round.place.replica.name, bundle.call, bundle.tags, round.baseline_steps, last_step
        )
        name, label = bundle.entry.name, bundle.side.label
        is_allowed = is_whole_of(self._options.allow_skipped_pattern, name)
        record = Skip(
            name=name, location=where, reason=f"only in the {label}: {lone.reason}", allowed=is_covered or is_allowed
        )
        if is_covered:
            self._notes.remark(f"What they feed was checked in place of the {label}'s own", name)
        elif is_allowed:
            self._notes.remark("The verdict overlooks, as allowed, the skipped status of", name)
        else:
            self._gaps.add(record)
        return record

    def _note_apart(self, pair: Pair, measured: MeasuredRound, *, is_covered: bool) -> None:
        name = pair.entry.name
        if pair not in measured.selection.elsewhere:
            self._notes.remark("In some steps the runs have rows for different tokens only, of", name)
        if measured.selection.is_returned_state(pair):
            self._left_out[_LEFT_OUT[RETURNED_STATE]], self._has_common_rows[name] = None, True
        elif not is_covered:
            self._has_common_rows.setdefault(name, False)

    def _note(self, result: Result, measured: MeasuredRound) -> None:
        for bundle in result.pair.bundles:
            self._has_common_rows[bundle.entry.name] = True
        self._steps.update((measured.round.place.step, *(place.step for place in measured.round.target[-1:])))
        self._has_a_selected_pass |= result.record.status == "passed" and measured.selection.is_selected(result.pair)
        self._setup.add_compared(result.pair)
        self._notes.add(result)
        self._sensitivity.add(result, measured.round)
        if result.is_gap:
            self._gaps.add(result.record)
        if result.tensor:
            self._bitwise.total += 1
            self._bitwise.equal += result.tensor.has_equal_bits

    @property
    def _is_by_statistics(self) -> bool:
        return any(side.capture.holds_only_statistics for side in self._context.sides)

    def _capture_problems(self) -> list[str]:
        return [f"{side.label}: {text}" for side in self._context.sides for text in side.capture.problems]

    def _leading_notes(self) -> Iterator[str]:
        context, causes = self._context, self._causes.found
        yield from context.port.notes if context.port else ()
        yield from [_LOOKS_ROUNDED] * context.weights.looks_rounded
        yield from [_ONLY_STATISTICS] * self._is_by_statistics
        yield from self._inexact.notes() if self._inexact else ()
        yield from (*self._sensitivity.lines(), *context.weights.notes, *self._notes.lines())
        if context.noise is not None and not (context.noise.has_noise or context.is_replay):
            yield "The noise capture equals the baseline bit for bit, so it calibrated nothing."
        follows_training = any(each.settings.get("grads") or each.settings.get("params") for each in context.manifests)
        if causes and causes[0].step and context.precision.is_training and not (follows_training or context.is_replay):
            yield UNSEEN_TRAINING
