"""Works out a tensor's statistics where it lies. dumpd/store/format/statistics.py defines them."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dumpd import kernels
from dumpd.agent.staging import cuda, host_sums, snapshot
from dumpd.agent.staging.chunks import flat_chunks
from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Statistics
from dumpd.store.format.statistics import ROW, weights, within_range

_DEVICE_CHUNK = 8192 * ROW
"""Bounds the temporaries, which come out of the model's own memory."""
_FIGURES = 9
_SMALLEST, _LARGEST = 1e-12, 1e15
"""With the largest value between these, float32 holds every square that counts, and a row's sum of them."""
_WIDE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
_EMPTY = Statistics(None, None, None, None, 0.0, None)


def of_memory(memory: memoryview, dtype: str | None) -> Statistics | None:
    """Reads the bytes once, where they are. None for another dtype, values of no ordinary size, or no kernel."""
    if kernels.summary_sums is None or dtype not in kernels.FORMATS or not memory:
        return None
    count = len(memory) // (4 if dtype == "float32" else 2)
    return _if_ordinary(kernels.summary_sums(memory, kernels.FORMATS[dtype], _weights_for(count), 0), count)


def summarize(tensor: Tensor) -> "Statistics | DeviceSummary":
    """For any tensor that `check_capturable` passes. On CUDA it only queues work, in stream order."""
    if not tensor.numel():
        return _EMPTY
    numbers = _as_real_numbers(tensor)
    if numbers.is_cuda:
        return DeviceSummary(numbers)
    if numbers.dtype not in _WIDE and (found := _if_ordinary(_sums_as_float32(numbers), numbers.numel())) is not None:
        return found
    # Small tensors that were kept among the temporaries would stop malloc from using that memory again.
    figures = itertools.chain.from_iterable(map(Tensor.tolist, _figures_of(numbers, host_sums.CHUNK)))
    return _from_figures(np.fromiter(figures, np.float64), numbers.numel(), host_sums.CHUNK)


class DeviceSummary:
    def __init__(self, numbers: Tensor) -> None:
        self._count = numbers.numel()
        self._figures = cuda.DeviceCopy(torch.cat(list(_figures_of(numbers, _DEVICE_CHUNK))))

    def wait(self) -> Statistics:
        """Called by the writer, and never by a serving thread."""
        return _from_figures(np.frombuffer(self._figures.wait(), np.float64), self._count, _DEVICE_CHUNK)


def pending_size(tensor: Tensor) -> int:
    """What a `DeviceSummary` holds in pinned memory."""
    return cuda.pinned_size(8 * (_FIGURES + 1) + tensor.numel() // 64) if tensor.is_cuda else 0


def _figures_of(numbers: Tensor, chunk_size: int) -> Iterator[Tensor]:
    """For each chunk, nine figures and then a weighted sum of each row. No branch depends on a value."""
    for chunk in flat_chunks(numbers, chunk_size):
        values = chunk.to(torch.float64 if chunk.dtype in _WIDE else torch.float32)
        low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
        high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
        counts = torch.stack([values == 0, values.isnan(), values == math.inf, values == -math.inf]).sum(1)
        scale = torch.maximum(-low, high).clamp_min(torch.finfo(values.dtype).tiny)
        scaled = values.nan_to_num(0, 0, 0).div_(scale)
        rows = torch.nn.functional.pad(scaled, (0, spare)) if (spare := -len(scaled) % ROW) else scaled
        # Not a matrix product, which TF32 and autocast would round.
        sums = (rows.view(-1, ROW) * _column_weights(chunk.device, cuda.stream_of(chunk))).sum(1)
        totals = torch.stack([low, high, scale, scaled.sum(), scaled.mul_(scaled).sum()])
        yield from (totals.double(), counts.double(), sums.double())


def _from_figures(figures: Array, count: int, chunk_size: int) -> Statistics:
    stride = _FIGURES + chunk_size // ROW
    chunks = [figures[start : start + stride] for start in range(0, figures.size, stride)]
    low, high, scales, sums, squares, *counts = np.stack([chunk[:_FIGURES] for chunk in chunks], 1)
    zeros, nan, positive, negative = (int(each.sum()) for each in counts)
    if not (finite := count - nan - positive - negative):
        return Statistics(None, None, None, None, 0.0, None, nan, positive + negative, negative)
    with np.errstate(all="ignore"):  # The share of a chunk of zeros underflows.
        shares = scales / (scale := float(scales.max()))
        rows = np.concatenate([chunk[_FIGURES:] * share for chunk, share in zip(chunks, shares, strict=True)])
        mean, norm = float(sums @ shares) / finite * scale, math.sqrt(squares @ shares**2) * scale
        fingerprint = within_range(float(rows @ _weights_for(count)[ROW : ROW + rows.size]) * scale)
    extremes = float(low.min()), float(high.max())
    return Statistics(
        *extremes, mean, within_range(norm), zeros / count, fingerprint, nan, positive + negative, negative
    )


def _if_ordinary(sums: kernels.SummarySums, count: int) -> Statistics | None:
    low, high, total, squares, fingerprint, zeros = sums
    if zeros == count or (_SMALLEST < max(-low, high) < _LARGEST and math.isfinite(total)):
        return Statistics(low, high, total / count, math.sqrt(squares), zeros / count, fingerprint)
    return None


def _sums_as_float32(numbers: Tensor) -> kernels.SummarySums:
    def of_chunk(chunk: Tensor, first_row: int) -> kernels.SummarySums:
        chunk = chunk.float().contiguous()
        return host_sums.of_chunk(snapshot.memory_of(chunk), _weights_for(numbers.numel()), first_row)

    first_rows = itertools.count(0, host_sums.CHUNK // ROW)
    return functools.reduce(host_sums.joined, map(of_chunk, flat_chunks(numbers, host_sums.CHUNK), first_rows))


def _as_real_numbers(tensor: Tensor) -> Tensor:
    tensor = snapshot.as_dense(tensor if tensor.is_cuda else tensor.cpu())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif (name := snapshot.dtype_name(tensor.dtype)).startswith("bits") or name.endswith("_x2"):
        tensor = snapshot.as_integers(tensor)
    return tensor


def _weights_for(count: int) -> Array:
    """The columns', and then at least every row's. There are few such tables, though shapes change with each step."""
    return weights(0, 1 << (ROW + count // ROW).bit_length())


@functools.lru_cache(maxsize=64)
def _column_weights(device: torch.device, stream: object) -> Tensor:
    """One for each stream, so that none reads it before it has arrived."""
    on_host = torch.from_numpy(weights(0, ROW))
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
