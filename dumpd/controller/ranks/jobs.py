"""Each job's settings and captures, kept in line with what its ranks report."""

import asyncio
import functools
import itertools
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pydantic import BaseModel

from dumpd.controller.captures.catalog import Catalog
from dumpd.controller.captures.housekeeping import Housekeeping
from dumpd.controller.ranks.arming import Arming, silence_error
from dumpd.controller.ranks.capture_run import CaptureRun
from dumpd.controller.ranks.hub import Hub
from dumpd.controller.ranks.roster import Rank
from dumpd.controller.state.database import Database
from dumpd.core.errors import ConflictError, DumpdError
from dumpd.protocol.messages import REDIAL_SECONDS, Desired
from dumpd.protocol.settings import Settings
from dumpd.store.missed import MissedCommand

logger = logging.getLogger("dumpd")

Value = TypeVar("Value")

_REFRESH_SECONDS = 0.5
_CALLED_OFF_KEPT = 4
_LATE_LOSSES_KEPT = 4096
_SAVED_AT_ONCE = 32
"""A capture of more ranks is saved once a tick, and not as each rank stops. After a restart the ranks report again."""


class JobRecord(BaseModel):
    """What the database keeps of one job: its settings, its latest capture, and its latest commands."""

    name: str
    settings: Settings = Settings()
    returns_to: Settings | None = None
    """The settings after the running capture, if that came with settings of its own."""
    has_watched: bool = False
    """Whether the lasting trigger has been enabled since it was given."""
    capture: str | None = None
    warnings: list[str] = []
    last_number: int = 0
    """The number of the latest automatic name, such as c2. A deleted capture's name is not given out again."""
    called_off: dict[str, set[str]] = {}
    """For the latest captures' tokens, the replicas that were stopped on purpose."""
    requests: dict[str, str] = {}
    """The latest commands that were applied: a digest of each, by its Idempotency-Key."""
    captured_beside: set[str] | None = None
    """The jobs that were live when its latest capture began."""
    missed_to: set[str] | None = None
    """The successors that the mark in its folder lists, if it has missed a command since its latest capture."""
    is_removed: bool = False
    """It is unlisted until a rank attaches. Its record stays, so that it is still marked when it misses a command."""

    @property
    def lasting(self) -> Settings:
        """What the next capture starts from."""
        return self.returns_to or (self.settings.after_capture() if self.settings.enable else self.settings)

    def rest(self, settings: Settings) -> None:
        """Leaves the job idle with these settings."""
        self.settings, self.returns_to = settings, None


def latest(entries: dict[str, Value], count: int) -> dict[str, Value]:
    return dict(list(entries.items())[-count:])


