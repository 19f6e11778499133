"""What an agent does when its process ends normally."""

import time

import torch

import dumpd
from dumpd.agent.control import agent
from tests.support.processes import new_job, run_with_torch, wait_until

WORKER = """
import multiprocessing, sys, time, torch, dumpd

def serve():
    dumpd.attach(model := torch.nn.Identity())
    client = dumpd.DumpClient()
    while not any(job.job == "{job}" for job in client.state().jobs):
        time.sleep(0.01)
    client.step(2, job="{job}")
    model(torch.tensor(1)), model(torch.tensor(2))
    sys.exit(7)

(worker := multiprocessing.get_context("fork").Process(target=serve)).start()
worker.join()
print(worker.exitcode)
"""


def test_a_forked_worker_of_multiprocessing_writes_its_last_steps(controller):
    job = new_job()
    variables = {"DUMPD_JOB": job, "DUMPD_URL": controller.url, "DUMPD_CONTROLLER": controller.address}
    assert run_with_torch(WORKER.format(job=job), **variables) == "7\n"
    capture = controller.finished(job)
    assert (capture.problems, [capture.tensor("output", step=step) for step in (0, 1)]) == ([], [1, 2])


def test_a_child_starts_though_a_capture_was_beginning_as_it_forked(tmp_path):
    code = f"""
import os, select, threading, torch, dumpd
from dumpd.agent.runtime import method_patch
is_held, is_forking = threading.Event(), threading.Event()
def hold():
    with method_patch._lock:
        is_held.set()
        is_forking.wait()
os.register_at_fork(before=is_forking.set)
with dumpd.record({str(tmp_path)!r}, model := torch.nn.Identity()):
    model(1)
    threading.Thread(target=hold).start()
    assert is_held.wait(60)
    if (child := os.fork()) == 0:
        os._exit(7)
    if not select.select([os.pidfd_open(child)], [], [], 30)[0]:
        os.kill(child, 9)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run_with_torch(code) == "7\n"


def test_several_models_share_one_wait_for_their_files(own_controller, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPD_SPOOL", "true")
    monkeypatch.setenv("DUMPD_DIR", str(tmp_path / "node"))
    monkeypatch.setattr(agent, "_FLUSH_SECONDS", 1.0)
    monkeypatch.setattr(agent, "_agents", [])
    models = [torch.nn.Identity() for _ in range(5)]
    for model in models:
        dumpd.attach(model, job=new_job(), controller=own_controller.address)
    wait_until(lambda: len(own_controller.client.state().jobs) == 5)
    own_controller.client.enable()
    own_controller.kill()
    for model in models:
        model(torch.ones(1))

    started = time.monotonic()
    agent._detach_all()
    assert 1 <= time.monotonic() - started < 4
