"""transformers' continuous batching, which captures its graphs while it serves."""

import torch

import dumpd
from tests.support.captures import compared
from tests.support.continuous import generate_together
from tests.support.models import llama

NEW_TOKENS = {"before": 5, "probe": 4, "after": 3}


def test_one_request_is_cut_out_of_its_graphs(gpu, tmp_path, monkeypatch):
    model, replays = gpu.put(llama("transformers", layers=1)), []
    gpu.let_transformers_use_graphs(monkeypatch)
    with dumpd.record(tmp_path / "eager", model, request_id="probe", fingerprints=False):
        bare = generate_together(model, NEW_TOKENS, use_cuda_graph=False)
    with dumpd.record(tmp_path / "graphs", model, request_id="probe", fingerprints=False, graphs=True):
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
        tokens = generate_together(model, NEW_TOKENS, use_cuda_graph=True, kv_padding_interval_size=64)

    eager, capture = dumpd.load(tmp_path / "eager"), dumpd.load(tmp_path / "graphs")
    assert (tokens, len(replays) > 1) == (bare, True)
    assert (capture.problems, capture.steps, sorted(capture.names())) == ([], eager.steps, sorted(eager.names()))
    assert compared(eager, capture).verdict == "match"
