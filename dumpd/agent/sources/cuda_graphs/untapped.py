"""Notices that a CUDA graph was replayed in a step. A replay runs no Python, so its modules' values are not seen."""

import contextlib
from collections.abc import Iterator
from typing import Any

from dumpd.agent.ownership.request_rows import RequestRows
from dumpd.agent.runtime.interception import Call
from dumpd.agent.runtime.method_patch import MethodPatch
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.step import Step

REPLAYS = MethodPatch("torch.cuda", "CUDAGraph", "replay")


class GraphReplaySource(Source):
    """Marks the steps in which a graph ran, so that the capture can say why it lacks their modules."""

    def __init__(self, capture: RankCapture) -> None:
        self._capture = capture

    def begin_step(self, step: Step) -> None:
        REPLAYS.add(self._replay)

    def close(self) -> None:
        REPLAYS.discard(self._replay)

    def _replay(self, call: Call, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for step in list(self._capture.open_steps):
            step.replayed_a_graph |= bool(step.holds)
            if step.holds and isinstance(rows := step.rows, RequestRows):
                try:
                    rows.note_replay(())  # It may move rows within any buffer that the step has filled for it.
                except Exception as error:
                    step.note_failure("following a CUDA graph", error)
        return call(graph, *args, **kwargs)


@contextlib.contextmanager
def seen_through_bound_methods() -> Iterator[None]:
    """Wraps an engine's capture of its graphs. It may keep their bound `replay`, which a later patch would miss."""

    def pass_on(call: Call, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call(graph, *args, **kwargs)

    REPLAYS.add(pass_on)
    try:
        yield
    finally:
        REPLAYS.discard(pass_on)
