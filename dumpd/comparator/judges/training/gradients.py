"""Judges a round's gradients and optimizer state, in the order of the backward pass."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Decisions, Excuse, by_trials
from dumpd.comparator.judges.limits import Limit, fixed_limit, whole_limit
from dumpd.comparator.judges.operations import operation_of
from dumpd.comparator.judges.training.loss_scale import error_at, is_loss_scaled, loss_scale
from dumpd.comparator.judges.training.updates import Updates
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.model.regexes import found_in, is_whole_of
from dumpd.core.wording import listing
from dumpd.store.format.records import OWN_SUFFIX, Entry

_SHARP_SCORES = Excuse(
    "different, but attention's scores are so large that the error they were given can do that. "
    "Run both in float32, and compare the first step",
    "impossible",
    is_noise=True,
)
_VALUE_UNDECIDED = Excuse("different, but its tensor could not be compared either")
_AFTER_A_TIE = Excuse(
    "different, but a near-tie sent a token to another expert, which changes it. Run both in float32", "impossible"
)
_SUMS_OVER_THE_BATCH = Excuse(
    "different, but a batch's sequences share its tensor, so it sums over them, and the runs batched them differently. "
    "Leave it out",
    "impossible",
)
_GAIN = 4
"""How many times the worst error before it a gradient may have. Clean runs of pretrained models reach 2.5."""
_STATE_GAIN = 2
"""Optimizers keep squares, which have twice the relative error."""
_NEGLIGIBLE = 0.02
_ALWAYS_WRONG = 0.75
_NO_CHECK = Excuse(
    "far apart, but the errors before it can do that, and a bug cannot be told from them. Run both in float32",
    "impossible",
    is_noise=True,
)
_MOST_ERROR = 0.45
"""A doubled gradient has an error of 0.5."""


class GradientRound:
    """Holds each gradient to a few times the worst error before it, in the forward pass or the backward pass."""

    def __init__(self, context: Context, updates: Updates, flow: Dataflow, decisions: Decisions, round: Round) -> None:
        self._precision, self._updates, self._flow, self._round = context.precision, updates, flow, round
        self._forward = dict(decisions)
        self._backward = [each for each in flow.measurements if each.entry.is_backward]
        self._by_name = {(each.entry.name, each.entry.call): found for each, found in decisions.items()}
        self._activations: str | None = None
        for value, decision in decisions.items():
            if value.tensor and decision.limit and decision.is_measured_alike:
                self._activations = self._precision.carried(self._activations, decision.limit.dtype)
        # An optimizer's state, and an accumulated gradient, hold the errors of earlier steps.
        self._noise = max(_forward_noise(decisions), updates.noise)
        self.worst = 0.0
        """Among the gradients that have agreed."""
        self._scale: float | None = None
        self._sizes = _neighbours_sizes(self._backward)
        self._negligible: set[str] = set()
        self._may_be_scaled = is_loss_scaled(self._backward, list(decisions), round)
        self._has_differed = False

    def excuse_of_value(self, gradient: Measurement) -> Excuse | None:
        decision = self._by_name.get((gradient.entry.value_name, gradient.entry.call))
        return decision.excuse if decision and gradient.entry.kind == "grad" else None

    def decide(self, value: Measurement, tensor: TensorMeasurement) -> Decision:
        entry, dtype = value.entry, self._precision.of(value.pair, self._activations)
        most = max(fixed_limit(dtype, None).whole, min(_GAIN * max(self._noise, self.worst), _ALWAYS_WRONG))
        limit = whole_limit(dtype, most * (_STATE_GAIN if entry.kind == "optimizer" else 1))
        error, is_explained = self._error_of(value, tensor, limit.whole)
        trials = by_trials(tensor, lambda found: is_explained or limit.accepts(found))
        decision = replace(trials, outcome="differs", limit=limit, is_new=False)
        # An activation's gradient may be summed further on. Nothing comes after a weight's.
        if entry.is_per_weight and tensor.summed_sides and not is_explained:
            decision = replace(decision, fault="unreduced_gradient")
        elif not trials.differs:
            self.worst = max(self.worst, error if error <= limit.whole else 0.0)
            if self._begins_an_unreduced_run(value, limit):
                decision = replace(decision, fault="missing_reduction")
            elif limit.whole >= error > _MOST_ERROR and not is_explained:
                decision = replace(decision, outcome="undecided", excuse=_NO_CHECK)
            else:
                decision = replace(decision, outcome="agrees")
        elif not tensor.figures.mismatches and (excuse := self._excuse(value, limit.whole, error)):
            decision = replace(decision, outcome="undecided", excuse=excuse)
        self._has_differed |= decision.differs
        return decision

    def _error_of(self, value: Measurement, tensor: TensorMeasurement, limit: float) -> tuple[float, bool]:
        """Its error, and whether that is harmless: it is negligible, or differs only by the loss's scale."""
        entry, error = value.entry, tensor.figures.error
        if entry.is_per_weight:
            if entry.kind == "grad" and _is_negligible(tensor, min(limit, _NEGLIGIBLE) * self._sizes[value]):
                self._negligible.add(entry.value_name)
            return error, _weight_of(entry) in self._negligible
        if math.prod(entry.shape) <= 1:  # A loss's own gradient is 1, whatever it is the mean of.
            return error, False
        self._scale = self._scale or loss_scale(value, tensor, limit, may_be_scaled=self._may_be_scaled)
        error = error if self._scale == 1 else error_at(tensor, self._scale)
        return error, self._scale != 1 and error <= limit

    def _excuse(self, value: Measurement, limit: float, error: float) -> Excuse | None:
        entry = value.entry
        maker = entry.module if entry.of == "input" else entry.parent
        if not entry.is_per_weight and limit < error <= self._softmax_noise(maker):
            self.worst = max(self.worst, error)
            return _SHARP_SCORES
        excuses = [each.excuse for each in self._forward.values() if each.excuse]
        if dominated := next((each for each in excuses if each.is_noise and each.cover == "needed"), None):
            return replace(dominated, cover="impossible", is_partial=False)
        if (own := self.excuse_of_value(value)) and not own.is_partial:
            return own if own.is_setup else _VALUE_UNDECIDED
        if self._round.blocks and _is_shared_by_sequences(value, self._round):
            return _SUMS_OVER_THE_BATCH
        tied = (each.entry for each, found in self._forward.items() if found.tokens is not None and not found.differs)
        mixtures = tuple({f"{path}." for each in tied for path in (each.maker, each.parent) if path})
        return _AFTER_A_TIE if entry.name.startswith(mixtures) else None

    def _softmax_noise(self, module: str | None) -> float:
        """What a module's scores could make of their rounding. Its gradients are products of the same."""
        limits = [0.0]
        for value, decision in self._forward.items():
            if value.entry.maker == module and decision.limit and decision.is_measured_alike:
                maker = self._flow.maker_of(value)
                if maker and value.tensor and operation_of(value, maker, self._flow).score_size:
                    limits.append(min(decision.limit.typical, _ALWAYS_WRONG))
        return max(limits)

    def _begins_an_unreduced_run(self, value: Measurement, limit: Limit) -> bool:
        """A backward pass is linear, so ranks' parts go on adding up to the right gradient until they meet a whole."""
        if self._has_differed or not _is_partial(value) or value.entry.name.endswith(OWN_SUFFIX):
            return False
        later = (each for each in self._flow.measurements[self._flow.index[value] :] if each.tensor)
        activations = (each for each in later if each.entry.is_backward and not each.entry.is_per_weight)
        after = next(itertools.dropwhile(lambda each: _is_partial(each) and _is_within(each, limit), activations), None)
        if after is None or after.tensor is None or _is_within(after, limit):
            return False
        return bool(after.tensor.replica_trials or after.tensor.summed_sides)


