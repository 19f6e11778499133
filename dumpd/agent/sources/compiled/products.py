"""Sees each linear's input and output in a graph that Inductor compiled.

Inductor fuses the code between matrix products, and still calls the library for those. So their operands and results
are in memory anyway, and a dispatch mode sees them with no change to the graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.sources.compiled.linears import Linear, Owners
from dumpd.agent.sources.compiled.sums import PendingSums

Value = Tensor | Callable[[], Tensor]
"""A function stands for a value that the graph does not hold by itself. Calling it runs an operator."""


class ProductListener(Protocol):
    """Hears of each call of a linear. The graph reuses its memory, so a value must be copied at once."""

    def enter(self, linear: Linear, given: Tensor) -> None: ...

    def leave(self, linear: Linear, result: Value) -> None: ...

    def fail(self, error: Exception) -> None: ...


class _Places(NamedTuple):
    """Where an operator's arguments are."""

    given: int
    weight: int
    addend: int | None


_CONVOLUTION = _Places(0, 1, 2)
_PRODUCTS = {
    torch.ops.aten.mm: _Places(0, 1, None),
    torch.ops.aten.bmm: _Places(0, 1, None),
    torch.ops.aten.addmm: _Places(1, 2, 0),
    torch.ops.aten.convolution: _CONVOLUTION,
}


class Products(dispatch.QuietMode):
    """Is pushed while a graph runs. That is below Dynamo, which would compile anew if it saw a mode."""

    def __init__(self, owners: Owners, listener: ProductListener, inputs: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners, self._listener = owners, listener
        with torch_private.unobserved():
            plain = (each for each in inputs if isinstance(each, Tensor) and each.ndim > 1)
            self._given = {each.data_ptr() for each in plain if dispatch.has_plain_storage(each)}
        self.sums = PendingSums()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = None if types else _PRODUCTS.get(getattr(func, "overloadpacket", func))
        linear = places and self._contained(self._enter, func, places, args)
        deliver = self.sums.is_waiting and self._contained(self.sums.before, func, args, kwargs)
        result = dispatch.run_as_called(func, args, kwargs)
        if deliver:
            self._contained(self.sums.after, func, deliver, result)
        if linear:
            self._contained(self._leave, linear, places, args, kwargs, result)
        return result

    def _contained(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            with torch_private.unobserved():
                return method(*args)
        except Exception as error:
            self._listener.fail(error)
            return None

    def _enter(self, func: Any, places: _Places, args: Any) -> Linear | None:
        weight = args[places.weight]
        if func.overloadpacket is torch.ops.aten.bmm:  # A linear repeats its weight for rows that it cannot fold.
            if len(weight) != 1 and weight.stride(0):
                return None
            weight = weight[0]
        if not weight.numel() or (linear := self._owners.of(weight, self._given)) is None:
            return None
        self._listener.enter(linear, args[places.given])
        return linear

    def _leave(self, linear: Linear, places: _Places, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        bias = linear.own("bias") if linear.product.adds_bias else None
        addend = None if places.addend is None else args[places.addend]
        if linear.product.is_summed:
            deliver = functools.partial(self._listener.leave, linear)
            self.sums.expect(result, deliver, may_move=addend is None and bias is not None)
            return
        is_a_convolution = places is _CONVOLUTION
        is_scaled = kwargs.get("alpha", 1) != 1 or kwargs.get("beta", 1) != 1
        value: Value | None = result
        if addend is None and bias is not None:  # The next kernel adds it.
            value = functools.partial(_with_bias, result, bias, result.ndim - 2 if is_a_convolution else 0)
        elif addend is not None and (is_scaled or bias is None or not _is_a_row(addend)):
            # The graph has folded a residual into the product. Taking that off again would cancel most digits.
            value = None if is_a_convolution else functools.partial(_product, args[1], args[2], bias)
        if value is not None:
            self._listener.leave(linear, value)


def _is_a_row(addend: Tensor) -> bool:
    return addend.ndim == 1 or (len(addend) > 1 and not addend.stride(0))


def _with_bias(product: Tensor, bias: Tensor, later_dims: int) -> Tensor:
    return product + bias.to(product.dtype).view(-1, *[1] * later_dims)


def _product(given: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(given, weight) if bias is None else torch.addmm(bias.to(given.dtype), given, weight)
