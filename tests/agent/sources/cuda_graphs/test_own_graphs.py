"""A program that captures and replays graphs of its own."""

import math

import pytest
import torch
from torch import nn

import dumpd
from dumpd.agent.sources.cuda_graphs import patches
from dumpd.agent.staging.cuda import driver
from tests.support.captures import assert_same_statistics, compared, during
from tests.support.gpu.decoder import Decoder, capture_graph
from tests.support.models import Function

BATCHES = [[1, 2, 3, 4], [9, 8, 7, 6], [5, 5, 0, 63]]


class Served:
    def __init__(self, gpu, model=None):
        self.model = gpu.put(model or Decoder())
        self.ids, self.positions = gpu.put(torch.zeros(4, dtype=torch.long)), gpu.put(torch.arange(4))
        self.batches = gpu.put(torch.tensor(BATCHES))

    def forward(self):
        return self.model(self.ids, self.positions)

    def capture(self, run=None, pool=None):
        self.graph, self.result = capture_graph(run or self.forward, pool)
        torch.cuda.synchronize()

    def replay_all(self):
        return [(self.ids.copy_(ids), self.graph.replay(), self.result.clone())[2] for ids in self.batches]

    def eager(self, folder, **settings):
        return during(
            folder, self.model, lambda _: [(self.ids.copy_(ids), self.forward()) for ids in self.batches], **settings
        )


def entries(capture, step=0):
    return [each.entry for each in capture.replicas[0].ranks[0].read_step(step)[0]]


def test_each_replay_is_a_step_with_the_values_of_an_eager_one(gpu, controller, tmp_path):
    served = Served(gpu)
    job = controller.attach(served.model, graphs=True)
    served.capture()
    bare = served.replay_all()
    with controller.client.capture(job=job, fingerprints=False), gpu.no_waiting():
        tapped = served.replay_all()

    capture, eager = controller.finished(job), served.eager(tmp_path)
    assert (capture.status, capture.steps, controller.job(job).warnings) == ("complete", 3, [])
    assert all(map(torch.equal, bare * 2, tapped + served.replay_all()))
    outline = [[(it.name, it.call, it.parent, it.role, it.shape) for it in entries(each)] for each in (capture, eager)]
    assert outline[0] == outline[1]
    report = compared(eager, capture, exact=True)
    assert (report.verdict, report.bitwise.equal) == ("match", report.bitwise.total)


def test_random_numbers_go_on_as_they_would_have(gpu, tmp_path):
    served = Served(gpu)
    with dumpd.record(tmp_path / "0", served.model, graphs=True, steps=1):
        served.capture(lambda: served.forward() + torch.rand_like(served.forward()))
    torch.manual_seed(1)
    bare = served.replay_all() + served.replay_all()
    torch.manual_seed(1)
    with dumpd.record(tmp_path / "1", served.model):
        tapped = served.replay_all()
    assert all(map(torch.equal, bare, tapped + served.replay_all()))
    assert not torch.equal(bare[0], bare[3])
    capture = dumpd.load(tmp_path / "1")
    assert torch.equal(capture.tensor("output", step=1, call=0), capture.tensor("output", step=1, call=1))


def test_the_graph_is_as_without_dumpd_before_a_capture_and_after_it(simulated_gpu, controller):
    def shape_of(graph):
        nodes = simulated_gpu.driver.graphs[graph._capture.handle].nodes
        assert len(simulated_gpu.driver.executables[graph._executable]) == len(nodes)
        return [(node.name, sorted(map([*nodes].index, node.after))) for node in nodes.values()]

    def pool_bytes(graph):
        return sum(each.size for each in simulated_gpu.memory.allocations if each.pool == graph.pool())

    bare, served = Served(simulated_gpu), Served(simulated_gpu)
    bare.capture()
    job = controller.attach(served.model, graphs=True)
    served.capture()
    assert (shape_of(served.graph), pool_bytes(served.graph)) == (shape_of(bare.graph), pool_bytes(bare.graph))
    assert not any("_compiled_call_impl" in vars(module) for module in served.model.modules())

    with controller.client.capture(job=job, fingerprints=False, filter="layer_id == 1"):
        served.replay_all()
        (launches := simulated_gpu.timeline.launches).clear()
        served.graph.replay()
        # One copy takes all that the filter selects, and the others are the ids and positions.
        assert [name for _, name in launches] == ["graph", *["aten.copy_.default"] * 3, *["a transfer to the host"] * 2]
        # Of the layer's 12 values, 2 are the same bytes as another at the same moment. The ids and positions add 2.
        assert len(shape_of(served.graph)) - len(shape_of(bare.graph)) == 12 - 2 + 2
    controller.finished(job)
    served.graph.replay()
    assert shape_of(served.graph) == shape_of(bare.graph)
    assert len(simulated_gpu.driver.executables) == 2


