"""Implements `ops`, with a dispatch mode that is on while a selected module runs."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.ownership.cache_reads import CacheReads
from dumpd.agent.ownership.own_step import OwnStep
from dumpd.agent.ownership.unwritten import Unwritten
from dumpd.agent.planning.plan import Plan
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime import torch_private_dispatch as dispatch
from dumpd.agent.runtime.flatten import flatten
from dumpd.agent.runtime.sites import Site
from dumpd.agent.runtime.source_lines import calling_line
from dumpd.agent.runtime.tags import current_tags
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step
from dumpd.agent.sources.operators.collectives import CollectiveReader, is_collective
from dumpd.agent.staging.snapshot import dtype_name
from dumpd.store.format.records import End, Entry, Operator

_NO_VALUES = ("empty", "new_empty", "resize_", "set_", "detach", "alias", "record_stream", "_record_function")
"""These give memory that nothing has written yet, or are autograd's own bookkeeping."""
_REAL_RESULTS = {
    "aten.mkldnn_rnn_layer": 3,
    "aten._cudnn_rnn": 3,
    "aten.cudnn_batch_norm": 3,
    "aten._scaled_dot_product_flash_attention": 2,
    "aten._scaled_dot_product_efficient_attention": 2,
    "aten._scaled_dot_product_cudnn_attention": 2,
}
"""Only this many results are real. The rest are a kernel's workspace and random state, which it may leave unwritten."""


class _Thread(threading.local):
    mode: "_Mode | None" = None


class OperatorSource(Source):
    """Captures operators' results.

    It is entered and left within the Python frame of a module's call, so that no error or stop can leave its mode on.
    """

    def __init__(self, plan: Plan, capture: RankCapture) -> None:
        self.has_kept_none = bool(plan.hooked or plan.operator_paths)
        """It starts as False on a rank that the filter leaves out, which has none to keep."""
        self.capture = capture
        self.cache_reads = CacheReads()
        self._paths = plan.operator_paths
        self._thread = _Thread()

    def finish(self, end: End, counter: int) -> None:
        if end.steps and self.capture.has_captured and self.has_kept_none:
            end.problems.append(
                '"ops" was on, and no operator was selected. Filter by `module` or `layer_id`, which they share.'
            )

    def enter(self, step: Step, site: Site) -> bool:
        """Starts on a module's call, if its operators are selected. Returns whether `leave` must follow."""
        if site.info.path not in self._paths:
            return False
        if (mode := self._thread.mode) is None:
            mode = self._thread.mode = _Mode(self, step)
            if isinstance(rows := step.rows, OwnStep) and not rows.is_watching:  # The module runs outside the root.
                mode.watched = rows
                rows.begin_pass()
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
                if mode.watched is not None:
                    mode.watched.end_pass()
            mode.guarded(mode.collectives.read_finished if mode.sites else mode.collectives.read_rest)


class paused:
    """Keeps the operators that dumpd itself runs inside the block out of the capture."""

    def __init__(self, operators: OperatorSource | None) -> None:
        self._mode = None if operators is None else operators._thread.mode

    def __enter__(self) -> None:
        if (mode := self._mode) is not None:
            self._was_paused, mode.is_paused = mode.is_paused, True

    def __exit__(self, *exception: object) -> None:
        if self._mode is not None:
            self._mode.is_paused = self._was_paused


