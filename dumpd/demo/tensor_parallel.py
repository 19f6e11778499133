"""Shards a Llama over a device mesh, and plants a bug in it."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.nn import functional

_COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_ROWS = ("self_attn.o_proj", "mlp.down_proj")


class ForgetfulLinear(nn.Module):
    """A row-parallel linear with its all-reduce left out: each rank returns its partial sum."""

    def __init__(self, sharded: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(sharded.weight.to_local().detach())
        self.train(sharded.training)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight)


def shard(llama: Any, mesh: DeviceMesh) -> None:
    for layer in llama.model.layers:
        plan: dict[str, ParallelStyle] = {path: ColwiseParallel() for path in _COLUMNS}
        plan.update({path: RowwiseParallel() for path in _ROWS})
        # Every rank has loaded the same weights, so each takes its shard without any communication.
        parallelize_module(layer, mesh, plan, src_data_rank=None)


def plant_bug(llama: Any) -> str:
    """Make the middle layer's `down_proj` skip its all-reduce. Returns that module's path."""
    index = len(llama.model.layers) // 2
    mlp = llama.model.layers[index].mlp
    if not isinstance(mlp.down_proj, ForgetfulLinear):
        mlp.down_proj = ForgetfulLinear(mlp.down_proj)
    return f"model.layers.{index}.mlp.down_proj"
