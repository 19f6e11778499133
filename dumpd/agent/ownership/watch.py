"""Follows a step's tokens through its operators, since a tensor's shape does not tell whose each row is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from dumpd.agent.ownership.call import OperatorCall
from dumpd.agent.ownership.fresh import FreshMemory
from dumpd.agent.ownership.ledger import Ledger
from dumpd.agent.ownership.marks import Flags, Marks
from dumpd.agent.ownership.rules import rule_for, written_by
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch


class Watch(dispatch.QuietMode):
    """It reads shapes, and indices that are on the host, and runs nothing on a device."""

    def __init__(self, token_axis: Callable[[Tensor], int | None], *, may_run_compiled: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._token_axis = token_axis
        self._ledger = Ledger()
        self.fresh = FreshMemory()
        self._tokens: Flags | None = None
        self._known_values: list[Tensor] = []
        self._has_failed = False
        self._awaits_lookup = may_run_compiled

    def begin(self, foreign: Flags, known_values: list[Tensor]) -> None:
        """A tensor that equals one of `known_values` is in the tokens' order, however the model came by it."""
        self._tokens, self._known_values = foreign, [each for each in known_values if each.is_cpu]

    def end(self) -> None:
        self._known_values, self.fresh = [], FreshMemory()
        self._ledger.give_back()

    def vouch_for(self, tensor: Tensor, axis: int) -> None:
        assert self._tokens is not None
        self._ledger.lend(tensor, Marks(self._tokens, axis))

    def marks_of(self, tensor: Tensor) -> Marks | None:
        if self._has_failed:
            return None
        marks = self._ledger.read(tensor)
        if marks is None and (marks := self._by_shape(tensor)) is not None and not self._is_known(tensor):
            return None
        return marks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dispatch.runs_local_operators, types)):
            return NotImplemented
        if self._tokens is None or dispatch.is_faking():
            return dispatch.run_as_called(func, args, kwargs)
        if dispatch.has_parts(func) and dispatch.are_plain(types, args):
            return dispatch.run_in_parts(self, func, args, kwargs)
        result = dispatch.run_as_called(func, args, kwargs)
        self.note_result(func, args, kwargs, result)
        return result

    def note_result(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if self._tokens is None:
            return
        try:
            with torch_private.without_overrides():
                if not dispatch.only_makes_a_view(func):
                    self._follow(
                        OperatorCall(func, args, kwargs, self.marks_of, self._by_shape, len(self._tokens)), result
                    )
                elif isinstance(args[0], nn.Parameter):
                    self._ledger.read(args[0])
        except Exception:  # Marks that it should have changed would be wrong from here on.
            self._has_failed = True

    def _follow(self, call: OperatorCall, result: Any) -> None:
        # Engines mask a sharded vocabulary's ids in compiled code, which cannot be followed.
        if self._awaits_lookup and dispatch.operator_name(call.func) == "aten::embedding":
            self._awaits_lookup, ids = False, call.args[1]
            if self.marks_of(ids) is None and (marks := self._by_shape(ids)) is not None:
                self._ledger.lend(ids, marks)
        rule, call.results = rule_for(call.func), written_by(call.func, call, result)
        for tensor, marks in [(each, rule(call, each)) for each in call.results if each.numel()]:
            self._ledger.write(tensor, marks)
        if dispatch.operator_name(call.func).startswith(("aten::empty", "aten::new_empty")):
            self.fresh.note_made(call.results)
        else:
            self.fresh.note_used((*call.inputs, *call.results))

    def _by_shape(self, tensor: Tensor) -> Marks | None:
        axis = None if self._tokens is None or not dispatch.has_plain_storage(tensor) else self._token_axis(tensor)
        return None if axis is None or self._tokens is None else Marks(self._tokens, axis)

    def _is_known(self, tensor: Tensor) -> bool:
        if not tensor.is_cpu or self._tokens is None or tensor.numel() != len(self._tokens):
            return False
        with torch_private.unobserved():
            alike = (each for each in self._known_values if each.numel() == tensor.numel())
            return any(bool((tensor.flatten() == each.flatten()).all()) for each in alike)
