"""The executor for a Dask cluster whose workers see the captures under the same paths."""

import contextlib
import functools
import logging
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import distributed

from dumpd.comparator.measure.executors import Collect, Executor
from dumpd.comparator.measure.jobs import Figures, Job, run_jobs
from dumpd.core.errors import DumpdError
from dumpd.core.wording import first_line
from dumpd.protocol.messages import RELEASE

logger = logging.getLogger("dumpd")

_PATIENCE_SECONDS = 10
_RECOUNT_SECONDS = 1.0


class Cluster(Executor):
    """Dask gives a lost worker's batches to the others. The caller runs those that it gives up on."""

    def __init__(self, address: str, folders: Sequence[Path]) -> None:
        self._address, self._threads, self._recount_at, self._has_warned = address, 0, 0.0, False
        try:
            self._client: Any = _connect(address)
        except Exception as error:
            raise DumpdError(
                f"Cannot reach a Dask scheduler at {address}: {first_line(error)}. "
                "Check the address, start it, or leave out --scheduler to compare on this machine."
            ) from None
        try:
            self._check_a_worker([str(folder.absolute()) for folder in folders])
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        if time.monotonic() > self._recount_at:
            self._threads, pause = 0, _RECOUNT_SECONDS
            try:
                if self._client.status == "running":
                    self._threads = sum(self._client.nthreads(callback_timeout=_PATIENCE_SECONDS).values())
            except Exception:
                pause = 10 * _PATIENCE_SECONDS  # Or most of the time would go on waiting for a silent scheduler.
            self._recount_at = time.monotonic() + pause
        return self._threads

    def start(self, jobs: list[Job], seconds: float) -> Collect:
        try:
            future = self._submit(functools.partial(_run_in_release, RELEASE, jobs))
        except Exception as error:
            return functools.partial(self._run_here, jobs, error)

        def collect() -> list[Figures | None]:
            try:
                answers = list(self._result(future))
            except Exception as error:
                return self._run_here(jobs, error)
            return [answer or self._retry_here(job) for job, answer in zip(jobs, answers, strict=True)]

        return collect

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._client.close(timeout=_PATIENCE_SECONDS)

    def _submit(self, task: "functools.partial[Any]") -> Any:
        """As a partial, since Dask would search arguments for tasks, and hash them for a key."""
        return self._client.submit(task, key=f"dumpd-{uuid.uuid4().hex}")

    def _result(self, future: Any) -> Any:
        """Dask would wait for ever for a worker."""
        while self.workers or future.done():
            with contextlib.suppress(distributed.TimeoutError):
                return future.result(timeout=_RECOUNT_SECONDS)
            if future.status == "error":
                raise future.exception()
        raise DumpdError("it has no workers, or no longer answers")

    def _run_here(self, jobs: list[Job], error: Exception) -> list[Figures | None]:
        self._warn(first_line(error))
        return run_jobs(jobs)

    def _retry_here(self, job: Job) -> Figures | None:
        """A damaged file fails here too, and is no fault of the cluster."""
        if figures := job.run():
            self._warn(f"a worker failed on {job.shards[0].entry.name}. Check each one's volume and memory")
        return figures

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            logger.warning("Measuring here what the cluster at %s does not: %s.", self._address, reason)
        self._has_warned = True

    def _check_a_worker(self, folders: list[str]) -> None:
        """With a cluster that is set up wrongly, this process would quietly do all the work."""
        if not self.workers:
            return
        try:
            fault = self._result(self._submit(functools.partial(_fault_of_worker, RELEASE, folders)))
        except Exception as error:
            fault = f"cannot run dumpd ({first_line(error)}). Install dumpd[dask] {RELEASE} on it and on the scheduler."
        if fault:
            raise DumpdError(f"A worker of the Dask cluster at {self._address} {fault}")


class _Client(distributed.Client):
    def __del__(self) -> None:
        """One that failed to connect would try to close as Python exits, wait 20 s, and print a traceback."""


def _connect(address: str) -> Any:
    """Dask's timeout leaves out the handshake, so it would wait for ever at a web server's port."""
    client: Future[Any] = Future()

    def connect() -> None:
        try:
            client.set_result(_Client(address, timeout=_PATIENCE_SECONDS, set_as_default=False))  # type: ignore[no-untyped-call]
        except Exception as error:
            client.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    if not wait([client], 2 * _PATIENCE_SECONDS).done:
        raise DumpdError("what listens there does not answer as one")
    return client.result()


def _fault_of_worker(release: str, folders: list[str]) -> str | None:
    if release != RELEASE:
        return f"runs dumpd {RELEASE}, and this process {release}. Install the same release on both."
    for folder in folders:
        try:
            fault = None if any(Path(folder).iterdir()) else "It is empty there"
        except OSError as error:
            fault = error.strerror
        if fault:
            return (
                f"cannot read {folder}: {fault}. Keep the captures on a volume that every worker mounts "
                "under the same path."
            )
    return None


def _run_in_release(release: str, jobs: list[Job]) -> list[Figures | None]:
    """Another release may measure in another way."""
    if fault := _fault_of_worker(release, []):
        raise DumpdError(f"a worker {fault}")
    return run_jobs(jobs)
