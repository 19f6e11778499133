"""The part of a ring into which tapped CUDA graphs copy their values. A graph's copies have fixed addresses."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.staging.cuda.places import GraphPlace
from dumpd.agent.staging.cuda.ring import Block, Ring

if TYPE_CHECKING:
    from dumpd.agent.staging.cuda.fused import Table

SHARE = 3
"""It takes a third of the ring, so that two replays' values can be on their way to the host."""


class LandingArea:
    """All graphs of a capture share it, since each replay's values are taken out before the next replay."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        if (block := ring.take(1, ring.size // SHARE)) is not None:
            weakref.finalize(self, ring.abandon, block).atexit = False
        self._block = block or Block(0, 0)
        self._used = self._block.last_use = torch.cuda.Event()
        self._lock = threading.RLock()
        self._stream: int | None = None
        self.size = self._block.end - self._block.start
        self.address = ring.memory.data_ptr() + self._block.start

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Wraps a replay on the current stream, and all that reads its values."""
        with self._lock:
            if (stream := torch.cuda.current_stream(self.ring.device)).cuda_stream != self._stream:
                self.ring.share_with(stream)
                stream.wait_event(self._used)
                self._stream = stream.cuda_stream
            try:
                yield
            finally:
                self._used.record(stream)

    def view(self, offset: int, place: GraphPlace) -> Tensor:
        return self.ring.view(self._block.start + offset, place.dtype, place.shape, place.strides)

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self.address < self.size

    def first_bytes(self, count: int) -> Tensor:
        return self.ring.view(self._block.start, torch.uint8, (count,))


class LandedValues:
    """Views of a landing area, which one copy takes out together. It is made once, for many replays."""

    def __init__(self, area: LandingArea, size: int, views: Sequence[Tensor]) -> None:
        self.ring, self.region, self.views = area.ring, area.first_bytes(size), views
        self.fused: tuple[list[int], Table | None] | None = None
        """The places of the views that the fused kernel reads, and its table of them."""
        self._layouts = [_layout_of(view, view.data_ptr() - area.address) for view in views]

    def split(self, region: memoryview) -> list[memoryview]:
        """Gives each view's elements in row-major order, from a copy of the region on the host."""
        found = {layout: _elements(region, *layout) for layout in set(self._layouts)}
        return [found[layout] for layout in self._layouts]


def _layout_of(view: Tensor, offset: int) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Gives the offset, the shape and the strides in bytes. The last axis runs over an element's bytes."""
    if view.is_contiguous():
        return offset, (view.nbytes,), ()
    width = view.element_size()
    return offset, (*view.shape, width), (*(stride * width for stride in view.stride()), 1)


def _elements(region: memoryview, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> memoryview:
    if not strides:
        return region[offset : offset + shape[0]]
    return np.ndarray(shape, np.uint8, region, offset, strides).flatten().data
