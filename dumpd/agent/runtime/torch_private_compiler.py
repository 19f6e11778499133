"""The private torch APIs that following compiled code needs."""

from typing import Any

from dumpd.agent.runtime.method_patch import MethodPatch

WRAPPER_CALLS = MethodPatch("torch._dynamo.eval_frame", "OptimizedModule", "__call__")
"""The calls of what `torch.compile(module)` returns."""
GRAPH_RUNS = MethodPatch("torch._inductor.output_code", "CompiledFxGraph", "__call__")
"""The runs of the graphs that Inductor has compiled. Each takes one list of inputs, and empties it."""
RECORDINGS = MethodPatch("torch._inductor.cudagraph_trees", "CUDAGraphNode", "_record")
"""Inductor's captures of a CUDA graph. Each takes the compiled code, and then its list of inputs."""


def makes_cuda_graphs(graph: Any) -> bool:
    """Whether Inductor records it as a CUDA graph, as `mode="reduce-overhead"` has it do."""
    return getattr(graph, "cudagraph_info", None) is not None


def listing_of(graph: Any) -> str:
    """The operators that Inductor was given to fuse, as Python in which each tensor is annotated with its shape."""
    return getattr(graph, "inductor_post_grad_graph_str", None) or ""
