"""What a live capture costs, beside SGLang's dumper and beside a plain copy, in steps of the bare model."""

import argparse
import contextlib
import functools
import io
import os
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import dumpd
from dumpd.store.space import bytes_under
from tests.benchmarks.timing import conditions, spread
from tests.support.models import llama, prompt
from tests.support.processes import ROOT, Controller, Ranks

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It imports Megatron where it finds it.
        from sglang.srt.debug_utils.dumper import DumperConfig, _Dumper
except ImportError as error:
    NO_SGLANG = f"SGLang is not importable ({error}), so dumpd is timed beside a plain copy alone."
else:
    NO_SGLANG = None

BYTES_GOAL = 0.65


class Row(NamedTuple):
    label: str
    tokens: int
    filter: str | None
    """None leaves capture off. Both dumpers read these filters alike."""
    goal: float
    rounds: int
    steps: int
    """In each turn."""


ROWS = (
    Row("Attached and off, 1 token", 1, None, 1.01, 11, 8),
    Row("One layer, 1 token", 1, "layer_id == 15", 1.05, 11, 8),
    Row("Every module, 1 token", 1, "", 1.3, 7, 8),
    Row("Every module, 128 tokens", 128, "", 1.2, 7, 3),
)
CLOCKS = {"wall": time.perf_counter, "serving thread": time.thread_time, "all threads": time.process_time}


class Contenders:
    """Each method sets the model up for one turn, and yields what to call after each step."""

    def __init__(self, controller, model, tokens, text):
        self._controller, self._model, self._tokens, self._filter = controller, model, tokens, text
        self._steps = 0
        self.bytes_a_step = {}

    def turn(self, contender, steps):
        """Seconds a step, by each clock. An untimed step comes first, so that a writer has work throughout."""
        self._steps = 1 + steps
        with contender() as after_step:
            self._step(after_step)
            began = {name: clock() for name, clock in CLOCKS.items()}
            for _ in range(steps):
                self._step(after_step)
            return {name: (clock() - began[name]) / steps for name, clock in CLOCKS.items()}

    def _step(self, after_step):
        with torch.inference_mode():
            self._model(self._tokens)
        after_step()
        if self._tokens.is_cuda:
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def bare(self):
        yield lambda: None

    @contextlib.contextmanager
    def dumpd(self, **settings):
        client, job = self._controller.client, self._controller.attach(self._model)
        if self._filter is None:
            yield lambda: None
        else:
            with client.capture(job=job, filter=self._filter, **settings) as capture:
                yield lambda: None
            assert (capture.status, capture.steps, capture.dropped) == ("complete", self._steps, 0), capture
            if not settings.get("fingerprints", True):
                self.bytes_a_step["dumpd"] = bytes_under(self._controller.folder / capture.id) / self._steps
            client.delete_capture(capture.id)
        self._controller.detach_all()

    @contextlib.contextmanager
    def sglang(self):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            chosen = {"enable": self._filter is not None, "filter": self._filter or None, "non_intrusive_mode": "all"}
            dumper = _Dumper(config=DumperConfig(dir=folder, exp_name="run", enable_output_console=False, **chosen))
            dumper.register_non_intrusive_dumper(self._model)
            yield dumper.step
            dumper.reset()
            del self._model.forward  # It leaves the method behind on the instance.
            self.bytes_a_step["SGLang"] = bytes_under(Path(folder)) / self._steps

    @contextlib.contextmanager
    def plain_copy(self):
        def copy():
            for source, target in self._copies:
                target.copy_(source, non_blocking=True)

        self.bytes_a_step["plain copy"] = sum(source.nbytes for source, _ in self._copies)
        yield copy

    @contextlib.contextmanager
    def copy_and_write(self):
        """Another thread writes the bytes out. It slows the model where the two share a core's caches or its units."""
        with self.plain_copy() as copy, tempfile.TemporaryFile() as file, ThreadPoolExecutor(1) as writer:
            chunks = [target.numpy() for _, target in self._copies]
            yield lambda: (copy(), writer.submit(file.writelines, chunks))

    @functools.cached_property
    def _copies(self):
        """Each distinct tensor that the filter selects, and host memory that is ready for it."""
        with tempfile.TemporaryDirectory() as folder:
            with dumpd.record(folder, self._model, filter=self._filter):
                self._step(lambda: None)
            stored, _ = dumpd.load(folder).replicas[0].ranks[0].read_step(0)
            distinct = {each.entry.checksum: each for each in stored if each.entry.key}
            tensors = [torch.from_numpy(each.array().copy()) for each in distinct.values()]
        device = self._tokens.device
        return [(each.to(device), each.pin_memory() if device.type == "cuda" else each.clone()) for each in tensors]


