"""One rank of a model that DTensor splits and Inductor compiles."""

import sys

import torch
from torch import nn

import dumpd

X = torch.linspace(-2, 2, 6 * 32).reshape(6, 32).sin()


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.Identity(), nn.Linear(64, 32), nn.Linear(32, 32)).eval()


def main(folder, rank):
    from torch.distributed.tensor import init_device_mesh, parallel

    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=int(rank), world_size=2)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    compiled = torch.compile(parallel.parallelize_module(model(), init_device_mesh("cpu", (2,)), plan))
    with torch.no_grad():
        expected = compiled(X)
        with torch.compiler.set_stance("fail_on_recompile"), dumpd.record(f"{folder}/compiled", compiled):
            assert compiled(X).equal(expected)
        compiled.get_submodule("2").register_forward_hook(lambda *_: None)  # For all that dumpd knows, it does more.
        with dumpd.record(f"{folder}/hooked", compiled):
            compiled(X)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
