"""/configure, /step and /reset: checked against every job they go to before any job is changed."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from dumpd.controller.ranks.hub import Hub
from dumpd.controller.ranks.jobs import JobRecord, Jobs, latest
from dumpd.controller.ranks.roster import Rank, by_replica
from dumpd.controller.state.disk import DiskQueue
from dumpd.controller.state.retries import Retry
from dumpd.core.errors import ConflictError, DumpdError, InvalidValueError
from dumpd.core.wording import counted, listing, numbered, shortened
from dumpd.protocol.names import HOW_TO_ATTACH, no_such_job
from dumpd.protocol.settings import Settings
from dumpd.protocol.validation import validated
from dumpd_client import JobState, RankState, State

_REQUESTS_KEPT = 64
_STILL_A_WATCH = (
    "This capture has the trigger of an earlier command, and saves steps only if that fires. "
    """For a plain capture, give --trigger '' or "trigger": null."""
)


@dataclass(frozen=True)
class _Change:
    settings: Settings
    returns_to: Settings | None = None
    """The settings after the capture, if `settings` hold for it alone."""
    goes_on: bool = False
    """The running capture is already the one that was asked for."""
    forget: bool = False
    has_watched: bool = False
    """What the job's record is to say, once the change has been made."""
    warnings: tuple[str, ...] = ()
    free_name: Callable[[], AbstractAsyncContextManager[object]] = contextlib.nullcontext


class Replacing(Protocol):
    """How a command may take the name of an earlier capture."""

    async def check(self, job: str, name: str) -> None: ...

    def freed(self, job: str, name: str) -> AbstractAsyncContextManager[None]: ...


_Plan = Callable[[JobRecord], Awaitable[_Change]]


