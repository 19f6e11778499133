"""Follows a step's tokens through its operators, since a tensor's shape does not tell whose each row is."""

import re
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor, nn

from dumpd.agent.ownership import attention, picks, rules
from dumpd.agent.ownership.accesses import Access, Kind
from dumpd.agent.ownership.call import OperatorCall
from dumpd.agent.ownership.evidence import OrderedMemory
from dumpd.agent.ownership.ledger import Ledger
from dumpd.agent.ownership.marks import OUTSIDE, Flags, Marks, is_all_foreign
from dumpd.agent.ownership.operator_watch import OperatorWatch
from dumpd.agent.ownership.origins import Origins
from dumpd.agent.ownership.tables import Tables
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.staging import peek

_OF_EXPERTS = re.compile(r"moe|expert")
_MAX_LITERAL = 1024


class Watch(OperatorWatch):
    """Marks, for each operator's result, the rows that hold something of another request.

    It reads shapes, and indices that are on the host, and runs nothing on a device.
    """

    def __init__(
        self,
        token_axis: Callable[[Tensor], int | None],
        tables: Tables,
        vocabulary: Set[object],
        *,
        may_run_compiled: bool,
    ) -> None:
        super().__init__()
        self._token_axis = token_axis
        self._ledger = Ledger()
        self._tables, self._vocabulary = tables, vocabulary
        self.origins = Origins(tables)
        self._tokens: Flags | None = None
        self._known_values: list[Tensor] = []
        self._has_mixed_channels = False
        self._replayed: Sequence[OrderedMemory] = ()
        self._awaits_lookup = may_run_compiled

    def begin(self, foreign: Flags, known_values: list[Tensor]) -> None:
        """A tensor that equals one of `known_values` is in the tokens' order, however the model came by it."""
        self.origins.begin()
        self._tokens, self._known_values = foreign, known_values

    def end(self) -> None:
        self._known_values, self.origins = [], Origins(self._tables)
        self._ledger.give_back()
        self._replayed = ()

    def vouch_for(self, tensor: Tensor, axis: int) -> None:
        assert self._tokens is not None
        self._ledger.lend(tensor, Marks(self._tokens, axis))

    def keeps_order(self, inputs: Sequence[Any], looked_up: Set[int]) -> bool:
        """Whether a graph is given rows in the tokens' order alone, and picks rows from the model's tables alone."""
        tensors = {place: each for place, each in enumerate(inputs) if isinstance(each, Tensor)}
        are_tables = all(place in tensors and self.origins.is_table(tensors[place]) for place in looked_up)
        return self._tokens is not None and are_tables and all(map(self._is_in_order, tensors.values()))

    def note_in_order(self, tensor: Tensor) -> None:
        if (marks := self._by_shape(tensor)) is not None and not self.origins.is_inside(tensor):
            self._ledger.write(tensor, marks)
            self.origins.note_inside(tensor)

    def _is_in_order(self, tensor: Tensor) -> bool:
        if (marks := self._read(tensor)) is None:
            return not self.origins.is_unordered(tensor)
        if marks is OUTSIDE:
            return tensor.numel() <= 1
        is_by_token = self._tokens is not None and np.array_equal(marks.foreign, self._tokens)
        return marks.is_constant or (is_by_token and marks.columns is None)

    def ordered_memory(self) -> list[OrderedMemory]:
        """Lists the memory that now holds a row for each token, in their order."""
        if self._tokens is None or self._has_failed:
            return []
        return list(self._ledger.in_order(self._tokens, self.unwritten.partly_written()))

    def note_replay(self, ordered: Sequence[OrderedMemory]) -> None:
        """A graph can write only to memory that is older than the step."""
        self._ledger.keep_only(self.origins.made_or_tables)
        self._replayed = ordered

    def marks_of(self, tensor: Tensor) -> Marks | None:
        """None where nothing is known of its rows."""
        return None if (marks := self._read(tensor)) is OUTSIDE else marks

    def _read(self, tensor: Tensor) -> Marks | None:
        """A row that holds old memory may hold any request's."""
        if (marks := self._read_written(tensor)) is OUTSIDE:
            return marks
        axis = None if marks is None else marks.axis
        if (old := self._old_rows(tensor, axis)) is None:
            return marks
        return Marks(old) if marks is None else marks._replace(foreign=marks.foreign | old, is_constant=False)

    def _old_rows(self, tensor: Tensor, axis: int | None) -> Flags | None:
        return self.unwritten.rows_of(tensor, axis)

    def _read_written(self, tensor: Tensor) -> Marks | None:
        """The marks of what has been written, which are those that a further write adds to."""
        if self._has_failed or self.origins.was_table(tensor):
            return OUTSIDE
        if (marks := self._ledger.read(tensor)) is not None:
            return marks
        if (marks := self._by_shape(tensor)) is not None and (
            self._is_known(tensor) or self._was_replayed(tensor, marks)
        ):
            return marks
        return None if self.origins.is_inside(tensor) else OUTSIDE

    @property
    def _is_ready(self) -> bool:
        return self._tokens is not None

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, access: Access | None) -> None:
        def read(tensor: Tensor) -> Marks | None:
            return self._read(tensor) if access is None or access.reads(tensor) else self._read_written(tensor)

        assert self._tokens is not None
        if not dispatch.only_makes_a_view(func):
            facts = len(self._tokens), self.origins, self._has_mixed_channels
            call = OperatorCall(func, args, kwargs, read, self._by_shape, *facts)
            self._follow(call, result, allocates=access is not None and access.kind is Kind.ALLOCATES)
        elif isinstance(args[0], nn.Parameter):
            self._ledger.read(args[0])
        elif dispatch.operator_name(func) == "aten::lift_fresh" and self._is_literal(result):
            self.origins.note_inside(result)
        if access is not None:
            self.unwritten.after(access, result)

    def _follow(self, call: OperatorCall, result: Any, *, allocates: bool) -> None:
        # Engines mask a sharded vocabulary's ids in compiled code, which cannot be followed.
        if self._awaits_lookup and dispatch.operator_name(call.func) == "aten::embedding":
            self._awaits_lookup, ids = False, call.args[1]
            if self.marks_of(ids) is None and (marks := self._by_shape(ids)) is not None:
                self._ledger.lend(ids, marks)
        rule, call.results = rules.rule_for(call.func), rules.written_by(call.func, call, result)
        every = [(each, call.marks(each)) for each in call.inputs]
        own = [each for each, marks in every if marks and marks is not OUTSIDE and not marks.is_constant]
        is_drawn = _draws_from_a_cache(call, rule, has_own=bool(own))
        is_given_rows = rule is not rules.filled and (bool(own) or any(map(call.is_unordered, call.inputs)))
        for tensor, marks in [(each, rules.marks_for(call, rule, each)) for each in call.results if each.numel()]:
            self._write(call, tensor, marks, has_own=bool(own))
            if marks is None and (is_given_rows or allocates):
                self.origins.note_unordered(tensor)
            if is_drawn and not any(tensor is each for each in call.inputs):
                self.origins.note_drawn(tensor)
        self._has_mixed_channels |= bool(own) and isinstance(rule, attention.ProductRule)

    def _write(self, call: OperatorCall, tensor: Tensor, marks: Marks | None, *, has_own: bool) -> None:
        origins, is_in_place = self.origins, any(tensor is each for each in (*call.inputs, *call.kwargs.values()))
        is_older = is_in_place and (call.marks(tensor) is OUTSIDE or origins.is_table(tensor))
        if is_older and has_own:
            is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
            if is_whole and marks and origins.is_position_table(tensor):  # It is chosen anew by each batch's length.
                self._ledger.write(tensor, marks)
                return
            is_overwritten = is_whole and marks and not marks.foreign.all()
            if origins.is_table(tensor) or not is_overwritten:
                origins.note_cache(tensor)
            if origins.is_table(tensor):
                self._ledger.forget(tensor)
                return
        if marks is None:
            is_outside = is_older or _has_anothers_data(call)
        else:
            has_outside = marks is OUTSIDE or any(call.marks(each) is OUTSIDE for each in call.inputs)
            is_outside = has_outside and is_all_foreign(marks) and (is_older or not has_own)
        if is_older and origins.is_table(tensor) and not _has_anothers_data(call):  # The model rebuilds a table.
            return
        is_lost = marks is not None and bool(marks.foreign.any()) and not self._can_keep_marks(tensor, is_in_place)
        is_copy = dispatch.operator_name(call.func) == "aten::copy_" and dispatch.has_plain_storage(tensor)
        if is_older or is_outside or is_lost or not (is_copy and marks and self._ledger.replace_rows(tensor, marks)):
            self._ledger.write(tensor, None if is_outside else marks)
        if is_outside or is_lost:
            origins.note_outside(tensor)
        elif not is_in_place:
            origins.note_inside(tensor)

    def _can_keep_marks(self, tensor: Tensor, is_in_place: bool) -> bool:
        """A sparse tensor cannot, nor can a table of which this is a part. Either would then pass for a table."""
        if not dispatch.has_plain_storage(tensor):
            return False
        is_part = is_in_place and tensor.nbytes != tensor.untyped_storage().nbytes()
        return not is_part or self.origins.is_unordered(tensor) or self._ledger.has_rows_around(tensor)

    def _is_literal(self, tensor: Tensor) -> bool:
        """Whether `torch.tensor` made it of one number, as an operator takes, or of the model's configuration."""
        if tensor.numel() == 1 or tensor.numel() > _MAX_LITERAL or (values := peek.values(tensor)) is None:
            return tensor.numel() == 1
        known = [each for each in self._vocabulary if type(each) in (int, float) and abs(each) < 2**63]  # type: ignore[arg-type]
        return bool(np.isin(values.astype(np.float32), np.array(known, np.float32)).all())

    def _by_shape(self, tensor: Tensor) -> Marks | None:
        axis = None if self._tokens is None or not dispatch.has_plain_storage(tensor) else self._token_axis(tensor)
        return None if axis is None or self._tokens is None else Marks(self._tokens, axis)

    def _was_replayed(self, tensor: Tensor, marks: Marks) -> bool:
        return any(each.holds_rows_of(tensor, marks.axis or 0) for each in self._replayed)

    def _is_known(self, tensor: Tensor) -> bool:
        if self._tokens is None or tensor.numel() != len(self._tokens) or (values := peek.values(tensor)) is None:
            return False
        alike = (peek.values(each) for each in self._known_values if each.numel() == tensor.numel())
        return any(each is not None and np.array_equal(values.flatten(), each.flatten()) for each in alike)


