"""Starts the controller's worker processes, and carries JSON Lines to and from them.

Work that is heavy, or that needs torch, runs in a worker so that the controller stays small and keeps answering.
`Worker` is the controller's end of the pipe. `requests`, `request_in_a_fork` and `reply` are the worker's end.
"""

import asyncio
import contextlib
import json
import os
import queue
import signal
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from dumpd.core.parent_watchdog import exit_with_parent

Message = dict[str, Any]

_MAX_LINE_BYTES = 2**28


class Worker:
    """A child process that runs one module. It ends with the controller."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process, self._stdin, self._stdout = process, process.stdin, process.stdout

    @classmethod
    async def start(cls, module: str, folder: Path) -> "Worker":
        """The worker runs in `folder`, because files in the user's own folder could shadow Python's modules."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            cwd=folder,
            start_new_session=True,  # Ctrl-C in the terminal must reach the controller alone.
            limit=_MAX_LINE_BYTES,
            env={**os.environ, "DUMPD_TOKEN": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        return cls(process)

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def send(self, request: Message) -> None:
        self._stdin.write(json.dumps(request).encode() + b"\n")

    async def receive(self) -> Message | None:
        """The worker's next reply, or None once it has exited."""
        line = await self._stdout.readline()
        if not line.endswith(b"\n"):
            await self._process.wait()
            return None
        message: Message = json.loads(line)
        return message

    async def stop(self) -> None:
        self._stdin.close()
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # Its fork too.
        await self._process.wait()


class WorkerPool:
    """Keeps the workers that have finished a task, since starting one takes longer than a small comparison does."""

    def __init__(self, module: str, folder: Path) -> None:
        self._module, self._folder = module, folder
        self._idle_since: dict[Worker, float] = {}

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[Worker]:
        """The worker is stopped if the block raises or is cancelled."""
        worker = self._idle_since.popitem()[0] if self._idle_since else None
        if worker is None or worker.exit_code is not None:
            worker = await Worker.start(self._module, self._folder)
        try:
            yield worker
        except BaseException:
            await worker.stop()
            raise
        self._idle_since[worker] = time.monotonic()

    async def stop_idle(self, seconds: float) -> None:
        """Stops those that have been idle for that long, which gives their memory back."""
        while worker := next((each for each, at in self._idle_since.items() if time.monotonic() - at >= seconds), None):
            del self._idle_since[worker]
            await worker.stop()


def requests() -> Iterator[Message]:
    """Sets this process up as a worker, and yields what the controller sends."""
    _become_worker()
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    exit_with_parent(lines.put)
    while True:
        yield json.loads(lines.get())


def request_in_a_fork() -> Message:
    """Sets this process up as a worker that forks for each request in turn, and returns only in such a fork.

    So the imports are done once, and no request leaves memory or state to the next. The last reply to each request is
    its fork's `exit_code`, and the controller must send nothing before that.
    """
    _become_worker()
    with contextlib.suppress(BrokenPipeError):
        while line := sys.stdin.buffer.readline():
            if not (fork := os.fork()):
                exit_with_parent()  # Only now, since a process with threads cannot fork safely.
                request: Message = json.loads(line)
                return request
            reply(exit_code=os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1]))
    os._exit(0)


def _become_worker() -> None:
    os.nice(10)  # A sidecar shares its cores with the served model.
    sys.stdout = sys.stderr  # A reference model may print, and the controller must read nothing but replies.


def reply(**message: Any) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)
