"""Captures of code that Inductor compiled, with default settings."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import dumpd
from dumpd.analysis.replay.replay import replay
from dumpd.analysis.scan.scan import scan
from dumpd.comparator.model.options import Options
from tests.agent.ownership.test_other_users import MARKER, assert_no_marker, request_of, serve
from tests.support.captures import compared, during, recorded

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.models]

WIDTH = 32
IDS = (torch.arange(18) * 7 % 50).reshape(2, 9)


class Faulty(nn.Module):
    """Its gain applies only in compiled code, and can be changed without compiling again."""

    def __init__(self):
        super().__init__()
        self.gain = torch.ones(())

    def spoiled(self, x):
        return x * self.gain if torch.compiler.is_compiling() else x


class Norm(Faulty):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return self.spoiled(x) * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight


class Activation(Faulty):
    def forward(self, x):
        return functional.silu(self.spoiled(x))


class Untransposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, WIDTH) / 6), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return x @ self.weight + self.bias


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Attention(Faulty):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), Untransposed()

    def forward(self, x):
        queries, keys, values = self.qkv(x).unflatten(0, (2, 1, -1)).chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(self.spoiled(queries), keys, values, is_causal=True)
        return self.out(mixed.flatten(0, 2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(WIDTH, 2 * WIDTH), Activation()
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp = Attention(), Norm(), Mlp()

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(self.norm(x))  # Inductor folds this sum into the product.


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(50, WIDTH), nn.ModuleList([Layer(), Layer()])
        self.squash, self.head = Squashed(WIDTH, WIDTH), nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.embed.weight
        self.eval()

    def forward(self, input_ids):
        x = self.embed(input_ids).flatten(0, 1)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.squash(x).unflatten(0, input_ids.shape))


LINEARS = [f"layers.{at}.{name}" for at in (0, 1) for name in ("attention.qkv", "attention.out", "mlp.up", "mlp.down")]


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("eager"), Decoder(), IDS)


def assert_as_eager(capture, eager, modules, **tolerances):
    for name in (f"{module}.{side}" for module in modules for side in ("input.0", "output")):
        found, expected = capture.tensor(name), eager.tensor(name)
        torch.testing.assert_close(found, expected.reshape(found.shape).to(found.dtype), msg=name, **tolerances)


@pytest.mark.parametrize("is_wrapper_attached", [True, False])
def test_every_linear_is_captured_with_no_recompile_and_the_same_bits(controller, eager, is_wrapper_attached):
    compiled = torch.compile(model := Decoder(), fullgraph=True)
    with torch.no_grad():
        expected = compiled(IDS)
        job = controller.attach(compiled if is_wrapper_attached else model)
        with torch.compiler.set_stance("fail_on_recompile"):
            with controller.client.capture(job=job):
                outputs = [compiled(IDS)]
            outputs.append(compiled(IDS))

    capture = controller.finished(job)
    assert [each.equal(expected) for each in (*outputs, capture.tensor("output"))] == [True] * 3
    assert_as_eager(capture, eager, [*LINEARS, "head"], atol=1e-4, rtol=1e-4)
    assert (capture.problems, len(capture.names())) == ([], 2 * len(LINEARS) + 6)
    found = capture.tensor("squash.operand"), capture.tensor("squash.product").tanh()
    torch.testing.assert_close(
        found, (eager.tensor("squash.input.0"), eager.tensor("squash.output")), atol=1e-4, rtol=0
    )
    assert {"layers.0", "layers.1.norm", "squash"} <= set(capture.replicas[0].ranks[0].end.fused)
    assert [compared(*pair).verdict for pair in [(eager, capture), (capture, eager), (capture, capture)]] == [
        "match"
    ] * 3


def test_a_bug_that_only_compiled_code_has_is_located_to_the_enclosing_module(tmp_path, eager):
    compiled = torch.compile(model := Decoder())
    clean = recorded(tmp_path, compiled, IDS)
    assert list(replay(clean, Decoder(), Options()))[-1].verdict == "match"
    enclosing = {
        "layers.1.attention": "layers.1.attention",
        "layers.1.mlp.act": "layers.1.mlp",
        "layers.0.norm": "layers.0",
    }
    for faulty, expected in enclosing.items():
        model.get_submodule(faulty).gain.fill_(1.02)
        capture = recorded(tmp_path, compiled, IDS)
        model.get_submodule(faulty).gain.fill_(1)
        summaries = compared(eager, capture), compared(clean, capture), list(replay(capture, Decoder(), Options()))[-1]
        assert [(each.verdict, each.cause.module) for each in summaries] == [("diverged", expected)] * 3
        first = compared(clean, capture, exact=True).inexact[0]
        assert (first.modules[0], first.unseen) == (expected, "children")
    assert "layers.0.norm" in summaries[0].cause.evidence


def test_a_nan_that_fused_code_makes_is_located_to_the_enclosing_module(tmp_path):
    (model := Decoder()).layers[1].norm.gain.fill_(torch.inf)
    assert list(scan(recorded(tmp_path, torch.compile(model), IDS)))[-1].cause.module == "layers.1"


def test_a_filter_that_leaves_fused_code_uncovered_gives_no_match(tmp_path):
    compiled, capture = torch.compile(Decoder()), functools.partial(recorded, tmp_path)
    assert "the compiler fused" in capture(compiled, IDS, settings={"filter": 'module_class == "Norm"'}).problems[0]
    for text, verdict in {"layer_id == 0": "incomplete", "layer_id == 0 or module == ''": "match"}.items():
        sides = [capture(each, IDS, settings={"filter": text}) for each in (Decoder(), compiled)]
        assert (sides[1].problems, compared(*sides).verdict) == ([], verdict)


def test_layers_that_share_their_compiled_code_keep_their_names(tmp_path, eager):
    for layer in (model := Decoder()).layers:
        layer.compile()
    capture = recorded(tmp_path, model, IDS)
    assert_as_eager(capture, eager, [*LINEARS, "layers.1", "squash"], atol=1e-4, rtol=1e-4)
    assert compared(eager, capture).verdict == "match"


def test_weights_that_autocast_copies_still_name_their_modules(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 16), nn.Linear(16, 16)).eval()
    with torch.autocast("cpu", torch.bfloat16):
        sides = [
            recorded(tmp_path, each, torch.linspace(-1, 1, 96).view(2, 3, 4, 4))
            for each in (model, torch.compile(model))
        ]
    assert_as_eager(sides[1], sides[0], "034", atol=0.02, rtol=0.02)
    assert compared(*sides).verdict == "match"


class Packed(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.first, self.second, self.order = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), order

    def forward(self, ids):
        return self.second(self.order(self.first(ids[:, None].float().repeat(1, 4)), ids))


def sorted_outside(x, ids):
    return torch.compiler.disable(lambda: x[ids.argsort(descending=True)])()


def shifted(x, ids):
    return torch.cat([x[1:], x[:1]])


@pytest.mark.parametrize(
    "order", [lambda x, ids: x, lambda x, ids: x[(ids.flip(0) == MARKER).long()], sorted_outside, shifted]
)
def test_one_requests_rows_are_kept_only_while_compiled_code_leaves_rows_in_place(tmp_path, order):
    compiled, requests = torch.compile(model := Packed(order)), [request_of(1, 1), request_of(0, 2), request_of(2, 2)]
    capture = during(
        tmp_path, compiled, lambda _: serve(compiled, requests, 1), request_id="probe", filter="module != ''"
    )
    assert_no_marker(capture)
    # torch has a mode of its own around a graph's first run, and pops whichever is on top.
    assert not torch._C._len_torch_dispatch_stack()
    if (own := torch.tensor([[1.0], [2.0]]).repeat(1, 4)) is order(own, torch.tensor([1, 2])):
        torch.testing.assert_close(capture.tensor("second.output"), model.second(model.first(own)))
    assert ("dropped" in " ".join(capture.problems)) == (own is not order(own, torch.tensor([1, 2])))


def test_a_model_that_is_also_called_plainly_has_its_hooks_in_those_steps(tmp_path):
    compiled = torch.compile(model := Decoder())
    with torch.no_grad(), dumpd.record(tmp_path, model):
        for each in (compiled, model, compiled):
            each(IDS)
    steps = [tags["step"] for tags in dumpd.load(tmp_path).tags() if tags["name"] == "layers.0.norm.output"]
    assert (steps, dumpd.load(tmp_path).steps, "forward" in vars(model)) == ([1], 3, False)
