"""Runs Inductor's code for CPUs on the simulated device, and records it as `mode="reduce-overhead"` does."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import async_compile, cudagraph_trees, output_code


@contextlib.contextmanager
def compiling(mode, *, records_graphs):
    def kernel_on_the_device(compiler, argument_types, source):
        def launch(*args):
            written = [each for each, kind in zip(args, argument_types, strict=True) if "const" not in kind]
            mode.launch("Inductor's kernel", kernel, args, {}, written)

        kernel = compile_kernel(compiler, argument_types, source)
        return launch

    def post_compile(graph, *args, **kwargs):
        finish(graph, *args, **kwargs)
        graph.current_callable.__self__.call.__globals__["empty_strided_cpu"] = _empty_strided
        if records_graphs:
            graph.cudagraph_info, graph.current_callable = object(), _Recorded(graph.current_callable)

    compile_kernel, finish = async_compile.AsyncCompile.cpp_pybinding, output_code.CompiledFxGraph.post_compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(async_compile.AsyncCompile, "cpp_pybinding", kernel_on_the_device)
        patch.setattr(output_code.CompiledFxGraph, "post_compile", post_compile)
        for name in ("clear_cublas_manager", "get_history_recording", "_update_current_stream_external_object"):
            patch.setattr(cudagraph_trees, name, contextlib.nullcontext)
        patch.setattr(cudagraph_trees, "check_memory_pool", lambda *_: None)
        yield


def _empty_strided(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


class _Recorded:
    """The tree of graphs needs CUDA's allocator. Only the method that captures one of its nodes is torch's own here."""

    def __init__(self, code):
        self._code, self._graph = code, None

    def __call__(self, inputs):
        if self._graph is None:
            self._graph, self._inputs = torch.cuda.CUDAGraph(), list(inputs)
            node = SimpleNamespace(graph=self._graph, stream=torch.cuda.Stream(), cuda_graphs_pool=None, device=0)
            node.wrapped_function, node.parent = SimpleNamespace(static_input_idxs=[], constants=()), None
            node._add_first_outputs = lambda *_: None
            self._outputs = cudagraph_trees.CUDAGraphNode._record(node, self._code, list(inputs))
        for static, given in zip(self._inputs, inputs, strict=True):
            if static is not given:
                static.copy_(given)
        inputs.clear()
        self._graph.replay()
        return self._outputs
