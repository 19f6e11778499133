"""Sees each linear's input and output in a graph that Inductor compiled.

Inductor fuses the code between matrix products, and still calls the library for those. So their operands and results
are in memory anyway, and a dispatch mode sees them with no change to the graph.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_compiler as compiler
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.sources.compiled.casts import Casts
from dumpd.agent.sources.compiled.linears import Linear, is_wide
from dumpd.agent.sources.compiled.owners import Owners
from dumpd.agent.sources.compiled.sums import PendingSums

Value = Tensor | Callable[[], Tensor]
"""A function stands for a value that the graph does not hold by itself. Calling it runs an operator."""


class ProductListener(Protocol):
    """Hears of each call of a linear. The graph reuses its memory, so a value must be copied at once."""

    def take_turn(self, holders: Sequence[Linear]) -> Linear:
        """Gives the one whose turn it is among linears that share a weight, and counts that turn."""

    def enter(self, linear: Linear, given: Tensor) -> None: ...

    def leave(self, linear: Linear, result: Value) -> None: ...

    def fail(self, error: Exception) -> None: ...


class _Places(NamedTuple):
    """Where an operator's arguments are."""

    given: int
    weight: int
    addend: int | None


_CONVOLUTION = _Places(0, 1, 2)
_IS_TRANSPOSED = 6
"""A decoder may run a convolution's weight backwards, which is no call of that module."""
_PRODUCTS = {
    torch.ops.aten.mm: _Places(0, 1, None),
    torch.ops.aten.bmm: _Places(0, 1, None),
    torch.ops.aten.addmm: _Places(1, 2, 0),
    torch.ops.aten.convolution: _CONVOLUTION,
}
_TORCHS_OWN = ("aten", "prims", "inductor", "c10d", "_c10d_functional", "higher_order", "profiler")


