"""The Triton kernels that Inductor writes for a GPU, run in Triton's interpreter."""

import inspect

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

from tests.support.captures import compared, recorded

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.triton]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "interpreter")
    monkeypatch.setattr(InterpretedFunction, "src", property(lambda it: inspect.getsource(it.fn)), raising=False)
    with torch._inductor.config.patch(cpu_backend="triton", compile_threads=1):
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


@torch.autocast("cpu", torch.float16)
def test_a_weight_that_a_kernel_only_casts_names_its_linear(tmp_path):
    model, x = Net().eval(), torch.linspace(-1, 1, 64).view(4, 16)
    eager, compiled = (recorded(tmp_path, each, x) for each in (model, torch.compile(model)))
    names = [f"{module}.{side}" for module in ("first", "twin", "second") for side in ("input.0", "output")]
    assert [tags["name"] for tags in compiled.tags()] == ["input.0", *names, "output"]
    for name in names:
        assert compiled.tensor(name).equal(eager.tensor(name).half())
    assert compared(eager, compiled).verdict == "match"


class Gated(nn.Module):
    """Its products end in each way that a template can: plainly, with a bias, an activation and a residual."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.plain, self.biased = nn.Linear(16, 32, bias=False), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 16), nn.Linear(16, 16, bias=False)
        self.batched = nn.Linear(8, 16).requires_grad_(False)

    def forward(self, x):
        x = self.biased(self.plain(x)[:, 16:])
        x = x + self.down(self.up(x).relu())
        return self.batched(x.view(-1, 2, 8).transpose(0, 1))  # Its rows cannot be folded.


TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 1}


@pytest.mark.parametrize("is_cast", [False, True])
def test_products_that_inductor_writes_itself_have_their_values(tmp_path, is_cast):
    model, x = Gated().eval(), torch.linspace(-1, 1, 80).view(5, 16)
    with torch._inductor.config.patch(TEMPLATES), torch.autocast("cpu", torch.float16, enabled=is_cast):
        run = torch.compile(model, dynamic=False)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.no_grad():
            expected, (code,) = run_and_get_code(run, x)
        eager, compiled = (recorded(tmp_path, each, x) for each in (model, run))
    assert (code.count("triton_tem_") > 3, "extern_kernels." in code) == (True, False)
    assert compiled.tensor("output").equal(expected)
    for name in eager.names():
        found = compiled.tensor(name)
        torch.testing.assert_close(found, eager.tensor(name).to(found.dtype), msg=name, atol=2e-3, rtol=0)
    assert compared(eager, compiled).verdict == "match"
