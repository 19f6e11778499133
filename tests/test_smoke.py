"""One pass through the main features. It needs nothing but dumpd's own requirements, in whichever versions."""

import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dumpd
from dumpd.agent.runtime.torch_private_frames import CAN_STEP_OUT
from dumpd.engines import Adapter, EngineStep, Packing
from tests.support.captures import compared, recorded
from tests.support.models import Function, llama, mlp, prompt
from tests.support.processes import run_dumpd

pytestmark = pytest.mark.smoke


def test_two_live_jobs_are_compared(controller):
    models = llama(), llama()
    models[1].get_parameter("model.layers.1.mlp.up_proj.weight").data *= 1.5
    jobs = list(map(controller.attach, models))
    for job, model in zip(jobs, models, strict=True):
        with controller.client.capture(job=job), torch.no_grad():
            dumpd.dump("logits", model(prompt()))

    assert controller.client.compare(*jobs).cause.module == "model.layers.1.mlp.up_proj"
    done = run_dumpd("compare", *(controller.finished(job).path for job in jobs), "--output-format", "json")
    assert (done.returncode, json.loads(done.stdout.splitlines()[-1])["verdict"]) == (1, "diverged")
    assert controller.http.get("/openapi.json").is_success


def test_training_is_captured_down_to_its_operators(tmp_path):
    def train(folder):
        model = Function(lambda x: checkpoint(model.block, model.block(x), use_reentrant=False), block=mlp())
        optimizer = torch.optim.AdamW(model.parameters())
        with dumpd.record(folder, model, grads=True, params=True, ops=True):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        return dumpd.load(folder)

    first, second = train(tmp_path / "first"), train(tmp_path / "second")
    assert {"block.0.op.aten.addmm.output", "block.0.weight.optimizer.exp_avg"} <= set(first.names())
    assert (first.problems, compared(first, second).verdict) == ([], "match")


def test_a_trigger_fires(tmp_path):
    assert recorded(tmp_path, mlp(), torch.full((4,), torch.nan), settings={"trigger": "nan"}).fired.name == "input.0"


def test_one_request_is_cut_out_of_a_batch(tmp_path):
    model, batch, names = mlp(), torch.randn(3, 4), ["other", "probe"]
    step = EngineStep(names, lambda: Packing(names, [2, 1], torch.arange(3)))
    with torch.inference_mode(), dumpd.record(tmp_path, model, request_id="probe"), Adapter("ours").step(model, step):
        result = model(batch)
    assert dumpd.load(tmp_path).problems == []
    assert dumpd.load(tmp_path).tensor("2.output").equal(result[2:])


@pytest.mark.parametrize("is_tapped", [False, True], ids=["eager", "compiled=True"])
def test_a_compiled_model_is_captured(controller, is_tapped):
    job = controller.attach(model := mlp(), compiled=is_tapped)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(torch.ones(4))
        with controller.client.capture(job=job, eager=not is_tapped):
            result = compiled(torch.ones(4))
    assert controller.finished(job).tensor("2.output").equal(result)


def test_a_compiled_functions_steps_are_captured_or_said_to_be_missing(tmp_path):
    model, given = mlp(), torch.ones(4)
    step = torch.compile(lambda x: model(x), fullgraph=True, backend="eager")
    with torch.no_grad():
        expected = step(given)
        with dumpd.record(tmp_path, model, filter="module == ''"):
            assert [model(given).equal(expected), step(given).equal(expected)] == [True, True]
    capture = dumpd.load(tmp_path)
    if CAN_STEP_OUT:
        assert (capture.steps, capture.problems) == (2, [])
    else:
        assert "shows none of those steps" in capture.problems[0]
