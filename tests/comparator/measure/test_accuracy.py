"""The compiled pass, and numpy's sums in float32, must both give a float64 reference's figures."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dumpd.comparator.measure.metrics import measure
from dumpd.comparator.measure.scale_bias import scale_biases
from dumpd.store.format.dtypes import BFLOAT16_BITS, element_type, epsilon, lowest
from tests.support.examples import examples

EXPONENTS = {"float16": (-24, 12), "bfloat16": (-130, 120), "float32": (-140, 120), "float64": (-1000, 1000)}
SHAPES = [(3, 5), (1, 40_001), (40, 2049), (33, 4096), (5000, 7), (2, 70_001)]
PRECISION = 2e-6

pytestmark = pytest.mark.usefixtures("with_and_without_kernels")


@st.composite
def pairs(draw):
    """Nothing lies far below zero, where it would count as masked."""
    dtypes = draw(
        st.sampled_from([*zip(EXPONENTS, EXPONENTS, strict=True), ("bfloat16", "float32"), ("float32", "float16")])
    )
    lows, highs = zip(*(EXPONENTS[dtype] for dtype in dtypes), strict=True)
    exponent = draw(st.just(0) | st.integers(max(lows), min(highs)))
    random, shape = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(SHAPES))
    x = random.standard_normal(shape) * draw(st.sampled_from([1, 1, 1e-3])) + draw(st.sampled_from([0, 0, 1]))
    y = x * (1 + draw(st.sampled_from([1e-7, 1e-3, 1])) * random.standard_normal(shape)).clip(-2, 2)
    y *= draw(st.sampled_from([1, 1, 1, 1e-4]))
    rows = 2.0 ** random.integers(-draw(st.sampled_from([0, 0, 60])), 1, (shape[0], 1))
    sides = (np.ldexp((np.abs(side) if exponent > 8 else side) * rows, exponent) for side in (x, y))
    return [side.astype(element_type(dtype)) for side, dtype in zip(sides, dtypes, strict=True)]


def check(baseline, target):
    found = measure(baseline, target, np.arange(len(target))[:, None])
    x, y = (side.astype(np.float64) for side in (baseline, target))
    unit = math.ldexp(1, math.frexp(max(np.abs(x).max(), np.abs(y).max()))[1])
    x, y = x / unit, y / unit
    xs, ys, gaps = (np.square(each).sum(axis=1) for each in (x, y, x - y))
    sizes = np.maximum(xs, ys)
    if not sizes.any():
        assert found.rel_l2 == found.max_abs == 0
        return
    errors = np.sqrt(gaps / np.maximum(sizes, np.median(sizes[sizes > 0])))
    expected = {
        "rel_l2": math.sqrt(gaps.sum() / max(xs.sum(), ys.sum())),
        "rel_diff": gaps.sum() / (xs + ys).sum(),
        "max_abs": np.abs(x - y).max() * unit,
        "mean_abs": np.abs(x - y).mean() * unit,
        "worst_row": errors.max(),
        "typical": np.median(errors[sizes > 0]),
    }
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, rel=PRECISION, abs=0)
    assert found.token_errors == pytest.approx(errors, rel=PRECISION, abs=1e-37)
    assert found.worst_values == (x.flat[found.worst_index] * unit, y.flat[found.worst_index] * unit)
    assert abs(found.worst_values[0] - found.worst_values[1]) == pytest.approx(found.max_abs, rel=PRECISION, abs=0)
    if xs.any() and ys.any():
        assert found.cosine == pytest.approx((x * y).sum() / math.sqrt(xs.sum() * ys.sum()), abs=PRECISION)
    for stats, side in zip(found.stats, (x, y), strict=True):
        size = np.abs(side).mean()
        assert (stats.min, stats.max) == (side.min() * unit, side.max() * unit)
        assert stats.abs_mean / unit == pytest.approx(size, rel=PRECISION, abs=0)
        assert stats.mean / unit == pytest.approx(side.mean(), abs=PRECISION * size)
        assert stats.std / unit == pytest.approx(side.std(), rel=10 * PRECISION, abs=1e-7 * size)


@settings(max_examples=examples(120), phases=[Phase.generate])
@given(pairs())
def test_the_figures_are_those_of_float64(sides):
    check(*sides)


@settings(max_examples=examples(40), phases=[Phase.generate])
@given(pairs(), st.sampled_from([0, math.nan, -math.inf, -1e4]))
def test_one_array_twice_gives_what_two_equal_ones_do(sides, special):
    sides[0][-1, -1] = special
    once, twice = (vars(measure(sides[0], other)) for other in (sides[0], sides[0].copy()))
    np.testing.assert_equal(once, twice)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_as_it_is(dtype):
    """Each has a row to itself, beside ones."""
    values = np.arange(2**16).astype(np.uint16).view(element_type(dtype))
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    is_ordinary = (np.abs(wide) > 1e-10) & (wide > -9000) & (wide < 1e10)
    baseline = np.stack([values[is_ordinary], np.ones_like(values[is_ordinary])], axis=1)
    check(baseline, -np.minimum(baseline, np.ones_like(baseline)))
    for special in values[~np.isfinite(wide)][[0, 1, -1, len(values[~np.isfinite(wide)]) // 2]]:
        target = baseline.copy()
        target[7, 0] = special
        assert measure(baseline, target).mismatches == 1


@settings(max_examples=examples(40), phases=[Phase.generate])
@given(pairs(), st.sampled_from([0, math.nan, -math.inf, -1e4, -3.38e38]), st.sampled_from([0, 1, 2]))
def test_bfloat16_as_bits_gives_what_it_does_as_numbers(sides, special, holders):
    with np.errstate(all="ignore"):
        sides[0] = sides[0].astype(element_type("bfloat16"))
        for side in sides[:holders]:
            side[-1, -1] = special
    bits = [side.view(BFLOAT16_BITS) if side.dtype.name == "bfloat16" else side for side in sides]
    np.testing.assert_equal(vars(measure(*bits)), vars(measure(*sides)))
    assert repr(scale_biases(*bits)) == repr(scale_biases(*sides))


def test_the_limits_of_bfloat16_are_its_own():
    limits = ml_dtypes.finfo(ml_dtypes.bfloat16)
    assert (epsilon("bfloat16"), lowest(BFLOAT16_BITS)) == (float(limits.eps), float(limits.min))


@pytest.mark.parametrize("dtype", EXPONENTS)
@pytest.mark.parametrize("value", [9, -9, 0.5, -1e4, math.inf, math.nan])
def test_an_extreme_that_only_the_target_has_is_found_in_a_late_band(dtype, value):
    """The first band's extremes lie well beyond all of the baseline's later values."""
    baseline = np.random.default_rng(0).uniform(-1, 1, (100, 4096)).astype(element_type(dtype))
    baseline[0, :2] = -8, 8
    target = baseline.copy()
    target[70, 5] = value
    found = measure(baseline, target)
    if math.isfinite(value):
        check(baseline, target)
    else:
        assert (found.mismatches, found.rel_l2, found.stats[1].min, found.stats[1].max) == (1, 0, -8, 8)


@pytest.mark.parametrize("size", [1e-44, 1e-22, 1e-12])
def test_the_least_difference_in_one_element_is_seen(size):
    baseline = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    baseline[40, 3] = 0
    target = baseline.copy()
    target[40, 3] = size
    check(baseline, target)
