"""Real vLLM on a CPU, with the model runner that GPUs use."""

import pytest
import torch

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import Report, compared, recorded
from tests.support.processes import wait_until
from tests.support.programs import needs_tool
from tests.support.served_models import complete, load_model, other_users, tokens_of
from tests.support.vllm_server import Deployment, vllm_server

IN_CI = [Deployment("llama", is_compiled=True), Deployment("qwen3", tp=2, by_plugin_alone=True)]
FURTHER = [
    Deployment("llama"),
    Deployment("llama", has_drafts=True),
    Deployment("llama", tp=2),
    Deployment("llama", tp=2, is_compiled=True),
    Deployment("qwen3"),
    Deployment("qwen3", is_compiled=True),
    Deployment("qwen3", tp=2, is_compiled=True),
]
CHANGED = "model.layers.1.self_attn.v_proj"

pytestmark = [pytest.mark.timeout(1800), needs_tool("vllm")]


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param(each, marks=[pytest.mark.engines, pytest.mark.vllm]) for each in IN_CI),
        *(pytest.param(each, marks=pytest.mark.vllm) for each in FURTHER),
    ],
    ids=str,
)
def served(request, tmp_path_factory):
    with vllm_server(request.param, tmp_path_factory.mktemp("vllm")) as server:
        yield server


def test_capture_goes_on_and_off_changes_no_token_and_matches_transformers(served, tmp_path):
    controller, prompt = served.controller, list(range(10, 21))
    state = controller.job("vllm")
    assert [(rank.step, rank.parallel.get("tp", (0, 1))) for rank in state.ranks] == [
        (0, (rank, served.tp)) for rank in range(served.tp)
    ]
    before = complete(served.url, served.model, prompt, 4)
    with controller.client.capture(job="vllm", eager=served.is_compiled):
        assert complete(served.url, served.model, prompt, 4) == before
    capture = controller.finished("vllm")
    assert complete(served.url, served.model, prompt, 4) == before
    assert (capture.problems, capture.steps, controller.job("vllm").warnings) == ([], 4, [])

    reference, tokens = load_model(served.model), torch.tensor([prompt + before[:-1]])
    report = compared(recorded(tmp_path, reference, tokens), capture)
    assert (report.verdict, report.problems) == ("match", [])
    assert [report.of(name).status for name in (f"{CHANGED}.input.0", "output.logits")] == ["passed"] * 2
    assert compared(capture, recorded(tmp_path, reference, tokens)).verdict == "match"
    assert list(replay(capture, str(served.model), Options()))[-1].verdict == "match"

    reference.get_submodule(CHANGED).weight.data[:8] *= 1.02
    assert compared(recorded(tmp_path, reference, tokens), capture).cause.module == CHANGED
    assert list(replay(capture, reference, Options()))[-1].cause.module == CHANGED


def test_one_request_among_others_is_captured_alone(served, tmp_path):
    controller, prompt = served.controller, list(range(30, 37))
    with other_users(served.url, served.model):
        controller.client.step(3, job="vllm", request_id="probe", eager=served.is_compiled)
        # Ranks switch to eager code on a step that they agree on ahead, so a busy server takes a moment.
        wait_until(
            lambda: complete(served.url, served.model, prompt, 3, "probe") and not controller.job("vllm").enabled
        )
    capture = controller.finished("vllm")
    controller.client.reset(job="vllm")

    assert (capture.problems, capture.steps) == ([], 3)
    assert list(replay(capture, str(served.model), Options()))[-1].verdict == "match"
    rows = [3, 3] if served.has_drafts else [1, 1]
    assert [len(capture.tensor("logits_processor.output", step=step, rank=0)) for step in (1, 2)] == rows
    if not (served.is_compiled and served.tp > 1):
        assert tokens_of(capture)[:7] == prompt


def test_the_example_of_the_manual_matches(served):
    controller = served.controller
    controller.client.step(4, job="vllm", request_id="probe", eager=True)
    complete(served.url, served.model, [5, 6], 4, "probe", prompt_logprobs=1)
    capture = controller.finished("vllm")
    assert (capture.problems, capture.replicas[0].ranks[0].manifest.engine) == ([], "vllm")
    report = Report(list(replay(capture, str(served.model), Options())))
    assert (report.verdict, report.of("output.logits").status) == ("match", "passed")


def test_an_idle_server_is_healthy(served):
    complete(served.url, served.model, [1, 2, 3], 2)
    assert served.controller.client.diagnose(job="vllm").jobs[0].findings == []
