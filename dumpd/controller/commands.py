"""/configure, /step and /reset: checked against every job they go to before any job is changed."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dumpd.controller.disk import DiskQueue
from dumpd.controller.hub import Hub
from dumpd.controller.jobs import Job, Jobs, latest
from dumpd.controller.retries import Retry
from dumpd.controller.roster import by_replica
from dumpd.errors import ConflictError, DumpdError, InvalidValueError
from dumpd.protocol.names import HOW_TO_ATTACH, no_such_job
from dumpd.protocol.settings import Settings
from dumpd.protocol.validation import validated
from dumpd.protocol.wording import counted, listing, numbered
from dumpd_client import JobState, RankState, State

_REQUESTS_KEPT = 64


@dataclass(frozen=True)
class _Change:
    settings: Settings
    forget: bool = False
    free_name: Callable[[], Awaitable[None]] | None = None


class Replacing(Protocol):
    """How a command may take the name of an earlier capture."""

    async def check(self, job: str, name: str) -> None: ...

    async def delete(self, job: str, name: str) -> None: ...


_Plan = Callable[[Job], Awaitable[_Change | None]]


class Commands:
    def __init__(self, jobs: Jobs, hub: Hub, disk: DiskQueue, warnings: Callable[[], list[str]]) -> None:
        self._jobs = jobs
        self._hub = hub
        self._roster = hub.roster
        self._disk = disk
        self._warnings = warnings

    def state(self) -> State:
        jobs = [self._state_of(job) for _, job in sorted(self._jobs.by_name.items())]
        return State(jobs=jobs, warnings=self._warnings())

    async def configure(
        self, job: str | None, changes: Mapping[str, Any], retry: Retry | None, *, restart: bool = False
    ) -> State:
        """`restart` begins a new capture even if the running one has these very settings."""
        plan = functools.partial(self._change, changes=changes, restart=restart)
        return await self._apply(job, plan, retry, only_stops=dict(changes) == {"enable": False})

    async def configure_each(
        self,
        job: str | None,
        changes_for: Callable[[Job], Mapping[str, Any]],
        retry: Retry | None,
        replacing: Replacing | None,
    ) -> State:
        """For changes that depend on what a job's settings are once it is this command's turn."""

        async def plan(job: Job) -> _Change | None:
            return await self._change(job, changes_for(job), restart=False, replacing=replacing)

        return await self._apply(job, plan, retry, only_stops=False)

    async def reset(self, job: str | None, retry: Retry | None) -> State:
        async def plan(job: Job) -> _Change:
            return _Change(Settings(), forget=True)

        return await self._apply(job, plan, retry, only_stops=True)

    def live_jobs(self, name: str | None) -> list[Job]:
        """Raises where there is none, as a command does."""
        return self._targets(name, only_stops=False)

    def _targets(self, name: str | None, only_stops: bool) -> list[Job]:
        known = self._jobs.by_name
        if name is not None and name not in known:
            raise no_such_job(name, known, self._how_to_attach([]) if self._hub.complaints or not known else "")
        named = [job for _, job in sorted(known.items()) if name in (None, job.name)]
        if only_stops:
            return [job for job in named if name or job.settings.enable or self._roster.stoppable(job.name)]
        if not (targets := [job for job in named if self._roster.live(job.name)]):
            who = f"The job {name!r} has no" if name else "No job has"
            raise ConflictError(f"{who} live ranks. {self._how_to_attach(named)}")
        return targets

    def _how_to_attach(self, jobs: list[Job]) -> str:
        absences = [f"Job {job.name!r}, {absence}" for job in jobs for absence in self._absences(job)]
        address = self._hub.address.replace("//0.0.0.0:", "//THIS_HOST:").replace("[::]", "THIS_HOST")
        advice = f"{HOW_TO_ATTACH}, with DUMPD_CONTROLLER={address}."
        return " ".join([*absences[:4], *(self._hub.complaints or [advice])])

    async def _change(
        self, job: Job, changes: Mapping[str, Any], restart: bool, replacing: Replacing | None = None
    ) -> _Change | None:
        current = job.settings
        # Enabling during a counted capture asks for one that goes on.
        restart |= bool(changes.get("enable") and current.steps and "steps" not in changes)
        if current.enable and not restart and current.model_dump(include=set(changes)) == changes:
            return None
        base = current.after_capture() if current.enable else current
        settings = validated(Settings, {**base.model_dump(), "enable": current.enable, **changes})
        # The next steps are still the very steps that the capture waits for.
        if current.enable and settings == current and self._jobs.has_not_begun(job):
            return None
        free_name = None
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
            free_name = functools.partial(replacing.delete, job.name, settings.name)
        size = max((rank.identity.size for rank in self._roster.live(job.name)), default=0)
        if (settings.enable or "ranks" in changes) and (absent := [r for r in settings.ranks or () if r >= size]):
            raise InvalidValueError(
                f"The job {job.name!r} has {counted(size, 'rank')} and so no {numbered('rank', absent)}. "
                'Change "ranks", or set it to null for all.'
            )
        return _Change(settings, free_name=free_name)

    async def _apply(self, name: str | None, plan: _Plan, retry: Retry | None, *, only_stops: bool) -> State:
        def still_due(jobs: list[Job]) -> list[Job]:
            return [job for job in jobs if not (retry and retry.repeats(job.requests.get(retry.key)))]

        try:
            targets = still_due(self._targets(name, only_stops))
        except ConflictError:
            # Just after a restart, a retry can arrive before the ranks do.
            if len(still_due(known := list(self._jobs.by_name.values()))) == len(known):
                raise
            targets = []
        if only_stops:
            # Ahead of the locks, since an earlier command may be waiting for a frozen rank or a slow disk.
            for job in targets:
                self._jobs.withdraw(job)
                await self._hub.publish(self._roster.stoppable(job.name))
        async with contextlib.AsyncExitStack() as held:
            for job in targets:
                await held.enter_async_context(self._jobs.locks[job.name])
            targets = still_due(targets)
            if not only_stops:
                await asyncio.gather(*map(self._jobs.refresh, targets))
            changes = [(job, await plan(job)) for job in targets]
            faults = await asyncio.gather(*(self._carry_out(job, change, retry) for job, change in changes))
        await self._disk.catch_up()
        failed = {job.name: fault for job, fault in zip(targets, faults, strict=True) if fault}
        if failed:
            applied = [job.name for job in targets if job.name not in failed]
            details = [f"Job {name!r}: {fault}" for name, fault in failed.items()]
            if len(targets) > 1:
                details.append(f"The command was applied to: {listing(applied, 100) or 'no job'}.")
            raise type(next(iter(failed.values())))(" ".join(details))
        return self.state()

    async def _carry_out(self, job: Job, change: _Change | None, retry: Retry | None) -> DumpdError | None:
        def remember() -> None:
            if retry is not None:
                job.requests = latest({**job.requests, retry.key: retry.digest}, _REQUESTS_KEPT)

        try:
            if change is not None and change.free_name is not None:
                await change.free_name()
            if change is not None and change.settings.enable:
                await self._jobs.start(job, change.settings, remember)
                return None
            if change is not None:
                await self._jobs.stop(job, change.settings, forget=change.forget)
        except DumpdError as fault:
            return fault
        remember()
        self._jobs.save(job)
        return None

    def _absences(self, job: Job) -> list[str]:
        return [
            f"replica {replica}: {numbered('rank', [rank.identity.rank for rank in dead])} not answering."
            for replica, dead in by_replica([rank for rank in self._roster.of_job(job.name) if not rank.alive]).items()
        ]

    def _state_of(self, job: Job) -> JobState:
        ranks, place = self._roster.of_job(job.name), {"replica", "rank", "host", "parallel"}
        own = (warning for rank in ranks if rank.alive for warning in rank.status.warnings)
        return JobState(
            job=job.name,
            enabled=job.settings.enable,
            settings=job.settings.model_dump(),
            capture=job.capture,
            warnings=[*job.warnings, *self._absences(job), *dict.fromkeys(own)],
            ranks=[RankState(alive=r.alive, step=r.status.step, **r.identity.model_dump(include=place)) for r in ranks],
        )
