"""Goes through a round in execution order, and decides which differences are rounding."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dumpd.comparator.align.layouts.plans import shape_of
from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judging.backward import BackwardJudge
from dumpd.comparator.judging.calibration import Calibration
from dumpd.comparator.judging.leaning import suspect_leaning
from dumpd.comparator.judging.limits import Given, tolerance_for
from dumpd.comparator.judging.lineage import Origin, Tree, maker_of, origins_of
from dumpd.comparator.judging.noise import NONE, Noise, after_cancelling, noise_of, of_some_tokens, worst_of
from dumpd.comparator.judging.precision import Precision
from dumpd.comparator.judging.ties import Choice, choices_in, hidden_ties
from dumpd.comparator.judging.tolerance import Tolerance, rounding, without_inputs
from dumpd.comparator.judging.updates import Updates
from dumpd.comparator.measure.selection import is_a_setting
from dumpd.comparator.measure.tensors import Finding
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.results import Result
from dumpd.store.dtypes import Array

_MIN_WIDTH = 16
"""The relative error of fewer features is too erratic to follow from module to module."""
_MIN_ROWS, _MIN_SCORES, _NARROW_GAIN = 8, 4, 1.25
_ATTENTION_ROUNDINGS = 1.5
"""Some kernels also round the scores and the probabilities."""
_COARSE = 1e-4
_SWAMPED = (
    "far apart, but attention's scores are so large that rounding alone can do that, and a bug cannot be told from it. "
    "Run both in float32"
)
_NEW_CAUSE = 4
"""How many times what its differing inputs explain a tensor's error must be, for it to be a cause of its own."""


class Judge:
    def __init__(self, sides: tuple[Side, Side], noise: Calibration, *, is_filtered: bool, is_replay: bool) -> None:
        """In a replay every module starts from the captured values, and so inherits no error."""
        self.tree = Tree(*sides, is_filtered=is_filtered)
        self.precision = Precision(*sides)
        self.updates = Updates(is_filtered=is_filtered)
        self.backward = BackwardJudge(self.precision, self.updates)
        self.calibration = noise
        self.is_replay = is_replay
        self.cached: dict[str | None, Noise] = {}
        """What each attention module has kept of earlier steps."""

    def judge(self, results: Sequence[Result], round: Round, *, is_noise: bool = False) -> None:
        """`is_noise` says that the target is known to be clean, and that a calibration will learn from the results."""
        self.updates.begin(results, round)
        _RoundJudge(self, results, round, is_noise).run()


