"""Judges a tensor by its statistics. It differs only where no clean run could give them, and else is undecided."""

import functools
import math
from collections import defaultdict
from dataclasses import replace

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Excuse, Fault
from dumpd.comparator.judges.fused_code import is_presumed
from dumpd.comparator.judges.input_quantizers import GRID_STEP
from dumpd.comparator.judges.limits import fixed_limit, whole_limit
from dumpd.comparator.judges.operations import operation_of
from dumpd.comparator.judges.partial_sums import UNPROVEN
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.precision import is_coarse, model_rounding, rounding
from dumpd.comparator.measure.statistics.distance import own_rounding
from dumpd.comparator.measure.statistics.readings import Reading
from dumpd.comparator.model.names import in_any_layer
from dumpd.comparator.model.thresholds import Predicate
from dumpd.store.format.dtypes import epsilon
from dumpd.store.format.roles import is_a_setting

_PLAIN_ROUNDINGS = 3
_GROWTH = 4
_JUMP_GAIN = 14
"""Times the worst error so far. A fingerprint's estimate is itself noisy, and clean runs reach 4."""
_SCORE_GAIN = 4
_NEGLIGIBLE = 8


def _in_doubt(words: str) -> Excuse:
    reason = f'different, but {words}, and statistics cannot tell that from a bug. Capture with "mode": "tensors"'
    return Excuse(reason, "impossible", is_noise=True)


_TIE = _in_doubt("a near-tie in a top-k choice may have flipped")
_PADDING = _in_doubt("perhaps only in its padding")
_DRIFT = _in_doubt("the rounding before it can grow to that")
_QUANTIZED = _in_doubt("quantizing activations can take it that far")
_TOO_COARSE = Excuse(
    "apart by what rounding in 16 bits can do, and so can most bugs: statistics cannot tell them apart. Capture with "
    "\"mode\": \"tensors\", or say what you accept, as in --diff-threshold '.*' 'rel_l2 <= 0.1'",
    "impossible",
    is_noise=True,
)
_UNORDERED = Excuse(
    "alike, but its statistics do not show each value's place, being of unlike shards, a mask or huge integers, and "
    'nothing that it feeds vouches for it. Also capture what follows it, or use "mode": "tensors"',
    is_partial=True,
)


class StatisticsJudge:
    """What judging by statistics remembers between rounds, since a cache or the weights carry errors on."""

    def __init__(self, context: Context) -> None:
        self.context, first = context, context.manifests[0] if context.manifests else None
        self.is_set_up_alike = all(
            first and (it.setup, it.size) == (first.setup, first.size) for it in context.manifests
        )
        self.drift = 0.0
        """The worst error among gradients so far. An optimizer turns it into a difference between the weights."""
        self.doubt: Excuse | None = None
        """Why differences prove nothing from here on."""
        self.negligible: set[str] = set()


