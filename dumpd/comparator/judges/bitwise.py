"""Judges by bits alone, and tells a module that makes other bits from one that is given them."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.calls import Call
from dumpd.comparator.judges.context import Context
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Decision, Decisions, Excuse, by_trials, undecided
from dumpd.comparator.judges.operations import operation_of
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import counted
from dumpd.store.format.dtypes import Array

_PARTIAL_SUM = Excuse("a sum over ranks, whose bits show only once the model has added it up")
_NEVER = np.iinfo(np.int32).max


class BitwiseJudge:
    """Judges an exact comparison. It remembers tainted tokens between rounds, since a cache carries other bits on."""

    def __init__(self, context: Context) -> None:
        if any(side.capture.holds_only_statistics for side in context.sides):
            raise InvalidValueError('Statistics do not show bits. For exact, capture with "mode": "tensors".')
        self.context, self.has_differed = context, False
        self.tainted_from: dict[str, dict[int, int]] = defaultdict(dict)
        """For each module that mixes tokens, and each sequence: the first position at which it was given other bits."""
        self.begun: set[int] = set()
        """The sequences whose first token was compared."""
        self.given_equal: set[str] = set()
        """The modules that made something from equal bits, for some token at least."""
        self.given_others: set[str] = set()


class BitwiseRound:
    """Decides one round's tensors, in execution order.

    It goes token by token. One module's other bits in a few tokens would otherwise hide every module after it.
    """

    def __init__(self, judge: BitwiseJudge, flow: Dataflow, decisions: Decisions, round: Round) -> None:
        self._judge, self._flow, self._decisions, self._round = judge, flow, decisions, round
        for batch, tokens in (each.side(1) for each in round.by_rows().blocks):
            judge.begun.update(batch.sequence_ids[tokens[batch.position[tokens] == 0]].tolist())

    def decide(self, value: Measurement, tensor: TensorMeasurement) -> Decision:
        if tensor.summed_sides and tensor.is_near and not tensor.is_equal:
            return undecided(_PARTIAL_SUM)
        # A mask or an index is the same in another dtype.
        is_retyped = value.is_activation and tensor.dtypes[0] != tensor.dtypes[1] and not tensor.summed_sides
        decision = by_trials(
            tensor, lambda found: found.is_equal and not (is_retyped or (value.is_activation and found.has_other_bits))
        )
        clean = self._made_from_equal_bits(value, tensor)
        if (maker := self._flow.fused.around(value) or self._flow.maker_of(value)) and value.is_activation:
            (self._judge.given_equal if clean.any() else self._judge.given_others).add(maker.module)
        if not decision.differs:
            return decision
        wrong = _differs_by_token(tensor)
        is_new, numbers = bool((wrong & clean).any()), _tokens_of(tensor)
        tokens = numbers[wrong & clean] if len(numbers) and is_new else None
        evidence = _evidence(tensor, int(wrong.sum()), len(numbers)) if value.is_activation else ""
        is_unsure = is_new and self._has_unseen_cache(value, tokens)
        return replace(decision, evidence=evidence, tokens=tokens, is_new=is_new, has_unseen_cache=is_unsure)

    def learn(self, decision: Decision) -> None:
        self._judge.has_differed |= decision.differs

    def _made_from_equal_bits(self, value: Measurement, tensor: TensorMeasurement) -> Array:
        """For each of its tokens, or once for the whole if it has none."""
        numbers, maker, judge = _tokens_of(tensor), self._flow.maker_of(value), self._judge
        everywhere = np.ones(max(1, len(numbers)), bool)
        if not judge.has_differed:
            return everywhere
        if maker is None or not (maker.inputs or maker.parent is None):
            return ~everywhere
        tainted = self._tainted_tokens(self._flow.sources_of(value))
        if tainted is not None and len(tainted) and not (len(numbers) and self._places):
            tainted = None
        if self._mixes_tokens(value):
            return self._out_of_reach(maker, tainted, numbers) & everywhere
        return ~everywhere if tainted is None else everywhere & ~np.isin(numbers if len(numbers) else -1, tainted)

    def _mixes_tokens(self, value: Measurement) -> bool:
        """In a replay that does not matter, since the reference is given the captured values of all tokens."""
        maker = None if self._judge.context.is_replay else self._flow.maker_of(value)
        return maker is not None and operation_of(value, maker, self._flow).mixes_units

    def _has_unseen_cache(self, value: Measurement, tokens: Array | None) -> bool:
        """Whether all these tokens follow a cached prefix, or steps that were left out."""
        if tokens is None or self._places is None or not self._mixes_tokens(value):
            return False
        names, sequences, _ = self._places
        own = np.unique(sequences[tokens[tokens < len(sequences)]]).tolist()
        return bool(own) and self._judge.begun.isdisjoint(names[at] for at in own)

    def _tainted_tokens(self, sources: list[Measurement]) -> Array | None:
        """The numbers of the tokens in which any source has other bits. None if any token may."""
        found = [np.zeros(0, np.int32)]
        for source in sources:
            decision, tensor = self._decisions[source], source.tensor
            if decision.is_measured_alike or (decision.excuse and decision.excuse.is_setup):
                continue
            if decision.excuse is _PARTIAL_SUM or not (decision.differs or source.is_activation):
                continue
            if self._judge.context.is_replay and decision.differs:  # The reference went on from the captured value.
                continue
            if tensor is None or not len(numbers := _tokens_of(tensor)):
                return None
            found.append(numbers[_differs_by_token(tensor)])
        return np.concatenate(found)

    def _out_of_reach(self, maker: Call, tainted: Array | None, numbers: Array) -> Array:
        """Whether each token comes before all those of its sequence that were tainted, here or in a cache."""
        known = self._judge.tainted_from[maker.module]
        if self._places is None:
            known.update({0: 0} if tainted is None or len(tainted) else {})
            return np.array(not known)
        names, sequences, positions = self._places
        firsts = np.array([known.get(name, _NEVER) for name in names])
        # Every token sees an encoder's, which have the highest numbers.
        if tainted is None or (tainted >= len(sequences)).any():
            tainted = np.arange(len(sequences))
        np.minimum.at(firsts, sequences[tainted], positions[tainted] * self._is_causal)
        known.update((name, first) for name, first in zip(names, firsts.tolist(), strict=True) if first < _NEVER)
        if not len(numbers) or (numbers >= len(sequences)).any():
            return np.array((firsts == _NEVER).all())
        return np.asarray(positions[numbers] < firsts[sequences[numbers]])

    @cached_property
    def _places(self) -> tuple[list[int], Array, Array] | None:
        """The round's sequences, and for each token the index of its own and its position."""
        if not (batches := self._round.target_batches):
            return None
        names, sequences = np.unique(np.concatenate([each.sequence_ids for each in batches]), return_inverse=True)
        return names.tolist(), sequences, np.concatenate([each.position for each in batches])

    @cached_property
    def _is_causal(self) -> bool:
        """A model says so, or shows it by running a sequence in several steps."""
        round, manifests = self._round, self._judge.context.manifests
        is_in_steps = bool(round.blocks) and not all(each.begins_a_sequence for each in round.target_batches)
        is_in_steps |= max(len(round.baseline), len(round.target)) > 1
        return all(each.setup.get("causal", is_in_steps) for each in manifests)


def _tokens_of(tensor: TensorMeasurement) -> Array:
    numbers = [trial.measure.tokens for trial in tensor.trials]
    return numbers[0] if len(numbers) == 1 else np.unique(np.concatenate(numbers))


def _differs_by_token(tensor: TensorMeasurement) -> Array:
    """A dtype and the sign of a zero leave no error, and count against every token."""
    numbers, trials = _tokens_of(tensor), (*tensor.trials, *tensor.replica_trials)
    wrong = np.isin(numbers, np.concatenate([it.measure.tokens[it.measure.token_errors != 0] for it in trials]))
    return wrong if wrong.any() else np.ones(max(1, len(numbers)), bool)


def _evidence(tensor: TensorMeasurement, wrong: int, tokens: int) -> str:
    baseline, target = tensor.dtypes
    if tensor.is_equal and not tensor.replica_trials:
        what = f"it is {baseline} in the baseline and {target} in the target"
        return f"Its values are equal, but {what if baseline != target else 'its zeros or NaNs have other bits'}"
    where = f" in {wrong:,} of {counted(tokens, 'token')}" if tokens else ""
    return f"Its bits differ{where}, with a relative L2 error of {tensor.figures.rel_l2:.2g}"
