"""Describes tensors to the fused kernel, launches it, and turns its figures into statistics. It needs Triton."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.staging.cuda import gate, kernel
from dumpd.agent.staging.cuda.ring import Ring
from dumpd.agent.staging.cuda.transfer import CudaTransfer, RingSlice
from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Statistics
from dumpd.store.format.statistics import ROW

_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_FIELDS, _FIGURES = kernel.FIELDS.value, kernel.FIGURES.value
_DIMENSIONS = 4
_WARPS = 8
_SECONDS_FOR_A_GRAPH = 1.0
_MIN_PART, _MAX_PARTS = 32 * ROW, 512


class Table(NamedTuple):
    """Cuts tensors into parts, which the kernel reads side by side. It keeps no tensor alive."""

    parts: Array
    """For each part: its tensor's address and kind, its first and its end index, whether the tensor is strided, the
    last three sizes, and the four strides."""
    first_parts: Array
    counts: list[int]


class FusedStatistics:
    """The kernel, compiled for one device."""

    def __init__(self, device: torch.device) -> None:
        """Compiling takes seconds, so it is done now, and without the gate. A launch on one empty part loads it."""
        kernel.summarize.warmup(torch.int64, torch.float64, ROW, grid=(1,), num_warps=_WARPS)
        with gate.held(time.monotonic() + _SECONDS_FOR_A_GRAPH):
            figures = torch.empty(_FIGURES, dtype=torch.float64, device=device)
            _run(torch.zeros(1, _FIELDS, dtype=torch.int64, device=device), figures)

    def reads(self, tensor: Tensor) -> bool:
        return tensor.dtype in _KINDS and (tensor.ndim <= _DIMENSIONS or tensor.is_contiguous())

    def table_of(self, tensors: Sequence[Tensor]) -> Table:
        """The tensors must have elements."""
        whole = np.array([_describe(tensor) for tensor in tensors], np.int64)
        counts = whole[:, 3]
        lengths = np.maximum(_MIN_PART, -(-counts // (_MAX_PARTS * ROW)) * ROW)
        numbers = -(-counts // lengths)
        first_parts, parts, lengths = numbers.cumsum() - numbers, whole.repeat(numbers, 0), lengths.repeat(numbers)
        parts[:, 2] = (np.arange(len(parts)) - first_parts.repeat(numbers)) * lengths
        parts[:, 3] = np.minimum(parts[:, 3], parts[:, 2] + lengths)
        return Table(parts, first_parts, counts.tolist())

    def launch(
        self, transfer: CudaTransfer, ring: Ring, table: Table, receive: Callable[[list[Statistics]], None]
    ) -> RingSlice:
        """Queues the kernel on the current stream. The writer's thread gives the results to `receive`."""
        count, size = len(table.parts), table.parts.nbytes
        place = transfer.reserve(ring, size + count * _FIGURES * 8)
        span = slice(place.start, place.start + size)
        ring.host[span] = table.parts.reshape(-1).view(np.uint8)
        try:
            ring.memory[span].copy_(ring.pinned[span], non_blocking=True)
            figures = ring.view(span.stop, torch.float64, (count, _FIGURES))
            with torch.cuda.device(ring.device):
                _run(ring.view(span.start, torch.int64, (count, _FIELDS)), figures)
        finally:
            place.note_written()
        place.read_with(lambda data: receive(_joined(table, np.frombuffer(data[size:], np.float64))))
        return place


def _run(parts: Tensor, figures: Tensor) -> None:
    kernel.summarize[(len(parts),)](parts, figures, ROW, num_warps=_WARPS)


def _describe(tensor: Tensor) -> tuple[int, ...]:
    head = tensor.data_ptr(), _KINDS[tensor.dtype], 0, tensor.numel()
    if tensor.is_contiguous():
        return (*head, 0, 1, 1, 1, 0, 0, 0, 0)
    missing = _DIMENSIONS - tensor.ndim
    return (*head, 1, *((1,) * missing + tensor.shape)[1:], *(0,) * missing, *tensor.stride())


def _joined(table: Table, figures: Array) -> list[Statistics]:
    figures, starts = figures.reshape(-1, _FIGURES), table.first_parts
    lows, highs = np.minimum.reduceat(figures[:, 0], starts), np.maximum.reduceat(figures[:, 1], starts)
    sums = np.add.reduceat(figures[:, 2:], starts)
    return list(map(_statistics, table.counts, lows.tolist(), highs.tolist(), sums.tolist()))


def _statistics(count: int, low: float, high: float, sums: list[float]) -> Statistics:
    total, squares, fingerprint, zeros = sums[:4]
    nan, positive, negative = map(int, sums[4:])
    counts = nan, positive + negative, negative
    if not (finite := count - nan - positive - negative):
        return Statistics(None, None, None, None, 0.0, None, *counts)
    return Statistics(low, high, total / finite, math.sqrt(squares), zeros / count, fingerprint, *counts)
