"""Probes that compare in this process, as the command does. The controller would start a worker for each comparison."""

from dumpd.cli.probe import LocalJudge
from dumpd.comparator.model.options import Options
from dumpd_client._probe.walk import Walk


def probe_here(
    controller, target, prompt, *, baseline=None, reference=None, max_tokens=3, max_bytes=None, progress=None
):
    judge = LocalJudge(controller.url, reference, Options(), None, None)
    walk = Walk(target, baseline, judge, has_reference=baseline is None, max_bytes=max_bytes, progress=progress)
    return controller.client._run(walk.run(None, prompt, max_tokens)).summary
