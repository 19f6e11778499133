"""Attaches dumpd to programs that do not know of it. An adapter for another engine needs only these three names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dumpd.agent.runtime.packing import EngineStep, Packing
    from dumpd.engines.adapter import Adapter

__all__ = ["Adapter", "EngineStep", "Packing"]


def __getattr__(name: str) -> Any:
    """Imports each name on first use, since every Python process under `dumpd run` imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("dumpd.engines.adapter" if name == "Adapter" else "dumpd.agent.runtime.packing"), name)
