"""The Triton kernel that takes the statistics of many tensors in one launch. fused.py says what it is given."""

import triton
import triton.language as tl

FIELDS = tl.constexpr(12)
FIGURES = tl.constexpr(9)


@triton.jit
def _weight(index):
    """The same as `weights` in dumpd/store/format/statistics.py."""
    bits = (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    even = (bits >> 41).to(tl.float32) / 4194304.0 - 1.0
    return ((even + tl.where(even < 0, -0.5, 0.5)) * 0.9607689228305228).to(tl.float64)


@triton.jit
def _offsets(part, index):
    """Turns row-major indices into offsets in memory."""
    offsets = index
    if tl.load(part + 4) != 0:
        third = index // tl.load(part + 7)
        second = third // tl.load(part + 6)
        first = second // tl.load(part + 5)
        offsets = first * tl.load(part + 8) + (second % tl.load(part + 5)) * tl.load(part + 9)
        offsets += (third % tl.load(part + 6)) * tl.load(part + 10) + (index % tl.load(part + 7)) * tl.load(part + 11)
    return offsets


@triton.jit
def _load(address, kind, offsets, inside):
    if kind == 0:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offsets, inside, other=0.0)
    elif kind == 1:
        values = tl.load(address.to(tl.pointer_type(tl.float16)) + offsets, inside, other=0.0).to(tl.float32)
    else:  # A bfloat16 is the upper half of a float32. Older GPUs have no such type.
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + offsets, inside, other=0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def summarize(table, figures, ROW: tl.constexpr):
    """Each program reads one part, which is a run of a tensor's elements, and writes its figures."""
    part = table + tl.program_id(0).to(tl.int64) * FIELDS
    address, kind = tl.load(part), tl.load(part + 1)
    start, stop = tl.load(part + 2), tl.load(part + 3)
    column = tl.arange(0, ROW).to(tl.int64)
    low, high = tl.full([ROW], float("inf"), tl.float32), tl.full([ROW], float("-inf"), tl.float32)
    # In float64 the square of any float32 fits, so nothing needs scaling.
    total, squares, weighted = tl.zeros([ROW], tl.float64), tl.zeros([ROW], tl.float64), tl.zeros([ROW], tl.float64)
    zeros, nans = tl.zeros([ROW], tl.int32), tl.zeros([ROW], tl.int32)
    positive, negative = tl.zeros([ROW], tl.int32), tl.zeros([ROW], tl.int32)
    while start < stop:
        inside = start + column < stop
        values = _load(address, kind, _offsets(part, start + column), inside)
        is_finite = inside & (tl.abs(values) < float("inf"))
        low = tl.where(is_finite & (values < low), values, low)
        high = tl.where(is_finite & (values > high), values, high)
        wide = tl.where(is_finite, values, 0.0).to(tl.float64)
        total += wide
        squares += wide * wide
        weighted += wide * _weight(start // ROW + ROW)
        zeros += (inside & (values == 0)).to(tl.int32)
        nans += (values != values).to(tl.int32)
        positive += (values == float("inf")).to(tl.int32)
        negative += (values == float("-inf")).to(tl.int32)
        start += ROW
    out = figures + tl.program_id(0).to(tl.int64) * FIGURES
    tl.store(out, tl.min(low).to(tl.float64))
    tl.store(out + 1, tl.max(high).to(tl.float64))
    tl.store(out + 2, tl.sum(total))
    tl.store(out + 3, tl.sum(squares))
    tl.store(out + 4, tl.sum(weighted * _weight(column)))
    tl.store(out + 5, tl.sum(zeros).to(tl.float64))
    tl.store(out + 6, tl.sum(nans).to(tl.float64))
    tl.store(out + 7, tl.sum(positive).to(tl.float64))
    tl.store(out + 8, tl.sum(negative).to(tl.float64))
