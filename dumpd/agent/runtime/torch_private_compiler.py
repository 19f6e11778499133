"""The private torch APIs that following compiled code needs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dumpd.agent.runtime.method_patch import MethodPatch

WRAPPER_CALLS = MethodPatch("torch._dynamo.eval_frame", "OptimizedModule", "__call__")
"""The calls of what `torch.compile(module)` returns."""
GRAPH_RUNS = MethodPatch("torch._inductor.output_code", "CompiledFxGraph", "__call__")
"""The runs of the graphs that Inductor has compiled. Each takes one list of inputs, and empties it."""
KERNEL_RUNS = MethodPatch("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run")
"""The launches of the Triton kernels in those graphs."""
RECORDINGS = MethodPatch("torch._inductor.cudagraph_trees", "CUDAGraphNode", "_record")
"""Inductor's captures of a CUDA graph. Each takes the compiled code, and then its list of inputs."""


def makes_cuda_graphs(graph: Any) -> bool:
    """Whether Inductor records it as a CUDA graph, as `mode="reduce-overhead"` has it do."""
    return getattr(graph, "cudagraph_info", None) is not None


def describe_kernel(kernel: Any, args: Sequence[Any]) -> tuple[str, dict[str, Tensor]]:
    """Gives a Triton kernel's source, and its tensors by the names of its parameters."""
    named = zip(kernel.triton_meta["signature"], args, strict=False)
    return getattr(kernel.fn, "src", ""), {name: each for name, each in named if isinstance(each, Tensor)}


def listing_of(graph: Any) -> str:
    """The operators that Inductor was given to fuse, as Python in which each tensor is annotated with its shape."""
    return getattr(graph, "inductor_post_grad_graph_str", None) or ""
