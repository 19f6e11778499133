"""Follows a run with plain hooks, so that what is expected of dumpd does not rest on dumpd."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch


@dataclass
class Event:
    maker: str
    """The module that returned these tensors, or that passed them to a child."""
    is_output: bool
    tensors: list
    step: int | None


def tensors_in(value):
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if torch.is_tensor(value) else []


def trace(model, run, step=lambda: None):
    """Every call's arguments and results, in order. A shared module goes by its first path, as in a capture."""
    events, running = [], [""]

    def note(is_output, value):
        events.append(Event(running[-1], is_output, [tensor.clone() for tensor in tensors_in(value)], step()))

    def enter(path, module, args, kwargs):
        note(False, (args, kwargs))
        running.append(path)

    def leave(module, args, output):
        note(True, output)
        running.pop()

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        run()
    return events


def first_to_differ(clean, changed):
    for one, other in zip(clean, changed, strict=False):
        if len(one.tensors) != len(other.tensors) or not all(map(torch.equal, one.tensors, other.tensors)):
            return one
    return None
