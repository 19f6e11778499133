"""The `eager` setting, `compiled=True`, and modules that stay silent."""

import dataclasses
import threading
import types

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import dumpd
from dumpd.agent.session.tracker import trackers_of
from tests.support.captures import compared, during, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import Ranks, wait_until

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.arange(8.0).reshape(2, 4)


class Backend:
    """Counts compilations and runs of compiled code."""

    def __init__(self):
        self.compiled = self.runs = 0

    def __call__(self, graph, inputs):
        def run(*args):
            self.runs += 1
            return graph(*args)

        self.compiled += 1
        return run


def compile_whole(model, backend):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    return compiled, compiled


def compile_around_what_is_attached(model, backend):
    return model, torch.compile(model, backend=backend, fullgraph=True)


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model, model


def compile_a_function(model, backend):
    return model, torch.compile(lambda x: model(x), backend=backend, fullgraph=True)


def compile_one_part(model, backend):
    model[0] = torch.compile(nn.Sequential(model[0]), backend=backend)
    return model, model


STYLES = [compile_whole, compile_around_what_is_attached, compile_in_place, compile_a_function, compile_one_part]


@pytest.mark.parametrize("style", STYLES)
def test_eager_steps_are_captured_and_compiled_code_returns_as_it_was(controller, style):
    attached, serve = style(nn.Sequential(Function(lambda x: x * 2), *mlp()), backend := Backend())
    job = controller.attach(attached)
    expected = serve(X)
    compiled, runs = backend.compiled, backend.runs

    controller.client.step(2, job=job, eager=True)
    outputs = [serve(X) for _ in range(2)]
    assert backend.runs == runs
    outputs.append(serve(X))
    capture = controller.finished(job)
    outputs.append(serve(X))

    assert (backend.compiled, backend.runs) == (compiled, 3 * runs)
    assert all(torch.equal(output, expected) for output in outputs)
    assert (capture.problems, capture.steps) == ([], 2)
    assert torch.equal(capture.tensor("3.output", step=1), expected)
    assert capture.replicas[0].ranks[0].manifest.settings["eager"] is True


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_capture_of_another_compilers_code_names_eager_and_changes_nothing(controller, style, has_run):
    attached, serve = style(nn.Sequential(Function(lambda x: x * 2), *mlp()), backend := Backend())
    job = controller.attach(attached)
    if has_run:
        serve(X)
    with controller.client.capture(job=job):
        serve(X)
    serve(X)

    assert (backend.compiled, backend.runs) == (1, 2 + has_run)
    assert '"eager": true' in controller.finished(job).problems[0]


@pytest.mark.parametrize("is_tapped", [False, True])
@pytest.mark.parametrize("style", [compile_around_what_is_attached, compile_in_place, compile_a_function])
def test_eager_with_a_request_id_leaves_the_graph_for_that_request_alone(controller, style, is_tapped):
    job = controller.attach(model := nn.Sequential(Function(lambda x: x * 2), *mlp()), compiled=is_tapped)
    expected = (serve := style(model, backend := Backend())[1])(X)
    controller.client.step(1, job=job, eager=True, request_id="probe")
    runs = []
    for request in ("other", "probe", "other"):
        with dumpd.context(request_id=request):
            serve(X if request == "probe" else -X)
        runs.append(backend.runs)
    capture = controller.finished(job)
    assert (runs, backend.compiled, capture.problems, capture.steps) == ([2, 2, 3], 1, [], 1)
    assert torch.equal(capture.tensor("3.output"), expected)


def test_eager_cannot_be_asked_of_some_ranks_only(controller):
    job = controller.attach(mlp())
    answer = controller.http.post("/configure", json={"job": job, "enable": True, "eager": True, "ranks": [0]})
    assert (answer.status_code, "rank == 0" in answer.json()["detail"]) == (400, True)


def test_record_takes_eager_too(tmp_path):
    compiled = torch.compile(mlp(), backend=(backend := Backend()))
    compiled(X)
    capture = recorded(tmp_path, compiled, X, settings={"eager": True})
    assert compared(recorded(tmp_path, mlp(), X), capture).verdict == "match"
    assert backend.runs == 1


def test_a_checkpointed_pass_is_recomputed_as_eagerly_as_it_ran(controller):
    part = torch.compile(mlp(), backend="aot_eager")
    model = Function(lambda x: torch.utils.checkpoint.checkpoint(part, x, use_reentrant=False), part=part)
    job = controller.attach(model)

    def gradient():
        return torch.autograd.grad(model(X).sum(), next(part.parameters()))[0]

    expected = gradient()
    controller.client.step(1, job=job, eager=True)
    assert [torch.equal(gradient(), expected) for _ in range(2)] == [True, True]


