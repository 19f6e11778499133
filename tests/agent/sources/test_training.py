import contextlib
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

import dumpd
from dumpd.agent.session.step_counter import QUIET_SECONDS
from tests.support.models import Function, mlp

X = torch.arange(24.0).reshape(2, 3, 4).sin()


def network(in_place=False, reentrant=None):
    block = mlp()
    block[1].inplace = in_place
    run = block if reentrant is None else lambda x: checkpoint(block, x, use_reentrant=reentrant)
    return Function(lambda x: run(run(x)), block=block)


def train(model, path=None):
    optimizer = torch.optim.Adam(model.parameters())
    with dumpd.record(path, model, grads=True, params=True) if path else contextlib.nullcontext():
        for step in range(4):
            with dumpd.context(phase="train"):
                loss = model(X.clone().requires_grad_()).square().sum()
            loss.backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize(("in_place", "reentrant"), [(True, None), (False, True), (False, False), (True, False)])
def test_gradients_are_the_same_in_every_style_and_training_is_untouched(tmp_path, in_place, reentrant):
    train(network(), tmp_path / "plain")
    train(bare := network(in_place, reentrant))
    optimizer = train(model := network(in_place, reentrant), tmp_path / "styled")
    plain, styled = dumpd.load(tmp_path / "plain"), dumpd.load(tmp_path / "styled")

    assert (styled.problems, styled.steps, len(_global_optimizer_pre_hooks)) == ([], 4, 0)
    assert all(map(torch.equal, model.parameters(), bare.parameters()))
    for name in ("block.0.output.grad", "block.1.input.0.grad", "block.1.output.grad", "block.input.0.grad"):
        for call in range(2):
            found = styled.tensor(name, step=0, call=call, phase="train")
            assert torch.equal(found, plain.tensor(name, step=0, call=call))
    state = optimizer.state[model.block[0].weight]["exp_avg"]
    assert torch.equal(styled.tensor("block.0.weight.optimizer.exp_avg", step=3), state)
    assert torch.allclose(*(styled.tensor("block.0.weight.grad", step=step) / (step + 1) for step in range(2)))
    again = [tags["call"] for tags in styled.tags("block.0.output") if tags.get("recompute") and not tags["step"]]
    assert again == ([] if reentrant is None else [1, 0])


def test_a_recompute_that_differs_is_named(tmp_path):
    drop = nn.Sequential(nn.Dropout(), nn.Linear(4, 4))
    with dumpd.record(tmp_path, drop):
        checkpoint(drop, X.clone().requires_grad_(), use_reentrant=True, preserve_rng_state=False).sum().backward()
    capture = dumpd.load(tmp_path)
    assert capture.steps == 1
    assert "the recompute of 0.output" in capture.problems[0]


def test_main_grad_is_read_once_reduced_and_before_it_is_cleared(tmp_path):
    model = nn.Linear(4, 1, bias=False)
    model.weight.main_grad = main = torch.zeros(1, 4)
    model.weight.register_hook(lambda gradient: main.add_(gradient) * 0)
    with dumpd.record(tmp_path, model, params=True):
        for factor in (0, 2):
            model(torch.ones(4)).sum().backward()
            main.mul_(factor)
    assert [dumpd.load(tmp_path).tensor("weight.grad", step=step)[0, 0] for step in range(2)] == [1, 2]


def test_a_step_awaits_its_gradients_until_capture_is_disabled(controller):
    job = controller.attach(model := mlp())
    controller.client.step(1, job=job, grads=True)
    loss = model(X).sum()
    time.sleep(2 * QUIET_SECONDS)
    loss.backward()
    capture = controller.finished(job)
    assert (capture.problems, capture.tensor("2.output.grad").sum()) == ([], X.numel())

    controller.client.enable(job=job)
    loss = model(X).sum()
    controller.client.disable(job=job)
    loss.backward()
    assert [name for name in controller.finished(job).names() if "grad" in name] == []


