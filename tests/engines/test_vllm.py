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

IN_CI = [Deployment("llama", by_plugin_alone=True), Deployment("qwen3", tp=2, is_compiled=True, forks=True)]
FURTHER = [
    Deployment("llama", has_drafts=True),
    Deployment("llama", tp=2),
    Deployment("llama", is_compiled=True),
    Deployment("llama", tp=2, is_compiled=True, has_biases=True),
    Deployment("qwen3"),
    Deployment("qwen3", tp=2),
    Deployment("qwen3", is_compiled=True),
    Deployment("qwen3_moe", is_compiled=True),
    Deployment("qwen3_moe", tp=2, is_compiled=True, in_pieces=True),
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
    with controller.client.capture(job="vllm"):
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


def test_one_request_among_others_is_captured_alone(served):
    controller, prompt = served.controller, list(range(30, 37))
    with other_users(served.url, served.model):
        controller.client.step(3, job="vllm", request_id="probe")
        complete(served.url, served.model, prompt, 3, "probe", ignore_eos=True)
    capture = controller.finished("vllm")

    assert (capture.problems, capture.steps, tokens_of(capture)[:7]) == ([], 3, prompt)
    assert list(replay(capture, str(served.model), Options()))[-1].verdict == "match"
    rows = [3, 3] if served.has_drafts else [1, 1]
    assert [len(capture.tensor("logits_processor.output", step=step, rank=0)) for step in (1, 2)] == rows


def test_the_example_of_the_manual_matches_with_eager_and_without(served):
    controller, captures = served.controller, []
    for eager in (False, True):
        controller.client.step(4, job="vllm", request_id="probe", eager=eager)
        complete(served.url, served.model, [5, 6], 4, "probe", prompt_logprobs=1, ignore_eos=True)
        captures.append(capture := controller.finished("vllm"))
        assert (capture.problems, capture.replicas[0].ranks[0].manifest.engine) == ([], "vllm")
        report = Report(list(replay(capture, str(served.model), Options())))
        assert (report.verdict, report.of("output.logits").status) == ("match", "passed")

    report = compared(*captures[::-1])
    assert (report.verdict, report.problems) == ("match", [])
    member = "" if served.family == "llama" else ".0"
    summed = "mlp.experts.output" if "moe" in served.family else f"mlp.down_proj.output{member}"
    for name in ("self_attn.attn.input.0", "self_attn.attn.output", f"self_attn.o_proj.output{member}", summed):
        names = name if served.in_pieces else name.replace("experts.output", "experts.product"), name
        place = {"step": 0, "rank": served.tp - 1}
        sides = [it.tensor(f"model.layers.1.{own}", **place).flatten() for it, own in zip(captures, names, strict=True)]
        torch.testing.assert_close(*sides, atol=1e-4, rtol=1e-4)


def test_an_eager_capture_among_others_drops_nothing(served):
    controller, asked = served.controller, (served.url, served.model, [7, 8], 2, "probe")
    with other_users(served.url, served.model):
        controller.client.step(2, job="vllm", request_id="probe", eager=True)
        # Ranks switch to eager code on a step that they agree on ahead, so a busy server takes a moment.
        wait_until(lambda: complete(*asked, ignore_eos=True) and not controller.job("vllm").enabled)
    capture = controller.finished("vllm")
    assert (capture.problems, capture.steps) == ([], 2)


def test_an_idle_server_is_healthy(served):
    complete(served.url, served.model, [1, 2, 3], 2)
    assert served.controller.client.diagnose(job="vllm").jobs[0].findings == []
