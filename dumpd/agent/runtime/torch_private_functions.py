"""The private torch APIs that show a compiled function's calls, and which modules Dynamo has traced into its graphs."""

import inspect
import re
import sys
import weakref
from collections.abc import Container, Iterable, Iterator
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


def code_of_graph(call: WrappedCall) -> CodeType | None:
    """Gives the compiled code that makes this call, or None unless that code calls its graph."""
    caller = call.frame.f_back
    while caller is not None and original_code(caller.f_code) is caller.f_code:
        caller = caller.f_back
    if caller is None:
        return None
    graphs = (caller.f_globals.get(name) for name in caller.f_code.co_names if name.startswith("__compiled_fn"))
    wrappers = (getattr(each, "forward", each) for each in graphs)  # A back end may return a module.
    is_its_graph = any(getattr(each, "_torchdynamo_orig_callable", None) is call.function for each in wrappers)
    return caller.f_code if is_its_graph else None


def guards_of(code: CodeType) -> list[str]:
    managers = (each.guard_manager for each in _cache_entries(original_code(code)) if each.code is code)
    return [guard for each in managers for guard in _guards_under(each.root)]


def _compiled_frames() -> list[CodeType]:
    made = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return [code for each in list(made.seen if made else ()) if (code := each()) is not None]


class ForwardTraces:
    """Tells which compiled frames have the `forward` of some classes inside. It reads each frame's guards once."""

    def __init__(self, classes: Iterable[type[Any]], *, but_for: Container[str] = ()) -> None:
        self._classes, self._but_for = set(classes), but_for
        self._known: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()

    def are_in(self, guards: list[str]) -> bool:
        """Dynamo guards what it has found as a module's `forward`: the class's, the instance's or a bound method."""
        marks = [
            mark
            for kind in self._classes
            for each in instances_in(guards, kind)
            if each not in self._but_for
            for mark in (f"'forward', {each}.__dict__", f"({each}.forward,", f", {id(forward_code(kind))})")
        ]
        return any(mark in guard for mark in marks for guard in guards)

    def are_in_a_version_of(self, code: CodeType) -> bool:
        """Dynamo compiles a frame once for each branch that it takes."""
        managers = [each.guard_manager for each in _cache_entries(original_code(code))]
        for each in (each for each in managers if each not in self._known):
            self._known[each] = self.are_in(list(_guards_under(each.root)))
        return any(self._known[each] for each in managers)

    def are_anywhere(self) -> bool:
        return any(map(self.are_in_a_version_of, _compiled_frames()))


def is_in_a_compiled_function(model: object) -> bool:
    """Whether a frame has its code, other than the one through which `torch.compile(model)` calls it."""
    return ForwardTraces([type(model)], but_for=["L['fn']"]).are_anywhere()


def _guards_under(manager: Any) -> Iterator[str]:
    """torch's own list, `code_parts`, lacks whatever is in an ordered dict, such as the modules of a `Sequential`."""
    for guard in manager.get_leaf_guards():
        yield from (each.partition("#")[0] for each in guard.verbose_code_parts())
    members = manager.get_key_value_managers().values() if hasattr(manager, "get_key_value_managers") else ()
    for child in (*manager.get_child_managers(), *(value for _, value in members if value is not None)):
        yield from _guards_under(child)


def is_invalid_already(compiled: Any, frame: Any) -> bool:
    """Whether the guards fail now of the code that `COMPILATIONS` has just returned for that frame."""
    guarded = getattr(compiled, "guarded_code", None)
    return guarded is not None and not guarded.guard_manager.check(frame.f_locals)


def instances_in(guards: list[str], module_class: type[Any]) -> list[str]:
    """Dynamo guards the type of each object that it has used. This gives the expressions for those of one class."""
    typed = re.compile(rf"___check_type_id\((.*), {id(module_class)}\)")
    return [found[1] for found in map(typed.match, guards) if found]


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
