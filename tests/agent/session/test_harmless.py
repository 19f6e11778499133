"""The model cannot tell that it is being captured."""

import contextlib
import copy
import dataclasses
import gc
import inspect
import pickle
import threading
import weakref
from collections import ChainMap, UserDict
from collections.abc import Mapping
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import dumpd
from dumpd.agent.session.capture import RankCapture
from dumpd.engines import Adapter, EngineStep, Packing
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import run_with_torch, wait_until


def footprint(model):
    return {
        path: (sorted(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for path, module in model.named_modules()
    }


def test_training_is_bit_identical_and_draws_no_random_numbers(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.BatchNorm1d(8))

    def train():
        torch.manual_seed(1)
        model.zero_grad()
        (output := model(torch.randn(4, 8))).square().sum().backward()
        return output, model[0].weight.grad.clone(), torch.get_rng_state()

    bare = train()
    with dumpd.record(tmp_path, model):
        assert all(map(torch.equal, train(), bare))


def test_a_fused_fast_path_is_still_taken(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 4, batch_first=True)).eval()
    tokens = torch.randn(2, 9, 32)
    with torch.no_grad():
        bare = model(tokens)
        with dumpd.record(tmp_path, model):
            assert torch.equal(model(tokens), bare)


def test_the_models_own_dispatch_mode_sees_no_extra_operator(tmp_path):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    model, seen, grid = Function(lambda x: x.T), [], torch.ones(2, 3)
    with dumpd.record(tmp_path, model), Operators():
        model(grid)
    assert seen == [torch.ops.aten.permute.default]


@pytest.mark.parametrize("settings", [{}, {"grads": True, "params": True}, {"trigger": "nan"}], ids=str)
@pytest.mark.parametrize("is_a_mode", [True, False], ids=["mode", "subclass"])
def test_the_models_own_torch_function_sees_no_extra_call(tmp_path, settings, is_a_mode):
    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    def train():
        given = torch.ones(4) if is_a_mode else torch.ones(4).as_subclass(Subclass)
        with Mode() if is_a_mode else contextlib.nullcontext():
            dumpd.dump("result", result := model(given))
            result.sum().backward()

    model, seen = mlp(), []
    train()
    bare, seen = seen, []
    with dumpd.record(tmp_path, model, **settings):
        train()
    assert (seen, dumpd.load(tmp_path).problems) == (bare, [])


def test_another_librarys_patch_of_graph_replay_outlives_a_capture(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph, times: times)
    with dumpd.record(tmp_path, model := mlp()):
        model(torch.ones(4))
        ours = torch.cuda.CUDAGraph.replay
        torch.cuda.CUDAGraph.replay = lambda graph: ours(graph, times=2)
    assert torch.cuda.CUDAGraph.replay(None) == 2


def test_tensors_inside_a_transform_are_counted_with_a_remedy(tmp_path):
    model, batch = Function(lambda x: torch.vmap(model.inner)(x), inner=mlp()), torch.randn(3, 4)
    with dumpd.record(tmp_path, model):
        result = model(batch)
    assert torch.equal(result, model(batch))
    (problem,) = dumpd.load(tmp_path).problems
    assert "dropped 8 tensors: it is inside a transform of torch.func" in problem


def test_while_idle_only_the_root_is_touched(controller):
    model = llama()
    bare = footprint(model)
    job = controller.attach(model)
    idle = footprint(model)
    assert [path for path in bare if idle[path] != bare[path]] == [""]

    with controller.client.capture(job=job):
        model(prompt())
        assert footprint(model) != idle
    assert footprint(model) == idle
    controller.detach_all()
    assert footprint(model) == bare


def test_with_no_controller_the_model_serves_and_detach_leaves_no_thread():
    model, threads = mlp(), set(threading.enumerate())
    bare = model(torch.ones(4))
    agent = dumpd.attach(model)
    assert dumpd.attach(model) is agent
    assert torch.equal(model(torch.ones(4)), bare)
    agent.detach()
    agent.detach()
    assert set(threading.enumerate()) <= threads


def test_an_attached_model_can_be_inspected_copied_and_pickled():
    model = mlp()
    signature = inspect.signature(model.forward)
    agent = dumpd.attach(model)
    clone, pickled = copy.deepcopy(model), pickle.dumps(model)
    assert inspect.signature(model.forward) == signature
    agent.detach()

    assert b"dumpd" not in pickled
    assert torch.equal(pickle.loads(pickled)(torch.ones(4)), model(torch.ones(4)))
    clone[2].bias.data += 1
    assert torch.allclose(clone(torch.ones(4)), model(torch.ones(4)) + 1)


def test_a_model_that_pickles_itself_leaves_dumpd_out_too(tmp_path):
    model = torch.fx.symbolic_trace(mlp())
    with dumpd.record(tmp_path, model):
        pickled = pickle.dumps(model)
    assert torch.equal(pickle.loads(pickled)(torch.ones(4)), model(torch.ones(4)))


def test_an_attached_model_compiles_as_one_graph():
    model = Function(lambda x: (dumpd.dump("x", x), x.sin())[1])
    agent = dumpd.attach(model)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(torch.ones(3)), torch.ones(3).sin())
    agent.detach()