def unfinished_gradients(context: Context) -> Iterator[str]:
    """Once all rounds have been read."""
    options = context.options
    names = dict.fromkeys(name for side in context.sides for names in side.unfinished.values() for name in names)
    wanted = (name for name in names if not options.filter or found_in(options.filter, name))
    if left_out := [name for name in wanted if not is_whole_of(options.allow_skipped_pattern, name)]:
        yield (
            f"The last step's gradients of weights ({listing(left_out, 2)}) were not compared, since they were still "
            "accumulating. Capture and compare up to a step in which the optimizer runs."
        )


def _is_partial(value: Measurement) -> bool:
    return value.tensor is not None and len(value.tensor.summed_sides) == 1 and not value.entry.is_per_weight


def _is_within(value: Measurement, limit: Limit) -> bool:
    trials = (*value.tensor.trials, *value.tensor.replica_trials) if value.tensor else ()
    return all(limit.accepts(trial.measure) for trial in trials)


def _forward_noise(forward: Decisions) -> float:
    errors = [0.0]
    for value, decision in forward.items():
        if value.tensor and decision.is_measured_alike and value.entry.kind != "param":
            found = value.tensor.figures
            errors += [] if found.exact else [found.error]
            # A token that went to another expert may have any gradient.
            errors += [] if decision.tokens is None else [math.sqrt(len(decision.tokens) / max(1, found.rows)) / 2]
    return max(errors)


def _neighbours_sizes(backward: list[Measurement]) -> dict[Measurement, float]:
    """For each weight's gradient, the size of the largest in its module or, for a bias, among its siblings' too."""

    def places(entry: Entry) -> list[object]:
        return [entry.module, *[(entry.parent, entry.name.removeprefix(entry.module or ""))] * (len(entry.shape) == 1)]

    of_weights = [each for each in backward if each.tensor and each.entry.of == "param"]
    largest: dict[object, float] = {}
    for each in of_weights:
        for place in places(each.entry) if each.entry.kind == "grad" else ():
            largest[place] = max(largest.get(place, 0.0), each.size)
    return {each: max(largest.get(place, 0.0) for place in places(each.entry)) for each in of_weights}


def _is_negligible(tensor: TensorMeasurement, size: float) -> bool:
    """Nothing but rounding in both runs, as the gradient of a bias on attention's keys is."""
    found = tensor.figures
    return not found.mismatches and max(found.size, found.mean_abs) < size


def _is_shared_by_sequences(value: Measurement, round: Round) -> bool:
    """As position embeddings are, which have one row for a whole batch."""
    for bundle, batches in zip(value.pair.bundles, (round.target_batches, round.baseline_batches), strict=False):
        shape = () if bundle.entry.is_per_weight else bundle.entry.shape
        for rows, columns in (batch.grid for batch in batches):
            if rows > 1 and shape[:1] == (1,) and columns in shape[1:] and rows * columns != shape[1]:
                return True
    return False


def _weight_of(entry: Entry) -> str:
    return entry.value_name if entry.kind == "grad" else entry.name.rpartition(".optimizer.")[0]