@pytest.mark.faults
@pytest.mark.parametrize("is_in_a_function", [False, True])
def test_busy_ranks_leave_and_rejoin_compiled_code_on_the_same_steps(controller, tmp_path, is_in_a_function):
    with Ranks(2, tmp_path) as ranks:
        ranks.call("build_compiled_counter", is_in_a_function=is_in_a_function)
        job = ranks.attach(controller)
        ranks.call("spin")
        for _ in range(3):
            capture = controller.client.enable(job=job, eager=True).jobs
            wait_until(lambda: controller.client.get_capture(job).steps > 2)
            controller.client.disable(job=job)
            assert controller.finished(job).problems == [], capture
            wait_until(lambda: not any(ranks.call("runs_eagerly")))
        ranks.call("stop_spinning")
        first, second = ranks.call("eager_steps")
    assert first == second
    assert len(first) > 6


@pytest.mark.parametrize("wrapped_first", [False, True])
def test_compiled_true_captures_inside_one_full_graph_with_no_recompile(controller, tmp_path, wrapped_first):
    model, backend = llama(layers=1), CompileCounterWithBackend("aot_eager")
    baseline = recorded(tmp_path, model, prompt())
    serve = torch.compile(model, backend=backend, fullgraph=True)
    job = controller.attach(serve if wrapped_first else model, compiled=True)
    with torch.no_grad():
        before = serve(prompt())["logits"]
        with controller.client.capture(job=job):
            assert controller.job(job).warnings == []
            captured = serve(prompt())["logits"]
        after = serve(prompt())["logits"]

    capture = controller.finished(job)
    assert (backend.frame_count, capture.steps, capture.names()) == (1, 1, baseline.names())
    assert torch.equal(before, captured) and torch.equal(before, after)  # noqa: PT018
    assert compared(baseline, capture).verdict == "match"


def test_a_bug_that_only_compiled_code_has_is_located(controller, tmp_path):
    def faulty(graph, inputs):
        next(node for node in graph.graph.nodes if "relu" in str(node.target)).target = lambda x, **_: x.tanh()
        graph.recompile()
        return graph

    model = mlp()
    job = controller.attach(model, compiled=True)
    with controller.client.capture(job=job):
        torch.compile(model, backend=faulty, fullgraph=True)(X)
    assert compared(recorded(tmp_path, mlp(), X), controller.finished(job)).cause.module == "1"


def test_layers_compiled_one_by_one_share_their_code_and_keep_their_names(controller):
    class Layer(nn.Linear):
        def forward(self, x, *, scale):
            dumpd.dump("inner", y := super().forward(x), phase="mid")
            return y * scale

    layers = nn.ModuleList(Layer(4, 4) for _ in range(12))
    backend = CompileCounterWithBackend("aot_eager")

    def run(x):
        for layer in layers:
            x = layer(x, scale=0.5)
        return x

    model = Function(run, layers=layers)
    job = controller.attach(model, compiled=True)
    for layer in layers:
        layer.compile(backend=backend, fullgraph=True)
    with torch.no_grad(), controller.client.capture(job=job):
        output = model(X)

    capture = controller.finished(job)
    assert backend.frame_count == 1
    assert torch.equal(capture.tensor("layers.11.output"), output)
    assert torch.equal(capture.tensor("inner", call=11, phase="mid") * capture.tensor("layers.11.input.scale"), output)


@pytest.mark.models
def test_compiled_true_survives_inductor_varying_lengths_and_backward(controller, tmp_path):
    model = llama("transformers", layers=1)
    model.config.use_cache = False
    baseline = recorded(tmp_path, model, prompt(7))
    job = controller.attach(model, compiled=True)
    serve = torch.compile(model, fullgraph=True, dynamic=True)
    serve(prompt(5)).logits.sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"), controller.client.capture(job=job):
        serve(prompt(7))
    assert compared(baseline, controller.finished(job)).verdict == "match"


def test_selected_modules_that_all_stay_silent_make_the_capture_incomplete(tmp_path):
    inner = mlp()
    traced = torch.jit.trace(inner, X)
    capture = during(tmp_path, Function(lambda x: traced(x), inner=inner), lambda model: model(X))
    (problem,) = capture.problems
    assert "(inner, inner.0, inner.1" in problem
    assert '"eager": true' in problem


