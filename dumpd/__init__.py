"""Dump tensors from a live multi-rank PyTorch model and find where two runs diverge."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dumpd.agent.control.agent import attach
    from dumpd.agent.control.record import record
    from dumpd.agent.runtime.tags import context
    from dumpd.agent.sources.dump import dump, step
    from dumpd.core.errors import DumpdError
    from dumpd.library.comparing import compare
    from dumpd.library.references import load
    from dumpd_client import AsyncDumpClient, DumpClient

__all__ = [
    "AsyncDumpClient",
    "DumpClient",
    "DumpdError",
    "attach",
    "compare",
    "context",
    "dump",
    "load",
    "record",
    "step",
]

# Resolved on first use, so that `import dumpd` loads neither torch nor a web stack.
_HOMES = {
    "AsyncDumpClient": "dumpd_client",
    "DumpClient": "dumpd_client",
    "DumpdError": "dumpd.core.errors",
    "attach": "dumpd.agent.control.agent",
    "compare": "dumpd.library.comparing",
    "context": "dumpd.agent.runtime.tags",
    "dump": "dumpd.agent.sources.dump",
    "load": "dumpd.library.references",
    "record": "dumpd.agent.control.record",
    "step": "dumpd.agent.sources.dump",
    "__version__": "dumpd_client._version",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("dumpd.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'dumpd' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return list(_HOMES)
