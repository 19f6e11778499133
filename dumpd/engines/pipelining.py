"""`torch.distributed.pipelining`, which runs each stage once on made-up values to learn its shapes."""

import contextlib
from types import ModuleType
from typing import Any

from dumpd.engines.adapter import Adapter, Hook

_SHAPE_PASSES = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")
"""The first is that of earlier releases."""


class PipeliningAdapter(Adapter):
    def install(self) -> None:
        self.after_import("torch.distributed.pipelining.stage", self._prepare)

    def _prepare(self, module: ModuleType) -> None:
        for name in _SHAPE_PASSES:
            if hasattr(module.PipelineStage, name):
                self.wrap(module.PipelineStage, name, self._infer_shapes)

    def _infer_shapes(self, *_: Any, **__: Any) -> Hook:
        from dumpd.agent.session.tracker import trackers

        # Every one, since dumpd may have been given a part of the stage, or no model at all.
        with contextlib.ExitStack() as muted:
            for tracker in list(trackers):
                muted.enter_context(tracker.warm_up())
            yield None
