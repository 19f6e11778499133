"""Works out what a compiled function gives the model, and where its result holds the model's.

It runs the function's Python with stand-ins for all arguments and globals, so nothing real is called or changed. Only
what the function passes on untouched is named. Whatever it computes is inside the graph, and counts as dropped.
"""

import dataclasses
import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from torch import Tensor, nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.flatten import Lost, stored_items
from dumpd.core.phrases import EAGER

HIDDEN = Lost(
    f"it exists only inside a compiled function that calls the model. Set {EAGER}, or compile the model itself"
)

_MAX_STAND_INS = 5000
_MAX_MEMBERS = 256
_MAX_DEPTH = 8
_CONSTANTS = (type(None), bool, int, float, str)
_KEEP_VALUES = ("detach", "clone", "contiguous")
_BARE_EXCEPT = ("PUSH_EXC_INFO POP_TOP", "POP_TOP POP_TOP POP_TOP POP_EXCEPT JUMP_ABSOLUTE")
"""The second is Python 3.10's, where it goes straight back to a loop."""
_OF_THE_RESULT = 0
"""Stands among the ids of real objects for the model's result."""

_Path = tuple[Any, ...]


@dataclasses.dataclass(eq=False)
class RootCall:
    """The model's call. By default nothing is known of it."""

    args: tuple[Any, ...] = (HIDDEN,)
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    places: dict[_Path, _Path] = dataclasses.field(default_factory=dict)
    """Maps each returned part of the model's result to its place in the function's result."""
    is_known: bool = False

    def result_within(self, returned: Any) -> Any:
        parts: dict[str, Any] = {}
        for part, place in sorted(self.places.items()) if returned is not HIDDEN else ():
            value = functools.reduce(lambda held, key: held[key], place, returned)
            if not part:
                return value
            parts[".".join(part)] = value
        return parts or HIDDEN


def rehearse(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], roots: Sequence[nn.Module]) -> RootCall:
    stage = _Stage(roots)
    try:
        returned = stage.wrap(function)(*map(stage.wrap, args), **{key: stage.wrap(kwargs[key]) for key in kwargs})
    except Exception:
        returned = None
    if len(stage.calls) != 1:
        return RootCall()
    if _OF_THE_RESULT not in stage.changed and not stage.has_failed:
        stage.calls[0].places = {
            part: place for place, each in _stand_ins(returned) if (part := _fact(each).part) is not None
        }
    return stage.calls[0]


@dataclasses.dataclass
class _Fact:
    """What is known of the object that a stand-in stands for."""

    stage: "_Stage"
    origins: frozenset[int]
    """The real objects whose memory it may share."""
    value: Any = HIDDEN
    part: _Path | None = None
    """Its place in the model's result."""
    method: "tuple[_StandIn, str] | None" = None


class _StandIn:
    """Takes any operation, and refuses to steer the code, since it does not know its own value."""

    def __init__(self, fact: _Fact) -> None:
        object.__setattr__(self, "fact", fact)

    def __getattribute__(self, name: str) -> Any:
        return _fact(self).stage.attribute(self, name)

    def __getitem__(self, key: object) -> Any:
        fact = _fact(self)
        part = (*fact.part, key) if fact.part is not None and type(key) is str else None
        return fact.stage.new(fact.origins, part=part)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _fact(self).stage.call(self, args, kwargs)

    def __exit__(self, *_: object) -> None:
        pass


def _compute(first: _StandIn, *rest: object) -> _StandIn:
    return _fact(first).stage.new(_origins((first, rest)))


def _change(first: _StandIn, *rest: object) -> _StandIn:
    _fact(first).stage.changed.update(_fact(first).origins)
    return _compute(first, *rest)


def _refuse(first: _StandIn, *_: object) -> NoReturn:
    _fact(first).stage.has_failed = True  # The function may catch the error.
    raise LookupError


_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
for _behaviour, _names in {
    _compute: (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), "neg", "invert", "enter"),
    _change: (*(f"i{each}" for each in _ARITHMETIC), "setattr", "delattr", "setitem", "delitem"),
    _refuse: ("bool", "iter", "contains", "hash", "repr", "format"),
}.items():
    for _name in _names:
        setattr(_StandIn, f"__{_name}__", _behaviour)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_StandIn, f"__{_name}__", _compute)


