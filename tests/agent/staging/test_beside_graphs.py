"""dumpd's threads never spoil a CUDA graph that the program is capturing, in CUDA's strictest mode."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import dumpd
from dumpd.agent.control.probes import flight_recorder
from dumpd.agent.runtime import torch_distributed
from dumpd.agent.staging.cuda import arrival, driver, gate
from dumpd.agent.staging.fingerprints import taking
from tests.support.captures import recorded
from tests.support.models import mlp
from tests.support.processes import wait_until
from tests.support.weights import fingerprints


@contextlib.contextmanager
def capturing_a_graph(gpu, stream=None):
    """Fails unless the graph then holds its own work, and replays it."""
    graph, value = torch.cuda.CUDAGraph(), gpu.put(torch.zeros(1))
    value.add_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="global")
        try:
            value.add_(1)
            yield
        finally:
            graph.capture_end()
    graph.replay()
    assert value.tolist() == [2]


@pytest.fixture
def served(gpu):
    with torch.no_grad():
        model, tokens = gpu.put(mlp()), gpu.put(torch.ones(2, 4))
        yield model, tokens, model(tokens).tolist()


def test_a_capture_is_written_and_its_ring_let_go_of_during_a_graphs_capture(gpu, controller, served):
    (model, tokens, bare), stream = served, torch.cuda.Stream()
    job = controller.attach(model)
    torch.cuda.synchronize()
    controller.client.enable(job=job, fingerprints=False)
    with torch.cuda.stream(stream):
        model(tokens)
    with capturing_a_graph(gpu, stream):
        controller.client.disable(job=job)
        capture = controller.finished(job)
        wait_until(lambda: gate._gate.kept)
    assert (capture.status, capture.tensor("output").tolist(), gate._gate.kept) == ("complete", bare, [])


def test_a_capture_that_is_armed_meanwhile_gets_its_ring_in_its_first_step(gpu, controller, served):
    model, tokens, bare = served
    job = controller.attach(model)
    with capturing_a_graph(gpu):
        controller.client.step(1, job=job, fingerprints=False)
    model(tokens)
    capture = controller.finished(job)
    assert (capture.status, capture.tensor("output").tolist()) == ("complete", bare)


def test_fingerprints_pause_for_a_graph_and_the_graph_does_not_wait_for_them(
    gpu, controller, served, tmp_path, monkeypatch
):
    def wait(awaited):
        if threading.current_thread().name != "dumpd-weights":
            return plain_wait(awaited)
        reads.append(awaited)
        assert has_begun.wait(60)
        plain_wait(awaited)
        return has_arrived.set()

    (model, tokens, _), plain_wait, reads = served, arrival.Arrival.wait, []
    has_begun, has_arrived = threading.Event(), threading.Event()
    expected = fingerprints(recorded(tmp_path, model, tokens))
    monkeypatch.setattr(arrival.Arrival, "wait", wait)
    job = controller.attach(model)
    with controller.client.capture(job=job):
        model(tokens)
        wait_until(lambda: reads)
        with capturing_a_graph(gpu):
            has_begun.set()
            assert has_arrived.wait(60)
            controller.client.disable(job=job)
            assert len(reads) == 1
    assert fingerprints(controller.finished(job)) == expected
    assert not any(each.unread for each in expected.values())


def test_a_recording_may_end_inside_a_graphs_capture(gpu, tmp_path, served):
    model, tokens, bare = served
    with contextlib.ExitStack() as recording:
        recording.enter_context(dumpd.record(tmp_path, model))
        model(tokens)
        with capturing_a_graph(gpu):
            recording.close()
    capture = dumpd.load(tmp_path)
    assert (capture.status, capture.tensor("output").tolist()) == ("complete", bare)
    assert [(each.unread, each.changed) for each in fingerprints(capture).values()] == [(None, False)] * 4


def test_a_weight_that_cannot_be_checked_again_is_not_trusted(simulated_gpu, controller, monkeypatch):
    model, tokens = simulated_gpu.put(mlp()), simulated_gpu.put(torch.ones(2, 4))
    job = controller.attach(model)
    controller.client.enable(job=job)
    with torch.no_grad():
        model(tokens)
    wait_until(lambda: all(each.name != "dumpd-weights" for each in threading.enumerate()))
    monkeypatch.setattr(taking, "_TIMEOUT_SECONDS", 0)
    with capturing_a_graph(simulated_gpu):
        controller.client.disable(job=job)
        found = fingerprints(controller.finished(job)).values()
    assert {(each.unread, each.changed) for each in found} == {("a CUDA graph was being captured", False)}


def test_a_graph_begins_only_once_no_thread_holds_the_gate(simulated_gpu):
    def hold():
        with gate.held():
            is_held.set()
            wait_until(lambda: gate._gate.graphs)
            torch.cuda.mem_get_info()
            return list(simulated_gpu.timeline.captures)

    is_held = threading.Event()
    gate.follow_graphs()
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(hold)
        assert is_held.wait(60)
        with capturing_a_graph(simulated_gpu):
            assert seen.result() == []


def test_a_graph_that_fails_to_begin_leaves_the_gate_open(simulated_gpu):
    gate.follow_graphs()
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(AssertionError, match="non-default stream"):
        graph.capture_begin()
    with gate.held():
        assert gate.is_held()


def test_a_thread_that_holds_the_gate_does_not_wait_for_itself(simulated_gpu):
    gate.follow_graphs()
    with gate.held(), capturing_a_graph(simulated_gpu):
        assert len(gate._gate.graphs) == 1


def test_a_graph_may_begin_or_end_inside_a_compiled_function(simulated_gpu):
    def is_open():
        with contextlib.suppress(gate.GraphCaptureError), gate.held():
            return True
        return False

    def inside_a_compiled_function(call):
        """Sets Dynamo's hook as `torch._dynamo.run` does, since compiling takes seconds."""
        frames = torch._C._dynamo.eval_frame
        before = frames.set_eval_frame(False)
        try:
            call()
        finally:
            frames.set_eval_frame(before)

    gate.follow_graphs()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        inside_a_compiled_function(graph.capture_begin)
        was_open = is_open()
        inside_a_compiled_function(graph.capture_end)
    assert (was_open, is_open()) == (False, True)


