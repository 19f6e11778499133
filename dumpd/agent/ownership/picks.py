"""The rules for operators that move rows by an index, as a router does.

An index on a device cannot be read without waiting for it. The order of what it picks is then not known.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.ownership.call import OperatorCall
from dumpd.agent.ownership.marks import CONSTANT, OUTSIDE, Flags, Marks, merged, of_requests
from dumpd.agent.staging import peek


def indexed(call: OperatorCall, result: Tensor) -> Marks | None:
    source, indices = call.args[0], _indices_of(call)
    marks, (start, ndim) = call.marks(source), _place_of(indices, source, result.ndim)
    if marks is None or marks.is_constant:  # A table, whose rows are the request's that looks them up.
        keys = [call.broadcast(index, ndim) for index in indices.values()]
        if any(index.dtype is torch.bool for index in indices.values()):
            keys = [key and key.mixed() for key in keys]
        return (found := merged([marks, *keys])) and found.shifted(start)
    if marks.axis is None:
        return marks
    if marks.axis not in indices:
        untouched = [axis for axis in range(source.ndim) if axis not in indices].index(marks.axis)
        known = [key for key in of_requests(map(call.marks, indices.values())) if key is not OUTSIDE]
        return merged([marks.at(untouched + ndim * (untouched >= start)), *(key.mixed() for key in known)])
    if (rows := _rows_named(indices, marks.axis)) is None:
        return None
    picked = marks.foreign[rows].reshape((1,) * (ndim - rows.ndim) + rows.shape)
    axis = next((axis for axis, size in enumerate(picked.shape) if size > 1), None)
    return Marks(_any_but(picked, axis), None if axis is None else start + axis, False, marks.columns)


def gathered(call: OperatorCall, result: Tensor) -> Marks | None:
    source, dim, index = call.args[:3]
    marks, dim = call.marks(source), dim % max(1, source.ndim)
    if marks is None or marks.axis != dim:
        return merged([marks, call.marks(index)])
    rows = index_values(index)
    return None if rows is None else marks._replace(foreign=_any_but(marks.foreign[rows], dim))


def sorted_values(call: OperatorCall, result: Tensor) -> Marks | None:
    """A vector's, as a router sorts its choices of experts. None where they cannot be followed."""
    marks = call.marks(call.args[0])
    if marks is None or marks.axis is None or result.ndim != 1 or result is not call.results[0]:
        return None
    return None if (rows := index_values(call.results[1])) is None else marks._replace(foreign=marks.foreign[rows])


def put(call: OperatorCall, result: Tensor) -> Marks | None:
    target, indices, values = call.args[0], _indices_of(call), call.args[2]
    given = call.marks(values)
    before = call.marks_before(target) if of_requests([given]) else call.marks(target)
    is_masked = all(index.dtype is torch.bool for index in indices.values())
    if before is None or (given is not None and given.is_constant):
        return before and merged([before, *(call.marks(index) for index in indices.values() if is_masked)])
    if is_masked and _are_features(call, before, given):
        return before
    axis = min(indices) if before.axis is None else before.axis
    if axis not in indices:
        return merged([before, given and (given if values.ndim == target.ndim else given.mixed())])
    if (rows := _rows_named(indices, axis)) is None:
        return None
    ndim = (
        target.ndim - len(indices) + max(1 if index.dtype is torch.bool else index.ndim for index in indices.values())
    )
    start, _ = _place_of(indices, target, ndim)
    moved = _moved(given and given.shifted(ndim - values.ndim), start, len(rows) if rows.ndim else 1)
    return _with_rows(before, target, axis, rows, moved.reshape(-1, *[1] * (rows.ndim - 1)))


def scattered(call: OperatorCall, result: Tensor) -> Marks | None:
    target, dim, index, source = call.args[:4]
    dim %= max(1, target.ndim)
    given, key = call.marks(source) if isinstance(source, Tensor) else CONSTANT, call.marks(index)
    before = call.marks_before(target) if of_requests([given]) else call.marks(target)
    if index.ndim < target.ndim:
        key = key and key.at(dim)
    if before is None or not target.ndim:
        return None
    if any(marks.axis not in (dim, None) for marks in of_requests([before, key, given])):
        return merged([marks.mixed() if marks and marks.axis == dim else marks for marks in (before, key, given)])
    if given is not None and given.is_constant:  # Only the index says anything.
        return merged([before, key and key.mixed()])
    if (rows := index_values(index)) is None:
        return None
    rows = np.moveaxis(rows, dim, 0) if index.ndim == target.ndim else rows.reshape(-1)
    return _with_rows(before, target, dim, rows, _moved(given, dim, len(rows)).reshape(-1, *[1] * (rows.ndim - 1)))


def masked_in(call: OperatorCall, result: Tensor) -> Marks | None:
    before, given = call.marks(call.args[0]), call.marks(call.args[2])
    return before if _are_features(call, before, given) else before and merged([before, given and given.mixed()])


def _are_features(call: OperatorCall, before: Marks | None, given: Marks | None) -> bool:
    """An image's features take their tokens' places among the embeddings, and are those tokens' input."""
    is_unknown = given is None or (given is OUTSIDE and not call.has_mixed_channels)
    return is_unknown and before is not None and not before.is_constant


def _indices_of(call: OperatorCall) -> dict[int, Tensor]:
    """By the axis that each one picks from. A mask stands at each of its axes."""
    if "dim" in call.named:
        return {call.named["dim"] % max(1, call.args[0].ndim): call.named["index"]}
    indices: dict[int, Tensor] = {}
    axis = 0
    for index in [call.args[1]] if isinstance(call.args[1], Tensor) else call.args[1]:
        count = index.ndim if index is not None and index.dtype is torch.bool else 1
        indices.update({} if index is None else dict.fromkeys(range(axis, axis + count), index))
        axis += count
    return indices


def _place_of(indices: dict[int, Tensor], source: Tensor, result_ndim: int) -> tuple[int, int]:
    """Where the indices' own axes begin in what they pick, and how many those are."""
    are_adjacent = max(indices) - min(indices) < len(indices)
    return min(indices) if are_adjacent else 0, result_ndim - source.ndim + len(indices)


def _rows_named(indices: dict[int, Tensor], axis: int) -> Any:
    index = indices[axis]
    if (rows := index_values(index)) is None or index.dtype is not torch.bool:
        return rows
    return rows.nonzero()[axis - min(at for at, other in indices.items() if other is index)]


def index_values(index: Tensor) -> Any:
    """An index as an array, or None if it cannot be followed."""
    return None if index.dtype is torch.uint8 else peek.values(index)


def _any_but(flags: Flags, axis: int | None) -> Flags:
    return np.atleast_1d(flags.any(tuple(each for each in range(flags.ndim) if each != axis)))


def _moved(given: Marks | None, axis: int, count: int) -> Flags:
    return np.ones(count, bool) if given is None else given.along(axis, count)


def _with_rows(before: Marks, target: Tensor, axis: int, rows: Any, moved: Flags) -> Marks:
    foreign = before.along(axis, target.shape[axis]).copy()
    rows, moved = np.broadcast_arrays(rows, moved)
    foreign[rows[moved]] = True
    return Marks(foreign, axis, False, before.columns)
