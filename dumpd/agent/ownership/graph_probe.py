"""Follows the tokens through a pass while a CUDA graph of it is captured, for whatever requests its replays hold."""

import contextlib
from collections.abc import Collection, Set
from typing import Any

import numpy as np
from torch import Tensor

from dumpd.agent.ownership import rules
from dumpd.agent.ownership.call import OperatorCall
from dumpd.agent.ownership.evidence import Evidence, OrderedMemory
from dumpd.agent.ownership.marks import OUTSIDE, Flags, Marks, of_requests
from dumpd.agent.ownership.own_step import OwnStep
from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.ownership.tables import Tables
from dumpd.agent.ownership.watch import Watch
from dumpd.agent.runtime.packing import EngineStep, Packing
from dumpd.agent.staging import peek
from dumpd.agent.staging.snapshot import UncapturableError
from dumpd.store.format.records import Entry
from dumpd.store.format.roles import is_of_head, role_by_name

_FIRST, _REST = "the graph's first token", "the graph's other tokens"


class _StrictWatch(Watch):
    """Trusts only what has all the tokens, in their order.

    A slice, a shift or a single row may be right for the first token and wrong for another. Without those, no rule
    treats one token differently from the next, so what holds for the first holds for all.
    """

    def _read_written(self, tensor: Tensor) -> Marks | None:
        marks = super()._read_written(tensor)
        return marks if marks is None or not self._is_out_of_order(marks) else _all_foreign(marks)

    def _old_rows(self, tensor: Tensor, axis: int | None) -> Flags | None:
        """Old memory in a later token's row would not show, since that row is foreign already."""
        return None if (old := super()._old_rows(tensor, axis)) is None else np.ones_like(old)

    def _write(self, call: OperatorCall, tensor: Tensor, marks: Marks | None, *, has_own: bool) -> None:
        if marks is not None and not marks.is_constant and self._may_move_rows(call, marks):
            marks = _all_foreign(marks)
        given = *call.inputs, *call.kwargs.values()
        is_part = tensor.nbytes != tensor.untyped_storage().nbytes() and any(tensor is each for each in given)
        before = call.marks(tensor) if is_part else None
        super()._write(call, tensor, marks, has_own=has_own)
        # The other tokens' rows are foreign already, so their marks would not show what has been put into them.
        is_unshown = marks is None or marks is OUTSIDE or self._is_out_of_order(marks)
        if is_part and (is_unshown or (before is not None and self._is_out_of_order(before))):
            self._ledger.forget(tensor)
            self.origins.note_outside(tensor)

    def _may_move_rows(self, call: OperatorCall, marks: Marks) -> bool:
        """Whether the result could have the tokens' marks by chance, as a row of zeros ahead of shifted rows has."""
        if self._tokens is None or len(self._tokens) == 1:
            return False
        if any(each.ndim and peek.can_read(each) for each in call.inputs):  # The rules would follow such an index.
            return True
        if rules.rule_for(call.func) is rules.joined and call.named.get("dim", 0) % call.results[0].ndim == marks.axis:
            return True
        given = [each for each in of_requests(map(call.marks, call.inputs)) if each is not OUTSIDE]
        return bool(given) and all(map(self._is_out_of_order, given))

    def _is_out_of_order(self, marks: Marks) -> bool:
        if marks is OUTSIDE or marks.is_constant or (tokens := self._tokens) is None or len(tokens) == 1:
            return False
        each, rest = divmod(len(marks.foreign), len(tokens))
        return bool(rest) or not np.array_equal(marks.foreign, tokens.repeat(each))


def _all_foreign(marks: Marks) -> Marks:
    return marks if marks is OUTSIDE else marks._replace(foreign=np.ones_like(marks.foreign))


class GraphProbe(RequestRows):
    """Takes the first token for a wanted request's, and sees what would be kept of each value."""

    _watch_class = _StrictWatch

    def __init__(self, bookkeeping: Collection[str], vocabulary: Set[object], tables: Tables) -> None:
        described = EngineStep((_FIRST, _REST), self._made_up_packing, bookkeeping)
        super().__init__(described, _FIRST, vocabulary, tables, may_run_compiled=True)
        self._own_step = OwnStep(described, tables)
        self._tokens_given: Tensor | None = None

    @property
    def token_count(self) -> int | None:
        return None if self._tokens_given is None else self._tokens_given.shape[-1]

    def read_packing(self, arguments: dict[str, Any]) -> None:
        if self._own_step.knows_arguments:
            return
        self._own_step.read_packing(arguments)
        by_role = {role_by_name(name): value for name, value in arguments.items() if isinstance(value, Tensor)}
        tokens = by_role.get("token_ids", by_role.get("positions"))
        if tokens is not None and tokens.numel():
            # Positions may have a row for each rotary axis.
            self._tokens_given = tokens[0] if tokens.ndim > 1 and len(tokens) > 1 else tokens
            if self._is_watching and (self._tokens_given is tokens or "token_ids" not in by_role):
                super().read_packing(arguments)

    def evidence_of(self, entry: Entry, tensor: Tensor) -> Evidence:
        found = Evidence()
        with contextlib.suppress(UncapturableError):
            self._own_step.cut(entry, tensor)
            found = Evidence(may_be_a_cache=False)
        if self._packing is None:
            return found
        has_marks = self._graph_keeps_rows is None and self._watch.marks_of(tensor) is not None
        if is_of_head(entry) and self._has_the_engines_word(entry) and not has_marks:
            return found._replace(is_handed_out=not self._watch.unwritten.still_awaits_kernel(tensor, "input"))
        try:
            kept = self.cut(entry, tensor).shape
        except UncapturableError:
            return found
        axes = [axis for axis, size in enumerate(tensor.shape) if kept[axis] != size]
        if len(axes) == 1:
            return found._replace(axis=axes[0], rows_per_token=kept[axes[0]])
        return found._replace(is_whole=not axes)

    def ordered_memory(self) -> list[OrderedMemory]:
        return self._watch.ordered_memory()

    def _made_up_packing(self) -> Packing:
        assert self._tokens_given is not None
        return Packing((_FIRST, _REST), (1, self._tokens_given.shape[-1] - 1), self._tokens_given, logit_owners=())
