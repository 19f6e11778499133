"""Judges a float of the forward pass: it may have the error of what it was made from, times a gain, and no more."""

from dataclasses import replace

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.choices.cutoffs import differs_only_at_the_cutoff
from dumpd.comparator.judges.choices.picks import Choices
from dumpd.comparator.judges.choices.rows import has_tokens
from dumpd.comparator.judges.choices.ties import BEYOND_A_TIE, TIED, Ties
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Decisions, Excuse, by_trials
from dumpd.comparator.judges.excuses import GATHERED
from dumpd.comparator.judges.gains import Gains, by_a_clean_run
from dumpd.comparator.judges.inheritance import History, Inheritance
from dumpd.comparator.judges.inner_rounding import InnerRounding
from dumpd.comparator.judges.input_quantizers import MAY_QUANTIZE_INPUTS, limit_with_quantized_inputs
from dumpd.comparator.judges.limits import MOST_OF_A_TOKEN, MOST_TYPICAL, Limit
from dumpd.comparator.judges.operations import Operation, operation_of
from dumpd.comparator.judges.own_errors import own_error_in_other_rows, own_error_of, size_ratio
from dumpd.comparator.judges.peers import Peers
from dumpd.comparator.judges.training.updates import Updates
from dumpd.comparator.judges.unknown_inputs import UNSEEN_INPUTS, UnknownInputs
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import Measure, median
from dumpd.comparator.measure.precision import is_coarse, rounding
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.store.format.dtypes import Array

_NOISE_DOMINATED = Excuse(
    "far apart, but the rounding before it can do that, and a bug cannot be told from it. Run both in float32",
    is_noise=True,
)
_FAR_IN_A_FEW = replace(_NOISE_DOMINATED, is_partial=True)
_UNSEEN_CHOICE = Excuse(
    "different in a few tokens, for which a choice that was not captured may have flipped. "
    "Run both in float32, or return the chosen indices from a module",
    "impossible",
    is_noise=True,
)
_MAYBE_PADDING = Excuse(
    "different in rows that are padding if its rows are tokens. If they are, say so with override_dims, as in 't h'"
)
_JUMP_IN_FUSED_CODE = Excuse(
    "much further apart after fused code than before it, by a bug or by rounding. Set eager, or run both in float32",
    "impossible",
    is_noise=True,
)
_FAR, _SUM_GAIN = 0.1, 2.5
"""Fused code may have more gain than a sum, since it is unknown. That must not let a large error pass."""
_JUMP, _MANY_ROWS = 2, 8
_MOST_ROUNDINGS = 4096
"""A bug that adds a little in every module must not pass as noise for ever."""
_MOST_QUANTIZED, _MOST_SIZE_RATIO = 0.9, 1.5
"""Four bits can move a value by half. It is then its size that a doubled value would fail by."""
_QUANTIZED_OUTLIER = 4
_NEW_CAUSE = 4


class RoundingJudge:
    """What judging by rounding remembers between rounds, since a cache carries errors on."""

    def __init__(self, context: Context, updates: Updates) -> None:
        self.context, self.updates, self.history, self.gains = context, updates, History(), Gains()
        self.inner_rounding = InnerRounding()
        self.has_begun = self.has_differed = self.has_tied = False


