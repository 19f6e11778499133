"""Tells a capture when any torch optimizer steps.

torch iterates over its hooks without a lock, so changing them from another thread could raise in the model's thread.
Only a thread that runs steps therefore adds or removes the hooks. With no listeners they do nothing.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

Listener = Callable[[Optimizer, bool], None]
"""Is given the optimizer, and whether it has stepped or is about to. It must not raise."""

_listeners: list[Listener] = []
handles: list[Any] = []
_installer: list[threading.Thread] = []
_graphs = {"stepped": False}


def stepped_in_a_graph() -> bool:
    """Whether a compiled optimizer has stepped since this was last asked.

    No listener is told of such a step, since leaving a graph raises with `fullgraph=True`.
    """
    has_stepped, _graphs["stepped"] = _graphs["stepped"], False
    return has_stepped


def listen(listener: Listener) -> None:
    if listener not in _listeners:
        _listeners.append(listener)
    if not handles:
        _graphs["stepped"] = False
        handles[:] = [register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after)]
        _installer[:] = [threading.current_thread()]


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    tidy_if_safe()


def tidy_if_safe() -> None:
    if threading.current_thread() in _installer:
        tidy()


def tidy() -> None:
    while handles and not _listeners:
        handles.pop().remove()


def _before(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _tell(optimizer, False)


def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _tell(optimizer, True)


def _tell(optimizer: Optimizer, has_stepped: bool) -> None:
    if not is_dynamo_compiling():
        for listener in list(_listeners):
            listener(optimizer, has_stepped)
    elif has_stepped:
        _graphs["stepped"] = True  # The compiled code repeats this each time that it runs.
