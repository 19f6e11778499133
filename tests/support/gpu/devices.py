"""The two devices that the `gpu` fixture gives. A test that is written for CUDA runs on either."""

import contextlib
import functools
import importlib.util
import inspect
import sys

import pytest
import torch
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch

from dumpd.agent.runtime.method_patch import MethodPatch
from dumpd.agent.sources.cuda_graphs import patches, untapped
from dumpd.agent.staging.cuda import arrival, driver, gate, ring, streams
from tests.support.gpu.graphs import Driver, graph_class, new_pool
from tests.support.gpu.memory import span_of
from tests.support.gpu.operators import DeviceMode
from tests.support.gpu.timeline import Access, Event, Stream, Timeline


def _is_dumpd_asking():
    """torch itself must go on finding no CUDA, or it would call the real one."""
    frame = sys._getframe(1)
    while frame.f_globals["__name__"] == __name__:
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("dumpd.")


class RealGpu:
    def put(self, value):
        """Moves a tensor or a module to the device, and waits for that."""
        moved = self._moved(value)
        torch.cuda.synchronize()
        return moved

    @contextlib.contextmanager
    def no_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def fall_behind(self):
        """Keeps the current stream busy, so that work which is out of order shows in the values."""
        torch.cuda._sleep(50_000_000)

    def use_triton(self, patch):
        """Turns the fused kernel on, and lists in `tensors_per_launch` what it is given."""
        from dumpd.agent.staging.cuda.fused import FusedStatistics

        def counted(kernel, transfer, ring, table, receive):
            self.tensors_per_launch.append(len(table.counts))
            return launch(kernel, transfer, ring, table, receive)

        self.tensors_per_launch, launch = [], FusedStatistics.launch
        patch.setenv("DUMPD_TRITON", "1")
        patch.setattr(FusedStatistics, "launch", counted)

    def compiling(self, *, records_graphs=False):
        """Wraps the life of compiled code, and gives the options for `torch.compile`."""
        return contextlib.nullcontext({"mode": "reduce-overhead"} if records_graphs else {})

    def let_transformers_use_graphs(self, patch):
        """It does so by itself here."""

    def _moved(self, value):
        return value.cuda()