class StatisticsRound:
    """Decides one round's values by their statistics, in execution order."""

    def __init__(self, judge: StatisticsJudge, flow: Dataflow, round: Round) -> None:
        self._judge, self._context, self._flow, self._round = judge, judge.context, flow, round
        padded = (batch for batch in round.target_batches if not batch.is_real.all())
        self._padding: dict[tuple[int, ...], float] = {batch.grid: 1 - batch.is_real.mean() for batch in padded}
        """Its share of the tokens, by the batch's rows and columns."""
        self._noise, self._has_differed = judge.drift, False
        self._activations: str | None = None
        self._score_size = 0.0
        """Since a fingerprint last showed what mixing tokens has done."""
        self._has_mixed = False
        judge.negligible |= _negligible_weights(flow)

    def decide(self, value: Measurement, reading: Reading, rule: Predicate | None) -> Decision:
        dtype, worst = self._context.precision.of(value.pair, self._activations), reading.worst
        is_plain = self._follow(value)
        limit = self._limit(value, reading, dtype, is_plain) if dtype else 0.0
        decision = Decision(
            "agrees", None, whole_limit(dtype, limit) if dtype and not rule else None, rule.text if rule else None
        )
        is_negligible = value.entry.is_per_weight and _weight_of(value) in self._judge.negligible
        if is_negligible and not worst.is_non_finite:
            return decision
        if accepts(decision, worst.error):
            decision = self._agreeing(value, reading, dtype, decision)
        elif is_presumed(value):  # It will be excused, and says nothing of the values that follow.
            return replace(decision, outcome="differs", is_new=False)
        elif not self._has_differed and not (rule and dtype) and (doubt := self._doubt_about(value, reading, dtype)):
            decision, self._judge.doubt = replace(decision, outcome="undecided", excuse=doubt), doubt
        else:
            decision = replace(decision, outcome="differs", is_new=False)
        self._has_differed |= decision.differs and not is_a_setting(value.entry)
        if worst.checks_order and value.is_activation:
            self._score_size = 0.0
        return decision

    def _follow(self, value: Measurement) -> bool:
        """Whether one operator made it, from inputs that were captured."""
        if (maker := self._flow.maker_of(value)) is None or not value.is_activation:
            return False
        operation = operation_of(value, maker, self._flow)
        self._score_size = max(self._score_size, operation.score_size)
        self._has_mixed |= operation.mixes_units and any(each.is_activation for each in operation.sources)
        return operation.kind in ("affine", "elementwise") and bool(maker.inputs)

    def _limit(self, value: Measurement, reading: Reading, dtype: str, is_plain: bool) -> float:
        entry, clean = value.entry, self._context.calibration.estimates.get(in_any_layer(value.entry.name), 0.0)
        tokens = None if entry.is_per_weight else self._round.token_count
        limit = fixed_limit(dtype, tokens, (self._noise, self._noise)).whole
        # While all has been equal, one operator can only add its own rounding.
        if not self._noise and (entry.kind == "param" or (is_plain and self._judge.is_set_up_alike)):
            limit = min(limit, _PLAIN_ROUNDINGS * rounding(dtype, 2**14))
        # 16 bits allow much in all. But where every module is seen, noise builds up and only a bug jumps.
        if is_coarse(dtype) and self._flow.maker_of(value) and not self._flow.is_filtered:
            limit = min(limit, _JUMP_GAIN * max(self._noise, rounding(dtype), clean) * max(1.0, self._score_size))
        # Optimizers keep squares, which have twice the relative error.
        return max(_GROWTH * _own_rounding(reading), _GROWTH * clean, limit * (2 if entry.kind == "optimizer" else 1))

    def _agreeing(self, value: Measurement, reading: Reading, dtype: str | None, decision: Decision) -> Decision:
        entry, error = value.entry, reading.worst.error
        # Equal tensors' statistics differ a little, if one side's were worked out from stored values.
        is_apart = error > (_own_rounding(reading) if is_coarse(dtype) else 0)
        if is_apart and not self._has_differed:
            self._noise = max(self._noise, error)
            self._activations = self._context.precision.carried(self._activations, dtype)
            self._judge.drift = max(self._judge.drift, error if entry.kind == "grad" else 0.0)
        excuse = None
        if reading.is_partial:
            following = self._next_whole(value)
            if entry.of == "param" or (following and entry.kind != "grad" and self._is_far(following)):
                fault: Fault = "unreduced_gradient" if entry.of == "param" else "missing_reduction"
                return replace(decision, outcome="differs", fault=fault, is_new=False)
            excuse = None if following else UNPROVEN
        elif not reading.worst.checks_order and not is_a_setting(entry):
            is_vouched = entry.of != "param" and entry.kind in ("grad", "param", "op") and self._next_whole(value)
            excuse = None if is_vouched else _UNORDERED
        excuse = _TOO_COARSE if is_apart and is_coarse(dtype) and not decision.rule else excuse
        return replace(decision, outcome="undecided", excuse=excuse) if excuse else decision

    def _next_whole(self, value: Measurement) -> Measurement | None:
        """The next value of its pass whose statistics show each element's place, or that is far off."""
        for at in range(self._flow.index[value] + 1, len(self._flow.measurements)):
            later = self._flow.measurements[at]
            is_in_its_pass = later.entry.is_backward == value.entry.is_backward and not later.entry.is_per_weight
            if not (later.reading and later.is_activation and is_in_its_pass):
                continue
            if self._is_far(later) or (later.reading.worst.checks_order and not later.reading.is_partial):
                return later
        return None

    def _is_far(self, value: Measurement) -> bool:
        near = max(_GROWTH * self._noise, model_rounding(self._context.precision.of(value.pair)))
        return value.reading is not None and value.reading.worst.error > near

    def _doubt_about(self, value: Measurement, reading: Reading, dtype: str | None) -> Excuse | None:
        entry, worst, judge = value.entry, reading.worst, self._judge
        if is_a_setting(entry) and "mask" in (entry.alias or entry.name):
            return None
        if self._padding and not self._outgrows_padding(value, reading):
            # Back ends differ in what they give a row that attends to nothing, and padding may hold any id.
            may_have_mixed = self._score_size or (self._flow.is_filtered and not entry.role)
            may_have_mixed = may_have_mixed or (is_coarse(dtype) and self._has_mixed and not worst.is_non_finite)
            has_other_pads = entry.role and self._round.by_rows().has_equal_ids
            if (may_have_mixed and not judge.is_set_up_alike) or has_other_pads or judge.doubt == _PADDING:
                return _PADDING
        if worst.is_non_finite or entry.role or entry.is_of_root("input"):
            return None
        may_round_apart = self._noise or self._flow.fused or not judge.is_set_up_alike
        if self._context.quantizing_modules and may_round_apart and worst.error <= GRID_STEP:
            return judge.doubt or _QUANTIZED
        if judge.doubt or (not self._noise and judge.is_set_up_alike):
            return judge.doubt
        if self._noise and (dtype is None or (is_coarse(dtype) and self._may_follow_a_choice(value))):
            return _TIE
        # A softmax turns the scores' absolute error into a relative one.
        most = max(_GROWTH * self._noise, _SCORE_GAIN * self._score_size * max(self._noise, rounding(dtype)))
        return _DRIFT if worst.error <= most else None

    def _may_follow_a_choice(self, value: Measurement) -> bool:
        """It is made beside integers that are no positions, or by a module inside a layer that holds experts."""
        nearby = (*self._flow.siblings_of(value), *self._flow.sources_of(value))
        if any(each.entry.kind == "output" and each.reading and not each.is_activation for each in nearby):
            return True
        maker = self._flow.maker_of(value)
        calls = list(maker.lineage())[:2] if maker and value.entry.layer_id is not None else []
        inner = (call for call in calls if call.parent and call.parent.parent and call.parent.parent.parent)
        return any(tree.expert_counts(call.module) for call in inner for tree in self._flow.trees)

    def _outgrows_padding(self, value: Measurement, reading: Reading) -> bool:
        """Whether one run has more NaN and Inf than padding can hold, and the other has not."""
        if (room := self._padding.get(value.entry.shape[:2])) is None or not reading.worst.is_non_finite:
            return False
        ours, theirs = (
            any(sum((each.non_finite or ())[:2]) > room * each.count + 0.5 for _, each in side.copies)
            for side in (reading.baseline, reading.target)
        )
        return ours != theirs


