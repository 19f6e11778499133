"""Tells which linear a product in compiled code is a call of, and how that module's values follow from it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dumpd.agent.sources.compiled.linears import Linear, is_quantized
from dumpd.agent.sources.compiled.origins.graph import Origin, ProductOrigins, TensorPlace
from dumpd.agent.sources.compiled.origins.listing import Padding
from dumpd.agent.sources.compiled.owners import Owners
from dumpd.agent.sources.compiled.sums import PendingSums

Value = Tensor | functools.partial[Tensor]
"""A function stands for a value that the graph does not hold by itself. Calling it runs an operator."""


class ProductListener(Protocol):
    """Hears of each call of a linear. The graph reuses its memory, so a value must be copied at once."""

    def take_turn(self, holders: Sequence[Linear]) -> Linear:
        """Gives the one whose turn it is among linears that share a weight, and counts that turn."""

    def enter(self, linear: Linear, given: Tensor | None) -> None: ...

    def leave(self, linear: Linear, result: Value) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Operands(NamedTuple):
    """Those of a matrix product or a convolution. One is None if the kernel computes it as it goes."""

    given: Tensor | None
    weight: Tensor | None
    addend: Tensor | None
    is_a_convolution: bool = False
    is_scaled: bool = False
    is_batched: bool = False
    """Whether the weight is the first of a batch of matrices, which only padding makes of a linear's."""


class LinearCall(NamedTuple):
    """A product whose module is known."""

    linear: Linear
    operands: Operands
    """Without any padding."""
    padding: Padding
    """The result's."""
    lacks_scale: bool
    """Whether the weight is still on the scale of its integers, so that the next kernel scales the product."""


class LinearCalls:
    """Belongs to one run of a graph."""

    def __init__(self, owners: Owners, listener: ProductListener, origins: ProductOrigins, sums: PendingSums) -> None:
        self._owners, self._listener, self._origins, self._sums = owners, listener, origins, sums

    def enter(self, operands: Operands) -> LinearCall | None:
        if operands.is_batched and not self._origins.may_pad:
            return None
        given, weight, padding = operands.given, operands.weight, Padding()
        holders = [] if weight is None else self._owners.at(TensorPlace.of(weight))
        origin = None if holders and not self._origins.may_pad else self._origins.of_running_product()
        if origin and origin.is_a_convolution != operands.is_a_convolution:  # Its operands are in another order then.
            return None
        if operands.is_batched and not (origin and origin.copied):
            return None
        if origin:
            given, weight = _cut(given, origin.given_padding), _cut(weight, origin.weight_padding)
            padding = Padding(origin.given_padding.rows, origin.weight_padding.columns)
            holders = holders or self._owners.of_origin(origin, weight)
        if (linear := self._choose(holders, operands.addend, origin)) is None:
            return None
        weight = linear.operand() if weight is None and origin and origin.copied else weight
        operands, lacks_scale = operands._replace(given=given, weight=weight), False
        if not _fits_its_bias(linear, operands):
            return None
        if linear.is_quantized:
            lacks_scale = origin is None or origin.weight <= linear.addresses_of_integers()
            linear = linear.presumed(is_guessed=linear.is_guessed)
        self._listener.enter(linear, given)
        return LinearCall(linear, operands, padding, lacks_scale)

    def leave(self, call: LinearCall, result: Tensor | None) -> None:
        """`result` is None if the kernel has gone on to compute something else of it."""
        linear, result = call.linear, _cut(result, call.padding)
        if linear.product.is_summed and not linear.is_quantized:
            if result is not None:
                may_move = call.operands.addend is None and _own_bias(linear) is not None
                self._sums.expect(result, functools.partial(self._listener.leave, linear), may_move=may_move)
        elif (value := _scaled(call, result) if call.lacks_scale else _output(call, result)) is not None:
            self._listener.leave(linear, value)

    def _choose(self, holders: list[Linear], addend: Tensor | None, origin: Origin | None) -> Linear | None:
        """Only a bias tells apart the linears that share a weight. Otherwise they are presumed to run in order."""
        if len(holders) < 2:
            return holders[0] if holders else None
        if not all(each.multiplies for each in holders):
            return None
        addresses = {addend.data_ptr(), *(origin.addend if origin else ())} if addend is not None else set()
        biased = [each for each in holders if (bias := each.own("bias")) is not None and bias.data_ptr() in addresses]
        in_turn = self._listener.take_turn(biased or holders)
        return in_turn if len(biased) == 1 else in_turn.presumed(is_guessed=True)


def _cut(matrix: Tensor | None, padding: Padding) -> Tensor | None:
    if matrix is None or not any(padding):
        return matrix
    return matrix[..., : matrix.shape[-2] - padding.rows, : matrix.shape[-1] - padding.columns]


def _fits_its_bias(linear: Linear, operands: Operands) -> bool:
    """Otherwise the product takes a part of the weight, or takes it the other way round, and is no call."""
    if operands.weight is None or not linear.does_more or (bias := _own_bias(linear)) is None:
        return True
    return bias.numel() == operands.weight.shape[0 if operands.is_a_convolution else -1]


def _scaled(call: LinearCall, result: Tensor | None) -> Value | None:
    linear, (given, weight, addend, *_) = call.linear, call.operands
    if result is not None and not result.is_floating_point():  # The operand's scales are in no place that has a name.
        return result
    if given is None or is_quantized(given) or weight is None or linear.scale(weight.shape[-1]) is None:
        return None
    if result is None or addend is not None:
        return functools.partial(_scaled_product, given, weight, linear)
    return functools.partial(_with_scale, result, linear)


def _output(call: LinearCall, result: Tensor | None) -> Value | None:
    linear, (given, weight, addend, is_a_convolution, is_scaled, _) = call.linear, call.operands
    bias = _own_bias(linear)
    if result is not None and addend is None:  # The next kernel adds any bias.
        later_dims = result.ndim - 2 if is_a_convolution else 0
        return result if bias is None else functools.partial(_with_bias, result, linear, later_dims)
    if result is not None and addend is not None and bias is not None and _is_a_row(addend) and not is_scaled:
        return result
    # The graph has folded a residual, or more, into the product. Taking that off again would cancel most digits.
    if is_a_convolution or given is None or weight is None:
        return None
    return functools.partial(_product, given, weight, linear)


def _is_a_row(addend: Tensor) -> bool:
    return addend.ndim == 1 or (len(addend) > 1 and not addend.stride(0))


def _own_bias(linear: Linear) -> Tensor | None:
    return linear.own("bias") if linear.product.adds_bias else None


def _bias_of(linear: Linear, dtype: torch.dtype) -> Tensor | None:
    if (bias := _own_bias(linear)) is None:
        return None
    return (bias if (parts := linear.count_parts()) == 1 else bias / parts).to(dtype)


def _with_bias(product: Tensor, linear: Linear, later_dims: int) -> Tensor:
    bias = _bias_of(linear, product.dtype)
    return product if bias is None else product + bias.view(-1, *[1] * later_dims)


def _with_scale(product: Tensor, linear: Linear) -> Tensor:
    scale = linear.scale(product.shape[-1])
    assert scale is not None
    return _with_bias((product * scale).to(product.dtype), linear, 0)


def _scaled_product(given: Tensor, weight: Tensor, linear: Linear) -> Tensor:
    return _with_scale(torch.matmul(given, weight.to(given.dtype)), linear)


def _product(given: Tensor, weight: Tensor, linear: Linear) -> Tensor:
    return torch.nn.functional.linear(given, weight.to(given.dtype).T, _bias_of(linear, given.dtype))
