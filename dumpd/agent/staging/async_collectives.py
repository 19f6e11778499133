"""Takes the result of an asynchronous collective at the moment the model itself waits for it.

Copying sooner gives garbage, waiting in the hook would stall the model where it meant to run on, and copying
later could miss a change in place. So the tensor class's wait methods are wrapped while any result is awaited.
"""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dumpd.agent.runtime import torch_private

Reader = Callable[[Tensor | None], None]
"""Is given the filled buffer, or None if it cannot be had. It must not raise."""


class PendingCollective:
    """One collective's buffer, and everyone who wants the value of a view of it."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer: Tensor | None = buffer
        self._readers: list[tuple[Tensor, Reader]] = []
        # Every wait holds this lock. torch hands a pending collective to one waiter, and a second would return at once.
        self._waiting = threading.RLock()

    def after(self, wait: Callable[[], Any], *, filled: bool = True) -> Any:
        with self._waiting:
            try:
                result = wait()
            except BaseException:
                filled = False
                raise
            finally:
                for view, reader in _retire(self):
                    reader(view if filled else None)
                self._buffer = None
        return result

    def settle(self) -> None:
        """Reads a result that the model never used. The writer calls this once the step has ended."""
        # If the wait fails, the readers count their drops.
        with self._waiting, contextlib.suppress(Exception):
            buffer = self._buffer
            if buffer is None:
                return
            if buffer.is_cpu and torch_private.ANY_THREAD_CAN_WAIT:
                self.after(lambda: torch_private.wait_for_collective(buffer))
            else:
                self.after(lambda: None, filled=False)


_lock = threading.Lock()
_awaited: dict[int, PendingCollective] = {}
_originals: dict[str, Any] = {}


def when_waited(buffer: Tensor, reader: Reader) -> PendingCollective:
    with _lock:
        if not _awaited:
            _wrap_wait_methods()
        awaited = _awaited.setdefault(_key(buffer), PendingCollective(buffer))
        awaited._readers.append((buffer, reader))
    return awaited


def _key(buffer: Tensor) -> int:
    """Identifies a collective by its storage, since waiting on any view of the buffer completes it."""
    return buffer.untyped_storage().data_ptr()


def _retire(awaited: PendingCollective) -> list[tuple[Tensor, Reader]]:
    with _lock:
        for key in [key for key, value in _awaited.items() if value is awaited]:
            del _awaited[key]
        if not _awaited:
            _restore_wait_methods()
        readers, awaited._readers = awaited._readers, []
    return readers


def _wrap_wait_methods() -> None:
    def wrapped(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wait(collective: Any) -> Any:
            buffer, _ = torch_private.collective_state(collective)
            awaited = _awaited.get(_key(buffer)) if type(buffer) is Tensor else None
            return original(collective) if awaited is None else awaited.after(lambda: original(collective))

        return wait

    for name in torch_private.COLLECTIVE_WAIT_METHODS:
        _originals[name] = getattr(torch_private.collective_class(), name)
        setattr(torch_private.collective_class(), name, wrapped(_originals[name]))


def _restore_wait_methods() -> None:
    while _originals:
        setattr(torch_private.collective_class(), *_originals.popitem())


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _awaited.clear()
    _restore_wait_methods()


os.register_at_fork(after_in_child=_forget_after_fork)
