"""Follows the calls of a model whose own `forward` runs inside a graph."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.interception import Around, Call, Interception
from dumpd.agent.runtime.torch_private_compiler import WRAPPER_CALLS
from dumpd.agent.session.tracker import Tracker

_BOTH_WAYS = "other threads called the model compiled while this step ran eagerly, or the reverse. Capture again."


class CompiledWrappers:
    """Hides dumpd from the compiled code meanwhile, since that is compiled again if it meets an interception."""

    def __init__(
        self, tracker: Tracker, root: Interception, inner: Sequence[Interception], around_root: Around
    ) -> None:
        self._tracker, self._around_root = tracker, around_root
        self._root, self._inner = _Lifted([root]), _Lifted(inner)
        WRAPPER_CALLS.add(self._around_wrapper)

    def remove(self) -> None:
        WRAPPER_CALLS.discard(self._around_wrapper)

    def note_call(self, *, is_compiled: bool) -> None:
        tracker = self._tracker
        if tracker.is_called_compiled != is_compiled:
            with tracker.captures.lock:
                tracker.is_called_compiled = is_compiled
                for capture in (each for each in tracker.captures.active if not each.settings.eager):
                    for step in (each for each in capture.open_steps if each.holds):  # Their hooks come or go.
                        step.note_problem(_BOTH_WAYS)
                tracker.captures.update_hooks()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        with self._root, self._inner:
            yield

    def around_compiled_root(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.note_call(is_compiled=True)
        with self._inner:
            return self._around_root(call, args, kwargs)

    def _around_wrapper(self, call: Call, wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dynamo may trace the whole call of what `torch.compile(model)` wraps, so the wrapper's stands for it."""
        tracker = self._tracker
        model = torch_private.wrapped_module(wrapper)
        if model is None or model is not tracker.model() or tracker.is_tapped or tracker.thread.is_in_pass:
            return call(wrapper, *args, **kwargs)
        with self._root:
            return self.around_compiled_root(functools.partial(call, wrapper), args, kwargs)


class _Lifted:
    """Keeps interceptions off while any thread is inside."""

    def __init__(self, interceptions: Sequence[Interception]) -> None:
        self._interceptions = list(map(weakref.ref, interceptions))  # They hold the model.
        self._lock = threading.Lock()
        self._callers = 0
        self._lifted: list[Interception] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._lifted = [each for ref in self._interceptions if (each := ref()) is not None and each.lift()]
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            while not self._callers and self._lifted:
                self._lifted.pop().lower()