class RoundingRound:
    """Decides one round's floats, in execution order."""

    def __init__(
        self, judge: RoundingJudge, flow: Dataflow, choices: Choices, decisions: Decisions, round: Round
    ) -> None:
        self._judge, self._context, self._flow, self._choices = judge, judge.context, flow, choices
        self._decisions, self._round = decisions, round
        self._inheritance = Inheritance(judge.context, judge.history, judge.updates, flow, decisions, round)
        self._peers, self._ties = Peers(flow, inherits=not judge.context.is_replay), Ties(flow, choices)
        self._has_differed_before = judge.has_differed
        self._unknown = UnknownInputs(flow, judge.context, self._inheritance, round, is_first=not judge.has_begun)
        judge.has_begun = True
        self.activations: str | None = None
        """The coarsest dtype in which the runs have differed so far."""

    def decide(self, value: Measurement, tensor: TensorMeasurement, dtype: str) -> Decision:
        operation = self._operation_of(value)
        limit = self._limit(value, operation, dtype)
        if operation and operation.score_size:
            self._judge.inner_rounding.note(value, tensor)
            if not _is_within(tensor, limit) and self._judge.inner_rounding.is_shown(value):
                limit = self._limit(value, operation, "float8_e4m3fn" if dtype == "bfloat16" else "bfloat16")
        decision = self._decide(value, tensor, operation, limit)
        return (decision.differs and self._if_inputs_are_quantized(value, tensor, operation, limit)) or decision

    def _decide(
        self, value: Measurement, tensor: TensorMeasurement, operation: Operation | None, limit: Limit
    ) -> Decision:
        found = tensor.figures
        excuse = self._inheritance.excuse_of_inputs(value) if operation and operation.is_leaf else None
        is_rerouted = self._has_other_experts(value, operation)
        has_other_rows = is_rerouted or excuse is GATHERED or (excuse and operation and operation.kind == "elementwise")
        if operation and has_other_rows and (fault := own_error_in_other_rows(value, operation, limit, self._flow)):
            return replace(fault, is_new=not self._judge.has_differed)
        if is_rerouted and not (found.mismatches or _is_within(tensor, limit)):
            return Decision("undecided", GATHERED, limit)
        if found.mismatches and differs_only_at_the_cutoff(tensor, limit):
            return Decision("undecided", TIED, limit)
        if found.mismatches or not found.tokens.size:
            return self._against(value, tensor, operation, limit)
        if _is_within(tensor, limit):
            decision = self._against(value, tensor, operation, limit)
            is_far = decision.excuse is _FAR_IN_A_FEW and operation and operation.mixes_units
            return (is_far and self._as_a_later_tie(value, tensor, operation, limit)) or decision
        doubtful = tensor.worst.tokens.doubtful if tensor.worst.tokens else None
        if doubtful is not None and _is_within(tensor, limit.without(doubtful)):
            return Decision("undecided", _MAYBE_PADDING, limit)
        wrong = found.tokens[limit.unit_excess(found) > 1]
        may_choose = operation is None or operation.kind != "handed_on"
        if len(wrong) and may_choose and _is_within(tensor, limit.without(wrong)):
            if (ties := self._ties.find_hidden(value, wrong)) is not None:
                decision = self._against(value, tensor, operation, limit.without(ties))
                return decision if decision.differs else replace(decision, tokens=ties)
            error = limit.expected if operation else rounding(limit.dtype)
            if self._ties.hidden.may_explain(value, wrong, error, has_unknown_inputs=operation is None):
                return Decision("undecided", _UNSEEN_CHOICE, limit)
        return self._against(value, tensor, operation, limit)

    def learn(self, value: Measurement, decision: Decision) -> None:
        """Takes note of the final decision on each value of the forward pass, whichever judge made it."""
        self._inheritance.learn(value, decision)
        self._unknown.learn(value, decision)
        self._judge.has_differed |= decision.differs
        if decision.tokens is not None and not decision.differs:
            self._ties.note(value, decision.tokens)
            self._judge.has_tied = True
        tensor, limit = value.tensor, decision.limit
        if tensor and limit and decision.is_measured_alike and self._flow.first_of(value) is value:
            self._judge.gains.learn(value, limit)
            # A coarse tensor that both runs rounded alike has added no noise.
            if not tensor.is_equal and value.entry.kind != "manual":
                self.activations = self._context.precision.carried(self.activations, limit.dtype)

    def _if_inputs_are_quantized(
        self, value: Measurement, tensor: TensorMeasurement, operation: Operation | None, limit: Limit
    ) -> Decision | None:
        if operation and operation.kind in ("handed_on", "sum"):
            return None
        wider = limit_with_quantized_inputs(value, operation, limit, self._flow, self._context, self._round)
        if wider is None or _is_within(tensor, limit):
            return None
        # The steps may have tipped a choice as well, so ties are looked for again.
        decision = self._decide(value, tensor, operation, wider)
        if decision.differs and not _is_within(tensor, wider):
            return None
        is_settled = decision.differs or self._context.options.quantized
        return decision if is_settled else replace(decision, outcome="undecided", excuse=MAY_QUANTIZE_INPUTS)

    def _as_a_later_tie(
        self, value: Measurement, tensor: TensorMeasurement, operation: Operation | None, limit: Limit
    ) -> Decision | None:
        """An earlier tie can widen a limit so far that the next one is within it, and is not looked for."""
        found = tensor.figures
        far = np.setdiff1d(found.tokens[(found.errors > MOST_OF_A_TOKEN) & limit.is_counted(found)], self._ties.tokens)
        if not len(far) or (ties := self._ties.find_hidden(value, far)) is None:
            return None
        decision = self._against(value, tensor, operation, limit.without(ties))
        return decision if decision.differs else replace(decision, tokens=ties)

    def _has_other_experts(self, value: Measurement, operation: Operation | None) -> bool:
        """Whether a tie has changed which expert each of its gathered rows is for. The rows may well be the same."""
        if operation is None or not operation.is_leaf or has_tokens(value):
            return False
        given = (each for each in operation.sources if not (each.is_activation or has_tokens(each)))
        return any(self._decisions[each].excuse in (TIED, GATHERED) for each in given)

    def _is_gathered(self, value: Measurement, limit: Limit) -> bool:
        """Whether it has no tokens, and follows a tie that has reordered what it was made from."""
        sources = (self._decisions[each].excuse for each in self._flow.sources_of(value))
        return limit.aside is not None and not has_tokens(value) and GATHERED in sources

    def _operation_of(self, value: Measurement) -> Operation | None:
        """None where too little of its maker was captured for its sources to say what error it may have."""
        flow, maker = self._flow, self._flow.maker_of(value)
        if maker is None or (unseen := flow.unseen_children(maker)) > len(maker.children):
            return None
        has_inputs = any(each.is_activation or each.entry.role for each in maker.inputs)
        if flow.is_filtered and not (has_inputs or (maker.inputs and flow.is_leaf(maker))):
            return None
        operation = operation_of(value, maker, flow)
        if operation.kind == "own_code" and flow.fused.around(value) is maker:
            operation = replace(operation, score_size=max(operation.score_size, self._fused_score_size(maker)))
            unseen += flow.fused.may_choose(maker)
        is_incomplete = unseen or any(map(self._inheritance.is_unknown, operation.sources))
        return replace(operation, has_unseen_parts=True) if is_incomplete and operation.mixes_units else operation

    def _fused_score_size(self, maker: Call) -> float:
        """Fused norms may have scaled the queries and keys, by their weights or by one more than those."""
        weights = (each for path in self._flow.fused.children_of(maker) for each in self._context.weights_of(path))
        sizes = sorted(1 + each.size for each in weights if each.name.endswith(".weight"))
        return sizes[-1] * sizes[-2] if len(sizes) > 1 else 0.0

    def _limit(self, value: Measurement, operation: Operation | None, dtype: str) -> Limit:
        aside, clean = self._ties.aside_in(value, operation), self._context.calibration.of(value)
        if operation:
            expected = self._inheritance.limit_for(value, operation, dtype, aside)
            if aside is not None and self._ties.left_to_a_child(value, operation):
                # Code that adds up what experts return spreads no token's error to another.
                expected = replace(expected, mixing=None)
            return self._judge.gains.applied_to(expected, value, operation, self._peers, clean)
        limit = self._unknown.limit_for(value, dtype)
        limit = limit if aside is None else limit.without(aside)
        return by_a_clean_run(limit, clean) if clean and clean.typical > rounding(dtype) / 4 else limit

    def _against(
        self, value: Measurement, tensor: TensorMeasurement, operation: Operation | None, limit: Limit
    ) -> Decision:
        trials = by_trials(tensor, limit.accepts, _for_replicas(operation, limit).accepts)
        wrong, replicas = trials.wrong_trials, trials.replicas_agree
        if trials.differs:
            # Experts that are given their tokens and their picks are judged as a whole, whatever happens inside.
            has_unseen_parts = operation and operation.has_unseen_parts and not self._is_given_its_picks(value)
            if has_unseen_parts and wrong and _is_within(tensor, self._unknown.limit_for(value, limit.dtype)):
                return Decision("undecided", GATHERED if self._is_gathered(value, limit) else UNSEEN_INPUTS, limit)
            is_new = self._is_new(tensor, operation, limit)
            decision = Decision("differs", None, limit, None, wrong, replicas, is_new=is_new)
            for choice in self._choices.behind(value) if wrong else ():
                if len(choice.rerouted) and choice.picks in self._flow.siblings_of(value):
                    return replace(decision, fault="rerouted", tokens=choice.rerouted, evidence=choice.evidence)
            return decision
        if tensor.is_equal:
            return Decision("agrees", None, limit, replicas_agree=replicas)
        # An optimizer's steps do lean.
        is_clear = operation and not (self._inheritance.has_a_doubtful_source(operation) or self._judge.updates.noise)
        if operation and is_clear and (fault := own_error_of(value, operation, limit, self._context)):
            # What leans after a bug may well do so because of it.
            is_new = self._context.is_replay or not self._judge.has_differed
            return replace(fault, replicas_agree=replicas, is_new=is_new)
        if not (operation or self._judge.updates.noise) and (bias := self._unknown.bias_of(value, limit)):
            is_new = not self._judge.has_differed
            return Decision("differs", None, limit, None, (tensor.worst,), replicas, bias=bias, is_new=is_new)
        excuses = [self._if_too_far(value, tensor, trial.measure, limit) for trial in tensor.trials]
        if limit.aside is not None:
            excuses.append(BEYOND_A_TIE if self._ties.is_beyond_a_tie(value, operation, limit) else TIED)
        if operation and self._has_jumped_in_fused_code(value, tensor.figures, operation, limit):
            excuses.append(_JUMP_IN_FUSED_CODE)
        excuses.append(None if operation else self._unknown.excuse_of(value, limit))
        excuse = max(filter(None, excuses), key=lambda each: each.severity, default=None)
        return Decision("undecided" if excuse else "agrees", excuse, limit, replicas_agree=replicas)

    def _has_jumped_in_fused_code(self, value: Measurement, found: Measure, operation: Operation, limit: Limit) -> bool:
        """A sum and a norm only mix the errors before them, so most tokens cannot be much worse than all of those."""
        if operation.joins_modules and _has_jumped(found, limit):
            return True
        if not (operation.is_fused_sum and is_coarse(limit.dtype) and found.rows >= _MANY_ROWS):
            return False
        if self._context.is_replay or self._context.calibration.of(value):
            return False
        return median(found.errors[limit.is_counted(found)]) > _JUMP * max(self._inheritance.agreed[0], limit.expected)

    def _is_given_its_picks(self, value: Measurement) -> bool:
        maker = self._flow.maker_of(value)
        if (
            maker is None
            or value.entry.kind != "output"
            or self._flow.is_filtered
            or not self._choices.has_picks(maker)
        ):
            return False
        return all(
            each.tensor and each.tensor.figures.tokens.size for each in maker.inputs if each.entry.is_tensor
        ) and any(each.tensor and each.tensor.figures.exact for each in maker.inputs)

    def _if_too_far(self, value: Measurement, tensor: TensorMeasurement, found: Measure, limit: Limit) -> Excuse | None:
        """Where a limit is so wide that a doubled value would be within it too, being within it shows nothing."""
        is_quantized, is_rounding_alone = self._context.weights.is_quantized, not self._judge.has_tied
        most = min(MOST_TYPICAL, _MOST_ROUNDINGS * rounding(limit.dtype) if is_rounding_alone else 1)
        if found.worst_error <= most:
            return None
        is_tied = np.isin(found.tokens, self._ties.tokens) if found.tokens.size else np.zeros(len(found.errors), bool)
        errors = found.errors[limit.is_counted(found) & ~is_tied]
        if is_quantized:
            is_whole = (
                median(errors) > _MOST_QUANTIZED or not 1 / _MOST_SIZE_RATIO <= size_ratio(found) <= _MOST_SIZE_RATIO
            )
            is_part = bool((errors > max(MOST_OF_A_TOKEN, _QUANTIZED_OUTLIER * median(errors))).any())
        else:
            is_whole, is_part = median(errors) > most, bool((errors > MOST_OF_A_TOKEN).any())
        if (is_whole or is_part) and (excuse := self._inheritance.excuse_of_inputs(value)):
            return replace(excuse, is_partial=not is_whole)
        if is_whole:
            # What it feeds inherits its error, and so can vouch for it only if that has died down by the end.
            results = [each.tensor for each in self._flow.enclosing_results(value) if each.tensor]
            has_died_down = results and median(self._untied_errors(results[-1].figures)) <= results[-1].near
            return _NOISE_DOMINATED if has_died_down else replace(_NOISE_DOMINATED, cover="impossible")
        if is_part:
            return _FAR_IN_A_FEW
        return TIED if (found.errors[is_tied] > MOST_OF_A_TOKEN).any() else None

    def _untied_errors(self, found: Measure) -> Array:
        """In a step of few tokens, a tied one would be the median."""
        is_tied = np.isin(found.tokens, self._ties.tokens) if found.tokens.size else np.False_
        return np.asarray(found.errors[(found.sizes > 0) & ~is_tied])

    def _is_new(self, tensor: TensorMeasurement, operation: Operation | None, limit: Limit) -> bool:
        is_replay = self._context.is_replay
        if not self._judge.has_differed:
            return True
        if operation is None or (self._has_differed_before and operation.mixes_units and not is_replay):
            return False
        explained = self._inheritance.with_real_errors(limit, operation)
        if tensor.figures.mismatches:
            return all(each.worst < 1 for each in explained.inherited)
        return explained.excess(tensor.figures) > (1 if is_replay else _NEW_CAUSE)


def _for_replicas(operation: Operation | None, limit: Limit) -> Limit:
    """They compute the same from the same, so they may differ only if what they were given did."""
    if operation is None or not operation.is_leaf or limit.aside is not None:
        return limit
    tensors = [each.tensor for each in operation.sources if each.entry.is_tensor]
    were_equal = all(each and not each.replica_trials for each in tensors)
    return replace(limit, inherited=(), mixing=None) if were_equal else limit


def _has_jumped(found: Measure, limit: Limit) -> bool:
    """Whether it is far off, in most tokens or in any one, and by more than a sum would have passed on."""
    if found.median_error > _FAR and limit.median_gain(found) > _SUM_GAIN:
        return True
    return found.worst_error > _FAR and bool((limit.unit_gains(found)[found.errors > _FAR] > _SUM_GAIN).any())


def _is_within(tensor: TensorMeasurement, limit: Limit) -> bool:
    return all(limit.accepts(trial.measure) for trial in tensor.trials)
