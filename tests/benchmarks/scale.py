"""How the comparator's memory and time grow with a capture, as a whole process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dumpd
from dumpd.comparator.align.layouts.alignment import alignments
from dumpd.comparator.align.layouts.inference import LayoutHints
from dumpd.comparator.align.tokens.schedule import plan_rounds
from dumpd.comparator.measure.metrics import relative_error
from dumpd.comparator.model.options import Options
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.matching import pair_bundles
from dumpd.store.format.records import FORMAT_VERSION, End, Entry, Manifest, Segment
from dumpd.store.rank_writer import RankWriter


def write(folder, *, ranks, steps, names, tokens, width, chunks=1):
    """Each step's sequence is run in `chunks` passes, and every tensor is sharded over the ranks."""
    for rank in range(ranks):
        parallel = {"tp": (rank, ranks)}
        writer = RankWriter(folder, Manifest(FORMAT_VERSION, 0, "j", "a", rank, ranks, parallel, "", 0, {}, {}, []))
        for step in range(steps * chunks):
            rows = np.split(np.arange(tokens), chunks)[step % chunks]
            values = np.random.default_rng(step // chunks).standard_normal((tokens, width), np.float32)[rows]
            arrays = {"input_ids": rows + step // chunks, "positions": rows}
            arrays |= {f"t{name}": np.split(values + name, ranks, 1)[rank] for name in range(names)}
            roles = {"input_ids": "token_ids", "positions": "positions"}
            items = [
                (
                    Entry(name, "manual", at, role=roles.get(name), dtype=str(each.dtype), shape=each.shape),
                    each.tobytes(),
                )
                for at, (name, each) in enumerate(arrays.items())
            ]
            writer.write(Segment(step, finishes_step=True), items)
        writer.append(End(steps * chunks, "closed"))


def row(label, *, ranks=2, chunks=1, **sizes):
    with tempfile.TemporaryDirectory() as scratch:
        baseline, target = Path(scratch, "baseline"), Path(scratch, "target")
        write(baseline, ranks=1, **sizes)
        write(target, ranks=ranks, chunks=chunks, **sizes)
        megabytes = sum(path.stat().st_size for path in baseline.rglob("*.safetensors")) / 2**20
        began = time.perf_counter()
        # A process's peak includes what it had before exec, so a small one has to start it.
        measuring = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
        measuring += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-c", measuring, sys.executable, "-m", "dumpd", "compare", baseline, target]
        peak = int(subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-1]) / 1024
        seconds, tensors = time.perf_counter() - began, sizes["steps"] * sizes["names"]
        print(f"| {label} | {tensors:,} | {megabytes:,.0f} MiB | {peak:.0f} MiB | {seconds:.1f} s |", flush=True)


def planning(steps, names):
    """Everything short of reading a tensor."""
    with tempfile.TemporaryDirectory() as scratch:
        for label in ("baseline", "target"):
            write(Path(scratch, label), ranks=1, steps=steps, names=names, tokens=2, width=2)
        began, options = time.process_time(), Options()
        sides = [Side(label, dumpd.load(Path(scratch, label)), options) for label in ("baseline", "target")]
        for each in plan_rounds(*sides, options, relative_error).rounds:
            for pair in pair_bundles(sides[0].bundles(each.baseline)[0], sides[1].bundles(each.target)[0]):
                next(alignments(pair.baseline, pair.target, (LayoutHints(), LayoutHints())))
        each_takes = (time.process_time() - began) / (steps * names) * 1e6
        print(f"Planning {steps:,} steps of {names:,} tensors: {each_takes:.0f} microseconds a tensor", flush=True)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Captures | Tensors | Each capture | Peak memory | Time |")
    for times in (1, 10):
        row("4 MiB tensors, 2 shards", steps=2, names=10 * times, tokens=256, width=4096)
    for times in (1, 10):
        row("The same, in chunks of a quarter", steps=2 * times, names=10, tokens=256, width=4096, chunks=4)
    for times in (1, 10):
        row("Small tensors", ranks=1, steps=2 * times, names=1000, tokens=2, width=8)
    for sizes in ((10, 1000), (1, 100_000), (1000, 1000)):
        planning(*sizes)
