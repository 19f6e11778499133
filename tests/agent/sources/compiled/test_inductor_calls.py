"""The ways in which a program compiles its model and calls it. The models are mostly products, which need no C++."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import dumpd
from dumpd.agent.runtime.sites import find_sites
from dumpd.agent.sources.compiled.linears import linears_among
from dumpd.agent.sources.compiled.origins.graph import TensorPlace
from dumpd.agent.sources.compiled.owners import Owners
from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.agent.ownership.test_other_users import assert_no_marker, request_of, serve
from tests.support import compiled_shards
from tests.support.captures import compared, during, recorded
from tests.support.forks import run_ranks

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.models]

X = compiled_shards.X


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.between, self.second = nn.Linear(32, 32), nn.Identity(), nn.Linear(32, 32)
        self.eval()

    def forward(self, x):
        return self.second(self.between(self.first(x)))


def in_place(model):
    model.compile(fullgraph=True)
    return model


def by_forward(model):
    model.forward = torch.compile(model.forward, fullgraph=True)
    return model


def by_call(model):
    """As transformers compiles its decode steps."""
    return torch.compile(model.__call__, fullgraph=True)


def in_a_function(model):
    return torch.compile(lambda x: model(x), fullgraph=True)


def by_its_own_name(model):
    return torch.compile(model.forward, fullgraph=True)


def calls_of(capture, name):
    return [(tags["step"], tags["call"]) for tags in capture.tags() if tags["name"] == name]


@pytest.mark.parametrize("is_attached_first", [False, True])
@pytest.mark.parametrize("style", [in_place, by_forward, by_call, in_a_function, by_its_own_name])
def test_each_call_is_a_step_however_the_model_was_compiled(controller, tmp_path, style, is_attached_first):
    model = Net()
    job = controller.attach(model) if is_attached_first else None
    expected = (run := style(model))(X)
    job = job or controller.attach(model)
    with torch.compiler.set_stance("fail_on_recompile"):
        with controller.client.capture(job=job):
            outputs = [run(X), run(X)]
        capture = controller.finished(job)
        outputs.append(run(X))
    assert all(each.equal(expected) for each in outputs)
    assert (capture.problems, calls_of(capture, "first.output")) == ([], [(0, 0), (1, 0)])
    assert capture.replicas[0].ranks[0].end.fused == ["between"]
    assert compared(during(tmp_path, Net(), lambda net: (net(X), net(X))), capture).verdict == "match"


@pytest.mark.parametrize("eager", [False, True])
def test_compiled_steps_after_a_plain_one_are_captured(tmp_path, eager):
    (decode := by_call(model := Net()))(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        capture = during(tmp_path, model, lambda _: (model(X), decode(X), decode(X)), eager=eager)
    steps = [(0, 0), (1, 0), (2, 0)]
    assert (capture.problems, calls_of(capture, "second.output")) == ([], steps)
    assert calls_of(capture, "between.output") == (steps if eager else steps[:1])


@pytest.mark.parametrize("settings", [{}, {"filter": "module == ''"}, {"eager": True}])
def test_a_function_that_was_compiled_before_has_its_steps_beside_plain_ones(tmp_path, settings):
    (step := in_a_function(model := Net()))(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        capture = during(tmp_path, model, lambda _: (model(X), step(X + 1), step(X + 2), model(X)), **settings)
        step(X)
    assert (capture.problems, capture.steps, vars(model).keys()) == ([], 4, vars(Net()).keys())
    assert capture.tensor("input.0", step=2).equal(X + 2)
    assert capture.tensor("output", step=2).equal(model(X + 2))


def test_a_function_that_was_compiled_in_a_recording_is_not_compiled_again_after_it(tmp_path):
    step = in_a_function(model := Net())
    first = during(tmp_path, model, lambda _: step(X))
    with torch.compiler.set_stance("fail_on_recompile"):
        step(X)
        assert compared(first, during(tmp_path, model, lambda _: step(X))).verdict == "match"
    assert list(replay(first, Net(), Options()))[-1].verdict == "match"


def test_what_a_function_hides_of_the_root_is_said_when_arming_and_never_matches(controller, tmp_path):
    job = controller.attach(model := Net())
    (step := torch.compile(lambda x: model(x)[1:]))(X)
    with controller.client.capture(job=job):
        assert "hides the root's output" in controller.job(job).warnings[0]
        step(X)
    capture, eager = controller.finished(job), recorded(tmp_path, other := Net(), X)
    assert "only inside a compiled function" in capture.problems[0]
    assert [compared(*pair).verdict for pair in [(eager, capture), (capture, capture)]] == ["incomplete"] * 2
    other.second.bias += 1
    assert compared(recorded(tmp_path, other, X), capture).cause.module == "second"


def test_a_training_step_is_one_step_and_neither_a_part_nor_a_twin_is_any(tmp_path):
    model, twin = Net(), Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    @torch.compile(backend="eager")
    def train(net, x):
        optimizer.zero_grad()
        (output := net(x)).sum().backward()
        optimizer.step()
        return output

    head = torch.compile(lambda x: model.second(x), backend="eager")
    with torch.enable_grad():
        train(model, X)
        with dumpd.record(tmp_path, model, filter="module == ''"):
            outputs = train(twin, X), train(model, X), head(X), train(model, X)
    capture = dumpd.load(tmp_path)
    assert (capture.problems, capture.steps) == ([], 2)
    assert [capture.tensor("output", step=at).equal(outputs[2 * at + 1]) for at in (0, 1)] == [True, True]


class Broken(Net):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


@pytest.mark.parametrize("kind", [Net, Broken])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_each_turn_of_a_loop_in_a_compiled_function_is_a_step(tmp_path, kind, method):
    model = kind()
    once = {"__call__": lambda x: model(x), "forward": lambda x: model.forward(x)}[method]

    @torch.compile(backend=lambda graph, inputs: graph)
    def loop(x):
        for _ in range(3):
            x = once(x)
            torch._dynamo.graph_break()

    loop(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert during(tmp_path, model, lambda _: loop(X)).steps == 3


def test_a_function_without_guards_has_steps_too_and_one_that_goes_past_the_root_is_reported(tmp_path):
    model = Net()
    step = torch.compile(lambda x: model(x), options={"guard_filter_fn": lambda guards: [False] * len(guards)})
    past = torch.compile(lambda x: model.second(model.first(x)))
    capture = during(tmp_path, model, lambda _: (step(X), model(X), past(X)))
    assert "was not seen to call the model" in capture.problems[0]
    assert calls_of(capture, "second.output") == [(0, 0), (1, 0)]


def test_a_function_whose_guards_meet_a_hook_is_not_compiled_at_each_call(tmp_path):
    (model := Net()).second.register_forward_hook(lambda *_: None)
    head = torch.compile(lambda x: model.second(x), backend=(backend := CompileCounter()))
    assert during(tmp_path, model, lambda _: [head(model(X)) for _ in range(3)]).steps == 3
    assert backend.frame_count == 1


def test_another_thread_keeps_its_steps_while_a_function_hides_dumpd(tmp_path):
    model = Net()

    def run_beside(graph, inputs):
        (thread := threading.Thread(target=torch.no_grad()(model), args=(X,))).start()
        thread.join()
        return graph

    capture = during(tmp_path, model, lambda _: torch.compile(torch.neg, backend=run_beside)(X))
    assert (capture.problems, calls_of(capture, "between.output")) == ([], [(0, 0)])


def test_modules_under_a_compiled_method_count_as_fused(tmp_path):
    class Outer(Net):
        def forward(self, x):
            return torch.compile(Net.forward)(self, x)

    end = (capture := recorded(tmp_path, Outer(), X)).replicas[0].ranks[0].end
    assert (capture.problems, end.fused, end.never_ran) == ([], ["between"], [])
    assert compared(recorded(tmp_path, Net(), X), capture).verdict == "match"


def test_another_model_with_equal_weights_is_not_taken_for_this_one(tmp_path):
    own, twin = torch.compile(model := Net()), torch.compile(copy.deepcopy(model))
    capture = during(tmp_path, own, lambda _: (own(X), twin(X + 1)))
    assert (capture.problems, calls_of(capture, "first.output")) == ([], [(0, 0)])


class Twice(Net):
    def forward(self, x, y):
        self.first(x)  # The compiler drops this call, so the next one gets its number.
        return super().forward(y)


def test_calls_that_the_compiler_renumbers_raise_no_alarm_and_hide_no_bug(tmp_path):
    eager, compiled = recorded(tmp_path, Twice(), X, -X), torch.compile(model := Twice())
    assert compared(eager, recorded(tmp_path, compiled, X, -X)).verdict == "match"
    model.between = nn.Threshold(0, 1)
    assert compared(eager, recorded(tmp_path, compiled, X, -X)).verdict == "diverged"


def test_threads_that_share_compiled_code_keep_their_own_steps(tmp_path):
    (model := in_place(Net()))(X)
    with dumpd.record(tmp_path, model), ThreadPoolExecutor(3) as pool:
        list(pool.map(torch.no_grad()(model), [X + at for at in range(12)]))
    capture = dumpd.load(tmp_path)
    assert (capture.problems, capture.steps) == ([], 12)
    for step in range(12):
        for pair in [("input.0", "first.input.0"), ("output", "second.output")]:
            assert torch.equal(*(capture.tensor(name, step=step) for name in pair))


def test_a_step_that_loses_its_hooks_to_another_threads_compiled_one_says_so(tmp_path):
    (decode := by_call(model := Net()))(X)

    def run_beside(*_):
        hook.remove()
        (thread := threading.Thread(target=torch.no_grad()(decode), args=(X,))).start()
        thread.join()

    hook = model.between.register_forward_pre_hook(run_beside)
    assert "other threads called the model compiled" in recorded(tmp_path, model, X).problems[0]


class Unbiased(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def test_an_output_has_just_the_bias_that_its_module_adds(tmp_path):
    (model := Net()).first = Unbiased(32, 32)
    bias = model.second.bias.data
    del model.second.bias
    model.second.register_buffer("bias", bias)
    eager, compiled = (recorded(tmp_path, each, X) for each in (model, torch.compile(model)))
    assert compiled.tensor("first.output").equal(eager.tensor("first.output"))
    assert {"second.output", "second.product"} & set(compiled.names()) == {"second.product"}
    assert compared(eager, compiled).verdict == "match"


def test_two_ranks_that_dtensor_splits_match_one_eager_rank(tmp_path):
    run_ranks("compiled_shards", 2, tmp_path)
    eager, compiled = recorded(tmp_path, compiled_shards.model(), X), dumpd.load(tmp_path / "compiled")
    for rank, part in enumerate(eager.tensor("0.output").chunk(2, -1)):
        torch.testing.assert_close(compiled.tensor("0.output", rank=rank), part)
    parts = [compiled.tensor("2.output", rank=rank) for rank in (0, 1)]
    torch.testing.assert_close(sum(parts), eager.tensor("2.output"))
    assert (compiled.problems, compared(eager, compiled).verdict) == ([], "match")
    (other := compiled_shards.model())[2].bias += 1
    assert compared(recorded(tmp_path, other, X), compiled).cause.module == "2"
    hooked = dumpd.load(tmp_path / "hooked")
    assert {name for name in hooked.names() if name.startswith("2.")} == {"2.input.0", "2.product"}


@pytest.mark.parametrize(("has_bias", "names"), [(True, ("input.0", "output")), (False, ("operand", "product"))])
def test_linears_that_share_a_weight_each_have_their_values(tmp_path, has_bias, names):
    model = Net()
    model.second.weight = model.first.weight
    if has_bias:  # They run in the reverse of their order, which only the biases show.
        model._modules = dict(reversed(model._modules.items()))
    else:
        model.first.bias = model.second.bias = None
    eager, compiled = (recorded(tmp_path, each, X) for each in (model, torch.compile(model)))
    for module in ("first", "second"):
        for name, usual in zip(names, ("input.0", "output"), strict=True):
            assert compiled.tensor(f"{module}.{name}").equal(eager.tensor(f"{module}.{usual}"))
    assert compared(eager, compiled).verdict == "match"
    model._modules = dict(reversed(model._modules.items()))
    reordered = recorded(tmp_path, torch.compile(model), X)
    assert [compared(each, reordered).verdict for each in (eager, compiled)] == ["match"] * 2


class Sliced(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight)[:, :32]


class Holder(nn.Sequential):
    def forward(self, x):
        return self[0](x)


def test_a_product_that_differs_is_no_excuse_for_the_input_that_it_becomes(tmp_path):
    model = Holder(net := Net())
    net.first = Sliced(32, 32, bias=False)
    compiled = recorded(tmp_path, torch.compile(model), X)
    net.first.register_forward_hook(lambda _, given, result: 2 * result)
    assert compared(recorded(tmp_path, model, X), compiled).cause.name == "0.second.input.0"


def test_a_shared_weight_gives_no_module_the_values_of_another(tmp_path):
    (model := Net()).first = Sliced(32, 32, bias=False)
    model.second.weight, model.second.bias = model.first.weight, None
    eager, whole = (recorded(tmp_path, each, X) for each in (model, torch.compile(model)))
    assert list(replay(whole, model, Options()))[-1].verdict == "match"
    model.second = Holder(model.second)
    model.second.compile()  # The first of the two runs eagerly.
    part = recorded(tmp_path, model, X)
    for capture, name in [(whole, "second.product"), (part, "second.0.product")]:
        assert capture.tensor(name).equal(eager.tensor("second.output"))


def test_memory_that_has_passed_to_another_weight_names_the_new_owner():
    first, second = linears = linears_among(find_sites(model := Net()))
    (owners := Owners(linears)).begin_graph(0)
    weight = model.first.weight.data
    assert owners.at(TensorPlace.of(weight.T)) == [first]
    model.first.weight.data, model.second.weight.data = model.second.weight.data, weight
    owners.begin_graph(0)
    assert owners.at(TensorPlace.of(weight.T)) == [second]


def test_a_transposed_convolution_is_no_call_of_the_module_whose_weight_it_takes(tmp_path):
    class Tied(nn.Sequential):
        def forward(self, x):
            return self[0](nn.functional.conv_transpose1d(x, self[0].weight))

    model, x = Tied(nn.Conv1d(6, 6, 3, bias=False)), X[None]
    capture = recorded(tmp_path, torch.compile(model), x)
    assert calls_of(capture, "0.output") == [(0, 0)]
    assert capture.tensor("0.output").equal(capture.tensor("output"))


@torch.library.custom_op("engine::scaled_product", mutates_args=["out"])
def scaled_product(out: torch.Tensor, x: torch.Tensor, packed: torch.Tensor, scale: torch.Tensor) -> None:
    out.copy_(x @ packed.float().T * scale)


class Quantized(nn.Module):
    def __init__(self, linear, *, has_own_kernel):
        super().__init__()
        self.register_buffer("scale", linear.weight.abs().amax(1) / 127)
        self.register_buffer("packed", (linear.weight / self.scale[:, None]).round().to(torch.int8))
        self.has_own_kernel = has_own_kernel

    def forward(self, x):
        if not self.has_own_kernel:
            return torch._weight_int8pack_mm(x, self.packed, self.scale)
        scaled_product(out := torch.empty_like(x), x, self.packed, self.scale)
        return out


def test_a_kernel_that_takes_a_quantized_weight_and_its_scales_shows_its_operand_and_product(tmp_path):
    model = Net()
    model.first, model.second = (
        Quantized(model.first, has_own_kernel=True),
        Quantized(model.second, has_own_kernel=False),
    )
    eager, clean = (recorded(tmp_path, each, X) for each in (model, torch.compile(model)))
    for module in ("first", "second"):
        assert clean.tensor(f"{module}.operand").equal(eager.tensor(f"{module}.input.0"))
        assert clean.tensor(f"{module}.product").equal(eager.tensor(f"{module}.output"))
    assert [compared(eager, clean).verdict, list(replay(clean, model, Options()))[-1].verdict] == ["match"] * 2
    model.between = nn.Threshold(0, 1)
    cause = compared(recorded(tmp_path, model, X), clean).cause
    assert (cause.module, "far apart from second.operand on" in cause.evidence) == ("", True)
    model.between = nn.Identity()
    # The first product may differ in any run, since no other has agreed. The second's shows where the fault lies.
    for module, blamed in [(model.first, ""), (model.second, "second")]:
        with module.register_forward_hook(lambda _, given, result: 2 * result):
            assert compared(recorded(tmp_path, model, X), clean).cause.module == blamed
    model.first.scale *= 1.1
    spoiled = recorded(tmp_path, torch.compile(model), X)
    assert [compared(each, spoiled).cause.module for each in (clean, eager)] == ["first"] * 2


@torch.library.custom_op("engine::experts", mutates_args=())
def mixed(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    picks = scores.argmax(-1)
    return torch.einsum("ti,toi->to", torch.einsum("ti,toi->to", x, up[picks]).relu(), down[picks])


mixed.register_fake(lambda x, *_: torch.empty_like(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(4, 32, 32) / 6) for _ in range(2))

    def forward(self, x, scores):
        return mixed(x, self.up, self.down, scores)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 4, bias=False), Experts()
        self.gate.weight.data = torch.eye(4, 32)

    def forward(self, x):
        return self.experts(x, self.gate(x))


def test_a_kernel_that_takes_all_the_experts_shows_their_product_and_a_tie_in_it_is_no_fault(tmp_path):
    (model := Net()).first = Mixture()
    x, run = torch.randn(24, 32), torch.compile(model)
    x[3, :4] = torch.tensor([2, 2, 0, 0])
    tipped = [x + 1e-6 * torch.eye(32)[at] for at in (0, 1)]
    eager, compiled, flipped = (
        recorded(tmp_path, *each) for each in zip((model, run, run), tipped[:1] + tipped, strict=True)
    )
    assert compiled.tensor("first.experts.product").equal(eager.tensor("first.experts.output"))
    assert [compared(each, flipped).verdict for each in (eager, compiled)] == ["incomplete"] * 2
    model.first.experts.down *= 1.1
    assert compared(compiled, recorded(tmp_path, run, tipped[0])).cause.module == "first.experts"


@torch.library.custom_op("engine::by_expert", mutates_args=())
def by_expert(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


by_expert.register_fake(torch.empty_like)


def test_rows_that_may_be_sorted_for_experts_are_not_kept_for_one_request(tmp_path):
    class Sorting(Mixture):
        def forward(self, ids):
            x = ids[:, None].float().repeat(1, 32)
            return by_expert(self.experts(by_expert(x), self.gate(x)))

    run, requests = torch.compile(Sorting()), [request_of(1, 2), request_of(0, 2)]
    capture = during(tmp_path, run, lambda _: serve(run, requests, 1), request_id="probe")
    assert_no_marker(capture)
    assert (capture.problems, "gate.output" in capture.names()) == ([], True)
