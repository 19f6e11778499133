"""What one model's captures hold on its devices, for as long as any of them is unwritten."""

import contextlib
import threading
import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.warning_log import WarningLog, describe
from dumpd.agent.staging.budget import Budget
from dumpd.agent.staging.cuda import gate
from dumpd.agent.staging.cuda.ring import Ring, size_for
from dumpd.agent.staging.cuda.streams import beside_the_model
from dumpd.core.environment import read_environment

if TYPE_CHECKING:
    from dumpd.agent.staging.cuda.fused import FusedStatistics


class DeviceMemory:
    """Has a ring for each device that holds a captured tensor. All is freed with this object."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._rings: dict[torch.device, Ring] = {}
        self._kernels: dict[torch.device, FusedStatistics] = {}
        self._lock = threading.Lock()
        self._warn = WarningLog()

    def prepare(self, model: nn.Module, *, for_statistics: bool) -> None:
        """Does the slow work for the model's devices while arming, so that the serving thread need not.

        If a graph is being captured now, the first step allocates the ring.
        """
        if not torch.cuda.is_initialized():
            return
        with torch_private.unobserved(), contextlib.suppress(gate.GraphCaptureError):
            for device in {weight.device for weight in nn.Module.parameters(model) if weight.is_cuda}:
                gate.check_outside_graph()  # The gate knows no graph that began before dumpd was attached.
                self.ring_of(device)
                if for_statistics and device not in self._kernels and read_environment().triton:
                    self._compile_kernel(device)

    def ring_of(self, device: torch.device) -> Ring:
        if (ring := self._rings.get(device)) is None:
            with gate.held(), self._lock:
                ring = self._rings[device] = self._rings.get(device) or self._allocate(device)
        return ring

    def kernel_of(self, device: torch.device) -> "FusedStatistics | None":
        return self._kernels.get(device)

    def _allocate(self, device: torch.device) -> Ring:
        try:
            return Ring(device, self._limit)
        except RuntimeError as error:  # Another process may have taken the memory, or the host may refuse to pin any.
            self._warn(f"has no memory on {device}, since allocating failed with {describe(error)}.")
            return Ring(device, 0)

    def _compile_kernel(self, device: torch.device) -> None:
        try:
            from dumpd.agent.staging.cuda.fused import FusedStatistics

            with beside_the_model(device, "transfers"):
                self._kernels[device] = FusedStatistics(device)
        except Exception as error:
            self._warn(f"takes statistics without Triton, which failed with {describe(error)}.")


_by_budget: weakref.WeakValueDictionary[Budget, DeviceMemory] = weakref.WeakValueDictionary()


def hold_device_memory(budget: Budget) -> DeviceMemory:
    """Each capture's writer holds the result until it is done, so the memory is freed with the last of them."""
    return _by_budget.setdefault(budget, DeviceMemory(budget.limit))


def ring_bytes(budget: Budget, device: torch.device) -> int:
    """Gives the size of the ring that a capture would have now, or its limit while a graph is being captured."""
    memory = device_memory_of(budget)
    with contextlib.suppress(gate.GraphCaptureError), gate.held():
        return size_for(device, budget.limit) if memory is None else memory.ring_of(device).size
    return budget.limit


def device_memory_of(budget: Budget) -> DeviceMemory | None:
    return _by_budget.get(budget)
