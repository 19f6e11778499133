"""Where vLLM and SGLang capture their graphs. Their servers need a GPU for that, so only their source is read."""

import ast
import sys
from types import SimpleNamespace

import pytest
import torch

import dumpd
from dumpd.agent.runtime import adapters
from dumpd.engines import Adapter, EngineStep, Packing, graphs
from tests.support.gpu.decoder import Decoder, capture_graph
from tests.support.programs import TOOLS, needs_tool

VLLM = "vllm.v1.worker.gpu.cudagraph_utils", "ModelCudaGraphManager"
DECODE = "sglang.srt.model_executor.runner.decode_cuda_graph_runner", "DecodeCudaGraphRunner"
PREFILL = "sglang.srt.model_executor.runner.prefill_cuda_graph_runner", "PrefillCudaGraphRunner"


@pytest.mark.engines
@needs_tool("vllm")
@needs_tool("sglang")
@pytest.mark.parametrize(
    ("module", "owner", "arguments", "attributes"),
    [
        (*VLLM, ["self", "model"], {"cudagraph_mode", "has_piecewise_cudagraphs", "use_breakable_cg"}),
        (*DECODE, ["self"], {"model_runner", "is_draft_worker", "enable_torch_compile"}),
        (*PREFILL, ["self"], {"model_runner", "layer_model"}),
    ],
    ids=["vllm", "decode", "prefill"],
)
def test_the_released_engines_have_what_dumpd_wraps_and_reads(module, owner, arguments, attributes):
    roots = [TOOLS / "sglang", *TOOLS.glob("vllm/lib/*/site-packages")]
    (path,) = [path for root in roots if (path := root / f"{module.replace('.', '/')}.py").exists()]
    (found,) = [each for each in ast.parse(path.read_text()).body if getattr(each, "name", None) == owner]
    (capture,) = [each for each in found.body if getattr(each, "name", None) == "capture"]
    assert [each.arg for each in capture.args.args[:2]] == arguments
    assert attributes <= {each.attr for each in ast.walk(found) if isinstance(each, ast.Attribute)}


@pytest.mark.parametrize(("module", "owner"), [VLLM, DECODE, PREFILL], ids=["vllm", "decode", "prefill"])
def test_what_an_engine_captures_before_dumpd_attaches_can_be_tapped(gpu, monkeypatch, tmp_path, module, owner):
    model, ids, adapter = gpu.put(Decoder()), gpu.put(torch.arange(4)), Adapter("torch")

    class Runner:
        model_runner = SimpleNamespace(model=model, is_draft_worker=False)
        cudagraph_mode = SimpleNamespace(has_piecewise_cudagraphs=lambda: False)
        layer_model = model.model if owner == PREFILL[1] else None

        def capture(self, model=None):
            self.graph, _ = capture_graph(lambda: (self.layer_model or self.model_runner.model).forward(ids, ids))

    monkeypatch.setitem(sys.modules, module, SimpleNamespace(**{owner: Runner}))
    monkeypatch.setattr(adapter, "after_import", lambda name, prepare: name == module and prepare(sys.modules[name]))
    monkeypatch.setattr(adapters, "active", lambda: [adapter])
    monkeypatch.setenv("DUMPD_ATTACH", "1")
    monkeypatch.setenv("DUMPD_GRAPHS", "1")
    adapter.names_requests = True
    graphs.follow_vllm(adapter)
    graphs.follow_sglang(adapter)
    with torch.no_grad():
        (runner := Runner()).capture(model)
        torch.cuda.synchronize()
        described = EngineStep("ab", lambda: Packing("ab", [1, 2], ids))
        with dumpd.record(tmp_path, model, request_id="b"), adapter.step(model, described):
            if runner.layer_model:  # The root runs in Python, and the graph in its body's place.
                monkeypatch.setattr(
                    model.model, "forward", lambda *_: (runner.graph.replay(), model.model.embed.weight)[1]
                )
                model(ids, ids)
            else:
                runner.graph.replay()

    assert adapter.fits
    assert torch.equal(dumpd.load(tmp_path).tensor("model.embed.output"), model.model.embed.weight[1:3].cpu())
