"""Every call that dumpd makes to CUDA's driver. Only taps in graphs need them, and all else goes through torch.

It uses the versioned entry points of CUDA 12.3, whose signatures later drivers keep. Handles are plain integers.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

_CAPTURE_MODE_RELAXED = 2
_CAPTURE_IS_ACTIVE = 1
_DEVICE_MEMORY = 2
_ALLOCATION_AND_CONDITIONAL_NODES = (10, 11, 13)


class DriverError(RuntimeError):
    """The driver has refused a call."""


def _side_of_a_copy(side: str) -> list[tuple[str, Any]]:
    fields = {"x": c_size_t, "y": c_size_t, "z": c_size_t, "lod": c_size_t, "type": c_int, "host": c_void_p}
    fields |= {"device": c_uint64, "array": c_void_p, "reserved": c_void_p, "pitch": c_size_t, "height": c_size_t}
    return [(f"{side}_{name}", kind) for name, kind in fields.items()]


class _Copy(ctypes.Structure):
    """CUDA_MEMCPY3D."""

    _fields_ = (
        *_side_of_a_copy("source"),
        *_side_of_a_copy("target"),
        *((name, c_size_t) for name in ("width", "height", "depth")),
    )


@contextlib.contextmanager
def beside_graph_capture() -> Iterator[None]:
    """By default, a thread that waits or allocates invalidates a graph capture that is under way in another."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _library().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        _library().cuThreadExchangeStreamCaptureMode(byref(mode))


def frontier(stream: int) -> tuple[int, tuple[int, ...]] | None:
    """Gives the graph that the stream is capturing, if any, and the nodes that its next node will follow."""
    status, graph, nodes, count = c_int(), c_void_p(), POINTER(c_void_p)(), c_size_t()
    # The driver refuses to leave out the edges' data, which kernels that launch early have.
    outputs = byref(status), None, byref(graph), byref(nodes), byref(c_void_p()), byref(count)
    _call("cuStreamGetCaptureInfo_v3", c_void_p(stream), *outputs)
    return (graph.value or 0, tuple(nodes[: count.value])) if status.value == _CAPTURE_IS_ACTIVE else None


def successors(graph: int) -> dict[int, list[int]]:
    """Maps each node to those that depend on it directly."""
    following: dict[int, list[int]] = {node: [] for node in _nodes(graph)}
    _call("cuGraphGetEdges_v2", c_void_p(graph), None, None, None, byref(count := c_size_t()))
    if size := count.value:
        earlier, later, edge_data = (c_void_p * size)(), (c_void_p * size)(), (c_uint64 * size)()
        _call("cuGraphGetEdges_v2", c_void_p(graph), earlier, later, edge_data, byref(count))
        for node, successor in zip(earlier, later, strict=True):
            following[node].append(successor)
    return following


def can_be_restored(graph: int) -> bool:
    """A graph that allocates memory or has conditional nodes can have only one executable at a time."""
    for node in _nodes(graph):
        _call("cuGraphNodeGetType", c_void_p(node), byref(kind := c_int()))
        if kind.value in _ALLOCATION_AND_CONDITIONAL_NODES:
            return False
    return True


def add_copy(graph: int, after: Sequence[int], source: int, target: int, size: int) -> int:
    """Adds a node that copies bytes within the current device, and returns it."""
    copy = _Copy(source_device=source, target_device=target, width=size, height=1, depth=1)
    copy.source_type = copy.target_type = _DEVICE_MEMORY
    copy.source_pitch = copy.target_pitch = size
    copy.source_height = copy.target_height = 1
    _call("cuCtxGetCurrent", byref(context := c_void_p()))
    node, earlier = c_void_p(), (c_void_p * len(after))(*after) if after else None
    _call("cuGraphAddMemcpyNode", byref(node), c_void_p(graph), earlier, c_size_t(len(after)), byref(copy), context)
    return node.value or 0


def add_edge(graph: int, earlier: int, later: int) -> None:
    _call(
        "cuGraphAddDependencies_v2",
        c_void_p(graph),
        byref(c_void_p(earlier)),
        byref(c_void_p(later)),
        None,
        c_size_t(1),
    )


def remove(node: int) -> None:
    """Its edges go with it."""
    _call("cuGraphDestroyNode", c_void_p(node))


def instantiate(graph: int) -> int:
    """Makes an executable, which later changes to the graph do not affect."""
    _call("cuGraphInstantiateWithFlags", byref(executable := c_void_p()), c_void_p(graph), c_uint64(0))
    return executable.value or 0


def launch(executable: int, stream: int) -> None:
    _call("cuGraphLaunch", c_void_p(executable), c_void_p(stream))


def destroy(executable: int) -> None:
    """It raises nothing and disturbs no capture, since the garbage collector may call it. A launch runs to its end."""
    with beside_graph_capture():
        _library().cuGraphExecDestroy(c_void_p(executable))


def _nodes(graph: int) -> list[int]:
    _call("cuGraphGetNodes", c_void_p(graph), None, byref(count := c_size_t()))
    nodes = (c_void_p * count.value)()
    if nodes:
        _call("cuGraphGetNodes", c_void_p(graph), nodes, byref(count))
    return list(nodes)


def _call(name: str, *arguments: object) -> None:
    if result := getattr(_library(), name)(*arguments):
        _library().cuGetErrorName(result, byref(error := c_char_p()))
        raise DriverError(f"{name} gave {error.value.decode() if error.value else result}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
