"""The adapter for vLLM."""

import functools
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from dumpd.agent.runtime.packing import EngineStep, Packing
from dumpd.engines.adapter import Adapter, Hook

# With these features of the second runner, the batch does not say which request each row belongs to.
_OBSTACLES = {
    "adaptive_verification": "with adaptive verification only the device knows the requests' lengths",
    "batch_sharder": "batch-sharded sampling reorders the logits",
}


@functools.lru_cache(maxsize=4096)
def _names_of(request: str) -> set[str]:
    """Gives the names that a user may know a request by.

    vLLM turns `X-Request-Id: abc` into cmpl-abc-0-1a2b3c4d or chatcmpl-abc-1a2b3c4d. A second sample's id begins with
    1_.
    """
    external = re.sub(r"^\d+_(?=[a-z]+-)|-[0-9a-f]{8}$", "", request)
    if numbered := re.fullmatch(r"((?:cmpl|embd|pool|score|classify|rerank)-(.+))-\d+", external):
        return {request, external, numbered[1], numbered[2]}
    return {request, external, external.removeprefix("chatcmpl-")}


class VllmAdapter(Adapter):
    """Attaches to each worker's model, and describes each batch of either of vLLM's model runners."""

    names_requests = attaches_itself = True

    def __init__(self, package: str) -> None:
        super().__init__(package)
        self._runners: list[type] = []
        self._is_eager = False
        self._batch: Any = None
        self._obstacle: str | None = None

    def install(self) -> None:
        self.after_import("vllm.v1.worker.gpu_worker", lambda it: self.wrap(it.Worker, "load_model", self._load_model))
        self.after_import("vllm.v1.worker.gpu_model_runner", self._prepare_first_runner)
        self.after_import("vllm.v1.worker.gpu.model_runner", self._prepare_second_runner)

    def parallel(self, model: Any) -> Mapping[str, tuple[int, int]] | None:
        groups = {axis: _group(name) for axis, name in (("tp", "_TP"), ("pp", "_PP"), ("cp", "_PCP"))}
        return {axis: (group.rank_in_group, group.world_size) for axis, group in groups.items() if group} or None

    def part_of_world(self) -> str | None:
        """Each data-parallel engine has a scheduler of its own."""
        return f"dp{group.rank_in_group}" if (group := _group("_DP")) and group.world_size > 1 else None

    def is_compiled(self, module: Any) -> bool | None:
        return vars(module).get("do_not_compile") is False or None

    def _prepare_first_runner(self, module: ModuleType) -> None:
        self.wrap(module.GPUModelRunner, "execute_model", self._execute)
        self.wrap(module.GPUModelRunner, "_determine_batch_execution_and_padding", self._when_eager("force_eager"))
        self.wrap(module.GPUModelRunner, "_model_forward", self._keep_first_runners_batch)
        self._prepare_either(module)

    def _prepare_second_runner(self, module: ModuleType) -> None:
        self.wrap(module.GPUModelRunner, "execute_model", self._execute)
        self.wrap(module, "dispatch_cg_and_sync_dp", self._when_eager("need_eager"))
        self.wrap(module.GPUModelRunner, "prepare_inputs", self._keep_second_runners_batch)
        self._prepare_either(module)

    def _prepare_either(self, module: ModuleType) -> None:
        self.wrap(module, "set_forward_context", self._when_eager("skip_compiled"))
        self._runners.append(module.GPUModelRunner)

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

    def _execute(self, runner: Any, scheduler_output: Any, *_: Any, dummy_run: bool = False, **__: Any) -> Hook:
        if dummy_run or not scheduler_output.total_num_scheduled_tokens:
            return
        described = EngineStep(scheduler_output.num_scheduled_tokens, self._packing, names_of=_names_of)
        with self.step(runner.get_model(), described) as self._is_eager:
            try:
                yield None
            finally:
                self._is_eager, self._batch = False, None

    def _when_eager(self, flag: str) -> Any:
        def set_flag(*_: Any, **__: Any) -> Hook:
            yield {flag: True} if self._is_eager else None

        return set_flag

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
        bounds = starts[: len(requests) + 1]
        return Packing(list(requests), (bounds[1:] - bounds[:-1]).tolist(), token_ids, positions)


def _group(name: str) -> Any:
    return getattr(sys.modules.get("vllm.distributed.parallel_state"), name, None)
