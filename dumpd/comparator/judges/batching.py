"""Excuses for values that only say how a run was batched, or that one run computes for fewer tokens."""

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.judges.decisions import Excuse
from dumpd.comparator.measure.measurement import Measurement
from dumpd.store.format.roles import is_a_setting, is_an_address, last_word, role_by_name

HEAD_ROWS = Excuse("one run's head was asked for its last tokens only", "exempt", is_partial=True)
_FEWER_ROWS = Excuse(
    "one run has it for fewer tokens than it was given, and the other rows were not compared", is_partial=True
)
_DESCRIBES_THE_BATCH = Excuse("differs with the batch", is_setup=True)
_NAMES_REQUESTS = Excuse("differs with the batch", "exempt", is_setup=True)
_MAY_DEPEND_ON_THE_BATCH = Excuse(
    "different, but it may depend on how tokens are batched, and the runs batched them differently. "
    "Leave it out if it does"
)


def as_setup(value: Measurement, flow: Dataflow, round: Round) -> Excuse | None:
    """The excuse of an argument that differs, or does not line up, only because it describes the batch."""
    entry = value.entry
    if entry.role == "requests" or last_word(entry.alias or entry.name) == "qkv_format":
        return _NAMES_REQUESTS
    if not is_a_setting(entry) or entry.role == "token_ids":
        return None
    if is_positions(value) and _has_rows(value):
        is_harmless = round.blocks and _counts_padding(value, round) and _first_user_is_near(flow)
        return _DESCRIBES_THE_BATCH if is_harmless else None
    if round.blocks:
        return _DESCRIBES_THE_BATCH if is_an_address(entry) or not _has_rows(value) else None
    # Two attention back ends spell one mask differently. Statistics cannot read one as the other.
    entries = [bundle.entry for bundle in value.pair.bundles]
    forms = {(len(each.shape), bool(value.reading) and "float" in (each.dtype or "")) for each in entries}
    is_unlike = len(forms) > 1 or not (value.tensor or value.reading)
    return _DESCRIBES_THE_BATCH if is_an_address(entry) and is_unlike else None


def for_difference(value: Measurement, round: Round) -> Excuse | None:
    is_exposed = round.blocks and not _has_rows(value) and not value.entry.is_per_weight
    return _MAY_DEPEND_ON_THE_BATCH if is_exposed else None


def for_missing_rows(value: Measurement, flow: Dataflow, round: Round) -> Excuse | None:
    if not _is_part(value):
        return None
    return HEAD_ROWS if _was_asked_for(value, flow, round) and not _hides_nan(value, round) else _FEWER_ROWS


def is_positions(value: Measurement) -> bool:
    name = value.entry.alias or value.entry.name
    return role_by_name(name) == "positions" and last_word(name) != "cache_position"


def _has_rows(value: Measurement) -> bool:
    return value.tensor is not None and value.tensor.alignment.tokens is not None


def _is_part(value: Measurement) -> bool:
    return value.tensor is not None and value.tensor.alignment.is_part


def _was_asked_for(value: Measurement, flow: Dataflow, round: Round) -> bool:
    """A module was given these rows alone, and they are those that a token is sampled from."""
    assert value.tensor is not None
    earlier = flow.measurements[: flow.index[value] + 1]
    first = next(filter(_is_part, earlier))
    if first.entry.kind == "output" and (call := flow.call_of.get(first)):
        is_seen = any(each.is_activation for each in call.inputs) or (call.inputs and not flow.unseen_children(call))
        if is_seen or (not flow.is_filtered and call.children):
            return False
    batches = (*round.baseline_batches, *round.target_batches)
    runs = max(sum(len(batch.runs) for batch in side) for side in (round.baseline_batches, round.target_batches))
    if len(value.tensor.figures.tokens) <= runs or any(batch.logit_owners is not None for batch in batches):
        return True
    given = (bundle.entry for each in earlier if each.entry.is_of_root("input") for bundle in each.pair.bundles)
    return any(is_an_address(entry) and type(entry.value) is int and entry.value > 1 for entry in given)


def _hides_nan(value: Measurement, round: Round) -> bool:
    """In the rows that were not compared. Padding may hold anything."""
    is_padded = not all(batch.is_real.all() for batch in (*round.baseline_batches, *round.target_batches))
    if is_padded or not value.entry.is_of_root("output"):
        return False
    return any(np.isnan(shard.array()).any() for bundle in value.pair.bundles for shard in bundle.shards)


def _counts_padding(value: Measurement, round: Round) -> bool:
    """Positions that count left padding are shifted, and rotary models do not mind."""
    assert value.tensor is not None
    blocks = round.blocks
    sides = [(b.baseline, b.baseline_tokens) for b in blocks], [(b.target, b.target_tokens) for b in blocks]
    for values, side in zip(value.tensor.worst.arrays(), sides, strict=True):
        expected = (
            np.concatenate([getattr(batch, key)[tokens] for batch, tokens in side]) for key in ("position", "slot")
        )
        if not any(np.array_equal(values.reshape(-1), each) for each in expected):
            return False
    return True


def _first_user_is_near(flow: Dataflow) -> bool:
    """Of the modules with children that are given positions, the first to return. The shift has cancelled there."""
    for each, call in flow.call_of.items():
        is_a_user = (call.children or not call.module) and any(map(is_positions, call.inputs))
        if is_a_user and each.entry.kind == "output" and each.tensor:
            return each.tensor.is_near
    return False
