"""A program's own compiled function calls the model. These tests need no Inductor."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import dumpd
from tests.support.captures import during
from tests.support.models import mlp

pytestmark = pytest.mark.filterwarnings("ignore")

X, ROOT = torch.ones(4), "module == ''"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def in_a_container(model):
    step = torch.compile(nn.Sequential(model, nn.Identity()), backend="eager")
    return lambda: step(X)


def in_one_branch(model):
    step = torch.compile(lambda x, is_wanted: model(x) if is_wanted else -x, backend="eager")
    return lambda: (step(X, False), step(X, True))


def with_other_tensors_as_weights(model):
    weights = {name: each.clone() for name, each in model.named_parameters()}
    step = torch.compile(lambda x: torch.func.functional_call(model, weights, (x,)), backend="eager")
    return lambda: step(X)


@pytest.mark.parametrize("style", [in_a_container, in_one_branch, with_other_tensors_as_weights])
def test_its_step_is_counted_and_it_is_not_compiled_again(tmp_path, style):
    (run := style(model := Net()))()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert during(tmp_path, model, lambda _: (model(X), run()), filter=ROOT).steps == 2


def test_two_recordings_compile_it_once_and_leave_nothing(tmp_path):
    model = Net()
    step = torch.compile(lambda x: model(x), backend=(backend := CompileCounter()))
    with dumpd.record(tmp_path / "a", model, filter=ROOT), dumpd.record(tmp_path / "b", model, filter=ROOT):
        step(X), step(X)
    assert [dumpd.load(tmp_path / each).steps for each in "ab"] == [2, 2]
    assert (backend.frame_count, vars(model).keys()) == (1, vars(Net()).keys())


def test_a_forward_that_the_program_sets_while_it_runs_is_kept(tmp_path):
    model = Net()
    patch = torch.compiler.disable(lambda: setattr(model, "forward", torch.neg))
    step = torch.compile(lambda x: (model(x), patch()), backend="eager")
    capture = during(tmp_path, model, lambda _: (step(X), model(X)), filter=ROOT)
    assert (capture.tensor("output", step=1).equal(-X), model.forward) == (True, torch.neg)