def test_graphs_that_share_the_landing_area_may_run_on_different_streams(gpu, tmp_path):
    model, values = Function(lambda x: x * 2), [gpu.put(torch.full((2**12,), float(n))) for n in range(2)]
    with dumpd.record(tmp_path, model, graphs=True, filter='kind == "output"'):
        made = [capture_graph(lambda x=x: model(x)) for x in values]
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        torch.cuda.synchronize()
        for turn in range(4):
            with torch.cuda.stream(streams[turn % 2]):
                made[turn % 2][0].replay()
                gpu.fall_behind()
    capture = dumpd.load(tmp_path)
    # The first two steps are the warm-ups.
    assert [capture.tensor("output", step=step).unique().item() for step in range(capture.steps)] == [0, 2] * 3


def test_dumps_keep_their_own_tags_and_get_those_of_the_replay(gpu, controller):
    def forward(x):
        for head in range(2):
            dumpd.dump("scores", x * head, head=head)
        return x + 1

    model, x = Function(forward), gpu.put(torch.ones(3))
    job = controller.attach(model, graphs=True)
    with dumpd.context(phase="warm-up"):
        graph, _ = capture_graph(lambda: model(x))
    with controller.client.capture(job=job, filter='head == 1 and phase == "decode"'):
        for phase in ("prefill", "decode"):
            with dumpd.context(phase=phase):
                graph.replay()
    capture = controller.finished(job)
    assert [[(it.name, it.tags) for it in entries(capture, step)] for step in (0, 1)] == [
        [],
        [("scores", {"phase": "decode", "head": 1})],
    ]
    assert capture.tensor("scores", step=1).tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_fused", [False, pytest.param(True, marks=pytest.mark.triton)])
def test_statistics_and_triggers(gpu, tmp_path, monkeypatch, is_fused):
    if is_fused:
        gpu.use_triton(monkeypatch)
    served, only = Served(gpu), 'module == "model.layers.1.act" or module == "model.embed"'
    with dumpd.record(tmp_path / "0", served.model, graphs=True, steps=1):
        served.capture()
    brief = during(tmp_path, served.model, lambda _: served.replay_all(), mode="stats", filter=only, steps=1)
    assert_same_statistics(brief, served.eager(tmp_path, filter=only, steps=1), rel=1e-4)
    assert not is_fused or gpu.tensors_per_launch == [3]

    served.model.model.embed.weight[9] = math.nan
    fired = during(tmp_path, served.model, lambda _: served.replay_all(), trigger="nan", filter=only)
    assert [fired.tensor("model.embed.output", step=step).isnan().any() for step in range(fired.steps)] == [False, True]


def test_a_value_whose_memory_is_gone_is_dropped_and_not_read(gpu, tmp_path):
    model, x, unused = Function(lambda x, unused, host: x + 1), gpu.put(torch.ones(4)), [gpu.put(torch.ones(2**22))]
    with dumpd.record(tmp_path / "0", model, graphs=True, filter='kind == "output"'):
        graph, result = capture_graph(lambda: model(x, unused[0], torch.tensor([1.0])))
    torch.cuda.synchronize()
    unused.clear()
    torch.cuda.empty_cache()
    capture = during(tmp_path, model, lambda _: graph.replay())
    reasons = {it.name: (it.dropped or "").split(" as ")[0].split(" since ")[0] for it in entries(capture)}
    assert reasons == {
        "input.0": "",
        "input.1": "its memory has been freed",
        "input.2": "it was on the host",
        "output": "",
    }
    assert capture.tensor("output").tolist() == result.tolist() == [2] * 4


def test_arming_says_what_will_not_fit_and_the_rest_is_kept(gpu, controller, monkeypatch):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(2**20))
    model = Function(lambda x: model.wide(x.repeat(512)).sum(), wide=nn.Identity())
    x, job = gpu.put(torch.ones(256)), controller.attach(model, graphs=True)
    graph, _ = capture_graph(lambda: model(x))
    controller.client.step(1, job=job)
    armed = controller.job(job)
    graph.replay()
    capture = controller.finished(job)
    assert "1 of 1 CUDA graph will not all fit. A replay needs up to 0.5 MiB, and has 0.3" in " ".join(armed.warnings)
    assert [it.name for it in entries(capture) if it.dropped] == ["wide.input.0", "wide.output"]
    assert (capture.status, capture.tensor("output").item()) == ("incomplete", 2**17)


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("captured early", "dumpd did not see the model's code"),
        ("made early", "it was made before dumpd was attached"),
        ("kept", "its owner asked for keep_graph"),
        ("launched raw", "its owner has asked for its raw executable"),
        ("allocates", "it allocates memory as it runs"),
        ("operators", 'a replay shows no "grads" or "ops"'),
    ],
)
def test_arming_says_why_a_graph_cannot_be_tapped(simulated_gpu, controller, case, why):
    served, graph = Served(simulated_gpu), torch.cuda.CUDAGraph()
    simulated_gpu.driver.has_allocation_nodes = case == "allocates"
    if case == "captured early":
        served.capture()
    job = controller.attach(served.model, graphs=True)
    if case != "captured early":
        served.graph = graph if case == "made early" else torch.cuda.CUDAGraph(keep_graph=case == "kept")
        with torch.cuda.graph(served.graph):
            served.result = served.forward()
    del graph
    if case == "launched raw":
        served.graph.raw_cuda_graph_exec()
    bare = served.replay_all()

    controller.client.step(1, job=job, fingerprints=False, ops=case == "operators")
    armed = controller.job(job)
    assert f"CUDA graph cannot be tapped: {why}" in " ".join(armed.warnings).replace("graphs", "graph")
    assert all(map(torch.equal, served.replay_all(), bare))
    if case != "captured early":  # Nothing shows that such a graph runs the model.
        assert why in " ".join(controller.finished(job).problems)