class Commands:
    """Applies users' commands to jobs, one at a time for each job, and reports the state that results."""

    def __init__(
        self, jobs: Jobs, hub: Hub, disk: DiskQueue, warnings: Callable[[], list[str]], references: list[str]
    ) -> None:
        self._jobs = jobs
        self._hub = hub
        self._roster = hub.roster
        self._disk = disk
        self._warnings = warnings
        self._references = references
        self._address = hub.address.replace("//0.0.0.0:", "//THIS_HOST:").replace("[::]", "THIS_HOST")

    def state(self, only: str | None = None) -> State:
        jobs = [self._state_of(job) for name, job in sorted(self._jobs.listed().items()) if only in (None, name)]
        return State(jobs=jobs, warnings=self._warnings(), agent_address=self._address, references=self._references)

    async def configure(
        self,
        job: str | None,
        changes: Mapping[str, Any],
        retry: Retry | None,
        *,
        once: bool = False,
        if_running: str | None = None,
    ) -> State:
        """Changes settings. With `once` it always begins a new capture, and the changes hold for that one alone.

        `if_running` is checked under the job's lock, so no other command can come between the check and the change.
        """

        async def plan(job: JobRecord) -> _Change:
            if if_running is None:
                return await self._change(job, changes, once)
            _require_running(job, if_running)
            change = await self._change(job, changes, once)
            # A name or a count that someone has set for their next capture is still theirs afterwards.
            return replace(change, returns_to=job.lasting) if once else change

        only_stops = dict(changes) == {"enable": False} and if_running is None
        return await self._apply(job, plan, retry, only_stops=only_stops, enables=bool(changes.get("enable")))

    async def configure_each(
        self,
        job: str | None,
        changes_for: Callable[[JobRecord], Mapping[str, Any]],
        retry: Retry | None,
        replacing: Replacing | None,
        *,
        enables: bool,
    ) -> State:
        """As `configure`, but each job's changes are worked out from its settings once its lock is held."""

        async def plan(job: JobRecord) -> _Change:
            return await self._change(job, changes_for(job), once=False, replacing=replacing)

        return await self._apply(job, plan, retry, only_stops=False, enables=enables)

    async def reset(self, job: str | None, retry: Retry | None) -> State:
        async def plan(job: JobRecord) -> _Change:
            return _Change(Settings(), forget=True)

        return await self._apply(job, plan, retry, only_stops=True, enables=False)

    async def remove(self, name: str) -> None:
        if name not in (known := self._jobs.listed()):
            raise no_such_job(name, known)
        async with self._jobs.locks[name]:
            self._jobs.remove(known[name])
        await self._disk.catch_up()

    def live_jobs(self, name: str | None) -> list[JobRecord]:
        """The jobs that a command would go to. Raises if there is none."""
        return self._targets(name, only_stops=False)

    def _targets(self, name: str | None, only_stops: bool) -> list[JobRecord]:
        known = self._jobs.listed()
        if name is not None and name not in known:
            raise no_such_job(name, known, self._how_to_attach([]) if self._hub.rejections or not known else "")
        named = [job for _, job in sorted(known.items()) if name in (None, job.name)]
        if only_stops:
            return [job for job in named if name or job.settings.enable or self._roster.stoppable(job.name)]
        if not (targets := [job for job in named if self._roster.live(job.name)]):
            who = f"The job {name!r} has no" if name else "No job has"
            raise ConflictError(f"{who} live ranks. {self._how_to_attach(named)}")
        return targets

    def _how_to_attach(self, jobs: list[JobRecord]) -> str:
        absences = [f"Job {job.name!r}, {absence}" for job in jobs for absence in self._absences(job)]
        advice = f"{HOW_TO_ATTACH}, with DUMPD_CONTROLLER={self._address}."
        return " ".join([*absences[:4], *(self._hub.rejections or [advice])])

    async def _change(
        self, job: JobRecord, changes: Mapping[str, Any], once: bool, replacing: Replacing | None = None
    ) -> _Change:
        current = job.settings
        # If a user enables during a capture of a few steps, they want an open-ended one with the lasting settings.
        is_brief = job.returns_to is not None or (current.steps and "steps" not in changes)
        restart = once or (changes.get("enable") and is_brief)
        is_as_asked = current.enable and not restart and current.model_dump(include=set(changes)) == changes
        lasting = job.lasting.model_dump()
        # A trigger outlasts its watch so that `enable` can catch another. Whoever asks for steps then wants them saved.
        if once and job.has_watched and not (current.enable and current.trigger):
            lasting["trigger"] = None
        settings = validated(Settings, {**lasting, "enable": current.enable, **changes})
        is_inherited = job.has_watched and "trigger" not in changes
        has_watched = job.has_watched if once else is_inherited or bool(settings.enable and settings.trigger)
        if is_as_asked:
            return _Change(current, job.returns_to and settings.after_capture(), goes_on=True, has_watched=has_watched)
        returns_to = job.lasting.after_capture() if once else None
        # The same capture is armed and has not begun, so it will take the very steps that are asked for.
        if current.enable and settings == current and self._jobs.has_not_begun(job):
            return _Change(current, returns_to, goes_on=True, has_watched=has_watched)
        warnings = (_STILL_A_WATCH,) if settings.trigger and is_inherited else ()
        change = _Change(settings, returns_to, has_watched=has_watched, warnings=warnings)
        if (
            settings.name
            and (settings.enable or "name" in changes)
            and await self._jobs.is_used(job.name, settings.name)
        ):
            if replacing is None:
                raise ConflictError(
                    f"The name {settings.name!r} is already used: {job.name}/{settings.name} exists, and dumpd never "
                    "overwrites a capture. Choose another name, or delete that capture."
                )
            await replacing.check(job.name, settings.name)
            change = replace(change, free_name=functools.partial(replacing.freed, job.name, settings.name))
        size = max((rank.identity.size for rank in self._roster.live(job.name)), default=0)
        if (settings.enable or "ranks" in changes) and (absent := [r for r in settings.ranks or () if r >= size]):
            raise InvalidValueError(
                f"The job {job.name!r} has {counted(size, 'rank')} and so no {numbered('rank', absent)}. "
                'Change "ranks", or set it to null for all.'
            )
        return change

    async def _apply(
        self, name: str | None, plan: _Plan, retry: Retry | None, *, only_stops: bool, enables: bool
    ) -> State:
        def still_due(jobs: list[JobRecord]) -> list[JobRecord]:
            return [job for job in jobs if not (retry and retry.repeats(job.requests.get(retry.key)))]

        async def note_misses(takers: set[str]) -> None:
            for job in still_due([job for job in known if name in (None, job.name) and job.name not in takers]):
                self._jobs.note_miss(job, takers)
            await self._disk.catch_up()

        known = list(self._jobs.by_name.values())
        try:
            targets = still_due(self._targets(name, only_stops))
        except ConflictError:
            # Just after a restart, a retry can arrive before the ranks do.
            if len(still_due(known)) == len(known):
                if enables:
                    await note_misses(set())
                raise
            targets = []
        if only_stops:
            # We stop before taking the locks, since an earlier command may be waiting for a frozen rank or a slow disk.
            for job in targets:
                self._jobs.withdraw(job)
                self._hub.publish(self._roster.stoppable(job.name))
        async with contextlib.AsyncExitStack() as held:
            for job in targets:
                await held.enter_async_context(self._jobs.locks[job.name])
            targets = still_due(targets)
            if not only_stops:
                await asyncio.gather(*map(self._jobs.refresh, targets))
            changes = [(job, await plan(job)) for job in targets]
            faults = await asyncio.gather(*(self._carry_out(job, change, retry) for job, change in changes))
        failed = {job.name: fault for job, fault in zip(targets, faults, strict=True) if fault}
        if any(change.settings.enable and (enables or not change.goes_on) for _, change in changes):
            await note_misses({job.name for job in targets} - failed.keys())
        else:
            await self._disk.catch_up()
        if failed:
            applied = [job.name for job in targets if job.name not in failed]
            details = [f"Job {name!r}: {fault}" for name, fault in failed.items()]
            if len(targets) > 1:
                details.append(f"The command was applied to: {listing(applied, 100) or 'no job'}.")
            raise type(next(iter(failed.values())))(" ".join(details))
        return self.state()

    async def _carry_out(self, job: JobRecord, change: _Change, retry: Retry | None) -> DumpdError | None:
        def remember() -> None:
            job.has_watched = change.has_watched
            if retry is not None:
                job.requests = latest({**job.requests, retry.key: retry.digest}, _REQUESTS_KEPT)

        try:
            async with change.free_name():
                if change.goes_on and job.settings.enable:
                    job.returns_to = change.returns_to
                elif change.goes_on:  # It has ended since the plan was made.
                    job.rest(change.returns_to or change.settings.after_capture())
                elif change.settings.enable:
                    await self._jobs.start(job, change.settings, change.returns_to, change.warnings, remember)
                    return None
                else:
                    await self._jobs.stop(job, change.settings, forget=change.forget)
        except DumpdError as fault:
            return fault
        remember()
        self._jobs.save(job)
        return None

    def _absences(self, job: JobRecord) -> list[str]:
        return [
            f"replica {replica}: {numbered('rank', [rank.identity.rank for rank in dead])} not answering."
            for replica, dead in by_replica([rank for rank in self._roster.of_job(job.name) if not rank.alive]).items()
        ]

    def _state_of(self, job: JobRecord) -> JobState:
        ranks = self._roster.of_job(job.name)
        own = (warning for rank in ranks if rank.alive for warning in rank.status.warnings)
        return JobState(
            job=job.name,
            enabled=job.settings.enable,
            settings=job.settings.model_dump(),
            capture=job.capture,
            warnings=[*job.warnings, *self._absences(job), *dict.fromkeys(own)],
            ranks=[_rank_state(rank) for rank in ranks],
        )


def _rank_state(rank: Rank) -> RankState:
    place = rank.identity.model_dump(include={"replica", "rank", "host", "parallel"})
    silence = None if rank.alive else int(time.monotonic() - rank.heard_at)
    return RankState(alive=rank.alive, step=rank.status.step, silent_seconds=silence, **place)


def _require_running(job: JobRecord, expected: str) -> None:
    running = job.capture if job.settings.enable else ""
    if running and running != expected:
        raise ConflictError(
            f"The job {job.name!r} is busy with the capture {running}, which is left running. "
            f"Wait until that has ended, or end it with `dumpd disable --job {job.name}`."
        )
    if running != expected:
        raise ConflictError(f"The job {job.name!r} is not running {shortened(expected)}, or any other capture.")
