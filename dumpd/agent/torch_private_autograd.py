"""The private torch APIs that following a backward pass needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.torch_private import unobserved

backward_task: Callable[[], int] = torch._C._current_graph_task_id
"""Which backward pass this thread is in, or -1."""

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def running_node() -> tuple[int, bool]:
    """The number of the node that the backward pass is at, and whether it is a custom function's."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr(), isinstance(node, torch.autograd.function.BackwardCFunction)


def is_node_made_since(node: Any, number: int) -> bool:
    """A leaf's node has the highest number that there is."""
    return bool(number <= node._sequence_nr() < 2**63)


def checkpoint_region() -> int:
    """The same for all that runs inside one non-reentrant checkpoint."""
    return id(hooks[0]) if _top_hooks and (hooks := _top_hooks(True)) else 0


def after_backward(callback: Callable[[], None]) -> None:
    """Behind the callbacks in which DDP and FSDP finish their reductions, which may be queued later than this."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version_reader(tensor: Tensor) -> Callable[[], int]:
    """Counts the tensor's changes in place, without keeping its memory alive."""
    with unobserved():
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    # A detached tensor shares the counter, and assigning to `data` leaves it that.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        probe = tensor.detach()
        probe.data = twin
    return lambda: probe._version


def computing_dtypes(model: torch.nn.Module) -> dict[int, torch.dtype]:
    """By each weight's id, the dtype that FSDP's mixed precision casts it to."""
    dtypes = {}
    for module in model.modules():  # An inner unit's policy comes later, and wins.
        if (state := getattr(type(module), "_get_fsdp_state", None)) is not None:
            dtype = state(module)._mp_policy.param_dtype
            dtypes.update({id(each): dtype or each.dtype for each in module.parameters() if each.is_floating_point()})
    return dtypes


def is_ddp_accumulating() -> bool:
    """Inside a forward pass under DDP's `no_sync`."""
    active = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return active is not None and not active.require_backward_grad_sync
