"""Reads captures for the routes. A format that needs torch is read in a worker, so the controller never imports it."""

import asyncio
import contextlib
import functools
from pathlib import Path
from typing import Any

from dumpd.controller.captures.descriptions import describe_capture, facts_of, list_tensors
from dumpd.controller.workers import Message, Worker
from dumpd.core.errors import DumpdError, InvalidValueError, UnreadableError
from dumpd.store.archive import check_capture
from dumpd.store.readers.registry import needs_torch
from dumpd_client import CaptureInfo, TensorPage

_IDLE_SECONDS = 30.0
_TASK_SECONDS = 600.0


class CaptureReading:
    """Describes, lists and checks captures of any format. Those three methods block, so call them on a thread.

    One worker serves one request at a time. It stays for a while afterwards, since importing torch takes seconds.
    """

    def __init__(self, worker_folder: Path) -> None:
        self._worker_folder = worker_folder
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._is_closed = False
        self._worker: Worker | None = None
        self._idle_timer: asyncio.Task[None] | None = None
        self._cached_facts = functools.lru_cache(maxsize=1024)(lambda folder, version: self._ask("facts", folder))

    def describe(self, folder: Path, capture_id: str, is_recording: bool = False) -> CaptureInfo:
        return describe_capture(
            folder, capture_id, is_recording=is_recording, follows_symlinks=False, read_facts=self._facts
        )

    def tensors(self, folder: Path, filter_text: str, offset: int, limit: int, max_steps: int | None) -> TensorPage:
        if needs_torch(folder):
            return TensorPage.model_validate(self._ask("tensors", folder, filter_text, offset, limit, max_steps))
        return list_tensors(folder, filter_text, offset, limit, max_steps)

    def check(self, folder: Path) -> None:
        """Raises `InvalidValueError` for an upload that does not open."""
        if needs_torch(folder):
            self._ask("check", folder)
        else:
            check_capture(folder)

    async def close(self) -> None:
        self._is_closed = True
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        await self._stop_worker()

    def _facts(self, folder: Path, is_recording: bool) -> dict[str, Any]:
        if not needs_torch(folder):
            return facts_of(folder, is_recording)
        status = folder.stat()
        return dict(self._cached_facts(folder, (status.st_ino, status.st_ctime_ns)))

    def _ask(self, task: str, folder: Path, *arguments: object) -> Any:
        request = {"task": task, "folder": str(folder.absolute()), "arguments": arguments}
        answer = asyncio.run_coroutine_threadsafe(self._exchange(request), self._loop).result()
        if "error" in answer:
            raise (InvalidValueError if answer["is_invalid"] else UnreadableError)(answer["error"])
        return answer["result"]

    async def _exchange(self, request: Message) -> Message:
        async with self._turn:
            if self._is_closed:
                raise DumpdError("The controller is shutting down. Ask again once it is back.")
            if self._idle_timer is not None:
                self._idle_timer.cancel()
            if self._worker is None or self._worker.exit_code is not None:
                self._worker = await Worker.start("dumpd.controller.captures.reading_worker", self._worker_folder)
            self._worker.send(request)
            with contextlib.suppress(asyncio.TimeoutError):
                if answer := await asyncio.wait_for(self._worker.receive(), _TASK_SECONDS):
                    self._idle_timer = asyncio.create_task(self._stop_when_idle())
                    return answer
            await self._stop_worker()
        raise UnreadableError(
            "The process that reads this capture ended, or took too long. Check the files, and the memory."
        )

    async def _stop_when_idle(self) -> None:
        await asyncio.sleep(_IDLE_SECONDS)
        async with self._turn:
            await self._stop_worker()

    async def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            await worker.stop()
