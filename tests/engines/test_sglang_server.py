"""SGLang's own server on two CPU ranks, where each layer hands on a sum that the ranks have yet to make."""

import threading
import uuid
from types import SimpleNamespace

import httpx
import pytest
import torch

from dumpd.analysis.replay.replay import replay
from dumpd.comparator.model.options import Options
from dumpd_client._probe.findings import Finding
from tests.support import sglang_hooks
from tests.support.captures import compared, recorded
from tests.support.probes import probe_here
from tests.support.processes import ROOT, Controller, wait_until
from tests.support.programs import TOOLS, Program, free_port, needs_tool
from tests.support.served_models import load_model, save_model

FLAGS = [
    *("--host", "127.0.0.1", "--device", "cpu", "--dtype", "float32", "--tp-size", 2, "--max-total-tokens", 2048),
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch", "--grammar-backend", "none"),
    *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--skip-server-warmup", "--sleep-on-idle"),
    # A prompt then shares its batches with whoever is decoding.
    *("--chunked-prefill-size", 32, "--enable-mixed-chunk"),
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
PLANTED = "return output[0] * (1 + 0.1 * is_hit[:, None]), output[1]"

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800), needs_tool("vllm"), needs_tool("sglang")]


@pytest.fixture(scope="module")
def served(tmp_path_factory, pytestconfig):
    environment = ENVIRONMENT | {"FORK_WORKERS": "1" * pytestconfig.getoption("--short")}
    folder, port = tmp_path_factory.mktemp("sglang"), free_port()
    model = save_model(folder / "model", "llama")
    command = [TOOLS / "vllm/bin/python", "-m", "tests.support.sglang_server", "--model-path", model, "--port", port]
    command += sglang_hooks.flags(batches := folder / "batches")

    def generate():
        """One batch of two requests. It gives the tokens that the probe gets."""
        sampling = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
        body = {"input_ids": [OTHER, PROMPT], "rid": ["other", "probe"], "sampling_params": sampling}
        body["cache_salt"] = uuid.uuid4().hex
        return httpx.post(f"{url}/generate", json=body, timeout=300, trust_env=False).json()[1]["output_ids"]

    with (
        Controller(folder / "dumps") as controller,
        Program([*command, *FLAGS], controller, "sglang", log=folder / "log", **environment) as program,
    ):
        program.wait_for_http(f"{(url := f'http://127.0.0.1:{port}')}/model_info")
        wait_until(lambda: controller.live_ranks("sglang") == 2)
        yield SimpleNamespace(controller=controller, model=model, generate=generate, url=url, batches=batches)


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


@pytest.mark.parametrize(("around", "verdict"), [("", "incomplete"), (" or module == 'model'", "match")])
def test_a_layer_that_hands_on_a_pending_sum_is_not_blamed_for_it(served, around, verdict):
    capture, _ = probed(served, filter=f"layer_id == 1{around}")
    *_, summary = replay(capture, str(served.model), Options())
    assert (summary.verdict, Finding("", 1, [], summary).has_open_sums) == (verdict, not around)


def test_a_layers_values_and_its_residual_add_up_to_the_stream(served, tmp_path):
    capture, tokens = probed(served, filter='module_class == "LlamaDecoderLayer"')
    expected = recorded(tmp_path, load_model(served.model), tokens[:, : len(PROMPT)])
    for own, residual, theirs in (("input.1", "input.residual", "input.0"), ("output", "output.residual", "output")):
        parts = [capture.tensor(f"model.layers.1.{own}", step=0, rank=rank) for rank in (0, 1)]
        stream = sum(parts) + capture.tensor(f"model.layers.1.{residual}", step=0, rank=0)
        torch.testing.assert_close(stream, expected.tensor(f"model.layers.1.{theirs}")[0], atol=1e-4, rtol=1e-4)


class OtherUsers:
    """They decode while a probe captures, and leave the CPU alone while it compares."""

    def __init__(self, url):
        self._url, self._threads, self._stopping = url, [], threading.Event()

    def follow(self, sentence):
        self.stop()
        if "Capturing" in sentence:
            self._stopping, started = threading.Event(), []
            self._threads = [threading.Thread(target=self._ask, args=(count, started)) for count in (170, 230)]
            for thread in self._threads:
                thread.start()
            wait_until(lambda: len(set(started)) == 2, timeout=300)

    def stop(self):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _ask(self, count, started):
        body = {"input_ids": OTHER, "stream": True, "sampling_params": {"max_new_tokens": count, "ignore_eos": True}}
        while True:
            with httpx.stream("POST", f"{self._url}/generate", json=body, timeout=300, trust_env=False) as answer:
                for _ in answer.raise_for_status().iter_lines():
                    started.append(count)
                    if self._stopping.is_set():
                        return


def probed_while_busy(served, tokens):
    others, prompt = OtherUsers(served.url), " ".join(f"t{token}" for token in tokens)
    try:
        summary = probe_here(
            served.controller, served.url, prompt, reference=str(served.model), max_tokens=2, progress=others.follow
        )
    finally:
        others.stop()
    request = served.controller.client.get_capture(summary.target).settings["request_id"]
    batches = [line.split() for line in served.batches.read_text().splitlines() if request in line]
    assert len(batches) >= 4, "it has two chunks of the prompt, and two steps of decoding"
    assert all(len(batch) > 1 for batch in batches)
    return summary


def test_a_probe_of_a_busy_server_matches_its_model_past_the_prefix_cache(served):
    tokens = list(range(10, 44))
    httpx.post(
        f"{served.url}/generate",
        json={"input_ids": tokens[:-1], "sampling_params": {"max_new_tokens": 1}},
        timeout=300,
        trust_env=False,
    ).raise_for_status()
    summary = probed_while_busy(served, tokens)
    assert (summary.verdict, summary.problems, summary.tokens["target_compared"]) == ("match", [], len(tokens) + 2)


def test_a_probe_of_a_busy_server_names_the_module_rank_token_and_line_of_a_fault_in_prefill(served):
    cause = probed_while_busy(served, [*range(10, 43), sglang_hooks.BAD_TOKEN, 43]).cause
    attention = "model.layers.1.self_attn"
    assert (cause.module, cause.target_module) == (f"{attention}.q_proj", f"{attention}.qkv_proj")
    assert (cause.ranks, cause.tokens, cause.code) == ([1], [33], PLANTED)
    assert cause.source.startswith(f"{sglang_hooks.__file__}:")


def test_a_probe_of_a_busy_server_finds_one_ranks_wrong_part_of_a_sum_in_decoding(served):
    cause = (summary := probed_while_busy(served, range(position := sglang_hooks.BAD_POSITION))).cause
    assert (cause.module, cause.tokens, cause.code) == ("model.layers.1.mlp.down_proj", [position], PLANTED)
    assert "Only rank 1 runs it" in summary.notes[0]


def test_an_idle_server_is_healthy(served):
    served.generate()
    assert served.controller.client.diagnose(job="sglang").jobs[0].findings == []
