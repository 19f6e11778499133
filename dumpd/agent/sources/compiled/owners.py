"""Tells which modules hold the weight that an operator in compiled code is given."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from dumpd.agent.sources.compiled.linears import Linear, is_wide
from dumpd.agent.sources.compiled.origins.graph import Origin, TensorPlace


class Owners:
    """Finds the linears that hold a weight, in the model's order. There are several if they share it."""

    def __init__(self, linears: list[Linear]) -> None:
        self._linears = linears
        self._by_address = _by_address([])
        self._by_packed: dict[int, tuple[weakref.ref[Tensor], Linear | None]] = {}
        self._is_current = False
        self._step = self._indexed_in = -1

    def begin_graph(self, step: int) -> None:
        """Weights may have moved, or been trained, since the last graph ran."""
        self._is_current, self._step = False, step

    def at(self, place: TensorPlace) -> list[Linear]:
        """The linears whose weight lies there, as a product takes it."""
        found = self._at(place)
        return self._at(place) if not found and self._refresh() else found

    def of_origin(self, origin: Origin, operand: Tensor | None) -> list[Linear]:
        """Those whose weight was copied, or worked out of tensors of their own, as by dequantizing or normalizing."""
        if origin.copied:
            return self.at(origin.copied)
        self._refresh()
        shape = None if operand is None else operand.shape[-2:]
        holders = dict.fromkeys(each for address in origin.weight for each in self._by_address.get(address, ()))
        found = []
        for linear in (each for each in holders if each.does_more or each.is_quantized):
            own = linear.addresses_within()
            keeps_scales_apart = linear.is_quantized and not linear.scales()
            is_its_own = origin.weight <= own or (keeps_scales_apart and len(holders) == 1 and linear.sides == shape)
            if is_its_own and not origin.given <= own:  # A product of its own tensors only makes the weight.
                found.append(linear)
        return found

    def of_packed(self, packed: Tensor) -> Linear | None:
        """Freezing gives a graph its own copy of each weight, packed for oneDNN. Only the values tell whose it is."""
        if (known := self._by_packed.get(id(packed))) is None or known[0]() is not packed:
            dense = packed.to_dense()
            operand = dense.T if dense.ndim == 2 else dense
            equal = [each for each, weight in _weights(self._linears) if _is_a_copy(operand, weight)]
            known = self._by_packed[id(packed)] = weakref.ref(packed), equal[0] if len(equal) == 1 else None
        return known[1]

    def among(self, arguments: Sequence[Tensor]) -> tuple[Linear | None, set[int]]:
        """Finds the one module whose matrix a kernel takes, and the addresses of all that module's tensors.

        A quantized matrix counts only with its scales, since the product is otherwise not on the module's scale. A
        kernel that takes only one of the experts' stacks does only a part of their work, on rows in another order.
        """
        if self._indexed_in != self._step:  # Most kernels take no weight, so a miss is no reason to look again.
            self._refresh()
        addresses = {each.data_ptr() for each in arguments}
        holders = {each for address in addresses for each in self._by_address.get(address, ())}
        if len(holders) != 1:
            return None, set()
        own = (linear := holders.pop()).tensors()
        taken = [each for name, each in own.items() if each.data_ptr() in addresses and name != "bias"]
        scales = taken if linear.scales() else [each for each in arguments if each.ndim < 2]
        has_scales = not linear.is_quantized or any(map(is_wide, scales))
        if not has_scales or (linear.is_of_experts and sum(each.ndim == 3 for each in taken) < 2):
            return None, set()
        return linear, {each.data_ptr() for each in own.values()}

    def _refresh(self) -> bool:
        was_stale, self._is_current = not self._is_current, True
        if was_stale:
            self._by_address, self._indexed_in = _by_address(self._linears), self._step
        return was_stale

    def _at(self, place: TensorPlace) -> list[Linear]:
        """Offloading and sharding give one layer's memory to the next, so the index may be out of date."""
        return [each for each, weight in _weights(self._by_address.get(place.address, ())) if place.is_that_of(weight)]


def _weights(linears: Iterable[Linear]) -> Iterator[tuple[Linear, Tensor]]:
    return ((each, weight) for each in linears if (weight := each.operand()) is not None)


def _is_a_copy(copy: Tensor, weight: Tensor) -> bool:
    if copy.shape != weight.shape or copy.device != weight.device:
        return False
    return copy[-1].equal(weight[-1].to(copy.dtype)) and copy.equal(weight.to(copy.dtype))  # Most fail the quick test.


def _by_address(linears: Iterable[Linear]) -> dict[int | None, list[Linear]]:
    found: dict[int | None, list[Linear]] = defaultdict(list)
    for linear in linears:
        for matrix in linear.matrices():
            found[matrix.data_ptr()].append(linear)
    return found
