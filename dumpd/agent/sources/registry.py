"""Lists the sources. A new one needs its own file, and one line here."""

from torch import nn

from dumpd.agent.planning.plan import Plan
from dumpd.agent.session.capture import RankCapture
from dumpd.agent.session.source import Source
from dumpd.agent.session.tracker import Tracker
from dumpd.agent.sources.compiled.inductor import InductorSource
from dumpd.agent.sources.compiled.tapped_calls import CompiledCalls
from dumpd.agent.sources.cuda_graphs import patches
from dumpd.agent.sources.cuda_graphs.source import GraphTapSource
from dumpd.agent.sources.cuda_graphs.untapped import GraphReplaySource
from dumpd.agent.sources.cuda_graphs.watch import watches
from dumpd.agent.sources.dump import DumpSource, dump
from dumpd.agent.sources.modules.source import ModuleSource
from dumpd.agent.sources.modules.values import OpenCalls
from dumpd.agent.sources.operators.source import OperatorSource
from dumpd.agent.sources.root import RootCalls
from dumpd.agent.sources.training.source import TrainingSource
from dumpd.agent.staging import devices


def track(
    model: nn.Module | None,
    *,
    auto_step: bool,
    offline: bool,
    queue_bytes: int,
    compiled: bool = False,
    graphs: bool = False,
) -> Tracker:
    """Starts counting a model's steps, and installs what must stay in place between captures."""
    devices.follow_graphs()
    if graphs and model is not None:
        patches.watch(model)
    tracker = Tracker(model, _sources_of_capture, auto_step=auto_step, offline=offline, queue_bytes=queue_bytes)
    if model is not None:
        RootCalls(tracker).install(model)
        if compiled:
            CompiledCalls(tracker).install(model, dump)
    return tracker


def _sources_of_capture(tracker: Tracker, plan: Plan, capture: RankCapture) -> list[Source]:
    settings, open_calls = plan.settings, OpenCalls()
    model = tracker.model()
    training = TrainingSource(plan, capture, tracker.captures) if settings.grads or settings.params else None
    operators = OperatorSource(plan, capture) if settings.ops else None
    sources = [
        ModuleSource(plan, capture, tracker, open_calls, training, operators),
        DumpSource(capture, open_calls, training, operators),
        training,
        operators,
        None if settings.eager or tracker.is_tapped else InductorSource(plan, capture, tracker, open_calls),
        GraphTapSource(plan, capture, model, tracker.captures.budget)
        if model is not None and model in watches
        else GraphReplaySource(capture),
    ]
    return [source for source in sources if source is not None]
