"""The private torch APIs that following compiled code needs."""

import itertools
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dumpd.agent.runtime.method_patch import MethodPatch

INTEGER_PRODUCT = torch.ops.aten._int_mm
WRAPPER_CALLS = MethodPatch("torch._dynamo.eval_frame", "OptimizedModule", "__call__")
"""The calls of what `torch.compile(module)` returns."""
GRAPH_RUNS = MethodPatch("torch._inductor.output_code", "CompiledFxGraph", "__call__")
"""The runs of the graphs that Inductor has compiled. Each takes one list of inputs, and empties it."""
KERNEL_RUNS = MethodPatch("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", "run")
"""The launches of the Triton kernels in those graphs."""
RECORDINGS = MethodPatch("torch._inductor.cudagraph_trees", "CUDAGraphNode", "_record")
"""Inductor's captures of a CUDA graph. Each takes the compiled code, and then its list of inputs."""


class RunningLine(NamedTuple):
    """Where a thread is in a graph's wrapper."""

    line: int
    entry: str
    """The function that was given the inputs. It is a partition's if only that is being recorded as a CUDA graph."""


def makes_cuda_graphs(graph: Any) -> bool:
    """Whether Inductor records it as a CUDA graph, as `mode="reduce-overhead"` has it do."""
    return getattr(graph, "cudagraph_info", None) is not None


def describe_kernel(kernel: Any, args: Sequence[Any]) -> tuple[str, dict[str, Any]]:
    """Gives a Triton kernel's source, and its arguments by their names."""
    return getattr(kernel.fn, "src", ""), dict(zip(kernel.triton_meta["signature"], args, strict=False))


def calling_graph() -> Any:
    """The graph that this thread is running, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = (each for each in frames if each.f_globals.get("__name__") == "torch._inductor.output_code")
    return next((each.f_locals.get("self") for each in calls if each.f_code.co_name == "__call__"), None)


def wrapper_of(graph: Any) -> str:
    """The Python module that Inductor wrote, which defines the graph's kernels and launches them."""
    return getattr(graph, "source_code", None) or ""


def running_line(graph: Any) -> RunningLine | None:
    file = f"{getattr(graph, 'cache_key', None)}.py"
    stack = itertools.groupby(traceback.walk_stack(sys._getframe()), lambda it: it[0].f_code.co_filename.endswith(file))
    frames = next((list(each) for is_wrapper, each in stack if is_wrapper), None)
    return RunningLine(frames[0][1], frames[-1][0].f_code.co_name) if frames else None


def listing_of(graph: Any) -> str:
    """The operators that Inductor was given to fuse, as Python in which each tensor is annotated with its shape."""
    return getattr(graph, "inductor_post_grad_graph_str", None) or ""
