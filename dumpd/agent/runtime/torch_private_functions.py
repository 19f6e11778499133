"""The private torch APIs that show a compiled function's calls, and which modules Dynamo has traced into its graphs."""

import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from dumpd.agent.runtime.method_patch import AttributePatch, MethodPatch

_FRAMES = "torch._dynamo.eval_frame"

FUNCTION_ENTRIES = AttributePatch(_FRAMES, "_TorchDynamoContext", "enter_exit_hooks")
"""Is read as a compiled function is entered. Each hook in the list returns what to call as the function is left."""
GRAPH_ENTRIES = AttributePatch(_FRAMES, "DisableContext", "callback")
"""Is read as a graph is entered, whatever its back end, and as any other function is that Dynamo must leave alone."""
COMPILATIONS = MethodPatch("torch._dynamo.convert_frame", "CatchErrorsWrapper", "__call__")
"""Dynamo's work on a frame for which it has no code whose guards pass."""


class WrappedCall:
    """A call of one of Dynamo's wrappers, as the frame that reads one of the attributes above holds it."""

    def __init__(self, frame: FrameType) -> None:
        self.frame = frame

    @staticmethod
    def is_held_by(frame: FrameType) -> bool:
        return "fn" in frame.f_code.co_freevars

    @property
    def function(self) -> Any:
        return self.frame.f_locals["fn"]

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self.frame.f_locals["args"])

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self.frame.f_locals["kwargs"])

    def result(self, default: object) -> Any:
        """Older releases keep no result."""
        return self.frame.f_locals.get("result", default)


def guards_of_graph(call: WrappedCall) -> list[str] | None:
    """Gives the guards of the compiled code that makes this call, or None unless that code calls its graph."""
    caller = call.frame.f_back
    while caller is not None and original_code(caller.f_code) is caller.f_code:
        caller = caller.f_back
    if caller is None:
        return None
    graphs = (caller.f_globals.get(name) for name in caller.f_code.co_names if name.startswith("__compiled_fn"))
    wrappers = (getattr(each, "forward", each) for each in graphs)  # A back end may return a module.
    if not any(getattr(each, "_torchdynamo_orig_callable", None) is call.function for each in wrappers):
        return None
    entries = _cache_entries(original_code(caller.f_code))
    return next((each.guard_manager.code_parts for each in entries if each.code is caller.f_code), [])


def is_invalid_already(compiled: Any, frame: Any) -> bool:
    """Whether the guards fail now of the code that `COMPILATIONS` has just returned for that frame."""
    guarded = getattr(compiled, "guarded_code", None)
    return guarded is not None and not guarded.guard_manager.check(frame.f_locals)


def guards_of_all_code() -> Iterator[list[str]]:
    for reference in list(sys.modules["torch._dynamo.convert_frame"].input_codes.seen):
        if (code := reference()) is not None:
            yield from (each.guard_manager.code_parts for each in _cache_entries(code))


def instances_in(guards: list[str], module_class: type[Any]) -> list[str]:
    """Dynamo guards the type of each object that it has used. This gives the expressions for those of one class."""
    typed = re.compile(rf"___check_type_id\((.*), {id(module_class)}\)")
    return [found[1] for found in map(typed.match, guards) if found]


def traces_forward_of(guards: list[str], module_class: type[Any]) -> bool:
    """Dynamo also guards what it has found as a module's `forward`: the class's, the instance's or a bound method."""
    code = f", {id(forward_code(module_class))})"
    marks = ((f"'forward', {each}.__dict__", f"({each}.forward,", code) for each in instances_in(guards, module_class))
    return any(mark in guard for each in marks for mark in each for guard in guards)


def forward_code(module_class: type[Any]) -> object:
    """A decorator's own code is left out, since other classes share it."""
    forward = inspect.unwrap(inspect.getattr_static(module_class, "forward"))
    return getattr(forward, "__code__", forward)


def original_code(code: CodeType) -> CodeType:
    """Gives the code that Dynamo has rewritten into this."""
    original: CodeType = sys.modules["torch._dynamo.utils"].orig_code_map.get(code, code)
    return original


def freezes_weights() -> bool:
    """Whether weights become constants of a graph, and are not among its inputs."""
    return bool(getattr(sys.modules.get("torch._inductor.config"), "freezing", False))


def _cache_entries(code: CodeType) -> list[Any]:
    return list(sys.modules[_FRAMES]._debug_get_cache_entry_list(code))