def test_the_agent_does_not_keep_a_model_alive(controller):
    model = mlp()
    dumpd.attach(model, job="dropped", controller=controller.address)
    wait_until(lambda: controller.live_ranks("dropped"))
    controller.client.step(job="dropped")
    model(torch.ones(4))
    controller.finished("dropped")

    model = weakref.ref(model)
    wait_until(lambda: gc.collect() is None or model() is None)
    wait_until(lambda: not controller.live_ranks("dropped"))


@pytest.mark.parametrize("make_copy", [copy.copy, nn.Module._replicate_for_data_parallel.__name__], ids=["copy", "dp"])
def test_a_shallow_copy_runs_its_own_attributes(tmp_path, make_copy):
    model = Function(lambda: "original", child=Function(lambda: "original"))
    with dumpd.record(tmp_path, model):
        for module in (model, model.child):
            twin = make_copy(module) if callable(make_copy) else getattr(module, make_copy)()
            twin.function = lambda: "copy"
            assert (twin(), module()) == ("copy", "original")


@pytest.mark.filterwarnings("ignore")
def test_an_attached_model_can_be_scripted_and_traced(tmp_path):
    model, ones = mlp(), torch.ones(4)
    agent = dumpd.attach(model)
    scripted = torch.jit.script(model)
    agent.detach()
    with dumpd.record(tmp_path, model):
        traced = torch.jit.trace(model, ones, check_trace=False)
        output = model(ones)

    assert torch.equal(scripted(ones), output)
    assert torch.equal(traced(ones), output)
    assert (dumpd.load(tmp_path).status, dumpd.load(tmp_path).steps) == ("complete", 1)


def test_a_result_that_raises_when_looked_at_does_not_reach_the_model(tmp_path):
    class Touchy(torch.Tensor):
        @property
        def is_nested(self):
            raise KeyError("no")

    model = Function(Touchy)
    with dumpd.record(tmp_path, model):
        assert type(model()) is Touchy
    assert "capturing output failed with KeyError" in dumpd.load(tmp_path).problems[0]


def draw(*_):
    return torch.rand(2)


class LazyMapping(Mapping):
    __getitem__, __iter__, __len__ = draw, lambda _: iter("x"), lambda _: 1


class LazyDict(dict):
    __getitem__, items = draw, lambda _: [("x", draw())]


class LazyUserDict(UserDict):
    __getitem__ = draw


class LazyList(list):
    def __iter__(self):
        yield draw()


@dataclasses.dataclass
class LazyField:
    x: object

    __getattribute__ = draw


class Proxy:
    __class__ = property(draw)


