"""Routes a method of one of torch's classes through dumpd, only while something listens."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime.interception import Call
from dumpd.core.imports import when_imported

Listener = Callable[[Call, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the call to pass on, the instance and the arguments. The call takes the instance first."""

_lock = threading.RLock()
# A forked child closes its sources at once. The forking thread holds the lock meanwhile, so that no other thread can.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class MethodPatch:
    """Passes one method's calls through listeners, the newest first.

    It waits for the program to import the class's module, since importing it would take seconds.
    """

    def __init__(self, module: str, owner: str, method: str) -> None:
        self._module, self._owner, self._method = module, owner, method
        self._listeners: tuple[Listener, ...] = ()
        self._class: Any = None
        self._wrapper: Call | None = None
        self._own: Call | None = None
        self._is_awaited = False

    def add(self, listener: Listener) -> None:
        with _lock:
            if listener not in self._listeners:
                self._listeners += (listener,)
            if not self._is_awaited:
                self._is_awaited = True
                when_imported(self._module, self._find_class)
            self._update()

    def discard(self, listener: Listener) -> None:
        with _lock:
            self._listeners = tuple(each for each in self._listeners if each != listener)
            self._update()

    def through(self, call: Call, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `call` as if it were the method."""
        for listener in () if is_dynamo_compiling() else self._listeners:
            call = functools.partial(_through, listener, call)
        return call(instance, *args, **kwargs)

    def _find_class(self, module: object) -> None:
        with _lock:
            self._class = getattr(module, self._owner, None)
            self._update()

    def _update(self) -> None:
        if self._class is None:
            return
        if self._listeners and self._wrapper is None:
            self._own, self._wrapper = vars(self._class).get(self._method), self._wrap()
            setattr(self._class, self._method, self._wrapper)
        # If another library has wrapped the method since, dumpd's wrapper stays, and only passes calls on.
        elif not self._listeners and self._wrapper is not None and vars(self._class).get(self._method) is self._wrapper:
            self._wrapper = None
            if self._own is None:
                delattr(self._class, self._method)
            else:
                setattr(self._class, self._method, self._own)

    def _wrap(self) -> Call:
        plain = getattr(self._class, self._method)

        @functools.wraps(plain)
        def wrapper(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            return self.through(plain, instance, *args, **kwargs)

        return wrapper


def _through(listener: Listener, call: Call, instance: object, /, *args: Any, **kwargs: Any) -> Any:
    return listener(call, instance, args, kwargs)
