"""Captures that take a comparison down each of its paths, and the report's bytes."""

import math

import torch

import dumpd
from dumpd.comparator.model.options import Options
from dumpd.comparator.pipeline.comparison import compare
from dumpd.report.json_lines import json_line
from tests.support.captures import new_folder

LAYERS, STEPS = 6, 3


def varied_pair(parent, tokens=64):
    """One rank against two, which hold shards, copies and partial sums; with NaN, and a bug in the last step."""
    folders = new_folder(parent), new_folder(parent)
    for folder, rank, size in ((folders[0], 0, 1), (folders[1], 0, 2), (folders[1], 1, 2)):
        with dumpd.record(folder, parallel={"tp": (rank, size)}):
            for step in range(STEPS):
                dumpd.dump("input_ids", torch.arange(tokens) + step)
                for layer in range(LAYERS):
                    x = torch.randn(tokens, 512, generator=torch.Generator().manual_seed(step * LAYERS + layer))
                    noisy = x * (1 + 1e-7 * size) * (1.5 if (size, step, layer) == (2, STEPS - 1, 3) else 1)
                    dumpd.dump(f"layers.{layer}.sharded", noisy.bfloat16().chunk(size, 1)[rank])
                    dumpd.dump(f"layers.{layer}.copied", x + 1)
                    dumpd.dump(f"layers.{layer}.summed", noisy * ((0.25, 0.75)[rank] if size > 1 else 1))
                    dumpd.dump(f"layers.{layer}.masked", noisy.masked_fill(x > 2, math.nan))
                dumpd.step()
    return folders


def report_lines(folders, executor=None, progress=None):
    records = compare(*map(dumpd.load, folders), Options(verbosity="verbose"), progress, executor=executor)
    return list(map(json_line, records))


def zero_some_bytes(file):
    with file.open("r+b") as stream:
        stream.seek(-4096, 2)
        stream.write(bytes(4096))