def test_operators_have_their_lines_and_leave_no_mode_behind(tmp_path):
    def inner(x):
        return (x * 2).softmax(x.ndim - 1).view(2, 3, 4)

    model = nn.Sequential(nn.Linear(4, 4), Function(inner))
    with dumpd.record(tmp_path, model, ops=True, filter='module == "1"'):
        result = model(X)
        with pytest.raises(RuntimeError):
            model(X[0])
        assert torch._C._len_torch_dispatch_stack() == 0
    capture = dumpd.load(tmp_path)
    assert torch.equal(capture.tensor("1.op.aten._softmax.output", step=0), result)
    assert capture.tags("1.op.aten.mul.output")[0]["source"] == f"{__file__}:{inner.__code__.co_firstlineno + 1}"
    assert all(name.startswith("1.") for name in capture.names())


@pytest.mark.parametrize("settings", [{}, {"mode": "stats"}])
@pytest.mark.parametrize(("change", "differs"), [(1e-7, False), (0.01, True)])
def test_a_recompute_may_round_differently_and_no_more(tmp_path, settings, change, differs):
    def kernel(x):
        return x.index_add(0, torch.tensor([1]), x[1:] * change * torch.is_grad_enabled())

    part = Function(kernel)
    model = Function(lambda x: checkpoint(part, x, use_reentrant=True), part=part)
    with dumpd.record(tmp_path, model, **settings):
        model(X.clone().requires_grad_()).sum().backward()
    assert bool(dumpd.load(tmp_path).problems) == differs


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False])
def test_nested_checkpoints_repeat_the_right_call_on_another_thread(tmp_path, outer, inner):
    def twice(x):
        return checkpoint(block, block(x), use_reentrant=inner)

    model = Function(lambda x: checkpoint(twice, x, use_reentrant=outer), block=(block := mlp()))
    with dumpd.record(tmp_path, model, grads=True), warnings.catch_warnings(), ThreadPoolExecutor(1) as other:
        warnings.simplefilter("ignore")  # The inner checkpoint first runs with autograd off.
        with dumpd.context(phase="train"):
            loss = model(X.clone().requires_grad_()).sum()
        other.submit(loss.backward).result()
    capture = dumpd.load(tmp_path)
    found = capture.tags("block.0.output") + capture.tags("block.0.output.grad")
    assert (capture.problems, {(tags["parent"], tags["phase"]) for tags in found}) == ([], {("block", "train")})
    assert torch.equal(capture.tensor("block.output.grad", call=1), torch.ones_like(X))


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False, None])
def test_a_shared_module_is_repeated_in_order_by_each_backward_pass(tmp_path, outer, inner):
    def region(x):
        x = shared(x)
        return shared(shared(x) if inner is None else checkpoint(shared, x, use_reentrant=inner))

    def twice(x):
        return checkpoint(region, checkpoint(region, x, use_reentrant=outer), use_reentrant=outer)

    model = Function(twice, shared=(shared := nn.Linear(4, 4)))
    with dumpd.record(tmp_path, model, grads=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loss = model(X.clone().requires_grad_()).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    capture = dumpd.load(tmp_path)
    assert capture.problems == []
    assert {tags["call"] for tags in capture.tags("shared.output.grad")} == set(range(6))


def test_an_optimizer_that_runs_the_passes_itself(tmp_path):
    model = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    with dumpd.record(tmp_path, model, params=True):
        for _ in range(2):
            optimizer.step(lambda: model(torch.ones(4)).sum().backward())
            optimizer.zero_grad(set_to_none=False)
    assert [dumpd.load(tmp_path).tensor("weight.grad", step=step).sum() for step in range(2)] == [4, 4]


def test_a_weight_whose_gradient_is_awaited_can_be_swapped(tmp_path):
    model = Function(lambda x: x * model.scale(model.linear.bias), linear=nn.Linear(4, 4), scale=nn.Tanh())
    with dumpd.record(tmp_path, model, grads=True):
        model(X).sum().backward()
        torch.utils.swap_tensors(model.linear.bias, nn.Parameter(torch.ones(4)))
    assert "scale.input.0.grad" in dumpd.load(tmp_path).names()


@pytest.mark.models
@pytest.mark.parametrize("eager", [False, True])
def test_a_compiled_optimizers_state_is_kept_or_said_to_be_missing(tmp_path, eager):
    def backend(graph, inputs):
        traces.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    traces, model = [], mlp()
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend=backend)
    torch._dynamo.reset()
    with dumpd.record(tmp_path, model, params=True, eager=eager):
        for _ in range(3):
            model(X).sum().backward()
            step()
    capture = dumpd.load(tmp_path)
    assert [each for each in traces if "dumpd/agent" in each] == []
    kept = capture.tags(name) if (name := "0.bias.optimizer.exp_avg") in capture.names() else []
    assert (len(kept) == 3) != ("the optimizer ran compiled" in str(capture.problems))
    assert len(kept) == 3 or not eager


