"""transformers' continuous batching, which captures its graphs while it serves."""

import torch

import dumpd
from dumpd.agent.staging.cuda.transfer import CudaTransfer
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


def test_the_ids_of_an_untapped_graph_are_read_on_the_stream_that_it_ran_on(simulated_gpu, tmp_path, monkeypatch):
    from transformers.generation.continuous_batching import input_outputs

    def with_stream(buffers, *args, **kwargs):
        plain(buffers, *args, **kwargs)
        buffers.compute_stream = stream

    def copy(transfer, ring, tensor, **options):
        streams.add(torch.cuda.current_stream())
        return plain_copy(transfer, ring, tensor, **options)

    model, stream, streams = simulated_gpu.put(llama("transformers", layers=1)), torch.cuda.Stream(), set()
    plain, plain_copy = input_outputs.ContinuousBatchingIOs.__init__, CudaTransfer.copy
    simulated_gpu.let_transformers_use_graphs(monkeypatch)
    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "__init__", with_stream)
    monkeypatch.setattr(torch.cpu, "stream", torch.cuda.stream)
    monkeypatch.setattr(CudaTransfer, "copy", copy)
    with dumpd.record(tmp_path, model, request_id="probe", fingerprints=False, filter='name == "output.logits"'):
        tokens = generate_together(model, NEW_TOKENS, use_cuda_graph=True, kv_padding_interval_size=64)

    capture = dumpd.load(tmp_path)
    assert "CUDA graph" in " ".join(capture.problems)
    # The prompt takes two steps, and the third captures the graph that the fourth replays.
    assert (streams, capture.tensor("input_ids", step=3).item()) == ({stream}, tokens["probe"][1])
    simulated_gpu.timeline.faults.clear()  # transformers takes its host's buffers for the device's here.
