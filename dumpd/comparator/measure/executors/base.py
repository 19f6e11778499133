"""The interface of whatever runs measuring jobs: this process, a pool of local workers, or a Dask cluster."""

from collections.abc import Callable

from dumpd.comparator.measure.jobs import JobOutcome, MeasureJob, run_jobs

Collect = Callable[[], list[JobOutcome]]
"""Waits for a batch, and returns the outcome of each of its jobs."""


class Executor:
    """Runs batches of jobs. This base class has no workers, so each batch runs in the process that collects it."""

    @property
    def workers(self) -> int:
        return 0

    def start(self, jobs: list[MeasureJob], seconds: float) -> Collect:
        """`seconds` is a rough estimate of the batch's work."""
        return lambda: run_jobs(jobs)

    def close(self) -> None:
        pass
