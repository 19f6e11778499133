"""Runs a function once a module has been imported, without importing it.

Every Python process under `dumpd run` loads this file, so it imports nothing that takes time.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back once the module has been imported, or at once if it has been.

    The import raises whatever the callback raises.
    """
    module = sys.modules.get(name)
    if module is not None and not _is_still_running(module):
        callback(module)
        return
    _waiting.setdefault(name, []).append(callback)
    if module is not None:
        _notice_its_end(name, module)
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _is_still_running(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True


def _notice_its_end(name: str, module: ModuleType) -> None:
    """Waits for a module that is still being imported. Python clears a flag on its spec when it has run."""
    spec: Any = module.__spec__
    plain: Any = type(spec)

    def set_attribute(self: object, attribute: str, value: object) -> None:
        plain.__setattr__(self, attribute, value)
        if attribute == "_initializing":
            self.__class__ = plain
            _finished(name)

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})


def _finished(name: str) -> None:
    if name in sys.modules:  # A module whose import failed has been removed.
        for callback in _waiting.pop(name, ()):
            callback(sys.modules[name])


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None, /) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        # Only later finders are asked, since an earlier one that works like this one would ask this one again.
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's own loader, until that module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._own: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._own
        self._own.exec_module(module)
        _finished(self._spec.name)
