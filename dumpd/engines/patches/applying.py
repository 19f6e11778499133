"""Patches each target once the program has imported it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType

from dumpd.core.errors import DumpdError
from dumpd.core.imports import when_imported
from dumpd.engines.patches.patch_file import Patch
from dumpd.engines.patches.recompiling import replace_code
from dumpd.engines.patches.targets import find_function

_applied: dict[FunctionType, tuple[CodeType, list[Patch]]] = {}
_lock = threading.RLock()


class Patcher:
    """Applies patches as their modules are imported.

    It never raises, and calls `report` for each patch that it refuses.
    """

    def __init__(self, patches: Sequence[Patch], report: Callable[[str], None]) -> None:
        self._report = report
        self._waiting = dict(enumerate(patches))
        for number, patch in enumerate(patches):
            # Every prefix is tried, since only the import shows where the module's name ends and the class's begins.
            module_name = patch.target
            while module_name := module_name.rpartition(".")[0]:
                when_imported(module_name, functools.partial(self._try, number, module_name))

    def waiting(self) -> list[str]:
        """Lists the targets that are neither patched nor refused, since their module has not been imported."""
        return list(dict.fromkeys(patch.target for patch in self._waiting.copy().values()))

    def _try(self, number: int, module_name: str, module: ModuleType) -> None:
        with _lock:
            if (patch := self._waiting.get(number)) is None:
                return
            try:
                if (function := find_function(module, module_name, patch.target)) is None:
                    return
                _apply(function, patch)
            except Exception as error:
                reason = error if isinstance(error, DumpdError) else f"Applying it failed with {error!r}."
                with contextlib.suppress(Exception):
                    self._report(f"The patch of {patch.target} is refused. {reason}")
            del self._waiting[number]


def _apply(function: FunctionType, patch: Patch) -> None:
    """A second patch of one function sees the lines of the first. One that is given again changes nothing."""
    original, earlier = _applied.get(function, (function.__code__, []))
    if patch not in earlier:
        replace_code(function, original, [*earlier, patch])
        _applied[function] = original, [*earlier, patch]
