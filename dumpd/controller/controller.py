"""Wires the controller's parts together."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.captures.collector import Collector
from dumpd.controller.captures.housekeeping import Housekeeping, StorageLimits
from dumpd.controller.captures.reading import CaptureReading
from dumpd.controller.comparisons.runner import Comparisons
from dumpd.controller.ranks.commands import Commands
from dumpd.controller.ranks.hub import Hub
from dumpd.controller.ranks.jobs import Jobs
from dumpd.controller.state.database import Database
from dumpd.controller.state.disk import DiskQueue
from dumpd.protocol.messages import Chunk, Receipt

logger = logging.getLogger("dumpd")

_WRITING_SECONDS = 600.0
_ROUND_SECONDS = 1.0


class Controller:
    """Owns the controller's parts and its background tasks. The routes reach everything through it."""

    def __init__(
        self,
        root: Path,
        hub: Hub,
        database: Database,
        limits: StorageLimits,
        references: Mapping[str, str],
        scheduler: str | None,
    ) -> None:
        self.hub = hub
        self.is_closing = False
        self.catalog = Catalog(root)
        self.reading = CaptureReading(database.folder)
        self.collector = Collector(self.catalog, limits.min_free_bytes)
        self.housekeeping = Housekeeping(self.catalog, database, limits, hub.roster.rank_timeout)
        self.jobs = Jobs(hub, self.catalog, database, self.housekeeping)
        self.commands = Commands(self.jobs, hub, database.disk, self.warnings, list(references))
        self.comparisons = Comparisons(self.catalog, database, self.until_written, references, scheduler)
        self.database = database
        self._collecting = DiskQueue("collector", hub.roster.rank_timeout)
        self._background: list[asyncio.Task[None]] = []

    @property
    def is_healthy(self) -> bool:
        return not any(task.done() for task in self._background)

    def warnings(self) -> list[str]:
        """The warnings that belong to no job."""
        return [*self.hub.rejections, *filter(None, [self.housekeeping.fault, self.database.fault, self.database.loss])]

    async def wait(self, condition: Callable[[], bool], timeout: float) -> None:
        """Holds a request until `condition` is true, and then until the disk has what the controller knows."""
        await self.hub.until(lambda: self.is_closing or condition(), timeout)
        await self.database.disk.catch_up()

    async def until_written(self, capture: str, timeout: float = _WRITING_SECONDS) -> None:
        """Waits for the files of a capture that is ending, since a user may ask for it right after the last request."""
        if self.jobs.is_recording(capture):
            await self.hub.sync(self.hub.roster.live(capture.partition("/")[0]))
        await self.wait(lambda: not self.jobs.is_finishing(capture), timeout)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.housekeeping.disk.later(self.catalog.clear_leftovers)
        await self.housekeeping.do_round(is_capturing=False)
        self._background = [asyncio.create_task(self.hub.run(self._collect)), asyncio.create_task(self._keep_house())]
        for task in self._background:
            task.add_done_callback(_log_failure)
        try:
            yield
        finally:
            await self.begin_closing()
            for task in self._background:
                task.cancel()
            await asyncio.wait(self._background)
            await self.reading.close()

    async def begin_closing(self) -> None:
        """Lets every held request answer. Captures go on, since the ranks hold their own limits."""
        self.is_closing = True
        await self.comparisons.close()

    async def _collect(self, chunk: Chunk, data: bytes) -> Receipt:
        return await self._collecting.now(functools.partial(self.collector.receive, chunk, data))

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            self.database.retry()
            await self.comparisons.expire(self.housekeeping.limits.retention_seconds)
            jobs = self.jobs.by_name.values()
            await self.housekeeping.do_round(is_capturing=any(job.settings.enable for job in jobs))
            if self.housekeeping.is_over_quota:
                for job in jobs:
                    self.jobs.withdraw(job, "It was stopped because the controller's quota was used up.")


def _log_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled():
        logger.error("A part of the controller has failed, and /healthz now says so.", exc_info=task.exception())
