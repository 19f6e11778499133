"""Goes through a round in execution order, and has the right judge decide each measurement, once."""

from dataclasses import replace
from functools import cached_property

from dumpd.comparator.judges import shards
from dumpd.comparator.judges.bitwise import BitwiseJudge, BitwiseRound
from dumpd.comparator.judges.choices.flips import FlipCount
from dumpd.comparator.judges.choices.picks import Choices
from dumpd.comparator.judges.choices.ties import TIED
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import AGREES, Decision, Decisions, Excuse, by_trials, undecided
from dumpd.comparator.judges.excuses import FUSED, Excuses
from dumpd.comparator.judges.partial_sums import as_a_partial_sum
from dumpd.comparator.judges.rounding import RoundingJudge, RoundingRound
from dumpd.comparator.judges.statistics import StatisticsJudge, StatisticsRound
from dumpd.comparator.judges.threshold import NO_RULE, Thresholds, by_rule
from dumpd.comparator.judges.training.gradients import GradientRound
from dumpd.comparator.judges.training.updates import Updates
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.rounds import MeasuredRound
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.core.errors import InvalidValueError

_REORDERED = Excuse("the same picks in another order", is_partial=True)
_UNSHOWN = Excuse(
    "different in a few tokens, and no captured scores show that those were near-ties. Run both in float32",
    is_partial=True,
)


