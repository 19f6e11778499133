"""Graphs that an engine replays for many requests, with padding."""

import pytest
import torch

import dumpd
from dumpd.agent.runtime import adapters
from dumpd.agent.sources.cuda_graphs import patches
from dumpd.engines import Adapter, EngineStep, Packing
from tests.support.captures import compared, during
from tests.support.gpu.decoder import Decoder, Engine, capture_graph
from tests.support.models import Function

STEPS = [
    {"before": [9, 8], "probe": [1, 2, 3], "after": [7]},
    {"before": [6], "after": [5], "probe": [4]},
    {"before": [33]},
    {"probe": [5]},
    {"probe": [6], "after": [40], "last": [41]},
]
MIXERS = {
    "reversed": lambda x: x.flip(0),
    "centered": lambda x: x - x.mean(0),
    "first_added": lambda x: x + x[0],
    "shifted": lambda x: torch.cat([x[:1], x[:-1]]),
    "second_and_third_swapped": lambda x: torch.cat([x[:1], x[2:3], x[1:2], x[3:]]),
    "shifted_in_zeros": lambda x: torch.cat([x.new_zeros(1, x.shape[1]), x[:-1]]),
    "padded_ahead": lambda x: torch.nn.functional.pad(x[:-1], (0, 0, 1, 0)),
    "rest_reversed": lambda x: (y := torch.zeros_like(x), y[1:].copy_(x[1:].flip(0)))[0],
    "running_sum": lambda x: x.cumsum(0),
    "scores": lambda x: x @ x.T,
    "last_overwritten": lambda x: (y := x.clone(), y[-1:].copy_(x[:1]))[0],
}


@pytest.fixture
def start(gpu, monkeypatch):
    def started(style, **extra):
        engine = Engine(gpu, gpu.put(Decoder(**extra)), style)
        monkeypatch.setattr(adapters, "active", lambda: [engine])
        patches.watch(engine.model)
        engine.start()
        return engine

    return started


def served(folder, engine, steps=STEPS, **settings):
    return during(folder, engine.model, lambda _: [engine.serve(**step) for step in steps], **settings)


@pytest.mark.parametrize("style", ["full", "pieces"])
@pytest.mark.parametrize("request_id", [None, "probe"])
def test_it_keeps_what_eager_steps_keep(start, tmp_path, style, request_id):
    eager, capture = (served(tmp_path, start(each), request_id=request_id) for each in ("eager", style))
    assert (capture.problems, capture.steps, sorted(capture.names())) == ([], eager.steps, sorted(eager.names()))
    for step in range(eager.steps):
        for name in eager.names():
            if name not in ("request_ids", "cu_seqlens_q", "logit_owners"):
                torch.testing.assert_close(capture.tensor(name, step=step), eager.tensor(name, step=step))
    assert capture.tensor("input.0", step=0).tolist() == ([1, 2, 3] if request_id else [9, 8, 1, 2, 3, 7])
    assert compared(eager, capture).verdict == "match"


@pytest.mark.parametrize("style", ["full", "pieces"])
def test_what_mixes_or_moves_rows_is_dropped_and_the_rest_does_not_depend_on_others(start, tmp_path, style):
    heads = Function(lambda x: x.reshape(-1, 4) * 2)
    engine = start(style, heads=heads, **{name: Function(mixer) for name, mixer in MIXERS.items()})
    first, second = (
        served(tmp_path, engine, [{"a": [other], "probe": [1, 2], "b": [other + 1] * 2}], request_id="probe")
        for other in (10, 20)
    )
    stored = {each.entry.name: each.entry for each in first.replicas[0].ranks[0].read_step(0)[0]}
    assert {name for name, entry in stored.items() if entry.dropped} == {f"model.extra.{it}.output" for it in MIXERS}
    assert stored["model.extra.heads.output"].shape == (8, 4)
    kept = [name for name, entry in stored.items() if entry.key]
    assert len(kept) > 30
    assert all(torch.equal(first.tensor(name), second.tensor(name)) for name in kept)


def test_a_graph_that_was_not_followed_gives_a_request_nothing(gpu, monkeypatch, tmp_path):
    engine = Engine(gpu, gpu.put(Decoder()), "full")
    monkeypatch.setattr(adapters, "active", list)
    patches.watch(engine.model)
    engine.start()
    capture = served(tmp_path, engine, STEPS[:1], request_id="probe")
    kept = [each.entry.name for each in capture.replicas[0].ranks[0].read_step(0)[0] if each.entry.key]
    assert (kept, capture.status) == (["input_ids", "positions"], "incomplete")
    assert capture.tensor("input_ids").tolist() == [1, 2, 3]


def test_rows_that_an_untapped_graph_has_moved_are_not_taken_for_the_requests(gpu, tmp_path):
    def forward(input_ids):
        buffer.copy_(model.embed(input_ids))
        graph.replay()
        return model.after(buffer).sum()

    model = gpu.put(Function(forward, embed=torch.nn.Embedding(8, 2), after=torch.nn.Identity()))
    ids, buffer = gpu.put(torch.arange(4)), gpu.put(torch.zeros(4, 2))
    graph, _ = capture_graph(lambda: buffer.copy_(buffer.flip(0)))
    torch.cuda.synchronize()
    described = EngineStep("ab", lambda: Packing("ab", [2, 2], ids))
    with dumpd.record(tmp_path, model, request_id="a"), Adapter("torch").step(model, described):
        model(ids)
    stored = dumpd.load(tmp_path).replicas[0].ranks[0].read_step(0)[0]
    kept = {each.entry.name for each in stored if each.entry.key}
    assert ("embed.output" in kept, kept & {"after.input.0", "after.output"}) == (True, set())


def test_a_step_of_one_request_keeps_neither_a_cache_nor_words_from_the_graphs_capture(gpu, tmp_path):
    model = Function(lambda x, kv_cache, note: x + kv_cache.sum())
    x, cache = gpu.put(torch.ones(2)), gpu.put(torch.ones(2, 2, 2))
    with dumpd.record(tmp_path, model, graphs=True, request_id="probe"):
        graph, _ = capture_graph(lambda: model(x, kv_cache=cache, note="another user's words"))
        with dumpd.context(request_id="probe"):
            graph.replay()
    stored = dumpd.load(tmp_path).replicas[0].ranks[0].read_step(0)[0]
    assert [each.entry.name for each in stored if not each.entry.dropped] == ["input.0", "output"]


def test_without_the_flag_arming_says_that_the_engine_uses_graphs(gpu, controller):
    engine = Engine(gpu, gpu.put(Decoder()), "full")
    job = controller.attach(engine.model)
    engine.start()
    warned = [(controller.client.step(1, job=job, eager=it), controller.job(job).warnings)[1] for it in (False, True)]
    assert ["dumpd run --graphs" in " ".join(each) for each in warned] == [True, False]


def test_without_the_flag_a_replay_is_noticed_though_the_engine_keeps_the_bound_method(gpu, tmp_path):
    engine, replay = Engine(gpu, gpu.put(Decoder()), "pieces"), torch.cuda.CUDAGraph.replay
    engine.start()
    assert torch.cuda.CUDAGraph.replay is replay
    assert "CUDA graph" in " ".join(served(tmp_path, engine, STEPS[:1]).problems)
