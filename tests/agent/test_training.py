import contextlib
import time

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

import dumpd
from dumpd.agent.recorders import QUIET_SECONDS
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
