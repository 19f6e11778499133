"""Works out one tensor's fingerprint."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.staging.cuda.arrival import to_host
from dumpd.agent.staging.fingerprints.blocks import Block, blocks_of, in_memory_order, squarest_split, values_of
from dumpd.agent.staging.snapshot import UncapturableError, dtype_name
from dumpd.store.format.dtypes import Array
from dumpd.store.format.fingerprints import EXTREME, vector_type

_MAX_INDICES = 2**20
_BEYOND_BFLOAT16, _BEYOND_FLOAT16 = 0xFFFF, 0x1FFF
"""The bits of a float32 that those dtypes have no room for."""
_RUN, _RUNS = 32, 128
"""Repeated values are counted within runs of this many elements, since few quantizers use smaller groups."""


@dataclass
class _Sums:
    rows: Array
    """It has two rows, as `columns` has: the sums, and the sums of squares."""
    columns: Array
    peak: float
    low_bits: int
    extremes: int = 0


def figures_of(tensor: Tensor, scale: Tensor | None) -> dict[str, Any]:
    """Gives the fields of a `Fingerprint` that depend on the values. Its field `scale` says whether the scale was
    used."""
    if sum(tensor.shape) > _MAX_INDICES:
        raise UncapturableError("it is too long for a small fingerprint")
    if not tensor.numel():
        return {"data": bytes(8 * sum(tensor.shape) if tensor.ndim > 1 else 0)}
    # The user may have told numpy to raise on an underflow.
    with np.errstate(all="ignore"):
        if tensor.ndim < 2:
            return {"data": values_of(tensor).astype(vector_type(dtype_name(tensor.dtype))).tobytes()}
        return _of_matrix(tensor, scale)


def _of_matrix(tensor: Tensor, scale: Tensor | None) -> dict[str, Any]:
    tensor, order = in_memory_order(tensor)
    shape = tuple(tensor.shape)
    factors = None if scale is None else _lined_up(scale, shape)
    split = squarest_split(shape) if factors is None else len(shape) - 1
    height, width = math.prod(shape[:split]), math.prod(shape[split:])
    whole, start, repeats = _Sums(np.empty((2, height)), np.zeros((2, width)), 0.0, 0), 0, 0.0
    for block in blocks_of(tensor, width):
        stop = start + len(block)
        if start <= height // 2 < stop:
            repeats = _repeats(block)
        part = _summed(block if factors is None else _times(block, factors, shape, start))
        whole.rows[:, start:stop], start = part.rows, stop
        whole.columns += part.columns
        whole.peak, whole.low_bits = max(whole.peak, part.peak), whole.low_bits | part.low_bits
        whole.extremes += part.extremes
    by_axis = [*_along_each_axis(whole.rows, shape[:split]), *_along_each_axis(whole.columns, shape[split:])]
    figures = np.concatenate([by_axis[order.index(axis)] for axis in range(len(shape))], 1)
    figures[1] **= 0.5
    fits = None if whole.low_bits & _BEYOND_FLOAT16 else "float16" if whole.low_bits & _BEYOND_BFLOAT16 else "bfloat16"
    found = {"extremes": whole.extremes, "peak": whole.peak, "fits": fits, "repeats": repeats}
    return {"data": figures.astype("<f4").tobytes(), "scale": factors is not None, **found}


def _along_each_axis(figures: Array, shape: tuple[int, ...]) -> list[Array]:
    axes = range(1, len(shape) + 1)
    return [figures.reshape(2, *shape).sum(tuple(other for other in axes if other != axis)) for axis in axes]


def _summed(block: Block) -> _Sums:
    sums = _by_torch(block) if isinstance(block, Tensor) else _by_numpy(block)
    if sums.peak <= EXTREME:  # This is false if the block holds a NaN.
        return sums
    values = to_host(block).numpy() if isinstance(block, Tensor) else block
    is_ordinary = np.abs(values) <= EXTREME
    sums = _by_numpy(np.where(is_ordinary, values, np.float32(0)))
    sums.extremes = int(np.count_nonzero(~is_ordinary))
    return sums


def _by_numpy(block: Array) -> _Sums:
    # Matrix products would make BLAS start threads.
    rows = np.einsum("ij->i", block), np.einsum("ij,ij->i", block, block)
    columns = np.einsum("ij->j", block), np.einsum("ij,ij->j", block, block)
    low_bits = int(np.bitwise_or.reduce(block.view(np.uint32), None))
    return _Sums(np.array(rows), np.array(columns), float(max(block.max(), -block.min())), low_bits)


def _by_torch(block: Tensor) -> _Sums:
    squares, bits = block * block, block.view(torch.int32)
    marks = [block.abs().amax(), *((bits & mask).amax().float() for mask in (_BEYOND_BFLOAT16, _BEYOND_FLOAT16))]
    parts = [block.sum(1), squares.sum(1), block.sum(0), squares.sum(0), torch.stack(marks)]
    rows, columns, (peak, *low) = np.split(to_host(torch.cat(parts)).numpy(), [2 * len(block), -len(marks)])
    return _Sums(rows.reshape(2, -1), columns.reshape(2, -1), float(peak), int(low[0]) | int(low[1]))


def _repeats(block: Block) -> float:
    """Estimates how often nearby values are equal, along rows or down columns, since a quantizer may group either
    way."""
    chances = [0.0]
    for lines in (block, block.T):
        if (run := min(_RUN, lines.shape[1])) > 1:
            across = min(lines.shape[1] // run, -(-_RUNS // len(lines)))
            sample = lines[:: max(1, len(lines) // _RUNS), : across * run]
            runs = (to_host(sample).numpy() if isinstance(sample, Tensor) else sample).reshape(-1, run).T.copy()
            equal = np.count_nonzero(runs[:, None] == runs) - np.count_nonzero(runs == runs)
            chances.append(equal / (runs.size * (run - 1)))
    return float(max(chances))


def _lined_up(scale: Tensor, shape: tuple[int, ...]) -> Array | None:
    """Reshapes the scale so that it cuts each of the weight's axes into equal groups. Returns None if it cannot."""
    own = tuple(scale.shape)
    while own and own[-1] == 1:
        own = own[:-1]
    sizes = own + (1,) * (len(shape) - len(own))
    # A vector of any other length belongs to fused parts, whose sizes are unknown.
    if scale.ndim == 1 and own not in ((), shape[:1]):
        sizes = sizes[::-1] if own == shape[-1:] else ()
    if len(sizes) != len(shape) or not all(sizes) or any(map(operator.mod, shape, sizes)):
        return None
    return values_of(scale).astype(np.float32).reshape(sizes)


def _times(block: Block, factors: Array, shape: tuple[int, ...], start: int) -> Block:
    places = np.unravel_index(np.arange(start, start + len(block)), shape[:-1])
    groups = zip(places, shape, factors.shape, strict=False)
    own = factors[tuple(place // (whole // size) for place, whole, size in groups)][:, :, None]
    grouped = block.reshape(len(block), own.shape[1], -1)
    scaled: Block = grouped * (_beside(block, own) if isinstance(block, Tensor) else own)
    return scaled.reshape(len(block), -1)


def _beside(block: Tensor, factors: Array) -> Tensor:
    """Without `non_blocking`, torch would wait for the device after the copy."""
    return torch.from_numpy(factors).to(block.device, non_blocking=block.is_cuda)
