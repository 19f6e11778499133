"""Sums a chunk of host memory for its statistics: in one compiled pass, or with numpy where that was not built."""

import numpy as np

from dumpd import kernels
from dumpd.kernels import SummarySums as Sums
from dumpd.store.format.dtypes import Array
from dumpd.store.format.statistics import ROW

CHUNK = 128 * ROW
"""A chunk of this size stays in the cache from one pass to the next, and is too small for BLAS to start threads."""
_ONES = np.ones(ROW, np.float32)


def of_chunk(memory: memoryview, weights: Array, first_row: int) -> Sums:
    """Sums float32 values that begin at a tensor's `first_row`. `weights` has the columns' and then the rows'
    weights."""
    if kernels.summary_sums is not None:
        return kernels.summary_sums(memory, kernels.FORMATS["float32"], weights, first_row)
    # The user may have told numpy to raise on an underflow.
    with np.errstate(all="ignore"):
        return _by_numpy(np.frombuffer(memory, np.float32), weights[:ROW], weights[ROW + first_row :])


def joined(a: Sums, b: Sums) -> Sums:
    return min(a[0], b[0]), max(a[1], b[1]), a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5]


def _by_numpy(chunk: Array, column_weights: Array, row_weights: Array) -> Sums:
    low, high = float(np.minimum.reduce(chunk)), float(np.maximum.reduce(chunk))
    zeros = int(np.count_nonzero(chunk == 0)) if low <= 0 <= high else 0
    total = squares = fingerprint = 0.0
    whole, rest = divmod(chunk.size, ROW)
    if whole:
        rows = chunk[: whole * ROW].reshape(whole, ROW)
        # Each row is summed apart, since a longer sum in float32 rounds enough to pass for a difference.
        total += sum(rows.dot(_ONES).tolist())
        squares += sum((rows[:, None] @ rows[:, :, None]).ravel().tolist())
        fingerprint += float(rows.dot(column_weights).dot(row_weights[:whole]))
    if rest:
        total += float(chunk[-rest:].dot(_ONES[:rest]))
        squares += float(chunk[-rest:].dot(chunk[-rest:]))
        fingerprint += float(chunk[-rest:].dot(column_weights[:rest]) * row_weights[whole])
    return low, high, total, squares, fingerprint, zeros
