"""One of four gloo ranks, whose weights are DTensors: under FSDP, under HSDP, and under FSDP on tensor parallelism."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dumpd

SIZE = 4
STYLES = ("fsdp", "hsdp", "fsdp_on_tp")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 12), nn.Linear(12, 5)).eval()


def sharded(style, line, square):
    model = network()
    if style == "fsdp_on_tp":
        parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    for unit in (*model, model):
        fully_shard(unit, mesh={"fsdp": line, "hsdp": square, "fsdp_on_tp": square["dp"]}[style])
    return model


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=SIZE, rank=rank)
    meshes = init_device_mesh("cpu", (SIZE,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for name in STYLES:
        for state in ("clean", "broken"):
            built = sharded(name, *meshes)
            with torch.no_grad():
                built[0].weight.to_local().mul_(1.01 if (state, rank) == ("broken", 1) else 1)
                with dumpd.record(folder / name / state, built):
                    built(torch.ones(2, 8))
    dist.barrier()
    dist.destroy_process_group()