class Judge:
    """Decides every value of a comparison, round by round. It serves tensors, statistics and replay alike."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.thresholds = Thresholds(context.options.diff_threshold or [])
        self.updates = Updates(context)
        self.bitwise = BitwiseJudge(context) if context.options.exact else None
        self.rounding, self.statistics, self.flips = (
            RoundingJudge(context, self.updates),
            StatisticsJudge(context),
            FlipCount(),
        )
        by_statistics = any(side.capture.holds_only_statistics for side in context.sides)
        if by_statistics and any("_abs" in rule.text for _, rule in self.thresholds.rules):
            raise InvalidValueError("Statistics do not show max_abs or mean_abs. Use rel, rel_l2 or cosine.")

    def decide(self, measured: MeasuredRound) -> tuple[Dataflow, Decisions]:
        trees = [side.tree for side in self.context.sides]
        flow = Dataflow(measured.measurements, trees, is_filtered=self.context.is_filtered)
        return flow, _Round(self, measured, flow).run()


class _Round:
    """Decides the forward pass of one round, and then its backward pass."""

    def __init__(self, judge: Judge, measured: MeasuredRound, flow: Dataflow) -> None:
        self._judge, self._flow, self._round = judge, flow, measured.round
        self._decisions: Decisions = {}
        self._choices = Choices(flow, judge.context, judge.flips)
        self._excuses = Excuses(measured, flow, self._choices, judge.context)
        self._rounding = RoundingRound(judge.rounding, flow, self._choices, self._decisions, self._round)
        self._statistics = StatisticsRound(judge.statistics, flow, self._round)
        self._bitwise = judge.bitwise and BitwiseRound(judge.bitwise, flow, self._decisions, self._round)
        self._has_differed = False

    def run(self) -> Decisions:
        updates, values = self._judge.updates, self._flow.measurements
        updates.begin(self._round)
        for value in (each for each in values if not each.entry.is_backward):
            self._decisions[value] = decision = self._decide(value)
            self._rounding.learn(value, decision)
            updates.learn(value, decision)
            self._has_differed |= decision.differs
        if backward := [each for each in values if each.entry.is_backward]:
            gradients = self._gradients
            for value in backward:
                self._decisions[value] = self._decide(value)
            updates.note_gradients(backward, gradients.worst)
        return self._decisions

    @cached_property
    def _gradients(self) -> GradientRound:
        return GradientRound(self._judge.context, self._judge.updates, self._flow, self._decisions, self._round)

    def _decide(self, value: Measurement) -> Decision:
        if obstacle := value.obstacle:
            if value.entry.is_backward and (excuse := self._gradients.excuse_of_value(value)) and excuse.is_setup:
                return undecided(excuse)
            excuse = self._excuses.for_obstacle(value, obstacle)
            is_unexplained = obstacle.kind in ("misshapen", "unaligned") and excuse.reason == obstacle.text
            if is_unexplained and (words := shards.unlike_replicas(value, self._round)):
                return Decision("differs", fault="unlike_replicas", evidence=words, is_new=False)
            return undecided(excuse)
        decision = self._by_its_figures(value)
        if decision.differs:
            excuse = self._excuses.for_difference(value, decision) or self._judge.updates.for_drift(value, decision)
        else:
            own = decision.excuse and self._excuses.for_doubt(value, decision.excuse)
            excuses = [*filter(None, [own]), *self._excuses.for_agreement(value)]
            excuse = max(excuses, key=lambda each: each.severity, default=None)
        if excuse is not decision.excuse:
            ties = None if self._bitwise else decision.tokens
            decision = replace(decision, outcome="undecided", excuse=excuse, tokens=ties)
        if self._bitwise:
            self._bitwise.learn(decision)
        return decision

    def _by_its_figures(self, value: Measurement) -> Decision:
        if value.unequal_values is not None:
            return Decision("differs", is_new=not self._has_differed) if value.unequal_values else AGREES
        thresholds, rule = self._judge.thresholds, self._judge.thresholds.rule_for(value)
        if thresholds.rules and rule is None:
            return undecided(Excuse(NO_RULE, "impossible"))
        if value.reading:
            return self._statistics.decide(value, value.reading, rule)
        tensor, dtype = value.tensor, self._judge.context.precision.of(value.pair, self._rounding.activations)
        assert tensor is not None
        if not (rule or value.entry.is_backward) and (repeated := self._as_before(value)):
            return repeated
        if self._bitwise:
            decision = self._bitwise.decide(value, tensor)
        elif dtype is None or tensor.figures.exact:
            decision = self._exactly(value, tensor)
        elif rule:
            decision = by_rule(tensor, rule, dtype, self._round.token_count)
            decision = replace(decision, is_new=not self._has_differed)
        elif value.entry.is_backward:
            decision = self._gradients.decide(value, tensor)
        elif value.entry.kind == "param":
            decision = self._judge.updates.decide(value, tensor, dtype)
        else:
            decision = self._rounding.decide(value, tensor, dtype)
        if tensor.summed_sides and not value.entry.is_backward:
            return as_a_partial_sum(value, decision, self._flow, is_first=not self._has_differed)
        return decision

    def _as_before(self, value: Measurement) -> Decision | None:
        """Repeats the decision on a tensor that both runs pass on as it is.

        One that was excused is judged anew when it leaves the call, which has to agree in spite of it.
        """
        if (before := self._flow.previous_place_of(value)) is None or before not in self._decisions:
            return None
        if (decision := self._decisions[before]).excuse == FUSED:  # That doubts its name there, and not its values.
            return None
        if decision.excuse and not (
            decision.excuse.is_noise or decision.is_measured_alike or value.entry.kind == "input"
        ):
            return None
        return (
            replace(decision, is_new=False, tokens=None)
            if decision.differs or decision.tokens is not None
            else decision
        )

    def _exactly(self, value: Measurement, tensor: TensorMeasurement) -> Decision:
        if not (decision := by_trials(tensor, lambda found: found.is_equal)).differs:
            return decision
        decision = replace(decision, is_new=not self._has_differed)
        if (choice := self._choices.of(value)) is None:
            return decision
        if len(choice.rerouted):
            return replace(decision, fault="rerouted", tokens=choice.rerouted, evidence=choice.evidence)
        # What feeds nothing in its step, as a sampled token does, has no later value to vouch for it.
        is_result = value in self._flow.call_of and not (self._flow.fed_by(value) or self._flow.is_filtered)
        is_result |= any(each.entry.is_of_root("output") for each in self._flow.places_of(value))
        if is_result and not choice.is_shown and self._is_made_from_equal_bits(value):
            return decision
        excuse = TIED if choice.is_shown else _REORDERED if len(choice.reordered) else _UNSHOWN if is_result else TIED
        return Decision("undecided", excuse, tokens=choice.ties if len(choice.ties) else None)

    def _is_made_from_equal_bits(self, value: Measurement) -> bool:
        """Whether a module without weights or children made it from floats that are the same in both runs."""
        maker, given = self._flow.maker_of(value), [it for it in self._flow.sources_of(value) if it.is_activation]
        if not (maker and given and self._flow.is_leaf(maker)) or any(
            it.weights_of(value.entry) for it in self._flow.trees
        ):
            return False
        return all(each.tensor and each.tensor.has_equal_bits for each in given)
