"""Differences that a comparator must see, and agreements that it must not mistake for differences."""

import json
import math

import pytest
import torch

from dumpd.report.json_lines import json_line
from tests.support.captures import compared, dumped, sharded

torch.manual_seed(0)
HIDDEN = torch.randn(4096, 64)
SCORES = torch.randn(16, 16)
FUTURE = torch.ones(16, 16, dtype=torch.bool).triu(1)
COMPLEX = torch.randn(8, dtype=torch.complex64)


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def masked(scores, value):
    return scores.masked_fill(FUTURE, value)


def lowest(dtype):
    return masked(SCORES.to(dtype), torch.finfo(dtype).min)


DIFFERENT = {
    "ids off by one": (torch.arange(30_000, 30_100), torch.arange(30_001, 30_101)),
    "a huge int off by one": (torch.tensor([2**60]), torch.tensor([2**60 + 1])),
    "one bool": (FUTURE, changed(FUTURE, (0, 0), True)),
    "float64 off by 1e-9": (SCORES.double(), SCORES.double() + 1e-9),
    "a conjugate": (COMPLEX, COMPLEX.conj()),
    "one garbage token": (HIDDEN, changed(HIDDEN, 77, HIDDEN[0])),
    "one garbage token in bfloat16": (HIDDEN.bfloat16(), changed(HIDDEN, 77, HIDDEN[0]).bfloat16()),
    "one element off by 40": (HIDDEN, changed(HIDDEN, (5, 6), 40)),
    "scaled by 4%": (HIDDEN, HIDDEN * 1.04),
    "negated under -1e4": (masked(SCORES, -1e4), masked(-SCORES, -1e4)),
    "negated under finfo.min": (lowest(torch.float32), masked(-SCORES, torch.finfo().min)),
    "negated under float64's min": (lowest(torch.float64), masked(-SCORES.double(), torch.finfo(torch.float64).min)),
    "large negative values": (SCORES.abs() * -1e6 - 1e5, SCORES.abs() * -2e6 - 1e5),
    "another mask": (lowest(torch.float32), SCORES),
    "a NaN on one side": (SCORES, changed(SCORES, (1, 1), math.nan)),
    "infinities of two signs": (masked(SCORES, math.inf), masked(SCORES, -math.inf)),
    "tiny float64": (SCORES.double() * 1e-300, SCORES.double() * 2e-300),
    "zeros against values": (torch.zeros(4), torch.full((4,), 1e-30)),
    "fp8": (SCORES.to(torch.float8_e4m3fn), (SCORES * 2).to(torch.float8_e4m3fn)),
    "integers against rounded floats": (torch.arange(1000, 1010), torch.arange(1050, 1060).bfloat16()),
    "a string": ("eager", "sdpa"),
    "a tensor against a number": (torch.ones(2), 1),
}
ALIKE = {
    "rounding": (HIDDEN, HIDDEN * (1 + 1e-6)),
    "bfloat16 against float32": (HIDDEN, HIDDEN.bfloat16()),
    "the same -inf": (masked(SCORES, -math.inf), masked(SCORES * (1 + 1e-7), -math.inf)),
    "each dtype's lowest": (lowest(torch.float32), lowest(torch.float16)),
    "a mask of bools against one to add": (~FUTURE, masked(torch.zeros(16, 16), torch.finfo().min)),
    "lists of tensors": ([SCORES, HIDDEN], [SCORES, HIDDEN]),
    "float64 near 1e300": (SCORES.double() * 1e300, SCORES.double() * 1e300 * (1 + 1e-15)),
    "a dumped loss": (1.03417146, 1.03417206),
    "zeros": (torch.zeros(3), torch.zeros(3)),
    "empty": (torch.zeros(0, 3), torch.zeros(0, 3)),
    "scalars": (torch.tensor(2.0), torch.tensor([2.0])),
    "int32 against int64": (torch.arange(5), torch.arange(5).int()),
}


@pytest.mark.usefixtures("with_and_without_kernels")
@pytest.mark.parametrize("case", [*DIFFERENT, *ALIKE])
def test_verdict(tmp_path, case):
    report = compared(*(dumped(tmp_path, {"x": value}) for value in {**DIFFERENT, **ALIKE}[case]))
    assert report.verdict == ("diverged" if case in DIFFERENT else "match")
    for record in report.records:
        json.loads(json_line(record), parse_constant=pytest.fail)


def test_the_figures_and_the_place(tmp_path):
    x, y = HIDDEN.double(), changed(HIDDEN, (3000, 6), 40).double()
    report = compared(dumped(tmp_path, {"x": x.float()}), dumped(tmp_path, {"x": y.float()}))

    diff = report.of("x").diff
    assert diff.rel_diff == pytest.approx((1 - 2 * (x * y).sum() / (x * x + y * y).sum()).item())
    assert diff.rel_l2 == pytest.approx(((x - y).norm() / y.norm()).item())
    assert diff.max_abs_diff == pytest.approx((x - y).abs().max().item())
    assert diff.mean_abs_diff == pytest.approx((x - y).abs().mean().item())
    assert (diff.max_diff_coord, report.cause.tokens) == ((3000, 6), [3000])


def test_nan_is_reported_whether_or_not_it_agrees(tmp_path):
    clean, with_nan = (dumped(tmp_path, {"x": value}) for value in (SCORES, masked(SCORES, math.nan)))
    report = compared(with_nan, with_nan)
    assert (report.verdict, "(x): NaN in both runs" in report.gaps) == ("incomplete", True)
    assert compared(clean, with_nan).cause.kind == "non_finite"


def test_a_threshold_replaces_the_tolerance_but_integers_stay_exact(tmp_path):
    floats = [dumped(tmp_path, {"x": value}) for value in DIFFERENT["scaled by 4%"]]
    integers = [dumped(tmp_path, {"x": value}) for value in DIFFERENT["ids off by one"]]
    assert [compared(*floats, diff_threshold=limit).verdict for limit in (1e-3, 1e-4)] == ["match", "diverged"]
    assert compared(*integers, diff_threshold=1.0).verdict == "diverged"


def test_a_value_that_differs_on_one_rank_only(tmp_path):
    target = sharded(tmp_path, [0.5, 0.25])
    for baseline in (sharded(tmp_path, [0.5]), sharded(tmp_path, [0.5, 0.5])):
        assert compared(baseline, target).cause.ranks == [1]
