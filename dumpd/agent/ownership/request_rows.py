"""Cuts a step down to what is shown to be one request's."""

import contextlib
import re
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dumpd.agent.ownership.evidence import Evidence, OrderedMemory
from dumpd.agent.ownership.listing import read_listing
from dumpd.agent.ownership.marks import Flags, Marks
from dumpd.agent.ownership.rows import Rows, is_inside_experts, narrowed
from dumpd.agent.ownership.screen import Screen
from dumpd.agent.ownership.tables import Tables, is_positional
from dumpd.agent.ownership.watch import Watch
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.packing import EngineStep
from dumpd.agent.runtime.tags import current_request
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_of_head, last_word, role_by_name

_BY_TOKEN = re.compile(r"(inputs?_embed(ding)?s|hidden_states?|residual|token_type_ids)$")
_HANDED_ON = ("intermediate_tensors", "pp_proxy_tensors")
_BESIDE_LOGITS = re.compile(r"(^|\.)output\.(\d+\.)*(?!\w*logits$)[^\d.]")
"""Another field of a head's result, such as the log-probs of the prompts that asked for them, has rows of its own."""
_RESULTS = ("output", "output.0", "output.logits", "output.last_hidden_state")


class NotShownError(UncapturableError):
    """Drops a value that is not shown to be the wanted request's."""

    def __init__(self) -> None:
        super().__init__("the request's rows could not be told from other requests'. Leave it out with the filter")


