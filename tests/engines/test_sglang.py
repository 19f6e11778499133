"""SGLang's released classes, as far as they run on a CPU. They borrow vLLM's environment for their imports."""

import json

import pytest

from tests.support.processes import ROOT, new_job, wait_until
from tests.support.programs import TOOLS, Program, needs_tool

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900), needs_tool("vllm"), needs_tool("sglang")]


@pytest.fixture(scope="module")
def run_step(shared_controller):
    # By the plugin alone: this PYTHONPATH replaces the one of `dumpd run`.
    path = f"PYTHONPATH={TOOLS / 'sglang'}:{ROOT}"
    command = ["env", path, TOOLS / "vllm/bin/python", "-m", "tests.support.sglang_runner"]
    with Program(command, shared_controller, job := new_job()) as program:

        def run(mode, **requests):
            print(json.dumps([mode, requests]), file=program.process.stdin, flush=True)
            return program.process.stdout.readline().strip()

        program.expect("ready")
        wait_until(lambda: shared_controller.live_ranks(job))
        run.job = job
        yield run


def test_one_request_is_followed_through_prefill_and_decode_with_graphs_off(controller, run_step):
    assert controller.job(run_step.job).ranks[0].step == 0
    controller.client.step(2, job=run_step.job, request_id="probe", eager=True)
    ways = [
        run_step("EXTEND", other=[10, 11], probe=[20, 21, 22]),
        run_step("DECODE", other=[12]),
        run_step("DECODE", probe=[23], other=[13]),
        run_step("DECODE", probe=[24], other=[14]),
    ]
    capture = controller.finished(run_step.job)
    assert (ways, capture.problems) == (["eager", "graph", "eager", "graph"], [])
    assert [capture.tensor("embed.output", step=step).flatten().tolist() for step in (0, 1)] == [[20, 21, 22], [23]]
    assert not any("forward_batch" in name or name.startswith("input.2.") for name in capture.names())


def test_a_replayed_graph_is_named_and_a_health_check_is_no_step(controller, run_step):
    controller.client.step(1, job=run_step.job, request_id=None, eager=False)
    assert [run_step("EXTEND", HEALTH_CHECK_1=[0]), run_step("DECODE", other=[12])] == ["eager", "graph"]
    assert "(embed) stayed silent, since a CUDA graph" in " ".join(controller.finished(run_step.job).problems)
