"""How far apart two runs' distributions over the vocabulary are, row by row, from their logits."""

from typing import NamedTuple

import numpy as np

from dumpd import kernels
from dumpd.comparator.measure.fused_bands import format_of
from dumpd.comparator.measure.sums import widened
from dumpd.store.format.dtypes import Array

_BAND_ELEMENTS = 2**18
_KERNELS_REACH = 40
"""The kernel's float32 sums hold only while no two logits are further apart than this."""


class Distances(NamedTuple):
    """How far apart two distributions are, with an element for each row. A figure is NaN where logits are."""

    kl: Array
    """KL(baseline, target), in nats."""
    top1_changed: Array
    baseline_logprob: Array
    logprob_diff: Array
    """The target's log-prob of the row's chosen token, less the baseline's."""


def distances(baseline: list[Array], target: list[Array], chosen: Array) -> Distances:
    """Each side comes as the shards of its vocabulary, which are joined only a few rows at a time."""
    step = max(1, _BAND_ELEMENTS // sum(shard.shape[1] for shard in target))
    found = np.zeros((4, len(chosen)))
    with np.errstate(all="ignore"):
        for band in (slice(start, start + step) for start in range(0, len(chosen), step)):
            x, y = (np.concatenate([shard[band] for shard in side], 1) for side in (baseline, target))
            found[:, band] = _by_kernel(x, y, chosen[band]) or _by_numpy(x, y, chosen[band])
    return Distances(np.maximum(found[0], 0), found[1] > 0, found[2], found[3])


def _by_kernel(x: Array, y: Array, chosen: Array) -> Distances | None:
    """None where the kernel is absent, or the rows are of another dtype, not finite or too far apart for it."""
    x_format, y_format = format_of(x.dtype), format_of(y.dtype)
    if kernels.softmax_sums is None or x_format is None or y_format is None:
        return None
    kernels.softmax_sums(x, x_format, y, y_format, sums := np.zeros((len(x), 6)))
    top, other_top, mass, shift, curvature, reach = sums.T
    if not (np.isfinite(sums).all() and reach.max() < _KERNELS_REACH):
        return None
    places = np.arange(len(x)), np.stack([top.astype(np.int64), chosen])
    (high, own), (other_high, other) = widened(x[places]), widened(y[places])
    # Working from the gaps keeps the digits that two nearly equal log-sums would cancel.
    log_ratio = np.log1p((shift + curvature) / mass)
    diff = np.where(own == -np.inf, np.where(other == own, 0, np.inf), other - own - (other_high - high) - log_ratio)
    return Distances(log_ratio - shift / mass, top != other_top, own - high - np.log(mass), diff)


def _by_numpy(x: Array, y: Array, chosen: Array) -> Distances:
    left, right = _log_softmax(x), _log_softmax(y)
    gaps = np.where(left == right, 0, right - left)
    probabilities, places = np.exp(left), (np.arange(len(x)), chosen)
    kl = -np.where(probabilities == 0, 0, probabilities * gaps).sum(1)
    return Distances(kl, left.argmax(1) != right.argmax(1), left[places], gaps[places])


def _log_softmax(logits: Array) -> Array:
    values = widened(logits)
    values -= values.max(1, keepdims=True)
    values -= np.log(np.exp(values).sum(1, keepdims=True))
    return values
