"""SGLang's own server on two CPU ranks, where each layer hands on a sum that the ranks have yet to make."""

from types import SimpleNamespace

import httpx
import pytest
import torch

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from tests.support.captures import compared, recorded
from tests.support.probes import probe_here
from tests.support.processes import ROOT, Controller, wait_until
from tests.support.programs import TOOLS, Program, free_port, needs_tool
from tests.support.served_models import load_model, save_model

FLAGS = [
    *("--host", "127.0.0.1", "--device", "cpu", "--dtype", "float32", "--tp-size", 2, "--max-total-tokens", 2048),
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--grammar-backend", "none"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--disable-radix-cache", "--skip-server-warmup"),
    "--sleep-on-idle",
]
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # It speaks to nothing but loopback.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": f"{TOOLS / 'sglang'}:{ROOT}",
}
PROMPT, OTHER = list(range(10, 21)), list(range(200, 207))

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800), needs_tool("vllm"), needs_tool("sglang")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("sglang"), free_port()
    model = save_model(folder / "model", "llama")
    command = [TOOLS / "vllm/bin/python", "-m", "tests.support.sglang_server", "--model-path", model, "--port", port]

    def generate():
        """One batch of two requests. It gives the tokens that the probe gets."""
        sampling = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
        body = {"input_ids": [OTHER, PROMPT], "rid": ["other", "probe"], "sampling_params": sampling}
        return httpx.post(f"{url}/generate", json=body, timeout=300, trust_env=False).json()[1]["output_ids"]

    with (
        Controller(folder / "dumps") as controller,
        Program([*command, *FLAGS], controller, "sglang", log=folder / "log", **ENVIRONMENT) as program,
    ):
        program.wait_for_http(f"{(url := f'http://127.0.0.1:{port}')}/model_info")
        wait_until(lambda: controller.live_ranks("sglang") == 2)
        yield SimpleNamespace(controller=controller, model=model, generate=generate, url=url)


def probed(served, **settings):
    """The probe's capture, and all the tokens that the model was given for it."""
    expected = served.generate()
    served.controller.client.step(3, job="sglang", request_id="probe", **settings)
    assert served.generate() == expected
    return served.controller.finished("sglang"), torch.tensor([PROMPT + expected[:-1]])


def test_a_request_matches_transformers_and_a_wrong_weight_is_located(served, tmp_path):
    (capture, tokens), reference = probed(served), load_model(served.model)
    assert (capture.problems, capture.replicas[0].ranks[0].manifest.engine) == ([], "sglang")
    report = compared(recorded(tmp_path, reference, tokens), capture)
    assert (report.verdict, report.problems, report.of("output.logits").status) == ("match", [], "passed")
    assert list(replay(capture, str(served.model), Options()))[-1].verdict == "match"

    reference.get_submodule(changed := "model.layers.1.mlp.down_proj").weight.data[:8] *= 1.02
    assert compared(recorded(tmp_path, reference, tokens), capture).cause.module == changed


def test_a_layers_values_and_its_residual_add_up_to_the_stream(served, tmp_path):
    capture, tokens = probed(served, filter='module_class == "LlamaDecoderLayer"')
    expected = recorded(tmp_path, load_model(served.model), tokens[:, : len(PROMPT)])
    for own, residual, theirs in (("input.1", "input.residual", "input.0"), ("output", "output.residual", "output")):
        parts = [capture.tensor(f"model.layers.1.{own}", step=0, rank=rank) for rank in (0, 1)]
        stream = sum(parts) + capture.tensor(f"model.layers.1.{residual}", step=0, rank=0)
        torch.testing.assert_close(stream, expected.tensor(f"model.layers.1.{theirs}")[0], atol=1e-4, rtol=1e-4)


def test_a_probe_matches_its_model(served):
    prompt = " ".join(f"t{token}" for token in PROMPT)
    summary = probe_here(served.controller, served.url, prompt, reference=str(served.model))
    assert (summary.verdict, summary.problems) == ("match", [])


def test_an_idle_server_is_healthy(served):
    served.generate()
    assert served.controller.client.diagnose(job="sglang").jobs[0].findings == []
