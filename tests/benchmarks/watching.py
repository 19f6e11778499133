"""What statistics and a trigger cost a live model, whether memory stays flat, and how quickly a long capture reads."""

import io
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch

import dumpd
from dumpd.analysis.export import Export
from dumpd.analysis.scan.scan import scan
from dumpd.demo.small_llama import SmallLlama
from tests.benchmarks.timing import conditions, spread
from tests.support import memory
from tests.support.models import llama, prompt
from tests.support.processes import Controller

ROUNDS, STEPS = 9, 3
LONG_STEPS, WARM_STEPS = 10_000, 1000
MOST_COST, MOST_GROWTH = 1.3, 2 * 2**20
SETTINGS = {"statistics": {"mode": "stats", "trigger": None}, "trigger": {"mode": "tensors", "trigger": "nonfinite"}}


def seconds(model, tokens, finish=lambda: None):
    """A step's time by the clock, and in all threads until the writer is done. An untimed step gives that work."""
    began = time.process_time()
    with torch.inference_mode():
        model(tokens)
        timed_from = time.perf_counter()
        for _ in range(STEPS):
            model(tokens)
    wall = (time.perf_counter() - timed_from) / STEPS
    finish()
    return {"wall": wall, "all threads": (time.process_time() - began) / (1 + STEPS)}


def cost(controller, model, tokens):
    """Each capture is set against the bare steps on both sides of it."""
    job, multiples = controller.attach(model), defaultdict(lambda: defaultdict(list))

    def finish():
        controller.client.disable(job=job)
        info = controller.client.get_capture(job, wait=60)
        assert info.status == "complete", info.problems

    bare = [seconds(model, tokens)]
    for _ in range(ROUNDS):
        for label, settings in SETTINGS.items():
            controller.client.enable(job=job, **settings)
            captured = seconds(model, tokens, finish)
            bare.append(seconds(model, tokens))
            for clock, each in captured.items():
                multiples[clock][label].append(2 * each / (bare[-2][clock] + bare[-1][clock]))
    controller.detach_all()
    print(f"{tokens.numel()} tokens: bare {spread([each['wall'] * 1000 for each in bare])} ms ({conditions()})")
    for clock, by_label in multiples.items():
        print(f"  {clock}:", "; ".join(f"{label} {spread(each)}" for label, each in by_label.items()), flush=True)
    return statistics.median(multiples["wall"]["statistics"])


def growth(controller, label, **settings):
    """Of private memory, between the highest readings of the first and the last fifth of the steps."""
    job, tokens, readings = controller.attach(model := SmallLlama(1).eval()), prompt(4), []
    with controller.client.capture(job=job, **settings) as capture, torch.inference_mode():
        for step in range(-WARM_STEPS, LONG_STEPS):
            model(tokens)
            if step >= 0 and not step % 250:
                memory.in_use()
                readings.append(psutil.Process().memory_full_info().uss)
    controller.detach_all()
    assert capture.status == "complete", capture.problems
    grown = max(readings[-len(readings) // 5 :]) - max(readings[: len(readings) // 5])
    stored = f"{capture.tensors:,} tensors in {capture.bytes / 2**20:.0f} MiB"
    print(f"{label}, {LONG_STEPS:,} steps: memory grew by {grown / 2**20:.2f} MiB; {stored}")
    return capture, grown


class Discarding(io.TextIOBase):
    def write(self, text):
        return len(text)


def reading(controller, capture):
    folder, one = controller.folder / capture.id, 'name == "output.logits"'
    for label, work in {
        "listing": controller.client.captures,
        "listing again": controller.client.captures,
        "one tensor at 500 steps": lambda: controller.client.tensors(capture.id, filter=one, max_steps=500, limit=500),
        "scan": lambda: list(scan(dumpd.load(folder))),
        "CSV": lambda: Export(dumpd.load(folder)).to_csv(Discarding()),
    }.items():
        began = time.perf_counter()
        work()
        print(f"  {label}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    parts, misses = sys.argv[1:] or ("cost", "memory"), []
    with tempfile.TemporaryDirectory() as scratch, Controller(Path(scratch), log=Path(scratch, "log")) as running:
        if "cost" in parts:
            served = llama("shaped like the hub's")
            misses += ["cost"] * (cost(running, served, prompt(128)) > MOST_COST)
            cost(running, served, prompt(1))
            del served
        if "memory" in parts:
            long, grown = growth(running, "statistics", mode="stats")
            reading(running, long)
            _, grown_watching = growth(running, "trigger", trigger="nonfinite,norm")
            misses += ["memory"] * (max(grown, grown_watching) > MOST_GROWTH)
    sys.exit(f"Missed the target for: {', '.join(misses)}" if misses else 0)
