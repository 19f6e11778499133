"""Tells which modules hold the weight that an operator in compiled code is given."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dumpd.agent.sources.compiled.linears import Linear, is_quantized
from dumpd.agent.staging.snapshot import is_on_host

_SAMPLE = 64

_Index = dict[Hashable, list[Linear]]


class Owners:
    """Finds the linears that hold a weight, in the model's order. There are several if they share it."""

    def __init__(self, linears: list[Linear]) -> None:
        self._linears = linears
        self._by_address: _Index = {}
        self._by_value: dict[torch.dtype, _Index] = {}
        self._is_current = False
        self._step = self._indexed_in = -1

    def begin_graph(self, step: int) -> None:
        """Weights may have moved, or been trained, since the last graph ran."""
        self._is_current, self._step = False, step

    def of(self, operand: Tensor, given: Container[int]) -> list[Linear]:
        """`given` has the addresses of the graph's inputs. Another model's graph may have equal weights."""
        found = self._at(operand)
        if not found and self._refresh():
            found = self._at(operand)
        if found or operand.data_ptr() in self._by_address:
            return found
        equal = [(each, weight) for each, weight in self._with_values_of(operand) if weight.data_ptr() in given]
        return [each for each, _ in equal] if len({weight.data_ptr() for _, weight in equal}) == 1 else []

    def of_copy(self, operand: Tensor, address: int) -> list[Linear]:
        """The operand is a view of a copy of the tensor at that address. A convolution's may be in another layout."""
        if not self._holding(address):
            self._refresh()
        return [
            each
            for each, weight in self._holding(address)
            if weight.shape == operand.shape and (weight.ndim > 2 or _steps(weight) == _steps(operand))
        ]

    def among(self, arguments: Sequence[Tensor]) -> tuple[Linear, set[int]] | None:
        """Finds the one module whose matrix a kernel takes, and the addresses of all that module's tensors.

        A quantized matrix counts only with its scales, since the product is otherwise not on the module's scale.
        """
        if self._indexed_in != self._step:  # Most kernels take no weight, so a miss is no reason to look again.
            self._refresh()
        addresses = {each.data_ptr() for each in arguments}
        holders = {each for address in addresses for each in self._by_address.get(address, ())}
        if len(holders) != 1:
            return None
        own = (linear := holders.pop()).tensors()
        taken = [each for name, each in own.items() if each.data_ptr() in addresses and name != "bias"]
        if all(map(is_quantized, taken)):
            return None
        return linear, {each.data_ptr() for each in own.values()}

    def _refresh(self) -> bool:
        was_stale, self._is_current = not self._is_current, True
        if was_stale:
            matrices = ((matrix.data_ptr(), each) for each in self._linears for matrix in each.matrices())
            self._by_address, self._by_value, self._indexed_in = _index(matrices), {}, self._step
        return was_stale

    def _at(self, operand: Tensor) -> list[Linear]:
        return [each for each, weight in self._holding(operand.data_ptr()) if _place_of(weight) == _place_of(operand)]

    def _holding(self, address: int) -> list[tuple[Linear, Tensor]]:
        """Offloading and sharding give one layer's memory to the next, so the index may be out of date."""
        return [it for it in _weights(self._by_address.get(address, ())) if it[1].data_ptr() == address]

    def _with_values_of(self, operand: Tensor) -> list[tuple[Linear, Tensor]]:
        """Autocast and channels-last layouts copy a weight. Reading a copy on a device would make the model wait."""
        if not (is_on_host(operand) and operand.is_floating_point()):
            return []
        if (known := self._by_value.get(dtype := operand.dtype)) is None:
            weights = (each for each in _weights(self._linears) if is_on_host(each[1]))
            known = self._by_value[dtype] = _index((_sample(weight, dtype), each) for each, weight in weights)
        alike = _weights(known.get(_sample(operand, dtype), ()))
        return [(each, weight) for each, weight in alike if is_on_host(weight) and operand.equal(weight.to(dtype))]


def _weights(linears: Iterable[Linear]) -> Iterator[tuple[Linear, Tensor]]:
    return ((each, weight) for each in linears if (weight := each.operand()) is not None)


def _place_of(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, _steps(tensor)


def _steps(tensor: Tensor) -> tuple[int, ...]:
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _sample(weight: Tensor, dtype: torch.dtype) -> Hashable:
    lines = weight[-1].flatten()[:_SAMPLE], weight[:_SAMPLE, -1].flatten()[:_SAMPLE]
    return weight.shape, tuple(torch.cat(lines).to(dtype).tolist())


def _index(pairs: Iterable[tuple[Hashable, Linear]]) -> _Index:
    found: _Index = defaultdict(list)
    for key, linear in pairs:
        found[key].append(linear)
    return found
