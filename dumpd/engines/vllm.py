"""The adapter for vLLM."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from dumpd.agent.runtime.engine_modules import OpaqueOperator, Product
from dumpd.agent.runtime.packing import EngineStep, Packing
from dumpd.core.phrases import EAGER
from dumpd.engines import graphs, vllm_layers
from dumpd.engines.adapter import Adapter, Hook

# With these features of the second runner, the batch does not say which request each row belongs to.
_OBSTACLES = {
    "adaptive_verification": "with adaptive verification only the device knows the requests' lengths",
    "batch_sharder": "batch-sharded sampling reorders the logits",
    "pcp_manager": "prefill context parallelism splits and reorders the requests, but not their logits",
}
_IN_MICROBATCHES = (
    "vLLM ran it as microbatches on other threads, which dumpd does not follow. "
    f"Set {EAGER}, or serve without --enable-dbo."
)
# A route numbers the prompts of one request, or takes only one.
_NUMBERED = re.compile(r"((?:cmpl|embd|pool|pooling|score|classify|rerank|decision|generative-scoring)-(.+))-\d+")
_SINGLE = re.compile(r"^(chatcmpl|generate-tokens|transcribe|translate)-")


@functools.lru_cache(maxsize=4096)
def _names_of(request: str) -> set[str]:
    """Gives the names that a user may know a request by.

    vLLM turns `X-Request-Id: abc` into cmpl-abc-0-1a2b3c4d or chatcmpl-abc-1a2b3c4d. A second sample's id begins with
    1_.
    """
    external = re.sub(r"^\d+_(?=[a-z]+-)|-[0-9a-f]{8}$", "", request)
    if numbered := _NUMBERED.fullmatch(external):
        return {request, external, numbered[1], numbered[2]}
    return {request, external, _SINGLE.sub("", external)}


class VllmAdapter(Adapter):
    """Attaches to each worker's model, and describes each batch of any of vLLM's model runners."""

    names_requests = attaches_itself = True

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self._runners: list[type] = []
        self._is_eager = self._is_sampling = False
        self._model: Any = None
        """Set while a step's forward pass runs."""
        self._batch: Any = None
        self._drafts: Mapping[str, Sequence[int]] = {}
        self._obstacle: str | None = None
        self._after_sampling = contextlib.ExitStack()

    def install(self) -> None:
        graphs.follow_vllm(self)
        self.after_import("vllm.v1.worker.gpu_worker", lambda it: self.wrap(it.Worker, "load_model", self._load_model))
        self.after_import("vllm.v1.worker.gpu_model_runner", self._prepare_first_runner)
        self.after_import("vllm.v1.worker.gpu.model_runner", self._prepare_second_runner)
        self.after_import("vllm.v1.worker.cpu.standalone_model_runner", self._prepare_cpu_runner)

    def parallel(self, model: Any) -> Mapping[str, tuple[int, int]] | None:
        groups = {axis: _group(name) for axis, name in (("tp", "_TP"), ("pp", "_PP"), ("cp", "_PCP"))}
        return {axis: (group.rank_in_group, group.world_size) for axis, group in groups.items() if group} or None

    def part_of_world(self) -> str | None:
        """Each data-parallel engine has a scheduler of its own."""
        return f"dp{group.rank_in_group}" if (group := _group("_DP")) and group.world_size > 1 else None

    def is_compiled(self, module: Any) -> bool | None:
        return vars(module).get("do_not_compile") is False or None

    def product_of(self, module: Any) -> Product | None:
        return vllm_layers.product_of(module)

    def operator_of(self, module: Any) -> OpaqueOperator | None:
        return vllm_layers.operator_of(module)

    def calls_forward_of(self, module: Any) -> bool | None:
        """It does so in the models that it serves through transformers."""
        return vllm_layers.runs_as(module) in ("Attention", "MLAAttention") or None

    def _prepare_first_runner(self, module: ModuleType) -> None:
        """vLLM 0.30 has it. It computes the logits in `execute_model`."""
        runner, when_eager = module.GPUModelRunner, self._when_eager(force_eager=True, allow_microbatching=False)
        self.wrap(runner, "_determine_batch_execution_and_padding", when_eager)
        self.wrap(runner, "_model_forward", self._keep_first_runners_batch)
        self.wrap(runner, "sample_tokens", self._mute)
        self._prepare_any(module, runner, samples_later=False)

    def _prepare_second_runner(self, module: ModuleType) -> None:
        self.wrap(module, "dispatch_cg_and_sync_dp", self._when_eager(need_eager=True, allow_ubatching=False))
        self._prepare_sampling_runner(module, module.GPUModelRunner)

    def _prepare_cpu_runner(self, module: ModuleType) -> None:
        """It is the second runner without Triton, graphs or microbatches."""
        self._prepare_sampling_runner(module, module.StandaloneCPUModelRunner)

    def _prepare_sampling_runner(self, module: ModuleType, runner: type) -> None:
        self.wrap(runner, "prepare_inputs", self._keep_second_runners_batch)
        self.wrap(runner, "sample", self._sample)
        self.wrap(runner, "sample_tokens", self._finish)
        self.wrap(runner, "pool", self._finish)
        self._prepare_any(module, runner, samples_later=True)

    def _prepare_any(self, module: ModuleType, runner: type, *, samples_later: bool) -> None:
        self.wrap(runner, "execute_model", functools.partial(self._execute, samples_later))
        self.wrap(module, "set_forward_context", self._forward_context)
        self._runners.append(runner)

    def _load_model(self, worker: Any, *_: Any, **__: Any) -> Hook:
        def attach_once_warm() -> Hook:
            yield None
            self.attach(worker.model_runner.get_model())

        if not isinstance(worker.model_runner, tuple(self._runners)):
            raise TypeError(f"its model runner is a {type(worker.model_runner).__qualname__}")
        self.expect_model()
        # The method is wrapped on the object, since each platform's worker has its own. dumpd attaches after it, so
        # that compiling and warming up do not see dumpd.
        self.wrap(worker, "compile_or_warm_up_model", attach_once_warm)
        yield None

    def _execute(
        self, samples_later: bool, runner: Any, scheduler_output: Any, *_: Any, dummy_run: bool = False, **__: Any
    ) -> Hook:
        if dummy_run or not (tokens := scheduler_output.total_num_scheduled_tokens):
            return
        self.end_step()  # The last one is still open if the engine gave it up before sampling.
        self._model, self._drafts = runner.get_model(), scheduler_output.scheduled_spec_decode_tokens
        requests, why_not_eager = scheduler_output.num_scheduled_tokens, _why_not_eager(runner, tokens)
        described = EngineStep(requests, self._packing, names_of=_names_of, why_not_eager=why_not_eager)
        try:
            with self.step(self._model, described) as self._is_eager:
                if (yield None) is None and samples_later:
                    self.continue_step(self._model)
        finally:
            self._is_eager, self._batch, self._model = False, None, None

    def _sample(self, runner: Any, *_: Any, **__: Any) -> Hook:
        """What follows is not the step's: a draft model, which may share modules, and the head's run on prompts."""
        yield None
        self.end_step()
        if self._is_sampling:
            self._after_sampling.enter_context(self.warm_up(runner.get_model()))

    def _finish(self, *_: Any, **__: Any) -> Hook:
        self._is_sampling = True
        try:
            yield None
        finally:
            self._is_sampling = False
            self._after_sampling.close()
            self.end_step()

    def _mute(self, runner: Any, *_: Any, **__: Any) -> Hook:
        with self.warm_up(runner.get_model()):
            yield None

    def _when_eager(self, **flags: bool) -> Callable[..., Hook]:
        def set_flags(*_: Any, **__: Any) -> Hook:
            yield flags if self._is_eager else None

        return set_flags

    def _forward_context(self, *_: Any, ubatch_slices: Any = None, **__: Any) -> Hook:
        if ubatch_slices and self._model is not None:
            self.note_problem(self._model, _IN_MICROBATCHES)
        yield {"skip_compiled": True} if self._is_eager else None

    def _keep_first_runners_batch(self, runner: Any, *, input_ids: Any, positions: Any, **_: Any) -> Hook:
        # With embeddings for input the model is given no ids, and the runner still has them.
        token_ids = runner.input_ids.gpu[: positions.shape[-1]] if input_ids is None else input_ids
        self._batch = runner.input_batch.req_ids, runner.query_start_loc.np, token_ids, positions
        yield None

    def _keep_second_runners_batch(self, runner: Any, *_: Any, **__: Any) -> Hook:
        batch = yield None
        self._obstacle = next((why for name, why in _OBSTACLES.items() if getattr(runner, name, None)), None)
        self._batch = batch.req_ids, batch.query_start_loc_np, batch.input_ids, batch.positions

    def _packing(self) -> Packing:
        if self._obstacle:
            raise ValueError(self._obstacle)
        requests, starts, token_ids, positions = self._batch
        bounds, drafts = starts[: len(requests) + 1], self._drafts
        # A request has a row of logits for each draft token that it verifies, and one more.
        owners = [at for at, request in enumerate(requests) for _ in range(1 + len(drafts.get(request, ())))]
        lengths = (bounds[1:] - bounds[:-1]).tolist()
        return Packing(list(requests), lengths, token_ids, positions, owners if drafts else None)


def _why_not_eager(runner: Any, tokens: int) -> str | None:
    """vLLM leaves a device only the memory that its largest step needs when compiled.

    Unfused norms and activations hold more temporaries, so an eager step may be only half as large.
    """
    from dumpd.agent.staging.devices import has_fixed_memory  # It loads torch, which loading an adapter must not.

    limit = runner.max_num_tokens // 2
    if tokens <= limit or not has_fixed_memory(runner.device) or not runner.compilation_config.mode:
        return None
    return (
        f"it ran compiled, since an eager step of more than {limit:,} tokens could exhaust the device's memory. "
        'Send a shorter prompt, or leave "eager" out.'
    )


def _group(name: str) -> Any:
    return getattr(sys.modules.get("vllm.distributed.parallel_state"), name, None)