def test_the_flag_of_a_wait_that_failed_does_not_pass_for_the_next(simulated_gpu, monkeypatch):
    def fail(awaited):
        flags.append(awaited._flag)
        raise RuntimeError("operation not permitted when stream is capturing")

    flags, value = [], simulated_gpu.put(torch.ones(2))
    monkeypatch.setattr(arrival.Arrival, "wait", fail)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="not permitted"), gate.held():
            arrival.to_host(value)
    assert not np.shares_memory(*flags)


def test_the_recorder_of_nccl_is_not_read_meanwhile(simulated_gpu, monkeypatch):
    group = torch_distributed.RegisteredGroup("0", "", "nccl", [0], 3)
    monkeypatch.setattr(torch_distributed, "registered_groups", lambda: [group])
    monkeypatch.setattr(torch_distributed, "is_safe_to_read", lambda _: True)
    monkeypatch.setattr(torch_distributed, "dump_recorder", lambda _: torch.cuda.Event().query() and {})
    gate.follow_graphs()
    with capturing_a_graph(simulated_gpu):
        (during,), _ = flight_recorder.read_groups(1)
    (after,), _ = flight_recorder.read_groups(1)
    assert [(each.is_unread, each.reached) for each in (during, after)] == [(True, 3), (False, 3)]


def test_a_device_that_has_failed_ends_a_recording_with_its_error(simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(arrival, "_SECONDS_BETWEEN_CHECKS", 0)
    with dumpd.record(tmp_path):
        simulated_gpu.timeline.failure = RuntimeError("device-side assert triggered")
        dumpd.dump("x", torch.ones(4))
    assert "device-side assert triggered" in " ".join(dumpd.load(tmp_path).problems)


@pytest.mark.parametrize(
    ("deed", "call"),
    [
        ("waited", lambda: torch.cuda.Event().synchronize()),
        ("waited", lambda: torch.cuda.Stream().synchronize()),
        ("queried an event", lambda: torch.cuda.Event().query()),
        ("queried a stream", lambda: torch.cuda.Stream().query()),
        ("allocated memory", lambda: torch.empty(2**12)),
        ("pinned memory", lambda: torch.empty(1, pin_memory=True)),
        ("freed memory", lambda: torch.cuda.empty_cache()),
        ("asked for the free memory", lambda: torch.cuda.mem_get_info()),
    ],
)
def test_the_simulated_device_notices_what_another_thread_may_not_do(simulated_gpu, deed, call):
    torch.empty(2**14)  # It stays in the cache.
    with capturing_a_graph(simulated_gpu), ThreadPoolExecutor(1) as pool:
        pool.submit(simulated_gpu.mode.alone()(call)).result()
    faults = simulated_gpu.timeline.faults
    assert set(faults) == {f"a thread {deed} while a graph was captured, which spoils the graph"}
    faults.clear()


def test_the_simulated_device_notices_a_call_to_the_driver_by_default(simulated_gpu):
    driver.frontier(0)
    assert simulated_gpu.timeline.faults.pop() == "dumpd called the driver's frontier, though graphs were not asked for"
