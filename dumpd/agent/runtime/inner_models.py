"""Finds the models inside a wrapper that run in its place, as when `generate()` goes past a PEFT model's `forward`."""

import inspect

from torch import nn
from torch.jit import ScriptModule

from dumpd.agent.runtime import torch_private


def inner_models_of(root: nn.Module) -> list[nn.Module]:
    """Outermost first. None lies inside compiled code, which would be compiled again if it met an interception."""
    found: list[nn.Module] = []
    outer = root
    while not _is_opaque(outer) and (inner := _wrapped_by(outer)) is not None and inner not in (root, *found):
        found.append(outer := inner)
    return [each for each in found if _has_forward(each) and not _is_opaque(each)]


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    """The child that generates text, or else the one that has all the weights."""
    if (wrapped := torch_private.wrapped_module(module)) is not None:
        return wrapped
    weighted = [child for _, child in torch_private.children(module) if _has_weights(child, recurse=True)]
    if len(generating := [child for child in weighted if _generates(child)]) == 1:
        return generating[0]
    # A wrapper that generates may have weights of its own, such as a soft prompt.
    is_alone = len(weighted) == 1 and (_generates(module) or not _has_weights(module, recurse=False))
    # A sequence's or a layer's own child is a part of it, and no model.
    is_a_model = is_alone and torch_private.children(weighted[0]) and not isinstance(module, nn.Sequential)
    return weighted[0] if is_a_model else None


def _has_weights(module: nn.Module, *, recurse: bool) -> bool:
    return next(nn.Module.named_parameters(module, recurse=recurse), None) is not None


def _generates(module: nn.Module) -> bool:
    inner = torch_private.wrapped_module(module)
    return hasattr(type(module), "generate") if inner is None else _generates(inner)


def _has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def _is_opaque(module: nn.Module) -> bool:
    return isinstance(module, ScriptModule) or torch_private.is_compiled(module)
