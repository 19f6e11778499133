"""The adapter for SGLang."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from dumpd.agent.runtime.engine_modules import HiddenResidual
from dumpd.agent.runtime.packing import EngineStep, Packing
from dumpd.engines import graphs
from dumpd.engines.adapter import Adapter, Hook

_AXES = ("tp", "pp", "attn_dp", "attn_cp", "moe_ep")
_GRAPH_RUNNERS = ("decode_cuda_graph_runner", "prefill_cuda_graph_runner")
_BOUNDARIES = "sglang.srt.layers.layer_boundary."
_HEALTH_CHECK = "HEALTH_CHECK"
_IDLE_SECONDS = 2.0
"""An idle scheduler spins, or sleeps for a second at a time."""


class SglangAdapter(Adapter):
    """Attaches to the model runner's model, and describes each batch that it runs."""

    names_requests = attaches_itself = True
    bookkeeping = ("forward_batch", "logits_metadata")

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self._axes: dict[str, tuple[int, int]] | None = None
        self._idled_at: float | None = None

    def install(self) -> None:
        graphs.follow_sglang(self)
        self.after_import(
            "sglang.srt.managers.scheduler", lambda it: self.wrap(it.Scheduler, "maybe_sleep_on_idle", self._note_idle)
        )
        self.after_import("sglang.srt.model_executor.model_runner", self._prepare)

    def parallel(self, model: Any) -> Mapping[str, tuple[int, int]] | None:
        return self._axes

    def residual_of(self, module: Any) -> HiddenResidual | None:
        has_boundaries = any(type(each).__module__.startswith(_BOUNDARIES) for each in list(vars(module).values()))
        return HiddenResidual(_pending_residual, _contribution) if has_boundaries else None

    def is_idle(self) -> bool | None:
        return None if self._idled_at is None else time.monotonic() - self._idled_at < _IDLE_SECONDS

    def _note_idle(self, scheduler: Any) -> Hook:
        """The scheduler comes here only when it holds no request at all."""
        self._idled_at = time.monotonic()
        yield None

    def _prepare(self, module: ModuleType) -> None:
        self.wrap(module.ModelRunner, "load_model", self._load_model)
        self.wrap(module.ModelRunner, "forward", self._forward)

    def _load_model(self, runner: Any, *_: Any, **__: Any) -> Hook:
        if runner.is_draft_worker:
            return
        self.expect_model()
        yield None
        # The axes are read here, since SGLang overrides them for a while around a draft model's work.
        context = sys.modules["sglang.srt.runtime_context"].get_parallel()
        self._axes = {axis: (getattr(context, f"{axis}_rank"), getattr(context, f"{axis}_size")) for axis in _AXES}
        self.attach(runner.model)

    def _forward(self, runner: Any, forward_batch: Any, *_: Any, **__: Any) -> Hook:
        requests = list(forward_batch.rids or ())
        # With data-parallel attention, other ranks run this step whatever it holds here.
        is_alone = not self._axes or self._axes["attn_dp"][1] == 1
        if runner.is_draft_worker or (is_alone and requests and all(rid.startswith(_HEALTH_CHECK) for rid in requests)):
            return
        lengths = _lengths(forward_batch, len(requests))  # This must come before the runner pads the batch.
        # Beam search appends a row for each further beam, and does not say whose it is.
        requests += [f"beam {number}" for number in range(len(lengths or ()) - len(requests))]

        def packing() -> Packing:
            if lengths is None:
                raise ValueError("only the device knows how many tokens each request has verified")
            # The head is given every token. It keeps each request's last, unless it verifies drafts.
            rows = lengths if forward_batch.forward_mode.is_target_verify() else [1] * len(lengths)
            owners = [at for at, count in enumerate(rows) for _ in range(count)]
            return Packing(requests, lengths, forward_batch.input_ids, forward_batch.positions, owners)

        with (
            self.step(runner.model, EngineStep(requests, packing, self.bookkeeping)) as is_eager,
            _without_graphs(runner) if is_eager else contextlib.nullcontext(),
        ):
            yield None


def _pending_residual(arguments: Iterable[Any]) -> Any:
    """The stream that a layer's latest contribution has yet to be added to. The batch holds it."""
    stream = next(filter(None, (getattr(each, "residual_stream", None) for each in arguments)), None)
    return None if stream is None or stream.pending is None else stream.residual


def _contribution(value: Any) -> Any:
    """While a sum over the ranks is pending, layers pass on a handle to this rank's part of it."""
    part = value.contribution.value if type(value).__name__ == "OwedOutput" else None
    return value if part is None else part


def _lengths(batch: Any, requests: int) -> list[int] | None:
    mode, tokens = batch.forward_mode, len(batch.input_ids)
    if not mode.is_target_verify():
        return list(batch.extend_seq_lens_cpu) if mode.is_extend() else [1] * tokens
    if (ragged := getattr(batch, "ragged_verify_layout", None)) is not None:
        return None if ragged.verify_lens_cpu is None else list(ragged.verify_lens_cpu)
    rows = max(1, requests, getattr(batch, "batch_size", 0))
    return None if tokens % rows else [tokens // rows] * rows


@contextlib.contextmanager
def _without_graphs(runner: Any) -> Iterator[None]:
    graphs = {name: getattr(runner, name) for name in _GRAPH_RUNNERS}
    vars(runner).update(dict.fromkeys(graphs))
    try:
        yield
    finally:
        vars(runner).update(graphs)
