"""Checks, on the writer's thread, what a step reads twice: a recompute, and a weight's gradient."""

import math
from dataclasses import dataclass

import numpy as np

from dumpd.agent.staging.batch import BackwardNotes
from dumpd.core.wording import listing
from dumpd.store.format.dtypes import Array, epsilon, to_array
from dumpd.store.format.records import Entry
from dumpd.store.format.segments import Item, Payload, checksum

_SUMS = 61
"""It is prime, so that the elements of one row or one column fall into different sums."""


@dataclass(frozen=True, eq=False)
class _Sketch:
    """A few sums of a tensor. The distance between two sketches estimates the distance between their tensors."""

    sums: Array
    norm: float


def settle_repeats(notes: BackwardNotes, items: list[Item], problems: list[str]) -> list[Item]:
    """Marks the recomputes that differ, and leaves out a gradient's second reading if it brings nothing new."""
    checksums: dict[int, str] = {}
    kept, differing = [], []
    readings, may_repeat = notes.readings, notes.has_checkpoints
    for entry, data in items:
        if data is not None:
            entry.checksum = checksums.get(id(data)) or checksums.setdefault(id(data), checksum(data))
        if entry.is_tensor and not entry.dropped:
            content = (entry.dtype, entry.shape, entry.checksum or entry.stats)
            series = (entry.name, entry.call, entry.layer_id, repr(entry.tags))
            first = readings.get(series)
            if entry.replaces and first is not None and (first == content or _was_cleared(entry, data)):
                continue
            if not entry.recompute:
                readings[series] = content
                if may_repeat and entry.kind in ("input", "output", "manual") and content not in readings:
                    readings[content] = _sketch_of(entry, data)
            elif first not in (None, content) and not _is_rounding(readings.get(first), entry, data):
                entry.differs = True
                differing.append(entry.name)
        kept.append((entry, data))
    if differing:
        problems.append(
            f"the recompute of {listing(differing, 3)} differs from the first pass, so gradients are of other values "
            "than the loss was. Look for randomness or state in the checkpointed code."
        )
    return kept


def _is_rounding(first: object, entry: Entry, data: Payload | None) -> bool:
    """Whether a recompute differs by rounding alone.

    torch may choose another kernel once autograd is on, and some kernels add in any order.
    """
    if not isinstance(first, _Sketch) or (again := _sketch_of(entry, data)) is None:
        return False
    # A wide result may have been computed in autocast's dtype.
    spacing = max(epsilon(dtype or "") or 0.0 for dtype in (entry.dtype, entry.autocast))
    limit = min(4 * spacing, 0.05) if spacing > 1e-5 else 256 * spacing
    return max(float(np.linalg.norm(again.sums - first.sums)), abs(again.norm - first.norm)) <= limit * first.norm


def _sketch_of(entry: Entry, data: Payload | None) -> _Sketch | None:
    """Returns None for what must be repeated exactly: integers, and tensors with NaN or Inf."""
    if not (entry.dtype or "").startswith(("float", "bfloat")) or not epsilon(entry.dtype or ""):
        return None
    if data is None:
        stats = entry.stats
        is_finite = stats is not None and not (stats.nan or stats.inf)
        return _Sketch(np.array([stats.fingerprint or 0.0]), stats.norm or 0.0) if stats and is_finite else None
    values = to_array(data, entry.dtype or "", entry.shape).reshape(-1)
    values = values if values.itemsize >= 4 else values.astype(np.float32)
    whole = len(values) - len(values) % _SUMS
    with np.errstate(all="ignore"):
        sums = values[:whole].reshape(-1, _SUMS).sum(axis=0, dtype=np.float64)
        sums[: len(values) - whole] += values[whole:]
        norm = math.sqrt(np.einsum("i,i", values, values, dtype=np.float64))
    return _Sketch(sums, norm) if math.isfinite(norm) else None


def _was_cleared(entry: Entry, data: Payload | None) -> bool:
    """Whether the gradient was zeroed for the next step. Zeros that an optimizer was about to read are a real value."""
    if entry.replaces == "optimizer":
        return False
    return entry.stats.zeros == 1 if entry.stats else not np.frombuffer(data or b"", np.uint8).any()
