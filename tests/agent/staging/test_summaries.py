import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpd import kernels
from dumpd.agent.staging.chunks import flat_chunks
from dumpd.store.format.statistics import ROW, statistics_of
from tests.support.captures import assert_same_statistics, compared, recorded
from tests.support.examples import examples
from tests.support.models import Function, llama, prompt
from tests.support.processes import run_with_torch

STATS = {"mode": "stats"}
VALUES = torch.arange(140_003.0).sin().mul(9).round()
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64)
TENSORS = {
    **{str(dtype): VALUES.to(dtype) for dtype in DTYPES},
    "empty": torch.zeros(0, 3),
    "strided": VALUES[:3000].view(30, 100).T,
    "long and strided": VALUES.repeat(2)[::2],
    "long and transposed": VALUES[:140_000].view(350, 400).T,
    "expanded": VALUES.to(torch.float8_e4m3fn).expand(2, 3, -1),
    "expanded integers": VALUES.abs().to(torch.uint32).expand(3, -1),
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
@settings(max_examples=examples(60))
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


@given(shape=st.lists(st.integers(1, 5), max_size=4), size=st.integers(1, 40), data=st.data())
def test_chunks_give_any_layout_in_row_major_order(shape, size, data):
    tensor = torch.arange(math.prod(shape)).view(shape).permute(data.draw(st.permutations(range(len(shape)))))
    found, expected = flat_chunks(tensor, size), tensor.reshape(-1).split(size)
    assert [each.tolist() for each in found] == [each.tolist() for each in expected]


def test_no_layout_or_value_takes_memory_in_proportion_to_the_tensor(tmp_path):
    code = f"""
import torch, dumpd
def peak(): return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) // 1024
mask = torch.full((4096, 4096), torch.finfo().min).triu_(1)
with dumpd.record({str(tmp_path)!r}, mode="stats"):
    dumpd.dump("first", mask[:2, :2])
    before = peak()
    dumpd.dump("x", (mask, mask.T, mask.view(torch.int64), torch.ones(4096).expand(2, 4096, -1)))
print(peak() - before)
"""
    assert int(run_with_torch(code)) < 50


def test_a_sparse_tensor_too_large_for_the_queue_is_never_made_dense(controller, monkeypatch):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", "1MiB")
    model = Function(lambda: (torch.eye(8).to_sparse(), torch.eye(1024).to_sparse()))
    with controller.client.capture(job=controller.attach(model), **STATS) as capture:
        model()
    assert (capture.status, capture.tensors, capture.dropped) == ("incomplete", 1, 1)


def test_numpy_may_be_set_to_raise_on_an_underflow(tmp_path):
    ids = torch.cat([torch.zeros(2**18), VALUES]).long()
    with np.errstate(all="raise"):
        assert recorded(tmp_path, Function(lambda: ids), settings=STATS).stats("output").max == 9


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
