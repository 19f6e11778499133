"""Which bytes of its storage a view covers."""

from collections.abc import Container
from typing import NamedTuple

from torch import Tensor

from dumpd.agent.staging.snapshot import span_of


def bounds(tensor: Tensor) -> tuple[int, int]:
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return start * size, (start + (tensor.numel() if tensor.is_contiguous() else span_of(tensor))) * size


class Extent(NamedTuple):
    """A first byte, and the step and count of each axis, widest step first. Axes that adjoin are one."""

    start: int
    axes: list[tuple[int, int]]

    @classmethod
    def of(cls, tensor: Tensor, without: Container[int] = ()) -> "Extent":
        (start, axes), joined = _own_axes(tensor, without), list[tuple[int, int]]()
        for step, count in sorted(axes):
            if joined and step == joined[-1][0] * joined[-1][1]:
                joined[-1] = joined[-1][0], joined[-1][1] * count
            else:
                joined.append((step, count))
        return cls(start, joined[::-1])

    def holds(self, tensor: Tensor) -> bool:
        """Whether a view that starts no earlier stays within each axis, as any slice of this does."""
        start, axes = _own_axes(tensor)
        moves = [(start - self.start, 1), *((step, count - 1) for step, count in axes)]
        for step, count in self.axes:
            if sum(distance // step * times for distance, times in moves) >= count:
                return False
            moves = [(distance % step, times) for distance, times in moves]
        return not any(distance for distance, _ in moves)


def _own_axes(tensor: Tensor, without: Container[int] = ()) -> tuple[int, list[tuple[int, int]]]:
    size = tensor.element_size()
    axes = [
        (1, size),
        *((step * size, tensor.shape[at]) for at, step in enumerate(tensor.stride()) if at not in without),
    ]
    return int(tensor.storage_offset()) * size, [(step, count) for step, count in axes if step and count > 1]
