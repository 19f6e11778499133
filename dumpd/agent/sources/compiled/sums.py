"""Sees the result of a module that ends in an all-reduce, inside a graph that Inductor compiled."""

import functools
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from dumpd.agent.runtime import torch_private_dispatch as dispatch

Deliver = Callable[[Tensor], None]


class _Part(NamedTuple):
    address: int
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
        self._parts.append(_Part(part.data_ptr(), part.numel(), may_move, deliver))

    def watches(self, func: Any) -> bool:
        return bool(self._parts or self._under_way) and _kind_of(func) is not None

    def before(self, func: Any, args: Any) -> Deliver | None:
        """Returns what to pass to `after`, if the operator sums one of the parts or waits for such a sum."""
        if not (args and isinstance(given := args[0], Tensor)):
            return None
        if (kind := _kind_of(func)) == "wait":
            return self._under_way.pop(given.data_ptr(), None)
        alike = [each for each in self._parts if each.size == given.numel()]
        found = [each for each in alike if each.address == given.data_ptr()] or [it for it in alike if it.may_move]
        if len(found) != 1:
            return None
        self._parts.remove(part := found[0])
        if kind == "fused":  # The whole sum is never in memory. The comparator can add the ranks' parts up.
            part.deliver(given)
            return None
        return part.deliver

    def after(self, func: Any, deliver: Deliver, result: Tensor) -> None:
        if _kind_of(func) == "begin":
            self._under_way[result.data_ptr()] = deliver
        else:
            deliver(result)


@functools.lru_cache(maxsize=4096)
def _kind_of(func: Any) -> Literal["begin", "wait", "whole", "fused"] | None:
    namespace, _, name = dispatch.operator_name(func).rpartition("::")
    if name == "wait_tensor":
        return "wait"
    if name in ("all_reduce", "all_reduce_"):
        return "begin" if namespace == "_c10d_functional" else "whole"
    return "fused" if re.search(r"all_?reduce|reduce_scatter", name) else None
