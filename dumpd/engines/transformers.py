"""transformers: continuous batching and `transformers serve`. The passes of `generate` are plain calls."""

import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from dumpd.agent.runtime.packing import EngineStep, Packing
from dumpd.engines.adapter import Adapter, Hook

_BOOKKEEPING = frozenset(
    {"attention_mask", "block_table", "cu_seq_lens_k", "cu_seq_lens_q", "read_index", "write_index"}
    | {"logits_indices", "logits_processor_args", "logits_to_keep", "max_length_k", "max_length_q"}
    | {"max_seqlen_k", "max_seqlen_q"}
)
_NAMES_KEPT = 4096
_IDLE_SECONDS = 2.0
"""An idle loop looks for requests ten times a second."""

_header: ContextVar[str | None] = ContextVar("dumpd_request_header", default=None)


class NamedNumber(int):
    """The server numbers requests for the model's process. This number takes the X-Request-Id along."""

    name: str


class TransformersAdapter(Adapter):
    """Tells the agent which requests a transformers server runs in each step, and when it is idle."""

    bookkeeping = _BOOKKEEPING

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self._names: dict[str, str] = {}
        self._idled: tuple[threading.Thread, float] | None = None

    def install(self) -> None:
        self.after_import("transformers.generation.continuous_batching.continuous_api", self._prepare_batching)
        self.after_import("transformers.cli.serving.utils", self._prepare_server)

    def parallel(self, model: Any) -> Mapping[str, tuple[int, int]] | None:
        """Its own tensor parallelism may keep plain shards, which have no mesh to ask."""
        from dumpd.agent.runtime.meshes import mesh_places

        mesh = vars(model).get("_device_mesh") if model is not None else None
        return None if mesh is None else {"tp" if mesh.ndim == 1 else a: at for a, at in mesh_places(mesh).items()}

    def is_idle(self) -> bool | None:
        """Continuous batching waits on an event, which no stack tells from a hang."""
        idled = self._idled
        return (idled is not None and idled[0].is_alive() and time.monotonic() - idled[1] < _IDLE_SECONDS) or None

    def _note_idle(self, processor: Any) -> Hook:
        has_a_batch = yield None
        is_idle = not (has_a_batch or processor.has_pending_requests())
        self._idled = (threading.current_thread(), time.monotonic()) if is_idle else None

    def _prepare_batching(self, module: ModuleType) -> None:
        self.wrap(module.ContinuousBatchProcessor, "__init__", self._note_requests_have_names)
        self.wrap(module.ContinuousBatchProcessor, "_generation_step", self._generation_step)
        self.wrap(module.ContinuousBatchProcessor, "prepare_next_batch", self._note_idle)
        if hasattr(module, "ModelRunner"):
            self.wrap(module.ModelRunner, "compute_batch", self._compute_batch)
        for name in ("warmup", "_get_batch_processor"):  # The latter runs the model to size the cache.
            if hasattr(module.ContinuousBatchingManager, name):
                self.wrap(module.ContinuousBatchingManager, name, self._warm_up)

    def _prepare_server(self, module: ModuleType) -> None:
        if hasattr(module, "make_request_id"):  # Earlier releases hand the header on by themselves.
            self.wrap(module.RequestIdMiddleware, "__call__", _read_header)
            self.wrap(module, "make_request_id", _name_number)
            self.wrap(module.CBGenerateRunner, "generate", self._remember_name)
            self.wrap(module.GenerateRunner, "_process_requests", self._serve_one_by_one)

    def _note_requests_have_names(self, *_: Any, **__: Any) -> Hook:
        self.names_requests = True
        yield None

    def _warm_up(self, manager: Any, *_: Any, **__: Any) -> Hook:
        with self.warm_up(manager.model):
            yield None

    def _generation_step(self, processor: Any, model: Any) -> Hook:
        both = processor.inputs_and_outputs
        pair = both.io_pairs[both.current_pair] if hasattr(both, "io_pairs") else None
        host, device = (both, both) if pair is None else (pair.host_io, pair.device_io)
        if not (batch := list(host.requests_in_batch)):
            return
        requests = [each.state.request_id for each in batch]

        def packing() -> Packing:
            size = host.num_q_tokens
            owners = [at for at, each in enumerate(batch) if each.has_new_token]
            rows = host._get_num_sequences(use_padding=processor.model_runner.pad_inputs)
            ids, positions = device.input_ids[None, :size], device.position_ids[None, :size]
            lengths = [each.query_length for each in batch]
            return Packing(requests, lengths, ids, positions, owners + [-1] * (rows - len(owners)))

        with self.step(model, EngineStep(requests, packing, _BOOKKEEPING, self._names_of)) as is_eager:
            runner = processor.model_runner
            graphs = runner.use_cuda_graph_varlen, runner.use_cuda_graph_decode
            if is_eager:
                runner.use_cuda_graph_varlen = runner.use_cuda_graph_decode = False
            try:
                yield None
            finally:
                runner.use_cuda_graph_varlen, runner.use_cuda_graph_decode = graphs

    def _compute_batch(self, runner: Any, model: Any, *_: Any, **__: Any) -> Hook:
        """On any other stream, the ids on the device may still be those of an earlier batch."""
        yield None
        if (stream := runner.inputs_and_outputs.compute_stream) is not None:
            import torch

            with torch.get_device_module(stream.device).stream(stream):
                self.note_tokens(model)

    def _names_of(self, request: str) -> tuple[str]:
        return (self._names.get(request, request),)

    def _remember_name(self, runner: Any, request_id: int, *_: Any, **__: Any) -> Hook:
        if isinstance(request_id, NamedNumber):
            self._names[str(request_id)] = request_id.name
            if len(self._names) > _NAMES_KEPT:
                del self._names[next(iter(self._names))]
        yield None

    def _serve_one_by_one(self, runner: Any) -> Hook:
        from dumpd.agent.runtime.tags import served_request

        def take_request(*_: Any, **__: Any) -> Hook:
            number, *_rest = yield None
            served_request.set(getattr(number, "name", None))

        self.names_requests = True
        self.wrap(runner.queue, "get", take_request)
        yield None


def _read_header(middleware: Any, scope: Any, *_: Any) -> Hook:
    value = dict(scope.get("headers", ())).get(b"x-request-id")
    _header.set(value.decode("latin-1") if value else None)
    yield None


def _name_number(*_: Any, **__: Any) -> Hook:
    number = yield None
    if (name := _header.get()) is not None:
        number = NamedNumber(number)
        number.name = name
    return number
