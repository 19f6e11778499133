"""The routes that download and upload a capture as a tar archive."""

import asyncio
import concurrent.futures
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from dumpd.controller.api.bodies import declared_length
from dumpd.controller.api.parameters import Wait
from dumpd.controller.controller import Controller
from dumpd.core.errors import ConflictError, InvalidValueError
from dumpd.store import archive
from dumpd.store.space import bytes_under
from dumpd_client import CaptureInfo

_TAR = "application/x-tar"
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_ANY_TYPE = {"requestBody": {"content": {"application/octet-stream": _BYTES}}}
_STALLED_SECONDS = 30.0


class _Download(StreamingResponse):
    """Lets go of the capture however the answer ends, also when the client leaves in the middle of it."""

    def __init__(self, blocks: Iterator[bytes], held: contextlib.ExitStack) -> None:
        super().__init__(blocks, media_type=_TAR)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)


def archive_routes(controller: Controller) -> APIRouter:
    router, catalog = APIRouter(prefix="/captures/{job}/{name}/archive", tags=["captures"]), controller.catalog
    housekeeping = controller.housekeeping
    # Each upload is measured against the room that is left, so they take turns.
    turn = asyncio.Lock()

    @router.get("", response_class=StreamingResponse, responses={200: {"content": {_TAR: _BYTES}}})
    async def download_archive(job: str, name: str, wait: Wait = 120) -> StreamingResponse:
        """The capture as a tar archive. It waits for the files of one that has just ended."""
        capture = f"{job}/{name}"
        with contextlib.ExitStack() as held:
            folder = held.enter_context(await asyncio.to_thread(catalog.borrow, capture))
            await controller.until_written(capture, wait)
            if controller.jobs.is_recording(capture):
                raise ConflictError(f"{capture} is still recording. Disable it, or wait until it has ended.")
            blocks = _joined(archive.pack(folder))
            # We read the first block before answering, so that an unreadable capture gets an error and not a 200.
            return _Download(itertools.chain([await asyncio.to_thread(next, blocks)], blocks), held.pop_all())

    @router.put("", status_code=201, openapi_extra=_ANY_TYPE)
    async def upload_archive(job: str, name: str, request: Request) -> CaptureInfo:
        """Store a tar archive as a new capture. The quota and the retention time never delete it."""
        folder = await asyncio.to_thread(catalog.place, job, name)
        await asyncio.to_thread(archive.refuse_existing, folder)
        async with turn:
            if declared_length(request) > (room := await housekeeping.find_room()):
                raise archive.too_large(room)
            await asyncio.to_thread(receive, _BlockingBody(request), folder, room, asyncio.get_running_loop())
            housekeeping.forget(f"{job}/{name}")
            await housekeeping.make_room()
        return await asyncio.to_thread(controller.reading.describe, folder, f"{job}/{name}")

    def receive(body: _BlockingBody, folder: Path, room: int, loop: asyncio.AbstractEventLoop) -> None:
        with archive.staged(body.read, folder, room, catalog.root) as incoming:
            controller.reading.check(incoming)
            # The captures that we would delete to make room may have been pinned or opened during the upload.
            size = bytes_under(incoming)
            if size > (room := asyncio.run_coroutine_threadsafe(housekeeping.find_quota(size), loop).result()):
                raise archive.too_large(room)
            archive.publish(incoming, folder)

    return router


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Joins small pieces into blocks of 1 MiB, because sending each block costs a switch of threads."""
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= 2**20:
            yield bytes(block)
            block.clear()
    yield bytes(block)


class _BlockingBody:
    """Lets a thread read the body as it arrives, so that a bad archive is refused at its first bad header."""

    def __init__(self, request: Request) -> None:
        self._loop, self._pieces, self._held = asyncio.get_running_loop(), request.stream(), bytearray()

    def read(self, size: int) -> bytes:
        if not self._held:
            self._take_piece()
        block = bytes(self._held[:size])
        del self._held[:size]
        return block

    def _take_piece(self) -> None:
        arriving = asyncio.run_coroutine_threadsafe(self._next_piece(), self._loop)
        try:
            self._held.extend(arriving.result(_STALLED_SECONDS))
        except concurrent.futures.TimeoutError:
            arriving.cancel()
            raise InvalidValueError(f"The upload stalled for {_STALLED_SECONDS:g} s. Send it again.") from None

    async def _next_piece(self) -> bytes:
        return await anext(self._pieces, b"")
