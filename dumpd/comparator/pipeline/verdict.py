"""Has each measured round judged, and gathers what the summary needs."""

from collections import Counter
from collections.abc import Iterator

from dumpd.comparator.align.tokens.coverage import coverage_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.align.tokens.schedule import Schedule
from dumpd.comparator.explain.gaps import Gaps
from dumpd.comparator.explain.remarks import Notes, SetupDifferences
from dumpd.comparator.explain.sensitivity import Sensitivity
from dumpd.comparator.explain.summary import NOTHING_COMPARED, summary_of
from dumpd.comparator.judging.backward import is_backward
from dumpd.comparator.judging.batching import mark_settings, settle_batching
from dumpd.comparator.judging.calibration import Calibration
from dumpd.comparator.judging.cause import Causes
from dumpd.comparator.judging.experts import GATHERED, gathered_tensors, mark_routers
from dumpd.comparator.judging.judge import Judge
from dumpd.comparator.judging.local_values import settle_local_values
from dumpd.comparator.judging.operator_results import settle_operators
from dumpd.comparator.judging.partial_sums import settle_partial_sums
from dumpd.comparator.judging.presence import settle_presence
from dumpd.comparator.judging.unprovable_gradients import gradients_of, unfinished_gradients
from dumpd.comparator.judging.updates import UNSEEN_TRAINING
from dumpd.comparator.measure.measured import MeasuredRound
from dumpd.comparator.measure.measured import Progress as Progress
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Comparison, Error, Location, Status, Summary, TensorComparison
from dumpd.comparator.model.regexes import is_whole_of
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.results import Result
from dumpd.protocol.wording import counted, listing


