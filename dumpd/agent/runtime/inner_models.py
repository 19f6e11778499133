"""Finds the models inside a wrapper that run in its place, as when `generate()` goes past a PEFT model's `forward`."""

import dis
import inspect

from torch import nn
from torch.jit import ScriptModule

from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime.bytecode import loops_around
from dumpd.agent.runtime.module_state import tensors_of


def inner_models_of(root: nn.Module) -> list[nn.Module]:
    """Outermost first. None lies inside compiled code, which would be compiled again if it met an interception."""
    found = [root]
    for outer in found:
        found += [] if _is_opaque(outer) else [inner for inner in _wrapped_by(outer) if inner not in found]
    return [each for each in found[1:] if _has_forward(each) and not _is_opaque(each)]


def _wrapped_by(module: nn.Module) -> list[nn.Module]:
    if (wrapped := torch_private.wrapped_module(module)) is not None:
        return [wrapped]
    weighted = {name: child for name, child in torch_private.children(module) if _has_weights(child, recurse=True)}
    if generating := [child for child in weighted.values() if _generates(child)]:
        return generating
    # A sequence's child, or one without children, is a layer and no model.
    models = {name: child for name, child in weighted.items() if torch_private.children(child)}
    if isinstance(module, nn.Sequential) or not models:
        return []
    # A wrapper may have weights of its own, such as a soft prompt or a temperature.
    if len(weighted) == 1:
        return [*models.values()]
    if in_the_loop := _used_in_the_loop_of_generate(module, set(models)):
        return [models[name] for name in in_the_loop]
    readers = [child for child in weighted.values() if any(isinstance(each, nn.Embedding) for each in child.modules())]
    if len(readers) > 1:  # An encoder reads tokens too, but it has no head, and runs ahead of a `forward`.
        is_always_bypassed = not (_has_forward(module) or isinstance(module, nn.ModuleList))
        speakers = [child for child in readers if _has_a_head(child)]
        return speakers or [child for child in readers if is_always_bypassed and child in models.values()]
    if not readers or readers[0] not in models.values():
        return []
    is_plain = all(_predicts_tokens(child, readers[0]) for child in weighted.values() if child is not readers[0])
    return [] if is_plain else readers


def _predicts_tokens(head: nn.Module, body: nn.Module) -> bool:
    """A body with only such a head is one language model, and not a model inside a wrapper."""
    tables = {held.shape for each in body.modules() if "Embedding" in type(each).__name__ for held in tensors_of(each)}
    return any(held.shape in tables for each in head.modules() for held in tensors_of(each))


def _has_a_head(model: nn.Module) -> bool:
    """Whether it turns its states back into tokens. Its largest table is taken for the vocabulary's."""
    shapes = [(isinstance(each, nn.Embedding), held.shape) for each in model.modules() for held in tensors_of(each)]
    return (False, max((shape for is_table, shape in shapes if is_table), default=None)) in shapes


def _used_in_the_loop_of_generate(module: nn.Module, names: set[str]) -> list[str]:
    """An encoder, which runs once ahead of that loop, takes no steps."""
    generate = inspect.getattr_static(type(module), "generate", None)
    if not inspect.isfunction(generate) or (code := getattr(inspect.unwrap(generate), "__code__", None)) is None:
        return []
    loads = dis.get_instructions(code) if names.intersection(code.co_names) else ()
    uses = (each for each in loads if each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in names)
    return sorted({each.argval for each in uses if loops_around(code, each.offset)})


def _has_weights(module: nn.Module, *, recurse: bool) -> bool:
    return next(nn.Module.named_parameters(module, recurse=recurse), None) is not None


def _generates(module: nn.Module) -> bool:
    inner = torch_private.wrapped_module(module)
    return hasattr(type(module), "generate") if inner is None else _generates(inner)


def _has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def _is_opaque(module: nn.Module) -> bool:
    is_compiled = torch_private.is_compiled(module) or adapters.ask(lambda engine: engine.is_compiled(module))
    return isinstance(module, ScriptModule) or bool(is_compiled)
