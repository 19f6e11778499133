"""The writer's side of a live capture: its queue, its window and a failing disk."""

import errno
import threading

import torch

import dumpd
from dumpd.agent.planning.window import Window
from dumpd.store import rank_writer
from tests.support.models import Function


def test_a_stalled_disk_costs_tensors_and_never_the_models_time(controller, monkeypatch):
    disk, write_segment = threading.Event(), rank_writer.write_segment
    monkeypatch.setattr(rank_writer, "write_segment", lambda *args: disk.wait() and write_segment(*args))
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", str(2**20))
    model = Function(lambda value: torch.full((2**16,), value))
    job = controller.attach(model)

    with controller.client.capture(job=job, filter='kind == "output"') as capture:
        for value in range(20):
            model(float(value))
        disk.set()

    assert (capture.status, capture.tensors, capture.dropped) == ("incomplete", 3, 17)
    assert "the queue was full" in capture.problems[0]


def test_a_backlog_of_tiny_tensors_is_bounded_by_its_number(controller, monkeypatch):
    disk, write_segment = threading.Event(), rank_writer.write_segment
    monkeypatch.setattr(rank_writer, "write_segment", lambda *args: disk.wait() and write_segment(*args))
    monkeypatch.setenv("DUMPD_QUEUE_BYTES", "16MiB")
    model = Function(lambda: tuple(torch.zeros(40_000).unbind()))

    with controller.client.capture(job=controller.attach(model)) as capture:
        model()
        disk.set()

    assert capture.tensors + capture.dropped == 40_000
    assert 16_000 < capture.tensors < 8 * 2**20 // 512 + 8 * 2**20 // 4096


def test_a_full_disk_loses_only_the_steps_that_it_refused(tmp_path, monkeypatch):
    write_segment = rank_writer.write_segment

    def full_at_step_1(path, items):
        if "step000001" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_segment(path, items)

    monkeypatch.setattr(rank_writer, "write_segment", full_at_step_1)
    with dumpd.record(tmp_path):
        for step in range(3):
            dumpd.dump("x", torch.tensor(step))
            dumpd.step()

    capture = dumpd.load(tmp_path)
    assert [tags["step"] for tags in capture.tags("x")] == [0, 2]
    assert capture.problems == ["rank 0: dropped 1 tensor: the disk refused the write (No space left on device)."]


def test_a_window_is_provisional_until_it_is_sealed():
    window = Window(first=10, length=2)
    assert [window.covers(step) for step in (9, 10, 50)] == [False, True, True]
    window.seal(12)
    assert [step for step in range(20) if window.covers(step)] == [12, 13]
    assert (window.index(13), window.steps, window.stop_reason) == (1, 2, "steps")


def test_the_earliest_halt_ends_a_window():
    window = Window(first=0, length=10)
    window.seal(0)
    for step, reason in ((20, "detached"), (5, "max_bytes"), (7, "disabled")):
        window.halt(step, reason)
    assert (window.steps, window.stop_reason) == (5, "max_bytes")
