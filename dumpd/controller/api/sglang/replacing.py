"""Implements SGLang's `cleanup_previous`, which deletes an earlier capture so that a new one can have its name."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator
from pathlib import Path

from dumpd.controller.controller import Controller
from dumpd.core.errors import ConflictError
from dumpd.core.wording import listing
from dumpd.store.format.files import rank_folders
from dumpd.store.format.fingerprints import FINGERPRINTS_FILE
from dumpd.store.format.records import CAPTURE_MANIFEST_FILE, JOURNAL_FILE, MANIFEST_FILE
from dumpd.store.format.tokenizer import TOKENIZER_FILE

_STEP_OR_PARTIAL_FILE = re.compile(r"step\d+\.\d+\.safetensors|\..+\.partial")


class Replacer:
    """Replaces a capture only if this controller made it, and it holds no file that dumpd did not write."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._catalog = controller.catalog
        self._disk = controller.database.disk

    async def check(self, job: str, name: str) -> None:
        capture = f"{job}/{name}"
        await self._controller.until_written(capture, self._controller.hub.roster.rank_timeout)
        if self._controller.jobs.is_recording(capture):
            raise ConflictError(f"{capture} is still recording. Disable it first, or choose another name.")
        await asyncio.to_thread(self._check_files, job, name, self._controller.housekeeping.token_of(capture))

    @contextlib.asynccontextmanager
    async def freed(self, job: str, name: str) -> AsyncIterator[None]:
        """The earlier capture is deleted only if the block succeeds."""
        housekeeping, capture = self._controller.housekeeping, f"{job}/{name}"
        folder, token = await asyncio.to_thread(self._catalog.place, job, name), housekeeping.token_of(capture)
        is_replaced = False
        with housekeeping.sparing(capture):
            await asyncio.to_thread(self._catalog.set_aside, folder)
            try:
                yield
                is_replaced = True
                if housekeeping.token_of(capture) == token:
                    housekeeping.forget(capture)
            finally:
                # This queue also removes the folder of a refused capture, so the name is free again by then.
                self._disk.later(functools.partial(self._catalog.settle, folder, is_replaced=is_replaced))
                await self._disk.catch_up()

    def _check_files(self, job: str, name: str, token: str | None) -> None:
        folder, remedy = self._catalog.place(job, name), "Move that away, or choose another name."
        if token is None or not self._catalog.manifest(job, name, token):
            raise ConflictError(f"This controller did not make {folder}, and so does not delete it. {remedy}")
        with self._catalog.claim(folder):
            if unknown := _unknown_files(folder):
                raise ConflictError(f"{folder} is not deleted, as dumpd did not make its {listing(unknown)}. {remedy}")


def _unknown_files(capture: Path) -> list[str]:
    ranks = rank_folders(capture)
    names = MANIFEST_FILE, JOURNAL_FILE, FINGERPRINTS_FILE, TOKENIZER_FILE
    own = {capture / CAPTURE_MANIFEST_FILE, *ranks, *(rank / name for rank in ranks for name in names)}
    others = (path for folder in (capture, *ranks) for path in folder.iterdir() if path not in own)
    return sorted(str(path.relative_to(capture)) for path in others if not _STEP_OR_PARTIAL_FILE.fullmatch(path.name))