class SimulatedGpu(RealGpu):
    def __init__(self):
        self.timeline = Timeline()
        self.memory, self.driver, self.mode = self.timeline.memory, Driver(self.timeline), DeviceMode(self.timeline)

    @contextlib.contextmanager
    def installed(self):
        with pytest.MonkeyPatch.context() as patch, self.mode.alone():
            self._replace_torch_cuda(patch)
            self._replace_graphs(patch)
            self._replace_tensor_methods(patch)
            patch.setattr(torch._C, "_DisableTorchDispatch", self._without_other_modes)
            self._replace_driver(patch)
            patch.setattr(arrival, "_pause", self.timeline.pause)
            patch.setattr(ring, "_latest", {})
            streams.own_stream.cache_clear()
            try:
                yield self
            finally:
                self.timeline.running.set()
                streams.own_stream.cache_clear()
        assert not self.timeline.faults

    @contextlib.contextmanager
    def no_waiting(self):
        self.timeline.may_wait = False
        try:
            yield
        finally:
            self.timeline.may_wait = True

    def fall_behind(self):
        """Work that is out of order is a fault here anyway."""

    def use_triton(self, patch):
        """It needs TRITON_INTERPRET=1 from before Triton was imported."""
        from dumpd.agent.staging.cuda import fused

        def run(parts, figures):
            with no_dispatch():
                plain(parts, figures)
                accesses = [Access(*span_of(parts), False), Access(*span_of(figures), True)]
                for address, kind, start, stop, is_strided, *_ in parts.numpy().tolist():
                    width = 2 if kind else 4
                    if stop and not is_strided:
                        accesses.append(Access(address + start * width, address + stop * width, False))
            self.timeline.queue("the fused kernel", accesses)

        plain = fused._run
        patch.setattr(fused, "_run", run)
        super().use_triton(patch)

    @contextlib.contextmanager
    def compiling(self, *, records_graphs=False):
        from tests.support.gpu import inductor

        with inductor.compiling(self.mode, records_graphs=records_graphs):
            yield {}

    def let_transformers_use_graphs(self, patch):
        """It looks for an accelerator, and runs the model on a thread of its own."""
        from transformers.generation.continuous_batching import continuous_api, initialization, model_runner

        manager, stream = continuous_api.ContinuousBatchingManager, torch.cuda.Stream()
        patch.setattr(manager, "_run_generation_loop", self.mode.alone()(manager._run_generation_loop))
        patch.setattr(initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
        replacements = {
            "get_memory_pools": lambda: (None, new_pool()),
            "memory_pool_context": contextlib.nullcontext,
            "create_accelerator_graph": lambda: torch.cuda.CUDAGraph(),
            "accelerator_graph_capture_context": lambda graph, pool, **_: torch.cuda.graph(
                graph, pool, stream, "thread_local"
            ),
        }
        for name, replacement in replacements.items():
            patch.setattr(model_runner, name, replacement)

    def _moved(self, value):
        if isinstance(value, nn.Module):
            return value._apply(self._moved)
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype).copy_(value)

    def _without_other_modes(self):
        """dumpd hides its operators from every mode, and they must still reach the device."""
        return self.mode.alone() if _is_dumpd_asking() else no_dispatch()

    def _replace_driver(self, patch):
        def call(name, *args):
            if not are_graphs_asked_for:
                self.timeline.faults.append(f"dumpd called the driver's {name}, though graphs were not asked for")
            return getattr(self.driver, name)(*args)

        def install():
            nonlocal are_graphs_asked_for
            are_graphs_asked_for = True
            plain_install()

        are_graphs_asked_for, plain_install = False, patches.install
        patch.setattr(patches, "install", install)
        for name, function in list(vars(driver).items()):
            if inspect.isfunction(function) and function.__module__ == driver.__name__ and not name.startswith("_"):
                patch.setattr(driver, name, functools.partial(call, name))

    def _replace_torch_cuda(self, patch):
        timeline, memory = self.timeline, self.memory

        @contextlib.contextmanager
        def stream(chosen):
            before, timeline.thread.stream = timeline.thread.stream, chosen or timeline.thread.stream
            try:
                yield
            finally:
                timeline.thread.stream = before

        def bound(kind):
            return type(kind.__name__, (kind,), {"__init__": functools.partialmethod(kind.__init__, timeline)})

        replacements = {
            "Stream": bound(Stream),
            "Event": bound(Event),
            "stream": stream,
            "device": lambda device: contextlib.nullcontext(),
            "current_stream": lambda device=None: timeline.stream,
            "synchronize": timeline.synchronize,
            "is_initialized": _is_dumpd_asking,
            "is_current_stream_capturing": lambda: timeline.stream.capture is not None,
            "mem_get_info": memory.info,
            "memory_allocated": lambda device=None: memory.allocated,
            "memory_reserved": lambda device=None: memory.reserved,
            "max_memory_allocated": lambda device=None: memory.peak,
            "get_per_process_memory_fraction": lambda device=None: 1.0,
            "memory_stats": lambda device=None: {"reserved_bytes.all.freed": memory.released},
            "memory_snapshot": memory.snapshot,
            "empty_cache": memory.empty_cache,
            "graph_pool_handle": new_pool,
        }
        for name, replacement in replacements.items():
            patch.setattr(torch.cuda, name, replacement)

    def _replace_graphs(self, patch):
        """torch's own Python classes are loaded again, on top of the simulated graph."""
        patch.setattr(torch._C, "_CUDAGraph", graph_class(self.timeline, self.driver), raising=False)
        patch.setattr(torch._C, "_CudaStreamBase", Stream, raising=False)
        patch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
        spec = importlib.util.find_spec("torch.cuda.graphs")
        spec.loader.exec_module(graphs := importlib.util.module_from_spec(spec))
        patch.setattr(torch.cuda, "CUDAGraph", graphs.CUDAGraph)
        patch.setattr(torch.cuda, "graph", graphs.graph)
        # Each of dumpd's patches remembers its class.
        patch.setattr(gate, "BEGINNINGS", [_afresh(gate.BEGINNINGS[0])])
        patch.setattr(gate, "ENDINGS", [_afresh(gate.ENDINGS[0])])
        patch.setattr(untapped, "REPLAYS", _afresh(untapped.REPLAYS))

    def _replace_tensor_methods(self, patch):
        mode, tolist = self.mode, Tensor.tolist

        def cpu(tensor):
            if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):
                return tensor  # The simulation itself is asking.
            mode.read(tensor)
            with no_dispatch():
                return tensor.detach().clone() if mode.is_on_device(tensor) else tensor

        def record_stream(tensor, stream):
            self.memory.block_at(tensor.data_ptr()).other_streams.add(stream)

        patch.setattr(Tensor, "is_cuda", property(mode.is_on_device), raising=False)
        patch.setattr(Tensor, "is_cpu", property(lambda each: not (each.is_meta or each.is_cuda)), raising=False)
        patch.setattr(Tensor, "cpu", cpu, raising=False)
        patch.setattr(Tensor, "tolist", lambda tensor: tolist(cpu(tensor)), raising=False)
        patch.setattr(Tensor, "record_stream", record_stream, raising=False)


def _afresh(patch):
    return MethodPatch(patch._module, patch._owner, patch._name, in_compiled_code=patch._in_compiled_code)
