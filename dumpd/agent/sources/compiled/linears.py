"""Finds the modules that multiply by a weight, and tells whether that product is all that they do."""

import dis
import functools
import inspect
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.engine_modules import Product
from dumpd.agent.runtime.sites import Site

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PRODUCT_WORDS = {"torch", "nn", "functional", "F", "linear", "matmul", "mm", "addmm", "weight", "bias", "T", "t"}
_WORDS_OF_A_LINEAR = _PRODUCT_WORDS | {"size", "shape", "view", "reshape", "nf", "out_features"}
_PACKED = (torch.int8, torch.uint8, torch.int16, torch.int32)


@dataclass(frozen=True, eq=False)
class Linear:
    """A module that multiplies by its weight, and perhaps adds a bias. A convolution is one too."""

    site: Site
    module: nn.Module
    """The one that holds the weight, inside any wrappers."""
    product: Product
    is_transposed: bool
    """Whether the product takes the weight's transpose, as nn.Linear's does."""
    is_guessed: bool = False
    """Whether the product may differ between right runs, as where modules share the weight."""

    @property
    def does_more(self) -> bool:
        """Whether the product is only a part of what the module does, as a router's is."""
        return not (self.product.shows_input or self.product.shows_output)

    @property
    def multiplies(self) -> bool:
        """Whether it is known to. Another holder of a weight may only look rows up, as an embedding does."""
        return not self.does_more or isinstance(self.module, nn.Linear) or _has_a_product(_code_of(self.module))

    def presumed(self, *, is_guessed: bool = False) -> "Linear":
        """The same module, for a product that may not be all of its work, or may be another module's."""
        product = replace(self.product, shows_input=False, shows_output=False)
        return replace(self, product=product, is_guessed=is_guessed)

    def operand(self) -> Tensor | None:
        """The weight as the product takes it. It is None while the weight has no memory."""
        if len(matrices := self.matrices()) != 1:
            return None
        return matrices[0].T if self.is_transposed and matrices[0].ndim == 2 else matrices[0]

    def matrices(self) -> list[Tensor]:
        """The weight, what it is worked out of, or what holds it in quantized form."""
        weight = None if (stored := _stored_weight(self.module)) is None else dispatch.local_part(stored)
        return [weight] if weight is not None and _has_memory(weight) else _other_matrices(self.module)

    @property
    def is_a_convolution(self) -> bool:
        return isinstance(self.module, _CONVOLUTIONS)

    @property
    def is_of_experts(self) -> bool:
        """Whether it keeps stacks of matrices, with one for each expert."""
        return bool(_stacks(self.module))

    @property
    def sides(self) -> tuple[object, object]:
        return vars(self.module).get("in_features"), vars(self.module).get("out_features")

    def addresses_within(self) -> set[int]:
        """Those of its tensors, and of its submodules', such as an adapter's."""
        return {each.data_ptr() for part in nn.Module.modules(self.module) for each in _tensors_of(part).values()}

    def addresses_of_integers(self) -> set[int]:
        return {each.data_ptr() for each in self.tensors().values() if is_quantized(each)}

    @property
    def is_quantized(self) -> bool:
        return any(map(is_quantized, self.matrices()))

    def scales(self) -> list[Tensor]:
        """Those of a quantized weight. It misses any in plain attributes, where bitsandbytes keeps them."""
        return [each for name, each in self.tensors().items() if name != "bias" and is_wide(each)]

    def scale(self, width: int) -> Tensor | None:
        """The one scale of a quantized weight, if it can be applied to a product of that width."""
        scales = self.scales()
        return scales[0].flatten() if len(scales) == 1 and scales[0].numel() in (1, width) else None

    def tensors(self) -> dict[str, Tensor]:
        return _tensors_of(self.module)

    def count_parts(self) -> int:
        """How many ranks' products add up to the whole, if DTensor splits the weight. Each adds its share of a bias."""
        weight: Any = torch_private.own_parameter(self.module, "weight")
        if not torch_private.is_dtensor(weight):
            return 1
        axes = [axis for axis, each in enumerate(weight.placements) if each.is_shard(int(self.is_transposed))]
        return math.prod(map(weight.device_mesh.size, axes))

    def own(self, name: str) -> Tensor | None:
        """Reads the weight or the bias anew, since sharding and offloading replace them."""
        tensor = torch_private.own_parameter(self.module, name)
        return None if tensor is None else dispatch.local_part(tensor)


def linears_among(sites: Iterable[Site]) -> list[Linear]:
    engines, found = adapters.active(), list[Linear]()
    for site in (each for each in sites if each.info.path):
        module = torch_private.unwrapped(site.module)
        if (product := adapters.ask(lambda engine: engine.product_of(module), engines)) is None:  # noqa: B023
            product = _product_of(module)
        words = getattr(_code_of(module), "co_names", ())
        is_direct = {"T", "t", "linear"}.isdisjoint(words) and _WORDS_OF_A_LINEAR.issuperset(words)
        found.append(Linear(site, product.holder or module, product, not is_direct))
    held = {id(each.product.holder) for each in found}
    found = [each for each in found if each.product.holder or id(each.module) not in held]
    # A head may share its weight with an embedding, which must not make it nameless.
    taken = {id(torch_private.own_parameter(each.module, "weight")) for each in found if not each.does_more}
    return [each for each in found if not each.does_more or _may_use_a_matrix(each, taken)]


def _may_use_a_matrix(linear: Linear, taken: set[int]) -> bool:
    if (weight := _stored_weight(module := linear.module)) is None:
        return bool(_other_matrices(module))
    if weight is not torch_private.own_parameter(module, "weight") and linear.is_a_convolution:
        return True
    return weight.ndim == 2 and not isinstance(module, nn.Embedding) and (id(weight) not in taken or linear.multiplies)


