"""Keeps an executor's workers busy with batches of jobs, a bounded way ahead of whoever takes the results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from dumpd.comparator.measure.jobs import Figures, Job, run_jobs

Item = TypeVar("Item")
Collect = Callable[[], list[Figures | None]]
"""Waits for a batch's figures."""

BATCH_SECONDS = 0.05


class Executor:
    """This one has no workers: a batch is run by the process that asks for its figures."""

    @property
    def workers(self) -> int:
        return 0

    def start(self, jobs: list[Job], seconds: float) -> Collect:
        """`seconds` is roughly what they will take."""
        return lambda: run_jobs(jobs)

    def close(self) -> None:
        pass


def once_measured(items: Iterable[tuple[Item, Job | float]], executor: Executor) -> Iterator[Item]:
    """Each item in turn, when its job's figures are filled in.

    One without a job comes with the seconds that it counts for, which bounds how many of them wait.
    """
    under_way: deque[tuple[list[Item], list[Job], Collect]] = deque()

    def oldest() -> list[Item]:
        ready, jobs, collect = under_way.popleft()
        for job, figures in zip(jobs, collect(), strict=True):
            job.fill_in(figures)
        return ready

    for waiting, jobs, seconds in _batches(items):
        under_way.append((waiting, jobs, executor.start(jobs, seconds) if jobs else list))
        # Each worker has one batch to run and two at hand, so that a slow batch does not leave the others idle.
        while len(under_way) > 3 * executor.workers:
            yield from oldest()
    while under_way:
        yield from oldest()


def _batches(items: Iterable[tuple[Item, Job | float]]) -> Iterator[tuple[list[Item], list[Job], float]]:
    waiting: list[Item] = []
    jobs: list[Job] = []
    seconds = idle_seconds = 0.0
    for item, job in items:
        waiting.append(item)
        if isinstance(job, Job):
            jobs.append(job)
            seconds += job.seconds
        else:
            idle_seconds += job
        if seconds + idle_seconds >= BATCH_SECONDS:
            yield waiting, jobs, seconds
            waiting, jobs, seconds, idle_seconds = [], [], 0.0, 0.0
    yield waiting, jobs, seconds
