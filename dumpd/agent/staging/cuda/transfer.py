"""Takes one batch through the rings: it places each value, sends whole blocks to the host, and hands them out."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.staging import snapshot
from dumpd.agent.staging.arena import Arena
from dumpd.agent.staging.cuda.arrival import Arrival
from dumpd.agent.staging.cuda.ring import ALIGNMENT, Block, Ring, aligned
from dumpd.agent.staging.cuda.streams import beside_the_model
from dumpd.agent.staging.snapshot import NoRoomError
from dumpd.core.phrases import RAISE_QUEUE

_BLOCK_BYTES = 64 * 2**20
"""A batch is handed over before it outgrows this, so it needs one block and one transfer."""

Reader = Callable[[memoryview], None]


@dataclass(eq=False)
class Lane:
    """A block that one stream fills. It begins with the flag of its arrival."""

    ring: Ring
    block: Block
    stream: torch.cuda.Stream
    filled: int
    goes_to_host: bool
    written: torch.cuda.Event = field(default_factory=lambda: torch.cuda.Event())
    readers: list[tuple[int, int, Reader]] = field(default_factory=list)
    has_values: bool = False
    """Whether a reader keeps its bytes, which must then leave the ring."""
    arrival: Arrival | None = None


class RingSlice(NamedTuple):
    """Where something lies in a ring."""

    lane: Lane
    start: int
    size: int

    def note_written(self) -> None:
        """Follows each write. If the event were recorded as the batch ends, the stream might be capturing a graph."""
        lane = self.lane
        lane.written.record(lane.stream)
        lane.block.last_use = lane.written

    def read_with(self, reader: Reader, *, keeps: bool = False) -> None:
        """Has the writer's thread give the bytes to `reader`. Without `keeps`, they are valid only in that call."""
        self.lane.readers.append((self.start, self.size, reader))
        self.lane.has_values |= keeps


class CudaTransfer:
    """Holds one batch's blocks. If the batch is discarded, they are freed once the device is done with them."""

    def __init__(self, arena: Arena) -> None:
        self.lanes: list[Lane] = []
        self._open: dict[tuple[torch.cuda.Stream, bool], Lane] = {}
        self.failure: Exception | None = None
        """An error of ending the batch. It is raised on the writer's thread, where it cannot reach the model."""
        self._arena = arena
        weakref.finalize(self, _abandon, self.lanes).atexit = False

    def reserve(self, ring: Ring, size: int, *, goes_to_host: bool = True, is_optional: bool = False) -> RingSlice:
        """Finds room for what the current stream is about to write, or raises `NoRoomError`.

        What `is_optional` gets no new block of a ring that is half full.
        """
        stream = torch.cuda.current_stream(ring.device)
        lane = self._open.get((stream, goes_to_host))
        if lane is None or lane.filled + size > lane.block.end:
            if lane is not None:
                ring.shorten(lane.block, lane.filled)
            is_refused = is_optional and ring.used + size > ring.size // 2
            if is_refused or (block := ring.take(ALIGNMENT + size, min(_BLOCK_BYTES, ring.size // 4))) is None:
                raise NoRoomError(_why_full(ring))
            lane = self._open[stream, goes_to_host] = Lane(ring, block, stream, block.start + ALIGNMENT, goes_to_host)
            self.lanes.append(lane)
            ring.share_with(stream)
        start, lane.filled = lane.filled, lane.filled + aligned(size)
        return RingSlice(lane, start, size)

    def copy(self, ring: Ring, tensor: Tensor, *, goes_to_host: bool = True, is_optional: bool = False) -> RingSlice:
        """Queues a dense copy in stream order: after the kernel that made the tensor, before any that changes it."""
        source = snapshot.as_copyable(tensor)
        place = self.reserve(ring, source.nbytes, goes_to_host=goes_to_host, is_optional=is_optional)
        ring.view(place.start, source.dtype, source.shape).copy_(source)
        place.note_written()
        return place

    def send(self) -> None:
        """Queues the copies to the host. It touches none of the model's streams, so any thread may call it."""
        for lane in self.lanes:
            ring, block = lane.ring, lane.block
            ring.shorten(block, lane.filled)
            if block.last_use is not None:
                with beside_the_model(ring.device, "transfers") as stream:
                    stream.wait_event(block.last_use)
                    if lane.goes_to_host:
                        span = slice(block.start + ALIGNMENT, block.end)
                        ring.pinned[span].copy_(ring.memory[span], non_blocking=True)
                    lane.arrival = Arrival(ring.pinned[block.start : block.start + 1], ring.nonzero)
                    block.last_use = lane.arrival.event

    def wait(self) -> None:
        if self.failure is not None:
            raise self.failure
        while self.lanes:
            lane = self.lanes[-1]
            ring, block = lane.ring, lane.block
            if lane.arrival is not None:
                lane.arrival.wait()
            data = ring.host[block.start : block.end].data
            if lane.has_values:
                arrived, data = data, self._arena.reserve(len(data))
                np.copyto(np.asarray(data), np.asarray(arrived))  # Unlike a memoryview, numpy releases the GIL.
            for start, size, reader in lane.readers:
                reader(data[start - block.start : start - block.start + size])
            ring.give_back(self.lanes.pop().block)


def _abandon(lanes: list[Lane]) -> None:
    for lane in lanes:
        lane.ring.abandon(lane.block)


def _why_full(ring: Ring) -> str:
    return (
        f"the {ring.size / 2**20:.3g} MiB that dumpd has on the device had no room for it. "
        f"Narrow the filter, or {RAISE_QUEUE} and leave twice that free on the device"
    )
