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
        mixed = self.merged(x @ keys.mT @ values)  # These depend on weights, and are none.
        mixed = self.normed(mixed * self.gain if torch.compiler.is_compiling() else mixed)
        return functional.linear(mixed, self.normed.weight[:8])  # Nor is this a call.


def test_a_weight_that_is_worked_out_of_a_modules_tensors_names_that_module(tmp_path):
    run, x, names = torch.compile(model := Worked(), dynamic=True), X[:12].view(3, 4, 16), {}
    eager, compiled = (recorded(tmp_path, each, x) for each in (model, run))
    for module in ("keys", "values", "merged", "normed"):
        names |= {f"{module}.operand": f"{module}.input.0", f"{module}.product": f"{module}.output"}
    assert sorted(tags["name"] for tags in compiled.tags()) == sorted(["input.0", *names, "output"])
    for name, usual in names.items():
        expected = eager.tensor(usual).flatten(0, 1)
        torch.testing.assert_close(compiled.tensor(name), expected, msg=name, atol=1e-4, rtol=1e-4)
    assert [compared(eager, compiled).verdict, list(replay(compiled, Worked(), Options()))[-1].verdict] == ["match"] * 2
    model.gain.fill_(1.02)
    spoiled = recorded(tmp_path, run, x)
    assert (compared(eager, spoiled).verdict, compared(compiled, spoiled).cause.name) == ("diverged", "normed.operand")


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.even, self.odd, self.last = nn.Linear(16, 16), nn.Linear(16, 15), nn.Linear(15, 16, bias=False)
        self.padded, self.batched = nn.Linear(16, 16), nn.Linear(16, 15).requires_grad_(False)

    def forward(self, x):
        batch = self.batched(x[:12].view(4, 3, 16).transpose(0, 1))  # Its rows cannot be folded.
        x = self.last(self.odd(self.even(x)))
        return self.padded(torch.constant_pad_nd(x, (0, 0, 0, 3)))[:-3], batch


def test_the_padding_that_inductor_adds_is_cut_and_the_models_own_is_kept(tmp_path, monkeypatch):
    for name in {"check_device", "has_triton", "has_triton_for_device"} & vars(pad_mm).keys():
        monkeypatch.setattr(pad_mm, name, lambda *_: True)  # Inductor pads only on a GPU.
    with torch._inductor.config.patch(force_shape_pad=True):
        eager, compiled = (recorded(tmp_path, each, X) for each in (Odd(), torch.compile(Odd())))
    assert sorted(compiled.names()) == sorted(eager.names())
    for name in eager.names():
        torch.testing.assert_close(compiled.tensor(name), eager.tensor(name), msg=name)
    assert compared(eager, compiled).verdict == "match"


class Branched(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.low, self.middle, self.high = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, x):
        def positive(x):
            return torch.cond(x.mean() > 2, lambda x: self.high(x), lambda x: self.middle(x), (x,))

        return torch.cond(x.mean() > 0, positive, lambda x: self.low(x), (x,))


def test_a_weight_that_a_branch_casts_names_its_linear(tmp_path):
    run = torch.compile(model := Branched())
    for module, x in {"low": -X, "middle": X, "high": X + 3}.items():
        with torch.autocast("cpu", torch.bfloat16):
            compiled, expected = recorded(tmp_path, run, x), model.get_submodule(module)(x)
        assert compiled.names() == ["input.0", f"{module}.input.0", f"{module}.output", "output"]
        assert compiled.tensor(f"{module}.output").equal(expected)


class Integers(nn.Module):
    def __init__(self, shift):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("codes", torch.randint(-8, 8, (16, 16), dtype=torch.int8))
        self.register_buffer("scale", torch.ones(16))
        self.step = torch.tensor(0.5**shift)

    def forward(self, x):
        return torch._int_mm((x / self.step).to(torch.int8), self.codes.T) * self.step * self.scale


def test_quantized_numbers_are_stored_as_they_are_and_prove_no_fault(tmp_path):
    x = (X * 8).round() / 8
    coarse, fine = (recorded(tmp_path, torch.compile(nn.Sequential(Integers(shift))), x) for shift in (3, 4))
    assert coarse.tensor("0.operand").equal((x * 8).to(torch.int8))
    assert (coarse.tensor("0.product") / 8).equal(coarse.tensor("output"))
    assert fine.tensor("0.product").equal(2 * coarse.tensor("0.product"))
    eager = recorded(tmp_path, nn.Sequential(Integers(3)), x)
    assert [compared(*pair).verdict for pair in [(coarse, fine), (eager, fine)]] == ["match"] * 2


def test_statistics_of_quantized_numbers_raise_no_alarm_and_hide_no_bug(tmp_path):
    model, x = nn.Sequential(Integers(4), nn.Linear(16, 16)), (X * 8).round() / 8

    def statistics(run):
        return recorded(tmp_path, run, x, settings={"mode": "stats"})

    compiled, verdicts = statistics(torch.compile(model)), []
    for gain in (1, 1.005, 3):  # The second is as much as a step of the grid can do.
        with model[0].register_forward_hook(lambda _, given, result: gain * result):  # noqa: B023
            verdicts.append(compared(statistics(model), compiled).verdict)
    assert verdicts == ["match", "incomplete", "diverged"]


class Rectified(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def test_weights_that_freezing_has_packed_name_their_modules_and_raise_no_alarm(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Flatten(), Rectified(88, 16)).eval(), X.view(1, 4, 13, 4)
    eager, unfrozen = (recorded(tmp_path, each, x) for each in (model, torch.compile(model)))
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        frozen = recorded(tmp_path, torch.compile(model), x)
    for name, usual in {"0.operand": "0.input.0", "0.product": "0.output", "2.operand": "2.input.0"}.items():
        torch.testing.assert_close(frozen.tensor(name), eager.tensor(usual), msg=name)
    assert frozen.tensor("2.product").shape == unfrozen.tensor("2.product").shape  # MKL's lacks the bias.
    assert [compared(each, frozen).verdict for each in (eager, unfrozen)] == ["match"] * 2
