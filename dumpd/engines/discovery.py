"""Finds a plain program's model: the largest that it calls, or puts into training or evaluation mode.

`Module.__call__` and `Module.train` are watched only until things have settled, and never during a model's own call.
"""

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from dumpd.agent.runtime import adapters, torch_private
from dumpd.engines.opt_in import is_asked_for

_SETTLED_CALLS = 16
"""After this many calls of models, with the chosen one running, the watch ends until another module is built."""
_WATCHES = 8
"""The watch starts this many times at most, since a model may build modules in every forward pass."""
_CALLS_TO_TAKE_OVER = 3
"""A model replaces a chosen one that has never run after this many calls. A single call is not enough, since it may be
an encoder's, ahead of the whole model."""

_plain = {"__call__": nn.Module.__call__, "train": nn.Module.train}


class _Search:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.is_wanted = True
        self.is_watching = False
        self.calls_left = _SETTLED_CALLS
        self.watches_left = _WATCHES
        self.chosen: weakref.ref[nn.Module] | None = None
        self.has_run = False
        # These go by id, since a module need not be hashable.
        self.calls: dict[int, int] = {}
        self.of_other_classes: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def consider(self, model: nn.Module, *, is_called: bool) -> None:
        from dumpd.agent.session.tracker import trackers_of

        if id(model) in self.of_other_classes:
            return
        chosen = self.chosen() if self.chosen else None
        if chosen is not None and (chosen is model or _merely_wraps(model, chosen)):
            self.has_run |= is_called
            return
        calls = self.calls[id(model)] = self.calls.get(id(model), 0) + is_called
        wanted, name = _wanted_class(), type(torch_private.unwrapped(model)).__name__
        if wanted and not _is_of_class(model, wanted):
            if (part := next((each for each in model.modules() if _is_of_class(each, wanted)), None)) is not None:
                self.consider(part, is_called=is_called)
            elif is_called:
                self.of_other_classes[id(model)] = model
                if chosen is None and _size(model):
                    adapters.notify(f"This process runs a {name}, and the model class asked for is {wanted!r}.")
        elif not (wanted or _size(model)):
            return
        elif chosen is None or self._outranks(model, chosen, calls):
            if not (chosen is not None and any(tracker.captures.active for tracker in trackers_of(chosen))):
                self._choose(model, chosen, is_called)
        elif is_called and self.has_run and not _holds(chosen, model):
            _note_other(chosen, model)

    def _outranks(self, model: nn.Module, chosen: nn.Module, calls: int) -> bool:
        size, chosen_size = _size(model), _size(chosen)
        if not calls:
            return size > chosen_size and not self.has_run
        if size > chosen_size or _holds(model, chosen):
            return True
        return not self.has_run and (
            calls >= _CALLS_TO_TAKE_OVER or (size == chosen_size and not _holds(chosen, model))
        )

    def _choose(self, model: nn.Module, former: nn.Module | None, is_called: bool) -> None:
        for adapter in adapters.active():
            if adapter.attaches_itself and type(model).__module__.partition(".")[0] == adapter.package:
                adapter.give_up("it loaded its model in a way that the adapter does not know")
        if former is not None and self.has_run and not _holds(model, former):
            _note_other(model, former)
        self.chosen, self.has_run, self.calls_left = weakref.ref(model), is_called, _SETTLED_CALLS
        self.is_wanted = attach(model)


_search = _Search()
_training = threading.local()


def watch() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_module)
    _set_watch()


def stop_searching() -> None:
    _search.is_wanted = False
    _set_watch()


def resume() -> None:
    from dumpd.agent.session.tracker import trackers

    _search.is_wanted = not trackers
    _set_watch()


def attach(model: nn.Module, *, only_engine_steps: bool = False) -> bool:
    """Attaches to the model. Returns False if the program has called `attach` itself."""
    from dumpd.agent.control.agent import attach_found

    return attach_found(model, only_engine_steps=only_engine_steps)


