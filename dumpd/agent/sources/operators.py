"""`ops`: a dispatch mode that is on while a selected module runs, and hands over each operator's result."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.source_lines import calling_line
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.session.step import Step, describe
from dumpd.agent.sources.operator_collectives import Collectives, is_collective
from dumpd.agent.staging.snapshot import dtype_name
from dumpd.store.format.records import Entry, Operator

_NO_VALUES = ("empty", "new_empty", "resize_", "set_", "detach", "alias", "record_stream", "_record_function")
"""Memory that nothing has written yet, and autograd's own bookkeeping."""
_REAL_RESULTS = {
    "aten.mkldnn_rnn_layer": 3,
    "aten._cudnn_rnn": 3,
    "aten.cudnn_batch_norm": 3,
    "aten._scaled_dot_product_flash_attention": 2,
    "aten._scaled_dot_product_efficient_attention": 2,
    "aten._scaled_dot_product_cudnn_attention": 2,
}
"""The results after so many are a kernel's workspace and random state, which it may leave unwritten."""


class _Thread(threading.local):
    mode: "_Mode | None" = None


class Operators:
    """A module's call enters and leaves within one Python frame, so neither an error nor a disable strands a mode."""

    def __init__(self, plan: Plan, selects: Callable[[Entry, Step], bool]) -> None:
        self.is_idle = bool(plan.hooked or plan.operator_paths)
        """Whether it has kept none. A rank that the filter leaves out has none to keep."""
        self.selects = selects
        self._paths = plan.operator_paths
        self._thread = _Thread()

    def pause(self) -> bool:
        """dumpd's own work is not the model's. Returns what to give to `resume`."""
        if (mode := self._thread.mode) is None:
            return False
        was_paused, mode.is_paused = mode.is_paused, True
        return was_paused

    def resume(self, was_paused: bool) -> None:
        if (mode := self._thread.mode) is not None:
            mode.is_paused = was_paused

    def enter(self, step: Step, site: Site) -> bool:
        """Returns whether `leave` must follow."""
        if site.info.path not in self._paths:
            return False
        if (mode := self._thread.mode) is None:
            mode = self._thread.mode = _Mode(self, step)
            dispatch.push_mode(mode)
        mode.sites.append(site)
        mode.autocasts.append(torch_private.autocast_dtype())
        return True

    def leave(self) -> None:
        if (mode := self._thread.mode) is not None:
            mode.sites.pop()
            mode.autocasts.pop()
            if not mode.sites:
                self._thread.mode = None
                dispatch.remove_mode(mode)
            mode.guarded(mode.collectives.read_finished if mode.sites else mode.collectives.read_rest)


class _Mode(dispatch.QuietMode):
    def __init__(self, operators: Operators, step: Step) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sites: list[Site] = []
        self.autocasts: list[torch.dtype | None] = []
        """As each of those was called. Autocast is off by the time that an operator gets here."""
        self.is_paused = False
        self.collectives = Collectives(step)
        self._operators = operators
        self._step = step
        self._weights: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dispatch.runs_local_operators, types)):
            self.guarded(self._note_weights, args)
            return NotImplemented  # It comes back as the operators and collectives that this rank really runs.
        if self.is_paused or not self.sites or (name := _name_of(func)) is None or dispatch.is_faking():
            return dispatch.run_as_called(func, args, kwargs)
        if self.collectives.is_any_pending:
            self.guarded(self.collectives.before_use, func, (args, kwargs))
        if is_collective(func):
            given = self.guarded(self.collectives.begin, func, args, kwargs, self._entry(name))
            self.guarded(self._add_all, given.inputs if given else ())
            result = dispatch.run_as_called(func, args, kwargs)
            self.guarded(self.collectives.follow, given, result, self._is_selected)
        else:
            result = dispatch.run_as_called(func, args, kwargs)
            self.guarded(self._add_result, func, name, args, result)
        return result

    def note_result(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not self.is_paused and self.sites:
            self.guarded(self._add_result, func, _name_of(func), args, result)

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            self._step.note_problem(f"capturing an operator failed with {describe(error)}.")
            return None

    def _add_result(self, func: Any, name: str, args: Any, result: Any) -> None:
        if getattr(func, "is_view", False):
            self._note_weights(args[:1])
            if dispatch.storage_address(args[0]) in self._weights:  # Those are for `params`.
                return
        entry = self._entry(name)
        if result is None and args and name.endswith("_"):
            result = args[0]
        found = flatten(f"{entry.name}.output", _without_scratch(name, result))
        leaves = [leaf for leaf in found if isinstance(leaf[1], Tensor)]
        self._add_all([(entry.of_operator(leaf_name, "output"), leaf) for leaf_name, leaf in leaves])

    def _add_all(self, found: list[tuple[Entry, Tensor]]) -> None:
        for entry, tensor in found:
            if not tensor.is_meta and self._is_selected(entry):
                self._step.add(entry, tensor)

    def _is_selected(self, entry: Entry) -> bool:
        if is_selected := self._operators.selects(entry, self._step):
            entry.order, self._operators.is_idle = next(self._step.order), False
        return is_selected

    def _entry(self, name: str) -> Entry:
        site, calls = self.sites[-1], self._step.calls
        info, stem = site.info, f"{site.prefix}op.{name}"
        call = calls[series := ("op", stem)]
        calls[series] += 1
        place = info.path, info.module_class, info.layer_id, info.path, call, current_tags()
        autocast = dtype_name(dtype) if (dtype := self.autocasts[-1]) else None
        return Entry(stem, "op", 0, *place, autocast=autocast, op=Operator(name, *calling_line()))

    def _note_weights(self, args: Any) -> None:
        self._weights.update(dispatch.storage_address(each) for each in args if isinstance(each, nn.Parameter))


def _without_scratch(name: str, result: Any) -> Any:
    return result[: _REAL_RESULTS[name]] if name in _REAL_RESULTS else result


@functools.lru_cache(maxsize=4096)
def _name_of(func: Any) -> str | None:
    """As in `aten.mm`, whichever overload runs. None for one that is not worth capturing."""
    namespace, _, own = dispatch.operator_name(func).rpartition("::")
    return None if own.startswith(_NO_VALUES) or namespace in ("prim", "dumpd") else f"{namespace}.{own}"
