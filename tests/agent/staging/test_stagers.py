"""Runs the CUDA stager's own code on CPU tensors, with torch.cuda's few calls replaced. test_cuda.py needs a GPU."""

import math
import threading

import pytest
import torch

import dumpd
from dumpd.agent.session.tracker import trackers
from dumpd.agent.staging import cuda, devices
from tests.support.captures import assert_same_statistics, recorded
from tests.support.models import Function


@pytest.fixture
def waits(monkeypatch):
    """The name of the thread that waited, for each event. Only tensors that are not contiguous reach the stager."""
    waiters, empty = [], torch.empty

    class Event:
        def __init__(self, *, blocking):
            self.is_recorded = False

        def record(self, stream):
            self.is_recorded = True

        def synchronize(self):
            assert self.is_recorded
            waiters.append(threading.current_thread().name)

    monkeypatch.setitem(devices.STAGERS, "cpu", cuda.CudaStager)
    monkeypatch.setattr(cuda, "prepare_background_thread", lambda device: None)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "the only stream")
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs))
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    return waiters


def grid(dtype=torch.float32):
    return torch.arange(-600.0, 600).reshape(30, 40).to(dtype).T


def test_values_are_copied_at_once_and_only_the_writer_waits(tmp_path, waits, monkeypatch):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(2**16))  # So the step takes several batches.
    value = grid()
    with dumpd.record(tmp_path):
        budget = trackers[-1].captures.budget
        for _ in range(20):
            dumpd.dump("x", value.add_(1))

    capture = dumpd.load(tmp_path)
    assert all(torch.equal(capture.tensor("x", call=call), grid() + call + 1) for call in range(20))
    assert (capture.status, waits, budget.used) == ("complete", ["dumpd-writer"] * 20, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64], ids=str)
def test_statistics_that_come_with_the_transfer_agree_with_their_definition(tmp_path, waits, dtype):
    model = Function(lambda: grid(dtype))
    brief = recorded(tmp_path, model, settings={"mode": "stats"})
    assert waits == ["dumpd-writer"]
    assert_same_statistics(brief, recorded(tmp_path, model), rel=1e-3)


def test_a_trigger_examines_a_tensor_whose_values_found_no_room(controller, waits, monkeypatch):
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(2**16))
    model = Function(lambda last: torch.full((256, 256), last).T)
    job = controller.attach(model)
    controller.client.enable(job=job, trigger={"when": "nan", "keep": 1}, filter='kind == "output"')
    model(1.0), model(math.nan)

    capture = controller.finished(job)
    (stored,), _ = capture.replicas[0].ranks[0].read_step(0)
    assert (stored.entry.stats.nan, "the queue was full" in stored.entry.dropped) == (256 * 256, True)
