"""Finds the adapters of the engines that this process has imported, and asks them about a model."""

import functools
import logging
import os
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from typing import TYPE_CHECKING, Protocol, TypeVar

from dumpd.agent import BUILT_IN_ADAPTERS
from dumpd.agent.runtime.engine_modules import HiddenResidual, OpaqueOperator, Product

if TYPE_CHECKING:
    from torch import nn

ENTRY_POINT_GROUP = "dumpd.engines"

Answer = TypeVar("Answer")


class EngineAdapter(Protocol):
    """What the agent asks of an engine. `dumpd.engines.Adapter` implements it, and documents each member."""

    package: str
    fits: bool
    names_requests: bool
    attaches_itself: bool
    bookkeeping: Collection[str]

    def install(self) -> None: ...

    def parallel(self, model: "nn.Module | None") -> Mapping[str, tuple[int, int]] | None: ...

    def part_of_world(self) -> str | None: ...

    def layer_number(self, layer: "nn.Module") -> int | None: ...

    def is_compiled(self, module: "nn.Module") -> bool | None: ...

    def product_of(self, module: "nn.Module") -> Product | None: ...

    def operator_of(self, module: "nn.Module") -> OpaqueOperator | None: ...

    def residual_of(self, module: "nn.Module") -> HiddenResidual | None: ...

    def calls_forward_of(self, module: "nn.Module") -> bool | None: ...

    def is_idle(self) -> bool | None: ...

    def guarded(self) -> AbstractContextManager[None]: ...

    def give_up(self, reason: str) -> None: ...


logger = logging.getLogger("dumpd")
notices: list[str] = []
"""These say what the user should know of how dumpd attached to this process. They go to the log and to /state."""
waiting_patches: Callable[[], list[str]] = list
served: "weakref.WeakValueDictionary[str, nn.Module]" = weakref.WeakValueDictionary()
"""The model that each engine has said it serves, by the engine's package."""
run_in_graphs: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The models of which an engine has captured CUDA graphs."""

_lock = threading.RLock()
_loaded: dict[str, EngineAdapter | None] = {}


def notify(notice: str) -> None:
    if notice[:4000] not in notices and len(notices) < 16:
        notices.append(notice[:4000])
        logger.warning("dumpd: %s", notice)


def warnings(*, has_run: bool) -> list[str]:
    waiting = waiting_patches()[:8] if has_run else []
    unapplied = (
        f"The patch of {target} waits for a module that was not imported. Check its path." for target in waiting
    )
    return [*notices, *unapplied]


@functools.cache
def known() -> dict[str, str]:
    """Maps each engine's package to its adapter's class.

    Adapters from entry points come first, and replace a built-in one of the same name.
    """
    added = {entry.name: entry.value for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return added | {package: path for package, path in BUILT_IN_ADAPTERS.items() if package not in added}


def load(package: str) -> EngineAdapter | None:
    with _lock:
        if package not in _loaded:
            _loaded[package] = None
            try:
                adapter = pkgutil.resolve_name(known()[package])(package)
            except Exception as error:
                notify(f"The adapter {known()[package]} cannot be loaded ({error!r}), so capture is plain. Mend it.")
            else:
                _loaded[package] = adapter
                with adapter.guarded():
                    adapter.install()
        return _loaded[package]


def active() -> list[EngineAdapter]:
    adapters = [load(package) for package in known() if package in sys.modules]
    return [adapter for adapter in adapters if adapter is not None and adapter.fits]


def ask(question: Callable[[EngineAdapter], Answer | None], among: list[EngineAdapter] | None = None) -> Answer | None:
    """Asks each adapter in turn, and returns the first answer that is not None."""
    for adapter in active() if among is None else among:
        with adapter.guarded():
            if (answer := question(adapter)) is not None:
                return answer
    return None


def engine_of(modules: "Sequence[nn.Module]") -> str:
    """Names the engine that serves a model, or else the one that defines its outermost part. The root comes first."""
    serving = (package for package, model in list(served.items()) if modules and model is modules[0])
    defining = (kind.__module__.partition(".")[0] for module in modules for kind in type(module).__mro__)
    return next(serving, None) or next((each for each in defining if each in known() and each != "torch"), "torch")


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
