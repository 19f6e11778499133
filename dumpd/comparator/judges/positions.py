"""Tells positions that are wrong from positions that are only counted from another start."""

import numpy as np

from dumpd.comparator.align.tokens.rounds import Round
from dumpd.comparator.judges.dataflow import Dataflow
from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import median
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.store.format.dtypes import Array
from dumpd.store.format.roles import last_word, role_by_name

_STANDS_OUT = 3


def is_positions(value: Measurement, flow: Dataflow) -> bool:
    """An embedding is given them under another name."""
    names = (each.entry.alias or each.entry.name for each in flow.places_of(value))
    return any(role_by_name(name) == "positions" and last_word(name) != "cache_position" for name in names)


def is_a_harmless_shift(value: Measurement, flow: Dataflow, round: Round) -> bool:
    """Whether each sequence is shifted by one constant, as rotary models do not mind, and that has cancelled.

    The results must still agree to cover it. This only keeps the positions from being blamed for another fault.
    """
    if value.tensor is None or not round.is_evenly_shifted or (shifts := _shifts_in(round)) is None:
        return False
    if not _is_shifted_by(value.tensor, shifts) or (user := _first_user(flow)) is None:
        return False
    found = user.figures
    if user.is_near or not found.tokens.size:
        return user.is_near
    is_shifted, is_counted = shifts[found.tokens] != 0, found.sizes > 0
    shifted, others = found.errors[is_shifted], found.errors[~is_shifted & is_counted]
    return bool(len(others)) and median(shifted) < _STANDS_OUT * median(others)


def holds_slots(value: Measurement, round: Round) -> bool:
    """Whether it gives each token's place in its own run's cache, which padding on the left shifts."""
    tensor = value.tensor
    if tensor is None or not tensor.figures.exact or (tokens := tensor.worst.tokens) is None or not round.blocks:
        return False
    slots = np.zeros((2, sum(batch.size for batch in round.offsets)), np.int64)
    for block in round.blocks:
        slots[:, block.target_tokens + round.offsets[block.target]] = [
            it.slot[own] for it, own in map(block.side, (0, 1))
        ]
    return all((values == own[tokens.numbers]).all() for values, own in zip(tensor.worst.arrays(), slots, strict=True))


def _shifts_in(round: Round) -> Array | None:
    """For each of the round's tokens, by how much the positions that the model was given differ."""
    found = np.zeros(sum(batch.size for batch in round.offsets), np.int64)
    for block in round.by_rows().blocks:
        if (shifts := block.shifts) is None:
            return None
        found[block.target_tokens + round.offsets[block.target]] = shifts[0]
    return found


def _is_shifted_by(tensor: TensorMeasurement, shifts: Array) -> bool:
    """A child may be given other positions than the model was, and those need not be shifted evenly."""
    for trial in tensor.trials:
        baseline, target = (each.astype(np.int64) for each in trial.arrays())
        expected = shifts[trial.tokens.numbers] if trial.tokens else shifts[np.abs(shifts).argmax()]
        if not (target - baseline == expected).all():
            return False
    return True


def _first_user(flow: Dataflow) -> TensorMeasurement | None:
    """Of the modules with children that are given positions, the result of the first to return."""
    for each, call in flow.call_of.items():
        is_a_user = (call.children or not call.module) and any(is_positions(it, flow) for it in call.inputs)
        if is_a_user and each.entry.kind == "output" and each.tensor:
            return each.tensor
    return None
