"""The private torch APIs that following compiled code needs."""

import functools
import re
from typing import Any

from dumpd.agent.runtime.method_patch import MethodPatch

WRAPPER_CALLS = MethodPatch("torch._dynamo.eval_frame", "OptimizedModule", "__call__")
"""The calls of what `torch.compile(module)` returns."""
GRAPH_RUNS = MethodPatch("torch._inductor.output_code", "CompiledFxGraph", "__call__")
"""The runs of the graphs that Inductor has compiled. Each takes one list of inputs, and empties it."""
RECORDINGS = MethodPatch("torch._inductor.cudagraph_trees", "CUDAGraphNode", "_record")
"""Inductor's captures of a CUDA graph. Each takes the compiled code, and then its list of inputs."""

_OPERATOR = re.compile(r"torch\.ops\.(\w+)\.(\w+)[.\w]*\((\w*)")
_LOOKUPS = ("embedding", "index", "_unsafe_index", "index_select", "gather")
_MOVES_ROWS = re.compile(
    r"index|gather|^scatter|_scatter_|take|(?<!in)(?<!out)put|sort|roll|flip|^rev$|permute_|shuffle|all_to_all"
)


def makes_cuda_graphs(graph: Any) -> bool:
    """Whether Inductor records it as a CUDA graph, as `mode="reduce-overhead"` has it do."""
    return getattr(graph, "cudagraph_info", None) is not None


def inputs_looked_up(graph: Any) -> frozenset[int] | None:
    """The places of the inputs whose rows the graph picks. It is None if the graph may move rows in any other way."""
    return _inputs_looked_up(getattr(graph, "inductor_post_grad_graph_str", None) or "")


@functools.lru_cache(maxsize=1024)
def _inputs_looked_up(source: str) -> frozenset[int] | None:
    if len(signatures := re.findall(r"def forward\(self, (.*)\):", source)) != 1:
        return None
    inputs = [each.partition(":")[0] for each in re.sub(r'"[^"]*"', "", signatures[0]).split(", ")]
    places = set()
    for namespace, name, first in _OPERATOR.findall(source):
        if namespace == "aten" and name in _LOOKUPS:
            if first not in inputs:
                return None
            places.add(inputs.index(first))
        elif _MOVES_ROWS.search(name) and "all_gather" not in name:
            return None
    return frozenset(places)
