"""Keeps marks by where a tensor lies in its storage, so that every view and every change in place shares them."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dumpd.agent.ownership.evidence import OrderedMemory
from dumpd.agent.ownership.extents import Extent, bounds
from dumpd.agent.ownership.marks import CONSTANT, Flags, Marks
from dumpd.agent.runtime import torch_private_dispatch as dispatch


@dataclass
class _Region:
    """The byte at `start + n` lies in the row `n % period // stride`."""

    start: int
    end: int
    stride: int
    period: int
    marks: Marks
    is_lent: bool = False
    """The engine's own memory, which it will fill with the next batch."""
    between_gaps: Extent | None = None
    """Its own bytes, if others lie between them, as a cache's other slots do between one slot's heads."""

    def rows_of(self, tensor: Tensor) -> tuple[int | None, Any, Any]:
        """A view's outermost axis that crosses rows, and the first and last row that each index of it touches."""
        size, shape = tensor.element_size(), tensor.shape
        offset = (int(tensor.storage_offset()) * size - self.start) % self.period
        steps = [(step * size, axis) for axis, step in enumerate(tensor.stride()) if shape[axis] > 1]
        steps = sorted(each for each in steps if each[0] % self.period)
        reach = sum(step * (shape[axis] - 1) for step, axis in steps) + size - 1
        if not steps or offset // self.stride == (offset + reach) // self.stride:
            return None, np.array([offset // self.stride]), np.array([(offset + reach) // self.stride])
        step, axis = steps[-1]
        starts = (offset + step * np.arange(shape[axis])) % self.period
        return axis, starts // self.stride, (starts + reach - step * (shape[axis] - 1)) // self.stride

    def read(self, tensor: Tensor) -> Marks:
        marks = self.marks
        if marks.is_constant:
            return CONSTANT
        if marks.axis is None:
            return marks
        if tensor.nbytes == self.period == self.end - self.start and tensor.is_contiguous():  # Most are whole.
            place = len(marks.foreign), self.stride // tensor.element_size()
            if place in (places := list(zip(tensor.shape, tensor.stride(), strict=True))):
                return marks.at(places.index(place))
        axis, first, last = self.rows_of(tensor)
        if last.max() >= len(marks.foreign):
            return marks.mixed()
        seen = np.concatenate([[0], marks.foreign.cumsum()])
        found = Marks(seen[last + 1] > seen[first], axis, False, marks.columns)
        is_whole = tensor.nbytes == self.end - self.start and bounds(tensor) == (self.start, self.end)
        return found if is_whole else found.with_columns_moved()

    def add(self, tensor: Tensor, written: Marks | None) -> None:
        """The rest of each row stays as it was, so a row that was foreign stays so."""
        if written is not None and written.is_constant:
            return
        foreign = self.marks.foreign | self._rows_hit(tensor, written)
        columns = written.columns.joined(self.marks.columns) if written and written.columns else self.marks.columns
        self.marks = Marks(foreign, self.marks.axis, False, columns)

    def _rows_hit(self, tensor: Tensor, written: Marks | None) -> Flags:
        """The rows that a view's foreign rows touch. Without marks, all of the view counts."""
        axis, first, last = self.rows_of(tensor)
        count = len(self.marks.foreign)
        hit = np.ones(len(first), bool) if written is None else written.along(-1 if axis is None else axis, len(first))
        if last.max() >= count:
            return np.full(count, hit.any())
        edges = np.bincount(first[hit], minlength=count + 1) - np.bincount(last[hit] + 1, minlength=count + 1)
        return edges.cumsum()[:count] > 0


class Ledger:
    """Records, for one step, whose rows each stretch of a storage holds."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[object, list[_Region]]] = {}

    def read(self, tensor: Tensor) -> Marks | None:
        if not dispatch.has_plain_storage(tensor):
            return CONSTANT if isinstance(tensor, nn.Parameter) else None
        if not tensor.numel():
            return CONSTANT
        if (region := self._region_of(tensor)) is not None:
            return region.read(tensor)
        if isinstance(tensor, nn.Parameter):  # Noted for its views. A buffer may be a key-value cache.
            self.lend(tensor, CONSTANT)
            return CONSTANT
        return None

    def write(self, tensor: Tensor, marks: Marks | None) -> None:
        if not dispatch.has_plain_storage(tensor) or not tensor.numel():
            return
        if tensor.nbytes != tensor.untyped_storage().nbytes():
            if (region := self._region_of(tensor)) is not None:
                region.add(tensor, marks)
                return
            if (known := self._storages.get(dispatch.storage_address(tensor))) is not None:
                start, end = bounds(tensor)
                known[1][:] = [each for each in known[1] if each.end <= start or each.start >= end]
        else:
            self._storages.pop(dispatch.storage_address(tensor), None)
        if marks is not None:
            self._regions_of(tensor).append(_region(tensor, marks))

    def replace_rows(self, tensor: Tensor, marks: Marks) -> bool:
        """After a copy into some whole rows of a buffer. Returns False, and changes nothing, for any other copy.

        Nothing is left of what those rows held. A row of which nothing is known may hold anyone's data.
        """
        if (place := _slice_of_rows(tensor, marks.axis)) is None or marks.is_constant or marks.columns:
            return False
        (axis, first, count), regions, end = place, self._regions_of(tensor), tensor.untyped_storage().nbytes()
        stride = tensor.stride(axis) * tensor.element_size()
        if any((it.start, it.end) != (0, end) or it.between_gaps or it.marks.columns or it.is_lent for it in regions):
            return False
        rows = slice(first, first + tensor.shape[axis])
        new = _Region(0, end, stride, stride * count, Marks(foreign := np.ones(count, bool), axis))
        for old in regions[:1]:  # The first is the one that is read.
            is_alike = (old.stride, old.period) == (new.stride, new.period)
            foreign[:] = old.marks.foreign if is_alike else old.marks.foreign.any()
        foreign[rows] = marks.along(axis, tensor.shape[axis])
        regions[:] = [new]
        return True

    def has_rows_around(self, tensor: Tensor) -> bool:
        return self._region_of(tensor) is not None

    def forget(self, tensor: Tensor) -> None:
        """All of its storage."""
        self._storages.pop(dispatch.storage_address(tensor), None)

    def lend(self, tensor: Tensor, marks: Marks) -> None:
        """For memory that was filled before the step."""
        if dispatch.has_plain_storage(tensor) and tensor.numel():
            self._regions_of(tensor).insert(0, region := _region(tensor, marks))
            region.is_lent = not marks.is_constant

    def give_back(self) -> None:
        """Forgets what the engine lent, and what has been freed."""
        kept = ((address, *known) for address, known in list(self._storages.items()))
        self._storages = {
            address: (pin, [region for region in regions if not region.is_lent])
            for address, pin, regions in kept
            if not dispatch.is_freed(pin)
        }

    def keep_only(self, addresses: Container[int]) -> None:
        """Forgets the rows of every other storage. Weights stay weights."""
        for address, (_, regions) in self._storages.items():
            if address not in addresses:
                regions[:] = [region for region in regions if region.marks.is_constant]

    def in_order(self, tokens: Flags, left_out: Container[int]) -> Iterator[OrderedMemory]:
        for address, (pin, regions) in self._storages.items():
            for region in () if address in left_out else regions:
                marks, is_one_block = region.marks, region.end - region.start <= region.stride * len(tokens)
                has_rows = is_one_block and not marks.is_constant and marks.columns is None
                if has_rows and np.array_equal(marks.foreign, tokens) and (base := dispatch.memory_behind(pin)):
                    yield OrderedMemory(base + region.start, region.stride, len(tokens))

    def _regions_of(self, tensor: Tensor) -> list[_Region]:
        if (address := dispatch.storage_address(tensor)) not in self._storages:
            self._storages[address] = dispatch.pin_address(tensor), []
        return self._storages[address][1]

    def _region_of(self, tensor: Tensor) -> _Region | None:
        if (known := self._storages.get(dispatch.storage_address(tensor))) is None:
            return None
        start, end = bounds(tensor)
        around = (region for region in known[1] if region.start <= start and end <= region.end)
        return next((each for each in around if each.between_gaps is None or each.between_gaps.holds(tensor)), None)


def _slice_of_rows(tensor: Tensor, axis: int | None) -> tuple[int, int, int] | None:
    """Where it is a contiguous buffer cut along `axis` alone: the axis, its first row, and the buffer's rows.

    A single row has no axis of its own, and may lie along any but the last.
    """
    outer = [tensor.untyped_storage().nbytes() // tensor.element_size(), *tensor.stride()]
    if outer[-1] != 1 or not all(outer) or any(whole % step for whole, step in itertools.pairwise(outer)):
        return None
    sizes = [whole // step for whole, step in itertools.pairwise(outer)]
    cut = [at for at, size in enumerate(sizes) if size != tensor.shape[at]]
    if len(cut) != 1 or not (
        cut[0] == axis or (axis is None and tensor.shape[cut[0]] == 1 and cut[0] < tensor.ndim - 1)
    ):
        return None
    first, rest = divmod(int(tensor.storage_offset()), tensor.stride(cut[0]))
    return None if rest or first + tensor.shape[cut[0]] > sizes[cut[0]] else (cut[0], first, sizes[cut[0]])


def _region(tensor: Tensor, marks: Marks) -> _Region:
    start, end = bounds(tensor)
    axis, size = marks.axis, tensor.element_size()
    own = Extent.of(tensor) if tensor.nbytes < end - start else None
    if axis is not None and tensor.layout is torch.strided and tensor.shape[axis] == len(marks.foreign) > 1:
        stride = tensor.stride(axis)
        others = [(step, count) for at, (step, count) in enumerate(zip(tensor.stride(), tensor.shape, strict=True))
                  if at != axis and count > 1]  # fmt: skip
        outer = [step for step, _ in others if step >= stride]
        period = min(outer, default=stride * len(marks.foreign))
        inner_reach = sum(step * (count - 1) for step, count in others if step < stride)
        if inner_reach < stride and period >= stride * len(marks.foreign) and not any(step % period for step in outer):
            return _Region(start, end, stride * size, period * size, marks, between_gaps=own)
    return _Region(start, end, end - start, end - start, marks.mixed(), between_gaps=own)
