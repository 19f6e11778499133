"""Tells the agent when vLLM and SGLang capture their CUDA graphs."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dumpd.agent.runtime import adapters
from dumpd.engines.adapter import Adapter, Hook
from dumpd.engines.opt_in import is_asked_for

if TYPE_CHECKING:
    from torch import nn

_SGLANG_RUNNERS = {"decode": "DecodeCudaGraphRunner", "prefill": "PrefillCudaGraphRunner"}


def follow_vllm(adapter: Adapter) -> None:
    def capture(manager: Any, model: Any, *_: Any, **__: Any) -> Hook:
        # Unless they are breakable, the piecewise graphs begin and end inside the root's call.
        in_pieces = manager.cudagraph_mode.has_piecewise_cudagraphs() and not getattr(manager, "use_breakable_cg", 0)
        with capturing_graphs(model, in_pieces=in_pieces):
            yield None

    adapter.after_import(
        "vllm.v1.worker.gpu.cudagraph_utils", lambda it: adapter.wrap(it.ModelCudaGraphManager, "capture", capture)
    )


def follow_sglang(adapter: Adapter) -> None:
    def capture(runner: Any, *_: Any, **__: Any) -> Hook:
        if runner.model_runner.is_draft_worker:
            return
        # A prefill graph holds the body alone, whose `forward` SGLang calls in the root's place.
        model, body = runner.model_runner.model, getattr(runner, "layer_model", None)
        bodies = [] if body is None or body is model else [body]
        with capturing_graphs(model, bodies, may_hook=not getattr(runner, "enable_torch_compile", False)):
            yield None

    def prepare(module: ModuleType, name: str) -> None:
        adapter.wrap(getattr(module, name), "capture", capture)

    for phase, name in _SGLANG_RUNNERS.items():
        module = f"sglang.srt.model_executor.runner.{phase}_cuda_graph_runner"
        adapter.after_import(module, lambda it, name=name: prepare(it, name))  # type: ignore[misc]


@contextlib.contextmanager
def capturing_graphs(
    model: "nn.Module", bodies: "Sequence[nn.Module]" = (), *, in_pieces: bool = False, may_hook: bool = True
) -> Iterator[None]:
    from dumpd.agent.sources.cuda_graphs import patches, untapped, watch
    from dumpd.core.environment import read_environment

    adapters.run_in_graphs.add(model)
    if model not in watch.watches and not (is_asked_for() and read_environment().graphs):
        with untapped.seen_through_bound_methods():
            yield
        return
    (model_watch := patches.watch(model)).is_engines = True
    # SGLang asks for each executable, only to upload it.
    with model_watch.at_start_up(bodies, in_pieces=in_pieces, may_hook=may_hook), patches.handles_are_not_kept():
        yield
