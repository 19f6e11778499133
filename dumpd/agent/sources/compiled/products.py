"""Sees each linear's input and output in a graph that Inductor compiled.

Inductor fuses the code between matrix products, and still calls the library for those, or a kernel of their own. So
their operands and results are in memory anyway, and a dispatch mode sees them with no change to the graph.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_compiler as compiler
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.sources.compiled.linear_calls import LinearCall, LinearCalls, Operands, ProductListener
from dumpd.agent.sources.compiled.linears import Linear, is_wide
from dumpd.agent.sources.compiled.origins.graph import ProductOrigins
from dumpd.agent.sources.compiled.owners import Owners
from dumpd.agent.sources.compiled.sums import PendingSums
from dumpd.agent.sources.compiled.templates import matrices_of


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
    compiler.INTEGER_PRODUCT: _Places(0, 1, None),
    torch.ops.aten.addmm: _Places(1, 2, 0),
    torch.ops.aten.convolution: _CONVOLUTION,
}
_TORCHS_OWN = ("aten", "prims", "inductor", "c10d", "_c10d_functional", "higher_order", "profiler")


class Products(dispatch.QuietMode):
    """Is pushed while a graph runs. That is below Dynamo, which would compile anew if it saw a mode."""

    def __init__(self, owners: Owners, listener: ProductListener, origins: ProductOrigins) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners, self._listener = owners, listener
        self.sums = PendingSums()
        self._calls = LinearCalls(owners, listener, origins, self.sums)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        places = None if types else _PRODUCTS.get(getattr(func, "overloadpacket", func))
        call = places and self._contained(self._enter, func, places, args, kwargs)
        kernel = (
            not (places or types) and _may_multiply(func) and self._contained(self._enter_kernel, func, args, kwargs)
        )
        deliver = self.sums.is_waiting and self._contained(self.sums.before, func, args, kwargs)
        result = dispatch.run_as_called(func, args, kwargs)
        if deliver:
            self._contained(self.sums.after, func, deliver, result)
        if call:
            self._contained(self._calls.leave, call, result)
        if kernel:
            self._contained(self._leave_kernel, *kernel, result)
        return result

    def note_kernel(self, kernel: Any, args: Sequence[Any]) -> None:
        """Is told of each Triton kernel once it is launched, since those reach no dispatch mode."""
        self._contained(self._follow_template, kernel, args)

    def _contained(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            with torch_private.unobserved():
                return method(*args)
        except Exception as error:
            self._listener.fail(error)
            return None

    def _enter(self, func: Any, places: _Places, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
        weight, is_batched = args[places.weight], False
        if not weight.numel() or (places is _CONVOLUTION and args[_IS_TRANSPOSED]):
            return None
        if func.overloadpacket is torch.ops.aten.bmm:  # A linear repeats its weight for rows that it cannot fold.
            weight, is_batched = weight[0], len(weight) > 1 and weight.stride(0) > 0
        addend = None if places.addend is None else args[places.addend]
        is_scaled = kwargs.get("alpha", 1) != 1 or kwargs.get("beta", 1) != 1
        operands = Operands(args[places.given], weight, addend, places is _CONVOLUTION, is_scaled, is_batched)
        return self._calls.enter(operands)

    def _follow_template(self, kernel: Any, args: Sequence[Any]) -> None:
        if (matrices := matrices_of(*compiler.describe_kernel(kernel, args))) is None:
            return
        operands, result = matrices
        if call := self._calls.enter(operands):
            self._calls.leave(call, result)

    def _enter_kernel(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Linear, int, list[Tensor]] | None:
        """Any other operator that takes a module's matrix and one more is presumed to multiply them."""
        read, written = _arguments(func, args, kwargs)
        packed = next((each for each in args if isinstance(each, Tensor) and each.is_mkldnn), None)
        holder, own = self._owners.among(read)
        if (holder := holder or (None if packed is None else self._owners.of_packed(packed))) is None:
            return None
        linear = holder.presumed()
        others = (each for each in read if each.ndim > 1 and each.data_ptr() not in own)
        if (given := next(others, None)) is None or not (is_wide(given) or given.element_size() == 1):
            return None
        self._listener.enter(linear, given)
        # Right runs may differ here: oneDNN takes in what follows at some shapes, and a tie may change the experts.
        return (
            linear.presumed(is_guessed=packed is not None or linear.is_of_experts),
            _count_rows(given, linear),
            written,
        )

    def _leave_kernel(self, linear: Linear, rows: int, written: list[Tensor], result: Any) -> None:
        made = next((each for each in (result, *written) if isinstance(each, Tensor)), None)
        if made is not None and is_wide(made) and _count_rows(made, linear) == rows:
            self._listener.leave(linear, made)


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


def _count_rows(tensor: Tensor, linear: Linear) -> int:
    return tensor.shape[: 1 if linear.is_a_convolution else -1].numel()
