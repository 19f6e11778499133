"""Says which selected modules were not seen to run, and why that may be."""

from collections.abc import Container, Iterator

from torch import nn

from dumpd.agent.planning.window import Window
from dumpd.agent.runtime import torch_private
from dumpd.agent.runtime.sites import HOW_TO_SEE_COMPILED, Site
from dumpd.agent.session.step import Step
from dumpd.core.wording import counted, listing


class MissedModules:
    """Compares the modules that a capture expects with those that its steps called."""

    def __init__(self, expected_paths: list[str], window: Window) -> None:
        self.expected_paths = expected_paths
        self._window = window
        self._noted_early: list[int] = []
        """The steps that reported missed modules, among those that may turn out to be the capture's first."""

    def note(self, step: Step) -> None:
        """Reports the modules that a graph ran in place of. If no graph ran, a module may simply not have been
        needed."""
        if step.calls[""] and not step.replayed_a_graph:
            return
        uncalled = [path for path in self.expected_paths if not step.calls[path]]
        if silent := uncalled or ([] if step.calls[""] else ["the root"]):
            step.note_problem(
                f"{counted(len(silent), 'selected module')} ({listing(silent, 4)}) stayed silent, since a CUDA graph "
                f"or a compiled one ran in {'its' if len(silent) == 1 else 'their'} place. "
                'Set "eager": true, or turn the graphs off.'
            )
            if not self._window.index(step.counter):
                self._noted_early.append(step.counter)

    def never_ran(self, called: Container[str]) -> list[str]:
        return [path for path in self.expected_paths if path not in called]

    def at_the_end(self, never_ran: list[str], *, keeps_first_step: bool) -> Iterator[str]:
        """Reports that no selected module ran, unless the first step has said so.

        A later step's report is not enough, since readers leave out steps that another rank did not reach.
        """
        window = self._window
        is_said = keeps_first_step and any(window.covers(at) and window.index(at) == 0 for at in self._noted_early)
        if never_ran and never_ran == self.expected_paths and not is_said:
            which, they_were = f"all {len(never_ran):,} selected modules", "they were"
            if len(never_ran) == 1:
                which, they_were = "the only selected module", "it was"
            yield (
                f"{which} ({listing(never_ran, 4)}) stayed silent: {they_were} not needed, or ran inside a fused "
                f"kernel or a graph. For a graph: {HOW_TO_SEE_COMPILED}."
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
