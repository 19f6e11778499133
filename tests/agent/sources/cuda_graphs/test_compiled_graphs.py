"""Graphs of code that Inductor compiled: a program's own, those of `reduce-overhead`, and an engine's pieces."""

import pytest
import torch
from torch import nn

import dumpd
from dumpd.agent.runtime import adapters
from dumpd.agent.sources.cuda_graphs import patches
from dumpd.engines import Adapter, EngineStep, Packing, graphs
from tests.support.captures import compared, during
from tests.support.gpu.decoder import capture_graph

pytestmark = pytest.mark.models


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (8, 8), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(8) / 8)

    def forward(self, x):
        return x @ self.codes.float().T * self.scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.block = nn.Embedding(32, 8), Block()
        self.eval().requires_grad_(False)

    def forward(self, input_ids):
        return self.block(self.embed(input_ids))


LINEARS = [f"block.{path}.{side}" for path in ("up", "down") for side in ("input.0", "output")]


@pytest.mark.parametrize("mode", ["own graph", "reduce-overhead"])
def test_each_linear_is_named_and_nothing_is_compiled_again(gpu, controller, tmp_path, mode):
    (model := Model()).block.act = nn.Sequential(nn.SiLU(), nn.Unflatten(1, (2, 8)), Scaled(), nn.Flatten())
    model, ids = gpu.put(model), gpu.put(torch.tensor([3, 1, 4, 1]))
    job = controller.attach(model, graphs=True)
    with gpu.compiling(records_graphs=mode != "own graph") as options:
        compiled = torch.compile(model, **options)
        if mode == "own graph":
            graph, result = capture_graph(lambda: compiled(ids))
        run = (lambda: (graph.replay(), result.clone())[1]) if mode == "own graph" else (lambda: compiled(ids).clone())
        torch.cuda.synchronize()
        bare = [run() for _ in range(3)][-1]
        with torch.compiler.set_stance("fail_on_recompile"), controller.client.capture(job=job, fingerprints=False):
            tapped = run()

    capture, eager = controller.finished(job), during(tmp_path, model, lambda _: model(ids))
    assert torch.equal(tapped, bare)
    assert (capture.problems, controller.job(job).warnings) == ([], [])
    for name in (*LINEARS, "input.0", "output"):
        torch.testing.assert_close(capture.tensor(name), eager.tensor(name))
    torch.testing.assert_close(capture.tensor("block.act.2.product"), eager.tensor("block.act.2.output").flatten(0, 1))
    assert compared(eager, capture).verdict == "match"


def test_a_graph_that_is_captured_during_a_capture_gets_none_of_dumpds_kernels(simulated_gpu, tmp_path):
    def nodes():
        graph, _ = capture_graph(lambda: compiled(ids))
        return [node.name for node in simulated_gpu.driver.graphs[graph._capture.handle].nodes.values()]

    model, ids = simulated_gpu.put(Model()), simulated_gpu.put(torch.tensor([3, 1, 4, 1]))
    with simulated_gpu.compiling():
        compiled = torch.compile(model)
        bare = nodes()
        with dumpd.record(tmp_path, model, fingerprints=False):
            assert nodes() == bare
    assert "block.down.output" in dumpd.load(tmp_path).names()


def test_one_request_is_cut_out_of_pieces_that_begin_inside_the_root(gpu, tmp_path, monkeypatch):
    class Engine(Adapter):
        names_requests = True

    def piece(x):
        """As in vLLM, the wrapper around a compiled piece captures it when it is first called."""
        if not recorded:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                recorded.extend([graph, x, compiled(x)])
        else:
            recorded[1].copy_(x)
            recorded[0].replay()
        return recorded[2]

    model, ids, engine, recorded = gpu.put(Model()), gpu.put(torch.tensor([3, 1, 4, 0])), Engine("torch"), []
    eager = during(tmp_path, model, lambda _: model(ids[1:3]))
    monkeypatch.setattr(adapters, "active", lambda: [engine])
    monkeypatch.setattr(engine, "is_compiled", lambda module: module is model.block or None)
    with gpu.compiling():
        compiled = torch.compile(model.block.forward)
        compiled(model.embed(ids))
        model.block.forward = piece
        patches.watch(model)
        with graphs.capturing_graphs(model, in_pieces=True):
            model(ids)
        described = EngineStep(["other", "probe"], lambda: Packing(["other", "probe"], [1, 2], ids))
        with dumpd.record(tmp_path / "probe", model, request_id="probe"), engine.step(model, described):
            model(ids)

    capture = dumpd.load(tmp_path / "probe")
    assert capture.problems == []
    for name in (*LINEARS, "block.output", "output"):
        torch.testing.assert_close(capture.tensor(name), eager.tensor(name))