def _stored_weight(module: nn.Module) -> Tensor | None:
    """A parametrization keeps it in a submodule. The hooks that normalize or prune it keep it under another name."""
    if (weight := torch_private.own_parameter(module, "weight")) is not None:
        return weight
    parametrizations = dict(torch_private.children(module)).get("parametrizations")
    if parametrizations is not None and (holder := dict(torch_private.children(parametrizations)).get("weight")):
        return max((each for _, each in torch_private.own_tensors(holder)[0]), key=Tensor.numel, default=None)
    renamed = (torch_private.own_parameter(module, name) for name in ("weight_v", "weight_orig"))
    return next((each for each in renamed if each is not None), None)


def _code_of(module: nn.Module) -> CodeType | None:
    return getattr(type(module).forward, "__code__", None)


@functools.lru_cache(maxsize=1024)
def _has_a_product(code: CodeType | None) -> bool:
    if code is None:
        return False
    is_called = not {"linear", "matmul", "mm", "addmm", "einsum"}.isdisjoint(code.co_names)
    return is_called or any(map(_is_the_product_sign, dis.get_instructions(code)))


def is_quantized(tensor: Tensor) -> bool:
    return tensor.dtype in _PACKED or (tensor.is_floating_point() and tensor.element_size() == 1)


def is_wide(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not is_quantized(tensor)


def _other_matrices(module: nn.Module) -> list[Tensor]:
    """Those of experts, or quantized ones. A single row or column holds zero points."""
    tensors = _tensors_of(module).values()
    return _stacks(module) or [each for each in tensors if is_quantized(each) and _count_axes(each) > 1]


def _stacks(module: nn.Module) -> list[Tensor]:
    stacks = [each for each in _tensors_of(module).values() if each.ndim == 3 == _count_axes(each)]
    return stacks if len(stacks) > 1 and _stored_weight(module) is None else []


def _count_axes(tensor: Tensor) -> int:
    return sum(size > 1 for size in tensor.shape)


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A graph is given the tensors inside a subclass, such as a quantized weight's integers and scales."""
    found, waiting = {}, [each for kind in torch_private.own_tensors(module) for each in kind]
    while waiting:
        name, tensor = waiting.pop()
        if _has_memory(tensor):
            found[name] = tensor
        else:
            inner = torch_private.inner_tensors(tensor).items()
            waiting += [(name if name == "bias" else f"{name}.{key}", each) for key, each in inner]
    return found


def _has_memory(tensor: Tensor) -> bool:
    return dispatch.has_plain_storage(tensor) and bool(tensor.numel() and tensor.untyped_storage().nbytes())


def _product_of(module: nn.Module) -> Product:
    weight, forward = torch_private.own_parameter(module, "weight"), inspect.getattr_static(module, "forward")
    if weight is None or not inspect.isfunction(forward) or "forward" in vars(module):
        return Product(False, False)
    if weight.ndim == 2:
        is_plain = _is_only_a_product(forward.__code__)
    else:
        is_plain = vars(module).get("padding_mode") == "zeros" and vars(module).get("padding") != "same"
        is_plain &= any(
            forward is each.forward and getattr(type(module), "_conv_forward", None) is each._conv_forward
            for each in _CONVOLUTIONS
        )
    if not is_plain:
        return Product(False, False)
    adds_bias = "bias" in forward.__code__.co_names
    # The output may have to be worked out, which takes a bias that is the module's own parameter.
    other_bias = dict(torch_private.own_tensors(module)[1]).get("bias", inspect.getattr_static(module, "bias", None))
    is_known = not adds_bias or other_bias is None
    is_split = torch_private.is_dtensor(weight)
    keeps_input, keeps_output = (
        all(is_split and _only_changes_layouts(each) for each in hooks) for hooks in torch_private.hooks_of(module)
    )
    return Product(keeps_input, is_known and keeps_output, adds_bias=adds_bias)


def _only_changes_layouts(hook: Any) -> bool:
    """The hooks of torch's parallel styles do, and the comparator works layouts out. One may wrap a user's function."""
    if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed."):
        return False
    held = inspect.getclosurevars(hook).nonlocals.values() if inspect.isfunction(hook) else ()
    functions = [each.func if isinstance(each, functools.partial) else each for each in held]
    return all((each.__module__ or "").startswith("torch.") for each in functions if inspect.isroutine(each))


@functools.lru_cache(maxsize=1024)
def _is_only_a_product(code: CodeType) -> bool:
    """Reads the code, since running a model's code to find out could change the model."""
    if code.co_argcount != 2 or code.co_freevars or not _WORDS_OF_A_LINEAR.issuperset(code.co_names):
        return False
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        is_of_a_shape = _is_a_subscript(each) and not {"size", "shape"}.isdisjoint(code.co_names)
        is_arithmetic = each.opname.startswith(("BINARY_", "INPLACE_", "UNARY_")) and not is_of_a_shape
        if is_arithmetic and not _is_the_product_sign(each):
            is_a_sum = each.argrepr in ("+", "+=") or each.opname.endswith("_ADD")
            if not (is_a_sum and (before.argval == "bias" or before.opname == "BUILD_TUPLE")):
                return False
        elif each.opname == "BUILD_TUPLE" and each.arg != 1:  # It returns or picks more than the product.
            return False
    return True


def _is_the_product_sign(instruction: dis.Instruction) -> bool:
    return instruction.argrepr == "@" or instruction.opname == "BINARY_MATRIX_MULTIPLY"


def _is_a_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or instruction.argrepr == "[]"
