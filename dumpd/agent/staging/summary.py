"""Works out a tensor's statistics where it lies. dumpd/store/format/statistics.py defines them."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dumpd import kernels
from dumpd.agent.staging import host_sums, snapshot
from dumpd.agent.staging.chunks import flat_chunks
from dumpd.store.format.dtypes import Array
from dumpd.store.format.records import Statistics
from dumpd.store.format.statistics import ROW, weights, within_range

_FIGURES = 9
_SMALLEST, _LARGEST = 1e-12, 1e15
"""If the largest magnitude lies between these, float32 can hold every square that matters, and a row's sum of them."""
_WIDE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
OF_NO_ELEMENTS = Statistics(None, None, None, None, 0.0, None)


def of_memory(memory: memoryview, dtype: str | None) -> Statistics | None:
    """Summarizes the bytes in one pass, where they lie.

    Returns None if there is no kernel for the dtype, or if the values are not finite and of ordinary size.
    """
    if kernels.summary_sums is None or dtype not in kernels.FORMATS or not memory:
        return None
    count = len(memory) // (4 if dtype == "float32" else 2)
    return _if_ordinary(kernels.summary_sums(memory, kernels.FORMATS[dtype], _weights_for(count), 0), count)


def of_bytes(memory: memoryview, dtype: torch.dtype) -> Statistics:
    """Summarizes the elements of a dense tensor that has been copied to the host."""
    found = of_memory(memory, snapshot.dtype_name(dtype))
    return found or on_host(torch.frombuffer(memory, dtype=dtype))


def on_host(tensor: Tensor) -> Statistics:
    """Summarizes a CPU tensor of any dtype and layout."""
    if not tensor.numel():
        return OF_NO_ELEMENTS
    numbers = snapshot.as_real_numbers(snapshot.as_dense(tensor))
    if numbers.dtype not in _WIDE and (found := _if_ordinary(_sums_as_float32(numbers), numbers.numel())) is not None:
        return found
    # The figures become lists at once. Small tensors among the temporaries would stop malloc from reusing that memory.
    figures = itertools.chain.from_iterable(map(Tensor.tolist, figures_of(numbers, host_sums.CHUNK, column_weights())))
    return from_figures(np.fromiter(figures, np.float64), numbers.numel(), host_sums.CHUNK)


@functools.cache
def column_weights() -> Tensor:
    return torch.from_numpy(weights(0, ROW))


def figures_of(numbers: Tensor, chunk_size: int, column_weights: Tensor) -> Iterator[Tensor]:
    """Gives nine figures for each chunk, and then a weighted sum of each row.

    No branch depends on a value, so on a device this only queues work.
    """
    for chunk in flat_chunks(numbers, chunk_size):
        values = chunk.to(torch.float64 if chunk.dtype in _WIDE else torch.float32)
        low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
        high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
        counts = torch.stack([values == 0, values.isnan(), values == math.inf, values == -math.inf]).sum(1)
        scale = torch.maximum(-low, high).clamp_min(torch.finfo(values.dtype).tiny)
        scaled = values.nan_to_num(0, 0, 0).div_(scale)
        rows = torch.nn.functional.pad(scaled, (0, spare)) if (spare := -len(scaled) % ROW) else scaled
        # A matrix product would be shorter, but TF32 and autocast would round it.
        sums = (rows.view(-1, ROW) * column_weights).sum(1)
        totals = torch.stack([low, high, scale, scaled.sum(), scaled.mul_(scaled).sum()])
        yield from (totals.double(), counts.double(), sums.double())


def from_figures(figures: Array, count: int, chunk_size: int) -> Statistics:
    """Finishes, on the host, what `figures_of` began."""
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


def _weights_for(count: int) -> Array:
    """Gives the columns' weights, and then enough for every row.

    Sizes are rounded up to a power of two, so that few tables are cached even though shapes change with each step.
    """
    return weights(0, 1 << (ROW + count // ROW).bit_length())
