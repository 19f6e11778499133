"""Tells which module a matrix product or a convolution in compiled code belongs to, by the weight that it is given."""

import dis
import functools
import inspect
import itertools
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.runtime import adapters, torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.engine_modules import Product
from dumpd.agent.runtime.sites import Site
from dumpd.agent.staging.snapshot import is_on_host

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PRODUCT_WORDS = {"torch", "nn", "functional", "F", "linear", "matmul", "mm", "addmm", "weight", "bias", "T", "t"}
_WORDS_OF_A_LINEAR = _PRODUCT_WORDS | {"size", "shape", "view", "reshape", "nf", "out_features"}
_SAMPLE = 64


@dataclass(frozen=True, eq=False)
class Linear:
    """A module that multiplies by its weight, and perhaps adds a bias. A convolution is one too."""

    site: Site
    module: nn.Module
    """Inside any wrappers."""
    product: Product
    is_transposed: bool
    """Whether the product takes the weight's transpose, as nn.Linear's does."""

    @property
    def does_more(self) -> bool:
        """Whether the product is only a part of what the module does, as a router's is."""
        return not (self.product.shows_input or self.product.shows_output)

    def operand(self) -> Tensor | None:
        """The weight as the product takes it. It is None while the weight has no memory."""
        weight = self.own("weight")
        if weight is None or not (dispatch.has_plain_storage(weight) and weight.untyped_storage().nbytes()):
            return None
        return weight.T if self.is_transposed and weight.ndim == 2 else weight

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
        words = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
        is_direct = {"T", "t", "linear"}.isdisjoint(words) and _WORDS_OF_A_LINEAR.issuperset(words)
        found.append(Linear(site, module, product, not is_direct))
    # A head may share its weight with an embedding, which must not make it nameless.
    taken = {id(torch_private.own_parameter(each.module, "weight")) for each in found if not each.does_more}
    return [each for each in found if not each.does_more or _has_its_own_matrix(each.module, taken)]


def _has_its_own_matrix(module: nn.Module, taken: set[int]) -> bool:
    weight = torch_private.own_parameter(module, "weight")
    return weight is not None and weight.ndim == 2 and id(weight) not in taken and not isinstance(module, nn.Embedding)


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
    if torch_private.is_dtensor(weight):  # Its hooks only change layouts. Split by rows, it makes partial sums.
        is_partial = any(each.is_shard(1) for each in weight.placements)  # type: ignore[attr-defined]
        return Product(True, is_known and not is_partial, adds_bias=adds_bias)
    changes_input, changes_output = torch_private.has_hooks(module)
    return Product(not changes_input, is_known and not changes_output, adds_bias=adds_bias)


@functools.lru_cache(maxsize=1024)
def _is_only_a_product(code: CodeType) -> bool:
    """Reads the code, since running a model's code to find out could change the model."""
    if code.co_argcount != 2 or code.co_freevars or not _WORDS_OF_A_LINEAR.issuperset(code.co_names):
        return False
    for before, each in itertools.pairwise(dis.get_instructions(code)):
        is_of_a_shape = _is_a_subscript(each) and not {"size", "shape"}.isdisjoint(code.co_names)
        is_arithmetic = each.opname.startswith(("BINARY_", "INPLACE_", "UNARY_")) and not is_of_a_shape
        if is_arithmetic and each.argrepr != "@" and each.opname != "BINARY_MATRIX_MULTIPLY":
            is_a_sum = each.argrepr in ("+", "+=") or each.opname.endswith("_ADD")
            if not (is_a_sum and (before.argval == "bias" or before.opname == "BUILD_TUPLE")):
                return False
        elif each.opname == "BUILD_TUPLE" and each.arg != 1:  # It returns or picks more than the product.
            return False
    return True


def _is_a_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or instruction.argrepr == "[]"


class Owners:
    """Finds the module that holds a weight. A weight that two of them share names neither."""

    def __init__(self, linears: list[Linear]) -> None:
        self._linears = linears
        self._by_address: dict[int, Linear | None] = {}
        self._by_value: dict[torch.dtype, dict[Hashable, Linear | None]] = {}
        self._is_current = False

    def begin_graph(self) -> None:
        """Weights may have moved, or been trained, since the last graph ran."""
        self._is_current = False

    def of(self, operand: Tensor, given: Container[int]) -> Linear | None:
        """`given` has the addresses of the graph's inputs. Another model's graph may have equal weights."""
        if (found := self._known(operand)) is None and not self._is_current:
            self._by_address = _unique((weight.data_ptr(), each) for each, weight in self._weights())
            self._by_value, self._is_current = {}, True
            found = self._known(operand)
        weight = found.operand() if found else None
        return found if weight is not None and (weight.data_ptr() in given or _is_at(weight, operand)) else None

    def _known(self, operand: Tensor) -> Linear | None:
        if (address := operand.data_ptr()) in self._by_address:
            found = self._by_address[address]
            weight = found.operand() if found else None
            return found if weight is not None and _is_at(weight, operand) else None
        # Autocast and channels-last layouts copy a weight. Reading a copy on a device would make the model wait.
        if not (is_on_host(operand) and operand.is_floating_point()):
            return None
        if (known := self._by_value.get(dtype := operand.dtype)) is None:
            weights = (each for each in self._weights() if is_on_host(each[1]))
            known = self._by_value[dtype] = _unique((_sample(weight, dtype), each) for each, weight in weights)
        weight = found.operand() if (found := known.get(_sample(operand, dtype))) else None
        return found if weight is not None and is_on_host(weight) and torch.equal(weight.to(dtype), operand) else None

    def _weights(self) -> Iterator[tuple[Linear, Tensor]]:
        return ((each, weight) for each in self._linears if (weight := each.operand()) is not None and weight.numel())


def _is_at(weight: Tensor, operand: Tensor) -> bool:
    return _place_of(weight) == _place_of(operand)


def _place_of(tensor: Tensor) -> Hashable:
    steps = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.data_ptr(), tensor.shape, tuple(steps)


def _sample(weight: Tensor, dtype: torch.dtype) -> Hashable:
    lines = weight[-1].flatten()[:_SAMPLE], weight[:_SAMPLE, -1].flatten()[:_SAMPLE]
    return weight.shape, tuple(torch.cat(lines).to(dtype).tolist())


def _unique(pairs: Iterable[tuple[Hashable, Linear]]) -> dict[Any, Linear | None]:
    found: dict[Hashable, Linear | None] = {}
    for key, linear in pairs:
        found[key] = None if key in found else linear
    return found
