"""Runs a small model under the real msprobe. As a script, it writes every dump of `RUNS` into a folder."""

import json
import multiprocessing
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WIDTH = 32

# The name gives the task and the level, and then what is special about the run.
PLAIN = ["tensor-L0", "tensor-mix", "tensor-L1", "statistics-L0", "statistics-mix"]
RUNS = [
    *(f"{run}{bug}" for run in PLAIN for bug in ("", "-bug")),
    *("tensor-L0-held", "tensor-L0-held-root", "tensor-mix-root", "tensor-L0-twice"),
    *("tensor-L0-backward", "tensor-L0-backward-bug", "tensor-L0-bare-alone-bug", "tensor-L0-listed-bug"),
    *("statistics-L0-nan", "tensor-L0-split", "tensor-L0-split-bug", "tensor-L0-ddp"),
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.scale, self.reduces = 1.0, False

    def forward(self, x, *, mask=None, order=(1, 2)):
        added = self.down(F.silu(self.up(self.norm(x))) * self.scale)
        if self.reduces:
            dist.all_reduce(added)
        return {"hidden": x + added, "weights": None}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(16, WIDTH), nn.ModuleList(Block() for _ in range(2))
        self.head, self.temperature = nn.Linear(WIDTH, 16), None

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, mask=None, order=(1, 2))["hidden"]
        return self.head(x) if self.temperature is None else self.head(x) / self.temperature


def run_step(model, step, *, backward=False):
    with torch.set_grad_enabled(backward):
        logits = model(torch.arange(6)[None] + step)
        if backward:
            logits.backward(torch.ones_like(logits))
            model.zero_grad()


def _dump(folder, name, rank):
    from msprobe.pytorch import PrecisionDebugger

    task, level, *traits = name.split("-")
    model, chosen = Model(), {"list": ["layers.1"] * ("listed" in traits), "scope": [], "data_mode": ["all"]}
    if {"split", "ddp"} & set(traits):
        dist.init_process_group("gloo", init_method=f"file://{folder}/{name}.store", rank=rank, world_size=2)
    for layer in model.layers if "split" in traits else ():
        layer.up.weight.data = layer.up.weight.chunk(2)[rank].clone()
        layer.down.weight.data, layer.reduces = layer.down.weight.chunk(2, 1)[rank].clone(), True
    if "bug" in traits and "backward" in traits:
        model.layers[1].up.weight.register_hook(lambda gradient: 2 * gradient)
    elif "nan" in traits or ("bug" in traits and (rank or "split" not in traits)):
        model.layers[1].scale = float("nan") if "nan" in traits else 1.1
    model.temperature = 2.0 if "root" in traits else None
    model = nn.parallel.DistributedDataParallel(model) if "ddp" in traits else model
    config = {"task": task, "level": level, "dump_path": str(folder / name), "extra_info": "bare" not in traits}
    (file := folder / f"{name}.{rank}.json").write_text(json.dumps({**config, task: chosen}))
    debugger = PrecisionDebugger(config_path=str(file))
    for step in range(2 if "twice" in traits else 1):
        debugger.start(
            nn.ModuleDict({"module": model}) if "held" in traits else [model] if "alone" in traits else model
        )
        run_step(model, step, backward="backward" in traits or level == "L1")
        debugger.stop()
        debugger.step()


if __name__ == "__main__":
    sys.modules["megatron"] = None  # msprobe would import it in every run.
    import msprobe.pytorch  # noqa: F401

    # A process can have only one debugger.
    for name in sys.argv[2:] or RUNS:
        ranks = range(2 if "split" in name or "ddp" in name else 1)
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=_dump, args=(Path(sys.argv[1]), name, rank)) for rank in ranks]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0, name