def measure(row, controller, model, *, alone):
    """Each turn is divided by the mean of the bare model's turns just before and after it."""
    contenders = Contenders(controller, model, prompt(row.tokens).to(model.device), row.filter)
    # A capture reads the weights once, beside its first steps. A turn is shorter than that, so it is timed apart.
    turns = {
        "dumpd": functools.partial(contenders.dumpd, fingerprints=False),
        "dumpd while it reads the weights": contenders.dumpd,
        "plain copy": contenders.plain_copy,
        "SGLang": contenders.sglang,
    }
    if row.filter is None:
        turns["bare again"] = contenders.bare  # Its spread is the noise of the method.
        del turns["plain copy"], turns["dumpd while it reads the weights"]
    if row.tokens > 1:
        turns["copy and write"] = contenders.copy_and_write
    if NO_SGLANG:
        del turns["SGLang"]
    if alone:
        turns = {"dumpd": turns["dumpd"]}
    bare, multiples = [contenders.turn(contenders.bare, row.steps)], defaultdict(lambda: defaultdict(list))
    for number in range(row.rounds * (4 if alone else 1)):
        # SGLang is far enough from the others for half the rounds to tell.
        for name in (name for name in turns if name != "SGLang" or number % 2 == 0):
            seconds = contenders.turn(turns[name], -(-row.steps // 3) if name == "SGLang" else row.steps)
            bare.append(contenders.turn(contenders.bare, -(-row.steps // 2)))
            for clock in CLOCKS:
                multiples[clock][name].append(2 * seconds[clock] / (bare[-2][clock] + bare[-1][clock]))
    print(f"{row.label}: goal {row.goal}; bare {spread([each['wall'] * 1000 for each in bare])} ms ({conditions()})")
    for clock, by_name in multiples.items():
        print(f"  {clock}:", "; ".join(f"{name} {spread(each, '.3f')}" for name, each in by_name.items()), flush=True)
    if row.filter == "":
        sizes = contenders.bytes_a_step
        words = [f"{name} {size / 2**20:.2f} MiB" for name, size in sizes.items()]
        if "SGLang" in sizes:
            words.append(f"{sizes['dumpd'] / sizes['SGLang']:.2f} of SGLang's, goal {BYTES_GOAL}")
        print("  bytes a step:", "; ".join(words), flush=True)


def idling(controller):
    """What "attached and off" adds to a step is below the noise of a real model's, so an empty model shows it."""
    bare, attached = torch.nn.Identity(), torch.nn.Identity()
    controller.attach(attached)
    rounds = [[timeit.timeit(functools.partial(each, 0), number=10**4) for each in (bare, attached)] for _ in range(9)]
    controller.detach_all()
    print(f"Attached and off, an empty model: {spread([(b - a) * 100 for a, b in rounds])} microseconds more a step")


def sealing(controller):
    """The conditions of the same-steps test: three ranks that all-reduce as fast as they can."""
    with Ranks(3, controller.folder) as ranks:
        ranks.call("build_counter")
        job = ranks.attach(controller)
        ranks.call("spin")
        marks, delays = [], []
        for _ in range(30):
            began = time.perf_counter()
            state = controller.client.step(5, job=job)
            delays.append((time.perf_counter() - began) * 1000)
            marks.append((began, next(each for each in state.jobs if each.job == job).ranks[0].step))
            controller.finished(job)
        ranks.call("stop_spinning")
    rate = (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
    print(f"3 ranks at {rate:.0f} steps/s: /step answers in {spread(delays)} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='Part of a row\'s label, "Memory" or "Sealing".')
    parser.add_argument("--alone", action="store_true", help="Time only dumpd, in four times as many rounds.")
    only, alone = (arguments := parser.parse_args()).only, arguments.alone
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    served = llama("shaped like the hub's").to("cuda" if torch.cuda.is_available() else "cpu")
    print(NO_SGLANG or "Each figure is a median, with the lowest and the highest.")
    with tempfile.TemporaryDirectory() as scratch, Controller(Path(scratch), log=Path(scratch, "log")) as running:
        for each in (each for each in ROWS if only in each.label):
            measure(each, running, served, alone=alone)
        if only in "Attached and off":
            idling(running)
        if only in "Memory":
            command = [sys.executable, "-m", "tests.benchmarks.capture_memory", running.url, running.address]
            subprocess.run(command, check=True, cwd=ROOT)
        if only in "Sealing":
            sealing(running)
