"""Tells a packed step's real rows from its padding."""

import copy
import dataclasses
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.ownership.evidence import Evidence
from dumpd.agent.runtime.packing import EngineStep, Packing
from dumpd.store.format.records import Entry, Role
from dumpd.store.format.roles import is_of_head

_INSIDE_EXPERTS = re.compile(r"(^|\.)experts\.")


class Rows:
    """Cuts the padding off one step's tensors. Its subclasses also keep out what other requests put there."""

    def __init__(self, step: EngineStep) -> None:
        self.described = step
        self._packing: Packing | None = None
        self._kept: list[int] = []
        self._tokens: list[range] = []
        self._logits: list[range] = []
        self._counts = (0, 0)
        """Of tokens and of rows of logits, with the padding."""
        self._fits_graph = False

    @property
    def awaits_packing(self) -> bool:
        return self._packing is None and self.described.packing is not None

    def is_bookkeeping(self, parameter: object) -> bool:
        return parameter in self.described.bookkeeping

    def begin_pass(self) -> None:
        """On the thread that runs the pass."""

    def end_pass(self) -> None:
        """On the same thread."""

    def read_packing(self, arguments: dict[str, Any]) -> None:
        """As the root starts, with its arguments by name."""
        if self.described.packing is None:
            raise ValueError("it names several requests, and gives no packing")
        packing = _as_padded(self.described.packing(), arguments)
        ends = list(itertools.accumulate(map(int, packing.lengths)))
        if len(ends) != len(packing.requests) or max(ends, default=0) > packing.token_ids.shape[-1]:
            raise ValueError("the requests' lengths do not fit the tokens")
        named = enumerate(packing.requests)
        self._kept = [at for at, name in named if self._is_wanted(name)]
        owners = range(len(ends)) if packing.logit_owners is None else packing.logit_owners
        kept = set(self._kept)
        self._tokens = _joined(range(ends[at] - int(packing.lengths[at]), ends[at]) for at in self._kept)
        self._logits = _joined(range(row, row + 1) for row, owner in enumerate(owners) if owner in kept)
        self._packing, self._counts = packing, (packing.token_ids.shape[-1], len(owners))

    def token_metadata(self) -> Iterator[tuple[str, Role, Any]]:
        """Gives what tells the kept tokens apart, under the names that the comparator knows."""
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
        has_rows = entry.kind != "param" and tensor.numel() and not is_inside_experts(entry)
        return real if has_rows and (real := self._rows_by_shape(entry, tensor)) is not None else tensor

    def for_graph(self, token_count: int | None) -> "Rows":
        """Gives the rows as a CUDA graph has them, which may pad the tokens further than the engine has said."""
        padded = copy.copy(self)
        padded._fits_graph = token_count is not None and token_count >= self._counts[0]
        if token_count is not None and padded._fits_graph:
            padded._counts = token_count, self._counts[1]
        return padded

    @property
    def arrangement(self) -> Hashable:
        """Steps that have the same one cut a graph's values alike."""
        return (
            type(self),
            self._packing is None,
            self._fits_graph,
            self._counts,
            *map(tuple, (self._tokens, self._logits)),
        )

    def cut_replayed(self, entry: Entry, tensor: Tensor, evidence: Evidence) -> Tensor:
        """Does the same as `cut`, for a copy that a CUDA graph has made."""
        return self.cut(entry, tensor)

    def _is_wanted(self, request: str) -> bool:
        return True

    def _rows_by_shape(self, entry: Entry, tensor: Tensor) -> Tensor | None:
        choices = [(self._counts[0], self._tokens)]
        if is_of_head(entry):  # A second call is for other rows, such as one request's prompt logprobs.
            choices = [] if entry.call else [(self._counts[1], self._logits), *choices]
        for count, spans in choices if self._packing is not None and tensor.layout is torch.strided else ():
            if entry.role == "positions" and tensor.shape[-1:] == (count,):  # There may be a set for each rotary axis.
                return narrowed(tensor, -1, spans)
            if (axis := self._axis(tensor.shape, count)) is not None:
                return narrowed(tensor, axis, spans)
        return None

    def _axis(self, shape: Sequence[int], count: int) -> int | None:
        assert self._packing is not None
        if shape and shape[0] == count and (self._packing.token_ids.ndim == 1 or len(shape) <= 2):
            return 0
        # Heads may come before tokens, and there may be as many.
        is_ambiguous = len(shape) > 3 and shape[2] == count > 1
        return 1 if tuple(shape[:2]) == (1, count) and not is_ambiguous else None


def _as_padded(packing: Packing, arguments: dict[str, Any]) -> Packing:
    """The engine may have padded the tokens since it described them, to fit a graph that the root goes on to replay."""
    ids, positions = arguments.get("input_ids"), arguments.get("positions")
    if isinstance(ids, Tensor) and ids.ndim == packing.token_ids.ndim and ids.shape[-1] > packing.token_ids.shape[-1]:
        return dataclasses.replace(packing, token_ids=ids, positions=positions)
    return packing


def is_inside_experts(entry: Entry) -> bool:
    """An expert's rows are in the router's order."""
    return _INSIDE_EXPERTS.search(f"{entry.parent}." if entry.module is None else entry.module) is not None


def narrowed(tensor: Tensor, axis: int, spans: list[range]) -> Tensor:
    if spans == [range(tensor.shape[axis])]:
        return tensor
    parts = [tensor.narrow(axis, span.start, len(span)) for span in spans or [range(0)]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _joined(spans: Iterator[range]) -> list[range]:
    joined: list[range] = []
    for span in spans:
        if joined and joined[-1].stop == span.start:
            span = range(joined.pop().start, span.stop)
        joined.append(span)
    return joined
