"""Leaves an operator in the compiled graph at each module's start and end, which hands its values to the agent."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.interception import Call, ForwardInterception
from dumpd.agent.runtime.torch_private import is_exporting
from dumpd.agent.sources.compiled import packets

_ENTER, _LEAVE, _DUMP = range(3)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class TapListener(Protocol):
    """Hears of each call of a tapped module. Values come as functions, so that only a captured call unpacks them."""

    def around(self, module: nn.Module, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call that was not compiled."""

    def enter(self, module: nn.Module, arguments: Callable[[], Arguments]) -> None: ...

    def leave(self, module: nn.Module, result: Callable[[], Any]) -> None: ...


class Tap(ForwardInterception):
    """Wraps one module from attach to detach, since a graph is compiled again when its modules change."""

    def __init__(self, module: nn.Module, listener: TapListener) -> None:
        super().__init__(module, functools.partial(listener.around, module))
        self._listener = listener
        # An int would become a constant of the graph. A tensor is an input, so layers can still share their code.
        with torch.inference_mode(False):
            self._handle = torch.tensor(number := next(_numbers), device="cpu")
        _taps[number] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() or self._around is None or is_exporting():
            return super().__call__(*args, **kwargs)
        _emit(self._handle, _ENTER, args, kwargs)
        result = self._inner(*args, **kwargs)
        _emit(self._handle, _LEAVE, (result,), {})
        return result


_numbers = itertools.count()
_taps: "weakref.WeakValueDictionary[int, Tap]" = weakref.WeakValueDictionary()
dump_receivers: list[Callable[..., None]] = []
"""Holds `dumpd.dump` once a model is tapped. Until then a dump leaves nothing in a graph."""


@functools.cache
def define_operator(dump: Callable[..., None]) -> object:
    """Must be called before a tap is compiled. The cache keeps the library, which unregisters the operator if freed."""
    dump_receivers.append(dump)
    schema = "emit(Tensor? handle, int event, str outline, Tensor[] tensors, SymInt[] numbers) -> ()"
    library = torch_private.define_ordered_operator("dumpd", schema, _receive)
    torch.library.register_vmap("dumpd::emit", _emit_whole_batch, lib=library)
    return library


def emit_dump(name: str, value: Any, dims: str | None, tags: dict[str, Any]) -> None:
    if not is_exporting():  # An exported program must load without dumpd.
        _emit(None, _DUMP, (name, value, dims), tags)


def _emit(handle: Tensor | None, event: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    outline, tensors, numbers = packets.pack(args, kwargs)
    torch.ops.dumpd.emit(handle, event, outline, tensors, numbers)


def _receive(handle: Tensor | None, event: int, outline: str, tensors: list[Tensor], numbers: list[int]) -> None:
    unpack = functools.partial(packets.unpack, outline, tensors, numbers)
    if handle is None:
        (name, value, dims), tags = unpack()
        dump_receivers[0](name, value, dims=dims, **tags)
    elif (tap := _taps.get(int(handle))) is not None and tap._around is not None:
        if event == _ENTER:
            tap._listener.enter(tap._module, unpack)
        else:
            tap._listener.leave(tap._module, lambda: unpack()[0][0])


def _emit_whole_batch(info: object, in_dims: object, *args: Any) -> tuple[None, None]:
    torch.ops.dumpd.emit(*args)
    return None, None
