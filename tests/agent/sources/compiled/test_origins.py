"""Linears whose weight the compiled code works on before it multiplies."""

import pytest
import torch
from torch import nn
from torch._inductor.fx_passes import pad_mm
from torch.nn import functional
from torch.nn.utils import parametrizations

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import compared, recorded

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.models]

X = torch.linspace(-1, 1, 13 * 16).view(13, 16).cos()


class Dequantized(nn.Module):
    """Each half of a row has its own scale, so the product cannot be scaled afterwards."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (16, 2, 8), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(16, 2, 1) / 16)

    def forward(self, x):
        return functional.linear(x, (self.codes * self.scales).flatten(1))


class Merged(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.low, self.high = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)

    def forward(self, x):
        return functional.linear(x, self.weight + self.high.weight @ self.low.weight, self.bias)


class Worked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.keys, self.values = Dequantized(), Dequantized()  # One kernel makes both their weights.
        self.merged, self.normed = Merged(), parametrizations.weight_norm(nn.Linear(16, 16))
        self.gain = torch.ones(())
        self.eval()

    def forward(self, x):
        keys, values = self.keys(x), self.values(x)
        mixed = self.merged(x @ keys.T @ values)  # These depend on weights, and are none.
        return self.normed(mixed * self.gain if torch.compiler.is_compiling() else mixed)


def test_a_weight_that_is_worked_out_of_a_modules_tensors_names_that_module(tmp_path):
    run = torch.compile(model := Worked())
    eager, compiled = (recorded(tmp_path, each, X) for each in (model, run))
    names = {"normed.input.0": "normed.input.0", "normed.output": "normed.output"}
    for module in ("keys", "values", "merged"):
        names |= {f"{module}.operand": f"{module}.input.0", f"{module}.product": f"{module}.output"}
    assert sorted(tags["name"] for tags in compiled.tags()) == sorted(["input.0", *names, "output"])
    for name, usual in names.items():
        torch.testing.assert_close(compiled.tensor(name), eager.tensor(usual), msg=name, atol=1e-4, rtol=1e-4)
    assert [compared(eager, compiled).verdict, list(replay(compiled, Worked(), Options()))[-1].verdict] == ["match"] * 2
    model.gain.fill_(1.02)
    assert compared(eager, recorded(tmp_path, run, X)).cause.name == "normed.input.0"


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.even, self.odd, self.last = nn.Linear(16, 16), nn.Linear(16, 15), nn.Linear(15, 16, bias=False)
        self.padded = nn.Linear(16, 16)

    def forward(self, x):
        x = self.last(self.odd(self.even(x)))
        return self.padded(functional.pad(x, (0, 0, 0, 3)))[:-3]


def test_the_padding_that_inductor_adds_is_cut_and_the_models_own_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(pad_mm, "check_device", lambda *_: True)
    monkeypatch.setattr(pad_mm, "has_triton", lambda: True)
    with torch._inductor.config.patch(force_shape_pad=True):
        eager, compiled = (recorded(tmp_path, each, X) for each in (Odd(), torch.compile(Odd())))
    assert compiled.names() == eager.names()
    for name in eager.names():
        torch.testing.assert_close(compiled.tensor(name), eager.tensor(name), msg=name)
    assert compared(eager, compiled).verdict == "match"


class Integers(nn.Module):
    def __init__(self, shift):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("codes", torch.randint(-8, 8, (16, 16), dtype=torch.int8))
        self.step = torch.tensor(0.5**shift)

    def forward(self, x):
        return torch._int_mm((x / self.step).to(torch.int8), self.codes.T) * self.step


def test_quantized_numbers_are_stored_as_they_are_and_prove_no_fault(tmp_path):
    x = (X * 8).round() / 8
    coarse, fine = (recorded(tmp_path, torch.compile(nn.Sequential(Integers(shift))), x) for shift in (3, 4))
    assert coarse.tensor("0.operand").equal((x * 8).to(torch.int8))
    assert (coarse.tensor("0.product") / 8).equal(coarse.tensor("output"))
    assert fine.tensor("0.product").equal(2 * coarse.tensor("0.product"))
    eager = recorded(tmp_path, nn.Sequential(Integers(3)), x)
    assert [compared(*pair).verdict for pair in [(coarse, fine), (eager, fine)]] == ["match"] * 2


def test_a_weight_that_freezing_has_packed_is_known_by_its_values(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).eval(), X.view(1, 4, 13, 4).repeat(1, 1, 1, 2)
    with torch._inductor.config.patch(freezing=True):
        eager, frozen = (recorded(tmp_path, each, x) for each in (model, torch.compile(model)))
    for module in "01":
        torch.testing.assert_close(frozen.tensor(f"{module}.operand"), eager.tensor(f"{module}.input.0"))
        torch.testing.assert_close(frozen.tensor(f"{module}.product"), eager.tensor(f"{module}.output"))
    assert compared(eager, frozen).verdict == "match"
