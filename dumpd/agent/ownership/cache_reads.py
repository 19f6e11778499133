"""Follows what operators compute from a cache, in the steps that a request has to itself."""

from typing import Any

from torch import Tensor

from dumpd.agent.ownership.own_step import OwnStep
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.flatten import flatten

_MOST_REMEMBERED = 4096


class CacheReads:
    """Marks each result that is computed from a cache, unless the request's own operators made that cache.

    A cache that grows by concatenation is made anew in each step, so the request that fills it keeps its attention.
    """

    def __init__(self) -> None:
        self._made: dict[int, object] = {}

    def note(self, rows: OwnStep, name: str, arguments: Any, result: Any) -> None:
        given = [each for each in _tensors(arguments) if each.numel()]
        addresses = [dispatch.storage_address(each) for each in given]
        reads_a_cache = any(
            address in rows.from_a_cache or (address not in self._made and rows.is_in_a_cache(each))
            for each, address in zip(given, addresses, strict=True)
        )
        # A buffer that is only allocated may be one that other requests go on to fill.
        is_computed = bool(given) and ".new_" not in name and not name.endswith("_like")
        for tensor in _tensors(result):
            if not dispatch.has_plain_storage(tensor):
                rows.has_lost_track |= reads_a_cache
            elif reads_a_cache:
                rows.from_a_cache[address := dispatch.storage_address(tensor)] = dispatch.pin_address(tensor)
                self._made.pop(address, None)
            elif is_computed and (address := dispatch.storage_address(tensor)) not in addresses:
                self._made[address] = dispatch.pin_address(tensor)
        if len(self._made) > _MOST_REMEMBERED:
            self._made = {address: pin for address, pin in self._made.items() if not dispatch.is_freed(pin)}


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in flatten("", value) if isinstance(leaf, Tensor)]