class _RoundJudge:
    def __init__(self, judge: Judge, results: Sequence[Result], round: Round, is_noise: bool) -> None:
        self._judge, self._results, self._round, self._is_noise = judge, results, round, is_noise
        self._token_count = round.token_count
        self._count = round.target_batches[0].tokens_in_step if round.target_batches else 0
        self._continues = any(each.position[each.is_real].all() for each in round.target_batches)
        self._noise: dict[Result, Noise] = {}
        self._choices: dict[Result, Choice] = {}
        self._ties: dict[str | None, Noise] = {}
        self._passed, self._passed_whole = NONE, 0.0
        """The worst among the tensors that agree."""
        self._has_failures = self._is_swamped = False
        self._activations: str | None = None

    def run(self) -> None:
        origins, first_places = origins_of(self._results, self._judge.tree), dict[Finding, Result]()
        for result, choice in choices_in(self._results):
            self._choices[result], maker = choice, maker_of(result.pair.entry)
            if not choice.scores.has_failed:
                self._ties[maker] = worst_of((self._ties.get(maker, NONE), self._anything_for(choice.ties)))
        for result in self._results:
            result.origin, self._noise[result] = origins[result], NONE
            if (finding := result.finding) is None:
                continue
            if (first := first_places.setdefault(finding, result)) is result:
                self._decide(result, finding, origins[result])
            else:
                self._noise[result], result.is_new = self._noise[first], False
            result.settle()
            if first.is_swamped:
                result.revise("skipped", _SWAMPED)

    def _decide(self, result: Result, finding: Finding, origin: Origin) -> None:
        entry, found = result.pair.entry, finding.worst.measure
        dtype = self._judge.precision.of(result.pair, self._activations)
        noise = self._noise[result] = noise_of([trial.measure for trial in finding.trials], self._count)
        if choice := self._choices.get(result):
            finding.is_tie = not len(choice.changed) and choice.scores.record.status != "failed"
            result.ties = choice.ties
        siblings = (each for other, each in self._choices.items() if maker_of(other.pair.entry) == maker_of(entry))
        result.rerouted = next((each for each in siblings if len(each.changed) and each.scores is not result), None)
        if found.exact or finding.tolerance.predicate or dtype is None:
            result.is_new = not any(each.has_failed for each in origin.sources)
        elif entry.kind == "param":
            limit = rounding(dtype) / (
                64 if self._judge.precision.is_alike and not self._judge.precision.is_training else 1
            )
            tolerance = self._judge.updates.tolerance_of(result, finding, Tolerance(dtype, limit, 2 * limit))
            finding.tolerance = finding.replica_tolerance = tolerance
        else:
            self._weigh(result, finding, origin, dtype)
        self._has_failures |= not finding.passed
        is_trained = entry.kind == "param" and bool(self._judge.updates.noise)
        if finding.passed and entry.kind != "manual" and not (found.exact or is_trained):
            self._passed = worst_of((self._passed, noise.forgetting_tokens()))
            self._passed_whole = max(self._passed_whole, found.error)
            # A coarse tensor that both runs rounded alike has added no noise.
            if noise.worst:
                self._activations = self._judge.precision.carried(self._activations, dtype)

    def _weigh(self, result: Result, finding: Finding, origin: Origin, dtype: str) -> None:
        found, given = finding.worst.measure, self._given(result, finding, origin, dtype)
        finding.tolerance = self._tolerance(finding, given)
        if not finding.agrees and (ties := self._hidden_ties(finding, origin)) is not None:
            result.ties, self._ties[maker_of(result.pair.entry)] = ties, self._anything_for(ties)
            given = self._given(result, finding, origin, dtype)
            finding.tolerance = self._tolerance(finding, given)
        result.inherited = math.hypot(given.inherited.typical, given.rounding)
        if self._is_noise:
            result.token_excess = float(tolerance_for(given, found).token_excess(found).max())
        explained = finding.tolerance if finding.agrees else tolerance_for(given, found, has_ceiling=False)
        may_swamp = self._is_swamped or (
            origin.kind == "attention" and given.rounding > _COARSE and not self._has_failures
        )
        if may_swamp and not finding.agrees and all(explained.accepts(trial.measure) for trial in finding.trials):
            finding.tolerance = finding.replica_tolerance = explained
            result.is_swamped = self._is_swamped = True
            return
        if self._has_failures and not finding.agrees:
            result.is_new = explained.excess(found) > _NEW_CAUSE and not (
                found.mismatches and given.inherited.worst >= 1
            )
        if not self._judge.is_replay and any(each.has_failed for each in origin.sources):
            result.is_new &= not finding.agrees
            # What differs because its inputs do is still a difference. It passes once it is back among the noise.
            usual = replace(given, inherited=worst_of((self._passed, *self._ties.values())).scaled(0.5))
            finding.tolerance = self._tolerance(finding, usual)
        elif finding.agrees:
            sources = [] if self._judge.is_replay else [(each.finding, self._noise[each]) for each in origin.sources]
            has_same_weights = self._judge.is_replay or self._judge.precision.is_alike
            if not self._judge.updates.noise:  # An optimizer's steps do lean.
                finding.leaning = suspect_leaning(finding, given, sources, has_same_weights=has_same_weights)
            # What leans after a bug may well do so because of it.
            result.is_new = self._judge.is_replay or not self._has_failures
        # Replicas compute the same from the same, so they may differ only if what they were given did.
        tensors = [each.finding for each in origin.sources if each.pair.entry.is_tensor]
        were_equal = origin.is_leaf and all(each and not each.has_unequal_replicas for each in tensors)
        is_strict = finding.has_unequal_replicas and were_equal and origin.is_known
        finding.replica_tolerance = (
            self._tolerance(finding, replace(given, inherited=NONE)) if is_strict else finding.tolerance
        )

    def _given(self, result: Result, finding: Finding, origin: Origin, dtype: str) -> Given:
        if any(
            each.record.status != "passed" and not (each.finding or is_a_setting(each.pair.entry))
            for each in origin.sources
        ):
            origin = replace(origin, is_known=False)
        shapes = [shape_of(each.finding.worst.target) for each in origin.sources if each.finding]
        ranks = max(len(layout.copies) for layout in finding.layouts.values())
        # Each step of an all-reduce rounds again.
        own = rounding(dtype, max((shape[-1] for shape in shapes if shape), default=0)) * math.sqrt(
            1 + math.log2(ranks) / 2
        )
        own *= _ATTENTION_ROUNDINGS if origin.kind == "attention" and not origin.passed_on else 1
        by_token = self._noise[result].by_token
        count, seen = 0 if by_token is None else len(by_token), self._judge.calibration.of(result)
        return Given(dtype, own, self._inherited(result, origin), origin, seen, count)

    def _inherited(self, result: Result, origin: Origin) -> Noise:
        maker = maker_of(result.pair.entry)
        noises = [self._judge.precision.from_positions(origin, self._round)]
        drift = self._judge.updates.drift_of(maker, result.finding.worst.measure.size if result.finding else 0.0)
        noises += [Noise(drift, drift, drift)] if drift else []
        noises += [self._ties.get(maker, NONE)] if origin.is_known else self._ties.values()
        if self._judge.is_replay:
            return worst_of(noises)
        noises += (
            self._from(each, result, origin) for each in ([origin.passed_on] if origin.passed_on else origin.sources)
        )
        inherited = worst_of(noises)
        if origin.kind in ("attention", "mixing") and not origin.passed_on:
            earlier = self._judge.cached.get(maker, NONE)
            self._judge.cached[maker] = worst_of((earlier, inherited.forgetting_tokens()))
            return worst_of((inherited, earlier)) if self._continues else inherited
        return inherited

    def _from(self, source: Result, result: Result, origin: Origin) -> Noise:
        """A source's error as it meets the result: larger, where much of the source's value cancels."""
        noise = self._noise[source]
        if not (source.finding and result.finding and noise.worst) or source.finding.worst.measure.exact:
            return noise
        theirs, own = source.finding.worst, result.finding.worst
        if origin.kind == "norm":
            return noise.scaled(theirs.measure.error / (theirs.measure.rel_l2 or math.inf) or 1)
        may_be_a_term = (
            origin.kind == "other" and not origin.is_leaf and shape_of(theirs.target) == shape_of(own.target)
        )
        return after_cancelling(noise, theirs.measure, own.measure) if may_be_a_term else noise

    def _tolerance(self, finding: Finding, given: Given) -> Tolerance:
        found, origin, shape = finding.worst.measure, given.origin, shape_of(finding.worst.target)
        is_image, width = len(shape) > 3 and not found.tokens.size, shape[-1] if shape else 1
        is_known = origin.is_known or given.is_calibrated
        if origin.passed_on or (is_known and width >= _MIN_WIDTH and not is_image):
            return tolerance_for(given, found)
        blind = without_inputs(given.dtype, self._token_count, (self._passed_whole, self._passed.worst))
        if not (is_known or self._ties or self._judge.updates.noise):
            return blind
        followed = tolerance_for(given, found)
        # One such row is erratic, but the median of many is not, nor is an operator that was given equal inputs.
        is_steady = found.rows >= _MIN_ROWS and ((width >= _MIN_SCORES and not is_image) or not given.inherited.worst)
        typical = followed.typical * _NARROW_GAIN if is_known and is_steady else max(followed.typical, blind.typical)
        token = np.maximum(followed.token, blind.token)
        return Tolerance(given.dtype, typical, token if token.ndim else float(token))

    def _hidden_ties(self, finding: Finding, origin: Origin) -> Array | None:
        found = finding.worst.measure
        if not found.tokens.size or found.mismatches or origin.is_leaf or self._choices or self._judge.is_replay:
            return None
        wrong = found.tokens[finding.tolerance.token_excess(found) > 1]
        routers = (each for each in origin.sources if self._noise[each].worst and not each.has_failed)
        return next((ties for each in routers if (ties := hidden_ties(each, wrong)) is not None), None)

    def _anything_for(self, tokens: Array) -> Noise:
        return of_some_tokens(tokens, max(self._count, int(tokens.max()) + 1)) if len(tokens) else NONE