def test_a_rank_that_the_filter_leaves_out_lacks_no_operator(tmp_path):
    for rank in range(2):
        with dumpd.record(tmp_path, model := mlp(), ops=True, filter="rank == 0", parallel={"tp": (rank, 2)}):
            model(X)
    assert dumpd.load(tmp_path).problems == []


def test_a_kernels_workspace_is_not_kept(tmp_path):
    with dumpd.record(tmp_path, model := nn.LSTM(4, 8), ops=True):
        model(X)
    capture = dumpd.load(tmp_path)
    kept = [capture.tensor(name, call=0) for name in capture.names() if name.startswith("op.")]
    assert {each.dtype for each in kept} == {torch.float32}


def test_switching_during_each_pass_changes_nothing_and_leaves_nothing(controller):
    def switch(moment):
        if moments and moments[0] == moment:
            moments.pop(0)
            if len(moments) % 2:
                controller.client.enable(job=job, grads=True, params=True, ops=True)
            else:
                controller.client.disable(job=job)

    def trained(model):
        model.block[1].register_forward_hook(lambda *_: switch("forward"))
        model.block[0].weight.register_hook(lambda _: switch("backward"))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            waiting = moments[2:]
            del moments[2:]
            model(X).square().sum().backward()
            assert torch._C._len_torch_dispatch_stack() == 0
            optimizer.step()
            moments.extend(waiting)
        return list(model.parameters())

    moments = []
    bare = trained(network(reentrant=False))
    job = controller.attach(model := network(reentrant=False))
    moments += ["backward", "forward", "backward", "backward", "forward", "backward"]
    assert all(map(torch.equal, bare, trained(model)))
    controller.finished(job)
    result = model(X)
    assert (moments, dict(result.grad_fn.metadata), len(_global_optimizer_pre_hooks)) == ([], {}, 0)


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"enable_grad": True}, ["2.input.0", "2.output", "2.output.grad", "2.input.0.grad"]),
        ({"enable_grad": True, "enable_value": False}, ["2.output.grad", "2.input.0.grad"]),
        ({"enable_model_grad": True, "enable_value": False}, ["2.bias.grad", "2.weight.grad"]),
        ({"enable_model_grad": True}, ["2.input.0", "2.output", "2.bias.grad", "2.weight.grad"]),
        ({"enable_model_value": True}, ["2.weight", "2.bias", "2.input.0", "2.output"]),
    ],
)
def test_sglangs_keys_choose_the_gradients(controller, keys, names):
    job = controller.attach(model := mlp())
    body = {"job": job, "enable": True, "filter": "search('__2', name)", **keys}
    controller.http.post("/dumper/configure", json=body).raise_for_status()
    model(X).sum().backward()
    torch.optim.Adam(model.parameters()).step()
    controller.client.disable(job=job)
    capture = controller.finished(job)
    assert (capture.problems, sorted(capture.names())) == ([], sorted(names))


def test_gradients_cannot_be_kept_for_one_request(tmp_path):
    with pytest.raises(dumpd.DumpdError, match='Set "request_id" to null'):
        dumpd.record(tmp_path, mlp(), request_id="a", grads=True).__enter__()


@pytest.mark.parametrize("key", ["grads", "ops"])
def test_settings_that_cannot_work_say_what_to_change(controller, tmp_path, key):
    answer = controller.http.post("/step", json={"job": controller.attach(mlp(), compiled=True), key: True})
    assert (answer.is_error, "eager" in answer.text) == (True, True)
    with torch.no_grad(), dumpd.record(tmp_path, model := mlp(), filter='kind == "output"', **{key: True}):
        model(X)
    assert f'"{key}" was on, and no' in dumpd.load(tmp_path).problems[0]
