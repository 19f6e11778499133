"""A Dask worker on loopback, for the scheduler that its argument names. It ends when its stdin closes."""

import asyncio
import os
import sys
import threading

import dask
import distributed

QUIET = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}
"""An idle worker or scheduler would otherwise wake 150 times a second."""


async def work(scheduler):
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with distributed.Worker(scheduler, nthreads=1, dashboard=False, **addresses) as worker:
        await worker.finished()


if __name__ == "__main__":
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
    dask.config.set(QUIET)
    asyncio.run(work(sys.argv[1]))
