"""The Triton kernel. On the simulated device, Triton's interpreter runs it."""

import math

import pytest
import torch

import dumpd
from tests.support.captures import assert_same_statistics, recorded
from tests.support.models import Function

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _small_parts(gpu, monkeypatch):
    gpu.use_triton(monkeypatch)
    monkeypatch.setattr("dumpd.agent.staging.cuda.stager.SMALL_BYTES", 2**13)
    monkeypatch.setattr("dumpd.agent.staging.cuda.fused._MIN_PART", 2048)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_agrees_with_the_definition(gpu, tmp_path, dtype):
    values, top = gpu.put(torch.arange(7200.0).sin().mul(9).round().div(7).to(dtype)), torch.finfo(dtype).max
    special = gpu.put(torch.tensor([1, 0, math.nan, math.inf, -math.inf, -math.inf, top, -top / 4], dtype=dtype))
    results = {
        "long": values[1:],
        "short": values[:1025],
        "columns": values.view(90, 80)[:, 7:77],
        "heads": values.view(2, 9, 20, 20).transpose(1, 2),
        "expanded": values[:90, None].expand(90, 70),
        "five axes": values.view(2, 3, 3, 20, 20).transpose(1, 3),
        "special": special,
        "nothing finite": special[2:5],
        "integers": values[:50].long(),
    }
    model = Function(lambda: results)
    model.weight = torch.nn.Parameter(values)  # The kernel is compiled for the devices that hold weights.
    with dumpd.record(tmp_path / "brief", model, mode="stats", fingerprints=False), gpu.no_waiting():
        model()

    brief = dumpd.load(tmp_path / "brief")
    assert brief.problems == []
    assert_same_statistics(brief, recorded(tmp_path, model), rel=1e-4)
    # Each of the four large values is read where it lies, and the three small ones share a launch.
    assert sorted(gpu.tensors_per_launch) == [1, 1, 1, 1, 3]