class Products(dispatch.QuietMode):
    """Is pushed while a graph runs. That is below Dynamo, which would compile anew if it saw a mode."""

    def __init__(self, owners: Owners, listener: ProductListener, inputs: Sequence[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners, self._listener = owners, listener
        with torch_private.unobserved():
            plain = (each for each in inputs if isinstance(each, Tensor) and each.ndim > 1)
            self._given = {each.data_ptr() for each in plain if dispatch.has_plain_storage(each)}
        self.sums, self._casts = PendingSums(), Casts()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = None if types else _PRODUCTS.get(getattr(func, "overloadpacket", func))
        linear = places and self._contained(self._enter, func, places, args)
        kernel = (
            not (places or types) and _may_multiply(func) and self._contained(self._enter_kernel, func, args, kwargs)
        )
        if self._casts:
            self._contained(lambda: self._casts.forget(_arguments(func, args, kwargs)[1]))
        deliver = self.sums.is_waiting and self._contained(self.sums.before, func, args, kwargs)
        result = dispatch.run_as_called(func, args, kwargs)
        if deliver:
            self._contained(self.sums.after, func, deliver, result)
        if linear:
            self._contained(self._leave, linear, places, args, kwargs, result)
        if kernel:
            self._contained(self._leave_kernel, *kernel, result)
        return result

    def note_kernel(self, kernel: Any, args: Sequence[Any]) -> None:
        """Is told of each Triton kernel, since those reach no dispatch mode."""
        self._contained(lambda: self._casts.note_kernel(*compiler.describe_kernel(kernel, args)))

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
        if not weight.numel() or (places is _CONVOLUTION and args[_IS_TRANSPOSED]):
            return None
        source = self._casts.source_of(weight)
        holders = self._owners.of(weight, self._given) if source is None else self._owners.of_copy(weight, source)
        if linear := self._choose(holders, None if places.addend is None else args[places.addend]):
            linear = linear.presumed(is_guessed=linear.is_guessed) if linear.is_quantized else linear
            self._listener.enter(linear, args[places.given])
        return linear

    def _choose(self, holders: list[Linear], addend: Tensor | None) -> Linear | None:
        """Only a bias tells apart the linears that share a weight. Otherwise they are presumed to run in order."""
        if len(holders) < 2:
            return holders[0] if holders else None
        if not all(each.multiplies for each in holders):
            return None
        address = None if addend is None else self._casts.source_of(addend) or addend.data_ptr()
        biased = [each for each in holders if (bias := each.own("bias")) is not None and bias.data_ptr() == address]
        in_turn = self._listener.take_turn(biased or holders)
        return in_turn if len(biased) == 1 else in_turn.presumed(is_guessed=True)

    def _enter_kernel(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Linear, int, list[Tensor]] | None:
        """Any other operator that takes a module's matrix and one more is presumed to multiply them."""
        read, written = _arguments(func, args, kwargs)
        if (found := self._owners.among(read)) is None:
            return None
        linear, own = found[0].presumed(), found[1]
        others = (each for each in read if each.ndim > 1 and each.data_ptr() not in own)
        if (given := next(others, None)) is None or not (is_wide(given) or given.element_size() == 1):
            return None
        if is_wide(given):  # Quantized numbers mean nothing without their scales.
            self._listener.enter(linear, given)
        return linear, _count_rows(given), written

    def _leave_kernel(self, linear: Linear, rows: int, written: list[Tensor], result: Any) -> None:
        made = next((each for each in (result, *written) if isinstance(each, Tensor)), None)
        if made is not None and is_wide(made) and _count_rows(made) == rows:
            self._listener.leave(linear, made)

    def _leave(self, linear: Linear, places: _Places, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        bias = linear.own("bias") if linear.product.adds_bias else None
        addend = None if places.addend is None else args[places.addend]
        if linear.is_quantized:  # The graph has only cast its integers, and the next kernel scales the product.
            if addend is None and (scale := linear.scale(result.shape[-1])) is not None:
                self._listener.leave(linear, lambda: _with_bias((result * scale).to(result.dtype), linear, 0))
            return
        if linear.product.is_summed:
            deliver = functools.partial(self._listener.leave, linear)
            self.sums.expect(result, deliver, may_move=addend is None and bias is not None)
            return
        is_a_convolution = places is _CONVOLUTION
        is_scaled = kwargs.get("alpha", 1) != 1 or kwargs.get("beta", 1) != 1
        value: Value | None = result
        if addend is None and bias is not None:  # The next kernel adds it.
            value = functools.partial(_with_bias, result, linear, result.ndim - 2 if is_a_convolution else 0)
        elif addend is not None and (is_scaled or bias is None or not _is_a_row(addend)):
            # The graph has folded a residual into the product. Taking that off again would cancel most digits.
            value = None if is_a_convolution else functools.partial(_product, args[1], args[2], linear)
        if value is not None:
            self._listener.leave(linear, value)


def _is_a_row(addend: Tensor) -> bool:
    return addend.ndim == 1 or (len(addend) > 1 and not addend.stride(0))


def _bias_of(linear: Linear, dtype: torch.dtype) -> Tensor | None:
    if not linear.product.adds_bias or (bias := linear.own("bias")) is None:
        return None
    return (bias if (parts := linear.count_parts()) == 1 else bias / parts).to(dtype)


def _with_bias(product: Tensor, linear: Linear, later_dims: int) -> Tensor:
    bias = _bias_of(linear, product.dtype)
    return product if bias is None else product + bias.view(-1, *[1] * later_dims)


def _product(given: Tensor, weight: Tensor, linear: Linear) -> Tensor:
    bias = _bias_of(linear, given.dtype)
    return torch.mm(given, weight) if bias is None else torch.addmm(bias, given, weight)


@functools.lru_cache(maxsize=4096)
def _may_multiply(func: Any) -> bool:
    """Of torch's own operators, only those that say so in their name."""
    namespace, _, name = dispatch.operator_name(func).rpartition("::")
    return bool(re.search(r"mm|matmul|linear", name)) or namespace not in _TORCHS_OWN


def _arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """Gives the tensors that an operator only reads, and those that it writes."""
    named = dispatch.arguments_with_defaults(func, args, kwargs)
    tensors = {
        name: each for name, each in named.items() if isinstance(each, Tensor) and dispatch.has_plain_storage(each)
    }
    written = [tensors.pop(name) for name in dispatch.written_arguments(func) if name in tensors]
    return list(tensors.values()), written


def _count_rows(tensor: Tensor) -> int:
    return tensor.shape[:-1].numel()