def accepts(decision: Decision, error: float) -> bool:
    """Whether the limit or the rule of a decision allows that estimate."""
    if decision.rule is None or math.isinf(error):
        return error <= (decision.limit.whole if decision.limit else 0.0)
    return _predicate(decision.rule).holds(rel=error * error / 2, rel_l2=error, cosine=1 - error * error / 2)


_predicate = functools.lru_cache(maxsize=64)(Predicate)


def _own_rounding(reading: Reading) -> float:
    return own_rounding(reading.baseline.copies[0][1], reading.target.copies[0][1])


def _negligible_weights(flow: Dataflow) -> set[str]:
    """Those whose gradient is nothing but rounding in both runs, as that of a bias on attention's keys is."""
    sizes = {
        each: max(figures.size for side in (each.reading.baseline, each.reading.target) for _, figures in side.copies)
        for each in flow.measurements
        if each.reading and each.entry.kind == "grad" and each.entry.is_per_weight
    }
    largest: dict[str | None, float] = defaultdict(float)
    for value, size in sizes.items():
        largest[value.entry.module] = max(largest[value.entry.module], size)
    return {
        _weight_of(value)
        for value, size in sizes.items()
        if 0 < size < min(_NEGLIGIBLE * (epsilon(value.entry.dtype or "") or 0), 0.01) * largest[value.entry.module]
    }


def _weight_of(value: Measurement) -> str:
    return value.entry.name.removesuffix(".grad").partition(".optimizer.")[0]
