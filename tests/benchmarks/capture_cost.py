"""What a live capture costs the serving thread, as a multiple of the bare model's step time."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch

from tests.support.models import llama, prompt
from tests.support.processes import Controller, Ranks

ROUNDS, STEPS = 5, 6
FILTERS = {"one layer": "layer_id == 15", "every module": ""}


def step_seconds(model, tokens):
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        with torch.inference_mode():
            model(tokens)
        if tokens.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def costs(controller, model, tokens):
    """Conditions take turns, so that a change in the machine's speed touches them all."""
    times, dropped = {label: [] for label in ("bare", "attached, idle", *FILTERS)}, 0
    for _ in range(ROUNDS):
        times["bare"].append(step_seconds(model, tokens))
        job = controller.attach(model)
        times["attached, idle"].append(step_seconds(model, tokens))
        for label, text in FILTERS.items():
            with controller.client.capture(job=job, filter=text) as capture:
                times[label].append(step_seconds(model, tokens))
            dropped += capture.dropped
            controller.client.delete_capture(capture.id)
        controller.detach_all()
    bare = statistics.median(times.pop("bare"))
    multiples = (f"{label} {statistics.median(seconds) / bare:.2f}" for label, seconds in times.items())
    print(f"{tokens.numel()} tokens: bare {bare * 1000:.0f} ms;", "; ".join(multiples) + f"; {dropped} dropped")


def sealing(controller, folder):
    """The conditions of the same-steps test: three ranks that all-reduce as fast as they can."""
    with Ranks(3, folder) as ranks:
        ranks.call("build_counter")
        job = ranks.attach(controller)
        ranks.call("spin")
        marks, delays = [], []
        for _ in range(100):
            began = time.perf_counter()
            state = controller.client.step(5, job=job)
            delays.append(time.perf_counter() - began)
            marks.append((began, next(each for each in state.jobs if each.job == job).ranks[0].step))
            controller.finished(job)
        ranks.call("stop_spinning")
    rate = (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
    print(f"3 ranks at {rate:.0f} steps/s: /step answers in {statistics.median(delays) * 1000:.0f} ms")


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as scratch, Controller(Path(scratch)) as running:
        served = llama("shaped like the hub's").to(device)
        for length in (1, 128):
            costs(running, served, prompt(length).to(device))
        sealing(running, scratch)
