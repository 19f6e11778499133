"""CUDA graphs on the simulated device: the class below torch.cuda.CUDAGraph, and the driver's calls that edit one."""

import contextlib
import graphlib
import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from tests.support.gpu.timeline import Access

_handles = itertools.count(1)


@dataclass(eq=False)
class Node:
    name: str
    run: object
    accesses: list
    after: set


@dataclass(eq=False)
class Capture:
    """A graph, from the moment that its capture begins."""

    pool: tuple
    mode: str
    thread: object = field(default_factory=threading.current_thread)
    handle: int = field(default_factory=lambda: next(_handles))
    nodes: dict = field(default_factory=dict)
    undo: list = field(default_factory=list)
    """A capture computes nothing. The simulation must, to learn the shapes, and takes that back as it ends."""

    def add(self, name, run, accesses, after):
        self.nodes[handle := next(_handles)] = Node(name, run, accesses, set(after))
        return handle


def new_pool():
    return 0, next(_handles)


def graph_class(timeline, driver):
    class Graph:
        """It does what at::cuda::CUDAGraph does, and refuses what that refuses."""

        def __new__(cls, keep_graph=False):
            return super().__new__(cls)

        def __init__(self, keep_graph=False):
            self._keeps, self._capture, self._executable = keep_graph, None, None

        def capture_begin(self, pool=None, capture_error_mode="global"):
            stream = timeline.stream
            assert stream is not timeline.default_stream, "CUDA graphs must be captured on a non-default stream."
            assert self._executable is None, "This CUDAGraph instance already owns a captured graph."
            capture = self._capture = Capture(pool if pool and pool != (0, 0) else new_pool(), capture_error_mode)
            state = torch.get_rng_state()
            capture.undo.append(lambda: torch.set_rng_state(state))
            stream.capture, stream.frontier, driver.graphs[capture.handle] = capture, (), capture
            timeline.captures.append(capture)

        def capture_end(self):
            capture = self._capture
            timeline.captures.remove(capture)
            for stream in timeline.streams:
                if stream.capture is capture:
                    stream.capture, stream.frontier = None, ()
            while capture.undo:
                capture.undo.pop()()
            if not self._keeps:
                Graph.instantiate(self)

        def instantiate(self):
            assert self._executable is None or self._keeps, "instantiate() needs keep_graph=true"
            if self._executable is not None:  # torch destroys the old one first, and keeps its handle if that fails.
                driver.destroy(self._executable)
            self._executable = driver.instantiate_for_torch(self._capture.handle)

        def replay(self):
            if self._executable is None:
                Graph.instantiate(self)
            driver.launch(self._executable, timeline.stream.cuda_stream)

        def reset(self):
            driver.graphs.pop(getattr(self._capture, "handle", None), None)
            self._capture = self._executable = None

        def pool(self):
            return self._capture.pool

        def raw_cuda_graph(self):
            assert self._keeps, "You cannot access the raw cudaGraph_t instance unless keep_graph=true"
            return self._capture.handle

        def raw_cuda_graph_exec(self):
            assert self._executable is not None, "You cannot access the raw cudaGraphExec_t until instantiate()"
            return self._executable

    return Graph


class Driver:
    """Stands in for dumpd/agent/staging/cuda/driver.py."""

    def __init__(self, timeline):
        self._timeline = timeline
        self.graphs, self.executables = {}, {}
        self.max_nodes = 2**31
        """An executable with more does not fit into the device's memory."""
        self.has_allocation_nodes = False

    @contextlib.contextmanager
    def beside_graph_capture(self):
        thread = self._timeline.thread
        before, thread.is_relaxed = thread.is_relaxed, True
        try:
            yield
        finally:
            thread.is_relaxed = before

    def frontier(self, stream):
        stream = self._timeline.streams[stream]
        return stream.capture and (stream.capture.handle, stream.frontier)

    def successors(self, graph):
        following = {handle: [] for handle in self.graphs[graph].nodes}
        for handle, node in self.graphs[graph].nodes.items():
            for earlier in node.after:
                following[earlier].append(handle)
        return following

    def can_be_restored(self, graph):
        return not self.has_allocation_nodes

    def add_copy(self, graph, after, source, target, size):
        memory = self._timeline.memory

        def copy():
            memory.bytes_at(target, size)[:] = memory.bytes_at(source, size)

        assert size > 0
        assert len(set(after)) == len(after)
        accesses = [Access(source, source + size, False), Access(target, target + size, True)]
        return self.graphs[graph].add("a tap's copy", copy, accesses, after)

    def add_edge(self, graph, earlier, later):
        after = self.graphs[graph].nodes[later].after
        assert earlier not in after
        after.add(earlier)

    def remove(self, node):
        (nodes,) = [graph.nodes for graph in self.graphs.values() if node in graph.nodes]
        del nodes[node]
        for each in nodes.values():
            each.after.discard(node)

    def launch(self, executable, stream):
        timeline, nodes = self._timeline, self.executables[executable]
        assert timeline.stream is timeline.streams[stream]
        assert timeline.stream.capture is None, "a graph cannot be launched into a capture"
        timeline.queue("graph", {access for node in nodes for access in node.accesses})
        for node in nodes:
            node.run()

    def destroy(self, executable):
        if self.executables.pop(executable, None) is None:
            self._timeline.faults.append("an executable was destroyed twice")

    def instantiate_for_torch(self, graph):
        return self.instantiate(graph)

    def instantiate(self, graph):
        """Puts the nodes in an order that the edges allow, once it has checked that any such order does the same."""
        nodes = self.graphs[graph].nodes
        if len(nodes) > self.max_nodes:
            raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")
        order = list(graphlib.TopologicalSorter({handle: node.after for handle, node in nodes.items()}).static_order())
        ancestors, touched = {}, defaultdict(list)
        for place, handle in enumerate(order):
            node, ancestors[handle] = nodes[handle], 1 << place
            for earlier in node.after:
                ancestors[handle] |= ancestors[earlier]
            for access in node.accesses:
                others = touched[self._timeline.memory.block_at(access.start)]
                for other_place, other in others:
                    if access.conflicts_with(other) and not ancestors[handle] >> other_place & 1:
                        self._timeline.faults.append(f"{node.name} and {nodes[order[other_place]].name} have no order")
                others.append((place, access))
        self.executables[executable := next(_handles)] = [nodes[handle] for handle in order]
        return executable
