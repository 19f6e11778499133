"""Real vLLM on a CPU. The folder vllm_on_cpu has what it lacks there."""

from types import SimpleNamespace

import pytest
import torch

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import compared, recorded
from tests.support.processes import Controller, wait_until
from tests.support.programs import TOOLS, Program, free_port, needs_tool
from tests.support.served_models import complete, load_model, other_users, save_model, tokens_of

CHANGED = {"llama": "model.layers.1.self_attn.v_proj", "gpt2": "transformer.h.1.mlp.c_fc"}
ON_A_CPU = [
    "--dtype",
    "float32",
    "--max-model-len",
    256,
    "--max-num-seqs",
    8,
    "--max-num-batched-tokens",
    256,
    '-cc.custom_ops=["none"]',
]
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    # One rank then runs inside the engine's process, as it does on a GPU.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # It speaks to nothing but loopback.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800), needs_tool("vllm")]


@pytest.fixture(
    scope="module",
    params=[("llama", 1, False), ("llama", 2, True), ("gpt2", 2, False), ("gpt2", 1, True)],
    ids=lambda each: f"{each[0]}-tp{each[1]}-{'compiled' if each[2] else 'eager'}",
)
def served(request, tmp_path_factory):
    (family, ranks, is_compiled), folder, port = request.param, tmp_path_factory.mktemp("vllm"), free_port()
    model = save_model(folder / "model", family)
    flags = ["--tensor-parallel-size", ranks, "--no-enable-prefix-caching", *["--enforce-eager"] * (not is_compiled)]
    command = [TOOLS / "vllm/bin/vllm", "serve", model, "--host", "127.0.0.1", "--port", port, *ON_A_CPU, *flags]
    # The servers share a cache, since vLLM starts one more process to inspect each family that is not in it.
    options = {"log": folder / "log", "VLLM_CACHE_ROOT": str(folder.parent / "vllm-cache"), **ENVIRONMENT}
    with Controller(folder / "dumps") as controller:
        if family == "gpt2":  # By the plugin alone, with nothing on PYTHONPATH.
            command = ["env", "-u", "PYTHONPATH", *command]
        with Program(command, controller, "vllm", **options) as program:
            program.wait_for_http(f"http://127.0.0.1:{port}/health")
            wait_until(lambda: controller.live_ranks("vllm") == ranks)
            known = {"family": family, "ranks": ranks, "is_compiled": is_compiled, "model": model, "log": program.log}
            yield SimpleNamespace(controller=controller, url=f"http://127.0.0.1:{port}", **known)


def test_capture_goes_on_and_off_changes_no_token_and_matches_transformers(served, tmp_path):
    controller, prompt = served.controller, list(range(10, 21))
    state = controller.job("vllm")
    assert [(rank.step, rank.parallel.get("tp", (0, 1))) for rank in state.ranks] == [
        (0, (rank, served.ranks)) for rank in range(served.ranks)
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
    assert [report.of(name).status for name in (f"{CHANGED[served.family]}.input.0", "output.logits")] == ["passed"] * 2
    assert compared(capture, recorded(tmp_path, reference, tokens)).verdict == "match"
    assert list(replay(capture, str(served.model), Options()))[-1].verdict == "match"

    reference.get_submodule(CHANGED[served.family]).weight.data[:8] *= 1.02
    assert compared(recorded(tmp_path, reference, tokens), capture).cause.module == CHANGED[served.family]
    assert list(replay(capture, reference, Options()))[-1].cause.module == CHANGED[served.family]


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

    tokens = tokens_of(capture)
    assert (capture.problems, capture.steps) == ([], 3)
    if not (served.is_compiled and served.ranks > 1):
        assert tokens[:7] == prompt
        assert (
            compared(recorded(tmp_path, load_model(served.model), torch.tensor([tokens])), capture).verdict == "match"
        )
    assert len(tokens) == 9


def test_an_idle_server_is_healthy(served):
    complete(served.url, served.model, [1, 2, 3], 2)
    assert served.controller.client.diagnose(job="vllm").jobs[0].findings == []


def test_a_compiled_server_without_eager_says_what_to_set(served):
    controller = served.controller
    with controller.client.capture(job="vllm", eager=False):
        warnings = controller.job("vllm").warnings
        complete(served.url, served.model, [1, 2, 3], 2)
    said = " ".join(warnings), " ".join(controller.finished("vllm").problems)
    assert ['"eager": true' in text for text in said] == [served.is_compiled] * 2
