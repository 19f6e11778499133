"""The adapter for `torch.distributed.pipelining`."""

import contextlib
from types import ModuleType
from typing import Any

from dumpd.engines.adapter import Adapter, Hook

_SHAPE_PASSES = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")
"""Earlier releases of torch have only the first of these methods."""


class PipeliningAdapter(Adapter):
    """Keeps out of captures the pass in which each stage runs on made-up values to learn its shapes."""

    def install(self) -> None:
        self.after_import("torch.distributed.pipelining.stage", self._prepare)

    def _prepare(self, module: ModuleType) -> None:
        for name in _SHAPE_PASSES:
            if hasattr(module.PipelineStage, name):
                self.wrap(module.PipelineStage, name, self._infer_shapes)

    def _infer_shapes(self, *_: Any, **__: Any) -> Hook:
        from dumpd.agent.session.tracker import trackers

        # Every tracker is muted, since dumpd may have been given a part of the stage, or no model at all.
        with contextlib.ExitStack() as muted:
            for tracker in list(trackers):
                muted.enter_context(tracker.warm_up())
            yield None
