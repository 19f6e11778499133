"""Tells whether a module may quantize its inputs, as W8A8 does. It reads the module's code, and runs none of it."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.module_state import ModuleTensor, holds_codes, tensors_of

_PRODUCT_WORDS = {"torch", "nn", "functional", "F", "linear", "matmul", "mm", "addmm", "T", "t", "weight", "bias"}
_HARMLESS_WORDS = _PRODUCT_WORDS | {"to", "type_as", "dtype", "float", "size", "shape", "view", "reshape"}
_ACTIVATION_SETTINGS = ("act_quant_kwargs", "activation_quantization")
"""torchao's subclasses have one of these, which is None for a weight-only scheme."""


def may_quantize_inputs(module: nn.Module) -> bool:
    """Whether it holds a quantized matrix, and is not known to multiply that by its input as it is."""
    with contextlib.suppress(Exception), torch_private.unobserved():
        parts = [(held, part) for held in tensors_of(module) for part in _parts_of(held)]
        has_scale = any("scale" in part.key for _, part in parts)
        weights = [held.tensor for held, part in parts if _is_a_quantized_matrix(part, has_scale=has_scale)]
        return bool(weights) and not (all(map(_leaves_inputs_alone, weights)) and _only_multiplies(module))
    return False


def _parts_of(held: ModuleTensor) -> Iterator[ModuleTensor]:
    """Subclasses nest, as a DTensor around one of torchao's does."""
    if not (inner := torch_private.inner_tensors(held.tensor)):
        yield held
    for name, each in inner.items():
        yield from _parts_of(replace(held, key=f"{held.key}_{name}", tensor=each))


def _is_a_quantized_matrix(part: ModuleTensor, *, has_scale: bool) -> bool:
    """A buffer without a scale may be a mask or a table of indices."""
    is_a_weight = has_scale or (not part.is_buffer and part.tensor.dtype.itemsize == 1)
    return is_a_weight and holds_codes(part.tensor) and len(part.shape) > 1 and not part.may_be_a_cache


def _leaves_inputs_alone(weight: Tensor) -> bool:
    """A mere cast quantizes an input to float8, while integers take a `round`, which would show in the code."""
    weight = torch_private.local_tensor(weight) if torch_private.is_dtensor(weight) else weight
    if type(weight) in (Tensor, nn.Parameter):
        return not weight.is_floating_point()
    return any(vars(weight).get(name, True) is None for name in _ACTIVATION_SETTINGS)


def _only_multiplies(module: nn.Module) -> bool:
    module = torch_private.unwrapped(module)
    forward = inspect.getattr_static(module, "forward")
    if not inspect.isfunction(forward) or "forward" in vars(module) or torch_private.has_hooks(module)[0]:
        return False
    own = {name for kind in torch_private.own_tensors(module) for name, _ in kind}
    own |= {name for name, value in list(vars(module).items()) if isinstance(value, Tensor | int | float)}
    code = forward.__code__
    has_more_code = code.co_freevars or any(map(inspect.iscode, code.co_consts))
    return not has_more_code and (_HARMLESS_WORDS | own).issuperset(code.co_names)
