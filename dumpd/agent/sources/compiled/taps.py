"""`compiled=True`: operators that stay in the compiled graph, and hand each module's values to the agent."""

import dataclasses
import functools
import itertools
import json
import weakref
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.flatten import Lost, Opaque
from dumpd.agent.runtime.interception import Call, ForwardInterception
from dumpd.agent.runtime.torch_private import is_exporting

_ENTER, _LEAVE, _DUMP = range(3)


class Listener(Protocol):
    def around(self, module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def leave(self, module: nn.Module, result: Any) -> None: ...


class Tap(ForwardInterception):
    """Stays from attach to detach, since a graph is compiled again when its modules change."""

    def __init__(self, module: nn.Module, listener: Listener) -> None:
        _define_operator()
        super().__init__(module, functools.partial(listener.around, module))
        self._listener = listener
        # A tensor is an input of the graph and an int would be a constant, so layers can still share their code.
        with torch.inference_mode(False):
            self._handle = torch.tensor(number := next(_numbers), device="cpu")
        _taps[number] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() or self._around is None or is_exporting():
            return super().__call__(*args, **kwargs)
        _emit(self._handle, _ENTER, (args, kwargs))
        result = self._inner(*args, **kwargs)
        _emit(self._handle, _LEAVE, result)
        return result


_numbers = itertools.count()
_taps: "weakref.WeakValueDictionary[int, Tap]" = weakref.WeakValueDictionary()
on_dump: list[Callable[..., None]] = []
"""Holds `dumpd.dump` once a model is tapped. Until then a dump leaves nothing in a graph."""


def emit_dump(name: str, value: Any, dims: str | None, tags: dict[str, Any]) -> None:
    if not is_exporting():  # An exported program must load without dumpd.
        _emit(None, _DUMP, (name, value, dims, tags))


def _emit(handle: Tensor | None, event: int, value: Any) -> None:
    tensors: list[Tensor] = []
    numbers: list[int] = []
    outline = _outline(value, tensors, numbers, 0)
    torch.ops.dumpd.emit(handle, event, outline, tensors, numbers)


def _outline(value: Any, tensors: list[Tensor], numbers: list[int], depth: int) -> str:
    """The value's structure as JSON. Dynamo traces this, so it keeps to what Dynamo knows."""
    if isinstance(value, Tensor):
        from torch.distributed.tensor import DTensor  # Here, since it takes a second, which Dynamo has spent anyway.

        local = value.to_local() if isinstance(value, DTensor) else value
        if local.is_nested or local.layout is not torch.strided:
            return '["lost","a sparse or nested tensor"]'
        tensors.append(local.detach())
        return '["tensor"]'
    if value is None or isinstance(value, (bool, str, float)):
        return f'["plain",{_as_json(value)}]'
    if isinstance(value, int):  # It may be a size that varies, which must not become a constant.
        numbers.append(value)
        return '["number"]'
    if depth < 8 and isinstance(value, (list, tuple)):
        return '["list",[' + ",".join([_outline(each, tensors, numbers, depth + 1) for each in value]) + "]]"
    if depth < 8 and isinstance(value, (dict, UserDict)):
        members = list((value.data if isinstance(value, UserDict) else value).items())
    elif isinstance(value, Mapping):
        return '["lost","a mapping that is no dict"]'
    elif depth < 8 and hasattr(type(value), "__dataclass_fields__"):
        members = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:
        return f'["opaque",{_as_json(type(value).__name__)}]'
    pairs = [f"{_as_json(str(key))}:{_outline(each, tensors, numbers, depth + 1)}" for key, each in members]
    return '["dict",{' + ",".join(pairs) + "}]"


def _as_json(value: str | float | None) -> str:
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    return f"{value}".replace("inf", "Infinity").replace("nan", "NaN")


@functools.lru_cache(maxsize=1024)
def _parsed(outline: str) -> Any:
    return json.loads(outline, strict=False)


def _rebuilt(outline: list[Any], parts: dict[str, Any]) -> Any:
    match outline:
        case ["list", members]:
            return [_rebuilt(each, parts) for each in members]
        case ["dict", members]:
            return {key: _rebuilt(each, parts) for key, each in members.items()}
        case ["plain", value]:
            return value
        case ["opaque", name]:
            return Opaque(name)
        case ["lost", what]:
            return Lost(f"{what} cannot leave a compiled graph")
    return next(parts[outline[0]])


def _receive(handle: Tensor | None, event: int, outline: str, tensors: list[Tensor], numbers: list[int]) -> None:
    tap = None if handle is None else _taps.get(int(handle))
    if event != _DUMP and (tap is None or tap._around is None):
        return
    value = _rebuilt(_parsed(outline), {"tensor": iter(tensors), "number": iter(numbers)})
    if tap is None:
        on_dump[0](value[0], value[1], dims=value[2], **value[3])
    elif event == _ENTER:
        tap._listener.enter(tap._module, tuple(value[0]), value[1])
    else:
        tap._listener.leave(tap._module, value)


@functools.cache
def _define_operator() -> object:
    """Returns its library, which unregisters it when freed."""
    from dumpd.agent.sources.dump import dump

    on_dump.append(dump)
    schema = "emit(Tensor? handle, int event, str outline, Tensor[] tensors, SymInt[] numbers) -> ()"
    library = torch_private.define_ordered_operator("dumpd", schema, _receive)
    torch.library.register_vmap("dumpd::emit", _emit_whole_batch, lib=library)
    return library


def _emit_whole_batch(info: object, in_dims: object, *args: Any) -> tuple[None, None]:
    torch.ops.dumpd.emit(*args)
    return None, None