class RequestRows(Rows):
    """Follows the rows of a shared step through its operators, and keeps only the wanted request's."""

    _watch_class = Watch

    def __init__(
        self, step: EngineStep, wanted: str, vocabulary: Set[object], tables: Tables, *, may_run_compiled: bool
    ) -> None:
        super().__init__(step)
        others = (names for request in step.requests if wanted not in (names := step.names_of(request)))
        self.screen = Screen(vocabulary, wanted, {str(name) for names in others for name in names})
        self._wanted = wanted
        self._outer_requests = {current_request()}
        self._may_run_compiled = may_run_compiled
        self._watch = self._watch_class(
            lambda tensor: self._axis(tensor.shape, self._counts[0]),
            tables,
            vocabulary,
            may_run_compiled=may_run_compiled,
        )
        self._has_watched = self._is_watching = False
        self._foreign: Flags = np.ones(0, bool)
        self._graph_keeps_rows: bool | None = None
        """While a compiled graph runs: whether its rows are in the tokens' order."""

    @property
    def claimant(self) -> str | None:
        """Whose request this thread says it works on. A block around the step or the root says nothing of its parts."""
        return None if (request := current_request()) in self._outer_requests else request

    @property
    def is_claimed(self) -> bool:
        return self.claimant == self._wanted

    def begin_pass(self) -> None:
        """The packing describes the step's first pass alone."""
        if not self._has_watched and (dispatch.MODES_SPARE_COMPILED_CODE or not self._may_run_compiled):
            self._has_watched = self._is_watching = True
            dispatch.push_mode(self._watch)

    def end_pass(self) -> None:
        if self._is_watching:
            self._is_watching = False
            dispatch.remove_mode(self._watch)
        self._watch.end()

    @contextlib.contextmanager
    def in_a_graph(self, inputs: Sequence[Any], listing: str, results: list[Any]) -> Iterator[None]:
        """Stands in for following the operators, which a compiled graph has fused. The caller fills `results`."""
        looked_up: Set[int] | None = frozenset()
        if self._foreign.any():  # Otherwise all rows are the request's, wherever they go.
            looked_up = read_listing(listing).inputs_looked_up(self._counts[0])
        with torch_private.unobserved():
            is_followed = self._is_watching and looked_up is not None and self._watch.keeps_order(inputs, looked_up)
        outer, self._graph_keeps_rows = self._graph_keeps_rows, is_followed
        try:
            with dispatch.without_mode(self._watch):
                yield
            with contextlib.suppress(Exception), torch_private.unobserved():  # An unmarked result is dropped.
                for _, result in flatten("", results) if self._graph_keeps_rows else ():
                    if isinstance(result, Tensor):
                        self._watch.note_in_order(result)
        finally:
            self._graph_keeps_rows = outer

    @contextlib.contextmanager
    def in_an_operator(self) -> Iterator[None]:
        """Follows the rows through a module that one of the engine's operators calls, such as a router's linear."""
        if is_off := self._is_watching and self._graph_keeps_rows is None and not dispatch.is_entered(self._watch):
            dispatch.push_mode(self._watch)
        try:
            yield
        finally:
            if is_off:
                dispatch.remove_mode(self._watch)

    def is_bookkeeping(self, parameter: object) -> bool:
        """The request's own bounds and id are stored in place of the batch's."""
        is_replaced = self._packing is not None and role_by_name(str(parameter)) in ("bounds", "requests")
        return is_replaced or super().is_bookkeeping(parameter)

    def read_packing(self, arguments: dict[str, Any]) -> None:
        self._outer_requests.add(current_request())
        super().read_packing(arguments)
        packing, count = self._packing, self._counts[0]
        assert packing is not None
        self._foreign = np.ones(count, bool)
        for span in self._tokens:
            self._foreign[span.start : span.stop] = False
        self.screen.vocabulary |= {count, sum(map(int, packing.lengths)), len(packing.requests)}
        if not self._is_watching:  # A change in place would go unseen.
            return
        given = [each for each in (packing.token_ids, packing.positions) if each is not None]
        with torch_private.unobserved():
            numbers = torch.from_numpy(np.repeat(np.arange(len(packing.lengths)), [*map(int, packing.lengths)]))
            self._watch.begin(self._foreign, [*given, numbers])
            self._vouch_for_packing()
            for tensor, is_last in _by_token(arguments):
                last = tensor.ndim - 1 if is_last and tensor.shape[-1:] == (count,) else None
                if (axis := self._axis(tensor.shape, count) if last is None else last) is not None:
                    self._watch.vouch_for(tensor, axis)
            for _, table in flatten("", [value for name, value in arguments.items() if is_positional(name)]):
                if isinstance(table, Tensor):
                    self._watch.origins.note_inside(table)

    def cut(self, entry: Entry, tensor: Tensor) -> Tensor:
        """Raises `NotShownError` for a tensor that must be left out."""
        if entry.kind == "param" or (not tensor.numel() and self.screen.safe_name(entry) == entry.name):
            return tensor
        is_unfilled = self._watch.unwritten.still_awaits_kernel(tensor, entry.kind)
        if is_unfilled or self.screen.names_another(entry):
            raise NotShownError
        # A graph reuses its inputs' memory, whose marks then say nothing.
        marks = self._watch.marks_of(tensor) if tensor.numel() and self._graph_keeps_rows is None else None
        if marks is None and self._watch.unwritten.lies_in(tensor):
            raise NotShownError
        if marks is None and self.is_claimed:
            return tensor
        if self._packing is None or tensor.layout is not torch.strided or is_inside_experts(entry):
            raise NotShownError
        if marks is not None and not marks.is_constant:
            own = self._shown_rows(entry, tensor, marks)
        elif (
            marks is not None
            or self._graph_keeps_rows
            or self._is_of_the_packing(tensor)
            or self._has_the_engines_word(entry)
        ):
            own = self._rows_by_shape(entry, tensor)
            own = tensor if own is None and isinstance(tensor, torch.nn.Parameter) else own
        else:
            own = None
        if own is None:
            raise NotShownError
        return own

    def cut_replayed(self, entry: Entry, tensor: Tensor, evidence: Evidence) -> Tensor:
        if self._packing is None or not self._fits_graph or self.screen.names_another(entry):
            raise NotShownError
        if (axis := evidence.axis) is not None:
            each = evidence.rows_per_token
            return narrowed(tensor, axis, [range(span.start * each, span.stop * each) for span in self._tokens])
        own = tensor if evidence.is_whole else self._rows_by_shape(entry, tensor) if evidence.is_handed_out else None
        if own is None:
            raise NotShownError
        return own

    def note_replay(self, ordered: Sequence[OrderedMemory]) -> None:
        """A CUDA graph has run, unseen. It has left the tokens' rows in `ordered`, and anything elsewhere."""
        self._watch.note_replay(ordered)
        self._vouch_for_packing()

    def _vouch_for_packing(self) -> None:
        if (packing := self._packing) is not None and self._is_watching:
            for tensor in (packing.token_ids, packing.positions):
                if tensor is not None and tensor.shape[-1:] == (self._counts[0],):
                    self._watch.vouch_for(tensor, tensor.ndim - 1)

    def _is_wanted(self, request: str) -> bool:
        return self._wanted in self.described.names_of(request)

    def _shown_rows(self, entry: Entry, tensor: Tensor, marks: Marks) -> Tensor | None:
        foreign, count = marks.foreign, self._counts[0]
        if (columns := marks.columns) is not None:
            is_square = tensor.shape[-2:] == (count, count) and marks.axis in (None, tensor.ndim - 2, tensor.ndim - 1)
            is_square = is_square and all(np.array_equal(each, self._foreign) for each in (foreign, columns.foreign))
            if is_square and (columns.is_weights or not columns.has_unknown):
                return narrowed(narrowed(tensor, -1, self._tokens), -2, self._tokens)
            if not (columns.is_weights or columns.is_own):
                return None
        if not foreign.any():
            return tensor
        if marks.axis is None:
            return None
        # Each token may have several rows in a row, as when heads are normalized one by one.
        each, rest = divmod(len(foreign), count)
        choices = [[range(span.start * each, span.stop * each) for span in self._tokens]] * (not rest)
        if len(foreign) == self._counts[1] and (is_of_head(entry) or len(foreign) != count):
            choices.insert(0, self._logits)
        for spans in choices:
            is_own = not any(foreign[span.start : span.stop].any() for span in spans)
            if is_own and sum(map(len, spans)) == len(foreign) - foreign.sum():
                return narrowed(tensor, marks.axis, spans)
        return None

    def _is_of_the_packing(self, tensor: Tensor) -> bool:
        """For where no operator can be followed."""
        packing, is_unwatched = self._packing, not self._has_watched
        return is_unwatched and packing is not None and (tensor is packing.token_ids or tensor is packing.positions)

    def _has_the_engines_word(self, entry: Entry) -> bool:
        """The engine itself hands out the rows of the logits and of the root's result, by its packing."""
        if entry.kind == "manual":
            return last_word(entry.name) == "logits" and is_of_head(entry)
        if entry.is_of_root("input"):  # It may be a cache.
            return False
        if is_of_head(entry):
            return _BESIDE_LOGITS.search(entry.name) is None
        return self._may_run_compiled and entry.name in _RESULTS


def _by_token(arguments: dict[str, Any]) -> Iterator[tuple[Tensor, bool]]:
    """The root's arguments that run over the tokens, and whether they may do so along their last axis."""
    for place, (name, value) in enumerate(arguments.items()):
        held = getattr(value, "tensors", value) if name in _HANDED_ON else value
        for leaf_name, leaf in flatten(name, held):
            role = role_by_name(leaf_name)
            is_named = role in ("token_ids", "positions") or _BY_TOKEN.match(last_word(leaf_name)) or name in _HANDED_ON
            # A number among the keys is a place in a list, whose items may be requests.
            is_listed = any(key.isdecimal() for key in leaf_name.split(".")[1:])
            if isinstance(leaf, Tensor) and not is_listed and (is_named or (not place and leaf is value)):
                yield leaf, role == "positions"