def _has_anothers_data(call: OperatorCall) -> bool:
    """For a result whose rows are not followed, which would otherwise pass for the step's own."""
    name = dispatch.operator_name(call.func)
    if name.startswith(("aten::new_", "aten::full_like")) or (
        not name.startswith("aten::") and _OF_EXPERTS.search(name)
    ):
        return False  # The first take only a shape, and the experts' kernels work in buffers that outlast the step.
    data = (call.marks(each) for each in call.inputs if each.is_floating_point() or each is call.inputs[0])
    return any(marks and (marks.foreign.all() or (marks.columns and not marks.columns.is_own)) for marks in data)


def _draws_from_a_cache(call: OperatorCall, rule: rules.Rule, *, has_own: bool) -> bool:
    """Whether its results are keys or values that the model has chosen. What attention makes of those is not."""
    origins, given = call.origins, call.inputs
    if not given or rule in (attention.fused, rules.kernel):
        return False
    if isinstance(rule, attention.ProductRule):
        return origins.is_from_a_cache(call.args[rule.left])
    if rule is rules.joined and has_own and any(call.marks(each) is OUTSIDE for each in given):
        return True
    is_picked = rule in (picks.indexed, picks.gathered) and origins.is_cache(given[0])
    return is_picked or any(map(origins.is_from_a_cache, given))
