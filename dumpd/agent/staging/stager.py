"""The interface behind which each kind of device copies tensors out of the model's memory."""

from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor

from dumpd.agent.staging.budget import Budget
from dumpd.store.format.records import Entry
from dumpd.store.format.segments import Payload


class PendingSlot:
    """Stands for bytes that are still on their way to the host. `Transfer.wait` fills it."""

    data: Payload


Slot = Payload | PendingSlot
"""Where a staged value lies."""


class Transfer(Protocol):
    """The way to the host of all that a stager staged for one batch."""

    def wait(self) -> None:
        """Fills in the batch's pending slots and statistics. Only the writer's thread calls it."""


class Stager(ABC):
    """Stages one step's tensors of one kind of device.

    The model may overwrite or free a tensor as soon as a method returns, so the copy must be made or queued by then.
    A stager is called under its buffer's lock, and hidden from autograd and from the model's modes.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    @staticmethod
    @abstractmethod
    def check(tensor: Tensor, *, may_wait: bool) -> None:
        """Raises `UncapturableError` if the tensor cannot be staged now. `may_wait` allows waiting for the device."""

    @abstractmethod
    def size_of(self, tensor: Tensor) -> int:
        """Gives the bytes of host memory that `stage` will take, which the budget is charged first."""

    @abstractmethod
    def stage(self, entry: Entry, tensor: Tensor) -> Slot:
        """Copies the tensor's value, dense and in row-major order. It may raise `NoRoomError`, as may `summarize`."""

    @abstractmethod
    def summarize(self, entry: Entry, tensor: Tensor) -> None:
        """Sets `entry.stats`, either now or when the batch's transfer is waited for."""

    @abstractmethod
    def commit(self) -> Transfer | None:
        """Ends a batch, on any thread. Returns None if all that was staged is on the host already."""