def test_a_device_without_room_for_the_tapped_graph_keeps_the_plain_one(simulated_gpu, tmp_path):
    served = Served(simulated_gpu)
    with dumpd.record(tmp_path / "0", served.model, graphs=True, steps=1):
        served.capture()
    bare, results = served.replay_all(), []
    simulated_gpu.driver.max_nodes = len(simulated_gpu.driver.executables[served.graph._executable])
    capture = during(tmp_path, served.model, lambda _: results.extend(served.replay_all()))
    assert all(map(torch.equal, results, bare))
    assert "could not be tapped: that failed with RuntimeError: CUDA_ERROR_OUT_OF_MEMORY" in " ".join(capture.problems)
    assert len(simulated_gpu.driver.graphs[served.graph.raw_cuda_graph()].nodes) == simulated_gpu.driver.max_nodes


@pytest.mark.parametrize(
    ("call", "when"), [("instantiate_for_torch", "tapping"), ("instantiate_for_torch", "after"), ("remove", "after")]
)
def test_the_model_runs_on_if_its_graph_cannot_be_made_again(simulated_gpu, controller, monkeypatch, call, when):
    def refuse(*_):
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")

    def fail_from_now_on():
        monkeypatch.setattr(driver if call == "remove" else simulated_gpu.driver, call, refuse)

    served = Served(simulated_gpu)
    job = controller.attach(served.model, graphs=True)
    served.capture()
    bare = served.replay_all()
    if when == "tapping":
        fail_from_now_on()
    with controller.client.capture(job=job, fingerprints=False):
        results = served.replay_all()
    capture = controller.finished(job)
    fail_from_now_on()
    simulated_gpu.timeline.synchronize()
    torch.cuda.empty_cache()  # A copy that was left in the graph would now touch an illegal address.
    assert all(map(torch.equal, results + served.replay_all(), bare * 2))
    assert served.graph.raw_cuda_graph_exec() in simulated_gpu.driver.executables

    why = "instantiating it again failed with RuntimeError: CUDA_ERROR_OUT_OF_MEMORY"
    if when == "tapping":
        assert (why in " ".join(capture.problems), entries(capture)) == (True, [])
    controller.client.step(1, job=job)
    assert why in " ".join(controller.job(job).warnings)


def test_a_graph_that_refuses_a_copy_midway_is_left_as_it_was(simulated_gpu, tmp_path, monkeypatch):
    served, results = Served(simulated_gpu), []
    with dumpd.record(tmp_path / "0", served.model, graphs=True, steps=1):
        served.capture()
    bare, nodes = served.replay_all(), simulated_gpu.driver.graphs[served.graph.raw_cuda_graph()].nodes
    before = set(nodes), set(simulated_gpu.driver.executables)
    monkeypatch.setattr(driver, "add_edge", lambda *_: 1 / 0)
    capture = during(tmp_path, served.model, lambda _: results.extend(served.replay_all()))
    assert all(map(torch.equal, results, bare))
    assert (capture.status, set(nodes), set(simulated_gpu.driver.executables)) == ("incomplete", *before)


def test_the_arguments_that_later_releases_of_torch_add_are_passed_on(simulated_gpu, monkeypatch):
    class Later(torch.cuda.CUDAGraph):
        def __new__(cls, keep_graph=False, num_rng_states=8):
            given.append((keep_graph, num_rng_states))
            return super().__new__(cls, keep_graph)

        def __init__(self, keep_graph=False, num_rng_states=8):
            given.append((keep_graph, num_rng_states))

    given = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Later)
    patches.install()
    Later(False, 2), Later(num_rng_states=3)
    assert given == [(True, 2)] * 2 + [(True, 3)] * 2


def test_the_simulated_device_notices_a_copy_that_the_next_writer_may_overtake(simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("dumpd.agent.staging.cuda.driver.add_edge", lambda *_: None)
    served = Served(simulated_gpu)
    with dumpd.record(tmp_path, served.model, graphs=True):
        served.capture()
        served.graph.replay()
    assert any("a tap's copy" in fault and "have no order" in fault for fault in simulated_gpu.timeline.faults)
    simulated_gpu.timeline.faults.clear()
