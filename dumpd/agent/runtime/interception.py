"""Stands between a module and its callers, and leaves no trace when removed."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.torch_private import is_tracing
from dumpd.agent.runtime.torch_private_frames import compiler_of_this_thread, never_compiled_alone, step_out

Call = Callable[..., Any]
Around = Callable[[Call, tuple[Any, ...], dict[str, Any]], Any]


class Interception:
    """Routes calls through `around(call, args, kwargs)`. Several can be stacked, and removed in any order."""

    def __init__(self, module: Any, attribute: str, default: Call, around: Around, *copiers: str) -> None:
        """`copiers` name the methods that copy the module.

        They are wrapped too, so that a copy does not get this interception, which would call the original.
        """
        self._module = module
        self._attribute = attribute
        self._default = default
        self._inner: Call = vars(module).get(attribute) or default
        self.__wrapped__: Call = getattr(module, attribute) or default
        self._around: Around | None = around
        self._guards = [
            Interception(module, name, getattr(type(module), name).__get__(module), _copy_without_interceptions)
            for name in copiers
            if hasattr(type(module), name)
        ]
        vars(module)[attribute] = self

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (around := self._around) is None or is_tracing():
            return self._inner(*args, **kwargs)
        if compiler_of_this_thread() is None:
            return around(self._inner, args, kwargs)
        return step_out(around, self._inner, args, kwargs)

    def remove(self) -> None:
        # Another library may have wrapped this object since. It then stays, and only passes calls on.
        self._around = None
        self.lift()
        for guard in self._guards:
            guard.remove()

    def lift(self) -> bool:
        """Takes it off for a while, unless another library has wrapped it. Returns whether `lower` must follow."""
        attributes = vars(self._module)
        if (outer := attributes.get(self._attribute)) is self:
            self._uncover(attributes)
            return True
        while isinstance(outer, Interception):
            if outer._inner is self:
                outer._inner = outer._default if self._inner is self._default else self._inner
                return True
            outer = outer._inner
        return False

    def lower(self) -> None:
        """Goes around whatever is there now, since the program may have set the attribute meanwhile."""
        if self._around is not None:
            self._inner = vars(self._module).get(self._attribute) or self._default
            vars(self._module)[self._attribute] = self

    def _uncover(self, attributes: dict[str, Any]) -> None:
        if self._inner is self._default:
            del attributes[self._attribute]
        else:
            attributes[self._attribute] = self._inner

    # Some classes copy their attributes by their own means. These two methods keep dumpd out of such copies, since a
    # pickle must load without it.
    def __deepcopy__(self, memo: dict[int, Any]) -> Call:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.__wrapped__,)


def _copy_without_interceptions(copier: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _stripped(copier(*args, **kwargs))


def _stripped(copied: Any) -> Any:
    if type(copied) is tuple:
        return tuple(map(_stripped, copied))
    if type(copied) is dict:
        copied = dict(copied)  # The copier may have returned the module's own `__dict__`, which must not change.
    attributes = vars(copied) if isinstance(copied, nn.Module) else copied
    for name in list(attributes) if type(attributes) is dict else ():
        while isinstance(found := attributes.get(name), Interception) and found._attribute == name:
            found._uncover(attributes)
    return copied


class CallInterception(Interception):
    """Sees `module(...)` as the caller does: before any pre-hook, and after every hook."""

    def __init__(self, module: nn.Module, around: Around) -> None:
        plain = torch_private.plain_call(module)
        super().__init__(module, torch_private.CALL_ATTRIBUTE, plain, around, torch_private.REPLICATE_METHOD)


class ForwardInterception(Interception):
    """Sees `module.forward(...)` too, which engines call directly. To introspection it is the method it replaces."""

    def __init__(self, module: nn.Module, around: Around) -> None:
        # The class's `forward` is looked up on each call, so that a later patch of the class still takes effect.
        is_method = inspect.isfunction(inspect.getattr_static(type(module), "forward", None))
        default = self._class_forward if is_method else module.forward
        pickler = "__getstate__" if type(module).__reduce__ is object.__reduce__ else "__reduce__"
        super().__init__(module, "forward", default, around, torch_private.REPLICATE_METHOD, pickler)
        self.__doc__ = self.__wrapped__.__doc__

    @never_compiled_alone
    def _class_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return type(self._module).forward(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # If this claimed to be a method while Dynamo looks, earlier releases would fail to trace `__call__`.
        return type(self) if torch_private.is_dynamo_at_work() else self.__wrapped__.__class__
