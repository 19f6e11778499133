"""Lists the modules of a model at which tensors can be captured."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime.engine_modules import OpaqueOperator
from dumpd.agent.runtime.module_state import can_be_called
from dumpd.agent.runtime.plain_data import plain_text
from dumpd.core.errors import InvalidValueError
from dumpd.core.phrases import EAGER
from dumpd.store.format.records import ModuleInfo

HOW_TO_SEE_COMPILED = f"Set {EAGER} to run the captured steps eagerly, or attach with compiled=True before compiling"
IN_COMPILED_CODE = f"they run inside compiled code. {HOW_TO_SEE_COMPILED}"


@dataclass(frozen=True, eq=False)
class Site:
    """One module of the model, with its path and what is known of its `forward`."""

    module: nn.Module
    """The outermost wrapper, which is what the parent calls."""
    info: ModuleInfo
    parameters: tuple[str, ...]
    """The names of `forward`'s positional parameters."""
    keywords: tuple[str, ...]
    obstacle: str | None
    """Why no hook can see calls of this module, if so."""
    is_compiled: bool
    """Whether its own code runs compiled."""
    is_called_by_forward: bool
    """Whether its caller may go past `__call__`."""
    is_in_operator: bool
    """Whether one of the engine's operators calls it."""

    @functools.cached_property
    def prefix(self) -> str:
        return f"{self.info.path}." if self.info.path else ""

    def keyword_of(self, key: int | str | None) -> str | None:
        """Gives the name of the parameter at a position, if it has one."""
        return self.parameters[key] if type(key) is int and key < len(self.parameters) else None

    def names_of(self, key: int | str | None) -> tuple[str, str | None]:
        """Gives the name and the alias of the argument at a position or keyword, or of the result for None."""
        keyword = self.keyword_of(key)
        name = f"{self.prefix}output" if key is None else f"{self.prefix}input.{key}"
        return name, keyword and f"{self.prefix}input.{keyword}"

    def own_weights(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Lists the module's own parameters, including those in a `ParameterList` or a `ParameterDict`."""
        inner = torch_private.unwrapped(self.module)
        yield from inner.named_parameters(recurse=False)
        for name, child in inner.named_children():
            if isinstance(child, nn.ParameterList | nn.ParameterDict):
                yield from child.named_parameters(name)


def check_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InvalidValueError(f"dumpd needs a torch.nn.Module, and was given a {type(model).__name__}.")
    return model


def find_sites(root: nn.Module, *, sees_compiled: bool = False) -> list[Site]:
    """Lists every module that can be called, the root first. A shared module appears once, under its first path."""
    sites: list[Site] = []
    seen: set[int] = set()
    engines = adapters.active()
    in_operators = {id(each) for _, operator in opaque_operators(root.modules()) for each in operator.modules}

    def hides_children(module: nn.Module) -> str | None:
        if isinstance(module, torch.jit.ScriptModule):
            return "they run inside TorchScript. Serve the model unscripted to capture them"
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            return "nn.DataParallel runs copies of them. Use one process per device to capture them"
        if sees_compiled:
            return None
        is_compiled = torch_private.is_compiled(module) or adapters.ask(lambda it: it.is_compiled(module), engines)
        return IN_COMPILED_CODE if is_compiled else None

    def global_name(name: str, layer: nn.Module) -> str:
        number = adapters.ask(lambda engine: engine.layer_number(layer), engines) if name.isdecimal() else None
        return name if number is None else str(number)

    def visit(module: nn.Module, path: str, parent: str | None, layer_id: int | None, obstacle: str | None) -> None:
        seen.add(id(module))
        inner, obstacle_within = module, obstacle or hides_children(module)
        while (wrapped := torch_private.wrapped_module(inner)) is not None:
            inner, obstacle_within = wrapped, obstacle_within or hides_children(wrapped)
        forward = inspect.getattr_static(type(inner), "forward")
        if parent is None or can_be_called(inner):
            info = ModuleInfo(path, type(inner).__name__, parent, layer_id)
            is_inside = id(module) in in_operators
            own_obstacle = None if is_inside and obstacle == IN_COMPILED_CODE else obstacle
            by_forward = bool(adapters.ask(lambda engine: engine.calls_forward_of(module), engines))
            is_compiled = obstacle_within == IN_COMPILED_CODE
            names = _parameter_names(forward)
            sites.append(Site(module, info, *names, own_obstacle, is_compiled, by_forward, is_inside))
            parent = path
        for own_name, child in torch_private.children(inner):
            if id(child) not in seen:
                name = global_name(own_name, child) if layer_id is None else own_name
                index = int(name) if layer_id is None and name.isdecimal() else layer_id
                visit(child, plain_text(f"{path}.{name}" if path else name), parent, index, obstacle_within)

    visit(root, "", None, None, None)
    return sites


def opaque_operators(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, OpaqueOperator]]:
    engines = adapters.active()
    for module in modules:
        if operator := adapters.ask(lambda engine: engine.operator_of(module), engines):  # noqa: B023
            yield module, operator


@functools.lru_cache(maxsize=1024)
def _parameter_names(forward: Callable[..., Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return (), ()
    return (
        tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)),
        tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY),
    )
