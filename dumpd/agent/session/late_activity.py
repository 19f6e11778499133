"""Counts what a step does after dumpd has taken it for over.

Only its thread's next forward pass proves that a step has ended, and a capture cannot wait for that.
"""

import functools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer

from dumpd.agent.runtime import optimizers
from dumpd.agent.runtime.interception import Call, CallInterception
from dumpd.agent.runtime.sites import Site


class LateActivity:
    """Watches for what a finished capture's steps may still do, and reports the first such loss."""

    def __init__(self, on_first: Callable[[], None]) -> None:
        self.problem: str | None = None
        self.is_watching = True
        self._on_first = on_first
        self._weights: set[int] = set()
        self._hooks: list[weakref.ref[CallInterception]] = []
        self.noted_at = 0.0

    def note(self, what: str) -> None:
        if self.is_watching and self.problem is None:
            self.problem = f"{what} came after its step had been closed as idle, and was lost. Capture again."
            self.noted_at = time.monotonic()
            self._on_first()

    def expect_optimizer(self, weights: set[int]) -> None:
        """Takes the ids of the weights whose gradients no optimizer has used. A new step passes an empty set."""
        self._weights = weights
        if weights and optimizers.handles:
            optimizers.listen(self._on_optimizer)

    def expect_calls(self, sites: Iterable[Site], is_late: Callable[[str], bool]) -> None:
        """Hooks the modules that a step has yet to call. It holds the hooks weakly, since they hold modules."""

        def note_call(path: str, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if is_late(path):
                self.note(f"a call of {path[:200]}")
            return call(*args, **kwargs)

        hooks = (CallInterception(site.module, functools.partial(note_call, site.info.path)) for site in sites)
        self._hooks = list(map(weakref.ref, hooks))

    def stop(self) -> None:
        self.is_watching = False
        self.remove_hooks()

    def remove_hooks(self) -> None:
        optimizers.stop_listening(self._on_optimizer)
        while self._hooks:
            if (hook := self._hooks.pop()()) is not None:
                hook.remove()

    def _on_optimizer(self, optimizer: Optimizer, has_stepped: bool) -> None:
        if self._weights and any(
            id(each) in self._weights for group in optimizer.param_groups for each in group["params"]
        ):
            self.note("the optimizer's step")
