"""What the rest of the agent needs of devices. A new kind of device gets a stager, which is chosen here."""

import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.staging import snapshot
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda import gate, memory
from dumpd.agent.staging.cuda.stager import CudaStager
from dumpd.agent.staging.host import HostStager
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.agent.staging.stager import Stager


def stager_class_for(tensor: Tensor) -> type[Stager]:
    return CudaStager if tensor.is_cuda else HostStager


def needs_the_models_thread(tensor: Tensor) -> bool:
    """Whether its copy must follow the model's work on a stream, which no other thread knows."""
    return not tensor.is_cpu


def has_fixed_memory(device: torch.device) -> bool:
    """Whether an engine shares out all of the memory as it starts, so that none is left for a larger step."""
    return device.type != "cpu"


def hold_memory(budget: Budget) -> memory.DeviceMemory:
    """What a model's captures have allocated on its devices stays while anyone holds the result."""
    return memory.hold_device_memory(budget)


def follow_graphs() -> None:
    """From now on dumpd knows when a device's graph is being captured, and keeps its own calls out of it."""
    gate.follow_graphs()


def check_outside_graph() -> None:
    """Precedes an operator of dumpd's own, which a CUDA graph that is being captured would keep for good."""
    if torch.cuda.is_initialized():
        gate.check_outside_graph()


def check_capturable(tensor: Tensor, *, may_wait: bool) -> None:
    """Raises `UncapturableError` if reading the tensor now is impossible, or would harm the model."""
    if torch_private.has_own_dispatch(tensor):
        raise UncapturableError(f"the tensor subclass {type(tensor).__name__} has no memory that dumpd can read")
    if tensor.is_meta:
        raise UncapturableError("a tensor on the meta device has no values")
    stager_class_for(tensor).check(tensor, may_wait=may_wait)
    if tensor.layout is torch.strided and tensor.numel() and not tensor.is_quantized:
        snapshot.check_storage(tensor)
