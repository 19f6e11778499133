"""Starts the controller's worker processes, and carries JSON Lines to and from them.

Work that is heavy, or that needs torch, runs in a worker so that the controller stays small and keeps answering.
`Worker` is the controller's end of the pipe. `requests` and `reply` are the worker's end.
"""

import asyncio
import contextlib
import json
import os
import queue
import sys
from collections.abc import Iterator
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
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


def requests() -> Iterator[Message]:
    """Sets this process up as a worker, and yields what the controller sends."""
    os.nice(10)  # A sidecar shares its cores with the served model.
    sys.stdout = sys.stderr  # A reference model may print, and the controller must read nothing but replies.
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    exit_with_parent(lines.put)
    while True:
        yield json.loads(lines.get())


def reply(**message: Any) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)