class Jobs:
    """Starts and stops each job's captures, tells the hub what each rank must do, and saves what changes."""

    def __init__(self, hub: Hub, catalog: Catalog, database: Database, housekeeping: Housekeeping) -> None:
        self.by_name = {job.name: job for job in database.load("jobs", JobRecord)}
        self.locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Held for the whole of a command on that job."""
        self._hub = hub
        self._catalog = catalog
        self._database = database
        self._housekeeping = housekeeping
        self._sealed = {run.id: run for run in database.load("runs", CaptureRun) if run.job in self.by_name}
        self._arming: dict[str, CaptureRun] = {}
        self._unsaved: set[str] = set()
        self._late_losses: dict[str, None] = {}
        self._started_at = time.monotonic()
        for job in self.by_name.values():
            if job.settings.enable and job.capture not in self._sealed:  # The controller died between two saves.
                job.rest(job.lasting)
        hub.desired_for, hub.on_change = self._desired_for, self._reconcile
        housekeeping.is_recording = self.is_recording

    def listed(self) -> dict[str, JobRecord]:
        return {name: job for name, job in self.by_name.items() if not job.is_removed}

    def is_recording(self, capture: str) -> bool:
        """Whether the capture may still grow, as it does while a rank delivers files for one that was given up on."""
        job, _, name = capture.partition("/")
        ranks = (rank for rank in self._hub.roster.ranks.values() if rank.alive and rank.identity.job == job)
        return self._has_run(capture) or any(window.name == name for rank in ranks for window in rank.open_windows)

    def is_finishing(self, capture: str) -> bool:
        """Whether the capture will end by itself, with no further command or request."""
        if (run := self._sealed.get(capture)) is not None:
            return not run.capturing_replicas - run.spare_replicas(self._hub.roster.ranks)
        return capture not in self._arming and self.is_recording(capture)

    def has_not_begun(self, job: JobRecord) -> bool:
        """Whether every replica is armed, and still waits for the capture's first step."""
        run = self._sealed.get(job.capture or "")
        everyone = {rank.identity.replica for rank in self._hub.roster.live(job.name)}
        return run is not None and run.idle_replicas(self._hub.roster.ranks) == everyone

    async def is_used(self, job: str, name: str) -> bool:
        is_on_disk = functools.partial(self._catalog.is_used, job, name)
        return self._has_run(f"{job}/{name}") or await self._database.disk.now(is_on_disk)

    async def refresh(self, job: JobRecord) -> None:
        """A capture may have ended by itself a moment ago, which changes what a command means."""
        if job.settings.enable:
            await self._hub.sync(self._hub.roster.live(job.name), _REFRESH_SECONDS)

    async def start(
        self,
        job: JobRecord,
        settings: Settings,
        returns_to: Settings | None,
        warnings: Sequence[str],
        on_start: Callable[[], None],
    ) -> None:
        """End the job's capture, if it has one, and begin another. `on_start` changes the job in the same write."""
        arming = Arming(self._hub, job.name, settings)
        members = await arming.find_members()
        await self._housekeeping.find_room(1)
        number = job.last_number if settings.name else await self._free_number(job)
        name = settings.name or f"c{number}"
        run = CaptureRun(
            token=uuid.uuid4().hex,
            created=time.time(),
            job=job.name,
            name=name,
            folder=str(self._catalog.root / job.name / name),
            settings=settings,
            rank_timeout=self._hub.roster.rank_timeout,
            members=members,
            warnings=list(warnings),
        )
        try:
            await self._database.disk.now(functools.partial(self._catalog.create, run.job, name, run.manifest()))
            self.withdraw(job)
            self._arming[run.id] = run
            await arming.arm_and_seal(run)
        except DumpdError:
            self._database.disk.later(functools.partial(self._catalog.abort, run.job, name, run.token))
            raise
        else:
            self._sealed[run.id] = run
            job.settings, job.returns_to, job.capture, job.last_number = settings, returns_to, run.id, number
            job.captured_beside = {rank.identity.job for rank in self._hub.roster.ranks.values() if not rank.gone}
            job.missed_to = None
            self._database.disk.later(functools.partial(self._catalog.set_missed, job.name, None))
            on_start()
            self._store(run)
            self._housekeeping.adopt(run.job, name, run.manifest())
            logger.info("%s started", run.id, extra={"capture": run.id})
            self._reconcile(None)
        finally:
            self._arming.pop(run.id, None)
            self._hub.publish(self._hub.roster.live(job.name))
        await self._housekeeping.make_room()

    async def stop(self, job: JobRecord, settings: Settings, *, forget: bool) -> None:
        """End the job's capture, if it has one, and keep `settings` for the next."""
        self.withdraw(job)
        job.rest(settings)
        if forget:
            job.capture, job.warnings = None, []
        self.save(job)
        if silent := [rank for rank in await self._hub.sync(self._hub.roster.stoppable(job.name)) if rank.connected]:
            raise silence_error(silent, "The other ranks have stopped, and it will stop as soon as it is reached.")

    def remove(self, job: JobRecord) -> None:
        # A frozen rank keeps its connection, and may yet wake up.
        ranks = [rank for rank in self._hub.roster.of_job(job.name) if rank.connected]
        if ranks or any(run.job == job.name for run in self._sealed.values()):
            raise ConflictError(f"The job {job.name!r} has not finished. Stop its ranks, and wait until they are gone.")
        self._hub.roster.forget_job(job.name)
        job.rest(Settings())
        job.is_removed, job.has_watched, job.capture, job.warnings = True, False, None, []
        self.save(job)

    def withdraw(self, job: JobRecord, problem: str | None = None) -> None:
        """Take back the order of the job's capture. Its ranks stop at the next message."""
        if (run := self._sealed.get(job.capture or "")) is not None and run.capturing_replicas:
            run.problems += [problem] if problem else []
            run.call_off(run.capturing_replicas)
            self._store(run)

    def note_miss(self, job: JobRecord, takers: set[str]) -> None:
        """Notes that the job was told to capture and did not, so that its old capture is not taken for the new one."""
        successors = set() if job.captured_beside is None else takers - job.captured_beside
        if job.missed_to is None or not successors <= job.missed_to:
            job.missed_to = successors | (job.missed_to or set())
            missed = MissedCommand(time.time(), sorted(job.missed_to))
            self._database.disk.later(functools.partial(self._catalog.set_missed, job.name, missed))
            self.save(job)

    def is_latest(self, capture: str) -> bool:
        """Whether its job is idle, and names it as its last."""
        job = self.by_name.get(capture.partition("/")[0])
        return job is not None and job.capture == capture and not job.settings.enable

    def note_deleted(self, capture: str, newest: str | None) -> None:
        """Has the job name its newest remaining capture, without the warnings of the one that has gone."""
        if self.is_latest(capture):
            job = self.by_name[capture.partition("/")[0]]
            job.capture, job.warnings = newest, []
            self.save(job)

    def save(self, job: JobRecord) -> None:
        self._database.save("jobs", job.name, job)

    def _has_run(self, capture: str) -> bool:
        return capture in self._sealed or capture in self._arming

    async def _free_number(self, job: JobRecord) -> int:
        numbers = itertools.count(job.last_number + 1)
        while await self.is_used(job.name, f"c{(number := next(numbers))}"):
            pass
        return number

    def _desired_for(self, ranks: Iterable[Rank], serial: int) -> Iterable[tuple[Desired, list[Rank]]]:
        """A replica's ranks usually share one message, which is then built once."""
        runs = [*self._arming.values(), *reversed(self._sealed.values())]
        groups: dict[object, tuple[Desired, list[Rank]]] = {}
        for rank in ranks:
            name, replica = rank.identity.job, rank.identity.replica
            run = next((run for run in runs if run.has_order_for(rank.boot_id)), None)
            if (key := (name, replica, run and (run.token, run.members[rank.boot_id].replica))) not in groups:
                called_off = self.by_name[name].called_off if name in self.by_name else {}
                stopped = [token for token, replicas in called_off.items() if replica in replicas]
                order = run.order_for(rank.boot_id) if run else None
                groups[key] = Desired(serial=serial, order=order, called_off=stopped), []
            groups[key][1].append(rank)
        return groups.values()

    def _reconcile(self, rank: Rank | None) -> None:
        if rank is not None and (name := rank.identity.job) not in self.by_name:
            self.by_name[name] = JobRecord(name=name)
            self.save(self.by_name[name])
        if rank is not None:
            if (job := self.by_name[rank.identity.job]).is_removed:
                job.is_removed = False
                self.save(job)
            self._take_late_losses(rank)
        # After a restart, a capture's ranks need time to connect again.
        unknown_is_gone = time.monotonic() - self._started_at > self._hub.roster.rank_timeout + REDIAL_SECONDS
        for run in list(self._sealed.values()):
            if rank is None:
                changed = run.observe(self._hub.roster.ranks, time.time(), unknown_is_gone=unknown_is_gone)
                if changed or run.id in self._unsaved:
                    self._store(run)
            # A heartbeat updates only its own rank. Visiting every member each time would take quadratic time.
            elif _has_stopped(rank, run) and run.observe({rank.boot_id: rank}, time.time(), unknown_is_gone=False):
                self._store(run, may_wait=len(run.members) > _SAVED_AT_ONCE)

    def _take_late_losses(self, rank: Rank) -> None:
        """Adds losses that a rank found after it had finished its files. It repeats them, so each is taken once."""
        job = rank.identity.job
        for window in rank.status.windows:
            if window.late and (key := f"{rank.boot_id}/{window.token}") not in self._late_losses:
                self._late_losses = latest({**self._late_losses, key: None}, _LATE_LOSSES_KEPT)
                problem = f"replica {rank.identity.replica}: {window.late[:1000]}"
                if (run := self._sealed.get(f"{job}/{window.name}")) is not None and run.token == window.token:
                    run.problems += [problem] * (problem not in run.problems)
                add = functools.partial(self._catalog.add_problem, job, window.name, window.token, problem)
                self._database.disk.later(add)

    def _store(self, run: CaptureRun, *, may_wait: bool = False) -> None:
        """Saves the run and its job. With `may_wait`, that is put off until the hub's next tick."""
        job = self.by_name[run.job]
        if run.called_off:
            job.called_off = latest({**job.called_off, run.token: set(run.called_off)}, _CALLED_OFF_KEPT)
        if job.capture == run.id:
            job.warnings = [*run.problems, *run.warnings]
            if job.settings.enable and not run.capturing_replicas:
                job.rest(job.lasting)
        if may_wait and not run.has_ended:
            self._unsaved.add(run.id)
            return
        self._unsaved.discard(run.id)
        self.save(job)
        if run.has_ended:
            del self._sealed[run.id]
            self._database.delete("runs", run.id)
            logger.info("%s ended", run.id, extra={"capture": run.id, "problems": [*run.problems, *run.warnings]})
        else:
            self._database.save("runs", run.id, run)
        if run.problems:
            self._database.disk.later(functools.partial(self._catalog.update, run.job, run.name, run.manifest()))


def _has_stopped(rank: Rank, run: CaptureRun) -> bool:
    """Whether it is a member that no longer captures, and that the run still waits for."""
    member, window = run.members.get(rank.boot_id), rank.window(run.token)
    if member is None or not member.writing:
        return False
    return rank.gone or window is None or window.phase == "done" or (window.phase == "flushing" and member.capturing)
