"""Holds the controller's folder to its floor of free disk, its quota and its retention time."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.captures.folder_sizes import FolderSizes
from dumpd.controller.state.database import Database
from dumpd.controller.state.disk import DiskQueue
from dumpd.core.errors import DumpdError, NoDiskSpaceError, StalledDiskError
from dumpd.core.wording import size_in_words
from dumpd.store.format.records import CaptureManifest
from dumpd.store.space import require_room, spare_bytes

logger = logging.getLogger("dumpd")


@dataclass(frozen=True)
class StorageLimits:
    """How much the controller's folder may hold, and for how long."""

    min_free_bytes: int
    quota_bytes: int | None = None
    retention_seconds: float | None = None


class _OwnCapture(BaseModel):
    """A capture that this controller made. No other is ever deleted unasked."""

    job: str
    name: str
    token: str
    created: float

    @property
    def id(self) -> str:
        return f"{self.job}/{self.name}"


class Housekeeping:
    """Deletes this controller's oldest captures as the limits require, and says when there is no room left."""

    def __init__(self, catalog: Catalog, database: Database, limits: StorageLimits, timeout: float) -> None:
        self.limits = limits
        self.is_recording: Callable[[str], bool] = lambda capture: False
        self.fault: str | None = None
        """Why the folder cannot take a capture, as of the last round."""
        self.free_bytes: int | None = None
        self.used_bytes: int | None = None
        """Measured only where there is a quota."""
        self._catalog = catalog
        self._database = database
        self._made = {made.id: made for made in database.load("captures", _OwnCapture)}
        self._spared: set[str] = set()
        self._has_grown = False
        self._sizes = FolderSizes()
        self.disk = DiskQueue("housekeeping", timeout)

    @property
    def is_over_quota(self) -> bool:
        return self.used_bytes is not None and self.used_bytes >= (self.limits.quota_bytes or 0)

    def adopt(self, job: str, name: str, manifest: CaptureManifest) -> None:
        """Notes a capture that this controller has started, so that the quota and the retention time apply to it."""
        made = _OwnCapture(job=job, name=name, token=manifest.token, created=manifest.created)
        self._made[made.id] = made
        self._database.save("captures", made.id, made)
        self._has_grown = True

    def token_of(self, capture: str) -> str | None:
        """None unless this controller made it."""
        return made.token if (made := self._made.get(capture)) else None

    def forget(self, capture: str) -> None:
        if self._made.pop(capture, None):
            self._database.delete("captures", capture)

    @contextlib.contextmanager
    def sparing(self, capture: str) -> Iterator[None]:
        """Keeps the capture's record during the block, although its folder has been set aside."""
        self._spared.add(capture)
        try:
            yield
        finally:
            self._spared.discard(capture)

    async def find_room(self, wanted: int = sys.maxsize) -> int:
        """How many bytes a capture or an upload may bring, and an error if none. Nothing is deleted for them yet."""
        quota = await self.find_quota(wanted)
        return min(quota, await self.disk.now(lambda: require_room(self._catalog.root, self.limits.min_free_bytes)))

    async def find_quota(self, wanted: int) -> int:
        """What would be left of the quota if old captures were deleted. It stops counting once `wanted` is reached."""
        if (quota := self.limits.quota_bytes) is None:
            return sys.maxsize
        deletable = self._deletable()
        return await self.disk.now(lambda: _left_of(quota, self._bytes_that_stay(deletable, quota - wanted)))

    async def make_room(self) -> None:
        """Deletes old captures for one that has been accepted. If that fails, the next round reports it."""
        with contextlib.suppress(NoDiskSpaceError, StalledDiskError):
            await self._sweep(self._deletable(), 1)

    async def do_round(self, *, is_capturing: bool) -> None:
        # We keep each job's latest capture until another needs the room. Otherwise a capture that fills the quota
        # would be deleted before anyone had seen it.
        latest = {made.job: made.id for made in sorted(self._made.values(), key=lambda made: made.created)}
        spared = set() if is_capturing else set(latest.values())
        try:
            await self._forget_vanished()
            await self._sweep(
                [each for each in self._deletable() if self._is_expired(each) or each.id not in spared], 0
            )
            fault = None
        except (NoDiskSpaceError, StalledDiskError) as error:
            fault = str(error)
        if fault and not self.fault:
            logger.warning("%s", fault)
        self.fault = fault

    async def _forget_vanished(self) -> None:
        """Captures are also deleted behind the controller's back, as by a cron job, and their records would pile up."""
        if self._has_grown:
            self._has_grown, known = False, list(self._made.values())
            self._forget_all(await self.disk.now(lambda: _vanished(self._catalog.root, known)))

    def _forget_all(self, gone: list[_OwnCapture]) -> None:
        for made in gone:
            # A new capture may have taken its name meanwhile.
            if self._made.get(made.id) is made and made.id not in self._spared:
                self.forget(made.id)

    def _deletable(self) -> list[_OwnCapture]:
        if not (self.limits.quota_bytes or self.limits.retention_seconds):
            return []
        return sorted((made for made in self._made.values() if not self.is_recording(made.id)), key=lambda m: m.created)

    def _is_expired(self, made: _OwnCapture) -> bool:
        return time.time() - made.created > (self.limits.retention_seconds or float("inf"))

    async def _sweep(self, oldest_first: list[_OwnCapture], needed: int) -> None:
        gone: list[_OwnCapture] = []
        try:
            await self.disk.now(lambda: self._sweep_disk(oldest_first, needed, gone))
        finally:
            self._forget_all(list(gone))

    def _sweep_disk(self, oldest_first: list[_OwnCapture], needed: int, gone: list[_OwnCapture]) -> None:
        root, quota = self._catalog.root, self.limits.quota_bytes
        used = self._sizes.of_root(root) if quota else 0
        for made in oldest_first:
            is_in_the_way = quota is not None and quota < used + needed
            if is_in_the_way or self._is_expired(made):
                with contextlib.suppress(DumpdError, OSError):  # It is pinned, being read, or not ours to delete.
                    if self._catalog.manifest(made.job, made.name, made.token):
                        size = self._sizes.of(root / made.id)
                        self._catalog.delete(root / made.id)
                        used -= size
                        reason = "quota" if is_in_the_way else "retention"
                        logger.info("Deleted %s, for the %s.", made.id, reason, extra={"capture": made.id})
                    gone.append(made)
        self.used_bytes = used if quota else None
        with contextlib.suppress(OSError):
            self.free_bytes = spare_bytes(root, 0)
        require_room(root, self.limits.min_free_bytes)
        if quota is not None:
            _left_of(quota, used)

    def _bytes_that_stay(self, deletable: list[_OwnCapture], few_enough: int) -> int:
        used = self._sizes.of_root(self._catalog.root)
        for made in deletable:
            if used <= few_enough:
                break
            with contextlib.suppress(DumpdError, OSError):
                if self._catalog.manifest(made.job, made.name, made.token):
                    with self._catalog.claim(self._catalog.root / made.id) as folder:
                        used -= self._sizes.of(folder)
        return used


def _left_of(quota: int, used: int) -> int:
    if used >= quota:
        raise NoDiskSpaceError(
            f"The controller's folder must keep {size_in_words(used)}, and its quota is {size_in_words(quota)}. "
            "Unpin or delete captures, delete comparisons, or raise --quota."
        )
    return quota - used


def _vanished(root: Path, known: list[_OwnCapture]) -> list[_OwnCapture]:
    """The captures whose folders are gone. If a job's folder cannot be listed, its captures count as present."""
    names: dict[str, set[str]] = {}
    for job in {made.job for made in known}:
        try:
            names[job] = set(os.listdir(root / job))  # noqa: PTH208
        except FileNotFoundError:
            names[job] = set()
        except OSError:
            continue
    return [made for made in known if made.job in names and made.name not in names[made.job]]
