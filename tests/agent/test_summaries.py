import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dumpd import kernels
from dumpd.store.statistics import ROW, statistics_of
from tests.support.captures import assert_same_statistics, compared, recorded
from tests.support.models import Function, llama, prompt

STATS = {"mode": "stats"}
VALUES = torch.arange(140_003.0).sin().mul(9).round()
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64)
TENSORS = {
    **{str(dtype): VALUES.to(dtype) for dtype in DTYPES},
    "empty": torch.zeros(0, 3),
    "strided": VALUES[:3000].view(30, 100).T,
    "long and strided": VALUES.repeat(2)[::2],
    "unaligned": torch.frombuffer(bytearray(b"x" + VALUES[:2000].numpy().tobytes()), dtype=torch.float32, offset=1),
    "both zeros": torch.tensor([0.0, -0.0]),
    "tiny": VALUES[:50] * 1e-30,
    "special": torch.tensor([1, 0, math.nan, math.inf, -math.inf, 3e38, 3e38]),
    "only nan": torch.full((3,), math.nan).to(torch.float8_e5m2),
    "huge": VALUES[:50].double() * 1e300,
    "complex": torch.complex(VALUES[:9], VALUES[9:18]),
}


@pytest.mark.usefixtures("with_and_without_kernels")
def test_statistics_agree_with_their_definition(tmp_path):
    model = Function(lambda: TENSORS | {"flipped": VALUES.flip(0)})
    whole, brief = recorded(tmp_path, model), recorded(tmp_path, model, settings=STATS)
    assert brief.problems == []
    assert_same_statistics(brief, whole, rel=1e-4)
    assert brief.stats("output.flipped").fingerprint != pytest.approx(brief.stats("output.torch.float32").fingerprint)


@pytest.mark.usefixtures("with_and_without_kernels")
@given(
    dtype=st.sampled_from(list(kernels.FORMATS)),
    count=st.integers(1, 40) | st.integers(ROW - 20, 3 * ROW + 20) | st.just(130 * ROW + 5),
    exponent=st.sampled_from([0, 0, -20, -45, -130, 12, 60, 120]),
    offset=st.sampled_from([0, 5, -5]),
    odd=st.sampled_from([0.0, -0.0, 1.0, math.nan, math.inf, -math.inf]),
    seed=st.integers(0, 99),
)
def test_any_length_size_and_odd_value_gives_the_figures_of_float64(
    tmp_path, dtype, count, exponent, offset, odd, seed
):
    random = np.random.default_rng(seed)
    values = np.ldexp(random.standard_normal(count) + offset, exponent)
    values[random.integers(count)] = odd
    tensor = torch.from_numpy(values).to(getattr(torch, dtype))
    expected = statistics_of(tensor.double().numpy())

    found = recorded(tmp_path, Function(lambda: tensor), settings=STATS).stats("output")

    for key in ("min", "max", "zeros", "nan", "inf", "negative_inf"):
        assert getattr(found, key) == getattr(expected, key), key
    for key, gain in {"norm": 1, "fingerprint": 1, "mean": count**-0.5}.items():
        assert getattr(found, key) == pytest.approx(getattr(expected, key), abs=2e-6 * gain * (expected.norm or 0)), key


def test_a_tensor_that_changes_in_place_is_summarized_again(tmp_path):
    model = Function(lambda x: model.first(model.first(x)), first=Function(lambda x: x.add_(1)))
    capture = recorded(tmp_path, model, torch.zeros(3, dtype=torch.int64), settings=STATS)
    assert [capture.stats(name).max for name in ("input.0", "output")] == [0, 2]


def test_the_same_bytes_in_another_dtype_have_their_own_statistics(tmp_path):
    ones = torch.ones(2, dtype=torch.float64)
    capture = recorded(tmp_path, Function(lambda: (ones, ones.view(torch.int64))), settings=STATS)
    assert [capture.stats(f"output.{at}").max for at in (0, 1)] == [1, 0x3FF << 52]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rank_with_kernels_matches_one_without(tmp_path, monkeypatch, dtype):
    model = llama().to(dtype)
    compiled = recorded(tmp_path, model, prompt(), settings=STATS)
    monkeypatch.setattr(kernels, "summary_sums", None)
    assert compared(compiled, recorded(tmp_path, model, prompt(), settings=STATS)).verdict == "match"