class _Stage:
    """One rehearsal."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self.calls: list[RootCall] = []
        self.changed: set[int] = set()
        self.has_failed = False
        self._roots = [torch_private.unwrapped(each) for each in roots]
        self._made = self._depth = 0
        self._copies: dict[int, tuple[object, Any]] = {}
        """Each list, dict, cell and set of globals is copied once, so that a change shows wherever it is read."""
        self._is_blind = False
        """Whether code that was not followed may have set a global, or a variable of a closure."""

    def new(self, origins: frozenset[int], **known: Any) -> _StandIn:
        self._count()
        return _StandIn(_Fact(self, origins, **known))

    def wrap(self, value: Any, origins: frozenset[int] = frozenset()) -> Any:
        if (held := type(value)) in _CONSTANTS:
            return value
        origins |= {id(value)}
        if held in (tuple, list) and len(value) <= _MAX_MEMBERS:
            return self._copy(value, lambda: held(self.wrap(each, origins) for each in value))
        items = stored_items(value) if issubclass(held, Mapping) else None
        if items is not None and len(items) <= _MAX_MEMBERS and all(type(key) in _CONSTANTS for key, _ in items):
            return self._copy(value, lambda: {key: self.wrap(each, origins) for key, each in items})
        return self.new(origins, value=value)

    def attribute(self, owner: _StandIn, name: str) -> Any:
        fact = _fact(owner)
        if fact.value is HIDDEN or issubclass(type(fact.value), Tensor):
            is_member = fact.part is not None and not hasattr(Tensor, name)
            return self.new(fact.origins, part=(*(fact.part or ()), name) if is_member else None, method=(owner, name))
        if name in ("forward", "__call__") and self._root_of(fact.value) is not None:
            return owner
        found = _static_attribute(fact.value, name)
        if found is HIDDEN or (not self.changed.isdisjoint(fact.origins) and type(found) in _CONSTANTS):
            return self.new(fact.origins)
        return self.wrap(found, frozenset() if type(fact.value) is ModuleType else fact.origins)

    def call(self, callee: _StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._count()
        fact = _fact(callee)
        if (root := self._root_of(fact.value)) is not None:
            return self._call_root(root, args, kwargs)
        owner, name = fact.method or (None, "")
        if name in _KEEP_VALUES:
            return owner
        function, own = self._python_of(fact.value)
        if function is not None and self._depth < _MAX_DEPTH and _is_followable(function.__code__):
            had_failed, self.has_failed, calls = self.has_failed, False, len(self.calls)
            try:
                self._depth += 1
                result = self._copy_of(function)(*own, *args, **kwargs)
                if not self.has_failed:
                    return result
            except Exception:
                if self._made > _MAX_STAND_INS:
                    raise
            finally:
                self._depth -= 1
                self.has_failed = had_failed
            if len(self.calls) > calls:
                self.changed.add(_OF_THE_RESULT)
        origins = _origins((owner, own, args, kwargs))
        if _may_change_operands(fact.value, name, kwargs):
            self.changed |= origins
            self._is_blind |= function is not None and _writes_shared_names(function.__code__)
        return self.new(origins)

    def _count(self) -> None:
        """A loop may wait for something that never happens to a stand-in."""
        self._made += 1
        if self._made > _MAX_STAND_INS:
            raise LookupError

    def _copy(self, real: object, make: Callable[[], Any]) -> Any:
        if id(real) not in self._copies:
            self._copies[id(real)] = real, make()  # Holding it keeps its id from being reused.
        return self._copies[id(real)][1]

    def _call_root(self, root: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _StandIn:
        changes_input, changes_output = torch_private.has_hooks(root)
        is_known = not (changes_input or self.has_failed or self._is_blind)
        self.calls.append(RootCall(self._real(args), self._real(kwargs), is_known=True) if is_known else RootCall())
        return self.new(frozenset({_OF_THE_RESULT}), part=None if changes_output else ())

    def _real(self, value: Any) -> Any:
        if type(value) is _StandIn:
            return _fact(value).value if self.changed.isdisjoint(_fact(value).origins) else HIDDEN
        if type(value) is dict:
            return {key: self._real(each) for key, each in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(self._real, value))
        return value if type(value) in _CONSTANTS else HIDDEN

    def _root_of(self, value: Any) -> nn.Module | None:
        if type(value) is MethodType and any(value.__func__ is type(each).forward for each in self._roots):
            value = value.__self__
        inner = torch_private.unwrapped(value) if issubclass(type(value), nn.Module) else None
        return inner if any(inner is each for each in self._roots) else None

    def _python_of(self, callee: Any) -> tuple[FunctionType | None, tuple[Any, ...]]:
        """Gives the function that a call runs, and the stand-in for its `self`."""
        owner: Any = callee.__self__ if type(callee) is MethodType else None
        if issubclass(type(owner), nn.Module) and torch_private.is_its_call(owner, callee):
            callee = owner
        if issubclass(type(callee), nn.Module) and not any(torch_private.has_hooks(callee)):
            callee = _static_attribute(callee, "forward")
        function, own = (callee.__func__, (self.wrap(callee.__self__),)) if type(callee) is MethodType else (callee, ())
        return function if type(function) is FunctionType else None, own

    def _copy_of(self, function: FunctionType) -> FunctionType:
        code, known = function.__code__, function.__globals__
        names = {each.argval for each in _instructions(code) if each.opname == "LOAD_GLOBAL"}
        scope = self._copy(known, lambda: {"__builtins__": {}})
        scope |= {name: self.wrap(known.get(name, HIDDEN)) for name in names - scope.keys()}
        cells = tuple(map(self._cell, function.__closure__ or ()))
        copy = FunctionType(code, scope, None, self.wrap(function.__defaults__), cells)
        copy.__kwdefaults__ = self.wrap(function.__kwdefaults__)
        return copy

    def _cell(self, real: CellType) -> Any:
        return self._copy(real, lambda: CellType(self.wrap(real.cell_contents)))


def _fact(stand_in: _StandIn) -> _Fact:
    fact: _Fact = object.__getattribute__(stand_in, "fact")
    return fact


def _stand_ins(value: Any, place: _Path = ()) -> Iterator[tuple[_Path, _StandIn]]:
    if type(value) is _StandIn:
        yield place, value
    elif type(value) in (tuple, list, dict):
        for key, member in value.items() if type(value) is dict else enumerate(value):
            yield from _stand_ins(member, (*place, key))


def _origins(value: Any) -> frozenset[int]:
    return frozenset[int]().union(*(_fact(each).origins for _, each in _stand_ins(value)))


def _static_attribute(owner: Any, name: str) -> Any:
    """Runs no property, and no `__getattr__`."""
    found = inspect.getattr_static(owner, name, HIDDEN)
    if found is HIDDEN and issubclass(type(owner), nn.Module):
        members = [*torch_private.children(owner), *(it for kind in torch_private.own_tensors(owner) for it in kind)]
        return dict(members).get(name, HIDDEN)
    if found is not inspect.getattr_static(type(owner), name, None) or not hasattr(type(found), "__get__"):
        return found
    return MethodType(found, owner) if type(found) is FunctionType else HIDDEN


def _may_change_operands(callee: Any, method: str, kwargs: dict[str, Any]) -> bool:
    """torch's own functions say so in their name. Any other may."""
    is_function = type(callee) in (FunctionType, BuiltinFunctionType)
    name = callee.__name__ if is_function else method
    is_torchs = str(callee.__module__).partition(".")[0] == "torch" if is_function else hasattr(Tensor, method)
    return not is_torchs or name.endswith("_") or not {"out", "inplace"}.isdisjoint(kwargs)


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    inner = (each for constant in code.co_consts if type(constant) is CodeType for each in _instructions(constant))
    return (*dis.get_instructions(code), *inner)


def _is_followable(code: CodeType) -> bool:
    """`is` and `match` would go by the stand-in itself, which cannot refuse them.

    A bare `except` would catch the error that ends a rehearsal, and a loop that retries would then never end.
    """
    names = [each.opname for each in _instructions(code)]
    if any(name == "IS_OP" or name.startswith("MATCH_") or name.endswith("_NONE") for name in names):
        return False
    return not any(start in " ".join(names) for start in _BARE_EXCEPT)


def _writes_shared_names(code: CodeType) -> bool:
    return any(
        each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in _instructions(code)
    )