def test_a_single_silent_module_is_spoken_of_as_one(tmp_path):
    (problem,) = during(tmp_path, Function(torch.relu, unused=mlp()[0]), lambda model: model(X)).problems
    assert "the only selected module (unused) stayed silent: it was not needed" in problem


def test_modules_in_torchscript_are_not_said_to_need_eager(tmp_path):
    scripted = torch.jit.script(mlp())
    capture = during(tmp_path, Function(scripted, inner=scripted), lambda model: model(X), eager=True)
    assert "Serve the model unscripted" in capture.problems[0]


def test_compiled_true_captures_the_local_part_of_a_dtensor(controller, tmp_path):
    from torch.distributed.tensor import init_device_mesh, parallel

    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(mlp(), init_device_mesh("cpu", (1,)), plan)
        with controller.client.capture(job=(job := controller.attach(model, compiled=True))):
            torch.compile(model, backend="aot_eager", fullgraph=True)(X).sum().backward()
        assert compared(recorded(tmp_path, mlp(), X), controller.finished(job)).verdict == "match"
    finally:
        controller.detach_all()
        torch.distributed.destroy_process_group()


def test_compiled_true_survives_vmap_and_stays_out_of_an_exported_program(controller):
    inner = mlp()
    model = Function(lambda x: torch.vmap(inner)(x), inner=inner)
    with controller.client.capture(job=(job := controller.attach(model, compiled=True))):
        output = torch.compile(model, backend="aot_eager", fullgraph=True)(X)
    assert torch.equal(controller.finished(job).tensor("inner.2.output"), output)
    assert "dumpd" not in torch.export.export(inner, (X,), strict=True).graph_module.code


def test_an_eager_step_stays_eager_when_another_thread_begins_one(controller):
    @torch.compiler.disable
    def let_another_request_in():
        if pending:
            (other := pending.pop()).start()
            other.join()

    class Model(nn.Sequential):
        def forward(self, x):
            let_another_request_in()
            return self[0](x)

    pending, serve = [], torch.compile(Model(mlp()), backend=(backend := Backend()))
    job, expected = controller.attach(serve), serve(X)
    pending.append(threading.Thread(target=serve, args=[X * 2]))
    controller.client.step(1, job=job, eager=True, request_id="probe")
    with dumpd.context(request_id="probe"):
        serve(X)
    assert torch.equal(controller.finished(job).tensor("0.2.output"), expected)
    assert backend.compiled == 1


@dataclasses.dataclass
class Extras:
    mask: torch.Tensor
    sizes: tuple


def test_compiled_true_names_nested_values_as_eager_code_does_and_meters_its_time(controller, tmp_path):
    def arguments(x):
        return {"pair": (x, {"deep": [x + 1, None]}), "extras": Extras(x > 2, (x.shape[0], [3, 0.5])), 7: x.dtype}

    inner = Function(lambda nested, empty, *, cache: (nested["pair"][0] * 2, {}, []))
    cache = torch.nn.Identity()
    model = Function(lambda x: inner(arguments(x), {}, cache=cache)[0], inner=inner)
    eager = recorded(tmp_path, model, X)
    with controller.client.capture(job=(job := controller.attach(model, compiled=True))):
        torch.compile(model, backend="eager", fullgraph=True)(X)

    def entries(capture):
        stored, _ = capture.replicas[0].ranks[0].read_step(0)
        return [(each.entry.name, each.entry.checksum, each.entry.value, each.entry.opaque) for each in stored]

    assert ("inner.input.0.extras.sizes", None, [2, [3, 0.5]], None) in entries(eager)
    assert entries(controller.finished(job)) == entries(eager)
    assert trackers_of(model)[0].captures.meter.hook_seconds > 0


def test_compiled_true_counts_what_it_cannot_take_out_of_the_graph(controller):
    loop = {"x": X}
    loop["again"] = loop
    model = Function(lambda nested, space: nested["x"] + space.y)
    with controller.client.capture(job=(job := controller.attach(model, compiled=True))):
        torch.compile(model, backend="eager", fullgraph=True)(loop, types.SimpleNamespace(y=X))
    capture = controller.finished(job)
    assert torch.equal(capture.tensor("input.0.again.x"), X)
    assert ["nested more than 8 deep" in capture.problems[0], "namespace" in capture.problems[1]] == [True, True]
