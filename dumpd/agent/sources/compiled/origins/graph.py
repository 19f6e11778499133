"""Tells where the operands of the product that a graph is running come from.

The wrapper shows which inputs reach which call, and the listing shows what is done to them on the way. A product has
an origin only if the two agree.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dumpd.agent.runtime import torch_private_compiler as compiler
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.sources.compiled.origins.listing import ListedProduct, Padding, Sources, has_padding, listed_products
from dumpd.agent.sources.compiled.origins.wrapper import ProductCall, read_wrapper

_Inputs = tuple[int, dict[str, int]]
"""How many a function has, and their places by their names."""


class TensorPlace(NamedTuple):
    """Where a tensor lies. Unlike the tensor, it keeps no memory from being freed."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorPlace":
        return cls(tensor.data_ptr(), tensor.shape, tensor.stride())

    def transposed(self) -> "TensorPlace":
        return TensorPlace(self.address, self.shape[::-1], self.strides[::-1])

    def is_that_of(self, tensor: Tensor) -> bool:
        strides = zip(self.shape, self.strides, tensor.stride(), strict=False)
        is_alike = self.address == tensor.data_ptr() and self.shape == tensor.shape
        return is_alike and all(own == other for size, own, other in strides if size > 1)


class Origin(NamedTuple):
    """A product's operands, by the addresses of the graph's inputs that they come from. None stands for any other."""

    given: set[int | None]
    weight: set[int | None]
    addend: set[int | None]
    copied: TensorPlace | None
    """The input as the product would take it, if the weight only repeats that."""
    is_a_convolution: bool
    given_padding: Padding
    weight_padding: Padding


class ProductOrigins:
    """Belongs to one run of a graph."""

    def __init__(self, graph: Any, inputs: Sequence[Any]) -> None:
        self._graph, self._listing = graph, compiler.listing_of(graph)
        self._inputs = [
            TensorPlace.of(each) if isinstance(each, Tensor) and dispatch.has_plain_storage(each) else None
            for each in inputs
        ]
        self.may_pad = has_padding(self._listing)

    def of_running_product(self) -> Origin | None:
        """The first call for a graph reads its code."""
        if not self._listing or (running := compiler.running_line(self._graph)) is None:
            return None
        inputs, products = _read(compiler.wrapper_of(self._graph), self._listing)
        count, places = inputs.get(running.entry, (0, {}))
        if (found := products.get(running.line)) is None or count != len(self._inputs):
            return None
        call, listed = found

        def placed(sources: Sources) -> list[TensorPlace | None]:
            return [self._inputs[places[each]] if each in places else None for each in sources]

        given, weight, addend = (
            {each and each.address for each in placed(sources)} for sources in (listed.given, call.weight, call.addend)
        )
        copied = placed(call.weight)[0] if listed.is_a_copy else None
        copied = copied.transposed() if copied and listed.is_transposed else copied
        return Origin(
            given, weight, addend, copied, listed.is_a_convolution, listed.given_padding, listed.weight_padding
        )


@functools.lru_cache(maxsize=1024)
def _read(source: str, listing: str) -> tuple[dict[str, _Inputs], dict[int, tuple[ProductCall, ListedProduct]]]:
    """Gives the inputs of each function, and the products by their lines."""
    wrapper = read_wrapper(source)
    lines, listed = defaultdict[Sources, list[int]](list), defaultdict[Sources, list[ListedProduct]](list)
    for line, call in sorted(wrapper.products.items(), key=lambda item: item[1].number):
        lines[call.weight].append(line)
    for each in listed_products(listing):
        listed[each.weight].append(each)
    # A product that was fused into a kernel has no line, and then the order of the others with its weight says nothing.
    alike = (zip(lines[each], listed[each], strict=True) for each in lines if len(lines[each]) == len(listed[each]))
    products = {line: (wrapper.products[line], each) for pairs in alike for line, each in pairs}
    return {key: (len(names), wrapper.places_of_inputs(key)) for key, names in wrapper.inputs.items()}, products
