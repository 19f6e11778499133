"""Works out a tensor's statistics where it lies. dumpd/store/statistics.py defines them."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent import cuda, snapshot
from dumpd.store.dtypes import BFLOAT16_BITS, Array, as_numbers
from dumpd.store.records import Statistics
from dumpd.store.statistics import ROW, weights, within_range

READ_IN_PLACE: dict[str, Any] = {"float32": np.float32, "bfloat16": BFLOAT16_BITS}

_HOST_CHUNK = 128 * ROW
"""It stays in the cache from one pass to the next, and is too small for BLAS to start threads."""
_DEVICE_CHUNK = 8192 * ROW
"""Bounds the temporaries, which come out of the model's own memory."""
_FIGURES = 9
_SMALLEST, _LARGEST = 1e-15, 1e15
"""Between these, float32 holds a chunk's sum of squares."""
_WIDE = (torch.float64, torch.int32, torch.int64)
_EMPTY = Statistics(None, None, None, None, 0.0, None)
_COLUMN_WEIGHTS = weights(0, ROW)
_ONES = np.ones(ROW, np.float32)


def of_memory(memory: bytes | memoryview, dtype: str) -> Statistics | None:
    """Reads the bytes where they are, with no operator. None for another dtype, or values of no ordinary size."""
    if dtype not in READ_IN_PLACE:
        return None
    values = np.frombuffer(memory, READ_IN_PLACE[dtype])
    return _of_ordinary(as_numbers(values[at : at + _HOST_CHUNK]) for at in range(0, values.size, _HOST_CHUNK))


def summarize(tensor: Tensor) -> "Statistics | DeviceSummary":
    """For any tensor that `check_capturable` passes. On CUDA it only queues work, in stream order."""
    if not tensor.numel():
        return _EMPTY
    flat = _as_real_numbers(tensor)
    if flat.is_cuda:
        return DeviceSummary(flat)
    if flat.dtype not in _WIDE and (found := _of_ordinary(_host_chunks(flat))) is not None:
        return found
    return from_figures(figures_of(flat).numpy(), flat.numel())


class DeviceSummary:
    def __init__(self, flat: Tensor) -> None:
        self._count = flat.numel()
        self._figures = cuda.DeviceCopy(figures_of(flat))

    def wait(self) -> Statistics:
        """Called by the writer, and never by a serving thread."""
        return from_figures(np.frombuffer(self._figures.wait(), np.float64), self._count)


def pending_size(tensor: Tensor) -> int:
    """What a `DeviceSummary` holds in pinned memory."""
    return cuda.pinned_size(8 * (_FIGURES + 1) + tensor.numel() // 64) if tensor.is_cuda else 0


def figures_of(flat: Tensor) -> Tensor:
    """For each chunk, nine figures and then a weighted sum of each row. No branch depends on a value."""
    parts = []
    for chunk in flat.split(_DEVICE_CHUNK):
        values = chunk.to(torch.float64 if chunk.dtype in _WIDE else torch.float32)
        low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
        high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
        counts = torch.stack([values == 0, values.isnan(), values == math.inf, values == -math.inf]).sum(1)
        scale = torch.maximum(-low, high).clamp_min(torch.finfo(values.dtype).tiny)
        scaled = values.nan_to_num(0, 0, 0).div_(scale)
        rows = torch.nn.functional.pad(scaled, (0, spare)) if (spare := -len(scaled) % ROW) else scaled
        # Not a matrix product, which TF32 and autocast would round.
        sums = (rows.view(-1, ROW) * _column_weights(flat.device, cuda.stream_of(flat))).sum(1)
        totals = torch.stack([low, high, scale, scaled.sum(), scaled.mul_(scaled).sum()])
        parts += [totals.double(), counts.double(), sums.double()]
    return torch.cat(parts)


def from_figures(figures: Array, count: int) -> Statistics:
    stride = _FIGURES + _DEVICE_CHUNK // ROW
    chunks = [figures[start : start + stride] for start in range(0, figures.size, stride)]
    low, high, scales, sums, squares, *counts = np.stack([chunk[:_FIGURES] for chunk in chunks], 1)
    zeros, nan, positive, negative = (int(each.sum()) for each in counts)
    if not (finite := count - nan - positive - negative):
        return Statistics(None, None, None, None, 0.0, None, nan, positive + negative, negative)
    shares = scales / (scale := float(scales.max()))
    rows = np.concatenate([chunk[_FIGURES:] * share for chunk, share in zip(chunks, shares, strict=True)])
    mean, norm = float(sums @ shares) / finite * scale, math.sqrt(squares @ shares**2) * scale
    fingerprint = within_range(float(rows @ _row_weights(0, rows.size)) * scale)
    extremes = float(low.min()), float(high.max())
    return Statistics(
        *extremes, mean, within_range(norm), zeros / count, fingerprint, nan, positive + negative, negative
    )


def _of_ordinary(chunks: Iterable[Array]) -> Statistics | None:
    low, high, total, squares, fingerprint, zeros, count = math.inf, -math.inf, 0.0, 0.0, 0.0, 0, 0
    # The user may have told numpy to raise on an underflow.
    with np.errstate(all="ignore"):
        for chunk in chunks:
            least, most = float(np.minimum.reduce(chunk)), float(np.maximum.reduce(chunk))
            if not (_SMALLEST < max(-least, most) < _LARGEST or least == most == 0):
                return None
            low, high = min(low, least), max(high, most)
            size = chunk.size
            zeros += int(np.count_nonzero(chunk == 0)) if least <= 0 <= most else 0
            whole = size // ROW
            row_weights = _row_weights(count // ROW, whole + 1)
            if whole:
                rows = chunk[: whole * ROW].reshape(whole, ROW)
                # Row by row, since a longer sum in float32 rounds enough to pass for a difference.
                total += sum(rows.dot(_ONES).tolist())
                squares += sum((rows[:, None] @ rows[:, :, None]).ravel().tolist())
                fingerprint += float(rows.dot(_COLUMN_WEIGHTS).dot(row_weights[:whole]))
            if rest := size % ROW:
                total += float(chunk[-rest:].dot(_ONES[:rest]))
                squares += float(chunk[-rest:].dot(chunk[-rest:]))
                fingerprint += float(chunk[-rest:].dot(_COLUMN_WEIGHTS[:rest]) * row_weights[whole])
            count += size
    return Statistics(low, high, total / count, math.sqrt(squares), zeros / count, fingerprint) if count else _EMPTY


def _host_chunks(flat: Tensor) -> Iterator[Array]:
    for start in range(0, len(flat), _HOST_CHUNK):
        chunk = flat[start : start + _HOST_CHUNK].float().contiguous()
        yield np.frombuffer(snapshot.memory_of(chunk), np.float32)


def _as_real_numbers(tensor: Tensor) -> Tensor:
    tensor = snapshot.as_dense(tensor if tensor.is_cuda else tensor.cpu())
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    elif (name := snapshot.dtype_name(tensor.dtype)).startswith("bits") or name.endswith("_x2"):
        tensor = snapshot.as_integers(tensor)
    elif name in ("uint32", "uint64"):
        tensor = tensor.double()
    return tensor.reshape(-1)


def _row_weights(first: int, count: int) -> Array:
    """Cut from a few long tables, since shapes may change with every step."""
    return weights(ROW, 1 << (first + count).bit_length())[first : first + count]


@functools.lru_cache(maxsize=64)
def _column_weights(device: torch.device, stream: object) -> Tensor:
    """One for each stream, so that none reads it before it has arrived."""
    on_host = torch.from_numpy(_COLUMN_WEIGHTS)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
