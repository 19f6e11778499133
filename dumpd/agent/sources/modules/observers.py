"""What happens as a module is entered and left. `ModuleValues` is enough for most; these classes wrap it to do more."""

from typing import Any, NamedTuple, Protocol

from dumpd.agent.runtime.engine_modules import HiddenResidual
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.torch_private import without_overrides
from dumpd.agent.runtime.warning_log import describe
from dumpd.agent.session.passes import CallContext
from dumpd.agent.session.step import Step
from dumpd.agent.sources.modules.values import ModuleValues, OpenCalls
from dumpd.agent.sources.operators.source import OperatorSource, paused
from dumpd.agent.sources.training.source import FollowedCall, TrainingSource


class CallObserver(Protocol):
    """Sees the calls of one module. No method raises."""

    def enter(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None) -> Any:
        """Returns what to give to `leave` or `abandon`. In a recompute, `repeated` is the call of the first pass."""

    def leave(self, step: Step, call: Any, result: Any) -> None: ...

    def abandon(self, step: Step, call: Any, error_name: str) -> None: ...


class _DeepCall(NamedTuple):
    context: CallContext
    followed: FollowedCall | None
    has_operators: bool


class DeepObserver:
    """Also follows each call into its operators and its backward pass."""

    def __init__(
        self,
        values: ModuleValues,
        open_calls: OpenCalls,
        training: TrainingSource | None,
        operators: OperatorSource | None,
    ) -> None:
        self._values = values
        self._open_calls = open_calls
        self._training = training
        self._operators = operators

    def enter(
        self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None
    ) -> _DeepCall:
        site, training, operators = self._values.site, self._training, self._operators
        with paused(operators), without_overrides():
            context = self._values.enter(step, args, kwargs, repeated)
            followed = training.enter(step, site, context, (*enumerate(args), *kwargs.items())) if training else None
        return _DeepCall(context, followed, operators is not None and repeated is None and operators.enter(step, site))

    def leave(self, step: Step, call: _DeepCall, result: Any) -> None:
        self._leave_operators(call)
        with paused(self._operators), without_overrides():
            self._values.leave(step, call.context, result)
            if self._training is not None:
                site, is_outermost = self._values.site, not self._open_calls.paths
                self._training.leave(step, site, call.context, call.followed, result, is_outermost=is_outermost)

    def abandon(self, step: Step, call: _DeepCall, error_name: str) -> None:
        self._leave_operators(call)
        self._values.abandon(step, call.context, error_name)

    def _leave_operators(self, call: _DeepCall) -> None:
        if call.has_operators and self._operators is not None:
            self._operators.leave()


class HiddenObserver:
    """Keeps dumpd's questions about tensors from the model's `TorchFunctionMode`, which would count or answer them."""

    def __init__(self, inner: CallObserver) -> None:
        self._inner = inner

    def enter(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None) -> Any:
        with without_overrides():
            return self._inner.enter(step, args, kwargs, repeated)

    def leave(self, step: Step, call: Any, result: Any) -> None:
        with without_overrides():
            self._inner.leave(step, call, result)

    def abandon(self, step: Step, call: Any, error_name: str) -> None:
        self._inner.abandon(step, call, error_name)


class ResidualObserver:
    """Also stores the residual that an engine keeps beside a layer's values: `input.residual` and `output.residual`."""

    def __init__(self, inner: CallObserver, values: ModuleValues, residual: HiddenResidual) -> None:
        self._inner, self._values, self._residual = inner, values, residual

    def enter(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None) -> Any:
        given, unwrap = (*args, *kwargs.values()), self._residual.unwrap
        try:
            args, kwargs = tuple(map(unwrap, args)), {key: unwrap(value) for key, value in kwargs.items()}
            if (residual := self._residual.find(given)) is not None:
                kwargs.setdefault("residual", residual)
        except Exception as error:
            step.note_failure("reading the engine's residual stream", error)
        return self._inner.enter(step, args, kwargs, repeated), given

    def leave(self, step: Step, call: Any, result: Any) -> None:
        (inner_call, given), residual = call, None
        try:
            result, residual = self._residual.unwrap(result), self._residual.find(given)
        except Exception as error:
            step.note_failure("reading the engine's residual stream", error)
        self._inner.leave(step, inner_call, result)
        if residual is not None:
            context = inner_call.context if isinstance(inner_call, _DeepCall) else inner_call
            self._values.add_beside_result(step, context, "residual", residual)

    def abandon(self, step: Step, call: Any, error_name: str) -> None:
        self._inner.abandon(step, call[0], error_name)


class RootObserver:
    """Also notes, at the root's first call in a step, the weights and what the engine says of the step's tokens."""

    def __init__(self, inner: CallObserver, site: Site, training: TrainingSource | None) -> None:
        self._inner = inner
        self._parameters = site.parameters
        self._training = training

    def enter(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any], repeated: CallContext | None) -> Any:
        if repeated is not None or step.calls[""]:
            return self._inner.enter(step, args, kwargs, repeated)
        if self._training is not None:
            self._training.read_weights(step)
        if step.rows is not None:
            names = (*self._parameters, *map(str, range(len(self._parameters), len(args))))
            step.read_packing(dict(zip(names, args, strict=False)) | kwargs)
        call = self._inner.enter(step, args, kwargs, None)
        try:
            step.add_token_metadata()
        except Exception as error:
            step.note_problem(f"the step's tokens could not be noted ({describe(error)}).")
        return call

    def leave(self, step: Step, call: Any, result: Any) -> None:
        self._inner.leave(step, call, result)

    def abandon(self, step: Step, call: Any, error_name: str) -> None:
        self._inner.abandon(step, call, error_name)
