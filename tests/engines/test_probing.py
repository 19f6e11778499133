"""`probe` on real engines that serve other users, and its request to SGLang against SGLang's own schema."""

import importlib.util
import sys

import pytest

from dumpd_client._probe.servers import Server
from tests.benchmarks.probe import SERVE
from tests.support.probes import probe_here
from tests.support.programs import TOOLS, needs_tool
from tests.support.served_models import load_model, other_users, save_model
from tests.support.transformers_server import transformers_server
from tests.support.vllm_server import Deployment, vllm_server

pytestmark = pytest.mark.timeout(1800)

PROMPT = " ".join(f"t{token}" for token in range(10, 19))


@pytest.mark.engines
def test_the_line_is_found_in_a_busy_continuous_batch(controller, tmp_path):
    model, flags = save_model(tmp_path / "model", "llama"), ["--continuous-batching", "--cb-num-blocks", 32]
    with (
        transformers_server(tmp_path, controller, "canary", model, flags, SERVE.format(has_bug=True)) as url,
        other_users(url, model),
    ):
        cause = probe_here(controller, url, PROMPT, reference=str(model)).cause
    assert (cause.module, cause.code) == ("model.layers.1.self_attn", "return (output[0] * 0.9, *output[1:])")


@pytest.mark.vllm
@needs_tool("vllm")
def test_a_busy_vllm_matches_its_model_and_no_other(tmp_path, monkeypatch):
    with vllm_server(Deployment("qwen3"), tmp_path) as served, other_users(served.url, served.model):
        clean = probe_here(served.controller, served.url, PROMPT, reference=str(served.model))
        changed = load_model(served.model)
        changed.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 1.05)
        monkeypatch.setattr(sys.modules[__name__], "changed", changed, raising=False)
        wrong = probe_here(served.controller, served.url, PROMPT, reference=f"{__name__}:changed")
    assert (clean.verdict, clean.problems, clean.tokens["target_compared"]) == ("match", [], 12)
    assert wrong.cause.module.startswith("model.layers.1.mlp")


@pytest.mark.engines
@needs_tool("sglang")
@pytest.mark.parametrize("prompt", [PROMPT, [1, 2]])
def test_sglangs_schema_takes_the_request(monkeypatch, prompt):
    spec = importlib.util.spec_from_file_location("sglang_api", TOOLS / "sglang/sglang/api/v1/api_types.py")
    monkeypatch.setitem(sys.modules, spec.name, api := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(api)
    server = Server("target", "127.0.0.1:1")
    server.engine = "sglang"
    path, body = server.request_for(prompt, 4, "probe")
    request = api.GenerateRequest.from_json_value(body)
    assert (path, request.rid, request.cache_salt) == ("/generate", "probe", body["cache_salt"])
    assert (request.return_prompt_token_ids, request.sampling_params.max_new_tokens) == (True, 4)
