"""Lists a module's parameters, buffers and plain attributes, without running any of the module's own code."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.plain_data import plain_data, plain_text

_MAX_ATTRIBUTES, _MAX_ITEMS, _MAX_CHARACTERS = 32, 8, 48
_CACHE_DIMENSIONS = 3
"""A key-value cache has axes for requests, positions and channels. No table or running statistic has as many."""


@dataclass(frozen=True)
class ModuleTensor:
    """A parameter or a buffer, with its name inside its module."""

    key: str
    tensor: Tensor
    is_buffer: bool
    is_computed: bool
    is_unwrapped: bool = False
    """Whether it is the codes inside a subclass."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Gives the shape of this rank's part. A lazy or a ragged tensor has none."""
        with contextlib.suppress(Exception), torch_private.unobserved():
            tensor = self.tensor
            return tuple(
                map(int, (torch_private.local_tensor(tensor) if torch_private.is_dtensor(tensor) else tensor).shape)
            )
        return ()

    @property
    def is_packed(self) -> bool:
        """Whether it looks like a quantized weight. Those are often kept as buffers, since they take no gradient."""
        return self.tensor.dtype.itemsize == 1 and self.tensor.dtype is not torch.bool and len(self.shape) == 2

    @property
    def may_be_a_cache(self) -> bool:
        return self.is_buffer and sum(size > 1 for size in self.shape) >= _CACHE_DIMENSIONS


def can_be_called(module: nn.Module) -> bool:
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return vars(owner)["forward"] is not nn.Module.forward or "forward" in vars(module)


def tensors_of(module: nn.Module) -> list[ModuleTensor]:
    """Lists the module's tensors, including those in its lists, dicts and other children that have no `forward`."""
    with contextlib.suppress(Exception):  # Another thread may be rebuilding the module.
        return list(_tensors(_unwrapped(module), "", set()))
    return []


def stored_tensors_of(module: nn.Module) -> list[ModuleTensor]:
    """The same, with a subclass that wraps a quantized weight, as torchao's do, replaced by its codes and scales."""
    return [part for held in tensors_of(module) for part in _unpacked(held)]


def holds_codes(tensor: Tensor) -> bool:
    return tensor.dtype is torch.int32 or (tensor.dtype.itemsize == 1 and tensor.dtype is not torch.bool)


def _unpacked(held: ModuleTensor) -> list[ModuleTensor]:
    if type(held.tensor) not in (Tensor, nn.Parameter) and not torch_private.is_dtensor(held.tensor):
        with contextlib.suppress(Exception), torch_private.unobserved():
            inner = torch_private.inner_tensors(held.tensor)
            codes = inner.pop(max(inner, key=lambda name: inner[name].numel()))
            if holds_codes(codes):
                others = (replace(held, key=f"{held.key}_{name}", tensor=each) for name, each in inner.items())
                return [replace(held, tensor=codes, is_unwrapped=True), *others]
    return [held]


def scale_of(held: ModuleTensor, module: nn.Module) -> ModuleTensor | None:
    """Finds the scale that dequantizes an int8 or fp8 weight as it lies in memory, unless it needs a zero point too."""
    if (dtype := held.tensor.dtype) is not torch.int8 and not (dtype.is_floating_point and dtype.itemsize == 1):
        return None
    beside = {each.key: each for each in stored_tensors_of(module)}
    if any("zero" in key for key in beside):
        return None
    keys = [f"{held.key}_{word}" for word in ("scale", "scales", "scale_inv")] + ["scale", "scales", "w_scale"]
    found = next((beside[key] for key in keys if key in beside and beside[key] is not held and key != held.key), None)
    return found and _in_memory_order(found, held)


def _in_memory_order(scale: ModuleTensor, held: ModuleTensor) -> ModuleTensor:
    """vLLM transposes a weight and leaves its scale as it was. A subclass, and `_scaled_mm`, have both transposed."""
    if len(held.shape) != 2 or len(scale.shape) != 2 or held.tensor.stride(0) >= held.tensor.stride(1):
        return scale
    return replace(scale, tensor=scale.tensor.T) if held.is_unwrapped or scale.shape == (1, held.shape[1]) else scale


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Gives the module's public plain attributes, such as an epsilon, a scale or a window size."""
    own = list(vars(_unwrapped(module)).items())
    plain = [(key, value) for key, value in own if type(key) is str and key[:1] != "_" and _is_plain(value)]
    return {plain_text(key): plain_data(value) for key, value in plain[:_MAX_ATTRIBUTES]}


def _is_plain(value: object) -> bool:
    """Checks exact types, since a subclass could run code of its own when it is read."""
    if type(value) is tuple or type(value) is torch.Size:
        return len(value) <= _MAX_ITEMS and all(type(item) is not tuple and _is_plain(item) for item in value)
    if type(value) is str:
        return len(value) <= _MAX_CHARACTERS
    if type(value) is int:
        return abs(value) < 2**63
    return value is None or type(value) in (bool, float, np.float32, np.float64, np.int32, np.int64)


def _unwrapped(module: nn.Module) -> nn.Module:
    while (wrapped := torch_private.wrapped_module(module)) is not None:
        module = wrapped
    return module


def _tensors(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[ModuleTensor]:
    seen.add(id(module))
    for is_buffer, tensors in enumerate(torch_private.own_tensors(module)):
        for key, tensor in tensors:
            is_computed = torch_private.is_left_out_of_checkpoints(module, key)
            yield ModuleTensor(plain_text(prefix + key), tensor, bool(is_buffer), is_computed)
    for name, child in torch_private.children(module):
        if id(child) not in seen and not can_be_called(inner := _unwrapped(child)):
            yield from _tensors(inner, f"{prefix}{name}.", seen)
