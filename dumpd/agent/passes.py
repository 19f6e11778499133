"""Remembers a step's calls, so that a recompute in the backward pass can tell which of them it repeats.

Autograd numbers its nodes in the order in which it makes them. A recompute is set off by a node inside the
checkpointed region or, in the reentrant style, by the one made just before it.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from msgspec import Struct, structs

from dumpd.agent import torch_private_autograd as autograd


class Occasion(Struct, gc=False):
    """One call of a module, or one `dump`."""

    parent: str | None
    index: int
    tags: dict[str, Any] | None
    recompute: int = 0


class _Noted(Struct, gc=False):
    occasion: Occasion
    next_node: int
    region: int | None
    """None where autograd was off, as it is in a reentrant checkpoint's first pass."""
    repeats: int = 0


class FirstPass:
    def __init__(self) -> None:
        self.has_checkpoints = False
        self._has_autograd = torch.is_grad_enabled()
        self._nodes_from = autograd.next_node_number()
        self._nodes_until: float = math.inf
        self._noted: dict[object, list[_Noted]] = defaultdict(list)

    def end(self) -> None:
        self._nodes_until = min(self._nodes_until, autograd.next_node_number())

    def made(self, node: int) -> bool:
        # The node of a reentrant checkpoint around the root comes just before the step.
        return self._nodes_from - 1 <= node < self._nodes_until

    def note(self, series: object, occasion: Occasion) -> None:
        region = autograd.checkpoint_region() if torch.is_grad_enabled() else None
        self.has_checkpoints |= self._has_autograd and region != 0
        self._noted[series].append(_Noted(occasion, autograd.next_node_number(), region))

    def repeat(self, series: object) -> Occasion | None:
        """The call that is being recomputed. None for one that only the backward pass makes."""
        if not (noted := self._noted.get(series)):
            return None
        node, is_custom = autograd.running_node()
        # A non-reentrant checkpoint repeats a reentrant one inside it just as that first ran, with autograd off.
        if not (has_autograd := torch.is_grad_enabled()) or autograd.checkpoint_region():
            noted = [each for each in noted if (each.region is not None) == has_autograd] or noted
        candidates = [each for each in noted if is_custom and each.region is None and each.next_node > node]
        if not candidates and (before := [each for each in noted if each.next_node <= node]):
            candidates = [each for each in noted if each.region == before[-1].region]
        first = min(candidates or noted, key=lambda each: each.repeats)
        first.repeats += 1
        return structs.replace(first.occasion, recompute=first.repeats)
