"""Reads scores and picks as one row for each token or, without tokens, for each index of the first axis."""

import math

import numpy as np

from dumpd.comparator.measure.measurement import Measurement
from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.unmasking import MIN_WIDTH
from dumpd.store.format.dtypes import Array

_DENSE = 0.6

Rows = tuple[Array, Array, Array]
"""Each token's number, and its row in the baseline and in the target."""


def has_tokens(value: Measurement) -> bool:
    return value.tensor is not None and bool(value.tensor.figures.tokens.size)


def row_count(value: Measurement) -> int:
    if value.tensor is None:
        return 0
    return len(value.tensor.figures.tokens) or math.prod(value.tensor.shape[:1])


def width_of(value: Measurement) -> int:
    assert value.tensor is not None
    return math.prod(value.tensor.shape) // max(1, row_count(value))


def rows_of(value: Measurement) -> Rows | None:
    assert value.tensor is not None
    trial = value.tensor.worst
    left, right = trial.arrays()
    if right.dtype.kind == "c" or not right.size:
        return None
    numbers, sides = np.arange(row_count(value)), [np.nan_to_num(widened(it), neginf=-1e300) for it in (left, right)]
    if trial.tokens:
        order = np.argsort(np.broadcast_to(trial.tokens.numbers, right.shape), axis=None, kind="stable")
        numbers, sides = np.unique(trial.tokens.numbers), [each.reshape(-1)[order] for each in sides]
    return numbers, sides[0].reshape(len(numbers), -1), sides[1].reshape(len(numbers), -1)


def shares_of(errors: Array) -> Array:
    """How much each token counts as evidence. Copies of a prompt have the very same errors, and flip together."""
    _, kinds, counts = np.unique(errors, return_inverse=True, return_counts=True)
    # Unrelated tokens are alike too where they are equal in both runs, or zero in one.
    return np.asarray(np.where(np.isin(errors, (0, 1, np.inf)), 1, 1 / counts[kinds]))


def is_dense(value: Measurement) -> bool:
    assert value.tensor is not None
    found = value.tensor.figures
    return bool(np.count_nonzero(found.sample) >= _DENSE * found.sample.size * found.rows / len(found.errors))


def holds_weights_of_picks(value: Measurement) -> bool:
    """Whether it can: it has a few values for each token, or mostly zeros."""
    if (tensor := value.tensor) is None or not len(tensor.figures.errors):
        return False
    return math.prod(tensor.shape) < MIN_WIDTH * len(tensor.figures.errors) or not is_dense(value)
