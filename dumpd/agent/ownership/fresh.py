"""Memory from `torch.empty` holds whatever lay there before, which may be another request's rows."""

from collections.abc import Iterable

from torch import Tensor

from dumpd.agent.runtime import torch_private_dispatch as dispatch


class FreshMemory:
    """A kernel that torch does not see may fill it. That shows once an operator uses it or a module returns it."""

    def __init__(self) -> None:
        self._pins: dict[int, object] = {}
        self._handed_on: set[int] = set()
        """Given to a module, which may return it as it came."""

    def note_made(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(dispatch.has_plain_storage, tensors):
            self._pins[dispatch.storage_address(tensor)] = dispatch.pin_address(tensor)

    def note_used(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self._pins else ():
            self._pins.pop(address := dispatch.storage_address(tensor), None)
            self._handed_on.discard(address)

    def is_unused(self, tensor: Tensor) -> bool:
        return dispatch.storage_address(tensor) in self._pins

    def may_be_unfilled(self, tensor: Tensor, kind: str) -> bool:
        """`kind` is that of its entry."""
        if not self.is_unused(tensor):
            return False
        address = dispatch.storage_address(tensor)
        if kind == "op":  # Only a view can be an operator's result and still be unused.
            return True
        if kind == "input":
            self._handed_on.add(address)
        elif address not in self._handed_on:
            del self._pins[address]
        return address in self._handed_on
