"""How fast dumpd compares, beside SGLang's comparator and beside a plain read. Each reads its own dumper's files."""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import dumpd
from dumpd.comparator.measure.metrics import measure
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from tests.benchmarks.timing import conditions, interleaved, ratios, spread

try:
    from sglang.srt.debug_utils.comparator.tensor_comparator.comparator import compare_tensor_pair
    from sglang.srt.debug_utils.dump_loader import ValueWithMeta
    from sglang.srt.debug_utils.dumper import DumperConfig, _Dumper
except ImportError as error:
    NO_SGLANG = f"SGLang is not importable ({error}), so dumpd is timed beside a plain read alone."
else:
    NO_SGLANG = None

SIDES = ("baseline", "target")
LARGE, SMALL = (2048, 4096), (4, 576)


def write(folder, *, steps, names, shape, dtype, noise):
    """Both sides in both formats. No two tensors of a side are equal."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator)
    noisy = values * (1 + noise * torch.randn(shape, generator=generator))
    for side, base in zip(SIDES, (values, noisy), strict=True):
        dumpers = [dumpd]
        if not NO_SGLANG:
            where = {"dir": str(folder / "sglang"), "exp_name": side}
            dumpers.append(_Dumper(config=DumperConfig(enable=True, enable_output_console=False, **where)))
        with dumpd.record(folder / "dumpd" / side), contextlib.redirect_stdout(io.StringIO()):
            for step in range(steps):
                for name in range(names):
                    tensor = (base * (1 + (step * names + name) / (steps * names))).to(dtype)
                    for dumper in dumpers:
                        dumper.dump(f"t{name}", tensor)
                for dumper in dumpers:
                    dumper.step()


def plain_read(folder):
    buffer = bytearray(2**20)
    for path in (folder / "dumpd").rglob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def in_memory(folder, pairs):
    captures = [dumpd.load(folder / "dumpd" / side) for side in SIDES]
    stored = [capture.replicas[0].ranks[0].read_step(0)[0] for capture in captures]
    arrays = [[item.array().copy() for item in pair] for pair in zip(*stored, strict=True)]
    tensors = [[capture.tensor(name) for capture in captures] for name in captures[0].names()]

    def ours():
        assert sum(0 < measure(*pair, np.arange(len(pair[0]))[:, None]).rel_diff < 1e-3 for pair in arrays) == pairs

    def theirs():
        assert sum(compare_tensor_pair(*pair).diff.passed for pair in tensors) == pairs

    return {"dumpd": ours, "SGLang": theirs}


def from_files(folder, pairs):
    """dumpd's time includes the checksums and the verdict."""

    def ours():
        assert list(compare(*(dumpd.load(folder / "dumpd" / side) for side in SIDES), Options()))[-1].passed == pairs

    def theirs():
        files = zip(*(sorted((folder / "sglang" / side).glob("*.pt")) for side in SIDES), strict=True)
        loaded = ([ValueWithMeta.load(file).value for file in pair] for pair in files)
        assert sum(compare_tensor_pair(*pair).diff.passed for pair in loaded) == pairs

    ours()  # Imports are for the whole process to count.
    return {"dumpd": ours, "SGLang": theirs}


def whole_process(folder, pairs):
    def command(module, dumps, *flags):
        paths = (f"--{side}-path={folder / dumps / side}" for side in SIDES)
        line = [sys.executable, "-m", *module.split(), *paths, "--output-format=json", *flags]
        threads = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}

        def run():
            done = subprocess.run(line, capture_output=True, check=True, env=threads)
            assert json.loads(done.stdout.splitlines()[-1])["passed"] == pairs

        return run

    return {
        "dumpd": command("dumpd compare", "dumpd"),
        "SGLang": command("sglang.srt.debug_utils.comparator", "sglang", "--report-path="),
    }


def row(label, contenders_for, rounds, *, has_peer=True, **sizes):
    with tempfile.TemporaryDirectory() as scratch:
        write(folder := Path(scratch), **sizes)
        contenders = {**contenders_for(folder, sizes["steps"] * sizes["names"]), "read": lambda: plain_read(folder)}
        if NO_SGLANG or not has_peer:
            del contenders["SGLang"]
        times = interleaved(contenders, rounds)
    print(f"{label} ({conditions()})")
    for clock in ("wall", "cpu"):
        seconds = {name: getattr(each, clock) for name, each in times.items()}
        words = [f"{name} {spread(each)} s" for name, each in seconds.items()]
        if "SGLang" in seconds:
            words.append(f"{ratios(seconds['SGLang'], seconds['dumpd'])} times faster than SGLang")
        print(
            f"  {clock}:", "; ".join([*words, f"{ratios(seconds['dumpd'], seconds['read'])} plain reads"]), flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="Of whole processes.")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(NO_SGLANG or "Each figure is a median, with the lowest and the highest.")
    large = {"steps": 1, "shape": LARGE, "dtype": torch.bfloat16}
    row("4 pairs of 16 MiB in memory, one thread", in_memory, 5, names=4, noise=1e-3, **large)
    row("The same from files", from_files, 5, names=4, noise=1e-3, **large)
    row("The same, bit-identical", from_files, 5, has_peer=False, names=4, noise=0, **large)
    row("96 pairs of 16 MiB, whole process", whole_process, rounds, names=96, noise=1e-3, **large)
    small = {"steps": 20, "names": 1000, "shape": SMALL, "dtype": torch.float32}
    row("20,000 pairs of 9 KiB, whole process", whole_process, rounds, noise=1e-6, **small)
