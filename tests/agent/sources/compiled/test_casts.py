"""The Triton kernels that Inductor writes for a GPU, run in Triton's interpreter."""

import inspect

import pytest
import torch
from torch import nn

from dumpd.agent.sources.compiled import owners
from tests.support.captures import compared, recorded

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.triton]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "interpreter")
    monkeypatch.setattr(InterpretedFunction, "src", property(lambda it: inspect.getsource(it.fn)), raising=False)
    monkeypatch.setattr(owners, "is_on_host", lambda _: False)  # So no weight is recognized by its values.
    with torch._inductor.config.patch(cpu_backend="triton", compile_threads=1), torch.autocast("cpu", torch.float16):
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.twin = (nn.Linear(16, 16) for _ in range(3))
        self.twin.weight = self.second.weight

    def forward(self, x):
        x = self.second(self.twin(self.first(x).relu()))
        weight = self.first.weight  # None of these is a call of the linear.
        return nn.functional.linear(nn.functional.linear(x, weight * 2), weight.flip(0)) @ weight


def test_a_weight_that_a_kernel_only_casts_names_its_linear(tmp_path):
    model, x = Net().eval(), torch.linspace(-1, 1, 64).view(4, 16)
    eager, compiled = (recorded(tmp_path, each, x) for each in (model, torch.compile(model)))
    names = [f"{module}.{side}" for module in ("first", "twin", "second") for side in ("input.0", "output")]
    assert [tags["name"] for tags in compiled.tags()] == ["input.0", *names, "output"]
    for name in names:
        assert compiled.tensor(name).equal(eager.tensor(name).half())
    assert compared(eager, compiled).verdict == "match"
