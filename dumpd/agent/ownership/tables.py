"""Tells the tensors that a model holds whatever the traffic, such as rotary tables, from those that requests fill."""

import contextlib
import functools
import gc
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch

_POSITIONAL = re.compile(r"(?<![a-z])(cos|sin|freqs?|rope|rotary|alibi|position_embeddings)(?![a-z])[^.]*$", re.I)
_OF_A_WEIGHT = re.compile(r"(weight|bias|scales?|scale_inv|zeros)$")
_STATE = re.compile(r"cache|past|pool|memory|history|(?<!quant_)state|(?<![a-z])kv(?![a-z])", re.I)
_CACHE = re.compile(r"cache|pool(?!ed)|(?<![a-z])kv(?![a-z])", re.I)
_CACHE_DIMENSIONS = 3
_MAX_DEPTH, _MAX_ITEMS = 3, 256
_MODULES_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


def is_positional(name: str) -> bool:
    return _POSITIONAL.search(name) is not None


def caches_among(arguments: dict[str, Any]) -> list[Tensor]:
    """The tensors in those of the root's arguments that are named like a cache."""
    named = ((name, value) for name, value in arguments.items() if _CACHE.search(name))
    with torch_private.without_overrides():
        found = (pair for name, value in named for pair in _tensors_in(name, value, _MAX_DEPTH, set()))
        return [tensor for name, tensor in found if _may_hold_rows(name, tensor)]


def _may_hold_rows(name: str, tensor: Tensor) -> bool:
    """Unlike a mask, a position table or the indices into a cache."""
    is_data = tensor.is_floating_point() or tensor.ndim >= _CACHE_DIMENSIONS
    return is_data and dispatch.has_plain_storage(tensor) and not (is_positional(name) or "mask" in name)


class Tables:
    """One model's. It keeps no tensor alive."""

    def __init__(self, model: Callable[[], nn.Module | None]) -> None:
        self._model = model
        self._at_the_start: dict[int, tuple[object, int | None]] = {}
        """By the address of its storage, each tensor's pin and version."""
        self._written: dict[int, object] = {}

    def note_start(self) -> None:
        """As the first step begins, when no request has left anything in the model."""
        with contextlib.suppress(Exception), torch_private.without_overrides():
            for _, tensor in self._held():
                if not isinstance(tensor, nn.Parameter) and dispatch.has_plain_storage(tensor):
                    state = dispatch.pin_address(tensor), torch_private.version_of(tensor)
                    self._at_the_start[dispatch.storage_address(tensor)] = state

    def find(self) -> list[tuple[str, Tensor]]:
        """Those that hold nothing of a request now, with their names."""
        with torch_private.without_overrides():
            found = [(name, each) for name, each in self._held() if self._is_one(name, each)]
            return [(name, each) for name, each in found if not self.is_written(dispatch.storage_address(each))]

    def possible_caches(self) -> list[tuple[str, Tensor]]:
        """A step may yet write to one of these, so `is_cache` decides."""
        with torch_private.without_overrides():
            held = (pair for pair in self._held() if not isinstance(pair[1], nn.Parameter))
            return [(name, each) for name, each in held if _may_hold_rows(name, each) and not _OF_A_WEIGHT.search(name)]

    def is_cache(self, name: str, tensor: Tensor) -> bool:
        """Requests may have filled it before dumpd saw its first step, so its shape counts too."""
        return sum(size > 1 for size in tensor.shape) >= _CACHE_DIMENSIONS or not self._is_one(name, tensor)

    def note_written(self, tensor: Tensor) -> None:
        """A request's data has gone into it, so it is a cache after all."""
        self._written[dispatch.storage_address(tensor)] = dispatch.pin_address(tensor)

    def is_written(self, address: int) -> bool:
        return address in self._written

    def _is_one(self, name: str, tensor: Tensor) -> bool:
        # Models rebuild their position tables for a longer sequence, and are given new weights while they serve.
        if isinstance(tensor, nn.Parameter) or is_positional(name) or _OF_A_WEIGHT.search(name):
            return True
        if _STATE.search(name) or (known := self._at_the_start.get(dispatch.storage_address(tensor))) is None:
            return False
        if (version := torch_private.version_of(tensor)) is None:  # Inference mode counts no changes.
            return sum(size > 1 for size in tensor.shape) < _CACHE_DIMENSIONS
        return version == known[1]

    def _held(self) -> Iterator[tuple[str, Tensor]]:
        modules = [model] if (model := self._model()) is not None else []
        seen = set(map(id, modules))
        for module in modules:
            children = {id(child): child for _, child in torch_private.children(module) if id(child) not in seen}
            seen.update(children)
            modules += children.values()
            for name, value in (*torch_private.own_tensors(module)[0], *list(vars(module).items())):
                if type(name) is str and name not in _MODULES_OWN:
                    yield from _tensors_in(name, value, _MAX_DEPTH, seen)
        for source in {sys.modules.get(type(module).__module__) for module in modules}:
            named = (pair for pair in list(vars(source).items()) if issubclass(type(pair[1]), Tensor)) if source else ()
            yield from (pair for pair in named if is_positional(pair[0]))


def _tensors_in(name: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """It runs no code of the value's own."""
    kind: Any = type(value)
    if issubclass(kind, Tensor):
        yield name, value
    if not depth or id(value) in seen:
        return
    members: list[tuple[object, Any]]
    if issubclass(kind, dict):
        members = list(dict.items(value)) if dict.__len__(value) <= _MAX_ITEMS else []
    elif kind is list or kind is tuple:
        members = list(enumerate(value)) if len(value) <= _MAX_ITEMS else []
    elif kind is FunctionType:  # Engines keep a repacked weight in the function that uses it.
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        members = [(key, held) for key, cell in cells if _OF_A_WEIGHT.search(key) for held in gc.get_referents(cell)]
    else:
        members = list(descriptor.__get__(value).items()) if (descriptor := _attributes_of(kind)) else []
    if members:
        seen.add(id(value))
    for key, member in members:
        yield from _tensors_in(f"{name}.{key}" if type(key) is str else name, member, depth - 1, seen)


@functools.lru_cache(maxsize=1024)
def _attributes_of(kind: type) -> Any:
    if issubclass(kind, type | ModuleType | nn.Module):
        return None
    descriptor = next((vars(base)["__dict__"] for base in kind.__mro__ if "__dict__" in vars(base)), None)
    return descriptor if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType) else None
