"""Tells which rows of a tensor belong to which request."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.packing import EngineStep, Packing
from dumpd.agent.snapshot import UncapturableError
from dumpd.store.records import Entry, Role
from dumpd.store.roles import is_of_head

MIXED_ROWS = "the request's rows could not be told from other requests'. Leave it out with the filter"

_INSIDE_EXPERTS = re.compile(r"(^|\.)experts\.")


class Rows:
    """Cuts tensors down to one request's rows, or else to those that are not padding."""

    def __init__(self, step: EngineStep, wanted: str | None) -> None:
        self.bookkeeping = step.bookkeeping
        self._step = step
        self._wanted = wanted
        self._packing: Packing | None = None
        self._kept: list[int] = []
        self._tokens: list[range] = []
        self._logits: list[range] = []
        self._counts = (0, 0)
        """Of tokens and of rows of logits, with the padding."""

    @property
    def is_private(self) -> bool:
        """Whether what cannot be cut must be left out, since it may hold other users' data."""
        return self._wanted is not None

    def read_packing(self) -> None:
        if self._step.packing is None:
            raise ValueError("it names several requests, and gives no packing")
        packing = self._step.packing()
        ends = list(itertools.accumulate(map(int, packing.lengths)))
        if len(ends) != len(packing.requests) or max(ends, default=0) > packing.token_ids.shape[-1]:
            raise ValueError("the requests' lengths do not fit the tokens")
        named = enumerate(packing.requests)
        self._kept = [at for at, name in named if self._wanted is None or self._wanted in self._step.names_of(name)]
        owners = range(len(ends)) if packing.logit_owners is None else packing.logit_owners
        kept = set(self._kept)
        self._tokens = _joined(range(ends[at] - int(packing.lengths[at]), ends[at]) for at in self._kept)
        self._logits = _joined(range(row, row + 1) for row, owner in enumerate(owners) if owner in kept)
        self._packing, self._counts = packing, (packing.token_ids.shape[-1], len(owners))

    def guides(self) -> Iterator[tuple[str, Role, Any]]:
        """What tells the kept tokens apart, under the names that the comparator knows."""
        if (packing := self._packing) is not None:
            yield "input_ids", "token_ids", packing.token_ids
            if packing.positions is not None:
                yield "positions", "positions", packing.positions
            yield "cu_seqlens_q", "bounds", [0, *itertools.accumulate(int(packing.lengths[at]) for at in self._kept)]
            if packing.logit_owners is not None:
                numbers = {request: number for number, request in enumerate(self._kept)}
                yield "logit_owners", "bounds", [numbers[each] for each in packing.logit_owners if each in numbers]
            yield "request_ids", "requests", [str(packing.requests[at]) for at in self._kept]

    def cut(self, entry: Entry, tensor: Tensor) -> Tensor:
        """Raises `UncapturableError` for a tensor that must be left out."""
        if entry.kind == "param" or not tensor.numel():
            return tensor
        choices = [(self._counts[0], self._tokens)]
        if is_of_head(entry):  # A second call is for other rows, such as one request's prompt logprobs.
            choices = [] if entry.call else [(self._counts[1], self._logits), *choices]
        for count, spans in choices if self._packing is not None and tensor.layout is torch.strided else ():
            if (axis := self._axis(entry, tensor.shape, count)) is not None:
                if spans == [range(count)]:
                    return tensor
                parts = [tensor.narrow(axis, span.start, len(span)) for span in spans or [range(0)]]
                return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
        if self.is_private:
            raise UncapturableError(MIXED_ROWS)
        return tensor

    def _axis(self, entry: Entry, shape: Sequence[int], count: int) -> int | None:
        assert self._packing is not None
        if entry.role == "positions" and shape and shape[-1] == count:  # There may be a set for each rotary axis.
            return len(shape) - 1
        place = f"{entry.parent}." if entry.module is None else entry.module
        if not shape or _INSIDE_EXPERTS.search(place):  # An expert's rows are in the router's order.
            return None
        if self._packing.token_ids.ndim == 1 or (len(shape) <= 2 and shape[0] == count):
            return 0 if shape[0] == count else None
        # Heads may come before tokens, and there may be as many.
        is_ambiguous = len(shape) > 3 and shape[2] == count > 1
        return 1 if tuple(shape[:2]) == (1, count) and not is_ambiguous else None


def _joined(spans: Iterator[range]) -> list[range]:
    joined: list[range] = []
    for span in spans:
        if joined and joined[-1].stop == span.start:
            span = range(joined.pop().start, span.stop)
        joined.append(span)
    return joined
