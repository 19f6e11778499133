"""Excuses for values that a run computes for fewer tokens than it was given, as a head does for the last ones."""

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.measure.measurement import Measurement
from dumpd.store.format.roles import is_an_address, is_of_head

HEAD_ROWS = Excuse("one run's head was asked for its last tokens only", "exempt", is_partial=True)
RETURNED_STATE = Excuse(
    "a state of each sequence, which the runs share only where both end a step", "exempt", is_partial=True
)
_FEWER_STEPS = Excuse("in some steps only one run has it, or its shapes do not fit", is_partial=True)
_FEWER_ROWS = Excuse(
    "one run has it for fewer tokens than it was given, and the other rows were not compared", is_partial=True
)
_UNRELATED = 4
"""An error that is this many times that of the model's results has not gone into them."""


def for_missing_rows(value: Measurement, flow: Dataflow, round: Round) -> Excuse | None:
    if value.tensor and value.tensor.alignment.lacks_steps:
        return _FEWER_STEPS
    if not (value.tensor and _is_part(value)):
        return None
    if _was_asked_for(value, flow, round) and not _hides_nan(value, round):
        return HEAD_ROWS
    return RETURNED_STATE if value.tensor.alignment.is_per_request else _FEWER_ROWS


def may_be_other_tokens(value: Measurement, flow: Dataflow) -> bool:
    """Whether rows that differ may have been lined up with the wrong tokens.

    A row for each sequence is taken for its last token's, but a pooler reads the first token of each step. That guess
    is doubted only where the difference reaches none of the model's results.
    """
    if not (value.tensor and _is_part(value)):
        return False
    results = [each.tensor.figures for each in flow.measurements if each.tensor and each.entry.is_of_root("output")]
    is_inner = value in flow.call_of and value.is_activation and value.entry.layer_id is None
    is_inner &= not is_of_head(value.entry)  # In a replay the root returns the captured logits, which always agree.
    error = value.tensor.figures.worst_error
    return is_inner and bool(results) and all(_UNRELATED * each.worst_error < error for each in results)


def _is_part(value: Measurement) -> bool:
    return value.tensor is not None and value.tensor.alignment.is_part


def _was_asked_for(value: Measurement, flow: Dataflow, round: Round) -> bool:
    """A module was given these rows alone, and they are those that a token is sampled from."""
    assert value.tensor is not None
    earlier = flow.measurements[: flow.index[value] + 1]
    # What a layer keeps for each sequence says nothing of the head.
    first = next(
        (it for it in earlier if _is_part(it) and it.entry.layer_id is None and not it.entry.is_of_root("input")), value
    )
    batches = (*round.baseline_batches, *round.target_batches)
    is_stated = any(batch.logit_owners is not None for batch in batches)
    # SGLang's head picks the rows itself.
    engines = {bundle.replica.ranks[0].manifest.engine for bundle in first.pair.bundles}
    picks_its_rows = (is_stated or "sglang" in engines) and is_of_head(first.entry)
    if not picks_its_rows and first.entry.kind == "output" and (call := flow.call_of.get(first)):
        is_seen = any(it.is_activation and not it.pair.bundles[0].is_encoders for it in call.inputs) or (
            call.inputs and not flow.unseen_children(call)
        )
        if is_seen or (not flow.is_filtered and call.children):
            return False
    runs = max(sum(len(batch.runs) for batch in side) for side in (round.baseline_batches, round.target_batches))
    if len(value.tensor.figures.tokens) <= runs or is_stated:
        return True
    given = (bundle.entry for each in earlier if each.entry.is_of_root("input") for bundle in each.pair.bundles)
    return any(is_an_address(entry) and type(entry.value) is int and entry.value > 1 for entry in given)


def _hides_nan(value: Measurement, round: Round) -> bool:
    """In the rows that were not compared. Padding may hold anything."""
    is_padded = not all(batch.is_real.all() for batch in (*round.baseline_batches, *round.target_batches))
    if is_padded or not value.entry.is_of_root("output"):
        return False
    return any(np.isnan(shard.array()).any() for bundle in value.pair.bundles for shard in bundle.shards)
