"""The private torch APIs that following a backward pass needs."""

import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.runtime.torch_private import unobserved

backward_task: Callable[[], int] = torch._C._current_graph_task_id
"""Gives the id of the backward pass that this thread is in, or -1."""

next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

_CHECKPOINT = str(Path(torch.__file__).parent / "utils" / "checkpoint.py")
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def running_node_number() -> int:
    """Gives the sequence number of the node that the backward pass is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def is_custom_function(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def is_node_made_since(node: Any, number: int) -> bool:
    """Whether the node's sequence number is at least `number`. Leaves, which have the highest number, do not count."""
    return bool(number <= node._sequence_nr() < 2**63)


def open_region() -> object:
    """Finds the innermost non-reentrant checkpoint in its first pass, or else any other hook on saved tensors."""
    if _top_hooks is None:
        return _region_on_the_stack()
    if not (hooks := _top_hooks(True)) or not inspect.isfunction(pack := hooks[0]):
        return None
    if (code := pack.__code__).co_filename == _CHECKPOINT and "frame" in code.co_freevars and pack.__closure__:
        return pack.__closure__[code.co_freevars.index("frame")].cell_contents
    return pack


def _region_on_the_stack() -> object:
    """Finds the checkpoint on the Python stack, since torch before 2.8 does not expose its hooks on saved tensors."""
    for frame in (each for each in _frames() if each.f_code.co_filename == _CHECKPOINT):
        if frame.f_code.co_name == "recompute_fn":
            return frame.f_back and frame.f_back.f_locals.setdefault("dumpd_region", _Region())
        if frame.f_code.co_name == "checkpoint" and (running := frame.f_locals.get("gen")) and running.gi_frame:
            return running.gi_frame.f_locals.get("new_frame")
    return None


class _Region:
    """Stands for a recompute."""


def open_function() -> object:
    """Finds the node of the innermost custom autograd function whose `forward` is running."""
    for frame in _frames():
        first = code.co_varnames[0] if (code := frame.f_code).co_name == "forward" and code.co_argcount else "self"
        if first != "self" and is_custom_function(node := frame.f_locals.get(first)):
            return node
    return None


def repeated_region() -> object:
    """Finds the checkpoint that the backward pass is repeating, as `open_region` or `open_function` gave it."""
    for frame in _frames() if open_region() is not None else ():
        if (code := frame.f_code).co_name == "unpack_hook" and code.co_filename == _CHECKPOINT:
            return frame.f_locals.get("frame")
    return node if is_custom_function(node := torch._C._current_autograd_node()) else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the backward pass has ended.

    It queues itself twice, so that it runs after the callbacks in which DDP and FSDP finish their reductions.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def version_reader(tensor: Tensor) -> Callable[[], int]:
    """Gives a function that counts the tensor's changes in place, without keeping its memory alive."""
    with unobserved():
        twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    # A detached tensor shares the version counter, and keeps it when its `data` is replaced.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        probe = tensor.detach()
        probe.data = twin
    return lambda: probe._version


def computing_dtypes(model: torch.nn.Module) -> dict[int, torch.dtype]:
    """Maps each weight's id to the dtype that FSDP's mixed precision casts it to."""
    dtypes = {}
    for module in model.modules():  # An inner unit's policy comes later, and wins.
        if (state := getattr(type(module), "_get_fsdp_state", None)) is not None:
            dtype = state(module)._mp_policy.param_dtype
            dtypes.update({id(each): dtype or each.dtype for each in module.parameters() if each.is_floating_point()})
    return dtypes


def is_ddp_accumulating() -> bool:
    """Whether this is a forward pass under DDP's `no_sync`."""
    active = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return active is not None and not active.require_backward_grad_sync
