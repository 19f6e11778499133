"""Takes a call of `torch.compile(model)` for a call of the model, whose own `forward` then runs inside a graph."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.interception import Around, Call, Interception
from dumpd.agent.runtime.torch_private_compiler import WRAPPER_CALLS
from dumpd.agent.session.tracker import Tracker


class CompiledWrappers:
    """Hides dumpd from the compiled code meanwhile, since that is compiled again if it meets an interception."""

    def __init__(self, tracker: Tracker, interceptions: Sequence[Interception], around_root: Around) -> None:
        self._tracker, self._around_root = tracker, around_root
        self._interceptions = list(map(weakref.ref, interceptions))  # They hold the model.
        self._lock = threading.Lock()
        self._callers = 0
        self._lifted: list[Interception] = []
        WRAPPER_CALLS.add(self._around_wrapper)

    def remove(self) -> None:
        WRAPPER_CALLS.discard(self._around_wrapper)

    def note_call(self, *, is_compiled: bool) -> None:
        tracker = self._tracker
        if tracker.is_called_compiled != is_compiled:
            with tracker.captures.lock:
                tracker.is_called_compiled = is_compiled
                tracker.captures.update_hooks()

    def _around_wrapper(self, call: Call, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        model = torch_private.wrapped_module(wrapper)
        if model is None or model is not tracker.model() or tracker.is_tapped or tracker.thread.is_in_pass:
            return call(wrapper, *args, **kwargs)
        self.note_call(is_compiled=True)
        self._count_caller(1)
        try:
            return self._around_root(functools.partial(call, wrapper), args, kwargs)
        finally:
            self._count_caller(-1)

    def _count_caller(self, change: int) -> None:
        with self._lock:
            if not self._callers:
                self._lifted = [each for ref in self._interceptions if (each := ref()) is not None and each.lift()]
            self._callers += change
            while not self._callers and self._lifted:
                self._lifted.pop().lower()
