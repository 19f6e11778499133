"""The private torch APIs that keep dumpd's own Python from Dynamo, which compiles all that a compiled function runs."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame
CAN_STEP_OUT = hasattr(_frames, "get_eval_frame_callback") and hasattr(_frames, "set_code_exec_strategy")
"""torch 2.6 has the first, and `skip_code` in place of the second, but stepping out with those crashes it."""

compiler_of_this_thread: Callable[[], object] = _frames.get_eval_frame_callback if CAN_STEP_OUT else type(None)
"""It is None, unless a compiled function is running code that is in none of its graphs."""


def never_compiled_alone(function: _Function) -> _Function:
    """Dynamo still compiles what it calls, and still traces it as a part of a caller's graph."""
    if CAN_STEP_OUT:
        actions = _frames._FrameAction
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo compiles neither the function nor what it calls. Unlike `torch.compiler.disable`, this imports nothing."""

    @never_compiled_alone
    def plain(*args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    return plain if CAN_STEP_OUT else function


class CompiledRest:
    """A call that goes back under Dynamo, and so runs the code that was compiled for it."""

    def __init__(self, call: Callable[..., Any], compiler: object) -> None:
        self._call, self._compiler = call, compiler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # An eager step may have begun since the compiled function was entered.
        choose = sys.modules["torch._dynamo.eval_frame"]._callback_from_stance
        before = _frames.set_eval_frame(choose(self._compiler) if hasattr(choose, "forces_eager") else self._compiler)
        try:
            return self._call(*args, **kwargs)
        finally:
            _frames.set_eval_frame(before)


@never_compiled_alone
def step_out(around: Callable[..., Any], call: Callable[..., Any], *rest: Any) -> Any:
    """Runs `around` as plain Python inside a compiled function, and gives it `call` as a `CompiledRest`."""
    compiler = _frames.set_eval_frame(None)
    try:
        return around(CompiledRest(call, compiler), *rest)
    finally:
        _frames.set_eval_frame(compiler)
