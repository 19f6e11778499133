"""The executor for this machine's cores.

Library pools do not fit. Those of multiprocessing fork a process that has threads, or import the main script again.
Both they and loky leave their workers and semaphores behind when the parent is killed. A worker here ends as soon as
its socket to the parent closes.
"""

import contextlib
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from dumpd.comparator.measure.executors.base import Collect, Executor
from dumpd.comparator.measure.executors.cores import allowed_cores
from dumpd.comparator.measure.jobs import JobOutcome, MeasureJob, run_jobs

_SECONDS_A_WORKER = 0.4
"""About what a worker costs to start."""
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_Answer = Future[list[JobOutcome] | None]


class Pool(Executor):
    """Starts workers once there is enough work for them. The caller runs any batch that no worker has finished."""

    def __init__(self, cores: int | None = None) -> None:
        self._cores = allowed_cores() if cores is None else cores
        self._seconds = 0.0
        self._waiting: queue.SimpleQueue[tuple[list[MeasureJob], _Answer] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._processes: list[subprocess.Popen[bytes]] = []

    @property
    def workers(self) -> int:
        return sum(thread.is_alive() for thread in self._threads)

    def start(self, jobs: list[MeasureJob], seconds: float) -> Collect:
        self._seconds += seconds
        wanted = min(self._cores, int(self._seconds / _SECONDS_A_WORKER))
        while wanted > 1 and len(self._threads) < wanted:
            try:
                self._add_worker()
            # The machine's limit on processes or on memory is reached.
            except (OSError, RuntimeError):
                self._cores = wanted = len(self._threads)
        answer: _Answer = Future()
        if self.workers:
            self._waiting.put((jobs, answer))
        return lambda: (not answer.cancel() and answer.result()) or run_jobs(jobs)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            self._waiting.put(None)
        for process in self._processes:
            process.wait()
        for thread in self._threads:
            thread.join()

    def _add_worker(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        search_path = os.pathsep.join(str(Path(each).absolute()) for each in sys.path)
        with theirs:
            # The worker starts outside the user's folder, whose files would shadow modules, and in a session of its
            # own, which the terminal's Ctrl-C does not reach.
            process = subprocess.Popen(
                [sys.executable, "-m", "dumpd.comparator.measure.executors.worker"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
                env={**os.environ, **_ONE_THREAD, "PYTHONPATH": search_path},
            )
        self._processes.append(process)

        def feed() -> None:
            with ours, contextlib.suppress(EOFError, OSError):
                # The worker's first message says that it is ready.
                ours.recv()
                for jobs, answer in iter(self._waiting.get, None):
                    if answer.set_running_or_notify_cancel():
                        try:
                            ours.send(jobs)
                            answer.set_result(ours.recv())
                        except Exception:  # It was killed, or these jobs cannot be sent.
                            answer.set_result(None)
                            return

        thread = threading.Thread(target=feed, daemon=True)
        thread.start()
        self._threads.append(thread)
