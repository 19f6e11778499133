"""The private torch APIs that following operators needs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dumpd.agent import torch_private


class QuietMode(TorchDispatchMode):
    """Compiled code still runs compiled under it, and so rounds as it would without."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def prepare_modes() -> None:
    """A mode's first operator imports Dynamo, which takes seconds. This does it away from the serving thread."""
    import torch._dynamo  # noqa: F401


def push_mode(mode: TorchDispatchMode) -> None:
    """`with mode` also sets flags for the whole process, which two threads could leave set."""
    torch._C._push_on_torch_dispatch_stack(mode)


def remove_mode(mode: TorchDispatchMode) -> None:
    """Modes that the model has entered since, and not left, stay."""
    later = []
    while torch._C._len_torch_dispatch_stack() and (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
        later.append(top)
    for other in reversed(later):
        push_mode(other)


def is_faking() -> bool:
    """DTensor works out shapes by running operators on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@functools.lru_cache(maxsize=64)
def runs_local_operators(tensor_class: type) -> bool:
    return any(base.__name__ in ("DTensor", "AsyncCollectiveTensor") for base in tensor_class.__mro__)


def operator_name(func: Any) -> str:
    return str(func._schema.name if hasattr(func, "_schema") else f"higher_order::{func.name()}")


def arguments_by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(func._schema.arguments, args, strict=False)} | kwargs


def process_group_of(arguments: dict[str, Any]) -> tuple[str, tuple[int, ...]]:
    """A collective's group, as its name and its ranks."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type,attr-defined]
    elif isinstance(group, torch.ScriptObject):
        group = dist.ProcessGroup.unbox(group)
    return str(group.group_name), tuple(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))  # type: ignore[union-attr,arg-type]


def completion_of(result: Any) -> Callable[[], bool]:
    """Whether a c10d operator's work is done. A back end that ran it on the model's own stream gives no work."""
    boxed = result[-1] if isinstance(result, tuple) else result
    work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
    return (lambda: True) if work is None else work.is_completed


def storage_address(tensor: Tensor) -> int:
    local = torch_private.local_tensor(tensor) if torch_private.is_dtensor(tensor) else tensor
    has_storage = local.layout is torch.strided and not torch_private.has_own_dispatch(local)
    return int(local.untyped_storage()._cdata) if has_storage else id(local)
