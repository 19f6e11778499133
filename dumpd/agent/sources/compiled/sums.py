"""Sees the result of a module that ends in an all-reduce, inside a graph that Inductor compiled.

A graph reuses its memory, so an address names a part only until anything else is given that memory. A part that
cannot be followed is forgotten, and its module has no output, as if that had been fused.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.flatten import flatten

Deliver = Callable[[Tensor], None]


@dataclass(eq=False)
class _Part:
    place: tuple[int, int] | None
    """None once it has moved."""
    pin: object
    """Keeps a new storage from getting the same `place`."""
    size: int
    may_move: bool
    deliver: Deliver


class PendingSums:
    """The partial results that one run of a graph has made, and has yet to sum. It holds none of their memory."""

    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._under_way: dict[int, Deliver] = {}

    def expect(self, part: Tensor, deliver: Deliver, *, may_move: bool) -> None:
        """With `may_move`, a kernel first adds something to it, and may put that in another place."""
        self._lose({place := _place_of(part)}, to_plain_operator=True)
        self._parts.append(_Part(place, dispatch.pin_address(part), part.numel(), may_move, deliver))

    @property
    def is_waiting(self) -> bool:
        return bool(self._parts or self._under_way)

    def before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Deliver | None:
        """Returns what to pass to `after`, if the operator sums one of the parts or waits for such a sum."""
        if dispatch.only_makes_a_view(func):
            return None
        if (kind := _kind_of(func)) is None or not (args and isinstance(given := args[0], Tensor)):
            tensors = [each for _, each in flatten("", [*args, *kwargs.values()]) if isinstance(each, Tensor)]
            places = {_place_of(each) for each in tensors if dispatch.has_plain_storage(each)}
            self._lose(places, to_plain_operator=dispatch.operator_name(func).startswith("aten::"))
            return None
        if kind == "wait":
            return self._under_way.pop(given.data_ptr(), None)
        alike = [each for each in self._parts if each.size == given.numel()]
        found = [each for each in alike if each.place == _place_of(given)] or [it for it in alike if it.may_move]
        # A sum that names no part may be of a copy of any, whose own memory is then free for something else.
        self._parts = [each for each in self._parts if each not in (found if len(found) == 1 else alike)]
        if len(found) != 1:
            return None
        if kind == "fused":  # The whole sum is never in memory. The comparator can add the ranks' parts up.
            found[0].deliver(given)
            return None
        return found[0].deliver

    def after(self, func: Any, deliver: Deliver, result: Tensor) -> None:
        if _kind_of(func) == "begin":
            self._under_way[result.data_ptr()] = deliver
        else:
            deliver(result)

    def _lose(self, places: set[tuple[int, int]], *, to_plain_operator: bool) -> None:
        """One of torch's operators may add the bias. An engine's may add anything, such as an adapter's product."""
        for part in [each for each in self._parts if each.place in places]:
            part.place = None
            if not (part.may_move and to_plain_operator):
                self._parts.remove(part)


def _place_of(tensor: Tensor) -> tuple[int, int]:
    return dispatch.storage_address(tensor), tensor.data_ptr()


@functools.lru_cache(maxsize=4096)
def _kind_of(func: Any) -> Literal["begin", "wait", "whole", "fused"] | None:
    namespace, _, name = dispatch.operator_name(func).rpartition("::")
    if name == "wait_tensor":
        return "wait"
    if name in ("all_reduce", "all_reduce_"):
        return "begin" if namespace == "_c10d_functional" else "whole"
    return "fused" if re.search(r"all_?reduce|reduce_scatter", name) else None
