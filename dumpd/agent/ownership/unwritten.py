"""Memory from `torch.empty` holds whatever lay there before, which may be another request's rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dumpd.agent.ownership.accesses import Access, Kind, access_of
from dumpd.agent.ownership.byte_sets import ByteSet, Runs
from dumpd.agent.ownership.index_writes import IndexWrites
from dumpd.agent.ownership.marks import Flags
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.staging import peek

_PRUNED_ABOVE = 4096


@dataclass
class _Buffer:
    pin: object
    written: ByteSet
    awaits_kernel: bool = False
    """Operators have at most padded it, so a kernel that torch does not see, such as Triton's, may be what fills it."""
    checksum: int | None = None
    """Of its bytes as the wait began, if they can be read."""
    is_handed_on: bool = False
    """Given to a module, which may return it as it came."""
    is_spoiled: bool = False
    """It was computed from old memory."""


class Unwritten:
    """Knows, for each buffer that is allocated while it looks on, which bytes operators have written since.

    A buffer that awaits a kernel counts as filled once an operator reads it or a module returns it. On the host its
    bytes must have changed as well.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}
        self._index_writes = IndexWrites()
        self._pruned_above = _PRUNED_ABOVE

    def before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Access | None:
        """As an operator is about to run, and may change what it reads."""
        if (access := access_of(func, args, kwargs)) is None or not self._buffers:
            return access
        for tensor in access.read:
            self._settle(tensor)
        if access.kind is not Kind.KERNEL:
            return access
        outputs = [each for each in access.changed if self._is_blank(each)]
        read = [each for each in access.read if not any(each is output for output in outputs)]
        return access._replace(read=read, replaced=[*access.replaced, *outputs])

    def after(self, access: Access, result: Any) -> None:
        """Notes what the operator has allocated and written."""
        if access.kind is Kind.ALLOCATES:
            self._allocate(result, 0)
        elif access.kind is Kind.RESIZES:
            self._allocate(result, access.bytes_before)
        elif self._buffers:
            if access.kind is Kind.PUTS and access.first is not None and self.lies_in(access.first):
                self._put(access, access.first, result)
            else:
                self._replace(access)
        self._index_writes.note(access, result)

    def note_kernel_ran(self, access: Access) -> None:
        """An engine's kernel may not declare all that it writes."""
        for tensor in access.read if access.kind is Kind.KERNEL and self._buffers else ():
            self._settle(tensor)

    def spoil(self, tensor: Tensor) -> None:
        """Counts all of its storage as unwritten."""
        if dispatch.has_plain_storage(tensor):
            self._add(tensor, ByteSet.below(0)).is_spoiled = True

    def lies_in(self, tensor: Tensor) -> bool:
        """Whether any of the tensor's bytes has not been seen to be written."""
        buffer = self._buffer_of(tensor)
        return buffer is not None and not buffer.written.holds(Runs.of(tensor)).all()

    def rows_of(self, tensor: Tensor, axis: int | None) -> Flags | None:
        """Flags the rows that hold old memory, or the whole tensor if there is no axis. None if none does."""
        if (buffer := self._buffer_of(tensor)) is None or _may_be_filled(buffer, tensor):
            return None
        count, step = (1, 0) if axis is None else (tensor.shape[axis], tensor.stride(axis) * tensor.element_size())
        runs = Runs.of(tensor, () if axis is None else (axis,)).at_each(np.arange(count) * step)
        flags: Flags = np.asarray(~buffer.written.holds(runs).reshape(count, -1).all(1))
        return flags if flags.any() else None

    def still_awaits_kernel(self, tensor: Tensor, kind: str) -> bool:
        """For a tensor that is about to be stored. `kind` is that of its entry."""
        if (buffer := self._buffer_of(tensor)) is None or not buffer.awaits_kernel:
            return False
        buffer.is_handed_on |= kind == "input"
        if kind != "op" and not buffer.is_handed_on:  # An operator's result that is still waiting is only a view.
            self._settle(tensor)
        return self.lies_in(tensor)

    def partly_written(self) -> set[int]:
        """The addresses of the storages that are known to hold old memory."""
        return {address for address, buffer in self._buffers.items() if not buffer.awaits_kernel}

    def _buffer_of(self, tensor: Tensor) -> _Buffer | None:
        is_possible = self._buffers and dispatch.has_plain_storage(tensor) and tensor.numel()
        return self._buffers.get(dispatch.storage_address(tensor)) if is_possible else None

    def _settle(self, tensor: Tensor) -> None:
        if (buffer := self._buffer_of(tensor)) is not None and _may_be_filled(buffer, tensor) and self.lies_in(tensor):
            self._buffers.pop(dispatch.storage_address(tensor), None)

    def _is_blank(self, tensor: Tensor) -> bool:
        """Whether a kernel that changes it must be filling it. It may work in place on one that is partly written."""
        if (buffer := self._buffer_of(tensor)) is None:
            return False
        return buffer.awaits_kernel or not (buffer.is_spoiled or buffer.written.touches(Runs.of(tensor)))

    def _allocate(self, tensor: Tensor, bytes_kept: int) -> None:
        if not dispatch.has_plain_storage(tensor) or tensor.is_meta or tensor.untyped_storage().nbytes() <= bytes_kept:
            return
        if not bytes_kept:
            self._add(tensor, ByteSet.below(0)).awaits_kernel = True
        if (buffer := self._buffer_of(tensor) or self._add(tensor, ByteSet.below(bytes_kept))).awaits_kernel:
            buffer.checksum = peek.checksum(tensor)

    def _add(self, tensor: Tensor, written: ByteSet) -> _Buffer:
        if len(self._buffers) > self._pruned_above:
            self._buffers = {at: each for at, each in list(self._buffers.items()) if not dispatch.is_freed(each.pin)}
            self._pruned_above = max(_PRUNED_ABOVE, 2 * len(self._buffers))
        buffer = self._buffers[dispatch.storage_address(tensor)] = _Buffer(dispatch.pin_address(tensor), written)
        return buffer

    def _replace(self, access: Access) -> None:
        for tensor in access.changed:
            if (buffer := self._buffer_of(tensor)) is not None:
                buffer.awaits_kernel &= access.is_padding
                if any(tensor is each for each in access.replaced):
                    self._write(buffer, tensor, Runs.of(tensor))

    def _put(self, access: Access, target: Tensor, result: Tensor) -> None:
        old = self._buffers[dispatch.storage_address(target)]
        if dispatch.storage_address(result) != dispatch.storage_address(target):  # It began as a copy of the target.
            is_alike = _layout(result) == _layout(target)
            buffer = self._add(result, old.written if is_alike else ByteSet.below(0))
            buffer.is_spoiled = old.is_spoiled
        else:
            buffer = old
        buffer.awaits_kernel = False
        if (runs := self._index_writes.bytes_written(access, result)) is not None:
            self._write(buffer, result, runs)

    def _write(self, buffer: _Buffer, tensor: Tensor, runs: Runs) -> None:
        buffer.written = buffer.written.joined(runs)
        if buffer.written.holds_all_below(tensor.untyped_storage().nbytes()):
            self._buffers.pop(dispatch.storage_address(tensor), None)
        elif buffer.awaits_kernel:
            buffer.checksum = peek.checksum(tensor)


def _may_be_filled(buffer: _Buffer, tensor: Tensor) -> bool:
    """Zeros have no checksum: they are nobody's data, and a kernel may well write them again."""
    return buffer.awaits_kernel and (buffer.checksum is None or buffer.checksum != peek.checksum(tensor))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
