"""What /metrics reports. Each figure is read when it is scraped, from the ranks' latest heartbeats."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dumpd.controller.controller import Controller
from dumpd.protocol.messages import PROTOCOL_VERSION, RELEASE

_JOB = "dumpd_job"
"""Prometheus sets `job` itself, to the name of the scrape."""
_USAGE = {
    "queue_bytes": (GaugeMetricFamily, "Captured and not yet written."),
    "queue_limit_bytes": (GaugeMetricFamily, "What the queue holds before it drops tensors."),
    "spool_bytes": (GaugeMetricFamily, "Written on the rank's own disk, and not yet collected."),
    "written_bytes": (CounterMetricFamily, "Written since the rank attached."),
    "dropped_tensors": (CounterMetricFamily, "Selected and not stored, since the rank attached."),
    "hook_seconds": (CounterMetricFamily, "What the model's threads spent capturing, since the rank attached."),
}


def registry_of(controller: Controller) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Figures(controller))
    return registry


class _Figures(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        yield from self._of_jobs()
        yield from self._of_ranks()
        yield from self._of_controller()

    def _of_jobs(self) -> Iterator[Metric]:
        ranks = GaugeMetricFamily("dumpd_ranks", "Ranks that the controller knows.", labels=[_JOB, "state"])
        capturing = GaugeMetricFamily("dumpd_capturing", "1 while the job captures.", labels=[_JOB])
        for name, job in self._controller.jobs.listed().items():
            alive = [rank.alive for rank in self._controller.hub.roster.of_job(name)]
            ranks.add_metric([name, "alive"], alive.count(True))
            ranks.add_metric([name, "lost"], alive.count(False))
            capturing.add_metric([name], job.settings.enable)
        yield from (ranks, capturing)

    def _of_ranks(self) -> Iterator[Metric]:
        # Where two processes claim one place, a repeated series would make Prometheus refuse the whole scrape.
        live = {
            (rank.identity.job, rank.identity.replica, str(rank.identity.rank)): rank.status
            for rank in self._controller.hub.roster.ranks.values()
            if rank.alive
        }
        for field, (kind, meaning) in _USAGE.items():
            family = kind(f"dumpd_rank_{field}", meaning, labels=[_JOB, "replica", "rank"])
            for place, status in live.items():
                family.add_metric(place, getattr(status.usage, field))
            yield family

    def _of_controller(self) -> Iterator[Metric]:
        controller, house = self._controller, self._controller.housekeeping
        info = GaugeMetricFamily("dumpd_info", "The controller's versions.", labels=["release", "protocol"])
        info.add_metric([RELEASE, str(PROTOCOL_VERSION)], 1)
        yield info
        yield CounterMetricFamily("dumpd_collected_bytes", "Received from spools.", controller.collector.received_bytes)
        gauges = {
            "comparisons_running": ("Comparisons that run or wait.", controller.comparisons.running),
            "disk_free_bytes": ("Free on the disk of the controller's folder.", house.free_bytes),
            "quota_bytes": ("The quota, if there is one.", house.limits.quota_bytes),
            "quota_used_bytes": ("What counts against the quota.", house.used_bytes),
        }
        for name, (meaning, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"dumpd_{name}", meaning, value)