class _Mode(dispatch.QuietMode):
    def __init__(self, operators: OperatorSource, step: Step) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sites: list[Site] = []
        self.autocasts: list[torch.dtype | None] = []
        """The autocast dtype at each of those modules' calls. Autocast is off by the time that an operator gets
        here."""
        self.is_paused = False
        self.watched: OwnStep | None = None
        """The rows whose watch this mode has started, and must end."""
        self.collectives = CollectiveReader(step)
        self._operators = operators
        self._step = step
        self._weights: set[int] = set()
        self._unwritten = Unwritten()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(dispatch.runs_local_operators, types)):
            self.guarded(self._note_weights, args)
            return NotImplemented  # The call comes back as the operators and collectives that this rank really runs.
        if self.is_paused or not self.sites or (name := _name_of(func)) is None or dispatch.is_faking():
            return self._run(func, args, kwargs)
        if self.collectives.is_any_pending:
            self.guarded(self.collectives.before_use, func, (args, kwargs))
        if is_collective(func):
            given = self.guarded(self.collectives.begin, func, args, kwargs, self._entry(name))
            self.guarded(self._add_all, given.inputs if given else ())
            result = self._run(func, args, kwargs)
            self.guarded(self._follow_caches, name, (args, kwargs), result)
            self.guarded(self.collectives.follow, given, result, self._is_selected)
        else:
            result = self._run(func, args, kwargs)
            self.guarded(self._add_result, func, name, args, kwargs, result)
        return result

    def note_result(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not self.is_paused and self.sites:
            self.guarded(self._add_result, func, _name_of(func), args, kwargs, result)

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with torch_private.without_overrides():
                return action(*arguments)
        except Exception as error:
            self._step.note_failure("capturing an operator", error)
            return None

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_followed = not (self.is_paused or getattr(func, "is_view", False) or dispatch.is_faking())
        access = self.guarded(self._unwritten.before, func, args, kwargs) if is_followed else None
        result = dispatch.run_as_called(func, args, kwargs)
        if access is not None:
            self.guarded(self._unwritten.after, access, result)
        return result

    def _add_result(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if getattr(func, "is_view", False):
            self._note_weights(args[:1])
            if dispatch.storage_address(args[0]) in self._weights:  # Views of weights are left to `params`.
                return
            if self._unwritten.lies_in(args[0]):  # No operator has computed what such a view shows.
                return
        entry = self._entry(name)
        if result is None and args and name.endswith("_"):
            result = args[0]
        # An engine's own kernel may return nothing, and write into any of its arguments.
        self._follow_caches(name, (args, kwargs), (args, kwargs) if result is None else result)
        found = flatten(f"{entry.name}.output", _without_scratch(name, result))
        leaves = [leaf for leaf in found if isinstance(leaf[1], Tensor)]
        self._add_all([(entry.of_operator(leaf_name, "output"), leaf) for leaf_name, leaf in leaves])

    def _follow_caches(self, name: str, arguments: Any, result: Any) -> None:
        if isinstance(rows := self._step.rows, OwnStep):
            self._operators.cache_reads.note(rows, name, arguments, result)

    def _add_all(self, found: list[tuple[Entry, Tensor]]) -> None:
        for entry, tensor in found:
            if not tensor.is_meta and self._is_selected(entry):
                self._step.add(entry, tensor)

    def _is_selected(self, entry: Entry) -> bool:
        if is_selected := self._operators.capture.selects(entry, self._step):
            entry.order, self._operators.has_kept_none = next(self._step.order), False
        return is_selected

    def _entry(self, name: str) -> Entry:
        site = self.sites[-1]
        info, stem = site.info, f"{site.prefix}op.{name}"
        call = self._step.count_call(("op", stem))
        place = info.path, info.module_class, info.layer_id, info.path, call, current_tags()
        autocast = dtype_name(dtype) if (dtype := self.autocasts[-1]) else None
        return Entry(stem, "op", 0, *place, autocast=autocast, op=Operator(name, *calling_line()))

    def _note_weights(self, args: Any) -> None:
        self._weights.update(dispatch.storage_address(each) for each in args if isinstance(each, nn.Parameter))


def _without_scratch(name: str, result: Any) -> Any:
    return result[: _REAL_RESULTS[name]] if name in _REAL_RESULTS else result


@functools.lru_cache(maxsize=4096)
def _name_of(func: Any) -> str | None:
    """Names an operator without its overload, as in `aten.mm`. Returns None for one that is not worth capturing."""
    namespace, _, own = dispatch.operator_name(func).rpartition("::")
    return None if own.startswith(_NO_VALUES) or namespace in ("prim", "dumpd") else f"{namespace}.{own}"
