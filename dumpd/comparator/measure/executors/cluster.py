"""The executor for a Dask cluster whose workers see the captures under the same paths."""

import asyncio
import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import distributed

from dumpd.comparator.measure.executors.base import Collect, Executor
from dumpd.comparator.measure.jobs import JobFailure, JobOutcome, MeasureJob, run_jobs
from dumpd.core.errors import DumpdError, UnreadableError
from dumpd.core.wording import first_line
from dumpd.protocol.messages import RELEASE

_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 60
"""How long a cluster may have no worker. In that time one can restart, or an adaptive cluster can start one."""
_RECOUNT_SECONDS = 1.0
_SAME_PATHS = "Keep the captures on a volume that every worker mounts under the same path."

Answer = TypeVar("Answer")


class Cluster(Executor):
    """Runs batches on Dask, which gives a lost worker's to the others. Any other failure ends the comparison."""

    def __init__(self, address: str, folders: Sequence[Path]) -> None:
        self._address, self._threads, self._recount_at = address, 0, 0.0
        try:
            self._client: Any = _connect(address)
        except Exception as error:
            raise DumpdError(
                f"Cannot reach a Dask scheduler at {address}: {first_line(error)}. "
                "Check the address, start it, or leave out --scheduler to compare on this machine."
            ) from None
        try:
            self._submit(functools.partial(_check_folders, [str(folder.absolute()) for folder in folders]))()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        if time.monotonic() > self._recount_at:
            with self._failing_loudly():
                if self._client.status != "running":
                    raise ConnectionError("its scheduler is gone")
                self._threads = sum(self._client.nthreads(callback_timeout=_TIMEOUT_SECONDS).values())
            self._recount_at = time.monotonic() + _RECOUNT_SECONDS
        return self._threads

    def start(self, jobs: list[MeasureJob], seconds: float) -> Collect:
        wait_for_outcomes = self._submit(functools.partial(run_jobs, jobs))

        def collect() -> list[JobOutcome]:
            outcomes = wait_for_outcomes()
            for job, outcome in zip(jobs, outcomes, strict=True):
                if isinstance(outcome, JobFailure) and outcome.is_unreadable and _is_readable_here(job):
                    raise DumpdError(
                        f"A worker of the Dask cluster at {self._address} failed on a file that is sound here: "
                        f"{outcome.reason} {_SAME_PATHS}"
                    )
            return outcomes

        return collect

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self._client.close(timeout=_TIMEOUT_SECONDS)

    def _submit(self, task: Callable[[], Answer]) -> Callable[[], Answer]:
        """Starts the task on a worker, and returns the function that waits for its answer."""
        with self._failing_loudly():
            # Dask would search the arguments of a plain call for tasks, and hash them for a key.
            call = functools.partial(_run_in_release, RELEASE, task)
            future = self._client.submit(call, key=f"dumpd-{uuid.uuid4().hex}")
        return functools.partial(self._answer, future)

    def _answer(self, future: Any) -> Any:
        """Dask itself would wait for ever if no worker is left, even for a finished task: its worker has the result."""
        answer = _on_a_thread(future.result)
        deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
        with self._failing_loudly():
            while not wait([answer], _RECOUNT_SECONDS).done:
                if self.workers:
                    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
                elif time.monotonic() > deadline:
                    raise TimeoutError(f"it has had no worker for {_WORKER_TIMEOUT_SECONDS:g} s")
            return answer.result()

    @contextlib.contextmanager
    def _failing_loudly(self) -> Iterator[None]:
        try:
            yield
        except WorkerSetupError as error:
            raise DumpdError(f"A worker of the Dask cluster at {self._address} {error}") from None
        except DumpdError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            raise DumpdError(
                f"The Dask cluster at {self._address} failed: {first_line(error)}. Check that its scheduler and "
                f"workers run, with dumpd[dask] {RELEASE}, or leave out --scheduler to compare on this machine."
            ) from None


class WorkerSetupError(Exception):
    """Raised on a worker that cannot take part. Its message continues the words "A worker"."""


class _Client(distributed.Client):
    def __del__(self) -> None:
        """Does nothing.

        Dask would try to close a client that failed to connect as Python exits, wait 20 s, and print a traceback.
        """


def _connect(address: str) -> Any:
    """Dask's timeout leaves out the handshake, so it would wait for ever at a web server's port."""
    client = _on_a_thread(functools.partial(_Client, address, timeout=_TIMEOUT_SECONDS, set_as_default=False))
    if not wait([client], 2 * _TIMEOUT_SECONDS).done:
        raise DumpdError("what listens there does not answer as one")
    return client.result()


def _on_a_thread(call: Callable[[], Answer]) -> Future[Answer]:
    """For a call that may never return. Python would wait for a pool's thread as it exits."""
    answer: Future[Answer] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer


def _is_readable_here(job: MeasureJob) -> bool:
    """A damaged file fails in this process too, and is no fault of the cluster."""
    try:
        for trial in job.trials:
            trial.raw_arrays()
        job.verify()
    except UnreadableError:
        return False
    return True


def _run_in_release(release: str, task: Callable[[], Answer]) -> Answer:
    """Runs on a worker. It refuses a task from another release, which may measure in another way."""
    if release != RELEASE:
        raise WorkerSetupError(f"runs dumpd {RELEASE}, and this process {release}. Install the same release on both.")
    return task()


def _check_folders(folders: list[str]) -> None:
    for folder in folders:
        try:
            fault = None if Path(folder).is_file() or any(Path(folder).iterdir()) else "It is empty there"
        except OSError as error:
            fault = error.strerror
        if fault:
            raise WorkerSetupError(f"cannot read {folder}: {fault}. {_SAME_PATHS}")
