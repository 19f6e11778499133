"""Routes a method or an attribute of one of torch's classes through dumpd, only while something listens."""

import abc
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Generic, TypeVar

from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime.interception import Call
from dumpd.agent.runtime.torch_private_frames import compiler_of_this_thread, never_compiled_alone, step_out
from dumpd.core.imports import when_imported

Listener = Callable[[Call, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the call to pass on, the instance and the arguments. The call takes the instance first."""
Reader = Callable[[Any, Any, FrameType], Any]
"""Takes the instance, the attribute's value and the frame that reads it. Returns the value that the frame gets."""

_Listener = TypeVar("_Listener")

_lock = threading.RLock()
# A forked child closes its sources at once. The forking thread holds the lock meanwhile, so that no other thread can.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _ClassPatch(abc.ABC, Generic[_Listener]):
    """Passes the uses of one name in a class through listeners, the newest first.

    It waits for the program to import the class's module, since importing it would take seconds.
    """

    def __init__(self, module: str, owner: str, name: str) -> None:
        self._module, self._owner, self._name = module, owner, name
        self._listeners: tuple[_Listener, ...] = ()
        self._class: Any = None
        self._wrapper: object = None
        self._own: object = None
        self._is_awaited = False

    def add(self, listener: _Listener) -> None:
        with _lock:
            if listener not in self._listeners:
                self._listeners += (listener,)
            if not self._is_awaited:
                self._is_awaited = True
                when_imported(self._module, self._find_class)
            self._update()

    def discard(self, listener: _Listener) -> None:
        with _lock:
            self._listeners = tuple(each for each in self._listeners if each != listener)
            self._update()

    def _find_class(self, module: object) -> None:
        with _lock:
            self._class = getattr(module, self._owner, None)
            self._update()

    def _update(self) -> None:
        if self._class is None:
            return
        if self._listeners and self._wrapper is None:
            self._own, self._wrapper = vars(self._class).get(self._name), self._wrap()
            setattr(self._class, self._name, self._wrapper)
        # If another library has wrapped the method since, dumpd's wrapper stays, and only passes calls on.
        elif not self._listeners and self._wrapper is not None and vars(self._class).get(self._name) is self._wrapper:
            self._wrapper = None
            if self._own is None:
                delattr(self._class, self._name)
            else:
                setattr(self._class, self._name, self._own)

    @abc.abstractmethod
    def _wrap(self) -> object: ...


class AttributePatch(_ClassPatch[Reader]):
    """Sees an attribute of the instances being read, and so reaches into closures that were made before the patch."""

    def _wrap(self) -> property:
        name = self._name

        @never_compiled_alone
        def read(instance: object) -> Any:
            if name not in vars(instance):
                raise AttributeError(name)
            value = vars(instance)[name]
            if not is_dynamo_compiling() and compiler_of_this_thread() is None:
                for listener in reversed(self._listeners):
                    value = listener(instance, value, sys._getframe(1))
            return value

        @never_compiled_alone
        def write(instance: object, value: Any) -> None:
            vars(instance)[name] = value

        return property(read, write)


class MethodPatch(_ClassPatch[Listener]):
    """Stands around each call of a method. Calls inside a compiled function count only with `in_compiled_code`."""

    def __init__(self, module: str, owner: str, name: str, *, in_compiled_code: bool = False) -> None:
        super().__init__(module, owner, name)
        self._in_compiled_code = in_compiled_code

    def through(self, call: Call, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `call` as if it were the method."""
        for listener in self._listeners:
            call = functools.partial(_through, listener, call)
        return call(instance, *args, **kwargs)

    def _through_packed(self, call: Call, instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.through(call, instance, *args, **kwargs)

    def _wrap(self) -> Call:
        plain = getattr(self._class, self._name)

        @functools.wraps(plain)
        @never_compiled_alone
        def wrapper(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return plain(instance, *args, **kwargs)
            if compiler_of_this_thread() is None:
                return self.through(plain, instance, *args, **kwargs)
            if self._in_compiled_code:  # Dynamo would compile the listeners.
                return step_out(self._through_packed, plain, instance, args, kwargs)
            return plain(instance, *args, **kwargs)

        return wrapper


def _through(listener: Listener, call: Call, instance: object, /, *args: Any, **kwargs: Any) -> Any:
    return listener(call, instance, args, kwargs)
