"""Says where a value lies in a CUDA graph, and later whether that memory may still be read."""

import bisect
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dumpd.agent.staging import snapshot
from dumpd.agent.staging.cuda import driver
from dumpd.agent.staging.snapshot import UncapturableError


class GraphPlace(NamedTuple):
    """It keeps no memory alive, so the graph's pool is used just as it would be without dumpd."""

    graph: int
    after: tuple[int, ...]
    address: int
    size: int
    """In bytes, from the first element to the last."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device
    storage: "weakref.ref[torch.UntypedStorage]"

    def live_storage(self) -> torch.UntypedStorage | None:
        """Gives its storage, if that has been neither freed nor moved."""
        if (storage := self.storage()) is None:
            return None
        return storage if 0 <= self.address - storage.data_ptr() <= storage.nbytes() - self.size else None


def place_of(tensor: Tensor) -> GraphPlace:
    """Notes a tensor while a graph is being captured. It launches nothing."""
    if not tensor.is_cuda:
        raise UncapturableError("it was on the host as the CUDA graph was captured, and a replay does not compute it")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise UncapturableError("it is no plain dense tensor, and lies inside a CUDA graph")
    if (moment := driver.frontier(torch.cuda.current_stream(tensor.device).cuda_stream)) is None:
        raise UncapturableError("it was made beside the CUDA graph, on a stream that was not captured")
    size = 0
    if tensor.numel():
        snapshot.check_storage(tensor)
        size = snapshot.span_of(tensor) * tensor.element_size()
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
    graph, after = moment
    return GraphPlace(
        graph, after, tensor.data_ptr(), size, *layout, tensor.device, weakref.ref(tensor.untyped_storage())
    )


class Pools:
    """The memory of torch's private pools. It stays mapped while any graph of its pool exists."""

    def __init__(self) -> None:
        segments = torch.cuda.memory_snapshot()
        self._segments = sorted((it["address"], it["total_size"], tuple(it["segment_pool_id"])) for it in segments)

    def holds(self, graph: Any, place: GraphPlace) -> bool:
        if not (at := bisect.bisect_right(self._segments, place.address, key=lambda segment: segment[0])):
            return False
        start, size, pool = self._segments[at - 1]
        own = graph.pools() if hasattr(graph, "pools") else [graph.pool()]  # Since torch 2.14 it may have several.
        return pool in map(tuple, own) and place.address + place.size <= start + size