@pytest.mark.parametrize(
    ("make", "stored"),
    [
        (LazyMapping, None),
        (lambda: MappingProxyType(LazyMapping()), None),
        (lambda: LazyDict(x=draw), None),
        (lambda: LazyUserDict(x=draw), None),
        (lambda: LazyDict(x=torch.ones(1)), ["output.x"]),
        (lambda: LazyUserDict(x=torch.ones(1)), ["output.x"]),
        (lambda: ChainMap({"x": torch.ones(1)}, {"x": None}), ["output.x"]),
        (lambda: LazyList([torch.ones(1)]), ["output.0"]),
        (lambda: LazyField(torch.ones(1)), ["output.x"]),
        (Proxy, []),
    ],
)
def test_reading_a_lazy_result_runs_none_of_its_code(tmp_path, make, stored):
    model, state = Function(make), torch.get_rng_state()
    with dumpd.record(tmp_path, model, grads=stored is None):
        model()
    assert torch.equal(torch.get_rng_state(), state)
    capture = dumpd.load(tmp_path)
    assert capture.names() == (stored or [])
    assert any("only by running code" in problem for problem in capture.problems) == (stored is None)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"ops": True}, {"request_id": "probe"}, {"ops": True, "request_id": "probe"}],
    ids=["ops", "request_id", "both"],
)
def test_following_operators_changes_no_bit(tmp_path, mode, autocast, settings):
    def run(x):
        square = x[0, :, :17]
        return (
            model.head(x[:, -1:]),
            model.pair(x[0, :, :8], x[1, :, :8]),
            functional.scaled_dot_product_attention(x, x, x),
            torch.linalg.svdvals(x[0]),
            torch.linalg.matrix_norm(x[0], "nuc"),
            torch.linalg.eigvalsh(square + square.T),
            torch.linalg.pinv(torch.complex(square, square.T)),
            torch.pinverse(square),
        )

    torch.manual_seed(0)
    model, x = Function(run, head=nn.Linear(256, 256), pair=nn.Bilinear(8, 8, 8)), torch.randn(3, 17, 256)
    step = EngineStep(["probe"], lambda: Packing(["probe"], [3], torch.arange(3)))
    with mode(), torch.autocast("cpu", enabled=autocast):
        bare = model(x)
        with dumpd.record(tmp_path, model, **settings), Adapter("ours").step(model, step):
            assert [torch.equal(*both) for both in zip(model(x), bare, strict=True)] == [True] * len(bare)
    assert "request_id" in settings or "op.aten.linalg_svdvals.output" in dumpd.load(tmp_path).names()


@pytest.mark.parametrize("method", ["begin_step", "update_hooks", "end_forward", "close_step"])
def test_a_fault_in_dumpds_own_bookkeeping_ends_the_capture_and_spares_the_model(controller, monkeypatch, method):
    def fail(*args, **kwargs):
        raise MemoryError

    job, tokens = controller.attach(model := mlp()), torch.ones(4)
    bare = model(tokens)
    controller.client.enable(job=job)
    with monkeypatch.context() as patch:
        patch.setattr(RankCapture, method, fail)
        assert all(torch.equal(model(tokens), bare) for _ in range(3))
    assert any("dumpd itself failed with MemoryError" in each for each in controller.finished(job).problems)

    with controller.client.capture(job=job) as capture:
        model(tokens)
    assert (capture.status, capture.steps) == ("complete", 1)


def test_a_process_forks_and_exits_cleanly_with_no_controller():
    code = """
import os, sys, torch, dumpd
model = torch.nn.Linear(2, 2)
dumpd.attach(model)
if (child := os.fork()) == 0:
    model(torch.ones(2))
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run_with_torch(code) == "7\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"job": "a/b"}, "cannot be a job name"),
        ({"controller": "http://127.0.0.1:1"}, "not its HTTP URL"),
        ({"parallel": {"tp": (2, 2)}}, "rank < size"),
        ({"model": print}, "needs a torch.nn.Module"),
    ],
)
def test_attach_checks_its_arguments_at_once(arguments, cause):
    with pytest.raises(dumpd.DumpdError, match=cause):
        dumpd.attach(**{"model": mlp(), **arguments})
