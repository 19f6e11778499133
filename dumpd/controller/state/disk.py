"""Keeps disk work off the event loop, so that a slow disk delays no heartbeat and no `disable`."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dumpd.core.errors import StalledDiskError

logger = logging.getLogger("dumpd")

Result = TypeVar("Result")

_CATCH_UP_SECONDS = 1.0


class DiskQueue:
    """Runs disk work in order on one thread, so that a disk which hangs blocks that thread alone."""

    def __init__(self, name: str, timeout: float) -> None:
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, f"dumpd-{name}")

    def later(self, work: Callable[[], object]) -> None:
        self._thread.submit(work).add_done_callback(_log_failure)

    async def now(self, work: Callable[[], Result], timeout: float | None = None) -> Result:
        timeout = timeout or self._timeout
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(work)), timeout)
        except asyncio.TimeoutError:
            raise StalledDiskError(
                f"The controller's disk did not answer within {timeout:g} s. Check the volume of its --dir."
            ) from None

    async def catch_up(self) -> None:
        """Wait for what was queued, but only briefly."""
        await asyncio.wait([asyncio.wrap_future(self._thread.submit(lambda: None))], timeout=_CATCH_UP_SECONDS)

    def close(self) -> None:
        self._thread.shutdown()


def _log_failure(done: "Future[object]") -> None:
    if (error := done.exception()) is not None:
        logger.warning("Disk work failed: %s", error)