class Tally:
    def __init__(
        self, sides: tuple[Side, Side], options: Options, noise: Calibration | None, *, is_replay: bool
    ) -> None:
        self._sides, self._options, self._noise, self._is_replay = sides, options, noise, is_replay
        manifests = [rank.manifest for side in sides for each in side.replicas for rank in each.ranks]
        is_filtered = bool(options.filter) or any(manifest.settings.get("filter") for manifest in manifests)
        self._judge = Judge(sides, noise or Calibration(), is_filtered=is_filtered, is_replay=is_replay)
        self._causes = Causes(is_filtered=is_filtered, is_replay=is_replay)
        follows_training = any(each.settings.get("grads") or each.settings.get("params") for each in manifests)
        self._may_have_trained_unseen = self._judge.precision.is_training and not (follows_training or is_replay)
        self._earned = False
        self._has_common_rows: dict[str, bool] = {}
        self._gaps, self._sensitivity = Gaps(), Sensitivity()
        self._setup, self._notes = SetupDifferences(*sides, is_replay=is_replay), Notes(*sides, options)

    def as_noise(self, measured: MeasuredRound) -> list[Result]:
        return self._decide(measured.results, measured.round, is_noise=True)

    def records_of(self, measured: MeasuredRound) -> Iterator[Comparison]:
        round, scope = measured.round, measured.scope
        for name in measured.apart:
            self._notes.remark("In some steps the runs have rows for different tokens only, of", name)
            self._has_common_rows.setdefault(name, False)
        self._has_common_rows.update((result.pair.entry.name, True) for result in measured.results)
        for message in map(str, measured.errors):
            where = Location(round.place.step, round.place.replica.name)
            self._gaps.add(error := Error(name="", location=where, reason=message, errors=[message]))
            yield error
        results = self._decide(measured.results, round)
        setup = scope.setup + [
            each.pair for each in measured.results if each.is_setup and each.pair.entry.kind != "grad"
        ]
        self._causes.add(results, setup, round)
        for pair in setup:
            self._setup.add(pair)
        for remark in scope.remarks:
            self._notes.remark(*remark)
        # Equal inputs show nothing about a model whose result one run lacks.
        lacks_result = any(pair.entry.kind == "output" for pair in setup)
        for result in results:
            record, is_idle_input = result.record, lacks_result and result.pair.entry.is_of_root("input")
            self._earned |= record.status == "passed" and not is_idle_input and scope.is_selected(result.pair)
            self._setup.add_compared(result.pair)
            self._notes.add(result)
            self._sensitivity.add(result, round)
            if record.status in ("skipped", "errored") and not record.allowed:
                self._gaps.add(record)
            is_detailed = record.status == "failed" or self._options.verbosity == "verbose"
            if is_detailed and result.finding and isinstance(record, TensorComparison) and record.diff:
                errors_by_token = result.finding.worst.measure.token_errors
                record.diff.per_token_l2 = [float(f"{error:.3g}") for error in errors_by_token] or None
            yield record

    def _decide(self, measured: list[Result], round: Round, *, is_noise: bool = False) -> list[Result]:
        everything = measured
        backward = [result for result in everything if is_backward(result.pair.entry)]
        measured = [result for result in everything if not is_backward(result.pair.entry)]
        mark_settings(measured, round)
        mark_routers(measured)
        gathered = gathered_tensors(measured, round)
        judged = [result for result in measured if not (result.is_setup or result in gathered)]
        self._judge.judge(judged, round, is_noise=is_noise)
        settle_presence(judged, round)
        settle_batching(judged, round)
        judged = [result for result in judged if not result.is_setup]
        settle_partial_sums(judged)
        settle_local_values(judged)
        settle_operators(judged)
        if backward:
            gathered |= gradients_of(gathered, backward)
            for result in gradients_of([each for each in measured if each.is_setup], backward):
                result.is_setup = True
            backward = [result for result in backward if not (result.is_setup or result in gathered)]
            self._judge.backward.judge(backward, judged, round)
            settle_presence(backward, round)
        self._judge.updates.settle_drift(judged + backward)
        for result in judged + backward:
            result.record.allowed = self._is_allowed(result.record)
        for result in (result for result in gathered if result.record.status != "passed"):
            result.revise("skipped", GATHERED)
            result.record.allowed = True
        return [result for result in everything if not result.is_setup]

    def summary(self, schedule: Schedule, counts: Counter[Status]) -> Summary:
        options, causes = self._options, self._causes.found
        notes = [*self._sensitivity.lines(), *self._notes.lines()]
        if self._noise is not None and not (self._noise.has_noise or self._is_replay):
            notes.append("The noise capture equals the baseline bit for bit, so it calibrated nothing.")
        if causes and causes[0].step and self._may_have_trained_unseen:
            notes.append(UNSEEN_TRAINING)
        problems = [f"{side.label}: {text}" for side in self._sides for text in side.capture.problems]
        coverage, left_out = coverage_of(schedule.aligner, schedule.rounds, schedule.matches, schedule.batches, options)
        if options.common_tokens:
            notes += left_out
        elif left_out:
            problems += [*left_out[:-1], f"{left_out[-1]} To compare only common tokens, pass --common-tokens."]
        if coverage.padding:
            notes.append(f"Padding was not compared: {counted(coverage.padding, 'token')} over both runs.")
        problems += [*self._gaps.lines(), *(() if self._is_replay else unfinished_gradients(self._sides, options))]
        apart = [name for name, has_rows in self._has_common_rows.items() if not has_rows]
        if apart := [name for name in apart if not is_whole_of(options.allow_skipped_pattern, name)]:
            text = f"The runs hold {counted(len(apart), 'tensor')} for different tokens only: {listing(apart, 3)}."
            (notes if options.common_tokens else problems).append(text)
        advice = " A comparison's filter is a regex over names, such as layers\\.[01]\\." if options.filter else ""
        return summary_of(
            counts,
            causes,
            problems,
            notes,
            nothing_checked=None if self._earned else NOTHING_COMPARED + advice,
            detection_limit=self._sensitivity.limit,
            near_ties=self._sensitivity.near_ties,
            coverage=coverage,
            setup_differences=self._setup.lines(),
        )

    def _is_allowed(self, record: Comparison) -> bool:
        if record.status == "passed":
            return False
        patterns = {"failed": self._options.allow_failed_pattern, "skipped": self._options.allow_skipped_pattern}
        # SGLang calls two shapes that do not fit a failure.
        is_misshapen = record.status == "skipped" and isinstance(record, TensorComparison) and record.diff is None
        kinds = ("failed", "skipped") if is_misshapen else (record.status,)
        return any(is_whole_of(patterns.get(kind), record.name) for kind in kinds)
