"""The way in for `dumpd run`, a pod's environment and the engines' plugins.

It waits for torch or an engine to be imported, so that other Python processes pay nothing.
"""

import os
from types import ModuleType

from dumpd.agent import BUILT_IN_ADAPTERS
from dumpd.core.imports import when_imported
from dumpd.engines.opt_in import GRAPHS_VARIABLE, PATCHES_VARIABLE, is_asked_for

_done: set[str] = set()


def start_if_asked() -> None:
    if is_asked_for() and _is_first_time("waiting"):
        for package in BUILT_IN_ADAPTERS:
            when_imported(package, _prepare)
        when_imported("uvicorn.config", lambda module: _announce_before(module.Config, "load"))
        when_imported("socketserver", lambda module: _announce_before(module.BaseServer, "serve_forever"))


def _announce_before(server: type, name: str) -> None:
    """A front end has no model, and so no agent that could say that it hangs."""
    import contextlib
    import functools

    @functools.wraps(original := getattr(server, name))
    def announced(*args: object, **kwargs: object) -> object:
        with contextlib.suppress(Exception):  # It would keep the server from starting.
            from dumpd.agent.control.probes import front_ends

            front_ends.announce()
        return original(*args, **kwargs)

    setattr(server, name, announced)


def _patch(path: str) -> None:
    from pathlib import Path

    from dumpd.agent.runtime import adapters
    from dumpd.engines.patches import Patcher, read_patches

    try:
        patcher = Patcher(read_patches(Path(path)), adapters.notify)
    except Exception as error:
        adapters.notify(f"No patch is applied. {error}")
    else:
        adapters.waiting_patches = patcher.waiting


def _keep_graphs() -> None:
    """A program may make a graph's object before dumpd has found its model."""
    from dumpd.agent.sources.cuda_graphs import patches
    from dumpd.core.environment import read_environment

    if read_environment().graphs:
        patches.install()


def _is_first_time(deed: str) -> bool:
    is_first = deed not in _done
    _done.add(deed)
    return is_first


def _prepare(module: ModuleType) -> None:
    from dumpd.agent.runtime import adapters

    def load_adapter(package: ModuleType) -> None:
        adapters.load(package.__name__)

    try:
        if is_asked_for() and _is_first_time("adapters"):
            for package in adapters.known():
                when_imported(package, load_adapter)
            if patches := os.environ.get(PATCHES_VARIABLE):
                _patch(patches)
        if is_asked_for() and module.__name__ == "torch":
            from dumpd.engines import discovery

            discovery.watch()
            if os.environ.get(GRAPHS_VARIABLE):
                _keep_graphs()
    except Exception as error:  # It would fail the program's import.
        adapters.notify(f"dumpd cannot attach to this process: {error!r}.")
