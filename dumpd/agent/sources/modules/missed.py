"""Says which selected modules were not seen to run, and why that may be."""

import enum
from collections.abc import Container, Iterator

import torch
from torch import nn

from dumpd.agent.planning.plan import Plan
from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.sites import HOW_TO_SEE_COMPILED, Site
from dumpd.agent.runtime.torch_private_frames import CAN_STEP_OUT
from dumpd.agent.runtime.torch_private_functions import is_in_a_compiled_function
from dumpd.agent.session.step import Step
from dumpd.core.phrases import EAGER, NOT_NEEDED
from dumpd.core.wording import counted, listing
from dumpd.store.format.records import PRESUMED_SUFFIXES, End

_NOT_INDUCTOR = f"compiled code ran in {{}} place that is not Inductor's, or is a CUDA graph. {HOW_TO_SEE_COMPILED}"
_ALL_FUSED = f"the compiler fused {{}} code with its neighbours'. Select linears too. Or: {HOW_TO_SEE_COMPILED}"


class _Way(enum.Enum):
    """How a module's code runs."""

    PLAIN = enum.auto()
    ENTRY = enum.auto()
    """It is compiled, and a hook sees its own call."""
    INSIDE = enum.auto()
    """Compiled code calls it."""


def _way_to(site: Site) -> _Way:
    return _Way.INSIDE if site.obstacle else _Way.ENTRY if site.is_compiled else _Way.PLAIN


def _has_values(step: Step, path: str) -> bool:
    return any(step.calls[series] for series in (path, *((path, suffix) for suffix in PRESUMED_SUFFIXES.values())))


class MissedModules:
    """Compares the modules that a capture expects with those that its steps called."""

    def __init__(self, plan: Plan, window: Window) -> None:
        self.expected_paths = plan.expected_paths
        self._window = window
        self._is_root_compiled = plan.root is not None and plan.root.is_compiled
        self._ways = {site.info.path: _way_to(site) for site in (*plan.hooked, *plan.in_compiled_code)}
        """Has every module that the filter can match."""
        self._has_compiled_modules = any(way is not _Way.PLAIN for way in self._ways.values())
        self._needs_eager = plan.settings.grads or plan.settings.ops
        self._seen_compiled: set[str] = set()
        self._fused: set[str] = set()
        self._ran_inductor = self._has_said_why = False
        self._noted_early: list[int] = []
        """The steps that reported missed modules, among those that may turn out to be the capture's first."""

    @property
    def fused(self) -> list[str]:
        return [path for path in self._ways if path in self._fused]

    def note(self, step: Step, *, is_all_compiled: bool) -> None:
        """Notes the modules that Inductor fused, and reports those that any other graph ran in place of.

        If no graph ran, a module may simply not have been needed.
        """
        compiled = list(self._ways) if is_all_compiled else self._compiled_in(step)
        self._ran_inductor |= step.ran_inductor
        self._seen_compiled.update(path for path in compiled if _has_values(step, path))
        if step.replayed_a_graph or not step.calls[""]:
            uncalled = [path for path in self.expected_paths if not step.calls[path]]
            silent = uncalled or ([] if step.calls[""] else ["the root"])
            self._report(
                step,
                silent,
                f"a CUDA graph or a compiled one ran in {{}} place. Set {EAGER}, or start with `dumpd run --graphs`",
            )
        elif is_all_compiled and self._needs_eager:
            self._report(
                step,
                self.expected_paths,
                f'compiled code, which shows no "grads" or "ops", ran in {{}} place. {HOW_TO_SEE_COMPILED}',
            )
        elif step.ran_inductor:
            self._fused.update(path for path in compiled if not step.calls[path])
        elif is_all_compiled or self._is_root_compiled or any(map(step.calls.get, self._with(_Way.ENTRY, compiled))):
            hidden = self.expected_paths if is_all_compiled else self._with(_Way.INSIDE, self.expected_paths)
            self._report(step, [path for path in hidden if not step.calls[path]], _NOT_INDUCTOR)

    def _compiled_in(self, step: Step) -> list[str]:
        if not (self._has_compiled_modules or step.compiled_within):
            return []
        within = tuple(f"{path}." if path else "" for path in step.compiled_within)
        return [path for path, way in self._ways.items() if way is not _Way.PLAIN or path.startswith(within)]

    def _with(self, way: _Way, paths: list[str]) -> list[str]:
        return [path for path in paths if self._ways[path] is way]

    def _report(self, step: Step, silent: list[str], why: str) -> None:
        if silent:
            self._has_said_why = True
            step.note_problem(_stayed_silent(silent, why))
            if not self._window.index(step.counter):
                self._noted_early.append(step.counter)

    def never_ran(self, called: Container[str]) -> list[str]:
        return [
            path
            for path in self.expected_paths
            if not (path in called or path in self._seen_compiled or path in self._fused)
        ]

    def at_the_end(self, end: End, *, keeps_first_step: bool) -> Iterator[str]:
        """Reports that no selected module ran, unless the first step has said so.

        A later step's report is not enough, since readers leave out steps that another rank did not reach.
        """
        window, never_ran = self._window, end.never_ran
        is_said = keeps_first_step and any(window.covers(at) and window.index(at) == 0 for at in self._noted_early)
        hidden = self._with(_Way.INSIDE, never_ran)
        if end.fused and self._seen_compiled.isdisjoint(self.expected_paths) and self._fused >= {*self.expected_paths}:
            yield _stayed_silent(self.expected_paths, _ALL_FUSED)
        elif hidden and not (self._ran_inductor or self._has_said_why):
            yield _stayed_silent(hidden, _NOT_INDUCTOR)
        elif never_ran and never_ran == self.expected_paths and not is_said:
            which, they_were = f"all {len(never_ran):,} selected modules", "they were"
            if len(never_ran) == 1:
                which, they_were = "the only selected module", "it was"
            yield (
                f"{which} ({listing(never_ran, 4)}) stayed silent: {they_were} {NOT_NEEDED}. "
                f"For a graph: {HOW_TO_SEE_COMPILED}."
            )


def _stayed_silent(paths: list[str], why: str) -> str:
    whose = "its" if len(paths) == 1 else "their"
    return f"{counted(len(paths), 'selected module')} ({listing(paths, 4)}) stayed silent, since {why.format(whose)}."


def report_unseen_steps(root: nn.Module) -> Iterator[str]:
    """Older releases of torch let dumpd see that a compiled function has the model's code, but not when it runs."""
    if not (CAN_STEP_OUT or torch_private.is_compiled(root)) and is_in_a_compiled_function(root):
        yield (
            f"a compiled function calls the model, and torch {torch.__version__} shows none of those steps. "
            f"Set {EAGER}, or compile the model itself."
        )


def report_displaced(root: nn.Module, ceased: list[Site], *, sees_compiled: bool) -> Iterator[str]:
    """Reports modules that ran in an earlier step and not in the last, if the model was changed around them."""
    hides_compiled = not sees_compiled and torch_private.has_compiled_anything()
    in_view, waiting = set(), [root] if ceased else []
    while waiting:
        if id(module := waiting.pop()) not in in_view and not (hides_compiled and torch_private.is_compiled(module)):
            in_view.add(id(module))
            waiting += [child for _, child in torch_private.children(module)]
    if paths := [site.info.path for site in ceased if id(site.module) not in in_view]:
        yield (
            f"{counted(len(paths), 'selected module')} ({listing(paths, 4)}) could not be followed, since the model's "
            "modules were replaced or compiled during the capture. Capture again."
        )
