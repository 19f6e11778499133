"""Remembers a step's calls, so that a recompute in the backward pass can tell which of them it repeats.

A recompute runs its region's calls again in their order, so it is enough to know where the region began. That is
noted for each region that torch has an object for. Otherwise autograd's numbers tell: it numbers nodes as it makes
them, and a recompute is set off by a node inside the region or, in the reentrant style, by the one made just before.
"""

import itertools
import math
import threading
import weakref
from collections import Counter, defaultdict
from typing import Any

import torch
from msgspec import Struct, structs

from dumpd.agent.runtime import torch_private_autograd as autograd

_noted_regions: weakref.WeakSet[object] = weakref.WeakSet()
"""The regions that any step has noted. These are found by identity, since each thread numbers its own nodes."""


class CallContext(Struct, gc=False):
    """What the entries of one module call, or of one `dump`, have in common."""

    parent: str | None
    index: int
    tags: dict[str, Any] | None
    recompute: int = 0


class _Noted(Struct, gc=False):
    context: CallContext
    place: int
    region_start: int
    next_node: int
    repeats: int = 0


class _Recompute(Struct, gc=False):
    identity: tuple[int, int, int]
    """Its backward pass, the node that set it off, and its region."""
    start: int
    calls: Counter[object]


class FirstPass:
    """The calls of one step's forward pass, among which `repeat` finds the one that a checkpoint recomputes."""

    def __init__(self) -> None:
        self.has_checkpoints = False
        self._has_autograd = torch.is_grad_enabled()
        self._nodes_from = autograd.next_node_number()
        self._nodes_until: float = math.inf
        self._noted: dict[object, list[_Noted]] = defaultdict(list)
        self._places = itertools.count()
        self._starts: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._by_thread: dict[int, _Recompute] = {}

    def end(self) -> None:
        self._nodes_until = min(self._nodes_until, autograd.next_node_number())

    def is_being_repeated(self) -> bool:
        if (region := autograd.repeated_region()) in _noted_regions:
            return region in self._starts
        # The node of a reentrant checkpoint around the root comes just before the step.
        return self._nodes_from - 1 <= autograd.running_node_number() < self._nodes_until

    def note(self, series: object, context: CallContext) -> None:
        place, region = next(self._places), autograd.open_region()
        # A reentrant checkpoint's first pass has autograd off.
        self.has_checkpoints |= self._has_autograd and (region is not None or not torch.is_grad_enabled())
        self._noted[series].append(_Noted(context, place, self._start_of(region, place), autograd.next_node_number()))

    def repeat(self, series: object) -> CallContext | None:
        """Finds the call that is being recomputed, or returns None for one that only the backward pass makes."""
        if not (noted := self._noted.get(series)):
            return None
        recompute = self._recompute(noted)
        ahead = [each for each in noted if each.place >= recompute.start][recompute.calls[series] :]
        recompute.calls[series] += 1
        first = ahead[0] if ahead else noted[-1]
        first.repeats += 1
        # A checkpoint inside this one is made anew, and will be repeated in its turn.
        self._start_of(autograd.open_region() if torch.is_grad_enabled() else autograd.open_function(), first.place)
        return structs.replace(first.context, recompute=first.repeats)

    def _start_of(self, region: object, place: int) -> int:
        if region is None:
            return place
        _noted_regions.add(region)
        return self._starts.setdefault(region, place)

    def _recompute(self, noted: list[_Noted]) -> _Recompute:
        region, node = autograd.repeated_region(), autograd.running_node_number()
        identity = autograd.backward_task(), node, id(region)
        if (latest := self._by_thread.get(thread := threading.get_ident())) is None or latest.identity != identity:
            start = None if region is None else self._starts.get(region)
            if start is None and autograd.is_custom_function(region):
                everything = (each for calls in self._noted.values() for each in calls)
                start = min((each.place for each in everything if each.next_node > node), default=None)
            if start is None:
                start = max((each.region_start for each in noted if each.next_node <= node), default=0)
            latest = self._by_thread[thread] = _Recompute(identity, start, Counter())
        return latest
