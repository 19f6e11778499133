"""Pairs rows that have been gathered, by their values."""

import numpy as np

from dumpd.comparator.measure.metrics import widened
from dumpd.comparator.measure.tensors import TensorMeasurement
from dumpd.comparator.measure.unmasking import MIN_WIDTH
from dumpd.store.format.dtypes import Array

_FEWEST_ROWS, _SAMPLED_ROWS, _SAMPLED_COLUMNS = 16, 64, 64
_SAME_TOKEN = 0.25


def errors_of_like_rows(source: TensorMeasurement, tensor: TensorMeasurement) -> tuple[Array, Array] | None:
    """For some of the target's rows: the errors of what was given and of what was made. None unless most pair."""
    if any(len(each.trials) > 1 or each.figures.tokens.size or len(each.shape) < 2 for each in (source, tensor)):
        return None
    if source.shape[:-1] != tensor.shape[:-1] or min(source.shape[-1], tensor.shape[-1]) < MIN_WIDTH:
        return None
    given, made = ([_some_columns(side) for side in each.worst.arrays()] for each in (source, tensor))
    # A token goes to several experts, and a prompt may come several times.
    rows = np.unique(given[1], axis=0, return_index=True)[1]
    pairs = []
    for row in rows[:: 1 + len(rows) // _SAMPLED_ROWS]:
        if (least := _errors(given[0], given[1][row]).min()) < _SAME_TOKEN:
            # Any row may be its counterpart, since the module may put them in yet another order.
            pairs.append((least, _errors(made[0], made[1][row]).min()))
    if len(pairs) < max(_FEWEST_ROWS, min(len(rows), _SAMPLED_ROWS) / 4):
        return None
    return np.array(pairs)[:, 0], np.array(pairs)[:, 1]


def errors_of_picked_rows(source: TensorMeasurement, tensor: TensorMeasurement) -> Array | None:
    """If the baseline's rows are all rows of the source: how far each of the target's is from being one of its own."""
    if any(len(each.trials) > 1 or not each.shape or each.figures.exact for each in (source, tensor)):
        return None
    if source.shape[-1] != tensor.shape[-1] or tensor.shape[-1] < MIN_WIDTH:
        return None
    given, made = ([_some_columns(side) for side in each.worst.arrays()] for each in (source, tensor))
    places = [{row.tobytes(): at for at, row in enumerate(side)} for side in given]
    errors = []
    for baseline, target in zip(*made, strict=True):
        # Padding is zero.
        if baseline.any():
            if (at := places[0].get(baseline.tobytes())) is None:
                return None
            errors.append(0.0 if target.tobytes() in places[1] else _errors(given[1][[at]], target)[0])
    return np.array(errors) if errors else None


def _some_columns(array: Array) -> Array:
    return widened(array.reshape(-1, array.shape[-1])[:, :: max(1, array.shape[-1] // _SAMPLED_COLUMNS)])


def _errors(rows: Array, row: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.linalg.norm(rows - row, axis=1) / np.linalg.norm(rows, axis=1), nan=np.inf))