def _set_watch(*, is_paused: bool = False) -> None:
    is_on = _search.is_wanted and _search.calls_left > 0 and not is_paused and is_asked_for()
    # The watcher checks this flag, since a library that has wrapped it keeps calling it after it is removed.
    _search.is_watching = is_on
    for name, watcher in (("__call__", _watched_call), ("train", _watched_train)):
        now, wanted = (_plain[name], watcher) if is_on else (watcher, _plain[name])
        if vars(nn.Module)[name] is now:  # Otherwise it is already as wanted, or a tracer has patched it for a while.
            setattr(nn.Module, name, wanted)


def _consider(model: nn.Module, *, is_called: bool) -> None:
    with _search.lock:
        try:
            if _search.is_wanted and (inspect.getattr_static(model, "forward") is not nn.Module.forward):
                _search.consider(model, is_called=is_called)
        except Exception as error:
            _search.is_wanted = False
            adapters.notify(f"dumpd cannot attach to this process: {error}")
        _search.calls_left -= is_called and _search.has_run


def _watched_call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or not _search.is_watching or torch_private.is_in_compiled_region():
        return _plain["__call__"](self, *args, **kwargs)
    if _is_a_transform(self):
        return _plain["__call__"](self, *args, **kwargs)
    _consider(_outermost_running(self, sys._getframe(1)), is_called=True)
    # The watch pauses, so that the model runs and is compiled just as it would be without dumpd.
    _set_watch(is_paused=True)
    try:
        return _plain["__call__"](self, *args, **kwargs)
    finally:
        _set_watch()


def _watched_train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or getattr(_training, "is_inside", False):
        return _plain["train"](self, *args, **kwargs)
    _training.is_inside = True
    try:
        return _plain["train"](self, *args, **kwargs)
    finally:
        _training.is_inside = False
        _consider(self, is_called=False)


def _on_new_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not is_dynamo_compiling() and _search.calls_left <= 0 < _search.watches_left:
        _search.calls_left, _search.watches_left = _SETTLED_CALLS, _search.watches_left - 1
        _set_watch()


def _outermost_running(module: nn.Module, frame: FrameType | None) -> nn.Module:
    """Finds the outermost module on the stack, since an engine may call its root's `forward` directly."""
    while frame is not None:
        if frame.f_code.co_name == "forward" and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            module = owner
        frame = frame.f_back
    return module


def _note_other(chosen: nn.Module, other: nn.Module) -> None:
    names = [type(torch_private.unwrapped(each)).__name__ for each in (chosen, other)]
    remedy = "Call dumpd.attach on" if names[0] == names[1] else "--model-class or DUMPD_MODEL_CLASS picks"
    adapters.notify(f"dumpd is attached to a {names[0]}, and this process also runs a {names[1]}. {remedy} that one.")


@functools.cache
def _wanted_class() -> str | None:
    from dumpd.core.environment import read_environment

    return read_environment().model_class


def _weights(model: nn.Module) -> Iterator[nn.Parameter]:
    """Lists the weights without calling `parameters`, a name that a model may have given another meaning."""
    return (weight for _, weight in nn.Module.named_parameters(model))


def _is_a_transform(module: nn.Module) -> bool:
    """Whether the module has no weights, and so is no model.

    A data loader calls such modules constantly, so this must be quick.
    """
    try:
        wanted = _wanted_class()
        is_asked = wanted and any(_is_of_class(each, wanted) for each in module.modules())
        return not is_asked and next(_weights(module), None) is None
    except Exception:  # `_consider` meets the same fault, and reports it.
        return False


def _size(model: nn.Module) -> int:
    return sum(weight.numel() for weight in _weights(model) if not nn.parameter.is_lazy(weight))


def _holds(whole: nn.Module, part: nn.Module) -> bool:
    return any(each is part for each in whole.modules())


def _merely_wraps(model: nn.Module, inner: nn.Module) -> bool:
    """Whether `model` only wraps `inner`, as DDP does.

    A compiled wrapper does not count, since it hides the calls of what it wraps.
    """
    wrapped = None if torch_private.is_compiled(model) else torch_private.wrapped_module(model)
    return wrapped is not None and (wrapped is inner or _merely_wraps(wrapped, inner))


def _is_of_class(model: nn.Module, name: str) -> bool:
    bases = type(torch_private.unwrapped(model)).__mro__
    return any(name in (base.__name__, f"{base.__module__}.{base.__qualname__}") for base in bases)
